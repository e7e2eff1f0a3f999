"""The `Family` record, and readers for the config.json keys that all architectures share."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from gguf import ExpertGatingFuncType

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.hf_weights import Names, Source, Weights
from draftline.convert.layout import MAX_LAYERS, Experts, Layout, Shapes

L = TypeVar("L", bound=Layout)

MAX_HEAD_SIZE = 4096


@dataclass(frozen=True)
class Family:
    """How checkpoints of one `model_type` map to GGUF. The hooks get the layout from `read`."""

    read: Callable[[Config], Layout]
    # Reorders or transforms the GGUF tensor of this name, where the two formats differ.
    adapt: Callable[[Any, str, Source], Source] = lambda layout, name, source: source
    # The GGUF names of tensors that a checkpoint may hold although nothing reads them.
    unused: Callable[[Any], Iterable[str]] = lambda layout: ()
    names: Names | None = None  # for an architecture that the gguf package does not know
    # Renames, splits or drops stored tensors, until each GGUF tensor has one to be made from.
    unpack: Callable[[Any, Weights], None] = lambda layout, weights: None
    quant_method: str = ""  # the one kind of quantized checkpoint that `unpack` understands


def read_sizes(config: Config) -> dict[str, Any]:
    """Fields of a Layout. The caller first adds its own defaults to `config`."""
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    return {
        "layers": config.count("num_hidden_layers", most=MAX_LAYERS),
        "hidden_size": hidden_size,
        "heads": heads,
        "kv_heads": read_kv_heads(config, "num_key_value_heads", heads, heads),
        "head_size": read_head_size(config, "head_dim", hidden_size // heads),
        "ffn_size": config.count("intermediate_size"),
        "vocab_size": config.count("vocab_size"),
        "context": config.count("max_position_embeddings", 32768),
        "rope_base": config.positive("rope_theta", 1e4),
        "norm_epsilon": config.positive("rms_norm_eps", 1e-6),
        "lm_head": not config.get("tie_word_embeddings", bool, False),
    }


def read_kv_heads(config: Config, key: str, default: int, heads: int) -> int:
    if heads % (kv_heads := config.count(key, default)):
        raise config.fault(key, f"must divide the {heads} attention heads")
    return kv_heads


def read_head_size(config: Config, key: str, default: int) -> int:
    if (size := config.count(key, default, most=MAX_HEAD_SIZE)) % 2:
        raise config.fault(key, f"must be even, got {size}")
    return size


def read_rotary_dim(config: Config, head_size: int, default: float = 1.0) -> int:
    """How many of a head's elements RoPE rotates."""
    rope, key = hf_rope.section(config), "partial_rotary_factor"
    partial = rope.positive(key, config.positive(key, default))
    rotary_dim = int(head_size * partial)
    if partial > 1 or rotary_dim == 0 or rotary_dim % 2:
        raise rope.fault(key, f"must give whole pairs of a head, got {partial}")
    return rotary_dim


def read_rope_sections(config: Config, default: list[int]) -> list[int]:
    """M-RoPE's pairs for time, height and width."""
    rope = hf_rope.section(config)
    sections = rope.items("mrope_section", int, default)
    if len(sections) != 3 or not all(0 <= pairs <= MAX_HEAD_SIZE for pairs in sections):
        raise rope.fault("mrope_section", "must list three numbers of pairs")
    return sections


def read_experts(
    config: Config, top_k: str = "num_experts_per_tok", ffn_size: str = "moe_intermediate_size"
) -> Experts:
    keys = (key for key in ("num_local_experts", "n_routed_experts") if key in config)
    count = config.count(next(keys, "num_experts"))
    return Experts(
        count=count, top_k=config.count(top_k, most=count), ffn_size=config.count(ffn_size)
    )


def sigmoid_routing(config: Config) -> dict[str, Any]:
    """The keys of an MoE that routes as DeepSeek-V3 does, but without groups of experts."""
    config.require_neutral({"norm_topk_prob": True, "n_group": 1, "topk_group": 1})
    return {
        "expert_gating_func": ExpertGatingFuncType.SIGMOID.value,
        "expert_weights_norm": True,
        "expert_weights_scale": config.positive("routed_scaling_factor", 1.0),
    }


def sigmoid_moe_layer(layout: Layout, layer: int, dense_layers: int) -> Shapes:
    """A Llama layer of such a model: the first few are dense, and routers have a selection bias."""
    if layer < dense_layers or not layout.experts:
        return Layout.layer_shapes(replace(layout, experts=None), layer)
    return Layout.layer_shapes(layout, layer) | {"exp_probs_b.bias": (layout.experts.count,)}


def alternating_windows(config: Config, layers: int, period: int) -> dict[str, Any]:
    """The keys of a model in which, unless its config says otherwise, each period ends global."""
    stated = all_but_every(config.count("sliding_window_pattern", period), layers)
    sliding = marked_layers(config, "sliding_attention", stated)
    keys: dict[str, Any] = {"attention.sliding_window": config.count("sliding_window")}
    if sliding != all_but_every(period, layers):
        keys["attention.sliding_window_pattern"] = sliding
    return keys


def with_settings(layout: L, settings: Mapping[str, Any]) -> L:
    return replace(layout, settings={**layout.settings, **settings})


def marked_layers(config: Config, kind: str, default: list[bool]) -> list[bool]:
    """Which layers are of this kind, in a model whose other layers have full attention."""
    if "layer_types" not in config:
        return default
    types = config.items("layer_types", str)
    if len(types) != len(default):
        raise config.fault("layer_types", f"has {len(types)} entries for {len(default)} layers")
    if not set(types) <= {"full_attention", kind}:
        raise config.unsupported("layer_types")
    return [type == kind for type in types]


def all_but_every(interval: int, layers: int) -> list[bool]:
    return [(layer + 1) % interval != 0 for layer in range(layers)]
