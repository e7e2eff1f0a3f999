"""DFlash2, DSpark and Domino draft what their references draft, from every form of checkpoint."""

import json

import numpy as np
import pytest

from draftline import DraftOptions, FormatError, MismatchError, UnsupportedError
from draftline.convert.checkpoint import convert
from support import gguf_files, models

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("dflash.model")

from safetensors.torch import load_file, save_file  # noqa: E402

from support import checkpoints, heads  # noqa: E402 (they import torch)

pytestmark = pytest.mark.usefixtures("private_cache")

SCALARS = {"final_logit_softcapping": 3.0, "output_multiplier": 1.5, "input_embedding_scale": 2.0}
NO_MARKOV = {"markov_rank": 0, "enable_confidence_head": False}
# The builder, its settings, and how many drafts the result makes.
VARIANTS = {
    "dflash2": (heads.dflash2, {"selector_top_k": 64}, 7),
    "dflash2-scalars": (heads.dflash2, SCALARS | {"block_size": 6, "selector_top_k": 50}, 5),
    "dspark": (heads.dspark, {}, 8),
    "dspark-fill-in": (heads.dspark, SCALARS | {"sample_from_anchor": False}, 7),
    "dspark-gated": (heads.dspark, {"markov_head_type": "gated"}, 8),
    "dspark-rnn": (heads.dspark, {"markov_head_type": "rnn"}, 8),
    "dspark-hidden-confidence": (heads.dspark, {"confidence_head_with_markov": False}, 8),
    "dspark-reduced": (heads.dspark, {"draft_vocab_size": 190, "enable_confidence_head": False}, 8),
    "dspark-rank-0": (heads.dspark, NO_MARKOV, 8),
    "dspark-rank-0-reduced": (heads.dspark, NO_MARKOV | {"draft_vocab_size": 190}, 8),
    "domino": (heads.domino, {"block_size": 16}, 15),
    "domino-fill-in": (heads.domino, {"shift_label": False, "pure_draft_prefix_len": 0}, 7),
    "domino-long-prefix": (heads.domino, SCALARS | {"pure_draft_prefix_len": 3}, 7),
}
PROMPT = models.random_ids(70, checkpoints.VOCABULARY)


@pytest.fixture
def propose(load, target_file):
    """A drafter's proposals for a few anchors after one prompt."""

    def propose(source, **options):
        session = load(target_file, source, draft_options=DraftOptions(**options)).session()
        session.eval(PROMPT)
        return [session.native.propose(anchor) for anchor in range(6)]

    return propose


def drafts_of(proposals):
    return [proposal.tokens for proposal in proposals]


def assert_same(these, those):
    for this, that in zip(these, those, strict=True):
        assert (this.tokens, this.confidence) == (that.tokens, that.confidence)
        assert models.same_bits(this.logits, that.logits)


def assert_matches(proposal, expected, tolerance):
    spread = float(expected.by_token[expected.by_token.isfinite()].std())
    assert expected.shortfall(proposal.tokens) < 2 * tolerance * spread
    assert proposal.confidence == pytest.approx(expected.confidence, abs=tolerance)
    if expected.logits is not None:
        logits = proposal.logits.reshape(expected.logits.shape)
        assert models.error(logits, expected.logits.numpy()) < tolerance


@pytest.mark.parametrize("variant", VARIANTS)
def test_drafts_match_over_many_steps(load, target, target_file, tmp_path, tolerance, variant):
    build, settings, count = VARIANTS[variant]
    drafter = build(**settings)
    session = load(target_file, checkpoints.save(drafter, tmp_path)).session(draft_tokens=count)
    tokens, kept, drafted = PROMPT[:5], 0, 0
    # Before the window fills, at a page's edge, and after the ring has wrapped.
    for length in (6, 20, 45, 62, 129, 260):
        # At a high temperature the shared noise decides, so even random drafts are kept at times.
        reply = session.generate(tokens, max_tokens=length - len(tokens), temperature=8, seed=1)
        kept, drafted = kept + sum(reply.stats.accepted), drafted + sum(reply.stats.drafted)
        tokens, anchor = session.tokens, length % checkpoints.VOCABULARY

        proposal = session.native.propose(anchor)
        assert len(proposal.tokens) == count
        expected = heads.score(target, drafter, tokens, anchor, proposal.tokens)
        assert_matches(proposal, expected, tolerance)
    assert 15 < kept < 0.8 * drafted  # noise of its own would keep about one draft


def test_dflash2_walks_as_its_authors_do(propose, target, tmp_path):
    drafter = heads.dflash2(**SCALARS)
    agreed = 0
    for anchor, proposal in enumerate(propose(checkpoints.save(drafter, tmp_path))):
        hidden = heads.hidden_states(target, drafter, PROMPT, anchor, 7)
        path, _, _ = drafter.propose(hidden[None], torch.tensor([anchor]), target.lm_head, 0.0)
        agreed += proposal.tokens == path[0].tolist()
    assert agreed >= 5  # a near-tie may send one path another way


@pytest.mark.parametrize("pool", [1, 2, 40, checkpoints.VOCABULARY - 1])
def test_domino_draws_from_its_pool(propose, target, tmp_path, tolerance, pool):
    drafter = heads.domino()
    drafter.pool = pool
    for anchor, proposal in enumerate(propose(checkpoints.save(drafter, tmp_path), pool=pool)):
        expected = heads.score(target, drafter, PROMPT, anchor, proposal.tokens)
        assert_matches(proposal, expected, tolerance)
        assert len(set(proposal.tokens[1:])) <= pool


def test_a_pool_of_every_token_is_no_pool(propose, tmp_path):
    folder = checkpoints.save(heads.domino(), tmp_path)
    whole = propose(folder, pool=0)
    for pool in (checkpoints.VOCABULARY, checkpoints.VOCABULARY + 1, 10**6, None):
        assert_same(propose(folder, pool=pool), whole)
    assert drafts_of(propose(folder, pool=8)) != drafts_of(whole)


@pytest.mark.parametrize("scalar", SCALARS)
def test_dflash2_drafts_move_with_each_scalar(propose, tmp_path, scalar):
    plain = checkpoints.save(heads.dflash2(), tmp_path / "plain")
    scaled = checkpoints.save(heads.dflash2(**{scalar: SCALARS[scalar]}), tmp_path / "scaled")
    assert drafts_of(propose(plain)) != drafts_of(propose(scaled))


@pytest.mark.parametrize("variant", ["dflash2", "dspark-gated", "dspark-rnn", "domino"])
def test_every_weight_of_a_head_matters(propose, target_file, tmp_path, variant):
    build, settings, _ = VARIANTS[variant]
    path = tmp_path / "drafter.gguf"
    convert(checkpoints.save(build(**settings), tmp_path / "drafter"), path, target=target_file)
    before = propose(path)
    marks = ("conv_", "selector_", "markov_", "conf_", "domino_")
    weights = {k: v for k, v in gguf_files.weights(path).items() if any(m in k for m in marks)}
    assert len(weights) >= 4
    for index, (name, values) in enumerate(weights.items()):
        after = propose(models.rewrite(path, tmp_path / f"{index}.gguf", tensors={name: -values}))
        if name.startswith("conf_"):
            assert drafts_of(after) == drafts_of(before)
            assert after[0].confidence != before[0].confidence
        else:
            assert drafts_of(after) != drafts_of(before), name


@pytest.mark.parametrize("variant", ["dflash2", "dspark-rnn", "dspark-reduced", "domino"])
def test_a_folder_its_shards_and_its_gguf_files_agree(propose, target_file, tmp_path, variant):
    build, settings, _ = VARIANTS[variant]
    folder = checkpoints.save(build(**settings), tmp_path / "single")
    exact = propose(folder)
    assert_same(propose(checkpoints.save(build(**settings), tmp_path / "shards", shards=2)), exact)
    convert(folder, tmp_path / "exact.gguf", target=target_file)
    assert_same(propose(tmp_path / "exact.gguf"), exact)

    convert(folder, tmp_path / "small.gguf", target=target_file, quant="Q8_0")
    small = propose(tmp_path / "small.gguf")
    assert_same(propose(f"{folder}:q8_0"), small)
    first = slice(len(exact[0].logits) // len(exact[0].tokens))  # later rows follow the drafts
    assert 1e-3 < models.error(small[0].logits[None, first], exact[0].logits[None, first]) < 0.1


def test_a_matrix_can_be_cut_inside_a_quantized_block(propose, target_file, tmp_path):
    path, name = tmp_path / "drafter.gguf", "domino_down.weight"
    folder = checkpoints.save(heads.domino(), tmp_path / "drafter")
    convert(folder, path, target=target_file, quant="Q6_K")
    assert gguf_files.types(path)[name] == "Q6_K"
    floats = {name: gguf_files.weights(path)[name]}
    assert_same(propose(path), propose(models.rewrite(path, tmp_path / "f.gguf", tensors=floats)))


def rewrite_config(folder, rewrite):
    path = folder / "config.json"
    config = json.loads(path.read_text())
    path.write_text(json.dumps(rewrite(config, config.pop("dflash_config"))))
    return folder


def rewrite_tensors(folder, rewrite):
    path = folder / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file(rewrite(tensors), path)
    return folder


def as_deepspec(config, section):
    del section["projector_type"]
    return config | section | {"architectures": ["Qwen3DSparkModel"]}


def as_spec_config(config, section):
    return config | {"spec_config": section}


def as_speculators(config, section, drafts=1):
    kind = "dflash2" if "selector_rank" in section else "dspark"
    section.pop("projector_type", None)
    if not section.setdefault("sample_from_anchor", kind == "dspark"):
        del section["sample_from_anchor"]
    del config["architectures"], config["use_sliding_window"]
    return {
        "architectures": ["DSparkSpeculator"],
        "speculators_model_type": kind,
        "speculators_config": {"proposal_methods": [{"speculative_tokens": drafts}]},
        "aux_hidden_state_layer_ids": [id + 1 for id in section.pop("target_layer_ids")],
        "block_size": config.pop("block_size"),
        "sliding_window_non_causal": False,
        "transformer_layer_config": config | {"model_type": "llama"},
        **section,
    }


@pytest.mark.parametrize(
    ("variant", "dialect"),
    [
        ("dspark", as_deepspec),
        ("dspark-rank-0", as_deepspec),
        ("dspark-fill-in", as_deepspec),
        ("dspark-reduced", as_speculators),
        ("dspark-fill-in", as_speculators),
        ("dflash2", as_speculators),
        ("domino", as_spec_config),
    ],
)
def test_config_dialects_agree(propose, tmp_path, variant, dialect):
    build, settings, _ = VARIANTS[variant]
    first, second = (checkpoints.save(build(**settings), tmp_path / name) for name in "ab")
    assert_same(propose(rewrite_config(second, dialect)), propose(first))


def test_codebooks_may_lack_their_suffix(propose, tmp_path):
    def strip(tensors):
        return {key.replace("codebook.weight", "codebook"): each for key, each in tensors.items()}

    first, second = (checkpoints.save(heads.dflash2(), tmp_path / name) for name in "ab")
    assert_same(propose(rewrite_tensors(second, strip)), propose(first))


def test_a_speculators_layout_that_contradicts_itself(target_file, tmp_path):
    folder = checkpoints.save(heads.dspark(sample_from_anchor=False), tmp_path)
    rewrite_config(folder, lambda config, section: as_speculators(config, section, drafts=8))
    with pytest.raises(FormatError, match=r"speculative_tokens is 8, .* allow only 7"):
        convert(folder, tmp_path / "out.gguf", target=target_file)


@pytest.mark.parametrize(
    ("variant", "changes", "error", "message"),
    [
        ("dspark", {"markov_head_type": "lstm"}, UnsupportedError, 'markov_head_type = "lstm"'),
        ("dspark", {"markov_head_type": "gated"}, FormatError, "gate_proj.weight is missing"),
        ("dspark-rnn", {"markov_head_type": "vanilla"}, UnsupportedError, "no place .*joint_proj"),
        ("dspark", {"markov_rank": 64}, FormatError, r"markov_w1.weight has shape \[251, 32\]"),
        ("dspark", {"selector_rank": 32}, UnsupportedError, "DFlash2 and DSpark"),
        ("dspark", {"draft_vocab_size": 100}, FormatError, "calls for a tensor d2t of 100"),
        ("dspark-reduced", {"draft_vocab_size": None}, FormatError, "no smaller draft_vocab_size"),
        ("dspark", {"architectures": ["Qwen35DSparkModel"]}, UnsupportedError, "Qwen3's or Gemma"),
        ("domino", {"conditional_head": "transformer"}, UnsupportedError, "conditional_head"),
        ("domino", {"draft_vocab_size": 100}, UnsupportedError, "needs the whole vocabulary"),
        ("dflash2", {"conv_group_size": 7}, FormatError, "conv_group_size must divide"),
        ("dflash2", {"speculators_model_type": "eagle3"}, UnsupportedError, '"eagle3"'),
    ],
)
def test_a_faulty_config(target_file, tmp_path, variant, changes, error, message):
    build, settings, _ = VARIANTS[variant]
    folder = checkpoints.save(build(**settings), tmp_path)
    rewrite_config(folder, lambda config, section: config | section | changes)
    with pytest.raises(error, match=message):
        convert(folder, tmp_path / "out.gguf", target=target_file)


@pytest.mark.parametrize("offsets", [-np.arange(190), np.full(190, 62), np.full(190, -1)])
def test_a_faulty_token_table(target_file, tmp_path, offsets):
    folder = checkpoints.save(heads.dspark(draft_vocab_size=190), tmp_path)
    rewrite_tensors(folder, lambda tensors: tensors | {"d2t": torch.tensor(offsets)})
    with pytest.raises(FormatError, match="d2t must map to distinct tokens below 251"):
        convert(folder, tmp_path / "out.gguf", target=target_file)


def test_a_head_for_another_vocabulary(tmp_path):
    target = checkpoints.build_target("qwen3", vocab_size=300)
    convert(checkpoints.save(target, tmp_path / "target"), tmp_path / "target.gguf")
    folder = checkpoints.save(heads.domino(), tmp_path / "drafter")
    with pytest.raises(MismatchError, match="for 251 tokens and the target has 300"):
        convert(folder, tmp_path / "out.gguf", target=tmp_path / "target.gguf")
