"""Every architecture's state is that of token-by-token decoding, however it was reached."""

import random

import numpy as np
import pytest

from draftline.synth.shapes import SHAPES, WITH_MTP
from support import models
from support.models import PAST_A_RING, state

TARGETS = [
    name.removeprefix("tiny-")
    for name, layout in SHAPES.items()
    if name.startswith("tiny-") and layout.architecture != "dflash" and name not in WITH_MTP
]
DRAFTS = 7
PAGE = 64
WINDOW = 24  # of the tiny targets that have one
HOT = {"temperature": 4.0, "seed": 5, "ignore_eos": True}


def one_by_one(model, text, lengths):
    """The logits of every row, and the state at each of `lengths`."""
    logits, states = [], {}
    with model.session(draft=False) as session:
        for length, id in enumerate(text):
            if length in lengths:
                states[length] = state(session)
            logits.append(session.eval([id]))
    assert len(set(states.values())) == len(lengths)
    return np.concatenate(logits), states


@pytest.mark.parametrize("target", TARGETS)
def test_every_accepted_count_at_every_offset_around_the_edges(load, tiny, target):
    model, text = load(tiny(target)), models.random_ids(PAGE + DRAFTS + 3)
    starts = [start for edge in (WINDOW, PAGE) for start in range(edge - DRAFTS - 1, edge + 1)]
    logits, states = one_by_one(model, text, range(len(text)))
    session = model.session(draft=False)
    for start in [0, 1, 2, *starts]:
        session.native.append(text[len(session.tokens) : start])
        for kept in range(1, DRAFTS + 2):
            wrong = [abs(id - 1) for id in text[start + kept : start + DRAFTS + 1]]
            verified = session.eval(text[start : start + kept] + wrong)
            assert models.same_bits(verified[:kept], logits[start : start + kept]), (start, kept)
            session.rewind(start + kept)
            assert not session.native.prefill(), "the accepted rows must not be run again"
            assert state(session) == states[start + kept], (start, kept)
            session.rewind(start)


@pytest.mark.parametrize("target", TARGETS)
def test_direct_and_replay_equal_plain_decoding_at_every_accepted_count(load, tiny, target):
    model, prompt = load(tiny(target)), models.random_ids(9)
    options = HOT | {"max_tokens": PAGE + 9, "logprobs": 3}
    plain = model.session(draft=False)
    expected = plain.generate(prompt, **options)
    counts = [*range(DRAFTS), None]
    # Each order meets the edges, and the end of a recurrent layer's log, at other offsets.
    for wrong_at in (counts, counts[::-1], counts[3:] + counts[:3]):
        for commit in ("direct", "replay"):
            draft = models.scripted(prompt + expected.tokens, DRAFTS, wrong_at)
            with model.session(draft=draft, draft_tokens=DRAFTS, commit=commit) as session:
                reply = session.generate(prompt, **options)
                assert (reply.tokens, reply.logprobs) == (expected.tokens, expected.logprobs)
                assert reply.stats.accepted[DRAFTS - 1] > 0
                assert state(session) == state(plain), (wrong_at, commit)


@pytest.mark.parametrize("target", TARGETS)
def test_any_rewind_equals_token_by_token_decoding(load, tiny, target):
    model = load(tiny(target))
    # Each goes on to the first length, strays by a reply, and comes back to the second.
    moves = [(100, 100), (104, 103), (200, 192), (230, 191), (PAST_A_RING + 100, 769)]
    moves += [(770, 195), (200, 129), (140, 128), (130, 2), (70, 63), (64, 0)]
    text = models.random_ids(PAST_A_RING + 101)
    logits, states = one_by_one(model, text, {back for _, back in moves})
    session, rng = model.session(draft="ngram", draft_tokens=DRAFTS), random.Random(0)
    for ahead, back in moves:
        session.generate(text[:ahead], max_tokens=rng.choice([1, 2, 12]), **HOT)
        session.rewind(back)
        assert state(session) == states[back], (ahead, back)
        assert models.same_bits(session.eval(text[back : back + 3]), logits[back : back + 3])


def test_recurrent_memory_follows_the_longest_draft_and_is_freed(load, tiny):
    model, sizes = load(tiny("qwen35")), []
    layout = SHAPES["tiny-qwen35"]
    matrices = sum(layout.recurrent) * layout.value_heads * layout.state_size**2 * 4
    session = model.session(draft=False)
    for rows in (1, 16, 3):
        session.eval(models.random_ids(rows))
        sizes.append(session.native.target_cache_bytes)
    assert matrices < sizes[0] < sizes[1] == sizes[2] < 1.6 * matrices
    session.reset()
    assert session.native.target_cache_bytes == 0
