"""A bounds-checked, memory-mapped reader of safetensors checkpoints."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.convert.config import MAX_JSON_BYTES, Config
from draftline.convert.files import weight_files
from draftline.errors import FormatError, UnsupportedError

# NumPy has no bfloat16, so its bits are held as integers.
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_TABLE_DTYPES = {"I64": "<i8", "I32": "<i4", "BOOL": "?"}
# A reduced draft vocabulary, and routing by token: the only tensors that are not weights.
_TABLES = ("d2t", "t2d", "tid2eid")

Skip = Callable[[str], object]  # true for the name of a tensor that is not wanted


@dataclass(frozen=True)
class StoredTensor:
    type: str  # such as "BF16", spelled as in GGUF
    raw: NDArray[Any]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.raw.shape

    def floats(self) -> NDArray[np.float32]:
        if self.type == "BF16":
            return (self.raw.astype(np.uint32) << 16).view(np.float32)
        return self.raw.astype(np.float32)


def read_checkpoint(folder: Path, skip: Skip = lambda _: False) -> dict[str, StoredTensor]:
    """The tensors of a folder's one weight file, or of the shards that its index lists."""
    tensors: dict[str, StoredTensor] = {}
    for shard in weight_files(folder):
        for name, tensor in read_file(shard, skip).items():
            if name in tensors:
                raise FormatError(f"{folder}: tensor {name} is in two shards")
            tensors[name] = tensor
    return tensors


def read_file(path: Path, skip: Skip = lambda _: False) -> dict[str, StoredTensor]:
    if path.stat().st_size < 8:
        raise FormatError(f"{path}: too short to be a safetensors file")
    file = np.asarray(np.memmap(path, dtype=np.uint8, mode="r"))
    length = int.from_bytes(file[:8].tobytes(), "little")
    if length > min(len(file) - 8, MAX_JSON_BYTES):
        raise FormatError(f"{path}: a header of {length} bytes is too long for a safetensors file")
    header = Config.parse(file[8 : 8 + length].tobytes(), path)
    data = file[8 + length :]
    tensors = {
        name: _read_tensor(header.section(name), name, data)
        for name in header.values
        if name != "__metadata__" and not skip(name)
    }
    # Otherwise a small file could describe a model of any size.
    spans = sorted((*header.values[name]["data_offsets"], name) for name in tensors)
    for (_, end, first), (begin, _, second) in pairwise(spans):
        if begin < end:
            raise FormatError(f"{path}: tensors {first} and {second} overlap")
    return tensors


def _read_tensor(entry: Config, name: str, data: NDArray[np.uint8]) -> StoredTensor:
    type = entry.get("dtype", str)
    dtypes = _TABLE_DTYPES if name.rpartition(".")[2] in _TABLES else _DTYPES
    if type not in dtypes:
        raise UnsupportedError(
            f"{entry.source}: tensor {name} has type {type}; supported: {', '.join(dtypes)}"
        )
    shape, offsets = entry.items("shape", int), entry.items("data_offsets", int)
    if len(offsets) != 2 or not 0 <= offsets[0] <= offsets[1] <= len(data):
        raise entry.fault(
            "data_offsets", f"{offsets!s:.80} lie outside the {len(data)} bytes of data"
        )
    begin, end = offsets
    valid = len(shape) <= 8 and all(size > 0 for size in shape)
    if not valid or prod(shape) * np.dtype(dtypes[type]).itemsize != end - begin:
        raise entry.fault(
            "shape", f"{shape!s:.80} does not match its {end - begin} bytes of {type}"
        )
    return StoredTensor(type, data[begin:end].view(dtypes[type]).reshape(shape))
