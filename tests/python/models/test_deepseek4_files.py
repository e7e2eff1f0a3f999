"""The ways that files of DeepSeek-V4 and of its drafter are written."""

import re

import numpy as np
import pytest

from draftline import DraftOptions, FormatError, MismatchError, UnsupportedError, _core
from draftline.convert.writer import Tensor, write_gguf
from draftline.synth.shapes import SHAPES
from draftline.synth.tuning import tensor_types
from support import gguf_files, models

IDS = models.random_ids(70)
LAYERS = 4
TABLE = "blk.0.ffn_gate_tid2eid.weight"
DS4_NAMES = {
    r"blk\.": "mtp.",
    r"fc\.": "mtp.0.main_proj.",
    r"enc\.output_norm": "mtp.0.main_norm",
    "output_norm": "mtp.1.norm",
    "output_hc_": "mtp.1.hc_head_",
    "markov_": "mtp.1.markov_head.markov_",
    "conf_proj": "mtp.1.confidence_head.proj",
}


def table(expert):
    ids = np.full((SHAPES["tiny-deepseek4"].vocab_size, 3), expert, "<i4")
    return Tensor(TABLE, ids.shape, "I32", lambda: [ids])


@pytest.fixture
def edited(tiny, tmp_path):
    def edited(keys=None, tensors=None):
        keys = {f"deepseek4.{key}": value for key, value in (keys or {}).items()}
        return models.rewrite(tiny("deepseek4", "F16"), tmp_path / "edited.gguf", keys, tensors)

    return edited


@pytest.fixture
def unchanged(load, tiny):
    expected = load(tiny("deepseek4", "F16")).session().eval(IDS)
    return lambda path: models.same_bits(load(path).session().eval(IDS), expected)


def test_ds4_counts_a_block_that_it_does_not_hold(edited, unchanged):
    keys = {"nextn_predict_layers": 1, "attention.compress_ratios": [0, 4, 128, 4, 0]}
    assert unchanged(edited(keys | {"swiglu_clamp_exp": 2.0}))


def test_a_block_for_multi_token_prediction_and_a_bias_for_images_are_passed_over(
    edited, unchanged
):
    keys = {"block_count": LAYERS + 1, "nextn_predict_layers": 1, "vocab_size": None}
    names = (f"blk.{LAYERS}.nextn.eh_proj.weight", "blk.1.exp_probs_b_vl.bias")
    assert unchanged(edited(keys, dict.fromkeys(names, np.ones(7))))


def test_the_shared_expert_may_have_a_clamp_of_its_own(edited, unchanged):
    assert unchanged(edited({"swiglu_clamp_shexp": [2.0] * LAYERS}))
    assert not unchanged(edited({"swiglu_clamp_shexp": [2.0, 2.0, 2.0, 1.0]}))


def test_the_compressors_matrices_may_differ_in_type(load, tiny, edited, tolerance):
    source, name = tiny("deepseek4", "F16"), "blk.3.attn_compressor_gate.weight"
    mixed = edited(tensors={name: gguf_files.weights(source)[name]})
    assert gguf_files.types(mixed)[name] == "F32"
    actual, expected = (load(path).session().eval(IDS[:40]) for path in (mixed, source))
    assert models.error(actual, expected) < tolerance


def test_the_two_bit_mix_is_that_of_ds4():
    layout = SHAPES["deepseek-v4-flash"]
    types, shapes = tensor_types(layout, "IQ2_XXS"), layout.shapes()
    assert len(shapes) == 1328
    tensors = [Tensor(name, shape, types[name], list) for name, shape in shapes.items()]
    assert sum(tensor.nbytes for tensor in tensors) / 2**30 == pytest.approx(81, abs=0.5)


@pytest.mark.parametrize(
    ("keys", "tensors", "error", "message"),
    [
        ({}, {TABLE: table(7)}, FormatError, "names expert 7, but there are 7"),
        ({}, {TABLE: table(-1)}, FormatError, "names expert -1"),
        ({}, {TABLE: np.ones(table(0).shape)}, FormatError, "rows of 3 experts, of type I32"),
        ({"hash_layer_count": 2}, {}, FormatError, "blk.1.ffn_gate_tid2eid.weight is missing"),
        ({"hyper_connection.count": 2}, {}, UnsupportedError, "count is supported only as 4"),
        ({"hyper_connection.single_pass": True}, {}, UnsupportedError, "V4.1"),
        ({"expert_gating_func": 1}, {}, UnsupportedError, "square root of softplus"),
        ({"expert_weights_norm": False}, {}, UnsupportedError, "expert_weights_norm"),
        ({"swiglu_clamp_exp": [2.0]}, {}, FormatError, "no usable entry for layer 1"),
        ({"attention.compress_ratios": [0, 8]}, {}, UnsupportedError, "layer 1 compresses by 8"),
        ({"attention.compress_ratios": [0, 4]}, {}, FormatError, "no entry for layer 2"),
        ({"attention.key_length": 48}, {}, UnsupportedError, "only multiples of 32"),
        ({"attention.output_group_count": 3}, {}, FormatError, "4 heads do not make 3 equal"),
        ({"attention.indexer.top_k": 0}, {}, FormatError, "top_k is 0"),
        ({"rope.dimension_count": 128}, {}, FormatError, "64 values, but RoPE turns 128"),
        ({"rope.scaling.yarn_attn_factor": 1.3}, {}, UnsupportedError, "yarn_attn_factor"),
    ],
)
def test_other_files_are_refused_by_name(load, edited, keys, tensors, error, message):
    with pytest.raises(error, match=message):
        load(edited(keys, tensors))


@pytest.fixture
def for_ds4(tiny, tmp_path):
    """The tiny drafter as ds4's support file."""

    def for_ds4(prefix="dspark.", count="stage_count"):
        tensors = []
        for name, tensor in models.stored_tensors(tiny("deepseek4-dspark")).items():
            ours, theirs = next(pair for pair in DS4_NAMES.items() if re.match(pair[0], name))
            tensors.append(
                Tensor(re.sub(ours, theirs, name), tensor.shape, tensor.type, tensor.chunks)
            )
        mask = SHAPES["tiny-deepseek4-dspark"].mask_token
        keys = {"block_size": 5, "noise_token_id": mask, "target_layer_ids": [1, 2, 3], count: 2}
        keys = {prefix + key: value for key, value in keys.items()}
        write_gguf(
            tmp_path / "ds4.gguf", {"general.architecture": "deepseek4-dspark"} | keys, tensors
        )
        return tmp_path / "ds4.gguf"

    return for_ds4


@pytest.fixture
def propose(load, tiny):
    def propose(drafter, **options):
        model = load(tiny("deepseek4"), drafter, draft_options=DraftOptions(**options))
        session = model.session()
        session.eval(IDS)
        proposal = session.native.propose(7)
        return proposal.tokens, proposal.confidence, proposal.logits.tobytes()

    return propose


@pytest.mark.parametrize("spelling", [(), ("deepseek4.dspark.", "n_layers")])
def test_ds4s_support_file_drafts_as_llama_cpps_does(tiny, for_ds4, propose, spelling):
    path = for_ds4(*spelling)
    assert propose(path) == propose(tiny("deepseek4-dspark"))
    described = _core.describe(path)
    assert (described.role, described.layers, described.hidden_size) == ("drafter", 2, 256)


def test_ds4s_support_file_needs_its_own_target(load, tiny, for_ds4):
    with pytest.raises(MismatchError, match="from a deepseek4 target, not a qwen3"):
        load(tiny("qwen3"), for_ds4())


def test_the_drafters_options_apply_or_are_refused(tiny, propose):
    path = tiny("deepseek4-dspark")
    plain = propose(path)
    assert propose(path, window=24) == plain
    assert propose(path, window=0) == propose(path, window=len(IDS)) != plain
    assert propose(path, causal=True) != plain
    with pytest.raises(ValueError, match="has no YaRN"):
        propose(path, yarn_factor=2.0)
