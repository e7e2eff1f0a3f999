"""The tokens of a GGUF file, and checked access to its other tokenizer keys."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, TypeVar

from draftline.errors import FormatError
from draftline.text.thoughts import VISIBLE_TOKENS

T = TypeVar("T")

# The ids that end a reply and that none of GGUF's own keys has room for.
MORE_ENDS_KEY = "draftline.end_token_ids"

_MAX_TOKEN_CHARACTERS = 4096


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


def more_ends(metadata: Mapping[str, Any], size: int, source: str) -> list[int]:
    ids = metadata.get(MORE_ENDS_KEY, [])
    if not isinstance(ids, list) or any(type(id) is not int or not 0 <= id < size for id in ids):
        raise FormatError(f"{source}: {MORE_ENDS_KEY} must be an array of ids below {size}")
    return ids


class Vocabulary:
    """The `tokenizer.ggml.*` keys of one file. Methods take a key without that prefix."""

    def __init__(self, metadata: Mapping[str, Any], source: str) -> None:
        self.source = source
        self._metadata = metadata
        self.tokens = self.array("tokens", str)
        if not self.tokens:
            raise self.fault("tokens", "is empty")
        if max(map(len, self.tokens)) > _MAX_TOKEN_CHARACTERS:
            raise self.fault("tokens", f"has a token of over {_MAX_TOKEN_CHARACTERS:,} characters")
        types = self.per_token("token_type", int, default=TokenType.NORMAL)
        if unknown := set(types) - set(TokenType):
            raise self.fault("token_type", f"holds {min(unknown)}, which is not a type")
        self.types = [
            TokenType.USER_DEFINED
            if type == TokenType.CONTROL and token in VISIBLE_TOKENS
            else type
            for token, type in zip(self.tokens, types, strict=True)
        ]

    def value(self, key: str, kind: type[T], default: T) -> T:
        value = self._metadata.get(f"tokenizer.ggml.{key}", default)
        if type(value) is not kind:
            raise self.fault(key, f"must be of type {kind.__name__}")
        return value

    def array(self, key: str, kind: type[T]) -> list[T]:
        values = self._metadata.get(f"tokenizer.ggml.{key}")
        if values is None:
            raise self.fault(key, "is missing")
        # A GGUF array has one element type, so the first element speaks for all.
        if not isinstance(values, list) or (values and type(values[0]) is not kind):
            raise self.fault(key, f"must be an array of {kind.__name__}")
        return values

    def per_token(self, key: str, kind: type[T], default: T) -> list[T]:
        if f"tokenizer.ggml.{key}" not in self._metadata:
            return [default] * len(self.tokens)
        values = self.array(key, kind)
        if len(values) != len(self.tokens):
            raise self.fault(key, f"has {len(values)} entries for {len(self.tokens)} tokens")
        return values

    def special_id(self, role: str, default: int | None = None) -> int | None:
        """The token with a role such as "bos", or None if the file says that there is none."""
        key = f"{role}_token_id"
        id = self.value(key, int, -1 if default is None else default)
        if id in (-1, 2**32 - 1):
            return None
        if not 0 <= id < len(self.tokens):
            raise self.fault(key, f"is {id}, outside the {len(self.tokens)} tokens")
        return id

    def byte_ids(self) -> list[int]:
        """The token for each byte, in a vocabulary that falls back to bytes."""
        ids = {self.tokens[id]: id for id, type in enumerate(self.types) if type == TokenType.BYTE}
        names = [f"<0x{byte:02X}>" for byte in range(256)]
        if ids.keys() != set(names):
            raise self.fault("tokens", "must have the 256 byte tokens <0x00> to <0xFF>")
        return [ids[name] for name in names]

    def fault(self, key: str, problem: str) -> FormatError:
        return FormatError(f"{self.source}: tokenizer.ggml.{key} {problem}")
