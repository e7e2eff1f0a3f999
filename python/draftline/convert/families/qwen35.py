"""Qwen3.5 and its successors: gated attention in a few layers, and Gated DeltaNet in the rest."""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.families.common import TINY_EXPERTS, all_but_every
from draftline.convert.hf_weights import NAMES, Shape, Source, Weights, checkpoint_name, role_of
from draftline.convert.layout import Experts, Layout, Shapes
from draftline.convert.safetensors import StoredTensor

_BY_VALUE_HEAD = ("attn_gate", "ssm_beta", "ssm_alpha", "ssm_dt.bias", "ssm_a")


@dataclass(frozen=True, kw_only=True)
class Qwen35(Layout):
    names: ClassVar[dict[str, str]] = NAMES | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_qkv": "linear_attn.in_proj_qkv",
        "attn_gate": "linear_attn.in_proj_z",
        "ssm_beta": "linear_attn.in_proj_b",
        "ssm_alpha": "linear_attn.in_proj_a",
        "ssm_conv1d": "linear_attn.conv1d",
        "ssm_dt.bias": "linear_attn.dt_bias",
        "ssm_a": "linear_attn.A_log",
        "ssm_norm": "linear_attn.norm",
        "ssm_out": "linear_attn.out_proj",
        "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    }

    recurrent: list[bool]  # for each layer
    key_heads: int
    value_heads: int
    state_size: int  # of both kinds of head
    rotated: int  # how many elements of an attention head RoPE turns
    kernel_size: int = 4
    rope_sections: tuple[int, ...] = (11, 11, 10)  # pairs that follow time, height and width
    shared_width: int = 0  # of the expert that every token uses

    def with_layers(self, layers: int) -> "Qwen35":
        return replace(self, layers=layers, recurrent=list(islice(cycle(self.recurrent), layers)))

    def keys(self) -> dict[str, Any]:
        keys = super().keys() | {
            "rope.dimension_count": self.rotated,
            "rope.dimension_sections": [*self.rope_sections, 0],
            "attention.recurrent_layers": self.recurrent,
            # For readers that predate the list.
            "full_attention_interval": [*self.recurrent, False].index(False) + 1,
            "ssm.conv_kernel": self.kernel_size,
            "ssm.state_size": self.state_size,
            "ssm.group_count": self.key_heads,
            "ssm.time_step_rank": self.value_heads,
            "ssm.inner_size": self.value_heads * self.state_size,
        }
        if self.experts:
            del keys["feed_forward_length"]
            keys["expert_shared_feed_forward_length"] = self.shared_width
        return keys

    def layer_shapes(self, layer: int) -> Shapes:
        shapes: Shapes = {"attn_norm.weight": (self.width,)}
        shapes |= self._delta_net_shapes() if self.recurrent[layer] else self._gated_shapes()
        shapes["post_attention_norm.weight"] = (self.width,)
        if not self.experts:
            return shapes | self.mlp_shapes(self.ffn_width)
        shapes["ffn_gate_inp_shexp.weight"] = (self.width,)
        return shapes | self.expert_shapes() | self.mlp_shapes(self.shared_width, "_shexp")

    def _gated_shapes(self) -> Shapes:
        shapes = self.attention_shapes(self.kv_heads, self.head_size)
        shapes["attn_q.weight"] = (2 * self.heads * self.head_size, self.width)  # query, gate
        return shapes | self.head_norm_shapes(self.head_size)

    def _delta_net_shapes(self) -> Shapes:
        values = self.value_heads * self.state_size
        channels = 2 * self.key_heads * self.state_size + values
        return {
            "attn_qkv.weight": (channels, self.width),
            "attn_gate.weight": (values, self.width),
            "ssm_beta.weight": (self.value_heads, self.width),
            "ssm_alpha.weight": (self.value_heads, self.width),
            "ssm_conv1d.weight": (channels, self.kernel_size),
            "ssm_dt.bias": (self.value_heads,),
            "ssm_a": (self.value_heads,),
            "ssm_norm.weight": (self.state_size,),
            "ssm_out.weight": (self.width, values),
        }

    def source(self, name: str, shape: Shape, weights: Weights) -> Source:
        role = role_of(name)
        if role in ("ssm_conv1d", "ffn_gate_inp_shexp"):  # stored with one more dimension, of 1
            padded = (*shape[:-1], 1, shape[-1])
            stored = weights.take(checkpoint_name(name, self.names), padded)
            source = Source.of(StoredTensor(stored.type, stored.raw.reshape(shape)))
        else:
            source = super().source(name, shape, weights)

        if role in _BY_VALUE_HEAD:
            source = replace(source, rows=self._value_order(shape[0]))
        elif role in ("attn_qkv", "ssm_conv1d"):
            first = 2 * self.key_heads * self.state_size
            rows = np.concatenate([np.arange(first), first + self._value_order(shape[0] - first)])
            source = replace(source, rows=rows)
        elif role == "ssm_out":
            source = replace(source, columns=self._value_order(shape[1]))

        if role == "ssm_a":
            return replace(source, change=lambda logarithm: -np.exp(logarithm))
        if role.endswith("_norm") and role != "ssm_norm":
            return replace(source, change=lambda offset: offset + 1)
        return source

    def _value_order(self, size: int) -> NDArray[np.intp]:
        """A checkpoint groups value heads by their key head. GGUF deals them out in turn."""
        heads = np.arange(size).reshape(self.key_heads, self.value_heads // self.key_heads, -1)
        return heads.swapaxes(0, 1).ravel()

    def gains(self) -> dict[str, float]:
        return {"ssm_a": -0.1}  # a state then remembers about a dozen tokens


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
    share = rope.positive("partial_rotary_factor", config.positive("partial_rotary_factor", 0.25))
    rotated = int(sizes["head_size"] * share)
    if share > 1 or rotated == 0 or rotated % 2:
        raise rope.fault("partial_rotary_factor", f"must give whole pairs of a head, got {share}")
    sections = rope.items("mrope_section", int, [11, 11, 10])
    if len(sections) != 3 or not all(0 <= pairs <= common.MAX_HEAD_SIZE for pairs in sections):
        raise rope.fault("mrope_section", "must list three numbers of pairs")
    if rope.get("rope_type", str, rope.get("type", str, "")) == "llama3":
        raise rope.unsupported("rope_type")

    recurrent = all_but_every(config.count("full_attention_interval", 4), sizes["layers"])
    layout = Qwen35(
        architecture="qwen35",
        recurrent=common.marked_layers(config, "linear_attention", recurrent),
        key_heads=key_heads,
        value_heads=value_heads,
        state_size=state_size,
        rotated=rotated,
        kernel_size=config.count("linear_conv_kernel_dim", 4),
        rope_sections=tuple(sections),
        **sizes,
    )
    own_keys = {"partial_rotary_factor", "mrope_section", "mrope_interleaved"}
    return hf_rope.with_rope(config, layout, own_keys)


def _read_sparse(config: Config) -> Qwen35:
    config.require_neutral({"norm_topk_prob": True})
    experts = common.read_experts(config)
    return replace(
        _read_dense(config.with_defaults({"intermediate_size": experts.width})),
        architecture="qwen35moe",
        experts=experts,
        shared_width=config.count("shared_expert_intermediate_size"),
    )


READERS = {"qwen3_5": _read_dense, "qwen3_5_moe": _read_sparse}

_27B = Qwen35(
    architecture="qwen35",
    layers=64,
    width=5120,
    heads=24,
    kv_heads=4,
    head_size=256,
    ffn_width=17408,
    vocabulary=248320,
    context=262144,
    rope_base=1e7,
    norm_epsilon=1e-6,
    recurrent=all_but_every(4, 64),
    key_heads=16,
    value_heads=48,
    state_size=128,
    rotated=64,
)
_9B = replace(_27B.with_layers(32), width=4096, heads=16, value_heads=32, ffn_width=12288)
_TINY = Qwen35(
    architecture="qwen35",
    recurrent=all_but_every(3, 6),
    key_heads=2,
    value_heads=6,
    state_size=128,
    rotated=16,
    rope_sections=(3, 3, 2),
    **common.tiny(layers=6, ffn_width=512),
)

SHAPES = {
    "qwen3.5-4b": replace(_9B, width=2560, ffn_width=9216, head=False),
    "qwen3.5-9b": _9B,
    "qwen3.5-27b": _27B,
    "qwen3.5-35b-a3b": replace(
        _9B.with_layers(40),
        architecture="qwen35moe",
        width=2048,
        kv_heads=2,
        experts=Experts(count=256, used=8, width=512),
        shared_width=512,
    ),
    "tiny-qwen35": _TINY,
    "tiny-qwen35moe": replace(
        _TINY.with_layers(4),
        architecture="qwen35moe",
        value_heads=4,
        state_size=64,
        head=False,
        experts=TINY_EXPERTS,
        shared_width=512,
    ),
}
