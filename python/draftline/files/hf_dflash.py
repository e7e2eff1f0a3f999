"""The settings that a DFlash drafter's config.json has beyond those of a Qwen3 stack."""

from dataclasses import replace
from typing import Any

from draftline.errors import UnsupportedError
from draftline.files.config import Config
from draftline.files.layout import Layout

MASK_FILE = "mask_embedding.pt"

# Relatives that share DFlash's backbone. Loaded as DFlash they would run, and draft badly.
_RELATIVES = {
    "DFlash2": ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k"),
    "DSpark": ("markov_rank", "markov_head_type", "enable_confidence_head"),
    "Domino": ("gru_hidden_dim", "emb_dim"),
}
_NEUTRAL = {
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "aux_hidden_state_layer_ids": None,
    "conditional_head": None,
    "partial_rotary_factor": 1,
    "projector_type": None,
    "pure_draft_prefix_len": 0,
    "rope_is_neox_style": True,
    "sample_from_anchor": False,
    "shift_label": False,
    "spec_config": None,
    "speculators_config": None,
}
_SCALARS = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
_KNOWN = {
    *_NEUTRAL,
    *_SCALARS,
    *("block_size", "mask_token_id", "num_target_layers", "target_hidden_size"),
    *("target_layer_ids", "causal", "use_swa", "swa_window_size"),
}


def is_drafter(config: Config) -> bool:
    classes = " ".join(config.items("architectures", str, []))
    return "dflash_config" in config or any(name in classes for name in ("DFlash", *_RELATIVES))


def require_plain_dflash(config: Config) -> None:
    """Refuses every setting that would make the drafter compute something else."""
    settings = _settings(config)
    classes = " ".join(config.items("architectures", str, []))
    for name, keys in _RELATIVES.items():
        signs = [key for key in keys if settings.values.get(key)]
        if signs or name in classes:
            raise UnsupportedError(
                f"{config.source}: {name} drafters are not supported "
                f"(found {', '.join(signs) or classes})"
            )
    settings.require_neutral({**_NEUTRAL, "target_hidden_size": config.count("hidden_size")})
    config.section("dflash_config").require_known(_KNOWN)
    if (side_file := config.source.with_name(MASK_FILE)).exists():
        raise UnsupportedError(f"{side_file}: a separate mask embedding is not supported")


def drafter_layout(config: Config, stack: Layout) -> Layout:
    settings = _settings(config)
    mask_token = settings.get("mask_token_id", int)
    if mask_token < 0:
        raise settings.fault("mask_token_id", f"must not be negative, got {mask_token}")
    return replace(
        stack,
        taps=_taps(settings, stack.layers),
        block_size=settings.count("block_size", 16),
        mask_token=mask_token,
    )


def drafter_metadata(config: Config, layout: Layout, sliding: list[bool]) -> dict[str, Any]:
    """The keys that the layout does not give. `sliding` marks the layers that are typed so."""
    settings = _settings(config)
    keys: dict[str, Any] = {
        name: settings.positive(key)
        for key, name in _SCALARS.items()
        if key in settings and (key, settings.values[key]) != ("final_logit_softcapping", 0)
    }

    everywhere = settings.get("use_swa", bool, False)
    if everywhere or (any(sliding) and config.get("use_sliding_window", bool, False)):
        window = config.count("sliding_window", 4096)
        keys["attention.sliding_window"] = settings.count("swa_window_size", window)
        keys["attention.sliding_window_pattern"] = [everywhere or layer for layer in sliding]

    # With no explicit flag, the layers that are typed as sliding are the causal ones.
    flag = next((key for key in ("is_causal", "causal") if key in settings), None)
    causal = sliding if flag is None else [settings.get(flag, bool)]
    if len(set(causal)) == 1:
        return layout.prefixed(keys | {"attention.causal": causal[0]})
    # llama.cpp has one flag for all layers, so this key is draftline's own.
    keys["attention.causal_pattern"] = causal
    return layout.prefixed(keys) | {"draftline.format_version": 1}


def _settings(config: Config) -> Config:
    """Newer checkpoints nest in dflash_config the keys that older ones have at the top."""
    return Config(config.values | config.section("dflash_config").values, config.source)


def _taps(settings: Config, layers: int) -> tuple[int, ...]:
    """A checkpoint names the layers whose output it reads; GGUF counts the layers before a tap."""
    if "target_layer_ids" in settings:
        ids = settings.items("target_layer_ids", int)
    elif layers == 1:
        ids = [settings.count("num_target_layers") // 2]
    else:
        span = settings.count("num_target_layers") - 4
        ids = [round(1 + index * span / (layers - 1)) for index in range(layers)]
    if not ids or min(ids) < -1:
        raise settings.fault("target_layer_ids", f"must list layers of the target, got {ids}")
    return tuple(id + 1 for id in ids)
