"""Requests that share passes get the replies that they would get alone."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from draftline import Batch, Chunk, ContextError, DeviceError, StateError
from draftline.cli.main import main
from draftline.generation import Generation
from support import models
from support.batches import HOT, drain, essence, mixed_requests, solo, total


@pytest.mark.parametrize(
    ("drafter", "draft_tokens"),
    [
        *((None, None), ("ngram", 4), ("dflash", None), ("dflash", 15), ("sliding", 3)),
        *(("dflash2", 5), ("dspark", 5), ("domino", 5)),
    ],
)
def test_mixed_requests_get_their_solo_plain_replies(load, tiny, drafter, draft_tokens):
    files = {kind: tiny(kind) for kind in ("dflash", "dflash2", "dspark", "domino")}
    files["sliding"] = tiny("dflash", window=40)
    model = load(tiny(), files.get(drafter, drafter))
    requests = mixed_requests(36)
    requests.insert(9, (models.random_ids(700), HOT | {"seed": 1, "max_tokens": 9}))
    requests.insert(20, ([5, 6, 7] * 9, {"max_tokens": 30}))
    batch, sizes = model.batch(concurrency=11, draft_tokens=draft_tokens), set()
    replies = drain(batch, requests, lambda: sizes.add(batch.running))
    assert list(map(essence, replies)) == solo(model, requests)
    assert max(sizes) == 11
    assert (total(replies, "drafted") > 0) == (drafter is not None)
    if drafter in files and draft_tokens:
        assert 0 < total(replies, "accepted") < total(replies, "drafted")


@pytest.mark.parametrize(("concurrency", "drafts"), [(8, 15), (32, 3), (128, 0)])
def test_drafts_shrink_to_fit_a_full_batch(load, tiny, concurrency, drafts):
    model, prompts = load(tiny(), tiny("dflash")), [[id] for id in range(concurrency)]
    options = HOT | {"seed": 3, "max_tokens": 17}
    batch = model.batch(concurrency=concurrency, draft_tokens=15)
    for prompt in prompts:
        batch.submit(prompt, **options)
    replies = drain(batch)
    assert list(map(essence, replies)) == solo(model, [(prompt, options) for prompt in prompts])
    # The first to finish never saw the batch thin out.
    assert min(len(reply.stats.drafted) for reply in replies) == drafts


@pytest.mark.parametrize("drafter", [None, "dflash"])
def test_requests_wait_for_a_full_cache_and_all_finish(load, tiny, drafter):
    model = load(tiny(), drafter and tiny(drafter))
    # Several fit at first, but no two fit by the end, and the last outgrows the cache alone.
    requests = [
        (models.random_ids(20 + seed, seed=seed), HOT | {"seed": seed, "max_tokens": count})
        for seed, count in enumerate([120, 130, 20, 140, 110, 400])
    ]
    batch, seen = model.batch(cache_tokens=256, draft_tokens=drafter and 3), []
    for prompt, options in requests:
        batch.submit(prompt, **options)
    replies = drain(batch, each_step=lambda: seen.append((batch.cached_tokens, batch.running)))
    assert list(map(essence, replies)) == solo(model, requests, context=256)
    assert len(replies[-1].tokens) == 256 - 25
    assert max(cached for cached, _ in seen) == 256
    assert max(running for _, running in seen) == (3 if drafter else 4)


def test_memory_follows_the_tokens_in_use(load, tiny):
    batch = load(tiny()).batch()
    for id in range(8):
        batch.submit([id] * 8, max_tokens=2000, ignore_eos=True)
    batch.advance(0)
    assert (batch.running, batch.cached_tokens) == (8, 8 * 64)


def test_a_later_request_reuses_the_conversation_that_it_continues(load, tiny):
    model, options = load(tiny()), {"max_tokens": 5, "ignore_eos": True}
    batch, prompts = model.batch(), [[9, *models.random_ids(50, seed=seed)] for seed in range(3)]
    firsts = [drain(batch, [(prompt, options)])[0] for prompt in prompts]
    requests = [(p + first.tokens + [7], options) for p, first in zip(prompts, firsts, strict=True)]
    replies = drain(batch, requests)
    assert [reply.stats.reused_tokens for reply in replies] == [55] * 3
    assert list(map(essence, replies)) == solo(model, requests)


@pytest.mark.parametrize("target", ["qwen3", "qwen35"])
@pytest.mark.parametrize("concurrency", [1, 4])
def test_a_prefix_is_reused_only_within_its_cache_scope(load, tiny, target, concurrency):
    prompt = models.random_ids(200)
    with load(tiny(target)).batch(concurrency=concurrency) as batch:

        def reused(scope):
            (reply,) = drain(batch, [(prompt, {"max_tokens": 1, "cache_scope": scope})])
            return reply.stats.reused_tokens

        assert [reused(scope) for scope in ("alice", "", "mallory")] == [0, 0, 0]
        assert reused("mallory") > 100


def test_cancelling_frees_the_place(load, tiny):
    model, requests = load(tiny()), [([3], {"max_tokens": 5})]
    batch = model.batch(concurrency=1)
    running, waiting = (batch.submit([id], max_tokens=2000, ignore_eos=True) for id in (1, 2))
    assert list(batch.advance(0)) == [running]
    for ticket in (running, waiting, running):
        batch.cancel(ticket)
    assert len(batch) == 0
    assert list(map(essence, drain(batch, requests))) == solo(model, requests)
    with pytest.raises(ValueError, match="ticket must be at most 2"):
        batch.cancel(3)


def test_generate_batch_takes_text_ids_and_messages_beside_other_threads(load, tiny):
    model, options = load(tiny(), tiny("dflash")), HOT | {"seed": 1, "max_tokens": 20}
    messages = [{"role": "user", "content": "hello"}]
    session = model.session(draft=False)
    prompts = ["the", [4, 5], messages]
    expected = [
        list(session.stream(prompt, **options | {"seed": reply.seed}))[-1].reply
        for prompt, reply in zip(prompts, model.generate_batch(prompts, **options), strict=True)
    ]

    def answer(concurrency):
        return list(map(essence, model.generate_batch(prompts, concurrency=concurrency, **options)))

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, [1, 2, 3])) == [list(map(essence, expected))] * 3
    assert model.generate_batch([]) == []


def test_each_prompt_of_a_batch_has_a_seed_of_its_own(load, tiny):
    model, options = load(tiny()), HOT | {"max_tokens": 8}
    replies = [r for seed in (0, 1) for r in model.generate_batch([[1]] * 8, seed=seed, **options)]
    assert len({tuple(reply.tokens) for reply in replies}) == 16
    assert replies[0].seed == 0
    assert (
        model.session().generate([1], seed=replies[5].seed, **options).tokens == replies[5].tokens
    )


def test_several_samples_of_each_prompt_and_a_list_of_seeds(load, tiny):
    model, options = load(tiny()), HOT | {"max_tokens": 6}
    replies = model.generate_batch([[1], [2]], n=3, seed=7, **options)
    seeds = [reply.seed for reply in replies]
    assert len(set(seeds)) == 6
    requests = [([1 + index // 3], options | {"seed": seed}) for index, seed in enumerate(seeds)]
    assert list(map(essence, replies)) == solo(model, requests)
    again = model.generate_batch([[2]], n=2, seed=seeds[:3:-1], **options)
    assert list(map(essence, again)) == list(map(essence, replies[:3:-1]))
    with pytest.raises(ValueError, match="one for each of 2 replies, not 6"):
        model.generate_batch([[2]], n=2, seed=seeds)


def test_ctrl_c_amid_a_step_loses_no_chunk(load, tiny, monkeypatch):
    model, collect = load(tiny()), Generation.collect
    requests = [([id], {"max_tokens": 3, "logprobs": 1}) for id in (1, 2)]
    expected, batch, chunks = solo(model, requests), model.batch(), {0: [], 1: []}

    def interrupted(generation):
        chunk = collect(generation)
        signal.raise_signal(signal.SIGINT)
        return chunk

    monkeypatch.setattr(Generation, "collect", interrupted)
    for prompt, options in requests:
        batch.submit(prompt, **options)
    while len(batch):
        with pytest.raises(KeyboardInterrupt):
            batch.advance(0)
        assert len(batch) > 0
        for ticket, chunk in batch.advance(0).items():
            chunks[ticket].append(chunk)
    joined = map(Chunk.join, chunks.values())
    assert [(c.tokens, c.text, c.reply.finish_reason, c.logprobs) for c in joined] == expected


@pytest.mark.parametrize(
    ("error", "message"), [(KeyboardInterrupt, "2 of 3"), (DeviceError, "out of memory")]
)
def test_ctrl_c_or_a_failure_keeps_the_finished_replies(load, tiny, monkeypatch, error, message):
    model, advance = load(tiny()), Batch.advance
    expected = solo(model, [([id], {"max_tokens": 4}) for id in (1, 2)])

    def interrupted(batch):
        if len(batch) == 1:
            raise error("out of memory")
        return advance(batch)

    monkeypatch.setattr(Batch, "advance", interrupted)
    with pytest.raises(error, match=message) as caught:
        model.generate_batch([[1], [2], [3]], concurrency=1, max_tokens=4)
    assert [reply and essence(reply) for reply in caught.value.replies] == [*expected, None]


@pytest.mark.parametrize(
    ("prompts", "options", "error", "message"),
    [
        ("text", {}, TypeError, "prompts must be a list of prompts, not str"),
        ([[1], []], {}, ValueError, "prompt 1: the prompt is empty"),
        ([[1], [1] * 64], {"context": 64}, ContextError, "prompt 1: a prompt of 64 tokens"),
        ([[1]], {"top_p": 2}, ValueError, "top_p must be above 0"),
        ([[1], [2]], {"seed": "1"}, TypeError, "seed must be an integer"),
        ([[1]], {"cache_scope": 1}, TypeError, "cache_scope must be a string, not int"),
        ([[1]], {"topk": 2}, TypeError, "unexpected keyword argument 'topk'"),
        ([[1]], {"concurrency": 129}, ValueError, "concurrency must be from 1 to 128, not 129"),
        ([[1]], {"cache_tokens": 63}, ValueError, "cache_tokens must be at least 64, not 63"),
        ([[1]], {"cache_tokens": 64, "context": 65}, ValueError, "does not fit a cache of 64"),
        ([[1]], {"draft": lambda ids: []}, TypeError, "a batch's draft must be True, False or"),
        ([[1]], {"draft_tokens": 2}, ValueError, "has no drafter"),
    ],
)
def test_bad_arguments_are_refused(load, tiny, prompts, options, error, message):
    with pytest.raises(error, match=message):
        load(tiny()).generate_batch(prompts, **options)


def test_closing_the_model_closes_its_batches(load, tiny):
    model = load(tiny())
    batch = model.batch()
    batch.submit([1])
    model.close()
    for use in (batch.advance, lambda: batch.submit([1])):
        with pytest.raises(StateError, match="the batch is closed"):
            use()


def test_bench_measures_each_level_drafted_and_plain(tiny, placement, capsys):
    command = ["bench", "-m", str(tiny()), "-d", str(tiny("dflash")), "-t", "1", "-n", "8"]
    command += ["--device", placement["device"], "--limit", "3", "--concurrency", "1", "2"]
    assert main([*command, "--json"]) == 0
    loads = json.loads(capsys.readouterr().out)["concurrency"]
    assert [(load["concurrency"], load["mode"], load["requests"]) for load in loads] == [
        (1, "plain", 6),
        (1, "drafted", 6),
        (2, "plain", 9),
        (2, "drafted", 9),
    ]
    assert all(0 < load["median_first_token_ms"] <= load["p95_reply_ms"] for load in loads)
    assert main(command) == 0
    assert "Every reply had the tokens of solo plain decoding." in capsys.readouterr().out


@pytest.mark.real
def test_the_bundled_drafter_is_accepted_in_a_batch(load, smollm2):
    model = load(smollm2, "auto")
    prompts = [[{"role": "user", "content": f"Count from {n} to 20."}] for n in range(1, 6)]
    replies = model.generate_batch(prompts, max_tokens=16, draft_tokens=3, logprobs=1)
    session = model.session(draft=False)
    for prompt, reply in zip(prompts, replies, strict=True):
        assert essence(reply) == essence(session.chat(prompt, max_tokens=16, logprobs=1))
    assert total(replies, "accepted") > 0
