"""What generation returns: replies, their streamed chunks and their statistics."""

from copy import copy
from dataclasses import dataclass, field, fields
from typing import Literal, NamedTuple

from draftline.errors import Error, NumericError


@dataclass(frozen=True)
class Stats:
    """How a reply was made. A pass is one forward pass of the target, which verifies the drafts."""

    prompt_tokens: int
    reused_tokens: int  # prompt tokens that came from the prefix cache
    generated_tokens: int
    passes: int  # plain decoding takes one per token
    drafted: tuple[int, ...]  # by draft position, how many passes had a draft token there
    accepted: tuple[int, ...]  # by draft position, how many passes accepted it
    prefill_seconds: float
    decode_seconds: float
    draft_seconds: float = 0.0  # part of decode_seconds
    verify_seconds: float = 0.0  # part of decode_seconds
    lookup_passes: int = 0  # the passes whose drafts were an n-gram match
    reasoning_tokens: int = 0  # the generated tokens that were thinking, with its marks

    @property
    def acceptance_length(self) -> float:
        """Tokens committed per pass."""
        return _ratio(self.generated_tokens, self.passes)

    @property
    def acceptance_by_position(self) -> tuple[float, ...]:
        """The acceptance rate at each draft position."""
        return tuple(map(_ratio, self.accepted, self.drafted))

    @property
    def tokens_per_second(self) -> float:
        """The speed of decoding, without the prefill."""
        return _ratio(self.generated_tokens, self.decode_seconds)


@dataclass(frozen=True)
class Cycle:
    """One speculative step, in a trace."""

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
    alternatives: tuple[tuple[int, float], ...]  # the top (token, logprob) pairs, best first


class Text(NamedTuple):
    """A reply's text, or a piece of it, and its split into thinking and answer."""

    whole: str = ""
    reasoning: str = ""
    content: str = ""


@dataclass(frozen=True, repr=False)
class _Output:
    tokens: list[int]
    _text: Text | Error = field(repr=False)  # an error is raised when the text is read
    logprobs: list[Logprob] | None = field(default=None, kw_only=True)  # by token, if asked for

    @property
    def text(self) -> str:
        """All the text, with any thinking and its marks."""
        return self._read().whole

    @property
    def reasoning(self) -> str:
        """A chat reply's thinking, without its marks."""
        return self._read().reasoning

    @property
    def content(self) -> str:
        """The answer, which follows any thinking."""
        return self._read().content

    @property
    def error(self) -> NumericError | None:
        """Why a request in a batch failed. Reading its text raises this."""
        return self._text if isinstance(self._text, NumericError) else None

    def _read(self) -> Text:
        if isinstance(self._text, Error):
            raise copy(self._text)  # the stored one would gather every caller's traceback
        return self._text

    def __repr__(self) -> str:
        text = self._text if isinstance(self._text, Error) else self._text.whole
        rest = (f"{each.name}={getattr(self, each.name)!r}" for each in fields(self) if each.repr)
        return f"{type(self).__name__}(text={text!r}, {', '.join(rest)})"


@dataclass(frozen=True, repr=False)
class Reply(_Output):
    """`tokens` end with the end token or the stop string, if there is one. `text` has neither."""

    finish_reason: Literal["stop", "length", "error"]
    seed: int  # repeats this reply
    stats: Stats
    trace: list[Cycle] | None = field(default=None, repr=False)  # if asked for

    @property
    def message(self) -> dict[str, str]:
        """The assistant's turn, to append to the messages of a chat."""
        reasoning = {"reasoning_content": self.reasoning} if self.reasoning else {}
        return {"role": "assistant", "content": self.content, **reasoning}


@dataclass(frozen=True, repr=False)
class Chunk(_Output):
    """The tokens of one pass, and the text that became final with them, which may be empty."""

    _text: Text | Error = field(default=Text(), repr=False)
    reply: Reply | None = None  # on the last chunk


class BatchInterrupt(KeyboardInterrupt):
    """Ctrl-C in `generate_batch`. `replies` has None for each prompt that had not finished."""

    replies: list[Reply | None]


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
