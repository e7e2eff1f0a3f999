"""Qwen3.5 and its successors: gated attention in a few layers, and Gated DeltaNet in the rest."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.hf_weights import Source
from draftline.convert.layout import Layout, Shapes, role_of

_BY_VALUE_HEAD = ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt.bias", "ssm_a")


@dataclass(frozen=True, kw_only=True)
class Qwen35(Layout):
    """With experts, `ffn_size` is the shared expert's."""

    recurrent: Annotated[list[bool], "attention.recurrent_layers"]  # which layers are DeltaNet
    key_heads: Annotated[int, "ssm.group_count"] = 16
    value_heads: Annotated[int, "ssm.time_step_rank"] = 32
    state_size: Annotated[int, "ssm.state_size"] = 128  # the size of both kinds of head
    kernel_size: Annotated[int, "ssm.conv_kernel"] = 4
    rotary_dim: Annotated[int, "rope.dimension_count"] = 64
    rope_sections: tuple[int, ...] = (11, 11, 10)  # M-RoPE's pairs for time, height and width
    mtp: bool = False  # whether an MTP head follows the layers, as one more block

    def keys(self) -> dict[str, Any]:
        keys = super().keys() | {
            "rope.dimension_sections": [*self.rope_sections, 0],
            # For readers that predate `attention.recurrent_layers`.
            "full_attention_interval": [*self.recurrent, False].index(False) + 1,
            "ssm.inner_size": self.value_heads * self.state_size,
        }
        if self.experts:
            keys["expert_shared_feed_forward_length"] = keys.pop("feed_forward_length")
        if self.mtp:
            keys |= {"block_count": self.layers + 1, "nextn_predict_layers": 1}
            keys["attention.recurrent_layers"] = [*self.recurrent, False]
        return keys

    def shapes(self) -> Shapes:
        if not self.mtp:
            return super().shapes()
        head = self.layer_shapes(self.layers)
        head["nextn.eh_proj.weight"] = (self.hidden_size, 2 * self.hidden_size)
        for norm in ("enorm", "hnorm", "shared_head_norm"):
            head[f"nextn.{norm}.weight"] = (self.hidden_size,)
        return super().shapes() | {f"blk.{self.layers}.{name}": head[name] for name in head}

    def layer_shapes(self, layer: int) -> Shapes:
        shapes: Shapes = {"attn_norm.weight": (self.hidden_size,)}
        recurrent = layer < self.layers and self.recurrent[layer]
        shapes |= self._delta_net_shapes() if recurrent else self._gated_shapes()
        shapes["post_attention_norm.weight"] = (self.hidden_size,)
        if not self.experts:
            return shapes | self.mlp_shapes(self.ffn_size)
        shapes["ffn_gate_inp_shexp.weight"] = (self.hidden_size,)
        return shapes | self.moe_shapes() | self.mlp_shapes(self.ffn_size, "_shexp")

    def _gated_shapes(self) -> Shapes:
        shapes = self.attention_shapes(self.kv_heads, self.head_size)
        shapes["attn_q.weight"] = (2 * self.heads * self.head_size, self.hidden_size)  # query, gate
        return shapes | self.qk_norm_shapes(self.head_size)

    def _delta_net_shapes(self) -> Shapes:
        values = self.value_heads * self.state_size
        channels = 2 * self.key_heads * self.state_size + values
        return {
            "attn_qkv.weight": (channels, self.hidden_size),
            "attn_gate.weight": (values, self.hidden_size),
            "ssm_beta.weight": (self.value_heads, self.hidden_size),
            "ssm_alpha.weight": (self.value_heads, self.hidden_size),
            "ssm_conv1d.weight": (channels, self.kernel_size),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_a": (self.value_heads,),
            "ssm_norm.weight": (self.state_size,),
            "ssm_out.weight": (self.hidden_size, values),
        }


def _adapt(layout: Qwen35, name: str, source: Source) -> Source:
    def value_order(size: int) -> NDArray[np.intp]:
        """A checkpoint groups the value heads by their key head, and GGUF interleaves them."""
        group = layout.value_heads // layout.key_heads
        return np.arange(size).reshape(layout.key_heads, group, -1).swapaxes(0, 1).ravel()

    role, rows = role_of(name), source.shape[0]
    if role in _BY_VALUE_HEAD:
        source = replace(source, rows=value_order(rows))
    elif role in ("attn_qkv", "ssm_conv1d"):
        qk = 2 * layout.key_heads * layout.state_size
        source = replace(source, rows=np.concatenate([np.arange(qk), qk + value_order(rows - qk)]))
    elif role == "ssm_out":
        source = replace(source, columns=value_order(source.shape[1]))

    if role == "ssm_a":
        return replace(source, transform=lambda a_log: -np.exp(a_log))
    if role.endswith("norm") and role != "ssm_norm":  # RMSNorm weights are stored less 1
        return replace(source, transform=lambda weight: weight + 1)
    return source


def _read_dense(config: Config) -> Qwen35:
    config = config.with_defaults({"head_dim": 256})
    neutral = {"hidden_act": "silu", "attention_bias": False, "attn_output_gate": True}
    config.require_neutral(neutral | {"mlp_only_layers": []})
    if config.get("output_gate_type", str, "silu") not in ("silu", "swish"):
        raise config.unsupported("output_gate_type")
    sizes = common.read_sizes(config)

    state_size = config.count("linear_key_head_dim", 128)
    if config.count("linear_value_head_dim", 128) != state_size:
        raise config.unsupported("linear_value_head_dim", "it must equal linear_key_head_dim")
    key_heads = config.count("linear_num_key_heads", 16)
    value_heads = config.count("linear_num_value_heads", 32)
    if value_heads % key_heads:
        raise config.fault("linear_num_key_heads", f"must divide the {value_heads} value heads")

    rope = hf_rope.section(config)
    if rope.get("rope_type", str, rope.get("type", str, "")) == "llama3":
        raise rope.unsupported("rope_type")

    recurrent = common.all_but_every(config.count("full_attention_interval", 4), sizes["layers"])
    layout = Qwen35(
        architecture="qwen35",
        recurrent=common.marked_layers(config, "linear_attention", recurrent),
        key_heads=key_heads,
        value_heads=value_heads,
        state_size=state_size,
        rotary_dim=common.read_rotary_dim(config, sizes["head_size"], 0.25),
        kernel_size=config.count("linear_conv_kernel_dim", 4),
        rope_sections=tuple(common.read_rope_sections(config, [11, 11, 10])),
        mtp=config.get("mtp_num_hidden_layers", int, 0) == 1,
        **sizes,
    )
    return hf_rope.with_rope(config, layout, {"partial_rotary_factor"})


def _read_moe(config: Config) -> Qwen35:
    config.require_neutral({"norm_topk_prob": True})
    shared = {"intermediate_size": config.count("shared_expert_intermediate_size")}
    dense = _read_dense(Config(config.values | shared, config.source))
    return replace(dense, architecture="qwen35moe", experts=common.read_experts(config))


FAMILIES = {
    "qwen3_5": common.Family(_read_dense, _adapt),
    "qwen3_5_moe": common.Family(_read_moe, _adapt),
}
