"""The file format of saved sessions and prefixes, which docs/caching.md specifies."""

import os
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import xxhash

from draftline import arguments
from draftline.atomic import replacing
from draftline.errors import FormatError, MismatchError, UnsupportedError

MAGIC = b"DRAFTSES"
VERSION = 1

_HEADER = struct.Struct("<8sII12s12s")  # magic, version, token count, model id, cache id
_CHECKSUM = struct.Struct("<Q")

Write = Callable[[bytes | memoryview], None]


class Saved(NamedTuple):
    tokens: list[int]
    state: memoryview | None  # None if it was computed in a way that gives other bits


def write(
    path: str | os.PathLike[str],
    ids: tuple[bytes, bytes],
    tokens: list[int],
    save_state: Callable[[Write], None],
) -> None:
    """Writes all or nothing, for the owner alone. `ids` are the model's and the cache's."""
    path = _as_path(path)
    if path.is_file() and _start_of(path) not in (b"", MAGIC):
        raise ValueError(f"{path} exists and is not a saved session; delete it to use its name")
    checksum = xxhash.xxh3_64()
    with replacing(path, private=True) as partial, partial.open("wb") as file:

        def add(data: bytes | memoryview) -> None:
            checksum.update(data)
            file.write(data)

        add(_HEADER.pack(MAGIC, VERSION, len(tokens), *ids))
        add(struct.pack(f"<{len(tokens)}i", *tokens))
        save_state(add)
        file.write(_CHECKSUM.pack(checksum.intdigest()))
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def reading(path: str | os.PathLike[str], ids: tuple[bytes, bytes]) -> Iterator[Saved]:
    """Checks every byte first, and names the file if the engine then finds fault with its cache."""
    saved = _read(_as_path(path), ids)
    try:
        yield saved
    except FormatError as error:
        raise FormatError(f"{path} is damaged: {error}") from None


def _read(path: Path, ids: tuple[bytes, bytes]) -> Saved:
    if not path.exists():
        raise FileNotFoundError(f"there is no saved session {path}")
    if not path.is_file() or _start_of(path) != MAGIC:
        raise FormatError(f"{path} is not a saved session")
    data = memoryview(path.read_bytes())
    body, stored = data[: -_CHECKSUM.size], data[-_CHECKSUM.size :]
    if len(body) < _HEADER.size or stored != _CHECKSUM.pack(xxhash.xxh3_64_intdigest(body)):
        raise FormatError(f"{path} is damaged or cut short: its checksum does not match")
    _, version, count, model_id, cache_id = _HEADER.unpack_from(body)
    if version != VERSION:
        raise UnsupportedError(
            f"{path} has format version {version}, and this draftline reads version {VERSION}"
        )
    if model_id != ids[0]:
        raise MismatchError(f"{path} was saved with another model, or another quantization of it")
    end = _HEADER.size + 4 * count
    if end > len(body):
        raise FormatError(f"{path} is damaged: it has fewer than its {count} tokens")
    tokens = list(struct.unpack_from(f"<{count}i", body, _HEADER.size))
    return Saved(tokens, body[end:] if cache_id == ids[1] else None)


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        arguments.refuse_type("path", "a string or a path", path)
    return Path(path).expanduser()


def _start_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC))
    except OSError as error:
        raise FormatError(f"cannot read {path}: {error.strerror}") from error
