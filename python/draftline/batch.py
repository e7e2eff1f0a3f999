"""Many requests at once, each with the reply that it would get alone."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from draftline import _core, arguments
from draftline.arguments import Ids
from draftline.errors import Error
from draftline.generation import SLICE_SECONDS, Generation, Task
from draftline.guard import Guard
from draftline.reply import Chunk, Reply
from draftline.session import Messages, draft_source

if TYPE_CHECKING:
    from draftline.model import Model

Prompt = str | Ids | Messages
BatchDraft = bool | Literal["ngram"] | None

CONCURRENCY = 32
LEAST_DEFAULT_CACHE_TOKENS = 32768

_PROGRESS_DELAY_SECONDS = 2


class Batch:
    """Made by `Model.batch`. Requests join and leave between steps; calls come one at a time."""

    def __init__(
        self,
        model: "Model",
        concurrency: int,
        cache_tokens: int | None,
        context: int | None,
        draft: BatchDraft,
        draft_tokens: int | None,
    ) -> None:
        if callable(draft):
            arguments.refuse_type("a batch's draft", "True, False or 'ngram'", draft)
        if cache_tokens is None:
            cache_tokens = max(2 * model.context, LEAST_DEFAULT_CACHE_TOKENS)
        self.model = model
        self._guard = Guard("batch")
        self._native: _core.Scheduler | None = _core.Scheduler(
            model.native,
            arguments.integer("concurrency", concurrency),
            arguments.integer("cache_tokens", cache_tokens),
            None if context is None else arguments.integer("context", context, least=1),
            draft_source(draft, model),
            None if draft_tokens is None else arguments.integer("draft_tokens", draft_tokens),
            model.draft_options.lookup is not False,
        )
        self.context = self._native.context  # the most tokens in a prompt and its reply
        self._submitted = 0
        self._generations: dict[int, Generation] = {}  # by ticket, until they end
        self._tickets: dict[_core.Generation, int] = {}
        self._watching = 0  # how many have stop strings

    def __len__(self) -> int:
        """The requests that have not ended."""
        return len(self._generations)

    @property
    def running(self) -> int:
        """How many of them took part in the latest step. The others are waiting."""
        with self._guard.hold():
            return min(self._scheduler.running, len(self))

    @property
    def cached_tokens(self) -> int:
        """What the caches have memory for, counting the prefixes that are kept for reuse."""
        with self._guard.hold():
            return self._scheduler.cached_tokens

    def submit(self, prompt: Prompt, **options: Any) -> int:
        """Queues what `Session.stream` would take, and returns its ticket: 0, then 1, and so on."""
        self._guard.check()
        return self.submit_task(Task.of_either(self.model, prompt, options, "submit"))

    def submit_task(self, task: Task) -> int:
        """The same for a prompt that has been encoded already, perhaps in another thread."""
        with self._guard.hold():
            generation = Generation(self.model, task, self._scheduler.submit)
            assert generation.native is not None
            ticket = self._submitted
            self._submitted += 1
            self._generations[ticket] = generation
            self._tickets[generation.native] = ticket
            self._watching += generation.watches_text
            return ticket

    def advance(self, seconds: float = SLICE_SECONDS) -> dict[int, Chunk]:
        """Runs one step, and more until `seconds` are up or a reply ends. Keys are tickets."""
        seconds = arguments.real("seconds", seconds)
        try:
            with self._guard.hold():
                chunks = {}
                for native in self._scheduler.advance(0 if self._watching else seconds):
                    ticket = self._tickets[native]
                    chunks[ticket] = self._generations[ticket].collect()
                    if chunks[ticket].reply:
                        self._forget(native)
                return chunks
        except KeyboardInterrupt:
            self.close()  # tokens may be lost, and a gap must not go unseen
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
        self._guard.closed = True
        self._guard.wait()
        self._generations.clear()
        self._tickets.clear()
        self._native = None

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
        self._watching -= self._generations.pop(self._tickets.pop(native)).watches_text


def answer_all(
    batch: Batch, prompts: Iterable[Prompt], options: Mapping[str, Any], progress: bool
) -> list[Reply]:
    """Checks every prompt before it starts on any. The replies are in the prompts' order."""
    from tqdm import tqdm

    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        arguments.refuse_type("prompts", "a list of prompts", prompts)
    hidden = None if arguments.flag("progress", progress) else True
    tickets: list[int] = []
    for prompt in prompts:
        try:
            task = Task.of_either(batch.model, prompt, options, "generate_batch")
            tickets.append(batch.submit_task(task))
        except (Error, ValueError, TypeError) as error:
            error.args = (f"prompt {len(tickets)}: {error}",)
            raise

    replies: dict[int, Reply] = {}
    with tqdm(
        total=len(tickets), unit="reply", delay=_PROGRESS_DELAY_SECONDS, leave=False, disable=hidden
    ) as bar:
        while len(replies) < len(tickets):
            ended = {ticket: c.reply for ticket, c in batch.advance().items() if c.reply}
            replies |= ended
            bar.update(len(ended))
    return [replies[ticket] for ticket in tickets]
