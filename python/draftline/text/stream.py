"""Turns generated tokens into text that never has to be taken back."""

import codecs
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from draftline.text.tokenizer import Tokenizer


class TextStream:
    """Decodes one token at a time, up to the first stop string.

    The pieces returned join up to `tokenizer.decode(tokens, continuation=continuation)`, cut just
    before a stop string. The cut is made at the first token that completes one, and before the
    earliest if it completes several. Tokens pushed after that are ignored.
    """

    def __init__(
        self, tokenizer: "Tokenizer", stop: Sequence[str] = (), *, continuation: bool = True
    ) -> None:
        listed = isinstance(stop, Sequence) and not isinstance(stop, str | bytes)
        if not listed or not all(isinstance(string, str) for string in stop):
            raise TypeError(f"stop must be a list of strings, got {stop!r}")
        if not all(stop):
            raise ValueError("a stop string must not be empty")
        self.stopped = False
        self._tokenizer = tokenizer
        self._stop = tuple(stop)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = tokenizer.adds_space_prefix and not continuation
        self._held = ""  # text that may turn out to begin a stop string

    def push(self, token: int) -> str:
        """The text that is safe to show now that `token` has arrived. It may be empty."""
        return self._advance(self._tokenizer.token_bytes(token), final=False)

    def flush(self) -> str:
        """The text still held back, once no token will follow."""
        return self._advance(b"", final=True)

    def _advance(self, data: bytes, final: bool) -> str:
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(data, final)
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        if found := [start for string in self._stop if (start := text.find(string)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        safe = len(text) if final or not self._stop else self._possible_stop(text)
        self._held = text[safe:]
        return text[:safe]

    def _possible_stop(self, text: str) -> int:
        """The first position from which the rest of `text` is the beginning of a stop string."""
        for start in range(len(text)):
            if any(string.startswith(text[start:]) for string in self._stop):
                return start
        return len(text)
