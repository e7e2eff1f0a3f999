"""Converts safetensors checkpoints, of targets and of drafters, to GGUF."""

from collections.abc import Iterator
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.errors import FormatError, MismatchError
from draftline.files import quants
from draftline.files.hf_model import read_model
from draftline.files.hf_tokenizer import read_tokenizer
from draftline.files.layout import D2T, Layout
from draftline.files.recipes import parse_quant
from draftline.files.safetensors import StoredTensor
from draftline.files.writer import Tensor, tokenizer_metadata, write_gguf

# Small enough that the encoders' temporaries stay in the CPU's cache.
_CHUNK_VALUES = 1 << 17


def convert(
    folder: Path,
    output: Path,
    *,
    quant: str | None = None,
    target: Path | None = None,
    title: str | None = None,
) -> None:
    """Writes the checkpoint in `folder` to `output`, at its stored precision unless `quant` is set.

    A drafter needs `target`, the GGUF file of the model that it drafts for. `title` is the
    name that the file gives itself, by default the folder's.
    """
    folder, output = Path(folder), Path(output)
    if quant is not None:
        quant = parse_quant(quant)
    if not folder.is_dir():
        raise FileNotFoundError(f"there is no folder {folder}")
    checkpoint = read_model(folder)
    layout = checkpoint.layout

    if layout.architecture != "dflash":
        if target is not None:
            raise ValueError(f"{folder} holds a {layout.architecture} model, not a drafter")
        tokenizer = read_tokenizer(folder, layout.vocabulary)
    elif target is None:
        raise ValueError(f"{folder} holds a drafter, which can only be converted for a target")
    else:
        _check_fit(folder, layout, Path(target))
        tokenizer = tokenizer_metadata(target)

    largest = max(checkpoint.tensors.values(), key=lambda tensor: tensor.raw.size)
    recipe = layout.recipe(quant or largest.type)
    tensors = []
    for name, stored in checkpoint.tensors.items():
        keep = name == D2T or (quant is None and len(stored.shape) == 2)
        type = stored.type if keep else recipe.type_of(name, stored.shape)
        order = _row_order(layout, name, stored.shape[0])
        tensors.append(
            Tensor(name, stored.shape, type, partial(_encode, name, stored, order, type))
        )

    # Where both have a mask token, the drafter's own comes last and wins.
    metadata = tokenizer | checkpoint.metadata | recipe.metadata()
    metadata["general.name"] = title or folder.resolve().name
    write_gguf(output, metadata, tensors, progress=True)


def _check_fit(folder: Path, drafter: Layout, target: Path) -> None:
    from draftline import _core

    model = _core.describe(str(target))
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
    else:
        return
    raise MismatchError(f"the drafter {folder} does not fit {target}: {problem}")


def _row_order(layout: Layout, name: str, rows: int) -> NDArray[np.intp]:
    """The checkpoint row for each row of the file.

    RoPE pairs element j of a head with j + D/2 in transformers, but with its neighbour in a GGUF
    `llama`. Interleaving the halves of each query and key head makes the two agree.
    """
    order = np.arange(rows)
    if layout.architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
        return order.reshape(-1, 2, layout.head_size // 2).swapaxes(1, 2).ravel()
    return order


def _encode(
    name: str, stored: StoredTensor, order: NDArray[np.intp], type: str
) -> Iterator[NDArray[Any]]:
    step = max(1, _CHUNK_VALUES // prod(stored.shape[1:]))
    for start in range(0, len(order), step):
        rows = order[start : start + step]
        values = stored.floats(rows)
        peak = float(np.abs(values).max())
        if not np.isfinite(peak):
            raise FormatError(f"the weights of {name} hold NaN or infinity")
        if type == "F16" and peak > float(np.finfo(np.float16).max):
            raise ValueError(f"{name} holds {peak:g}, which F16 cannot; choose BF16 or F32")
        yield stored.raw[rows] if type == stored.type else quants.encode(values, type)
