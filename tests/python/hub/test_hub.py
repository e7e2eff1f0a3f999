"""Model names and the cache, against a hub that is a local folder."""

import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

from draftline.cli.main import main
from draftline.errors import HubError, UnsupportedError
from draftline.hub.cache import cache_root, stamp
from draftline.hub.resolve import DEFAULT_MODEL, resolve_draft, resolve_target
from support import gguf_files, vocabularies
from support.checkpoints import build_drafter, build_target, converted, edit_config, save


class FakeHub:
    def __init__(self, root):
        self.root = root
        self.downloads = []
        self.failures = {}  # the exception to raise for a repository or a file

    def add_gguf(self, *files):
        """Publishes owner/gguf. Each file holds its own name."""
        for file in files:
            path = self.root / "owner/gguf" / file
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(file)

    def model_info(self, name):
        if name in self.failures:
            raise self.failures[name]
        files = [path for path in (self.root / name).rglob("*") if path.is_file()]
        names = [str(path.relative_to(self.root / name)) for path in files]
        return SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=n) for n in names])

    def hf_hub_download(self, name, file, *, revision, local_dir):
        if file in self.failures:
            raise self.failures[file]
        self.downloads.append(file)
        copy = (local_dir or self.root / "snapshots" / name / revision) / file
        copy.parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(self.root / name / file, copy))


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path / "hub")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "model_info", fake.model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.hf_hub_download)
    return fake


def test_the_default_model_is_converted_once_to_q8_0(hub, tmp_path, capsys):
    folder = save(build_target("llama", vocab_size=400), hub.root / DEFAULT_MODEL, shards=2)
    vocabularies.train_byte_level(folder)
    (folder / "training_args.bin").touch()

    path = resolve_target(None)
    assert path.is_relative_to(tmp_path / "cache" / "draftline")
    assert gguf_files.types(path)["output.weight"] == "Q8_0"
    assert gguf_files.metadata(path)["tokenizer.ggml.pre"] == "smollm"
    assert "training_args.bin" not in hub.downloads
    printed = capsys.readouterr()
    assert not printed.out and f"Converting {DEFAULT_MODEL} to Q8_0" in printed.err

    hub.failures[DEFAULT_MODEL] = ConnectionError()
    assert resolve_target(None) == resolve_target(f"{DEFAULT_MODEL}:q8_0") == path
    assert not capsys.readouterr().err


def test_a_checkpoint_is_converted_to_the_quantization_named(hub):
    save(build_target("qwen3"), hub.root / "owner/model")
    with pytest.raises(ValueError, match="unknown quantization 'IQ2_XS'"):
        resolve_target("owner/model:IQ2_XS")
    assert not hub.downloads
    assert gguf_files.types(resolve_target("owner/model:q5_1"))["output.weight"] == "Q5_1"


def test_the_convert_command_takes_a_hub_name(hub, tmp_path, capsys):
    save(build_target("qwen3"), hub.root / "owner/model")
    output = tmp_path / "model.gguf"
    assert main(["convert", "owner/model", "-o", str(output)]) == 0
    assert gguf_files.metadata(output)["general.name"] == "owner/model"
    hub.add_gguf("m-Q8_0.gguf")
    for name, message in (("owner/gguf", "no safetensors"), ("owner/model:Q8_0", "with --quant")):
        assert main(["convert", name, "-o", str(output)]) == 1
        assert message in capsys.readouterr().err


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(hub):
    edit_config(save(build_target("llama"), hub.root / "owner/model"), model_type="gemma")
    with pytest.raises(UnsupportedError, match="gemma"):
        resolve_target("owner/model")
    assert hub.downloads == ["config.json"]


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":Q4_K", "m.q4_k.gguf"),
        (":F16", "m-f16.gguf"),
        (":BF16", "m-BF16.gguf"),
        (":m-Q8_0", "m-Q8_0.gguf"),
        (":big-Q8_0.gguf", "big-Q8_0.gguf"),
    ],
)
def test_the_matching_gguf_file_is_the_only_one_fetched(hub, suffix, expected):
    hub.add_gguf("m-Q4_K_M.gguf", "m.q4_k.gguf", "m-f16.gguf", "m-BF16.gguf", "mmproj-f16.gguf")
    hub.add_gguf("m-Q8_0.gguf", "big-Q8_0.gguf")
    assert resolve_target(f"owner/gguf{suffix}").read_text() == expected
    hub.failures["owner/gguf"] = ConnectionError()
    assert resolve_target(f"owner/gguf{suffix}").read_text() == expected
    assert hub.downloads == [expected]


def test_a_split_model_is_cached_only_once_every_part_is_here(hub):
    first, second = parts = [f"Q6_K/m-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
    hub.add_gguf(*parts)
    hub.failures[second] = ConnectionError("reset by peer")
    with pytest.raises(HubError, match="could not download owner/gguf: reset by peer"):
        resolve_target("owner/gguf")
    hub.failures.clear()
    path = resolve_target("owner/gguf")
    assert path.read_text() == first

    sibling = path.with_name(Path(second).name)
    sibling.unlink()
    assert resolve_target("owner/gguf") == path
    assert sibling.read_text() == second


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        (["m-Q5_0.gguf"], ":Q8_0", "has no Q8_0 file; name one after a colon: m-Q5_0"),
        (["m-Q5_0.gguf", "m-Q6_K.gguf"], "", "has several files; .*: m-Q5_0, m-Q6_K"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], ":Q8_0", "could be any of a-Q8_0, b-Q8_0"),
        (["m-00001-of-00002.gguf"], "", "lacks m-00002-of-00002.gguf"),
        (["README.md"], "", "has neither GGUF files nor a safetensors checkpoint"),
    ],
)
def test_a_name_that_picks_no_single_model_is_refused(hub, files, suffix, message):
    hub.add_gguf(*files)
    with pytest.raises(HubError, match=message):
        resolve_target(f"owner/gguf{suffix}")


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.RepositoryNotFoundError, "owner/model is neither a local path nor a repository"),
        (errors.GatedRepoError, "owner/model is gated"),
        (TimeoutError, "could not download owner/model: TimeoutError"),
    ],
)
def test_the_hubs_failures_become_hub_errors(hub, kind, message):
    hub.failures["owner/model"] = kind.__new__(kind)  # the constructors want an HTTP response
    with pytest.raises(HubError, match=message):
        resolve_target("owner/model")


@pytest.mark.parametrize(
    "name", ["m.gguf", "gone/m.gguf", "./a/b", "/no/such", "a/b/c", "models/m", Path("owner/repo")]
)
def test_a_missing_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(FileNotFoundError, match=f"{name} does not exist"):
        resolve_target(name)


def test_a_local_folder_does_not_hide_a_hub_name_with_a_quantization(hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.add_gguf("m-Q8_0.gguf", "m-Q6_K.gguf")
    (tmp_path / "owner").mkdir()
    assert resolve_target("owner/gguf:Q6_K").name == "m-Q6_K.gguf"


@pytest.mark.parametrize("command", [["run", "hi", "-m"], ["convert", "-o", "out.gguf"]])
def test_a_tilde_before_no_user_is_part_of_the_name(command, capsys):
    assert main([*command, "~no-such-user/q.gguf"]) == 1
    assert "~no-such-user/q.gguf does not exist" in capsys.readouterr().err


def test_commands_name_a_converted_model_by_its_source(hub, tmp_path, capsys):
    save(build_target("qwen3"), hub.root / "owner/model")
    drafter = save(build_drafter(), tmp_path / "guesser")
    options = ["-m", "owner/model", "-d", str(drafter), "--device=cpu", "-t1", "-n2"]
    steps = ["--no-peer", "--context=8", "--rows=1", "--repeats=1", "--bandwidth=1"]
    for command in (["verify"], ["bench", *steps]):
        assert main([*command, *options]) == 0
        assert capsys.readouterr().out.startswith("owner/model, draft guesser, on cpu")


def test_local_names(tmp_path):
    (tmp_path / "m.gguf").touch()
    (tmp_path / "m.safetensors").touch()
    assert resolve_target(str(tmp_path / "m.gguf")) == tmp_path / "m.gguf"
    with pytest.raises(ValueError, match="give the folder that holds it"):
        resolve_target(tmp_path / "m.safetensors")
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        resolve_target(tmp_path)
    with pytest.raises(ValueError, match="must not be empty"):
        resolve_target("")
    with pytest.raises(TypeError, match="a path or a hub name, got int"):
        resolve_target(7)


def test_a_folder_is_converted_again_only_when_it_changes(tmp_path, capsys):
    folder = save(build_target("qwen2"), tmp_path / "model")
    first = resolve_target(folder)
    assert resolve_target(folder) == first
    assert capsys.readouterr().err.count("Converting") == 1
    assert set(gguf_files.types(first).values()) == {"F32"}

    second = resolve_target(edit_config(folder, max_position_embeddings=99))
    assert gguf_files.metadata(second)["qwen2.context_length"] == 99
    assert not first.exists()


@pytest.mark.parametrize("local", [True, False])
def test_a_drafter_is_converted_for_each_target(hub, tmp_path, local):
    drafter = save(build_drafter(), hub.root / "owner/drafter")
    bare = resolve_target(save(build_target("qwen3"), tmp_path / "bare"))
    vocabularies.train_byte_level(save(build_target("qwen3", vocab_size=400), tmp_path / "text"))
    for target, tokenizer in [(bare, "none"), (resolve_target(tmp_path / "text"), "gpt2")]:
        path = resolve_draft(drafter if local else "owner/drafter", target)
        assert gguf_files.metadata(path)["tokenizer.ggml.model"] == tokenizer


def test_an_ordinary_model_is_converted_once_whatever_it_drafts_for(hub, tiny):
    save(build_target("qwen3"), hub.root / "owner/model")
    path = resolve_draft("owner/model", tiny())
    hub.failures["owner/model"] = ConnectionError()
    assert resolve_draft("owner/model", tiny("llama")) == resolve_target("owner/model") == path
    # Earlier releases kept a copy for each target.
    older = path.rename(path.with_name(f"Q8_0-{stamp([tiny()])}.gguf"))
    assert resolve_draft("owner/model", tiny()) == older


def test_processes_that_start_together_convert_once(tmp_path):
    folder = save(build_target("llama"), tmp_path / "model")
    script = (
        "import sys; from draftline.hub.resolve import resolve_target;"
        "print(resolve_target(sys.argv[1]))"
    )
    command = [sys.executable, "-c", script, str(folder)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **pipes) for _ in range(3)]
    outputs, logs = zip(*(process.communicate() for process in processes), strict=True)
    assert "".join(logs).count("Converting") == 1
    assert {output.strip() for output in outputs} == {str(resolve_target(folder))}


def test_a_killed_conversion_leaves_nothing_in_use(tmp_path):
    folder = save(build_target("llama"), tmp_path / "model")
    script = (
        "import os, sys; from draftline.hub.resolve import resolve_target;"
        "os.pwrite = lambda *_: os._exit(9); resolve_target(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", script, str(folder)]).returncode == 9
    assert [file.suffix for file in cache_root().rglob("*.gguf*")] == [".partial"]
    path = resolve_target(folder)
    assert list(cache_root().rglob("*.gguf*")) == [path]
    assert path.read_bytes() == converted(folder).read_bytes()


def test_an_interrupted_checkpoint_download_is_resumed(hub):
    save(build_target("llama"), hub.root / "owner/model", shards=2)
    hub.failures["model-00002-of-00002.safetensors"] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        resolve_target("owner/model")
    assert not list(cache_root().rglob("*.gguf*"))
    hub.failures.clear()
    assert len(gguf_files.types(resolve_target("owner/model"))) == 39


def test_a_folder_with_a_long_name(tmp_path):
    folder = save(build_target("llama"), tmp_path / ("m" * 200))
    assert resolve_target(folder).parent.name.startswith(folder.name)
    assert resolve_target(folder.rename(tmp_path / ("é" * 127))).is_file()


def test_the_cache_is_in_the_home_folder_by_default(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache_root() == Path.home() / ".cache" / "draftline"
