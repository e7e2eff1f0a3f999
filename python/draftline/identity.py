"""Digests of all that decides a reply's bits: the model, the build and the kernels."""

from dataclasses import astuple, dataclass
from functools import cache, cached_property
from pathlib import Path

import draftline
from draftline import _core
from draftline.errors import Error
from draftline.hub.cache import digest, file_digest, file_state
from draftline.hub.gguf_names import part_names


@dataclass(frozen=True)
class Identity:
    model: str
    build: str
    kernels: str
    settings: tuple[object, ...]  # other choices that change bits; drafters and threads do not

    @staticmethod
    def of(
        path: Path, opened: str, engine: _core.Engine, kernels: str | None, *settings: object
    ) -> "Identity":
        """Of a model that has just been loaded from a file whose `file_state` was `opened`."""
        model = model_digest(path)
        if file_state(path) != opened:
            raise Error(f"{path} changed while it was being loaded; load it again")
        if engine.is_gpu:
            kernels = f"{engine.device} {kernels or ''}".strip()
        kernels = kernels or _core.cpu_kernels()[0]
        return Identity(model, build_digest(), kernels, settings)

    @cached_property
    def fingerprint(self) -> str:
        """Where this is equal, a request and its seed give equal tokens, on any machine."""
        return f"fp_{digest(*astuple(self))}"


def model_digest(path: Path) -> str:
    """Of every byte of a GGUF model. Saved sessions and batch jobs store it, so it must stay."""
    parts = map(path.with_name, part_names(path.name))
    # A file may be named like a part without being one.
    return digest([file_digest(part) for part in parts if part.exists()])


@cache
def build_digest() -> str:
    """Of the compiled code, so it is equal wherever one wheel is installed."""
    extension = Path(_core.__file__)
    binaries = sorted(extension.parent.glob("libdraftline*")) or [extension]
    return digest(draftline.__version__, list(map(file_digest, binaries)))
