"""`draftline train`: trains a drafter for a target."""

import argparse
import sys
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from draftline.errors import UnsupportedError
from draftline.hub.drafters import DrafterSearch
from draftline.hub.resolve import repository_of, resolve_draft, resolve_target
from draftline.model import DEVICES
from draftline.train.settings import Settings


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "train",
        help="train a drafter for a target",
        description="Trains a block drafter on the target's own answers to PROMPTS. "
        "Repeat the command to resume an interrupted run.",
    )
    add = parser.add_argument
    add("prompts", type=Path, metavar="PROMPTS", help='prompt file, such as {"prompt": ...} lines')
    add("-m", "--model", metavar="TARGET", help="GGUF file, safetensors folder or hub name")
    add("--lora", metavar="ADAPTER", help="an adapter to merge into the target first")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the GGUF file to write")
    add("--force", action="store_true", help="replace FILE even if `train` did not write it")
    add("--quant", default="Q8_0", metavar="TYPE", help="the file's quantization (default: Q8_0)")
    add("--shortlist", type=int, metavar="N", help="draft vocabulary size (default: as --init)")
    add("--init", metavar="DRAFTER", help="start from this drafter, or auto: the base model's")
    add("--answers-from", type=Path, metavar="FOLDER", help="use another checkpoint's answers")
    add("--checkpoint", type=Path, metavar="FOLDER", help="saved work (default: FILE.checkpoint)")
    add("--device", choices=DEVICES, default="auto", help="default: CUDA if it is usable")
    add("--compile", action="store_true", help="fuse elementwise kernels with torch.compile")
    for field in fields(Settings):
        kind, text = (*get_args(field.type), field.type)[0], field.metadata["help"]
        if field.default is not None:
            text += f" (default: {field.default})"
        option = "--" + field.name.replace("_", "-")
        metavar = "NAME" if kind is str else "N"
        add(option, type=kind, default=field.default, metavar=metavar, help=text)
    parser.set_defaults(handler=_train)


def _starting_drafter(arguments: argparse.Namespace, target: Path) -> Path | None:
    if arguments.init != "auto":
        return None if arguments.init is None else resolve_draft(arguments.init, target)
    found = Path(DrafterSearch(target, repository_of(arguments.model)).first("block"))
    print(f"starting from {found}", file=sys.stderr)
    return found


def _train(arguments: argparse.Namespace) -> int:
    settings = Settings(**{f.name: getattr(arguments, f.name) for f in fields(Settings)})
    if find_spec("torch") is None:
        raise UnsupportedError(
            "training needs PyTorch: install the `train` extra, as in pip install '.[train]'"
        )
    from draftline.train.run import train

    target = resolve_target(arguments.model, arguments.lora)
    train(
        target,
        arguments.prompts,
        arguments.output,
        settings,
        init=_starting_drafter(arguments, target),
        answers_from=arguments.answers_from,
        quant=arguments.quant,
        shortlist=arguments.shortlist,
        checkpoint_folder=arguments.checkpoint,
        device=arguments.device,
        compile=arguments.compile,
        force=arguments.force,
    )
    return 0
