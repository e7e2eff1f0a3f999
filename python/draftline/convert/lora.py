"""What a LoRA adapter changes in a model's tensors, read from a PEFT folder or a GGUF adapter."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from draftline import _core
from draftline.convert import hf_lora, quants
from draftline.convert.hf_tokenizer import read_tokenizer
from draftline.convert.hf_weights import LowRank, Source
from draftline.convert.layout import Shapes
from draftline.errors import FormatError, MismatchError, UnsupportedError

EMBEDDING, LM_HEAD = "token_embd.weight", "output.weight"
_GGUF_KEYS = ("type", "lora.alpha", "lora.task_name", "lora.prompt_prefix")  # after "adapter."


def apply_adapter(
    adapter: Path, metadata: Mapping[str, Any], sources: Mapping[str, Source]
) -> tuple[dict[str, Any], dict[str, Source]]:
    """A model's keys and tensors with the adapter. Tensors that it leaves alone keep their Source.

    An adapter changes the embedding and the LM head separately, so doing either unties them.
    """
    untied = {**sources, LM_HEAD: sources.get(LM_HEAD, sources[EMBEDDING])}
    shapes = {name: source.shape for name, source in untied.items()}
    read = hf_lora.read if adapter.is_dir() else _read_gguf
    replaced, updates = read(adapter, metadata, shapes)
    if not (replaced or updates):
        raise FormatError(f"{adapter} changes no tensor of the language model")
    changed = (untied if {EMBEDDING, LM_HEAD} & {*replaced, *updates} else {**sources}) | replaced
    changed |= {name: replace(changed[name], lora=update) for name, update in updates.items()}

    keys = dict(metadata)
    keys["general.name"] = f"{metadata.get('general.name', 'model')}+{adapter_name(adapter)}"
    if (adapter / "tokenizer.json").exists():  # trainers save the one that the adapter learnt
        keys |= read_tokenizer(adapter, shapes[EMBEDDING][0])
    return keys, changed


def adapter_name(adapter: Path) -> str:
    if adapter.parent.name == "snapshots":  # models--OWNER--NAME/snapshots/COMMIT, from the hub
        return adapter.parents[1].name.rpartition("--")[2]
    return adapter.name.removesuffix(".gguf")


def _read_gguf(
    path: Path, metadata: Mapping[str, Any], shapes: Shapes
) -> tuple[dict[str, Source], dict[str, LowRank]]:
    """The whole tensors and the updates in llama.cpp's format, which has the model's row order."""
    file = _core.GgufFile(path)
    alpha = _read_alpha(path, file.metadata(), metadata["general.architecture"])
    stored = {}
    for tensor in file.tensors():
        shape = tensor.shape[::-1]
        stored[tensor.name] = quants.decode(file.tensor_bytes(tensor.name), tensor.type, shape)

    replaced, updates = {}, {}
    for name, shape in shapes.items():
        if name in stored:
            hf_lora.check_shape(path, name, stored[name].shape, shape)
            replaced[name] = Source.from_array("F32", stored.pop(name))
        if len(shape) == 2 and stored.keys() >= {f"{name}.lora_a", f"{name}.lora_b"}:
            a, b = stored.pop(f"{name}.lora_a"), stored.pop(f"{name}.lora_b")
            left, right = (a, b.T) if name == EMBEDDING else (b, a)
            rank = hf_lora.check_factors(path, name, left, right, shape)
            updates[name] = LowRank(left * np.float32(alpha / rank if alpha else 1), right)
    hf_lora.require_none_left(path, stored)
    return replaced, updates


def _read_alpha(path: Path, keys: Mapping[str, Any], architecture: str) -> float:
    if (keys.get("general.type"), keys.get("adapter.type")) != ("adapter", "lora"):
        raise FormatError(f"{path} is not a LoRA adapter (general.type and adapter.type)")
    if (theirs := keys.get("general.architecture")) != architecture:
        raise MismatchError(f"{path} is an adapter for {theirs!r:.60}, not for {architecture}")
    for key in keys:
        if key.startswith("adapter.") and key.removeprefix("adapter.") not in _GGUF_KEYS:
            raise UnsupportedError(f"{path}: {key!r:.80} is not supported")
    if not isinstance(alpha := keys.get("adapter.lora.alpha", 0.0), int | float):
        raise FormatError(f"{path}: adapter.lora.alpha must be a number")
    return alpha
