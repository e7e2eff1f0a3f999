"""Gemma 4: sliding-window and global layers, with RMSNorm before and after each sublayer."""

from dataclasses import dataclass, replace
from math import sqrt
from typing import Annotated, Any

from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.layout import MAX_LAYERS, Layout, Shapes, annotated_keys

_ACTIVATION = "gelu_pytorch_tanh"
_KV = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
}
_UNIFIED_DEFAULTS = {
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "max_position_embeddings": 262144,
}


@dataclass(frozen=True)
class Window:
    """The attention of the sliding-window layers. The layout's own sizes are the global layers'."""

    size: Annotated[int, "attention.sliding_window"]
    kv_heads: int
    head_size: Annotated[int, "attention.key_length_swa", "attention.value_length_swa"]
    rope_base: Annotated[float, "rope.freq_base_swa"] = 1e4


@dataclass(frozen=True, kw_only=True)
class Gemma4(Layout):
    window: Window | None  # a drafter's backbone has none
    sliding: list[bool]  # for each layer
    k_eq_v: bool = False  # the global layers use their K projection for V too
    shared_kv_layers: int = 0  # how many, at the end, read the KV cache of an earlier layer
    double_wide_mlp: bool = False  # whether those have twice the FFN size
    per_layer_size: int = 0  # of the per-layer embeddings (PLE)

    def backbone(self, layers: int) -> "Gemma4":
        """A drafter's stack of this model's global layers."""
        settings = {
            "embedding_scale": sqrt(self.hidden_size),
            "attention.scale": 1.0,
            "hidden_activation": _ACTIVATION,
        }
        stack = replace(self, layers=layers, window=None, sliding=[False] * layers)
        return replace(stack, embedding=False, settings=settings)

    def keys(self) -> dict[str, Any]:
        keys, window = super().keys(), self.window
        if not window:
            return keys
        if window.kv_heads != self.kv_heads:
            heads = [window.kv_heads if sliding else self.kv_heads for sliding in self.sliding]
            keys["attention.head_count_kv"] = heads
        if self.double_wide_mlp:
            keys["feed_forward_length"] = [self._ffn_size(layer) for layer in range(self.layers)]
        keys |= annotated_keys(window)
        return keys | {
            "attention.sliding_window_pattern": self.sliding,
            "attention.shared_kv_layers": self.shared_kv_layers,
            "rope.dimension_count_swa": window.head_size,
            "embedding_length_per_layer_input": self.per_layer_size,
        }

    def shapes(self) -> Shapes:
        shapes = super().shapes()
        if self.per_layer_size:
            all_layers = self.layers * self.per_layer_size
            shapes["per_layer_token_embd.weight"] = (self.vocab_size, all_layers)
            shapes["per_layer_model_proj.weight"] = (all_layers, self.hidden_size)
            shapes["per_layer_proj_norm.weight"] = (self.per_layer_size,)
        return shapes

    def layer_shapes(self, layer: int) -> Shapes:
        kind = self.window if self.window and self.sliding[layer] else self
        shapes = self.attention_shapes(kind.kv_heads, kind.head_size)
        shapes |= self.qk_norm_shapes(kind.head_size) | self.mlp_shapes(self._ffn_size(layer))
        if self.shares_kv(layer):
            shapes = {name: shape for name, shape in shapes.items() if name not in _KV}
        elif self.k_eq_v and not self.sliding[layer]:
            del shapes["attn_v.weight"]
        norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
        if experts := self.experts:
            norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
            shapes |= {
                "ffn_gate_inp.weight": (experts.count, self.hidden_size),
                "ffn_gate_inp.scale": (self.hidden_size,),
                "ffn_gate_up_exps.weight": (experts.count, 2 * experts.ffn_size, self.hidden_size),
                "ffn_down_exps.weight": (experts.count, self.hidden_size, experts.ffn_size),
                "ffn_down_exps.scale": (experts.count,),
            }
        if self.per_layer_size:
            norms.append("post_norm")
            shapes["inp_gate.weight"] = (self.per_layer_size, self.hidden_size)
            shapes["proj.weight"] = (self.hidden_size, self.per_layer_size)
        shapes |= {f"{norm}.weight": (self.hidden_size,) for norm in norms}
        return shapes | {"layer_output_scale.weight": (1,)}

    def shares_kv(self, layer: int) -> bool:
        return layer >= self.layers - self.shared_kv_layers

    def _ffn_size(self, layer: int) -> int:
        return self.ffn_size * (2 if self.double_wide_mlp and self.shares_kv(layer) else 1)


def read_backbone(config: Config) -> Gemma4:
    """A drafter's config is a copy of its target's, with a few changes."""
    layers = config.count("num_hidden_layers", most=MAX_LAYERS)
    config.require_neutral({"enable_moe_block": False, "hidden_size_per_layer_input": 0})
    values = {"layer_types": ["full_attention"] * layers} | config.values
    values["hidden_size_per_layer_input"] = 0
    # These two still describe the target's layers.
    values["num_kv_shared_layers"] = 0
    if listed := config.section("per_layer_config").values:
        values["per_layer_config"] = dict.fromkeys(map(str, range(layers)), listed[min(listed)])
    stack = _read(Config(values, config.source))
    if any(stack.sliding):
        raise config.unsupported("layer_types", "a Gemma 4 drafter's layers must all be global")
    return stack.backbone(layers)


def _read(config: Config) -> Gemma4:
    config = config.with_defaults(_DEFAULTS)
    config.require_neutral({"hidden_activation": _ACTIVATION, "attention_bias": False})
    if config.section("rope_scaling").values not in ({}, config.values["rope_parameters"]):
        raise config.unsupported("rope_scaling")
    if config.get("use_bidirectional_attention", str, "vision") != "vision":
        raise config.unsupported("use_bidirectional_attention")
    sizes = common.read_sizes(config)
    layers = sizes["layers"]
    sliding = common.marked_layers(config, "sliding_attention", common.all_but_every(6, layers))
    sliding[-1] = False  # as transformers insists

    window = Window(
        size=config.count("sliding_window", 512),
        kv_heads=sizes["kv_heads"],
        head_size=sizes["head_size"],
        rope_base=_rope(config, "sliding_attention", ["default"])[0] if any(sliding) else 1e4,
    )
    sizes["kv_heads"], sizes["head_size"] = _global_heads(config, sliding, window)
    sizes["rope_base"], partial = _rope(config, "full_attention", ["default", "proportional"])

    per_layer_size = config.count("hidden_size_per_layer_input", 256, least=0)
    if per_layer_size:
        config.require_neutral({"vocab_size_per_layer_input": sizes["vocab_size"]})
    cap = "final_logit_softcapping"
    moe = config.get("enable_moe_block", bool, False)
    return Gemma4(
        architecture="gemma4",
        window=window,
        sliding=sliding,
        k_eq_v=config.get("attention_k_eq_v", bool, False),
        shared_kv_layers=_shared_kv_layers(config, sliding),
        double_wide_mlp=config.get("use_double_wide_mlp", bool, False),
        per_layer_size=per_layer_size,
        experts=common.read_experts(config, top_k="top_k_experts") if moe else None,
        rope_divisors=rope_divisors(sizes["head_size"], partial),
        settings={cap: config.positive(cap)} if config.get(cap, float, 0.0) else {},
        **sizes,
    )


def _global_heads(config: Config, sliding: list[bool], window: Window) -> tuple[int, int]:
    """The global layers' KV heads and head size, which newer configs give layer by layer."""
    heads = config.count("num_attention_heads")
    if "per_layer_config" not in config:
        kv_heads = window.kv_heads
        if config.get("attention_k_eq_v", bool, False):
            kv_heads = common.read_kv_heads(config, "num_global_key_value_heads", kv_heads, heads)
        return kv_heads, common.read_head_size(config, "global_head_dim", 512)

    listed = config.section("per_layer_config")
    entries = {key.lstrip("0") or "0": listed.section(key) for key in listed.values}
    last = entries.get(str(len(sliding) - 1), Config({}, config.source))
    last.require_known({"head_dim", "num_key_value_heads"})
    kv_heads = common.read_kv_heads(last, "num_key_value_heads", window.kv_heads, heads)
    head_size = common.read_head_size(last, "head_dim", window.head_size)
    expected = {str(layer): last.values for layer, slides in enumerate(sliding) if not slides}
    if entries and {key: entry.values for key, entry in entries.items()} != expected:
        raise config.unsupported("per_layer_config", "it must set all global layers alike")
    return kv_heads, head_size


def _rope(config: Config, kind: str, types: list[str]) -> tuple[float, float]:
    """The RoPE base and the partial rotary factor of one layer type."""
    rope = config.section("rope_parameters")
    rope = rope.section(kind) if kind in rope else rope
    rope.require_known({"rope_type", "rope_theta", "partial_rotary_factor"})
    if (type := rope.get("rope_type", str, "default")) not in types:
        raise rope.unsupported("rope_type", f"choose from {', '.join(types)}")
    partial = rope.positive("partial_rotary_factor", 1.0)
    if partial > 1 or (partial < 1 and type == "default"):
        raise rope.unsupported("partial_rotary_factor")
    return rope.positive("rope_theta"), partial


def rope_divisors(head_size: int, partial: float) -> tuple[float, ...]:
    """GGUF expresses partial RoPE by dividing the frequencies of unrotated pairs by 1e30."""
    rotated = int(partial * head_size // 2)
    return (1.0,) * rotated + (1e30,) * (head_size // 2 - rotated)


def _shared_kv_layers(config: Config, sliding: list[bool]) -> int:
    shared = config.count("num_kv_shared_layers", 0, least=0, most=len(sliding) - 1)
    if set(sliding[: len(sliding) - shared]) != set(sliding):
        raise config.fault("num_kv_shared_layers", "leaves one kind of layer without a cache")
    return shared


def _shared_kv_tensors(layout: Gemma4) -> list[str]:
    layers = filter(layout.shares_kv, range(layout.layers))
    return [f"blk.{layer}.{name}" for layer in layers for name in _KV]


FAMILIES = {
    "gemma4": common.Family(_read, unused=_shared_kv_tensors),
    "gemma4_unified": common.Family(
        lambda config: _read(config.with_defaults(_UNIFIED_DEFAULTS)), unused=_shared_kv_tensors
    ),
}
