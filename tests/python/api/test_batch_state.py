"""Batches on targets whose state is more than pages: recurrent layers, and windows."""

import pytest

from support import models
from support.batches import HOT, drain, essence, mixed_requests, solo, total

ROOMY = 1 << 20


@pytest.mark.parametrize(
    ("target", "drafter"),
    [
        *(("qwen35", drafter) for drafter in ("dflash", "dflash2", "dspark", "domino")),
        ("qwen35moe", None),
        ("gemma4", "gemma4-dflash"),
    ],
)
def test_mixed_requests_get_their_solo_plain_replies(load, tiny, target, drafter):
    model = load(tiny(target), drafter and tiny(drafter))
    requests = mixed_requests(14, most_tokens=25)
    requests.insert(5, (models.random_ids(300), HOT | {"seed": 1, "max_tokens": 9}))
    batch = model.batch(concurrency=5, cache_tokens=ROOMY, draft_tokens=drafter and 5)
    sizes = set()
    replies = drain(batch, requests, lambda: sizes.add(batch.running))
    assert list(map(essence, replies)) == solo(model, requests)
    assert max(sizes) == 5
    if drafter:
        assert 0 < total(replies, "accepted") < total(replies, "drafted")


def most_running(model, cache_tokens):
    batch = model.batch(cache_tokens=cache_tokens)
    for id in range(3):
        batch.submit([id])
    batch.advance(0)
    return batch.running


def room_for_two(model):
    """The least budget, in pages, that lets two short requests run together."""
    low, high = 1, ROOMY // 64
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if most_running(model, 64 * middle) > 1 else (middle + 1, high)
    return low


@pytest.mark.parametrize("drafter", [None, "dflash"])
def test_recurrent_state_is_charged_and_can_be_evicted(load, tiny, drafter):
    model = load(tiny("qwen35moe"), drafter and tiny(drafter))
    pages = room_for_two(model)
    assert pages > 10, "two requests without recurrent state need two pages"
    # Both start. The second waits as they grow, and is put out when the first needs its room.
    requests = [
        (models.random_ids(40 + seed, seed=seed), HOT | {"seed": seed, "max_tokens": count})
        for seed, count in enumerate([260, 120, 10])
    ]
    batch, seen = model.batch(cache_tokens=64 * (pages + 1)), []
    for prompt, options in requests:
        batch.submit(prompt, **options)
    replies = drain(batch, each_step=lambda: seen.append((batch.running, batch.cached_tokens)))
    assert list(map(essence, replies)) == solo(model, requests)
    assert max(running for running, _ in seen) == 2
    assert (1, 5 * 64) in seen
