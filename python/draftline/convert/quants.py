"""GGUF tensor types: their block sizes, and quantizing values to them."""

from collections.abc import Sequence
from math import prod

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline.convert import kquants

_K_ENCODERS = {
    "Q4_K": kquants.encode_q4_k,
    "Q5_K": kquants.encode_q5_k,
    "Q6_K": kquants.encode_q6_k,
}


def block_size(type: str) -> tuple[int, int]:
    """The values and the bytes in one block of a tensor type."""
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type]]


def byte_size(shape: Sequence[int], type: str) -> int:
    values, size = block_size(type)
    return prod(shape) // values * size


def encode(rows: NDArray[np.float32], type: str) -> NDArray[np.uint8]:
    """The bytes of `rows` in a tensor type, one row of bytes for each row of values."""
    rows = np.ascontiguousarray(rows, dtype=np.float32)
    if type in _K_ENCODERS:
        return _K_ENCODERS[type](rows).reshape(*rows.shape[:-1], -1)
    return gguf.quantize(rows, gguf.GGMLQuantizationType[type]).view(np.uint8)
