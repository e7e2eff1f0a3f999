"""What several commands share: the model's options, loading and naming it, and warnings."""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from draftline.cli.display import waiting
from draftline.draft_options import DraftOptions
from draftline.hub.cache import display_name
from draftline.hub.drafters import choose_draft
from draftline.hub.resolve import DEFAULT_MODEL, repository_of, resolve_target
from draftline.memory import parse_size
from draftline.model import DEVICES, KV_TYPES, Model

if TYPE_CHECKING:
    from draftline.replicas.cluster import Cluster


def warn(message: object, *_: object, **__: object) -> None:
    print(f"draftline: warning: {message}", file=sys.stderr)


def at_least(least: int) -> Callable[[str], int]:
    """An argparse type."""

    def integer(text: str) -> int:
        if (value := int(text)) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, not {value}")
        return value

    return integer


def add_target_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    target = f"GGUF file, safetensors folder, hub name or Ollama name (default: {DEFAULT_MODEL})"
    add("-m", "--model", metavar="TARGET", help=target)
    add("--lora", metavar="ADAPTER", help="a PEFT folder, a GGUF adapter or a hub name, to merge")
    add("--device", choices=DEVICES, default="auto", help="default: CUDA if it is usable")
    add("-t", "--threads", type=at_least(1), metavar="N", help="default: one for each CPU core")
    add("--kernels", metavar="NAME", help="a CPU instruction set, or sm80 or eager on CUDA")
    add_memory_options(add)


def _size(text: str) -> int:
    try:
        return parse_size("it", text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_memory_options(add: Callable[..., object]) -> None:
    halves = "q8 halves its memory, and changes replies slightly (default: f16)"
    add("--kv-cache", choices=KV_TYPES, default="f16", help=halves)
    most = "the most to use, such as 12GiB; the rest is offloaded (default: all that is free)"
    add("--gpu-memory", type=_size, metavar="SIZE", help=most)


def add_model_options(parser: argparse.ArgumentParser) -> None:
    """Those of the target and of its drafter."""
    add_target_options(parser)
    add = parser.add_argument_group("drafting").add_argument
    draft = "a drafter or a smaller model, mtp, ngram or none (default: the best that is found)"
    add("-d", "--draft", type=lambda s: None if s == "none" else s, default="auto", help=draft)
    add("--draft-tokens", type=at_least(0), metavar="N", help="fix the draft length")
    lookup = "let an n-gram match take the drafter's place where it does better (default: on)"
    add("--draft-lookup", action=argparse.BooleanOptionalAction, help=lookup)

    add = parser.add_argument_group("block drafter", "these override its file").add_argument
    add("--draft-window", type=at_least(0), metavar="N", help="for every layer; 0 is unlimited")
    add("--draft-causal", action=argparse.BooleanOptionalAction, help="attention within a block")
    add("--draft-embedding-scale", type=float, metavar="X", help="multiplies its input tokens")
    add("--draft-yarn-factor", type=float, metavar="X", help="stretches its RoPE; 1 is off")
    add("--draft-yarn-context", type=at_least(1), metavar="N", help="the length that is stretched")
    add("--draft-pool", type=at_least(0), metavar="N", help="Domino's candidates; 0 is all tokens")
    add("--draft-shortlist", action=argparse.BooleanOptionalAction, help="draft only common tokens")


def add_replicas_option(parser: argparse.ArgumentParser) -> None:
    copies = "copies of the model, one to a GPU, on this machine or at $RAY_ADDRESS (1)"
    parser.add_argument("--replicas", type=at_least(1), default=1, metavar="N", help=copies)


def draft_options(arguments: argparse.Namespace) -> DraftOptions:
    names = (field.name for field in fields(DraftOptions))
    return DraftOptions(**{name: getattr(arguments, f"draft_{name}") for name in names})


def load_model(arguments: argparse.Namespace) -> Model:
    options = draft_options(arguments)
    model = place_model(arguments, arguments.model, arguments.draft, options, arguments.lora)
    for note in model.draft_notes:
        print(f"draftline: {note}", file=sys.stderr)
    return model


def wanted_context(arguments: argparse.Namespace) -> int | None:
    """The tokens that the command's options ask the KV caches to hold."""
    given = vars(arguments)
    tokens = given.get("context")
    # A benchmark's steps go on from its context.
    return tokens + max(given.get("rows") or [0]) if tokens else None


def place_model(
    arguments: argparse.Namespace,
    target: str | Path | None,
    draft: str | Path | None,
    options: DraftOptions,
    lora: str | None = None,
    kv_cache: str | None = None,
    gpu_memory: int | None = None,
) -> Model:
    """Loads these files on the arguments' device, by default with their KV cache and memory."""
    device, threads, kernels = arguments.device, arguments.threads, arguments.kernels
    path = resolve_target(target, lora)
    choose_draft(draft, path, repository_of(target), device)  # downloads show their own progress
    with waiting(lambda: f"Loading {display_name(path)}"):
        return Model(
            target,
            draft,
            device,
            threads,
            kernels=kernels,
            draft_options=options,
            lora=lora,
            kv_cache=kv_cache or arguments.kv_cache,
            gpu_memory=gpu_memory or arguments.gpu_memory,
            context=wanted_context(arguments),
        )


@contextmanager
def open_replicas(arguments: argparse.Namespace) -> Iterator["Cluster"]:
    """A cluster for `--replicas`. It sets `--threads` to each replica's share."""
    from draftline.replicas.cluster import existing_address, open_cluster

    if not existing_address():
        resolve_target(arguments.model, arguments.lora)  # here, a download shows its progress
    with open_cluster(arguments.replicas, arguments.device, arguments.threads) as cluster:
        arguments.threads = cluster.threads
        yield cluster


def drafter_name(model: Model) -> str:
    return display_name(model.draft) if isinstance(model.draft, Path) else model.draft or "none"


def summarize(model: Model) -> str:
    return f"{display_name(model.path)}, draft {drafter_name(model)}, on {model.description}"
