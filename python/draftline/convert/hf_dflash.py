"""Reads a block drafter's config.json, in its trainers' dialects, and fits it to a target."""

from dataclasses import replace
from math import sqrt
from pathlib import Path
from typing import Any

from draftline import _core
from draftline.convert.config import Config
from draftline.convert.drafter import DrafterLayout
from draftline.convert.families import gemma4, llama
from draftline.convert.heads import MARKOV_KINDS, DFlash2, Domino, DraftHead, DSpark
from draftline.convert.hf_rope import with_rope
from draftline.convert.layout import MAX_LAYERS, Layout
from draftline.errors import MismatchError, UnsupportedError

_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
_DSPARK_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head")
_DOMINO_KEYS = ("gru_hidden_dim", "emb_dim", "pure_draft_prefix_len", "shift_label")
_KINDS = {"DFlash2": _DFLASH2_KEYS, "DSpark": _DSPARK_KEYS, "Domino": _DOMINO_KEYS}
_NEUTRAL = {
    "attention_sink_bias": False,
    "attention_value_scale": 1,
    "aux_hidden_state_layer_ids": None,
    "conditional_head": None,
    "partial_rotary_factor": 1,
    "rope_is_neox_style": True,
    "speculators_config": None,
}
_SCALARS = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}
_SCALED_EMBEDDINGS = ("gemma4",)  # targets that multiply their embeddings by sqrt(hidden size)
_SECTIONS = ("spec_config", "dflash_config")
_KNOWN = {
    *_NEUTRAL,
    *_SCALARS,
    *(key for keys in _KINDS.values() for key in keys),
    *("block_size", "mask_token_id", "num_target_layers", "target_hidden_size"),
    *("target_layer_ids", "causal", "use_swa", "swa_window_size", "attention_mode"),
    *("projector_type", "sample_from_anchor", "draft_vocab_size"),
    *("confidence_head_with_markov", "confidence_head_alpha"),
}


def is_drafter(config: Config) -> bool:
    named = any(name in _classes(config) for name in ("DFlash", *_KINDS))
    return named or any(section in config for section in _SECTIONS)


def read(config: Config) -> DrafterLayout:
    _require_supported(config)
    settings, kind, head = _settings(config), _kind(config), _draft_head(config)
    backbone, sliding = _read_backbone(config)
    drafted = settings.count("draft_vocab_size", backbone.vocab_size)
    if drafted > backbone.vocab_size:
        raise settings.fault("draft_vocab_size", f"is {drafted}, more than vocab_size")
    if drafted < backbone.vocab_size and isinstance(head, DFlash2 | Domino):
        raise settings.unsupported("draft_vocab_size", f"{kind} needs the whole vocabulary")
    # DeepSpec's DFlash checkpoints are DSpark ones of rank 0, and sample from the anchor too.
    from_anchor = settings.get("shift_label", bool, kind == "DSpark")
    return DrafterLayout(
        backbone=backbone,
        target_layers=_target_layers(settings, backbone.layers),
        block_size=settings.count("block_size", 16),
        mask_token=settings.count("mask_token_id", least=0),
        draft_head=head,
        sample_from_anchor=settings.get("sample_from_anchor", bool, from_anchor),
        draft_vocab_size=drafted if drafted < backbone.vocab_size else None,
        settings=_keys(config, sliding),
    )


def fit(config: Config, drafter: DrafterLayout, target: Path) -> DrafterLayout:
    """Checks a drafter against its target's GGUF file, and adds what that target implies."""
    model, backbone = _core.describe(target), drafter.backbone
    if model.role != "target":
        raise ValueError(f"{target} is a drafter, not a target")
    if backbone.hidden_size != model.hidden_size:
        problem = (
            f"its hidden size is {backbone.hidden_size} and the target's is {model.hidden_size}"
        )
    elif (deepest := max(drafter.target_layers)) > model.layers:
        problem = f"it reads the output of {deepest} layers, of only {model.layers}"
    elif drafter.draft_head and (tokens := backbone.vocab_size) != model.vocabulary:
        problem = f"its head is for {tokens} tokens and the target has {model.vocabulary}"
    elif drafter.mask_token >= model.vocabulary:
        problem = f"its mask token {drafter.mask_token} is not among {model.vocabulary} tokens"
    elif model.architecture in _SCALED_EMBEDDINGS and "embedding_scale" not in backbone.settings:
        scale = 1.0 if _trained_on_unscaled_embeddings(config) else sqrt(backbone.hidden_size)
        return replace(drafter, settings={"embedding_scale": scale, **drafter.settings})
    else:
        return drafter
    raise MismatchError(f"the drafter {config.source.parent} does not fit {target}: {problem}")


def _trained_on_unscaled_embeddings(config: Config) -> bool:
    """Speculators and SpecForge ignore a target's embedding scale. z-lab and DeepSpec apply it."""
    named = bool({"DSparkDraftModel", "DominoDraftModel"} & set(_classes(config).split()))
    return named or "speculators_model_type" in config or "projector_type" in _settings(config)


def _read_backbone(config: Config) -> tuple[Layout, list[bool]]:
    """The backbone, and which of its layers `layer_types` marks as sliding-window."""
    if "Gemma4DSparkModel" in _classes(config):
        gemma = gemma4.read_backbone(config)
        return gemma, gemma.sliding
    config.require_neutral({"model_type": "qwen3"})
    qwen3 = with_rope(config, llama.ROWS["qwen3"].read_layers(config), _ignored_keys(config))
    return qwen3, llama.sliding_layers(config, qwen3.layers)


def _ignored_keys(config: Config) -> set[str]:
    """Speculators and DeepSpec copy a target's partial RoPE factor, yet rotate the whole head."""
    copied = "speculators_model_type" in config or "Qwen3DSparkModel" in _classes(config)
    return {"partial_rotary_factor"} if copied else set()


def _require_supported(config: Config) -> None:
    """Refuses every setting that would make the drafter compute something else."""
    if "Qwen35DSparkModel" in _classes(config):
        raise config.unsupported("architectures", "the backbone must be Qwen3's or Gemma 4's")
    settings = _settings(config)
    neutral = {key: value for key, value in _NEUTRAL.items() if key not in _ignored_keys(config)}
    settings.require_neutral(neutral | {"target_hidden_size": config.count("hidden_size")})
    if settings.get("attention_mode", str, "gqa") not in ("gqa", "mha"):
        raise settings.unsupported("attention_mode")
    for section in _SECTIONS:
        config.section(section).require_known(_KNOWN)


def _classes(config: Config) -> str:
    return " ".join(config.items("architectures", str, []))


def _kind(config: Config) -> str:
    """Class names are not enough: Domino checkpoints may call themselves DFlashDraftModel."""
    settings = _settings(config)
    projector = settings.get("projector_type", str, "")
    if projector not in ("", "dspark", "domino"):
        raise settings.unsupported("projector_type", "choose from dspark, domino")
    kinds = [
        name
        for name, keys in _KINDS.items()
        if name in _classes(config)
        or name.lower() == projector
        or any(settings.values.get(key) for key in keys if key != "shift_label")
    ]
    if len(kinds) > 1:
        raise UnsupportedError(f"{config.source}: it has the settings of {' and '.join(kinds)}")
    return kinds[0] if kinds else "DFlash"


def _draft_head(config: Config) -> DraftHead | None:
    kind, settings = _kind(config), _settings(config)
    if kind == "DFlash2":
        kernel_size, group_size, rank, top_k = map(settings.count, _DFLASH2_KEYS)
        if config.count("hidden_size") % group_size:
            raise settings.fault("conv_group_size", "must divide hidden_size")
        return DFlash2(kernel_size=kernel_size, group_size=group_size, rank=rank, top_k=top_k)
    if kind == "Domino":
        prefix = settings.count("pure_draft_prefix_len", 0, least=0)
        gru_size, rank = settings.count("gru_hidden_dim"), settings.count("emb_dim")
        return Domino(gru_size=gru_size, rank=rank, plain_prefix=prefix)
    return _dspark_head(settings) if kind == "DSpark" else None


def _dspark_head(settings: Config) -> DSpark | None:
    trained = settings.get("confidence_head_alpha", float, 0.0) > 0
    confidence = settings.get("enable_confidence_head", bool, trained)
    if settings.get("markov_rank", int) == 0:
        if confidence:
            raise settings.unsupported("markov_rank", "a confidence head needs a Markov head")
        return None
    named = settings.get("markov_head_type", str, "vanilla").lower()
    markov = next((kind for kind in MARKOV_KINDS if kind == named), None)
    if markov is None:
        raise settings.unsupported("markov_head_type", f"choose from {', '.join(MARKOV_KINDS)}")
    return DSpark(
        rank=settings.count("markov_rank"),
        markov=markov,
        confidence=confidence,
        confidence_with_markov=settings.get("confidence_head_with_markov", bool, False),
    )


def _keys(config: Config, sliding: list[bool]) -> dict[str, Any]:
    """The GGUF keys for scalars and attention masks, less their prefix."""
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
        return keys | {"attention.causal": causal[0]}
    # llama.cpp has one flag for all layers, so this key is draftline's own.
    return keys | {"attention.causal_pattern": causal}


def _settings(config: Config) -> Config:
    """Newer checkpoints nest in a section the keys that older ones have at the top."""
    values = dict(config.values)
    for section in _SECTIONS:
        values |= config.section(section).values
    return Config(values, config.source)


def _target_layers(settings: Config, layers: int) -> tuple[int, ...]:
    """A checkpoint numbers the layers whose output it reads from 0, and GGUF from 1."""
    if "target_layer_ids" in settings:
        ids = settings.items("target_layer_ids", int)
    elif layers == 1:
        ids = [settings.count("num_target_layers") // 2]
    else:
        span = settings.count("num_target_layers") - 4
        ids = [round(1 + index * span / (layers - 1)) for index in range(layers)]
    if not 0 < len(ids) <= MAX_LAYERS or min(ids) < -1 or max(ids) >= MAX_LAYERS:
        raise settings.fault("target_layer_ids", f"must list layers of the target, got {ids!s:.60}")
    return tuple(id + 1 for id in ids)
