"""Tiny transformers targets and DFlash drafters, with every parameter random.

Fresh models have norms of 1 and biases of 0, which would hide a swapped norm or a skipped bias.
"""

import json
from copy import deepcopy

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from draftline.convert.checkpoint import convert

VOCABULARY = 251
WIDTH = 96
TARGET_LAYERS = 4

# Heads times head size is not the width, and no two of the matrix sizes are equal.
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 160,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": None,
}


_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
_QWEN35 = {
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 5e3,
        "partial_rotary_factor": 0.25,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}
_GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 24,
    "global_head_dim": 64,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 3,
    "final_logit_softcapping": 5.0,
    "hidden_size_per_layer_input": 0,
    "tie_word_embeddings": True,
}
_YARN = {
    "rope_type": "yarn",
    "rope_theta": 5e3,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
}
_MROPE = {"rope_type": "default", "rope_theta": 5e3, "mrope_section": [6, 5, 5]}
_LFM2 = {"layer_types": ["conv", "conv", "full_attention", "conv"], "tie_word_embeddings": True}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "long_factor": [1.3**pair for pair in range(12)],
    "short_factor": [1.05**pair for pair in range(12)],
}
# The type of each variant in transformers, and what its config adds.
VARIANTS = {
    "llama": ("llama", {}),
    "mixtral": ("mixtral", {"num_local_experts": 5, "num_experts_per_tok": 2}),
    "smollm3": ("smollm3", {"num_hidden_layers": 5, "pad_token_id": None}),
    "mistral": ("mistral", {"sliding_window": 24}),
    "mistral3": (
        "ministral3",
        {
            "rope_parameters": _YARN
            | {"mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.3}
        },
    ),
    "phi3": (
        "phi3",
        {
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
            "sliding_window": 24,
            "pad_token_id": None,
        }
        | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 64},
    ),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
    "qwen3moe": ("qwen3_moe", _EXPERTS | {"norm_topk_prob": True}),
    "qwen3vl": ("qwen3_vl_text", {"rope_parameters": _MROPE}),
    "qwen3vlmoe": ("qwen3_vl_moe_text", _EXPERTS | {"rope_parameters": _MROPE}),
    "qwen3next": (
        "qwen3_next",
        _QWEN35
        | _EXPERTS
        | {"shared_expert_intermediate_size": 128, "rope_parameters": {"rope_theta": 5e3}},
    ),
    "qwen35": ("qwen3_5_text", _QWEN35),
    "qwen35moe": (
        "qwen3_5_moe_text",
        _QWEN35 | _EXPERTS | {"shared_expert_intermediate_size": 128},
    ),
    "gemma3": (
        "gemma3_text",
        {"num_hidden_layers": 7, "sliding_window": 24, "query_pre_attn_scalar": 32}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "tie_word_embeddings": True},
    ),
    "gemma4": ("gemma4_text", _GEMMA4),
    "gemma4-moe": (
        "gemma4_text",
        _GEMMA4 | _EXPERTS | {"enable_moe_block": True, "top_k_experts": 3},
    ),
    "gemma4-e2b": (
        "gemma4_text",
        _GEMMA4
        | {"attention_k_eq_v": False, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 32},
    ),
    "gpt-oss": (
        "gpt_oss",
        {"num_local_experts": 5, "num_experts_per_tok": 3, "sliding_window": 24}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "glm4moe": (
        "glm4_moe",
        {"n_routed_experts": 5, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
        | {"attention_bias": True, "routed_scaling_factor": 1.5},
    ),
    "lfm2": ("lfm2", _LFM2 | {"intermediate_size": 200, "block_multiple_of": 32}),
    "lfm2moe": ("lfm2_moe", _LFM2 | _EXPERTS | {"num_dense_layers": 1}),
}


def build_target(variant, *, seed=0, **overrides):
    """A float32 causal LM, one of VARIANTS. Keywords replace values of its config."""
    config = build_config(variant, **overrides)
    if config.model_type.startswith("qwen3_vl"):  # which has no class for text alone
        return randomize(_multimodal(config), seed)
    return randomize(transformers.AutoModelForCausalLM.from_config(config), seed)


def build_config(variant, **overrides):
    model_type, own = VARIANTS[variant]
    settings = _SIZES | {"num_hidden_layers": TARGET_LAYERS} | deepcopy(own) | overrides
    if model_type == "gemma4_text":
        settings.setdefault("vocab_size_per_layer_input", settings["vocab_size"])
    return transformers.AutoConfig.for_model(model_type, **settings)


def with_towers(text_model):
    """The same model as the language model of a multimodal one."""
    model = _multimodal(text_model.config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    return model.eval()


def _multimodal(text_config):
    model_type = text_config.model_type.removesuffix("_text").replace("ministral3", "mistral3")
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    if model_type == "gemma4":
        vision |= {"num_attention_heads": 1, "num_key_value_heads": 1, "position_embedding_size": 4}
    elif model_type.startswith("qwen"):
        vision |= {"num_heads": 1, "num_position_embeddings": 4, "out_hidden_size": WIDTH}
        vision |= {"depth": 1, "deepstack_visual_indexes": []}
    else:
        vision |= {"num_attention_heads": 1}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=deepcopy(text_config),
        vision_config=vision,
        tie_word_embeddings=text_config.tie_word_embeddings,
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def save_gemma4_dspark(folder, **overrides):
    """A checkpoint in DeepSpec's form: Gemma's global layers, with a drafter's other tensors."""
    settings = {"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}
    settings |= {"tie_word_embeddings": False, "final_logit_softcapping": None} | overrides
    stack, rank = build_target("gemma4", seed=1, **settings), 32
    shapes = {
        "fc.weight": (WIDTH, 2 * WIDTH),
        "hidden_norm.weight": (WIDTH,),
        "markov_head.markov_w1.weight": (VOCABULARY, rank),
        "markov_head.markov_w2.weight": (VOCABULARY, rank),
    }
    generator = torch.Generator().manual_seed(2)
    weights = {name.removeprefix("model."): value.detach() for name, value in _weights(stack)}
    weights |= {name: torch.randn(size, generator=generator) / 10 for name, size in shapes.items()}
    stack.config.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")
    own = {"target_layer_ids": [0, 2], "mask_token_id": 4, "block_size": 7, "markov_rank": rank}
    return edit_config(folder, architectures=["Gemma4DSparkModel"], **own)


def build_drafter(target=None, *, seed=1, dflash_config=None, model_class=None, **overrides):
    """A float32 drafter of the dflash package for `target`, or for any target of default size.

    Keywords replace values of its config, and `dflash_config` those of that section.
    """
    dflash = pytest.importorskip("dflash.model")
    settings = _SIZES | {"num_hidden_layers": 2, "num_target_layers": TARGET_LAYERS}
    if target is not None:
        settings["vocab_size"] = target.config.vocab_size
        settings["hidden_size"] = target.config.hidden_size
        settings["num_target_layers"] = target.config.num_hidden_layers
    settings |= {"architectures": ["DFlashDraftModel"], "block_size": 8} | overrides
    # The last layer is not read: transformers reports its output only after the final norm.
    layer_ids = sorted({0, settings["num_target_layers"] - 2})
    section = {"target_layer_ids": layer_ids, "mask_token_id": settings["vocab_size"] - 1}
    config = transformers.Qwen3Config(**settings, dflash_config=section | (dflash_config or {}))
    return randomize((model_class or dflash.DFlashDraftModel)(config), seed)


def save(model, folder, *, shards=1, dtype=torch.float32):
    """Writes config.json and the weights, with an index if there are several shards."""
    folder.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(folder)
    # Unlike state_dict, named_parameters lists a tied head once, as published checkpoints do.
    weights = {name: value.detach().to(dtype) for name, value in _weights(model)}
    weights |= model.tables() if hasattr(model, "tables") else {}
    if shards == 1:
        save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
        return folder
    weight_map = {}
    for index in range(shards):
        file = f"model-{index + 1:05}-of-{shards:05}.safetensors"
        names = list(weights)[index::shards]
        save_file({name: weights[name] for name in names}, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(names, file)
    index_text = json.dumps({"metadata": {}, "weight_map": weight_map})
    (folder / "model.safetensors.index.json").write_text(index_text)
    return folder


def edit_config(folder, **changes):
    """Sets keys of a saved config.json, including ones that transformers would not accept."""
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return folder


def edit_weights(folder, changes):
    """Replaces tensors of a saved checkpoint. None removes one."""
    weights = load_file(folder / "model.safetensors") | changes
    kept = {name: value.clone() for name, value in weights.items() if value is not None}
    (folder / "model.safetensors").unlink()
    save_file(kept, folder / "model.safetensors")
    return folder


def converted(folder, **options):
    output = folder.with_suffix(".gguf")
    convert(folder, output, **options)
    return output


def _weights(model):
    """All that is learnt. Gemma's layer scales and the routers' selection biases are buffers."""
    learnt = ("layer_scalar", "_bias")
    buffers = [(name, value) for name, value in model.named_buffers() if name.endswith(learnt)]
    return [*model.named_parameters(), *buffers]


@torch.no_grad()
def randomize(model, seed):
    """Keeps activations near unit size, and gives the logits a spread near 2."""
    generator = torch.Generator().manual_seed(seed)
    family = getattr(getattr(model, "config", None), "model_type", "")
    for name, parameter in _weights(model):
        if name.endswith("A_log"):  # from heads that hardly forget to ones that do at once
            parameter.uniform_(-4.0, 1.0, generator=generator)
        elif parameter.ndim == 1:
            adds_one = family.startswith(("qwen3_5", "qwen3_next", "gemma3"))  # to its norms
            offset = adds_one and "linear_attn" not in name
            centre = 0.0 if offset or name.endswith("bias") else 1.0
            parameter.uniform_(centre - 0.5, centre + 0.5, generator=generator)
            if "gemma4" in family and "q_norm" in name:  # nothing else scales its scores
                parameter /= len(parameter) ** 0.5
            elif name.endswith("router.scale"):
                parameter *= len(parameter) ** 0.5
        else:
            gain = 2.0 if "lm_head" in name or "embed_tokens" in name else 1.0
            if family == "gpt_oss" and "experts" in name:  # its clamp at 7 must take effect
                gain = 4.0 if "gate_up" in name or "bias" in name else 0.1
            inputs = parameter.shape[1 if "base_kernel" in name else -1]
            parameter.normal_(0.0, gain / inputs**0.5, generator=generator)
    return model.eval()
