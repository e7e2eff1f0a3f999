"""DFlash drafts what the dflash package drafts."""

import numpy as np
import pytest

from draftline.convert.checkpoint import convert
from support import models

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("dflash.model")

from support import checkpoints, heads  # noqa: E402 (they import torch)

pytestmark = pytest.mark.usefixtures("private_cache")

SLIDING = {
    "use_sliding_window": True,
    "sliding_window": 40,
    "layer_types": ["sliding_attention"] * 2,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 128,
}
VARIANTS = {
    "full": {},
    "causal": {"is_causal": True},
    "sliding": SLIDING,
    "sliding-both-ways": SLIDING | {"is_causal": False},
    "window-within-the-block": SLIDING | {"is_causal": False, "sliding_window": 4},
    "mixed": SLIDING | {"layer_types": ["sliding_attention", "full_attention"]},
    "softcap": {"dflash_config": {"final_logit_softcapping": 3.0, "output_multiplier": 1.5}},
    "multiplier": {"dflash_config": {"output_multiplier": 0.25}},
    "embedding-scale": {"dflash_config": {"input_embedding_scale": 4.0}},
    "yarn": {"rope_parameters": YARN},
    "biases": {"attention_bias": True},
    "layers-out-of-order": {"dflash_config": {"target_layer_ids": [2, 0, 1]}, "block_size": 16},
}


@torch.no_grad()
def reference_logits(target, drafter, tokens, anchor):
    """The block's logits, computed with no cache."""
    hidden = heads.block_states(target, drafter, tokens, anchor)
    return drafter.compute_logits(hidden[:, 1:], target.lm_head)[0].numpy()


@pytest.mark.parametrize("variant", VARIANTS)
def test_drafts_match_over_many_steps(load, target, target_file, tmp_path, tolerance, variant):
    drafter = checkpoints.build_drafter(target, **VARIANTS[variant])
    model = load(target_file, checkpoints.save(drafter, tmp_path / "drafter"))
    session = model.session(draft_tokens=drafter.block_size - 1)
    tokens, kept, drafted = models.random_ids(5, checkpoints.VOCABULARY), 0, 0
    # Before the window fills, at a page's edge, and after the ring has wrapped twice.
    for length in (6, 20, 45, 62, 129, 200, 330, 400):
        # At a high temperature the shared noise decides, so even random drafts are often kept.
        reply = session.generate(tokens, max_tokens=length - len(tokens), temperature=6, seed=1)
        kept, drafted = kept + sum(reply.stats.accepted), drafted + sum(reply.stats.drafted)
        tokens, anchor = session.tokens, length % checkpoints.VOCABULARY

        expected = reference_logits(target, drafter, tokens, anchor)
        logits = session.native.propose(anchor).logits.reshape(expected.shape)
        assert models.error(logits, expected) < tolerance, f"after {length} tokens"
        drafts = session.propose(anchor)
        assert drafts == logits.argmax(axis=1).tolist()
        # Only a near-tie may fall the other way.
        shortfall = expected.max(axis=1) - expected[np.arange(len(drafts)), drafts]
        assert shortfall.max() < 2 * tolerance * expected.std()
        assert session.tokens == tokens
    assert 50 < kept < drafted / 2


def test_a_folder_its_shards_and_its_gguf_file_agree(load, target, target_file, tmp_path):
    drafter = checkpoints.build_drafter(target, **VARIANTS["mixed"])
    folder = checkpoints.save(drafter, tmp_path / "single")
    shards = checkpoints.save(drafter, tmp_path / "shards", shards=2)
    convert(folder, tmp_path / "drafter.gguf", target=target_file)
    proposals = []
    for source in (folder, shards, tmp_path / "drafter.gguf"):
        session = load(target_file, source).session()
        session.eval(models.random_ids(70, checkpoints.VOCABULARY))
        proposals.append(session.native.propose(9))
    for proposal in proposals[1:]:
        assert len(proposal.tokens) == 7
        assert proposal.tokens == proposals[0].tokens
        assert models.same_bits(proposal.logits, proposals[0].logits)
