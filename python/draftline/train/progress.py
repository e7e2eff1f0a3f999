"""Progress on stderr: a bar on a terminal, and periodic lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

_LINE_SECONDS = 10.0

Report = Callable[[float, str], None]
"""Takes the share of a phase that is done, and a few words on its state."""


def say(message: str) -> None:
    """Prints a line, above the bar if there is one."""
    tqdm.write(message, file=sys.stderr)


@contextmanager
def progress(phase: str) -> Iterator[Report]:
    """Shows the progress of one phase."""
    if not sys.stderr.isatty():
        yield _periodic_lines(phase)
        return
    layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(desc=phase, total=1.0, bar_format=layout, leave=False) as bar:

        def report(done: float, status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(min(done, 1.0) - bar.n)

        yield report


def _periodic_lines(phase: str) -> Report:
    start = last_line = time.monotonic()

    def report(done: float, status: str) -> None:
        nonlocal last_line
        now = time.monotonic()
        if now - last_line >= _LINE_SECONDS:
            last_line = now
            say(f"{phase} {min(done, 1.0):4.0%} after {now - start:.0f} s: {status}")

    return report
