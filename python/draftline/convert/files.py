"""Which files of a checkpoint's folder a conversion reads, and which it refuses."""

from pathlib import Path

from draftline.convert import hf_tokenizer
from draftline.convert.config import MAX_NAME_BYTES, Config, check_file
from draftline.errors import FormatError, UnsupportedError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_ADAPTER = "a PEFT adapter is not supported; merge it into its base model with merge_and_unload()"
# Files that change what a checkpoint computes, in ways that conversion does not implement.
REFUSED_FILES = {
    "adapter_config.json": _ADAPTER,
    "adapter_model.safetensors": _ADAPTER,
    "adapter_model.bin": _ADAPTER,
    "mask_embedding.pt": "a separate mask embedding is not supported",
}


def input_files(folder: Path) -> list[Path]:
    """Every file whose contents decide the conversion. Raises if the folder has a refused one."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}; name the folder of a checkpoint")
    for name, problem in REFUSED_FILES.items():
        if (folder / name).is_symlink() or (folder / name).exists():
            raise UnsupportedError(f"{folder / name}: {problem}")
    if not check_file(folder / "config.json"):
        raise FileNotFoundError(f"{folder} has no config.json")
    settings = [folder / name for name in ("config.json", INDEX_FILE, *hf_tokenizer.FILES)]
    return [*filter(check_file, settings), *weight_files(folder)]


def weight_files(folder: Path) -> list[Path]:
    """A folder's one safetensors file, or the shards that its index lists."""
    single, index = folder / SINGLE_FILE, folder / INDEX_FILE
    names = set(read_index(index).values()) if check_file(index) else set()
    shards = [folder / name for name in sorted(names)]
    if check_file(single) and single not in shards:
        if any(shard.exists() for shard in shards):
            raise FormatError(f"{folder} has {SINGLE_FILE} and also shards; remove the older set")
        return [single]
    if not shards:
        raise FileNotFoundError(f"{folder} has neither {SINGLE_FILE} nor {INDEX_FILE}")
    for shard in shards:
        if not check_file(shard):
            raise FileNotFoundError(f"{folder} lacks the shard {shard.name}")
    return shards


def read_index(path: Path) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    listed = Config.read(path).section("weight_map")
    if not listed.values:
        raise FormatError(f"{path}: weight_map lists no tensors")
    for name in listed.values:
        shard = listed.get(name, str)
        plain = shard.isprintable() and shard.strip(".") and not set(shard) & set("/\\")
        if not plain or len(shard.encode()) > MAX_NAME_BYTES:
            raise listed.fault(name, f"names {shard!r:.80}, which is not a file beside the index")
    return listed.values
