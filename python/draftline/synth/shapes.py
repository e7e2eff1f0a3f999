"""The shapes that `synthesize` knows: every family's targets, and drafters for them."""

from dataclasses import replace
from math import sqrt
from typing import Any

from draftline.convert import families
from draftline.convert.families import gemma4
from draftline.convert.heads import DFlash2, Domino, DSpark
from draftline.convert.layout import Layout
from draftline.synth import tiny_vocabulary


def _drafter(target: str, **fields: Any) -> Layout:
    """Unless `fields` say otherwise, five Qwen3 layers of the target's width."""
    model = families.SHAPES[target]
    stack = Layout(
        architecture="dflash",
        layers=5,
        width=model.width,
        heads=32,
        kv_heads=8,
        head_size=128,
        ffn_width=model.ffn_width,
        vocabulary=model.vocabulary,
        context=model.context,
        rope_base=model.rope_base,
        norm_epsilon=model.norm_epsilon,
        embedding=False,
        head=False,
    )
    return replace(stack, **fields)


def _sliding(window: int, layers: int) -> dict[str, Any]:
    """All layers but the last slide, which also makes them causal."""
    pattern = [True] * (layers - 1) + [False]
    return {
        "attention.sliding_window": window,
        "attention.sliding_window_pattern": pattern,
        "attention.causal_pattern": pattern,
    }


def _for_gemma(width: int, cap: float) -> dict[str, Any]:
    return {"embedding_scale": sqrt(width), "final_logit_softcapping": cap}


_QWEN3_8B = _drafter("qwen3-8b", taps=(2, 10, 18, 26, 34), mask_token=151669)
_QWEN35_27B = _drafter("qwen3.5-27b", taps=(2, 17, 32, 47, 62), mask_token=248070)
_QWEN38_27B = replace(_QWEN35_27B, taps=(6, 20, 34, 48, 62))
_TINY = _drafter(
    "tiny-qwen2",
    layers=3,
    heads=8,
    kv_heads=2,
    head_size=64,
    taps=(1, 3),
    mask_token=tiny_vocabulary.MASK,
)

SHAPES = families.SHAPES | {
    "qwen3-8b-dflash": _QWEN3_8B,
    "qwen3-8b-dflash2": replace(_QWEN3_8B, draft_head=DFlash2()),
    # All four make 15 drafts, so that their cycles can be compared.
    "qwen3-8b-dspark": replace(
        _QWEN3_8B, block_size=15, draft_head=DSpark(), sample_from_anchor=True
    ),
    "qwen3-8b-domino": replace(_QWEN3_8B, draft_head=Domino(), sample_from_anchor=True),
    "qwen3.5-27b-dflash": _QWEN35_27B,
    "qwen3.5-27b-dflash2": replace(
        _QWEN38_27B,
        block_size=8,
        draft_head=DFlash2(),
        settings={
            "attention.sliding_window": 2048,
            "attention.sliding_window_pattern": [True] * 5,
        },
    ),
    # The sizes of its layers are assumed to be those of the other two.
    "qwen3.5-27b-dspark": replace(
        _QWEN38_27B, block_size=7, draft_head=DSpark(), sample_from_anchor=True
    ),
    "qwen3.5-35b-a3b-dflash": _drafter(
        "qwen3.5-35b-a3b",
        layers=6,
        ffn_width=6144,  # assumed
        taps=(2, 7, 12, 17, 23, 28, 33, 38),
        mask_token=248077,
        settings=_sliding(4096, 6),
    ),
    "gemma4-31b-dflash": _drafter(
        "gemma4-31b",
        heads=64,
        ffn_width=10752,  # inferred from the published 1.54 billion weights
        taps=(2, 13, 24, 36, 47, 58),
        mask_token=4,
        settings=_sliding(2048, 5) | _for_gemma(5376, cap=30.0),
    ),
    "tiny-dflash": _TINY,
    "tiny-dflash2": replace(_TINY, draft_head=DFlash2(kernel_size=3, rank=64, top_k=12)),
    "tiny-dspark": replace(_TINY, draft_head=DSpark(rank=64), sample_from_anchor=True),
    "tiny-domino": replace(
        _TINY, draft_head=Domino(gru_width=96, rank=64), sample_from_anchor=True
    ),
    "tiny-gemma4-dflash": replace(_TINY, settings=_sliding(20, 3) | _for_gemma(256, cap=8.0)),
    "tiny-gemma4-dspark": replace(
        gemma4.SHAPES["tiny-gemma4"].backbone(layers=2),
        embedding=False,
        taps=_TINY.taps,
        mask_token=_TINY.mask_token,
        draft_head=DSpark(rank=64),
        sample_from_anchor=True,
    ),
}
