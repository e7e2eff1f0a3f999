"""Rewrites a Speculators config.json in the form that other drafters use."""

from typing import Any

from draftline.convert.config import Config

# What each of its classes assumes where a key is absent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "dflash": {},
    "dflash2": {
        "sliding_window_non_causal": True,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": 256,
        "selector_top_k": 16,
    },
    "dspark": {
        "markov_rank": 256,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}
_CONSUMED = {
    "architectures",
    "aux_hidden_state_layer_ids",
    "sliding_window_non_causal",
    "speculators_config",
    "transformer_layer_config",
}


def flatten(config: Config) -> Config:
    """Any other config is returned as it is."""
    if "speculators_model_type" not in config:
        return config
    kind = config.get("speculators_model_type", str)
    if kind not in _DEFAULTS:
        raise config.unsupported("speculators_model_type", f"choose from {', '.join(_DEFAULTS)}")
    own = Config({"block_size": 8} | _DEFAULTS[kind] | config.values, config.source)
    stack = config.section("transformer_layer_config")
    if stack.get("model_type", str, "qwen3") not in ("qwen3", "llama"):
        raise stack.unsupported("model_type")

    values = {key: value for key, value in own.values.items() if key not in _CONSUMED}
    values |= stack.values
    values.setdefault("head_dim", stack.count("hidden_size") // stack.count("num_attention_heads"))
    values |= {
        "architectures": ["DFlashDraftModel"],
        "model_type": "qwen3",  # its layers are Qwen3's, whichever class holds their sizes
        "use_sliding_window": "sliding_attention" in stack.items("layer_types", str, []),
        # Its ids count from the embedding's output, and target_layer_ids from layer 0's.
        "target_layer_ids": [id - 1 for id in own.items("aux_hidden_state_layer_ids", int)],
        "sample_from_anchor": _sample_from_anchor(own),
    }
    if own.get("sliding_window_non_causal", bool, False):
        values["is_causal"] = False
    return Config(values, config.source)


def _sample_from_anchor(config: Config) -> bool:
    """Configs older than this key fill in masks. Checked, since a wrong value fails silently."""
    from_anchor = config.get("sample_from_anchor", bool, False)
    most = config.count("block_size") - (not from_anchor)
    for method in config.section("speculators_config").items("proposal_methods", dict, []):
        drafts = Config(method, config.source).count("speculative_tokens", most)
        if drafts > most:
            raise config.fault(
                "speculative_tokens",
                f"is {drafts}, but block_size and sample_from_anchor allow only {most}",
            )
    return from_anchor
