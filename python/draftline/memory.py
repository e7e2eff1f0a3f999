"""Amounts of memory as people write and read them, and the words for what was offloaded."""

import re
from decimal import Decimal

from draftline import _core, arguments

_SIZE = re.compile(
    r"\s*([0-9]+(?:\.[0-9]+)?)\s*(?:([KMGT])(i?B|i)?|B)\s*", re.IGNORECASE | re.ASCII
)
_MOST_BYTES = 2**62
_SHORT_CONTEXT = 512  # nothing shorter is worth suggesting


def parse_size(name: str, size: object) -> int:
    """Bytes, or a string with a unit. "12GB" is decimal, and "12GiB" and "12G" are binary."""
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise ValueError(f"{name} must be a number with a unit, such as 12GiB, not {size!r}")
        number, prefix, suffix = (part.upper() for part in match.groups(""))
        power = "KMGT".index(prefix) + 1 if prefix else 0
        size = int(Decimal(number) * (1000 if suffix == "B" else 1024) ** power)
    return arguments.integer(name, size, 1, _MOST_BYTES)


def format_size(size: int) -> str:
    for unit, shift in (("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >> shift:
            return f"{size / (1 << shift):.1f} {unit}"
    return f"{size} B"


def describe_offloading(offloaded: _core.Offloaded) -> str | None:
    """What lies in host memory; None if nothing does."""
    parts = []
    if experts := offloaded.experts:
        cached = offloaded.cached_experts / experts
        parts.append(f"{format_size(experts)} of experts (the GPU caches {cached:.0%})")
    if offloaded.matrices:
        parts.append(f"{format_size(offloaded.matrices)} of matrices that every pass streams")
    if offloaded.tables:
        parts.append(f"{format_size(offloaded.tables)} of embeddings")
    return f"host memory holds {' and '.join(parts)}" if parts else None


def offloading_warning(offloaded: _core.Offloaded, room: int) -> str:
    """`room` is in tokens of KV cache."""
    message = (
        f"the model exceeds the GPU's memory: {describe_offloading(offloaded)}, "
        f"and there is room for {room:,} tokens"
    )
    if offloaded.resident_context >= _SHORT_CONTEXT:
        message += f"; a context of {offloaded.resident_context:,} would keep it all on the GPU"
    return message
