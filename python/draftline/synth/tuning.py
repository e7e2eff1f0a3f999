"""What a random model needs for each architecture: weight scales, other depths, and type mixes."""

from dataclasses import replace
from itertools import chain, cycle, islice
from math import sqrt
from typing import Any, TypeVar

from draftline.convert import recipes
from draftline.convert.drafter import DrafterLayout, backbone_of
from draftline.convert.families.deepseek4 import DeepSeek4
from draftline.convert.families.gemma3 import Gemma3
from draftline.convert.families.gemma4 import Gemma4
from draftline.convert.families.gpt_oss import GptOss
from draftline.convert.families.lfm2 import Lfm2
from draftline.convert.families.qwen35 import Qwen35
from draftline.convert.layout import Layout, role_of

L = TypeVar("L", bound=Layout)

LOGIT_STD = 2.0


def gain(layout: Layout, name: str, columns: int) -> float:
    """The ratio of a weight's output to its input, in standard deviations.

    With unit gains, attention adds nearly the same average to every position, and greedy decoding
    soon repeats one token. Large queries and embeddings, and a small attention output, prevent it.
    """
    gains = {"attn_q": 2, "attn_output": 0.5, "output": LOGIT_STD}
    gains |= dict.fromkeys(("token_embd", "markov_w1", "selector_predecessor"), sqrt(columns))
    gains |= dict.fromkeys(("attn_conv_proj", "ffn_conv_proj"), 0.2)
    # A larger bias in a router sends all rows to the same experts.
    gains |= dict.fromkeys(("exp_probs_b.bias", "ffn_gate_inp.bias"), 0.05)
    # Over many layers, attention makes the rows so alike that they would all share experts.
    damping = min(1, 6 / layout.layers)
    match layout:
        case Qwen35():
            gains["ssm_a"] = -0.1  # the recurrent state then spans about a dozen tokens
        case Gemma3():  # scales embeddings up
            gains |= {"token_embd": 1, "post_attention_norm": 0.4 * damping, "post_ffw_norm": 0.4}
        case Gemma4():  # scales embeddings up and the router's input down, and has no 1/sqrt(d)
            gains |= {"token_embd": 1, "per_layer_token_embd": sqrt(layout.layers)}
            gains["attn_q_norm"] = 2 / sqrt(layout.head_size)
            gains["ffn_gate_inp.scale"] = sqrt(layout.hidden_size)
            gains |= {"post_attention_norm": 0.4 * damping, "post_ffw_norm": 0.4, "post_norm": 0.4}
        case DeepSeek4():
            gains |= {"attn_kv_a_norm": 2, "attn_output_b": 0.25 * damping}
            gains |= {"attn_compressor_ape": 10, "indexer_compressor_ape": 10}
        case _ if layout.experts:
            gains["attn_output"] = 0.5 * damping
    return gains.get(role_of(name), 1.0)


def with_layers(layout: L, layers: int) -> L:
    """The same target at another depth, with its pattern of layer types continued."""
    pattern: dict[str, Any] = {}
    if isinstance(layout, Qwen35 | Lfm2):
        pattern["recurrent"] = list(islice(cycle(layout.recurrent), layers))
    elif isinstance(layout, Gemma4):  # the model, and the layers that own a KV cache, end global
        period, owners = layout.sliding.index(False) + 1, layout.layers - layout.shared_kv_layers
        owners = period * max(1, layers * owners // layout.layers // period)
        pattern["shared_kv_layers"] = max(0, layers - owners) if layout.shared_kv_layers else 0
        pattern["sliding"] = [*islice(cycle(layout.sliding), layers - 1), False]
    elif isinstance(layout, DeepSeek4):
        ratios = layout.compress_ratios
        pattern["compress_ratios"] = tuple(islice(chain(ratios[:2], cycle(ratios[2:4])), layers))
    return replace(layout, layers=layers, **pattern)


def tensor_types(layout: Layout | DrafterLayout, quant: str) -> dict[str, str]:
    """For DeepSeek-V4 and gpt-oss, IQ2_XXS and MXFP4 are only the routed experts' types."""
    types = recipes.tensor_types(quant, layout.shapes())
    backbone = backbone_of(layout)
    if not isinstance(backbone, DeepSeek4 | GptOss) or quant not in ("IQ2_XXS", "MXFP4"):
        return types
    in_f16: tuple[str, ...] = ()
    if isinstance(backbone, DeepSeek4):  # as in ds4's files
        in_f16 = ("token_embd", "hc_", "output_hc", "attn_compressor", "indexer", "markov")
    for name, shape in layout.shapes().items():
        if (role := role_of(name)).endswith("_exps"):
            types[name] = "Q2_K" if (role, quant) == ("ffn_down_exps", "IQ2_XXS") else quant
        elif recipes.is_matrix(name, shape):
            types[name] = "F16" if role.startswith(in_f16) else "Q8_0"
    return types
