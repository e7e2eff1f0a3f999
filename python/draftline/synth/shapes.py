"""Every shape that `synth` writes, by name: the targets, and drafters for them."""

from dataclasses import replace
from math import sqrt
from typing import Any

from draftline.convert.drafter import DrafterLayout
from draftline.convert.families.deepseek4 import DeepSeek4
from draftline.convert.families.gemma4 import Gemma4
from draftline.convert.families.gemma4_assistant import Gemma4Assistant
from draftline.convert.families.qwen35 import Qwen35
from draftline.convert.heads import DFlash2, Domino, DSpark
from draftline.convert.layout import Layout
from draftline.synth import tiny_vocabulary
from draftline.synth.targets import DEEPSEEK4, TARGETS, TINY_DEEPSEEK4, TINY_GEMMA4

_FROM_TARGET = ("hidden_size", "ffn_size", "vocab_size", "context", "rope_base", "norm_epsilon")


def _dflash(target: str, reads: tuple[int, ...], mask_token: int, **sizes: int) -> DrafterLayout:
    """A drafter of five Qwen3 layers, with the target's sizes and Qwen3-8B's attention heads."""
    fields = {name: getattr(TARGETS[target], name) for name in _FROM_TARGET}
    fields.update({"layers": 5}, **sizes)
    backbone = replace(TARGETS["qwen3-8b"], embedding=False, lm_head=False, **fields)
    return DrafterLayout(backbone=backbone, target_layers=reads, mask_token=mask_token)


def _deepseek4_dspark(target: DeepSeek4, layers: int, mask: int, rank: int) -> DrafterLayout:
    """A drafter with DeepSeek-V4's layers, fed by the target's last three hidden states."""
    backbone = replace(target, layers=layers, compress_ratios=(0,) * layers, hash_layers=0)
    return DrafterLayout(
        backbone=replace(backbone, embedding=False, lm_head=False),
        target_layers=(target.layers - 2, target.layers - 1, target.layers),
        block_size=5,
        mask_token=mask,
        draft_head=DSpark(rank=rank, confidence_bias=False),
        sample_from_anchor=True,
    )


def _with_mtp(target: str) -> Layout:
    layout = TARGETS[target]
    assert isinstance(layout, Qwen35)
    return replace(layout, mtp=True)


def _assistant(target: str, hidden_size: int, heads: int, ffn_size: int) -> Layout:
    """Three sliding-window layers and a global one."""
    layout = TARGETS[target]
    assert isinstance(layout, Gemma4)
    stack = replace(layout, hidden_size=hidden_size, heads=heads, ffn_size=ffn_size)
    stack = replace(stack, layers=4, sliding=[True, True, True, False])
    return Gemma4Assistant.of(stack, layout.hidden_size)


def _sliding(window: int, layers: int) -> dict[str, Any]:
    """All layers but the last have a sliding window, which also makes them causal."""
    pattern = [True] * (layers - 1) + [False]
    return {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": pattern,
        "attention.causal_pattern": pattern,
    }


def _for_gemma(hidden_size: int, cap: float) -> dict[str, Any]:
    return {"embedding_scale": sqrt(hidden_size), "final_logit_softcapping": cap}


_QWEN3_8B = _dflash("qwen3-8b", (2, 10, 18, 26, 34), 151669)
_QWEN38_27B = _dflash("qwen3.5-27b", (6, 20, 34, 48, 62), 248070)
_TINY = _dflash(
    "tiny-qwen2", (1, 3), tiny_vocabulary.MASK, layers=3, heads=8, kv_heads=2, head_size=64
)
_TINY_DSPARK = replace(_TINY, draft_head=DSpark(rank=64), sample_from_anchor=True)

DRAFTERS = {
    # All four make 15 drafts, so that the times of their steps can be compared.
    "qwen3-8b-dflash": _QWEN3_8B,
    "qwen3-8b-dflash2": replace(_QWEN3_8B, draft_head=DFlash2()),
    "qwen3-8b-dspark": replace(
        _QWEN3_8B, block_size=15, draft_head=DSpark(), sample_from_anchor=True
    ),
    "qwen3-8b-domino": replace(_QWEN3_8B, draft_head=Domino(), sample_from_anchor=True),
    "qwen3.5-27b-dflash": replace(_QWEN38_27B, target_layers=(2, 17, 32, 47, 62)),
    "qwen3.5-27b-dflash2": replace(
        _QWEN38_27B,
        block_size=8,
        draft_head=DFlash2(),
        settings={"attention.sliding_window": 2048, "attention.sliding_window_pattern": [True] * 5},
    ),
    # The sizes of its layers are assumed to be those of the other two.
    "qwen3.5-27b-dspark": replace(
        _QWEN38_27B, block_size=7, draft_head=DSpark(), sample_from_anchor=True
    ),
    "qwen3.5-35b-a3b-dflash": replace(  # its FFN size is assumed
        _dflash("qwen3.5-35b-a3b", (2, 7, 12, 17, 23, 28, 33, 38), 248077, layers=6, ffn_size=6144),
        settings=_sliding(4096, 6),
    ),
    "gemma4-31b-dflash": replace(  # its FFN size follows from the published 1.54 billion weights
        _dflash("gemma4-31b", (2, 13, 24, 36, 47, 58), 4, heads=64, ffn_size=10752),
        settings=_sliding(2048, 5) | _for_gemma(5376, cap=30.0),
    ),
    "deepseek-v4-flash-dspark": _deepseek4_dspark(DEEPSEEK4, layers=3, mask=128799, rank=256),
    "tiny-dflash": _TINY,
    "tiny-dflash2": replace(_TINY, draft_head=DFlash2(kernel_size=3, rank=64, top_k=12)),
    "tiny-dspark": _TINY_DSPARK,
    "tiny-domino": replace(_TINY, draft_head=Domino(gru_size=96, rank=64), sample_from_anchor=True),
    "tiny-gemma4-dflash": replace(_TINY, settings=_sliding(20, 3) | _for_gemma(256, cap=8.0)),
    "tiny-gemma4-dspark": replace(_TINY_DSPARK, backbone=TINY_GEMMA4.backbone(layers=2)),
    "tiny-deepseek4-dspark": _deepseek4_dspark(TINY_DEEPSEEK4, 2, tiny_vocabulary.MASK, rank=64),
}
# A Qwen3.5 target with its MTP head inside, or Gemma 4's head alone.
WITH_MTP = {
    "qwen3.5-35b-a3b-mtp": _with_mtp("qwen3.5-35b-a3b"),
    "gemma4-31b-assistant": _assistant("gemma4-31b", 1024, 32, 8192),
    "tiny-qwen35-mtp": _with_mtp("tiny-qwen35"),
    "tiny-qwen35moe-mtp": _with_mtp("tiny-qwen35moe"),
    "tiny-gemma4-assistant": _assistant("tiny-gemma4", 128, 4, 384),
}
SHAPES: dict[str, Layout | DrafterLayout] = {**TARGETS, **DRAFTERS, **WITH_MTP}
