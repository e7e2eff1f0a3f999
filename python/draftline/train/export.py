"""Writes a trained drafter's GGUF file, and reads its weights back."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from draftline._core import GgufFile
from draftline.convert import recipes
from draftline.convert.drafter import FORMAT_VERSION, DrafterLayout
from draftline.convert.writer import Tensor, write_gguf
from draftline.fingerprint import target_keys
from draftline.train.drafter import Weights
from draftline.train.generate import Answer
from draftline.train.ops import Backend
from draftline.train.reader import WeightReader

SHORTLIST_KEY = "draftline.shortlist"
Array = NDArray[np.float32]


def choose_shortlist(
    answers: Sequence[Answer], layout: DrafterLayout, count: int | None, init: GgufFile | None
) -> list[int]:
    """The `count` commonest tokens, sorted by id. By default, as many as `init` lists.

    Ties go to the tokens that `init` lists, then to low ids, which BPE gives to common tokens.
    """
    earlier = init.metadata().get(SHORTLIST_KEY, []) if init else []
    default = 0 if layout.draft_head else len(earlier)
    tokens = np.concatenate([answer.tokens for answer in answers])
    uses = np.bincount(tokens, minlength=layout.backbone.vocab_size)
    order = np.lexsort((~np.isin(np.arange(len(uses)), earlier), -uses))
    return sorted(order[: default if count is None else count].tolist())


def write_drafter(
    path: Path,
    layout: DrafterLayout,
    weights: Weights,
    target: GgufFile,
    quant: str,
    shortlist: Sequence[int] = (),
    init: GgufFile | None = None,
    private: bool = False,
) -> None:
    """Writes a drafter that carries its target's tokenizer, name and fingerprint."""
    metadata = {
        **{key: value for key, value in target.metadata().items() if key.startswith("tokenizer.")},
        **layout.metadata(),
        **recipes.quant_metadata(quant),
        **target_keys(target),
        "draftline.format_version": FORMAT_VERSION,
        SHORTLIST_KEY: list(shortlist),  # left out if empty
    }
    arrays = {name: weight.detach().cpu().numpy() for name, weight in weights.items()}
    types = recipes.tensor_types(quant, layout.shapes())
    # The per-channel gains folded into fc make a block's values differ too much for under 8 bits.
    if types["fc.weight"].startswith("Q"):
        types["fc.weight"] = "Q8_0"
    if init:
        start, random = WeightReader(init, Backend.open("cpu")), np.random.default_rng(0)
        for name, info in list(start.unused.items()):
            if info.type == types[name] and info.type not in ("F32", "F16"):
                update = arrays[name] - start.float32(name).numpy()
                arrays[name] = _dither(arrays[name], update, info.type, random)
    tensors = [Tensor.from_array(name, values, types[name]) for name, values in arrays.items()]
    write_gguf(path, metadata, tensors, private=private)


def _dither(values: Array, update: Array, type: str, random: np.random.Generator) -> Array:
    """Adds the noise that turns the quantizer's round-to-nearest into stochastic rounding.

    Weights that began on the quantization grid would round back to it after an `update` of less
    than half a step. Stochastic rounding keeps the update in expectation.
    """
    blocks = values.reshape(-1, 1 if type == "BF16" else 32)
    if type == "BF16":
        peak, step = np.inf, np.spacing(np.abs(blocks)) * 2**16
    else:  # a block's peak sets its scale, so it gets no noise
        peak = np.abs(blocks).max(axis=1, keepdims=True)
        step = peak / min(2 ** (int(type[1]) - 1), 127)
    if np.abs(update).mean() > step.mean():
        return values
    noise = (random.random(blocks.shape, np.float32) - 0.5) * step * (np.abs(blocks) < peak)
    return np.asarray(np.clip(blocks + noise, -peak, peak)).reshape(values.shape)


def read_drafter(path: Path, layout: DrafterLayout, backend: Backend) -> Weights:
    """The weights as the file has rounded them."""
    reader = WeightReader(GgufFile(path), backend)
    return {name: reader.float32(name) for name in layout.shapes()}
