"""Reads a PEFT folder's LoRA adapter by GGUF name, in GGUF's order of rows and columns."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, get_args

import gguf
import numpy as np

from draftline.convert import hf_weights
from draftline.convert.config import Config
from draftline.convert.families import FAMILIES
from draftline.convert.families.common import Family
from draftline.convert.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from draftline.convert.hf_weights import LowRank, Source
from draftline.convert.layout import Layout, Shape, Shapes
from draftline.convert.quants import Floats
from draftline.convert.safetensors import StoredTensor, read_file
from draftline.errors import FormatError, MismatchError, UnsupportedError

# Settings that are applied, that only describe or train the adapter, or that its tensors show.
# Any other is refused unless it is off, which covers DoRA, aLoRA and what PEFT may add later.
_KNOWN = {
    *("peft_type", "lora_alpha", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"),
    *("inference_mode", "lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
    *("r", "rank_pattern", "target_modules", "exclude_modules", "modules_to_save", "bias"),
    *("layers_to_transform", "layers_pattern", "fan_in_fan_out", "runtime_config"),
}
# The others, such as PiSSA's and LoftQ's, also change the base model's weights.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")
# A module's name with at most three repetitions, which cannot take long to match.
_NAME_PATTERN = re.compile(r"[\w.\\^$\[\]-]{0,200}(?:[*+][\w.\\$\[\]-]{0,200}){0,3}")
_OTHER_NAMES = {"gpt-oss": "gptoss", "mistral3": "ministral3"}
_PREFIX = "base_model.model."


def read(
    folder: Path, metadata: Mapping[str, Any], shapes: Shapes
) -> tuple[dict[str, Source], dict[str, LowRank]]:
    """The tensors that the adapter holds whole, such as a trained embedding, and its updates."""
    config = _read_config(folder)
    architecture = metadata["general.architecture"]
    family, layout = _family(folder, architecture), _StoredLayout(metadata, architecture)
    names = family.names or hf_weights.standard_names(architecture)
    stored: dict[str, StoredTensor] = {}
    modules: dict[str, str] = {}  # in full, as `alpha_pattern` names them
    for name, tensor in read_file(folder / ADAPTER_WEIGHTS, _is_unused):
        name = name.removeprefix(_PREFIX).replace(".base_layer.", ".")
        stored[plain := hf_weights.plain_name(name)] = tensor
        modules[plain] = name.partition(".lora_")[0]

    replaced, updates = {}, {}
    for name, shape in shapes.items():
        for spelling in hf_weights.spellings(names, name) if len(shape) < 3 else ():
            if whole := stored.pop(spelling, None):
                check_shape(folder, spelling, whole.shape, shape)
                replaced[name] = family.adapt(layout, name, Source(shape, (whole,)))
            if not (factors := _factor_names(stored, spelling)):
                continue
            a, b = (stored.pop(each).data[:].astype(np.float32) for each in factors)
            left, right = (a.T, b.T) if ".lora_embedding_" in factors[0] else (b, a)
            rank = check_factors(folder, spelling, left, right, shape)
            left = left * np.float32(_scale(config, modules[factors[0]], rank))
            order = family.adapt(layout, name, Source(shape, ()))
            if order.transform:
                raise UnsupportedError(f"{folder}: a LoRA of {spelling} is not supported")
            updates[name] = LowRank(
                left if order.rows is None else left[order.rows],
                right if order.columns is None else right[:, order.columns],
            )
    require_none_left(folder, stored)
    return replaced, updates


def _read_config(folder: Path) -> Config:
    """Raises for a setting that is not implemented."""
    config = Config.read(folder / ADAPTER_CONFIG)
    if config.get("peft_type", str) != "LORA":
        raise config.unsupported("peft_type", "only LORA is")
    for key, value in config.values.items():
        if value and key not in _KNOWN:
            raise config.unsupported(key, "merge the adapter with PEFT's merge_and_unload()")
    if config.values.get("init_lora_weights", True) not in _PLAIN_INITIALIZATIONS:
        raise config.unsupported("init_lora_weights", "it also changes the base model")
    if not all(map(_NAME_PATTERN.fullmatch, config.section("alpha_pattern").values)):
        raise config.unsupported("alpha_pattern", "its keys must be names or simple patterns")
    return config


def check_shape(adapter: Path, name: str, shape: Shape, expected: Shape) -> None:
    if shape != expected:
        raise MismatchError(
            f"{adapter} is for another model: its {name} has shape {list(shape)}, "
            f"and this model's has {list(expected)}"
        )


def check_factors(adapter: Path, name: str, left: Floats, right: Floats, shape: Shape) -> int:
    """The rank of the update `left @ right` to a matrix of this shape."""
    if not (left.ndim == right.ndim == 2 and left.shape[1] == len(right) > 0):
        raise FormatError(f"{adapter}: the LoRA of {name} must be two matrices of one rank")
    matrix = (1, *shape)[-2:]  # GGUF stores a projection to one value as a vector
    check_shape(adapter, name, (len(left), right.shape[1]), matrix)
    return len(right)


def require_none_left(adapter: Path, names: Collection[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more" if len(names) > 1 else ""
        raise UnsupportedError(
            f"{adapter}: the model has no place for tensor {min(names)!r:.120}{others}; the "
            "adapter is for another model, or for routed experts, which is not supported"
        )


def _is_unused(name: str) -> bool:
    return hf_weights.is_unused(name.removeprefix(_PREFIX))


def _factor_names(stored: Collection[str], weight: str) -> tuple[str, str] | None:
    """PEFT's names for the A and B of this weight, if both are stored."""
    module = weight.removesuffix(".weight")
    for form in ("{}.lora_{}.weight", "{}.lora_embedding_{}"):
        if (a := form.format(module, "A")) in stored and (b := form.format(module, "B")) in stored:
            return a, b
    return None


def _scale(config: Config, module: str, rank: int) -> float:
    patterns = config.section("alpha_pattern")
    try:
        key = next((key for key in patterns.values if re.match(rf"(.*\.)?({key})$", module)), None)
    except re.error as error:
        raise config.fault("alpha_pattern", f"has an invalid pattern: {error}") from None
    alpha = config.positive("lora_alpha", 8.0) if key is None else patterns.positive(key)
    return alpha / float(rank**0.5 if config.get("use_rslora", bool, False) else rank)


def _family(folder: Path, architecture: str) -> Family:
    """GGUF's name for most architectures is transformers' without its underscores."""
    name = _OTHER_NAMES.get(architecture, architecture)
    for model_type, family in FAMILIES.items():
        if model_type.replace("_", "") == name and architecture in gguf.MODEL_ARCH_NAMES.values():
            return family
    raise UnsupportedError(f"{folder}: a PEFT adapter for {architecture} is not supported")


class _StoredLayout:
    """Stands in for the Layout of a GGUF file: each field is read from the key that it has."""

    def __init__(self, metadata: Mapping[str, Any], architecture: str) -> None:
        self.architecture = architecture
        self._keys = {key.removeprefix(f"{architecture}."): each for key, each in metadata.items()}

    def __getattr__(self, field: str) -> Any:
        for layout in (Layout, *Layout.__subclasses__()):
            for key in get_args(layout.__annotations__.get(field))[1:]:
                if key in self._keys:
                    return self._keys[key]
        if field == "head_size":
            return self.hidden_size // self.heads
        raise UnsupportedError(f"a PEFT adapter needs the model's {field}, which its file lacks")
