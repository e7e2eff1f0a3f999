"""Converts safetensors checkpoints, of targets and of drafters, to GGUF."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import prod, sqrt
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.convert import quants
from draftline.convert.files import input_files
from draftline.convert.hf_model import Checkpoint, read_model
from draftline.convert.hf_tokenizer import read_tokenizer
from draftline.convert.hf_weights import Source
from draftline.convert.layout import D2T, Layout
from draftline.convert.output import check_output, is_private
from draftline.convert.quant_names import parse_quant
from draftline.convert.recipes import is_matrix
from draftline.convert.safetensors import StoredTensor
from draftline.convert.writer import Tensor, tokenizer_metadata, write_gguf
from draftline.errors import FormatError, MismatchError

# Small enough that the encoders' temporaries stay in the CPU's cache.
_CHUNK_VALUES = 1 << 17


def convert(
    folder: Path,
    output: Path,
    *,
    quant: str | None = None,
    target: Path | None = None,
    title: str | None = None,
    force: bool = False,
) -> None:
    """Writes the checkpoint in `folder` to `output`, at its stored precision unless `quant` is set.

    A drafter needs `target`, the GGUF file of the model that it drafts for. `title` is the
    name that the file gives itself, by default the folder's.
    """
    folder, output = Path(folder), Path(output)
    if quant is not None:
        quant = parse_quant(quant)
    if folder.is_file():
        raise FileNotFoundError(f"{folder} is a file; name the folder of a safetensors checkpoint")
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    inputs = input_files(folder)
    check_output(output, "convert", [*inputs, Path(target)] if target else inputs, force=force)
    checkpoint = read_model(folder)
    layout = checkpoint.layout

    if layout.architecture != "dflash":
        if target is not None:
            raise ValueError(f"{folder} holds a {layout.architecture} model, not a drafter")
        tokenizer = read_tokenizer(folder, layout.vocabulary)
    elif target is None:
        raise ValueError(f"{folder} holds a drafter, which can only be converted for a target")
    else:
        layout = _fitted(folder, checkpoint, Path(target))
        tokenizer = tokenizer_metadata(target)

    largest = max(checkpoint.tensors.values(), key=lambda source: prod(source.shape))
    recipe = layout.recipe(quant or largest.type)
    tensors = []
    for name, source in checkpoint.tensors.items():
        keep = name == D2T or (quant is None and is_matrix(name, source.shape))
        type = source.type if keep else recipe.type_of(name, source.shape)
        tensors.append(Tensor(name, source.shape, type, partial(_encode, name, source, type)))

    # Where both have a mask token, the drafter's own comes last and wins.
    metadata = tokenizer | checkpoint.metadata | layout.metadata() | recipe.metadata()
    metadata["general.name"] = title or folder.resolve().name
    private = is_private(folder, inputs)
    write_gguf(output, metadata, tensors, progress=True, private=private)


def _fitted(folder: Path, checkpoint: Checkpoint, target: Path) -> Layout:
    """The drafter with the settings that its target implies."""
    from draftline import _core

    drafter, model = checkpoint.layout, _core.describe(str(target))
    if model.role != "target":
        raise ValueError(f"{target} is a drafter, not a target")
    if drafter.width != model.width:
        problem = f"its width is {drafter.width} and the target's is {model.width}"
    elif max(drafter.taps) > model.layers:
        problem = f"it reads the output of {max(drafter.taps)} layers, of only {model.layers}"
    elif drafter.draft_head and drafter.vocabulary != model.vocabulary:
        problem = (
            f"its head is for {drafter.vocabulary} tokens and the target has {model.vocabulary}"
        )
    elif drafter.mask_token >= model.vocabulary:
        problem = f"its mask token {drafter.mask_token} is not among {model.vocabulary} tokens"
    elif model.architecture == "gemma4":
        # Gemma scales its table up as it reads it, and some trainers do not follow it in that.
        scale = {"embedding_scale": 1.0 if checkpoint.raw_embedding else sqrt(drafter.width)}
        return replace(drafter, settings={**scale, **drafter.settings})
    else:
        return drafter
    raise MismatchError(f"the drafter {folder} does not fit {target}: {problem}")


def _encode(name: str, source: Source, type: str) -> Iterator[NDArray[Any]]:
    for piece in _pieces(source):
        values = piece.floats()
        if source.change:
            with np.errstate(over="ignore"):
                values = source.change(values)
        peak = float(np.abs(values).max())
        if not np.isfinite(peak):
            raise FormatError(f"the weights of {name} hold NaN or infinity")
        # Quantized blocks keep their scales as F16.
        if type not in ("F32", "BF16", "I64") and peak > float(np.finfo(np.float16).max):
            raise ValueError(f"{name} holds {peak:g}, which {type} cannot; choose BF16 or F32")
        unchanged = type == piece.type and not source.change
        yield piece.raw if unchanged else quants.encode(values, type)


def _pieces(source: Source) -> Iterator[StoredTensor]:
    """A few rows at a time, in the file's order."""
    for part in source.parts:
        step = max(1, _CHUNK_VALUES // prod(part.shape[1:]))
        for start in range(0, part.shape[0], step):
            span = slice(start, start + step)
            raw = part.raw[span if source.rows is None else source.rows[span]]
            yield StoredTensor(part.type, raw if source.columns is None else raw[:, source.columns])
