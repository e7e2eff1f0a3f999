"""Converts a safetensors checkpoint, of a target or of a drafter, to a GGUF file."""

from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.convert import hf_dflash, hf_model, quants, recipes
from draftline.convert.config import Config
from draftline.convert.drafter import D2T, DrafterLayout
from draftline.convert.files import input_files
from draftline.convert.hf_generation import read_generation
from draftline.convert.hf_tokenizer import read_tokenizer
from draftline.convert.hf_weights import Source
from draftline.convert.output import check_output, is_private
from draftline.convert.quant_names import parse_quant
from draftline.convert.safetensors import StoredTensor
from draftline.convert.writer import Tensor, tokenizer_metadata, write_gguf
from draftline.errors import FormatError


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

    A drafter needs `target`, the GGUF file of the model that it drafts for. `title` becomes
    `general.name`, by default the folder's name. `force` replaces a file that is no conversion.
    """
    folder, output = Path(folder), Path(output)
    if quant is not None:
        quant = parse_quant(quant)
    inputs = input_files(folder)
    check_output(output, "convert", [*inputs, Path(target)] if target else inputs, force=force)
    config = Config.read(folder / "config.json")
    layout = hf_model.read_layout(config)

    if not isinstance(layout, DrafterLayout):
        if target is not None:
            raise ValueError(f"{folder} holds a {layout.architecture} model, not a drafter")
        layout, sources = hf_model.read_target(config, layout)
        metadata = read_tokenizer(folder, layout.vocab_size)
        metadata |= read_generation(folder, layout.vocab_size)
    elif target is None:
        raise ValueError(f"{folder} holds a drafter, which can only be converted for a target")
    else:
        layout, sources = hf_model.read_drafter(folder, hf_dflash.fit(config, layout, target))
        metadata = tokenizer_metadata(target)

    recipe = quant or max(sources.values(), key=lambda source: prod(source.shape)).parts[0].type
    types = recipes.tensor_types(recipe, {name: source.shape for name, source in sources.items()})
    tensors = []
    for name, source in sources.items():
        keep = name == D2T or (quant is None and recipes.is_matrix(name, source.shape))
        keep |= source.parts[0].type == "MXFP4"  # any other type would be larger or less exact
        type = source.parts[0].type if keep else types[name]
        tensors.append(Tensor(name, source.shape, type, partial(_encode, name, source, type)))

    metadata |= layout.metadata()  # a drafter's mask token replaces any that its target has
    metadata |= recipes.quant_metadata(recipe) | {"general.name": title or folder.resolve().name}
    private = is_private(folder, inputs, output)
    write_gguf(output, metadata, tensors, progress=True, private=private)


def _encode(name: str, source: Source, type: str) -> Iterator[NDArray[Any]]:
    """The tensor's bytes in `type`, a few rows at a time."""
    for part in source.parts:
        if part.type == "MXFP4":
            yield from part.chunks()
            continue
        read = partial(_read, name, source, part, type)
        importance = quants.column_importance((values for _, values in read()), type)
        unchanged = type == part.type and not source.transform
        for stored, values in read():
            yield stored if unchanged else quants.encode(values, type, importance)


def _read(
    name: str, source: Source, part: StoredTensor, type: str
) -> Iterator[tuple[NDArray[Any], quants.Floats]]:
    """A few rows at a time in GGUF's order: as they are stored, and as values that fit `type`."""
    for chunk in part.chunks(source.rows):
        stored = chunk if source.columns is None else chunk[:, source.columns]
        with np.errstate(over="ignore", invalid="ignore"):
            values = stored.astype(np.float32)
            values = source.transform(values) if source.transform else values
        peak = float(np.abs(values).max())
        if not np.isfinite(peak):
            raise FormatError(f"the weights of {name} hold NaN or infinity")
        # Quantized blocks keep their scales as F16.
        if type not in ("F32", "BF16", "I64") and peak > float(np.finfo(np.float16).max):
            raise ValueError(f"{name} holds {peak:g}, which {type} cannot; choose BF16 or F32")
        yield stored, values
