"""What `convert` and `synth` may replace, and what they leave behind."""

import json
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

from draftline.cli.main import main
from draftline.errors import Error
from draftline.synth.weights import synthesize
from support import gguf_files, models

CONFIG = {"model_type": "llama", "vocab_size": 32, "hidden_size": 32, "intermediate_size": 32}
CONFIG |= {"num_hidden_layers": 1, "num_attention_heads": 1, "tie_word_embeddings": True}


@pytest.fixture
def folder(tmp_path):
    projections = [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]
    matrices = ["embed_tokens", *(f"layers.0.{name}_proj" for name in projections)]
    norms = ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]
    shapes = dict.fromkeys(matrices, (32, 32)) | dict.fromkeys(norms, 32)
    folder = tmp_path / "runs" / "checkpoint"
    folder.mkdir(parents=True)
    weights = {f"{name}.weight": np.ones(shape, np.float32) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(CONFIG))
    for path in (folder.parent, folder, *folder.iterdir()):
        path.chmod(0o755)
    return folder


@pytest.fixture
def write(folder):
    def write(command, output, *flags):
        source = {"convert": str(folder), "synth": "tiny-dflash"}[command]
        return main([command, source, "-o", str(output), *flags])

    return write


@pytest.mark.parametrize("command", ["convert", "synth"])
@pytest.mark.parametrize("existing", ["text", "other command's", "llama.cpp's", "protected"])
def test_only_force_replaces_another_file(write, tmp_path, capsys, command, existing):
    output = tmp_path / "out.gguf"
    if existing == "text":
        output.write_text("notes")
    elif existing == "other command's":
        write("synth" if command == "convert" else "convert", output)
    elif existing == "llama.cpp's":
        write(command, tmp_path / "ours.gguf")
        models.rewrite(tmp_path / "ours.gguf", output, {"general.size_label": "8B"})
    else:
        write(command, output, "--quant", "F16")
        output.chmod(0o444)
    before = output.read_bytes()
    assert write(command, output) != 0
    assert "--force replaces it" in capsys.readouterr().err
    assert output.read_bytes() == before
    assert write(command, output, "--force") == 0
    assert output.read_bytes() != before


@pytest.mark.parametrize("command", ["convert", "synth"])
def test_an_empty_file_and_an_earlier_output_are_replaced(write, tmp_path, command):
    output = tmp_path / "out.gguf"
    output.touch(0o600)
    for quant in ("F16", "Q8_0"):
        assert write(command, output, "--quant", quant) == 0
        assert gguf_files.types(output)["blk.0.attn_q.weight"] == quant
    assert output.stat().st_mode & 0o777 == 0o600


def test_force_does_not_replace_an_input(write, folder, capsys):
    assert write("convert", folder / "model.safetensors", "--force") != 0
    assert "it is one of the inputs" in capsys.readouterr().err


@pytest.mark.parametrize("private", [None, ".", "..", "model.safetensors"])
def test_a_private_checkpoint_gives_a_private_file(write, folder, tmp_path, private):
    if private:
        (folder / private).chmod(0o700)
    write("convert", tmp_path / "out.gguf")
    (tmp_path / "ordinary").touch()
    expected = 0o100600 if private else (tmp_path / "ordinary").stat().st_mode
    assert (tmp_path / "out.gguf").stat().st_mode == expected


def test_a_retry_removes_a_killed_runs_file_but_not_a_live_ones(tmp_path):
    output = tmp_path / "out[1].gguf"
    program = (
        "import pathlib, sys; from draftline.convert import writer\n"
        "with writer.replacing(pathlib.Path(sys.argv[1])) as partial:\n"
        "    partial.write_text('half'); print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", program, output], **pipes) as other:
        other.stdout.readline()
        synthesize("tiny-dflash", "F32", output)
        assert len(list(tmp_path.glob(".*.partial"))) == 1
        other.kill()
    synthesize("tiny-dflash", "F32", output)
    assert list(tmp_path.iterdir()) == [output]


def test_a_write_that_the_system_refuses_names_the_file(tmp_path):
    """A limit on file size stands in for a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(Error, match=r"cannot write .*out\.gguf: File too large"):
            synthesize("tiny-dflash", "F32", tmp_path / "out.gguf")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert not list(tmp_path.iterdir())
