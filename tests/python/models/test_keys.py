"""A key that changes the arithmetic is applied as its writer meant, or refused by name."""

from dataclasses import replace
from itertools import count
from math import log

import numpy as np
import pytest

import draftline
from draftline.synth.shapes import SHAPES
from draftline.synth.weights import synthesize
from support import gguf_files, models

IDS = models.random_ids(40)
YARN = {
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 4.0,
    "rope.scaling.original_context_length": 128,
}
YARN_GAIN = 1 + 0.1 * log(4)
ATTN_FACTOR = "rope.scaling.yarn_attn_factor"


@pytest.fixture
def with_keys(load, tiny, tmp_path):
    """Loads a tiny model with some of its architecture's keys set."""
    numbers = count()

    def with_keys(architecture, keys, by_llama_cpp=False):
        keys = {f"{architecture}.{key}": value for key, value in keys.items()}
        keys |= {"general.size_label": "1M"} if by_llama_cpp else {}
        path = tmp_path / f"{next(numbers)}.gguf"
        return load(models.rewrite(tiny(architecture, "F32"), path, keys))

    return with_keys


@pytest.mark.parametrize(
    ("stored", "meant"), [(1 / YARN_GAIN, 1.0), (1.0, YARN_GAIN), (YARN_GAIN, YARN_GAIN)]
)
def test_llama_cpps_attn_factor_multiplies_yarns_own(with_keys, tolerance, stored, meant):
    """Our own files hold the whole gain, which test_targets.py compares with transformers."""
    theirs = with_keys("qwen3", YARN | {ATTN_FACTOR: stored}, by_llama_cpp=True).session().eval(IDS)
    same, other = (
        with_keys("qwen3", YARN | {ATTN_FACTOR: gain}).session().eval(IDS)
        for gain in (meant, meant / YARN_GAIN)
    )
    assert models.error(theirs, same) < tolerance < models.error(theirs, other)


@pytest.mark.parametrize(
    ("keys", "context"),
    [
        (YARN | {"context_length": 128}, 512),
        (YARN | {"context_length": 600}, 600),
        (YARN | {"context_length": 128, "rope.scaling.type": "none"}, 128),
    ],
)
def test_the_context_follows_yarn(with_keys, keys, context):
    session = with_keys("qwen3", keys).session()
    assert np.isfinite(session.eval(models.random_ids(context))).all()
    with pytest.raises(draftline.ContextError):
        session.eval([0])


@pytest.mark.parametrize("global_layer", [False, True])
def test_a_llama_with_a_sliding_window(with_keys, tiny, global_layer):
    layers, window = gguf_files.metadata(tiny("llama", "F32"))["llama.block_count"], 4
    keys = {"attention.sliding_window": window}
    if global_layer:
        keys["attention.sliding_window_pattern"] = [False] + [True] * (layers - 1)
    model = with_keys("llama", keys)
    logits, unlimited = (each.session().eval(IDS) for each in (model, with_keys("llama", {})))
    assert (logits != unlimited).any(axis=1).tolist() == [row >= window for row in range(len(IDS))]

    # Each sliding layer carries the first token `window - 1` positions further.
    reach = len(IDS) if global_layer else layers * (window - 1)
    changed = model.session().eval([IDS[0] ^ 1, *IDS[1:]])
    assert (logits != changed).any(axis=1).tolist() == [row <= reach for row in range(len(IDS))]


def test_gemma3_of_62_layers_has_its_own_attention_scale(load, tmp_path, monkeypatch):
    """llama.cpp's files do not state it."""
    sizes = {"layers": 62, "hidden_size": 32, "heads": 4, "head_size": 32, "ffn_size": 32}
    monkeypatch.setitem(SHAPES, "tiny-deep", replace(SHAPES["tiny-gemma3"], **sizes))
    synthesize("tiny-deep", "F32", source := tmp_path / "deep.gguf")

    def logits(scale):
        path = models.rewrite(source, tmp_path / f"{scale}.gguf", {"gemma3.attention.scale": scale})
        return load(path).session().eval(IDS)

    assert models.same_bits(logits(None), logits(8**-0.5))


def test_a_file_may_say_which_layers_of_smollm3_have_rope(with_keys):
    default, same, other = (
        with_keys("smollm3", {"attention.rope_pattern": pattern}).session().eval(IDS)
        for pattern in (None, [True, True, True, False, True], [True] * 5)
    )
    assert models.same_bits(default, same)
    assert not models.same_bits(default, other)


@pytest.mark.parametrize(
    ("architecture", "key", "neutral", "value"),
    [
        ("qwen3", "attention.sliding_window", 2**20, 16),
        ("qwen35", "attention.sliding_window", 0, 16),
        ("llama", "attention.max_alibi_bias", 0.0, 8.0),
        ("qwen3", "attention.rope_pattern", [True] * 4, [True, False] * 2),
        ("qwen3", "attention.temperature_scale", 0.0, 0.1),
        ("glm4moe", "expert_group_count", 1, 7),
        ("lfm2moe", "expert_weights_norm", True, False),
        ("llama", "logit_scale", 1.0, 0.125),
        ("llama", "residual_scale", 0.0, 0.22),
        ("llama", "use_parallel_residual", False, True),
        ("qwen2", "final_logit_softcapping", 0.0, 30.0),
        ("gemma4", "attn_logit_softcapping", 0.0, 50.0),
        ("qwen3moe", "expert_weights_norm", True, False),
        ("qwen3moe", "expert_gating_func", 1, 2),
        ("qwen3moe", "swiglu_clamp_exp", [0.0, 0.0], [0.0, 7.0]),
        ("deepseek4", "attention.scale", 0.0, 0.5),
    ],
)
def test_a_key_that_is_not_implemented(with_keys, architecture, key, neutral, value):
    with_keys(architecture, {key: neutral})
    with pytest.raises(draftline.UnsupportedError, match=rf"{architecture}\.{key} changes"):
        with_keys(architecture, {key: value})
