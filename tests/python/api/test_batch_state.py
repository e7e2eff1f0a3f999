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


@pytest.mark.parametrize(("target", "running"), [("qwen3", 10), ("qwen35moe", 3)])
def test_recurrent_state_is_charged(load, tiny, target, running):
    batch = load(tiny(target)).batch(cache_tokens=640, draft=False)
    for id in range(10):
        batch.submit([id], max_tokens=5, ignore_eos=True)
    seen = []
    assert len(drain(batch, each_step=lambda: seen.append(batch.running))) == 10
    assert max(seen) == running
