"""Translates the RoPE settings of a config.json into a layout's base, scaling keys and context."""

from collections.abc import Set
from dataclasses import replace
from math import log
from typing import Any, TypeVar

import numpy as np

from draftline.convert.config import MAX_COUNT, Config
from draftline.convert.layout import Layout

L = TypeVar("L", bound=Layout)

_ORIGINAL_CONTEXT = "original_max_position_embeddings"
# M-RoPE splits a head among time, height and width. For text all three are the token's position.
_COMMON_KEYS = {"type", "rope_type", "rope_theta", "mrope_section", "mrope_interleaved"}
_NEUTRAL = {"partial_rotary_factor": 1, "truncate": True, "extrapolation_factor": 1}
_BETAS = ("beta_fast", "beta_slow")
_KEYS_BY_TYPE = {
    "default": set[str](),
    "linear": {"factor"},
    "yarn": {"factor", "attention_factor", "attn_factor", "finetuned", *_BETAS},
    "llama3": {"factor", "low_freq_factor", "high_freq_factor"},
}


def section(config: Config) -> Config:
    """transformers 5 moved rope_theta and rope_scaling into rope_parameters, and reads both."""
    scaling = config.section("rope_scaling")
    return scaling if scaling.values else config.section("rope_parameters")


def with_rope(config: Config, layout: L, own_keys: Set[str] = frozenset()) -> L:
    """The layout with the checkpoint's base and scaling. The caller handles `own_keys` itself."""
    rope, parameters = section(config), config.section("rope_parameters")
    base = rope.positive("rope_theta", layout.rope_base)
    if parameters.positive("rope_theta", base) != base:
        raise parameters.fault("rope_theta", "is hidden by rope_scaling; merge the two sections")
    layout = replace(layout, rope_base=base)
    type_key = "rope_type" if "rope_type" in rope else "type"
    if (type := rope.get(type_key, str, "default")) not in _KEYS_BY_TYPE:
        raise rope.unsupported(type_key, f"choose from {', '.join(_KEYS_BY_TYPE)}")
    rope.require_known(
        {*_COMMON_KEYS, _ORIGINAL_CONTEXT, *_NEUTRAL, *own_keys, *_KEYS_BY_TYPE[type]}
    )
    rope.require_neutral({key: value for key, value in _NEUTRAL.items() if key not in own_keys})
    if type == "default":
        return layout

    factor = rope.positive("factor")
    original = config.count(_ORIGINAL_CONTEXT, rope.count(_ORIGINAL_CONTEXT, layout.context))
    if type == "llama3":
        divisors = _llama3_divisors(rope, base, layout.head_size, original)
        return replace(layout, rope_divisors=divisors)
    keys: dict[str, Any] = {"type": type, "factor": factor}
    if type == "yarn":
        keys |= {"original_context_length": original} | _yarn_options(rope, factor)
    # Model cards add scaling to a config and leave max_position_embeddings as it was.
    layout = replace(layout, context=min(max(layout.context, int(factor * original)), MAX_COUNT))
    scaling = {f"rope.scaling.{key}": value for key, value in keys.items()}
    return replace(layout, settings={**layout.settings, **scaling})


def _yarn_options(rope: Config, factor: float) -> dict[str, float]:
    """`yarn_attn_factor` is the whole factor on cos and sin, like transformers' attention_factor.

    `attn_factor`, from YaRN's reference code and vLLM, instead multiplies the default one.
    """
    keys = {f"yarn_{key}": rope.positive(key) for key in _BETAS if key in rope}
    if "attention_factor" in rope:
        rope.require_neutral({"attn_factor": 1})
        keys["yarn_attn_factor"] = rope.positive("attention_factor")
    elif "attn_factor" in rope:
        keys["yarn_attn_factor"] = rope.positive("attn_factor") * (1 + 0.1 * log(max(factor, 1)))
    return keys


def _llama3_divisors(rope: Config, base: float, head_size: int, context: int) -> tuple[float, ...]:
    """1 for wavelengths far below the original context, `factor` for those above, else a blend."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise rope.fault("high_freq_factor", "must be greater than low_freq_factor")
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    rotations = context * frequencies / (2 * np.pi)
    kept = np.clip((rotations - low) / (high - low), 0, 1)
    return tuple(1 / (kept + (1 - kept) / rope.positive("factor")))
