"""Large activations keep their accuracy, and whatever cannot be computed shows in the logits."""

import re
import shutil

import gguf
import numpy as np
import pytest

import draftline
from support import gguf_files, models

IDS = models.random_ids(24)
ARCHITECTURES = ("llama", "qwen3moe", "qwen35moe", "gemma4-moe", "gemma4-e2b", "deepseek4")


def rescaled(source, path, factors):
    """Copies a model, with each tensor whose name matches a pattern multiplied by its factor."""
    weights, changes = gguf_files.weights(source), {}
    for pattern, factor in factors.items():
        names = [name for name in weights if re.search(pattern, name)]
        assert names
        changes |= {name: weights[name] * np.float32(factor) for name in names}
    return models.rewrite(source, path, tensors=changes)


@pytest.mark.parametrize("factor", [2.0**16, 2.0**-16])
@pytest.mark.parametrize("architecture", ["llama", "gemma4", "qwen3moe", "qwen35moe"])
def test_a_scale_that_ffn_down_undoes_changes_nothing(
    load, tiny, tmp_path, placement, tolerance, architecture, factor
):
    source = tiny(architecture, "F32")
    factors = {r"ffn_up(_exps|_shexp)?\.weight": factor, r"ffn_down\w*\.weight": 1 / factor}
    scaled = rescaled(source, tmp_path / "scaled.gguf", factors)
    actual, expected = (load(path).session().eval(IDS) for path in (scaled, source))
    assert models.error(actual, expected) < tolerance
    if placement["device"] == "cpu":
        assert models.same_bits(actual, expected)


def test_cached_values_are_exact_while_fp16_holds_them(load, tiny, tmp_path, tolerance):
    source = tiny("llama", "F32")
    factors = {r"attn_v\.weight": 2.0**10, r"attn_output\.weight": 2.0**-10}
    scaled = rescaled(source, tmp_path / "scaled.gguf", factors)
    actual, expected = (load(path).session().eval(IDS) for path in (scaled, source))
    assert models.error(actual, expected) < tolerance


@pytest.mark.parametrize(("grown", "shrunk"), [("attn_v", "attn_output"), ("attn_k", "attn_q")])
def test_a_kv_cache_overflow_is_an_error(load, tiny, tmp_path, grown, shrunk):
    factors = {rf"{grown}\.weight": 2.0**16, rf"{shrunk}\.weight": 2.0**-16}
    model = load(rescaled(tiny("llama", "F32"), tmp_path / "scaled.gguf", factors))
    with pytest.raises(draftline.NumericError):
        model.session().generate(IDS, max_tokens=2)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_tensor_can_hide_a_nan(load, tiny, tmp_path, architecture):
    """One tensor of each kind in turn is all NaN. A router gets one, which top-k could skip."""
    path = shutil.copy(tiny(architecture, "F32"), tmp_path / "poisoned.gguf")
    tensors = [
        each for each in gguf.GGUFReader(path, "r+").tensors if each.data.dtype == np.float32
    ]
    kinds = {re.sub(r"^blk\.\d+\.", "", tensor.name): tensor for tensor in tensors}
    ids = models.random_ids(140 if architecture == "deepseek4" else 4)  # enough to run its indexer
    for kind, tensor in kinds.items():
        values = tensor.data.reshape(-1)[: 1 if kind == "ffn_gate_inp.weight" else None]
        saved, values[:] = values.copy(), np.nan
        with load(path) as model, pytest.raises(draftline.NumericError):
            model.session().generate(ids, max_tokens=1)
            pytest.fail(f"{tensor.name} hid a NaN")
        values[:] = saved


@pytest.mark.parametrize("drafter", ["dflash", "dflash2", "dspark", "domino"])
def test_a_drafter_that_gives_nan_does_not_fail_the_reply(load, tiny, tmp_path, drafter):
    poisoned = rescaled(tiny(drafter), tmp_path / "nan.gguf", {r"^output_norm\.": np.nan})
    plain, drafted = (
        load(tiny(), draft).session().generate(IDS, max_tokens=20, ignore_eos=True)
        for draft in (None, poisoned)
    )
    assert drafted.tokens == plain.tokens
    assert sum(drafted.stats.drafted) > 0
