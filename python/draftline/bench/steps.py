"""The time of single passes. It depends on a model's shape and not on its weights."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

from draftline import _core
from draftline.bench.machine import pass_bytes
from draftline.bench.peer import Peer
from draftline.model import Model
from draftline.session import Session
from draftline.task import Options

_WARM_UP = 2  # untimed passes before each burst: they wake the threads and capture the graphs
_BURST = 5  # timed passes before the other side has its turn
# So hot that the shared noise alone decides, and the target accepts whatever was drafted.
_ALWAYS_RIGHT = Options(temperature=1e6)
_PREFILL_RUNS = 5
_PREFILL_SECONDS = 5.0  # no further run begins after this long


@dataclass(frozen=True)
class Step:
    rows: int
    ms: float  # with the logits left on the device
    delivered_ms: float  # with the logits on the host
    floor_ms: float  # more rows touch more experts
    gb_per_second: float
    share_of_floor: float
    peer_ms: float | None  # with the logits on the host


@dataclass(frozen=True)
class Cycle:
    drafts: int
    ms: float  # with direct commit, whose cost does not depend on what is accepted
    plain_ms: float  # with no drafts
    replay_ms: float  # with replay, in its best case
    replay_tokens: float  # that such a cycle commits
    break_even: float  # the acceptance length at which direct commit matches plain decoding
    replay_break_even: float | None  # None if replay never does


@dataclass(frozen=True)
class Steps:
    context: int
    pass_bytes: int
    bandwidth_gb_per_second: float
    floor_ms: float
    prefill_tokens_per_second: float
    peer_prefill_tokens_per_second: float | None
    by_rows: list[Step]
    cycle: Cycle | None


def arbitrary_ids(count: int, vocabulary: int) -> list[int]:
    """Fixed ids, spread over the vocabulary."""
    return [(101 + 7919 * index) % vocabulary for index in range(count)]


def measure_steps(
    model: Model,
    peer: Peer | None,
    *,
    rows: Sequence[int],
    context: int,
    repeats: int,
    bandwidth: float,
) -> Steps:
    """Medians over `repeats` passes after `context` tokens. `bandwidth` is in bytes a second."""
    ids = arbitrary_ids(context + max(rows), model.vocabulary)
    by_rows = []
    with model.session(draft=False) as session:
        prefill, peer_prefill = _time_prefill(session.native, peer, ids[:context])
        for count in rows:
            block = ids[context : context + count]
            sides = [
                partial(_time_steps, session.native, context, block, deliver)
                for deliver in (False, True)
            ]
            if peer:
                sides.append(partial(peer.steps, context, block))
            kept, delivered, *theirs = _alternate(sides, repeats)
            size = pass_bytes(model, context, count)
            step = Step(
                rows=count,
                ms=kept * 1e3,
                delivered_ms=delivered * 1e3,
                floor_ms=size / bandwidth * 1e3,
                gb_per_second=size / kept / 1e9,
                share_of_floor=size / bandwidth / kept,
                peer_ms=theirs[0] * 1e3 if theirs else None,
            )
            by_rows.append(step)
    size = pass_bytes(model, context)
    return Steps(
        context=context,
        pass_bytes=size,
        bandwidth_gb_per_second=bandwidth / 1e9,
        floor_ms=size / bandwidth * 1e3,
        prefill_tokens_per_second=context / prefill,
        peer_prefill_tokens_per_second=peer_prefill and context / peer_prefill,
        by_rows=by_rows,
        cycle=_measure_cycle(model, ids[: context + 1], repeats),
    )


def _alternate(sides: Sequence[Callable[[int], list[float]]], repeats: int) -> list[float]:
    """Each side's median, from bursts taken in turn so that all see the same noise."""
    samples: list[list[float]] = [[] for _ in sides]
    for done in range(0, repeats, _BURST):
        for side, seconds in zip(sides, samples, strict=True):
            seconds += side(_WARM_UP + min(_BURST, repeats - done))[_WARM_UP:]
    return [median(seconds) for seconds in samples]


def _time_prefill(
    session: _core.Session, peer: Peer | None, ids: list[int]
) -> tuple[float, float | None]:
    """The best of a few runs for each side, since the first also allocates the cache."""
    ours: list[float] = []
    theirs: list[float] = []
    while len(ours) < _PREFILL_RUNS and sum(ours) < _PREFILL_SECONDS:
        session.rewind(0)
        session.append(ids)
        start = time.perf_counter()
        while session.prefill():
            pass
        ours.append(time.perf_counter() - start)
        if peer:
            theirs.append(peer.prefill(ids))
    return min(ours), min(theirs, default=None)


def _time_steps(
    session: _core.Session, position: int, ids: list[int], deliver: bool, repeats: int
) -> list[float]:
    seconds = []
    for _ in range(repeats):
        session.rewind(position)
        start = time.perf_counter()
        session.step(ids, deliver)
        seconds.append(time.perf_counter() - start)
    return seconds


def _measure_cycle(model: Model, prompt: list[int], repeats: int) -> Cycle | None:
    """Draft, verify, accept and commit, with a whole block of drafts."""
    drafts = model.native.max_drafts
    if drafts == 0:
        return None
    with model.session(draft_tokens=drafts) as session:
        session.native.append(prompt)
        while session.native.prefill():
            pass
        seconds = []
        for _ in range(_WARM_UP + repeats):
            generation = _core.Generation(
                session.native, prompt, drafts + 1, Options().sampling(0), []
            )
            start = time.perf_counter()
            generation.advance(0)
            seconds.append(time.perf_counter() - start)
    direct = median(seconds[_WARM_UP:]) * 1e3
    plain, _ = _time_reply(model.session(draft=False), prompt, Options(), 1, repeats)
    replaying = model.session(draft_tokens=drafts, commit="replay")
    replay, tokens = _time_reply(replaying, prompt, _ALWAYS_RIGHT, drafts + 1, repeats)
    # Replay adds to the direct cycle the same time for each token that it commits.
    saved = plain - (replay - direct) / tokens
    return Cycle(
        drafts=sum(generation.stats.drafted),  # the end of the context may have left room for fewer
        ms=direct,
        plain_ms=plain,
        replay_ms=replay,
        replay_tokens=tokens,
        break_even=direct / plain,
        replay_break_even=direct / saved if replay < tokens * plain else None,
    )


def _time_reply(
    session: Session, prompt: list[int], options: Options, most: int, repeats: int
) -> tuple[float, float]:
    """The median milliseconds and tokens of a reply's cycles, which commit up to `most` each."""
    with session:
        room = most * (_WARM_UP + repeats)
        prompt = prompt[: max(1, session.context - room)]
        generation = _core.Generation(session.native, prompt, room, options.sampling(0), [])
        seconds: list[float] = []
        tokens: list[int] = []
        while len(seconds) < _WARM_UP + repeats and len(session.tokens) < session.context:
            before, start = len(session.tokens), time.perf_counter()
            generation.advance(0)
            elapsed = time.perf_counter() - start
            if committed := len(session.tokens) - before:  # or else it was part of the prefill
                seconds.append(elapsed)
                tokens.append(committed)
    return median(seconds[-repeats:]) * 1e3, median(tokens[-repeats:])
