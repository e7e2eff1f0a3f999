"""Sampled tokens follow the target's distribution, whatever the drafter proposes."""

import numpy as np
import pytest

from support import models

LENGTH = 1000


@pytest.fixture
def constant(load, tmp_path):
    """Loads a model that gives every position the same logits."""
    return lambda logits: load(models.write_bigram(tmp_path / "m.gguf", [logits] * len(logits)))


def draw(session, count, **options):
    replies = [
        session.generate([0], max_tokens=LENGTH, seed=seed, **options)
        for seed in range(count // LENGTH)
    ]
    return np.array([reply.tokens for reply in replies])


def assert_frequencies(tokens, weights):
    expected = np.array(weights) / sum(weights)
    observed = np.bincount(tokens.ravel(), minlength=len(expected)) / tokens.size
    margin = 4.5 * np.sqrt(expected * (1 - expected) / tokens.size)
    assert (np.abs(observed - expected) <= margin).all(), observed


def disagreeing(model):
    return model.session(draft=lambda tokens: [0, 2, 0], draft_tokens=3)


def test_a_drafter_that_disagrees_adds_no_bias(constant):
    probabilities = [0.1, 0.6, 0.3]
    model = constant(np.log(probabilities))
    tokens = draw(disagreeing(model), 100_000, temperature=1.0)
    assert_frequencies(tokens, probabilities)
    pairs = 3 * tokens[:, 0::2] + tokens[:, 1::2]
    assert_frequencies(pairs, np.outer(probabilities, probabilities).ravel())
    assert np.array_equal(tokens[:10], draw(model.session(draft=False), 10_000, temperature=1.0))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"temperature": 0.5}, [25, 1600, 100, 900, 225]),
        ({"top_k": 2}, [0, 40, 0, 30, 0]),
        ({"top_p": 0.8}, [0, 40, 0, 30, 15]),
        ({"top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0, 40, 10, 30, 15]),
        ({"top_k": 3, "top_p": 0.8}, [0, 40, 0, 30, 0]),  # top-p counts within what top-k kept
        ({"temperature": 0.5, "min_p": 0.2}, [0, 16, 0, 9, 0]),  # filters see tempered logits
        ({"top_k": 1000}, [5, 40, 10, 30, 15]),
    ],
)
def test_each_filter_keeps_its_tokens_in_proportion(constant, options, weights):
    model = constant(np.log([0.05, 0.4, 0.1, 0.3, 0.15]))
    assert_frequencies(draw(disagreeing(model), 5000, **{"temperature": 1.0} | options), weights)


@pytest.mark.parametrize(
    ("logits", "expected"),
    [([9, 8, 7, 6, 1], [1, 2, 3, 0, 0]), ([-2, -2.5, -3, -3.5, -9], [1, 2, 3, 0, 0])],
)
def test_the_penalty_sees_the_prompt_and_the_drafts_before_each_row(constant, logits, expected):
    model = constant(logits)
    perfect = model.session(draft=models.scripted([0, *expected]), draft_tokens=4)
    for session, passes in ((model.session(), 5), (perfect, 1)):
        reply = session.generate([0], max_tokens=5, repetition_penalty=2)
        assert (reply.tokens, reply.stats.passes) == (expected, passes)


def test_a_tie_goes_to_the_lowest_id(constant):
    assert constant([0, 2, 1, 2]).session().generate([0], max_tokens=3).tokens == [1, 1, 1]


def test_a_fresh_seed_is_recorded_and_repeats_the_reply(constant):
    session = constant([0, 0, 0, 0]).session()
    first, second = (session.generate([0], max_tokens=64, temperature=1) for _ in range(2))
    assert first.seed != second.seed
    assert first.tokens != second.tokens
    again = session.generate([0], max_tokens=64, temperature=1, seed=first.seed)
    assert (again.tokens, again.seed) == (first.tokens, first.seed)


def test_all_64_bits_of_the_seed_count(constant):
    session = constant([0, 0, 0, 0]).session()
    seeds = (0, 2**32, 2**63, 2**64 - 1)
    replies = [session.generate([0], max_tokens=32, temperature=1, seed=seed) for seed in seeds]
    assert len({tuple(reply.tokens) for reply in replies}) == len(seeds)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"temp": 0.6, "top_p": 0.95}, {"temperature": 0.6, "top_p": 0.95}),
        ({"top_k": 3, "penalty_repeat": 0.0}, {"temperature": 1.0, "top_k": 3}),
        ({}, {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}),
    ],
)
def test_the_models_own_sampling_fills_in_what_is_not_given(load, tiny, tmp_path, keys, expected):
    keys = {f"general.sampling.{key}": value for key, value in keys.items()}
    model = load(models.rewrite(tiny(), tmp_path / "m.gguf", keys))
    assert model.recommended_sampling == expected

    def tokens(**options):
        return model.session().generate([1], seed=3, max_tokens=30, **options).tokens

    assert tokens(sampling="model") == tokens(**expected) != tokens()
    assert tokens(sampling="model", temperature=0) == tokens()
