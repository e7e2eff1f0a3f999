"""Converts safetensors checkpoints into the cache."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from draftline.convert.checkpoint import convert
from draftline.convert.config import MAX_NAME_BYTES, Config
from draftline.convert.drafter import DrafterLayout
from draftline.convert.files import ADAPTER_CONFIG, input_files
from draftline.convert.hf_model import read_layout
from draftline.convert.output import is_private
from draftline.errors import Error
from draftline.hub import cache


def resolve_folder(source: Path, quant: str | None, target: Path | None) -> Path:
    """The conversion of a local folder, named by the content of the files that it reads."""
    source = source.resolve()
    inputs = input_files(source)
    needed, name = target if is_block_drafter(source) else None, conversion_name(inputs)
    folder = cache_folder(source, quant, cache.target_key(needed))
    if cache.is_whole(output := folder / name):
        if is_private(source, inputs, output):  # perhaps only since it was converted
            with suppress(OSError):
                output.chmod(0o600)
        return output
    try:
        convert_once(source.name, source, output, quant, needed, folder.glob("*.gguf"))
    except OSError as error:
        if source / ADAPTER_CONFIG in inputs:  # which version 1 ignored
            raise
        changed = max(path.stat().st_ctime for path in inputs)
        earlier = cache_folder(source, quant, target and target.resolve())  # as version 1 had it
        found = cache.outdated(folder) + cache.outdated(earlier)
        return cache.fall_back([path for path in found if path.stat().st_mtime >= changed], error)
    if conversion_name(input_files(source)) != name:
        output.unlink(missing_ok=True)
        raise Error(f"{source} changed while it was being converted; load it again")
    return output


def is_block_drafter(source: Path) -> bool:
    """Also raises for a config.json that cannot be converted."""
    return isinstance(read_layout(Config.read(source / "config.json")), DrafterLayout)


def convert_once(
    name: str, source: Path, to: Path, quant: str | None, target: Path | None, old: Iterable[Path]
) -> Path:
    """Converts `source`, unless another process just has, and then discards the `old` files."""
    with cache.locked(to.parent):
        if not cache.is_whole(to):
            cache.announce(f"Converting {name} to {quant or 'GGUF'}; this is done once")
            convert(source, to, quant=quant, target=target, title=name, force=True)
        for path in set(old) - {to}:
            cache.discard(path)
    return to


def cache_folder(source: Path, quant: str | None, target: object, name: str = "") -> Path:
    """`name` begins the label that `draftline list` shows, in place of the source's own."""
    label = "-".join(filter(None, (name or source.name, quant, cache.digest(source, target))))
    while len(os.fsencode(label)) > MAX_NAME_BYTES:
        label = label[1:]
    return cache.cache_root() / "converted" / label


def conversion_name(inputs: list[Path]) -> str:
    with ThreadPoolExecutor(8) as pool:
        hashes = list(pool.map(cache.file_digest, inputs))
    return f"{cache.VERSION}-{cache.digest([file.name for file in inputs], hashes)}.gguf"
