"""Reads a prompt file's records one at a time, so that memory does not grow with the file."""

import json
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from draftline.errors import FormatError

STDIN = Path("-")
NOT_AN_OBJECT = 'expected an object such as {"prompt": "..."}'

_CHUNK = 1 << 16  # characters
# What "surrogateescape" makes of bytes that are not UTF-8. UTF-16 can be valid UTF-8, but has NULs.
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")
_NOT_UTF8 = "not UTF-8 text; if it is UTF-16, convert it"
_PLAIN_TEXT = "name plain text .txt"
_VALUE = re.compile(r"\S")
_ITEM = re.compile(r"[^\s,\ufeff]")  # files joined by `cat` have a BOM at each seam
# A line that may begin a record, and is not just the rest of one that spans several lines.
_NEXT_LINE = re.compile(r'\n(?=[^\s}\]]|[ \t]+\{")')


@dataclass(frozen=True)
class Record:
    line: int  # on which it begins
    item: int | None  # its number, in an array
    value: object  # a line of plain text comes as {"prompt": line}
    problem: str | None = None  # why it could not be read

    @property
    def place(self) -> str:
        return f"line {self.line}" + (f", record {self.item}" if self.item else "")


def decode_text(data: bytes, source: object, line: int = 1) -> str:
    """UTF-8 without its BOM. An error names `source`, in which `data` begins at `line`."""
    text = data.decode("utf-8-sig", "surrogateescape")
    if bad := _NOT_TEXT.search(text):
        line += text.count("\n", 0, bad.start())
        raise FormatError(f"{source}, line {line}: {_NOT_UTF8}")
    return text


def read_records(path: Path) -> Iterator[Record]:
    """From JSON Lines, a JSON array, or a .txt file with a prompt on each line.

    A broken line is a record with a `problem`. It raises only where the rest cannot be read.
    """
    piped = path == STDIN
    if not piped and (not path.exists() or path.is_dir()):  # a named pipe will do
        raise FileNotFoundError(f"prompt file not found: {path}")
    opened = os.dup(0) if piped else path  # /dev/stdin cannot be opened if it is a socket
    with open(opened, encoding="utf-8-sig", errors="surrogateescape") as file:  # noqa: PTH123
        cursor = _Cursor(file)
        if cursor.skip_to(_VALUE) is None:
            raise FormatError(f"{path} holds no prompts")
        if "\0" in (start := cursor.text[cursor.at :])[:4]:
            raise FormatError(f"{path}, line 1: {_NOT_UTF8}")
        if path.suffix.lower() == ".txt" and not re.match(r'[\s\[]*\{\s*"', start):
            yield from _lines(cursor)
            return
        if start.startswith("["):
            yield from _items(cursor, path)
        while cursor.skip_to(_ITEM):
            try:
                yield cursor.decode()
            except _NotJson as error:
                yield Record(cursor.line, None, None, str(error))
                if cursor.skip_to(_NEXT_LINE) is None:
                    return


class _NotJson(Exception):
    """No record begins at the cursor."""


class _Cursor:
    """A place in a file, and the text that has been read from there on."""

    def __init__(self, file: TextIO) -> None:
        self._file, self._decoder = file, json.JSONDecoder(parse_constant=_constant)
        self.text, self.at, self.line = "", 0, 1

    def move(self, to: int) -> str:
        passed, self.at = self.text[self.at : to], to
        self.line += passed.count("\n")
        return passed

    def read_more(self) -> bool:
        rest = self.text[self.at :]
        self.text, self.at = rest + self._file.read(max(_CHUNK, len(rest))), 0
        return len(self.text) > len(rest)

    def skip_to(self, pattern: re.Pattern[str]) -> str | None:
        """Moves to the next match, and returns it. At the end of the file it returns None."""
        while not (found := pattern.search(self.text, self.at)):
            if not self.read_more():
                return None
        self.move(found.start())
        return found[0]

    def decode(self, item: int | None = None) -> Record:
        """The JSON value that begins here. If there is none, it raises and the cursor stays."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self.text, self.at)
                if item is None and not isinstance(value, dict):  # such as the 1 of "1. Why?"
                    raise _NotJson(f"{NOT_AN_OBJECT}; {_PLAIN_TEXT}")
                return _checked(Record(self.line, item, value), self.move(end))
            except json.JSONDecodeError as error:
                below = self.text.count("\n", self.at, error.pos)
                # An error in the last line that was read may only be where the reading stopped.
                if self.text.find("\n", error.pos) >= 0 or not self.read_more():
                    line = self.line + below if below else None
                    raise _NotJson(_explain(error, self.at, line)) from None
            except (ValueError, RecursionError):
                raise _NotJson("too deeply nested, or holds too long a number") from None


def _constant(name: str) -> float | None:
    """pandas has NaN for an empty cell, and Python writes that although it is not JSON."""
    return None if name == "NaN" else float(name)


def _explain(error: json.JSONDecodeError, start: int, line: int | None) -> str:
    """The record begins at `start`. `line` is the error's, if that is not the record's first."""
    if _NOT_TEXT.match(error.doc, error.pos):
        return _NOT_UTF8
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    where = (repr(found) if found else "the end of a line") + (f", on line {line}" if line else "")
    hint = f"; {_PLAIN_TEXT}" * (error.pos == start)
    return f"not JSON ({error.msg.removesuffix(' at')} at {where}){hint}"


def _checked(record: Record, source: str) -> Record:
    return Record(record.line, record.item, None, _NOT_UTF8) if _NOT_TEXT.search(source) else record


def _lines(cursor: _Cursor) -> Iterator[Record]:
    while cursor.skip_to(_VALUE):
        while (end := cursor.text.find("\n", cursor.at)) < 0 and cursor.read_more():
            pass
        line, text = cursor.line, cursor.move(len(cursor.text) if end < 0 else end)
        yield _checked(Record(line, None, {"prompt": text.strip()}), text)


def _items(cursor: _Cursor, path: Path) -> Iterator[Record]:
    cursor.move(cursor.at + 1)
    count = 0
    while (found := cursor.skip_to(_ITEM)) != "]":
        if found is None:
            raise FormatError(f"{path} is cut short: its array has no end after record {count}")
        count += 1
        try:
            yield cursor.decode(count)
        except _NotJson as error:
            raise FormatError(f"{path}, line {cursor.line}, record {count}: {error}") from None
    cursor.move(cursor.at + 1)
