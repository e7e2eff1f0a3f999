"""Tensor types: which one a recipe gives each tensor, and encoding values in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline.files import kquants

# Each recipe's label in `general.file_type`, which has its own numbering.
_FILE_TYPES = {
    "F32": 0,
    "F16": 1,
    "BF16": 32,
    "Q8_0": 7,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q5_0": 8,
    "Q5_1": 9,
    "Q4_K": 14,
    "Q5_K": 16,
    "Q6_K": 18,
    "Q4_K_M": 15,
    "Q5_K_M": 17,
}
QUANTS = tuple(_FILE_TYPES)

# llama.cpp's substitutes for rows that are not a whole number of 256-value blocks.
_SMALL_BLOCK_TYPES = {"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_K_ENCODERS = {
    "Q4_K": kquants.encode_q4_k,
    "Q5_K": kquants.encode_q5_k,
    "Q6_K": kquants.encode_q6_k,
}


def parse_quant(name: str) -> str:
    """The entry of QUANTS that `name` spells, in either case."""
    if not isinstance(name, str) or name.upper() not in QUANTS:
        raise ValueError(f"unknown quantization {name!r}; choose from {', '.join(QUANTS)}")
    return name.upper()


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


@dataclass(frozen=True)
class Recipe:
    """One of QUANTS, applied to a model with `layers` layers whose head is the tensor `head`."""

    quant: str
    layers: int
    head: str = "output.weight"

    def metadata(self) -> dict[str, int]:
        return {
            "general.file_type": _FILE_TYPES[self.quant],
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
        }

    def type_of(self, name: str, shape: Sequence[int]) -> str:
        """The type of a tensor, whose shape is in NumPy order."""
        if len(shape) == 1:
            return "F32"
        type = "Q6_K" if self._is_sensitive(name) else self.quant.removesuffix("_M")
        if shape[-1] % block_size(type)[0]:
            type = _SMALL_BLOCK_TYPES.get(type, type)
        return "F16" if shape[-1] % block_size(type)[0] else type

    def _is_sensitive(self, name: str) -> bool:
        """Whether llama.cpp's recipe of this name spends more bits on the tensor."""
        mixed = self.quant.endswith("_M")
        if name == self.head:
            return mixed or self.quant == "Q4_0"
        if not (mixed and name.endswith((".attn_v.weight", ".ffn_down.weight"))):
            return False
        layer, eighth = int(name.split(".")[1]), self.layers // 8
        return layer < eighth or layer >= 7 * self.layers // 8 or (layer - eighth) % 3 == 2
