"""Ollama's exports, and files with per-tensor scales, give what the plain file gives."""

import re
from dataclasses import replace

import numpy as np
import pytest

from draftline import FormatError
from support import gguf_files, models

IDS = models.random_ids(40)
TOWERS = dict.fromkeys(("v.patch_embd.weight", "a.conv1d.0.weight", "mm.0.weight"), np.ones(5))
# Ollama's names of tensors, its names of keys, and other keys that it sets or omits.
OLLAMA = {
    "gemma3": (
        {},
        {"rope.freq_base_swa": "rope.local.freq_base"},
        dict.fromkeys(("rope.freq_base", "rope.scaling.type", "rope.scaling.factor"))
        | {"mm.tokens_per_image": 256, "context_length": 131072},
    ),
    "gemma4-moe": ({"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"}, {}, {}),
    "mistral3": (
        {},
        {
            "rope.scaling.yarn_log_multiplier": "rope.scaling.mscale_all_dim",
            "attention.temperature_scale": "rope.scaling_beta",
        },
        {"rope.scaling.mscale": 1.0, "rope.scaling.beta_fast": 32.0, "rope.scaling.beta_slow": 0.0},
    ),
    "gpt-oss": (
        {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
        {"gpt-oss": "gptoss"},
        {"rope.scaling.type": None, "expert_feed_forward_length": None},
    ),
    "qwen35": (
        {"ssm_dt.bias": "ssm_dt"},
        {},
        {"attention.head_count_kv": [0, 0, 2] * 2, "ssm.v_head_reordered": True},
    ),
    "qwen3next": ({"ssm_dt.bias": "ssm_dt"}, {}, {"attention.head_count_kv": [0, 0, 2, 0]}),
    "qwen3vl": ({}, {}, {"rope.dimension_sections": None}),
    "lfm2": ({"token_embd_norm": "output_norm"}, {}, {"feed_forward_length": 1152}),
}


def renamed(entries, names):
    """The changes that rename some of a file's keys or tensors."""
    changes = {}
    for part, spelling in names.items():
        found = {name: value for name, value in entries.items() if part in name}
        assert found
        changes |= dict.fromkeys(found)
        changes |= {name.replace(part, spelling): value for name, value in found.items()}
    return changes


@pytest.mark.parametrize("variant", OLLAMA)
def test_ollamas_export(load, tiny, tmp_path, variant):
    tensor_names, key_names, settings = OLLAMA[variant]
    source = tiny(variant)
    metadata = gguf_files.metadata(source)
    architecture = key_names.get(own := metadata["general.architecture"], own)
    keys = renamed(metadata, key_names) | {"general.architecture": architecture}
    keys |= {f"{architecture}.{key}": value for key, value in settings.items()}
    tensors = renamed(models.stored_tensors(source), tensor_names)
    tensors = {name: tensor and replace(tensor, name=name) for name, tensor in tensors.items()}
    tensors |= TOWERS | ({"mtp.fc.weight": np.ones(5)} if variant == "qwen35" else {})
    export = models.rewrite(source, tmp_path / "export.gguf", keys, tensors)
    assert models.same_bits(*(load(path).session().eval(IDS) for path in (source, export)))


@pytest.mark.parametrize("variant", ["qwen2", "phi3", "qwen3next", "gpt-oss", "lfm2moe"])
def test_a_scale_multiplies_its_tensor(load, tiny, tmp_path, variant):
    """The weights are divided by the same powers of two, which rounds nothing."""
    source, random, changes = tiny(variant, "F32"), np.random.default_rng(0), {}
    for name, values in gguf_files.weights(source).items():
        if (
            values.ndim == 1
            or not name.endswith(".weight")
            or re.search("gate_inp|conv\\.w|conv1d", name)
        ):
            continue
        scales = 2.0 ** random.integers(1, 4, size=(*values.shape[:-2], 1, 1))
        changes[name] = values / scales
        changes[name.replace(".weight", ".scale")] = scales.ravel()
        changes[name.replace(".weight", ".input_scale")] = scales.ravel() * 7
    scaled = models.rewrite(source, tmp_path / "scaled.gguf", tensors=changes)
    plain, actual = (load(path).session().eval(IDS) for path in (source, scaled))
    assert models.error(actual, plain) < 1e-3


def test_a_scale_for_each_row_is_refused(load, tiny, tmp_path):
    tensors = {"blk.0.ffn_down.scale": np.ones(256)}
    with pytest.raises(FormatError, match=r"blk\.0\.ffn_down\.scale has shape \[256"):
        load(models.rewrite(tiny("qwen3"), tmp_path / "model.gguf", tensors=tensors))
