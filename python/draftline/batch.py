"""Continuous batching: many requests at once, each with the reply that it would get alone."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, NoReturn

from draftline import _core, arguments, saved
from draftline.errors import Error
from draftline.generation import SLICE_SECONDS, Generation
from draftline.guard import Guard, deferred_interrupt
from draftline.options import parse_options
from draftline.reply import BatchInterrupt, Chunk, Reply
from draftline.runtime import Runtime
from draftline.task import Prompt, Task, derive_seed

BatchDraft = bool | Literal["ngram", "none"] | None

CONCURRENCY = 32

_BAR_DELAY_SECONDS = 2


class Prefix(NamedTuple):
    """An entry of a batch's prefix cache."""

    scope: str
    tokens: list[int]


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
        interactive: bool = True,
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
            interactive,
        )
        self.cache_bytes = self._native.cache_bytes  # the most that all caches take together
        self._draft = draft
        self.context = self._native.context  # the most tokens in a prompt and its reply
        self._submitted = 0
        self._generations: dict[int, Generation] = {}  # by ticket (request id), until they end
        self._tickets: dict[_core.Generation, int] = {}
        self._failed: list[_core.Generation] = []  # failed, and yet to report their error
        self._unread: dict[int, Chunk] = {}  # by ticket: what an interrupted `advance` made
        self._with_stop_strings = 0  # while any request has them, `advance` runs single steps
        runtime.register(self)

    def __len__(self) -> int:
        """The requests that have not ended."""
        return len(self._generations) + sum(bool(chunk.reply) for chunk in self._unread.values())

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

    @property
    def cached_bytes(self) -> int:
        """The memory that all caches take now. What requests share is counted once."""
        with self._guard.hold():
            return self._scheduler.cached_bytes

    @property
    def prefilled_tokens(self) -> int:
        """How many tokens have gone through prefill passes, again after a preemption included."""
        with self._guard.hold():
            return self._scheduler.prefilled_tokens

    @property
    def preemptions(self) -> int:
        """How often a request has had to give its memory up."""
        with self._guard.hold():
            return self._scheduler.preemptions

    def prefixes(self) -> list[Prefix]:
        """The longest entries of the prefix cache, the most recently used first."""
        with self._guard.hold():
            return [Prefix(*entry) for entry in self._scheduler.prefixes()]

    def save_prefix(self, prefix: Prefix, path: str | os.PathLike[str]) -> None:
        """Writes as much of an entry as is still cached, as a saved session without its scope."""
        with self._guard.hold():
            save_state = partial(self._scheduler.save_prefix, *prefix)
            saved.write(path, self._runtime.saved_ids(self._draft), prefix.tokens, save_state)

    def load_prefix(self, path: str | os.PathLike[str], scope: str = "") -> int:
        """Adds a saved session to the prefix cache, and returns its length.

        That is 0 if it does not fit, or if its cache would have to be computed again.
        """
        if not isinstance(scope, str):
            arguments.refuse_type("scope", "a string", scope)
        ids = self._runtime.saved_ids(self._draft)
        with self._guard.hold(), saved.reading(path, ids) as (tokens, state):
            loaded = state is not None and self._scheduler.load_prefix(scope, tokens, state)
            return len(tokens) if loaded else 0

    def submit(self, prompt: Prompt, *, cache_scope: str = "", **options: Any) -> int:
        """Queues what `Session.stream` would take, and returns its ticket: 0, then 1, and so on."""
        return self.submit_task(self.task(prompt, cache_scope=cache_scope, **options))

    def task(self, prompt: Prompt, *, cache_scope: str = "", **options: Any) -> Task:
        """The first half of `submit`, which checks and encodes. Any thread may call it."""
        self._guard.check()
        if not isinstance(cache_scope, str):
            arguments.refuse_type("cache_scope", "a string", cache_scope)
        return replace(Task.of_either(self._runtime, prompt, options), cache_scope=cache_scope)

    def submit_task(self, task: Task) -> int:
        """Queues a prompt that has been encoded already, perhaps in another thread."""
        with self._guard.hold():
            generation = Generation(self._runtime, task, self._scheduler.submit)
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
        with self._guard.hold():
            if not self._unread:
                with deferred_interrupt():  # Ctrl-C amid a step's chunks would leave gaps in them
                    self._unread = self._step(seconds)
            chunks, self._unread = self._unread, {}
            return chunks

    def cancel(self, ticket: int) -> None:
        """Ends a request early, with no further chunk. One that has ended already is left alone."""
        with self._guard.hold():
            arguments.integer("ticket", ticket, most=self._submitted - 1)
            self._unread.pop(ticket, None)
            if (generation := self._generations.get(ticket)) and generation.native:
                generation.native.stop(0)
                self._forget(generation.native)

    def close(self) -> None:
        """Drops every request and frees the caches."""
        self._guard.close()
        self._generations.clear()
        self._tickets.clear()
        self._failed.clear()
        self._unread.clear()
        self._native = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("a batch cannot be copied or pickled; open another with model.batch()")

    def __repr__(self) -> str:
        state = f"{len(self)} requests" if self._native else "closed"
        return f"<draftline.Batch of {self._runtime.name}, {state}>"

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

    def _step(self, seconds: float) -> dict[int, Chunk]:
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

    def _forget(self, native: _core.Generation) -> None:
        self._with_stop_strings -= self._generations.pop(self._tickets.pop(native)).has_stop_strings


def answer_all(
    batch: Batch,
    prompts: Iterable[Prompt],
    options: Mapping[str, Any],
    n: int,
    seed: Any,
    progress: bool,
) -> list[Reply]:
    """Runs an empty batch until every prompt is answered. All are checked before any starts."""
    from tqdm import tqdm

    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        arguments.refuse_type("prompts", "a list of prompts", prompts)
    hidden = None if arguments.flag("progress", progress) else True
    prompts, n = list(prompts), arguments.integer("n", n, least=1)
    seeds = _seeds(seed, len(prompts) * n)
    for index, prompt in enumerate(prompts):
        try:
            task = batch.task(prompt, **options)
            for each in seeds[index * n : (index + 1) * n]:
                batch.submit_task(task.with_seed(each))
        except (Error, ValueError, TypeError) as error:
            error.args = (f"prompt {index}: {error}",)
            raise

    count, replies = len(batch), dict[int, Reply]()
    bar = tqdm(total=count, unit="reply", delay=_BAR_DELAY_SECONDS, leave=False, disable=hidden)
    try:
        with bar:
            while len(batch):
                with deferred_interrupt():
                    replies |= {id: c.reply for id, c in batch.advance().items() if c.reply}
                bar.update(len(replies) - bar.n)
    except KeyboardInterrupt:
        interrupt = BatchInterrupt(f"its `replies` holds the {len(replies)} of {count} that ended")
        interrupt.replies = [replies.get(ticket) for ticket in range(count)]
        raise interrupt from None
    except Error as error:
        error.replies = [replies.get(ticket) for ticket in range(count)]
        raise
    return [replies[ticket] for ticket in range(count)]


def _seeds(seed: Any, count: int) -> list[int | None]:
    if isinstance(seed, str) or not isinstance(seed, Iterable):
        first = parse_options({"seed": seed}).seed
        return [derive_seed(first, index) for index in range(count)]
    if len(seeds := list(seed)) != count:
        raise ValueError(f"a list of seeds needs one for each of {count} replies, not {len(seeds)}")
    return seeds
