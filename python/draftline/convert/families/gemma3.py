"""Gemma 3: sliding-window and global layers, with RMSNorm before and after each sublayer."""

from dataclasses import dataclass, replace
from typing import Any

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.hf_weights import Source
from draftline.convert.layout import Layout, Shapes, role_of

# The configs of the multimodal sizes leave out whatever has its default.
_DEFAULTS = {
    "vocab_size": 262208,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "rope_theta": 1e6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
_NEUTRAL = {
    "hidden_activation": "gelu_pytorch_tanh",
    "attention_bias": False,
    "attn_logit_softcapping": None,
    "use_bidirectional_attention": False,
}


@dataclass(frozen=True, kw_only=True)
class Gemma3(Layout):
    """The RoPE base and any scaling are the global layers'."""

    qk_norm: bool = True

    def layer_shapes(self, layer: int) -> Shapes:
        after = ("post_attention_norm.weight", "post_ffw_norm.weight")
        return super().layer_shapes(layer) | dict.fromkeys(after, (self.hidden_size,))


def _read(config: Config) -> Gemma3:
    config = config.with_defaults(_DEFAULTS)
    config.require_neutral(_NEUTRAL)
    sizes, ropes = common.read_sizes(config), config.section("rope_parameters")
    ropes.require_known({"sliding_attention", "full_attention"})
    local = ropes.section("sliding_attention")
    local.require_known({"rope_type", "rope_theta"})
    local.require_neutral({"rope_type": "default"})
    local_base = local.positive("rope_theta", config.positive("rope_local_base_freq", 1e4))

    settings: dict[str, Any] = common.alternating_windows(config, sizes["layers"], period=6)
    settings["rope.freq_base_swa"] = local_base
    settings["attention.scale"] = config.positive("query_pre_attn_scalar", 256.0) ** -0.5
    if config.get(cap := "final_logit_softcapping", float, 0.0):
        settings[cap] = config.positive(cap)
    layout = Gemma3(architecture="gemma3", settings=settings, **sizes)

    rope = ropes.section("full_attention").values | config.section("rope_scaling").values
    scaled = hf_rope.with_rope(Config({"rope_parameters": rope}, config.source), layout)
    return replace(scaled, context=layout.context)  # Gemma states the context after scaling


def _adapt(layout: Gemma3, name: str, source: Source) -> Source:
    """RMSNorm weights are stored less 1."""
    is_norm = role_of(name).endswith("_norm")
    return replace(source, transform=lambda weight: weight + 1) if is_norm else source


FAMILIES = {"gemma3": common.Family(_read, _adapt)}
