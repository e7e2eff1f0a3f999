"""Llama and the models that differ from it only in details: Mixtral, Qwen2, Qwen3, Qwen3-MoE."""

from dataclasses import replace

from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.families.common import TINY, TINY_EXPERTS
from draftline.convert.hf_rope import with_rope
from draftline.convert.layout import QKV, Experts, Layout
from draftline.errors import UnsupportedError


def read_stack(config: Config, architecture: str) -> Layout:
    config.require_neutral({"hidden_act": "silu", "partial_rotary_factor": 1})
    biases: tuple[str, ...] = ()
    if architecture == "qwen2":
        biases = QKV
    elif config.get("attention_bias", bool, False):
        biases = (*QKV, "attn_output")
    if architecture == "llama" and config.get("mlp_bias", bool, False):
        biases += ("ffn_gate", "ffn_up", "ffn_down")
    layout = Layout(architecture=architecture, biases=biases, **common.read_sizes(config))
    return with_rope(config, layout)


def sliding_layers(config: Config, layers: int) -> list[bool]:
    sliding = config.get("use_sliding_window", bool, False)
    first = config.get("max_window_layers", int, 28)
    default = [sliding and layer >= first for layer in range(layers)]
    return common.marked_layers(config, "sliding_attention", default)


def _read(config: Config, architecture: str, **defaults: float) -> Layout:
    layout = read_stack(config.with_defaults(defaults), architecture)
    if any(sliding_layers(config, layout.layers)):
        raise UnsupportedError(
            f"{config.source}: a {architecture} target with sliding-window layers "
            "(use_sliding_window, layer_types) is not supported"
        )
    return layout


def _read_mixtral(config: Config) -> Layout:
    layout = _read(
        config, "llama", rope_theta=1e6, rms_norm_eps=1e-5, max_position_embeddings=131072
    )
    if config.count("sliding_window", layout.context) < layout.context:
        raise config.unsupported("sliding_window")
    return replace(layout, experts=common.read_experts(config, width="intermediate_size"))


def _read_qwen3moe(config: Config) -> Layout:
    config = config.with_defaults({"norm_topk_prob": False})
    neutral = {"norm_topk_prob": True, "use_sliding_window": False}
    config.require_neutral(neutral | {"decoder_sparse_step": 1, "mlp_only_layers": []})
    return replace(_read(config, "qwen3moe"), experts=common.read_experts(config))


READERS = {
    "llama": lambda config: _read(config, "llama", max_position_embeddings=2048),
    "mixtral": _read_mixtral,
    "qwen2": lambda config: _read(config, "qwen2"),
    "qwen3": lambda config: _read(config, "qwen3", head_dim=128),
    "qwen3_moe": _read_qwen3moe,
}

_SMOLLM2_135M = Layout(
    architecture="llama",
    layers=30,
    width=576,
    heads=9,
    kv_heads=3,
    head_size=64,
    ffn_width=1536,
    vocabulary=49152,
    context=8192,
    rope_base=1e5,
    norm_epsilon=1e-5,
    head=False,
)
_QWEN3_8B = Layout(
    architecture="qwen3",
    layers=36,
    width=4096,
    heads=32,
    kv_heads=8,
    head_size=128,
    ffn_width=12288,
    vocabulary=151936,
    context=40960,
    rope_base=1e6,
    norm_epsilon=1e-6,
)
_TINY = Layout(architecture="llama", **TINY)

SHAPES = {
    "smollm2-135m": _SMOLLM2_135M,
    "smollm2-360m": replace(
        _SMOLLM2_135M, layers=32, width=960, heads=15, kv_heads=5, ffn_width=2560
    ),
    "qwen3-0.6b": replace(_QWEN3_8B, layers=28, width=1024, heads=16, ffn_width=3072, head=False),
    "qwen3-4b": replace(_QWEN3_8B, width=2560, ffn_width=9728, head=False),
    "qwen3-8b": _QWEN3_8B,
    "qwen3-30b-a3b": replace(
        _QWEN3_8B,
        architecture="qwen3moe",
        layers=48,
        width=2048,
        kv_heads=4,
        ffn_width=6144,
        experts=Experts(count=128, used=8, width=768),
    ),
    "tiny-llama": replace(_TINY, heads=12, kv_heads=4, ffn_width=512),
    "tiny-mixtral": replace(_TINY, ffn_width=512, experts=Experts(count=4, used=2, width=512)),
    "tiny-qwen2": replace(_TINY, architecture="qwen2", head=False, biases=QKV),
    "tiny-qwen3": replace(_TINY, architecture="qwen3", kv_heads=4, rope_base=1e6),
    "tiny-qwen3moe": replace(_TINY, architecture="qwen3moe", experts=TINY_EXPERTS),
}
