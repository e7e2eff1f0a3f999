"""GGUF tensor types: their block sizes, and quantizing values to them."""

from collections.abc import Iterable, Sequence
from functools import reduce
from math import prod

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline import _core
from draftline.errors import UnsupportedError

Floats = NDArray[np.float32]

_K_QUANTS = ("Q4_K", "Q5_K", "Q6_K")  # which the gguf package can only decode


def block_size(type: str) -> tuple[int, int]:
    """The values and the bytes in one block of a tensor type."""
    if type not in gguf.GGMLQuantizationType.__members__:
        raise UnsupportedError(f"the gguf package cannot write tensors of type {type}")
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


def byte_size(shape: Sequence[int], type: str) -> int:
    values, size = block_size(type)
    return prod(shape) // values * size


def column_importance(chunks: Iterable[Floats], type: str) -> Floats | None:
    """How much each column's error matters, guessed from a matrix's rows, if `type` can use that.

    An importance matrix would need calibration text. But the few inputs with very large activations
    leave a trace in the weights: their columns are much smaller or larger than the usual one.
    """
    if type not in _K_QUANTS:
        return None
    squares = reduce(np.add, (np.einsum("ij,ij->j", rows, rows) for rows in chunks))
    logs = np.log(squares.astype(np.float64) + 1e-30)
    importance: Floats = (1 + 8 * np.minimum((logs - np.median(logs)) ** 2, 16)).astype(np.float32)
    return importance


def encode(rows: Floats, type: str, importance: Floats | None = None) -> NDArray[np.uint8]:
    """The bytes of `rows` in a tensor type, one row of bytes for each row of values."""
    rows = np.ascontiguousarray(rows, dtype=np.float32)
    if type not in _K_QUANTS:
        return gguf.quantize(rows, gguf.GGMLQuantizationType[type]).view(np.uint8)
    blocks = np.empty((*rows.shape[:-1], byte_size(rows.shape[-1:], type)), np.uint8)
    weights = np.ones(rows.shape[-1], np.float32) if importance is None else importance
    _core.encode_k_quant(gguf.GGMLQuantizationType[type], rows, weights, blocks)
    return blocks


def decode(data: bytes | memoryview, type: str, shape: Sequence[int]) -> Floats:
    """The values of a tensor of this type and shape."""
    try:
        values = gguf.dequantize(np.frombuffer(data, np.uint8), gguf.GGMLQuantizationType[type])
    except (KeyError, NotImplementedError):
        raise UnsupportedError(f"the gguf package cannot read tensors of type {type}") from None
    return values.reshape(shape)
