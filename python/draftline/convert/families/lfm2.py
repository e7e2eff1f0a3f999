"""LFM2, dense and MoE: attention in a few layers, and a gated short convolution in the rest."""

import re
from dataclasses import dataclass, replace
from typing import Annotated, Any

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.hf_weights import Weights
from draftline.convert.layout import Layout, Shapes

_DEFAULTS = {"num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6}
_MOE_SPELLINGS = {
    r"(experts\.\d+)\.w1": r"\1.gate_proj",
    r"(experts\.\d+)\.w2": r"\1.down_proj",
    r"(experts\.\d+)\.w3": r"\1.up_proj",
    r"feed_forward\.expert_bias": "mlp.gate.e_score_correction_bias",
}


@dataclass(frozen=True, kw_only=True)
class Lfm2(Layout):
    recurrent: list[bool]  # which layers have the convolution
    kernel_size: Annotated[int, "shortconv.l_cache"] = 3
    dense_layers: int = 0  # before the first with experts
    qk_norm: bool = True

    def keys(self) -> dict[str, Any]:
        keys = super().keys()
        keys["attention.head_count_kv"] = [0 if conv else self.kv_heads for conv in self.recurrent]
        return keys | {"leading_dense_block_count": self.dense_layers} if self.experts else keys

    def shapes(self) -> Shapes:
        shapes = super().shapes()
        shapes["token_embd_norm.weight"] = shapes.pop("output_norm.weight")  # llama.cpp's misnomer
        return shapes

    def layer_shapes(self, layer: int) -> Shapes:
        shapes, width = common.sigmoid_moe_layer(self, layer, self.dense_layers), self.hidden_size
        if not self.recurrent[layer]:
            return shapes
        attention = self.attention_shapes(self.kv_heads, self.head_size)
        for name in attention | self.qk_norm_shapes(self.head_size):
            del shapes[name]
        return shapes | {
            "shortconv.in_proj.weight": (3 * width, width),
            "shortconv.conv.weight": (width, self.kernel_size),
            "shortconv.out_proj.weight": (width, width),
        }


def _read(config: Config, ffn_size: int) -> Lfm2:
    config.require_neutral({"conv_bias": False})
    tied = config.get("tie_embedding", bool, config.get("tie_word_embeddings", bool, True))
    config = config.with_defaults(_DEFAULTS | {"intermediate_size": ffn_size})
    sizes = common.read_sizes(config)
    sizes.update(
        ffn_size=ffn_size, lm_head=not tied, norm_epsilon=config.positive("norm_eps", 1e-5)
    )
    layers = list(range(sizes["layers"]))
    attending = config.items("full_attn_idxs", int, layers)
    layout = Lfm2(
        architecture="lfm2",
        recurrent=common.marked_layers(config, "conv", [i not in attending for i in layers]),
        kernel_size=config.count("conv_L_cache", 3),
        **sizes,
    )
    return hf_rope.with_rope(config, layout)


def _read_dense(config: Config) -> Lfm2:
    size = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if config.get("block_auto_adjust_ff_dim", bool, True):  # as Llama's reference code does
        size = int(config.positive("block_ffn_dim_multiplier", 1.0) * (2 * size // 3))
        size += -size % config.count("block_multiple_of", 256)
    return _read(config, size)


def _read_moe(config: Config) -> Lfm2:
    config.require_neutral({"use_expert_bias": True})
    layout = replace(
        _read(config, config.count("intermediate_size")),
        architecture="lfm2moe",
        experts=common.read_experts(config),
        dense_layers=config.count("num_dense_layers", 2, least=0),
    )
    return common.with_settings(layout, common.sigmoid_routing(config))


def _respell_experts(layout: Lfm2, weights: Weights) -> None:
    for pattern, replacement in _MOE_SPELLINGS.items():
        stored = weights.stored.items()
        weights.stored = {re.sub(pattern, replacement, name): tensor for name, tensor in stored}


FAMILIES = {
    "lfm2": common.Family(_read_dense),
    "lfm2_moe": common.Family(_read_moe, unpack=_respell_experts),
}
