"""Splits a streamed answer into its text and its tool calls, in any format of formats.py."""

import json
import re
import secrets
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

from draftline.reply import ToolCall, ToolCallDelta
from draftline.text.marks import split, tagged, undecided, untagged
from draftline.tools.formats import (
    PYTHON_ESCAPES,
    PYTHON_WORDS,
    Format,
    Keywords,
    Quoted,
    Tagged,
    to_json,
)
from draftline.tools.schema import Schema, is_a, property_types
from draftline.tools.toolset import Toolset

T = TypeVar("T")
Reading = Generator[None, None, T]  # pauses whenever it needs more text

_PUNCTUATION = {"(": "{", ")": "}", "=": ": ", ":": ": ", ",": ", "} | {c: c for c in "{}[]"}
_UNESCAPED = {escape: character for character, escape in PYTHON_ESCAPES.items()} | {'\\"': '"'}


class CallParser:
    """Reads tagged text (see text/marks.py). How that is cut into pieces changes no result.

    With `calls_first`, an answer that does not begin with a call has none.
    """

    def __init__(
        self, format: Format, toolset: Toolset, markup: Mapping[str, int], calls_first: bool = False
    ) -> None:
        self.calls: list[ToolCall] = []  # those that are complete
        self.calling = False  # whether the text has ended
        spellings = split(format.write([("", {"": "", "n": 0})] * 2), markup)[1::2]
        self.tokens = {markup[each] for each in spellings}  # the special ones in the format's marks
        self._tag = cache(partial(tagged, tokens=spellings))
        self._format = format
        self._schemas = {tool.name: tool.parameters for tool in toolset.tools}
        self._buffer = ""  # received, and not yet read
        self._content, self._call_text, self._arguments = "", "", list[str]()
        self._deltas: list[ToolCallDelta] = []
        self._index = -1
        self._reader = self._read(calls_first or not format.trigger)

    def push(self, text: str, final: bool = False) -> tuple[str, str]:
        """Takes a token's text, and returns the text that is now known to be content, or calls."""
        if self.calling:
            self._call_text = text
        self._buffer += text
        next(self._reader)
        if final and not self.calling:
            self._content, self._buffer = self._content + self._buffer, ""
        known = self._content, self._call_text
        self._content = self._call_text = ""
        return known

    def take_deltas(self) -> tuple[ToolCallDelta, ...]:
        """What has become known of the calls since the last time."""
        deltas, self._deltas = self._deltas, []
        return tuple(deltas)

    def _read(self, calls_first: bool) -> Reading[None]:
        format = self._format
        yield from self._read_opening() if calls_first else self._read_content()
        self.calling, self._call_text = True, self._buffer
        yield from self._until(format.trigger + format.open)
        while True:
            yield from self._read_call()
            yield from self._until(*filter(None, [format.between]))

    def _read_content(self) -> Reading[None]:
        """Line breaks before the trigger are layout, so trailing ones wait for what follows."""
        trigger = self._tag(self._format.trigger)
        while True:
            start = self._buffer.find(trigger)
            safe = undecided(self._buffer, trigger) if start < 0 else start
            self._content += self._take(len(self._buffer[:safe].rstrip("\n")))
            if start >= 0:
                return
            yield

    def _read_opening(self) -> Reading[None]:
        format = self._format
        named = [format.open + name + format.after_name for name in self._schemas]
        openings = tuple(map(self._tag, [format.trigger] if format.trigger else named))
        while not self._buffer.startswith(openings):
            if not any(opening.startswith(self._buffer) for opening in openings):
                openings, self._content = (), self._content + self._take(len(self._buffer))
            yield

    def _read_call(self) -> Reading[None]:
        format, style = self._format, self._format.arguments
        if format.after_name:
            name, _ = yield from self._until(format.after_name)
        else:
            starts = (style.before_key, format.close) if isinstance(style, Tagged) else "{("
            name, start = yield from self._until(*starts)
            self._buffer = self._tag(start) + self._buffer
        id, self._arguments = f"call_{secrets.token_hex(12)}", []
        self._index += 1
        self._deltas.append(ToolCallDelta(self._index, id, name, ""))
        if isinstance(style, Tagged):
            yield from self._read_tagged(style, self._schemas.get(name, {}))
        else:
            yield from self._read_literal(style) if style else self._read_json()
            if format.close:
                yield from self._until(format.close)
        with suppress(ValueError, RecursionError):  # a grammar rules out all but absurd nesting
            arguments = "".join(self._arguments)
            self.calls.append(ToolCall(id, name, json.loads(arguments), arguments))

    def _read_json(self) -> Reading[None]:
        depth = 0
        while True:
            _, mark = yield from self._until("{", "}", '"', send=self._send)
            self._send(mark)
            if mark == '"':
                yield from self._read_json_string()
            elif (depth := depth + (1 if mark == "{" else -1)) == 0:
                return

    def _read_json_string(self) -> Reading[None]:
        mark = ""
        while mark != '"':
            _, mark = yield from self._until('\\"', "\\\\", '"', send=self._send)
            self._send(mark)

    def _read_literal(self, style: Quoted | Keywords) -> Reading[None]:
        """Rewrites as JSON. Outside strings, all but punctuation is a bare key or a JSON scalar."""
        quotes = [style.quote] if isinstance(style, Quoted) else ["'", '"']
        depth = 0
        while True:
            word, mark = yield from self._until(*quotes, *_PUNCTUATION)
            word = word.strip()
            self._send(to_json(word) if word and mark in ":=" else PYTHON_WORDS.get(word, word))
            if mark == '"':
                self._send(mark)
                yield from self._read_json_string()
            elif mark in quotes:
                yield from self._read_raw_string(mark, _UNESCAPED if mark == "'" else {})
            else:
                self._send(_PUNCTUATION[mark])
                if (depth := depth + (mark in "{(") - (mark in "})")) == 0:
                    return

    def _read_tagged(self, style: Tagged, root: Schema) -> Reading[None]:
        separator = ""
        self._send("{")
        while (yield from self._until(style.before_key, self._format.close))[1] == style.before_key:
            key, mark = yield from self._until(style.before_string, style.before_other)
            self._send(f"{separator}{to_json(key)}: ")
            separator = ", "
            if style.before_string == style.before_other:
                types = property_types(root, key)
            else:
                types = {"string"} if mark == style.before_string else set()
            if types == {"string"}:
                yield from self._read_raw_string(style.after_value, {})
            else:
                self._send(_typed((yield from self._until(style.after_value))[0], types))
        self._send("}")

    def _read_raw_string(self, end: str, escapes: Mapping[str, str]) -> Reading[None]:
        def send(text: str) -> None:
            self._send(to_json(text)[1:-1])

        self._send('"')
        while (mark := (yield from self._until(end, *escapes, send=send))[1]) != end:
            send(escapes[mark])
        self._send('"')

    def _until(
        self, *marks: str, send: Callable[[str], None] | None = None
    ) -> Reading[tuple[str, str]]:
        """Reads past the first of the marks, and returns the text before it and that mark.

        `send` gets that text too, piece by piece, as soon as it cannot be part of a mark.
        """
        plain = {self._tag(mark): mark for mark in marks}
        pattern, pieces = re.compile("|".join(map(re.escape, plain)) or "(?!)"), []
        while True:
            found = pattern.search(self._buffer)
            safe = found.start() if found else undecided(self._buffer, *plain)
            pieces.append(untagged(self._take(safe)))
            if send:
                send(pieces[-1])
            if found:
                return "".join(pieces), plain[self._take(len(found[0]))]
            yield

    def _take(self, length: int) -> str:
        text, self._buffer = self._buffer[:length], self._buffer[length:]
        return text

    def _send(self, text: str) -> None:
        """Adds to the JSON of the current call's arguments."""
        self._arguments.append(text)
        if self._deltas:
            last = self._deltas[-1]
            self._deltas[-1] = replace(last, arguments=last.arguments + text)
        elif text:
            self._deltas.append(ToolCallDelta(self._index, None, None, text))


def _typed(text: str, types: set[str]) -> str:
    """The JSON of an untyped value: a string, unless it reads as another type that is allowed."""
    spelled = PYTHON_WORDS.get(text, text)
    with suppress(ValueError, RecursionError):
        value = json.loads(spelled, parse_constant=int)  # int refuses NaN and Infinity
        if "string" not in types or any(is_a(value, kind) for kind in types - {"string"}):
            return spelled
    return to_json(text)
