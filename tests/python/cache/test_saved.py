"""Forks and saved sessions, and the file format, which later releases must go on reading."""

import copy
import os
import shutil
import stat
import struct

import pytest
import xxhash

from draftline import (
    ContextError,
    Error,
    FormatError,
    MismatchError,
    UnsupportedError,
    _core,
    identity,
)
from support import models
from support.batches import drain, essence, solo

HOT = {"temperature": 4.0, "seed": 5, "ignore_eos": True, "max_tokens": 9, "logprobs": 0}
PROMPT = models.random_ids(200)
PAIRS = [
    ("qwen3", None, None),
    ("qwen3", "dflash", 40),
    ("qwen35", "dflash", None),
    ("gemma4", "qwen35", None),
    ("deepseek4", None, None),
]


def seal(body):
    return body + struct.pack("<Q", xxhash.xxh3_64_intdigest(body))


def continues_like_a_fresh_session(model, session):
    """Returns how many tokens it had to compute again."""
    prompt, options = [*session.tokens, 1, 2], HOT | {"trace": True}
    reply, fresh = session.generate(prompt, **options), model.session(draft_tokens=3)
    expected = fresh.generate(prompt, **options)
    assert essence(reply) == essence(expected)
    assert [step.drafts for step in reply.trace] == [step.drafts for step in expected.trace]
    assert models.state(session) == models.state(fresh)
    assert session.native.draft_state() == fresh.native.draft_state()
    return len(prompt) - 3 - reply.stats.reused_tokens


@pytest.fixture
def saved(load, tiny, tmp_path):
    model = load(tiny(), "ngram")
    session = model.session(draft_tokens=3)
    session.generate(PROMPT, **HOT)
    session.save(tmp_path / "chat.state")
    return model, session, tmp_path / "chat.state"


@pytest.mark.parametrize(("target", "drafter", "window"), PAIRS)
def test_forks_and_loaded_sessions_recompute_nothing(load, tiny, tmp_path, target, drafter, window):
    files = tiny(target), tiny(drafter, window=window) if drafter else "ngram"
    model = load(*files)
    session = model.session(draft_tokens=3)
    session.generate(PROMPT, **HOT)
    session.save(tmp_path / "chat.state")
    forks = [session.fork(), copy.copy(session)]
    loaded = load(*files, threads=2).load_session(tmp_path / "chat.state", draft_tokens=3)
    assert forks[0].tokens == loaded.tokens == session.tokens
    # Writing over the shared pages, in the original or in a fork, must not reach the others.
    session.generate([*PROMPT[:-3], 5, 5, 5, 5], **HOT)
    forks[1].generate(forks[1].tokens + models.random_ids(models.PAST_A_RING, seed=1), **HOT)
    for each in (forks[0], loaded):
        assert continues_like_a_fresh_session(model, each) == 0
    continues_like_a_fresh_session(model, session)


@pytest.mark.parametrize("target", ["qwen35", "gemma4"])
def test_checkpoints_are_saved_too(load, tiny, tmp_path, target):
    model = load(tiny(target), "ngram")
    session = model.session(draft_tokens=3)
    session.generate(PROMPT, **HOT)
    session.generate(session.tokens + models.random_ids(models.PAST_A_RING, seed=1), **HOT)
    session.save(tmp_path / "chat.state")
    loaded = model.load_session(tmp_path / "chat.state", draft_tokens=3)
    loaded.rewind(len(PROMPT))
    assert continues_like_a_fresh_session(model, loaded) == 0


@pytest.mark.parametrize("target", ["qwen3", "gemma4"])
def test_a_forks_file_holds_nothing_of_the_originals_later_text(load, tiny, tmp_path, target):
    model, files = load(tiny(target), tiny("dflash")), set()
    for secret in ([1, 2, 3], [4, 5, 6]):
        session = model.session()
        session.eval(PROMPT[:70])
        fork = session.fork()
        session.eval(secret)
        fork.eval([7])
        fork.save(tmp_path / "fork.state")
        files.add((tmp_path / "fork.state").read_bytes())
    assert len(files) == 1


def test_an_empty_session(load, tiny, tmp_path):
    model = load(tiny("qwen35"), tiny())
    model.session().fork().save(tmp_path / "empty.state")
    assert model.load_session(tmp_path / "empty.state").tokens == []


def test_the_format_is_as_documented(saved, tmp_path):
    model, session, path = saved
    data, count = path.read_bytes(), len(session.tokens)
    model_id = identity.model_digest(model.path).encode()
    assert data[:28] == b"DRAFTSES" + struct.pack("<II", 1, count) + model_id
    assert list(struct.unpack_from(f"<{count}i", data, 40)) == session.tokens
    assert data == seal(data[:-8])
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_version_1_file_from_another_build_keeps_its_tokens(load, tiny, tmp_path):
    (sample := tmp_path / "sample.gguf").write_bytes(bytes(range(256)) * 5)
    assert identity.model_digest(sample) == "4627c3559354", "saved files name their model by this"
    model, path = load(tiny(), "ngram"), tmp_path / "old.state"
    header = b"DRAFTSES\1\0\0\0\3\0\0\0" + identity.model_digest(model.path).encode()
    path.write_bytes(seal(header + b"other build!\7\0\0\0\1\1\0\0\2\0\0\0" + b"its own layout"))
    session = model.load_session(path, draft_tokens=3)
    assert session.tokens == [7, 257, 2]
    assert continues_like_a_fresh_session(model, session) == 2
    assert model.batch().load_prefix(path) == 0


def test_another_drafter_or_instruction_set_recomputes(load, tiny, saved, placement):
    _, session, path = saved
    others = [load(tiny(), tiny("dflash"))]
    if placement["device"] == "cpu":
        isas = [isa for isa in _core.cpu_kernels() if isa not in others[0].description]
        others += [load(tiny(), "ngram", kernels=isa) for isa in isas[:1]]
    for model in others:
        loaded = model.load_session(path, draft_tokens=3)
        assert continues_like_a_fresh_session(model, loaded) == len(session.tokens) - 1


def test_another_model_is_refused_by_its_content_and_not_its_name(load, tiny, saved, tmp_path):
    _, session, path = saved
    same = shutil.copy(tiny(), tmp_path / "renamed.gguf")
    assert load(same).load_session(path).tokens == session.tokens
    data = bytearray(same.read_bytes())
    data[-1000] ^= 1
    (tmp_path / "tuned.gguf").write_bytes(data)
    with pytest.raises(MismatchError, match=r"chat\.state was saved with another model"):
        load(tmp_path / "tuned.gguf").load_session(path)


def test_a_session_names_the_model_that_was_loaded_even_if_its_file_is_replaced(
    load, tiny, tmp_path
):
    model = load(shutil.copy(tiny(), path := tmp_path / "m.gguf"))
    shutil.copy(tiny(quant="Q4_0"), tmp_path / "new.gguf").replace(path)
    model.session().save(tmp_path / "chat.state")
    with pytest.raises(MismatchError):
        load(path).load_session(tmp_path / "chat.state")


@pytest.mark.parametrize(
    ("damage", "error", "message"),
    [
        (lambda data: data[:-1], FormatError, "is damaged or cut short"),
        (lambda data: data[:20], FormatError, "is damaged or cut short"),
        (lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:], FormatError, "damaged"),
        (lambda data: b"", FormatError, "is not a saved session"),
        (lambda data: seal(data[:8] + b"\2" + data[9:-8]), UnsupportedError, "format version 2"),
        (lambda data: seal(data[:100]), FormatError, "fewer than its 209 tokens"),
        (lambda data: seal(data[:-999]), FormatError, "its cache"),
        (lambda data: seal(data[:876] + b"\1" + data[877:-8]), FormatError, "this model's shape"),
    ],
)
def test_a_damaged_file_is_a_clear_error(saved, damage, error, message):
    model, _, path = saved
    path.write_bytes(damage(path.read_bytes()))
    for load in (model.load_session, model.batch().load_prefix):
        with pytest.raises(error, match=message) as caught:
            load(path)
        assert "chat.state" in str(caught.value)


def test_other_mistakes(saved, tmp_path):
    model, session, path = saved
    with pytest.raises(FileNotFoundError, match="no saved session"):
        model.load_session(tmp_path / "typo.state")
    with pytest.raises(ContextError, match="209 tokens do not fit the context of 100"):
        model.load_session(path, context=100)
    assert model.batch(context=100).load_prefix(path) == 0
    with pytest.raises(ValueError, match="exists and is not a saved session"):
        session.save(model.path)
    with pytest.raises(TypeError, match="path must be a string or a path"):
        session.save(None)


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    _, session, path = saved
    before = path.read_bytes()
    session.rewind(5)

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Error, match=r"cannot write .*chat\.state: No space left"):
        session.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("target", "drafter", "window"), PAIRS)
def test_prefixes_outlast_their_batch(load, tiny, tmp_path, target, drafter, window):
    model = load(tiny(target), drafter and tiny(drafter, window=window))
    with model.batch(cache_tokens=1 << 20) as batch:
        drain(batch, [(PROMPT, HOT | {"cache_scope": "alice"})])
        (prefix,) = batch.prefixes()
        batch.save_prefix(prefix, tmp_path / "prefix")
    assert (prefix.scope, prefix.tokens[:200]) == ("alice", PROMPT)
    assert model.load_session(tmp_path / "prefix").tokens == prefix.tokens
    batch = model.batch(cache_tokens=1 << 20)
    assert batch.load_prefix(tmp_path / "prefix", "alice") == len(prefix.tokens)
    prompt = [*PROMPT[:-3], 1, 2]
    replies = drain(batch, [(prompt, HOT | {"cache_scope": scope}) for scope in ("alice", "bob")])
    assert [reply.stats.reused_tokens for reply in replies] == [197, 0]
    assert list(map(essence, replies)) == solo(model, [(prompt, HOT)] * 2)
