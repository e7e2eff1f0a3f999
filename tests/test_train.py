"""`draftline train` from end to end, and the files that it reads."""

import argparse
import hashlib
import itertools
import json
import re
import subprocess
import sys
import time
from dataclasses import replace

import gguf
import pytest
import torch

from draftline import _core
from draftline.cli import train as command
from draftline.errors import ContextError, DeviceError, FormatError, UnsupportedError
from draftline.files.fingerprint import FINGERPRINT_KEY, fingerprint
from draftline.files.prompts import Prompt, read_prompts
from draftline.files.synth import synthesize
from draftline.train.checkpoint import Checkpoint
from draftline.train.run import train
from draftline.train.settings import Settings

QUICK = Settings(steps=4, answers=2, max_answer_tokens=10, layers=1, block_size=4, batch_tokens=96)


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    path = tmp_path_factory.mktemp("target") / "tiny.gguf"
    synthesize("tiny-qwen2", "Q8_0", path)
    return path


@pytest.fixture
def prompts(tmp_path):
    path = tmp_path / "prompts.jsonl"
    texts = ["one", "two", "three", "four", "five", "two", "long " * 300]
    path.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    return path


@pytest.fixture
def run(target, prompts, tmp_path):
    def run(settings=QUICK, name="drafter.gguf", **options):
        train(target, prompts, tmp_path / name, settings, **{"device": "cpu", **options})
        return tmp_path / name

    return run


def run_command(*words):
    parser = argparse.ArgumentParser()
    command.register(parser.add_subparsers())
    arguments = parser.parse_args(["train", *map(str, words)])
    return arguments.handler(arguments)


def test_the_command_learns_and_writes_a_drafter(target, prompts, tmp_path, capsys):
    output = tmp_path / "drafter.gguf"
    options = "--steps 32 --answers 1 --max-answer-tokens 10 --layers 1 --block-size 4 --device cpu"
    assert run_command(prompts, "-m", target, "-o", output, *options.split()) == 0
    log = capsys.readouterr().err
    assert "skipped 1 over 256 tokens and 1 repeated" in log
    losses = [float(loss) for loss in re.findall(r"loss ([\d.]+)", log)]
    assert losses[-1] < 0.5 * losses[0]

    drafter, original = _core.GgufFile(str(output)), _core.GgufFile(str(target))
    keys = drafter.metadata()
    assert keys["general.architecture"] == "dflash"
    assert keys["dflash.block_size"] == 4
    assert keys["draftline.format_version"] == 1
    assert keys[FINGERPRINT_KEY] == fingerprint(original)
    tokens = keys["tokenizer.ggml.tokens"]
    assert tokens == original.metadata()["tokenizer.ggml.tokens"]
    assert re.fullmatch(r"<\|mask\|>|\[PAD\d+\]", tokens[keys["tokenizer.ggml.mask_token_id"]])
    assert {tensor.type for tensor in drafter.tensors() if len(tensor.shape) == 2} == {"Q8_0"}


@pytest.mark.parametrize(
    ("save", "message"),
    [("save_answers", "resuming with 5 saved answers"), ("save_state", "resuming at step 2")],
)
def test_a_resumed_run_equals_an_uninterrupted_one(run, monkeypatch, capsys, save, message):
    original, calls = getattr(Checkpoint, save), itertools.count(1)

    def interrupted(*arguments):
        original(*arguments)
        if next(calls) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, save, interrupted)
        run(save_seconds=0)
    resumed = run()
    assert message in capsys.readouterr().err
    assert resumed.read_bytes() == run(name="whole.gguf").read_bytes()


def test_the_clock_ends_generation_and_training(run, monkeypatch, capsys):
    ticks = itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: float(next(ticks)))
    run(replace(QUICK, steps=None, minutes=2, generate_minutes=0.1, answers=100))
    log = capsys.readouterr().err
    assert "5 of 401 answers" in log
    assert int(re.search(r"train: (\d+) steps", log)[1]) > 1
    assert 120 <= float(re.search(r"([\d.]+) s in all", log)[1]) < 140


def test_resuming_needs_the_same_settings_and_prompts(run, prompts):
    run()
    with pytest.raises(ValueError, match=r"cannot resume from .*steps was 4 and is now 5"):
        run(replace(QUICK, steps=5))
    prompts.write_text(prompts.read_text().replace("five", "six"))
    with pytest.raises(ValueError, match=r"cannot resume from .*prompts was"):
        run()


@pytest.mark.parametrize("name", ["settings.json", "answers-000001.npz", "state.pt"])
def test_a_damaged_checkpoint_is_named(run, tmp_path, name):
    run(replace(QUICK, steps=1), checkpoint_folder=tmp_path / "saved")
    path = tmp_path / "saved" / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(FormatError, match=f"{name} is damaged"):
        run(replace(QUICK, steps=1), checkpoint_folder=tmp_path / "saved")


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"minutes": 1}, ValueError, "minutes or steps, not both"),
        ({"block_size": 1}, ValueError, "block_size must be at least 2, got 1"),
        ({"learning_rate": float("nan")}, ValueError, "learning_rate must be a positive number"),
        ({"steps": None, "generate_minutes": 30}, ValueError, "must be less than minutes"),
        ({"steps": None, "minutes": 1e-9}, ValueError, "leaves none for training"),
        ({"mask_token": 509}, ValueError, "mask_token must be below 509"),
        ({"max_prompt_tokens": 2}, ValueError, "needs two different prompts"),
        ({"max_answer_tokens": 2048}, ContextError, "exceed the target's context of 2048"),
    ],
)
def test_bad_settings(run, changes, error, message):
    with pytest.raises(error, match=message):
        run(replace(QUICK, **changes))


def test_bad_paths(run, prompts, tmp_path):
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        run(name="missing/drafter.gguf")
    with pytest.raises(ValueError, match="it is one of the inputs"):
        run(name=prompts.name)
    with pytest.raises(ValueError, match="is not a training checkpoint"):
        run(checkpoint_folder=tmp_path)


def test_a_drafter_is_no_target(prompts, tmp_path):
    synthesize("tiny-dflash", "Q8_0", tmp_path / "dflash.gguf")
    with pytest.raises(UnsupportedError, match="cannot train for architecture 'dflash'"):
        train(tmp_path / "dflash.gguf", prompts, tmp_path / "out.gguf", QUICK, device="cpu")


def test_a_missing_gpu(run, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match="finds no CUDA device"):
        run(device="cuda")


def test_pytorch_is_needed_only_to_train(prompts, monkeypatch):
    script = "import sys, draftline.cli.train; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(UnsupportedError, match="install the `train` extra"):
        run_command(prompts, "-o", "drafter.gguf")


def test_the_fingerprint_survives_quantization_and_tells_models_apart(target, tmp_path):
    def of(quant, seed):
        synthesize("tiny-qwen2", quant, tmp_path / f"{seed}.gguf", seed=seed)
        return fingerprint(_core.GgufFile(str(tmp_path / f"{seed}.gguf")))

    (norm,) = (t for t in gguf.GGUFReader(target).tensors if t.name == "output_norm.weight")
    assert of("F16", 0) == hashlib.sha256(norm.data).hexdigest() != of("F16", 1)


def test_prompts_tolerate_bom_crlf_and_blank_lines(tmp_path):
    path = tmp_path / "prompts.jsonl"
    text = '\ufeff{"prompt": "a\u2028b", "task": "chat", "id": 1}\r\n\r\n {"prompt": "c"}'
    path.write_bytes(text.encode())
    assert read_prompts(path) == [Prompt("a\u2028b", "chat"), Prompt("c", None)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"{", "not JSON"),
        (b"\xff", "not UTF-8"),
        (b'"text"', "expected an object"),
        (b'{"text": "a"}', '"prompt" must be a non-empty string'),
        (b'{"prompt": "a", "task": 1}', '"task" must be a string'),
    ],
)
def test_a_bad_prompt_names_its_line(tmp_path, line, message):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(FormatError, match=rf"prompts\.jsonl, line 3: {message}"):
        read_prompts(path)


def test_missing_and_empty_prompt_files(tmp_path):
    path = tmp_path / "prompts.jsonl"
    with pytest.raises(FileNotFoundError, match="prompt file not found"):
        read_prompts(path)
    path.write_text("\n")
    with pytest.raises(FormatError, match="holds no prompts"):
        read_prompts(path)
