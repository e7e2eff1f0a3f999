"""One reply in progress: collects the engine's tokens, decodes them and ends at a stop string."""

import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from draftline import _core, arguments
from draftline.errors import ConstraintError, DeviceError, Error, NumericError, UnsupportedError
from draftline.options import LOGPROBS_MODES
from draftline.reply import Chunk, Cycle, Logprob, Reply, Stats, Text
from draftline.runtime import Runtime
from draftline.task import Task
from draftline.text.stream import TextStream
from draftline.tools.parser import CallParser

if TYPE_CHECKING:
    from draftline.grammar.masks import Constraint

# How long one call into the extension may run, since Python handles signals only between calls.
SLICE_SECONDS = 0.05

# Starts the engine's generation from a prompt.
Start = Callable[[list[int], _core.GenerationOptions], _core.Generation]

_SOURCES: dict[_core.DraftSource, Literal["drafter", "ngram", "function", "forced"]] = {
    _core.DraftSource.MODEL: "drafter",
    _core.DraftSource.NGRAM: "ngram",
    _core.DraftSource.FUNCTION: "function",
    _core.DraftSource.FORCED: "forced",
}
_FINISH_REASONS: dict[_core.Finish, Literal["stop", "length", "error"]] = {
    _core.Finish.STOP: "stop",
    _core.Finish.LENGTH: "length",
    _core.Finish.NOT_FINITE: "error",
    _core.Finish.NO_TOKEN_ALLOWED: "error",
    _core.Finish.DEVICE_FAILED: "error",
}


class Generation:
    """Wraps the engine's generation. It starts last, so a refused task changes no session."""

    def __init__(self, runtime: Runtime, task: Task, start: Start) -> None:
        self._task, self._name, options = task, runtime.name, task.options
        self._fingerprint = runtime.identity.fingerprint
        self.prompt_tokens = len(task.prompt)
        self._calls = task.call_parser() if task.call_parser else None
        self._decoder = _decoder_for(runtime, task, self._calls)
        self._seed = secrets.randbits(63) if options.seed is None else options.seed
        ends = arguments.token_ids("stop_token_ids", options.stop_token_ids, runtime.vocabulary)
        self._end_tokens = {*ends, *(() if options.ignore_eos else runtime.end_tokens)}
        self._constraint = _constraint_for(task, self._end_tokens)
        # The engine can undo only its latest step, so stop strings are checked after every step.
        self.has_stop_strings = bool(options.stop)
        self._tokens: list[int] = []
        self._pieces: list[Text] = []
        self._logprobs: list[Logprob] | None = None if options.logprobs is None else []
        # None once the reply has ended, so that a forgotten stream keeps no KV cache alive.
        self.native: _core.Generation | None = start(task.prompt, self._native_options(runtime))

    def _native_options(self, runtime: Runtime) -> _core.GenerationOptions:
        options = self._task.options
        return _core.GenerationOptions(
            max_tokens=arguments.INT32_MAX if options.max_tokens is None else options.max_tokens,
            sampling=options.sampler(self._seed, runtime.recommended_sampling),
            end_tokens=sorted(self._end_tokens),
            alternatives=options.logprobs,
            prompt_alternatives=options.prompt_logprobs,
            logprobs_mode=LOGPROBS_MODES[options.logprobs_mode or "penalized"],
            trace=options.trace,
            scope=self._task.cache_scope,
            constraint=self._constraint,
            logit_bias=dict(options.logit_bias or {}),
            prediction=self._task.prediction,
        )

    @property
    def prefilled(self) -> int:
        """The prompt tokens that have been computed."""
        return self.native.prefilled if self.native and not self._tokens else self.prompt_tokens

    def advance(self, seconds: float) -> Chunk:
        """Runs one step alone, and more while `seconds` last. Raises if the reply has failed."""
        assert self.native is not None
        self.native.advance(0 if self.has_stop_strings else seconds)
        chunk = self.collect()
        if error := chunk.error:
            raise error
        return chunk

    def collect(self) -> Chunk:
        """The output since the last call. A failure comes in an empty chunk, after the tokens."""
        if (native := self.native) is None:  # the draft function closed the session
            return Chunk([])
        tokens = native.take_tokens()
        first_piece = len(self._pieces)
        if isinstance(self._decoder, TextStream):
            del tokens[self._decode(tokens, self._decoder, native) :]
        self._tokens += tokens
        logprobs = None
        if self._logprobs is not None:
            logprobs = _logprobs(native.take_scores()[: len(tokens)])
            self._logprobs += logprobs
        reason, text, reply = _FINISH_REASONS.get(native.finish), self._text(first_piece), None
        if reason and not (reason == "error" and tokens):
            self.native, reply = None, self._reply(native)
            text = reply.error or text
        deltas = self._calls.take_deltas() if self._calls and not self._stop_string else ()
        return Chunk(tokens, text, reply, logprobs=logprobs, tool_call_deltas=deltas)

    @property
    def _stop_string(self) -> str | None:
        return self._decoder.stop_string if isinstance(self._decoder, TextStream) else None

    def _decode(self, tokens: list[int], decoder: TextStream, native: _core.Generation) -> int:
        """Adds the text of `tokens`, and returns how many of them belong to the reply."""
        kept = 0
        while kept < len(tokens) and not decoder.stopped:
            if tokens[kept] not in self._end_tokens:
                self._pieces.append(decoder.push(tokens[kept]))
            kept += 1
        if native.finish in (_core.Finish.STOP, _core.Finish.LENGTH):
            self._pieces.append(decoder.flush())
        if decoder.stopped:
            native.stop(len(tokens) - kept)
        return kept

    def _text(self, first_piece: int) -> Text | Error:
        if isinstance(self._decoder, Error):
            return self._decoder
        return Text.join(self._pieces[first_piece:])

    def _reply(self, native: _core.Generation) -> Reply:
        counts, decoder, text = native.stats, self._decoder, self._text(0)
        stats = Stats(
            prompt_tokens=self.prompt_tokens,
            reused_tokens=counts.reused_tokens,
            generated_tokens=len(self._tokens),
            passes=counts.passes,
            drafted=tuple(counts.drafted),
            accepted=tuple(counts.accepted),
            prefill_seconds=counts.prefill_seconds,
            decode_seconds=counts.decode_seconds,
            draft_seconds=counts.draft_seconds,
            verify_seconds=counts.verify_seconds,
            lookup_passes=counts.lookup_passes,
            reasoning_tokens=decoder.reasoning_tokens if isinstance(decoder, TextStream) else 0,
        )
        cycles = [
            Cycle(position, _SOURCES.get(source), tuple(drafts), accepted, drafting, verifying)
            for position, source, drafts, accepted, drafting, verifying in native.trace()
        ]
        trace = cycles if self._task.options.trace else None
        if (reason := _FINISH_REASONS[native.finish]) == "error":
            text = self._failure(native)
        scored = self._task.options.prompt_logprobs is not None
        calls = self._calls.calls if self._calls and not self._stop_string else []
        return Reply(
            self._tokens,
            text,
            "tool_calls" if calls and reason == "stop" else reason,
            self._seed,
            stats,
            trace,
            logprobs=self._logprobs,
            prompt_logprobs=_logprobs(native.take_prompt_scores()) if scored else None,
            tool_calls=calls,
            stop_string=self._stop_string,
            fingerprint=self._fingerprint,
        )

    def _failure(self, native: _core.Generation) -> Error:
        if native.finish == _core.Finish.DEVICE_FAILED:
            return DeviceError(native.failure)
        place = f"token {len(self._tokens) + 1} of the reply"
        if native.finish == _core.Finish.NOT_FINITE:
            return NumericError(
                f"{self._name} computed logits that are not finite, for {place}: "
                "a weight is damaged or a value overflowed"
            )
        cause = self._constraint and self._constraint.error
        cause = cause or "logit_bias or the grammar rules out every one"
        return ConstraintError(f"no token is allowed as {place}: {cause}")


def _constraint_for(task: Task, ends: set[int]) -> "Constraint | None":
    if task.grammar is None and not (task.options.min_tokens and ends):
        return None
    from draftline.grammar.masks import Constraint

    return Constraint(task.grammar, task.options.min_tokens or 0, ends)


def _logprobs(rows: list[list[tuple[int, float]]]) -> list[Logprob]:
    return [Logprob(*own, tuple(others)) for own, *others in rows]


def _decoder_for(runtime: Runtime, task: Task, calls: CallParser | None) -> TextStream | Error:
    """With no tokenizer, the error to raise if the reply's text is ever read."""
    stop = task.options.stop or ()
    if isinstance(runtime.tokenizer_or_reason, str) and not stop:
        return UnsupportedError(runtime.tokenizer_or_reason)
    return TextStream(
        runtime.tokenizer, stop, continuation=task.continuation, prompt=task.prompt, calls=calls
    )
