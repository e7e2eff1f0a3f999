"""The tokens of a GGUF file, and checked access to its other tokenizer keys."""

import re
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, TypeVar

from draftline.errors import FormatError, UnsupportedError
from draftline.text.thoughts import VISIBLE_TOKENS

T = TypeVar("T")

SPACE = "▁"  # how SentencePiece writes one
# The ids that end a reply and that none of GGUF's own keys has room for.
MORE_ENDS_KEY = "draftline.end_token_ids"
BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
# Chat markup is a name in brackets, such as <end_of_turn> or [INST]. One with a bar, such as
# <|im_end|> or <turn|>, is never ordinary text.
_BRACKETED = re.compile(r"</?[A-Za-z][^<>\s]*>|\[/?[A-Z_]{2,}\]")
_BARRED = re.compile(r'<[|\uff5c][\w"][^<>]*>|<\w[^<>]*[|\uff5c]>')

_MAX_TOKEN_CHARACTERS = 4096
_MAX_ADDED_CHARACTERS = 1 << 19  # together, since they are compiled into one pattern


class TokenType(IntEnum):
    UNDEFINED = 0
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


def _byte_alphabet() -> str:
    """GPT-2's character for each byte: itself if it is visible, else the next from U+0100 on."""
    spare = iter(range(256, 512))
    visible = (chr(byte).isprintable() and byte != ord(" ") for byte in range(256))
    return "".join(chr(byte if keep else next(spare)) for byte, keep in enumerate(visible))


BYTE_ALPHABET = _byte_alphabet()
_BYTES = {character: byte for byte, character in enumerate(BYTE_ALPHABET)}


def full_key(key: str) -> str:
    """The GGUF key for a short name. Names under "hf." hold what llama.cpp's keys cannot."""
    return f"draftline.tokenizer.{key[3:]}" if key.startswith("hf.") else f"tokenizer.ggml.{key}"


def more_ends(metadata: Mapping[str, Any], size: int, source: str) -> list[int]:
    return _listed_ids(metadata, MORE_ENDS_KEY, size, source)


def _listed_ids(metadata: Mapping[str, Any], key: str, size: int, source: str) -> list[int]:
    ids = metadata.get(key, [])
    if not isinstance(ids, list) or any(type(id) is not int or not 0 <= id < size for id in ids):
        raise FormatError(f"{source}: {key} must be an array of ids below {size}")
    return ids


class Vocabulary:
    """The tokenizer keys of one file. Methods take a key's short name (see `full_key`)."""

    def __init__(self, metadata: Mapping[str, Any], source: str, template: str) -> None:
        self.source, self._metadata = source, metadata
        self.architecture = str(metadata.get("general.architecture"))
        self.model = metadata["tokenizer.ggml.model"]
        if self.model not in ("gpt2", "gemma4", "llama"):
            raise UnsupportedError(
                f"{source}: the tokenizer {self.model!r:.60} (tokenizer.ggml.model) is not "
                "supported; known ones are gpt2, gemma4 and llama"
            )
        if self.model == "llama" and metadata.get("tokenizer.ggml.pre") == "gemma4":
            self.model = "gemma4"  # as Ollama writes it
        # Our converter records transformers' settings. Other files follow llama.cpp's rules.
        self.from_transformers = full_key("hf.model_size") in metadata
        prefix = self.model == "llama" and self.value("add_space_prefix", bool, True)
        self.adds_space_prefix = prefix

        self.tokens = self.array("tokens", str)
        if not self.tokens:
            raise self.fault("tokens", "is empty")
        if max(map(len, self.tokens)) > _MAX_TOKEN_CHARACTERS:
            raise self.fault("tokens", f"has a token of over {_MAX_TOKEN_CHARACTERS:,} characters")
        self.types = list(self.per_token("token_type", int, default=TokenType.NORMAL))
        if unknown := set(self.types) - set(TokenType):
            raise self.fault("token_type", f"holds {min(unknown)}, which is not a type")
        default_bos, default_eos = {"gemma4": (2, 1), "llama": (1, 2)}.get(self.model, (-1, -1))
        self.bos = self.special_id("bos", default_bos)
        self.eos = self.special_id("eos", default_eos)
        self._correct_types(template)
        self.is_gemma = self.model == "gemma4" or "<start_of_turn>" in self.tokens

        # Added tokens are found in a text whole, before any merging. Control tokens are the added
        # tokens that decoding hides.
        hidden = (TokenType.CONTROL, TokenType.UNKNOWN)
        self.control = {id for id, type in enumerate(self.types) if type in hidden}
        shown = [id for id, type in enumerate(self.types) if type == TokenType.USER_DEFINED]
        added = sorted({*self.control, *shown, *self.ids("hf.added_ids")})
        self.added = {self.tokens[id]: id for id in added if self.tokens[id]}
        if sum(map(len, self.added)) > _MAX_ADDED_CHARACTERS:
            problem = f"has over {_MAX_ADDED_CHARACTERS:,} characters in its special tokens"
            raise self.fault("tokens", problem)

        # The added tokens that give a chat its structure, unlike added words and Gemma's HTML tags.
        self.markup = {
            token
            for token, id in self.added.items()
            if id in self.control
            or _BARRED.fullmatch(token)
            or (_BRACKETED.fullmatch(token) and not self.is_gemma)
            or (token in template and len(token) > 2 and re.search(r"[^\w\s]", token))
        }

    def _correct_types(self, template: str) -> None:
        """Converters often leave chat markup and byte tokens typed as normal text."""
        in_template = set(_BRACKETED.findall(template))
        for id, token in enumerate(self.tokens):
            if not token.startswith(("<", "[")):
                continue
            if self.types[id] == TokenType.NORMAL and not self.from_transformers:
                if self.model != "gpt2" and BYTE_TOKEN.fullmatch(token):
                    self.types[id] = TokenType.BYTE
                elif _BARRED.fullmatch(token) or (id in (self.bos, self.eos) and len(token) > 2):
                    self.types[id] = TokenType.CONTROL
                elif token in in_template:
                    self.types[id] = TokenType.USER_DEFINED
            if self.types[id] == TokenType.CONTROL and token in VISIBLE_TOKENS:
                self.types[id] = TokenType.USER_DEFINED

    def stripping_ids(self) -> list[int]:
        """The added tokens that swallow the whitespace after them."""
        phi3 = self.architecture == "phi3" and self.model == "llama"
        if self.from_transformers or not phi3:
            return self.ids("hf.rstrip_ids")
        # llama.cpp has no key for this, and treats Phi-3 as a special case.
        plain = ("<unk>", "<s>", "<|endoftext|>")
        return [id for token, id in self.added.items() if token not in plain]

    def spell(self, token: str) -> bytes:
        """The bytes of text that a token stands for."""
        if self.model != "gpt2":
            token = token.replace(SPACE, " ")
        elif _BYTES.keys() >= set(token):
            return bytes(map(_BYTES.__getitem__, token))
        return token.encode("utf-8", "surrogateescape")

    def value(self, key: str, kind: type[T], default: T) -> T:
        value = self._metadata.get(full_key(key), default)
        if type(value) is not kind:
            raise self.fault(key, f"must be of type {kind.__name__}")
        return value

    def array(self, key: str, kind: type[T], default: list[T] | None = None) -> list[T]:
        values = self._metadata.get(full_key(key), default)
        if values is None:
            raise self.fault(key, "is missing")
        # A GGUF array has one element type, so the first element speaks for all.
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise self.fault(key, f"must be an array of {kind.__name__}")
        return values

    def ids(self, key: str) -> list[int]:
        return _listed_ids(self._metadata, full_key(key), len(self.tokens), self.source)

    def per_token(self, key: str, kind: type[T], default: T) -> list[T]:
        if full_key(key) not in self._metadata:
            return [default] * len(self.tokens)
        values = self.array(key, kind)
        if len(values) != len(self.tokens):
            raise self.fault(key, f"has {len(values)} entries for {len(self.tokens)} tokens")
        return values

    def special_id(self, role: str, default: int = -1) -> int | None:
        """The token with a role such as "bos", or None if the file says that there is none."""
        key = f"{role}_token_id"
        id = self.value(key, int, default)
        if id in (-1, 2**32 - 1):
            return None
        if not 0 <= id < len(self.tokens):
            raise self.fault(key, f"is {id}, outside the {len(self.tokens)} tokens")
        return id

    def named_tokens(self) -> dict[str, str]:
        """The variables, such as `bos_token`, through which a chat template spells tokens."""
        if self.from_transformers:
            listed = (entry.partition("=") for entry in self.array("hf.named_tokens", str, []))
            named = {name: token for name, _, token in listed if name.endswith("_token")}
        else:
            ids = {"bos_token": self.bos, "eos_token": self.eos}
            ids["unk_token"] = self.value("unknown_token_id", int, -1)
            ids["pad_token"] = self.value("padding_token_id", int, -1)
            named = {
                name: self.tokens[id]
                for name, id in ids.items()
                if id is not None and 0 <= id < len(self.tokens)
            }
        return {"bos_token": "", "eos_token": ""} | named

    def byte_ids(self) -> list[int]:
        """The token for each byte, in a vocabulary that falls back to bytes."""
        ids = {self.tokens[id]: id for id, type in enumerate(self.types) if type == TokenType.BYTE}
        names = [f"<0x{byte:02X}>" for byte in range(256)]
        if ids.keys() != set(names):
            raise self.fault("tokens", "must have the 256 byte tokens <0x00> to <0xFF>")
        return [ids[name] for name in names]

    def fault(self, key: str, problem: str) -> FormatError:
        return FormatError(f"{self.source}: {full_key(key)} {problem}")
