"""Long texts and odd files cost a request no more than it needs, and others nothing."""

import pytest

from draftline import FormatError, UnsupportedError
from draftline.synth.shapes import SHAPES
from support import models

HOT = {"temperature": 4.0, "seed": 5, "ignore_eos": True}


def test_a_drafting_model_that_is_behind_reads_a_chunk_a_step(load, tiny):
    session, text = load(tiny(), tiny()).session(draft_tokens=3), models.random_ids(1800)
    session.eval(text)
    stream = session.stream([*text, 1], max_tokens=4, **HOT)
    generation, sizes = session._generation, []
    while not generation.advance(0).tokens:
        sizes.append(session.native.draft_cache_bytes)
    stream.close()
    assert [size / sizes[0] for size in sizes] == [1, 2]
    assert len(session.tokens) == 1805, "its drafts, being the target's own, are accepted"


def test_a_drafting_model_may_run_past_its_own_context(load, tiny, tmp_path):
    short = models.rewrite(
        tiny("deepseek4"), tmp_path / "short.gguf", {"deepseek4.context_length": 64}
    )
    model, prompt = load(tiny(), short), models.random_ids(1200)
    reply = model.session(draft_tokens=2).generate(prompt, max_tokens=6, **HOT)
    assert reply.stats.drafted[1] > 0
    assert reply.tokens == model.session(draft=False).generate(prompt, max_tokens=6, **HOT).tokens


@pytest.mark.parametrize(
    ("target", "key", "value", "error", "message"),
    [
        ("qwen35", "attention.causal", False, UnsupportedError, "attention is not causal"),
        ("qwen3", "context_length", [512] * 1025, FormatError, "has 1025 values, more than"),
        (
            "gemma4",
            "attention.sliding_window",
            [24 + layer for layer in range(SHAPES["tiny-gemma4"].layers)],
            UnsupportedError,
            "sliding_window varies from layer to layer",
        ),
    ],
)
def test_a_key_that_cannot_be_honoured(load, tiny, tmp_path, target, key, value, error, message):
    path = models.rewrite(tiny(target), tmp_path / "odd.gguf", {f"{target}.{key}": value})
    with pytest.raises(error, match=message):
        load(path)
