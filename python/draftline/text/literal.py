"""Carries messages through a chat template so that nothing in them becomes a special token.

Each character with which a special token could begin is replaced by two lone surrogates, which
valid text never holds. Hiding only whole spellings would not do, since a template may cut a
message up and join the rest.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from draftline.text.thoughts import VISIBLE_TOKENS

_SURROGATE = 0xD800
_HIDDEN = re.compile("[\ud800-\udc3f][\ud800-\udbff]")


class Disguise:
    def __init__(self, spellings: Collection[str]) -> None:
        # Templates compare words and trim spaces, so those are hidden only in a whole spelling.
        wordy = {each for each in spellings if each[0].isalnum() or each[0].isspace()}
        starts = [re.escape(first) for first in {each[0] for each in set(spellings) - wordy}]
        starts += [f"(?={re.escape(each)})." for each in wordy if not each.isspace()]
        start = "|".join(starts) or "(?!)"
        self._anywhere = re.compile(start, re.DOTALL)
        # A template finds the thinking in an earlier answer by its marks.
        marks = "|".join(map(re.escape, VISIBLE_TOKENS))
        self._in_answers = re.compile(f"(?!{marks})(?:{start})", re.DOTALL)

    def hide(self, messages: Sequence[Mapping[str, Any]]) -> list[Any]:
        return [
            _hide(message, self._in_answers if message["role"] == "assistant" else self._anywhere)
            for message in messages
        ]


def reveal(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        high, low = (ord(half) - _SURROGATE for half in match[0])
        return chr(high << 10 | low)

    return _HIDDEN.sub(character, text)


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"text has a lone surrogate at index {error.start}") from None


def _hide(value: Any, start: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        check_text(value)
        return start.sub(_surrogates, value)
    if isinstance(value, Mapping):
        return {_hide(key, start): _hide(item, start) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_hide(item, start) for item in value]
    return value


def _surrogates(match: re.Match[str]) -> str:
    return "".join(chr(_SURROGATE + half) for half in divmod(ord(match[0]), 1 << 10))
