"""Qwen3-VL as a text model: Qwen3, dense or MoE, since on text M-RoPE is plain RoPE."""

from dataclasses import replace
from functools import partial

from draftline.convert.config import Config
from draftline.convert.families import common, llama
from draftline.convert.families.expert_views import transposed
from draftline.convert.hf_weights import Weights
from draftline.convert.layout import Layout

_DEFAULTS = {"rope_theta": 5e5, "max_position_embeddings": 128000}
_DENSE = replace(
    llama.ROWS["qwen3"], architecture="qwen3vl", defaults=_DEFAULTS | {"head_dim": 128}
)
_MOE = replace(llama.ROWS["qwen3_moe"], architecture="qwen3vlmoe", defaults=_DEFAULTS)


def _read(row: llama.Row, config: Config) -> Layout:
    sections = common.read_rope_sections(config, [24, 20, 20])  # which llama.cpp requires
    return common.with_settings(row.read(config), {"rope.dimension_sections": [*sections, 0]})


def _unpack(layout: Layout, weights: Weights) -> None:
    """Published checkpoints hold each expert transposed. Either shape alone may be square."""
    count, size, width = layout.moe_shapes()["ffn_up_exps.weight"]
    for layer in range(layout.layers):
        stem = f"layers.{layer}.mlp.experts."
        both, down = (weights.stored.get(stem + name) for name in ("gate_up_proj", "down_proj"))
        if not both or not down:
            continue
        if (both.shape, down.shape) == ((count, width, 2 * size), (count, size, width)):
            del weights.stored[stem + "gate_up_proj"]
            weights.stored[stem + "gate_proj"] = transposed(both, slice(size))
            weights.stored[stem + "up_proj"] = transposed(both, slice(size, None))
            weights.stored[stem + "down_proj"] = transposed(down)


FAMILIES = {
    "qwen3_vl": common.Family(partial(_read, _DENSE)),
    "qwen3_vl_moe": common.Family(partial(_read, _MOE), unpack=_unpack),
}
