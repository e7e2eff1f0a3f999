"""`draftline perplexity`, against the arithmetic of a bigram model."""

import json

import numpy as np
import pytest

from draftline.synth import tiny_vocabulary
from support import models

TEXT = "".join(np.random.default_rng(0).choice(list("QXZJ\n"), 700)) + "Q"
IDS = np.array(models.byte_ids(TEXT))


def bigram(path, seed, keys=None):
    """A model's file, and its log-probabilities as [token, next token]."""
    logits = np.random.default_rng(seed).standard_normal((tiny_vocabulary.SIZE,) * 2)
    logits[IDS[0], 7] += 9  # so that the models agree after one token
    path = models.write_bigram(path, logits, tiny_vocabulary.metadata() | (keys or {}))
    return path, logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("bos", [False, True])
def test_the_second_half_of_each_whole_window_is_scored(cli, tmp_path, tolerance, bos):
    keys = {"tokenizer.ggml.add_bos_token": bos}
    (path, q), (other, p) = (bigram(tmp_path / f"{seed}.gguf", seed, keys) for seed in (1, 2))
    (text := tmp_path / "text.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    scored = np.concatenate([np.arange(151, 300), np.arange(451, 600)]) - bos
    before, after = IDS[scored - 1], IDS[scored]

    def run(*more):
        return json.loads(cli("perplexity", path, text, "--context=300", "--json", *more)[1])

    def value(expected):
        return pytest.approx(expected, rel=tolerance)

    alone, compared = run(), run("--against", other)
    assert (alone["windows"], alone["scored_tokens"]) == (2, 298)
    assert alone["perplexity"]["value"] == value(np.exp(-q[before, after].mean()))
    assert compared["perplexity"] == pytest.approx(alone["perplexity"], rel=1e-4)
    assert compared["reference_perplexity"]["value"] == value(np.exp(-p[before, after].mean()))
    divergence = (np.exp(p) * (p - q)).sum(1)[before]
    assert compared["kl_divergence"]["value"] == value(divergence.mean())
    assert compared["kl_most"] == value(divergence.max())
    assert (
        0 < compared["same_top_token"]["value"] == (p.argmax(1) == q.argmax(1))[before].mean() < 1
    )


def test_a_model_does_not_diverge_from_itself(cli, tiny):
    options = ("-", "--context=16", "--limit=2", "--against", tiny())
    status, out, _ = cli("perplexity", tiny(), *options, stdin=TEXT)
    assert status == 0 and "KL divergence   0.000000 +/- 0.000000" in out and "100.00%" in out
    assert "14 tokens in 2 windows of 16" in out


def test_the_report_tells_a_file_from_itself_with_another_kv_cache(cli, tiny):
    options = ("--context=16", "--limit=1", "--device=cpu", "--kv-cache=q8", "--against", tiny())
    ours, reference, *_ = cli("perplexity", tiny(), "-", *options, stdin=TEXT)[1].splitlines()
    assert ours.endswith(f"{tiny()} --kv-cache q8") and reference.endswith(str(tiny()))


def test_a_short_text_and_another_tokenizer_are_refused(cli, tiny, tmp_path):
    assert (
        "has 2 tokens, fewer than one window of 512"
        in cli("perplexity", tiny(), "-", stdin="QQ")[2]
    )
    merges = tiny_vocabulary.metadata()["tokenizer.ggml.merges"][1:]
    other = models.rewrite(tiny(), tmp_path / "m.gguf", {"tokenizer.ggml.merges": merges})
    err = cli("perplexity", tiny(), "-", "--context=4", "--against", other, stdin="te" * 9)[2]
    assert "different tokenizers" in err
