"""One conversation with a model: its tokens, and the caches that are derived from them."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

from draftline import _core, arguments
from draftline.arguments import Ids
from draftline.errors import StateError
from draftline.generation import SLICE_SECONDS, Generation, Options, Task
from draftline.guard import Guard
from draftline.reply import Chunk, Reply

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

    from draftline.model import Model

Messages = Sequence[Mapping[str, Any]]
DraftFunction = Callable[[list[int]], Ids]
Draft = bool | Literal["ngram"] | DraftFunction | None

_COMMITS = {"direct": _core.Commit.DIRECT, "replay": _core.Commit.REPLAY}


class Session:
    """Made by `Model.session`. It serves one call at a time; threads should have one each."""

    def __init__(
        self,
        model: "Model",
        context: int | None,
        draft: Draft,
        draft_tokens: int | None,
        commit: str,
    ) -> None:
        self._model = model
        self._guard = Guard()
        self._generation: Generation | None = None
        self._draft_function = _checked(draft, model.vocabulary) if callable(draft) else None
        self._native: _core.Session | None = _core.Session(
            model.native,
            None if context is None else arguments.integer("context", context, least=1),
            draft_source(draft, model),
            # The garbage collector cannot see a reference that C++ holds, and draft functions
            # often refer back to their session.
            self._draft_function and weakref.proxy(self._draft_function),
            None if draft_tokens is None else arguments.integer("draft_tokens", draft_tokens),
            _COMMITS[arguments.choice("commit", commit, _COMMITS)],
            model.draft_options.lookup is not False,
        )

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

    def generate(
        self,
        prompt: str | Ids,
        *,
        max_tokens: int = Options.max_tokens,
        temperature: float = Options.temperature,
        top_k: int = Options.top_k,
        top_p: float = Options.top_p,
        min_p: float = Options.min_p,
        repetition_penalty: float = Options.repetition_penalty,
        presence_penalty: float = Options.presence_penalty,
        frequency_penalty: float = Options.frequency_penalty,
        seed: int | None = Options.seed,
        stop: str | Sequence[str] | None = Options.stop,
        ignore_eos: bool = Options.ignore_eos,
        logprobs: int | None = Options.logprobs,
        trace: bool = Options.trace,
    ) -> Reply:
        """Continues a whole prompt, reusing whatever prefix of it the session holds."""
        options = Options(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            seed=seed,
            stop=stop,
            ignore_eos=ignore_eos,
            logprobs=logprobs,
            trace=trace,
        )
        self._guard.check()
        return self._complete(Task.of_prompt(self._model, prompt, options))

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """Answers a conversation. Keywords that `generate` lacks go to the chat template."""
        self._guard.check()
        return self._complete(Task.of_chat(self._model, messages, options))

    def stream(self, prompt: str | Ids | Messages, **options: Any) -> "Stream":
        """Like `generate`, or `chat` if given messages, but yields the reply pass by pass."""
        self._guard.check()
        task = Task.of_either(self._model, prompt, options, "stream")
        with self._guard.hold():
            return Stream(self._guard, self._begin(task), self)

    def eval(self, ids: Ids) -> "NDArray[np.float32]":
        """Appends the ids and returns their logits, [len(ids), vocabulary]."""
        import numpy as np

        checked = arguments.token_ids("ids", ids, self._model.vocabulary)
        with self._changing():
            self.native.check(checked)
            logits = np.empty((len(checked), self._model.vocabulary), np.float32)
            self._catch_up()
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
            self._catch_up()
            return self.native.propose(anchor).tokens

    def rewind(self, length: int) -> None:
        """Keeps the first `length` tokens."""
        with self._changing():
            self.native.rewind(arguments.integer("length", length))

    def reset(self) -> None:
        """Forgets every token and frees the caches."""
        with self._changing():
            self.native.reset()

    def close(self) -> None:
        """Frees the caches. A call running in another thread ends with StateError first."""
        self._guard.closed = True
        self._guard.wait()
        self._end_generation()
        self._native = None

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

    def _end_generation(self) -> None:
        if self._generation is not None:
            self._generation.end()
        self._generation = None

    def _catch_up(self) -> None:
        while self.native.prefill():
            pass

    def _begin(self, task: Task) -> Generation:
        generation = Generation(self._model, task, partial(_core.Generation, self.native))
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
        self._guard = guard
        self._generation = generation
        self._session = session  # closing the model must still find it
        self._closed = False

    def __next__(self) -> Chunk:
        if self.reply is not None:
            raise StopIteration
        with self._guard.hold():
            while not (self._closed or self._generation.ended):
                try:
                    chunk = self._generation.advance(0)
                except BaseException:
                    self.close()  # the pass's tokens may be lost, and a gap must not go unseen
                    raise
                if chunk.tokens or chunk.reply:
                    self.reply = chunk.reply
                    return chunk
                self._guard.check()
        raise StateError("the stream was ended by close(), an error or a later call on its session")

    def close(self) -> None:
        """Ends the stream early. The session keeps the tokens made so far."""
        self._closed = True


def draft_source(draft: object, model: "Model") -> _core.DraftSource:
    if callable(draft):
        return _core.DraftSource.FUNCTION
    if isinstance(draft, str):
        arguments.choice("a session's named draft", draft, ["ngram"])
        return _core.DraftSource.NGRAM
    if draft is not None and not isinstance(draft, bool):
        arguments.refuse_type("draft", "True, False, 'ngram' or a function", draft)
    if not draft or model.draft is None:
        return _core.DraftSource.NONE
    return _core.DraftSource.NGRAM if model.draft == "ngram" else _core.DraftSource.MODEL


def _checked(function: DraftFunction, vocabulary: int) -> Callable[[list[int]], list[int]]:
    def draft(tokens: list[int]) -> list[int]:
        return arguments.token_ids("the draft function's result", function(tokens), vocabulary)

    return draft
