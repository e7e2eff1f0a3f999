"""Times a decoding step under generation options, such as top_p or a JSON schema."""

import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from draftline.bench.steps import alternate, arbitrary_ids, step_drafts
from draftline.errors import ContextError
from draftline.model import Model
from draftline.options import CONSTRAINTS
from draftline.session import Session, Stream

_MOST_REPLIES = 1000
_RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
USUAL_OPTIONS: list[dict[str, Any]] = [
    {"temperature": 1},
    {"temperature": 1, "top_p": 0.95},
    {"temperature": 1, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
    {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"logprobs": 0},
    {"logprobs": 20},
]
USUAL_SCHEMA = {"json_schema": {"type": "array", "items": _RECORD, "minItems": 100}}


@dataclass(frozen=True)
class OptionStep:
    options: dict[str, Any]  # empty for greedy decoding, which comes first
    plain_ms: float
    drafted_ms: float | None  # with as many drafts as the speculative step has


class _Replies:
    """Steps through one reply after another, as a caller of `Session.stream` does."""

    def __init__(self, session: Session, prompt: list[int], options: Mapping[str, Any]) -> None:
        self._session, self._prompt, self._options = session, prompt, options
        self._seed = 0
        self._stream = self._begin()

    def time_steps(self, count: int) -> list[float]:
        seconds: list[float] = []
        while len(seconds) < count:
            start = time.perf_counter()
            if next(self._stream).reply:  # the last step may have been cut short
                self._stream = self._begin()
            else:
                seconds.append(time.perf_counter() - start)
        return seconds

    def _begin(self) -> Stream:
        """Takes the first step, which includes the prefill and the compiling of a schema."""
        self._seed += 1
        stream = self._session.stream(self._prompt, **{"seed": self._seed, **self._options})
        if self._seed > _MOST_REPLIES or next(stream).reply:
            raise ContextError(f"with {dict(self._options)}, replies end too soon to be timed")
        return stream


def measure_options(
    model: Model,
    options: Sequence[dict[str, Any]],
    *,
    context: int,
    repeats: int,
    draft_tokens: int | None,
) -> list[OptionStep]:
    """The median step after `context` tokens, from Python, so with its text and its logprobs."""
    prompt, drafts = arbitrary_ids(context, model.vocabulary), step_drafts(model, draft_tokens)
    ways: list[dict[str, Any]] = [{"draft": False}, *([{"draft_tokens": drafts}] if drafts else [])]
    cases, sides = [{}, *options], []
    with ExitStack() as stack:
        for case in cases:
            ends = bool(case.keys() & CONSTRAINTS)  # a constraint must be free to end
            for way in ways:
                session = stack.enter_context(model.session(**way))
                sides.append(_Replies(session, prompt, {"ignore_eos": not ends} | case).time_steps)
        ms = iter(seconds * 1e3 for seconds in alternate(sides, repeats))
    return [OptionStep(case, next(ms), next(ms) if drafts else None) for case in cases]
