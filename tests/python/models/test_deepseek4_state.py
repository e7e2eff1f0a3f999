"""Speculation leaves DeepSeek-V4's compressor state and caches as plain decoding does."""

from dataclasses import dataclass

import numpy as np
import pytest

import draftline
from support import models
from support.models import state

LENGTH = 812
DRAFTS = 5
PROMPT = models.random_ids(9)
OPTIONS = {"temperature": 4.0, "seed": 5, "ignore_eos": True, "logprobs": 5}
# A pass from each of these has a block of 128 close in another of its rows, or just outside them.
# Blocks of 4 close at every offset among them too.
STARTS = [start for edge in (128, 256, 768) for start in range(edge - DRAFTS - 2, edge + 1)]
COUNTS = [*range(DRAFTS), None]  # of accepted drafts; None is all


@dataclass
class Plain:
    text: list
    logprobs: list  # by position
    logits: np.ndarray
    states: dict  # by length


@pytest.fixture(scope="module")
def model(tiny, placement):
    paths = tiny("deepseek4", "IQ2_XXS"), tiny("deepseek4-dspark", "IQ2_XXS")
    with draftline.Model(*paths, **placement) as model:
        yield model


@pytest.fixture(scope="module")
def plain(model):
    """One token at a time."""
    with model.session(draft=False) as session:
        reply = session.generate(PROMPT, max_tokens=LENGTH - len(PROMPT), **OPTIONS)
        text, logits, states = PROMPT + reply.tokens, [], {}
        wanted = {LENGTH} | {start + more for start in STARTS for more in range(DRAFTS + 3)}
        session.reset()
        for length, id in enumerate(text, 1):
            logits.append(session.eval([id]))
            if length in wanted:
                states[length] = state(session)
    assert len(set(states.values())) == len(wanted)
    return Plain(text, [None] * len(PROMPT) + reply.logprobs, np.concatenate(logits), states)


@pytest.mark.parametrize("commit", ["direct", "replay"])
@pytest.mark.parametrize("drafter", ["scripted", "dspark"])
def test_a_long_reply_equals_plain_decoding(model, plain, drafter, commit):
    draft = drafter == "dspark" or models.scripted(plain.text, DRAFTS, [*COUNTS, 1])
    with model.session(draft=draft, draft_tokens=DRAFTS, commit=commit) as session:
        reply = session.generate(PROMPT, max_tokens=LENGTH - len(PROMPT), **OPTIONS)
        assert PROMPT + reply.tokens == plain.text
        assert reply.logprobs == plain.logprobs[len(PROMPT) :]
        assert state(session) == plain.states[LENGTH]
    assert 0 < reply.stats.accepted[-1] < reply.stats.accepted[0] < reply.stats.drafted[0]


@pytest.mark.parametrize("commit", ["direct", "replay"])
def test_every_accepted_count_at_every_offset_around_the_boundaries(model, plain, commit):
    script = models.scripted(plain.text, DRAFTS, COUNTS)
    anchors = []

    def draft(tokens):  # in the first step of each reply
        return script(tokens) if anchors and anchors.pop() == len(tokens) - 1 else []

    with model.session(draft=draft, draft_tokens=DRAFTS, commit=commit) as session:
        for start in STARTS:
            for count in COUNTS:
                anchors.append(start)
                end = start + DRAFTS + 2
                reply = session.generate(plain.text[: start + 1], max_tokens=DRAFTS + 1, **OPTIONS)
                assert sum(reply.stats.drafted) == DRAFTS
                assert sum(reply.stats.accepted) == (DRAFTS if count is None else count)
                assert reply.tokens == plain.text[start + 1 : end], (start, count)
                assert reply.logprobs == plain.logprobs[start + 1 : end], (start, count)
                assert state(session) == plain.states[end], (start, count)


def test_a_verifying_pass_gives_plain_logits_and_is_taken_back_for_nothing(model, plain):
    with model.session(draft=False) as session:
        for start in STARTS:
            session.native.append(plain.text[len(session.tokens) : start])
            for end in range(start + 1, start + DRAFTS + 2):
                wrong = [abs(id - 1) for id in plain.text[end : start + DRAFTS + 1]]
                logits = session.eval(plain.text[start:end] + wrong)
                assert models.same_bits(logits[: end - start], plain.logits[start:end]), (
                    start,
                    end,
                )
                session.rewind(end)
                assert not session.native.prefill(), "the accepted rows must not be run again"
                assert state(session) == plain.states[end], (start, end)
                session.rewind(start)
