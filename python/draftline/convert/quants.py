"""GGUF tensor types: their block sizes, and quantizing values to them."""

from collections.abc import Sequence
from math import prod

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline import _core

_K_QUANTS = ("Q4_K", "Q5_K", "Q6_K")  # which the gguf package can only decode


def block_size(type: str) -> tuple[int, int]:
    """The values and the bytes in one block of a tensor type."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


def byte_size(shape: Sequence[int], type: str) -> int:
    values, size = block_size(type)
    return prod(shape) // values * size


def encode(rows: NDArray[np.float32], type: str) -> NDArray[np.uint8]:
    """The bytes of `rows` in a tensor type, one row of bytes for each row of values."""
    rows = np.ascontiguousarray(rows, dtype=np.float32)
    if type not in _K_QUANTS:
        return gguf.quantize(rows, gguf.GGMLQuantizationType[type]).view(np.uint8)
    blocks = np.empty((*rows.shape[:-1], byte_size(rows.shape[-1:], type)), np.uint8)
    _core.encode_k_quant(gguf.GGMLQuantizationType[type], rows, blocks)
    return blocks
