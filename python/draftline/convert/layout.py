"""The GGUF schema of a decoder-only transformer: its metadata keys and its tensors' shapes.

Names are llama.cpp's. A field written `Annotated[type, "key"]` is stored under that key, after the
architecture's prefix.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, get_args, get_origin

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]  # in NumPy's order: the last dimension is the row
Shapes = dict[str, Shape]

QKV = ("attn_q", "attn_k", "attn_v")
HASH_TABLE = "ffn_gate_tid2eid"  # I32 [vocab_size, top_k]: the experts that each token is routed to
MAX_LAYERS = 1024


def role_of(name: str) -> str:
    """A tensor's name less its layer and ".weight", such as "attn_q" or "attn_q.bias"."""
    return re.sub(r"^blk\.\d+\.", "", name).removesuffix(".weight")


def annotated_keys(sizes: Any) -> dict[str, Any]:
    """The GGUF keys that a dataclass's fields are annotated with, and their values."""
    keys: dict[str, Any] = {}
    for each in fields(sizes):
        if get_origin(each.type) is Annotated:
            kind, *names = get_args(each.type)
            keys |= dict.fromkeys(names, kind(getattr(sizes, each.name)))
    return keys


def prefixed(architecture: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    """The metadata of a model with these keys."""
    general = {"general.architecture": architecture, "general.type": "model"}
    return general | {f"{architecture}.{key}": value for key, value in keys.items()}


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: Annotated[int, "expert_count"]
    top_k: Annotated[int, "expert_used_count"]
    ffn_size: Annotated[int, "expert_feed_forward_length"]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A model whose layers are Llama's. A family with other layers subclasses it in `families`."""

    architecture: str
    layers: Annotated[int, "block_count"]
    hidden_size: Annotated[int, "embedding_length"]
    heads: Annotated[int, "attention.head_count"]
    kv_heads: Annotated[int, "attention.head_count_kv"]
    head_size: Annotated[int, "attention.key_length", "attention.value_length"]
    ffn_size: Annotated[int, "feed_forward_length"]
    vocab_size: Annotated[int, "vocab_size"]
    context: Annotated[int, "context_length"]
    rope_base: Annotated[float, "rope.freq_base"]
    norm_epsilon: Annotated[float, "attention.layer_norm_rms_epsilon"]
    embedding: bool = True  # without one, a drafter uses its target's
    lm_head: bool = True  # without one, a target's is tied and a drafter uses its target's
    qk_norm: bool = False
    biases: tuple[str, ...] = ()  # the projections that have one, such as "attn_q"
    experts: Experts | None = None
    rope_divisors: tuple[float, ...] = ()  # one for each frequency: `rope_freqs.weight`
    settings: Mapping[str, Any] = field(default_factory=dict)  # further keys, less their prefix

    def metadata(self) -> dict[str, Any]:
        return prefixed(self.architecture, self.keys())

    def keys(self) -> dict[str, Any]:
        """The metadata less its prefix."""
        keys = {"rope.dimension_count": self.head_size, **annotated_keys(self), **self.settings}
        return keys | annotated_keys(self.experts) if self.experts else keys

    def constants(self) -> dict[str, NDArray[np.float32]]:
        """The tensors that are computed from the sizes, and not learned."""
        divisors = np.array(self.rope_divisors, np.float32)
        return {"rope_freqs.weight": divisors} if self.rope_divisors else {}

    def shapes(self) -> Shapes:
        """Every learned tensor, in the file's order."""
        table = (self.vocab_size, self.hidden_size)
        shapes: Shapes = {"token_embd.weight": table} if self.embedding else {}
        for layer in range(self.layers):
            for name, shape in self.layer_shapes(layer).items():
                shapes[f"blk.{layer}.{name}"] = shape
                if (role := role_of(name)) in self.biases:
                    shapes[f"blk.{layer}.{role}.bias"] = shape[:-1]
        shapes["output_norm.weight"] = (self.hidden_size,)
        return shapes | {"output.weight": table} if self.lm_head else shapes

    def layer_shapes(self, layer: int) -> Shapes:
        shapes: Shapes = {"attn_norm.weight": (self.hidden_size,)}
        shapes |= self.attention_shapes(self.kv_heads, self.head_size)
        shapes["ffn_norm.weight"] = (self.hidden_size,)
        shapes |= self.moe_shapes() or self.mlp_shapes(self.ffn_size)
        return shapes | self.qk_norm_shapes(self.head_size) if self.qk_norm else shapes

    def attention_shapes(self, kv_heads: int, head_size: int) -> Shapes:
        return {
            "attn_q.weight": (self.heads * head_size, self.hidden_size),
            "attn_k.weight": (kv_heads * head_size, self.hidden_size),
            "attn_v.weight": (kv_heads * head_size, self.hidden_size),
            "attn_output.weight": (self.hidden_size, self.heads * head_size),
        }

    def qk_norm_shapes(self, head_size: int) -> Shapes:
        return {"attn_q_norm.weight": (head_size,), "attn_k_norm.weight": (head_size,)}

    def mlp_shapes(self, ffn_size: int, suffix: str = "") -> Shapes:
        return {
            f"ffn_gate{suffix}.weight": (ffn_size, self.hidden_size),
            f"ffn_up{suffix}.weight": (ffn_size, self.hidden_size),
            f"ffn_down{suffix}.weight": (self.hidden_size, ffn_size),
        }

    def moe_shapes(self) -> Shapes:
        """The router and the stacked experts, if there are any."""
        if not self.experts:
            return {}
        count, expert = self.experts.count, self.mlp_shapes(self.experts.ffn_size, "_exps")
        shapes: Shapes = {"ffn_gate_inp.weight": (count, self.hidden_size)}
        return shapes | {name: (count, *shape) for name, shape in expert.items()}
