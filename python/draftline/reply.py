"""What generation returns."""

from dataclasses import dataclass, field
from typing import Literal

from draftline.errors import UnsupportedError


@dataclass(frozen=True)
class Stats:
    """How a reply was made."""

    prompt_tokens: int
    reused_tokens: int  # of the prompt, whose state the session already held
    generated_tokens: int
    passes: int  # verifying passes; plain decoding takes one a token
    drafted: tuple[int, ...]  # by draft position, how many passes had a draft there
    accepted: tuple[int, ...]  # and how many kept it
    prefill_seconds: float
    decode_seconds: float
    draft_seconds: float = 0.0  # this and the next are parts of that
    verify_seconds: float = 0.0
    lookup_passes: int = 0  # the passes whose drafts were an n-gram match

    @property
    def acceptance_length(self) -> float:
        """Tokens committed per verifying pass."""
        return _ratio(self.generated_tokens, self.passes)

    @property
    def acceptance_by_position(self) -> tuple[float, ...]:
        """For each draft position, the share of its drafts that were kept."""
        return tuple(map(_ratio, self.accepted, self.drafted))

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding, without the prefill."""
        return _ratio(self.generated_tokens, self.decode_seconds)


@dataclass(frozen=True)
class Cycle:
    """One verifying pass, in a trace."""

    position: int  # of its first new token, counted from the start of the prompt
    source: Literal["drafter", "ngram", "function"] | None  # None if it had no drafts
    drafts: tuple[int, ...]
    accepted: int
    draft_seconds: float
    verify_seconds: float


@dataclass(frozen=True)
class Logprob:
    """How likely a token was, after the penalties but before the temperature and the filters."""

    token: int
    logprob: float
    alternatives: tuple[tuple[int, float], ...]  # the likeliest tokens and theirs, best first


@dataclass(frozen=True)
class NoText:
    """Stands for the text of a model that cannot make any."""

    reason: str


@dataclass(frozen=True)
class _Tokens:
    tokens: list[int]
    _text: str | NoText = field(repr=False)
    logprobs: list[Logprob] | None = field(default=None, kw_only=True)  # by token, if asked for

    @property
    def text(self) -> str:
        if isinstance(self._text, NoText):
            raise UnsupportedError(self._text.reason)
        return self._text


@dataclass(frozen=True)
class Reply(_Tokens):
    """`tokens` end with the end token or the stop string, if there is one. `text` has neither."""

    finish_reason: Literal["stop", "length"]
    seed: int  # the one given, or else the one drawn
    stats: Stats
    trace: list[Cycle] | None = field(default=None, repr=False)  # if asked for


@dataclass(frozen=True)
class Chunk(_Tokens):
    """The tokens of one pass, and the text that became final with them, which may be empty."""

    reply: Reply | None = None  # on the last chunk


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
