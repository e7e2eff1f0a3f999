"""A model's GGUF form, as llama.cpp defines it, and where a checkpoint keeps the same weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from draftline.convert import hf_weights
from draftline.convert.heads import DraftHead, DSpark, Shapes, Sizes
from draftline.convert.hf_weights import Shape, Source, Weights, checkpoint_name, role_of
from draftline.convert.recipes import Recipe

__all__ = ["D2T", "FORMAT_VERSION", "MAX_LAYERS", "QKV", "Experts", "Layout", "Shapes"]

D2T = "d2t"  # I64: the target's id of each token in a reduced draft vocabulary
QKV = ("attn_q", "attn_k", "attn_v")
MAX_LAYERS = 1024
FORMAT_VERSION = 1  # of draftline's additions to llama.cpp's format


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    used: int  # by each token
    width: int


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The sizes of a target or a drafter whose layers are Llama's or Qwen3's.

    A family with other layers is a subclass, in `families`.
    """

    names: ClassVar[Mapping[str, str]] = hf_weights.NAMES

    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    vocabulary: int
    context: int
    rope_base: float
    norm_epsilon: float
    embedding: bool = True  # without one, a drafter uses its target's
    head: bool = True  # without one, a target uses its embedding and a drafter its target's head
    biases: tuple[str, ...] = ()  # the projections that have one, such as "attn_q"
    experts: Experts | None = None
    rope_divisors: tuple[float, ...] = ()  # one for each frequency: `rope_freqs.weight`
    settings: Mapping[str, Any] = field(default_factory=dict)  # further keys, less their prefix
    # Drafters only. Tap i is the residual stream after i layers of the target.
    taps: tuple[int, ...] = ()
    block_size: int = 16
    mask_token: int = 0
    draft_head: DraftHead | None = None  # without one, it is plain DFlash
    sample_from_anchor: bool = False  # row j predicts draft j + 1, rather than filling in draft j
    draft_vocabulary: int | None = None  # if reduced; the drafter then has its own head, and D2T

    def with_layers(self, layers: int) -> "Layout":
        """The same target at another depth."""
        return replace(self, layers=layers)

    def recipe(self, quant: str) -> Recipe:
        values = tuple(name for name in self.shapes() if role_of(name) in ("attn_v", "attn_qkv"))
        return Recipe(quant, self.layers, tied=not self.head, values=values)

    def metadata(self) -> dict[str, Any]:
        keys = self.keys()
        general: dict[str, Any] = {
            "general.architecture": self.architecture,
            "general.type": "model",
        }
        if self.taps:
            keys |= {"target_layers": list(self.taps), "block_size": self.block_size}
            general["tokenizer.ggml.mask_token_id"] = self.mask_token
        if self.draft_head:
            keys |= self.draft_head.keys()
        if self.sample_from_anchor or isinstance(self.draft_head, DSpark):
            keys["sample_from_anchor"] = self.sample_from_anchor
        if self._extends_format():
            general["draftline.format_version"] = FORMAT_VERSION
        keys |= self.settings
        return general | {f"{self.architecture}.{key}": value for key, value in keys.items()}

    def keys(self) -> dict[str, Any]:
        """The keys that describe the stack of layers, less their prefix."""
        keys: dict[str, Any] = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "vocab_size": self.vocabulary,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": float(self.norm_epsilon),
            "rope.freq_base": float(self.rope_base),
            "rope.dimension_count": self.head_size,
        }
        if self.experts:
            keys["expert_count"] = self.experts.count
            keys["expert_used_count"] = self.experts.used
            keys["expert_feed_forward_length"] = self.experts.width
        return keys

    def _extends_format(self) -> bool:
        """Whether llama.cpp would refuse the file, or draft something else with it."""
        if self.sample_from_anchor and not isinstance(self.draft_head, DSpark):
            return True
        if "attention.causal_pattern" in self.settings:
            return True
        return self.draft_head is not None and self.draft_head.extends_format

    def constants(self) -> dict[str, NDArray[np.float32]]:
        """The tensors that follow from the sizes alone."""
        if not self.rope_divisors:
            return {}
        return {"rope_freqs.weight": np.array(self.rope_divisors, np.float32)}

    def shapes(self) -> Shapes:
        """Every weight's name and shape, in NumPy order. D2T is not a weight."""
        shapes: Shapes = {}
        outputs = self.draft_vocabulary or self.vocabulary
        if self.embedding:
            shapes["token_embd.weight"] = (self.vocabulary, self.width)
        if self.taps:
            shapes["fc.weight"] = (self.width, len(self.taps) * self.width)
            shapes["enc.output_norm.weight"] = (self.width,)
        for layer in range(self.layers):
            for name, shape in self.layer_shapes(layer).items():
                shapes[f"blk.{layer}.{name}"] = shape
                if (role := role_of(name)) in self.biases:
                    shapes[f"blk.{layer}.{role}.bias"] = shape[:1]
        shapes["output_norm.weight"] = (self.width,)
        if self.head:
            shapes["output.weight"] = (outputs, self.width)
        if self.draft_head:
            sizes = Sizes(
                layers=self.layers,
                width=self.width,
                vocabulary=self.vocabulary,
                draft_vocabulary=outputs,
            )
            shapes |= self.draft_head.shapes(sizes)
        return shapes

    def layer_shapes(self, layer: int) -> Shapes:
        shapes: Shapes = {"attn_norm.weight": (self.width,)}
        shapes |= self.attention_shapes(self.kv_heads, self.head_size)
        shapes["ffn_norm.weight"] = (self.width,)
        shapes |= self.expert_shapes() or self.mlp_shapes(self.ffn_width)
        if self.architecture not in ("llama", "qwen2"):
            shapes |= self.head_norm_shapes(self.head_size)
        return shapes

    def attention_shapes(self, kv_heads: int, head_size: int) -> Shapes:
        return {
            "attn_q.weight": (self.heads * head_size, self.width),
            "attn_k.weight": (kv_heads * head_size, self.width),
            "attn_v.weight": (kv_heads * head_size, self.width),
            "attn_output.weight": (self.width, self.heads * head_size),
        }

    def head_norm_shapes(self, head_size: int) -> Shapes:
        return {"attn_q_norm.weight": (head_size,), "attn_k_norm.weight": (head_size,)}

    def mlp_shapes(self, ffn_width: int, suffix: str = "") -> Shapes:
        return {
            f"ffn_gate{suffix}.weight": (ffn_width, self.width),
            f"ffn_up{suffix}.weight": (ffn_width, self.width),
            f"ffn_down{suffix}.weight": (self.width, ffn_width),
        }

    def expert_shapes(self) -> Shapes:
        """The router and the stacked experts, if there are any."""
        if not self.experts:
            return {}
        count, one = self.experts.count, self.mlp_shapes(self.experts.width, "_exps")
        shapes: Shapes = {"ffn_gate_inp.weight": (count, self.width)}
        return shapes | {name: (count, *shape) for name, shape in one.items()}

    def source(self, name: str, shape: Shape, weights: Weights) -> Source:
        """Takes from a checkpoint what one of `shapes` is made of."""
        stored = checkpoint_name(name, self.names)
        if role_of(name).endswith("_exps"):
            return Source(shape, weights.take_experts(stored, shape))
        source = Source.of(weights.take(stored, shape))
        if self.architecture == "llama" and (".attn_q." in name or ".attn_k." in name):
            # RoPE pairs element j of a head with j + D/2 in transformers, but with its neighbour
            # in a GGUF `llama`. Interleaving the halves of each head makes the two agree.
            halves = np.arange(shape[0]).reshape(-1, 2, self.head_size // 2)
            return replace(source, rows=halves.swapaxes(1, 2).ravel())
        return source

    def unused(self) -> list[str]:
        """The GGUF names of weights that a checkpoint may hold although nothing reads them."""
        return []

    def gains(self) -> dict[str, float]:
        """By role, the size that random weights need in this family, where it is unusual."""
        return {"attn_output": 0.5 * self.quietness()} if self.experts else {}

    def quietness(self) -> float:
        """Over many layers, loud attention makes random rows so alike that they share experts."""
        return min(1, 6 / self.layers)
