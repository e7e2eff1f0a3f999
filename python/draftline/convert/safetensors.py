"""A checkpoint's tensors, opened with the safetensors library and read a few rows at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (registers bfloat16 with NumPy)
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from draftline.convert.files import weight_files
from draftline.convert.layout import Shape
from draftline.errors import FormatError, UnsupportedError

_FLOAT_TYPES: tuple[str, ...] = ("F32", "F16", "BF16")
_TABLE_TYPES = ("I64", "I32", "BOOL")
_TABLES = ("d2t", "t2d", "tid2eid")  # a reduced draft vocabulary, and MoE routing by token id
_MXFP4_PARTS = ("_proj_blocks", "_proj_scales")  # of gpt-oss's experts
_CHUNK_VALUES = 1 << 17  # few enough that the quantizers' temporaries stay in the CPU's cache


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file or in memory, or a range of one expert's rows in a stack of experts."""

    type: str  # such as "BF16", spelled as in GGUF
    shape: Shape
    data: Any  # a safetensors slice or an array, which are indexed alike
    expert: tuple[int, ...] = ()
    first_row: int = 0

    def chunks(self, rows: NDArray[np.intp] | None = None) -> Iterator[NDArray[Any]]:
        """Reads all rows, or these in this order, a few at a time."""
        order = self.first_row + (np.arange(self.shape[0]) if rows is None else rows)
        step = max(1, _CHUNK_VALUES // prod(self.shape[1:]))
        for start in range(0, len(order), step):
            chunk = order[start : start + step]
            runs = np.split(chunk, np.flatnonzero(np.diff(chunk) != 1) + 1)
            spans = [slice(int(run[0]), int(run[-1]) + 1) for run in runs]
            yield np.concatenate([self.data[(*self.expert, span)] for span in spans])


def read_tensors(folder: Path, skip: Callable[[str], object]) -> Iterator[tuple[str, StoredTensor]]:
    """The name and the tensor of everything in a checkpoint for whose name `skip` is false."""
    for path in weight_files(folder):
        yield from read_file(path, skip)


def read_file(path: Path, skip: Callable[[str], object]) -> Iterator[tuple[str, StoredTensor]]:
    try:
        file: Any = safe_open(path, "numpy")  # its methods have no annotations
    except SafetensorError as error:
        raise FormatError(f"{path}: damaged or incomplete safetensors file: {error}") from None
    for name in file.offset_keys():
        if skip(name):
            continue
        data = file.get_slice(name)
        types: tuple[str, ...]
        types = _TABLE_TYPES if name.rpartition(".")[2] in _TABLES else _FLOAT_TYPES
        types = ("U8",) if name.endswith(_MXFP4_PARTS) else types
        if (type := data.get_dtype()) not in types:
            raise UnsupportedError(
                f"{path}: tensor {name} has type {type}; supported: {', '.join(types)}"
            )
        yield name, StoredTensor(type, tuple(data.get_shape()), data)
