"""`draftline verify`: that it passes a right engine, and finds each kind of wrong one."""

import dataclasses
import json
import re

import numpy as np
import pytest

import draftline
from draftline import Session, _core, audit
from draftline.cli import verify
from draftline.generation import Generation
from draftline.synth.weights import synthesize
from support import gguf_files, models


def test_verify_passes_with_and_without_a_tokenizer(cli, tiny, wordless):
    for model, draft, checks in (
        (tiny(), tiny("dflash"), 13),
        (wordless, "auto", 13),
        (wordless, "none", 9),
    ):
        status, out, _ = cli("verify", model, "-d", draft, "-n", 24)
        assert (status, out.count(" same ")) == (0, checks)
        assert out.endswith("All identical, bit for bit.\n")


@pytest.mark.usefixtures("spoil_drafted_replies")
def test_verify_finds_a_wrong_token(cli, tiny):
    status, out, _ = cli("verify", tiny(), "-d", "none", "-n", 8)
    assert status == 1
    assert out.count("MISMATCH: token 2 of the reply is -1") == 4


def test_verify_finds_one_wrong_bit_in_the_logits(cli, tiny, monkeypatch):
    evaluate = Session.eval

    def drifting(self, ids):
        logits = evaluate(self, ids)
        logits.view(np.uint32)[1:, 17] ^= 1
        return logits

    monkeypatch.setattr(Session, "eval", drifting)
    status, out, _ = cli("verify", tiny(), "-n", 8)
    assert status == 1
    assert out.count("MISMATCH: at position 1, the logit of token 17") == 2


def test_verify_finds_one_wrong_bit_in_the_cache(cli, tiny, monkeypatch):
    read, calls = _core.Session.target_state, []

    def drifting(self):
        state = np.frombuffer(read(self), np.uint16).reshape(4, self.length, -1).copy()
        calls.append(None)
        state[2, 5, 0] ^= len(calls) == 2
        return state.tobytes()

    monkeypatch.setattr(_core.Session, "target_state", drifting)
    status, out, _ = cli("verify", tiny(), "-n", 8)
    assert status == 1
    assert out.count("MISMATCH: the state first differs at position 5, in cache 2") == 1


def test_verify_reuses_recurrent_state_too(cli, tiny):
    status, out, _ = cli("verify", tiny("qwen35"), "-d", "none", "-n", 24)
    assert status == 0 and int(re.search(r"(\d+) reused", out)[1]) > 0


def mismatches(cli, model):
    status, out, _ = cli("verify", model, "-n", 8)
    assert status == 1
    return [" ".join(line.split()) for line in out.splitlines() if "MISMATCH" in line]


def test_verify_finds_a_rewind_that_leaves_a_trace(cli, tiny, monkeypatch):
    def rewind(self, length):
        kept = self.tokens[:length]
        self.reset()
        self.eval([*kept[:-1], 0])

    monkeypatch.setattr(Session, "rewind", rewind)
    (line,) = mismatches(cli, tiny())
    assert line.startswith("logits, after rewinding MISMATCH: at position")


@pytest.mark.parametrize(
    ("spoils", "check"),
    [
        (lambda reply, shared: shared, "in a batch MISMATCH: in request 1,"),
        (lambda reply, shared: reply.stats.reused_tokens, "reusing a prefix MISMATCH:"),
    ],
    ids=["batch", "prefix"],
)
def test_verify_finds_one_wrong_bit_in_a_reply(cli, tiny, monkeypatch, spoils, check):
    finish, batches, make_batch = Generation._reply, [], draftline.Batch.__init__

    def spoiled(self, native):
        reply = finish(self, native)
        if reply.logprobs and spoils(reply, any(map(len, batches))):
            drifted = float(np.nextafter(np.float32(reply.logprobs[3].logprob), 1))
            reply.logprobs[3] = dataclasses.replace(reply.logprobs[3], logprob=drifted)
        return reply

    def batch(self, *arguments, **options):
        make_batch(self, *arguments, **options)
        batches.append(self)

    monkeypatch.setattr(Generation, "_reply", spoiled)
    monkeypatch.setattr(draftline.Batch, "__init__", batch)
    (line,) = mismatches(cli, tiny())
    assert line.startswith(f"sampled, {check} token 3 of the reply has a log-probability of")


@pytest.fixture
def against_cpu(cli, load, monkeypatch):
    """Verifies `path` with the weights of `stand_in` in the place of CUDA's."""

    def against_cpu(path, stand_in):
        model = load(stand_in)
        model.path, model.device = path, "cuda"
        monkeypatch.setattr(verify, "load_model", lambda _: model)
        status, out, _ = cli("verify", path, "-n2")
        return status, out.partition("CUDA against CPU")[2].splitlines()[0].strip()

    return against_cpu


def dequantized(source, path, scales=None):
    """Like CUDA, float weights leave the activations unquantized."""
    weights = gguf_files.weights(source)
    weights |= {name: weights[name] * scale for name, scale in (scales or {}).items()}
    return models.rewrite(source, path, tensors=weights)


@pytest.mark.parametrize("architecture", ["qwen3", "mixtral"])
def test_verify_allows_rounding_and_finds_a_wrong_layer(against_cpu, tiny, tmp_path, architecture):
    path = tiny(architecture, "Q4_K_M")
    status, line = against_cpu(path, dequantized(path, tmp_path / "right.gguf"))
    assert status == 0 and re.match(r"close  \([1-9]\.\d% apart over 64 rows", line)
    wrong = dequantized(path, tmp_path / "wrong.gguf", {"blk.0.attn_output.weight": 0.25})
    status, line = against_cpu(path, wrong)
    assert status == 1 and line.startswith("MISMATCH: ")


def test_only_random_weights_are_excused_by_their_depth(against_cpu, tmp_path):
    synthesize("tiny-qwen3", "Q8_0", path := tmp_path / "deep.gguf", layers=9)
    wrong = dequantized(path, tmp_path / "wrong.gguf", {"blk.0.attn_output.weight": 0})
    status, line = against_cpu(path, wrong)
    assert status == 0 and re.match("skipped .* random weights amplify rounding", line)
    trained = models.rewrite(path, tmp_path / "trained.gguf", {"general.name": "trained"})
    assert against_cpu(trained, wrong)[0] == 1


def test_verify_says_why_it_did_not_compare_with_the_cpu(against_cpu, cli, tiny, monkeypatch):
    out = cli("verify", tiny(), "-n2", "--device=cpu", "--kernels=portable")[1]
    assert "skipped  (the model runs on the CPU)" in out

    def too_large(*_, **__):
        raise draftline.DeviceError("the model needs 9 GB")

    monkeypatch.setattr(audit, "Model", too_large)
    assert against_cpu(tiny(), tiny()) == (0, "skipped  (the model needs 9 GB)")


def test_the_digest_depends_on_every_logit_and_not_on_the_drafter(cli, tiny, monkeypatch):
    def verified(*arguments):
        status, out, _ = cli("verify", tiny(), "-n4", "--json", *arguments)
        results = json.loads(out)
        assert results["passed"] == (status == 0)
        return results

    first, second = verified("-d", "none"), verified("-d", tiny("dflash"), "-t2")
    assert all(first[key] == second[key] for key in ("digest", "fingerprint", "passed"))
    assert first["checks"][0].items() >= {"outcome": "same"}.items()
    evaluate = Session.eval

    def drifting(self, ids):
        logits = evaluate(self, ids)
        logits.view(np.uint32)[-1, 17] ^= 1
        return logits

    monkeypatch.setattr(Session, "eval", drifting)
    drifted = verified("-d", "none")
    assert drifted["digest"] != first["digest"] and not drifted["passed"]
    assert "mismatch" in [check["outcome"] for check in drifted["checks"]]
