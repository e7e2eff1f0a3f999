"""`draftline train`: trains a drafter for a target."""

import argparse
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path

from draftline.errors import UnsupportedError
from draftline.model import DEVICES
from draftline.train.settings import (
    DEFAULT_BLOCK_SIZE,
    DEFAULT_LAYERS,
    DEFAULT_MINUTES,
    KINDS,
    Settings,
)

# The type and the help of the option for each field of Settings.
_OPTIONS = {
    "kind": (str, f"one of {', '.join(KINDS)}"),
    "rank": (int, "width of the head's token tables (default: from the target's width)"),
    "minutes": (float, f"wall time of the whole run (default: {DEFAULT_MINUTES:g})"),
    "steps": (int, "train for this many steps, instead of by the clock"),
    "generate_minutes": (float, "begin no more answers after this (default: a quarter of the run)"),
    "answers": (int, "most answers to each prompt; the first is greedy"),
    "skip_answers": (int, "leave out each prompt's first answers, which --init has already seen"),
    "max_prompt_tokens": (int, "skip longer prompts"),
    "max_answer_tokens": (int, "cut answers off here"),
    "layers": (int, f"the drafter's layers (default: {DEFAULT_LAYERS})"),
    "block_size": (
        int,
        f"rows of a block: the most drafts plus one (default: {DEFAULT_BLOCK_SIZE})",
    ),
    "mask_token": (int, "id of the token that fills a block (default: a spare special token)"),
    "batch_tokens": (int, "tokens in a step (default: 12288 on a GPU, 1024 on a CPU)"),
    "learning_rate": (float, "peak learning rate"),
    "seed": (int, "seed of every random choice"),
}


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    parser = commands.add_parser(
        "train",
        help="train a drafter for a target",
        description="Trains a block drafter on the target's own answers to PROMPTS. "
        "Repeat the command to resume an interrupted run.",
    )
    add = parser.add_argument
    add("prompts", type=Path, metavar="PROMPTS", help='JSON Lines, each {"prompt": "..."}')
    add("-m", "--model", metavar="TARGET", help="GGUF file, safetensors folder or hub name")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the GGUF file to write")
    add("--quant", default="Q8_0", metavar="TYPE", help="the file's quantization (default: Q8_0)")
    add("--shortlist", type=int, default=0, metavar="N", help="tokens that a CPU drafts from")
    add("--init", type=Path, metavar="DRAFTER", help="start from this drafter's GGUF file")
    add("--answers-from", type=Path, metavar="FOLDER", help="use another checkpoint's answers")
    add("--checkpoint", type=Path, metavar="FOLDER", help="saved work (default: FILE.checkpoint)")
    add("--device", choices=DEVICES, default="auto", help="where PyTorch runs")
    add("--compile", action="store_true", help="fuse elementwise kernels with torch.compile")
    for field in fields(Settings):
        kind, text = _OPTIONS[field.name]
        if field.default is not None:
            text += f" (default: {field.default})"
        option = "--" + field.name.replace("_", "-")
        metavar = "NAME" if kind is str else "N"
        add(option, type=kind, default=field.default, metavar=metavar, help=text)
    parser.set_defaults(handler=_train)


def _train(arguments: argparse.Namespace) -> int:
    settings = Settings(**{name: getattr(arguments, name) for name in _OPTIONS})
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
    )
    return 0
