"""`draftline synth`: a random-weight model."""

import argparse
from collections.abc import Iterator
from pathlib import Path

from draftline.convert.quant_names import RANDOM_QUANTS


class _ShapeNames:
    """Imports the shapes, and NumPy with them, only for a command line that needs them."""

    def __iter__(self) -> Iterator[str]:
        from draftline.synth.shapes import SHAPES

        return iter(SHAPES)


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "write a GGUF file with random weights, for tests and timing"
    parser = commands.add_parser("synth", help=summary, description=summary)
    parser.add_argument("shape", choices=_ShapeNames(), metavar="SHAPE", help="one of %(choices)s")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="FILE", help="the GGUF file to write"
    )
    parser.add_argument(
        "--quant",
        type=str.upper,
        choices=RANDOM_QUANTS,
        default="Q8_0",
        metavar="Q",
        help="one of %(choices)s (default: %(default)s)",
    )
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    parser.add_argument(
        "--layers",
        type=int,
        metavar="N",
        help="the depth of a target, or of the target that a drafter is to fit",
    )
    parser.add_argument(
        "--tokenizer", action="store_true", help="add a made-up tokenizer, as tiny shapes have"
    )
    parser.add_argument(
        "--force", action="store_true", help="replace FILE even if synth did not write it"
    )
    parser.set_defaults(handler=_synthesize)


def _synthesize(arguments: argparse.Namespace) -> int:
    from draftline.synth.weights import synthesize

    synthesize(
        arguments.shape,
        arguments.quant,
        arguments.output,
        seed=arguments.seed,
        layers=arguments.layers,
        tokenizer=arguments.tokenizer,
        force=arguments.force,
    )
    print(f"Wrote {arguments.output}")
    return 0
