"""DeepSeek-V4: four residual streams, latent attention with compression, and routed experts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, cycle, islice
from typing import Any

import numpy as np

from draftline.convert import hf_rope
from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.families.common import TINY_EXPERTS
from draftline.convert.heads import DSpark
from draftline.convert.hf_weights import Shape, Source, Weights, role_of
from draftline.convert.layout import Experts, Layout, Shapes
from draftline.convert.recipes import Recipe
from draftline.convert.safetensors import StoredTensor
from draftline.errors import FormatError
from draftline.synth import tiny_vocabulary

_STREAMS = 4
_INDEXED = 4  # the ratio of the layers that have an indexer, and whose blocks overlap
_HASH_TABLE = "ffn_gate_tid2eid"
_RATIOS = {
    "sliding_attention": 0,
    "compressed_sparse_attention": _INDEXED,
    "heavily_compressed_attention": 128,
}


def _compressor(role: str, theirs: str, ours: str) -> dict[str, tuple[str, str]]:
    return {
        f"{role}_kv": (f"{theirs}.wkv.weight", f"{ours}.kv_proj.weight"),
        f"{role}_gate": (f"{theirs}.wgate.weight", f"{ours}.gate_proj.weight"),
        f"{role}_ape": (f"{theirs}.ape", f"{ours}.position_bias"),
        f"{role}_norm": (f"{theirs}.norm.weight", f"{ours}.kv_norm.weight"),
    }


# By role, DeepSeek's name for a tensor and that of the parameter in transformers.
_NAMES = {
    "token_embd": ("embed.weight", "embed_tokens.weight"),
    "output": ("head.weight", "lm_head.weight"),
    "output_norm": ("norm.weight", "norm.weight"),
    "attn_norm": ("attn_norm.weight", "input_layernorm.weight"),
    "attn_sinks": ("attn.attn_sink", "self_attn.sinks"),
    "attn_q_a": ("attn.wq_a.weight", "self_attn.q_a_proj.weight"),
    "attn_q_a_norm": ("attn.q_norm.weight", "self_attn.q_a_norm.weight"),
    "attn_q_b": ("attn.wq_b.weight", "self_attn.q_b_proj.weight"),
    "attn_kv": ("attn.wkv.weight", "self_attn.kv_proj.weight"),
    "attn_kv_a_norm": ("attn.kv_norm.weight", "self_attn.kv_norm.weight"),
    "attn_output_a": ("attn.wo_a.weight", "self_attn.o_a_proj.weight"),
    "attn_output_b": ("attn.wo_b.weight", "self_attn.o_b_proj.weight"),
    "indexer.attn_q_b": (
        "attn.indexer.wq_b.weight",
        "self_attn.compressor.indexer.q_b_proj.weight",
    ),
    "indexer.proj": (
        "attn.indexer.weights_proj.weight",
        "self_attn.compressor.indexer.scorer.weights_proj.weight",
    ),
    **_compressor("attn_compressor", "attn.compressor", "self_attn.compressor"),
    **_compressor("indexer_compressor", "attn.indexer.compressor", "self_attn.compressor.indexer"),
    "ffn_norm": ("ffn_norm.weight", "post_attention_layernorm.weight"),
    "ffn_gate_inp": ("ffn.gate.weight", "mlp.gate.weight"),
    "exp_probs_b.bias": ("ffn.gate.bias", "mlp.gate.e_score_correction_bias"),
    _HASH_TABLE: ("ffn.gate.tid2eid", "mlp.gate.tid2eid"),
}
for _part in ("fn", "base", "scale"):
    _NAMES[f"output_hc_{_part}"] = (f"hc_head_{_part}", f"hc_head.hc_{_part}")
    _NAMES[f"hc_attn_{_part}"] = (f"hc_attn_{_part}", f"attn_hc.{_part}")
    _NAMES[f"hc_ffn_{_part}"] = (f"hc_ffn_{_part}", f"ffn_hc.{_part}")
for _part in ("gate", "up", "down"):
    for _kind, _module in (("exps", "experts"), ("shexp", "shared_experts")):
        _name = f"{_module}.{_part}_proj.weight"
        _NAMES[f"ffn_{_part}_{_kind}"] = (f"ffn.{_name}", f"mlp.{_name}")


@dataclass(frozen=True)
class _Recipe(Recipe):
    """IQ2_XXS and MXFP4 name ds4's mixes, in which only the routed experts are so coarse."""

    def type_of(self, name: str, shape: Sequence[int]) -> str:
        role, type = role_of(name), super().type_of(name, shape)
        if role == _HASH_TABLE:
            return "I32"
        if self.quant not in ("IQ2_XXS", "MXFP4") or type == "F32":
            return type
        if role.endswith("_exps"):
            return "Q2_K" if (role, self.quant) == ("ffn_down_exps", "IQ2_XXS") else self.quant
        halves = ("token_embd", "hc_", "output_hc", "attn_compressor", "indexer", "markov")
        return "F16" if role.startswith(halves) else "Q8_0"


@dataclass(frozen=True, kw_only=True)
class DeepSeek4(Layout):
    """The defaults are Flash's. `ffn_width` is the shared expert's."""

    ratios: tuple[int, ...]  # for each layer, the positions in a compressed row; 0 for no such rows
    hash_layers: int = 3
    window: int = 128
    rotated: int = 64
    query_rank: int = 1024
    output_groups: int = 8
    output_rank: int = 1024
    index_heads: int = 64
    index_size: int = 128
    top_k: int = 512
    compress_rope_base: float = 160000.0
    iterations: int = 20
    stream_epsilon: float = 1e-6
    expert_scale: float = 1.5
    clamp: float = 10.0

    def with_layers(self, layers: int) -> "DeepSeek4":
        ratios = tuple(islice(chain(self.ratios[:2], cycle(self.ratios[2:4])), layers))
        return replace(self, layers=layers, ratios=ratios)

    def dspark(self, layers: int, **fields: Any) -> "DeepSeek4":
        """The drafter that is built from this target's layers, and reads its last three."""
        return replace(
            self,
            architecture="dflash",
            layers=layers,
            ratios=(0,) * layers,
            hash_layers=0,
            embedding=False,
            head=False,
            taps=(self.layers - 2, self.layers - 1, self.layers),
            block_size=5,
            sample_from_anchor=True,
            **fields,
        )

    def recipe(self, quant: str) -> Recipe:
        return _Recipe(**vars(super().recipe(quant)))

    def keys(self) -> dict[str, Any]:
        assert self.experts
        keys = super().keys() | {
            "rope.dimension_count": self.rotated,
            "attention.q_lora_rank": self.query_rank,
            "attention.sliding_window": self.window,
            "attention.output_group_count": self.output_groups,
            "attention.output_lora_rank": self.output_rank,
            "attention.compress_ratios": list(self.ratios),
            "attention.compress_rope_freq_base": self.compress_rope_base,
            "attention.indexer.head_count": self.index_heads,
            "attention.indexer.key_length": self.index_size,
            "attention.indexer.top_k": self.top_k,
            "hyper_connection.count": _STREAMS,
            "hyper_connection.sinkhorn_iterations": self.iterations,
            "hyper_connection.epsilon": self.stream_epsilon,
            "hash_layer_count": self.hash_layers,
            "expert_shared_count": self.ffn_width // self.experts.width,
            "expert_weights_scale": self.expert_scale,
            "expert_weights_norm": True,
            "expert_gating_func": 4,  # the square root of softplus
            "swiglu_clamp_exp": [self.clamp] * self.layers,
        }
        del keys["feed_forward_length"]
        return keys

    def shapes(self) -> Shapes:
        shapes = super().shapes() | self._connection_shapes("output_hc", _STREAMS, scales=1)
        shapes.pop("conf_proj.bias", None)
        return shapes

    def layer_shapes(self, layer: int) -> Shapes:
        assert self.experts
        queries, grouped = self.heads * self.head_size, self.output_groups * self.output_rank
        shapes: Shapes = {
            "attn_norm.weight": (self.width,),
            "attn_sinks.weight": (self.heads,),
            "attn_q_a.weight": (self.query_rank, self.width),
            "attn_q_a_norm.weight": (self.query_rank,),
            "attn_q_b.weight": (queries, self.query_rank),
            "attn_kv.weight": (self.head_size, self.width),
            "attn_kv_a_norm.weight": (self.head_size,),
            "attn_output_a.weight": (grouped, queries // self.output_groups),
            "attn_output_b.weight": (self.width, grouped),
            "ffn_norm.weight": (self.width,),
        }
        for stem in ("hc_attn", "hc_ffn"):
            shapes |= self._connection_shapes(stem, (2 + _STREAMS) * _STREAMS, scales=3)
        if ratio := self.ratios[layer]:
            shapes |= self._compressor_shapes("attn_compressor", self.head_size, ratio)
        if ratio == _INDEXED:
            shapes |= self._compressor_shapes("indexer_compressor", self.index_size, ratio)
            shapes["indexer.attn_q_b.weight"] = (
                self.index_heads * self.index_size,
                self.query_rank,
            )
            shapes["indexer.proj.weight"] = (self.index_heads, self.width)
        if layer < self.hash_layers:
            shapes[f"{_HASH_TABLE}.weight"] = (self.vocabulary, self.experts.used)
        else:
            shapes["exp_probs_b.bias"] = (self.experts.count,)
        return shapes | self.expert_shapes() | self.mlp_shapes(self.ffn_width, "_shexp")

    def _connection_shapes(self, stem: str, logits: int, scales: int) -> Shapes:
        return {
            f"{stem}_fn.weight": (logits, _STREAMS * self.width),
            f"{stem}_base.weight": (logits,),
            f"{stem}_scale.weight": (scales,),
        }

    def _compressor_shapes(self, stem: str, size: int, ratio: int) -> Shapes:
        channels = 2 * size if ratio == _INDEXED else size
        return {
            f"{stem}_kv.weight": (channels, self.width),
            f"{stem}_gate.weight": (channels, self.width),
            f"{stem}_ape.weight": (ratio, channels),
            f"{stem}_norm.weight": (size,),
        }

    def source(self, name: str, shape: Shape, weights: Weights) -> Source:
        assert self.experts
        role = role_of(name)
        layer = f"layers.{name.split('.')[1]}." if name.startswith("blk.") else ""
        theirs, ours = (layer + spelling for spelling in _NAMES[role])
        if role.endswith("_exps"):
            one_by_one = theirs.replace(".experts.", ".experts.0.") in weights.stored
            return Source(shape, weights.take_experts(theirs if one_by_one else ours, shape))
        # When transformers saves under DeepSeek's names, it shortens that of the window's norm.
        spellings = (ours, theirs.replace("attn.kv_norm", "attn.norm"))
        stored = weights.take(
            next((each for each in spellings if each in weights.stored), theirs), shape
        )
        if role == _HASH_TABLE:
            if stored.raw.min() < 0 or stored.raw.max() >= self.experts.count:
                raise FormatError(
                    f"{weights.folder}: {theirs} must hold experts below {self.experts.count}"
                )
            stored = StoredTensor("I32", stored.raw.astype(np.int32))
        return Source.of(stored)

    def gains(self) -> dict[str, float]:
        # A larger routing bias would send all rows to the same few experts, and flatter timings.
        return {
            "exp_probs_b.bias": 0.05,
            "attn_kv_a_norm": 2,
            "attn_output_b": 0.25 * self.quietness(),
            "attn_compressor_ape": 10,
            "indexer_compressor_ape": 10,
        }


def _read(config: Config) -> DeepSeek4:
    neutral = {"hidden_act": "silu", "scoring_func": "sqrtsoftplus", "norm_topk_prob": True}
    neutral |= {"attention_bias": False, "mlp_bias": False, "tie_word_embeddings": False}
    rates = {kind: ratio for kind, ratio in _RATIOS.items() if ratio}
    config.require_neutral(
        neutral | {"hc_mult": _STREAMS, "num_key_value_heads": 1, "compress_rates": rates}
    )
    count = config.count("n_routed_experts")
    experts = Experts(
        count=count,
        used=config.count("num_experts_per_tok", most=count),
        width=config.count("moe_intermediate_size"),
    )
    shared = {"intermediate_size": experts.width * config.count("n_shared_experts", 1)}
    sizes = common.read_sizes(config.with_defaults(shared))
    sizes["kv_heads"] = 1
    groups = config.count("o_groups")
    if sizes["heads"] % groups:
        raise config.fault("o_groups", f"must divide the {sizes['heads']} attention heads")
    rotated = int(sizes["head_size"] * min(config.positive("partial_rotary_factor", 1 / 8), 1))

    layout = DeepSeek4(
        architecture="deepseek4",
        experts=experts,
        ratios=_read_ratios(config, sizes["layers"]),
        hash_layers=_read_hash_layers(config),
        window=config.count("sliding_window"),
        rotated=config.count("qk_rope_head_dim", rotated),
        query_rank=config.count("q_lora_rank"),
        output_groups=groups,
        output_rank=config.count("o_lora_rank"),
        index_heads=config.count("index_n_heads"),
        index_size=config.count("index_head_dim"),
        top_k=config.count("index_topk"),
        iterations=config.count("hc_sinkhorn_iters"),
        stream_epsilon=config.positive("hc_eps"),
        expert_scale=config.positive("routed_scaling_factor"),
        clamp=config.positive("swiglu_limit"),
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
        return config.natural("num_hash_layers", 3)
    kinds = config.items("mlp_layer_types", str)
    count = kinds.count("hash_moe")
    if not set(kinds[count:]) <= {"moe"}:
        raise config.unsupported("mlp_layer_types", "the layers that hash must come first")
    return count


def _with_ropes(config: Config, layout: DeepSeek4) -> DeepSeek4:
    """Scaling is for the layers that compress, which have a base of their own."""
    rope, base = hf_rope.section(config), layout.rope_base
    scaled = rope.values | {"rope_theta": config.positive("compress_rope_theta")}
    if "compress" in rope:  # as transformers saves it
        rope.section("main").require_neutral({"rope_type": "default"})
        base = rope.section("main").positive("rope_theta")
        scaled = rope.section("compress").values
        if scaled.get("rope_type") == "yarn":
            rope.section("compress").positive("attention_factor")  # absent, it would not be 1
    own = Config({"rope_parameters": scaled}, config.source)
    hf_rope.section(own).require_neutral({"attention_factor": 1, "low_freq_factor": None})
    layout = hf_rope.with_rope(own, layout, {"partial_rotary_factor"})
    settings = {key: value for key, value in layout.settings.items() if "attn_factor" not in key}
    return replace(layout, rope_base=base, compress_rope_base=layout.rope_base, settings=settings)


READERS = {"deepseek_v4": _read}


def _yarn(original_context: int) -> dict[str, Any]:
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 16.0,
        "rope.scaling.original_context_length": original_context,
    }


_FLASH = DeepSeek4(
    architecture="deepseek4",
    layers=4,
    width=4096,
    heads=64,
    kv_heads=1,
    head_size=512,
    ffn_width=2048,
    vocabulary=129280,
    context=1048576,
    rope_base=1e4,
    norm_epsilon=1e-6,
    experts=Experts(count=256, used=6, width=2048),
    ratios=(0, 0, 4, 128),
    settings=_yarn(65536),
).with_layers(43)
_TINY = DeepSeek4(
    architecture="deepseek4",
    experts=TINY_EXPERTS,
    ratios=(0, 4, 128, 4),
    hash_layers=1,
    window=24,
    rotated=16,
    query_rank=96,
    output_groups=2,
    output_rank=160,
    index_heads=12,
    index_size=64,
    top_k=12,
    clamp=2.0,
    settings=_yarn(128),
    **common.tiny(heads=4, kv_heads=1, head_size=128, ffn_width=TINY_EXPERTS.width),
)

SHAPES = {
    "deepseek-v4-flash": _FLASH,
    "deepseek-v4-flash-dspark": _FLASH.dspark(3, mask_token=128799, draft_head=DSpark()),
    "tiny-deepseek4": _TINY,
    "tiny-deepseek4-dspark": _TINY.dspark(
        2, mask_token=tiny_vocabulary.MASK, draft_head=DSpark(rank=64)
    ),
}
