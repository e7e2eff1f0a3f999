"""GLM-4.5 and 4.5-Air: partial RoPE, and after a few dense layers an MoE with a shared expert."""

from dataclasses import dataclass
from typing import Annotated

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.hf_weights import Weights
from draftline.convert.layout import QKV, Layout, Shapes


@dataclass(frozen=True, kw_only=True)
class Glm4Moe(Layout):
    dense_layers: Annotated[int, "leading_dense_block_count"] = 1
    shared_experts: Annotated[int, "expert_shared_count"] = 1  # stored as one wide one
    rotary_dim: Annotated[int, "rope.dimension_count"] = 64

    def layer_shapes(self, layer: int) -> Shapes:
        shapes = common.sigmoid_moe_layer(self, layer, self.dense_layers)
        shapes["post_attention_norm.weight"] = shapes.pop("ffn_norm.weight")
        if self.experts and layer >= self.dense_layers:
            shapes |= self.mlp_shapes(self.shared_experts * self.experts.ffn_size, "_shexp")
        return shapes


def _read(config: Config) -> Glm4Moe:
    config = config.with_defaults({"max_position_embeddings": 131072, "rms_norm_eps": 1e-5})
    config.require_neutral({"hidden_act": "silu"})
    sizes = common.read_sizes(config)
    layout = Glm4Moe(
        architecture="glm4moe",
        qk_norm=config.get("use_qk_norm", bool, False),
        biases=QKV if config.get("attention_bias", bool, False) else (),
        experts=common.read_experts(config),
        dense_layers=config.count("first_k_dense_replace", 1, least=0),
        shared_experts=config.count("n_shared_experts", 1),
        rotary_dim=common.read_rotary_dim(config, sizes["head_size"], 0.5),
        settings=common.sigmoid_routing(config),
        **sizes,
    )
    return hf_rope.with_rope(config, layout, {"partial_rotary_factor"})


def _unpack(layout: Glm4Moe, weights: Weights) -> None:
    """Drops the block for multi-token prediction, which is numbered as one more layer."""
    block = f"layers.{layout.layers}."
    if block + "eh_proj.weight" in weights.stored:
        kept = (name for name in weights.stored if not name.startswith(block))
        weights.stored = {name: weights.stored[name] for name in kept}


FAMILIES = {"glm4_moe": common.Family(_read, unpack=_unpack)}
