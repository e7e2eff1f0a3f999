"""Encoders for Q4_K, Q5_K and Q6_K, which the gguf package can only decode.

A block is 256 values in groups. Each group has a small integer scale, which multiplies the
block's one float16 scale. Rounding to the group's exact range is rarely the best choice, so the
encoders try a few slightly different grids and keep the least-squares fit with the lowest error.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]

# How many steps wider or narrower than the group's range each trial grid is.
_STRETCHES = (-0.9, -0.6, -0.3, 0.0, 0.3, 0.6, 0.9)


def encode_q4_k(values: Floats) -> Bytes:
    """Returns 144 bytes for every 256 values."""
    header, codes = _encode_affine(values, top=15)
    return np.concatenate([header, _pack(codes.reshape(-1, 4, 2, 32), bits=4)], axis=1)


def encode_q5_k(values: Floats) -> Bytes:
    """Returns 176 bytes for every 256 values."""
    header, codes = _encode_affine(values, top=31)
    high = _pack(codes.reshape(-1, 1, 8, 32) >> 4, bits=1)
    low = _pack(codes.reshape(-1, 4, 2, 32) & 15, bits=4)
    return np.concatenate([header, high, low], axis=1)


def encode_q6_k(values: Floats) -> Bytes:
    """Returns 210 bytes for every 256 values."""
    groups = values.reshape(-1, 16, 16)
    scales = _fit_symmetric(groups)
    # Signed ranges reach one step further below zero, so the extreme is mapped to that end.
    unit = (_extreme(scales, axis=1) / -128).astype(np.float16)
    steps = _round(scales, unit, -128, 127)
    codes = (_round(groups, steps * unit, -32, 31) + 32).astype(np.uint8)
    low = _pack(codes.reshape(-1, 2, 2, 64) & 15, bits=4)
    high = _pack(codes.reshape(-1, 2, 4, 32) >> 4, bits=2)
    tail = [steps.astype(np.int8)[..., 0].view(np.uint8), unit[..., 0].view(np.uint8)]
    return np.concatenate([low, high, *tail], axis=1)


def _encode_affine(values: Floats, top: int) -> tuple[Bytes, Bytes]:
    """The 16 header bytes and the codes, from 0 to `top`, of `scale * code - offset` blocks."""
    groups = values.reshape(-1, 8, 32)
    fitted = np.stack(_fit_affine(groups, top))  # [scale or offset, block, group, 1]
    units = (fitted.max(axis=2, keepdims=True) / 63).astype(np.float16)
    steps = _round(fitted, units, 0, 63)
    scales, offsets = steps * units
    codes = _round(groups + offsets, scales, 0, top).astype(np.uint8)

    # Six bits each. Groups 0-3 have a byte of their own, whose spare bits go to groups 4-7.
    first, last = np.split(steps[..., 0].astype(np.uint8), 2, axis=2)
    own = first | (last >> 4) << 6
    shared = (last[0] & 15) | (last[1] & 15) << 4
    header = np.concatenate([*units[..., 0].view(np.uint8), *own, shared], axis=1)
    return header, codes


def _fit_affine(groups: Floats, top: int) -> tuple[Floats, Floats]:
    """Each group's scale and offset. The format stores neither's sign."""
    lowest = np.minimum(groups.min(axis=2, keepdims=True), 0)
    span = groups.max(axis=2, keepdims=True) - lowest
    mean = groups.mean(axis=2, keepdims=True)
    best_scale, best_offset, best_error = span / top, -lowest, np.full_like(span, np.inf)
    for stretch in _STRETCHES:
        codes = _round(groups - lowest, span / (top + stretch), 0, top)
        mean_code = codes.mean(axis=2, keepdims=True)
        centred = codes - mean_code
        slope = _ratio(_dot(centred, groups), _dot(centred, centred))
        offset = np.maximum(slope * mean_code - mean, 0)
        scale = _ratio(_dot(codes, groups + offset), _dot(codes, codes))
        residual = scale * codes - offset - groups
        error = _dot(residual, residual)
        better = error < best_error
        best_scale = np.where(better, scale, best_scale)
        best_offset = np.where(better, offset, best_offset)
        best_error = np.minimum(error, best_error)
    return best_scale, best_offset


def _fit_symmetric(groups: Floats) -> Floats:
    """Each group's signed scale, for codes from -32 to 31."""
    extreme = _extreme(groups, axis=2)
    best_scale, best_energy = np.zeros_like(extreme), np.zeros_like(extreme)
    for stretch in _STRETCHES:
        codes = _round(groups, extreme / -(32 + stretch), -32, 31)
        overlap = _dot(codes, groups)
        scale = _ratio(overlap, _dot(codes, codes))
        energy = scale * overlap  # what the fit takes off the squared error
        best_scale = np.where(energy > best_energy, scale, best_scale)
        best_energy = np.maximum(energy, best_energy)
    return best_scale


def _pack(fields: NDArray[np.integer], bits: int) -> Bytes:
    """Packs axis 2 of [block, run, field, byte] into single bytes, lowest field first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    packed: Bytes = np.bitwise_or.reduce(fields << shifts, axis=2)
    return packed.reshape(len(fields), -1)


def _extreme(values: Floats, axis: int) -> Floats:
    return np.take_along_axis(values, np.abs(values).argmax(axis=axis, keepdims=True), axis)


def _dot(left: Floats, right: Floats) -> Floats:
    product: Floats = np.einsum("...i,...i->...", left, right)
    return product[..., None]


def _ratio(above: Floats, below: NDArray[np.floating]) -> Floats:
    """Division in which a zero divisor, as in a group of zeros, gives zero."""
    divisor: Floats = np.where(below == 0, np.inf, below).astype(np.float32)
    return above / divisor


def _round(values: Floats, step: NDArray[np.floating], low: int, high: int) -> Floats:
    rounded: Floats = np.clip(np.rint(_ratio(values, step)), low, high)
    return rounded
