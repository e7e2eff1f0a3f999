"""Log-probabilities, and the presence and frequency penalties."""

import numpy as np
import pytest

from support import models

PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 0.7, "frequency_penalty": 0.4}


def penalized(logits, prompt, reply, repetition_penalty, presence_penalty, frequency_penalty):
    logits, seen = logits.astype(np.float64), list({*prompt, *reply})
    logits[seen] *= np.where(logits[seen] > 0, 1 / repetition_penalty, repetition_penalty)
    counts = np.bincount(np.array(reply, int), minlength=len(logits))
    return logits - presence_penalty * (counts > 0) - frequency_penalty * counts


@pytest.mark.parametrize("temperature", [0.0, 0.7])
def test_logprobs_are_the_log_softmax_of_the_penalized_logits(load, tmp_path, temperature):
    # With so few tokens, each recurs many times.
    table = np.random.default_rng(0).normal(size=(12, 12))
    model, prompt = load(models.write_bigram(tmp_path / "m.gguf", table)), [1, 2, 2, 3]
    reply = model.session().generate(
        prompt, max_tokens=60, temperature=temperature, top_k=3, seed=0, logprobs=20, **PENALTIES
    )
    rows = model.session().eval(prompt + reply.tokens[:-1])[len(prompt) - 1 :]
    assert [entry.token for entry in reply.logprobs] == reply.tokens
    for index, (row, entry) in enumerate(zip(rows, reply.logprobs, strict=True)):
        logits = penalized(row, prompt, reply.tokens[:index], **PENALTIES)
        expected = logits - np.logaddexp.reduce(logits)
        tokens, values = zip(*entry.alternatives, strict=True)
        assert list(tokens) == np.argsort(-expected).tolist()
        assert values == pytest.approx(expected[list(tokens)], abs=1e-4)
        assert entry.logprob == dict(entry.alternatives)[entry.token]
        assert entry.token in tokens[: 3 if temperature else 1]


@pytest.mark.parametrize("commit", ["direct", "replay"])
@pytest.mark.parametrize("temperature", [0.0, 6.0])
def test_they_are_exact_under_speculation(load, tiny, commit, temperature):
    model, prompt = load(tiny(), tiny("dflash")), models.random_ids(10)
    options = {"max_tokens": 80, "seed": 1, "ignore_eos": True, "logprobs": 3} | PENALTIES
    options["temperature"] = temperature
    plain = model.session(draft=False).generate(prompt, **options)
    script = models.scripted(prompt + plain.tokens, wrong_at=[None, 0, 3])
    for draft in (True, script):
        session = model.session(draft=draft, draft_tokens=7, commit=commit)
        chunks = list(session.stream(prompt, **options))
        assert chunks[-1].reply.logprobs == plain.logprobs
        assert [entry for chunk in chunks for entry in chunk.logprobs] == plain.logprobs
    assert chunks[-1].reply.stats.acceptance_length > 3


def test_logprobs_end_where_the_reply_does(load, tmp_path):
    text = models.byte_ids("abcdefg")
    model = load(models.write_reciter(tmp_path / "m.gguf", [*text, models.EOS]))
    session = model.session(draft=models.scripted([*text, models.EOS, *text], 9), draft_tokens=9)
    for stop, expected in (("d", text[1:4]), (None, [*text[1:], models.EOS])):
        reply = session.generate(text[:1], stop=stop, logprobs=0)
        assert [(e.token, e.alternatives) for e in reply.logprobs] == [(id, ()) for id in expected]
    assert session.generate(text[:1]).logprobs is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"logprobs": 21}, ValueError, "logprobs must be from 0 to 20, not 21"),
        ({"logprobs": True}, TypeError, "logprobs must be an integer, not bool"),
        ({"presence_penalty": 2.5}, ValueError, "presence_penalty must be from -2 to 2, not 2.5"),
        ({"frequency_penalty": float("nan")}, ValueError, "frequency_penalty must be from -2 to 2"),
    ],
)
def test_bad_values_are_refused(load, tiny, options, error, message):
    with pytest.raises(error, match=message):
        load(tiny()).session().generate([1], **options)


def test_prompt_logprobs_and_the_modes_agree_with_the_logits(load, tiny):
    model, prompt = load(tiny(), "ngram"), models.random_ids(40)
    logits = model.session().eval(prompt).astype(np.float64)
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    reply = model.session().generate(prompt, max_tokens=0, prompt_logprobs=1)
    assert [entry.token for entry in reply.prompt_logprobs] == prompt[1:]
    found = [entry.logprob for entry in reply.prompt_logprobs]
    assert found == pytest.approx(expected[range(39), prompt[1:]], abs=1e-4)
    [batched] = model.generate_batch([prompt], max_tokens=2, prompt_logprobs=1)
    assert batched.prompt_logprobs == reply.prompt_logprobs

    def first(mode):
        options = {"logit_bias": {7: 100.0}, "temperature": 50.0, "top_k": 2, "seed": 0}
        reply = model.session().generate(
            prompt, max_tokens=1, logprobs=1, logprobs_mode=mode, **options
        )
        return reply.logprobs[0].alternatives[0][1]

    assert first("raw") == pytest.approx(expected[-1].max(), abs=1e-4)
    assert first(None) == first("penalized") == pytest.approx(0, abs=1e-4)
    assert np.log(0.5) < first("sampled") < -0.05
