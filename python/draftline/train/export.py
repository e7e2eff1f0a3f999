"""A trained drafter's GGUF file."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from draftline import _core
from draftline.convert import recipes
from draftline.convert.drafter import FORMAT_VERSION, DrafterLayout
from draftline.convert.writer import Tensor, tokenizer_metadata, write_gguf
from draftline.fingerprint import FINGERPRINT_KEY, fingerprint
from draftline.train.drafter import Weights
from draftline.train.generate import Answer
from draftline.train.ops import Backend
from draftline.train.reader import WeightReader

SHORTLIST_KEY = "draftline.shortlist"


def commonest_tokens(answers: Sequence[Answer], vocabulary: int, count: int) -> list[int]:
    """In order of id. Ties go to low ids, which a BPE vocabulary gives to common tokens."""
    uses = np.bincount(np.concatenate([answer.tokens for answer in answers]), minlength=vocabulary)
    return sorted(np.argsort(-uses, kind="stable")[:count].tolist())


def write_drafter(
    path: Path,
    layout: DrafterLayout,
    weights: Weights,
    target: Path,
    quant: str,
    shortlist: Sequence[int] = (),
) -> None:
    """Writes a drafter that carries its target's tokenizer and fingerprint."""
    metadata = {
        **tokenizer_metadata(target),
        **layout.metadata(),
        **recipes.quant_metadata(quant),
        FINGERPRINT_KEY: fingerprint(_core.GgufFile(str(target))),
        "draftline.format_version": FORMAT_VERSION,
        SHORTLIST_KEY: list(shortlist),  # left out if empty
    }
    arrays = {name: weight.detach().cpu().numpy() for name, weight in weights.items()}
    types = recipes.tensor_types(quant, layout.shapes())
    # The taps' factors make neighbouring columns of fc differ too much in size for fewer bits.
    if types["fc.weight"].startswith("Q"):
        types["fc.weight"] = "Q8_0"
    tensors = [Tensor.from_array(name, values, types[name]) for name, values in arrays.items()]
    write_gguf(path, metadata, tensors)


def read_drafter(path: Path, layout: DrafterLayout, backend: Backend) -> Weights:
    """The weights as the file has rounded them."""
    reader = WeightReader(_core.GgufFile(str(path)), backend)
    return {name: reader.exact(name) for name in layout.shapes()}
