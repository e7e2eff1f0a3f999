"""Llama and the architectures that differ from it only in options, as rows of one table."""

from collections.abc import Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.hf_rope import with_rope
from draftline.convert.hf_weights import Source
from draftline.convert.layout import QKV, Layout
from draftline.errors import UnsupportedError


@dataclass(frozen=True)
class Row:
    architecture: str  # GGUF's
    defaults: Mapping[str, Any] = field(default_factory=dict)  # of the class in transformers
    required: Mapping[str, Any] = field(default_factory=dict)  # the only values that are supported
    interleaved_rope: bool = False  # in GGUF, RoPE rotates adjacent elements of a head
    qk_norm: bool = False
    biases: tuple[str, ...] = ()  # if set, `attention_bias` is ignored
    reads_mlp_bias: bool = False
    always_slides: bool = False  # `sliding_window` applies without `use_sliding_window`
    nope_interval: int = 0  # GGUF has no key for this: every layer of this many has no RoPE
    expert_size_key: str = ""  # if set, the FFN is a mixture of experts

    def read(self, config: Config, own_rope_keys: Set[str] = frozenset()) -> Layout:
        layout = with_rope(config, self.read_layers(config), own_rope_keys)
        if self.always_slides:
            layout = with_window(config, layout)
        if any(sliding_layers(config, layout.layers)):
            raise UnsupportedError(
                f"{config.source}: a {self.architecture} target with sliding-window layers "
                "(use_sliding_window, layer_types) is not supported"
            )
        config.require_neutral({"partial_rotary_factor": 1})
        if self.nope_interval:
            rotates = list(map(int, common.all_but_every(self.nope_interval, layout.layers)))
            config.require_neutral(
                {"no_rope_layer_interval": self.nope_interval, "no_rope_layers": rotates}
            )
        return layout

    def read_layers(self, config: Config) -> Layout:
        """All but RoPE scaling and windows, which a drafter's backbone reads in its own way."""
        config = config.with_defaults(self.defaults)
        config.require_neutral({"hidden_act": "silu", **self.required})
        biases = self.biases
        if not biases and config.get("attention_bias", bool, False):
            biases = (*QKV, "attn_output")
        if self.reads_mlp_bias and config.get("mlp_bias", bool, False):
            biases += ("ffn_gate", "ffn_up", "ffn_down")
        key = self.expert_size_key
        return Layout(
            architecture=self.architecture,
            qk_norm=self.qk_norm,
            biases=biases,
            experts=common.read_experts(config, ffn_size=key) if key else None,
            **common.read_sizes(config),
        )

    def adapt(self, layout: Layout, name: str, source: Source) -> Source:
        """transformers rotates element j of a head with j + D/2, so the halves are interleaved."""
        if not self.interleaved_rope or not (".attn_q." in name or ".attn_k." in name):
            return source
        halves = np.arange(source.shape[0]).reshape(-1, 2, layout.head_size // 2)
        return replace(source, rows=halves.swapaxes(1, 2).ravel())


ROWS = {
    "llama": Row(
        "llama", {"max_position_embeddings": 2048}, interleaved_rope=True, reads_mlp_bias=True
    ),
    "mistral": Row(
        "llama",
        {"num_key_value_heads": 8, "max_position_embeddings": 131072},
        interleaved_rope=True,
        always_slides=True,
    ),
    "mixtral": Row(
        "llama",
        {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "max_position_embeddings": 131072},
        interleaved_rope=True,
        always_slides=True,
        expert_size_key="intermediate_size",
    ),
    "smollm3": Row(
        "smollm3",
        {"rope_theta": 2e6, "num_key_value_heads": 4, "tie_word_embeddings": True},
        {"use_sliding_window": False},
        interleaved_rope=True,
        reads_mlp_bias=True,
        nope_interval=4,
    ),
    "qwen2": Row("qwen2", biases=QKV),
    "qwen3": Row("qwen3", {"head_dim": 128}, qk_norm=True),
    "qwen3_moe": Row(
        "qwen3moe",
        {"norm_topk_prob": False},
        {"norm_topk_prob": True, "use_sliding_window": False}
        | {"decoder_sparse_step": 1, "mlp_only_layers": []},
        qk_norm=True,
        expert_size_key="moe_intermediate_size",
    ),
}
FAMILIES = {name: common.Family(row.read, row.adapt) for name, row in ROWS.items()}


def with_window(config: Config, layout: common.L) -> common.L:
    """For a model whose layers all have the sliding window, if there is one."""
    if (window := config.count("sliding_window", layout.context)) >= layout.context:
        return layout
    return common.with_settings(layout, {"attention.sliding_window": window})


def sliding_layers(config: Config, layers: int) -> list[bool]:
    sliding = config.get("use_sliding_window", bool, False)
    first = config.get("max_window_layers", int, 28)
    default = [sliding and layer >= first for layer in range(layers)]
    return common.marked_layers(config, "sliding_attention", default)
