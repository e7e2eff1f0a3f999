"""Reads a transformers checkpoint into GGUF's keys and tensor names."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from draftline.errors import FormatError, UnsupportedError
from draftline.files import hf_dflash, hf_speculators
from draftline.files.config import Config
from draftline.files.hf_rope import read_rope
from draftline.files.layout import D2T, QKV, Layout
from draftline.files.safetensors import StoredTensor, read_checkpoint

_TARGETS = ("llama", "qwen2", "qwen3")
_NEUTRAL = {
    "hidden_act": "silu",
    "partial_rotary_factor": 1,
    "quantization_config": None,
    "rope_interleaved": False,
    "dual_chunk_attention_config": None,
}
# Checkpoint names by GGUF name, less the "model." that a target's have in front.
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
    "fc": "fc",
    "enc.output_norm": "hidden_norm",
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "markov_gate": "markov_head.gate_proj",
    "markov_joint": "markov_head.joint_proj",
    "conf_proj": "confidence_head.proj",
    "domino_down": "embed_proj.0",
    "domino_up": "embed_proj.2",
}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
}
# Parameters that are not a module's weight or bias.
_PARAMETERS = {
    "domino_gru_input.weight": "prefix_gru.weight_ih_l0",
    "domino_gru_state.weight": "prefix_gru.weight_hh_l0",
}
_LAYER_PARAMETERS = {
    "attn_conv_base": "attention_conv.base_kernel",
    "ffn_conv_base": "mlp_conv.base_kernel",
}


@dataclass(frozen=True)
class Checkpoint:
    layout: Layout
    metadata: dict[str, Any]  # all but the tokenizer and the file type
    tensors: dict[str, StoredTensor]  # by GGUF name, with rows in the checkpoint's order


def read_model(folder: Path) -> Checkpoint:
    config = hf_speculators.flatten(Config.read(folder / "config.json"))
    architecture = architecture_of(config)
    stored = {
        _plain_name(name): tensor
        for name, tensor in read_checkpoint(folder).items()
        if not name.endswith("rotary_emb.inv_freq")  # a cache that old versions saved
    }
    layout = _sizes(config, architecture)
    if layout.layers > len(stored):
        raise config.fault("num_hidden_layers", f"is {layout.layers}, more than the weights hold")
    rope = read_rope(config, layout.head_size, layout.context)
    layout = replace(layout, rope_base=rope.base)
    sliding = _sliding_layers(config, layout.layers)

    if architecture == "dflash":
        embedding, head = "embed_tokens.weight" in stored, "lm_head.weight" in stored
        layout = replace(layout, embedding=embedding, head=head)
        layout = hf_dflash.drafter_layout(config, layout)
        metadata = hf_dflash.drafter_metadata(config, layout, sliding)
    else:
        if any(sliding):
            raise UnsupportedError(
                f"{config.source}: a target with sliding-window layers "
                "(use_sliding_window, layer_types) is not supported"
            )
        if config.get("tie_word_embeddings", bool, False):
            _drop_copied_head(stored)
            layout = replace(layout, head="lm_head.weight" in stored)
        metadata = {}

    token_ids = _take_token_ids(folder, layout, stored) if architecture == "dflash" else {}
    tensors = _match_tensors(folder, layout, stored) | token_ids
    if rope.divisors is not None:
        tensors["rope_freqs.weight"] = StoredTensor("F32", rope.divisors.astype(np.float32))
    return Checkpoint(layout, layout.metadata() | layout.prefixed(rope.keys) | metadata, tensors)


def architecture_of(config: Config) -> str:
    """The GGUF architecture for a config.json, if it is one that can be converted."""
    config = hf_speculators.flatten(config)
    config.require_neutral(_NEUTRAL)
    if hf_dflash.is_drafter(config):
        hf_dflash.require_supported(config)
        config.require_neutral({"model_type": "qwen3"})
        return "dflash"
    if (model_type := config.get("model_type", str)) not in _TARGETS:
        raise config.unsupported("model_type", f"choose from {', '.join(_TARGETS)}")
    return model_type


def _sizes(config: Config, architecture: str) -> Layout:
    """Absent keys take the defaults of transformers' classes, where those do not name a model."""
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    head_size = 128 if architecture in ("qwen3", "dflash") else width // heads
    biases: tuple[str, ...] = ()
    if architecture == "qwen2":
        biases = QKV
    elif config.get("attention_bias", bool, False):
        biases = (*QKV, "attn_output")
    if architecture == "llama" and config.get("mlp_bias", bool, False):
        biases += ("ffn_gate", "ffn_up", "ffn_down")
    layout = Layout(
        architecture=architecture,
        layers=config.count("num_hidden_layers"),
        width=width,
        heads=heads,
        kv_heads=config.count("num_key_value_heads", heads),
        head_size=config.count("head_dim", head_size),
        ffn_width=config.count("intermediate_size"),
        vocabulary=config.count("vocab_size"),
        context=config.count("max_position_embeddings", 2048 if architecture == "llama" else 32768),
        rope_base=10000.0,
        norm_epsilon=config.positive("rms_norm_eps", 1e-6),
        biases=biases,
    )
    if heads % layout.kv_heads:
        raise config.fault("num_key_value_heads", f"must divide the {heads} attention heads")
    if layout.head_size % 2:
        raise config.fault("head_dim", f"must be even, got {layout.head_size}")
    return layout


def _sliding_layers(config: Config, layers: int) -> list[bool]:
    if "layer_types" not in config:
        sliding = config.get("use_sliding_window", bool, False)
        first = config.get("max_window_layers", int, 28)
        return [sliding and layer >= first for layer in range(layers)]
    types = config.items("layer_types", str)
    if len(types) != layers:
        raise config.fault("layer_types", f"has {len(types)} entries for {layers} layers")
    if not set(types) <= {"full_attention", "sliding_attention"}:
        raise config.unsupported("layer_types")
    return [type == "sliding_attention" for type in types]


def _drop_copied_head(stored: dict[str, StoredTensor]) -> None:
    """Some tied checkpoints store the table twice. A head that differs from it is a real one."""
    head, embedding = stored.get("lm_head.weight"), stored.get("embed_tokens.weight")
    if head and embedding and np.array_equal(head.raw, embedding.raw):
        del stored["lm_head.weight"]


def _take_token_ids(
    folder: Path, layout: Layout, stored: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """A reduced vocabulary's table. A checkpoint holds each id less its index, and GGUF the id."""
    stored.pop("t2d", None)  # the same set as a mask, for training
    offsets = stored.pop(D2T, None)
    size = layout.draft_vocabulary
    if size is None:
        if offsets is not None and (offsets.raw.any() or offsets.shape != (layout.vocabulary,)):
            raise FormatError(f"{folder}: there is a tensor d2t, but no smaller draft_vocab_size")
        return {}
    if offsets is None or offsets.shape != (size,) or offsets.type not in ("I32", "I64"):
        raise FormatError(f"{folder}: draft_vocab_size calls for a tensor d2t of {size} integers")
    ids = offsets.raw + np.arange(size, dtype="<i8")
    if ids.min() < 0 or ids.max() >= layout.vocabulary or len(np.unique(ids)) < size:
        raise FormatError(f"{folder}: d2t must map to distinct tokens below {layout.vocabulary}")
    return {D2T: StoredTensor("I64", ids)}


def _match_tensors(
    folder: Path, layout: Layout, stored: dict[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """Pairs the tensors that the layout needs, one to one, with those that are stored."""
    shapes = layout.shapes()
    sources = {name: _checkpoint_name(name) for name in shapes}
    if extra := sorted(stored.keys() - sources.values()):
        others = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
        raise UnsupportedError(
            f"{folder}: {layout.architecture} has no place for tensor {extra[0]}{others}"
        )
    for name, source in sources.items():
        if source not in stored:
            raise FormatError(f"{folder}: tensor {source} is missing")
        if stored[source].shape != shapes[name]:
            raise FormatError(
                f"{folder}: tensor {source} has shape {list(stored[source].shape)}, "
                f"but config.json implies {list(shapes[name])}"
            )
    return {name: stored[source] for name, source in sources.items()}


def _plain_name(name: str) -> str:
    """One spelling for what checkpoints spell in two ways."""
    name = name.removeprefix("model.")
    return f"{name}.weight" if name.endswith("_codebook") else name


def _checkpoint_name(name: str) -> str:
    if name in _PARAMETERS:
        return _PARAMETERS[name]
    module, _, suffix = name.rpartition(".")
    if suffix in _LAYER_PARAMETERS:
        return f"layers.{module.removeprefix('blk.')}.{_LAYER_PARAMETERS[suffix]}"
    if module in _MODULES:
        return f"{_MODULES[module]}.{suffix}"
    _, layer, role = module.split(".")
    return f"layers.{layer}.{_LAYER_MODULES[role]}.{suffix}"
