"""Who gets the next step, counted in steps and rows."""

import pytest

from support import models
from support.batches import HOT, drain, essence, solo

ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


def until_a_token(batch, ticket):
    """The steps and the rows of prefill that the request waited for."""
    before, steps = batch.prefilled_tokens, 1
    while ticket not in batch.advance(0):
        steps += 1
    return steps, batch.prefilled_tokens - before


def test_a_short_request_passes_a_long_prompt(load, tiny, placement):
    batch = load(tiny()).batch()
    batch.submit(models.random_ids(2000))
    batch.advance(0)
    most = 64 if placement["device"] == "cpu" else 512
    assert batch.prefilled_tokens == most, "the longest that a newcomer waits for a step to end"
    steps, rows = until_a_token(batch, batch.submit(models.random_ids(20, seed=1)))
    assert (steps, rows) == (1, 19 if placement["device"] == "cpu" else 512)


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill(load, tiny, placement):
    batch = load(tiny()).batch()
    stream, long = batch.submit([1], **ENDLESS), batch.submit(models.random_ids(1000))
    chunks, rows = {}, [0]
    while long not in chunks:
        chunks = batch.advance(0)
        assert chunks[stream].tokens
        rows.append(batch.prefilled_tokens - sum(rows))
    assert max(rows) == (32 if placement["device"] == "cpu" else 256)


def test_short_prompts_do_not_starve_a_long_one(load, tiny):
    batch = load(tiny()).batch(concurrency=64)
    long = batch.submit(models.random_ids(600), max_tokens=1)
    for step in range(4 * 10):
        for number in range(9):
            batch.submit(models.random_ids(64, seed=1 + 9 * step + number), max_tokens=1)
        if long in batch.advance(0):
            return
    pytest.fail("the long prompt gets one step in four")


@pytest.mark.parametrize(
    "newcomer", [{"max_tokens": 1}, ENDLESS | {"cache_scope": "other"}], ids=["short", "client"]
)
def test_a_backlog_holds_up_neither_short_work_nor_another_client(load, tiny, newcomer):
    batch = load(tiny()).batch(concurrency=8)
    for id in range(96):
        batch.submit([id], **ENDLESS)
    batch.advance(0)
    assert until_a_token(batch, batch.submit([7, 7], **newcomer))[0] == 1
    assert batch.running == 8


def test_a_request_is_not_held_for_the_whole_of_long_replies(load, tiny):
    batch = load(tiny()).batch(concurrency=2)
    tickets = [batch.submit([id], **ENDLESS) for id in range(3)]
    assert until_a_token(batch, tickets[2])[0] == 257
    served = [ticket for _ in range(30) for ticket in batch.advance(0)]
    assert [served.count(ticket) for ticket in tickets] == [20] * 3


def test_clients_share_the_places_equally(load, tiny):
    batch = load(tiny()).batch(concurrency=4)
    scopes = ["a"] * 20 + ["b"] * 20
    for id, scope in enumerate(scopes):
        batch.submit([id], cache_scope=scope, **ENDLESS)
    assert sorted(batch.advance(0)) == [0, 1, 20, 21]


@pytest.mark.parametrize(("target", "budget"), [("qwen3", 704), ("lfm2", 704)])
def test_preempted_requests_finish_within_the_budget(load, tiny, target, budget):
    model = load(tiny(target), tiny("qwen3"))
    requests = [
        (models.random_ids(250, seed=seed), HOT | {"seed": seed, "max_tokens": 220})
        for seed in range(3)
    ]
    batch, seen = model.batch(cache_tokens=budget, draft_tokens=3), []
    for prompt, options in requests:
        batch.submit(prompt, **options)
    replies = drain(batch, each_step=lambda: seen.append((batch.cached_tokens, batch.cached_bytes)))
    assert list(map(essence, replies)) == solo(model, requests)
    assert batch.preemptions > 0
    assert max(tokens for tokens, _ in seen) <= budget
    assert max(size for _, size in seen) <= batch.cache_bytes


def test_small_requests_pass_one_that_waits_for_memory_but_do_not_starve_it(load, tiny):
    batch = load(tiny()).batch(cache_tokens=512)
    batch.submit(models.random_ids(200), max_tokens=20, ignore_eos=True)
    large = batch.submit(models.random_ids(450, seed=1), max_tokens=20, ignore_eos=True)
    passed = set()
    for step in range(60):
        batch.submit([step], max_tokens=20, ignore_eos=True)
        if large in (chunks := batch.advance(0)):
            assert len(passed) > 1
            return
        passed |= chunks.keys()
    pytest.fail("the large request was the earliest for long enough")
