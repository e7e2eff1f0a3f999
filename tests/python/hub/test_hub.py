"""Model names and the cache, with the real hub client against a mock hub."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest

import draftline
from draftline.cli.main import main
from draftline.errors import Error, HubError, UnsupportedError
from draftline.hub import cache, checkpoints
from draftline.hub.cache import cache_root
from draftline.hub.resolve import DEFAULT_MODEL, resolve_draft, resolve_target
from support import gguf_files, models, vocabularies
from support.checkpoints import build_drafter, build_target, converted, edit_config, save


def title(path):
    return gguf_files.metadata(path)["general.name"]


def save_with_tokenizer(folder, **options):
    vocabularies.train_byte_level(save(build_target("qwen3", vocab_size=400), folder, **options))
    return folder


def version_1_digest(*parts):
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]


def version_1_conversion(folder, prefix, stamped, model):
    """Stores `model` as version 1 of the cache did a conversion that depends on `stamped`."""
    states = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in sorted(stamped)]
    (folder := cache_root() / folder).mkdir(parents=True, exist_ok=True)
    (folder / ".lock").touch()
    path = folder / f"{prefix}{version_1_digest(1, states)}.gguf"
    return models.rewrite(model, path, {"general.name": "version 1"})


def version_1_download(hub, record, file):
    (folder := cache_root() / "hub/owner--gguf").mkdir(parents=True, exist_ok=True)
    (folder / ".lock").touch()
    (folder / record).write_text(json.dumps([file]))
    return Path(shutil.copy(hub.root / "owner/gguf" / file, folder))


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

    hub.requests.clear()
    assert resolve_target(None) == resolve_target(f"{DEFAULT_MODEL}:q8_0") == path
    assert not capsys.readouterr().err and not hub.requests


def test_a_checkpoint_is_converted_to_the_quantization_named(hub):
    save(build_target("qwen3"), hub.root / "owner/model")
    with pytest.raises(ValueError, match="unknown quantization 'IQ2_XS'"):
        resolve_target("owner/model:IQ2_XS")
    assert not hub.downloads
    assert gguf_files.types(resolve_target("owner/model:q5_1"))["output.weight"] == "Q5_1"


def test_the_convert_command_takes_a_hub_name(hub, publish, tmp_path, capsys):
    save(build_target("qwen3"), hub.root / "owner/model")
    output = tmp_path / "model.gguf"
    assert main(["convert", "owner/model", "-o", str(output)]) == 0
    assert gguf_files.metadata(output)["general.name"] == "owner/model"
    publish("m-Q8_0.gguf")
    for name, message in (("owner/gguf", "no safetensors"), ("owner/model:Q8_0", "with --quant")):
        assert main(["convert", name, "-o", str(output)]) == 1
        assert message in capsys.readouterr().err


def test_an_unsupported_checkpoint_is_refused_before_its_weights_are_fetched(hub):
    edit_config(save(build_target("llama"), hub.root / "owner/model"), model_type="gemma")
    with pytest.raises(UnsupportedError, match="gemma"):
        resolve_target("owner/model")
    (save(build_target("llama"), hub.root / "owner/mask") / "mask_embedding.pt").touch()
    with pytest.raises(UnsupportedError, match="mask embedding"):
        resolve_target("owner/mask")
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
def test_the_matching_gguf_file_is_the_only_one_fetched(hub, publish, suffix, expected):
    publish("m-Q4_K_M.gguf", "m.q4_k.gguf", "m-f16.gguf", "m-BF16.gguf", "mmproj-f16.gguf")
    publish("m-Q8_0.gguf", "big-Q8_0.gguf")
    assert title(resolve_target(f"owner/gguf{suffix}")) == expected
    hub.requests.clear()
    assert title(resolve_target(f"owner/gguf{suffix}")) == expected
    assert hub.downloads == [expected] and not hub.requests


@pytest.mark.parametrize(
    ("suffix", "files"),  # the first file is the right one
    [
        ("", "m-UD-Q4_K_XL mtp-m-Q8_0"),
        ("", "m-UD-Q4_K_XL MTP/m-Q8_0-MTP m-DFlash-Q8_0 eagle3-m-Q4_K_M"),
        (":Q8_0", "m-Q8_0 mtp-m-Q8_0 dflash-m-Q8_0 m.mmproj-Q8_0 m-MTP-Q8_0"),
        (":Q8_0", "m-MTP-Q8_0 m-Q4_K_M mtp-m-Q8_0"),
        (":mtp-m-Q8_0", "mtp-m-Q8_0 m-Q8_0"),
        ("", "m-imatrix-IQ4_XS m-imatrix imatrix_m-BF16"),
        (":Q6_K", "imatrix/m-Q6_K m-Q8_0"),
        ("", "smtp-[1]-Q5_0 mmproj-F16 mtp-smtp-Q8_0"),
        ("", "mtp-7b-Q5_0"),
        (":a/m-Q8_0", "a/m-Q8_0 b/m-Q8_0"),
    ],
)
def test_a_model_is_told_from_the_files_beside_it(publish, suffix, files):
    publish(*(files := [f"{file}.gguf" for file in files.split()]))
    assert title(resolve_target(f"owner/gguf{suffix}")) == files[0]


def test_one_name_gives_the_target_and_its_drafter(publish):
    publish("m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "dflash-m-Q8_0.gguf")
    for _ in range(2):
        assert title(target := resolve_target("owner/gguf:Q8_0")) == "m-Q8_0.gguf"
        assert title(resolve_draft("owner/gguf:Q8_0", target)) == "dflash-m-Q8_0.gguf"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf.co/owner/gguf:Q6_K", "m-Q6_K"),
        ("huggingface.co/owner/gguf:latest", "m-Q8_0"),
        ("hf://owner/gguf", "m-Q8_0"),
        ("https://huggingface.co/owner/gguf/", "m-Q8_0"),
        ("https://huggingface.co/owner/gguf/tree/main", "m-Q8_0"),
        ("https://huggingface.co/owner/gguf/blob/main/m-Q6_K.gguf", "m-Q6_K"),
        ("https://huggingface.co/owner/gguf/resolve/main/x/a%2Bb.gguf?download=true", "x/a+b"),
    ],
)
def test_the_usual_spellings_of_a_hub_name(publish, name, expected):
    publish("m-Q8_0.gguf", "m-Q6_K.gguf", "x/a+b.gguf")
    assert title(resolve_target(name)) == f"{expected}.gguf"


def test_a_split_model_is_cached_only_once_every_part_is_here(hub, tiny, offline):
    _, second = parts = [f"Q6_K/m-Q6_K-0000{n}-of-00002.gguf" for n in (1, 2)]
    (folder := hub.root / "owner/gguf/Q6_K").mkdir(parents=True)
    names = list(models.stored_tensors(tiny()))
    for number, part in enumerate(parts):
        keys = {"split.no": number, "split.count": 2, "split.tensors.count": len(names)}
        models.rewrite(tiny(), folder.parent / part, keys, dict.fromkeys(names[number::2]))
    hub.failures[second] = (403, "Forbidden")
    with pytest.raises(HubError, match="could not download owner/gguf"):
        resolve_target("owner/gguf")
    offline()
    with pytest.raises(HubError, match=f"on this machine, owner/gguf lacks {second}"):
        resolve_target("owner/gguf")
    offline(False)
    hub.failures.clear()
    path = resolve_target("owner/gguf")
    path.with_name(Path(second).name).unlink()
    assert resolve_target("owner/gguf") == path
    assert sorted(gguf_files.types(path)) == sorted(names)


def test_what_another_tool_downloaded_loads_and_converts_offline(hub, publish, offline, tmp_path):
    publish("m-Q8_0.gguf")
    source = save_with_tokenizer(hub.root / "owner/model", shards=2)
    save_with_tokenizer(hub.root / "owner/weights")
    huggingface_hub.snapshot_download("owner/gguf")
    huggingface_hub.snapshot_download("owner/model")
    huggingface_hub.snapshot_download("owner/weights", ignore_patterns="tokenizer*")
    offline()
    assert title(resolve_target("owner/gguf:Q8_0")) == "m-Q8_0.gguf"
    assert main(["convert", "owner/model", "-o", str(tmp_path / "m.gguf")]) == 0
    expected = gguf_files.weights(converted(source))
    for path in (resolve_target("owner/model:F32"), tmp_path / "m.gguf"):
        assert all((x == expected[name]).all() for name, x in gguf_files.weights(path).items())
    with pytest.raises(HubError, match=r"on this machine, owner/weights lacks tokenizer\.json"):
        resolve_target("owner/weights")


def test_another_branch_does_not_stand_in_for_main(publish, offline):
    publish("m-Q8_0.gguf")
    huggingface_hub.snapshot_download("owner/gguf", revision="step1000")
    offline()
    with pytest.raises(HubError, match="could not download owner/gguf"):
        resolve_target("owner/gguf")


@pytest.mark.parametrize("name", ["owner/gguf", "owner/model", "hub/owner/model"])
def test_a_damaged_entry_is_made_again(hub, publish, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    publish("m-Q8_0.gguf")
    save(build_target("qwen3"), hub.root / "owner/model")
    whole = (path := resolve_target(name)).read_bytes()
    os.truncate(path, len(whole) // 2)
    assert resolve_target(name).read_bytes() == whole


@pytest.mark.parametrize("source", ["on the hub", "in the hub's cache"])
def test_a_version_1_conversion_is_used_until_its_source_can_be_had(hub, tiny, offline, source):
    old = version_1_conversion("hub/owner--model", "Q8_0-", [], tiny())
    save_with_tokenizer(hub.root / "owner/model")
    offline()
    assert resolve_target("owner/model") == resolve_draft("owner/model", tiny()) == old
    offline(False)
    hub.failures["model.safetensors"] = (403, "Forbidden")
    assert resolve_target("owner/model") == old
    hub.failures.clear()
    if source == "in the hub's cache":  # by commit, so that no ref names the snapshot
        commit = huggingface_hub.model_info("owner/model").sha
        huggingface_hub.snapshot_download("owner/model", revision=commit)
        offline()
    assert title(resolve_target("owner/model")) == "owner/model"
    assert not old.exists()


def test_a_version_1_drafter_opens_offline_for_its_target_alone(tiny, wordless, offline):
    old = version_1_conversion("hub/owner--drafter", "Q8_0-", [tiny()], tiny("dflash"))
    offline()
    assert resolve_draft("owner/drafter", tiny()) == old
    with pytest.raises(HubError, match="could not download owner/drafter"):
        resolve_draft("owner/drafter", wordless)


def test_a_version_1_conversion_of_a_folder_is_made_again_if_it_can_be(tmp_path, tiny):
    folder = save(build_target("qwen3"), tmp_path / "model")
    label = f"converted/model-{version_1_digest(folder, None)}"
    old = version_1_conversion(label, "", folder.iterdir(), tiny())
    (cache_root() / "locks").touch()  # stops all writing, as file modes would not for root
    assert resolve_target(folder) == old
    edit_config(folder, max_position_embeddings=99)
    with pytest.raises(OSError):
        resolve_target(folder)
    (cache_root() / "locks").unlink()
    assert title(resolve_target(folder)) == "model"
    assert not old.exists()


def test_a_version_1_conversion_of_a_drafters_folder_opens_in_a_read_only_cache(tmp_path, tiny):
    folder = save(build_drafter(), tmp_path / "drafter")
    label = f"converted/drafter-{version_1_digest(folder, tiny().resolve())}"
    old = version_1_conversion(label, "", [*folder.iterdir(), tiny()], tiny("dflash"))
    (cache_root() / "locks").touch()
    assert resolve_draft(folder, tiny()) == old


def test_a_changed_folder_does_not_delete_a_loaded_models_conversion(tmp_path):
    folder = save(build_target("qwen2"), tmp_path / "model")
    with draftline.Model(folder, device="cpu", threads=1) as model:
        newer = resolve_target(edit_config(folder, max_position_embeddings=99))
        assert newer != model.path and model.path.exists()


def test_version_1_downloads_are_kept_unless_they_were_the_wrong_file(hub, publish, tiny, offline):
    publish("m-UD-Q4_K_XL.gguf", "mtp-m-Q8_0.gguf")
    model = version_1_download(hub, "Q4_K_XL.json", "m-UD-Q4_K_XL.gguf")
    version_1_download(hub, "default.json", "mtp-m-Q8_0.gguf")
    assert resolve_target("owner/gguf:Q4_K_XL") == model and not hub.requests
    for on in (True, False):
        offline(on)
        assert resolve_target("owner/gguf") == resolve_draft("owner/gguf:Q4_K_XL", tiny()) == model
    assert not hub.downloads


@pytest.mark.parametrize(
    ("files", "suffix", "message"),
    [
        (["m-Q5_0.gguf"], ":Q8_0", "has no Q8_0 model; name one after a colon: m-Q5_0"),
        (["m-Q5_0.gguf", "mtp-m-Q8_0.gguf"], ":Q8_0", "has no Q8_0 model"),
        (["m-Q5_0.gguf", "m-Q6_K.gguf"], "", "has several files; .*: m-Q5_0, m-Q6_K"),
        (["a-Q8_0.gguf", "b-Q8_0.gguf"], ":Q8_0", "could be any of a-Q8_0, b-Q8_0"),
        (["m-00001-of-00002.gguf"], "", "lacks m-00002-of-00002.gguf"),
        (["README.md"], "", "has neither GGUF files nor a safetensors checkpoint"),
    ],
)
def test_a_name_that_picks_no_single_model_is_refused(publish, files, suffix, message):
    publish(*files)
    with pytest.raises(HubError, match=message):
        resolve_target(f"owner/gguf{suffix}")


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ((404, "RepoNotFound"), "owner/model is neither a local path nor a repository"),
        ((403, "GatedRepo"), "owner/model is gated"),
        ((400, "BadRequest"), "could not download owner/model"),
    ],
)
def test_a_failed_look_up_is_a_hub_error_and_leaves_nothing(hub, failure, message):
    hub.failures["owner/model"] = failure
    with pytest.raises(HubError, match=message):
        resolve_target("owner/model")
    assert not cache_root().exists()


@pytest.mark.parametrize(
    "name",
    [
        *("m.gguf", "gone/m.gguf", "gone/m.gguf:Q8_0", "./a/b", "/no/such", "a/b/c"),
        *("models/m", "models/m:Q8_0", Path("owner/repo"), "https://hf.co/a/b/tree/other"),
    ],
)
def test_a_missing_path_is_not_looked_up_on_the_hub(hub, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(FileNotFoundError, match=f"{name} does not exist"):
        resolve_target(name)
    assert not hub.requests


def test_a_host_names_the_hub_beside_a_folder_of_the_owners_name(publish, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    publish("m-Q8_0.gguf", "m-Q6_K.gguf")
    (tmp_path / "owner").mkdir()
    with pytest.raises(FileNotFoundError, match=r"write hf\.co/owner/gguf:Q6_K"):
        resolve_target("owner/gguf:Q6_K")
    assert resolve_target("hf.co/owner/gguf:Q6_K").name == "m-Q6_K.gguf"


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
    with pytest.raises(FileNotFoundError, match="for a GGUF model, name its file"):
        resolve_target(tmp_path)
    with pytest.raises(ValueError, match="must not be empty"):
        resolve_target("")
    with pytest.raises(TypeError, match="a path or a hub name, got int"):
        resolve_target(7)


def test_a_folder_is_converted_again_only_when_it_changes(tmp_path, capsys):
    folder = save(build_target("qwen2"), tmp_path / "model")
    first = resolve_target(folder)
    (folder / "train.log").write_text("step 1")
    (folder / "model.safetensors").touch()
    assert resolve_target(folder) == first
    assert capsys.readouterr().err.count("Converting") == 1
    assert set(gguf_files.types(first).values()) == {"F32"}

    second = resolve_target(edit_config(folder, max_position_embeddings=99))
    assert gguf_files.metadata(second)["qwen2.context_length"] == 99
    assert not first.exists()


def test_other_weights_with_the_same_size_and_time_are_noticed(tmp_path):
    seen = []
    for seed in range(2):
        folder = save(build_target("qwen2", seed=seed), tmp_path / "model")
        for file in folder.iterdir():
            os.utime(file, (0, 0))
        seen.append(gguf_files.weights(resolve_target(folder))["token_embd.weight"])
    assert (seen[0] != seen[1]).any()
    assert (seen[1] == gguf_files.weights(converted(folder))["token_embd.weight"]).all()


def test_a_second_load_does_not_read_the_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_BLOCK_BYTES", 1 << 16)
    first = resolve_target(folder := save(build_target("qwen2"), tmp_path / "model"))
    hashed, digest = [], cache._block_digest
    monkeypatch.setattr(cache, "_block_digest", lambda f, at: hashed.append(f) or digest(f, at))
    assert resolve_target(folder) == first
    assert [file.name for file in hashed] == ["config.json"]


def test_a_folder_that_changes_while_it_is_converted_is_not_cached(tmp_path, monkeypatch):
    folder, convert = save(build_target("qwen2"), tmp_path / "model"), checkpoints.convert

    def racing(*arguments, **options):
        edit_config(folder, max_position_embeddings=99)
        convert(*arguments, **options)

    monkeypatch.setattr(checkpoints, "convert", racing)
    with pytest.raises(Error, match="changed while it was being converted"):
        resolve_target(folder)
    assert not list(cache_root().rglob("*.gguf"))


@pytest.mark.parametrize("converted_before", [False, True])
def test_a_private_checkpoint_is_private_in_the_cache(tmp_path, converted_before):
    folder = save(build_target("qwen2"), tmp_path / "model")
    (folder / "model.safetensors").chmod(0o644)
    if converted_before:
        resolve_target(folder).chmod(0o644)
    folder.chmod(0o700)
    assert resolve_target(folder).stat().st_mode & 0o777 == 0o600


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
    assert resolve_draft("owner/model", tiny("llama")) == resolve_target("owner/model") == path
    folder = hub.root / "owner/model"
    assert resolve_draft(folder, tiny()) == resolve_target(folder)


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
    hub.failures["model-00002-of-00002.safetensors"] = (403, "Forbidden")
    with pytest.raises(HubError, match="could not download"):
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
