"""Acceptance and speed on real prompts."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Final, Literal

from tqdm import tqdm

from draftline.bench.peer import Peer
from draftline.model import Model
from draftline.reply import Reply, Stats
from draftline.session import Session, Stream
from draftline.text.prompts import Prompt

BUILT_IN_PROMPTS = (
    Prompt("Why is the sky blue by day and red at sunset?", "chat"),
    Prompt("Write a short email that moves Tuesday's meeting to Friday.", "chat"),
    Prompt("Write a Python function that merges two sorted lists.", "code"),
    Prompt("Write a Python class for a stack with push, pop and peek.", "code"),
    Prompt("A train covers 180 km in 2 hours. How far does it go in 5? Show each step.", "math"),
    Prompt("Pens cost $3 and books $7. What do 4 pens and 6 books cost? Show each step.", "math"),
)

WRONG: Final = "wrong"

_CPU_WARM_UP_TOKENS = 16
_TURN_SECONDS = 0.1
_WRONG_DRAFTS = 15


@dataclass(frozen=True)
class Contender:
    model: Model
    draft: bool | Literal["ngram", "wrong"]
    draft_tokens: int | None = None

    def session(self, answer: list[int]) -> Session:
        """`answer` is to hold the prompt and its plain reply, so that WRONG can avoid them."""
        if self.draft == WRONG:
            return self.model.session(None, partial(_mislead, answer), self.draft_tokens)
        return self.model.session(None, self.draft, self.draft_tokens)


@dataclass(frozen=True)
class Mode:
    tokens_per_second: float
    speed_up: float  # over plain
    peer_speed_up: float | None  # over llama.cpp's plain decoding
    acceptance_length: float
    acceptance_length_by_task: dict[str, float]
    draft_share: float  # of the time
    lookup_share: float  # of the passes
    differing_prompts: list[int]  # counted from 1: those whose tokens were not plain's


@dataclass(frozen=True)
class Decoding:
    prompts: int
    tokens: int
    temperature: float
    draft_tokens: int | None
    modes: dict[str, Mode]
    peer_tokens_per_second: float | None

    @property
    def identical(self) -> bool:
        return not any(mode.differing_prompts for mode in self.modes.values())


def encode(model: Model, prompt: Prompt) -> list[int]:
    return model.tokenizer.encode_chat(prompt.messages)


def measure_decoding(
    contenders: Mapping[str, Contender],
    peer: Peer | None,
    prompts: Sequence[Prompt],
    *,
    max_tokens: int,
    draft_tokens: int | None,
    temperature: float,
    ignore_eos: bool,
) -> Decoding:
    """Runs every mode on one prompt before the next, so that all see the same noise.

    The first is "plain".
    """
    model = contenders["plain"].model
    answer: list[int] = []

    def run(sessions: dict[str, Session], ids: list[int], seed: int, count: int) -> list[Reply]:
        options: dict[str, Any] = {
            "max_tokens": count,
            "temperature": temperature,
            "seed": seed,
            "ignore_eos": ignore_eos,
        }
        if any(each.draft == WRONG for each in contenders.values()):
            with model.session(draft=False) as session:
                answer[:] = ids + session.generate(ids, **options).tokens
        if model.device == "cuda":
            return [session.generate(ids, **options) for session in sessions.values()]
        return _take_turns([session.stream(ids, **options) for session in sessions.values()])

    @contextmanager
    def opened() -> Iterator[dict[str, Session]]:
        with ExitStack() as stack:
            yield {
                name: stack.enter_context(each.session(answer)) for name, each in contenders.items()
            }

    # This records the graphs. What its sessions learn about draft lengths is thrown away.
    warm_up = max_tokens if model.device == "cuda" else _CPU_WARM_UP_TOKENS
    with opened() as sessions:
        run(sessions, encode(model, prompts[0]), 0, warm_up)

    with opened() as sessions:
        replies: dict[str, list[Reply]] = {name: [] for name in sessions}
        peer_seconds = 0.0
        for seed, prompt in enumerate(tqdm(prompts, unit="prompt", leave=False, disable=None)):
            ids = encode(model, prompt)
            for name, reply in zip(sessions, run(sessions, ids, seed, max_tokens), strict=True):
                replies[name].append(reply)
            if peer:
                peer_seconds += peer.decode(ids, len(replies["plain"][-1].tokens))

    tokens = sum(len(reply.tokens) for reply in replies["plain"])
    peer_speed = tokens / peer_seconds if peer else None
    modes = {
        name: _summarize(own, replies["plain"], prompts, peer_speed)
        for name, own in replies.items()
    }
    return Decoding(len(prompts), tokens, temperature, draft_tokens, modes, peer_speed)


def _take_turns(streams: list[Stream]) -> list[Reply]:
    """A CPU's speed changes within a reply, so the stream that is behind runs for a moment."""
    made = dict.fromkeys(streams, 0)
    while behind := [stream for stream in streams if stream.reply is None]:
        stream, start = min(behind, key=made.__getitem__), time.perf_counter()
        for chunk in stream:
            made[stream] += len(chunk.tokens)
            if time.perf_counter() - start > _TURN_SECONDS:
                break
    return [stream.reply for stream in streams if stream.reply]


def _mislead(answer: list[int], tokens: list[int]) -> list[int]:
    return [0 if answer[len(tokens) : len(tokens) + 1] != [0] else 1] * _WRONG_DRAFTS


def _summarize(
    replies: list[Reply], plain: list[Reply], prompts: Sequence[Prompt], peer_speed: float | None
) -> Mode:
    by_task: dict[str, list[Stats]] = {}
    for prompt, reply in zip(prompts, replies, strict=True):
        if prompt.task is not None:
            by_task.setdefault(prompt.task, []).append(reply.stats)
    pairs = enumerate(zip(replies, plain, strict=True), start=1)
    speed = _speed(replies)
    stats = [reply.stats for reply in replies]
    return Mode(
        tokens_per_second=speed,
        speed_up=speed / _speed(plain),
        peer_speed_up=peer_speed and speed / peer_speed,
        acceptance_length=_acceptance(stats),
        acceptance_length_by_task={task: _acceptance(each) for task, each in by_task.items()},
        draft_share=sum(s.draft_seconds for s in stats) / sum(s.decode_seconds for s in stats),
        lookup_share=sum(s.lookup_passes for s in stats) / sum(s.passes for s in stats),
        differing_prompts=[number for number, (a, b) in pairs if a.tokens != b.tokens],
    )


def _speed(replies: list[Reply]) -> float:
    seconds = sum(reply.stats.decode_seconds for reply in replies)
    return sum(len(reply.tokens) for reply in replies) / seconds


def _acceptance(stats: list[Stats]) -> float:
    return sum(each.generated_tokens for each in stats) / sum(each.passes for each in stats)
