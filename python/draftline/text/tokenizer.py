"""The tokenizer and chat template that a GGUF file describes."""

import operator
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftline import _core, arguments
from draftline.errors import TemplateError, UnsupportedError
from draftline.text.bpe import BytePairCodec
from draftline.text.gemma import GemmaCodec
from draftline.text.literal import Disguise, check_text, reveal
from draftline.text.sentencepiece import SentencePieceCodec
from draftline.text.thoughts import CHANNEL, THINK, ThoughtMarks
from draftline.text.vocabulary import TokenType, Vocabulary, more_ends

if TYPE_CHECKING:
    from draftline.text.template import ChatTemplate, Message

# Many files record only one of the tokens that end a reply, so the rest go by their spelling.
_END_SPELLINGS = frozenset(
    {
        *("</s>", "<|endoftext|>", "<|im_end|>"),
        *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
        *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
        "<\uff5cend▁of▁sentence\uff5c>",
    }
)
_GEMMA_END_SPELLINGS = frozenset({"<eos>", "<turn|>", "<|tool_response>"})  # "</s>" is HTML here
_MAX_SPECIAL_CHARACTERS = 1 << 19  # together, since they are compiled into one pattern
_HIDDEN = (TokenType.CONTROL, TokenType.UNKNOWN)
_SPECIAL = (*_HIDDEN, TokenType.USER_DEFINED)


def has_tokenizer(metadata: Mapping[str, Any]) -> bool:
    """Whether a GGUF file with these keys describes a tokenizer, supported or not."""
    return metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


def fallback_template(architecture: object) -> str | None:
    """The chat template of a family that is published without one."""
    if architecture != "deepseek4":
        return None
    return Path(__file__).with_name("deepseek4.jinja").read_text(encoding="utf-8")


class Tokenizer:
    """Turns text into token ids and back, by the rules in a GGUF file."""

    bos_token: int | None
    eos_token: int | None
    end_tokens: frozenset[int]  # the tokens that end a reply
    uses_bos: bool  # whether the model's prompts begin with `bos_token`
    thought_marks: ThoughtMarks  # what encloses the model's thinking, if it does any

    def __init__(
        self, path: str | os.PathLike[str] | _core.GgufFile, *, name: str = "the model"
    ) -> None:
        """Reads a path, or a file that is already open, which errors then call `name`."""
        if isinstance(path, _core.GgufFile):
            metadata, source = path.metadata(), name
        else:
            # Only the base name: a server passes these errors on to its clients.
            metadata, source = _core.GgufFile(os.fspath(path)).metadata(), Path(path).name
        if not has_tokenizer(metadata):
            raise UnsupportedError(f"{source} has no tokenizer, so it works with token ids only")
        model = metadata["tokenizer.ggml.model"]
        if model not in ("gpt2", "gemma4", "llama"):
            raise UnsupportedError(
                f"{source}: the tokenizer {model!r:.60} (tokenizer.ggml.model) is not supported; "
                "known ones are gpt2, gemma4 and llama"
            )
        vocabulary = self._vocabulary = Vocabulary(metadata, source)
        self._codec: BytePairCodec | GemmaCodec | SentencePieceCodec
        if model == "gpt2":
            self._codec, default_bos, default_eos = BytePairCodec(vocabulary), None, None
        elif model == "gemma4":
            self._codec, default_bos, default_eos = GemmaCodec(vocabulary), 2, 1
        else:
            self._codec, default_bos, default_eos = SentencePieceCodec(vocabulary), 1, 2
        self._spellings: dict[int, bytes] = {}  # remembered, as a batch decodes between its steps
        self._template_source = metadata.get("tokenizer.chat_template") or fallback_template(
            metadata.get("general.architecture")
        )

        self._special_ids = {
            vocabulary.tokens[id]: id
            for id, type in enumerate(vocabulary.types)
            if type in _SPECIAL and vocabulary.tokens[id]
        }
        if sum(map(len, self._special_ids)) > _MAX_SPECIAL_CHARACTERS:
            problem = f"has over {_MAX_SPECIAL_CHARACTERS:,} characters in its special tokens"
            raise vocabulary.fault("tokens", problem)
        self.thought_marks = CHANNEL if CHANNEL.close in self._special_ids else THINK
        self._any_special = _longest_of(self._special_ids)
        self._user_defined = _longest_of(
            token for token, id in self._special_ids.items() if vocabulary.types[id] not in _HIDDEN
        )

        self.bos_token = vocabulary.special_id("bos", default_bos)
        self.eos_token = vocabulary.special_id("eos", default_eos)
        wanted = vocabulary.value("add_bos_token", bool, self._codec.adds_bos_by_default)
        # Gemma 4 needs BOS, though its early files say otherwise.
        self.uses_bos = (wanted or model == "gemma4") and self.bos_token is not None
        ends = [self.eos_token, vocabulary.special_id("eot"), vocabulary.special_id("eom")]
        ends += more_ends(metadata, len(self), vocabulary.source)
        ends += map(
            self._special_ids.get, _GEMMA_END_SPELLINGS if model == "gemma4" else _END_SPELLINGS
        )
        self.end_tokens = frozenset(id for id in ends if id is not None)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    @property
    def adds_space_prefix(self) -> bool:
        """Whether `encode` puts a space before the text, as SentencePiece does."""
        return self._codec.adds_space_prefix

    def encode(self, text: str, add_bos: bool = False, special: bool = False) -> list[int]:
        """The ids of `text`.

        `add_bos` puts BOS first if the model uses one. `special` lets the spelling of a control
        token, such as "<|im_end|>", stand for that token; without it, it is ordinary text.
        """
        check_text(text)
        ids = self._encode(text, self._any_special if special else self._user_defined)
        return [*self._bos(), *ids] if add_bos else ids

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a whole prompt: control tokens parsed, and one BOS if the model uses one."""
        return self._with_one_bos(self.encode(text, special=True))

    def encode_chat(
        self,
        messages: Sequence["Message"],
        /,
        *,
        literal_messages: bool = False,
        **template_options: Any,
    ) -> list[int]:
        """The ids of a conversation in the model's chat format, ready for the next answer.

        With `literal_messages`, the spelling of a special token in a message is ordinary text.
        """
        template = self.chat_template
        if not arguments.flag("literal_messages", literal_messages):
            return self.encode_prompt(template.render(messages, **template_options))
        template.check(messages)
        text = template.render(self._disguise.hide(messages), **template_options)
        check_text(reveal(text))
        return self._with_one_bos(self._encode(text, self._any_special))

    def decode(
        self, ids: Iterable[int], *, special: bool = False, continuation: bool = False
    ) -> str:
        """The text of `ids`, with U+FFFD for bytes that are not UTF-8.

        `special` shows control tokens. A `continuation` follows other text, so it keeps the
        leading space that would otherwise be taken for the one that `encode` added.
        """
        data = b"".join(self.token_bytes(id, special=special) for id in ids)
        text = data.decode("utf-8", "replace")
        return text.removeprefix(" ") if self.adds_space_prefix and not continuation else text

    def token_type(self, id: int) -> TokenType:
        return TokenType(self._vocabulary.types[self._checked(id)])

    def token_bytes(self, id: int, *, special: bool = False) -> bytes:
        """The bytes that a token adds to the text, which may be part of a character."""
        id = self._checked(id)
        token, type = self._vocabulary.tokens[id], self._vocabulary.types[id]
        if type == TokenType.NORMAL:
            if (spelling := self._spellings.get(id)) is None:
                spelling = self._spellings[id] = self._codec.spell(token)
            return spelling
        if type == TokenType.BYTE and (byte := re.fullmatch("<0x([0-9A-F]{2})>", token)):
            return bytes.fromhex(byte[1])
        if type == TokenType.USER_DEFINED or (special and type in _HIDDEN):
            return token.encode("utf-8", "surrogateescape")
        return b""

    @cached_property
    def chat_template(self) -> "ChatTemplate":
        """Compiled on first use, so a missing or broken template does not affect plain text."""
        from draftline.text.template import ChatTemplate

        if not self._template_source or not isinstance(self._template_source, str):
            raise TemplateError(
                f"{self._vocabulary.source} has no chat template; give it a plain prompt instead"
            )
        bos, eos = (
            "" if id is None else self._vocabulary.tokens[id]
            for id in (self.bos_token, self.eos_token)
        )
        return ChatTemplate(self._template_source, bos_token=bos, eos_token=eos)

    @cached_property
    def _disguise(self) -> Disguise:
        return Disguise(self._special_ids)

    def _encode(self, text: str, specials: re.Pattern[str]) -> list[int]:
        ids = []
        for index, part in enumerate(specials.split(text)):
            if index % 2:
                ids.append(self._special_ids[part])
            elif part:
                ids += self._codec.encode(reveal(part))
        return ids

    def _bos(self) -> list[int]:
        return [self.bos_token] if self.uses_bos and self.bos_token is not None else []

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        bos = self._bos()
        return [*bos, *dropwhile(bos.__contains__, ids)]

    def _checked(self, id: int) -> int:
        id = operator.index(id)
        if not 0 <= id < len(self):
            raise ValueError(f"token id {id} is outside the vocabulary of {len(self)}")
        return id


def _longest_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """A pattern with one group, so that `split` leaves its matches at the odd positions."""
    choices = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    return re.compile(f"({choices or '(?!)'})")
