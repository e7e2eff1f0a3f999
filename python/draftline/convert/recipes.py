"""llama.cpp's quantization recipes, such as Q4_K_M: which type each tensor of a model gets."""

from collections.abc import Sequence

from gguf import LlamaFileType

from draftline.convert import quants
from draftline.convert.layout import HASH_TABLE, Shape, Shapes, role_of
from draftline.convert.quant_names import RANDOM_QUANTS

_MIXED = {"Q4_K_M": "Q4_K", "Q5_K_M": "Q5_K"}  # with the type of most matrices
# llama.cpp's substitutes for rows that are not a whole number of 256-value blocks.
_SMALL_BLOCK_TYPES = {
    **{"Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"},
    **dict.fromkeys(("Q2_K", "Q3_K", "TQ1_0", "TQ2_0"), "Q4_0"),
    **{type: "IQ4_NL" for type in RANDOM_QUANTS if type.startswith("IQ")},
}
_UNQUANTIZED = ("ffn_gate_inp", HASH_TABLE, "ssm_conv1d", "shortconv.conv", "conf_proj")


def is_matrix(name: str, shape: Shape) -> bool:
    """Whether a recipe applies to a tensor. Vectors, routers and convolutions stay F32."""
    return len(shape) > 1 and name.endswith(".weight") and role_of(name) not in _UNQUANTIZED


def quant_metadata(quant: str) -> dict[str, int]:
    names = (f"ALL_{quant}", f"MOSTLY_{quant}", f"MOSTLY_{quant}_S", f"MOSTLY_{quant}_MOE")
    label = next(LlamaFileType[name] for name in names if name in LlamaFileType.__members__)
    return {"general.file_type": label.value, "general.quantization_version": 2}


def tensor_types(quant: str, shapes: Shapes) -> dict[str, str]:
    """The type of each of a model's tensors under one of RANDOM_QUANTS."""
    sensitive = _sensitive_tensors(quant, shapes)
    return {
        name: _fitting_type("Q6_K" if name in sensitive else _MIXED.get(quant, quant), name, shape)
        for name, shape in shapes.items()
    }


def _fitting_type(type: str, name: str, shape: Shape) -> str:
    if not is_matrix(name, shape):
        return "I32" if role_of(name) == HASH_TABLE else "F32"
    if role_of(name) == "per_layer_model_proj" and quants.block_size(type)[0] > 1:
        return "BF16"  # llama.cpp leaves it as published
    if shape[-1] % quants.block_size(type)[0]:
        type = _SMALL_BLOCK_TYPES.get(type, type)
    return "F16" if shape[-1] % quants.block_size(type)[0] else type


def _sensitive_tensors(quant: str, shapes: Shapes) -> set[str]:
    """The matrices that the recipe keeps in Q6_K."""
    tied = {"token_embd.weight", "per_layer_token_embd.weight"}
    lm_head = {"output.weight"} if "output.weight" in shapes else tied
    if quant not in _MIXED:
        return lm_head if quant == "Q4_0" else set()
    values = [name for name in shapes if role_of(name) in ("attn_v", "attn_qkv")]
    layers = sum(role_of(name) == "attn_norm" for name in shapes)
    down = tuple(_with_more_bits([f"blk.{layer}.ffn_down" for layer in range(layers)]))
    return {*lm_head, *_with_more_bits(values), *(name for name in shapes if name.startswith(down))}


def _with_more_bits(names: Sequence[str]) -> list[str]:
    """The first and the last eighth, and every third between them."""
    first, last = len(names) // 8, 7 * len(names) // 8
    return [*names[:first], *names[first + 2 : last : 3], *names[last:]]
