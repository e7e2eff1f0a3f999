"""What a later prompt reuses on targets that forget, which have only their checkpoints.

A checkpoint stands 8 tokens before the last of a prompt or before a fork, and two are kept.
"""

import pytest

from support import models
from support.batches import drain, essence, solo
from support.models import PAST_A_RING, state

HOT = {"temperature": 4.0, "seed": 5, "ignore_eos": True}
SHORT = HOT | {"max_tokens": 5, "logprobs": 0}
SYSTEM = models.random_ids(300)


def question(number, length=80):
    """No two begin alike."""
    return [number, *models.random_ids(length - 1, seed=number)]


def reused(model, session, prompt):
    """Also checks the reply and the state, and then goes on as a long reply would."""
    reply = session.generate(prompt, **SHORT)
    with model.session() as fresh:
        assert essence(reply) == essence(fresh.generate(prompt, **SHORT))
        assert state(session) == state(fresh)
        assert session.native.draft_state() == fresh.native.draft_state()
    session.native.append(models.random_ids(PAST_A_RING, seed=2))
    state(session)
    return reply.stats.reused_tokens


@pytest.mark.parametrize("target", ["qwen35", "gemma4"])
def test_a_checkpoint_serves_a_prompt_that_rewrites_the_last_turn(load, tiny, target):
    model = load(tiny(target), tiny("dflash", window=40))
    session, first = model.session(), models.random_ids(100)
    second = first[:-4] + models.random_ids(90, seed=1)
    prompts = [first, second, second, second[:150] + first, first[:80]]
    assert [reused(model, session, prompt) for prompt in prompts] == [0, 91, 177, 91, 0]


def test_a_conversation_that_only_grows_is_never_run_again(load, tiny):
    model, prompt = load(tiny("qwen35")), models.random_ids(20)
    text = prompt + model.session().generate(prompt, max_tokens=12, **HOT).tokens
    session = model.session(draft=models.scripted(text, 15), draft_tokens=15)
    session.generate(prompt, max_tokens=12, **HOT)
    session.rewind(25)  # as a stop inside the block does
    assert session.generate([*text[:25], 1, 2], max_tokens=1).stats.reused_tokens == 25


@pytest.mark.parametrize("target", ["qwen35", "gemma4"])
def test_a_prompt_that_is_only_prefilled_takes_its_checkpoint(load, tiny, target):
    model, system = load(tiny(target)), models.random_ids(200)
    session = model.session()
    session.generate(system, max_tokens=0)
    for seed in (1, 2):
        prompt = system + models.random_ids(700, seed=seed)
        reply = session.generate(prompt, max_tokens=4, **HOT)
        assert reply.stats.reused_tokens >= 191
        assert reply.tokens == model.session().generate(prompt, max_tokens=4, **HOT).tokens


@pytest.mark.parametrize("target", ["qwen35", "gemma4", "deepseek4"])
def test_a_common_opening_is_computed_twice_and_then_reused(load, tiny, target):
    model = load(tiny(target), None if target == "deepseek4" else tiny("dflash", window=40))
    session = model.session()
    counts = [reused(model, session, SYSTEM + question(number)) for number in range(4)]
    assert counts == [0, 0, 292, 292]


@pytest.mark.parametrize(("turns", "expected"), [(3, 292), (5, 0)])
def test_an_opening_is_kept_until_the_conversation_outweighs_it(load, tiny, turns, expected):
    model = load(tiny("qwen35"))
    session, prompt = model.session(), SYSTEM + question(1)
    reused(model, session, SYSTEM + question(0))
    reused(model, session, prompt)
    for turn in range(turns):
        last, prompt = prompt, prompt + question(2 + turn)
        assert reused(model, session, prompt) == len(last) - 9
    assert reused(model, session, SYSTEM + question(9)) == expected


def test_a_prompt_whose_ending_is_replaced_every_turn_reuses_the_rest(load, tiny):
    model = load(tiny("qwen35"))
    session = model.session()
    prompts = [SYSTEM[:length] + question(length, 20) for length in (100, 180, 260, 300)]
    assert [reused(model, session, prompt) for prompt in prompts] == [0, 0, 92, 172]


def steps_to_a_token(session, prompt):
    """Either model reads 512 tokens a step, so this shows what a drafting model lacked."""
    stream, steps = session.stream(prompt, max_tokens=9, **HOT), 1
    while not stream._generation.advance(0).tokens:
        steps += 1
    stream.close()
    return steps


def test_a_drafting_model_reuses_a_common_opening_too(load, tiny):
    session = load(tiny("qwen35"), tiny("qwen35")).session(draft_tokens=3)
    prompts = [models.random_ids(1300) + question(number) for number in range(3)]
    assert [steps_to_a_token(session, prompt) for prompt in prompts] == [3, 4, 1]


def test_a_drafting_model_keeps_its_checkpoint_when_it_catches_up(load, tiny):
    session, prompt = load(tiny(), tiny("qwen35")).session(draft_tokens=3), models.random_ids(1300)
    assert steps_to_a_token(session, prompt) == 3
    for number in range(2):
        session.eval(question(number))
        session.propose(0)
    assert steps_to_a_token(session, prompt[:-4] + question(2)) == 1


def test_a_later_request_resumes_from_the_checkpoint_of_its_own_conversation(load, tiny):
    model, options = load(tiny("qwen35")), {"max_tokens": 5, "ignore_eos": True}
    batch, system = model.batch(), models.random_ids(70)
    prompts = [system + models.random_ids(30, seed=seed) for seed in (1, 2)]
    for prompt in prompts:
        drain(batch, [(prompt, options)])
    requests = [([*prompt[:-3], 7, 8, 9, 10], options) for prompt in prompts]
    replies = drain(batch, requests)
    assert [reply.stats.reused_tokens for reply in replies] == [91, 91]
    assert list(map(essence, replies)) == solo(model, requests)


@pytest.mark.parametrize("together", [False, True])
def test_requests_learn_of_a_common_opening_from_each_other(load, tiny, together):
    model = load(tiny("qwen35"), tiny("dflash"))
    batch = model.batch(cache_tokens=1 << 20)
    requests = [(SYSTEM + question(number), SHORT) for number in range(3)]
    if together:
        batch.submit(requests[0][0], **SHORT)
        batch.submit(requests[1][0], **SHORT)
        replies = drain(batch)
    else:
        replies = drain(batch, requests[:1]) + drain(batch, requests[1:2])
    replies += drain(batch, requests[2:])
    assert [reply.stats.reused_tokens for reply in replies] == [0, 0, 292]
    assert list(map(essence, replies)) == solo(model, requests)
