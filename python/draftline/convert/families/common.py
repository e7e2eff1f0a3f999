"""What the configs and the tiny shapes of all families have in common."""

from typing import Any

from draftline.convert.config import Config
from draftline.convert.layout import MAX_LAYERS, Experts
from draftline.synth import tiny_vocabulary

MAX_HEAD_SIZE = 4096

# Rows are multiples of 256 long, so the K types apply. Sizes that are equal in most models differ
# here, so code that confuses two of them fails.
TINY: dict[str, Any] = {
    "layers": 4,
    "width": 256,
    "heads": 8,
    "kv_heads": 2,
    "head_size": 64,
    "ffn_width": 768,
    "vocabulary": tiny_vocabulary.SIZE,
    "context": 2048,
    "rope_base": 1e4,
    "norm_epsilon": 1e-5,
}
TINY_EXPERTS = Experts(count=7, used=3, width=256)


def tiny(**changes: float) -> dict[str, Any]:
    return TINY | changes


def read_sizes(config: Config) -> dict[str, Any]:
    """Fields of a Layout. A family first adds the defaults in which its class differs."""
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    return {
        "layers": config.count("num_hidden_layers", most=MAX_LAYERS),
        "width": width,
        "heads": heads,
        "kv_heads": read_kv_heads(config, "num_key_value_heads", heads, heads),
        "head_size": read_head_size(config, "head_dim", width // heads),
        "ffn_width": config.count("intermediate_size"),
        "vocabulary": config.count("vocab_size"),
        "context": config.count("max_position_embeddings", 32768),
        "rope_base": config.positive("rope_theta", 1e4),
        "norm_epsilon": config.positive("rms_norm_eps", 1e-6),
        "head": not config.get("tie_word_embeddings", bool, False),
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
    config: Config, used: str = "num_experts_per_tok", width: str = "moe_intermediate_size"
) -> Experts:
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    return Experts(count=count, used=config.count(used, most=count), width=config.count(width))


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
