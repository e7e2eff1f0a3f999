"""Escapes messages and template options so that nothing in them becomes a special token.

Each character with which a special token could begin is replaced by two lone surrogates, which
valid text never holds. Escaping only whole tokens would not do, since a template may cut a piece
out of a message and join the rest.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

from draftline.text.thoughts import VISIBLE_TOKENS

_SURROGATE = 0xD800
_ESCAPED = re.compile("[\ud800-\udc3f][\ud800-\udbff]")
# The same pair after a template has printed it through `repr` or as ASCII JSON.
_QUOTED = re.compile(r"\\u(d[89abc][0-9a-f]{2})\\u(d[89ab][0-9a-f]{2})")


class Escaper:
    def __init__(self, tokens: Collection[str]) -> None:
        # Templates compare words and trim spaces, so those are escaped only in a whole token.
        wordy = {token for token in tokens if token[0].isalnum() or token[0].isspace()}
        starts = [re.escape(first) for first in {token[0] for token in set(tokens) - wordy}]
        starts += [f"(?={re.escape(token)})." for token in wordy if not token.isspace()]
        start = "|".join([*starts, f"(?={_QUOTED.pattern})."])
        self._anywhere = re.compile(start, re.DOTALL)
        marks = "|".join(map(re.escape, VISIBLE_TOKENS))
        self._in_answers = re.compile(f"(?!{marks})(?:{start})", re.DOTALL)
        # A template may write a key as an XML tag, which would make "|im_end|" a token. A key that
        # is a word stays as it is, since templates look those up.
        seconds = {token[1] for token in tokens if re.match(r"<\W", token)}
        tags = "".join(rf"|\A{re.escape(second)}" for second in seconds)
        self._in_keys = re.compile(start + tags, re.DOTALL)

    def escape(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {_escape(key, self._in_keys): self.escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.escape(item) for item in value]
        return _escape(value, self._anywhere)

    def escape_variables(self, variables: dict[str, Any]) -> dict[str, Any]:
        escaped: dict[str, Any] = self.escape(variables)
        for turn, copy in zip(variables["messages"], escaped["messages"], strict=True):
            # A template finds the reasoning that an earlier answer holds inline by its marks.
            if turn["role"] == "assistant" and "reasoning_content" not in turn:
                copy["content"] = _escape(turn["content"], self._in_answers)
        return escaped


def unquote(text: str) -> str:
    return _QUOTED.sub(lambda pair: chr(int(pair[1], 16)) + chr(int(pair[2], 16)), text)


def unescape(text: str) -> str:
    def character(match: re.Match[str]) -> str:
        high, low = (ord(half) - _SURROGATE for half in match[0])
        return chr(high << 10 | low)

    return _ESCAPED.sub(character, text)


def check_text(text: str) -> None:
    if not isinstance(text, str):
        raise TypeError(f"text must be a string, got {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"text has a lone surrogate at index {error.start}") from None


def _escape(value: Any, start: re.Pattern[str]) -> Any:
    if not isinstance(value, str):
        return value
    check_text(value)
    return start.sub(_surrogates, value)


def _surrogates(match: re.Match[str]) -> str:
    return "".join(chr(_SURROGATE + half) for half in divmod(ord(match[0]), 1 << 10))
