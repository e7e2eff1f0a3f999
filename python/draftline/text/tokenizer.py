"""The tokenizer and chat template that a GGUF file describes."""

import operator
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import dropwhile
from pathlib import Path
from typing import Any

from draftline import _core, arguments
from draftline.errors import TemplateError, UnsupportedError
from draftline.text import bpe
from draftline.text.added_tokens import AddedTokens
from draftline.text.literal import Escaper, check_text, unescape, unquote
from draftline.text.messages import Message
from draftline.text.sentencepiece import SentencePiece
from draftline.text.template import ChatTemplate, tidy
from draftline.text.thoughts import ThoughtMarks, thought_marks
from draftline.text.vocabulary import BYTE_TOKEN, SPACE, TokenType, Vocabulary, more_ends

# Many files record only one of the tokens that end a reply, so the rest go by their spelling.
_END_SPELLINGS = frozenset(
    {
        *("</s>", "<|endoftext|>", "<|im_end|>"),
        *("<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"),
        *("<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"),
        *("<|end|>", "<|return|>", "<|call|>"),
        "<\uff5cend▁of▁sentence\uff5c>",
    }
)
# "</s>" is HTML to Gemma.
_GEMMA_END_SPELLINGS = frozenset({"<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"})


def has_tokenizer(metadata: Mapping[str, Any]) -> bool:
    """Whether a GGUF file with these keys describes a tokenizer, supported or not."""
    return metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


def fallback_template(architecture: object) -> str | None:
    """The chat template of a family that is published without one, or that Ollama stores so."""
    if architecture not in ("deepseek4", "gemma3"):
        return None
    return Path(__file__).with_name(f"{architecture}.jinja").read_text(encoding="utf-8")


class Tokenizer:
    """Turns text into token ids and back, by the rules in a GGUF file."""

    bos_token: int | None
    eos_token: int | None
    adds_space_prefix: bool  # whether a text's first space was added by `encode`, not written
    uses_bos: bool  # whether the model's prompts begin with `bos_token`
    thought_marks: ThoughtMarks  # what encloses the model's thinking, if it does any
    markup: dict[str, int]  # control tokens and chat marks such as "<think>", by their spelling

    def __init__(
        self, path: str | os.PathLike[str] | Mapping[str, Any], *, name: str = "the model"
    ) -> None:
        """Reads a path, or the metadata of a file that errors then call `name`."""
        if isinstance(path, Mapping):
            metadata, source = path, name
        else:
            # Only the base name: a server passes these errors on to its clients.
            metadata, source = _core.GgufFile(os.fspath(path)).metadata(), Path(path).name
        if not has_tokenizer(metadata):
            raise UnsupportedError(f"{source} has no tokenizer, so it works with token ids only")
        template = metadata.get("tokenizer.chat_template")
        template = template or fallback_template(metadata.get("general.architecture"))
        self._template = template if isinstance(template, str) else ""
        vocabulary = self._vocabulary = Vocabulary(metadata, source, self._template)
        model = vocabulary.model
        if model == "gpt2":
            self._merge = bpe.byte_level_encoder(vocabulary)
        elif model == "gemma4" or vocabulary.from_transformers:
            self._merge = bpe.byte_fallback_encoder(vocabulary)
        else:
            self._merge = SentencePiece(vocabulary).encode
        self.markup = {token: vocabulary.added[token] for token in vocabulary.markup}
        self._escaper = Escaper(vocabulary.markup)
        self._added = AddedTokens(vocabulary, self._escaper.escape)
        self._prepend_scheme = vocabulary.value("hf.prepend_scheme", str, "never")
        self._spellings: dict[int, bytes] = {}  # cached, as a batch decodes between its steps
        self.adds_space_prefix = vocabulary.value("hf.strip", bool, vocabulary.adds_space_prefix)
        self.thought_marks = thought_marks(vocabulary.added)

        self.bos_token, self.eos_token = vocabulary.bos, vocabulary.eos
        usual = model != "gpt2" or bpe.pre_tokenizer(vocabulary).adds_bos
        # Gemma 4 needs BOS, though its early files say otherwise.
        wanted = vocabulary.value("add_bos_token", bool, usual) or model == "gemma4"
        self.uses_bos = wanted and self.bos_token is not None
        self._bos = [self.bos_token] if wanted and self.bos_token is not None else []
        spellings = _GEMMA_END_SPELLINGS if vocabulary.is_gemma else _END_SPELLINGS
        self._ends = [self.eos_token, vocabulary.special_id("eot"), vocabulary.special_id("eom")]
        self._ends += more_ends(metadata, len(self), source)
        self._ends += vocabulary.ids("eos_token_ids")  # Ollama's
        self._ends += map(vocabulary.added.get, spellings)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    @cached_property
    def end_tokens(self) -> frozenset[int]:
        """The tokens that end a reply: the file's, and the one that closes its template's turns."""
        rest = ""
        with suppress(TemplateError):  # a model with no usable template still takes plain prompts
            rest = self.chat_template.after_answer()
        closer = max(filter(rest.startswith, self._vocabulary.markup), key=len, default="")
        ends = {*self._ends, self._vocabulary.added.get(closer)}
        if "<|return|>" in self.markup:  # in Harmony, <|end|> closes each message within a reply
            ends.discard(self.markup.get("<|end|>"))
        return frozenset(id for id in ends if id is not None)

    def encode(self, text: str, add_bos: bool = False, special: bool = False) -> list[int]:
        """The ids of `text`.

        `add_bos` puts BOS first if the model uses one. `special` lets the spelling of a control
        token, such as "<|im_end|>", stand for that token; without it, it is ordinary text.
        """
        check_text(text)
        ids = self._encode(text, skip=() if special else self._vocabulary.control)
        return self._bos + ids if add_bos else ids

    def encode_literal(self, text: str) -> list[int]:
        """The ids of untrusted text, in which all `markup` stays text, as in a chat's messages."""
        check_text(text)
        return self._encode(self._escaper.escape(text))

    def encode_prompt(self, text: str) -> list[int]:
        """The ids of a whole prompt: control tokens parsed, and one BOS if the model uses one."""
        ids = self._with_one_bos(self.encode(text, special=True))
        return ids + self._vocabulary.ids("hf.suffix_ids")

    def encode_piece(self, text: str) -> list[int]:
        """The ids of part of a text, with no added tokens, space prefix or normalization.

        Their `token_bytes` join to exactly the UTF-8 of `text`.
        """
        if self._vocabulary.model == "gpt2" or SPACE not in text:
            return self._merge(text)
        # Merging would take this character for a space.
        spelled = list(map(self._vocabulary.byte_ids().__getitem__, SPACE.encode()))
        ids = [id for part in text.split(SPACE) for id in spelled + self._merge(part)]
        return ids[len(spelled) :]

    def encode_chat(
        self, messages: Sequence[Message], /, *, literal_messages: bool = True, **options: Any
    ) -> list[int]:
        """The ids of a conversation in the model's chat format, ready for the next answer.

        A special token's spelling in a message or in one of the template's `options` is ordinary
        text, unless `literal_messages` is false.
        """
        template = self.chat_template
        variables = template.variables(messages, options)
        if arguments.flag("literal_messages", literal_messages):
            text = unquote(template.run(self._escaper.escape_variables(variables)))
            check_text(unescape(text))
        else:
            check_text(text := template.run(variables))
        ids = self._encode(text)
        # transformers leaves BOS to the template, and llama.cpp adds it.
        return ids if self._vocabulary.from_transformers else self._with_one_bos(ids)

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
        if id in self._vocabulary.control and not special:
            return b""
        if (spelling := self._spellings.get(id)) is None:
            spelling = self._spellings[id] = self._spell(id)
        return spelling

    @cached_property
    def chat_template(self) -> ChatTemplate:
        """Compiled on first use, so a missing or broken template does not affect plain text."""
        vocabulary = self._vocabulary
        if not self._template:
            raise TemplateError(
                f"{vocabulary.source} has no chat template; give it a plain prompt instead"
            )
        source = self._template if vocabulary.from_transformers else tidy(self._template)
        return ChatTemplate(source, self.thought_marks, vocabulary.named_tokens(), self.markup)

    def _encode(self, text: str, skip: Container[int] = ()) -> list[int]:
        ids: list[int] = []
        for part in self._added.split(text, skip):
            if isinstance(part, int):
                ids.append(part)
                continue
            prepend = self._prepend_scheme in (("always",) if ids else ("always", "first"))
            ids += self._merge(SPACE + part if prepend and part[0] not in (" ", SPACE) else part)
        return ids

    def _spell(self, id: int) -> bytes:
        vocabulary = self._vocabulary
        token, type = vocabulary.tokens[id], vocabulary.types[id]
        if type == TokenType.BYTE and (byte := BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if type in (TokenType.BYTE, TokenType.UNUSED, TokenType.UNDEFINED):
            return b""
        # The decoder of transformers writes "▁" as a space in added tokens too.
        respelled = vocabulary.from_transformers and vocabulary.model != "gpt2"
        if type == TokenType.NORMAL or respelled:
            return vocabulary.spell(self._added.spelling(id, token))
        return token.encode("utf-8", "surrogateescape")

    def _with_one_bos(self, ids: list[int]) -> list[int]:
        return [*self._bos, *dropwhile(self._bos.__contains__, ids)]

    def _checked(self, id: int) -> int:
        id = operator.index(id)
        if not 0 <= id < len(self):
            raise ValueError(f"token id {id} is outside the vocabulary of {len(self)}")
        return id
