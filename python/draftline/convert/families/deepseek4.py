"""DeepSeek-V4: hyper-connections, latent attention over a compressed KV cache, and MoE."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import numpy as np

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.hf_weights import Source
from draftline.convert.layout import HASH_TABLE, Layout, Shapes, role_of
from draftline.errors import FormatError

_STREAMS = 4  # residual streams, which the hyper-connections mix
_INDEXED = 4  # the compression ratio of the layers that have an indexer, whose blocks overlap
_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": _INDEXED,
    "heavily_compressed_attention": 128,
}
_INDEXER = "self_attn.compressor.indexer"

# By GGUF role: the name in DeepSeek's own checkpoints, and the name in transformers.
_NAMES: dict[str, tuple[str, ...]] = {
    "token_embd": ("embed", "embed_tokens"),
    "output": ("head", "lm_head"),
    "output_norm": ("norm",),
    "attn_norm": ("attn_norm", "input_layernorm"),
    "attn_sinks": ("attn.attn_sink", "self_attn.sinks"),
    "attn_q_a": ("attn.wq_a", "self_attn.q_a_proj"),
    "attn_q_a_norm": ("attn.q_norm", "self_attn.q_a_norm"),
    "attn_q_b": ("attn.wq_b", "self_attn.q_b_proj"),
    "attn_kv": ("attn.wkv", "self_attn.kv_proj"),
    # transformers writes the third when it saves under DeepSeek's names.
    "attn_kv_a_norm": ("attn.kv_norm", "self_attn.kv_norm", "attn.norm"),
    "attn_output_a": ("attn.wo_a", "self_attn.o_a_proj"),
    "attn_output_b": ("attn.wo_b", "self_attn.o_b_proj"),
    "indexer.attn_q_b": ("attn.indexer.wq_b", f"{_INDEXER}.q_b_proj"),
    "indexer.proj": ("attn.indexer.weights_proj", f"{_INDEXER}.scorer.weights_proj"),
    "ffn_norm": ("ffn_norm", "post_attention_layernorm"),
    "ffn_gate_inp": ("ffn.gate", "mlp.gate"),
    "exp_probs_b.bias": ("ffn.gate.bias", "mlp.gate.e_score_correction_bias"),
    HASH_TABLE: ("ffn.gate.tid2eid", "mlp.gate.tid2eid"),
}
for _part, _own, _hf in (
    ("kv", "wkv", "kv_proj"),
    ("gate", "wgate", "gate_proj"),
    ("ape", "ape", "position_bias"),
    ("norm", "norm", "kv_norm"),
):
    _NAMES[f"attn_compressor_{_part}"] = (f"attn.compressor.{_own}", f"self_attn.compressor.{_hf}")
    _NAMES[f"indexer_compressor_{_part}"] = (f"attn.indexer.compressor.{_own}", f"{_INDEXER}.{_hf}")
for _part in ("fn", "base", "scale"):
    _NAMES[f"output_hc_{_part}"] = (f"hc_head_{_part}", f"hc_head.hc_{_part}")
    _NAMES[f"hc_attn_{_part}"] = (f"hc_attn_{_part}", f"attn_hc.{_part}")
    _NAMES[f"hc_ffn_{_part}"] = (f"hc_ffn_{_part}", f"ffn_hc.{_part}")
for _part, _own in (("gate", "w1"), ("down", "w2"), ("up", "w3")):
    for _kind, _module in (("exps", "experts"), ("shexp", "shared_experts")):
        _NAMES[f"ffn_{_part}_{_kind}"] = tuple(
            f"{ffn}.{_module}.{name}" for ffn in ("ffn", "mlp") for name in (_own, f"{_part}_proj")
        )

# The fields of DeepSeek4 that config.json has under the same name.
_COUNTS = ("sliding_window", "q_lora_rank", "o_groups", "o_lora_rank", "hc_sinkhorn_iters")
_INDEXER_COUNTS = ("index_n_heads", "index_head_dim", "index_topk")
_REALS = ("hc_eps", "routed_scaling_factor", "swiglu_limit")


@dataclass(frozen=True, kw_only=True)
class DeepSeek4(Layout):
    """The defaults are Flash's. `ffn_size` is the shared expert's."""

    # For each layer, the tokens in one compressed KV entry; 0 if it has only the sliding window.
    compress_ratios: Annotated[tuple[int, ...], "attention.compress_ratios"]
    compress_rope_base: Annotated[float, "attention.compress_rope_freq_base"] = 160000.0
    hash_layers: Annotated[int, "hash_layer_count"] = 3  # these route by token id
    rotary_dim: Annotated[int, "rope.dimension_count"] = 64
    sliding_window: Annotated[int, "attention.sliding_window"] = 128
    q_lora_rank: Annotated[int, "attention.q_lora_rank"] = 1024
    o_groups: Annotated[int, "attention.output_group_count"] = 8
    o_lora_rank: Annotated[int, "attention.output_lora_rank"] = 1024
    index_n_heads: Annotated[int, "attention.indexer.head_count"] = 64
    index_head_dim: Annotated[int, "attention.indexer.key_length"] = 128
    index_topk: Annotated[int, "attention.indexer.top_k"] = 512
    hc_sinkhorn_iters: Annotated[int, "hyper_connection.sinkhorn_iterations"] = 20
    hc_eps: Annotated[float, "hyper_connection.epsilon"] = 1e-6
    routed_scaling_factor: Annotated[float, "expert_weights_scale"] = 1.5
    swiglu_limit: float = 10.0

    def keys(self) -> dict[str, Any]:
        assert self.experts
        keys = super().keys()
        keys["expert_shared_count"] = keys.pop("feed_forward_length") // self.experts.ffn_size
        return keys | {
            "hyper_connection.count": _STREAMS,
            "expert_weights_norm": True,
            "expert_gating_func": 4,  # the square root of softplus
            "swiglu_clamp_exp": [self.swiglu_limit] * self.layers,
        }

    def shapes(self) -> Shapes:
        return super().shapes() | self._connection_shapes("output_hc", _STREAMS, scales=1)

    def layer_shapes(self, layer: int) -> Shapes:
        assert self.experts
        queries, grouped = self.heads * self.head_size, self.o_groups * self.o_lora_rank
        shapes: Shapes = {
            "attn_norm.weight": (self.hidden_size,),
            "attn_sinks.weight": (self.heads,),
            "attn_q_a.weight": (self.q_lora_rank, self.hidden_size),
            "attn_q_a_norm.weight": (self.q_lora_rank,),
            "attn_q_b.weight": (queries, self.q_lora_rank),
            "attn_kv.weight": (self.head_size, self.hidden_size),
            "attn_kv_a_norm.weight": (self.head_size,),
            "attn_output_a.weight": (grouped, queries // self.o_groups),
            "attn_output_b.weight": (self.hidden_size, grouped),
            "ffn_norm.weight": (self.hidden_size,),
        }
        for stem in ("hc_attn", "hc_ffn"):
            shapes |= self._connection_shapes(stem, (2 + _STREAMS) * _STREAMS, scales=3)
        if ratio := self.compress_ratios[layer]:
            shapes |= self._compressor_shapes("attn_compressor", self.head_size, ratio)
        if ratio == _INDEXED:
            shapes |= self._compressor_shapes("indexer_compressor", self.index_head_dim, ratio)
            index_queries = self.index_n_heads * self.index_head_dim
            shapes["indexer.attn_q_b.weight"] = (index_queries, self.q_lora_rank)
            shapes["indexer.proj.weight"] = (self.index_n_heads, self.hidden_size)
        if layer < self.hash_layers:
            shapes[f"{HASH_TABLE}.weight"] = (self.vocab_size, self.experts.top_k)
        else:
            shapes["exp_probs_b.bias"] = (self.experts.count,)
        return shapes | self.moe_shapes() | self.mlp_shapes(self.ffn_size, "_shexp")

    def _connection_shapes(self, stem: str, logits: int, scales: int) -> Shapes:
        return {
            f"{stem}_fn.weight": (logits, _STREAMS * self.hidden_size),
            f"{stem}_base.weight": (logits,),
            f"{stem}_scale.weight": (scales,),
        }

    def _compressor_shapes(self, stem: str, size: int, ratio: int) -> Shapes:
        channels = 2 * size if ratio == _INDEXED else size
        return {
            f"{stem}_kv.weight": (channels, self.hidden_size),
            f"{stem}_gate.weight": (channels, self.hidden_size),
            f"{stem}_ape.weight": (ratio, channels),
            f"{stem}_norm.weight": (size,),
        }


def _adapt(layout: DeepSeek4, name: str, source: Source) -> Source:
    assert layout.experts
    if role_of(name) != HASH_TABLE:
        return source
    table = source.parts[0].data[:]
    if table.min() < 0 or table.max() >= layout.experts.count:
        raise FormatError(f"{name}: tid2eid must hold experts below {layout.experts.count}")
    return Source.from_array("I32", table.astype(np.int32))


def _read(config: Config) -> DeepSeek4:
    neutral = {"hidden_act": "silu", "scoring_func": "sqrtsoftplus", "norm_topk_prob": True}
    neutral |= {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": False}
    rates = {kind: ratio for kind, ratio in _RATIOS.items() if ratio}
    config.require_neutral(
        neutral | {"hc_mult": _STREAMS, "num_key_value_heads": 1, "compress_rates": rates}
    )
    routed = {"num_local_experts": config.count("n_routed_experts")}
    experts = common.read_experts(Config(config.values | routed, config.source))
    shared = {"intermediate_size": experts.ffn_size * config.count("n_shared_experts", 1)}
    sizes = common.read_sizes(config.with_defaults(shared))
    sizes |= {key: config.count(key) for key in (*_COUNTS, *_INDEXER_COUNTS)} | {"kv_heads": 1}
    sizes |= {key: config.positive(key) for key in _REALS}
    if sizes["heads"] % sizes["o_groups"]:
        raise config.fault("o_groups", f"must divide the {sizes['heads']} attention heads")
    rotary_dim = int(sizes["head_size"] * min(config.positive("partial_rotary_factor", 1 / 8), 1))

    layout = DeepSeek4(
        architecture="deepseek4",
        experts=experts,
        compress_ratios=_read_ratios(config, sizes["layers"]),
        hash_layers=_read_hash_layers(config),
        rotary_dim=config.count("qk_rope_head_dim", rotary_dim),
        **sizes,
    )
    return _with_ropes(config, layout)


def _read_ratios(config: Config, layers: int) -> tuple[int, ...]:
    if "layer_types" in config:
        key = "layer_types"
        ratios = [_RATIOS.get(kind, -1) for kind in config.items(key, str)]
    else:
        key = "compress_ratios"
        ratios = config.items(key, int)
    if len(ratios) < layers:
        raise config.fault(key, f"has {len(ratios)} entries for {layers} layers")
    if not set(ratios) <= set(_RATIOS.values()):
        raise config.unsupported(key)
    return tuple(ratios[:layers])


def _read_hash_layers(config: Config) -> int:
    if "mlp_layer_types" not in config:
        return config.count("num_hash_layers", 3, least=0)
    kinds = config.items("mlp_layer_types", str)
    count = kinds.count("hash_moe")
    if not set(kinds[count:]) <= {"moe"}:
        raise config.unsupported("mlp_layer_types", "the layers that hash must come first")
    return count


def _with_ropes(config: Config, layout: DeepSeek4) -> DeepSeek4:
    """RoPE scaling applies only to the layers that compress, which have their own base."""
    rope, base = hf_rope.section(config), layout.rope_base
    scaled = rope.values | {"rope_theta": config.positive("compress_rope_theta")}
    if "compress" in rope:  # as transformers saves it
        rope.section("main").require_neutral({"rope_type": "default"})
        base = rope.section("main").positive("rope_theta")
        scaled = rope.section("compress").values
        if scaled.get("rope_type") == "yarn":
            rope.section("compress").positive("attention_factor")  # absent, it would not be 1
    own = Config({"rope_parameters": scaled}, config.source)
    hf_rope.section(own).require_neutral(
        {"attention_factor": 1, "attn_factor": None, "low_freq_factor": None}
    )
    layout = hf_rope.with_rope(own, layout, {"partial_rotary_factor"})
    settings = {key: value for key, value in layout.settings.items() if "attn_factor" not in key}
    return replace(layout, rope_base=base, compress_rope_base=layout.rope_base, settings=settings)


FAMILIES = {"deepseek_v4": common.Family(_read, _adapt, names=_NAMES)}
