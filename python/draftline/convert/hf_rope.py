"""A checkpoint's RoPE settings in GGUF's terms."""

from collections.abc import Set
from dataclasses import replace
from typing import TypeVar

import numpy as np

from draftline.convert.config import Config
from draftline.convert.layout import Layout

L = TypeVar("L", bound=Layout)

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_COMMON_KEYS = {"type", "rope_type", "rope_theta", _ORIGINAL_CONTEXT}
_NEUTRAL = {"partial_rotary_factor": 1, "truncate": True}
_YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
_KEYS_BY_TYPE = {
    "default": set[str](),
    "linear": {"factor"},
    "yarn": {"factor", *_YARN_KEYS},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
}


def section(config: Config) -> Config:
    """transformers 5 moved rope_theta and rope_scaling into rope_parameters, and reads both."""
    return config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")


def with_rope(config: Config, layout: L, own_keys: Set[str] = frozenset()) -> L:
    """The layout with the checkpoint's base and scaling. `own_keys` are those its family reads."""
    rope = section(config)
    base = rope.positive("rope_theta", config.positive("rope_theta", layout.rope_base))
    layout = replace(layout, rope_base=base)
    type_key = "rope_type" if "rope_type" in rope else "type"
    type = rope.get(type_key, str, "default")
    if type not in _KEYS_BY_TYPE:
        raise rope.unsupported(type_key, f"choose from {', '.join(_KEYS_BY_TYPE)}")
    rope.require_known(_COMMON_KEYS | set(_NEUTRAL) | _KEYS_BY_TYPE[type] | own_keys)
    rope.require_neutral({key: value for key, value in _NEUTRAL.items() if key not in own_keys})
    if type == "default":
        return layout

    original_context = config.count(
        _ORIGINAL_CONTEXT, rope.count(_ORIGINAL_CONTEXT, layout.context)
    )
    if type == "llama3":
        divisors = _llama3_divisors(rope, base, layout.head_size, original_context)
        return replace(layout, rope_divisors=divisors)
    keys = {"rope.scaling.type": type, "rope.scaling.factor": rope.positive("factor")}
    if type == "yarn":
        keys["rope.scaling.original_context_length"] = original_context
        keys |= {name: rope.positive(key) for key, name in _YARN_KEYS.items() if key in rope}
    return replace(layout, settings={**layout.settings, **keys})


def _llama3_divisors(
    rope: Config, base: float, head_size: int, original_context: int
) -> tuple[float, ...]:
    """1 for pairs that turn often within the original context, `factor` for those that don't."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise rope.fault("high_freq_factor", "must be greater than low_freq_factor")
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    turns = original_context * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return tuple(1 / (kept + (1 - kept) / rope.positive("factor")))
