"""Ollama's store, and the commands `pull`, `list` and `rm`."""

import hashlib
import json
import shutil

import pytest

from draftline.cli.main import main
from draftline.errors import UnsupportedError
from draftline.hub.cache import cache_root, display_name
from draftline.hub.resolve import resolve_target
from support.checkpoints import build_target, edit_config, save


@pytest.fixture
def command(capsys):
    def command(*words):
        capsys.readouterr()
        return main(list(map(str, words))), *capsys.readouterr()

    return command


@pytest.fixture
def listed(command):
    return lambda: {e["name"]: e["kind"] for e in json.loads(command("list", "--json")[1])}


@pytest.fixture
def ollama_pull(tmp_path, tiny):
    """Stores a model as Ollama does, with layers of these further kinds."""

    def pull(manifest, quant="Q8_0", *kinds):
        store, layers = tmp_path / "ollama", []
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        for kind in (*kinds, "model"):
            data = tiny("qwen3", quant).read_bytes() if kind == "model" else kind.encode()
            digest = hashlib.sha256(data).hexdigest()
            (blob := store / "blobs" / f"sha256-{digest}").write_bytes(data)
            media_type = f"application/vnd.ollama.image.{kind}"
            layers.append({"mediaType": media_type, "digest": f"sha256:{digest}"})
        (path := store / "manifests" / manifest).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"schemaVersion": 2, "layers": layers}))
        return blob

    return pull


def test_a_model_that_ollama_pulled_loads_by_its_name(hub, ollama_pull, load, command):
    latest = ollama_pull("registry.ollama.ai/library/qwen3/latest", "Q8_0", "template", "params")
    small = ollama_pull("registry.ollama.ai/someone/qwen3/0.6b", "Q4_0")
    from_hub = ollama_pull("hf.co/Owner/gguf/Q5_1", "Q5_1")
    names = dict.fromkeys(["qwen3", "Qwen3:latest", "ollama://library/qwen3"], latest)
    names |= dict.fromkeys(["hf.co/Owner/gguf:Q5_1", "owner/gguf:q5_1"], from_hub)
    names["someone/qwen3:0.6b"] = small
    assert {name: resolve_target(name) for name in names} == names and not hub.requests
    assert display_name(load("someone/qwen3:0.6b").path) == "someone/qwen3:0.6b"
    with pytest.raises(FileNotFoundError, match="Ollama has pulled; `draftline list`"):
        resolve_target("qwen3:8b")
    assert "use -m qwen3" in command("run", "qwen3")[2]
    assert "`ollama rm`" in command("rm", "qwen3")[2] and latest.exists()


def test_what_a_modelfile_adds_is_not_dropped_in_silence(ollama_pull, tmp_path, listed):
    blob = ollama_pull("registry.ollama.ai/library/pirate/latest", "Q8_0", "system")
    ollama_pull("registry.ollama.ai/library/tuned/latest", "Q8_0", "adapter")
    (tmp_path / "ollama/manifests/registry.ollama.ai/library/tuned/cut").write_text('{"layers": [')
    with pytest.warns(UserWarning, match="without its SYSTEM"):
        assert resolve_target("pirate") == blob
    with pytest.raises(UnsupportedError, match="ADAPTER"):
        resolve_target("tuned")
    assert listed() == {"pirate:latest": "Ollama", "tuned:latest": "Ollama"}


def test_every_listed_name_loads_offline_what_was_pulled(hub, publish, offline, command, listed):
    assert command("list") == (0, "", "No models yet; `draftline pull OWNER/REPO` gets one.\n")
    publish("m-Q4_K_M.gguf", "m-Q8_0.gguf", "big/m2-Q8_0.gguf", "m-F16.gguf")
    save(build_target("qwen3"), hub.root / "owner/model")
    edit_config(save(build_target("llama"), hub.root / "owner/other"), model_type="bert")
    assert command("pull", "owner/other")[0] == 1
    names = ["owner/gguf:Q4_K_M", "owner/gguf:m-Q8_0", "owner/gguf:big/m2-Q8_0", "owner/model:Q8_0"]
    pulled = {name: command("pull", name)[1].strip() for name in names}
    kinds = dict(zip(names, ["GGUF", "GGUF", "GGUF", "converted"], strict=True))
    assert listed() == kinds | {"owner/model": "safetensors"}
    offline()
    assert {name: str(resolve_target(name)) for name in names} == pulled
    assert command("ls")[1].splitlines()[0].split() == ["NAME", "KIND", "SIZE", "MODIFIED"]


@pytest.mark.parametrize("name", ["owner/gguf", "hf.co/owner/gguf:q4_k_m", "owner/gguf:m-Q4_K_M"])
def test_rm_frees_one_download(hub, publish, command, listed, name):
    publish("m-Q4_K_M.gguf", "m-Q8_0.gguf")
    blob, _ = resolve_target("owner/gguf").resolve(), resolve_target("owner/gguf:Q8_0")
    assert command("rm", name, "owner/gguf:Q5_K_M")[0] == 1 and blob.exists()
    assert command("rm", name)[1].startswith("Deleted owner/gguf:Q4_K_M (")
    assert not blob.exists() and listed() == {"owner/gguf:Q8_0": "GGUF"}
    assert [path.name for path in cache_root().glob("hub/*/*")] == ["Q8_0.json"]
    assert resolve_target("owner/gguf").resolve() == blob


def test_rm_deletes_conversions_and_never_their_sources(hub, tmp_path, command, listed, tiny, load):
    folder = shutil.copytree(save(build_target("qwen3"), hub.root / "owner/model"), tmp_path / "m")
    for name in ("owner/model", folder, f"{folder}:Q4_0"):
        resolve_target(name)
    model = load(folder)
    assert "a running model has it open" in command("rm", folder)[2]
    model.close()
    status, out, _ = command("rm", "owner/model", folder, f"{folder}:q4_0")
    assert status == 0 and "`hf cache rm model/owner/model`" in out
    assert listed() == {"owner/model": "safetensors"} and (folder / "model.safetensors").exists()
    assert not [*cache_root().glob("hub/*"), *cache_root().glob("converted/*")]
    assert "a file of your own" in command("rm", tiny())[2] and tiny().exists()
