"""The promise: a token's logits and state depend only on the tokens before it."""

import random

import pytest

from draftline import _core
from draftline.audit import audit
from draftline.synth.weights import synthesize
from support import models

CHUNKINGS = [(2,), (3, 1, 7), (4, 5, 6), (8, 9), (16,), (17, 31, 33), (64,), (65,), (1000,)]
# Hot enough that the shared noise lets a random block drafter be right.
HOT = {"temperature": 4.0, "seed": 5}
SAMPLINGS = {
    "greedy": {},
    "greedy-penalty": {"repetition_penalty": 1.5},
    "warm": {"temperature": 0.8, "seed": 1},
    "hot": HOT,
    "top-k": HOT | {"top_k": 200},
    "top-p": HOT | {"top_p": 0.8},
    "min-p": HOT | {"min_p": 0.2},
    "penalty": HOT | {"repetition_penalty": 1.5},
    "all": HOT | {"top_k": 300, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2},
}


def states(session):
    return session.native.target_state(), session.native.draft_state()


def fresh(model, tokens):
    """A session that has only ever seen `tokens`."""
    session = model.session()
    session.native.append(tokens)
    return session


def assert_equals_fresh(model, session):
    other = fresh(model, session.tokens)
    logits = session.native.propose(7).logits  # of fewer rows, if its draft length is fixed
    assert models.same_bits(logits, other.native.propose(7).logits[: len(logits)])
    assert states(session) == states(other)
    other.close()


@pytest.mark.parametrize("quant", models.TYPES)
def test_any_chunking_equals_one_row_at_a_time(load, tiny, quant):
    session = load(tiny("qwen3", quant), tiny("dflash", quant)).session()
    ids = models.random_ids(140)
    expected = models.eval_in_chunks(session, ids, [1])
    expected_states = states(session)
    assert all(any(state) for state in expected_states)
    for sizes in CHUNKINGS:
        session.reset()
        assert models.same_bits(models.eval_in_chunks(session, ids, sizes), expected), sizes
        assert states(session) == expected_states, sizes


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3"])
def test_a_long_prefill_equals_one_row_at_a_time(load, tiny, architecture):
    model = load(tiny(architecture, "Q4_K_M"))
    ids = models.random_ids(1100)
    single = model.session()
    expected = models.eval_in_chunks(single, ids, [1])
    prefilled = fresh(model, ids[:-9])
    assert models.same_bits(prefilled.eval(ids[-9:]), expected[-9:])
    assert states(prefilled) == states(single)


@pytest.mark.parametrize("quant", ["F16", "Q8_0", "Q5_1", "Q4_K_M"])
@pytest.mark.parametrize("kernels", _core.cpu_kernels())
def test_threads_change_nothing_on_any_instruction_set(load, tiny, kernels, quant):
    ids, results = models.random_ids(70), []
    for threads, sizes in ((1, [1]), (2, [16, 1, 5]), (3, [70]), (7, [33])):
        paths = tiny("qwen3", quant), tiny("dflash", quant)
        model = load(*paths, device="cpu", kernels=kernels, threads=threads)
        assert f"{kernels}, {threads} thread" in model.description
        session = model.session()
        logits = models.eval_in_chunks(session, ids, sizes)
        results.append((logits.tobytes(), session.native.propose(7).logits.tobytes()))
        results[-1] += states(session)
        model.close()
    assert all(result == results[0] for result in results)


def test_graphs_equal_eager_execution(load, tiny, placement):
    if placement["device"] != "cuda":
        pytest.skip("only CUDA captures graphs")
    results = []
    for kernels in (None, "eager"):
        session = load(tiny(), tiny("dflash"), kernels=kernels).session(draft_tokens=7)
        reply = session.generate(models.random_ids(9), max_tokens=150, ignore_eos=True, **HOT)
        results.append((reply.tokens, reply.stats.accepted, states(session)))
    assert results[0] == results[1]


def test_layers_of_full_width_are_exact(load, placement, tmp_path):
    """Races between warps show only where blocks compete for an SM."""
    if placement["device"] != "cuda":
        pytest.skip("needs a GPU; tiny models already keep a CPU's threads busy")
    files = {"qwen3.5-35b-a3b": "Q4_K_M", "qwen3.5-35b-a3b-dflash": "Q8_0"}
    for shape, quant in files.items():
        synthesize(shape, quant, tmp_path / shape, layers=12)
    model = load(*(tmp_path / shape for shape in files))
    mismatches = [
        (seed, check.name, check.mismatch)
        for seed in range(10)
        for check in audit(
            model, models.random_ids(24, seed=seed), max_tokens=32, temperature=0.8, seed=seed
        )
        if check.mismatch
    ]
    for shape in files:
        (tmp_path / shape).unlink()  # 7 GB, which pytest would keep
    assert mismatches == []


@pytest.mark.parametrize("commit", ["direct", "replay"])
def test_every_accepted_count_leaves_the_state_of_plain_decoding(load, tiny, commit):
    model = load(tiny("qwen3", "Q4_K_M"))
    prompt, plain = models.random_ids(55), model.session(draft=False)
    text = prompt + plain.generate(prompt, max_tokens=40, ignore_eos=True).tokens
    for accepted in range(16):
        draft = models.scripted(text, 15, wrong_at=[accepted])
        session = model.session(draft=draft, draft_tokens=15, commit=commit)
        stream = session.stream(prompt, max_tokens=40, ignore_eos=True)
        assert len(next(stream).tokens) == accepted + 1
        assert session.tokens == text[: len(prompt) + accepted + 1]
        assert states(session) == states(fresh(model, session.tokens))


def test_a_4_bit_target_gives_the_same_800_tokens_at_every_draft_length(load, tiny):
    model = load(tiny("llama", "Q4_0"))
    prompt, plain = models.random_ids(10), model.session(draft=False)
    expected = plain.generate(prompt, max_tokens=800, ignore_eos=True).tokens
    assert len(set(expected)) > 50
    for count in (*range(1, 17), 31, 63):
        draft = models.scripted(prompt + expected, count, wrong_at=[None, None, count // 2])
        session = model.session(draft=draft, draft_tokens=count)
        reply = session.generate(prompt, max_tokens=800, ignore_eos=True)
        assert reply.tokens == expected, count
        assert reply.stats.accepted[count - 1] > 0
        assert states(session) == states(plain), count


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_plain_direct_and_replay_agree_for_every_kind_of_drafter(load, tiny, sampling):
    model = load(tiny(), tiny("dflash", window=24))
    options = SAMPLINGS[sampling] | {"max_tokens": 80, "ignore_eos": True}
    prompt = models.random_ids(60) * 2  # so that lookups have something to find
    plain = model.session(draft=False)
    expected = plain.generate(prompt, **options).tokens
    script = models.scripted(prompt + expected, wrong_at=[None, 0, 3, 6, 1])
    for draft, count in ((True, 15), (True, 3), (True, None), ("ngram", 5), (script, 7)):
        for commit in ("direct", "replay"):
            with model.session(draft=draft, draft_tokens=count, commit=commit) as session:
                reply = session.generate(prompt, **options)
                assert reply.tokens == expected, (draft, count, commit)
                assert session.native.target_state() == plain.native.target_state()
                assert count is None or reply.stats.drafted[count - 1] > 0
                if draft is script or (draft is True and count and options.get("temperature") == 4):
                    assert sum(reply.stats.accepted) > 5
                if draft is True:
                    assert_equals_fresh(model, session)


@pytest.mark.parametrize("window", [None, 24, 100])
def test_a_rewound_session_equals_a_fresh_one(load, tiny, window):
    model = load(tiny(), tiny("dflash", window=window))
    session = model.session(draft_tokens=15)
    # Back within the window, within the ring, past the ring, to a page's edge, and to nothing.
    for seed, (grow_to, rewind_to) in enumerate(
        [(450, 445), (450, 390), (400, 130), (330, 256), (260, 65), (70, 64), (300, 0)]
    ):
        prompt = session.tokens + models.random_ids(3, seed=seed)
        session.generate(prompt, max_tokens=grow_to - len(prompt), ignore_eos=True, **HOT)
        session.rewind(rewind_to)
        assert len(session.tokens) == rewind_to
        assert_equals_fresh(model, session)


@pytest.mark.parametrize("window", [10, 70, 130])
def test_any_series_of_rewinds_and_appends_equals_a_fresh_session(load, tiny, window):
    model, choose = load(tiny(), tiny("dflash", window=window)), random.Random(window).choice
    session = model.session()
    for seed in range(60):
        held = len(session.tokens)
        length = min(max(0, held + choose([-300, -130, -64, -20, -1, 1, 30, 70, 200, 600])), 800)
        if length <= held:
            session.rewind(length)
        else:
            session.native.append(models.random_ids(length - held, seed=seed))
        # State is computed on demand, so it may lag by part of a prefill, or by several moves.
        choose(
            [session.native.prefill, lambda: None, lambda: assert_equals_fresh(model, session)]
        )()


def test_a_reused_prefix_changes_nothing(load, tiny):
    model = load(tiny(), tiny("dflash"))
    session, first = model.session(), models.random_ids(100)
    options = SAMPLINGS["all"] | {"max_tokens": 20, "ignore_eos": True}
    opening = session.generate(first, **options)
    assert opening.stats.reused_tokens == 0
    # The last token of a prompt is always run again, and that of a reply was never run.
    for prompt, reused in (
        ([*first, *opening.tokens, 1, 2, 3], 119),
        (first, 99),
        (first[:70] + models.random_ids(30, seed=1), 70),
        (first[1:], 0),
    ):
        reply = session.generate(prompt, **options)
        assert reply.stats.reused_tokens == reused
        assert reply.tokens == model.session(draft=False).generate(prompt, **options).tokens
        assert session.tokens == prompt + reply.tokens
        assert_equals_fresh(model, session)


def test_the_context_size_changes_nothing(load, tiny):
    model, ids = load(tiny()), models.random_ids(100)
    assert models.same_bits(model.session(context=100).eval(ids), model.session().eval(ids))


@pytest.mark.real
@pytest.mark.parametrize("count", [400, 800])
@pytest.mark.parametrize("sampling", ["greedy", "warm"])
def test_plain_direct_and_replay_agree_on_smollm2(load, smollm2, sampling, count):
    model = load(smollm2, "auto", threads=2)
    question = {400: "Write a Python class for a queue.", 800: "Explain how TCP works, in detail."}
    messages = [{"role": "user", "content": question[count]}]
    options = SAMPLINGS[sampling] | {"max_tokens": count, "ignore_eos": True}
    plain = model.session(draft=False)
    expected = plain.chat(messages, **options)
    assert len(expected.tokens) == count
    for commit in ("direct", "replay"):
        with model.session(draft_tokens=7, commit=commit) as session:
            reply = session.chat(messages, **options)
            assert (reply.tokens, reply.text) == (expected.tokens, expected.text)
            assert sum(reply.stats.accepted) > 10
            assert session.native.target_state() == plain.native.target_state()


@pytest.mark.real
def test_smollm2_answers_a_question(load, smollm2):
    session = load(smollm2, "auto", threads=2).session()
    reply = session.chat([{"role": "user", "content": "What is the capital of France?"}])
    assert "Paris" in reply.text
    assert reply.finish_reason == "stop"
