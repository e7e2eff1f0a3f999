"""What all commands share: usage, errors, warnings and the exit status."""

import os
import re
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version

import numpy as np
import pytest
from tqdm import tqdm

import draftline
from draftline import Session, _core
from draftline.cli.main import main
from draftline.text.terminal import escape_output
from support import gguf_files, models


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


@pytest.mark.parametrize(
    ("command", "arguments", "message"),
    [
        ("run", ["hi", "-d", "absent.gguf"], "absent.gguf does not exist"),
        ("run", ["hi", "--top-p", 2], "top_p must be above 0"),
        ("run", ["hi", "--context", 4], "leaves no room"),
        ("run", ["--raw"], "--raw needs a prompt"),
        ("verify", ["-d", "none", "--draft-tokens", 3], "the session has no drafter"),
        ("perplexity", ["absent.txt"], "error: absent.txt: No such file or directory"),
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
    result = subprocess.run(
        command, stdin=subprocess.DEVNULL, stdout=writing, stderr=subprocess.PIPE
    )
    os.close(writing)
    assert (result.returncode, result.stderr) == (141, b"")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run -md x.gguf hi", "unknown option -md; name the drafter with -d"),
        ("run hi -ngl 99", "unknown option -ngl"),
        ("run hi --ctx-size=9", "unknown option --ctx-size=9; use --context"),
        ("run hi -r User:", "unknown option -r; use --stop"),
        ("run hi --jinja", "unknown option --jinja; it is not needed"),
        ("run --gpus 0 hi", "unknown option --gpus"),
        ("run owner/model hi", "name a model with -m"),
    ],
)
def test_wrong_usage_blames_the_right_word(capsys, words, message):
    with pytest.raises(SystemExit, match="2"):
        main(words.split())
    assert message in capsys.readouterr().err


COMMANDS = [
    ["run", "hi", "-n2"],
    ["verify", "-n2"],
    ["bench", "--no-peer", "--no-prompts", "--context=8", "--repeats=1", "--bandwidth=1"],
    ["bench", "--no-peer", "--no-steps", "--limit=1", "-n2"],
    ["bench", "--concurrency=2", "--limit=1", "-n2"],
    ["perplexity", __file__, "--context=8", "--limit=1"],
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda words: " ".join(words[::2]))
def test_logits_that_are_not_numbers_are_an_error(cli, tiny, tmp_path, command):
    name = "blk.1.ffn_down.weight"
    weight = gguf_files.weights(tiny("qwen3", "F32"))[name].copy()
    weight[3, 5] = np.nan
    broken = models.rewrite(tiny("qwen3", "F32"), tmp_path / "nan.gguf", tensors={name: weight})
    status, out, err = cli(command[0], broken, *command[1:])
    assert status == 1 and "finite" in err and "identical" not in out


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("command", COMMANDS[:3], ids=" ".join)
def test_a_gpu_that_was_passed_over_is_reported(cli, tiny, monkeypatch, command):
    monkeypatch.setattr(_core.Engine, "passed_over", "the driver is too old")
    status, _, err = cli(command[0], tiny(), *command[1:])
    assert status == 0
    assert re.match("draftline: warning: .*CPU.*the driver is too old\n", err)


def test_control_codes_in_a_file_or_its_name_are_escaped(cli, tiny, tmp_path):
    hostile = models.rewrite(
        tiny(), tmp_path / "m.gguf", {"general.architecture": "\x1b]0;a\a\x9b"}
    )
    status, _, err = cli("run", hostile, "hi")
    assert status == 1 and err[:-1].isprintable() and "]0;a" in err
    (named := tmp_path / "\x1b[2J.gguf").symlink_to(tiny())
    assert cli("verify", named, "-n2")[1].startswith(r"\x1b[2J.gguf, draft")


def test_progress_bars_are_not_escaped(capsys):
    def draw():
        for _ in tqdm(range(1), bar_format="outer"):
            list(tqdm(range(1), bar_format="inner", leave=False))
        return capsys.readouterr().err

    plain = draw()
    escape_output()
    assert draw() == plain and "\x1b[A" in plain and "\r" in plain
