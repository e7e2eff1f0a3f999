"""Lists the models on this machine, and deletes those that are conversions or GGUF downloads."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from huggingface_hub import scan_cache_dir

from draftline.errors import Error, UnsupportedError
from draftline.hub import cache, checkpoints, ollama
from draftline.hub.download import hub_cache, on_disk
from draftline.hub.gguf_names import TARGET_KINDS, choose_gguf, part_names, tags
from draftline.hub.resolve import DEFAULT_QUANT, local_checkpoint, local_path, parse_hub_name

Kind = Literal["converted", "converted folder", "GGUF", "safetensors", "Ollama"]


@dataclass(frozen=True)
class Entry:
    name: str
    kind: Kind
    files: list[Path]
    size: int
    modified: float


def entries() -> list[Entry]:
    """From draftline's cache, the Hugging Face cache and Ollama's store, by name."""
    found = [entry for name in _repositories() for entry in _repository_entries(name)]
    for folder in cache.cache_root().glob("converted/*"):
        found += _entry(folder.name, "converted folder", sorted(folder.glob("*.gguf")))
    for model in ollama.stored_models():
        found += _entry(model.name, "Ollama", [model.path])
    return sorted(found, key=lambda entry: entry.name.lower())


def meant_by(name: str) -> list[Entry]:
    """The entries that `remove` may delete, for a name as it is listed or as a model is loaded."""
    own = [entry for entry in entries() if entry.kind not in ("safetensors", "Ollama")]
    if found := [entry for entry in own if entry.name.lower() == name.lower()]:
        return found
    if ollama.find(name):
        raise UnsupportedError(f"{name} is in Ollama's store; delete it with `ollama rm`")
    if local_path(name).is_file():
        raise ValueError(f"{name} is a file of your own; rm deletes only from the caches")
    if local := local_checkpoint(name):
        source, quant = local
        folder = checkpoints.cache_folder(source.resolve(), quant, None)
        found = [entry for entry in own if entry.files[0].parent == folder]
    else:
        repository, tag = parse_hub_name(name)
        found = _tagged(repository, tag, [e for e in own if _is_of(e, repository)])
    if not found:
        raise FileNotFoundError(f"{name} has no conversion or GGUF download; see `draftline list`")
    return found


def remove(entry: Entry) -> None:
    """Deletes an entry's files, and what refers to them."""
    if shared := [file for file in entry.files if file.is_relative_to(hub_cache())]:
        info, paths = scan_cache_dir(hub_cache()), {f.parent.resolve() / f.name for f in shared}
        revisions = (revision for repo in info.repos for revision in repo.revisions)
        files = [file for each in revisions for file in each.files if file.file_path in paths]
        info.delete_files(*files).execute()
    for file in set(entry.files) - set(shared):
        cache.discard(file)
    if left := [file for file in entry.files if file.exists()]:
        raise Error(f"cannot delete {left[0]}: a running model has it open, or it is read-only")
    folder = cache.repository_folder(entry.name.partition(":")[0])
    for record in folder.glob("*.json"):
        if cache.recorded_model(record) is None:
            record.unlink()
    with suppress(OSError):
        (entry.files[0].parent if entry.kind == "converted folder" else folder).rmdir()


def checkpoint_of(entry: Entry) -> Entry | None:
    """The downloaded safetensors that a conversion was made from."""
    found = _repository_entries(entry.name.partition(":")[0]) if entry.kind == "converted" else ()
    return next((other for other in found if other.kind == "safetensors"), None)


def _is_of(entry: Entry, repository: str) -> bool:
    return entry.name.lower().startswith(f"{repository.lower()}:")


def _tagged(repository: str, tag: str | None, own: list[Entry]) -> list[Entry]:
    """What the name would load, of one repository's entries."""
    converted = [e for e in own if e.kind == "converted"]
    if found := [e for e in converted if e.name.endswith(f":{tag or DEFAULT_QUANT}")]:
        return found
    downloads = [entry for entry in own if entry.kind == "GGUF"]
    files = {f for s in on_disk(repository, cache.repository_folder(repository)) for f in s.files}
    parts = choose_gguf(repository, files, tag, TARGET_KINDS, optional=True)
    names = [f"{repository}:{tag}" for tag, first in tags(files).items() if first in parts]
    return [entry for entry in downloads if entry.name in names]


def _repositories() -> list[str]:
    folders = [*cache.cache_root().glob("hub/*--*"), *hub_cache().glob("models--*--*")]
    return sorted({f.name.removeprefix("models--").replace("--", "/", 1) for f in folders})


def _repository_entries(name: str) -> Iterator[Entry]:
    folder = cache.repository_folder(name)
    conversions: dict[str, list[Path]] = {}  # a drafter has one for each target
    for path in sorted(folder.glob("*.gguf")):
        if cache.CONVERSION_NAME.fullmatch(path.name):
            conversions.setdefault(unquote(path.name.partition("-")[0]), []).append(path)
    for quant, paths in conversions.items():
        yield from _entry(f"{name}:{quant}", "converted", paths)

    snapshots, copies = list(on_disk(name, folder)), dict[str, list[Path]]()
    for snapshot in snapshots:
        for file in snapshot.files:
            copies.setdefault(file, []).append(snapshot.folder / file)
    for tag, first in tags(copies).items():
        paths = [path for part in part_names(first) for path in copies.get(part, ())]
        yield from _entry(f"{name}:{tag}", "GGUF", paths)
    for snapshot in [each for each in snapshots if each.has_checkpoint][:1]:
        with suppress(Error, OSError, ValueError):  # another tool's model, of a kind we can't run
            checkpoints.is_block_drafter(snapshot.folder)
            yield from _entry(name, "safetensors", sorted(snapshot.folder.glob("*.safetensors")))


def _entry(name: str, kind: Kind, files: list[Path]) -> Iterator[Entry]:
    """Nothing if there are no files, or another process has just deleted one."""
    with suppress(FileNotFoundError):
        if states := {path.resolve(): path.stat() for path in files}.values():
            size, modified = sum(s.st_size for s in states), max(s.st_mtime for s in states)
            yield Entry(name, kind, files, size, modified)
