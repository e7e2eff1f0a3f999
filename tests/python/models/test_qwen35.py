"""The ways that Qwen3.5 files are written. test_targets.py compares the maths with transformers."""

import numpy as np
import pytest

from draftline import FormatError, UnsupportedError
from support import gguf_files, models

IDS = models.random_ids(20)
RECURRENT = [0, 1, 3, 4]
LAYERS = 6


@pytest.fixture
def edited(tiny, tmp_path):
    def edited(keys=None, tensors=None):
        keys = {f"qwen35.{key}": value for key, value in (keys or {}).items()}
        return models.rewrite(tiny("qwen35", "F32"), tmp_path / "edited.gguf", keys, tensors)

    return edited


@pytest.fixture
def unchanged(load, tiny):
    expected = load(tiny("qwen35", "F32")).session().eval(IDS)
    return lambda path: models.same_bits(load(path).session().eval(IDS), expected)


def test_fused_tensors_equal_their_parts(tiny, edited, unchanged):
    weights, changes = gguf_files.weights(tiny("qwen35", "F32")), {}
    for layer in RECURRENT:
        for both, parts in (
            ("attn_qkv_gate", ("attn_qkv", "attn_gate")),
            ("ssm_beta_alpha", ("ssm_beta", "ssm_alpha")),
        ):
            names = [f"blk.{layer}.{part}.weight" for part in parts]
            changes[f"blk.{layer}.{both}.weight"] = np.concatenate([weights[n] for n in names])
            changes |= dict.fromkeys(names)
    assert unchanged(edited(tensors=changes))


def test_qwen3_next_may_have_its_fused_projection_sorted(load, tiny, tmp_path):
    source, changes = tiny("qwen3next", "F32"), {}
    for name, matrix in gguf_files.weights(source).items():
        if name.endswith("ssm_in.weight"):
            parts = np.split(matrix.reshape(2, -1, 256), [32, 64, 64 + 4 * 32], axis=1)
            *qkv, z = (part.reshape(-1, 256) for part in parts)
            changes[name.replace("ssm_in", "attn_qkv")] = np.concatenate(qkv)
            changes |= {name.replace("ssm_in", "attn_gate"): z, name: None}
    assert changes
    paths = (source, models.rewrite(source, tmp_path / "sorted.gguf", tensors=changes))
    assert models.same_bits(*(load(path).session().eval(IDS) for path in paths))


def test_the_interval_stands_in_for_the_list_of_layers(edited, unchanged):
    assert unchanged(edited({"attention.recurrent_layers": None}))


@pytest.mark.parametrize("present", [False, True])
def test_a_block_for_multi_token_prediction_is_passed_over(edited, unchanged, present):
    keys = {
        "block_count": LAYERS + 1,
        "nextn_predict_layers": 1,
        "attention.recurrent_layers": [layer in RECURRENT for layer in range(LAYERS + 1)],
    }
    names = ("attn_norm.weight", "nextn.enorm.weight") if present else ()
    assert unchanged(edited(keys, {f"blk.{LAYERS}.{name}": np.ones(256) for name in names}))


@pytest.mark.parametrize(
    ("keys", "tensors", "error", "message"),
    [
        ({"ssm.v_head_reordered": False}, {}, UnsupportedError, "ssm.v_head_reordered"),
        (
            {"nextn_predict_layers": 1},
            {"blk.0.attn_norm.weight": None},
            UnsupportedError,
            "a multi-token prediction block without its model",
        ),
        ({}, {"blk.6.attn_norm.weight": np.ones(256)}, UnsupportedError, "blk.6.attn_norm.weight"),
        ({"nextn_predict_layers": LAYERS}, {}, FormatError, "nextn_predict_layers"),
        ({"attention.recurrent_layers": [True]}, {}, FormatError, "has 1 entries, not 6"),
        ({"ssm.conv_kernel": 3}, {}, UnsupportedError, "ssm.conv_kernel is 3; only 4"),
        ({"ssm.state_size": 96}, {}, UnsupportedError, "ssm.state_size is 96; 32, 64 and 128"),
        ({"ssm.group_count": 4}, {}, FormatError, "6 value heads cannot share 4 key heads"),
        ({"ssm.inner_size": 384}, {}, UnsupportedError, "ssm.inner_size is 384, not 768"),
        ({"ssm.group_count": 3}, {}, FormatError, "blk.0.attn_qkv.weight has shape"),
    ],
)
def test_other_files_are_refused_by_name(load, edited, keys, tensors, error, message):
    with pytest.raises(error, match=message):
        load(edited(keys, tensors))
