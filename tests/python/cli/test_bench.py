"""`draftline bench`, with a stand-in for llama.cpp."""

import json
import re
import sys

import pytest

from support import models

QUICK = ("--rows", 1, 4, "--context", 32, "--repeats", 2, "--max-tokens", 12)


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
    assert steps["cycle"]["drafts"] == 7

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


def test_bench_can_make_concurrent_replies_equally_long(cli, tiny):
    def mean_length(*more):
        options = ("-d", "none", "--concurrency", 2, "--temperature", 100, "-n", 300, "--json")
        (load,) = json.loads(cli("bench", tiny(), *options, *more)[1])["concurrency"]
        return load["tokens"] / load["requests"]

    assert mean_length() < mean_length("--ignore-eos") == 300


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
    assert "MISMATCH: drafter differs from plain on prompts [1]" in out and "OTHER tokens" in out


# A stand-in for the llama_cpp package, whose passes do nothing.
LLAMA_CPP = """
import ctypes
from unittest.mock import MagicMock

__version__ = "0"
llama_print_system_info = lambda: b"CPU : AVX2 = 1 | AVX512 = 0 | FMA = 1 | "
llama_decode = lambda *_: 0
llama_vocab_n_tokens = lambda _: 4
llama_get_logits = lambda _: ctypes.pointer(ctypes.c_float.from_buffer(LOGITS))
LOGITS = (ctypes.c_float * 4)()

def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)
    return MagicMock()
"""


@pytest.fixture
def llama_cpp(tmp_path, monkeypatch):
    """Installs the stand-in, with some more code."""
    monkeypatch.syspath_prepend(tmp_path)
    return lambda code="": (tmp_path / "llama_cpp.py").write_text(LLAMA_CPP + code)


def test_bench_runs_llama_cpp_beside_it_and_plots_both(cli, tiny, tmp_path, llama_cpp):
    llama_cpp()
    options = ("--limit=1", "--bandwidth=1", "--plot", tmp_path / "p.svg")
    status, out, _ = cli("bench", tiny(), *QUICK, *options)
    assert status == 0 and "llama-cpp-python 0, 1 threads, built with CPU: AVX2 FMA\n" in out
    _, replies, prompts, fits, *_ = out.splitlines()
    assert fits.startswith("Fits:    yes: ") and "Caution" not in out
    assert re.fullmatch(r"Replies: .*x plain llama.cpp; .*x without drafts.* same tokens", replies)
    assert re.fullmatch(r"Prompts: .* tokens/s; .*x llama.cpp", prompts)
    assert "llama.cpp ms" in out and "llama.cpp, plain: " in out
    assert "llama.cpp" in (tmp_path / "p.svg").read_text()


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("llama_model_load_from_file = lambda *_: None", "cannot load qwen3"),
        ("llama_memory_seq_rm = lambda _, __, start, end: start == 0", "cannot rewind"),
        ("import os; llama_get_logits = lambda _: os._exit(1)", "crashed"),
    ],
)
def test_bench_goes_on_if_llama_cpp_fails(cli, tiny, llama_cpp, code, reason):
    llama_cpp(code)
    status, out, _ = cli("bench", tiny(), *QUICK, "--limit=1", "--bandwidth=1")
    assert (status, out.count("Skipped")) == (0, 1) and f"Skipped: llama.cpp {reason}" in out
    assert "delivered ms" in out and "tokens/pass" in out and "llama.cpp, plain" not in out
    assert ("llama.cpp ms" in out) == (reason == "crashed")


# A stand-in for llama-server, which drafts, and drifts, if it has a --spec-type.
LLAMA_SERVER = """
import json, sys
from http.server import BaseHTTPRequestHandler
from socketserver import UnixStreamServer

if "--bad" in sys.argv:
    sys.exit("error: invalid argument: --bad\\nusage: ...")
drafts = {"draft_n": 8, "draft_n_accepted": 6} if "--spec-type" in sys.argv else {}

class Handler(BaseHTTPRequestHandler):
    def do_GET(self, body={"build_info": "b7"}):
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def do_POST(self):
        count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["n_predict"]
        timings = {"predicted_ms": 100 if drafts else 200, **drafts}
        self.do_GET({"tokens": [len(drafts)] * count, "timings": timings})

print("system_info: n_threads = 1 / 2 | CPU : NEON = 1 | ", flush=True)
UnixStreamServer(sys.argv[-1], Handler).serve_forever()
"""


def test_bench_times_llama_cpps_own_speculation(cli, tiny, tmp_path):
    (server := tmp_path / "server").write_text(f"#!{sys.executable} -S{LLAMA_SERVER}")
    server.chmod(0o700)
    options = ("--no-steps", "-n12", "--limit=2", f"--peer-server={server}")
    _, out, _ = cli("bench", tiny(), *options, f"--peer-server={server} --spec-type ngram-mod")
    assert "x the fastest llama-server" in out.splitlines()[1]
    assert f"{server}: 60.0 tokens/s\n  it is b7, built with CPU: NEON\n" in out
    assert ("built without AVX2" in out) == ("on cpu (avx" in out)
    assert "120.0 tokens/s, 12 of 16 drafts accepted, other tokens than the first on prompts" in out
    status, _, err = cli("bench", tiny(), *options, f"--peer-server={server} --bad")
    assert status == 1 and err.endswith("failed: error: invalid argument: --bad\n")
