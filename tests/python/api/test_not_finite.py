"""Logits that are not finite end their own request with an error, and no other."""

import numpy as np
import pytest

from draftline import NumericError
from support import models
from support.batches import drain, essence, solo

(POISON,) = models.byte_ids("!")
CLEAN = {"max_tokens": 12, "ignore_eos": True}


def with_nan(source, path, tensor="token_embd.weight", row=POISON):
    """Copies an F32 model with one NaN, by default in the embedding of POISON."""
    stored = models.stored_tensors(source)[tensor]
    values = np.concatenate(stored.chunks()).view(np.float32).reshape(stored.shape)
    values[row, 0] = np.nan
    return models.rewrite(source, path, tensors={tensor: values})


@pytest.fixture
def reciter(load, tmp_path):
    """It says "abc!" and then fails."""
    source = models.write_reciter(tmp_path / "clean.gguf", models.byte_ids("abc!def"))
    return load(with_nan(source, tmp_path / "m.gguf"))


@pytest.fixture(params=["qwen3", "qwen35", "deepseek4"])
def poisoned(request, load, tiny, tmp_path):
    return load(with_nan(tiny(request.param, "F32"), tmp_path / "m.gguf"))


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 5, "logprobs": 2}])
def test_a_damaged_weight_is_an_error_on_every_path(load, tiny, tmp_path, options):
    path = with_nan(tiny("llama", "F32"), tmp_path / "m.gguf", "blk.1.ffn_down.weight", row=0)
    model = load(path, "ngram")
    session = model.session()
    for call in (
        lambda: session.generate("the", **options),
        lambda: session.chat([{"role": "user", "content": "hello"}], **options),
        lambda: list(session.stream([1, 2], **options)),
        lambda: model.generate_batch([[1, 2]], **options)[0].text,
    ):
        with pytest.raises(NumericError, match=r"^m\.gguf computed .* for token 1 of the reply"):
            call()


@pytest.mark.parametrize(("drafts", "commit"), [(0, "direct"), (6, "direct"), (6, "replay")])
def test_a_stream_gives_the_text_before_the_failure(reciter, drafts, commit):
    draft = models.scripted(models.byte_ids("?abc!def"), drafts)
    session, text = reciter.session(draft=draft, draft_tokens=drafts, commit=commit), ""
    with pytest.raises(NumericError, match="token 5 of the reply"):
        for chunk in session.stream("?"):
            text += chunk.text
    assert text == "abc!"
    assert session.tokens == models.byte_ids("?abc!")


@pytest.mark.parametrize("ending", [{"max_tokens": 4}, {"stop": "!"}, {"stop_token_ids": [POISON]}])
def test_a_reply_that_ends_before_the_failing_row_succeeds(reciter, ending):
    draft = models.scripted(models.byte_ids("?abc!def"), 6)
    reply = reciter.session(draft=draft, draft_tokens=6).generate("?", **ending)
    assert (reply.tokens, reply.error) == (models.byte_ids("abc!"), None)


def test_a_rejected_drafts_row_fails_nothing(poisoned):
    plain = poisoned.session(draft=False).generate([1, 2], **CLEAN)
    text = [1, 2, *plain.tokens]
    assert POISON not in text

    def draft(ids):
        return [*text[len(ids) : len(ids) + 2], POISON, 7]

    drafted = poisoned.session(draft=draft, draft_tokens=4).generate([1, 2], **CLEAN)
    assert drafted.tokens == plain.tokens
    assert drafted.stats.drafted[2] > 0


def test_a_session_is_as_good_as_new_after_a_failure(poisoned):
    session, ids = poisoned.session(), [1, 2, 3]
    expected = poisoned.session().eval([*ids, 4])
    session.eval(ids)
    with pytest.raises(NumericError):
        session.eval([5] * 150 + [POISON, 6])
    assert session.tokens == ids
    assert models.same_bits(session.eval([4]), expected[3:])
    with pytest.raises(NumericError):
        session.generate([*ids, 4, POISON, 6])
    assert [essence(session.generate(ids, **CLEAN))] == solo(poisoned, [(ids, CLEAN)])


@pytest.mark.parametrize("concurrency", [1, 4])
def test_the_rest_of_a_batch_gets_its_solo_replies(poisoned, concurrency):
    prompts = [[1, 2], [1, 2, 3, POISON, 4], [1, 2, 3], [POISON]]
    replies = poisoned.generate_batch(prompts, concurrency=concurrency, **CLEAN)
    assert list(map(essence, replies[::2])) == solo(poisoned, [(p, CLEAN) for p in prompts[::2]])
    for reply in replies[1::2]:
        assert (reply.finish_reason, reply.tokens) == ("error", [])
        assert isinstance(reply.error, NumericError)


def test_a_batch_reports_a_failure_after_its_tokens(reciter):
    with reciter.batch() as batch:
        ticket = batch.submit("?")
        text = ""
        while not (chunk := batch.advance(1)[ticket]).error:
            text += chunk.text
        assert (text, chunk.reply.finish_reason, len(batch)) == ("abc!", "error", 0)
        (reply,) = drain(batch, [("d", {"max_tokens": 2})])
        assert reply.text == "ef"
