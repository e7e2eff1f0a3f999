"""Reads a transformers checkpoint: its config.json as a layout, and its tensors by GGUF name."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from draftline.convert import hf_dflash, hf_speculators
from draftline.convert.config import Config
from draftline.convert.drafter import D2T, DrafterLayout, backbone_of
from draftline.convert.families import FAMILIES
from draftline.convert.families.common import Family
from draftline.convert.families.qwen35 import Qwen35
from draftline.convert.hf_weights import Source, Weights, standard_names
from draftline.convert.layout import Layout
from draftline.errors import FormatError

_NEUTRAL = {
    "rope_interleaved": False,
    "dual_chunk_attention_config": None,
    "transformers_weights": None,  # names another weights file
}


def read_layout(config: Config) -> Layout | DrafterLayout:
    """What a config.json describes, if it is something that can be converted."""
    config = _flattened(config)
    config.require_neutral(_NEUTRAL)
    if hf_dflash.is_drafter(config):
        config.require_neutral({"quantization_config": None})
        return hf_dflash.read(config)
    family = _family(config)
    method = config.section("quantization_config").values.get("quant_method")
    if not family.quant_method or method != family.quant_method:
        config.require_neutral({"quantization_config": None})
    config.require_neutral({"is_causal": True})
    return family.read(config)


def read_target(config: Config, layout: Layout) -> tuple[Layout, dict[str, Source]]:
    """The tensors beside config.json, and the layout with what only they show."""
    family, folder = _family(_flattened(config)), config.source.parent
    mtp_layer = layout.layers if isinstance(layout, Qwen35) and layout.mtp else None
    weights = Weights(folder, family.names or standard_names(layout.architecture), mtp_layer)
    if isinstance(layout, Qwen35):  # a fine-tune often keeps the key for a head that it dropped
        layout = replace(layout, mtp=f"layers.{mtp_layer}.fc.weight" in weights.stored)
    family.unpack(layout, weights)
    if not layout.lm_head:
        _drop_copied_head(weights, layout)
        layout = replace(layout, lm_head="lm_head.weight" in weights.stored)
    for name in family.unused(layout):
        weights.discard(name)
    sources = _take_all(weights, layout).items()
    return layout, {name: family.adapt(layout, name, source) for name, source in sources}


def read_drafter(folder: Path, layout: DrafterLayout) -> tuple[DrafterLayout, dict[str, Source]]:
    """Like `read_target`. A drafter may bring its own embedding and LM head."""
    weights = Weights(folder, standard_names(layout.backbone.architecture))
    backbone = replace(
        layout.backbone,
        embedding="embed_tokens.weight" in weights.stored,
        lm_head="lm_head.weight" in weights.stored or layout.draft_vocab_size is not None,
    )
    layout, token_ids = replace(layout, backbone=backbone), _take_token_ids(weights, layout)
    return layout, _take_all(weights, layout) | token_ids


def _flattened(config: Config) -> Config:
    """A multimodal model nests the settings of its language model, and its drafter may too."""
    values = config.values | config.section("text_config").values
    if "architectures" in config:
        values["architectures"] = config.values["architectures"]
    if config.get("tie_word_embeddings", bool, False):
        values["tie_word_embeddings"] = True
    return hf_speculators.flatten(Config(values, config.source))


def _family(config: Config) -> Family:
    if "backbone_hidden_size" in config:  # flattening replaced its model_type by its layers'
        return FAMILIES["gemma4_assistant"]
    if (model_type := config.get("model_type", str).removesuffix("_text")) not in FAMILIES:
        raise config.unsupported("model_type", f"choose from {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def _take_all(weights: Weights, layout: Layout | DrafterLayout) -> dict[str, Source]:
    sources = {name: weights.take(name, shape) for name, shape in layout.shapes().items()}
    weights.require_all_taken(layout.architecture)
    constants = backbone_of(layout).constants().items()
    return sources | {name: Source.from_array("F32", values) for name, values in constants}


def _drop_copied_head(weights: Weights, layout: Layout) -> None:
    """Some tied checkpoints store the embedding twice. An LM head that differs from it is kept."""
    head, table = weights.stored.get("lm_head.weight"), weights.stored.get("embed_tokens.weight")
    shape = (layout.vocab_size, layout.hidden_size)
    if not (head and table and head.shape == table.shape == shape):
        return
    if all(map(np.array_equal, head.chunks(), table.chunks())):
        del weights.stored["lm_head.weight"]


def _take_token_ids(weights: Weights, layout: DrafterLayout) -> dict[str, Source]:
    """A reduced vocabulary's table. A checkpoint holds each id less its index, and GGUF the id."""
    weights.stored.pop("t2d", None)  # the same set as a mask, for training
    folder, offsets = weights.folder, weights.stored.pop(D2T, None)
    size, vocab_size = layout.draft_vocab_size, layout.backbone.vocab_size
    if size is None:
        if offsets and (offsets.shape != (vocab_size,) or offsets.data[:].any()):
            raise FormatError(f"{folder}: there is a tensor d2t, but no smaller draft_vocab_size")
        return {}
    if offsets is None or offsets.shape != (size,) or offsets.type not in ("I32", "I64"):
        raise FormatError(f"{folder}: draft_vocab_size calls for a tensor d2t of {size} integers")
    ids = offsets.data[:] + np.arange(size, dtype="<i8")
    if ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < size:
        raise FormatError(f"{folder}: d2t must map to distinct tokens below {vocab_size}")
    return {D2T: Source.from_array("I64", ids)}
