"""LoRA adapters against transformers with PEFT, on tiny models."""

import json
import shutil
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

from draftline.cli.main import main
from draftline.convert.hf_tokenizer import read_tokenizer
from draftline.convert.writer import Tensor, write_gguf
from draftline.errors import FormatError, MismatchError, UnsupportedError
from draftline.hub.resolve import resolve_target
from support import gguf_files, models, vocabularies
from support.checkpoints import VOCABULARY, build_target, converted, save

pytestmark = [
    pytest.mark.usefixtures("private_cache"),
    pytest.mark.filterwarnings("ignore::UserWarning:peft"),
]
IDS = models.random_ids(128, VOCABULARY)


@torch.no_grad()
def logits(model):
    return model(torch.tensor([list(IDS)])).logits[0].numpy()


@torch.no_grad()
def adapt(model, folder, spread=0.05, **settings):
    """Saves a random adapter, and returns the logits of `model` with it."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(deepcopy(model), config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += spread * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return logits(adapted)


def divergence(expected, actual):
    p, q = (torch.from_numpy(np.array(x)).double().log_softmax(-1) for x in (expected, actual))
    return (p.exp() * (p - q)).sum(-1).mean().item()


@pytest.fixture(scope="module")
def llama():
    return build_target("llama", num_hidden_layers=2)


@pytest.fixture
def base(llama, tmp_path):
    return save(llama, tmp_path / "base")


@pytest.fixture
def adapter(llama, tmp_path):
    adapt(llama, tmp_path / "adapter")
    return tmp_path / "adapter"


TIED = {"tie_word_embeddings": True}
ALL_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3}  # so that fp16 cannot tip a near tie
PATTERNS = {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"^model\.layers\.1\..*o_proj": 20}}


@pytest.mark.parametrize(
    ("variant", "sizes", "settings"),
    [
        ("llama", {}, {"use_rslora": True, **PATTERNS}),
        ("llama", TIED, {"target_modules": ["embed_tokens"]}),
        ("llama", TIED, {"target_modules": ["lm_head"]}),
        ("llama", TIED, {"modules_to_save": ["embed_tokens", "lm_head", "norm"]}),
        ("qwen2", {}, {"bias": "all", "layers_to_transform": [1], "target_modules": ["q_proj"]}),
        ("qwen35moe", ALL_EXPERTS, {"target_modules": ["shared_expert_gate"]}),
        ("qwen35", {}, {"modules_to_save": ["input_layernorm"]}),
        ("gemma4-e2b", {}, {}),
    ],
)
def test_a_peft_adapter_gives_pefts_logits_on_either_kind_of_base(
    tmp_path, load, tolerance, variant, sizes, settings
):
    model = build_target(variant, **sizes)
    expected = adapt(model, tmp_path / "adapter", **settings)
    assert models.error(logits(model), expected) > 2 * tolerance
    folder = save(model, tmp_path / "base")
    for target in (folder, converted(folder)):
        actual = load(target, lora=tmp_path / "adapter").session().eval(IDS)
        assert models.error(actual, expected) < tolerance


@pytest.mark.parametrize("quant", ["Q4_K_M", "Q4_0", "Q5_K_M", "Q8_0"])
def test_an_adapter_loses_no_more_to_quantization_than_its_base(tmp_path, load, quant):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 8}
    model = build_target("llama", num_hidden_layers=2, **sizes)
    folder, adapter = save(model, tmp_path / "base"), tmp_path / "adapter"
    expected, plain = adapt(model, adapter, spread=0.04), logits(model)
    file = converted(folder, quant=quant)
    own = divergence(plain, load(file).session().eval(IDS))
    assert divergence(expected, plain) > 1.25 * own  # so ignoring the adapter would fail
    for target in (file, f"{folder}:{quant}"):
        actual = load(target, lora=adapter).session().eval(IDS)
        assert divergence(expected, actual) < 1.25 * own


def test_an_update_far_below_one_step_survives_and_other_tensors_stay(llama, base, tmp_path):
    adapt(llama, adapter := tmp_path / "adapter", spread=0.003, target_modules=["up_proj"])
    file, name = converted(base, quant="Q4_0"), "blk.0.ffn_up.weight"
    merged = resolve_target(file, adapter)
    before, after = gguf_files.weights(file), gguf_files.weights(merged)
    stored = load_file(adapter / "adapter_model.safetensors")
    a, b = (stored[f"base_model.model.model.layers.0.mlp.up_proj.lora_{x}.weight"] for x in "AB")
    update = 6 / 4 * (b @ a).numpy()
    assert np.abs(update).max() < before[name].std() / 20  # a step is about 0.3 of that
    kept = np.sum((after[name] - before[name]) * update) / np.sum(update**2)
    assert kept == pytest.approx(1, abs=0.1)
    same = {name for name in before if np.array_equal(before[name], after[name])}
    assert before.keys() - same == {name, "blk.1.ffn_up.weight"}


def gguf_adapter(path, tensors, **keys):
    metadata = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    write_gguf(path, metadata | keys, [Tensor.from_array(*each) for each in tensors.items()])
    return path


@pytest.mark.parametrize(("alpha", "scale"), [(8.0, 2), (0.0, 1)])
def test_a_gguf_adapter_is_added_as_llama_cpp_computes_it(base, tmp_path, alpha, scale):
    shapes = {"blk.1.attn_k.weight.lora_a": (4, 96), "blk.1.attn_k.weight.lora_b": (64, 4)}
    shapes |= {"token_embd.weight.lora_a": (VOCABULARY, 4), "token_embd.weight.lora_b": (96, 4)}
    shapes |= {"output_norm.weight": (96,)}
    random = np.random.default_rng(0).standard_normal
    tensors = {name: random(shape, np.float32) for name, shape in shapes.items()}
    adapter = gguf_adapter(tmp_path / "adapter.gguf", tensors, **{"adapter.lora.alpha": alpha})
    a, b, table, up, norm = tensors.values()
    expected = gguf_files.weights(converted(base)) | {"output_norm.weight": norm}
    expected["blk.1.attn_k.weight"] = expected["blk.1.attn_k.weight"] + scale * b @ a
    expected["token_embd.weight"] = expected["token_embd.weight"] + scale * table @ up.T
    for target in (base, converted(base)):
        actual = gguf_files.weights(resolve_target(target, adapter))
        assert actual.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values, atol=1e-5)


def test_a_folder_with_weights_and_an_adapter_applies_it(llama, base, adapter, load, tolerance):
    load(base)  # its conversion must not be taken for the adapted one
    expected = adapt(llama, base, spread=0.1)
    assert models.error(load(base).session().eval(IDS), expected) < tolerance
    with pytest.raises(UnsupportedError, match="has an adapter already"):
        load(base, lora=adapter)
    with pytest.raises(FileNotFoundError, match="give it as lora"):
        load(adapter)


def test_a_merge_is_cached_until_either_input_changes(llama, base, adapter):
    first = resolve_target(file := converted(base), adapter)
    written = first.stat().st_mtime_ns
    assert resolve_target(file, adapter).stat().st_mtime_ns == written
    adapt(llama, adapter, spread=0.1)
    second = resolve_target(file, adapter)
    third = resolve_target(converted(base, quant="Q8_0"), adapter)
    assert len({first, second, third}) == 3 and list(first.parent.iterdir()) == [third]
    (adapter / "adapter_model.safetensors").chmod(0o600)
    assert resolve_target(file, adapter).stat().st_mode & 0o077 == 0


def test_bf16_weights_are_merged_in_f16_unless_a_type_is_named(llama, adapter, tmp_path):
    folder, name = save(llama, tmp_path / "base", dtype=torch.bfloat16), "blk.0.attn_q.weight"
    types = gguf_files.types(resolve_target(folder, adapter))
    assert (types[name], types["output.weight"]) == ("F16", "BF16")
    output = tmp_path / "merged.gguf"
    command = ["convert", folder, "--lora", adapter, "--quant", "Q4_0", "-o", output]
    assert main(list(map(str, command))) == 0
    assert gguf_files.types(output)[name] == "Q4_0"
    assert output.read_bytes() == resolve_target(f"{folder}:Q4_0", adapter).read_bytes()


def test_an_adapters_own_tokenizer_and_template_are_used(tmp_path, capsys):
    model, adapter = build_target("llama", vocab_size=400), tmp_path / "adapter"
    adapt(model, adapter)
    vocabularies.train_byte_level(adapter)
    (adapter / "chat_template.jinja").write_text("<turn>{{ messages[0].content }}")
    file = converted(save(model, tmp_path / "base"))
    assert main(["run", "-m", str(file), "--lora", str(adapter), "-n", "4", "the cat"]) == 0
    assert "Merging adapter into base.gguf" in capsys.readouterr().err
    merged = gguf_files.metadata(resolve_target(file, adapter))
    assert all(merged[key] == each for key, each in read_tokenizer(adapter, 400).items() if each)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("lora_bias", True),
        ("init_lora_weights", "pissa"),
        ("alora_invocation_tokens", [1, 2]),
        ("layer_replication", [[0, 2], [1, 2]]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("trainable_token_indices", [5]),
        ("alpha_pattern", {"(.*)*x": 2}),
        ("a_later_feature", 1),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(base, adapter, key, value):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    with pytest.raises(UnsupportedError, match=f"adapter_config.json: {key} = "):
        resolve_target(base, adapter)


def test_a_faulty_or_foreign_peft_adapter_is_refused(base, adapter, tiny):
    with pytest.raises(MismatchError, match="is for another model"):
        resolve_target(tiny("llama"), adapter)
    path = adapter / "adapter_model.safetensors"
    stored = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    for tensors, error, message in [
        ({key: stored[key] for key in stored.keys() - {name}}, UnsupportedError, "up_proj.lora_A"),
        (stored | {name: stored[name][:, :2].clone()}, FormatError, "two matrices of one rank"),
        (stored | {name: stored[name] * np.inf}, FormatError, "NaN or infinity"),
        ({}, FormatError, "changes no tensor"),
    ]:
        save_file(tensors, path)
        with pytest.raises(error, match=message):
            resolve_target(base, adapter)
    shutil.move(path, path.with_suffix(".bin"))
    with pytest.raises(UnsupportedError, match=r"adapter_model\.bin is a pickle"):
        resolve_target(base, adapter)


@pytest.mark.parametrize(
    ("keys", "error", "message"),
    [
        ({"general.type": "model"}, FormatError, "is not a LoRA adapter"),
        ({"general.architecture": "qwen3"}, MismatchError, "for 'qwen3', not for llama"),
        ({"adapter.alora.invocation_tokens": [1]}, UnsupportedError, "adapter.alora"),
        ({}, UnsupportedError, "no place for tensor 'blk.9"),
    ],
)
def test_a_faulty_or_foreign_gguf_adapter_is_refused(base, tmp_path, keys, error, message):
    tensors = {"blk.9.attn_k.weight.lora_a": np.ones((4, 96))}
    with pytest.raises(error, match=message):
        resolve_target(base, gguf_adapter(tmp_path / "adapter.gguf", tensors, **keys))
