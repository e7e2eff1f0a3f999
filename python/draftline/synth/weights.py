"""Random-weight models: tiny ones for tests, and full-size ones for timing."""

import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import gcd, prod, sqrt
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from draftline.convert import quants
from draftline.convert.hf_weights import role_of
from draftline.convert.layout import MAX_LAYERS, Layout
from draftline.convert.output import SYNTH_SUFFIX, check_output
from draftline.convert.quant_names import RANDOM_QUANTS, parse_quant
from draftline.convert.recipes import is_matrix
from draftline.convert.writer import Tensor, write_gguf
from draftline.synth import tiny_vocabulary
from draftline.synth.shapes import SHAPES

# A large matrix repeats this many rows. A prime never lines up with a tile or a head.
_DISTINCT_ROWS = 127
_CHUNK_BYTES = 1 << 20
_LOGIT_SPREAD = 2.0


def synthesize(
    shape: str,
    quant: str,
    path: Path,
    *,
    seed: int = 0,
    layers: int | None = None,
    force: bool = False,
) -> None:
    """Writes a model of one of SHAPES in one of RANDOM_QUANTS.

    A seed gives the same weights, before rounding, in every type that has an encoder. `layers`
    sets the depth of a target, or that of the target which a drafter is to fit.
    """
    if shape not in SHAPES:
        raise ValueError(f"unknown shape {shape!r}; choose from {', '.join(SHAPES)}")
    if seed < 0:
        raise ValueError(f"seed must not be negative, got {seed}")
    check_output(Path(path), "synth", force=force)
    layout, tiny = SHAPES[shape], shape.startswith("tiny-")
    if layers is not None:
        layout = _at_depth(layout, layers)
    recipe = layout.recipe(parse_quant(quant, RANDOM_QUANTS))
    weights = _RandomWeights(shape, seed)

    tensors = []
    for name, size in layout.shapes().items():
        type = recipe.type_of(name, size)
        gain = _gain(layout, name, size)
        if name == "output_norm.weight" and layout.embedding and not layout.head:
            gain = _LOGIT_SPREAD / _gain(layout, "token_embd.weight", (1, layout.width))
            tensors.append(Tensor.from_array(name, gain * weights.signed_vector(name, *size)))
        elif len(size) == 1:
            tensors.append(Tensor.from_array(name, gain * weights.vector(name, *size)))
        elif name.endswith("_conv_base"):
            tensors.append(Tensor.from_array(name, weights.convolution(name, size)))
        elif type == "I32" and layout.experts:
            choices = partial(weights.choices, name, size, layout.experts.count)
            tensors.append(Tensor(name, size, type, choices))
        else:
            repeats = is_matrix(name, size) and not tiny  # routers never do
            rows = weights.repeated_rows if repeats else weights.distinct_rows
            tensors.append(Tensor(name, size, type, partial(rows, name, size, gain, type)))
    tensors += [Tensor.from_array(name, values) for name, values in layout.constants().items()]

    metadata = layout.metadata() | recipe.metadata() | {"general.name": shape + SYNTH_SUFFIX}
    metadata |= tiny_vocabulary.metadata() if tiny else {"tokenizer.ggml.model": "none"}
    write_gguf(Path(path), metadata, tensors, progress=not tiny)


def _at_depth(layout: Layout, layers: int) -> Layout:
    taps = len(layout.taps)
    if not max(1, taps) <= layers <= MAX_LAYERS:
        raise ValueError(f"layers must be from {max(1, taps)} to {MAX_LAYERS}, got {layers}")
    if not taps:
        return layout.with_layers(layers)
    return replace(layout, taps=tuple(1 + tap * layers // taps for tap in range(taps)))


def _gain(layout: Layout, name: str, shape: tuple[int, ...]) -> float:
    """How much a weight enlarges its input.

    Attention with unit gains adds nearly the same average to every position, and greedy decoding
    soon repeats one token. Sharp, quiet attention and a loud embedding keep the output varied.
    """
    columns = shape[-1]
    gains = {"token_embd": sqrt(columns), "attn_q": 2, "attn_output": 0.5, "output": _LOGIT_SPREAD}
    gains |= dict.fromkeys(("markov_w1", "selector_predecessor"), sqrt(columns))
    gains |= dict.fromkeys(("attn_conv_proj", "ffn_conv_proj"), 0.2)
    return (gains | layout.gains()).get(role_of(name), 1.0)


class _RandomWeights:
    """Draws weights that keep activations near unit size, each from a stream of its own."""

    def __init__(self, shape: str, seed: int) -> None:
        self._key = [seed, zlib.crc32(shape.encode())]
        self._pools: dict[tuple[int, float, str], NDArray[np.uint8]] = {}

    def vector(self, name: str, size: int) -> NDArray[np.float64]:
        centre = 0.0 if name.endswith(".bias") else 1.0
        return centre + self._generator(name).uniform(-0.5, 0.5, size)

    def convolution(self, name: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """[side][tap][channel]. A row's own tap outweighs those of the rows before it."""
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
        if type in quants.ENCODABLE:
            yield quants.encode(self.matrix(name, shape, gain), type)
        else:
            size = (prod(shape[:-1]), shape[-1])
            yield quants.random_rows(type, size, gain / sqrt(shape[-1]), self._generator(name))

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
