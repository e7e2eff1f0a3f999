"""Turns a Source into a GGUF tensor's bytes."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.convert import quants
from draftline.convert.hf_weights import Source
from draftline.convert.safetensors import StoredTensor
from draftline.errors import FormatError


def encode_source(name: str, source: Source, type: str) -> Iterator[NDArray[Any]]:
    """The tensor's bytes in `type`, a few rows at a time."""
    for part in source.parts:
        if part.type == "MXFP4":
            yield from part.chunks()
            continue
        read = partial(_read, name, source, part, type)
        importance = quants.column_importance((values for _, values in read()), type)
        unchanged = type == part.type and not (source.transform or source.lora)
        for stored, values in read():
            yield stored if unchanged else quants.encode(values, type, importance)


def _read(
    name: str, source: Source, part: StoredTensor, type: str
) -> Iterator[tuple[NDArray[Any], quants.Floats]]:
    """A few rows at a time in GGUF's order: as they are stored, and as values that fit `type`."""
    start = 0
    for chunk in part.chunks(source.rows):
        stored = chunk if source.columns is None else chunk[:, source.columns]
        with np.errstate(over="ignore", invalid="ignore"):
            values = stored.astype(np.float32)
            values = source.transform(values) if source.transform else values
            if source.lora:
                left = source.lora.left[start : start + len(values)]
                values += (left @ source.lora.right).reshape(values.shape)
        start += len(values)
        peak = float(np.abs(values).max())
        if not np.isfinite(peak):
            raise FormatError(f"the weights of {name} hold NaN or infinity")
        # Quantized blocks keep their scales as F16.
        if type not in ("F32", "BF16", "I64") and peak > float(np.finfo(np.float16).max):
            raise ValueError(f"{name} holds {peak:g}, which {type} cannot; choose BF16 or F32")
        yield stored, values
