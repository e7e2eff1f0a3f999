"""What is particular to converting each family. test_targets.py checks their logits."""

import json
from math import sqrt

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from draftline.errors import FormatError, UnsupportedError
from support import checkpoints, gguf_files, models
from support.checkpoints import (
    build_drafter,
    build_target,
    converted,
    edit_config,
    edit_weights,
    save,
)


def same_file(a, b, **options):
    return converted(a, **options).read_bytes() == converted(b, **options).read_bytes()


@pytest.fixture
def pair(tmp_path):
    """Two folders of one name, so that equal models give equal files."""
    return tmp_path / "a" / "model", tmp_path / "b" / "model"


@pytest.mark.parametrize("variant", ["mixtral", "qwen3moe", "qwen35moe"])
def test_experts_may_be_stacked_or_apart(pair, variant):
    model, (stacked, apart) = build_target(variant), pair
    save(model, stacked)
    model.save_pretrained(apart)
    assert any(".experts.gate_up" in name for name in load_file(stacked / "model.safetensors"))
    assert any(".experts.4." in name for name in load_file(apart / "model.safetensors"))
    assert same_file(stacked, apart, quant="Q8_0")

    written, experts = gguf_files.weights(converted(apart)), model.model.layers[1].mlp.experts
    both = np.concatenate([written[f"blk.1.ffn_{part}_exps.weight"] for part in ("gate", "up")], 1)
    assert np.array_equal(both, experts.gate_up_proj.detach())


@pytest.mark.parametrize("variant", ["qwen3next", "glm4moe", "lfm2moe"])
def test_experts_are_read_as_they_are_published(pair, variant):
    model, (stacked, apart) = build_target(variant), pair
    model.save_pretrained(apart)
    assert any(".experts.4." in name for name in load_file(apart / "model.safetensors"))
    assert same_file(save(model, stacked), apart)


@pytest.mark.parametrize("size", [48, 64, 96])  # at two of which one of the matrices is square
def test_qwen3_vls_experts_may_be_transposed(pair, size):
    model = build_target("qwen3vlmoe", moe_intermediate_size=size)
    plain, published = (save(model, folder) for folder in pair)
    stored = load_file(plain / "model.safetensors")
    edit_weights(published, {n: stored[n].mT.contiguous() for n in stored if ".experts." in n})
    assert same_file(plain, published)


def test_glms_prediction_block_is_dropped(pair):
    plain, extended = (save(build_target("glm4moe"), folder) for folder in pair)
    block = ("eh_proj.weight", "self_attn.q_proj.weight")
    edit_weights(extended, {f"model.layers.4.{name}": torch.ones(2) for name in block})
    assert same_file(plain, extended)


@pytest.mark.parametrize("quant", [None, "Q4_K_M"])
def test_gpt_oss_keeps_its_mxfp4_experts(tmp_path, quant):
    model, changes, expected = build_target("gpt-oss", num_hidden_layers=1), {}, {}
    for stack in ("gate_up_proj", "down_proj"):
        name = f"model.layers.0.mlp.experts.{stack}"
        count, inputs, outputs = model.get_parameter(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(118, 126, blocks.shape[:-1], dtype=torch.uint8)
        changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[stack] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    folder = edit_weights(save(model, tmp_path / "model"), changes)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})

    path = converted(folder, quant=quant)
    written = gguf_files.weights(path)
    assert gguf_files.types(path)["blk.0.ffn_up_exps.weight"] == "MXFP4"
    assert np.array_equal(written["blk.0.ffn_gate_exps.weight"], expected["gate_up_proj"][:, ::2])
    assert np.array_equal(written["blk.0.ffn_up_exps.weight"], expected["gate_up_proj"][:, 1::2])
    assert np.array_equal(written["blk.0.ffn_down_exps.weight"], expected["down_proj"])


@pytest.mark.parametrize(("variant", "context"), [("llama", 2048), ("gemma3", 512)])
def test_linear_scaling_extends_the_context_unless_the_config_has(tmp_path, variant, context):
    folder = save(build_target(variant), tmp_path / "model")
    edit_config(folder, rope_scaling={"rope_type": "linear", "factor": 4.0})
    assert gguf_files.metadata(converted(folder))[f"{variant}.context_length"] == context


@pytest.mark.parametrize(
    "variant", ["mistral3", "qwen35", "qwen35moe", "gemma3", "gemma4-moe", "gemma4-e2b"]
)
def test_towers_and_prediction_blocks_are_dropped(pair, variant):
    model, (text, multimodal) = build_target(variant), pair
    checkpoints.with_towers(model).save_pretrained(multimodal)
    assert any("vis" in name for name in load_file(multimodal / "model.safetensors"))
    edit_weights(multimodal, {"mtp.fc.weight": torch.zeros(2, dtype=torch.int8)})
    assert same_file(save(model, text), multimodal)


@pytest.mark.parametrize("variant", ["qwen35", "gemma4"])
def test_a_drafter_shares_the_embedding_with_or_without_towers(load, pair, private_cache, variant):
    model, (text, multimodal) = build_target(variant), pair
    checkpoints.with_towers(model).save_pretrained(multimodal)
    drafter, logits = save(build_drafter(model), text.with_name("drafter")), []
    for folder in (save(model, text), multimodal):
        session = load(folder, drafter).session()
        session.eval(models.random_ids(30, checkpoints.VOCABULARY))
        logits.append(session.native.propose(7).logits)
    assert models.same_bits(*logits)


def test_qwen35_is_written_as_llama_cpp_reads_it(tmp_path):
    model = build_target("qwen35").requires_grad_(False)
    path = converted(save(model, tmp_path / "model", dtype=torch.bfloat16))
    written, types = gguf_files.weights(path), gguf_files.types(path)
    layer = model.bfloat16().float().model.layers[0]
    mixer, order = layer.linear_attn, [0, 3, 1, 4, 2, 5]
    assert np.array_equal(written["blk.0.attn_norm.weight"], layer.input_layernorm.weight + 1)
    assert np.array_equal(written["blk.0.ssm_norm.weight"], mixer.norm.weight)
    assert np.array_equal(written["blk.0.ssm_beta.weight"], mixer.in_proj_b.weight[order])
    np.testing.assert_allclose(written["blk.0.ssm_a"], -mixer.A_log[order].exp(), rtol=1e-6)
    columns = mixer.out_proj.weight.view(-1, 6, 32)[:, order].flatten(1)
    assert np.array_equal(written["blk.0.ssm_out.weight"], columns)
    assert (types["blk.0.ssm_conv1d.weight"], types["blk.0.ssm_out.weight"]) == ("F32", "BF16")


def test_gemmas_older_config_and_spare_weights_change_nothing(pair):
    model = build_target("gemma4", num_kv_shared_layers=2)
    new, old = (save(model, folder) for folder in pair)
    edit_config(old, per_layer_config=None, global_head_dim=64, num_global_key_value_heads=3)
    edit_weights(old, {"model.layers.3.self_attn.k_proj.weight": torch.ones(192, 96)})
    assert same_file(new, old)
    assert gguf_files.metadata(converted(old))["gemma4.attention.head_count_kv"] == [2, 3, 2, 3]


def test_a_unified_gemma_suppresses_tokens(tmp_path):
    folder = save(build_target("gemma4"), tmp_path / "model")
    edit_config(folder, model_type="gemma4_unified_text", hidden_size_per_layer_input=None)
    (folder / "generation_config.json").write_text('{"suppress_tokens": [7, 250]}')
    assert gguf_files.metadata(converted(folder))["tokenizer.ggml.suppress_tokens"] == [7, 250]
    (folder / "generation_config.json").write_text('{"suppress_tokens": [251]}')
    with pytest.raises(FormatError, match="suppress_tokens must list tokens below 251"):
        converted(folder)


@pytest.mark.parametrize(
    ("variant", "changes", "error", "message"),
    [
        ("smollm3", {"no_rope_layers": [1] * 5}, UnsupportedError, "no_rope_layers = "),
        ("phi3", {"rope_parameters": {"type": "linear"}}, UnsupportedError, 'type = "linear"'),
        ("gemma3", {"attn_logit_softcapping": 50}, UnsupportedError, "softcapping = 50"),
        ("gpt-oss", {"swiglu_limit": 5.0}, UnsupportedError, "swiglu_limit = 5.0"),
        ("gpt-oss", {"quantization_config": {"quant_method": "fp8"}}, UnsupportedError, "fp8"),
        ("glm4moe", {"n_group": 5}, UnsupportedError, "n_group = 5"),
        ("lfm2", {"conv_bias": True}, UnsupportedError, "conv_bias = true"),
        ("mixtral", {"num_experts_per_tok": 6}, FormatError, "per_tok must be from 1 to 5"),
        ("qwen3moe", {"norm_topk_prob": None}, UnsupportedError, "norm_topk_prob = false"),
        ("qwen3moe", {"mlp_only_layers": [0]}, UnsupportedError, r"mlp_only_layers = \[0\]"),
        ("qwen35", {"linear_value_head_dim": 16}, UnsupportedError, "must equal linear_key_head"),
        ("qwen35", {"linear_num_key_heads": 4}, FormatError, "must divide the 6 value heads"),
        ("qwen35", {"attn_output_gate": False}, UnsupportedError, "attn_output_gate = false"),
        ("gemma4", {"use_bidirectional_attention": "all"}, UnsupportedError, 'attention = "all"'),
        ("gemma4", {"num_kv_shared_layers": 3}, FormatError, "one kind of layer without a cache"),
        ("gemma4", {"per_layer_config": {"3": {"head_dim": 64}}}, UnsupportedError, "layers alike"),
        ("gemma4", {"rope_parameters": {"rope_type": "yarn"}}, UnsupportedError, 'type = "yarn"'),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, variant, changes, error, message):
    with pytest.raises(error, match=message):
        converted(edit_config(save(build_target(variant), tmp_path / "model"), **changes))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return converted(save(build_target("gemma4"), tmp_path_factory.mktemp("gemma") / "model"))


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, sqrt(checkpoints.WIDTH)),
        ({"input_embedding_scale": 2}, 2),
        ({"projector_type": "dspark", "markov_rank": 0}, 1),
    ],
)
def test_a_drafter_scales_gemmas_embedding_as_its_trainer_did(tmp_path, gemma, settings, scale):
    path = converted(save(build_drafter(dflash_config=settings), tmp_path / "model"), target=gemma)
    assert gguf_files.metadata(path)["dflash.embedding_scale"] == pytest.approx(scale)


def test_a_drafter_may_nest_its_sizes(pair, gemma):
    flat, nested = (save(build_drafter(), folder) for folder in pair)
    sizes = json.loads((flat / "config.json").read_text())
    outer = {key: sizes.pop(key) for key in ("architectures", "dflash_config", "block_size")}
    sizes["architectures"] = ["Qwen3ForCausalLM"]
    (nested / "config.json").write_text(json.dumps(outer | {"text_config": sizes}))
    assert same_file(flat, nested, target=gemma)


def test_dsparks_gemma_backbone(tmp_path, gemma):
    folder = checkpoints.save_gemma4_dspark(tmp_path / "drafter", final_logit_softcapping=30.0)
    # Its config is a copy of the target's, in which these are left as they were.
    global_layer = {"head_dim": 64, "num_key_value_heads": 3}
    edit_config(folder, num_kv_shared_layers=18, per_layer_config={"05": global_layer})
    path = converted(folder, target=gemma)
    expected = {
        "dflash.attention.head_count_kv": 3,
        "dflash.attention.key_length": 64,
        "dflash.attention.scale": 1.0,
        "dflash.hidden_activation": "gelu_pytorch_tanh",
        "dflash.final_logit_softcapping": 30.0,
        "dflash.rope.freq_base": 1e6,
        "dflash.sample_from_anchor": True,
    }
    assert gguf_files.metadata(path).items() >= expected.items()
    written, stored = gguf_files.weights(path), load_file(folder / "model.safetensors")
    assert np.array_equal(written["rope_freqs.weight"], np.float32([1] * 8 + [1e30] * 24))
    for ours, theirs in [("ffn", "pre_feedforward"), ("post_attention", "post_attention")]:
        norm = stored[f"layers.1.{theirs}_layernorm.weight"]
        assert np.array_equal(written[f"blk.1.{ours}_norm.weight"], norm)
