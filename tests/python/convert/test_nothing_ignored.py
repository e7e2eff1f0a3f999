"""Each file and setting of a checkpoint that changes its output is applied or refused by name."""

import json
import shutil
from math import log

import pytest
import torch

from draftline.convert.checkpoint import convert
from draftline.errors import Error, FormatError
from support import checkpoints, gguf_files, models
from support.checkpoints import build_target, converted, edit_config, edit_weights, save

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
MROPE = {"mrope_section": [3, 3, 2], "mrope_interleaved": True}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


@pytest.fixture
def folder(tmp_path):
    return save(build_target("qwen3", num_hidden_layers=1), tmp_path / "model")


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_half_an_adapter_is_refused(folder, name):
    (folder / name).write_text("{}")
    with pytest.raises(FileNotFoundError, match="which a PEFT adapter needs"):
        converted(folder)


def test_two_sets_of_weights_are_refused(folder):
    save(build_target("qwen3", num_hidden_layers=1, seed=1), folder, shards=2)
    with pytest.raises(FormatError, match=r"has model\.safetensors and also shards"):
        converted(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_git_lfs_pointer_is_named(folder, name):
    (folder / name).write_text(LFS_POINTER)
    with pytest.raises(FormatError, match=f"{name} is a Git LFS pointer"):
        converted(folder)


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer.json"])
def test_a_broken_link_is_not_an_absent_file(folder, name):
    (folder / name).symlink_to("gone")
    with pytest.raises(FileNotFoundError, match=f"{name} is a broken link to gone"):
        converted(folder)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("qwen3", {"is_causal": False}, "is_causal = false"),
        ("qwen3", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("qwen35", {"rope_scaling": YARN}, "rope_parameters.rope_theta is hidden by rope_scaling"),
        ("gemma4", {"rope_scaling": YARN}, "rope_scaling = "),
    ],
)
def test_a_setting_that_would_be_lost_is_refused(tmp_path, variant, changes, message):
    with pytest.raises(Error, match=message):
        converted(edit_config(save(build_target(variant), tmp_path / "model"), **changes))


def test_an_empty_rope_scaling_hides_nothing(folder):
    edit_config(folder, rope_scaling={}, rope_parameters={"rope_theta": 5e5})
    assert gguf_files.metadata(converted(folder))["qwen3.rope.freq_base"] == 5e5


def test_any_model_suppresses_the_tokens_that_transformers_would(folder, load):
    (first,) = load(converted(folder)).session().generate([5, 6], max_tokens=1).tokens
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": [first]}))
    assert first not in load(converted(folder)).session().generate([5, 6], max_tokens=8).tokens


def test_attn_factor_multiplies_yarns_own_and_yarn_extends_the_context(tmp_path, load, tolerance):
    rope = YARN | {"rope_theta": 1e4, "attention_factor": 0.7 * (1 + 0.1 * log(4))}
    model = build_target("qwen3", rope_parameters=dict(rope))
    rope |= {"attention_factor": None, "attn_factor": 0.7}
    folder = save(model, tmp_path / "model")
    path = converted(edit_config(folder, rope_parameters=rope, max_position_embeddings=128))
    assert gguf_files.metadata(path)["qwen3.context_length"] == 512
    ids = models.random_ids(300, checkpoints.VOCABULARY)
    with torch.no_grad():
        expected = model(torch.tensor([list(ids)])).logits[0].numpy()
    assert models.error(load(path).session().eval(ids), expected) < tolerance


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_parameters": MROPE},
        {"rope_parameters": MROPE | {"partial_rotary_factor": 0.25}},
        {"partial_rotary_factor": 0.25},
    ],
)
def test_rope_keys_that_speculators_copies_from_qwen35_change_nothing(folder, tmp_path, changes):
    target, stack = converted(folder), json.loads((folder / "config.json").read_text())
    drafter = shutil.copytree(folder, tmp_path / "drafter")
    edit_weights(drafter, {"fc.weight": torch.ones(96, 96), "hidden_norm.weight": torch.ones(96)})

    def contents(stack):
        config = {"speculators_model_type": "dflash", "transformer_layer_config": stack}
        config |= {"aux_hidden_state_layer_ids": [1], "mask_token_id": 3}
        (drafter / "config.json").write_text(json.dumps(config))
        return converted(drafter, target=target).read_bytes()

    assert contents(stack | changes) == contents(stack)


def test_recommended_sampling_is_stored_under_llama_cpps_keys(folder, tmp_path):
    settings = {"temperature": 1, "top_k": 20, "top_p": 0.5, "repetition_penalty": 1.25}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"min_p": None}))
    for _ in range(2):  # the second conversion must recognize the first as its own
        convert(folder, tmp_path / "model.gguf")
    metadata = gguf_files.metadata(tmp_path / "model.gguf")
    stored = {key[17:]: metadata[key] for key in metadata if key.startswith("general.sampling.")}
    assert stored == {"temp": 1.0, "top_k": 20, "top_p": 0.5, "penalty_repeat": 1.25}
    assert type(stored["temp"]) is float and type(stored["top_k"]) is int
    (folder / "generation_config.json").write_text('{"do_sample": false, "temperature": 0.7}')
    assert gguf_files.metadata(converted(folder))["general.sampling.temp"] == 0
    (folder / "generation_config.json").write_text('{"top_p": 95}')
    with pytest.raises(FormatError, match="top_p must be from 0 to 1"):
        convert(folder, tmp_path / "model.gguf")
