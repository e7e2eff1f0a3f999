"""Tensor types: their sizes, encoding values in them, and random blocks of them."""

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

ENCODABLE = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *_K_ENCODERS,
    *("TQ1_0", "TQ2_0", "MXFP4"),
)

# Where the blocks of the types that have no encoder keep their half-precision scale.
_SCALE_AT = {"Q2_K": 80, "Q3_K": 108} | dict.fromkeys(
    ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"), 0
)

# Every type that a model may use.
TYPES = (*ENCODABLE, *_SCALE_AT, "IQ1_M", "NVFP4")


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


def random_rows(
    type: str, shape: tuple[int, int], spread: float, generator: np.random.Generator
) -> NDArray[np.uint8]:
    """Rows of any of TYPES, whose values have a mean near 0 and a deviation near `spread`.

    NVFP4's scales end at 2^-9, so its deviation is never below about 0.005.
    """
    if type in ENCODABLE:
        return encode(generator.standard_normal(shape, dtype=np.float32) * np.float32(spread), type)
    values, size = block_size(type)
    blocks = generator.integers(256, size=(prod(shape) // values, size), dtype=np.uint8)
    scales = generator.uniform(0.5, 1.0, (len(blocks), 4 if type == "NVFP4" else 1))
    _set_scales(blocks, type, scales)
    deviation = gguf.dequantize(blocks[:1024], gguf.GGMLQuantizationType[type]).std()
    _set_scales(blocks, type, scales * (spread / deviation))
    return blocks.reshape(shape[0], -1)


def _set_scales(blocks: NDArray[np.uint8], type: str, scales: NDArray[np.float64]) -> None:
    if type == "NVFP4":
        bytes = gguf.quants.NVFP4.fp32_to_ue4m3(scales.astype(np.float32))
        blocks[:, :4] = np.maximum(bytes, 1)
    elif type == "IQ1_M":  # a nibble atop each of the last four 16-bit words
        nibbles = scales.astype("<f2").view("<u2") >> np.array([0, 4, 8, 12]) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        if type == "Q2_K":  # whose minima then cancel the mean of its codes
            scales = scales * [1.0, 1.5]
        halves, at = scales.astype("<f2").view(np.uint8), _SCALE_AT[type]
        blocks[:, at : at + halves.shape[1]] = halves
