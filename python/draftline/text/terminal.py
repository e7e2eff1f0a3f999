"""Keeps the control codes in replies, model files and error messages away from the terminal."""

import io
import re
import sys
from typing import Any, TextIO

# C0 but tab and newline, DEL, C1, and the lone surrogates that would be written as raw bytes.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
# How tqdm begins a write: it returns to the first column, or only moves up to another bar.
_PROGRESS = re.compile(r"\r|(\x1b\[A)+\Z")


def escape(text: str) -> str:
    r"""`text` with each control code spelled out, as in `\x1b`. Carriage returns are dropped."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r", ""))


class _Escaping:
    """A text stream that escapes what is written to it."""

    def __init__(self, stream: TextIO, progress_bars: bool) -> None:
        self.unescaped = unescaped(stream)
        self._progress_bars = progress_bars

    def write(self, text: str) -> int:
        kept = found.end() if self._progress_bars and (found := _PROGRESS.match(text)) else 0
        self.unescaped.write(text[:kept] + escape(text[kept:]))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unescaped, name)


def escape_output() -> None:
    """Escapes all that this process prints from now on, since pipes too end at terminals."""
    if isinstance(plain := unescaped(sys.stdout), io.TextIOWrapper):
        plain.reconfigure(encoding="utf-8")  # as input is, whatever the locale
    sys.stdout = _Escaping(sys.stdout, progress_bars=False)
    sys.stderr = sys.stderr and _Escaping(sys.stderr, progress_bars=True)


def unescaped(stream: TextIO) -> TextIO:
    """The stream under the escaping, for our own styles and for output that must stay exact."""
    return getattr(stream, "unescaped", stream)
