"""gpt-oss: attention with sinks and a window in every other layer, and experts with biases."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.families.expert_views import ExpertView, transposed
from draftline.convert.hf_weights import Weights
from draftline.convert.layout import QKV, Layout, Shape, Shapes
from draftline.convert.safetensors import StoredTensor

_DEFAULTS = {
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 15e4,
    "sliding_window": 128,
}
_NEUTRAL = {"attention_bias": True, "swiglu_alpha": 1.702, "swiglu_limit": 7}
_YARN = {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
_BIASED = (*QKV, "attn_output", "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")
# For each stack of a checkpoint, the outputs that belong to each of GGUF's.
_STACKS = {
    "gate_up_proj": {"gate_proj": slice(0, None, 2), "up_proj": slice(1, None, 2)},
    "down_proj": {"down_proj": slice(None)},
}
_BLOCK = 32  # values in a block of MXFP4


@dataclass(frozen=True, kw_only=True)
class GptOss(Layout):
    biases: tuple[str, ...] = _BIASED

    def layer_shapes(self, layer: int) -> Shapes:
        shapes = super().layer_shapes(layer)
        shapes["post_attention_norm.weight"] = shapes.pop("ffn_norm.weight")
        return shapes | {"attn_sinks.weight": (self.heads,)}


def _read(config: Config) -> GptOss:
    config = config.with_defaults(_DEFAULTS)
    config.require_neutral(_NEUTRAL)
    if not hf_rope.section(config).values:
        config = Config(config.values | {"rope_scaling": _YARN}, config.source)
    sizes = common.read_sizes(config)
    settings = common.alternating_windows(config, sizes["layers"], period=2)
    settings["rope.scaling.yarn_truncate"] = hf_rope.section(config).get("truncate", bool, True)
    experts = common.read_experts(config, ffn_size="intermediate_size")
    layout = GptOss(architecture="gpt-oss", experts=experts, settings=settings, **sizes)
    return hf_rope.with_rope(config, layout, {"truncate"})


def _unpack(layout: GptOss, weights: Weights) -> None:
    count, size, width = layout.moe_shapes()["ffn_up_exps.weight"]
    shapes = {"gate_up_proj": (count, 2 * size, width), "down_proj": (count, width, size)}
    for layer in range(layout.layers):
        stem = f"layers.{layer}.mlp.experts."
        for stack, parts in _STACKS.items():
            unpacked = _unpack_stack(weights, stem + stack, shapes[stack], parts)
            weights.stored |= {stem + name: tensor for name, tensor in unpacked.items()}


def _unpack_stack(
    weights: Weights, name: str, shape: Shape, parts: dict[str, slice]
) -> dict[str, StoredTensor]:
    """A stack of [count, outputs, inputs] is stored in MXFP4, or else transposed."""

    def pop(suffix: str, *stored_shape: int) -> StoredTensor:
        return weights.pop("experts", [name + suffix], stored_shape)

    count, outputs, inputs = shape
    if name + "_blocks" in weights.stored:
        blocks = pop("_blocks", count, outputs, -(-inputs // _BLOCK), _BLOCK // 2)
        scales = pop("_scales", *blocks.shape[:-1])
        unpacked = {part: _mxfp4(blocks, scales, rows) for part, rows in parts.items()}
    else:
        stack = pop("", count, inputs, outputs)
        unpacked = {part: transposed(stack, rows) for part, rows in parts.items()}
    bias = pop("_bias", count, outputs)
    for part, rows in parts.items():
        values = bias.data[:][:, rows]
        unpacked[f"{part}.bias"] = StoredTensor(bias.type, values.shape, values)
    return unpacked


def _mxfp4(blocks: StoredTensor, scales: StoredTensor, outputs: slice) -> StoredTensor:
    """These outputs of each expert, as rows of GGUF's blocks.

    A checkpoint's byte j holds values 2j and 2j + 1. GGUF's holds j and j + 16, after the scale.
    """

    def read_expert(expert: int) -> NDArray[Any]:
        pairs = blocks.data[expert][outputs]
        codes = np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(*pairs.shape[:-1], 2, -1)
        parts = [scales.data[expert][outputs, :, None], codes[..., 0, :] | codes[..., 1, :] << 4]
        return np.concatenate(parts, axis=-1).reshape(len(pairs), -1)

    count, rows, groups = scales.shape
    shape = (count, len(range(rows)[outputs]), groups * _BLOCK)
    return StoredTensor("MXFP4", shape, ExpertView(read_expert))


FAMILIES = {"gpt_oss": common.Family(_read, unpack=_unpack, quant_method="mxfp4")}
