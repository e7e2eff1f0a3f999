"""A checkpoint's RoPE settings in GGUF's terms."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.files.config import Config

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


@dataclass(frozen=True)
class Rope:
    base: float
    keys: dict[str, Any] = field(default_factory=dict)  # without the architecture's prefix
    divisors: NDArray[np.float64] | None = None  # one for each frequency: `rope_freqs.weight`


def read_rope(config: Config, head_size: int, context: int) -> Rope:
    # transformers 5 moved rope_theta and rope_scaling into rope_parameters, and reads both forms.
    rope = config.section("rope_scaling" if "rope_scaling" in config else "rope_parameters")
    base = rope.positive("rope_theta", config.positive("rope_theta", 10000.0))
    type_key = "rope_type" if "rope_type" in rope else "type"
    type = rope.get(type_key, str, "default")
    if type not in _KEYS_BY_TYPE:
        raise rope.unsupported(type_key, f"choose from {', '.join(_KEYS_BY_TYPE)}")
    rope.require_known(_COMMON_KEYS | set(_NEUTRAL) | _KEYS_BY_TYPE[type])
    rope.require_neutral(_NEUTRAL)
    if type == "default":
        return Rope(base)

    original_context = config.count(_ORIGINAL_CONTEXT, rope.count(_ORIGINAL_CONTEXT, context))
    if type == "llama3":
        return Rope(base, divisors=_llama3_divisors(rope, base, head_size, original_context))
    keys = {"rope.scaling.type": type, "rope.scaling.factor": rope.positive("factor")}
    if type == "yarn":
        keys["rope.scaling.original_context_length"] = original_context
        keys |= {name: rope.positive(key) for key, name in _YARN_KEYS.items() if key in rope}
    return Rope(base, keys)


def _llama3_divisors(
    rope: Config, base: float, head_size: int, original_context: int
) -> NDArray[np.float64]:
    """1 for pairs that turn often within the original context, `factor` for those that don't."""
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high <= low:
        raise rope.fault("high_freq_factor", "must be greater than low_freq_factor")
    frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
    turns = original_context * frequencies / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    divisors: NDArray[np.float64] = 1 / (kept + (1 - kept) / rope.positive("factor"))
    return divisors
