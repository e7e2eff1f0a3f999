"""Phi-3 and Phi-4: Llama with fused projections, and in some models partial RoPE or LongRoPE."""

from dataclasses import dataclass, replace
from math import log, sqrt

import numpy as np
from numpy.typing import NDArray

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common, llama
from draftline.convert.layout import Layout, Shapes

_DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
_ORIGINAL_CONTEXT = "original_max_position_embeddings"
_LONGROPE_KEYS = {"type", "rope_type", "rope_theta", "partial_rotary_factor", _ORIGINAL_CONTEXT}
_LONGROPE_KEYS |= {"long_factor", "short_factor", "factor", "attention_factor"}


@dataclass(frozen=True, kw_only=True)
class Phi3(Layout):
    # LongRoPE's divisors of the frequencies, beyond the original context and within it.
    long_factors: tuple[float, ...] = ()
    short_factors: tuple[float, ...] = ()

    def constants(self) -> dict[str, NDArray[np.float32]]:
        factors = {"long": self.long_factors, "short": self.short_factors}
        return {
            f"rope_factors_{kind}.weight": np.array(values, np.float32)
            for kind, values in factors.items()
            if values
        }

    def layer_shapes(self, layer: int) -> Shapes:
        width, heads = self.hidden_size, self.heads + 2 * self.kv_heads
        return {
            "attn_norm.weight": (width,),
            "attn_qkv.weight": (heads * self.head_size, width),
            "attn_output.weight": (width, self.heads * self.head_size),
            "ffn_norm.weight": (width,),
            "ffn_up.weight": (2 * self.ffn_size, width),  # the gate's rows come first
            "ffn_down.weight": (width, self.ffn_size),
        }


def _read(config: Config) -> Phi3:
    config = config.with_defaults(_DEFAULTS)
    config.require_neutral({"hidden_act": "silu", "attention_bias": False})
    sizes, rope = common.read_sizes(config), hf_rope.section(config)
    rotary_dim = common.read_rotary_dim(config, sizes["head_size"])
    layout = Phi3(architecture="phi3", settings={"rope.dimension_count": rotary_dim}, **sizes)
    type_key = "rope_type" if "rope_type" in rope else "type"
    match rope.get(type_key, str, "default"):
        case "default":
            layout = hf_rope.with_rope(config, layout, {"partial_rotary_factor"})
        case "longrope" | "su" | "yarn":  # transformers takes all three for LongRoPE here
            layout = _with_longrope(config, layout, rotary_dim // 2)
        case _:
            raise rope.unsupported(type_key, "choose from default, longrope")
    return llama.with_window(config, layout)


def _with_longrope(config: Config, layout: Phi3, pairs: int) -> Phi3:
    rope = hf_rope.section(config)
    rope.require_known(_LONGROPE_KEYS)

    def factors(key: str) -> tuple[float, ...]:
        if len(values := rope.get(key, list)) != pairs:
            raise rope.fault(key, f"must have {pairs} entries, got {len(values)}")
        return tuple(Config({key: value}, config.source).positive(key) for value in values)

    original = config.count(_ORIGINAL_CONTEXT, rope.count(_ORIGINAL_CONTEXT, 4096), least=2)
    factor = max(1, rope.positive("factor", layout.context / original))
    gain = rope.positive("attention_factor", sqrt(1 + log(factor) / log(original)))
    layout = replace(
        layout,
        rope_base=rope.positive("rope_theta", layout.rope_base),
        long_factors=factors("long_factor"),
        short_factors=factors("short_factor"),
    )
    keys = {"rope.scaling.original_context_length": original, "rope.scaling.attn_factor": gain}
    return common.with_settings(layout, keys)


FAMILIES = {"phi3": common.Family(_read)}
