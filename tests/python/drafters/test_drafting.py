"""Drafters, their caches and their statistics."""

import numpy as np
import pytest

import draftline
from draftline import _core
from draftline.fingerprint import FINGERPRINT_KEY, fingerprint
from support import models


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 9, 2], []),  # one matching token is too weak a sign
        ([1, 2, 3, 0, 1, 2, 4, 5, 1, 2], [4, 5, 1, 2]),  # the latest of equal matches
        ([7, 1, 2, 3, 0, 1, 2, 4, 7, 1, 2], [3, 0, 1, 2]),  # the longest before the latest
        ([1, 2, 1, 2], [1, 2, 1, 2]),  # on through its own output
        ([5, 5, 5], [5, 5, 5, 5]),
        ([5], []),
    ],
)
def test_ngram_proposals(load, tiny, text, expected):
    session = load(tiny(), "ngram").session(draft_tokens=4)
    session.eval(text[:-1])
    assert session.propose(text[-1]) == expected
    assert session.tokens == text[:-1]


def test_statistics_count_drafts_by_position(load, tiny):
    model, prompt = load(tiny()), [1, 2, 3]
    plain = model.session().generate(prompt, max_tokens=14, ignore_eos=True)
    assert (plain.stats.passes, plain.stats.acceptance_length, plain.stats.drafted) == (14, 1, ())

    draft = models.scripted(prompt + plain.tokens, 3, wrong_at=[0, 1, 2, None, None])
    session = model.session(draft=draft, draft_tokens=3)
    stats = session.generate(prompt, max_tokens=14, ignore_eos=True).stats
    assert (stats.prompt_tokens, stats.generated_tokens, stats.passes) == (3, 14, 5)
    assert (stats.drafted, stats.accepted) == ((5, 5, 5), (4, 3, 2))
    assert stats.acceptance_by_position == (0.8, 0.6, 0.4)
    assert stats.acceptance_length == 2.8
    assert stats.prefill_seconds > 0
    assert stats.tokens_per_second == 14 / stats.decode_seconds


def test_a_trace_has_each_cycles_drafts_and_times(load, tiny):
    model, prompt = load(tiny(), tiny("dflash")), [1, 2, 3]
    options = {"max_tokens": 9, "ignore_eos": True}
    plain = model.session(draft=False).generate(prompt, **options)
    assert (plain.trace, plain.stats.draft_seconds) == (None, 0)

    draft = models.scripted(prompt + plain.tokens, 3, wrong_at=[0, 2, None])
    trace = model.session(draft=draft, draft_tokens=3).generate(prompt, trace=True, **options).trace
    outline = [(cycle.position, cycle.source, cycle.accepted) for cycle in trace]
    assert outline == [(3, "function", 0), (4, "function", 2), (7, "function", 3), (11, None, 0)]
    assert trace[2].drafts == tuple(plain.tokens[4:7])

    session = model.session(draft_tokens=8)
    reply = session.generate(prompt, trace=True, **options)
    stats, first = reply.stats, reply.trace[0]
    session.rewind(2)
    assert (first.source, list(first.drafts)) == ("drafter", session.propose(3)[:8])
    assert stats.draft_seconds == pytest.approx(sum(cycle.draft_seconds for cycle in reply.trace))
    assert stats.draft_seconds + stats.verify_seconds <= stats.decode_seconds
    # The drafter's pass lies inside the step, and has about as many layers as the target's.
    assert 0.02 < np.median([c.draft_seconds / c.verify_seconds for c in reply.trace]) < 50


def test_a_long_match_takes_the_place_of_a_worse_drafter(load, tiny, tmp_path):
    # With silent layers, a token decides the next, so the text soon goes round in a circle.
    silent = {
        name: np.zeros(tensor.shape)
        for name, tensor in models.stored_tensors(tiny()).items()
        if name.endswith(("attn_output.weight", "ffn_down.weight"))
    }
    target = models.rewrite(tiny(), tmp_path / "circular.gguf", tensors=silent)

    def reply(draft_tokens=None, lookup=None):
        drafter = tiny("dflash", window=20)
        model = load(target, drafter, draft_options=draftline.DraftOptions(lookup=lookup))
        session = model.session(draft_tokens=draft_tokens)
        return session.generate([1, 2], max_tokens=500, ignore_eos=True, trace=True)

    adaptive, fixed, refused = reply(), reply(draft_tokens=2), reply(lookup=False)
    assert adaptive.tokens == fixed.tokens == refused.tokens
    looked_up = [cycle.accepted for cycle in adaptive.trace if cycle.source == "ngram"]
    assert adaptive.stats.lookup_passes == len(looked_up) and sum(looked_up) > 150
    assert fixed.stats.lookup_passes == refused.stats.lookup_passes == 0


def test_a_sliding_draft_cache_stays_bounded_and_survives_rejected_blocks(load, tiny):
    model = load(tiny(), tiny("dflash", window=100))
    session, plain = model.session(draft_tokens=15), model.session(draft=False)
    per_token = _core.describe(model.draft).cache_bytes_per_token
    sizes = set()
    for length in (300, 900, 2000):
        prompt = models.random_ids(length)
        reply = session.generate(prompt, max_tokens=40, ignore_eos=True)
        assert reply.tokens == plain.generate(prompt, max_tokens=40, ignore_eos=True).tokens
        assert reply.stats.accepted[0] < reply.stats.drafted[0]
        sizes.add(session.native.draft_cache_bytes)
    (size,) = sizes
    assert 100 + 16 <= size / per_token <= 100 + 64 + 2 * 64  # the longest step, and whole pages
    session.reset()
    assert session.native.draft_cache_bytes == session.native.target_cache_bytes == 0


@pytest.mark.parametrize("commit", ["direct", "replay"])
def test_a_block_shrinks_at_the_end_of_the_context(load, tiny, commit):
    model, prompt = load(tiny(), tiny("dflash")), models.random_ids(60)
    plain = model.session(context=64, draft=False).generate(prompt, ignore_eos=True)
    assert (len(plain.tokens), plain.finish_reason) == (4, "length")
    too_many = models.scripted(prompt + plain.tokens + [9] * 8, 8)
    for draft in (True, too_many):
        session = model.session(context=64, draft=draft, draft_tokens=8, commit=commit)
        reply = session.generate(prompt, ignore_eos=True)
        assert (reply.tokens, reply.finish_reason) == (plain.tokens, "length")
        assert len(reply.stats.drafted) == 3
        assert len(session.tokens) == 64


def test_auto_takes_a_bundled_drafter_only_for_its_own_target(load, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(draftline.hub.drafters, "BUNDLED_DRAFTERS", tmp_path)
    assert load(tiny(), "auto").draft == "ngram"
    keys = {FINGERPRINT_KEY: fingerprint(_core.GgufFile(tiny()))}
    bundled = models.rewrite(tiny("dflash"), tmp_path / "bundled.gguf", keys)
    model = load(tiny("qwen3", "Q4_0"), "auto")
    assert model.draft == bundled
    assert len(model.session().propose(1)) == 15
    assert load(tiny("llama"), "auto").draft == "ngram"


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        (None, TypeError, "the draft function's result must be a list of token ids, not NoneType"),
        ([1.0], TypeError, "each token id in the draft function's result must be an integer"),
        ([509], ValueError, "509 in the draft function's result is outside the vocabulary of 509"),
        ([-(2**40)], ValueError, "is outside the vocabulary"),
    ],
)
def test_a_bad_draft_is_refused_and_harms_nothing(load, tiny, result, error, message):
    model, results = load(tiny()), [result]
    session = model.session(draft=lambda tokens: results.pop() if results else [], draft_tokens=4)
    with pytest.raises(error, match=message):
        session.generate([1, 2, 3])
    expected = model.session().generate([1, 2, 3], max_tokens=5).tokens
    assert session.generate([1, 2, 3], max_tokens=5).tokens == expected


def test_a_draft_function_may_raise_or_use_another_session(load, tiny):
    model = load(tiny())
    with pytest.raises(ZeroDivisionError):
        model.session(draft=lambda tokens: 1 / 0, draft_tokens=1).generate([1])
    helper = model.session()
    session = model.session(
        draft=lambda tokens: helper.generate(tokens, max_tokens=9, ignore_eos=True).tokens,
        draft_tokens=4,
    )
    assert session.generate([1], max_tokens=20, ignore_eos=True).stats.acceptance_length == 5


@pytest.mark.real
def test_the_bundled_drafter_is_chosen_and_beats_lookup(load, smollm2):
    model = load(smollm2, "auto", threads=2)
    assert model.draft.parent == draftline.hub.drafters.BUNDLED_DRAFTERS
    assert model.draft.stat().st_size <= 16_000_000
    messages = [{"role": "user", "content": "Write a Python function that reverses a string."}]
    trained, lookup = (
        model.session(draft=draft, draft_tokens=7).chat(messages, max_tokens=96).stats
        for draft in (True, "ngram")
    )
    assert trained.acceptance_length > max(2.5, 1.5 * lookup.acceptance_length)


def test_a_shortlist_keeps_the_logits_of_its_tokens_and_drafts_no_others(load, tiny, tmp_path):
    ids = list(range(500, 3, -7))
    listed = models.rewrite(tiny("dflash"), tmp_path / "listed.gguf", {"draftline.shortlist": ids})

    def proposal(drafter, shortlist):
        options = draftline.DraftOptions(shortlist=shortlist)
        session = load(tiny(), drafter, draft_options=options).session()
        session.eval(models.random_ids(20))
        result = session.native.propose(5)
        return result.tokens, result.logits.reshape(15, -1)

    whole_tokens, whole = proposal(tiny("dflash"), None)
    tokens, logits = proposal(listed, True)
    # A GPU scales a row by its place in a tile, which can change the last bits.
    assert logits == pytest.approx(whole[:, ids], abs=2e-3 * float(whole.std()))
    assert tokens == [ids[column] for column in logits.argmax(axis=1)] != whole_tokens
    assert proposal(listed, False)[0] == whole_tokens

    model = load(tiny(), listed)
    assert (proposal(listed, None)[0] == tokens) == (model.device == "cpu")
    options = {"max_tokens": 30, "temperature": 0.8, "seed": 1, "ignore_eos": True}
    drafted = model.session().generate([1, 2], **options)
    assert drafted.tokens == model.session(draft=False).generate([1, 2], **options).tokens
    assert drafted.stats.drafted[0] > 0


@pytest.mark.parametrize(
    ("kind", "ids", "error", "message"),
    [
        ("dflash", None, ValueError, "the drafter has no shortlist"),
        ("dflash", [1, 2, 1], draftline.FormatError, "draftline.shortlist holds token 1 twice"),
        ("dflash", [1, 509], draftline.MismatchError, "to 509, but the target has 509 tokens"),
        ("domino", [1, 2], draftline.UnsupportedError, "only for a DFlash drafter"),
    ],
)
def test_a_bad_shortlist_is_refused(load, tiny, tmp_path, kind, ids, error, message):
    path = models.rewrite(tiny(kind), tmp_path / "listed.gguf", {"draftline.shortlist": ids})
    with pytest.raises(error, match=message):
        load(tiny(), path, draft_options=draftline.DraftOptions(shortlist=True))
