"""Finds each GGUF tensor among a checkpoint's tensors, and checks that none is left over."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline.convert.layout import Shape, role_of
from draftline.convert.safetensors import StoredTensor, read_tensors
from draftline.errors import FormatError, UnsupportedError

# By GGUF role, the modules or parameters that may hold it in a checkpoint, less "layers.N.".
Names = Mapping[str, Sequence[str]]

# What gguf.TensorNameMap lacks: a few bare parameters, and the tensors of drafters.
_MORE_NAMES = {
    "output": "lm_head",  # also where llama.cpp expects it to be tied
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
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
    "domino_gru_input": "prefix_gru.weight_ih_l0",
    "domino_gru_state": "prefix_gru.weight_hh_l0",
    "domino_down": "embed_proj.0",
    "domino_up": "embed_proj.2",
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
    "nextn.pre_projection": "pre_projection",
    "nextn.post_projection": "post_projection",
}
# Rewrites that give one spelling to what checkpoints spell in several ways.
_SPELLINGS = {r"^(model\.|language_model\.)+": "", r"^confidence_proj\.": "confidence_head.proj."}
# Vision and audio towers, the centroids of Gemma's assistant, and RoPE's stored frequencies.
_UNUSED = re.compile(
    r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|masked_embedding)\..*"
    r"|(model\.)?multi_modal_projector\..*|.*rotary_emb\.inv_freq"
)
_MTP = re.compile(r"^(model\.)?mtp\.(layers\.0\.)?")
_WITH_UNIT_AXIS = ("ssm_conv1d", "shortconv.conv", "ffn_gate_inp_shexp")  # as [..., 1, columns]


def standard_names(architecture: str) -> Names:
    """The checkpoint names that llama.cpp's converter accepts for this architecture."""
    ids = {name: id for id, name in gguf.MODEL_ARCH_NAMES.items()}
    known = gguf.get_tensor_name_map(ids[architecture.removesuffix("-assistant")], n_blocks=1)
    names: dict[str, list[str]] = {}
    for name, (_, ours) in known.mapping.items():
        if name.startswith(("model.", "lm_head")):
            names.setdefault(role_of(ours), []).append(re.sub(r"^model\.(layers\.0\.)?", "", name))
    return names | {role: [name] for role, name in _MORE_NAMES.items()}


def is_unused(name: str) -> bool:
    return _UNUSED.fullmatch(name) is not None


def plain_name(name: str) -> str:
    """A stored tensor's name in the one spelling that `Names` has."""
    for pattern, replacement in _SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def spellings(names: Names, name: str) -> list[str]:
    """The plain names that a checkpoint may give the GGUF tensor `name`."""
    layer = f"layers.{name.split('.')[1]}." if name.startswith("blk.") else ""
    role, suffixes = role_of(name), [".weight", ""]
    if role not in names:
        role, suffixes = role.removesuffix(".bias"), [".bias"]
    return [layer + module + suffix for module in names.get(role, ()) for suffix in suffixes]


class LowRank(NamedTuple):
    """The update `left @ right` to a matrix, in GGUF's order of rows and columns."""

    left: NDArray[np.float32]  # [rows, rank], with the adapter's scale
    right: NDArray[np.float32]  # [rank, columns]


@dataclass(frozen=True)
class Source:
    """How a GGUF tensor is made: its parts are reordered and transformed, then concatenated."""

    shape: Shape
    parts: tuple[StoredTensor, ...]  # one for each expert, or just one
    rows: NDArray[np.intp] | None = None  # the part's row for each row of the GGUF tensor
    columns: NDArray[np.intp] | None = None
    transform: Callable[[NDArray[np.float32]], NDArray[np.float32]] | None = None
    lora: LowRank | None = None  # added last

    @classmethod
    def from_array(cls, type: str, values: NDArray[Any]) -> "Source":
        return cls(values.shape, (StoredTensor(type, values.shape, values),))


class Weights:
    """The tensors of a checkpoint that have not been taken yet."""

    def __init__(self, folder: Path, names: Names, mtp_layer: int | None = None) -> None:
        """An MTP head's tensors are skipped, unless they are to be those of layer `mtp_layer`."""

        def skip(name: str) -> object:
            return _UNUSED.fullmatch(name) or (mtp_layer is None and _MTP.match(name))

        self.folder, self._names = folder, names
        self.stored: dict[str, StoredTensor] = {}
        for name, tensor in read_tensors(folder, skip):
            name = plain_name(_MTP.sub(f"layers.{mtp_layer}.", name))
            if name in self.stored:
                raise FormatError(f"{folder}: tensor {name} is stored twice")
            self.stored[name] = tensor

    def take(self, name: str, shape: Shape) -> Source:
        """Removes the stored tensors that the GGUF tensor `name` is made from."""
        role, spellings = role_of(name), self._spellings(name)
        if role.endswith("_exps"):
            return Source(shape, self._take_experts(name, spellings, shape))
        stored = (*shape[:-1], 1, shape[-1]) if role in _WITH_UNIT_AXIS else shape
        return Source(shape, (self.pop(name, spellings, stored),))

    def discard(self, name: str) -> None:
        for spelling in self._spellings(name):
            self.stored.pop(spelling, None)

    def require_all_taken(self, architecture: str) -> None:
        if extra := sorted(self.stored):
            others = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            raise UnsupportedError(
                f"{self.folder}: {architecture} has no place for tensor {extra[0]}{others}"
            )

    def _spellings(self, name: str) -> list[str]:
        return spellings(self._names, name)

    def pop(self, name: str, spellings: Sequence[str], shape: Shape) -> StoredTensor:
        """Removes the tensor that has one of these names. GGUF's `name` is for the error."""
        found = next((each for each in spellings if each in self.stored), None)
        if found is None:
            problem = f"tensor {spellings[0]} is missing, as is every other name for GGUF's {name}"
            raise FormatError(f"{self.folder}: {problem}")
        if (tensor := self.stored.pop(found)).shape != shape:
            raise FormatError(
                f"{self.folder}: tensor {found} has shape {list(tensor.shape)}, "
                f"but config.json implies {list(shape)}"
            )
        return tensor

    def _take_experts(
        self, name: str, spellings: Sequence[str], shape: Shape
    ) -> tuple[StoredTensor, ...]:
        """Experts are stored one by one or stacked, and a stack may fuse gate with up."""
        count, rows, columns = shape
        for spelling in spellings:
            if spelling.replace("experts.", "experts.0.") in self.stored:
                each = (spelling.replace("experts.", f"experts.{e}.") for e in range(count))
                return tuple(self.pop(name, [expert], (rows, columns)) for expert in each)
            fused, up = (spelling.replace("gate_proj", x) for x in ("gate_up_proj", "up_proj"))
            if fused in self.stored and not self.stored.keys() & {spelling, up}:
                both = self.pop(name, [fused], (count, 2 * rows, columns))
                self.stored[spelling] = replace(both, shape=shape)
                self.stored[up] = replace(both, shape=shape, first_row=rows)
        stack = self.pop(name, spellings, shape)
        return tuple(replace(stack, shape=(rows, columns), expert=(e,)) for e in range(count))
