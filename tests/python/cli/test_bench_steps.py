"""What `draftline bench` says of an MoE model's floor, of both commit modes and of options."""

import json

import pytest

from draftline import DraftOptions, Session, Tokenizer
from draftline.bench.options import USUAL_OPTIONS, USUAL_SCHEMA
from draftline.bench.report import steps_lines
from draftline.bench.steps import measure_steps
from draftline.synth import tiny_vocabulary
from support import models


def test_the_plot_has_a_floor_for_each_row_count(load, tiny, tmp_path, monkeypatch):
    from draftline.bench import plot

    model, figures = load(tiny("mixtral")), []
    steps = measure_steps(model, None, rows=[1, 8], context=8, repeats=1, bandwidth=1e9)
    monkeypatch.setattr(plot.Figure, "savefig", lambda figure, _: figures.append(figure))
    plot.plot_steps(steps, "", tmp_path / "p.svg")
    (floor,) = (line for line in figures[0].axes[0].lines if line.get_label() == "memory floor")
    assert list(floor.get_ydata()) == [step.floor_ms for step in steps.by_rows]


def test_the_floor_counts_the_experts_touched_and_replay_runs_at_its_best(load, tiny):
    model = load(tiny("deepseek4"), tiny("deepseek4-dspark"))
    steps = measure_steps(model, None, rows=[1, 2, 64], context=40, repeats=2, bandwidth=1e3)
    tensors = models.stored_tensors(tiny("deepseek4"))
    routed = sum(each.nbytes for name, each in tensors.items() if "_exps" in name)
    one, two, many = (step.floor_ms for step in steps.by_rows)  # at a byte a millisecond
    assert one == pytest.approx(steps.pass_bytes)
    # A row uses 3 of 7 experts.
    assert two - one == pytest.approx(routed * 4 / 7 * 3 / 7, abs=2)
    assert many - one == pytest.approx(routed * 4 / 7, abs=2)

    cycle = steps.cycle
    assert (cycle.drafts, cycle.replay_tokens) == (5, 6)
    assert cycle.break_even == cycle.ms / cycle.plain_ms
    text = "\n".join(steps_lines(steps))
    assert "floor ms" in text
    assert f"with replay: {cycle.replay_ms:.2f} ms for 6 tokens" in text


@pytest.mark.parametrize("target", ["qwen3", "qwen35"])
def test_replay_accepts_every_draft_even_if_the_drafter_has_a_shortlist(
    load, tiny, tmp_path, target
):
    drafter = models.rewrite(
        tiny("dflash"), tmp_path / "d.gguf", {"draftline.shortlist": list(range(32))}
    )
    model = load(tiny(target), drafter, draft_options=DraftOptions(shortlist=True))
    step = measure_steps(model, None, rows=[1], context=8, repeats=1, bandwidth=1e9).cycle
    assert (step.drafts, step.replay_tokens) == (15, 16)


def test_a_speculative_step_at_the_end_of_the_context_has_fewer_drafts(load, tiny, tmp_path):
    short = models.rewrite(tiny(), tmp_path / "m.gguf", {"qwen3.context_length": 24})
    model = load(short, tiny("dflash"))
    for context, drafts in ((16, 6), (23, 0)):
        step = measure_steps(model, None, rows=[1], context=context, repeats=1, bandwidth=1).cycle
        assert (step.drafts, step.replay_tokens) == (drafts, drafts + 1)


def test_each_timed_step_runs_under_its_options(cli, tiny, monkeypatch):
    stream, seen = Session.stream, []

    def spy(self, prompt, **options):
        seen.append((options.get("top_p"), "json_schema" in options, options["ignore_eos"]))
        return stream(self, prompt, **options)

    monkeypatch.setattr(Session, "stream", spy)
    quick = ("--no-prompts", "--no-peer", "--rows=1", "--context=8", "--repeats=2", "--bandwidth=1")
    status, out, _ = cli("bench", tiny(), *quick, "-d", tiny("dflash"), "--json", "--options")
    steps = json.loads(out)["options"]
    assert status == 0 and [step["options"] for step in steps] == [{}, *USUAL_OPTIONS, USUAL_SCHEMA]
    assert all(step["plain_ms"] > 0 and step["drafted_ms"] > 0 for step in steps)
    assert set(seen) == {(None, False, True), (0.95, False, True), (None, True, False)}
    out = cli("bench", tiny(), *quick, "--options", '{"top_k": 3, "temperature": 1}')[1]
    assert "+0.0%  greedy\n" in out and "%  top_k=3 temperature=1\n" in out


def test_a_full_size_shape_can_have_a_tokenizer_for_timing_schemas():
    tokenizer = Tokenizer(tiny_vocabulary.metadata(20000), name="made up")
    assert len(tokenizer) == 20000 and len(tokenizer.encode(" tane")) == 1


@pytest.mark.parametrize("drafter", [("dflash",), ("qwen3", "Q4_0")])
def test_draft_tokens_sets_the_timed_steps_length(cli, tiny, drafter):
    quick = ("--no-prompts", "--no-peer", "--rows=1", "--context=8", "--repeats=1", "--bandwidth=1")
    out = cli("bench", tiny(), *quick, "-d", tiny(*drafter), "--draft-tokens=3", "--json")[1]
    step = json.loads(out)["steps"]["cycle"]
    assert (step["drafts"], step["replay_tokens"]) == (3, 4)
