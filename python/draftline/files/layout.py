"""The keys and tensors of each architecture's GGUF form, as llama.cpp defines it."""

from dataclasses import dataclass
from typing import Any

from draftline.files.recipes import Recipe

Shapes = dict[str, tuple[int, ...]]

QKV = ("attn_q", "attn_k", "attn_v")


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The sizes of a target (llama, qwen2, qwen3) or of a drafter (dflash)."""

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
    # Drafters only. Tap i is the residual stream after i layers of the target.
    taps: tuple[int, ...] = ()
    block_size: int = 16
    mask_token: int = 0

    def recipe(self, quant: str) -> Recipe:
        return Recipe(quant, self.layers, "output.weight" if self.head else "token_embd.weight")

    def metadata(self) -> dict[str, Any]:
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
        general: dict[str, Any] = {
            "general.architecture": self.architecture,
            "general.type": "model",
        }
        if self.taps:
            keys |= {"target_layers": list(self.taps), "block_size": self.block_size}
            general["tokenizer.ggml.mask_token_id"] = self.mask_token
        return general | self.prefixed(keys)

    def prefixed(self, keys: dict[str, Any]) -> dict[str, Any]:
        return {f"{self.architecture}.{key}": value for key, value in keys.items()}

    def shapes(self) -> Shapes:
        """Every weight's name and shape, in NumPy order."""
        shapes: Shapes = {}
        if self.embedding:
            shapes["token_embd.weight"] = (self.vocabulary, self.width)
        if self.taps:
            shapes["fc.weight"] = (self.width, len(self.taps) * self.width)
            shapes["enc.output_norm.weight"] = (self.width,)
        for layer in range(self.layers):
            for role, shape in self._layer_shapes().items():
                shapes[f"blk.{layer}.{role}.weight"] = shape
                if role in self.biases:
                    shapes[f"blk.{layer}.{role}.bias"] = shape[:1]
        shapes["output_norm.weight"] = (self.width,)
        if self.head:
            shapes["output.weight"] = (self.vocabulary, self.width)
        return shapes

    def _layer_shapes(self) -> Shapes:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        shapes: Shapes = {
            "attn_norm": (self.width,),
            "attn_q": (queries, self.width),
            "attn_k": (keys, self.width),
            "attn_v": (keys, self.width),
            "attn_output": (self.width, queries),
            "ffn_norm": (self.width,),
            "ffn_gate": (self.ffn_width, self.width),
            "ffn_up": (self.ffn_width, self.width),
            "ffn_down": (self.width, self.ffn_width),
        }
        if self.architecture in ("qwen3", "dflash"):
            shapes |= {"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)}
        return shapes
