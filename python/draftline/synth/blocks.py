"""Random rows in every tensor type, including those that have no quantizer here."""

from math import prod

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline.convert.quant_names import RANDOM_QUANTS
from draftline.convert.quants import block_size, encode

# Where the blocks of the types that have no quantizer keep their fp16 scale.
_SCALE_AT = {"Q2_K": 80, "Q3_K": 108} | dict.fromkeys(
    ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_NL", "IQ4_XS"), 0
)
TYPES = [name for name in RANDOM_QUANTS if name in gguf.GGMLQuantizationType.__members__]
ENCODABLE = set(TYPES) - {*_SCALE_AT, "IQ1_M", "NVFP4"}


def random_rows(
    type: str, shape: tuple[int, int], std: float, generator: np.random.Generator
) -> NDArray[np.uint8]:
    """Rows of any of TYPES, with a mean near 0 and a standard deviation near `std`.

    NVFP4's scales end at 2^-9, so its deviation is never below about 0.005.
    """
    if type in ENCODABLE:
        return encode(generator.standard_normal(shape, dtype=np.float32) * np.float32(std), type)
    values, size = block_size(type)
    blocks = generator.integers(256, size=(prod(shape) // values, size), dtype=np.uint8)
    scales = generator.uniform(0.5, 1.0, (len(blocks), 4 if type == "NVFP4" else 1))
    _set_scales(blocks, type, scales)
    deviation = gguf.dequantize(blocks[:1024], gguf.GGMLQuantizationType[type]).std()
    _set_scales(blocks, type, scales * (std / deviation))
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
        fp16, at = scales.astype("<f2").view(np.uint8), _SCALE_AT[type]
        blocks[:, at : at + fp16.shape[1]] = fp16
