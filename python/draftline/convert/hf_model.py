"""Reads a transformers checkpoint into GGUF's keys and tensor names."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from draftline.convert import families, hf_dflash, hf_speculators
from draftline.convert.config import Config
from draftline.convert.hf_weights import Source, Weights, checkpoint_name
from draftline.convert.layout import D2T, Layout
from draftline.convert.safetensors import StoredTensor
from draftline.errors import FormatError

_NEUTRAL = {
    "quantization_config": None,
    "rope_interleaved": False,
    "dual_chunk_attention_config": None,
}


@dataclass(frozen=True)
class Checkpoint:
    layout: Layout
    metadata: dict[str, Any]  # what neither the layout nor the tokenizer gives
    tensors: dict[str, Source]  # by GGUF name
    raw_embedding: bool  # a drafter was trained on the rows of its target's table as stored


def read_model(folder: Path) -> Checkpoint:
    config = Config.read(folder / "config.json")
    layout, weights = read_layout(config), Weights(folder)
    stored, token_ids = weights.stored, {}
    if layout.taps:
        head = layout.head or "lm_head.weight" in stored
        layout = replace(layout, embedding="embed_tokens.weight" in stored, head=head)
        token_ids = _take_token_ids(folder, layout, stored)
    elif not layout.head:
        _drop_copied_head(stored)
        layout = replace(layout, head="lm_head.weight" in stored)

    tensors = {name: layout.source(name, shape, weights) for name, shape in layout.shapes().items()}
    for name in layout.unused():
        stored.pop(checkpoint_name(name, layout.names), None)
    weights.require_all_taken(layout.architecture)
    tensors |= token_ids
    for name, values in layout.constants().items():
        tensors[name] = Source.of(StoredTensor("F32", values))
    raw_embedding = bool(layout.taps) and hf_dflash.reads_raw_embedding(config)
    return Checkpoint(layout, _suppressed_tokens(config, layout), tensors, raw_embedding)


def read_layout(config: Config) -> Layout:
    """What a config.json describes, if it is something that can be converted."""
    config = hf_speculators.flatten(_text_part(config))
    config.require_neutral(_NEUTRAL)
    if hf_dflash.is_drafter(config):
        return hf_dflash.read(config)
    if (model_type := config.get("model_type", str).removesuffix("_text")) not in families.READERS:
        raise config.unsupported("model_type", f"choose from {', '.join(families.READERS)}")
    return families.READERS[model_type](config)


def _text_part(config: Config) -> Config:
    """A multimodal model nests the settings of its language model, and its drafter may too."""
    text = config.section("text_config")
    values = config.values | text.values
    if "architectures" in config:
        values["architectures"] = config.values["architectures"]
    if config.get("tie_word_embeddings", bool, False):
        values["tie_word_embeddings"] = True
    return Config(values, config.source)


def _suppressed_tokens(config: Config, layout: Layout) -> dict[str, Any]:
    """A unified Gemma has tokens for images and sound, which it must not generate."""
    if not config.get("model_type", str, "").startswith("gemma4_unified"):
        return {}
    generation = Config.read(config.source.with_name("generation_config.json"), optional=True)
    ids = generation.items("suppress_tokens", int, [])
    if not all(0 <= id < layout.vocabulary for id in ids):
        raise generation.fault("suppress_tokens", f"must list tokens below {layout.vocabulary}")
    return {"tokenizer.ggml.suppress_tokens": ids}


def _drop_copied_head(stored: dict[str, StoredTensor]) -> None:
    """Some tied checkpoints store the table twice. A head that differs from it is a real one."""
    head, embedding = stored.get("lm_head.weight"), stored.get("embed_tokens.weight")
    if head and embedding and np.array_equal(head.raw, embedding.raw):
        del stored["lm_head.weight"]


def _take_token_ids(
    folder: Path, layout: Layout, stored: dict[str, StoredTensor]
) -> dict[str, Source]:
    """A reduced vocabulary's table. A checkpoint holds each id less its index, and GGUF the id."""
    stored.pop("t2d", None)  # the same set as a mask, for training
    offsets = stored.pop(D2T, None)
    size = layout.draft_vocabulary
    if size is None:
        if offsets is not None and (offsets.raw.any() or offsets.shape != (layout.vocabulary,)):
            raise FormatError(f"{folder}: there is a tensor d2t, but no smaller draft_vocab_size")
        return {}
    if offsets is None or offsets.shape != (size,) or offsets.type not in ("I32", "I64"):
        raise FormatError(f"{folder}: draft_vocab_size calls for a tensor d2t of {size} integers")
    ids = offsets.raw + np.arange(size, dtype="<i8")
    if ids.min() < 0 or ids.max() >= layout.vocabulary or len(np.unique(ids)) < size:
        raise FormatError(f"{folder}: d2t must map to distinct tokens below {layout.vocabulary}")
    return {D2T: Source.of(StoredTensor("I64", ids))}
