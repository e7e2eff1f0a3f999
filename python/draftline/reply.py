"""What generation returns: replies, their streamed chunks and their statistics."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, fields
from itertools import chain
from typing import Any, Literal, NamedTuple

from draftline.errors import ConstraintError, DeviceError, Error, NumericError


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
    source: Literal["drafter", "ngram", "function", "forced"] | None  # None if it had no drafts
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


@dataclass(frozen=True)
class ToolCall:
    id: str  # for the `tool_call_id` of the message that holds its result
    name: str
    arguments: dict[str, Any]
    arguments_json: str = field(repr=False)  # the same, as it was streamed


@dataclass(frozen=True)
class ToolCallDelta:
    """A streamed piece of a tool call. Only a call's first piece has its `id` and `name`."""

    index: int  # of the call in its reply
    id: str | None
    name: str | None
    arguments: str  # a piece of JSON text


class Text(NamedTuple):
    """A reply's text, or a piece of it, and its split into thinking and answer."""

    whole: str = ""
    reasoning: str = ""
    content: str = ""

    @staticmethod
    def join(pieces: "Iterable[Text]") -> "Text":
        return Text(*map("".join, zip(*pieces, strict=True)))


@dataclass(frozen=True, repr=False)
class _Output:
    tokens: list[int]
    _text: Text | Error = field(repr=False)  # an error is raised when the text is read
    logprobs: list[Logprob] | None = field(default=None, kw_only=True)  # by token, if asked for

    @property
    def text(self) -> str:
        """All the text, with any thinking, tool calls and their marks."""
        return self._read().whole

    @property
    def reasoning(self) -> str:
        """A chat reply's thinking, without its marks."""
        return self._read().reasoning

    @property
    def content(self) -> str:
        """The answer, which follows any thinking and precedes any tool calls."""
        return self._read().content

    @property
    def error(self) -> NumericError | ConstraintError | DeviceError | None:
        """Why a request in a batch failed. Reading its text raises this."""
        text = self._text
        return text if isinstance(text, NumericError | ConstraintError | DeviceError) else None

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

    finish_reason: Literal["stop", "tool_calls", "length", "error"]
    seed: int  # repeats this reply
    stats: Stats
    trace: list[Cycle] | None = field(default=None, repr=False)  # if asked for
    tool_calls: list[ToolCall] = field(default_factory=list, kw_only=True)  # the complete ones
    stop_string: str | None = field(default=None, kw_only=True, repr=False)  # that ended it
    fingerprint: str = field(default="", kw_only=True, repr=False)  # the model's
    # If asked for, one for each token of the prompt but the first.
    prompt_logprobs: list[Logprob] | None = field(default=None, kw_only=True, repr=False)

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the messages of a chat."""
        calls = [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.name, "arguments": c.arguments_json},
            }
            for c in self.tool_calls
        ]
        parts = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {
            k: v for k, v in parts.items() if v
        }


@dataclass(frozen=True, repr=False)
class Chunk(_Output):
    """The tokens of one pass, and the text that became final with them, which may be empty."""

    _text: Text | Error = field(default=Text(), repr=False)
    reply: Reply | None = None  # on the last chunk
    tool_call_deltas: tuple[ToolCallDelta, ...] = field(default=(), kw_only=True)

    @staticmethod
    def join(chunks: "Sequence[Chunk]") -> "Chunk":
        """Consecutive chunks of one reply, as one. An error in place of any text prevails."""
        errors = [chunk._text for chunk in chunks if isinstance(chunk._text, Error)]
        scored = [chunk.logprobs for chunk in chunks if chunk.logprobs is not None]
        return Chunk(
            [token for chunk in chunks for token in chunk.tokens],
            errors[-1] if errors else Text.join(chunk._read() for chunk in chunks),
            chunks[-1].reply,
            logprobs=list(chain(*scored)) if scored else None,
            tool_call_deltas=tuple(chain(*(chunk.tool_call_deltas for chunk in chunks))),
        )


class BatchInterrupt(KeyboardInterrupt):
    """Ctrl-C in `generate_batch`. `replies` has None for each prompt that had not finished."""

    replies: list[Reply | None]


def _ratio(amount: float, per: float) -> float:
    return amount / per if per else 0.0
