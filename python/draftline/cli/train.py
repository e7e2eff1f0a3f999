"""`draftline train`: trains a drafter for a target."""

import argparse
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from draftline.errors import UnsupportedError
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
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the GGUF file to write")
    add("--force", action="store_true", help="replace FILE even if `train` did not write it")
    add("--quant", default="Q8_0", metavar="TYPE", help="the file's quantization (default: Q8_0)")
    add("--shortlist", type=int, metavar="N", help="draft vocabulary size (default: as --init)")
    add("--init", type=Path, metavar="DRAFTER", help="start from this drafter's GGUF file")
    add("--answers-from", type=Path, metavar="FOLDER", help="use another checkpoint's answers")
    add("--checkpoint", type=Path, metavar="FOLDER", help="saved work (default: FILE.checkpoint)")
    add("--device", choices=DEVICES, default="auto", help="where PyTorch runs")
    add("--compile", action="store_true", help="fuse elementwise kernels with torch.compile")
    for field in fields(Settings):
        kind, text = (*get_args(field.type), field.type)[0], field.metadata["help"]
        if field.default is not None:
            text += f" (default: {field.default})"
        option = "--" + field.name.replace("_", "-")
        metavar = "NAME" if kind is str else "N"
        add(option, type=kind, default=field.default, metavar=metavar, help=text)
    parser.set_defaults(handler=_train)


def _train(arguments: argparse.Namespace) -> int:
    settings = Settings(**{f.name: getattr(arguments, f.name) for f in fields(Settings)})
    if find_spec("torch") is None:
        raise UnsupportedError(
            "training needs PyTorch: install the `train` extra, as in pip install '.[train]'"
        )
    from draftline.hub.resolve import resolve_target
    from draftline.train.run import train

    train(
        resolve_target(arguments.model),
        arguments.prompts,
        arguments.output,
        settings,
        init=arguments.init,
        answers_from=arguments.answers_from,
        quant=arguments.quant,
        shortlist=arguments.shortlist,
        checkpoint_folder=arguments.checkpoint,
        device=arguments.device,
        compile=arguments.compile,
        force=arguments.force,
    )
    return 0
