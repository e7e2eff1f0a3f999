"""What draft="auto" finds, what it downloads, and that no drafter makes the target fail."""

import shutil

import numpy as np
import pytest

import draftline
from draftline import _core
from draftline.cli.main import main
from draftline.errors import DeviceError
from draftline.fingerprint import target_keys
from draftline.hub import drafters
from draftline.hub.drafter_table import TABLE, Entry
from draftline.hub.drafters import DrafterSearch
from support import gguf_files, models


@pytest.fixture
def put(tiny, tmp_path):
    """Copies a tiny model to a path under the test's folder, where hub/ is the hub's."""

    def put(shape, name):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(tiny(shape), path)

    return put


@pytest.fixture
def table(monkeypatch):
    return lambda *entries: monkeypatch.setattr(drafters, "TABLE", entries)


def found(target, **options):
    return [getattr(each, "name", each) for each in DrafterSearch(target, **options).candidates()]


def test_sidecars_are_those_named_for_the_target_best_first(put):
    target = put("qwen35-mtp", "m/Q4_K_M/Qwen3.6-27B-Uncensored-UD-Q4_K_XL.gguf")
    for name in ("Qwen3.6-27B-DFlash-BF16", "qwen-3.6-27b-dflash-Q5_0", "Qwen3.5-27B-DFlash-Q4_0"):
        put("dflash", f"m/{name}.gguf")
    put("dspark", "m/Q4_K_M/dspark-qwen3.6.gguf")
    put("dflash2", "m/dflash2.gguf")  # for whichever model
    put("qwen35-mtp", "m/Qwen3.6-27B-MTP-Q8_0.gguf")  # a whole model
    assert found(target) == [
        "dspark-qwen3.6.gguf",
        "qwen-3.6-27b-dflash-Q5_0.gguf",
        "Qwen3.6-27B-DFlash-BF16.gguf",
        "mtp",
    ]


def test_a_dense_model_prefers_a_published_drafter_and_a_mixture_its_head(load, put, table, hub):
    table(*(Entry(name, "owner/drafter", "block", "m") for name in ("qwen35", "qwen35moe")))
    put("dflash", "hub/owner/drafter/dflash-Q8_0.gguf")
    put("qwen35moe-mtp", "hub/owner/moe/m-Q8_0.gguf")
    put("qwen35-mtp", "hub/owner/dense/m-Q8_0.gguf")
    assert load("owner/moe", "auto").draft == "mtp"
    assert hub.downloads == ["m-Q8_0.gguf"]
    assert load("owner/dense", "auto").draft.name == "dflash-Q8_0.gguf"


def test_a_sidecar_in_the_repository_is_downloaded_once(load, put, hub):
    put("gemma4", "hub/owner/gguf/m-Q8_0.gguf")
    for name in ("MTP/m-MTP-Q8_0", "MTP/m-MTP-F16", "mtp-other-Q8_0"):
        put("gemma4-assistant", f"hub/owner/gguf/{name}.gguf")
    assert load("owner/gguf:m-Q8_0", "auto").draft.name == "m-MTP-Q8_0.gguf"
    assert hub.downloads == ["m-Q8_0.gguf", "MTP/m-MTP-Q8_0.gguf"]
    hub.requests.clear()
    assert load("owner/gguf:m-Q8_0", "mtp").draft.name == "m-MTP-Q8_0.gguf"
    assert not hub.requests


def test_a_local_target_only_names_what_could_be_downloaded(load, put, table, hub, capsys):
    table(Entry("qwen3", "owner/drafter", "block", "base 8b"))
    put("dflash", "hub/owner/drafter/dflash-Q8_0.gguf")
    keys = {"general.base_model.0.repo_url": "https://huggingface.co/maker/Base-8B"}
    target = put("qwen3", "tuned.gguf")
    assert load(target, "auto").draft_notes == []
    target = models.rewrite(target, target.with_name("tuned-2.gguf"), keys)
    assert main(["run", "-m", str(target), "-n", "1", "--raw", "a"]) == 0
    assert "can be downloaded: --draft hf.co/owner/drafter" in capsys.readouterr().err
    assert not hub.requests
    named = load(target, "hf.co/owner/drafter").draft
    assert load(target, "auto").draft == named


def test_a_missing_drafter_is_asked_for_once_a_day(load, put, table, hub, monkeypatch):
    table(Entry("qwen3", "owner/gone", "block", "m"))
    put("qwen3", "hub/owner/gguf/m-Q8_0.gguf")
    for asks in (True, False):
        hub.requests.clear()
        model = load("owner/gguf", "auto")
        assert (model.draft, bool(hub.requests)) == ("ngram", asks)
        assert "passed over owner/gone: owner/gone is neither" in model.draft_notes[0]
    put("dflash", "hub/owner/gone/dflash-Q8_0.gguf")
    monkeypatch.setattr(drafters, "_RETRY_SECONDS", 0)
    assert load("owner/gguf", "auto").draft.name == "dflash-Q8_0.gguf"


def test_a_small_sibling_drafts_only_on_the_cpu(put, table, monkeypatch):
    table(Entry("qwen3", "owner/small", "model", shape=(4, 256, 509)))
    put("qwen2", "hub/owner/small/small-Q8_0.gguf")
    target = put("qwen3", "m.gguf")
    monkeypatch.setattr(_core, "cuda_unavailable_reason", lambda: "")
    assert found(target, repository="owner/m") == []
    assert found(target, repository="owner/m", device="cpu") == ["small-Q8_0.gguf"]


def test_a_damaged_or_unsuited_drafter_is_passed_over(load, put):
    target = put("qwen35-mtp", "m.gguf")
    put("gemma4-assistant", "mtp-m.gguf")
    cut = put("dflash", "dflash-m.gguf")
    cut.write_bytes(cut.read_bytes()[:-5000])
    model = load(target, "auto")
    assert model.draft == "mtp"
    assert ["dflash-m.gguf" in model.draft_notes[0], len(model.draft_notes)] == [True, 2]
    assert "passed over mtp-m.gguf: " in model.draft_notes[1]


def test_a_drafter_that_leaves_too_little_memory_is_passed_over(load, tiny, monkeypatch):
    def crowded(model, context):
        raise DeviceError(f"a context of {context} tokens does not fit")

    with monkeypatch.context() as patch:
        patch.setattr(draftline.Model, "session", crowded)
        model = load(tiny("qwen35-mtp"), "auto")
    assert model.draft == "ngram" and len(model.session().generate([1], max_tokens=2).tokens) == 2
    assert model.draft_notes == ["passed over the MTP head: a context of 2048 tokens does not fit"]


def test_a_fine_tune_gets_the_drafter_of_its_base(load, tiny, tmp_path, capsys):
    keys = target_keys(_core.GgufFile(tiny()))
    drafter = models.rewrite(tiny("dflash"), tmp_path / "drafter.gguf", keys)
    norm = gguf_files.weights(tiny())[name := "output_norm.weight"]
    nudged = norm + np.random.default_rng(0).normal(0, 0.02, norm.shape)
    for weights, expected in ((nudged, drafter), (norm[::-1].copy(), "ngram")):
        tuned = models.rewrite(tiny(), tmp_path / "mine.gguf", tensors={name: weights})
        assert load(tuned, "auto").draft == expected
    assert main(["inspect", str(drafter)]) == 0
    assert "tiny-qwen3 (random weights) (fingerprint " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("shape", "name", "expected"),
    [
        ("qwen35", "Qwen_Qwen3.5-27B-IQ4_XS", ["z-lab/Qwen3.5-27B-DFlash"]),
        ("qwen35", "Qwen3.8-27B-UD-Q4_K_XL", ["z-lab/Qwen3.8-27B-DFlash2-GGUF"]),
        ("qwen35", "Qwen3.5-0.8B-Q8_0", []),
        ("qwen3", "Qwen3-1.7B-Q8_0", []),
        ("gemma4", "gemma-4-26B-A4B-it-Q4_0", ["google/gemma-4-26B-A4B-it-assistant"]),
        ("llama", "Meta-Llama-3.1-8B-Instruct.Q4_K_M", [TABLE[1].drafter]),
    ],
)
def test_the_table_knows_published_file_names(put, shape, name, expected):
    search = DrafterSearch(put(shape, f"{name}.gguf"))
    assert not list(search.candidates())
    assert [note.partition("hf.co/")[2] for note in search.notes] == expected
