"""Acceptance and speed on real prompts."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from draftline.bench.peer import Peer
from draftline.files.prompts import Prompt
from draftline.model import Model
from draftline.reply import Reply, Stats

BUILT_IN_PROMPTS = (
    Prompt("Why is the sky blue by day and red at sunset?", "chat"),
    Prompt("Write a short email that moves Tuesday's meeting to Friday.", "chat"),
    Prompt("Write a Python function that merges two sorted lists.", "code"),
    Prompt("Write a Python class for a stack with push, pop and peek.", "code"),
    Prompt("A train covers 180 km in 2 hours. How far does it go in 5? Show each step.", "math"),
    Prompt("Pens cost $3 and books $7. What do 4 pens and 6 books cost? Show each step.", "math"),
)

_WARM_UP_TOKENS = 16


@dataclass(frozen=True)
class Mode:
    tokens_per_second: float
    speed_up: float  # over plain
    peer_speed_up: float | None  # over llama.cpp's plain decoding
    acceptance_length: float
    acceptance_length_by_task: dict[str, float]
    differing_prompts: list[int]  # counted from 1: those whose tokens were not plain's


@dataclass(frozen=True)
class Decoding:
    prompts: int
    tokens: int
    temperature: float
    draft_tokens: int | None
    modes: dict[str, Mode]  # "plain", "ngram" and "drafter"
    peer_tokens_per_second: float | None

    @property
    def identical(self) -> bool:
        return not any(mode.differing_prompts for mode in self.modes.values())


def encode(model: Model, prompt: Prompt) -> list[int]:
    return model.tokenizer.encode_chat([{"role": "user", "content": prompt.text}])


def measure_decoding(
    model: Model,
    peer: Peer | None,
    prompts: Sequence[Prompt],
    *,
    max_tokens: int,
    draft_tokens: int | None,
    temperature: float,
) -> Decoding:
    """Runs every mode on one prompt before the next, so that all see the same noise."""
    with ExitStack() as stack:
        sessions = {"plain": model.session(draft=False)}
        if model.draft is not None:
            sessions["ngram"] = model.session(draft="ngram", draft_tokens=draft_tokens)
        if isinstance(model.draft, Path):
            sessions["drafter"] = model.session(draft_tokens=draft_tokens)
        for session in sessions.values():
            stack.enter_context(session)
            session.generate(encode(model, prompts[0]), max_tokens=_WARM_UP_TOKENS)

        replies: dict[str, list[Reply]] = {name: [] for name in sessions}
        peer_seconds = 0.0
        for seed, prompt in enumerate(tqdm(prompts, unit="prompt", leave=False, disable=None)):
            ids = encode(model, prompt)
            for name, session in sessions.items():
                replies[name].append(
                    session.generate(ids, max_tokens=max_tokens, temperature=temperature, seed=seed)
                )
            if peer:
                peer_seconds += peer.decode(ids, len(replies["plain"][-1].tokens))

    tokens = sum(len(reply.tokens) for reply in replies["plain"])
    peer_speed = tokens / peer_seconds if peer else None
    modes = {
        name: _summarize(own, replies["plain"], prompts, peer_speed)
        for name, own in replies.items()
    }
    return Decoding(len(prompts), tokens, temperature, draft_tokens, modes, peer_speed)


def _summarize(
    replies: list[Reply], plain: list[Reply], prompts: Sequence[Prompt], peer_speed: float | None
) -> Mode:
    by_task: dict[str, list[Stats]] = {}
    for prompt, reply in zip(prompts, replies, strict=True):
        if prompt.task is not None:
            by_task.setdefault(prompt.task, []).append(reply.stats)
    pairs = enumerate(zip(replies, plain, strict=True), start=1)
    speed = _speed(replies)
    return Mode(
        tokens_per_second=speed,
        speed_up=speed / _speed(plain),
        peer_speed_up=peer_speed and speed / peer_speed,
        acceptance_length=_acceptance([reply.stats for reply in replies]),
        acceptance_length_by_task={task: _acceptance(each) for task, each in by_task.items()},
        differing_prompts=[number for number, (a, b) in pairs if a.tokens != b.tokens],
    )


def _speed(replies: list[Reply]) -> float:
    seconds = sum(reply.stats.decode_seconds for reply in replies)
    return sum(len(reply.tokens) for reply in replies) / seconds


def _acceptance(stats: list[Stats]) -> float:
    return sum(each.generated_tokens for each in stats) / sum(each.passes for each in stats)
