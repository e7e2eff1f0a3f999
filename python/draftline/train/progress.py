"""Training's output on stderr: log lines, and a progress bar where there is a terminal."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_LINE_SECONDS = 10.0
_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def log(message: str) -> None:
    """Prints a line, above the bar if there is one."""
    tqdm.write(message, file=sys.stderr)


@contextmanager
def progress(phase: str) -> Iterator[Callable[[float, str], None]]:
    """Yields `report(fraction done, status)`. With no terminal, it prints a line now and then."""
    start = last_line = time.monotonic()

    def report(done: float, status: str) -> None:
        nonlocal last_line
        bar.set_postfix_str(status, refresh=False)
        bar.update(min(done, 1.0) - bar.n)
        if bar.disable and (now := time.monotonic()) - last_line >= _LINE_SECONDS:
            last_line = now
            log(f"{phase} {min(done, 1.0):4.0%} after {now - start:.0f} s: {status}")

    with tqdm(desc=phase, total=1.0, bar_format=_BAR, leave=False, disable=None) as bar:
        yield report
