"""Ordinary models as drafters, with the target's tokenizer or another."""

import numpy as np
import pytest

from draftline import DraftOptions, MismatchError
from draftline.synth import tiny_vocabulary
from draftline.text.vocabulary import TokenType
from draftline.token_map import intersect
from support import drafters, models, vocabularies

PROMPT = models.byte_ids("the cat sat on the mat")
SETTINGS = {
    "greedy": {},
    "sampled": {"temperature": 0.9, "seed": 3},
    "filtered": {"temperature": 2, "top_k": 30, "repetition_penalty": 1.3, "seed": 4},
}


@pytest.fixture(scope="module")
def foreign(tiny, tmp_path_factory):
    """A near copy of the tiny target, with other ids and without some of its tokens."""
    path = tmp_path_factory.mktemp("foreign") / "foreign.gguf"
    return drafters.write_foreign(tiny("qwen3", "Q4_0"), path)


def generate(session, prompt=PROMPT, max_tokens=60, **options):
    return session.generate(prompt, max_tokens=max_tokens, ignore_eos=True, **options)


@pytest.mark.parametrize(
    ("target", "architecture", "setting"),
    [
        *(("qwen3", "qwen3", setting) for setting in SETTINGS),
        ("qwen3", "llama", "greedy"),
        ("qwen35", "qwen35", "filtered"),  # recurrent
        ("gemma4", "gemma4", "sampled"),  # sliding
    ],
)
def test_drafts_are_the_small_models_own_continuation(load, tiny, target, architecture, setting):
    small = tiny(architecture, "Q4_0")
    session, alone = load(tiny(target), small).session(draft_tokens=4), load(small).session()
    options, kept = SETTINGS[setting], set()
    # The second prompt parts from the first, so the drafter's cache has to go back.
    for prompt in (PROMPT, [*PROMPT[:9], 77, 78]):
        reply = generate(session, prompt, trace=True, **options)
        for cycle in reply.trace:
            text = session.tokens[: cycle.position]
            assert list(cycle.drafts) == generate(alone, text, len(cycle.drafts), **options).tokens
            kept.add(cycle.accepted)
    assert kept >= ({0, 1, 4} if architecture == target else {0})


def test_with_another_tokenizer_a_draft_is_the_best_shared_token(load, tiny, foreign):
    session, alone = load(tiny(), foreign).session(draft_tokens=5), load(foreign).session()
    masked = 0
    for anchor in models.byte_ids("abcdefgh"):
        session.reset()
        session.eval(PROMPT)
        text = [*PROMPT, anchor]
        for draft in session.propose(anchor):
            alone.reset()
            # In the order of the target's ids.
            logits = alone.eval(drafters.FOREIGN_IDS[text])[-1, drafters.FOREIGN_IDS]
            assert draft == np.where(drafters.SHARED, logits, -np.inf).argmax()
            masked += draft != logits.argmax()
            text.append(draft)
    assert masked > 0


def test_with_another_tokenizer_sampled_drafts_use_the_targets_noise(load, tiny, foreign):
    session = load(tiny(), foreign).session(draft_tokens=1)
    stats = generate(session, max_tokens=100, temperature=50, seed=1).stats
    # The noise decides alone, so a draft fails only if the target draws a token that is not shared.
    assert stats.acceptance_by_position[0] > 0.7


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("tokenizer", ["same", "another"])
def test_plain_direct_replay_and_batches_agree(load, tiny, foreign, tokenizer, setting):
    model = load(tiny(), foreign if tokenizer == "another" else tiny("qwen3", "Q4_0"))
    options, plain = SETTINGS[setting], model.session(draft=False)
    expected = generate(plain, **options).tokens
    for count, commit in ((5, "direct"), (5, "replay"), (None, "direct")):
        session = model.session(len(PROMPT) + 60, True, count, commit)
        reply = generate(session, **options)
        assert reply.tokens == expected
        assert session.native.target_state() == plain.native.target_state()
        assert count is None or 5 < sum(reply.stats.accepted) < sum(reply.stats.drafted)

    prompts = [models.random_ids(3 + 21 * seed, seed=seed) for seed in range(7)]
    options = options | {"max_tokens": 24, "ignore_eos": True, "trace": True}
    for count in (None, 3):
        replies = model.generate_batch(
            prompts, concurrency=5, cache_tokens=384, draft_tokens=count, **options
        )
        solo = [
            model.session(draft_tokens=3).generate(prompt, **options | {"seed": reply.seed})
            for prompt, reply in zip(prompts, replies, strict=True)
        ]
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in solo]
    for batched, reply in zip(replies, solo, strict=True):
        assert [each.drafts for each in batched.trace] == [each.drafts for each in reply.trace]


def test_the_drafters_cache_comes_and_goes_with_the_session(load, tiny):
    model = load(tiny(), tiny("llama"))
    session, plain = model.session(draft_tokens=2), model.session(draft=False)
    for each in (session, plain):
        generate(each, max_tokens=5)
    assert session.native.draft_cache_bytes > 0 == plain.native.draft_cache_bytes
    session.reset()
    assert session.native.draft_cache_bytes == 0


def test_padding_may_differ_and_is_never_drafted(load, tmp_path):
    size, keys = tiny_vocabulary.SIZE, tiny_vocabulary.metadata()
    padded = keys | {
        "tokenizer.ggml.tokens": [*keys["tokenizer.ggml.tokens"], "[PAD]"],
        "tokenizer.ggml.token_type": [*keys["tokenizer.ggml.token_type"], int(TokenType.UNUSED)],
    }
    logits = np.roll(np.eye(size + 1), 1, axis=1)  # each token is followed by the next
    logits[:, 7] += 0.5
    short = models.write_bigram(tmp_path / "short.gguf", logits[:size, :size], keys)
    long = models.write_bigram(tmp_path / "long.gguf", logits, padded)
    assert load(short, long).session(draft_tokens=3).propose(size - 2) == [size - 1, 7, 8]
    reply = generate(load(long, short).session(draft_tokens=3), [size - 2], 6)
    assert reply.tokens == [size - 1, size, 0, 1, 2, 3]


def test_tokens_are_matched_by_their_bytes(tmp_path):
    pairs, pieces = vocabularies.byte_pair(tmp_path), vocabularies.sentencepiece(tmp_path)
    mapped = intersect(pairs, pieces, len(pairs), len(pieces))
    own = {piece: 259 + index for index, piece in enumerate(vocabularies.SENTENCEPIECE_SCORES)}
    for text, expected in (("a", own["a"]), (" ", own["▁"]), ("\n", 3 + 10), ("ab", own["ab"])):
        (id,) = pairs.encode(text)
        assert (mapped.to_drafter[id], mapped.to_target[expected]) == (expected, id)
    assert mapped.to_target[own["cc"]] == mapped.to_target[0] == -1
    assert mapped.to_target[pieces.eos_token] == pairs.eos_token
    # The drafter is shown what it can spell of a token's ending.
    assert mapped.to_drafter[pairs.encode(" ta")[0]] == own["a"]
    assert mapped.to_drafter[tiny_vocabulary.MASK] == 3 + 10


def test_a_checkpoint_folder_may_hold_the_drafting_model(load, tmp_path, private_cache):
    pytest.importorskip("transformers")
    from support import checkpoints

    folder = checkpoints.save(checkpoints.build_target("llama"), tmp_path / "model")
    session = load(folder, f"{folder}:Q8_0").session(draft_tokens=3)
    assert generate(session, [1, 2, 3], 20).stats.acceptance_length > 2


def test_a_model_that_cannot_draft_is_refused(load, tiny, wordless, tmp_path):
    small = models.write_bigram(tmp_path / "small.gguf", np.eye(40))
    with pytest.raises(MismatchError, match=r"has 40 tokens and the target 509.*no tokenizer"):
        load(tiny(), small)
    with pytest.raises(ValueError, match=r"need a block drafter, but .* is an ordinary model"):
        load(tiny(), wordless, draft_options=DraftOptions(window=8))
