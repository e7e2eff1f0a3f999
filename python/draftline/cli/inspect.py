"""`draftline inspect`: what a GGUF file is, whether it can be loaded, and the memory it needs."""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Any

from draftline import _core
from draftline.cli.display import describe_fit, print_table
from draftline.cli.options import add_memory_options
from draftline.errors import FormatError, UnsupportedError
from draftline.hub.resolve import local_path, resolve_target
from draftline.memory import format_size
from draftline.model import DEVICES, KV_TYPES

Rows = Iterator[tuple[str, str]]

_USUAL_CONTEXT = 4096


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "show what a GGUF file is, whether it is supported, and the memory it needs"
    parser = commands.add_parser("inspect", help=summary, description=summary)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("file", nargs="?", help="a GGUF file, or any other name of a model")
    add("-m", "--model", metavar="FILE", help="the same, as in other commands")
    parser.add_argument("--device", choices=DEVICES, default="auto", help="where it is to fit")
    add_memory_options(parser.add_argument)
    parser.add_argument("--keys", action="store_true", help="list every metadata key")
    parser.add_argument("--tensors", action="store_true", help="list every tensor")
    parser.set_defaults(handler=_inspect)


def _inspect(arguments: argparse.Namespace) -> int:
    """Exits with 1 if the file cannot be loaded, after showing all that can be read from it."""
    name = arguments.model if arguments.file is None else arguments.file
    if (path := local_path(name)).is_dir() and not (path / "config.json").exists():
        raise ValueError(f"{path} is a folder with no checkpoint; name a GGUF file")
    file = _core.GgufFile(path := resolve_target(name))
    metadata, tensors = file.metadata(), file.tensors()

    rows = [("file", str(path))]
    rows += [
        (key, _abridge(metadata[f"general.{key}"]))
        for key in ("name", "architecture")
        if f"general.{key}" in metadata
    ]
    try:
        model = _core.describe(file, kv_type := KV_TYPES[arguments.kv_cache])
        rows += _model_rows(model, metadata)
        rows += [("MTP head", "yes")] if _core.has_mtp_head(file) else []
        fits = _fit_rows(file, arguments, kv_type) if model.role == "target" else ()
        rows[:0], status = [("supported", "yes"), *fits], 0
    except (UnsupportedError, FormatError) as error:
        rows[:0], status = [("supported", f"no: {error}")], 1
    print_table([*rows, *_weight_rows(tensors), *_text_rows(path, metadata)])

    if arguments.keys:
        print()
        print_table([(key, _abridge(value)) for key, value in metadata.items()])
    if arguments.tensors:
        print()
        print_table([(one.name, f"{one.type:8} {list(one.shape)}") for one in tensors])
    return status


def _fit_rows(file: _core.GgufFile, arguments: argparse.Namespace, kv_type: _core.KvType) -> Rows:
    """On the device that would be taken and, if that is a GPU which cannot take it, on the CPU."""
    device = arguments.device
    reason = "" if device == "cpu" else _core.cuda_unavailable_reason()
    fits = False
    try:
        fit = _core.fit(
            _core.DeviceOptions(device, kv_type=kv_type, gpu_memory=arguments.gpu_memory),
            file,
            None,
        )
        fits = fit.longest_context > 0
        yield "fits", describe_fit(fit)
    except UnsupportedError as error:  # a shape that only the CPU has kernels for
        yield "fits", f"no: {error}"
    if reason:
        yield "GPU", f"none that can be used: {reason}"
    elif device == "auto" and not fits:
        yield (
            "with --device cpu",
            describe_fit(_core.fit(_core.DeviceOptions("cpu", kv_type=kv_type), file, None)),
        )


def _model_rows(model: "_core.Description", metadata: dict[str, Any]) -> Rows:
    yield "role", model.role
    yield "layers", f"{model.layers} of width {model.hidden_size}"
    if model.role == "target":
        yield "vocabulary", f"{model.vocabulary} tokens"
    else:
        yield "drafts for", _target_of(model, metadata)
    if model.role == "drafter":
        yield "target layers", _abridge(model.aux_depths)
        yield "block size", str(model.block_size)
    yield "context", f"{model.context} tokens"
    if experts := metadata.get(f"{model.architecture}.expert_count"):
        used = metadata.get(f"{model.architecture}.expert_used_count")
        yield "experts", f"{used} of {experts} for each token"
    if model.role != "MTP head":
        yield "layer state", ", ".join(_kinds_of_state(model))
    usual = [_USUAL_CONTEXT] if model.context > _USUAL_CONTEXT else []
    sizes = [f"{format_size(model.state_bytes(length))} at {length} tokens" for length in usual]
    sizes.append(f"{format_size(model.state_bytes(model.context))} at full context")
    yield "cache", f"{format_size(model.state_bytes_per_token)} a token, {', '.join(sizes)}"
    cpu, cuda = format_size(model.cpu_weight_bytes), format_size(model.cuda_weight_bytes)
    yield "loaded weights", f"about {cpu} on the CPU, {cuda} on CUDA"


def _target_of(drafter: "_core.Description", metadata: dict[str, Any]) -> str:
    from draftline.fingerprint import FINGERPRINT_KEY, NAME_KEY, recorded_target

    if recorded := recorded_target(metadata):
        digest = str(recorded.get(FINGERPRINT_KEY))[:16]
        return f"{recorded.get(NAME_KEY, 'a model')} (fingerprint {digest}), and its fine-tunes"
    width = metadata.get(f"{drafter.architecture}.embedding_length_out", drafter.hidden_size)
    return str(metadata.get("general.base_model.0.name", f"an unnamed model of width {width}"))


def _kinds_of_state(model: "_core.Description") -> Iterator[str]:
    if model.latent_window:
        yield f"{model.layers} of latent attention, with a window of {model.latent_window}"
        return
    for window, count in sorted(Counter(model.cache_windows).items()):
        yield f"{count} with a window of {window}" if window else f"{count} with a full cache"
    if model.recurrent_layers:
        yield f"{model.recurrent_layers} recurrent"
    if sharing := model.layers - len(model.cache_windows) - model.recurrent_layers:
        yield f"{sharing} reading another's cache"


def _weight_rows(tensors: "Sequence[_core.TensorInfo]") -> Rows:
    counts = Counter(tensor.type for tensor in tensors)
    sizes = Counter[str]()
    for tensor in tensors:
        sizes[tensor.type] += tensor.nbytes
    parameters = sum(prod(tensor.shape) for tensor in tensors)
    yield "weights", f"{format_size(sizes.total())}, {parameters:,} parameters"
    for type, size in sizes.most_common():
        yield f"  {type}", f"{format_size(size)} in {counts[type]} of {len(tensors)} tensors"


def _text_rows(path: Path, metadata: dict[str, Any]) -> Rows:
    from draftline.text.tokenizer import Tokenizer, fallback_template, has_tokenizer

    if not has_tokenizer(metadata):
        yield "tokenizer", "none, so it works with token ids only"
        return
    try:
        tokenizer = Tokenizer(path)
    except (UnsupportedError, FormatError) as error:
        yield "tokenizer", f"unusable: {error}"
        return
    kind = [metadata.get(f"tokenizer.ggml.{key}") for key in ("model", "pre")]
    yield "tokenizer", " / ".join(str(part) for part in kind if part)
    ends = (tokenizer.decode([id], special=True) for id in sorted(tokenizer.end_tokens))
    yield "ends at", " ".join(ends) or "no token"
    fallback = fallback_template(metadata.get("general.architecture"))
    yield "chat template", "yes" if metadata.get("tokenizer.chat_template") or fallback else "no"


def _abridge(value: object) -> str:
    if isinstance(value, list) and len(value) > 8:
        return f"{str(value[:4])[:-1]}, ...] ({len(value)} items)"
    text = f"{value:g}" if isinstance(value, float) else str(value)
    return text if len(text) <= 80 else f"{text[:77]}..."
