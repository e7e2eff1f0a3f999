"""The shapes that `synthesize` knows: published models, and tiny ones for tests."""

from dataclasses import replace

from draftline.files import tiny_vocabulary
from draftline.files.heads import DFlash2, Domino, DSpark
from draftline.files.layout import QKV, Layout

_SMOLLM2_135M = Layout(
    architecture="llama",
    layers=30,
    width=576,
    heads=9,
    kv_heads=3,
    head_size=64,
    ffn_width=1536,
    vocabulary=49152,
    context=8192,
    rope_base=1e5,
    norm_epsilon=1e-5,
    head=False,
)
_QWEN3_8B = Layout(
    architecture="qwen3",
    layers=36,
    width=4096,
    heads=32,
    kv_heads=8,
    head_size=128,
    ffn_width=12288,
    vocabulary=151936,
    context=40960,
    rope_base=1e6,
    norm_epsilon=1e-6,
)
# Every row is a multiple of 256 long, so the K types apply. Sizes that are equal in most models
# differ here, so code that confuses two of them fails.
_TINY = Layout(
    architecture="llama",
    layers=4,
    width=256,
    heads=8,
    kv_heads=2,
    head_size=64,
    ffn_width=768,
    vocabulary=tiny_vocabulary.SIZE,
    context=2048,
    rope_base=1e4,
    norm_epsilon=1e-5,
)


def _drafter(target: Layout, layers: int, taps: tuple[int, ...], mask_token: int) -> Layout:
    return replace(
        target,
        architecture="dflash",
        layers=layers,
        embedding=False,
        head=False,
        taps=taps,
        mask_token=mask_token,
    )


_QWEN3_8B_DFLASH = _drafter(_QWEN3_8B, 5, taps=(2, 10, 18, 26, 34), mask_token=151669)
_TINY_DFLASH = _drafter(_TINY, 3, taps=(1, 3), mask_token=tiny_vocabulary.MASK)

SHAPES = {
    "smollm2-135m": _SMOLLM2_135M,
    "smollm2-360m": replace(
        _SMOLLM2_135M, layers=32, width=960, heads=15, kv_heads=5, ffn_width=2560
    ),
    "qwen3-0.6b": replace(_QWEN3_8B, layers=28, width=1024, heads=16, ffn_width=3072, head=False),
    "qwen3-4b": replace(_QWEN3_8B, width=2560, ffn_width=9728, head=False),
    "qwen3-8b": _QWEN3_8B,
    "qwen3-8b-dflash": _QWEN3_8B_DFLASH,
    "qwen3-8b-dflash2": replace(_QWEN3_8B_DFLASH, draft_head=DFlash2()),
    # All four make 15 drafts, so that their cycles can be compared.
    "qwen3-8b-dspark": replace(
        _QWEN3_8B_DFLASH, block_size=15, draft_head=DSpark(), sample_from_anchor=True
    ),
    "qwen3-8b-domino": replace(_QWEN3_8B_DFLASH, draft_head=Domino(), sample_from_anchor=True),
    "tiny-llama": replace(_TINY, heads=12, kv_heads=4, ffn_width=512),
    "tiny-qwen2": replace(_TINY, architecture="qwen2", head=False, biases=QKV),
    "tiny-qwen3": replace(_TINY, architecture="qwen3", kv_heads=4, rope_base=1e6),
    "tiny-dflash": _TINY_DFLASH,
    "tiny-dflash2": replace(_TINY_DFLASH, draft_head=DFlash2(kernel_size=3, rank=64, top_k=12)),
    "tiny-dspark": replace(_TINY_DFLASH, draft_head=DSpark(rank=64), sample_from_anchor=True),
    "tiny-domino": replace(
        _TINY_DFLASH, draft_head=Domino(gru_width=96, rank=64), sample_from_anchor=True
    ),
}
