"""Which tokens a drafting model has in common with its target."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from draftline import _core
from draftline.errors import MismatchError
from draftline.text.tokenizer import Tokenizer, has_tokenizer
from draftline.text.vocabulary import TokenType

_TEXT = (TokenType.NORMAL, TokenType.BYTE)
_LONGEST_STAND_IN = 32  # bytes


@dataclass(frozen=True)
class TokenMap:
    to_drafter: list[int]  # for each of the target's tokens, the same or a stand-in
    to_target: list[int]  # for each of the drafter's, the same or -1

    def native(self) -> _core.TokenMap:
        return _core.TokenMap(self.to_drafter, self.to_target)


def map_tokens(target: Path, drafter: Path) -> TokenMap:
    """By id if the two files have one tokenizer, and otherwise by the bytes that tokens spell."""
    files = _core.GgufFile(target), _core.GgufFile(drafter)  # once, as a path may change files
    size, own_size = (_core.describe(file).vocabulary for file in files)
    metadata, own_metadata = (file.metadata() for file in files)
    tokens, own_tokens = _tokens(metadata), _tokens(own_metadata)
    if tokens is None or own_tokens is None:
        if size != own_size:
            raise MismatchError(
                f"the drafter {drafter} has {own_size} tokens and the target {size}, and "
                f"{target if tokens is None else drafter} has no tokenizer to match them by"
            )
    elif tokens[: len(own_tokens)] != own_tokens[: len(tokens)]:
        pair = Tokenizer(metadata, name=target.name), Tokenizer(own_metadata, name=drafter.name)
        mapped = intersect(*pair, size, own_size)
        if max(mapped.to_target) < 0:
            raise MismatchError(f"the drafter {drafter} has no token in common with {target}")
        return mapped
    return TokenMap(
        [id if id < own_size else 0 for id in range(size)],
        [id if id < size else -1 for id in range(own_size)],
    )


def intersect(target: Tokenizer, drafter: Tokenizer, size: int, own_size: int) -> TokenMap:
    """Token-level intersection, for models with `size` and `own_size` rows of embeddings."""
    theirs, own = _Spellings(target, size), _Spellings(drafter, own_size)
    to_drafter = [own.ids.get(key, -1) for key in theirs.keys]
    to_target = [theirs.ids.get(key, -1) for key in own.keys]
    # Families spell these differently.
    for id, own_id in (
        (target.eos_token, drafter.eos_token),
        (target.bos_token, drafter.bos_token),
    ):
        if id is not None and own_id is not None and id < size and own_id < own_size:
            to_drafter[id] = own_id if to_drafter[id] < 0 else to_drafter[id]
            to_target[own_id] = id if to_target[own_id] < 0 else to_target[own_id]
    pairs = zip(to_drafter, theirs.keys, strict=True)
    return TokenMap([own.stand_in(key) if id < 0 else id for id, key in pairs], to_target)


def _tokens(metadata: Mapping[str, Any]) -> list[str] | None:
    tokens = metadata.get("tokenizer.ggml.tokens")
    return tokens if has_tokenizer(metadata) and isinstance(tokens, list) else None


class _Spellings:
    """Keys a token of text by its bytes, a special one by its name, and padding by None."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self.keys: list[bytes | str | None] = [None] * size
        self.ids: dict[bytes | str | None, int] = {}
        for id in range(min(size, len(tokenizer))):
            if not (spelling := tokenizer.token_bytes(id, special=True)):
                continue
            type = tokenizer.token_type(id)
            key = self.keys[id] = spelling if type in _TEXT else spelling.decode("latin-1")
            # A model writes "A" with its own token, and not with the byte that spells the same.
            first = self.ids.setdefault(key, id)
            if type == TokenType.NORMAL and tokenizer.token_type(first) == TokenType.BYTE:
                self.ids[key] = id

    def stand_in(self, key: bytes | str | None) -> int:
        """The token for the longest ending of another vocabulary's, and failing that a newline."""
        text = key[-_LONGEST_STAND_IN:] if isinstance(key, bytes) else b""
        endings = (text[start:] for start in range(len(text)))
        return self.ids.get(next(filter(self.ids.__contains__, endings), b"\n"), 0)
