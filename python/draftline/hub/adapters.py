"""Merges LoRA adapters into their models, in the cache."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from draftline.convert import hf_tokenizer
from draftline.convert.checkpoint import convert
from draftline.convert.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, adapter_files, input_files
from draftline.convert.lora import adapter_name
from draftline.convert.merge import merge
from draftline.convert.output import any_private
from draftline.errors import Error, HubError
from draftline.hub import cache, checkpoints, resolve
from draftline.hub.download import Snapshot, fetch
from draftline.hub.gguf_names import part_names


def resolve_adapter(name: str | os.PathLike[str]) -> Path:
    """The PEFT folder or GGUF adapter at a path, or a hub repository's, which is downloaded."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"lora must be a path or a hub name, got {type(name).__name__}")
    if name == "":
        raise ValueError("an adapter's name must not be empty")
    if (path := resolve.local_path(name)).exists():
        if path.suffix == ".safetensors":
            raise ValueError(f"{path} is only part of an adapter; give the folder that holds it")
        return path.resolve() if path.is_dir() else path.absolute()
    repository, file = resolve.parse_hub_name(name)
    return fetch(repository, partial(_download, file=file or ""))


def resolve_adapted(name: str | os.PathLike[str] | None, lora: str | os.PathLike[str]) -> Path:
    """The GGUF file of a target with an adapter. Safetensors are merged and then quantized."""
    adapter = resolve_adapter(lora)
    adapter_files(adapter)  # refuses a faulty one before the target is downloaded
    if local := resolve.local_checkpoint(name):
        folder, quant = local
        return _from_checkpoint(folder.resolve(), quant, folder.resolve().name, adapter)
    base = resolve.resolve_target(name).absolute()
    on_hub = name is None or not resolve.local_path(name).exists()
    if on_hub and base.is_relative_to(cache.cache_root()) and (repository := cache.title(base)):
        folder = resolve.resolve_checkpoint(f"hf.co/{repository}")
        return _from_checkpoint(folder, base.name.partition("-")[0], repository, adapter)
    write = partial(merge, base, adapter)
    parts = [base.with_name(part) for part in part_names(base.name)]
    return _cached(base, None, lambda: parts, cache.display_name(base), adapter, write)


def _from_checkpoint(folder: Path, quant: str | None, title: str, adapter: Path) -> Path:
    write = partial(convert, folder, quant=quant, lora=adapter, title=title, force=True)
    return _cached(folder, quant, partial(input_files, folder), title, adapter, write)


def _cached(
    base: Path,
    quant: str | None,
    base_files: Callable[[], list[Path]],
    title: str,
    adapter: Path,
    write: Callable[[Path], None],
) -> Path:
    """The file that `write` makes. It is named by its inputs, and replaces those of older ones."""

    def name() -> str:
        return checkpoints.conversion_name([*base_files(), *adapter_files(adapter)])

    output = checkpoints.cache_folder(adapter, quant, base, adapter_name(adapter)) / name()
    if not cache.is_whole(output):
        with cache.locked(output.parent):
            if not cache.is_whole(output):
                cache.announce(f"Merging {adapter_name(adapter)} into {title}; this is done once")
                write(output)
            if name() != output.name:
                output.unlink()
                raise Error(f"{adapter} or {base} changed while they were merged; load them again")
            for earlier in set(output.parent.glob("*.gguf")) - {output}:
                cache.discard(earlier)
    if any_private([base_files(), adapter_files(adapter)], output):
        with suppress(OSError):  # perhaps only since they were merged
            output.chmod(0o600)
    return output


def _download(snapshot: Snapshot, file: str) -> Path:
    """A repository's PEFT adapter, or else its one GGUF file that has `file` in its name."""
    if not file and ADAPTER_CONFIG in snapshot.files:
        wanted = (ADAPTER_CONFIG, *hf_tokenizer.FILES)
        present = [name for name in wanted if name in snapshot.files]
        return snapshot.download([*present, ADAPTER_WEIGHTS])
    found = [name for name in snapshot.files if name.endswith(".gguf") and file in name.upper()]
    if len(found) != 1:
        listed = ", ".join(sorted(found)) or "none"
        raise HubError(f"name one GGUF adapter of {snapshot.name} after a colon; found {listed}")
    return snapshot.download(found) / found[0]
