"""Times single forward passes and speculative steps, which depend on shapes and not on weights."""

import operator
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat
from random import Random
from statistics import median

from draftline import _core
from draftline.bench.baseline import Baseline
from draftline.bench.machine import pass_bytes
from draftline.model import Model
from draftline.options import Options
from draftline.session import Session

_WARM_UP = 2  # untimed passes before each burst: they wake the threads and capture CUDA graphs
_BURST = 5  # timed passes before the other runtime has its turn
_PREFILL_RUNS = 5
_PREFILL_SECONDS = 5.0  # no further run begins after this long


@dataclass(frozen=True)
class ForwardPass:
    rows: int  # tokens in the pass
    ms: float  # with the logits left on the device
    delivered_ms: float  # with the logits on the host
    floor_ms: float  # the memory-bandwidth bound; in an MoE, more rows touch more experts
    gb_per_second: float
    share_of_floor: float
    peer_ms: float | None  # with the logits on the host
    expert_hit_rate: float | None  # if experts are offloaded


@dataclass(frozen=True)
class SpeculativeStep:
    drafts: int
    ms: float  # with direct commit, whose cost does not depend on what is accepted
    plain_ms: float  # with no drafts
    replay_ms: float  # with replay commit and every draft accepted
    replay_tokens: int  # that such a step commits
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
    by_rows: list[ForwardPass]
    cycle: SpeculativeStep | None


def arbitrary_ids(count: int, vocabulary: int) -> list[int]:
    """Fixed ids, spread over the vocabulary."""
    return [(101 + 7919 * index) % vocabulary for index in range(count)]


def _fresh_blocks(count: int, vocabulary: int) -> Iterator[list[int]]:
    """Other tokens for every pass, so that offloaded experts miss their cache."""
    random = Random(count)
    while True:
        yield random.choices(range(vocabulary), k=count)


def step_drafts(model: Model, given: int | None) -> int:
    """The drafts in a timed step: as given, or a block drafter's whole block. Lookup has none."""
    if model.draft in ("ngram", None):
        return 0
    return model.native.max_drafts if given is None else given


def measure_steps(
    model: Model,
    baseline: Baseline | None,
    *,
    rows: Sequence[int],
    context: int,
    repeats: int,
    bandwidth: float,
    draft_tokens: int | None = None,
) -> Steps:
    """Medians over `repeats` passes after `context` tokens. `bandwidth` is in bytes a second."""
    ids = arbitrary_ids(context + max(rows), model.vocabulary)
    by_rows, cached_experts = [], model.native.offloaded.experts > 0
    with model.session(draft=False) as session:
        prefill, their_prefill = _time_prefill(session.native, baseline, ids[:context])
        session.eval(ids[context:])  # raises NumericError; the timed passes never read the logits
        for count in rows:
            block = ids[context : context + count]
            blocks = _fresh_blocks(count, model.vocabulary) if cached_experts else repeat(block)
            ours = partial(_time_passes, session.native, context, blocks)
            sides = [partial(ours, False), partial(ours, True)]
            if baseline:
                sides.append(partial(baseline.call, "steps", context, block))
            before = model.native.expert_reads()
            on_device, delivered, *theirs = alternate(sides, repeats)
            reads, misses = map(operator.sub, model.native.expert_reads(), before)
            size = pass_bytes(model, context, count)
            timed = ForwardPass(
                rows=count,
                ms=on_device * 1e3,
                delivered_ms=delivered * 1e3,
                floor_ms=size / bandwidth * 1e3,
                gb_per_second=size / on_device / 1e9,
                share_of_floor=size / bandwidth / on_device,
                peer_ms=theirs[0] * 1e3 if theirs else None,
                expert_hit_rate=1 - misses / reads if reads else None,
            )
            by_rows.append(timed)
    size = pass_bytes(model, context)
    # A step is timed by repeating it, which would find all its experts in the cache.
    drafts = 0 if cached_experts else step_drafts(model, draft_tokens)
    prompt = ids[: min(context + 1, model.context - 1)]
    return Steps(
        context=context,
        pass_bytes=size,
        bandwidth_gb_per_second=bandwidth / 1e9,
        floor_ms=size / bandwidth * 1e3,
        prefill_tokens_per_second=context / prefill,
        peer_prefill_tokens_per_second=their_prefill and context / their_prefill,
        by_rows=by_rows,
        cycle=_measure_speculation(model, prompt, drafts, repeats) if drafts else None,
    )


def alternate(sides: Sequence[Callable[[int], list[float]]], repeats: int) -> list[float]:
    """Each side's median, from bursts taken in turn so that all see the same noise."""
    samples: list[list[float]] = [[] for _ in sides]
    for done in range(0, repeats, _BURST):
        for side, seconds in zip(sides, samples, strict=True):
            seconds += side(_WARM_UP + min(_BURST, repeats - done))[_WARM_UP:]
    return [median(seconds) for seconds in samples]


def _time_prefill(
    session: _core.Session, baseline: Baseline | None, ids: list[int]
) -> tuple[float, float | None]:
    """The best of a few runs for each side, since the first also allocates the KV cache."""
    ours: list[float] = []
    theirs: list[float] = []
    while len(ours) < _PREFILL_RUNS and sum(ours) < _PREFILL_SECONDS:
        session.rewind(0)
        session.append(ids)
        start = time.perf_counter()
        while session.prefill():
            pass
        ours.append(time.perf_counter() - start)
        if baseline:
            theirs.append(baseline.call("prefill", ids))
    return min(ours), min(theirs, default=None)


def _time_passes(
    session: _core.Session, position: int, blocks: Iterator[list[int]], deliver: bool, repeats: int
) -> list[float]:
    seconds = []
    for ids in islice(blocks, repeats):
        session.rewind(position)
        start = time.perf_counter()
        session.step(ids, deliver)
        seconds.append(time.perf_counter() - start)
    return seconds


def _measure_speculation(
    model: Model, prompt: list[int], drafts: int, repeats: int
) -> SpeculativeStep:
    """Times propose, verify, accept and commit."""
    with model.session(draft=False) as session:
        right = session.generate(prompt, max_tokens=drafts + 1, ignore_eos=True).tokens
        plain, *_ = _time_step(session, prompt, 1, repeats)
    with model.session(draft_tokens=drafts) as session:
        direct, drafting, _ = _time_step(session, prompt, drafts + 1, repeats)
    # No real drafter is always right. Replay gets plain decoding's own tokens as its drafts, and is
    # charged the time that the real drafter took.
    with model.session(None, lambda _: right[:-1], drafts, "replay") as session:
        replay, _, tokens = _time_step(session, prompt, drafts + 1, repeats)
    replay += drafting
    # Replay adds to the direct step the same time for each token that it commits.
    saved = plain - (replay - direct) / tokens
    return SpeculativeStep(
        drafts=len(right) - 1,  # the end of the context may have left room for fewer
        ms=direct,
        plain_ms=plain,
        replay_ms=replay,
        replay_tokens=tokens,
        break_even=direct / plain,
        replay_break_even=direct / saved if replay < tokens * plain else None,
    )


def _time_step(
    session: Session, prompt: list[int], most: int, repeats: int
) -> tuple[float, float, int]:
    """The first step after `prompt`: its median ms, the ms of that spent drafting, its tokens."""
    seconds, drafting, running = [], [], _core.Finish.RUNNING
    for _ in range(_WARM_UP + repeats):
        options = _core.GenerationOptions(max_tokens=most, sampling=Options().sampler(0))
        generation = _core.Generation(session.native, prompt, options)
        start = time.perf_counter()
        while not (tokens := generation.take_tokens()) and generation.finish == running:
            generation.advance(0)
        seconds.append(time.perf_counter() - start - generation.stats.prefill_seconds)
        drafting.append(generation.stats.draft_seconds)
    return median(seconds[_WARM_UP:]) * 1e3, median(drafting[_WARM_UP:]) * 1e3, len(tokens)
