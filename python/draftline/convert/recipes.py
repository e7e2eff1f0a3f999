"""Quantization recipes: which type each tensor of a model gets."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftline.convert import quants
from draftline.convert.hf_weights import role_of
from draftline.convert.quant_names import FILE_TYPES

_MIXED = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}  # with the type of most matrices
# llama.cpp's substitutes for rows that are not a whole number of 256-value blocks.
_SMALL_BLOCK_TYPES = {
    **{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"},
    **dict.fromkeys(("Q2_K", "Q3_K", "TQ1_0", "TQ2_0"), "Q4_0"),
    **{type: "IQ4_NL" for type in quants.TYPES if type.startswith("IQ")},
}
# Routers, convolutions, and a vector in all but shape.
_EXACT = ("ffn_gate_inp", "ffn_gate_tid2eid", "ssm_conv1d", "conf_proj")


def is_matrix(name: str, shape: Sequence[int]) -> bool:
    """Whether a tensor follows the recipe. All others are F32."""
    return len(shape) > 1 and name.endswith(".weight") and role_of(name) not in _EXACT


@dataclass(frozen=True)
class Recipe:
    """One of RANDOM_QUANTS, applied to a model."""

    quant: str
    layers: int
    tied: bool  # the embedding is also the head
    values: tuple[str, ...]  # the matrices that make attention's values, in the layers' order

    def metadata(self) -> dict[str, int]:
        label = FILE_TYPES[self.quant]
        return {"general.file_type": label, "general.quantization_version": 2}

    def type_of(self, name: str, shape: Sequence[int]) -> str:
        """The type of a tensor, whose shape is in NumPy order."""
        if not is_matrix(name, shape):
            return "F32"
        type = "Q6_K" if self._is_sensitive(name) else _MIXED.get(self.quant, self.quant)
        if role_of(name) == "per_layer_model_proj" and quants.block_size(type)[0] > 1:
            return "BF16"  # llama.cpp leaves it as published
        if shape[-1] % quants.block_size(type)[0]:
            type = _SMALL_BLOCK_TYPES.get(type, type)
        return "F16" if shape[-1] % quants.block_size(type)[0] else type

    def _is_sensitive(self, name: str) -> bool:
        """Whether llama.cpp's recipe of this name spends more bits on the tensor."""
        role, mixed = role_of(name), self.quant in _MIXED
        if role == "output" or (self.tied and role.endswith("token_embd")):
            return mixed or self.quant == "Q4_0"
        if name in self.values:
            return mixed and _gets_more_bits(self.values.index(name), len(self.values))
        if role.startswith("ffn_down"):
            return mixed and _gets_more_bits(int(name.split(".")[1]), self.layers)
        return False


def _gets_more_bits(index: int, count: int) -> bool:
    """The first and the last eighth, and every third between them."""
    return index < count // 8 or index >= 7 * count // 8 or (index - count // 8) % 3 == 2
