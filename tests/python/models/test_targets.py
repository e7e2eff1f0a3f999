"""Targets compute what transformers computes."""

import numpy as np
import pytest

from support import gguf_files, models

pytestmark = pytest.mark.usefixtures("private_cache")

ORIGINAL = {"original_max_position_embeddings": 128, "factor": 4.0}
ROPES = {
    "linear": {"rope_type": "linear", "factor": 4.0},
    "yarn": {"rope_type": "yarn", **ORIGINAL},
    "yarn-tuned": {
        "rope_type": "yarn",
        "beta_fast": 8.0,
        "beta_slow": 2.0,
        "attention_factor": 1.3,
        **ORIGINAL,
    },
    "llama3": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL},
}
# With more than one candidate, a sharing layer could read the wrong cache.
FOUR_PERIODS = ["sliding_attention", "full_attention"] * 4


def decisive_ids(reference, ids, margin=0.03):
    """Replaces tokens until no router is near a tie, where rounding could choose another expert."""
    torch = pytest.importorskip("torch")
    ids, close = torch.tensor(ids), torch.zeros(len(ids), dtype=torch.bool)

    def note_ties(router, inputs, outputs):
        scores, chosen = outputs[0], outputs[-1].shape[-1]
        keys = scores.log() if (scores > 0).all() else scores
        # Routers with a selection bias add it to a sigmoid, whose slope is at most 1/4.
        bias = inputs[1] if len(inputs) > 1 else getattr(router, "e_score_correction_bias", None)
        if bias is not None:
            keys = 4 * (scores.sigmoid() + bias)
        edge = keys.topk(chosen + 1).values
        close.logical_or_(edge[:, -2] - edge[:, -1] < margin)

    for module in reference.modules():
        if type(module).__name__.endswith("Router"):
            module.register_forward_hook(note_ties)
    while True:
        close.zero_()
        reference(ids[None])
        if not close.any():
            return ids.tolist()
        ids[close] = (ids[close] + 1) % reference.config.get_text_config().vocab_size


@pytest.fixture
def compare(load, tmp_path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("transformers")
    from support import checkpoints

    def compare(architecture, **config):
        reference = checkpoints.build_target(architecture, **config)
        with torch.no_grad():
            ids = decisive_ids(reference, models.random_ids(150, checkpoints.VOCABULARY))
            expected = reference(torch.tensor([ids])).logits[0].numpy()
        model = load(checkpoints.save(reference, tmp_path / "model"))
        return models.error(model.session().eval(ids), expected)

    return compare


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "smollm3", "qwen2", "qwen3", "qwen35", "gemma4"])
def test_each_architecture(compare, tolerance, architecture, tied):
    assert compare(architecture, tie_word_embeddings=tied) < tolerance


@pytest.mark.parametrize(
    "variant",
    [
        *("mixtral", "qwen3moe", "qwen3vlmoe", "qwen3next", "qwen35moe"),
        *("gemma4-moe", "gpt-oss", "glm4moe", "lfm2moe"),
    ],
)
def test_each_mixture_of_experts(compare, tolerance, variant):
    assert compare(variant) < tolerance


@pytest.mark.parametrize(
    ("variant", "config"),
    [
        *[(name, {}) for name in ("mistral", "mistral3", "phi3", "qwen3vl", "gemma3", "lfm2")],
        ("mixtral", {"sliding_window": 24}),
        ("phi3", {"original_max_position_embeddings": 512}),  # LongRoPE's short factors
        (
            "phi3",
            {"rope_parameters": None, "sliding_window": None, "head_dim": 96, "hidden_size": 288},
        ),
        ("gemma3", {"query_pre_attn_scalar": 12, "final_logit_softcapping": 5.0}),
        ("gemma3", {"num_hidden_layers": 8, "layer_types": FOUR_PERIODS, "sliding_window": 512}),
        ("gpt-oss", {"rope_parameters": ROPES["yarn"], "layer_types": FOUR_PERIODS[1:5]}),
        ("glm4moe", {"use_qk_norm": True, "n_shared_experts": 2, "first_k_dense_replace": 2}),
        ("lfm2moe", {"routed_scaling_factor": 2.0, "tie_word_embeddings": False}),
    ],
)
def test_each_family_past_its_window(compare, tolerance, variant, config):
    assert compare(variant, **config) < tolerance


@pytest.mark.parametrize(
    ("variant", "config"),
    [
        ("gemma4", {"head_dim": 256, "global_head_dim": 512, "num_global_key_value_heads": 1}),
        ("gemma4", {"attention_k_eq_v": False, "final_logit_softcapping": None}),
        ("gemma4", {"rms_norm_eps": 0.1}),
        ("gemma4-e2b", {}),
        ("gemma4-e2b", {"rms_norm_eps": 0.1, "num_kv_shared_layers": 0}),
        ("gemma4-e2b", {"num_hidden_layers": 8, "layer_types": FOUR_PERIODS}),
    ],
)
def test_gemma4_variants(compare, tolerance, variant, config):
    assert compare(variant, **config) < tolerance


def test_suppressed_tokens_are_never_produced(load, tiny, tmp_path):
    ids = models.random_ids(20)
    plain = load(tiny("gemma4")).session()
    expected = plain.eval(ids)
    favourites = sorted(set(plain.generate(ids, max_tokens=8, ignore_eos=True).tokens))
    keys = {"tokenizer.ggml.suppress_tokens": favourites}
    session = load(models.rewrite(tiny("gemma4"), tmp_path / "muted.gguf", keys)).session()
    expected[:, favourites] = -np.inf
    assert np.array_equal(session.eval(ids), expected)
    for temperature in (0, 5):
        reply = session.generate(ids, max_tokens=40, temperature=temperature, ignore_eos=True)
        assert not set(reply.tokens) & set(favourites)


def test_keys_and_values_that_a_sharing_layer_kept_are_ignored(load, tiny, tmp_path):
    source, ids = tiny("gemma4-e2b"), models.random_ids(20)
    spare = {f"blk.4.attn_{name}.weight": np.ones((128, 256)) for name in "kv"}
    spare["blk.4.attn_k_norm.weight"] = np.ones(64)
    padded = models.rewrite(source, tmp_path / "padded.gguf", tensors=spare)
    assert models.same_bits(load(padded).session().eval(ids), load(source).session().eval(ids))


@pytest.mark.parametrize("rope", ROPES)
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_each_rope_scaling(compare, tolerance, architecture, rope):
    assert compare(architecture, rope_parameters={"rope_theta": 5e3} | ROPES[rope]) < tolerance


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen3", {"attention_bias": True}),
        ("llama", {"head_dim": 64, "num_key_value_heads": 6}),
        ("qwen3", {"head_dim": 128, "num_key_value_heads": 1}),
        ("qwen3", {"rms_norm_eps": 0.1}),
    ],
)
def test_biases_and_shapes(compare, tolerance, architecture, config):
    assert compare(architecture, **config) < tolerance


@pytest.mark.parametrize("quant", models.TYPES)
def test_each_type_against_its_dequantized_weights(load, tiny, tmp_path, tolerance, quant):
    stored = tiny("qwen3", quant)
    assert quant in gguf_files.types(stored).values()
    floats = models.rewrite(stored, tmp_path / "floats.gguf", tensors=gguf_files.weights(stored))
    ids = models.random_ids(40)
    actual, expected = (load(path).session().eval(ids) for path in (stored, floats))
    # Quantized weights multiply activations that are rounded to 8 bits.
    assert models.error(actual, expected) < (0.06 if quant.startswith("Q") else tolerance)


def test_a_fused_qkv_tensor_equals_its_parts(load, tiny, tmp_path):
    source = tiny("qwen2", "F32")
    weights, changes = gguf_files.weights(source), {}
    for layer in range(gguf_files.metadata(source)["qwen2.block_count"]):
        for kind in ("weight", "bias"):
            parts = [f"blk.{layer}.attn_{part}.{kind}" for part in "qkv"]
            changes[f"blk.{layer}.attn_qkv.{kind}"] = np.concatenate([weights[p] for p in parts])
            changes |= dict.fromkeys(parts)
    fused = models.rewrite(source, tmp_path / "fused.gguf", tensors=changes)
    ids = models.random_ids(20)
    assert models.same_bits(load(fused).session().eval(ids), load(source).session().eval(ids))
