"""`draftline convert`: a safetensors checkpoint to GGUF."""

import argparse
from pathlib import Path

from draftline.convert.quant_names import QUANTS


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "convert a safetensors target or drafter to GGUF"
    parser = commands.add_parser("convert", help=summary, description=summary)
    parser.add_argument("folder", help="holds config.json and the safetensors files; or a hub name")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the GGUF file to write"
    )
    parser.add_argument(
        "--quant",
        type=str.upper,
        choices=QUANTS,
        metavar="Q",
        help="one of %(choices)s (default: the stored precision)",
    )
    parser.add_argument(
        "-m", "--target", help="for a drafter, the model that it drafts for: a path or a hub name"
    )
    parser.add_argument(
        "--lora", metavar="ADAPTER", help="a PEFT folder, a GGUF adapter or a hub name, to merge"
    )
    parser.add_argument(
        "--force", action="store_true", help="replace FILE even if convert did not write it"
    )
    parser.set_defaults(handler=_convert)


def _convert(arguments: argparse.Namespace) -> int:
    from draftline.convert.checkpoint import convert
    from draftline.hub.adapters import resolve_adapter
    from draftline.hub.resolve import local_path, resolve_checkpoint, resolve_target

    target = None if arguments.target is None else resolve_target(arguments.target)
    folder = resolve_checkpoint(arguments.folder)
    title = None if local_path(arguments.folder) == folder else arguments.folder
    convert(
        folder,
        arguments.output,
        quant=arguments.quant,
        target=target,
        lora=None if arguments.lora is None else resolve_adapter(arguments.lora),
        title=title,
        force=arguments.force,
    )
    print(f"Wrote {arguments.output}")
    return 0
