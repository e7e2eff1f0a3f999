"""Finds marks, such as "</think>", in streamed text.

Where a mark holds a special token, the same letters in ordinary tokens must not count. So a special
token's text is preceded by a tag, a lone surrogate, which decoded text never holds.
"""

import re
from collections.abc import Collection

TAG = "\ud800"


def split(text: str, tokens: Collection[str]) -> list[str]:
    """Plain text and the spellings of special `tokens` in turn, beginning and ending plain."""
    found = sorted((token for token in tokens if token in text), key=len, reverse=True)
    return re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]


def tagged(mark: str, tokens: Collection[str]) -> str:
    """A mark as it appears in tagged text."""
    return "".join(TAG * (at % 2) + piece for at, piece in enumerate(split(mark, tokens)))


def untagged(text: str) -> str:
    return text.replace(TAG, "")


def undecided(text: str, *marks: str) -> int:
    """The first position from which the rest of `text` is the beginning of a mark."""
    for start in range(max(len(text) - max(map(len, marks), default=0), 0), len(text)):
        if any(mark.startswith(text[start:]) for mark in marks):
            return start
    return len(text)
