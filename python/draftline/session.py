"""One sequence of tokens with its KV cache, and the calls that generate from it."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from draftline import _core, arguments, saved
from draftline.arguments import Ids
from draftline.errors import StateError
from draftline.generation import SLICE_SECONDS, Generation
from draftline.guard import Guard
from draftline.options import Options, keywords_of, parse_options
from draftline.reply import Chunk, Reply
from draftline.runtime import Runtime
from draftline.task import Messages, Prompt, Task

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

DraftFunction = Callable[[list[int]], Ids]
Draft = bool | Literal["ngram", "none"] | DraftFunction | None

_COMMITS = {"direct": _core.Commit.DIRECT, "replay": _core.Commit.REPLAY}


class Session:
    """Made by `Model.session`. It serves one call at a time; threads should have one each."""

    def __init__(
        self,
        runtime: Runtime,
        context: int | None,
        draft: Draft,
        draft_tokens: int | None,
        commit: str,
    ) -> None:
        self._runtime = runtime
        self._settings = (context, draft, draft_tokens, commit)
        self._draft = draft
        self._guard = Guard()
        self._generation: Generation | None = None
        self._draft_function = _checked(draft, runtime.vocabulary) if callable(draft) else None
        self._native: _core.Session | None = _core.Session(
            runtime.engine,
            arguments.optional_integer("context", context, least=1),
            runtime.draft_source(draft),
            # The garbage collector cannot see a reference that C++ holds, and draft functions
            # often refer back to their session.
            self._draft_function and weakref.proxy(self._draft_function),
            arguments.optional_integer("draft_tokens", draft_tokens),
            _COMMITS[arguments.choice("commit", commit, _COMMITS)],
            runtime.lookup,
        )
        runtime.register(self)

    @property
    def native(self) -> _core.Session:
        """The extension's object, for audits and benchmarks. It is not a stable interface."""
        self._guard.check()
        assert self._native is not None
        return self._native

    @property
    def context(self) -> int:
        """The most tokens that the session can hold."""
        return self.native.context

    @property
    def tokens(self) -> list[int]:
        """A copy of the tokens so far: the last prompt and its reply, or what `eval` appended."""
        with self._guard.hold():
            return self.native.tokens

    @keywords_of(Options)
    def generate(self, prompt: str | Ids, **options: Any) -> Reply:
        """Continues a whole prompt, reusing whatever prefix of it the session holds."""
        self._guard.check()
        return self._complete(Task.of_prompt(self._runtime, prompt, parse_options(options)))

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """Answers a conversation. Keywords that `generate` lacks go to the chat template."""
        self._guard.check()
        return self._complete(Task.of_chat(self._runtime, messages, options))

    def stream(self, prompt: Prompt, **options: Any) -> "Stream":
        """Like `generate`, or `chat` if given messages, but yields the reply pass by pass."""
        self._guard.check()
        task = Task.of_either(self._runtime, prompt, options)
        with self._guard.hold():
            return Stream(self._guard, self._begin(task), self)

    def eval(self, ids: Ids) -> "NDArray[np.float32]":
        """Appends the ids and returns their logits, [len(ids), vocabulary]."""
        import numpy as np

        checked = arguments.token_ids("ids", ids, self._runtime.vocabulary)
        with self._changing():
            self.native.check(checked)
            logits = np.empty((len(checked), self._runtime.vocabulary), np.float32)
            self._prefill()
            length = self.native.length
            try:
                for start in range(0, len(checked), _core.MAX_LOGIT_ROWS):
                    rows = slice(start, start + _core.MAX_LOGIT_ROWS)
                    self.native.eval_into(checked[rows], logits[rows])
            except BaseException:
                self.native.rewind(length)  # the caller gets no logits, so it keeps no ids
                raise
        return logits

    def propose(self, anchor: int) -> list[int]:
        """The drafter's greedy proposal after the session's tokens and `anchor`."""
        anchor = arguments.integer("anchor", anchor)
        with self._changing():
            self._prefill()
            return self.native.propose(anchor).tokens

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        with self._changing():
            self.native.rewind(arguments.integer("length", length))

    def reset(self) -> None:
        """Forgets every token and frees the caches."""
        with self._changing():
            self.native.reset()

    def fork(self) -> "Session":
        """An independent session with the same tokens. They share memory until they differ."""
        with self._guard.hold():
            other = Session(self._runtime, *self._settings)
            other.native.copy_from(self.native)
            return other

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the tokens and the cache to a file, for `Model.load_session`."""
        with self._guard.hold():
            ids = self._runtime.saved_ids(self._draft)
            saved.write(path, ids, self.native.tokens, self.native.save_state)

    def close(self) -> None:
        """Frees the caches. A call running in another thread ends with StateError first."""
        self._guard.close()
        self._end_generation()
        self._native = None

    def __copy__(self, memo: object = None) -> "Session":
        return self.fork()

    __deepcopy__ = __copy__

    def __repr__(self) -> str:
        native = self._native
        state = f"{native.length} of {native.context} tokens" if native else "closed"
        return f"<draftline.Session of {self._runtime.name}, {state}>"

    def __enter__(self) -> "Session":
        self._guard.check()
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._guard.hold():
            self._end_generation()
            yield

    def _load(self, path: str | os.PathLike[str]) -> None:
        with saved.reading(path, self._runtime.saved_ids(self._draft)) as (tokens, state):
            self.native.append(tokens)
            if state is not None:
                self.native.load_state(state)

    def _end_generation(self) -> None:
        if self._generation is not None:
            self._generation.native = None
        self._generation = None

    def _prefill(self) -> None:
        while self.native.prefill():
            pass

    def _begin(self, task: Task) -> Generation:
        generation = Generation(self._runtime, task, partial(_core.Generation, self.native))
        self._end_generation()
        self._generation = generation
        return generation

    def _complete(self, task: Task) -> Reply:
        with self._guard.hold():
            generation = self._begin(task)
            while (reply := generation.advance(SLICE_SECONDS).reply) is None:
                self._guard.check()
            return reply


class Stream(Iterator[Chunk]):
    """The chunks of one reply. Nothing runs between them, so it is safe to abandon."""

    def __init__(self, guard: Guard, generation: Generation, session: Session) -> None:
        self.reply: Reply | None = None  # set with the last chunk
        self.progress = (0, generation.prompt_tokens)  # prompt tokens: computed, and in all
        self._guard = guard
        self._generation = generation
        self._session = session  # kept alive, so that closing the model ends this stream too
        self._closed = False

    def __next__(self) -> Chunk:
        if self.reply is not None:
            raise StopIteration
        with self._guard.hold():
            while not self._closed and self._generation.native:
                try:
                    chunk = self._generation.advance(0)
                except BaseException:
                    self.close()  # the step's tokens may be lost, so resuming could leave a gap
                    raise
                self.progress = (self._generation.prefilled, self._generation.prompt_tokens)
                if chunk.tokens or chunk.reply:
                    self.reply = chunk.reply
                    return chunk
                self._guard.check()
        raise StateError("the stream was ended by close(), an error or a later call on its session")

    def close(self) -> None:
        """Ends the stream early. The session keeps the tokens made so far."""
        self._closed = True


def _checked(function: DraftFunction, vocabulary: int) -> Callable[[list[int]], list[int]]:
    def draft(tokens: list[int]) -> list[int]:
        return arguments.token_ids("the draft function's result", function(tokens), vocabulary)

    return draft
