"""Which files of a checkpoint's folder a conversion reads, and which it refuses."""

from pathlib import Path

from draftline.convert import hf_tokenizer
from draftline.convert.config import MAX_NAME_BYTES, Config, check_file
from draftline.errors import FormatError, UnsupportedError

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
_PICKLED_ADAPTER = "adapter_model.bin"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, _PICKLED_ADAPTER)

# Files that change what a checkpoint computes, in ways that conversion does not implement.
REFUSED_FILES = {"mask_embedding.pt": "a separate mask embedding is not supported"}


def input_files(folder: Path) -> list[Path]:
    """Every file whose contents decide the conversion. Raises if the folder has a refused one."""
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}; name the folder of a checkpoint")
    for name, problem in REFUSED_FILES.items():
        if (folder / name).is_symlink() or (folder / name).exists():
            raise UnsupportedError(f"{folder / name}: {problem}")
    has_adapter = any(check_file(folder / name) for name in ADAPTER_FILES)
    if not check_file(folder / "config.json"):
        hint = "; it holds an adapter, so give it as lora, with its base model" * has_adapter
        raise FileNotFoundError(f"{folder} has no config.json{hint}")
    settings = [folder / name for name in ("config.json", INDEX_FILE, *hf_tokenizer.FILES)]
    adapter = adapter_files(folder)[:2] if has_adapter else []
    return [*filter(check_file, settings), *weight_files(folder), *adapter]


def adapter_files(adapter: Path) -> list[Path]:
    """A GGUF adapter, or a PEFT folder's config and weights, and then any tokenizer's files."""
    if not adapter.is_dir():
        return [adapter]
    if check_file(adapter / _PICKLED_ADAPTER) and not check_file(adapter / ADAPTER_WEIGHTS):
        raise UnsupportedError(
            f"{adapter / _PICKLED_ADAPTER} is a pickle, which can run code; save it as safetensors"
        )
    required = [adapter / ADAPTER_CONFIG, adapter / ADAPTER_WEIGHTS]
    for path in required:
        if not check_file(path):
            raise FileNotFoundError(f"{adapter} has no {path.name}, which a PEFT adapter needs")
    return [*required, *filter(check_file, (adapter / name for name in hf_tokenizer.FILES))]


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
