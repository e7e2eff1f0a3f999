"""draftline's cache folder, which holds converted models and may be shared by many processes.

Finding a model takes no lock and need not write, so a filled cache may be read-only.
"""

import fcntl
import hashlib
import json
import os
import re
import sys
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import platformdirs
import xxhash

from draftline import _core
from draftline.errors import Error
from draftline.hub import ollama
from draftline.hub.gguf_names import TARGET_KINDS, kind_of

# Part of a conversion's file name. Raise it when the converter's output is corrected.
VERSION = "v2"
CONVERSION_NAME = re.compile(r"(\w+-)*[0-9a-f]{12}\.gguf")

_BLOCK_BYTES = 1 << 26  # that one thread hashes at a time


def cache_root() -> Path:
    return platformdirs.user_cache_path("draftline")


def repository_folder(name: str) -> Path:
    """Holds the conversions of a hub repository, and records of what its names mean."""
    return cache_root() / "hub" / name.replace("/", "--")


def recorded_model(record: Path) -> Path | None:
    """The GGUF model whose parts a record lists, if it is still whole."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        first = Path(json.loads(record.read_bytes())[0])
        # Version 1 recorded relative paths, and could take a draft head for the model.
        trusted = first.is_absolute() or kind_of(str(first)) in TARGET_KINDS
        if trusted and is_whole(record.parent / first):
            return record.parent / first
    return None


def digest(*parts: object) -> str:
    """A short hash of these values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def file_state(file: Path) -> str:
    """Changes when a file is written to or replaced."""
    status = file.stat()
    # tar and cp can preserve the size and mtime of other content, but not the ctime.
    return digest(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def file_digest(file: Path) -> str:
    """A hash of a file's content. A large file's is remembered until it is written or replaced."""
    size, state, memo = (
        file.stat().st_size,
        file_state(file),
        cache_root() / "digests" / digest(file),
    )
    if size <= _BLOCK_BYTES:
        return _block_digest(file, 0)
    with suppress(OSError, ValueError, LookupError):
        return str(json.loads(memo.read_bytes())[state])
    with ThreadPoolExecutor(_core.default_threads()) as pool:
        blocks = pool.map(partial(_block_digest, file), range(0, size, _BLOCK_BYTES))
        content = xxhash.xxh3_128_hexdigest("".join(blocks).encode())
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(json.dumps({state: content}))
    return content


def _block_digest(file: Path, start: int) -> str:
    content = xxhash.xxh3_128()
    with file.open("rb") as stream:
        stream.seek(start)
        while stream.tell() < start + _BLOCK_BYTES and (chunk := stream.read(1 << 18)):
            content.update(chunk)
    return content.hexdigest()


def is_whole(path: Path) -> bool:
    """Whether a GGUF model has a valid header, all its parts, and the bytes of all its tensors."""
    with suppress(Error, OSError):
        return _core.GgufFile(path) is not None
    return False


def title(path: Path) -> str | None:
    """The name of a model whose file is named by a hash: a conversion, or one of Ollama's."""
    if CONVERSION_NAME.fullmatch(path.name) and path.is_relative_to(cache_root()):
        with suppress(Error, OSError):
            name = _core.GgufFile(path).metadata().get("general.name")
            return name if isinstance(name, str) and name.isprintable() else None
    return ollama.name_of(path)


def display_name(path: Path) -> str:
    """What to call a model in messages."""
    return title(path) or path.name


def outdated(folder: Path, prefix: str = "") -> list[Path]:
    """The conversions in `folder` that an earlier version made."""
    paths = [path for path in folder.glob(f"{prefix}*") if f"{VERSION}-" not in path.name]
    return [path for path in paths if CONVERSION_NAME.fullmatch(path.name) and is_whole(path)]


def fall_back(earlier: list[Path], error: Exception) -> Path:
    """An earlier version's conversion, in place of one that `error` prevented."""
    if not earlier:
        raise error
    announce(f"Using an earlier version's conversion, since a new one failed: {error}")
    return min(earlier)


def target_key(target: Path | None) -> str | None:
    """A block drafter's conversion copies from its target's metadata, so each target has one."""
    return digest(_core.GgufFile(target).metadata()) if target else None


def announce(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lets one process at a time write in `folder`, which is removed again if it stays empty."""
    from filelock import FileLock, Timeout

    lock = FileLock(cache_root() / "locks" / digest(folder.name))
    try:
        held = lock.acquire(blocking=False)
    except Timeout:
        announce(f"Waiting for another process that is writing to {folder}")
        held = lock.acquire()
    with held:
        folder.mkdir(parents=True, exist_ok=True)
        for abandoned in folder.glob(".*.partial"):
            abandoned.unlink()
        try:
            yield
        finally:
            with suppress(OSError):
                folder.rmdir()


def pin(user: object, *paths: Path | None) -> None:
    """Keeps `discard`, in any process, from deleting these conversions while `user` is alive."""
    for path in (path for path in paths if path and CONVERSION_NAME.fullmatch(path.name)):
        with suppress(OSError):
            descriptor = os.open(path, os.O_RDONLY)
            weakref.finalize(user, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # filelock's are exclusive


def discard(path: Path) -> None:
    """Deletes an outdated conversion, unless it is pinned."""
    with suppress(OSError), path.open("r+b") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        path.unlink()
