"""Finds each GGUF tensor among a checkpoint's, and checks that none is left over."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from draftline.convert.safetensors import StoredTensor, read_checkpoint
from draftline.errors import FormatError, UnsupportedError

Shape = tuple[int, ...]

# Checkpoint names by GGUF name, less "layers.N." and "blk.N.". An entry is a module, whose weight
# and bias keep their suffixes, or one whole parameter.
NAMES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "output": "lm_head",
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
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj",
    "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_down_exps": "mlp.experts.down_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "fc": "fc",
    "enc.output_norm": "hidden_norm",
    "attn_conv_base": "attention_conv.base_kernel",
    "attn_conv_proj": "attention_conv.kernel_projection",
    "ffn_conv_base": "mlp_conv.base_kernel",
    "ffn_conv_proj": "mlp_conv.kernel_projection",
    "selector_hidden": "candidate_selector.hidden_projection",
    "selector_predecessor": "candidate_selector.predecessor_codebook",
    "selector_successor": "candidate_selector.successor_codebook",
    "markov_w1": "markov_head.markov_w1",
    "markov_w2": "markov_head.markov_w2",
    "markov_gate": "markov_head.gate_proj",
    "markov_joint": "markov_head.joint_proj",
    "conf_proj": "confidence_head.proj",
    "domino_gru_input.weight": "prefix_gru.weight_ih_l0",
    "domino_gru_state.weight": "prefix_gru.weight_hh_l0",
    "domino_down": "embed_proj.0",
    "domino_up": "embed_proj.2",
}

# One spelling for what checkpoints spell in several ways.
_SPELLINGS = {
    r"^(model\.|language_model\.)+": "",
    r"_codebook$": "_codebook.weight",
    r"^confidence_proj\.": "confidence_head.proj.",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.weight$": ".gate_proj.weight",
    r"\.w2\.weight$": ".down_proj.weight",
    r"\.w3\.weight$": ".up_proj.weight",
    r"(\.experts\.[a-z_]+_proj)$": r"\1.weight",
}
# What text does not pass through: towers for images and sound, and a multi-token prediction block.
_UNUSED = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|mtp)\..*"
    r"|.*rotary_emb\.inv_freq"  # a cache that old versions saved
)


@dataclass(frozen=True)
class Source:
    """How a GGUF tensor is made: from stored parts, one after another, each changed alike."""

    shape: Shape
    parts: tuple[StoredTensor, ...]
    rows: NDArray[np.intp] | None = None  # the part's row for each row of the file
    columns: NDArray[np.intp] | None = None
    change: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None

    @classmethod
    def of(cls, stored: StoredTensor) -> "Source":
        return cls(stored.shape, (stored,))

    @property
    def type(self) -> str:
        return self.parts[0].type


class Weights:
    """The tensors of a checkpoint that have not found their place yet."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stored: dict[str, StoredTensor] = {}
        for name, tensor in read_checkpoint(folder, skip=_UNUSED.fullmatch).items():
            for pattern, replacement in _SPELLINGS.items():
                name = re.sub(pattern, replacement, name)
            if name in self.stored:
                raise FormatError(f"{folder}: tensor {name} is stored under two names")
            self.stored[name] = tensor

    def take(self, name: str, shape: Shape) -> StoredTensor:
        if name not in self.stored:
            raise FormatError(f"{self.folder}: tensor {name} is missing")
        tensor = self.stored.pop(name)
        if tensor.shape != shape:
            raise FormatError(
                f"{self.folder}: tensor {name} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def take_experts(self, name: str, shape: Shape) -> tuple[StoredTensor, ...]:
        """Each expert's matrix, for a name such as "experts.up_proj.weight".

        They are stored one by one or stacked, and in a stack the gate's rows may precede the up's.
        """
        module, _, projection = name.partition("experts.")
        gate, up, fused = (
            f"{module}experts.{part}_proj.weight" for part in ("gate", "up", "gate_up")
        )
        count, rows, columns = shape
        if name == gate and fused in self.stored and not self.stored.keys() & {gate, up}:
            both = self.take(fused, (count, 2 * rows, columns))
            self.stored[gate] = StoredTensor(both.type, both.raw[:, :rows])
            self.stored[up] = StoredTensor(both.type, both.raw[:, rows:])
        if name in self.stored or name == fused:
            stack = self.take(name, shape)
            return tuple(StoredTensor(stack.type, matrix) for matrix in stack.raw)
        return tuple(
            self.take(f"{module}experts.{expert}.{projection}", (rows, columns))
            for expert in range(count)
        )

    def require_all_taken(self, architecture: str) -> None:
        if extra := sorted(self.stored):
            others = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            raise UnsupportedError(
                f"{self.folder}: {architecture} has no place for tensor {extra[0]}{others}"
            )


def role_of(name: str) -> str:
    """A GGUF name less its layer and ".weight", such as "attn_q" or "attn_q.bias"."""
    return re.sub(r"^blk\.\d+\.", "", name).removesuffix(".weight")


def checkpoint_name(name: str, names: Mapping[str, str]) -> str:
    prefix = ""
    if name.startswith("blk."):
        _, layer, name = name.split(".", 2)
        prefix = f"layers.{layer}."
    if name in names:
        return prefix + names[name]
    module, _, suffix = name.rpartition(".")
    return f"{prefix}{names[module]}.{suffix}"
