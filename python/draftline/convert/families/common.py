"""The `Family` record, and readers for the config.json keys that all architectures share."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from draftline.convert.config import Config
from draftline.convert.hf_weights import Names, Source
from draftline.convert.layout import MAX_LAYERS, Experts, Layout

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


def read_experts(
    config: Config, top_k: str = "num_experts_per_tok", ffn_size: str = "moe_intermediate_size"
) -> Experts:
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    return Experts(
        count=count, top_k=config.count(top_k, most=count), ffn_size=config.count(ffn_size)
    )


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
