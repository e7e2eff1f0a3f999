"""The commands that handle files: inspect, and synth and convert as its sources."""

import argparse
import re

import numpy as np
import pytest

import draftline
from draftline import _core
from draftline.cli import convert, inspect, synth
from draftline.convert.writer import Tensor, write_gguf
from draftline.errors import FormatError
from draftline.synth.weights import synthesize
from support import models
from support.checkpoints import build_drafter, build_target, save


def command(*words):
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers()
    for module in (convert, inspect, synth):
        module.register(commands)
    arguments = parser.parse_args([str(word) for word in words])
    return arguments.handler(arguments)


@pytest.fixture
def report(capsys):
    """Inspects a file, and returns the exit status and the rows printed."""

    def run(*words):
        capsys.readouterr()
        status = command("inspect", *words)
        lines = filter(None, capsys.readouterr().out.splitlines())
        return status, dict(re.split("  +", line.strip(), maxsplit=1) for line in lines)

    return run


def test_the_model_may_be_named_as_in_other_commands(tiny, report):
    assert report("-m", tiny())[1]["file"] == str(tiny())


def test_a_git_lfs_pointer_is_named(tmp_path):
    (path := tmp_path / "m.gguf").write_text("version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(FormatError, match="Git LFS pointer"):
        command("inspect", path)


@pytest.mark.usefixtures("private_cache")
def test_a_quantization_may_follow_the_slash_that_a_shell_adds_to_a_folder(tmp_path, report):
    folder = save(build_target("llama", num_hidden_layers=1), tmp_path / "model")
    assert report(f"{folder}/:q8_0")[1]["file"] == report(f"{folder}:Q8_0")[1]["file"]
    with pytest.raises(ValueError, match="its quantization with --quant"):
        command("convert", f"{folder}:Q8_0", "-o", tmp_path / "m.gguf")


def test_a_target(tmp_path, report):
    path = tmp_path / "model.gguf"
    assert command("synth", "tiny-qwen3", "--quant", "q4_0", "-o", path) == 0
    status, rows = report(path)
    expected = {
        "architecture": "qwen3",
        "role": "target",
        "supported": "yes",
        "layers": "4 of width 256",
        "vocabulary": "509 tokens",
        # Keys and values, for 4 layers of 4 heads of 64 two-byte elements.
        "cache": "4.0 KiB a token, 8.0 MiB at full context",
        # 509 rows of one 210-byte block.
        "Q6_K": "104.4 KiB in 1 of 47 tensors",
        "tokenizer": "gpt2 / qwen2",
        "ends at": "<|endoftext|> <|im_end|>",
        "chat template": "yes",
    }
    assert status == 0
    assert rows.items() >= expected.items()
    assert list(rows)[:2] == ["supported", "fits"]
    assert re.fullmatch("yes: it needs .* free .* whole context of 2,048 tokens", rows["fits"])


def test_the_context_that_is_said_to_fit_is_about_the_longest_that_does(tmp_path, report):
    keys = {"qwen3.context_length": 1 << 24}
    synthesize("tiny-qwen3", "F16", deep := tmp_path / "deep.gguf", layers=64)
    path = models.rewrite(deep, tmp_path / "long.gguf", keys)  # a context of 1 TiB
    fits = report(path, "--device=cpu")[1]["fits"]
    longest = int(re.search(r"room for a context of ([\d,]+) tokens", fits)[1].replace(",", ""))
    with draftline.Model(path, None, "cpu", 1) as model:
        model.session(context=longest // 2).close()
        with pytest.raises(draftline.DeviceError, match="would fit"):
            model.session(context=longest * 2)


@pytest.mark.parametrize(
    ("name", "state", "per_token"),
    [
        # Only the full caches grow: 2 heads of 64 two-byte keys and values, or of 128 for Gemma.
        ("qwen35", "2 with a full cache, 4 recurrent", "1.0 KiB"),
        ("gemma4", "2 with a full cache, 4 with a window of 24", "2.0 KiB"),
        (
            "gemma4-e2b",
            "1 with a full cache, 2 with a window of 24, 3 reading another's cache",
            "1.0 KiB",
        ),
    ],
)
def test_layers_that_keep_less_than_a_full_cache(tiny, report, name, state, per_token):
    _, rows = report(tiny(name))
    assert rows["layer state"] == state
    assert rows["cache"].startswith(f"{per_token} a token")
    model = _core.describe(tiny(name))
    assert model.state_bytes(2048) > 2048 * model.state_bytes_per_token


def test_a_rare_type_grows_when_it_is_loaded(tiny, report):
    _, rows = report(tiny("qwen3", "IQ1_S"))
    stored, cpu = (float(re.search(r"[\d.]+", rows[row])[0]) for row in ("IQ1_S", "loaded weights"))
    assert cpu * 1024 / stored == pytest.approx(110 / 50, rel=0.05)  # held in Q3_K's blocks


def test_experts(tiny, report):
    assert report(tiny("qwen3moe"))[1]["experts"] == "3 of 7 for each token"


def test_a_converted_drafter_with_its_keys_and_tensors(tmp_path, report):
    target, drafter = tmp_path / "target.gguf", tmp_path / "drafter.gguf"
    assert command("convert", save(build_target("qwen3"), tmp_path / "target"), "-o", target) == 0
    folder = save(build_drafter(), tmp_path / "drafter")
    assert command("convert", folder, "--target", target, "--quant", "q8_0", "-o", drafter) == 0
    status, rows = report(drafter, "--keys", "--tensors")
    assert status == 0
    assert (rows["role"], rows["target layers"], rows["block size"]) == ("drafter", "[1, 3]", "8")
    assert rows["tokenizer"].startswith("none")
    assert rows["dflash.embedding_length"] == "96"
    assert rows["fc.weight"].split(maxsplit=1) == ["Q8_0", "[192, 96]"]


def test_an_unsupported_file_is_still_described(tmp_path, report):
    keys = {"general.architecture": "mamba", "general.name": "a\x1b[2J", "ids": list(range(100))}
    keys["tokenizer.ggml.model"] = "rwkv"
    write_gguf(tmp_path / "model.gguf", keys, [Tensor.from_array("w", np.ones((4, 8)))])
    status, rows = report(tmp_path / "model.gguf", "--keys")
    assert status == 1
    assert re.match("no: .*mamba", rows["supported"])
    assert re.match("unusable: .*rwkv", rows["tokenizer"])
    assert rows["weights"] == "128 B, 32 parameters"
    assert rows["name"] == r"a\x1b[2J"
    assert rows["ids"] == "[0, 1, 2, 3, ...] (100 items)"


def test_what_is_not_a_gguf_file_is_refused(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        command("inspect", tmp_path)
    with pytest.raises(FileNotFoundError, match=r"notes\.txt"):
        command("inspect", tmp_path / "notes.txt")
    (tmp_path / "notes.txt").write_text("These are not weights at all.")
    with pytest.raises(FormatError, match=r"notes\.txt"):
        command("inspect", tmp_path / "notes.txt")
