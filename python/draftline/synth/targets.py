"""The target shapes that `synth` writes: those of published models, and tiny ones for tests."""

from dataclasses import replace
from typing import Any

from draftline.convert.families.common import all_but_every
from draftline.convert.families.deepseek4 import DeepSeek4
from draftline.convert.families.gemma3 import Gemma3
from draftline.convert.families.gemma4 import Gemma4, Window, rope_divisors
from draftline.convert.families.glm4_moe import Glm4Moe
from draftline.convert.families.gpt_oss import GptOss
from draftline.convert.families.lfm2 import Lfm2
from draftline.convert.families.phi3 import Phi3
from draftline.convert.families.qwen3_next import Qwen3Next
from draftline.convert.families.qwen35 import Qwen35
from draftline.convert.layout import QKV, Experts, Layout
from draftline.synth import tiny_vocabulary
from draftline.synth.tuning import with_layers

_COLUMNS = ("layers", "hidden_size", "heads", "kv_heads", "head_size", "ffn_size")


def _sizes(*row: int, **others: Any) -> dict[str, Any]:
    """A layout's fields, from a row of _COLUMNS."""
    return dict(zip(_COLUMNS, row, strict=True)) | others


def _yarn(original_context: int, factor: float = 16.0) -> dict[str, Any]:
    keys = {"type": "yarn", "factor": factor, "original_context_length": original_context}
    return {f"rope.scaling.{key}": value for key, value in keys.items()}


def _smollm2(*row: int) -> Layout:
    sizes = _sizes(*row, vocab_size=49152, context=8192, rope_base=1e5, norm_epsilon=1e-5)
    return Layout(architecture="llama", lm_head=False, **sizes)


def _qwen3(*row: int, **changes: Any) -> Layout:
    sizes = _sizes(*row, vocab_size=151936, context=40960, rope_base=1e6, norm_epsilon=1e-6)
    return replace(Layout(architecture="qwen3", qk_norm=True, **sizes), **changes)


def _qwen35(*row: int, **changes: Any) -> Layout:
    sizes = _sizes(*row, vocab_size=248320, context=262144, rope_base=1e7, norm_epsilon=1e-6)
    sizes["recurrent"] = all_but_every(4, sizes["layers"])
    return replace(Qwen35(architecture="qwen35", **sizes), **changes)


def _gemma4(*row: int, **changes: Any) -> Gemma4:
    sizes = _sizes(*row, vocab_size=262144, context=262144, rope_base=1e6, norm_epsilon=1e-6)
    sizes |= {"sliding": all_but_every(6, sizes["layers"]), "k_eq_v": True, "lm_head": False}
    sizes["rope_divisors"] = rope_divisors(sizes["head_size"], 0.25)
    sizes["settings"] = {"final_logit_softcapping": 30.0}
    return Gemma4(architecture="gemma4", **sizes | changes)


def _gemma3_keys(window: int, query_scalar: int) -> dict[str, Any]:
    return {
        "attention.sliding_window": window,
        "attention.scale": query_scalar**-0.5,
        "rope.freq_base_swa": 1e4,
        "rope.scaling.type": "linear",
        "rope.scaling.factor": 8.0,
    }


_GEMMA4_EDGE = {"context": 131072, "k_eq_v": False, "per_layer_size": 256}
DEEPSEEK4 = DeepSeek4(
    architecture="deepseek4",
    experts=Experts(count=256, top_k=6, ffn_size=2048),
    compress_ratios=(0, 0, *(4, 128) * 20, 4),
    settings=_yarn(65536),
    **_sizes(43, 4096, 64, 1, 512, 2048, vocab_size=129280),
    context=1048576,
    rope_base=1e4,
    norm_epsilon=1e-6,
)

# The rows are: layers, hidden size, heads, KV heads, head size, FFN size.
PUBLISHED: dict[str, Layout] = {
    "smollm2-135m": _smollm2(30, 576, 9, 3, 64, 1536),
    "smollm2-360m": _smollm2(32, 960, 15, 5, 64, 2560),
    "smollm3-3b": replace(
        _smollm2(36, 2048, 16, 4, 128, 11008),
        architecture="smollm3",
        vocab_size=128256,
        context=65536,
        rope_base=5e6,
        norm_epsilon=1e-6,
    ),
    "qwen3-0.6b": _qwen3(28, 1024, 16, 8, 128, 3072, lm_head=False),
    "qwen3-4b": _qwen3(36, 2560, 32, 8, 128, 9728, lm_head=False),
    "qwen3-8b": _qwen3(36, 4096, 32, 8, 128, 12288),
    "qwen3-30b-a3b": replace(
        _qwen3(48, 2048, 32, 4, 128, 6144, architecture="qwen3moe"),
        experts=Experts(count=128, top_k=8, ffn_size=768),
    ),
    "qwen3.5-4b": _qwen35(32, 2560, 16, 4, 256, 9216, lm_head=False),
    "qwen3.5-9b": _qwen35(32, 4096, 16, 4, 256, 12288),
    "qwen3.5-27b": _qwen35(64, 5120, 24, 4, 256, 17408, value_heads=48, mtp=True),
    "qwen3.5-35b-a3b": replace(
        _qwen35(40, 2048, 16, 2, 256, 512, architecture="qwen35moe"),
        experts=Experts(count=256, top_k=8, ffn_size=512),
    ),
    "gemma3-27b": Gemma3(
        architecture="gemma3",
        lm_head=False,
        settings=_gemma3_keys(1024, 168),
        **_sizes(62, 5376, 32, 16, 128, 21504, vocab_size=262144, context=131072),
        rope_base=1e6,
        norm_epsilon=1e-6,
    ),
    "gemma4-e2b": replace(
        _gemma4(35, 1536, 8, 1, 512, 6144, window=Window(512, 1, 256), **_GEMMA4_EDGE),
        sliding=all_but_every(5, 35),
        shared_kv_layers=20,
        double_wide_mlp=True,
    ),
    "gemma4-e4b": _gemma4(
        42, 2560, 8, 2, 512, 10240, window=Window(512, 2, 256), shared_kv_layers=18, **_GEMMA4_EDGE
    ),
    "gemma4-26b-a4b": replace(
        _gemma4(30, 2816, 16, 2, 512, 2112, window=Window(1024, 8, 256)),
        experts=Experts(count=128, top_k=8, ffn_size=704),
    ),
    "gemma4-31b": _gemma4(60, 5376, 32, 4, 512, 21504, window=Window(1024, 16, 256)),
    "gpt-oss-20b": GptOss(
        architecture="gpt-oss",
        experts=Experts(count=32, top_k=4, ffn_size=2880),
        settings=_yarn(4096, 32.0) | {"attention.sliding_window": 128},
        **_sizes(24, 2880, 64, 8, 64, 2880, vocab_size=201088, context=131072),
        rope_base=15e4,
        norm_epsilon=1e-5,
    ),
    "deepseek-v4-flash": DEEPSEEK4,
}

# Rows are multiples of 256 long, so the K types apply. Sizes that are equal in most models differ
# here, so code that confuses two of them fails.
_TINY = _sizes(4, 256, 8, 2, 64, 768, vocab_size=tiny_vocabulary.SIZE, context=2048)
_TINY |= {"rope_base": 1e4, "norm_epsilon": 1e-5}
_EXPERTS = Experts(count=7, top_k=3, ffn_size=256)
_LLAMA = Layout(architecture="llama", **_TINY)
_QWEN35 = Qwen35(
    architecture="qwen35",
    recurrent=all_but_every(3, 6),
    key_heads=2,
    value_heads=6,
    rotary_dim=16,
    rope_sections=(3, 3, 2),
    **_TINY | _sizes(6, 256, 8, 2, 64, 512),
)
_SIGMOID = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 1.5}
_LFM2 = Lfm2(architecture="lfm2", recurrent=all_but_every(3, 4), lm_head=False, **_TINY)
TINY_GEMMA4 = replace(
    _gemma4(6, 256, 8, 2, 128, 512, window=Window(24, 4, 64), sliding=all_but_every(3, 6)),
    settings={"final_logit_softcapping": 8.0},
    **{key: _TINY[key] for key in ("vocab_size", "context", "norm_epsilon")},
)
TINY_DEEPSEEK4 = DeepSeek4(
    architecture="deepseek4",
    experts=_EXPERTS,
    compress_ratios=(0, 4, 128, 4),
    hash_layers=1,
    sliding_window=24,
    rotary_dim=16,
    q_lora_rank=96,
    o_groups=2,
    o_lora_rank=160,
    index_n_heads=12,
    index_head_dim=64,
    index_topk=12,
    swiglu_limit=2.0,
    settings=_yarn(128),
    **_TINY | _sizes(4, 256, 4, 1, 128, _EXPERTS.ffn_size),
)

TARGETS = PUBLISHED | {
    "tiny-llama": replace(_LLAMA, heads=12, kv_heads=4, ffn_size=512),
    "tiny-mixtral": replace(_LLAMA, ffn_size=512, experts=Experts(count=4, top_k=2, ffn_size=512)),
    "tiny-smollm3": replace(_LLAMA, architecture="smollm3", layers=5, lm_head=False),
    "tiny-mistral3": replace(
        _LLAMA,
        architecture="mistral3",
        settings=_yarn(16, 128.0)
        | {"rope.scaling.yarn_log_multiplier": 1.0, "attention.temperature_scale": 0.1},
    ),
    "tiny-phi3": Phi3(
        architecture="phi3",
        long_factors=tuple(1.1**pair for pair in range(36)),
        short_factors=tuple(1.01**pair for pair in range(36)),
        settings={
            "attention.sliding_window": 24,
            "rope.dimension_count": 72,
            "rope.scaling.original_context_length": 128,
            "rope.scaling.attn_factor": 1.2,
        },
        **_TINY | _sizes(4, 256, 8, 2, 96, 768),
    ),
    "tiny-qwen2": replace(_LLAMA, architecture="qwen2", lm_head=False, biases=QKV),
    "tiny-qwen3": replace(_LLAMA, architecture="qwen3", qk_norm=True, kv_heads=4, rope_base=1e6),
    "tiny-qwen3moe": replace(_LLAMA, architecture="qwen3moe", qk_norm=True, experts=_EXPERTS),
    "tiny-qwen3vl": replace(
        _LLAMA,
        architecture="qwen3vl",
        qk_norm=True,
        settings={"rope.dimension_sections": [12, 10, 10, 0]},
    ),
    "tiny-qwen3next": replace(
        Qwen3Next(**vars(with_layers(_QWEN35, 4))),
        architecture="qwen3next",
        state_size=32,
        value_heads=8,
        experts=_EXPERTS,
    ),
    "tiny-qwen35": _QWEN35,
    "tiny-qwen35moe": replace(
        with_layers(_QWEN35, 4),
        architecture="qwen35moe",
        value_heads=4,
        state_size=64,
        lm_head=False,
        experts=_EXPERTS,
    ),
    "tiny-gemma3": Gemma3(
        architecture="gemma3",
        lm_head=False,
        settings=_gemma3_keys(24, 48) | {"attention.sliding_window_pattern": 3},
        **dict(_TINY, rope_base=1e6),
    ),
    "tiny-gemma4": TINY_GEMMA4,
    # Like the 26B's, its experts' rows are not whole K blocks.
    "tiny-gemma4-moe": replace(
        with_layers(TINY_GEMMA4, 4), experts=replace(_EXPERTS, ffn_size=192)
    ),
    "tiny-gemma4-e2b": replace(
        TINY_GEMMA4,
        window=Window(24, 2, 64),
        k_eq_v=False,
        shared_kv_layers=3,
        double_wide_mlp=True,
        per_layer_size=128,
    ),
    # Like the 20B's, its experts' rows are not a multiple of 128.
    "tiny-gpt-oss": GptOss(
        architecture="gpt-oss",
        experts=replace(_EXPERTS, ffn_size=192),
        settings=_yarn(128) | {"attention.sliding_window": 24},
        **_TINY,
    ),
    "tiny-glm4moe": Glm4Moe(
        architecture="glm4moe",
        experts=_EXPERTS,
        biases=QKV,
        rotary_dim=32,
        settings=_SIGMOID,
        **_TINY,
    ),
    "tiny-lfm2": _LFM2,
    "tiny-lfm2moe": replace(
        _LFM2, architecture="lfm2moe", experts=_EXPERTS, dense_layers=1, settings=_SIGMOID
    ),
    "tiny-deepseek4": TINY_DEEPSEEK4,
}
