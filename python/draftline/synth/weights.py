"""Draws the weights of a random model and writes its GGUF file."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import gcd, prod, sqrt
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from draftline.convert import quants, recipes
from draftline.convert.drafter import DrafterLayout, backbone_of
from draftline.convert.layout import MAX_LAYERS, Layout
from draftline.convert.output import SYNTH_SUFFIX, check_output
from draftline.convert.quant_names import RANDOM_QUANTS, parse_quant
from draftline.convert.writer import Tensor, write_gguf
from draftline.synth import blocks, tiny_vocabulary, tuning
from draftline.synth.shapes import SHAPES

# A large matrix repeats this many rows. A prime never lines up with a tile or a head.
_DISTINCT_ROWS = 127
_CHUNK_BYTES = 1 << 20


def synthesize(
    shape: str,
    quant: str,
    path: Path,
    *,
    seed: int = 0,
    layers: int | None = None,
    tokenizer: bool = False,
    force: bool = False,
) -> None:
    """Writes a model of one of SHAPES in one of RANDOM_QUANTS.

    A seed gives the same weights, before rounding, in every type that has a quantizer. `layers`
    sets the depth of a target, or that of the target which a drafter is to fit. `tokenizer` gives a
    full-size shape one, as tiny shapes have. `force` replaces a file that synth did not write.
    """
    if shape not in SHAPES:
        raise ValueError(f"unknown shape {shape!r}; choose from {', '.join(SHAPES)}")
    if seed < 0:
        raise ValueError(f"seed must not be negative, got {seed}")
    check_output(Path(path), "synth", force=force)
    layout, tiny = SHAPES[shape], shape.startswith("tiny-")
    if layers is not None:
        layout = _at_depth(layout, layers)
    quant, backbone = parse_quant(quant, RANDOM_QUANTS), backbone_of(layout)
    types = tuning.tensor_types(layout, quant)
    weights = _RandomWeights(shape, seed)

    tensors = []
    for name, size in layout.shapes().items():
        type, gain = types[name], tuning.gain(backbone, name, size[-1])
        if name == "output_norm.weight" and backbone.embedding and not backbone.lm_head:
            gain = tuning.LOGIT_STD / tuning.gain(backbone, "token_embd.weight", size[-1])
            tensors.append(Tensor.from_array(name, gain * weights.signed_vector(name, *size)))
        elif len(size) == 1:
            tensors.append(Tensor.from_array(name, gain * weights.vector(name, *size)))
        elif name.endswith("_conv_base"):
            tensors.append(Tensor.from_array(name, weights.convolution(name, size)))
        elif type == "I32" and backbone.experts:
            choices = partial(weights.choices, name, size, backbone.experts.count)
            tensors.append(Tensor(name, size, type, choices))
        else:
            repeats = recipes.is_matrix(name, size) and not tiny  # routers never do
            rows = weights.repeated_rows if repeats else weights.distinct_rows
            tensors.append(Tensor(name, size, type, partial(rows, name, size, gain, type)))
    tensors += [Tensor.from_array(name, values) for name, values in backbone.constants().items()]

    metadata = layout.metadata() | recipes.quant_metadata(quant)
    metadata["general.name"] = shape + SYNTH_SUFFIX
    metadata["tokenizer.ggml.model"] = "none"
    if tiny or tokenizer:
        metadata |= tiny_vocabulary.metadata(backbone.vocab_size)
    write_gguf(Path(path), metadata, tensors, progress=not tiny)


def _at_depth(layout: Layout | DrafterLayout, layers: int) -> Layout | DrafterLayout:
    least = len(layout.target_layers) if isinstance(layout, DrafterLayout) else 1
    if not least <= layers <= MAX_LAYERS:
        raise ValueError(f"layers must be from {least} to {MAX_LAYERS}, got {layers}")
    if isinstance(layout, DrafterLayout):
        return replace(layout, target_layers=tuple(1 + i * layers // least for i in range(least)))
    return tuning.with_layers(layout, layers)


class _RandomWeights:
    """Draws weights that keep activations near unit size, each from a stream of its own."""

    def __init__(self, shape: str, seed: int) -> None:
        self._key = [seed, zlib.crc32(shape.encode())]
        self._pools: dict[tuple[int, float, str], NDArray[np.uint8]] = {}

    def vector(self, name: str, size: int) -> NDArray[np.float64]:
        centre = 0.0 if name.endswith(".bias") else 1.0
        return centre + self._generator(name).uniform(-0.5, 0.5, size)

    def convolution(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """[side][offset][channel]. A row's own weight exceeds those of the rows before it."""
        kernel = self._generator(name).uniform(-0.3, 0.3, shape)
        kernel[:, 0] += 1
        return kernel

    def choices(self, name: str, shape: tuple[int, ...], count: int) -> Iterator[NDArray[np.int32]]:
        """A routing table: for each token, distinct experts out of `count`."""
        experts = np.tile(np.arange(count, dtype=np.int32), (shape[0], 1))
        yield self._generator(name).permuted(experts, axis=1)[:, : shape[1]]

    def signed_vector(self, name: str, size: int) -> NDArray[np.float64]:
        """The norm before a tied head, where positive weights would echo the input token."""
        negative = self._generator(f"{name} signs").integers(3, size=size) < 2
        magnitudes = self.vector(name, size)
        return np.where(negative, -magnitudes, magnitudes)

    def matrix(self, name: str, shape: tuple[int, ...], gain: float) -> NDArray[np.float32]:
        """A matrix whose outputs are about `gain` times the size of its inputs."""
        rows, columns = prod(shape[:-1]), shape[-1]
        random, group = self._generator(name), gcd(columns, 16)
        values = random.standard_normal((rows, columns // group, group), dtype=np.float32)
        # Neighbouring groups differ in size, so a kernel that takes the wrong scale is far off.
        values *= random.uniform(0.25, 1.0, (rows, columns // group, 1)).astype(np.float32)
        values *= gain / (values.std() * columns**0.5)
        return values.reshape(shape)

    def distinct_rows(
        self, name: str, shape: tuple[int, ...], gain: float, type: str
    ) -> Iterator[NDArray[np.uint8]]:
        """An encoded matrix, in one piece."""
        if type in blocks.ENCODABLE:
            yield quants.encode(self.matrix(name, shape, gain), type)
        else:
            size = (prod(shape[:-1]), shape[-1])
            yield blocks.random_rows(type, size, gain / sqrt(shape[-1]), self._generator(name))

    def repeated_rows(
        self, name: str, shape: tuple[int, ...], gain: float, type: str
    ) -> Iterator[NDArray[np.uint8]]:
        """An encoded matrix, in pieces that cost nothing to make.

        Matrices of one kind share a pool of encoded rows, and each takes them in its own order.
        """
        rows, columns = prod(shape[:-1]), shape[-1]
        kind = (columns, gain, type)
        if kind not in self._pools:
            size = (_DISTINCT_ROWS, columns)
            (self._pools[kind],) = self.distinct_rows(f"pool {columns} {gain}", size, gain, type)
        pool = self._generator(name).permutation(self._pools[kind])
        chunk = np.tile(pool, (max(1, min(_CHUNK_BYTES // pool.nbytes, rows // len(pool))), 1))
        for start in range(0, rows, len(chunk)):
            yield chunk[: rows - start]

    def _generator(self, name: str) -> np.random.Generator:
        return np.random.default_rng([*self._key, zlib.crc32(name.encode())])
