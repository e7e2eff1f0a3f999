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
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from draftline import _core
from draftline.errors import Error

# Part of a conversion's file name. Raise it when the converter's output is corrected.
VERSION = "v2"
CONVERSION_NAME = re.compile(r"(\w+-)*[0-9a-f]{12}\.gguf")


def cache_root() -> Path:
    return platformdirs.user_cache_path("draftline")


def digest(*parts: object) -> str:
    """A short hash of these values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def file_digest(file: Path) -> str:
    """The SHA-256 of a file, which is remembered until the file is written to or replaced."""
    status, memo = file.stat(), cache_root() / "digests" / digest(file)
    # tar and cp can preserve the size and mtime of other content, but not the ctime.
    state = digest(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    with suppress(OSError, ValueError, LookupError):
        return str(json.loads(memo.read_bytes())[state])
    content = hashlib.sha256()
    with file.open("rb") as stream:
        while chunk := stream.read(1 << 20):
            content.update(chunk)
    with suppress(OSError):
        memo.parent.mkdir(parents=True, exist_ok=True)
        memo.write_text(json.dumps({state: content.hexdigest()}))
    return content.hexdigest()


def is_whole(path: Path) -> bool:
    """Whether a GGUF model has a valid header, all its parts, and the bytes of all its tensors."""
    with suppress(Error, OSError):
        return _core.GgufFile(path) is not None
    return False


def title(path: Path) -> str | None:
    """The name of the checkpoint that `path` was converted from, if it is in the cache."""
    if CONVERSION_NAME.fullmatch(path.name) and path.is_relative_to(cache_root()):
        with suppress(Error, OSError):
            name = _core.GgufFile(path).metadata().get("general.name")
            return name if isinstance(name, str) and name.isprintable() else None
    return None


def display_name(path: Path) -> str:
    """What to call a model in messages. A conversion's own file name is only a hash."""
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
