"""The folder of downloaded and converted models, which several processes may fill at once."""

import fcntl
import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from draftline import _core

# Raising this disowns every conversion, and those from the hub cannot be made again offline. So it
# is only for a change that makes them unusable.
_CONVERTER_VERSION = 1
_STAMPED_NAME = re.compile(r"(\w+-)?[0-9a-f]{12}\.gguf")


def cache_root() -> Path:
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    # The XDG specification says to ignore an empty or relative setting.
    return (base if base.is_absolute() else Path.home() / ".cache") / "draftline"


def digest(*parts: object) -> str:
    """A short name for these values."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def stamp(files: Iterable[Path]) -> str:
    """A name for a conversion of these files, which changes when any of them does."""
    states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(files)]
    return digest(_CONVERTER_VERSION, states)


def title(path: Path) -> str | None:
    """The name of the model that a conversion in the cache was made from."""
    if not _STAMPED_NAME.fullmatch(path.name) or not path.is_relative_to(cache_root()):
        return None
    try:
        name = _core.GgufFile(path).metadata().get("general.name")
    except OSError:  # a newer conversion has replaced it
        return None
    return name if isinstance(name, str) and name.isprintable() else None


def display_name(path: Path) -> str:
    """The file's name, unless that is a stamp, which tells a reader nothing."""
    return title(path) or path.name


def find_or_make(folder: Path, find: Callable[[], Path | None], make: Callable[[], Path]) -> Path:
    """What `find` finds in `folder`, or else what `make` makes there, in one process at a time.

    Finding takes no lock and writes nothing, so a full cache may be read-only. In return, `make`
    must not let `find` see unfinished work.
    """
    if found := find():
        return found
    with _locked(folder):
        return find() or make()


def announce(message: str) -> None:
    """Explains a wait."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    # The system releases this kind of lock when its process dies, so it is never stale.
    with (folder / ".lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            announce(f"Waiting for another process that is writing to {folder}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        for abandoned in folder.glob(".*.partial"):
            abandoned.unlink()
        yield
