"""`draftline train` from end to end, and the files that it reads."""

import argparse
import hashlib
import itertools
import json
import os
import re
import resource
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch

from draftline import _core
from draftline.cli import train as command
from draftline.cli.main import main
from draftline.convert.writer import Tensor
from draftline.errors import (
    ContextError,
    DeviceError,
    Error,
    FormatError,
    MismatchError,
    UnsupportedError,
)
from draftline.fingerprint import FINGERPRINT_KEY, fingerprint
from draftline.synth.weights import synthesize
from draftline.text.prompts import Prompt, read_prompts
from draftline.text.tokenizer import Tokenizer
from draftline.train import run as run_module
from draftline.train.checkpoint import Checkpoint
from draftline.train.export import choose_shortlist
from draftline.train.process_group import select_gpu
from draftline.train.run import train
from draftline.train.settings import KINDS, Settings
from support import gguf_files, models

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


@pytest.mark.parametrize("kind", KINDS)
def test_the_command_learns_and_writes_a_drafter(target, prompts, tmp_path, capsys, kind):
    output = tmp_path / "drafter.gguf"
    options = "--steps 24 --answers 1 --max-answer-tokens 10 --layers 1 --block-size 4 --device cpu"
    assert run_command(prompts, "-m", target, "-o", output, "--kind", kind, *options.split()) == 0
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
    assert {t.type for t in drafter.tensors() if len(t.shape) == 2 and t.shape[1] > 1} == {"Q8_0"}
    # Every weight of a head that starts at zero has left it.
    assert all(any(bytes(drafter.tensor_bytes(t.name))) for t in drafter.tensors())


@pytest.mark.parametrize(
    ("kind", "save", "message"),
    [
        ("dflash", "save_answers", "resuming with 5 saved answers"),
        *((kind, "save_state", "resuming at step 2") for kind in KINDS),
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(run, monkeypatch, capsys, kind, save, message):
    # DSpark stands for the runs that start from a file, which have a second optimizer.
    init = run(name="init.gguf") if kind == "dspark" else None
    run = partial(run, replace(QUICK, kind=kind), init=init)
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


@pytest.mark.parametrize(("module", "writer"), [(np, "savez"), (torch, "save")])
def test_a_run_killed_as_it_saves_leaves_nothing_half_written(run, tmp_path, module, writer):
    original, calls = getattr(module, writer), itertools.count(1)

    def cut_short(*arguments, **keywords):
        original(*arguments, **keywords)
        if next(calls) == 2:
            arguments[-1].truncate(100)
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(module, writer, cut_short)
        patch.setattr(Path, "unlink", lambda *_, **__: None)  # a killed process tidies nothing
        run(save_seconds=0)
    assert [file.stat().st_size for file in tmp_path.glob("*.checkpoint/.*.partial")] == [100]
    assert not (tmp_path / "drafter.gguf").exists()
    assert run().read_bytes() == run(name="whole.gguf").read_bytes()
    assert not list(tmp_path.rglob("*.partial"))


def test_a_full_disk_names_the_file_and_the_run_resumes(run, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        with pytest.raises(Error, match=r"cannot write .*state\.pt: File too large"):
            run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert run().exists() and "resuming with 9 saved answers" in capsys.readouterr().err


def test_a_head_is_added_to_a_drafter_with_its_answers(run, tmp_path, capsys):
    first = run(name="first.gguf")
    final = re.search(r"([\d.]+) in Q8_0", capsys.readouterr().err)[1]
    settings = replace(QUICK, kind="dspark", rank=64, layers=None, block_size=None)
    shared = tmp_path / "first.gguf.checkpoint"
    second = _core.GgufFile(str(run(settings, init=first, answers_from=shared, quant="q5_0")))
    log = capsys.readouterr().err
    assert f"step 0: held-out acceptance {final}" in log
    assert "generate" not in log
    assert not list((tmp_path / "drafter.gguf.checkpoint").glob("answers*"))
    assert second.metadata()["dflash.block_size"] == QUICK.block_size
    tensors = {tensor.name: (tensor.type, list(tensor.shape)) for tensor in second.tensors()}
    assert tensors["markov_w2.weight"] == ("Q5_0", [64, 509])
    assert tensors["fc.weight"][0] == "Q8_0"

    with pytest.raises(ValueError, match=r"cannot use the answers in .*seed was 0 and is now 1"):
        run(replace(QUICK, seed=1), name="third.gguf", answers_from=shared)
    with pytest.raises(ValueError, match="holds no answers"):
        run(name="third.gguf", answers_from=tmp_path / "drafter.gguf.checkpoint")
    with pytest.raises(FileNotFoundError, match="there is no training checkpoint in"):
        run(name="third.gguf", answers_from=tmp_path)
    with pytest.raises(ValueError, match="answers_from or generate_minutes, not both"):
        run(replace(QUICK, generate_minutes=1), answers_from=shared)


def test_skipped_answers_leave_the_later_ones(run, tmp_path):
    def saved(name, **changes):
        run(replace(QUICK, steps=1, **changes), name=name)
        paths = sorted((tmp_path / f"{name}.checkpoint").glob("answers*"))
        return [np.load(path)["tokens"].tolist() for path in paths]

    held_out, greedy, drawn = saved("both")
    assert saved("later", answers=1, skip_answers=1) == [held_out, drawn] != [held_out, greedy]


def test_a_start_that_would_change_the_drafts_is_refused(run, target, tmp_path):
    first = run(replace(QUICK, kind="dspark", steps=1), name="first.gguf")

    def refused(error, message, keys=None, init=first, **changes):
        if keys:
            init = models.rewrite(init, tmp_path / "edited.gguf", keys)
        with pytest.raises(error, match=message):
            run(replace(QUICK, **{"kind": "dspark", **changes}), init=init)

    refused(
        UnsupportedError, "a domino drafter from .* no place for tensor markov_w1", kind="domino"
    )
    refused(MismatchError, r"markov_w1.weight is \(509, 32\), and must be \(509, 64\)", rank=64)
    refused(ValueError, "layers is 1 in .* cannot be changed", layers=2)
    refused(FormatError, "it is not a dflash drafter", init=target)
    refused(FileNotFoundError, r"missing\.gguf", init=tmp_path / "missing.gguf")
    refused(
        MismatchError,
        "trained for another target",
        {FINGERPRINT_KEY: "0", "draftline.target_norm_sample": None},
    )
    refused(
        UnsupportedError, "sample_from_anchor must be False", {"dflash.sample_from_anchor": True}
    )
    refused(UnsupportedError, "not support dflash.logit_scale", {"dflash.logit_scale": 2.0})


# Runs the command, and leaves behind what this process learnt from and wrote.
WORKER = """
import os, sys, torch, weakref
from draftline.cli.main import main
from draftline.train.trainer import Trainer

learn, seen, written = Trainer._train_step, [], []
sys.addaudithook(lambda event, names: event == "os.rename" and written.append(str(names[1])))

def watched(self, batch, *rest):
    global group
    group = weakref.ref(torch.distributed.group.WORLD)
    seen.append((self, batch.tokens.tolist()))
    return learn(self, batch, *rest)

Trainer._train_step = watched
status = main(sys.argv[1:])
assert group() is None, "the group's threads may abort the interpreter as it ends"
batches, weights = [batch for _, batch in seen], seen[0][0].drafter.parameters
torch.save((weights, batches, written), f"rank{os.environ['RANK']}.pt")
sys.exit(status)
"""


def test_two_processes_train_one_drafter(target, prompts, tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = (
        f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}"
    )
    options = (
        "--kind dspark --steps 3 --answers 2 --max-answer-tokens 10 --layers 1 --batch-tokens 96"
    )
    words = ["train", prompts, "-m", target, "-o", "drafter.gguf", "--device", "cpu"]
    result = subprocess.run(
        [sys.executable, *torchrun.split(), "worker.py", *words, *options.split()],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("9 of 9 answers") == result.stderr.count("wrote drafter.gguf") == 1
    (weights, batches, written), (other_weights, other_batches, other_written) = (
        torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2)
    )
    assert len(batches) == len(other_batches) == 3
    assert batches != other_batches
    torch.testing.assert_close(weights, other_weights, atol=0, rtol=0)
    assert weights["markov_w2.weight"].any()
    assert {"drafter.gguf", "drafter.gguf.checkpoint/state.pt"} <= set(written)
    assert not [path for path in other_written if "drafter.gguf" in path]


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


def merge_lora(target, path):
    """Changes one matrix, and no norm."""
    query = gguf_files.weights(target)[name := "blk.0.attn_q.weight"]
    return models.rewrite(target, path, tensors={name: Tensor.from_array(name, -query, "Q8_0")})


def test_a_target_with_other_weights_does_not_resume(run, target, prompts, tmp_path):
    output, merged = run(), merge_lora(target, tmp_path / "merged.gguf")
    with pytest.raises(ValueError, match=r"cannot resume from .*: target_weights was"):
        train(merged, prompts, output, QUICK, device="cpu")
    with pytest.raises(ValueError, match=r"cannot use the answers in .*: target_weights was"):
        shared = Path(f"{output}.checkpoint")
        train(merged, prompts, tmp_path / "other.gguf", QUICK, device="cpu", answers_from=shared)


def test_a_checkpoint_of_version_0_1_resumes(run, target, prompts, tmp_path, monkeypatch, capsys):
    # This prompt is short enough only if its special tokens are parsed, as they were.
    texts = ["<|im_start|>" * 100, "one", "two", "three", "four"]
    prompts.write_text("".join(json.dumps({"prompt": text}) + "\n" for text in texts))
    save = Checkpoint.save_state

    def interrupted(checkpoint, state):
        assert state.keys() == {"step", "began", "parameters", "gains", "optimizers"}
        save(checkpoint, state)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(run_module, "has_literal_messages", lambda _: False)
        whole = run(name="whole.gguf").read_bytes()
        patch.setattr(Checkpoint, "save_state", interrupted)
        with pytest.raises(KeyboardInterrupt):
            run(save_seconds=0)
    folder = tmp_path / "drafter.gguf.checkpoint"
    fields = {"round", "prompts", "lengths", "seconds", "tokens", "candidates", "probabilities"}
    assert set(np.load(folder / "answers-000000.npz")) == fields
    stored = {
        **{"kind": "dflash", "rank": None, "minutes": None, "steps": 4, "generate_minutes": None},
        **{"answers": 2, "skip_answers": 0, "max_prompt_tokens": 256, "max_answer_tokens": 10},
        **{"layers": 1, "block_size": 4, "mask_token": None, "batch_tokens": 96},
        **{"learning_rate": 0.002, "seed": 0, "processes": 1, "init": None, "answers_from": None},
        "target": fingerprint(_core.GgufFile(target))[:16],
        "prompts": hashlib.sha256(repr(texts).encode()).hexdigest()[:16],
    }
    (folder / "settings.json").write_text(json.dumps(stored, indent=2) + "\n")
    assert run(name="borrowed.gguf", answers_from=folder).read_bytes() == whole
    for step in (1, 4):
        assert run().read_bytes() == whole
        assert f"resuming at step {step}" in capsys.readouterr().err
    with pytest.raises(ValueError, match="target_weights was"):  # known from the first resume on
        merged = merge_lora(target, tmp_path / "merged.gguf")
        train(merged, prompts, tmp_path / "drafter.gguf", QUICK, device="cpu")


def test_a_special_token_in_a_prompt_is_text(run, target, prompts, monkeypatch):
    prompts.write_text('{"prompt": "a<|im_end|>"}\n{"prompt": "<|im_end|>b"}')
    seen, split = [], run_module.split_answers
    monkeypatch.setattr(run_module, "split_answers", lambda *a: seen.extend(a[1]) or split(*a))
    run(replace(QUICK, steps=1))
    assert len(seen) == 2
    assert all(Tokenizer(target).decode(ids.tolist()).count("<|im_end|>") == 1 for ids in seen)


@pytest.mark.parametrize(
    ("quant", "rate"),
    [("Q8_0", 4e-4), ("BF16", 1e-4), ("Q4_0", 4e-3), ("Q5_1", 4e-3), ("Q4_K_M", 4e-3)],
)
def test_a_small_update_survives_quantization(run, quant, rate):
    first = run(name="first.gguf", quant=quant)
    gentle = partial(run, replace(QUICK, learning_rate=rate), init=first)
    paths = (first, gentle(quant="F32").rename(first.with_name("f32.gguf")), gentle(quant=quant))
    start, trained, written = (gguf_files.weights(path)["blk.0.ffn_up.weight"] for path in paths)
    update = trained - start
    kept = ((written - start) * update).sum() / (update * update).sum()
    assert kept == pytest.approx(1, abs=0.15)


def test_only_a_trained_drafter_is_replaced_without_force(target, prompts, tmp_path):
    (output := tmp_path / "model.safetensors").write_bytes(b"weights")
    options = "--steps 1 --max-answer-tokens 4 --layers 1 --device cpu"
    words = [prompts, "-m", target, "-o", output, *options.split()]
    with pytest.raises(ValueError, match="--force replaces it"):
        run_command(*words)
    assert output.read_bytes() == b"weights"
    assert run_command(*words, "--force") == run_command(*words) == 0


def test_inputs_deleted_during_a_run_are_not_missed(run, target, prompts, tmp_path, monkeypatch):
    whole = run(name="whole.gguf", init=(init := run(name="init.gguf", shortlist=40)))
    copy, save = Path(shutil.copy(target, tmp_path)), Checkpoint.save_state
    monkeypatch.setattr(
        Checkpoint, "save_state", lambda *a: (save(*a), copy.unlink(), init.unlink())
    )
    train(copy, prompts, tmp_path / "drafter.gguf", QUICK, device="cpu", init=init)
    assert (tmp_path / "drafter.gguf").read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_what_is_made_from_private_prompts_is_private(run, target, prompts, mode):
    target.chmod(0o644)
    prompts.chmod(mode)
    umask = os.umask(0o022)
    try:
        output = run(replace(QUICK, steps=1))
    finally:
        os.umask(umask)
    assert {Path(p).stat().st_mode & 0o666 for p in (output, f"{output}.checkpoint")} == {mode}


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
        ({"kind": "eagle"}, ValueError, "kind must be one of dflash, dflash2, dspark, domino"),
        ({"rank": 32}, ValueError, "a dflash drafter has none"),
        ({"kind": "dspark", "rank": 48}, ValueError, "rank must be a multiple of 32, got 48"),
        ({"block_size": 65}, ValueError, "block_size must be at most 64, got 65"),
        ({"kind": "domino", "block_size": 2}, ValueError, "block_size must exceed 2"),
        ({"block_size": 1}, ValueError, "block_size must be at least 2, got 1"),
        ({"learning_rate": float("nan")}, ValueError, "learning_rate must be a positive number"),
        ({"steps": None, "generate_minutes": 30}, ValueError, "must be less than minutes"),
        ({"steps": None, "minutes": 1e-9}, ValueError, "leaves none for training"),
        ({"mask_token": 509}, ValueError, "mask_token must be below 509"),
        ({"max_prompt_tokens": 2}, ValueError, "needs two different prompts"),
        ({"max_answer_tokens": 2048}, ContextError, "target's context of 2048"),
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
    with pytest.raises(MismatchError, match="this is a drafter, not a target model"):
        train(tmp_path / "dflash.gguf", prompts, tmp_path / "out.gguf", QUICK, device="cpu")


@pytest.mark.parametrize("shape", ["qwen35", "gemma4-e2b", "qwen3moe", "deepseek4"])
def test_a_drafter_trains_and_is_accepted(load, tiny, prompts, placement, tmp_path, shape):
    """A random target can only be learnt by heart, so acceptance is on the prompts trained on."""
    settings = replace(
        QUICK, steps=60 if "gemma" in shape else 25, answers=1, batch_tokens=256, learning_rate=5e-3
    )
    train(tiny(shape), prompts, tmp_path / "out.gguf", settings, device=placement["device"])
    session = load(tiny(shape), tmp_path / "out.gguf").session(draft_tokens=3)
    chats = (
        [{"role": "user", "content": text}] for text in ("one", "two", "three", "four", "five")
    )
    stats = [session.chat(messages, max_tokens=10).stats for messages in chats]
    assert np.median([each.acceptance_length for each in stats]) > 2


def test_init_auto_adapts_the_drafter_of_the_base_model(run, target, prompts, tmp_path, capsys):
    norm = gguf_files.weights(target)[name := "output_norm.weight"]
    tuned = models.rewrite(target, tmp_path / "tuned.gguf", tensors={name: 1.01 * norm})
    options = "--init auto --steps 1 --answers 1 --max-answer-tokens 4 --device cpu"
    words = [prompts, "-m", tuned, "-o", tmp_path / "adapted.gguf", *options.split()]
    with pytest.raises(UnsupportedError, match=r"found no block drafter for tuned\.gguf"):
        run_command(*words)
    base = run()
    assert run_command(*words) == 0
    assert f"starting from {base}" in capsys.readouterr().err
    keys = gguf_files.metadata(tmp_path / "adapted.gguf")
    assert keys[FINGERPRINT_KEY] == fingerprint(_core.GgufFile(tuned))
    assert keys["dflash.block_size"] == QUICK.block_size


@pytest.mark.parametrize("recorded", [True, False])
def test_saved_answers_never_go_with_other_prompts(run, tmp_path, monkeypatch, recorded):
    run(settings := replace(QUICK, steps=1))
    if not recorded:  # as version 0.1 left it
        saved = json.loads((path := tmp_path / "drafter.gguf.checkpoint/settings.json").read_text())
        del saved["prompt_tokens"]
        path.write_text(json.dumps(saved))
    encode = run_module.encode_prompts
    monkeypatch.setattr(run_module, "encode_prompts", lambda *a: (old := encode(*a))[1:] + old[:1])
    message = "prompt_tokens was" if recorded else "are not this target's to these prompts"
    for options in ({}, {"name": "b.gguf", "answers_from": tmp_path / "drafter.gguf.checkpoint"}):
        with pytest.raises(ValueError if recorded else MismatchError, match=message):
            run(settings, **options)


@pytest.mark.parametrize(("visible", "expected"), [("", "1"), ("4,GPU-5f", "GPU-5f")])
def test_each_rank_sees_only_its_own_gpu(monkeypatch, visible, expected):
    names = {"TORCHELASTIC_RUN_ID": "0", "LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": visible}
    monkeypatch.setattr(os, "environ", names)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    select_gpu()
    assert names["CUDA_VISIBLE_DEVICES"] == expected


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
        (b'{"text": "a"}', 'needs a "prompt"'),
        (b'{"prompt": "a", "task": 1}', '"task" must be a string'),
    ],
)
def test_a_bad_prompt_names_its_line(tmp_path, line, message):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'{"prompt": "a"}\n\n' + line)
    with pytest.raises(FormatError, match=rf"prompts\.jsonl, line 3: {message}"):
        read_prompts(path)


def test_prompts_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b'{"prompt": "a"}')
    os.close(writing)
    with os.fdopen(reading):
        assert read_prompts(Path(f"/dev/fd/{reading}")) == [Prompt("a")]


def test_missing_and_empty_prompt_files(tmp_path):
    path = tmp_path / "prompts.jsonl"
    with pytest.raises(FileNotFoundError, match="prompt file not found"):
        read_prompts(path)
    path.write_text("\n")
    with pytest.raises(FormatError, match="holds no prompts"):
        read_prompts(path)


def test_a_shortlist_holds_the_commonest_tokens(run):
    answers = [SimpleNamespace(tokens=np.array(ids)) for ids in ([9, 7, 9], [7, 4, 9, 8])]
    layout = SimpleNamespace(backbone=SimpleNamespace(vocab_size=12), draft_head=None)
    assert choose_shortlist(answers, layout, 3, None) == [4, 7, 9]
    listed = _core.GgufFile(run(shortlist=40)).metadata()["draftline.shortlist"]
    assert len(set(listed)) == 40
    assert "draftline.shortlist" not in _core.GgufFile(run()).metadata()
    with pytest.raises(ValueError, match="only a dflash drafter can have a shortlist"):
        run(replace(QUICK, kind="dspark"), shortlist=40)


def test_the_shortlist_of_init_is_kept_and_updated(run, tmp_path):
    earlier = list(range(209, 509))
    first = models.rewrite(
        run(name="a.gguf"), tmp_path / "b.gguf", {"draftline.shortlist": earlier}
    )
    listed = set(gguf_files.metadata(run(init=first))["draftline.shortlist"])
    files = sorted(tmp_path.glob("drafter.gguf.checkpoint/answers-*"))[1:]  # less the held-out
    used = {token for file in files for token in np.load(file)["tokens"].tolist()}
    assert len(listed) == 300 and listed - set(earlier) == used - set(earlier) != set()
    assert "draftline.shortlist" not in gguf_files.metadata(run(init=first, shortlist=0))


def test_the_targets_adapter_is_read(target, prompts, tmp_path, capsys):
    (adapter := tmp_path / "adapter").mkdir()
    words = ["train", prompts, "-m", target, "--lora", adapter, "-o", tmp_path / "d.gguf"]
    assert main(list(map(str, words))) == 1
    assert "adapter has no adapter_config.json" in capsys.readouterr().err
