"""Continuous batching: many requests at once, each with the reply that it would get alone."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, Literal, NoReturn

from draftline import _core, arguments
from draftline.errors import Error
from draftline.generation import SLICE_SECONDS, Generation
from draftline.guard import Guard
from draftline.reply import BatchInterrupt, Chunk, Reply
from draftline.runtime import Runtime
from draftline.task import Prompt, Task

BatchDraft = bool | Literal["ngram", "none"] | None

CONCURRENCY = 32

_BAR_DELAY_SECONDS = 2


class Batch:
    """Made by `Model.batch`. Requests join and leave between steps; calls come one at a time."""

    def __init__(
        self,
        runtime: Runtime,
        concurrency: int,
        cache_tokens: int | None,
        context: int | None,
        draft: BatchDraft,
        draft_tokens: int | None,
    ) -> None:
        if callable(draft):
            arguments.refuse_type("a batch's draft", "True, False or 'ngram'", draft)
        self._runtime = runtime
        self._guard = Guard("batch")
        self._native: _core.Scheduler | None = _core.Scheduler(
            runtime.engine,
            arguments.integer("concurrency", concurrency),
            arguments.optional_integer("cache_tokens", cache_tokens),
            arguments.optional_integer("context", context, least=1),
            runtime.draft_source(draft),
            arguments.optional_integer("draft_tokens", draft_tokens),
            runtime.lookup,
        )
        self.context = self._native.context  # the most tokens in a prompt and its reply
        self._submitted = 0
        self._generations: dict[int, Generation] = {}  # by ticket (request id), until they end
        self._tickets: dict[_core.Generation, int] = {}
        self._failed: list[_core.Generation] = []  # failed, and yet to report their error
        self._with_stop_strings = 0  # while any request has them, `advance` runs single steps
        runtime.register(self)

    def __len__(self) -> int:
        """The requests that have not ended."""
        return len(self._generations)

    @property
    def running(self) -> int:
        """How many requests took part in the latest step. The others are waiting."""
        with self._guard.hold():
            return min(self._scheduler.running, len(self))

    @property
    def cached_tokens(self) -> int:
        """The tokens that the KV cache has pages for, including the prefix cache."""
        with self._guard.hold():
            return self._scheduler.cached_tokens

    def submit(self, prompt: Prompt, *, cache_scope: str = "", **options: Any) -> int:
        """Queues what `Session.stream` would take, and returns its ticket: 0, then 1, and so on."""
        self._guard.check()
        if not isinstance(cache_scope, str):
            arguments.refuse_type("cache_scope", "a string", cache_scope)
        task = Task.of_either(self._runtime, prompt, options)
        return self.submit_task(replace(task, cache_scope=cache_scope))

    def submit_task(self, task: Task) -> int:
        """Queues a prompt that has been encoded already, perhaps in another thread."""
        with self._guard.hold():
            start = partial(self._scheduler.submit, scope=task.cache_scope)
            generation = Generation(self._runtime, task, start)
            assert generation.native is not None
            ticket = self._submitted
            self._submitted += 1
            self._generations[ticket] = generation
            self._tickets[generation.native] = ticket
            self._with_stop_strings += generation.has_stop_strings
            return ticket

    def advance(self, seconds: float = SLICE_SECONDS) -> dict[int, Chunk]:
        """Runs one step, and more until `seconds` are up or a reply ends. Keys are tickets."""
        seconds = arguments.real("seconds", seconds)
        seconds = 0 if self._with_stop_strings else seconds
        try:
            with self._guard.hold():
                failed = [native for native in self._failed if native in self._tickets]
                updated = failed or self._scheduler.advance(seconds)
                chunks, self._failed = {}, []
                for native in updated:
                    ticket = self._tickets[native]
                    chunks[ticket] = self._generations[ticket].collect()
                    if chunks[ticket].reply:
                        self._forget(native)
                    elif native.finish != _core.Finish.RUNNING:
                        self._failed.append(native)
                return chunks
        except KeyboardInterrupt:
            self.close()  # the step's tokens may be lost, so going on could leave gaps
            raise

    def cancel(self, ticket: int) -> None:
        """Ends a request early, with no further chunk. One that has ended already is left alone."""
        with self._guard.hold():
            arguments.integer("ticket", ticket, most=self._submitted - 1)
            if (generation := self._generations.get(ticket)) and generation.native:
                generation.native.stop(0)
                self._forget(generation.native)

    def close(self) -> None:
        """Drops every request and frees the caches."""
        self._guard.close()
        self._generations.clear()
        self._tickets.clear()
        self._failed.clear()
        self._native = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a batch cannot be copied or pickled; open another with model.batch()")

    def __enter__(self) -> "Batch":
        self._guard.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _scheduler(self) -> _core.Scheduler:
        self._guard.check()
        assert self._native is not None
        return self._native

    def _forget(self, native: _core.Generation) -> None:
        self._with_stop_strings -= self._generations.pop(self._tickets.pop(native)).has_stop_strings


def answer_all(
    batch: Batch, prompts: Iterable[Prompt], options: Mapping[str, Any], progress: bool
) -> list[Reply]:
    """Runs an empty batch until every prompt is answered. All are checked before any starts."""
    from tqdm import tqdm

    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        arguments.refuse_type("prompts", "a list of prompts", prompts)
    hidden = None if arguments.flag("progress", progress) else True
    for index, prompt in enumerate(prompts):
        try:
            batch.submit(prompt, **{**options, "seed": _derive_seed(options.get("seed"), index)})
        except (Error, ValueError, TypeError) as error:
            error.args = (f"prompt {index}: {error}",)
            raise

    count, replies = len(batch), dict[int, Reply]()
    bar = tqdm(total=count, unit="reply", delay=_BAR_DELAY_SECONDS, leave=False, disable=hidden)
    try:
        with bar:
            while len(batch):
                ended = {ticket: c.reply for ticket, c in batch.advance().items() if c.reply}
                replies |= ended
                bar.update(len(ended))
    except KeyboardInterrupt:
        interrupt = BatchInterrupt(f"its `replies` holds the {len(replies)} of {count} that ended")
        interrupt.replies = [replies.get(ticket) for ticket in range(count)]
        raise interrupt from None
    return [replies[ticket] for ticket in range(count)]


def _derive_seed(seed: Any, index: int) -> Any:
    """Sampling noise depends only on seed, position and token, so one seed would tie the replies.

    A hash, unlike `seed + index`, also keeps apart the batches of neighbouring seeds.
    """
    if index == 0 or seed in (None, -1):  # the first request checks the seed
        return seed
    return int.from_bytes(sha256(b"%d %d" % (seed, index)).digest()[:8], "little") >> 1
