"""From a model's name to a GGUF file on this machine.

The hub client and the converter are slow to import, and a model that is already here needs neither.
"""

import json
import os
import re
from pathlib import Path

from draftline.convert.config import MAX_NAME_BYTES, Config
from draftline.convert.quant_names import parse_quant
from draftline.errors import HubError
from draftline.hub import cache

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_DEFAULT_QUANT = "Q8_0"
_HUB_NAME = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?::(\w[\w.-]*))?", re.ASCII)


def resolve_target(name: str | os.PathLike[str] | None) -> Path:
    """The GGUF file for a GGUF path, "folder[:QUANT]", "owner/repo[:QUANT]", or the default."""
    return _resolve(DEFAULT_MODEL if name is None else name, target=None)


def resolve_draft(name: str | os.PathLike[str], target: Path) -> Path:
    """Like `resolve_target`, for a drafter of the GGUF file `target`."""
    return _resolve(name, Path(target))


def resolve_checkpoint(name: str) -> Path:
    """The safetensors folder for a path, or for "owner/repo", which is downloaded."""
    if (path := local_path(name)).exists():
        return path
    repository, quant = _parse_hub_name(name)
    if quant:
        raise ValueError(f"name the checkpoint as {repository}, and its quantization with --quant")
    from draftline.hub import download as hub

    found = hub.Repository.look_up(repository)
    if not found.has_checkpoint:
        raise HubError(f"{repository} has no safetensors checkpoint; GGUF files run as they are")
    return found.download_checkpoint()


def local_path(name: str | os.PathLike[str]) -> Path:
    """Expands "~" as a shell does, which leaves "~word" alone if there is no such user."""
    try:
        return Path(name).expanduser()
    except RuntimeError:
        return Path(name)


def _resolve(name: str | os.PathLike[str], target: Path | None) -> Path:
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"a model is a path or a hub name, got {type(name).__name__}")
    if name == "":
        raise ValueError("a model's name must not be empty")
    path = local_path(name)
    if path.is_dir():
        return _resolve_folder(path, None, target)
    if path.exists():
        if path.suffix == ".safetensors":
            raise ValueError(f"{path} is only part of a checkpoint; give the folder that holds it")
        return path
    stem, _, suffix = path.name.rpartition(":")
    if stem and (path.parent / stem).is_dir():
        return _resolve_folder(path.parent / stem, parse_quant(suffix), target)
    return _resolve_hub_name(*_parse_hub_name(name), target)


def _parse_hub_name(name: str | os.PathLike[str]) -> tuple[str, str | None]:
    """The repository and the quantization in a name that is no local path."""
    path = Path(name)
    hub_name = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if hub_name is None:
        raise FileNotFoundError(f"{name} does not exist, and is not a hub name (owner/repo)")
    repository, quant = hub_name.groups()
    # "models/m.gguf" has the form of a hub name too, and a typing error should not go online.
    if quant is None and (path.suffix in (".gguf", ".safetensors") or path.parent.is_dir()):
        raise FileNotFoundError(f"{name} does not exist")
    return repository, quant and quant.upper()


def _resolve_folder(source: Path, quant: str | None, target: Path | None) -> Path:
    if not (source / "config.json").is_file():
        raise FileNotFoundError(f"{source} has no config.json; for a GGUF model, name its file")
    source = source.resolve()
    key = cache.digest(source, target and target.resolve())
    label = "-".join(filter(None, (source.name, quant, key)))
    while len(os.fsencode(label)) > MAX_NAME_BYTES:
        label = label[1:]
    folder = cache.cache_root() / "converted" / label
    inputs = [file for file in (*source.iterdir(), target) if file and file.is_file()]
    output = folder / f"{cache.stamp(inputs)}.gguf"

    def make() -> Path:
        _convert(source.name, source, output, quant, _needed_target(source, target))
        for outdated in set(folder.glob("*.gguf")) - {output}:
            outdated.unlink()
        return output

    return cache.find_or_make(folder, lambda: output if output.is_file() else None, make)


def _resolve_hub_name(name: str, quant: str | None, target: Path | None) -> Path:
    folder = cache.cache_root() / "hub" / name.replace("/", "--")
    # Which of a repository's GGUF files this name stands for. Written once they are all here.
    record = folder / f"{quant or 'default'}.json"

    def converted(target: Path | None) -> Path:
        """A block drafter holds its target's tokenizer, so each target has its own copy."""
        return folder / f"{quant or _DEFAULT_QUANT}-{cache.stamp([target] if target else [])}.gguf"

    def find() -> Path | None:
        files = filter(Path.is_file, (converted(target), converted(None)))
        return next(files, None) or _recorded_file(record)

    def make() -> Path:
        from draftline.hub import download as hub

        repository = hub.Repository.look_up(name)
        if parts := repository.choose_gguf(quant):
            for part in parts:
                cache.announce(f"Downloading {part} from {name}")
                repository.download(part, folder)
            record.write_text(json.dumps(parts))
            return folder / parts[0]
        recipe = parse_quant(quant or _DEFAULT_QUANT)
        source = repository.download_checkpoint()
        needed = _needed_target(source, target)
        _convert(name, source, converted(needed), recipe, needed)
        return converted(needed)

    return cache.find_or_make(folder, find, make)


def _recorded_file(record: Path) -> Path | None:
    try:
        parts: list[Path] = [record.parent / part for part in json.loads(record.read_bytes())]
    except (FileNotFoundError, ValueError):  # not written yet, or only in part
        return None
    return parts[0] if parts and all(part.is_file() for part in parts) else None


def _needed_target(source: Path, target: Path | None) -> Path | None:
    """None for an ordinary model, which keeps its own tokenizer even when it drafts."""
    from draftline.convert.hf_model import read_layout

    return target if read_layout(Config.read(source / "config.json")).taps else None


def _convert(name: str, source: Path, output: Path, quant: str | None, target: Path | None) -> None:
    from draftline.convert.checkpoint import convert

    cache.announce(f"Converting {name} to {quant or 'GGUF'}; this is done once")
    convert(source, output, quant=quant, target=target, title=name)
