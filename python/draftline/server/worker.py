"""The one thread that drives the `Batch`, and the queues between it and the event loop."""

import asyncio
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from functools import partial

from draftline.model import Model
from draftline.reply import Chunk
from draftline.server.errors import ApiError, failure, shutting_down
from draftline.server.metrics import Metrics
from draftline.server.settings import Settings
from draftline.task import Task

# Short steps run back to back for this long before new requests and tokens are handled, since each
# return to Python waits for the GIL with the device idle.
_SLICE_SECONDS = 0.01

_Post = Callable[[Chunk | Exception], None]  # hands a request's output to the event loop


class Worker:
    """The public methods are for the event loop; the others run in the worker thread."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._open_batch = partial(
            model.batch,
            concurrency=settings.concurrency,
            cache_tokens=settings.cache_tokens,
            context=settings.context,
            draft_tokens=settings.draft_tokens,
        )
        self._batch = self._open_batch()
        self.context = self._batch.context
        self.metrics = Metrics()
        self._closed = False
        self._fault: str | None = None  # why there is no open batch
        self._requests: dict[int, _Post] = {}  # by ticket
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Started by the first request, since some hosts fork after making the application.
        self._thread = threading.Thread(target=self._run, name="draftline-worker", daemon=True)

    async def generate(self, task: Task) -> AsyncGenerator[Chunk]:
        """An empty chunk once the task is accepted, then the reply's. Closing cancels the rest."""
        if self._closed:
            raise shutting_down()
        if self._thread.ident is None:
            self._thread.start()
        loop, outputs = asyncio.get_running_loop(), asyncio.Queue[Chunk | Exception]()

        def post(output: Chunk | Exception) -> None:
            with suppress(RuntimeError):  # the loop is closed, so nobody waits
                loop.call_soon_threadsafe(outputs.put_nowait, output)

        self._commands.put(partial(self._submit, task, post))
        try:
            while isinstance(output := await outputs.get(), Chunk):
                yield output
                if output.reply:
                    return
                await asyncio.sleep(0)  # a backlog of chunks must not hold up the event loop
            raise output
        finally:
            self._commands.put(partial(self._cancel, post))

    def check(self) -> None:
        """Raises if it cannot generate, and then tries to recover, since no request may come."""
        if fault := self._fault:
            self._commands.put(self._recover)
            raise ApiError(503, fault)

    def close(self) -> None:
        """Waits for the step in progress, and fails the requests that are left."""
        self._closed = True
        self._commands.put(None)
        if self._thread.is_alive():
            self._thread.join()
        self._drop_batch(shutting_down())

    def _run(self) -> None:
        while True:
            try:
                while not self._requests or not self._commands.empty():
                    if (command := self._commands.get()) is None:
                        return
                    command()
                    self._update_gauges()
                self._advance()
            except Exception as error:
                self._drop_batch(failure(error))  # which frees the memory, if that ran out
                self._recover()

    def _submit(self, task: Task, post: _Post) -> None:
        self._recover()
        try:
            if self._fault:
                raise ApiError(503, self._fault)
            self._requests[self._batch.submit_task(task)] = post
            post(Chunk([]))
        except Exception as error:
            post(error)

    def _cancel(self, post: _Post) -> None:
        for ticket in [ticket for ticket, each in self._requests.items() if each is post]:
            del self._requests[ticket]
            self._batch.cancel(ticket)
            self.metrics.cancelled.inc()

    def _advance(self) -> None:
        start = time.perf_counter()
        chunks = self._batch.advance(_SLICE_SECONDS)
        self.metrics.busy_seconds.inc(time.perf_counter() - start)
        self.metrics.generated_tokens.inc(sum(len(chunk.tokens) for chunk in chunks.values()))
        self._update_gauges()
        for ticket, chunk in chunks.items():
            if chunk.reply:
                self.metrics.count_reply(chunk.reply.stats)
            post = self._requests.pop(ticket) if chunk.reply else self._requests[ticket]
            post(chunk.error or chunk)

    def _update_gauges(self) -> None:
        if not self._fault:
            self.metrics.running.set(running := self._batch.running)
            self.metrics.waiting.set(len(self._batch) - running)
            self.metrics.cached_tokens.set(self._batch.cached_tokens)

    def _recover(self) -> None:
        try:
            if self._fault:
                self._batch, self._fault = self._open_batch(), None
        except Exception as error:
            self._fault = str(failure(error))

    def _drop_batch(self, error: ApiError) -> None:
        self._fault = str(error)
        self._batch.close()
        for gauge in (self.metrics.running, self.metrics.waiting, self.metrics.cached_tokens):
            gauge.set(0)
        while self._requests:
            self._requests.popitem()[1](error)
