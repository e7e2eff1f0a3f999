"""Finds the models that Ollama has pulled, which are GGUF files. Its store is only ever read.

A store holds manifests/HOST/NAMESPACE/MODEL/TAG, whose layers are the files blobs/sha256-HEX.
"""

import json
import os
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from draftline.errors import UnsupportedError

_SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # where its installer for Linux puts it
_LAYER_TYPE = "application/vnd.ollama.image."
_BLOB = re.compile(r"sha256-[0-9a-f]{64}")
_DEFAULTS = re.compile(r"^(ollama://)?(registry\.ollama\.ai/)?(library/)?")
_HUB_HOST = re.compile(r"^(hf://|(https?://)?(hf|huggingface)\.co/)")


@dataclass(frozen=True)
class OllamaModel:
    name: str  # as `ollama list` shows it
    path: Path
    layers: frozenset[str]  # their kinds, such as "model", "template" and "system"

    def open(self) -> Path:
        """The GGUF file, unless it is only a part of what Ollama would run."""
        if "adapter" in self.layers:
            raise UnsupportedError(f"Ollama's {self.name} has an ADAPTER, which is not read")
        if self.layers & {"system", "messages"}:
            message = f"only the GGUF file of Ollama's {self.name} is used, without its SYSTEM text"
            warnings.warn(f"{message}; `ollama show --modelfile` prints that", stacklevel=1)
        return self.path


def stored_models() -> Iterator[OllamaModel]:
    given = os.environ.get("OLLAMA_MODELS")
    for store in [given] if given else ["~/.ollama/models", _SERVICE_STORE]:
        with suppress(OSError, RuntimeError):  # it is another user's, or there is no home
            yield from _read_store(Path(store).expanduser())


def find(name: str) -> OllamaModel | None:
    """The model that `ollama run NAME` would take, or that it pulled from this hub name."""
    wanted = _canonical(name)
    by_name = {_canonical(model.name): model for model in reversed(list(stored_models()))}
    return by_name.get(wanted) or by_name.get(f"hf.co/{wanted}")


def name_of(path: Path) -> str | None:
    """What Ollama calls this file, if it is one of its blobs."""
    if not _BLOB.fullmatch(path.name):
        return None
    return next((model.name for model in stored_models() if model.path.name == path.name), None)


def _canonical(name: str) -> str:
    name = _HUB_HOST.sub("hf.co/", _DEFAULTS.sub("", name.lower()))
    return name if ":" in name else f"{name}:latest"


def _read_store(store: Path) -> Iterator[OllamaModel]:
    for manifest in sorted(store.glob("manifests/*/*/*/*")):
        # A manifest that Ollama is still writing, or that has no weights, is no model.
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            layers = {
                layer["mediaType"].removeprefix(_LAYER_TYPE): layer["digest"].replace(":", "-")
                for layer in json.loads(manifest.read_bytes())["layers"]
            }
            path = store / "blobs" / layers["model"]
            if _BLOB.fullmatch(layers["model"]) and path.is_file():
                name = _DEFAULTS.sub("", "/".join(manifest.parts[-4:-1]))
                yield OllamaModel(f"{name}:{manifest.name}", path, frozenset(layers))
