"""One reply in the making: the extension's tokens, turned into text and cut at a stop string."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

from draftline import _core, arguments
from draftline.errors import UnsupportedError
from draftline.reply import Chunk, Cycle, Logprob, NoText, Reply, Stats
from draftline.text.stream import TextStream

if TYPE_CHECKING:
    from draftline.model import Model

# Python handles signals only between calls into the extension.
SLICE_SECONDS = 0.05

# Makes the extension's generation: prompt, max_tokens, sampling, end tokens, logprobs and trace.
Start = Callable[[list[int], int, _core.Sampling, list[int], int | None, bool], _core.Generation]

_SOURCES: dict[_core.DraftSource, Literal["drafter", "ngram", "function"]] = {
    _core.DraftSource.MODEL: "drafter",
    _core.DraftSource.NGRAM: "ngram",
    _core.DraftSource.FUNCTION: "function",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords that every way of generating shares."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = ()
    ignore_eos: bool = False
    logprobs: int | None = None
    trace: bool = False

    def stop_strings(self) -> Sequence[str]:
        if self.stop is None:
            return ()
        if not isinstance(self.stop, Sequence):
            arguments.refuse_type("stop", "a string or a list of strings", self.stop)
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def sampling(self, seed: int) -> _core.Sampling:
        return _core.Sampling(
            temperature=arguments.real("temperature", self.temperature),
            top_k=arguments.integer("top_k", self.top_k),
            top_p=arguments.real("top_p", self.top_p),
            min_p=arguments.real("min_p", self.min_p),
            repetition_penalty=arguments.real("repetition_penalty", self.repetition_penalty),
            seed=seed,
            presence_penalty=arguments.real("presence_penalty", self.presence_penalty),
            frequency_penalty=arguments.real("frequency_penalty", self.frequency_penalty),
        )


_OPTION_NAMES = frozenset(field.name for field in fields(Options))


@dataclass(frozen=True)
class Task:
    """An encoded prompt, and how to answer it."""

    prompt: list[int]
    options: Options
    continuation: bool  # whether the reply continues the prompt's text, or begins a message

    @staticmethod
    def of_prompt(model: "Model", prompt: object, options: Options) -> "Task":
        if isinstance(prompt, str):
            return Task(model.tokenizer.encode_prompt(prompt), options, True)
        ids = arguments.token_ids("a prompt that is not text", prompt, model.vocabulary)
        return Task(ids, options, True)

    @staticmethod
    def of_chat(model: "Model", messages: Any, keywords: Mapping[str, Any]) -> "Task":
        """Keywords that are not generation options go to the chat template."""
        rest = dict(keywords)
        options = Options(**{name: rest.pop(name) for name in _OPTION_NAMES & rest.keys()})
        return Task(model.tokenizer.encode_chat(messages, **rest), options, False)

    @staticmethod
    def of_either(
        model: "Model", prompt: object, keywords: Mapping[str, Any], caller: str
    ) -> "Task":
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return Task.of_chat(model, prompt, keywords)
        if unknown := sorted(keywords.keys() - _OPTION_NAMES):
            raise TypeError(f"{caller}() got an unexpected keyword argument {unknown[0]!r}")
        return Task.of_prompt(model, prompt, Options(**keywords))


class Generation:
    """Checks the task's options, and only then calls `start`."""

    def __init__(self, model: "Model", task: Task, start: Start) -> None:
        options = task.options
        self._decoder = _decoder_for(model, task)
        seed = secrets.randbits(63) if options.seed is None else options.seed
        self._seed = arguments.integer("seed", seed, most=2**64 - 1)
        ignore_eos = arguments.flag("ignore_eos", options.ignore_eos)
        self._end_tokens = frozenset() if ignore_eos else model.end_tokens
        # Only the latest pass can be taken back, so a stop string is looked for after each.
        self.watches_text = bool(options.stop_strings())
        self._prompt_tokens = len(task.prompt)
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._logprobs: list[Logprob] | None = None if options.logprobs is None else []
        self._traced = arguments.flag("trace", options.trace)
        self.native: _core.Generation | None = start(
            task.prompt,
            arguments.integer("max_tokens", options.max_tokens),
            options.sampling(self._seed),
            sorted(self._end_tokens),
            None if options.logprobs is None else arguments.integer("logprobs", options.logprobs),
            self._traced,
        )

    @property
    def ended(self) -> bool:
        return self.native is None

    def end(self) -> None:
        """Lets go of the session, so that a forgotten stream keeps no memory alive."""
        self.native = None

    def advance(self, seconds: float) -> Chunk:
        """Runs one step alone, and more while `seconds` last. One that only prefills is empty."""
        assert self.native is not None
        self.native.advance(0 if self.watches_text else seconds)
        return self.collect()

    def collect(self) -> Chunk:
        """What has been made since the last call."""
        if (native := self.native) is None:  # the draft function closed the session
            return Chunk([], "")
        tokens = native.take_tokens()
        first_piece = len(self._pieces)
        if isinstance(self._decoder, TextStream):
            del tokens[self._decode(tokens, self._decoder, native) :]
        self._tokens += tokens
        logprobs = None
        if self._logprobs is not None:
            rows = native.take_scores()[: len(tokens)]
            logprobs = [Logprob(*own, tuple(others)) for own, *others in rows]
            self._logprobs += logprobs
        reply = None
        if native.finish != _core.Finish.RUNNING:
            reply = self._reply(native)
            self.end()
        return Chunk(tokens, self._text(first_piece), reply, logprobs=logprobs)

    def _decode(self, tokens: list[int], decoder: TextStream, native: _core.Generation) -> int:
        """Adds the text of `tokens`, and returns how many of them belong to the reply."""
        kept = 0
        while kept < len(tokens) and not decoder.stopped:
            if tokens[kept] not in self._end_tokens:
                self._pieces.append(decoder.push(tokens[kept]))
            kept += 1
        if native.finish != _core.Finish.RUNNING:
            self._pieces.append(decoder.flush())
        if decoder.stopped:
            native.stop(len(tokens) - kept)
        return kept

    def _text(self, first_piece: int) -> str | NoText:
        if isinstance(self._decoder, NoText):
            return self._decoder
        return "".join(self._pieces[first_piece:])

    def _reply(self, native: _core.Generation) -> Reply:
        counts = native.stats
        stats = Stats(
            prompt_tokens=self._prompt_tokens,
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
        )
        trace = [
            Cycle(position, _SOURCES.get(source), tuple(drafts), accepted, drafting, verifying)
            for position, source, drafts, accepted, drafting, verifying in native.trace()
        ]
        reason: Literal["stop", "length"] = (
            "stop" if native.finish == _core.Finish.STOP else "length"
        )
        return Reply(
            self._tokens,
            self._text(0),
            reason,
            self._seed,
            stats,
            trace if self._traced else None,
            logprobs=self._logprobs,
        )


def _decoder_for(model: "Model", task: Task) -> TextStream | NoText:
    stop = task.options.stop_strings()
    try:
        return TextStream(model.tokenizer, stop, continuation=task.continuation)
    except UnsupportedError as error:
        if stop:
            raise
        return NoText(str(error))
