"""The keys and tensors of each architecture's GGUF form, as llama.cpp defines it."""

from dataclasses import dataclass
from typing import Any

from draftline.files.heads import DraftHead, DSpark, Shapes, Sizes
from draftline.files.recipes import Recipe

__all__ = ["D2T", "QKV", "Layout", "Shapes"]

D2T = "d2t"  # I64: the target's id of each token in a reduced draft vocabulary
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
    draft_head: DraftHead | None = None  # without one, it is plain DFlash
    sample_from_anchor: bool = False  # row j predicts draft j + 1, rather than filling in draft j
    draft_vocabulary: int | None = None  # if reduced; the drafter then has its own head, and D2T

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
        if self.draft_head:
            keys |= self.draft_head.keys()
        if self.sample_from_anchor or isinstance(self.draft_head, DSpark):
            keys["sample_from_anchor"] = self.sample_from_anchor
        if self._extends_format():
            general["draftline.format_version"] = 1
        return general | self.prefixed(keys)

    def _extends_format(self) -> bool:
        """Whether llama.cpp would refuse the file, or draft something else with it."""
        if self.sample_from_anchor and not isinstance(self.draft_head, DSpark):
            return True
        return self.draft_head is not None and self.draft_head.extends_format

    def prefixed(self, keys: dict[str, Any]) -> dict[str, Any]:
        return {f"{self.architecture}.{key}": value for key, value in keys.items()}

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
            for role, shape in self._layer_shapes().items():
                shapes[f"blk.{layer}.{role}.weight"] = shape
                if role in self.biases:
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
