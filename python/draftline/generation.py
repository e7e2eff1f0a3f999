"""One reply in the making: the extension's tokens, turned into text and cut at a stop string."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass

from draftline import _core, arguments
from draftline.reply import Chunk, NoText, Reply, Stats
from draftline.text.stream import TextStream


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords that `generate`, `chat` and `stream` share."""

    max_tokens: int = 256
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    stop: str | Sequence[str] | None = ()
    ignore_eos: bool = False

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
        )


class Generation:
    """Checks its options, and only then makes `prompt` the session's tokens."""

    def __init__(
        self,
        session: _core.Session,
        prompt: list[int],
        options: Options,
        end_tokens: frozenset[int],
        decoder: TextStream | NoText,
    ) -> None:
        seed = secrets.randbits(63) if options.seed is None else options.seed
        self._seed = arguments.integer("seed", seed, most=2**64 - 1)
        ignore_eos = arguments.flag("ignore_eos", options.ignore_eos)
        self._end_tokens = frozenset() if ignore_eos else end_tokens
        self._watches_text = bool(options.stop_strings())
        self._decoder = decoder
        self._prompt_tokens = len(prompt)
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._native: _core.Generation | None = _core.Generation(
            session,
            prompt,
            arguments.integer("max_tokens", options.max_tokens),
            options.sampling(self._seed),
            sorted(self._end_tokens),
        )

    @property
    def ended(self) -> bool:
        return self._native is None

    def end(self) -> None:
        """Lets go of the session, so that a forgotten stream keeps no memory alive."""
        self._native = None

    def advance(self, seconds: float) -> Chunk:
        """Runs one pass, and more while `seconds` last. A prefill pass gives no tokens."""
        assert self._native is not None
        # Only the latest pass can be taken back, so a stop string is looked for after each.
        tokens = self._native.advance(0 if self._watches_text else seconds)
        if self._native is None:  # the draft function closed the session
            return Chunk([], "")
        first_piece = len(self._pieces)
        if isinstance(self._decoder, TextStream):
            del tokens[self._decode(tokens, self._decoder, self._native) :]
        self._tokens += tokens
        reply = None
        if self._native.finish != _core.Finish.RUNNING:
            reply = self._reply(self._native)
            self.end()
        return Chunk(tokens, self._text(first_piece), reply)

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
        )
        stopped = native.finish == _core.Finish.STOP
        return Reply(
            self._tokens, self._text(0), "stop" if stopped else "length", self._seed, stats
        )
