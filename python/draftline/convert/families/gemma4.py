"""Gemma 4: windowed and global layers, each with norms on both sides of its two halves."""

from dataclasses import dataclass, replace
from itertools import cycle, islice
from math import sqrt
from typing import Any, ClassVar

from draftline.convert.config import Config
from draftline.convert.families import common
from draftline.convert.families.common import TINY_EXPERTS, all_but_every
from draftline.convert.hf_weights import NAMES
from draftline.convert.layout import MAX_LAYERS, Experts, Layout, Shapes

_ACTIVATION = "gelu_pytorch_tanh"
_KV = ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight")
_DEFAULTS = {
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1e6,
        },
    },
}


@dataclass(frozen=True, kw_only=True)
class Window:
    """The attention of the windowed layers. The layout's own sizes are the global layers'."""

    size: int
    kv_heads: int
    head_size: int
    rope_base: float = 1e4


@dataclass(frozen=True, kw_only=True)
class Gemma4(Layout):
    names: ClassVar[dict[str, str]] = NAMES | {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
        "layer_output_scale.weight": "layer_scalar",
        "ffn_gate_inp": "router.proj",
        "ffn_gate_inp.scale": "router.scale",
        "ffn_gate_up_exps": "experts.gate_up_proj",
        "ffn_down_exps": "experts.down_proj",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        "post_ffw_norm_1": "post_feedforward_layernorm_1",
        "post_ffw_norm_2": "post_feedforward_layernorm_2",
        "per_layer_token_embd": "embed_tokens_per_layer",
        "per_layer_model_proj": "per_layer_model_projection",
        "per_layer_proj_norm": "per_layer_projection_norm",
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
    }

    window: Window
    sliding: list[bool]  # for each layer
    keys_as_values: bool = False  # in the global layers
    shared_layers: int = 0  # how many, at the end, read the cache of an earlier layer
    double_wide: bool = False  # whether those have twice the FFN
    layer_input_width: int = 0  # of the embedding that each layer has to itself

    def with_layers(self, layers: int) -> "Gemma4":
        """The layers that own a cache still end with a global one, as do all layers."""
        period = self.sliding.index(False) + 1
        owners = max(1, layers * (self.layers - self.shared_layers) // self.layers // period)
        shared = max(0, layers - owners * period) if self.shared_layers else 0
        sliding = [*islice(cycle(self.sliding), layers - 1), False]
        return replace(self, layers=layers, sliding=sliding, shared_layers=shared)

    def backbone(self, layers: int) -> "Gemma4":
        """A drafter's stack of this model's global layers."""
        return replace(
            self,
            architecture="dflash",
            layers=layers,
            sliding=[False] * layers,
            settings={
                "embedding_scale": sqrt(self.width),
                "attention.scale": 1.0,
                "hidden_activation": _ACTIVATION,
            },
        )

    def keys(self) -> dict[str, Any]:
        keys, window = super().keys(), self.window
        if self.architecture == "dflash":
            return keys
        if window.kv_heads != self.kv_heads:
            heads = [window.kv_heads if sliding else self.kv_heads for sliding in self.sliding]
            keys["attention.head_count_kv"] = heads
        if self.double_wide:
            keys["feed_forward_length"] = [self._ffn_width(layer) for layer in range(self.layers)]
        return keys | {
            "attention.sliding_window": window.size,
            "attention.sliding_window_pattern": self.sliding,
            "attention.shared_kv_layers": self.shared_layers,
            "attention.key_length_swa": window.head_size,
            "attention.value_length_swa": window.head_size,
            "rope.dimension_count_swa": window.head_size,
            "rope.freq_base_swa": float(window.rope_base),
            "embedding_length_per_layer_input": self.layer_input_width,
        }

    def shapes(self) -> Shapes:
        shapes = super().shapes()
        if self.layer_input_width:
            all_layers = self.layers * self.layer_input_width
            shapes["per_layer_token_embd.weight"] = (self.vocabulary, all_layers)
            shapes["per_layer_model_proj.weight"] = (all_layers, self.width)
            shapes["per_layer_proj_norm.weight"] = (self.layer_input_width,)
        return shapes

    def layer_shapes(self, layer: int) -> Shapes:
        kind: Window | Layout = self.window if self.sliding[layer] else self
        shapes = self.attention_shapes(kind.kv_heads, kind.head_size)
        shapes |= self.head_norm_shapes(kind.head_size) | self.mlp_shapes(self._ffn_width(layer))
        if self._shares(layer):
            shapes = {name: shape for name, shape in shapes.items() if name not in _KV}
        elif self.keys_as_values and not self.sliding[layer]:
            del shapes["attn_v.weight"]
        norms = ["attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"]
        if experts := self.experts:
            norms += ["pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"]
            shapes |= {
                "ffn_gate_inp.weight": (experts.count, self.width),
                "ffn_gate_inp.scale": (self.width,),
                "ffn_gate_up_exps.weight": (experts.count, 2 * experts.width, self.width),
                "ffn_down_exps.weight": (experts.count, self.width, experts.width),
                "ffn_down_exps.scale": (experts.count,),
            }
        if self.layer_input_width:
            norms.append("post_norm")
            shapes["inp_gate.weight"] = (self.layer_input_width, self.width)
            shapes["proj.weight"] = (self.width, self.layer_input_width)
        shapes |= {f"{norm}.weight": (self.width,) for norm in norms}
        return shapes | {"layer_output_scale.weight": (1,)}

    def unused(self) -> list[str]:
        sharing = filter(self._shares, range(self.layers))
        return [f"blk.{layer}.{name}" for layer in sharing for name in _KV]

    def gains(self) -> dict[str, float]:
        """The pass scales embeddings up and the router's input down, and scores not at all."""
        return {
            "token_embd": 1,
            "per_layer_token_embd": sqrt(self.layers),
            "attn_q_norm": 2 / sqrt(self.head_size),
            "ffn_gate_inp.scale": sqrt(self.width),
            "post_attention_norm": 0.4 * self.quietness(),
            "post_ffw_norm": 0.4,
            "post_norm": 0.4,
        }

    def _shares(self, layer: int) -> bool:
        return layer >= self.layers - self.shared_layers

    def _ffn_width(self, layer: int) -> int:
        return self.ffn_width * (2 if self.double_wide and self._shares(layer) else 1)


def read_backbone(config: Config) -> Gemma4:
    """A drafter's config is a copy of its target's, with a few changes."""
    layers = config.count("num_hidden_layers", most=MAX_LAYERS)
    config.require_neutral({"enable_moe_block": False, "hidden_size_per_layer_input": 0})
    values = {"layer_types": ["full_attention"] * layers} | config.values
    # These two still speak of the target's layers.
    values["num_kv_shared_layers"] = 0
    if listed := config.section("per_layer_config").values:
        values["per_layer_config"] = dict.fromkeys(map(str, range(layers)), listed[min(listed)])
    stack = _read(Config(values, config.source), hidden_size_per_layer_input=0)
    if any(stack.sliding):
        raise config.unsupported("layer_types", "a Gemma 4 drafter's layers must all be global")
    return stack.backbone(layers)


def _read(config: Config, **defaults: int) -> Gemma4:
    config = config.with_defaults(_DEFAULTS | defaults)
    config.require_neutral({"hidden_activation": _ACTIVATION, "attention_bias": False})
    if config.get("use_bidirectional_attention", str, "vision") != "vision":
        raise config.unsupported("use_bidirectional_attention")
    sizes = common.read_sizes(config)
    layers = sizes["layers"]
    sliding = common.marked_layers(config, "sliding_attention", all_but_every(6, layers))
    sliding[-1] = False  # as transformers insists

    window = Window(
        size=config.count("sliding_window", 512),
        kv_heads=sizes["kv_heads"],
        head_size=sizes["head_size"],
        rope_base=_rope(config, "sliding_attention", ["default"])[0] if any(sliding) else 1e4,
    )
    sizes["kv_heads"], sizes["head_size"] = _global_heads(config, sliding, window)
    sizes["rope_base"], share = _rope(config, "full_attention", ["default", "proportional"])

    layer_input_width = config.natural("hidden_size_per_layer_input", 256)
    if layer_input_width:
        config.require_neutral({"vocab_size_per_layer_input": sizes["vocabulary"]})
    cap = "final_logit_softcapping"
    sparse = config.get("enable_moe_block", bool, False)
    return Gemma4(
        architecture="gemma4",
        window=window,
        sliding=sliding,
        keys_as_values=config.get("attention_k_eq_v", bool, False),
        shared_layers=_shared_layers(config, sliding),
        double_wide=config.get("use_double_wide_mlp", bool, False),
        layer_input_width=layer_input_width,
        experts=common.read_experts(config, used="top_k_experts") if sparse else None,
        rope_divisors=_divisors(sizes["head_size"], share),
        settings={cap: config.positive(cap)} if config.get(cap, float, 0.0) else {},
        **sizes,
    )


def _global_heads(config: Config, sliding: list[bool], window: Window) -> tuple[int, int]:
    """Their number and size, which newer configs give layer by layer."""
    heads = config.count("num_attention_heads")
    if "per_layer_config" not in config:
        kv_heads = window.kv_heads
        if config.get("attention_k_eq_v", bool, False):
            kv_heads = common.read_kv_heads(config, "num_global_key_value_heads", kv_heads, heads)
        return kv_heads, common.read_head_size(config, "global_head_dim", 512)

    listed = config.section("per_layer_config")
    entries = {key.lstrip("0") or "0": listed.section(key) for key in listed.values}
    last = entries.get(str(len(sliding) - 1), Config({}, config.source))
    last.require_known({"head_dim", "num_key_value_heads"})
    kv_heads = common.read_kv_heads(last, "num_key_value_heads", window.kv_heads, heads)
    head_size = common.read_head_size(last, "head_dim", window.head_size)
    expected = {str(layer): last.values for layer, slides in enumerate(sliding) if not slides}
    if entries and {key: entry.values for key, entry in entries.items()} != expected:
        raise config.unsupported("per_layer_config", "it must set all global layers alike")
    return kv_heads, head_size


def _rope(config: Config, kind: str, types: list[str]) -> tuple[float, float]:
    """The base, and the share of the pairs that turn, in one kind of layer."""
    rope = config.section("rope_parameters")
    rope = rope.section(kind) if kind in rope else rope
    rope.require_known({"rope_type", "rope_theta", "partial_rotary_factor"})
    if (type := rope.get("rope_type", str, "default")) not in types:
        raise rope.unsupported("rope_type", f"choose from {', '.join(types)}")
    share = rope.positive("partial_rotary_factor", 1.0)
    if share > 1 or (share < 1 and type == "default"):
        raise rope.unsupported("partial_rotary_factor")
    return rope.positive("rope_theta"), share


def _divisors(head_size: int, share: float) -> tuple[float, ...]:
    """GGUF stops a pair from turning by dividing its frequency by 1e30."""
    turning = int(share * head_size // 2)
    return (1.0,) * turning + (1e30,) * (head_size // 2 - turning)


def _shared_layers(config: Config, sliding: list[bool]) -> int:
    shared = config.natural("num_kv_shared_layers", 0, most=len(sliding) - 1)
    if set(sliding[: len(sliding) - shared]) != set(sliding):
        raise config.fault("num_kv_shared_layers", "leaves one kind of layer without a cache")
    return shared


READERS = {
    "gemma4": _read,
    "gemma4_unified": lambda config: _read(
        config, hidden_size_per_layer_input=0, sliding_window=1024, max_position_embeddings=262144
    ),
}

_31B = Gemma4(
    architecture="gemma4",
    layers=60,
    width=5376,
    heads=32,
    kv_heads=4,
    head_size=512,
    ffn_width=21504,
    vocabulary=262144,
    context=262144,
    rope_base=1e6,
    norm_epsilon=1e-6,
    head=False,
    rope_divisors=_divisors(512, 0.25),
    settings={"final_logit_softcapping": 30.0},
    window=Window(size=1024, kv_heads=16, head_size=256),
    sliding=all_but_every(6, 60),
    keys_as_values=True,
)
_E4B = replace(
    _31B.with_layers(42),
    width=2560,
    heads=8,
    kv_heads=2,
    ffn_width=10240,
    context=131072,
    window=Window(size=512, kv_heads=2, head_size=256),
    keys_as_values=False,
    shared_layers=18,
    layer_input_width=256,
)
_TINY = Gemma4(
    architecture="gemma4",
    head=False,
    rope_divisors=_divisors(128, 0.25),
    settings={"final_logit_softcapping": 8.0},
    window=Window(size=24, kv_heads=4, head_size=64),
    sliding=all_but_every(3, 6),
    keys_as_values=True,
    **common.tiny(layers=6, head_size=128, ffn_width=512, rope_base=1e6),
)

SHAPES = {
    "gemma4-e2b": replace(
        _E4B,
        layers=35,
        width=1536,
        kv_heads=1,
        ffn_width=6144,
        window=Window(size=512, kv_heads=1, head_size=256),
        sliding=all_but_every(5, 35),
        shared_layers=20,
        double_wide=True,
    ),
    "gemma4-e4b": _E4B,
    "gemma4-26b-a4b": replace(
        _31B.with_layers(30),
        width=2816,
        heads=16,
        kv_heads=2,
        ffn_width=2112,
        window=Window(size=1024, kv_heads=8, head_size=256),
        experts=Experts(count=128, used=8, width=704),
    ),
    "gemma4-31b": _31B,
    "tiny-gemma4": _TINY,
    # Like the 26B's, its experts' rows are not whole K blocks.
    "tiny-gemma4-moe": replace(_TINY.with_layers(4), experts=replace(TINY_EXPERTS, width=192)),
    "tiny-gemma4-e2b": replace(
        _TINY,
        window=Window(size=24, kv_heads=2, head_size=64),
        keys_as_values=False,
        shared_layers=3,
        double_wide=True,
        layer_input_width=128,
    ),
}
