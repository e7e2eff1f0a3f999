"""What a later prompt reuses on targets that overwrite their state, and have only checkpoints."""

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
    assert [reused(model, session, prompt) for prompt in prompts] == [0, 96, 185, 96, 0]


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
        assert reply.stats.reused_tokens == 199
        assert reply.tokens == model.session().generate(prompt, max_tokens=4, **HOT).tokens


@pytest.mark.parametrize("target", ["qwen35", "gemma4", "deepseek4"])
def test_a_common_prefix_is_computed_twice_and_then_reused(load, tiny, target):
    model = load(tiny(target), None if target == "deepseek4" else tiny("dflash", window=40))
    session = model.session()
    counts = [reused(model, session, SYSTEM + question(number)) for number in range(4)]
    assert counts == [0, 0, 300, 300]


def test_a_long_conversation_keeps_its_prefix_and_64_mib_of_checkpoints(load, tiny, tmp_path):
    keys = {"qwen35.context_length": 4096}
    model = load(models.rewrite(tiny("qwen35"), tmp_path / "long.gguf", keys))
    session, prefix, sizes = model.session(), models.random_ids(800), []
    session.generate(prefix + question(0), max_tokens=0)
    for turns in range(1, 34):
        session.generate(prefix + models.random_ids(64 * turns, seed=1), max_tokens=0)
        sizes.append(session.native.target_cache_bytes)
    assert sizes[-1] - sizes[-2] < (sizes[2] - sizes[1]) / 2, "later turns add only their pages"
    assert 60 << 20 < sizes[-1] < 72 << 20
    assert session.generate(prefix + question(1), max_tokens=0).stats.reused_tokens == 800


@pytest.mark.parametrize("target", ["qwen35", "gemma4"])
def test_scoring_options_after_one_prefix_runs_little_of_it_again(load, tiny, target):
    session, again = load(tiny(target)).session(), []
    session.eval(SYSTEM)
    for number in range(4):
        session.eval(question(number, models.PAST_A_RING))
        session.rewind(len(SYSTEM))
        again.append(len(SYSTEM) - session.native.computed)
    assert again[0] < 64
    assert again[1:] == [0, 0, 0]


def test_a_prompt_whose_ending_is_replaced_every_turn_reuses_the_rest(load, tiny):
    model = load(tiny("qwen35"))
    session = model.session()
    prompts = [SYSTEM[:length] + question(length, 20) for length in (100, 180, 260, 300)]
    assert [reused(model, session, prompt) for prompt in prompts] == [0, 0, 100, 180]


def steps_to_a_token(session, prompt):
    """Either model reads 512 tokens a step, so this shows what a drafting model lacked."""
    stream, steps = session.stream(prompt, max_tokens=9, **HOT), 1
    while not stream._generation.advance(0).tokens:
        steps += 1
    stream.close()
    return steps


def test_a_drafting_model_reuses_a_common_prefix_too(load, tiny):
    session = load(tiny("qwen35"), tiny("qwen35")).session(draft_tokens=3)
    prompts = [models.random_ids(1300) + question(number) for number in range(3)]
    assert [steps_to_a_token(session, prompt) for prompt in prompts] == [4, 2, 1]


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
    prompts = [system + models.random_ids(80, seed=seed) for seed in (1, 2)]
    for prompt in prompts:
        drain(batch, [(prompt, options)])
    requests = [([*prompt[:-3], 7, 8, 9, 10], options) for prompt in prompts]
    replies = drain(batch, requests)
    assert [reply.stats.reused_tokens for reply in replies] == [147, 147]
    assert list(map(essence, replies)) == solo(model, requests)
