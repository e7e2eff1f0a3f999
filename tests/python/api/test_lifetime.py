"""Threads, interrupts, abandoned streams and closing."""

import copy
import gc
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import draftline
from draftline import ContextError, DeviceError, StateError, _core
from support import memory, models

USES = {
    "generate": lambda session: session.generate([1]),
    "chat": lambda session: session.chat([{"role": "user", "content": "hello"}]),
    "stream": lambda session: session.stream([1]),
    "eval": lambda session: session.eval([1]),
    "propose": lambda session: session.propose(1),
    "tokens": lambda session: session.tokens,
    "rewind": lambda session: session.rewind(0),
    "reset": lambda session: session.reset(),
}


@pytest.fixture(scope="module")
def endless(tiny, tmp_path_factory):
    """A target whose context no test will reach the end of."""
    path = tmp_path_factory.mktemp("endless") / "m.gguf"
    return models.rewrite(tiny(), path, {"qwen3.context_length": 2**20})


def tokens_of(session, prompt=(1, 2, 3), count=30):
    options = {"temperature": 3.0, "seed": 0, "repetition_penalty": 1.1, "ignore_eos": True}
    return session.generate(prompt, max_tokens=count, **options).tokens


def test_sessions_in_different_threads_get_their_own_replies(load, tiny):
    model = load(tiny(), tiny("dflash"))
    prompts = [models.random_ids(20 + seed, seed=seed) for seed in range(8)]

    def answer(prompt):
        with model.session(draft_tokens=len(prompt) % 4) as session:
            return tokens_of(session, prompt, 80)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, prompts)) == list(map(answer, prompts))


def test_a_session_in_use_is_busy(load, tiny):
    model, entered, released = load(tiny()), threading.Event(), threading.Event()

    def draft(tokens):
        entered.set()
        released.wait()
        return []

    session = model.session(draft=draft, draft_tokens=1)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(tokens_of, session)
        entered.wait()
        try:
            for use in USES.values():
                with pytest.raises(StateError, match="busy"):
                    use(session)
        finally:
            released.set()
    assert running.result() == tokens_of(model.session())


def test_a_draft_function_cannot_reenter_its_session_but_can_close_it(load, tiny):
    model = load(tiny())
    session = model.session(draft=lambda tokens: session.reset(), draft_tokens=1)
    with pytest.raises(StateError, match="busy"):
        session.generate([1])
    session = model.session(draft=lambda tokens: model.close() or [], draft_tokens=1)
    with pytest.raises(StateError, match="closed"):
        session.generate([1])


def test_a_later_call_ends_an_abandoned_stream(load, tiny):
    model = load(tiny())
    session = model.session()
    stream = session.stream([1, 2], ignore_eos=True)
    seen = next(stream).tokens
    # Neither looking nor a refused call ends it.
    assert session.tokens == [1, 2, *seen]
    with pytest.raises(ValueError, match="top_p"):
        session.generate([1], top_p=2)
    assert next(stream).tokens

    assert tokens_of(session) == tokens_of(model.session())
    with pytest.raises(StateError, match="a later call on its session"):
        next(stream)
    assert stream.reply is None


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_session_is_independent(load, tiny, duplicate):
    model = load(tiny())
    session = model.session(context=100)
    session.eval([1, 2, 3])
    other = duplicate(session)
    logits = other.eval([4])
    assert (session.tokens, other.tokens, other.context) == ([1, 2, 3], [1, 2, 3, 4], 100)
    other.close()
    assert models.same_bits(session.eval([4]), logits)
    with pytest.raises(TypeError, match="a batch cannot be copied"):
        duplicate(model.batch())


@pytest.mark.parametrize("with_tokenizer", [True, False])
@pytest.mark.parametrize("replace", [shutil.move, shutil.copy], ids=["renamed", "in place"])
def test_a_model_ignores_what_replaces_its_file(load, tiny, tmp_path, with_tokenizer, replace):
    write = models.rewrite if with_tokenizer else models.strip_tokenizer
    keys = {"tokenizer.ggml.eos_token_id": 7, "tokenizer.chat_template": "old"}
    model = load(write(tiny(), tmp_path / "m.gguf", keys))
    replace(models.rewrite(tiny(), tmp_path / "new.gguf"), model.path)
    assert 7 in model.end_tokens
    assert model.has_tokenizer == with_tokenizer
    if with_tokenizer:
        ids = model.tokenizer.encode_chat([{"role": "user", "content": "hello"}])
        assert model.tokenizer.decode(ids) == "old"


def test_a_stream_keeps_its_model_alive(tiny, placement):
    stream = draftline.Model(tiny(), **placement).session().stream([1], max_tokens=3)
    gc.collect()
    assert sum(len(chunk.tokens) for chunk in stream) == 3


@pytest.mark.parametrize("closed", ["session", "model"])
def test_closing_twice_is_harmless_and_use_afterwards_is_refused(load, tiny, closed):
    model = load(tiny(), "ngram")
    session = model.session()
    stream = session.stream([1])
    for _ in range(2):
        (session if closed == "session" else model).close()
    for use in (*USES.values(), lambda _: next(stream)):
        with pytest.raises(StateError, match="the session is closed"):
            use(session)
    if closed == "model":
        with pytest.raises(StateError, match="the model is closed"):
            model.session()


def test_closing_ends_a_call_in_another_thread(load, endless):
    model, entered = load(endless), threading.Event()
    session = model.session(draft=lambda tokens: entered.set() or [], draft_tokens=1)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(tokens_of, session, count=100_000)
        entered.wait()
        model.close()
    with pytest.raises(StateError, match="closed"):
        running.result()


def test_a_session_in_a_cycle_with_its_draft_function_is_collected(load, tiny):
    model, holder = load(tiny()), []
    holder.append(model.session(draft=lambda tokens, holder=holder: []))
    alive = weakref.ref(holder[0])
    del holder
    gc.collect()
    assert alive() is None


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_closing_frees_the_memory_even_if_the_objects_live_on(load, tiny, placement):
    gpu = memory.Gpu() if placement["device"] == "cuda" else None
    path, kept, sizes = tiny("qwen3", "F32"), [], []
    for round_ in range(20):
        model = load(path, tiny("dflash") if round_ % 2 else tiny())
        stream, batch = model.session().stream([1, 2, 3], ignore_eos=True), model.batch()
        batch.submit([1, 2, 3], ignore_eos=True)
        for _ in range(3):  # on CUDA, until a graph is captured
            kept.append((model, stream, next(stream), batch, batch.advance(0)))
        model.close()
        sizes.append((memory.of_process(), gpu.used() if gpu else 0))
    for late, early in zip(sizes[-1], sizes[3], strict=True):
        assert late - early < 3 * path.stat().st_size


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_has_the_cpu_but_not_the_gpu(load, tiny):
    model = load(tiny(), tiny("dflash"), threads=2)
    session = model.session()
    expected = tokens_of(session)

    def in_child():
        if model.device == "cpu":
            assert tokens_of(session) == tokens_of(model.session()) == expected
        else:
            with pytest.raises(DeviceError, match="CUDA failed"):
                tokens_of(session)
        model.close()

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
    assert tokens_of(session) == expected


@pytest.mark.parametrize("architecture", ["qwen3", "qwen35", "gemma4"])
def test_a_session_outlives_a_full_context_and_a_failing_draft_function(load, tiny, architecture):
    model, prompt = load(tiny(architecture)), models.random_ids(70)
    plain = model.session(context=100, draft=False)
    expected = plain.generate(prompt, ignore_eos=True).tokens
    draft, failures = models.scripted(prompt + expected, 3), [KeyboardInterrupt, ZeroDivisionError]

    def failing(tokens):
        if len(tokens) > 80 and failures:
            raise failures.pop()
        return draft(tokens)

    session = model.session(context=100, draft=failing, draft_tokens=3)
    with pytest.raises(ZeroDivisionError):
        session.generate(prompt, ignore_eos=True)
    with pytest.raises(KeyboardInterrupt):
        list(session.stream(session.tokens, ignore_eos=True))
    session.generate(session.tokens, ignore_eos=True)
    assert session.tokens == prompt + expected
    for use in (lambda: session.generate(session.tokens), lambda: session.eval([1])):
        with pytest.raises(ContextError, match="context of 100"):
            use()
    assert session.generate(prompt, ignore_eos=True).tokens == expected


@pytest.mark.parametrize(
    "ending",
    [
        "stream = session.stream([1]); next(stream)",
        "threading.Thread(target=lambda: session.generate([1], max_tokens=10**6, ignore_eos=True),"
        " daemon=True).start(); entered.wait()",
    ],
    ids=["stream", "daemon-thread"],
)
def test_exit_with_live_objects_is_silent(endless, placement, ending):
    code = f"""
import threading, draftline
model, entered = draftline.Model({str(endless)!r}, **{placement}), threading.Event()
session = model.session(draft=lambda tokens: entered.set() or [], draft_tokens=1)
{ending}
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("work", ["reply", "prompt", "eval", "propose"])
def test_ctrl_c_interrupts_and_the_session_goes_on(load, tiny, endless, work):
    model, length = load(endless, tiny("dflash")), 200_000
    session, ids = model.session(), [7] * length
    if work == "propose":
        session.native.append(ids)
    call = {
        "reply": lambda: tokens_of(session, count=length),
        "prompt": lambda: tokens_of(session, ids),
        "eval": lambda: session.eval(ids),
        "propose": lambda: session.propose(1),
    }[work]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            call()
    finally:
        timer.cancel()
        signal.signal(signal.SIGINT, handler)
    computed = session.native.target_cache_bytes / _core.describe(endless).cache_bytes_per_token
    assert computed < length
    assert work != "eval" or session.tokens == []
    assert tokens_of(session) == tokens_of(model.session())
