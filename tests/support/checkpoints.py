"""Tiny transformers targets and DFlash drafters, with every parameter random.

Fresh models have norms of 1 and biases of 0, which would hide a swapped norm or a skipped bias.
"""

import json

import pytest
import torch
import transformers
from safetensors.torch import save_file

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


def build_target(architecture, *, seed=0, **overrides):
    """A float32 "llama", "qwen2" or "qwen3" causal LM. Keywords replace values of its config."""
    settings = _SIZES | {"num_hidden_layers": TARGET_LAYERS} | overrides
    config = transformers.AutoConfig.for_model(architecture, **settings)
    return _randomize(transformers.AutoModelForCausalLM.from_config(config), seed)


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
    # The last layer is not tapped: transformers reports its output only after the final norm.
    taps = sorted({0, settings["num_target_layers"] - 2})
    section = {"target_layer_ids": taps, "mask_token_id": settings["vocab_size"] - 1}
    config = transformers.Qwen3Config(**settings, dflash_config=section | (dflash_config or {}))
    return _randomize((model_class or dflash.DFlashDraftModel)(config), seed)


def save(model, folder, *, shards=1, dtype=torch.float32):
    """Writes config.json and the weights, with an index if there are several shards."""
    folder.mkdir(parents=True, exist_ok=True)
    model.config.save_pretrained(folder)
    # Unlike state_dict, named_parameters lists a tied head once, as published checkpoints do.
    weights = {name: value.detach().to(dtype) for name, value in model.named_parameters()}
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


@torch.no_grad()
def _randomize(model, seed):
    """Keeps activations near unit size, and gives the logits a spread near 2."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            centre = 0.0 if name.endswith("bias") else 1.0
            parameter.uniform_(centre - 0.5, centre + 0.5, generator=generator)
        else:
            gain = 2.0 if "lm_head" in name or "embed_tokens" in name else 1.0
            parameter.normal_(0.0, gain / parameter.shape[1] ** 0.5, generator=generator)
    return model.eval()
