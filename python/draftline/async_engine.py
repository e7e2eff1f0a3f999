"""Continuous batching for asyncio: one thread drives a `Batch`, and coroutines await its output."""

import asyncio
import logging
import queue
import threading
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from draftline import arguments
from draftline.batch import Batch
from draftline.errors import StateError
from draftline.reply import Chunk, Reply
from draftline.runtime import Runtime
from draftline.task import Messages, Prompt, Task

# Short steps run back to back for a slice of time before their tokens go to the event loop. The
# device is idle while Python collects each request's tokens, so more requests get a longer slice.
_SHORTEST_SLICE, _SLICE_PER_REQUEST, _LONGEST_SLICE = 0.01, 0.002, 0.04  # seconds
# Saving holds up the next request, and an agent's next turn would outdate the files at once.
IDLE_SECONDS_BEFORE_SAVING = 60.0

Output = list[tuple[int, Chunk]]  # each chunk with the index of its task


class Store(Protocol):
    """Keeps a batch's prefix cache from one run to the next."""

    def load(self, batch: Batch) -> None: ...
    def save(self, batch: Batch) -> Iterator[None]: ...


@dataclass
class Counters:
    """The engine's load, and its totals since it started."""

    running: int = 0  # requests in the latest step
    waiting: int = 0
    cached_tokens: int = 0
    cached_bytes: int = 0
    preemptions: int = 0
    cancelled: int = 0
    generated_tokens: int = 0
    busy_seconds: float = 0.0
    # These count finished replies only.
    prompt_tokens: int = 0
    reused_tokens: int = 0
    reply_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    passes: int = 0

    @property
    def acceptance_length(self) -> float:
        return self.reply_tokens / self.passes if self.passes else 0

    @property
    def speed(self) -> float:
        return self.generated_tokens / self.busy_seconds if self.busy_seconds else 0

    def count(self, chunk: Chunk) -> None:
        self.generated_tokens += len(chunk.tokens)
        if chunk.reply:
            stats = chunk.reply.stats
            self.prompt_tokens += stats.prompt_tokens
            self.reused_tokens += stats.reused_tokens
            self.reply_tokens += stats.generated_tokens
            self.drafted_tokens += sum(stats.drafted)
            self.accepted_tokens += sum(stats.accepted)
            self.passes += stats.passes


@dataclass(eq=False)
class _Call:
    """One call of `AsyncEngine.run`, as the worker thread sees it."""

    loop: asyncio.AbstractEventLoop
    stream: bool
    outputs: asyncio.Queue[Output | Exception] = field(default_factory=asyncio.Queue)
    tickets: list[int] = field(default_factory=list)


class AsyncEngine:
    """Made by `Model.serve`. Concurrent calls share each step; cancelling one frees its slot.

    The public methods are for event loops, and the others run in the worker thread.
    """

    def __init__(
        self, runtime: Runtime, open_batch: Callable[[], Batch], store: Store | None = None
    ) -> None:
        self._runtime, self._open_batch, self._store = runtime, open_batch, store
        self._batch = self._new_batch()
        self._unsaved = False  # whether a step has run since the store was last brought up to date
        self._earlier_preemptions = 0  # of batches that have been dropped
        self.context = self._batch.context  # the most tokens in a prompt and its reply
        self.counters = Counters()
        self._admitted = False  # whether a request has come since the last slice
        self._closed = False
        self._fault: Exception | None = None  # why there is no open batch
        self._calls: dict[int, tuple[_Call, int]] = {}  # by ticket, with the index of its task
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        # Started by the first request, since some ASGI hosts fork after making the application.
        self._thread = threading.Thread(target=self._work, name="draftline-worker", daemon=True)
        self._lock = threading.Lock()  # orders the first request, every later one, and closing

    async def generate(self, prompt: Prompt, *, cache_scope: str = "", **options: Any) -> Reply:
        """The reply to what `Batch.submit` would take."""
        return await self._reply(await self._task(Task.of_either, prompt, cache_scope, options))

    async def chat(self, messages: Messages, *, cache_scope: str = "", **options: Any) -> Reply:
        """Answers a conversation, as `Session.chat` does."""
        return await self._reply(await self._task(Task.of_chat, messages, cache_scope, options))

    async def stream(
        self, prompt: Prompt, *, cache_scope: str = "", **options: Any
    ) -> AsyncGenerator[Chunk]:
        """Like `generate`, but yields chunks. The last has the reply. Closing cancels the rest."""
        task = await self._task(Task.of_either, prompt, cache_scope, options)
        async with aclosing(self.run([task], stream=True)) as outputs:
            async for output in outputs:
                for _, chunk in output:
                    yield chunk

    async def run(self, tasks: Sequence[Task], *, stream: bool) -> AsyncGenerator[Output]:
        """Yields an empty output once all tasks are accepted, and then what each slice brings.

        Without `stream`, that is only each task's last chunk. If one task fails, all end.
        """
        if not tasks:
            yield []
            return
        call, unfinished = _Call(asyncio.get_running_loop(), stream), len(tasks)
        with self._lock:
            self._check_open()
            if self._thread.ident is None:
                self._thread.start()
            self._commands.put(partial(self._submit, tasks, call))
        try:
            while not isinstance(output := await call.outputs.get(), Exception):
                unfinished -= sum(chunk.reply is not None for _, chunk in output)
                yield output
                if not unfinished:
                    return
                if not call.outputs.empty():
                    await asyncio.sleep(0)  # a backlog must not hold up the event loop
            raise output
        finally:
            if unfinished:
                self._commands.put(partial(self._cancel, call))

    def check(self) -> None:
        """Raises if it cannot generate, and then tries to recover, since no request may come."""
        self._check_open()
        if fault := self._fault:
            self._commands.put(self._recover)
            raise _unavailable(fault)

    async def aclose(self) -> None:
        """Waits for the step in progress, fails the requests that are left and frees the caches."""
        with self._lock:
            self._closed = True
            self._commands.put(None)
        if self._thread.ident is None:
            self._batch.close()
        else:
            await asyncio.to_thread(self._thread.join)

    async def __aenter__(self) -> "AsyncEngine":
        self._check_open()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def _check_open(self) -> None:
        if self._closed:
            raise StateError("the engine is closed")

    async def _task(
        self, make: Callable[..., Task], prompt: object, scope: str, options: dict[str, Any]
    ) -> Task:
        if not isinstance(scope, str):
            arguments.refuse_type("cache_scope", "a string", scope)
        task = await asyncio.to_thread(make, self._runtime, prompt, options)
        return replace(task, cache_scope=scope)

    async def _reply(self, task: Task) -> Reply:
        _, [(_, last)] = [output async for output in self.run([task], stream=False)]
        assert last.reply is not None
        return last.reply

    def _work(self) -> None:
        while True:
            try:
                while not self._calls or not self._commands.empty():
                    if (command := self._next_command()) is None:
                        return self._shut_down()
                    command()
                    self._measure_load()
                self._advance()
            except Exception as error:
                self._drop_batch(error)  # which frees the memory, if that ran out
                self._recover()

    def _next_command(self) -> Callable[[], None] | None:
        try:
            return self._commands.get(timeout=IDLE_SECONDS_BEFORE_SAVING if self._unsaved else None)
        except queue.Empty:
            return partial(self._save, until=lambda: not self._commands.empty())

    def _save(self, until: Callable[[], bool]) -> None:
        self._unsaved = False
        if self._store and not self._fault:
            self._unsaved = any(until() for _ in self._store.save(self._batch))

    def _shut_down(self) -> None:
        try:
            if self._unsaved:
                self._save(until=lambda: False)
        except Exception:  # `_work` would take it for a failed step, and never end
            logging.getLogger("draftline").exception("could not save the prefix cache")
        self._drop_batch(StateError("the engine is closed"))

    def _submit(self, tasks: Sequence[Task], call: _Call) -> None:
        self._recover()
        try:
            if self._fault:
                raise _unavailable(self._fault)
            for index, task in enumerate(tasks):
                call.tickets.append(self._batch.submit_task(task))
                self._calls[call.tickets[-1]] = call, index
            self._admitted = True
            _post([(call, [])])
        except Exception as error:
            self._withdraw(call)
            _post([(call, error)])

    def _cancel(self, call: _Call) -> None:
        self.counters.cancelled += self._withdraw(call)

    def _withdraw(self, call: _Call) -> int:
        """Ends the call's unfinished tasks, and returns their number."""
        tickets = [ticket for ticket in call.tickets if ticket in self._calls]
        for ticket in tickets:
            del self._calls[ticket]
            self._batch.cancel(ticket)
        call.tickets.clear()
        return len(tickets)

    def _advance(self) -> None:
        """Runs steps until the slice is over, a reply ends or a command comes."""
        chunks: dict[tuple[_Call, int], list[Chunk]] = defaultdict(list)
        errors: dict[_Call, Exception] = {}
        self._unsaved = self._store is not None
        seconds = min(_SLICE_PER_REQUEST * self.counters.running, _LONGEST_SLICE)
        seconds = _SHORTEST_SLICE if self._admitted else max(seconds, _SHORTEST_SLICE)
        self._admitted = False
        start, elapsed, ended = time.perf_counter(), 0.0, False
        try:
            while elapsed < seconds and not ended:
                # This is a single step while any request has stop strings.
                for ticket, chunk in self._batch.advance(seconds - elapsed).items():
                    call, index = self._calls.pop(ticket) if chunk.reply else self._calls[ticket]
                    self.counters.count(chunk)
                    ended |= chunk.reply is not None
                    if chunk.error:
                        errors[call] = chunk.error
                    elif call.stream or chunk.reply:
                        chunks[call, index].append(chunk)
                elapsed = time.perf_counter() - start
                ended |= not self._commands.empty()
            for call in errors:
                self._withdraw(call)
            self.counters.busy_seconds += elapsed
            self._measure_load()
        finally:  # the tokens before a failed step are delivered too
            outputs: dict[_Call, Output] = defaultdict(list)
            for (call, index), own in chunks.items():
                outputs[call].append((index, Chunk.join(own) if len(own) > 1 else own[0]))
            _post([*outputs.items(), *errors.items()])

    def _measure_load(self) -> None:
        if not self._fault:
            self.counters.running = running = self._batch.running
            self.counters.waiting = len(self._batch) - running
            self.counters.cached_tokens = self._batch.cached_tokens
            self.counters.cached_bytes = self._batch.cached_bytes
            self.counters.preemptions = self._earlier_preemptions + self._batch.preemptions

    def _new_batch(self) -> Batch:
        batch = self._open_batch()
        if self._store:
            self._store.load(batch)
        return batch

    def _recover(self) -> None:
        try:
            if self._fault:
                self._batch, self._fault = self._new_batch(), None
        except Exception as error:
            self._fault = error

    def _drop_batch(self, error: Exception) -> None:
        self._fault = error
        self._batch.close()
        counters, self._earlier_preemptions = self.counters, self.counters.preemptions
        counters.running = counters.waiting = counters.cached_tokens = counters.cached_bytes = 0
        calls = {call for call, _ in self._calls.values()}
        self._calls.clear()
        for call in calls:
            call.tickets.clear()  # the next batch gives out the same numbers
        _post([(call, error) for call in calls])


def _unavailable(fault: Exception) -> StateError:
    error = StateError(f"the engine has not recovered from a {type(fault).__name__}")
    error.__cause__ = fault
    return error


def _post(outputs: Sequence[tuple[_Call, Output | Exception]]) -> None:
    """Wakes each event loop once, since every wake-up hands the GIL over."""

    def deliver(loop: asyncio.AbstractEventLoop) -> None:
        for call, output in outputs:
            if call.loop is loop:
                call.outputs.put_nowait(output)

    for loop in {call.loop for call, _ in outputs}:
        with suppress(RuntimeError):  # the loop is closed, so nobody waits
            loop.call_soon_threadsafe(deliver, loop)
