"""Formats the benchmark's results as lines of text."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence

from draftline.bench.concurrency import Load
from draftline.bench.decoding import Decoding
from draftline.bench.options import OptionStep
from draftline.bench.steps import Steps

Column = Sequence[str | None]


def verdict_lines(steps: Steps | None, decoding: Decoding | None) -> Iterator[str]:
    """Whether this model is faster here than in llama.cpp, in the way that `run` would decode."""
    if decoding:
        name = next(name for name in ("drafter", "ngram", "plain") if name in decoding.modes)
        mode = decoding.modes[name]
        ratios = [f"{mode.peer_speed_up:.2f}x plain llama.cpp"] if mode.peer_speed_up else []
        if speeds := [server.tokens_per_second for server in decoding.peer_servers]:
            fastest = "the fastest " if speeds[1:] else ""
            ratios.append(f"{mode.tokens_per_second / max(speeds):.2f}x {fastest}llama-server")
        if name != "plain":
            tokens = "OTHER tokens" if mode.differing_prompts else "the same tokens"
            ratios.append(f"{mode.speed_up:.2f}x without drafts, with {tokens}")
        yield "; ".join([f"Replies: {mode.tokens_per_second:,.1f} tokens/s", *ratios])
    elif steps:
        first = steps.by_rows[0]
        beside = _cell(first.peer_ms and first.peer_ms / first.delivered_ms, "; {:.2f}x llama.cpp")
        yield f"A step:  {first.delivered_ms:.2f} ms for {_count(first.rows, 'row')}{beside or ''}"
    if steps:
        ours, theirs = steps.prefill_tokens_per_second, steps.peer_prefill_tokens_per_second
        beside = _cell(theirs and ours / theirs, "; {:.2f}x llama.cpp")
        yield f"Prompts: {ours:,.0f} tokens/s{beside or ''}"


def build_caveat(device: str, builds: Iterable[str]) -> Iterator[str]:
    """Some packagers build llama.cpp for the oldest processors."""
    if device.startswith("cpu (avx") and any("CPU:" in b and "AVX2" not in b for b in builds):
        yield "Caution: that llama.cpp was built without AVX2; a native build is much faster"


def steps_lines(steps: Steps) -> Iterator[str]:
    yield (
        f"After {steps.context} tokens a pass reads {steps.pass_bytes / 1e6:,.1f} MB: "
        f"a floor of {steps.floor_ms:.2f} ms at {steps.bandwidth_gb_per_second:,.1f} GB/s"
    )
    rows = steps.by_rows
    grows = any(step.floor_ms != steps.floor_ms for step in rows)
    yield from _table(
        {
            "rows": [str(step.rows) for step in rows],
            "ms": [f"{step.ms:.2f}" for step in rows],
            "floor ms": [f"{step.floor_ms:.2f}" if grows else None for step in rows],
            "GB/s": [f"{step.gb_per_second:,.1f}" for step in rows],
            "of floor": [f"{step.share_of_floor:.0%}" for step in rows],
            "expert hits": [_cell(step.expert_hit_rate, "{:.0%}") for step in rows],
            "delivered ms": [f"{step.delivered_ms:.2f}" for step in rows],
            "llama.cpp ms": [_cell(step.peer_ms, "{:.2f}") for step in rows],
            "vs llama.cpp": [
                _cell(step.peer_ms and step.peer_ms / step.delivered_ms, "{:.2f}x") for step in rows
            ],
        }
    )
    ours, theirs = steps.prefill_tokens_per_second, steps.peer_prefill_tokens_per_second
    beside = "" if theirs is None else f" (llama.cpp {theirs:,.0f}, {ours / theirs:.2f}x)"
    yield f"Prefill: {ours:,.0f} tokens/s{beside}"
    if cycle := steps.cycle:
        yield f"Speculative step with {cycle.drafts} drafts: {cycle.ms:.2f} ms"
        even = f"breaks even at {cycle.break_even:.2f} tokens a pass"
        yield f"  against {cycle.plain_ms:.2f} ms with no drafts, it {even}"
        even = _cell(cycle.replay_break_even, "breaks even at {:.2f}") or "never breaks even"
        kept = f"{cycle.replay_ms:.2f} ms for {cycle.replay_tokens:g} tokens"
        yield f"  with replay: {kept}; it {even}"


def options_lines(steps: Sequence[OptionStep]) -> Iterator[str]:
    def extra(ms: float | None, greedy: float | None) -> str | None:
        return _cell(ms and greedy and ms / greedy - 1, "{:+.1%}")

    table = _table(
        {
            "plain ms": [f"{step.plain_ms:.3f}" for step in steps],
            "extra": [extra(step.plain_ms, steps[0].plain_ms) for step in steps],
            "drafted ms": [_cell(step.drafted_ms, "{:.3f}") for step in steps],
            "extra ": [extra(step.drafted_ms, steps[0].drafted_ms) for step in steps],
        }
    )
    labels = (
        " ".join(f"{name}={json.dumps(value):.24}" for name, value in step.options.items())
        for step in steps
    )
    for row, label in zip(table, ["options", *labels], strict=True):
        yield f"{row}  {label or 'greedy'}"


def decoding_lines(decoding: Decoding) -> Iterator[str]:
    length = "adaptive" if decoding.draft_tokens is None else decoding.draft_tokens
    yield (
        f"{_count(decoding.prompts, 'prompt')}, {decoding.tokens} tokens, "
        f"temperature {decoding.temperature:g}, draft length {length}"
    )
    modes = decoding.modes.values()
    columns: dict[str, Column] = {
        "mode": list(decoding.modes),
        "tokens/s": [f"{mode.tokens_per_second:,.1f}" for mode in modes],
        "vs plain": [f"{mode.speed_up:.3f}x" for mode in modes],
        "vs llama.cpp": [_cell(mode.peer_speed_up, "{:.2f}x") for mode in modes],
        "drafting": [f"{mode.draft_share:.0%}" for mode in modes],
        "lookups": [f"{mode.lookup_share:.0%}" for mode in modes],
        "tokens/pass": [f"{mode.acceptance_length:.2f}" for mode in modes],
    }
    for task in decoding.modes["plain"].acceptance_length_by_task:
        columns[f"({task})"] = [f"{mode.acceptance_length_by_task[task]:.2f}" for mode in modes]
    yield from _table(columns)
    if decoding.peer_tokens_per_second is not None:
        yield f"llama.cpp, plain: {decoding.peer_tokens_per_second:,.1f} tokens/s"
    for server in decoding.peer_servers:
        facts = [f"{server.tokens_per_second:,.1f} tokens/s"]
        if server.drafted:
            facts.append(f"{server.accepted} of {server.drafted} drafts accepted")
        if server.differing_prompts:
            facts.append(f"other tokens than the first on prompts {server.differing_prompts}")
        yield f"{server.command}: {', '.join(facts)}"
        yield f"  it is {server.build}"
    for name, mode in decoding.modes.items():
        if mode.differing_prompts:
            yield f"MISMATCH: {name} differs from plain on prompts {mode.differing_prompts}"
    if decoding.identical and len(modes) > 1:
        yield "Every mode gave the same tokens."


def concurrency_lines(loads: Sequence[Load]) -> Iterator[str]:
    plain = {load.concurrency: load.tokens_per_second for load in loads if load.mode == "plain"}
    yield from _table(
        {
            "at once": [str(load.concurrency) for load in loads],
            "mode": [load.mode for load in loads],
            "requests": [str(load.requests) for load in loads],
            "tokens/s": [f"{load.tokens_per_second:,.1f}" for load in loads],
            "vs plain": [
                f"{load.tokens_per_second / plain[load.concurrency]:.2f}x" for load in loads
            ],
            "tokens/pass": [f"{load.acceptance_length:.2f}" for load in loads],
            "first token ms": [f"{load.median_first_token_ms:,.1f}" for load in loads],
            "reply ms": [f"{load.median_reply_ms:,.1f}" for load in loads],
            "p95 reply ms": [f"{load.p95_reply_ms:,.1f}" for load in loads],
        }
    )
    for load in loads:
        if load.differing_prompts:
            yield (
                f"MISMATCH: {load.mode}, {load.concurrency} at once, differs from solo plain "
                f"decoding on prompts {load.differing_prompts}"
            )
    if not any(load.differing_prompts for load in loads):
        yield "Every reply had the tokens of solo plain decoding."


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _cell(value: float | None, form: str) -> str | None:
    return None if value is None else form.format(value)


def _table(columns: Mapping[str, Column]) -> Iterator[str]:
    """Leaves out the columns that were not measured."""
    shown = [[title, *map(str, cells)] for title, cells in columns.items() if None not in cells]
    widths = [max(map(len, column)) for column in shown]
    for row in zip(*shown, strict=True):
        yield "".join(cell.rjust(width + 2) for cell, width in zip(row, widths, strict=True))
