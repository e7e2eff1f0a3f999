"""Ministral 3 and Devstral 2: Mistral with an attention temperature, and YaRN without its gain."""

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common, llama
from draftline.convert.layout import Layout

_BETA = "llama_4_scaling_beta"
_ROW = llama.Row(
    "mistral3",
    {"head_dim": 128, "num_key_value_heads": 8, "rms_norm_eps": 1e-5},
    interleaved_rope=True,
    always_slides=True,
)


def _read(config: Config) -> Layout:
    rope = hf_rope.section(config)
    layout = _ROW.read(config, {_BETA, "mscale", "mscale_all_dim", "max_position_embeddings"})
    if layout.settings.get("rope.scaling.type") != "yarn":
        raise rope.unsupported("rope_type", "Ministral 3 needs yarn")
    settings = {}
    if rope.get(_BETA, float):
        settings["attention.temperature_scale"] = rope.positive(_BETA)
    if rope.get("mscale", float, 0.0) and rope.get("mscale_all_dim", float, 0.0):
        rope.require_neutral({"mscale": 1})
        settings["rope.scaling.yarn_log_multiplier"] = rope.positive("mscale_all_dim")
    return common.with_settings(layout, settings)


FAMILIES = {"ministral3": common.Family(_read, _ROW.adapt)}
