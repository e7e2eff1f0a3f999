"""The commands run, verify and bench."""

import dataclasses
import io
import json
import os
import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import pytest

import draftline
from draftline import Session, _core
from draftline.bench.peer import Peer
from draftline.cli.main import main
from draftline.generation import Generation
from support import drafters, models

QUICK = ("--rows", 1, 4, "--context", 32, "--repeats", 2, "--max-tokens", 12)


@pytest.fixture
def flags(placement):
    return [f"--{name}={value}" for name, value in placement.items() if value is not None]


@pytest.fixture
def cli(flags, capsys, monkeypatch):
    """Runs a command in this process, and returns its status, stdout and stderr."""

    def cli(command, model, *arguments, stdin=""):
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        status = main([command, *flags, "-m", *map(str, (model, *arguments))])
        return status, *capsys.readouterr()

    return cli


@pytest.fixture
def spoil_drafted_replies(monkeypatch):
    """Changes the third token of every reply that a drafter took part in."""
    finish = Generation._reply

    def spoiled(self, native):
        reply = finish(self, native)
        if not reply.stats.drafted:
            return reply
        return dataclasses.replace(reply, tokens=[*reply.tokens[:2], -1, *reply.tokens[3:]])

    monkeypatch.setattr(Generation, "_reply", spoiled)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"draftline {draftline.__version__}"
    assert (lines[-1] == "CUDA: usable") == (not _core.cuda_unavailable_reason())


def test_the_package_and_its_metadata_have_one_version():
    try:
        assert version("draftline") == draftline.__version__
    except PackageNotFoundError:
        pytest.skip("draftline is not installed")


def test_run_streams_what_the_api_returns(cli, load, tiny):
    options = {"max_tokens": 20, "temperature": 2.0, "top_k": 50, "top_p": 0.9, "min_p": 0.01}
    options |= {"repetition_penalty": 1.3, "seed": 3}
    given = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    session = load(tiny()).session()
    messages = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "hello"}]

    status, out, err = cli("run", tiny(), "hello", "--system=be brief", "--ignore-eos", *given)
    assert (status, out) == (0, session.chat(messages, ignore_eos=True, **options).text + "\n")
    assert err.startswith("[20 tokens at ") and "seed 3" in err and err.count("\n") == 1

    _, out, _ = cli("run", tiny(), "-", "--raw", "-d", tiny("dflash"), *given, stdin="hello")
    assert out == session.generate("hello", **options).text + "\n"


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark", "domino", "model", "foreign"])
def test_run_shows_drafts_accepted_from_every_kind_of_drafter(cli, tiny, tmp_path, kind):
    drafter = tiny("qwen3", "Q4_0") if kind in ("model", "foreign") else tiny(kind)
    if kind == "foreign":
        drafter = drafters.write_foreign(drafter, tmp_path / "foreign.gguf")
    if kind == "dflash2":
        keys = {"dflash.selector_top_k": 128}
        drafter = models.rewrite(drafter, tmp_path / "wide.gguf", keys)
    # Random weights agree only where the noise that they share decides.
    options = ("hello", "-n", 40, "--ignore-eos", "--temperature", 12, "--seed", 1)
    status, out, err = cli("run", tiny(), *options, "-d", drafter, "--draft-tokens", 4, "--trace")
    assert (status, out) == cli("run", tiny(), *options, "-d", "none")[:2]
    kept = [int(count) for count in re.findall(r"^ *\d+ drafter +(\d+)/", err, re.MULTILINE)]
    passes = 40 - sum(kept)
    assert passes <= 35 and f"{40 / passes:.2f} tokens per pass" in err
    assert "of the time drafting" in err


def test_run_without_a_prompt_keeps_a_conversation(cli, tmp_path):
    path = models.write_reciter(tmp_path / "m.gguf", [*models.byte_ids("XYZ"), models.EOS])
    status, out, err = cli("run", path, "--stop=Z", stdin="one\n\none\n/reset\none\n")
    assert (status, out) == (0, "XY\n" * 3)
    first, second, third = (
        int(line.split("prompt of ")[1].split()[0]) for line in err.splitlines()
    )
    assert first == third < second


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("run", ["hi", "-d", "absent.gguf"], "absent.gguf does not exist"),
        ("run", ["hi", "--top-p", 2], "top_p must be above 0"),
        ("run", ["hi", "--context", 4], "leaves no room"),
        ("run", ["--raw"], "--raw needs a prompt"),
        ("verify", ["-d", "none", "--draft-tokens", 3], "the session has no drafter"),
        ("bench", ["--no-steps", "--no-prompts"], "nothing to measure"),
        ("bench", ["--no-steps", "--plot", "p.png"], "--plot has no effect with --no-steps"),
        ("bench", ["--rows", 129], "--rows must be at most 128"),
        ("bench", ["--context", 2048], "the model's context is 2048"),
        ("bench", ["--bandwidth", 0], "--bandwidth must be above 0"),
        ("bench", ["--prompts", "absent.jsonl"], "prompt file not found"),
    ],
)
def test_an_error_is_one_line(cli, tiny, command, arguments, message):
    status, _, err = cli(command, tiny(), *arguments)
    assert status == 1
    assert err.startswith("draftline: error: ") and message in err and err.count("\n") == 1


def test_ctrl_c_ends_a_command_quietly(cli, tiny, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(Session, "stream", interrupt)
    assert cli("run", tiny(), "hello") == (130, "", "\n")


def test_a_closed_pipe_ends_a_command_quietly(tiny, flags):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "draftline", "run", "hello", "-m", tiny(), *flags]
    result = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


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
    finish, batches, make_batch = Generation._reply, [], draftline.Model.batch

    def spoiled(self, native):
        reply = finish(self, native)
        if reply.logprobs and spoils(reply, any(map(len, batches))):
            drifted = float(np.nextafter(np.float32(reply.logprobs[3].logprob), 1))
            reply.logprobs[3] = dataclasses.replace(reply.logprobs[3], logprob=drifted)
        return reply

    def batch(self, **options):
        batches.append(make_batch(self, **options))
        return batches[-1]

    monkeypatch.setattr(Generation, "_reply", spoiled)
    monkeypatch.setattr(draftline.Model, "batch", batch)
    (line,) = mismatches(cli, tiny())
    assert line.startswith(f"sampled, {check} token 3 of the reply has a log-probability of")


def test_bench_reports_steps_and_prompts(cli, tiny, tmp_path):
    lines = [json.dumps({"prompt": f"say {task}", "task": task}) for task in "abc"]
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    options = ("-d", tiny("dflash"), "--prompts", prompts, "--limit", 2, "--draft-tokens", 7)
    options += ("--temperature", 4, "--bandwidth", 10, "--no-peer", "--json")
    status, out, _ = cli("bench", tiny(), *QUICK, *options)
    results = json.loads(out)
    steps, decoding = results["steps"], results["decoding"]
    assert (status, results["peer"], results["skipped"]) == (0, None, [])
    assert results["peak_resident_bytes"] > tiny().stat().st_size

    tensors = models.stored_tensors(tiny())
    weights = sum(each.nbytes for each in tensors.values()) - tensors["token_embd.weight"].nbytes
    assert steps["pass_bytes"] == weights + 32 * (4 * 2 * 4 * 64 * 2)
    assert [step["rows"] for step in steps["by_rows"]] == [1, 4]
    for step in steps["by_rows"]:
        assert step["gb_per_second"] == pytest.approx(steps["pass_bytes"] / step["ms"] / 1e6)
        assert step["share_of_floor"] == pytest.approx(step["gb_per_second"] / 10)
    assert steps["cycle"]["drafts"] == 15

    assert (decoding["prompts"], decoding["identical"]) == (2, True)
    plain, _, drafter = (decoding["modes"][name] for name in ("plain", "ngram", "drafter"))
    assert plain["acceptance_length_by_task"] == {"a": 1, "b": 1}
    assert drafter["acceptance_length"] > 1
    assert drafter["speed_up"] == drafter["tokens_per_second"] / plain["tokens_per_second"]


def test_bench_compares_drafters_and_lengths_in_one_run(cli, tiny):
    options = ("-d", tiny("dflash"), "--compare", tiny("qwen3", "Q4_0"), "wrong", "--lengths", 1, 3)
    options += ("--temperature", 12, "--ignore-eos", "--limit", 2, "--no-steps", "--no-peer")
    status, out, _ = cli("bench", tiny(), *QUICK, *options, "--json")
    decoding = json.loads(out)["decoding"]
    assert (status, decoding["tokens"], decoding["identical"]) == (0, 24, True)
    lengths = {name: mode["acceptance_length"] for name, mode in decoding["modes"].items()}
    assert list(lengths)[:3] == ["plain", "ngram", "drafter"]
    assert 1 < lengths["drafter at 1"] <= 2 and lengths["drafter at 1"] < lengths["drafter at 3"]
    assert lengths[tiny("qwen3", "Q4_0").name] > 1 == lengths["wrong"]
    assert (
        decoding["modes"]["wrong"]["draft_share"] > 0 == decoding["modes"]["plain"]["draft_share"]
    )


@pytest.mark.parametrize(
    ("arguments", "unused"),
    [
        (["--no-steps", "--limit=1"], ["rows", "context", "repeats"]),
        (["--concurrency=1", "--limit=1"], ["rows", "context", "repeats"]),
        (["--no-prompts", "--bandwidth=1"], ["max-tokens", "temperature"]),
    ],
)
def test_bench_warns_of_options_for_a_part_that_does_not_run(cli, tiny, arguments, unused):
    status, _, err = cli("bench", tiny(), *QUICK, "--temperature=0", "--no-peer", *arguments)
    cause = arguments[0].removesuffix("=1")
    expected = [f"draftline: warning: --{name} has no effect with {cause}" for name in unused]
    assert (status, err.splitlines()) == (0, expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--compare", "absent.gguf"], "absent.gguf does not exist"), (["--lengths", 64], "63")],
)
def test_bench_checks_its_drafters_before_it_times_anything(cli, tiny, arguments, message):
    status, out, err = cli("bench", tiny(), *QUICK, "--no-peer", "--bandwidth=1", *arguments)
    assert status == 1 and message in err and "delivered ms" not in out


@pytest.mark.parametrize("swapped", [False, True])
def test_bench_turns_lookup_off_only_for_the_drafters_that_have_it(cli, tiny, swapped):
    own, other = [tiny("dflash"), "ngram"][:: -1 if swapped else 1]
    options = ("-d", own, "--compare", other, "--no-draft-lookup", "--no-steps", "--no-peer")
    status, out, err = cli("bench", tiny(), *options, "-n", 12, "--limit", 1, "--json")
    assert (status, err) == (0, "")
    assert json.loads(out)["decoding"]["modes"][other.name if swapped else "drafter"]


def test_bench_reports_no_acceptance_for_a_model_without_a_tokenizer(cli, wordless):
    status, out, _ = cli("bench", wordless, *QUICK, "--no-peer")
    assert status == 0
    assert "Skipped: acceptance and speed-up" in out and "tokens/pass" not in out
    status, _, err = cli("bench", wordless, "--no-steps")
    assert status == 1 and "has no tokenizer" in err


@pytest.mark.usefixtures("spoil_drafted_replies")
def test_bench_fails_if_a_drafter_changed_the_tokens(cli, tiny):
    options = ("-d", tiny("dflash"), "--draft-tokens", 3, "--limit", 1, "--no-steps", "--no-peer")
    status, out, _ = cli("bench", tiny(), *QUICK, *options)
    assert status == 1
    assert "MISMATCH: drafter differs from plain on prompts [1]" in out


def test_bench_runs_llama_cpp_beside_it_and_plots_both(cli, tiny, tmp_path):
    pytest.importorskip("llama_cpp")
    pytest.importorskip("matplotlib")
    options = ("--device=cpu", "--kernels=portable", "--limit", 1, "--plot", tmp_path / "p.svg")
    status, out, _ = cli("bench", tiny(), *QUICK, *options)
    assert status == 0
    assert "llama.cpp ms" in out and "llama.cpp, plain: " in out
    assert "llama.cpp" in (tmp_path / "p.svg").read_text()


def test_bench_goes_on_if_llama_cpp_cannot_load_the_file(cli, wordless):
    pytest.importorskip("llama_cpp")
    status, out, _ = cli("bench", wordless, *QUICK, "--device=cpu", "--kernels=portable")
    assert status == 0
    assert "Skipped: llama.cpp cannot load wordless.gguf" in out and "delivered ms" in out


# A stand-in for the package, whose passes do nothing.
LLAMA_CPP = """
from unittest.mock import MagicMock

__version__ = "0"
llama_decode = lambda *_: 0
llama_memory_seq_rm = lambda memory, sequence, start, end: start == 0 or {rewinds}

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock()
"""


@pytest.mark.parametrize(
    ("rewinds", "reason"), [(False, "cannot rewind this model's state"), (True, "crashed")]
)
def test_bench_goes_on_if_llama_cpp_fails(cli, tiny, tmp_path, monkeypatch, rewinds, reason):
    (tmp_path / "llama_cpp.py").write_text(LLAMA_CPP.format(rewinds=rewinds))
    monkeypatch.syspath_prepend(tmp_path)
    decode = Peer.decode

    def dying(self, *arguments):
        self._process.kill()
        self._process.join()
        return decode(self, *arguments)

    monkeypatch.setattr(Peer, "decode", dying)
    status, out, _ = cli("bench", tiny(), *QUICK, "--limit=1", "--bandwidth=1")
    assert (status, out.count("Skipped")) == (0, 1) and f"Skipped: llama.cpp {reason}" in out
    assert "delivered ms" in out and "tokens/pass" in out and "llama.cpp, plain" not in out
    assert ("llama.cpp ms" in out) == rewinds
