"""Output files: which existing file a command may replace, and who may read a new one."""

import stat
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from draftline import _core
from draftline.atomic import check_destination
from draftline.errors import Error
from draftline.fingerprint import FINGERPRINT_KEY

Command = Literal["convert", "synth", "train"]

SYNTH_SUFFIX = " (random weights)"  # ends the `general.name` of what `synth` writes
# The `general.*` keys of a conversion. Only llama.cpp's have size_label: the loader relies on that.
_CONVERSION_KEYS = {"architecture", "type", "name", "file_type", "quantization_version"}


def check_output(
    output: Path, command: Command, inputs: Sequence[Path] = (), *, force: bool = False
) -> None:
    """Refuses, before the work starts, an output path that would fail or destroy a file.

    Without `force`, `command` may replace only an empty file or a writable one that it wrote.
    """
    check_destination(output)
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


def is_private(folder: Path, files: Sequence[Path], output: Path) -> bool:
    """Whether other users are kept from these files by a mode that does not also cover `output`."""
    folders = {folder.resolve(), *folder.resolve().parents} - set(output.resolve().parents)
    readable = all(file.stat().st_mode & stat.S_IROTH for file in files)
    return not (readable and all(each.stat().st_mode & stat.S_IXOTH for each in folders))


def any_private(groups: Iterable[Sequence[Path]], output: Path) -> bool:
    """`is_private` for several inputs, each given as its files, which share a folder."""
    return any(is_private(files[0].parent, files, output) for files in groups)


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
