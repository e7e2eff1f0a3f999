"""Runs a job's records through one model's `Batch`, and yields the output lines in input order.

A record is one entry of the prompt file, and a line is the JSON that answers it. Nothing here
reads or writes a file.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Protocol

from draftline.batch import Batch
from draftline.errors import ContextError, TemplateError, UnsupportedError
from draftline.identity import Identity
from draftline.job.formats import Item, Json, Request, Settings
from draftline.model import Model
from draftline.reply import Reply

_BAD_RECORD = (ValueError, TypeError, RecursionError, ContextError, TemplateError, UnsupportedError)
# Lines wait in memory for a long reply before them, up to this many for each request in progress.
_LINES_AHEAD = 32


@dataclass(frozen=True)
class Progress:
    lines: dict[int, Json]  # those that are finished, by index
    tokens: int  # generated since the last call
    room: int  # how many more records can be taken now


class Answerer(Protocol):
    """What answers records: a `Worker`, or replicas of one in other processes."""

    identity: Identity
    description: str
    concurrency: int
    context: int  # at which a reply is cut off

    def advance(self, items: Sequence[Item]) -> Progress: ...


@dataclass
class _Open:
    """A record whose replies are still being generated."""

    request: Request
    replies: dict[int, Reply | None] = field(default_factory=dict)  # by ticket, in order


class Worker:
    """Owns `model`. `description` names it in messages."""

    def __init__(
        self,
        model: Model,
        description: str,
        settings: Settings,
        *,
        concurrency: int,
        cache_tokens: int | None,
        draft_tokens: int | None,
    ) -> None:
        self.concurrency, self._model, self._settings = concurrency, model, settings
        self.identity, self.description = model.runtime.identity, description
        limits = (concurrency, cache_tokens, settings.context)
        self._batch = Batch(model.runtime, *limits, True, draft_tokens, interactive=False)
        self.context = self._batch.context
        self._open: dict[int, _Open] = {}  # by ticket
        # A bad option of the command is an error now, and not on every line.
        self._batch.cancel(self._batch.submit([0], **settings.options))

    def advance(self, items: Sequence[Item]) -> Progress:
        """Begins these records, and runs until a reply ends or a moment has passed."""
        lines, tokens = {}, 0
        for item in items:
            if error_line := self._begin(Request.of(self._model, self._settings, item)):
                lines[item.index] = error_line
        for ticket, chunk in self._batch.advance().items():
            tokens += len(chunk.tokens)
            if chunk.reply:
                record = self._open.pop(ticket)
                record.replies[ticket] = chunk.reply
                if len(ended := list(filter(None, record.replies.values()))) == len(record.replies):
                    lines[record.request.item.index] = record.request.line(ended)
        # Twice as many as can run, so that the next is ready whenever one ends.
        spare = 2 * self.concurrency - len(self._batch)
        return Progress(lines, tokens, max(0, -(-spare // self._settings.samples)))

    def close(self) -> None:
        self._model.close()

    def _begin(self, request: Request) -> Json | None:
        record = _Open(request)
        try:
            for task in request.tasks():
                record.replies[self._batch.submit_task(task)] = None
        except _BAD_RECORD as error:
            for ticket in record.replies:
                self._batch.cancel(ticket)
            return request.error_line(error)
        self._open |= dict.fromkeys(record.replies, record)
        return None


def answer_in_order(answerer: Answerer, items: Iterator[Item]) -> Iterator[tuple[list[Json], int]]:
    """Yields the lines that can now be written, which may be none, and the new tokens' count."""
    waiting: dict[int, Json | None] = {}  # by index, from the first line that is not yet written
    room = 1
    while True:
        new = list(islice(items, min(room, _LINES_AHEAD * answerer.concurrency - len(waiting))))
        if not (new or waiting) and room:
            return
        waiting |= {item.index: None for item in new}
        progress = answerer.advance(new)
        waiting |= progress.lines
        ready = list(takewhile(bool, waiting.values()))
        for index in list(islice(waiting, len(ready))):
            del waiting[index]
        room = progress.room
        yield list(filter(None, ready)), progress.tokens
