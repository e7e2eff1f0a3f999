"""How the commands show sizes, tables and the progress of a long wait."""

import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from draftline import _core
from draftline.memory import describe_offloading, format_size
from draftline.text.terminal import escape, unescaped

_PATIENCE_SECONDS = 0.5  # a shorter wait shows nothing
_REDRAW_SECONDS = 0.1


def describe_fit(fit: "_core.Fit") -> str:
    """Whether a model fits in a device's free memory, and with how long a context."""
    where = "in the host's memory" if fit.device.startswith("cpu") else f"on {fit.device}"
    needs = (
        f"it needs {format_size(fit.needed_bytes)} of {format_size(fit.free_bytes)} free {where}"
    )
    if fit.longest_context == 0:
        return f"no: {needs}"
    part = "its whole context" if fit.longest_context == fit.context else "a context"
    room = f"with room for {part} of {fit.longest_context:,} tokens"
    if offloading := describe_offloading(fit.offloaded):
        return f"offloaded: {needs}, {room}; {offloading}"
    return f"yes: {needs}, {room}"


def print_table(rows: Sequence[Sequence[str]]) -> None:
    """Each row stays one line, with its invisible characters spelled out."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join([*map(str.ljust, row[:-1], widths), row[-1]])
        print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line))


@contextmanager
def waiting(status: Callable[[], str]) -> Iterator[None]:
    """While a long block runs, shows `status()` and the seconds so far, if stderr is a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    screen, done, start = unescaped(sys.stderr), threading.Event(), time.monotonic()

    def draw(text: str) -> None:
        # Wrapping is off meanwhile, since only one line is erased.
        print(f"\r\x1b[K\x1b[?7l{escape(text)}\x1b[?7h", end="", file=screen, flush=True)

    def keep_drawing() -> None:
        if not done.wait(_PATIENCE_SECONDS):
            while not done.is_set():
                draw(f"{status()} [{time.monotonic() - start:.0f} s]")
                done.wait(_REDRAW_SECONDS)
            draw("")

    (thread := threading.Thread(target=keep_drawing, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
