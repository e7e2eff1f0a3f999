"""DeepSeek-V4 and its DSpark drafter compute what their references compute."""

import json

import numpy as np
import pytest

from draftline import FormatError, UnsupportedError
from support import models

pytest.importorskip("torch")
pytest.importorskip("transformers")

from support import checkpoints, deepseek4

pytestmark = pytest.mark.usefixtures("private_cache")

IDS = models.random_ids(300)  # past two blocks of 128, and six times the indexer's choice
CLEAR = 4e-3  # a choice by this margin survives half precision


@pytest.fixture
def row_errors(load, tmp_path):
    """Each row's error against transformers, and its narrowest margin."""

    def row_errors(reference):
        trace = deepseek4.run_target(reference, IDS)
        reference.save_pretrained(tmp_path)
        logits = load(tmp_path).session().eval(IDS)
        errors = np.sqrt(np.square(logits - trace.logits).mean(axis=1)) / trace.logits.std()
        return errors, trace.margins

    return row_errors


def test_every_row_matches_where_nothing_is_chosen(row_errors, tolerance):
    errors, _ = row_errors(deepseek4.build_target([0, 4, 128, 4], 4, index_topk=75))
    assert errors.max() < tolerance


def test_every_row_matches_whose_choices_in_the_last_layer_are_clear(row_errors, tolerance):
    # No other row reads what the last layer makes, so a near tie spoils only its own.
    errors, margins = row_errors(deepseek4.build_target([128, 0, 4], 2))
    assert (margins > CLEAR).mean() > 0.75
    assert errors[margins > CLEAR].max() < tolerance


def test_most_rows_match_with_choices_in_every_layer(row_errors, tolerance):
    errors, _ = row_errors(deepseek4.build_target([4, 128, 4, 0], 1, head_dim=128))
    assert np.median(errors.reshape(6, -1), axis=1).max() < tolerance


@pytest.fixture
def folder(tmp_path):
    deepseek4.build_target([0, 4, 128], 1).save_pretrained(tmp_path / "saved")
    return tmp_path / "saved"


def converted(folder):
    return checkpoints.converted(folder, title="V4").read_bytes()


def test_both_spellings_of_a_checkpoint_make_the_same_file(folder, tmp_path):
    other = tmp_path / "other"
    deepseek4.build_target([0, 4, 128], 1).save_pretrained(other, save_original_format=False)
    config = json.loads((other / "config.json").read_text())
    modern = ("layer_types", "mlp_layer_types", "partial_rotary_factor", "rope_parameters")
    published = {
        "compress_ratios": [0, 4, 128, 0],
        "num_hash_layers": 1,
        "qk_rope_head_dim": 16,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 128},
    }
    assert set(modern) <= set(config)
    checkpoints.edit_config(other, **dict.fromkeys(modern) | published)
    assert converted(other) == converted(folder)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"quantization_config": {"quant_method": "fp8"}}, UnsupportedError, '"fp8"'),
        ({"hc_mult": 2}, UnsupportedError, "hc_mult = 2"),
        ({"mlp_layer_types": ["moe", "hash_moe", "moe"]}, UnsupportedError, "must come first"),
        ({"layer_types": ["sliding_attention"]}, FormatError, "has 1 entries for 3 layers"),
        ({"o_groups": 4}, FormatError, "o_groups must divide the 6 attention heads"),
    ],
)
def test_other_checkpoints_are_refused_by_name(folder, changes, error, message):
    with pytest.raises(error, match=message):
        converted(checkpoints.edit_config(folder, **changes))


def test_drafts_match_over_many_steps(load, tiny, tmp_path, tolerance):
    target, path = (
        deepseek4.build_target([0, 4, 128, 0], 4, index_topk=75),
        tiny("deepseek4-dspark", "F32"),
    )
    target.save_pretrained(tmp_path)
    reference, session = (
        deepseek4.Drafter(path, target),
        load(tmp_path, path).session(draft_tokens=5),
    )
    tokens, kept, drafted, compared = IDS[:3], 0, 0, 0
    # Before the window fills and as it does, at a page's edge, and after the ring has wrapped.
    for length in (5, 22, 24, 26, 45, 62, 129, 200, 260):
        # At a high temperature the shared noise decides, so even random drafts are kept at times.
        options = {"temperature": 8, "seed": 1, "ignore_eos": True}
        reply = session.generate(tokens, max_tokens=length - len(tokens), **options)
        kept, drafted = kept + sum(reply.stats.accepted), drafted + sum(reply.stats.drafted)
        tokens, proposal = session.tokens, session.native.propose(length)

        depths = deepseek4.run_target(target, tokens).depths
        logits, confidence, margin = reference.score(depths, length, proposal.tokens)
        if margin < CLEAR / 2:
            continue
        compared += 1
        assert models.error(proposal.logits.reshape(logits.shape), logits) < tolerance
        assert proposal.confidence == pytest.approx(confidence, abs=tolerance)
        shortfall = logits.max(axis=1) - logits[range(5), proposal.tokens]
        assert shortfall.max() < 2 * tolerance * logits.std()
    assert compared >= 5
    assert 15 < kept < 0.9 * drafted
