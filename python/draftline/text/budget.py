"""What one rendering of a chat template may spend."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, MappingView
from contextlib import contextmanager
from itertools import chain
from types import MethodType
from typing import Any

from draftline.errors import TemplateError

MAX_SECONDS = 10.0  # of the thread's processor time, so that a busy machine changes nothing
MAX_SIZE = 1 << 24  # of any one value or the output, in characters
MAX_BYTES = 1 << 29  # of all the values that are made, kept or not
MAX_DEPTH = 64  # of calls, and of containers
ITEM = 16  # what an item adds to the size of its container
TEXT = (str, bytes)

_MAX_BITS = 256
_CONTAINERS = (list, tuple, Mapping, MappingView)
_RECORD_BYTES = 200


def exceeded(limit: str) -> TemplateError:
    return TemplateError(f"the chat template went over its limit of {limit}")


def check_size(size: float) -> None:
    if size > MAX_SIZE:
        raise exceeded(f"{MAX_SIZE:,} characters in one value")


def check_bits(bits: int) -> None:
    if bits > _MAX_BITS:
        raise exceeded(f"{_MAX_BITS} bits in an integer")


class Budget:
    """Python cannot interrupt a builtin, so no value may be large enough to keep one busy.

    A container's size counts a shared part each time that it occurs, as printing or comparing it
    would. Templates cannot change containers, so each is measured once.
    """

    def __init__(self) -> None:
        self._started = time.thread_time()
        self._next_look = time.monotonic() + MAX_SECONDS
        self._bytes = 0
        self._calls = 0
        # Size and depth by id. Holding the container keeps its id from being reused.
        self._measured: dict[int, tuple[int, int, object]] = {}

    def spend(self, bytes: int = 0) -> None:
        self._bytes += bytes
        if self._bytes > MAX_BYTES:
            raise exceeded(f"{MAX_BYTES >> 20} MiB of memory")
        if (now := time.monotonic()) > self._next_look:  # much the cheaper clock
            left = MAX_SECONDS - (time.thread_time() - self._started)
            if left <= 0:
                raise exceeded(f"{MAX_SECONDS:g} seconds")
            self._next_look = now + left

    def admit(self, value: Any) -> Any:
        """Pays for a value that has just been made, and returns it."""
        check_size(self.size(value))
        self.spend(sys.getsizeof(value))
        return value

    def collect(self, values: Iterable[Any]) -> list[Any]:
        """Draws values for as long as they fit in one list."""
        drawn, size = [], 0
        for value in values:
            check_size(size := size + ITEM + self.size(value))
            self.spend(ITEM + sys.getsizeof(value))
            drawn.append(value)
        return drawn

    @contextmanager
    def call(self) -> Iterator[None]:
        if self._calls == MAX_DEPTH:
            raise exceeded(f"{MAX_DEPTH} nested calls")
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1

    def size(self, value: Any) -> int:
        return len(value) if isinstance(value, TEXT) else self._measure(value, MAX_DEPTH)[0]

    def _measure(self, value: Any, room: int) -> tuple[int, int]:
        """The size and depth of a value that must be no deeper than `room`."""
        if isinstance(value, TEXT):
            return len(value), 0
        if isinstance(value, int):
            check_bits(value.bit_length())
            return value.bit_length() // 3, 0
        if isinstance(value, range):
            return ITEM * len(value), 0
        if isinstance(value, MethodType):  # prints the object that it belongs to
            return self._measure(value.__self__, room)
        if not isinstance(value, _CONTAINERS):
            return ITEM, 0

        known = self._measured.get(id(value))
        if (known[1] if known else 1) > room:
            raise exceeded(f"{MAX_DEPTH} nested lists or dicts")
        if known:
            return known[:2]
        size = depth = 0
        items: Any = chain(value, value.values()) if isinstance(value, Mapping) else value
        for item in items:
            inner_size, inner_depth = self._measure(item, room - 1)
            size, depth = size + ITEM + inner_size, max(depth, inner_depth)
            check_size(size)
        self.spend(_RECORD_BYTES + sys.getsizeof(value))
        self._measured[id(value)] = (size, depth + 1, value)
        return size, depth + 1
