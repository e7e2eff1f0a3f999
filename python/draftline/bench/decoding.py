"""Measures acceptance length and decoding speed on prompts, one request at a time."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Final, Literal

from tqdm import tqdm

from draftline.bench.baseline import Baseline
from draftline.bench.llama_server import LlamaServer, ServerReply
from draftline.model import Model
from draftline.options import Options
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
CPU_WARM_UP_TOKENS = 16
_TURN_SECONDS = 0.1
_WRONG_DRAFTS = 15


@dataclass(frozen=True)
class Setup:
    """One way of decoding."""

    model: Model
    draft: bool | Literal["ngram", "wrong"]
    draft_tokens: int | None = None

    def session(self, answer: list[int]) -> Session:
        """`answer` is to hold the prompt and its plain reply, which WRONG's drafts avoid."""
        if self.draft == WRONG:
            return self.model.session(None, partial(_wrong_drafts, answer), self.draft_tokens)
        return self.model.session(None, self.draft, self.draft_tokens)


@dataclass(frozen=True)
class Mode:
    tokens_per_second: float
    speed_up: float  # over plain decoding
    peer_speed_up: float | None  # over llama.cpp's plain decoding
    acceptance_length: float
    acceptance_length_by_task: dict[str, float]
    draft_share: float  # of the time
    lookup_share: float  # of the passes
    differing_prompts: list[int]  # counted from 1: those whose tokens were not plain's


@dataclass(frozen=True)
class ServerMode:
    command: str
    build: str
    tokens_per_second: float
    drafted: int
    accepted: int
    differing_prompts: list[int]  # counted from 1: those whose tokens were not the first server's


@dataclass(frozen=True)
class Decoding:
    prompts: int
    tokens: int
    temperature: float
    draft_tokens: int | None
    modes: dict[str, Mode]
    peer_tokens_per_second: float | None
    identical: bool  # whether every mode gave the tokens of plain decoding
    peer_servers: list[ServerMode]


def measure_decoding(
    setups: Mapping[str, Setup],
    prompts: Sequence[Prompt],
    options: Options,
    draft_tokens: int | None,
    servers: Sequence[LlamaServer],
    baseline: Baseline | None,
) -> Decoding:
    """Runs every setup on one prompt before the next, so that all see the same noise."""
    model = setups["plain"].model
    answer: list[int] = []

    def run(chosen: Sequence[Prompt], options: Options) -> Iterator[list[Reply]]:
        """For each prompt, every setup's reply. Sessions learn draft lengths, so they are new."""
        with ExitStack() as stack:
            sessions = [stack.enter_context(setup.session(answer)) for setup in setups.values()]
            for seed, prompt in enumerate(tqdm(chosen, unit="prompt", leave=False, disable=None)):
                ids = model.tokenizer.encode_chat(prompt.messages)
                keywords = vars(replace(options, seed=seed))
                if any(setup.draft == WRONG for setup in setups.values()):
                    with model.session(draft=False) as session:
                        answer[:] = ids + session.generate(ids, **keywords).tokens
                if model.device == "cuda":
                    yield [session.generate(ids, **keywords) for session in sessions]
                else:
                    yield _take_turns([session.stream(ids, **keywords) for session in sessions])

    # On CUDA the warm-up is a whole reply, so that it captures every CUDA graph.
    brief = replace(options, max_tokens=CPU_WARM_UP_TOKENS)
    list(run(prompts[:1], options if model.device == "cuda" else brief))
    for server in servers:  # on other text, since it may draft from its past replies
        server.decode(model.tokenizer.encode_prompt("Warm up."), replace(brief, seed=0))

    by_prompt, served, baseline_seconds = [], [], 0.0
    for seed, (replies, prompt) in enumerate(zip(run(prompts, options), prompts, strict=True)):
        by_prompt.append(replies)
        ids = model.tokenizer.encode_chat(prompt.messages)
        if baseline:
            baseline_seconds += baseline.call("decode", ids, len(replies[0].tokens))
        served.append([server.decode(ids, replace(options, seed=seed)) for server in servers])

    by_setup = {name: [each[at] for each in by_prompt] for at, name in enumerate(setups)}
    tokens = sum(len(reply.tokens) for reply in by_setup["plain"])
    speed = tokens / baseline_seconds if baseline else None
    modes = {name: _summarize(by_setup[name], by_setup["plain"], prompts, speed) for name in setups}
    same = not any(mode.differing_prompts for mode in modes.values())
    theirs = [_summarize_server(server, at, served) for at, server in enumerate(servers)]
    temperature = options.temperature or 0.0
    return Decoding(len(prompts), tokens, temperature, draft_tokens, modes, speed, same, theirs)


def _take_turns(streams: list[Stream]) -> list[Reply]:
    """Interleaves the streams, since a CPU's speed drifts even within one reply."""
    made = dict.fromkeys(streams, 0)
    while behind := [stream for stream in streams if stream.reply is None]:
        stream, start = min(behind, key=made.__getitem__), time.perf_counter()
        for chunk in stream:
            made[stream] += len(chunk.tokens)
            if time.perf_counter() - start > _TURN_SECONDS:
                break
    return [stream.reply for stream in streams if stream.reply]


def _wrong_drafts(answer: list[int], tokens: list[int]) -> list[int]:
    return [0 if answer[len(tokens) : len(tokens) + 1] != [0] else 1] * _WRONG_DRAFTS


def _summarize(
    replies: list[Reply],
    plain: list[Reply],
    prompts: Sequence[Prompt],
    baseline_speed: float | None,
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
        peer_speed_up=baseline_speed and speed / baseline_speed,
        acceptance_length=_acceptance(stats),
        acceptance_length_by_task={task: _acceptance(each) for task, each in by_task.items()},
        draft_share=sum(s.draft_seconds for s in stats) / sum(s.decode_seconds for s in stats),
        lookup_share=sum(s.lookup_passes for s in stats) / sum(s.passes for s in stats),
        differing_prompts=[number for number, (a, b) in pairs if a.tokens != b.tokens],
    )


def _summarize_server(server: LlamaServer, at: int, served: list[list[ServerReply]]) -> ServerMode:
    """`served` is [prompt][server]."""
    replies = [each[at] for each in served]
    differ = (each[at].tokens != each[0].tokens for each in served)
    return ServerMode(
        command=server.command,
        build=server.build,
        tokens_per_second=sum(len(r.tokens) for r in replies) / sum(r.seconds for r in replies),
        drafted=sum(reply.drafted for reply in replies),
        accepted=sum(reply.accepted for reply in replies),
        differing_prompts=[number for number, differs in enumerate(differ, start=1) if differs],
    )


def _speed(replies: list[Reply]) -> float:
    seconds = sum(reply.stats.decode_seconds for reply in replies)
    return sum(len(reply.tokens) for reply in replies) / seconds


def _acceptance(stats: list[Stats]) -> float:
    return sum(each.generated_tokens for each in stats) / sum(each.passes for each in stats)
