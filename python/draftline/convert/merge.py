"""Merges a LoRA adapter into a copy of a GGUF model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline import _core
from draftline.convert import lora, quants, recipes
from draftline.convert.encoding import encode_source
from draftline.convert.files import adapter_files
from draftline.convert.hf_weights import Source
from draftline.convert.layout import Shape
from draftline.convert.output import any_private
from draftline.convert.safetensors import StoredTensor
from draftline.convert.writer import MAX_THREADS, Tensor, write_gguf
from draftline.errors import UnsupportedError

_FILE_KEYS = ("split.", "general.alignment")  # they describe the files, not the model


def merge(base: Path, adapter: Path, output: Path) -> None:
    """Tensors that the adapter changes get a wider type, and the others keep their bytes."""
    file = _core.GgufFile(base)
    if _core.describe(file).role != "target":
        raise ValueError(f"{base} is a drafter, and an adapter needs a target")
    stored = {tensor.name: tensor for tensor in file.tensors()}
    read = lru_cache(MAX_THREADS)(file.tensor_bytes)
    sources = {}
    for name, tensor in stored.items():
        shape = tensor.shape[::-1]
        rows = _DecodedRows(partial(read, name), tensor.type, shape)
        sources[name] = Source(shape, (StoredTensor("F32", shape, rows),))
    keys = {key: value for key, value in file.metadata().items() if not key.startswith(_FILE_KEYS)}
    keys, adapted = lora.apply_adapter(adapter, keys, sources)

    def copy(name: str) -> Iterator[NDArray[Any]]:
        yield np.frombuffer(file.tensor_bytes(name), np.uint8)

    tensors = []
    for name, source in adapted.items():
        origin = stored.get(name) or stored[lora.EMBEDDING]  # an LM head that was tied
        if source is sources[origin.name]:
            tensors.append(Tensor(name, source.shape, origin.type, partial(copy, origin.name)))
            continue
        scale = f"{name.removesuffix('.weight')}.scale"  # as NVFP4 files have
        if scale in stored and recipes.is_matrix(name, source.shape):
            raise UnsupportedError(f"{base}: cannot merge into a matrix that has a {scale}")
        type = _merged_type(name, source.shape, origin.type)
        tensors.append(Tensor(name, source.shape, type, partial(encode_source, name, source, type)))
    private = any_private([[base], adapter_files(adapter)], output)
    write_gguf(output, keys, tensors, progress=True, private=private)


def _merged_type(name: str, shape: Shape, stored: str) -> str:
    """The type for a tensor that was rounded to `stored` before an update was added.

    Rounding to the same grid again would erase a small update. With two more bits, the second
    rounding adds about a sixteenth of the first one's squared error.
    """
    if stored == "F32" or not recipes.is_matrix(name, shape):
        return "F32"
    values, size = quants.block_size(stored)
    if (bits := 8 * size / values) >= 8:
        return "F16"
    return "Q6_K" if bits <= 4.5 and shape[-1] % 256 == 0 else "Q8_0"


@dataclass(frozen=True)
class _DecodedRows:
    """A GGUF tensor that is indexed like a checkpoint's, and gives float32."""

    read: Callable[[], bytes]
    type: str
    shape: Shape

    def __getitem__(self, index: tuple[slice]) -> quants.Floats:
        rows = np.frombuffer(self.read(), np.uint8).reshape(self.shape[0], -1)[index]
        return quants.decode(rows.data, self.type, (len(rows), *self.shape[1:]))
