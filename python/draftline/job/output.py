"""Appends a job's lines to its output file, and finds in that file where to resume.

Each line begins with an id: a digest of the model, the settings, the record and its number.
"""

import fcntl
import json
import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO

from draftline.errors import Error
from draftline.job.formats import Item, Json

_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class Output:
    """Appends lines to `path`, or without one prints them. `mode` is a new file's."""

    def __init__(self, path: Path | None, mode: int) -> None:
        self.lines = self.errors = 0
        self.first_error: str | None = None
        self.fingerprints: set[str] = set()
        self._path, self._file = path, None
        if path is None:
            return
        access = "a+b" if path.is_file() or not path.exists() else "ab"  # it may be a pipe
        self._file = open(path, access, 0, opener=partial(os.open, mode=mode))  # noqa: SIM115
        try:
            if self._file.readable():
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise Error(f"another job is writing to {path}") from None
        except OSError:  # some cluster file systems have no locks
            return

    def resume(self, items: Iterator[Item]) -> Iterator[Item]:
        """The items that have no line yet. A last line that was cut short is removed."""
        if self._file is None or not self._file.readable():
            return items
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(end := 0)
            for data in file:
                item = next(items, None)
                opening = _encode({"id": item.id})[:-2] if item else b""
                written = data.rstrip(b"\0")  # after a power cut, a file can end in zeros
                if not (item and (written or end) and opening.startswith(written[: len(opening)])):
                    raise self._foreign("is of another model, options or record")
                if not data.endswith(b"\n"):
                    self._file.truncate(end)
                    return chain([item], items)
                try:
                    self._count(json.loads(data))
                except (ValueError, KeyError):
                    raise self._foreign("is damaged") from None
                end += len(data)
        return items

    def write(self, lines: Sequence[Json]) -> None:
        data = b"".join(map(_encode, lines))
        if self._file is None:
            print(data.decode(), end="", flush=True)
        else:
            _write_all(self._file, data, self._path)
        for line in lines:
            self._count(line)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _count(self, line: Json) -> None:
        if (error := line["error"]) is not None:
            self.errors += 1
            message = error["message"] if isinstance(error, dict) else error
            self.first_error = self.first_error or message
        self.fingerprints.add(line["fingerprint"])
        self.lines += 1

    def _foreign(self, problem: str) -> Error:
        advice = ", or delete that line and those after it" if self.lines else ""
        place = f"{self._path}: its line {self.lines + 1}"
        return Error(f"cannot resume {place} {problem}; name another output{advice}")


def _write_all(file: IO[bytes], data: bytes, path: Path | None) -> None:
    try:
        while data:
            data = data[file.write(data) :]
    except OSError as error:
        error.filename = str(path)
        raise


def _encode(line: Json) -> bytes:
    """One line even for readers that also break at U+2028, and with no control code."""
    text = json.dumps(line, ensure_ascii=False)
    return _UNSAFE.sub(lambda found: f"\\u{ord(found[0]):04x}", text).encode() + b"\n"
