"""Quantization recipes: which type each tensor of a model gets."""

from collections.abc import Sequence
from dataclasses import dataclass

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


def parse_quant(name: str) -> str:
    """The entry of QUANTS that `name` spells, in either case."""
    if not isinstance(name, str) or name.upper() not in QUANTS:
        raise ValueError(f"unknown quantization {name!r}; choose from {', '.join(QUANTS)}")
    return name.upper()


@dataclass(frozen=True)
class Recipe:
    """One of QUANTS, applied to a model with `layers` layers whose head is the tensor `head`."""

    quant: str
    layers: int
    head: str = "output.weight"

    def metadata(self) -> dict[str, int]:
        return {"general.file_type": _FILE_TYPES[self.quant], "general.quantization_version": 2}

    def type_of(self, name: str, shape: Sequence[int]) -> str:
        """The type of a tensor, whose shape is in NumPy order."""
        if len(shape) != 2 or name == "conf_proj.weight":  # which is a vector in all but shape
            return "F32"
        type = "Q6_K" if self._is_sensitive(name) else self.quant.removesuffix("_M")
        if shape[-1] % 256:
            type = _SMALL_BLOCK_TYPES.get(type, type)
        return "F16" if type.startswith("Q") and shape[-1] % 32 else type

    def _is_sensitive(self, name: str) -> bool:
        """Whether llama.cpp's recipe of this name spends more bits on the tensor."""
        mixed = self.quant.endswith("_M")
        if name == self.head:
            return mixed or self.quant == "Q4_0"
        if not (mixed and name.endswith((".attn_v.weight", ".ffn_down.weight"))):
            return False
        layer, eighth = int(name.split(".")[1]), self.layers // 8
        return layer < eighth or layer >= 7 * self.layers // 8 or (layer - eighth) % 3 == 2
