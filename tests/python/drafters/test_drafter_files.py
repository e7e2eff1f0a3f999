"""Every kind of drafter from GGUF: exactness, strict loading, lucebox's dialect and the options."""

import re

import numpy as np
import pytest

from draftline import DraftOptions, FormatError, MismatchError, UnsupportedError, _core
from draftline.cli.main import main
from draftline.convert.writer import Tensor, write_gguf
from draftline.synth import tiny_vocabulary
from support import gguf_files, models

KINDS = ("dflash2", "dspark", "domino")
PROMPT = models.random_ids(90)
VOCABULARY = tiny_vocabulary.SIZE
HOT = {"temperature": 6.0, "seed": 5}


@pytest.fixture
def logits(load, tiny):
    """A drafter's logits after one prompt."""

    def logits(path, **options):
        session = load(tiny(), path, draft_options=DraftOptions(**options)).session()
        session.eval(PROMPT)
        return session.native.propose(7).logits

    return logits


@pytest.mark.parametrize("sampling", [{}, HOT, HOT | {"top_p": 0.9, "repetition_penalty": 1.3}])
@pytest.mark.parametrize("kind", KINDS)
def test_plain_direct_and_replay_agree(load, tiny, kind, sampling):
    options = DraftOptions(window=24, pool=300 if kind == "domino" else None)
    model = load(tiny("qwen3", "Q4_K_M"), tiny(kind, "Q4_K_M"), draft_options=options)
    most, results = model.native.max_drafts, []
    for settings in ({"draft": False}, {"draft_tokens": most}, {"commit": "replay"}):
        session = model.session(**settings)
        reply = session.generate(PROMPT[:9], max_tokens=150, ignore_eos=True, **sampling)
        results.append((reply.tokens, session.native.target_state()))
        if sampling and "draft_tokens" in settings:
            assert sum(reply.stats.accepted) > 0
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize("kind", KINDS)
def test_graphs_and_threads_change_no_draft(load, tiny, placement, kind):
    options = DraftOptions(pool=300 if kind == "domino" else None)
    other = {"kernels": "eager"} if placement["device"] == "cuda" else {"threads": 3}
    results = []
    for settings in ({}, other):
        model = load(tiny(), tiny(kind), draft_options=options, **settings)
        session = model.session(draft_tokens=7)
        reply = session.generate(PROMPT[:9], max_tokens=100, ignore_eos=True, **HOT)
        results.append((reply.stats.accepted, session.native.propose(7).logits.tobytes()))
    assert results[0] == results[1]


@pytest.mark.parametrize("kind", KINDS)
def test_drafts_are_accepted_through_the_cli(tiny, placement, capsys, kind):
    flags = [f"--{name}={value}" for name, value in placement.items() if value is not None]
    command = ["run", "Hi", "-m", str(tiny()), "--temperature=6", "--seed=1", "-n", "200", *flags]
    assert main([*command, "-d", "none"]) == 0
    plain = capsys.readouterr().out
    assert main([*command, "-d", str(tiny(kind)), "--draft-tokens=7", "--draft-window=32"]) == 0
    drafted, statistics = capsys.readouterr()
    assert drafted == plain
    assert float(re.search(r"([\d.]+) tokens per pass", statistics)[1]) > 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_can_be_checked_without_its_target(tiny, kind):
    assert _core.describe(tiny(kind)).role == "drafter"


def token_table(ids):
    return {
        "d2t": Tensor("d2t", (len(ids),), "I64", lambda: [np.array(ids, "<i8")]),
        "output.weight": np.zeros((len(ids), 256)),
        "markov_w2.weight": np.zeros((len(ids), 64)),
    }


@pytest.mark.parametrize(
    ("kind", "keys", "tensors", "error", "message"),
    [
        ("dflash2", {"dflash.conv_kernel_size": 2}, {}, FormatError, "conv_proj.weight has shape"),
        ("dflash2", {"dflash.conv_group_size": 7}, {}, FormatError, "7, which does not divide"),
        ("dflash2", {"dflash.selector_top_k": None}, {}, FormatError, "selector_top_k is missing"),
        ("dflash2", {}, {"blk.2.ffn_conv_base": np.ones((3, 2, 256))}, FormatError, r"256, 3, 2\]"),
        ("dflash2", {}, {"selector_predecessor.weight": None}, UnsupportedError, "has no use"),
        ("dspark", {}, {"markov_w2.weight": None}, FormatError, "markov_w2.weight is missing"),
        ("dspark", {}, {"markov_w1.weight": np.ones((9, 64))}, FormatError, r"\[64, 9\]"),
        ("dspark", {}, {"conf_proj.weight": None}, FormatError, "conf_proj.weight is missing"),
        ("dspark", {}, {"domino_up.weight": np.ones((9, 64))}, UnsupportedError, "domino_up"),
        ("dspark", {}, token_table([4, 2, 4]), FormatError, "d2t holds token 4 twice"),
        ("dspark", {}, token_table([4, VOCABULARY]), MismatchError, "d2t holds ids from 4 to 509"),
        ("dspark", {}, token_table([1]) | {"d2t": np.ones(1)}, FormatError, "of type I64"),
        ("domino", {"dflash.domino.plain_prefix": None}, {}, FormatError, "prefix is missing"),
        ("domino", {"draftline.format_version": 2}, {}, UnsupportedError, "format_version is 2"),
        ("dflash", {"lilicorr.rank": 4}, {}, UnsupportedError, "LiliCorr"),
    ],
)
def test_a_faulty_head(load, tiny, tmp_path, kind, keys, tensors, error, message):
    path = models.rewrite(tiny(kind), tmp_path / "bad.gguf", keys, tensors)
    with pytest.raises(error, match=rf"bad\.gguf: .*{message}"):
        load(tiny(), path)


def write_lucebox(source, path, architecture, stem, extra):
    own = gguf_files.metadata(source)
    dropped = ("dflash.target_layers", "dflash.block_size", "dflash.context_length")
    keys = {
        key.removeprefix("dflash."): value
        for key, value in own.items()
        if key.startswith("dflash.") and key not in dropped
    }
    keys |= {"dflash.block_size": 16, "dflash.mask_token_id": tiny_vocabulary.MASK} | extra
    names = {"fc.weight": f"{stem}fc.weight", "enc.output_norm.weight": f"{stem}hidden_norm.weight"}
    tensors = [
        Tensor(
            names.get(name, name.replace("ffn_norm", "post_attention_norm")),
            tensor.shape,
            tensor.type,
            tensor.chunks,
        )
        for name, tensor in models.stored_tensors(source).items()
    ]
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    write_gguf(path, {"general.architecture": architecture} | metadata, tensors)
    return path


GEMMA = {
    "dflash.embedding_scale": 16.0,
    "dflash.attention.sliding_window": 24,
    "dflash.attention.sliding_window_pattern": [True, True, False],
    "dflash.attention.causal_pattern": [True, True, False],
}
LAYERS = {"dflash.target_layer_ids": [0, 2]}


@pytest.mark.parametrize(
    ("architecture", "stem", "extra", "meaning"),
    [
        ("dflash-draft", "dflash_", LAYERS, {}),
        ("qwen35-dflash-draft", "dflash.", {}, {"dflash.target_layers": [2, 4]}),
        ("gemma4-dflash-draft", "dflash.", LAYERS | {"attention.sliding_window": 24}, GEMMA),
    ],
)
def test_lucebox_files(logits, tiny, tmp_path, architecture, stem, extra, meaning):
    path = write_lucebox(tiny("dflash"), tmp_path / "lucebox.gguf", architecture, stem, extra)
    assert _core.describe(path).role == "drafter"
    same = models.rewrite(tiny("dflash"), tmp_path / "same.gguf", meaning)
    assert models.same_bits(logits(path), logits(same))


YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
OWN = {
    "attention.sliding_window": 40,
    "attention.sliding_window_pattern": [True, False, True],
    "attention.causal_pattern": [True, False, True],
    "embedding_scale": 2.0,
}
NO_WINDOW = {"attention.sliding_window": None, "attention.sliding_window_pattern": None}


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({"window": 24}, NO_WINDOW | {"attention.sliding_window": 24}),
        ({"window": 0}, NO_WINDOW),
        ({"causal": True}, {"attention.causal_pattern": [True] * 3}),
        ({"causal": False}, {"attention.causal_pattern": None}),
        ({"embedding_scale": 1}, {"embedding_scale": None}),
        ({"yarn_factor": 4}, YARN | {"rope.scaling.original_context_length": 2048}),
        (
            {"yarn_factor": 4, "yarn_context": 64},
            YARN | {"rope.scaling.original_context_length": 64},
        ),
    ],
)
def test_an_option_replaces_what_the_file_says(logits, tiny, tmp_path, options, keys):
    def file(name, keys):
        prefixed = {f"dflash.{key}": value for key, value in keys.items()}
        return models.rewrite(tiny("dflash"), tmp_path / name, prefixed)

    own = file("own.gguf", OWN)
    overridden = logits(own, **options)
    assert models.same_bits(overridden, logits(file("edited.gguf", OWN | keys)))
    assert not models.same_bits(overridden, logits(own))


def test_a_factor_of_one_turns_yarn_off(logits, tiny, tmp_path):
    keys = YARN | {"rope.scaling.original_context_length": 64, "rope.scaling.yarn_attn_factor": 2.0}
    prefixed = {f"dflash.{key}": value for key, value in keys.items()}
    path = models.rewrite(tiny("dflash"), tmp_path / "yarn.gguf", prefixed)
    assert models.same_bits(logits(path, yarn_factor=1), logits(tiny("dflash")))


def test_a_window_bounds_the_draft_cache(load, tiny):
    session = load(tiny(), tiny("dflash"), draft_options=DraftOptions(window=64)).session()
    sizes = []
    for _ in range(2):
        session.eval(models.random_ids(400))
        sizes.append(session.native.draft_cache_bytes)
    assert 0 < sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"window": -1}, ValueError, "window must be at least 0"),
        ({"pool": 2.0}, TypeError, "pool must be an integer"),
        ({"causal": 1}, TypeError, "causal must be True or False"),
        ({"embedding_scale": float("nan")}, ValueError, "embedding_scale must be from"),
        ({"yarn_factor": 0.5}, ValueError, "yarn_factor must be from 1"),
        ({"yarn_context": 64}, ValueError, "needs a yarn_factor"),
        ({"pool": 16}, ValueError, "only a Domino drafter has a candidate pool"),
    ],
)
def test_a_bad_option(logits, tiny, options, error, message):
    with pytest.raises(error, match=message):
        logits(tiny("dspark"), **options)


def test_options_need_a_block_drafter(load, tiny):
    with pytest.raises(ValueError, match="lookup needs a drafter to stand in for"):
        load(tiny(), "ngram", draft_options=DraftOptions(lookup=False))
    with pytest.raises(ValueError, match="need a block drafter, but the draft is ngram"):
        load(tiny(), "ngram", draft_options=DraftOptions(window=8))
    with pytest.raises(TypeError, match="draft_options must be a DraftOptions"):
        load(tiny(), tiny("dflash"), draft_options={"window": 8})
