"""A prefix is computed and stored once, whatever kind of state the models keep."""

import pytest

from support import models
from support.batches import drain, essence, solo

ROOMY = 1 << 20
SHORT = {"temperature": 4.0, "seed": 5, "max_tokens": 3, "logprobs": 0}
KINDS = ["qwen3", "qwen35", "gemma4"]  # dense, hybrid and sliding


def words(count, seed):
    """Ids that end no turn."""
    return [10 + id for id in models.random_ids(count, vocabulary=200, seed=seed)]


def question(number, length=24):
    """No two begin alike."""
    return [10 + number, *words(length - 1, seed=100 + number)]


def together(batch, prompts, **options):
    for prompt in prompts:
        batch.submit(prompt, **SHORT | options)
    peak = [0]
    replies = drain(batch, each_step=lambda: peak.append(batch.cached_bytes))
    return replies, max(peak)


def one_by_one(batch, prompts, **options):
    runs = [together(batch, [prompt], **options) for prompt in prompts]
    return [replies[0] for replies, _ in runs], max(peak for _, peak in runs)


@pytest.mark.parametrize("arrive", [together, one_by_one])
@pytest.mark.parametrize("target", KINDS)
def test_32_requests_compute_and_store_their_prefix_once(load, tiny, target, arrive):
    model, prefix = load(tiny(target)), words(1500, seed=0)
    prompts = [prefix + question(number) for number in range(32)]
    batch = model.batch(cache_tokens=ROOMY)
    replies, _ = arrive(batch, prompts)
    needed = len(prefix) + 32 * 24
    assert batch.prefilled_tokens <= (1.0 if arrive is together else 1.1) * needed
    assert sum(r.stats.prompt_tokens - r.stats.reused_tokens for r in replies) <= 1.1 * needed
    batch.advance(0)
    assert batch.cached_tokens == 1500 // 64 * 64 + 32 * 64, "each has one page of its own"
    assert list(map(essence, replies[::8])) == solo(model, [(p, SHORT) for p in prompts[::8]])


@pytest.mark.parametrize("target", KINDS)
def test_a_longer_prefix_adds_its_bytes_once(load, tiny, target):
    model = load(tiny(target))

    def peak(length, count):
        prompts = [words(length, seed=0) + question(number) for number in range(count)]
        return together(model.batch(cache_tokens=ROOMY), prompts)[1]

    added_alone, added_for_32 = (peak(1284, count) - peak(260, count) for count in (1, 32))
    assert 0 < added_for_32 <= 1.2 * added_alone


@pytest.mark.parametrize("target", KINDS)
def test_equal_prompts_are_prefilled_once(load, tiny, target):
    batch = load(tiny(target)).batch(cache_tokens=ROOMY)
    replies, _ = together(batch, [words(100, seed=0)] * 4)
    assert [reply.stats.reused_tokens for reply in replies] == [0, 99, 99, 99]
    assert batch.prefilled_tokens == 99


@pytest.mark.parametrize("target", KINDS)
def test_prefixes_within_prefixes_are_each_computed_once(load, tiny, target):
    batch, system = load(tiny(target)).batch(cache_tokens=ROOMY), words(200, seed=0)
    prompts = [system + question(n % 2, 300) + question(n) for n in range(8)]
    together(batch, prompts)
    assert batch.prefilled_tokens == 200 + 2 * 300 + 8 * 23


@pytest.mark.parametrize("target", KINDS)
def test_users_who_take_turns_each_reuse_their_whole_history(load, tiny, target):
    batch = load(tiny(target)).batch(cache_tokens=ROOMY)
    chats = [[*words(300, seed=0), models.EOS] for _ in range(4)]
    for turn in range(3):
        for user, chat in enumerate(chats):
            known = len(chat) if turn or user else 0
            chat += question(4 * turn + user, 90)
            (reply,), _ = together(batch, [chat], max_tokens=70, min_p=0.01)
            assert known - 64 <= reply.stats.reused_tokens <= known
            chat += reply.tokens


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("target", KINDS)
def test_editing_an_earlier_turn_recomputes_little_more_than_follows_it(load, tiny, target, shared):
    """The conversation arrives whole, so only its end tokens show where the turns are."""
    model = load(tiny(target))
    turns = [[*words(150, seed=turn), models.EOS] for turn in range(10)]
    batch, session = model.batch(cache_tokens=ROOMY), model.session()

    def answer(prompt):
        return together(batch, [prompt])[0][0] if shared else session.generate(prompt, **SHORT)

    answer([id for turn in turns for id in turn])
    for edited in (9, 7, 4, 1):
        prompt = [id for turn in turns[:edited] for id in turn] + question(edited)
        reply = answer(prompt)
        assert 151 * edited - reply.stats.reused_tokens <= 151 * (10 - edited) // 4
        assert [essence(reply)] == solo(model, [(prompt, SHORT)])


@pytest.mark.parametrize(
    ("target", "drafter", "window"),
    [
        ("qwen3", "dflash", None),
        ("qwen3", "dflash", 100),
        ("qwen35", "dflash", 100),
        ("qwen3", "qwen3", None),
        ("qwen35", "qwen35", None),
    ],
)
def test_a_drafters_cache_is_shared_too_and_drafts_as_if_fresh(load, tiny, target, drafter, window):
    model = load(tiny(target), tiny(drafter, window=window))
    options = {"max_tokens": 9, "trace": True, "ignore_eos": True}
    prompts = [words(700, seed=0) + question(number) for number in range(4)]
    batch = model.batch(cache_tokens=ROOMY, draft_tokens=3)
    replies, peak = together(batch, prompts, **options)
    assert [reply.stats.reused_tokens for reply in replies] == [0, 700, 700, 700]
    for prompt, reply in zip(prompts, replies, strict=True):
        fresh = model.session(draft_tokens=3).generate(prompt, **SHORT | options)
        assert [step.drafts for step in reply.trace] == [step.drafts for step in fresh.trace]
    if target == "qwen3":
        _, alone = together(model.batch(draft_tokens=3), prompts[:1], **options)
        _, plain = together(model.batch(draft=False), prompts[:1], **options)
        assert plain < alone < peak < 2 * alone


@pytest.mark.parametrize("target", KINDS)
def test_scopes_share_nothing_even_when_they_arrive_together(load, tiny, target):
    batch, prompt = load(tiny(target)).batch(cache_tokens=ROOMY), words(200, seed=0)
    for scope in ("alice", "mallory", "alice"):
        batch.submit(prompt, cache_scope=scope, **SHORT)
    assert [reply.stats.reused_tokens for reply in drain(batch)] == [0, 0, 199]
    assert sorted(prefix.scope for prefix in batch.prefixes()) == ["alice", "mallory"]


def test_a_request_goes_on_when_the_one_that_it_waits_for_is_cancelled(load, tiny):
    model, prompts = load(tiny("qwen35")), [words(900, seed=0) + question(n) for n in range(2)]
    batch = model.batch(cache_tokens=ROOMY)
    first, _ = (batch.submit(prompt, **SHORT) for prompt in prompts)
    batch.advance(0)
    assert batch.running == 1
    batch.cancel(first)
    assert list(map(essence, drain(batch))) == solo(model, [(prompts[1], SHORT)])
    assert batch.prefilled_tokens == 923


def test_eviction_takes_the_least_recently_used_pages_from_the_end(load, tiny):
    batch = load(tiny()).batch(cache_tokens=1024)
    old, used, new = (question(number, 380) for number in range(3))
    one_by_one(batch, [used, old, used, new])
    assert [len(prefix.tokens) for prefix in batch.prefixes()] == [382, 382, 256]
    assert batch.prefixes()[-1].tokens == old[:256]
