"""Output files: which existing file a command may replace, and replacing it atomically."""

import fcntl
import glob
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal

from draftline import _core
from draftline.errors import Error
from draftline.fingerprint import FINGERPRINT_KEY

Command = Literal["convert", "synth", "train"]

SYNTH_SUFFIX = " (random weights)"  # ends the `general.name` of what `synth` writes
# The `general.*` keys of a conversion. Only llama.cpp's have size_label: the loader relies on that.
_CONVERSION_KEYS = {"architecture", "type", "name", "file_type", "quantization_version"}


class WriteError(Error, OSError):
    """The system refused to write a file, for example because the disk is full."""


def check_output(
    output: Path, command: Command, inputs: Sequence[Path] = (), *, force: bool = False
) -> None:
    """Refuses, before the work starts, an output path that would fail or destroy a file.

    Without `force`, `command` may replace only an empty file or a writable one that it wrote.
    """
    _check_destination(output)
    if output.resolve() in (path.resolve() for path in inputs):
        raise ValueError(f"cannot write {output}: it is one of the inputs")
    if force or not output.exists():
        return
    if not output.stat().st_mode & stat.S_IWUSR:
        raise ValueError(f"{output} is write-protected; --force replaces it")
    if output.stat().st_size and _written_by(output) != command:
        raise ValueError(
            f"{output} exists and was not written by `draftline {command}`; --force replaces it"
        )


@contextmanager
def replacing(path: Path, *, private: bool = False) -> Iterator[Path]:
    """Yields a temporary file that becomes `path` on success, so no reader sees half a file.

    Only its owner can read it if `private` is set, or if that is so of the file that it replaces.
    """
    _check_destination(path)
    private = private or (path.exists() and not path.stat().st_mode & (stat.S_IRGRP | stat.S_IROTH))
    # A writer holds a lock on its temporary file, so an unlocked one is a killed run's.
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.{'[0-9a-f]' * 8}.partial"):
        with suppress(OSError), leftover.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            leftover.unlink()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch(0o600 if private else 0o666, exist_ok=False)
        with partial.open("r+b") as file:
            with suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield partial
            partial.replace(path)
    except OSError as error:
        raise WriteError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()


def is_private(folder: Path, files: Sequence[Path], output: Path) -> bool:
    """Whether other users are kept from these files by a mode that does not also cover `output`."""
    folders = {folder.resolve(), *folder.resolve().parents} - set(output.resolve().parents)
    readable = all(file.stat().st_mode & stat.S_IROTH for file in files)
    return not (readable and all(each.stat().st_mode & stat.S_IXOTH for each in folders))


def any_private(groups: Iterable[Sequence[Path]], output: Path) -> bool:
    """`is_private` for several inputs, each given as its files, which share a folder."""
    return any(is_private(files[0].parent, files, output) for files in groups)


def _check_destination(path: Path) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise ValueError(f"cannot write {path}: it exists and is not a regular file")


def _written_by(path: Path) -> Command | None:
    try:
        metadata = _core.GgufFile(path).metadata()
    except (Error, OSError):
        return None
    if FINGERPRINT_KEY in metadata:
        return "train"
    general = {key.removeprefix("general.") for key in metadata if key.startswith("general.")}
    if {key for key in general if not key.startswith("sampling.")} != _CONVERSION_KEYS:
        return None
    return "synth" if str(metadata["general.name"]).endswith(SYNTH_SUFFIX) else "convert"
