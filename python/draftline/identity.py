"""Digests of all that decides a reply's bits: the model, the build and the kernels."""

from functools import cache
from pathlib import Path

import draftline
from draftline import _core
from draftline.hub.cache import digest, file_digest
from draftline.hub.gguf_names import part_names


def fingerprint(path: Path, kernels: str, *settings: object) -> str:
    """Where this is equal, a request and its seed give equal tokens, on any machine.

    `settings` are the other choices that change bits. Drafters and thread counts change none.
    """
    return f"fp_{digest(model_digest(path), build_digest(), kernels, settings)}"


def model_digest(path: Path) -> str:
    """Of every byte of a GGUF model, and not of its name or place."""
    parts = map(path.with_name, part_names(path.name))
    # A file may be named like a part without being one.
    return digest([file_digest(part) for part in parts if part.exists()])


@cache
def build_digest() -> str:
    """Of the compiled code, so it is equal wherever one wheel is installed."""
    extension = Path(_core.__file__)
    binaries = sorted(extension.parent.glob("libdraftline*")) or [extension]
    return digest(draftline.__version__, list(map(file_digest, binaries)))
