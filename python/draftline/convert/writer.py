"""Writes GGUF files, whole or not at all, holding only a few pieces of tensors at a time."""

import os
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGUFValueType
from numpy.typing import NDArray
from tqdm import tqdm

from draftline import _core
from draftline.atomic import replacing
from draftline.convert import quants

MAX_THREADS = 8  # beyond this, they only wait for the file and the interpreter


@dataclass(frozen=True)
class Tensor:
    """A tensor whose bytes are produced when its turn comes, in a thread of the writer's."""

    name: str
    shape: tuple[int, ...]  # NumPy order: the last dimension is the row
    type: str  # such as "Q8_0"
    chunks: Callable[[], Iterable[NDArray[Any]]]  # consecutive pieces of the encoded data

    @classmethod
    def from_array(cls, name: str, values: NDArray[Any], type: str = "F32") -> "Tensor":
        """A tensor of floating-point `values`, to be encoded as `type`."""
        if values.shape[-1] % quants.block_size(type)[0]:
            raise ValueError(f"{name}: rows of {values.shape[-1]} are not whole {type} blocks")
        return cls(name, values.shape, type, lambda: [quants.encode(values, type)])

    @property
    def nbytes(self) -> int:
        return quants.byte_size(self.shape, self.type)


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[Tensor],
    *,
    progress: bool = False,
    private: bool = False,
) -> None:
    """Writes a GGUF file. `metadata` must name the "general.architecture".

    Values are stored in the types that llama.cpp expects: an int as u32, a float as f32, and the
    ints of a list as i32. Empty lists, which the gguf package cannot write, are left out.
    """
    total = sum(tensor.nbytes for tensor in tensors)
    with replacing(path, private=private) as partial:
        _write_header(partial, metadata, tensors)
        with (
            partial.open("r+b", buffering=0) as file,
            tqdm(
                desc=f"Writing {path.name}",
                total=total,
                unit="B",
                unit_scale=True,
                leave=False,
                disable=None if progress else True,  # None: only on a terminal
            ) as bar,
        ):
            _write_data(file.fileno(), tensors, bar.update)


def tokenizer_metadata(target: Path) -> dict[str, Any]:
    """The tokenizer keys of a target's GGUF file, of which its drafters carry a copy."""
    metadata = _core.GgufFile(str(target)).metadata()
    keys = {key: value for key, value in metadata.items() if key.startswith("tokenizer.")}
    return {"tokenizer.ggml.model": "none", **keys}


def _write_header(path: Path, metadata: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
    with closing(gguf.GGUFWriter(path, metadata["general.architecture"])) as writer:
        for key, value in metadata.items():
            if key != "general.architecture":
                _add_key(writer, key, value)
        for tensor in tensors:
            type = gguf.GGMLQuantizationType[tensor.type]
            # Any dtype but uint8 tells the writer that the shape counts values and not bytes.
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()


def _write_data(file: int, tensors: Sequence[Tensor], advance: Callable[[int], object]) -> None:
    """Appends the tensors, encoding several at once. The first faulty one raises its error."""
    sizes = [os.fstat(file).st_size, *(tensor.nbytes for tensor in tensors)]
    *offsets, end = accumulate(map(_aligned, sizes))
    os.ftruncate(file, end)
    stopped = threading.Event()

    def write(tensor: Tensor, offset: int) -> None:
        written = 0
        for chunk in tensor.chunks():
            data = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data
            while data:
                if stopped.is_set():
                    return
                count = os.pwrite(file, data, offset + written)
                data, written = data[count:], written + count
                advance(count)
        if written != tensor.nbytes:
            raise ValueError(f"{tensor.name} has {written} bytes, not {tensor.nbytes}")

    with ThreadPoolExecutor(min(MAX_THREADS, os.cpu_count() or 1)) as pool:
        try:
            list(pool.map(write, tensors, offsets))
        finally:
            stopped.set()


def _add_key(writer: gguf.GGUFWriter, key: str, value: Any) -> None:
    if isinstance(value, list | tuple):
        if value:
            items = [_raw(item) for item in value]
            writer.add_key_value(key, items, GGUFValueType.ARRAY, _value_type(key, value[0]))
    elif (type := _value_type(key, value)) != GGUFValueType.INT32:
        writer.add_key_value(key, _raw(value), type)
    else:
        fits = 0 <= value < 2**32
        writer.add_key_value(key, value, GGUFValueType.UINT32 if fits else GGUFValueType.INT64)


def _value_type(key: str, value: object) -> GGUFValueType:
    if not isinstance(value, bool | int | float | str):
        raise TypeError(f"{key}: GGUF cannot hold a value of type {type(value).__name__}")
    return GGUFValueType.get_type(value)


def _raw(value: object) -> object:
    """Restores the bytes of a string that was read from a file and is not valid UTF-8."""
    return value.encode("utf-8", "surrogateescape") if isinstance(value, str) else value


def _aligned(size: int) -> int:
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT
