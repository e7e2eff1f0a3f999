"""The one thread that drives the batch, and the event loop's way to it."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial

from draftline.batch import Batch
from draftline.reply import Chunk
from draftline.server.errors import ApiError
from draftline.server.metrics import Metrics
from draftline.task import Task

# How long a new request or a token may wait on steps that are shorter than this. Each return to
# Python costs a wait for the GIL, with the device idle.
_SLICE_SECONDS = 0.01

_SHUTTING_DOWN = "the server is shutting down"

_log = logging.getLogger(__name__)


class Job:
    """One request's mailbox. An empty chunk comes first, to say that the task was accepted."""

    def __init__(self) -> None:
        self.ticket: int | None = None  # the worker's
        self._loop = asyncio.get_running_loop()
        self._news: asyncio.Queue[Chunk | ApiError] = asyncio.Queue()

    def post(self, news: Chunk | ApiError) -> None:
        """For the worker."""
        with suppress(RuntimeError):  # the loop is closed, so nobody waits
            self._loop.call_soon_threadsafe(self._news.put_nowait, news)

    async def next_chunk(self) -> Chunk:
        # A backlog would otherwise be written without a pause in which to see the client leave.
        await asyncio.sleep(0)
        if isinstance(news := await self._news.get(), ApiError):
            raise news
        return news


class Worker:
    def __init__(self, open_batch: Callable[[], Batch], metrics: Metrics) -> None:
        self._closed = False
        self._fault: str | None = None  # why there is no open batch
        self._open_batch = open_batch
        self._batch = open_batch()
        self.context = self._batch.context
        self._metrics = metrics
        self._jobs: dict[int, Job] = {}  # by ticket
        self._inbox: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Started by the first request, since some hosts fork after making the application.
        self._thread = threading.Thread(target=self._run, name="draftline-worker", daemon=True)

    @asynccontextmanager
    async def job(self, task: Task) -> AsyncIterator[Job]:
        """Raises if the task is refused. Leaving the block cancels what is left of it."""
        if self._closed:
            raise ApiError(503, _SHUTTING_DOWN)
        if self._thread.ident is None:
            self._thread.start()
        job = Job()
        self._inbox.put(partial(self._submit, job, task))
        try:
            await job.next_chunk()
            yield job
        finally:
            self._inbox.put(partial(self._cancel, job))

    def check(self) -> None:
        """Raises if it cannot generate, and then tries to mend that, since no request may come."""
        if self._closed:
            raise ApiError(503, _SHUTTING_DOWN)
        if fault := self._fault:
            self._inbox.put(self._retry)
            raise ApiError(503, fault)

    def close(self) -> None:
        """Waits for the step in progress, and fails the requests that are left."""
        self._closed = True
        self._inbox.put(None)
        if self._thread.is_alive():
            self._thread.join()
        self._drop_batch(ApiError(503, _SHUTTING_DOWN))

    def _run(self) -> None:
        while True:
            try:
                while not self._jobs or not self._inbox.empty():
                    if (order := self._inbox.get()) is None:
                        return
                    order()
                    self._measure()
                self._advance()
            except Exception as error:
                _log.exception("a step failed")
                self._recover(ApiError.of_failure(error))

    def _submit(self, job: Job, task: Task) -> None:
        self._retry()
        if self._fault:
            job.post(ApiError(503, self._fault))
            return
        try:
            job.ticket = self._batch.submit_task(task)
        except Exception as error:
            job.post(ApiError.of_refusal(error))
        else:
            self._jobs[job.ticket] = job
            job.post(Chunk([]))

    def _cancel(self, job: Job) -> None:
        if job.ticket is not None and self._jobs.get(job.ticket) is job:
            del self._jobs[job.ticket]
            self._batch.cancel(job.ticket)
            self._metrics.cancelled += 1

    def _advance(self) -> None:
        start = time.perf_counter()
        chunks = self._batch.advance(_SLICE_SECONDS)
        self._metrics.busy_seconds += time.perf_counter() - start
        self._measure()
        for ticket, chunk in chunks.items():
            self._metrics.generated_tokens += len(chunk.tokens)
            if chunk.reply:
                self._metrics.count_reply(chunk.reply.stats)
            (self._jobs.pop(ticket) if chunk.reply else self._jobs[ticket]).post(chunk)

    def _measure(self) -> None:
        if self._fault:
            return
        self._metrics.running = self._batch.running
        self._metrics.waiting = len(self._batch) - self._metrics.running
        self._metrics.cached_tokens = self._batch.cached_tokens

    def _recover(self, error: ApiError) -> None:
        """Starts afresh, which also gives back the memory if that is what ran out."""
        self._drop_batch(error)
        self._reopen()

    def _retry(self) -> None:
        if self._fault:
            self._reopen()

    def _reopen(self) -> None:
        try:
            self._batch, self._fault = self._open_batch(), None
        except Exception as error:
            self._fault = str(ApiError.of_failure(error))

    def _drop_batch(self, error: ApiError) -> None:
        self._batch.close()
        self._metrics.running = self._metrics.waiting = self._metrics.cached_tokens = 0
        while self._jobs:
            self._jobs.popitem()[1].post(error)
