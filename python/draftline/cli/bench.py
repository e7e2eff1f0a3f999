"""`draftline bench`: step times, acceptance and speed-up, with llama.cpp beside them."""

import argparse
import math
import sys
from importlib.util import find_spec
from pathlib import Path

from draftline import _core
from draftline.cli.options import add_model_options, at_least
from draftline.errors import UnsupportedError

# By part. They are filled in after parsing, so that an option given in vain can be told from them.
_DEFAULTS: dict[str, dict[str, object]] = {
    "steps": {"rows": [1, 2, 4, 8, 16, 32], "context": 512, "repeats": 15},
    "prompts": {"max_tokens": 256, "temperature": 0.0},
}


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "time steps and decoding, beside llama.cpp if llama-cpp-python is installed"
    parser = commands.add_parser("bench", help=summary, description=summary)
    add = parser.add_argument
    add("--json", action="store_true", help="print the results as JSON")
    add("--no-steps", action="store_true", help="skip the timing of single steps")
    add("--no-prompts", action="store_true", help="skip decoding on prompts")
    add("--no-peer", action="store_true", help="skip llama.cpp")
    add_model_options(parser)

    count = at_least(1)
    add = parser.add_argument_group("steps").add_argument
    add("--rows", type=count, nargs="+", metavar="N", help="default: 1 2 4 8 16 32")
    add("--context", type=count, metavar="N", help="tokens before a step (512)")
    add("--repeats", type=count, metavar="N", help="timings per median (15)")
    add("--bandwidth", type=float, metavar="GB/S", help="of the memory (default: measured)")
    add("--plot", type=Path, metavar="FILE", help="draw step time against rows")

    add = parser.add_argument_group("prompts").add_argument
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines (default: six built-in prompts)")
    add("--limit", type=count, metavar="N", help="use only the first N prompts")
    add("-n", "--max-tokens", type=count, metavar="N", help="default: 256")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--ignore-eos", action="store_true", help="make every reply as long as -n")
    add(
        "--compare",
        nargs="+",
        metavar="DRAFT",
        help="further drafters to run in turn; wrong is a function that is never right",
    )
    add("--lengths", type=count, nargs="+", metavar="N", help="also run -d at these fixed lengths")
    add(
        "--concurrency",
        type=count,
        nargs="+",
        metavar="N",
        help="answer the prompts N at a time, drafted and plain, in place of every other part",
    )
    parser.set_defaults(handler=_bench)


def _bench(arguments: argparse.Namespace) -> int:
    from draftline.bench.run import run, run_concurrency

    warnings = _fill_defaults(arguments)
    _check(arguments)
    for warning in warnings:
        print(f"draftline: warning: {warning}", file=sys.stderr)
    return run_concurrency(arguments) if arguments.concurrency else run(arguments)


def _fill_defaults(arguments: argparse.Namespace) -> list[str]:
    """Returns a warning for each of these options that was given for a part that will not run."""
    warnings = []
    for part, defaults in _DEFAULTS.items():
        replaced = part == "steps" and arguments.concurrency
        for option, default in defaults.items():
            if getattr(arguments, option) is None:
                setattr(arguments, option, default)
            elif replaced or getattr(arguments, f"no_{part}"):
                cause = "--concurrency" if replaced else f"--no-{part}"
                warnings.append(f"--{option.replace('_', '-')} has no effect with {cause}")
    return warnings


def _check(arguments: argparse.Namespace) -> None:
    if arguments.concurrency:
        for option in ("no_prompts", "plot", "bandwidth", "ignore_eos", "compare", "lengths"):
            if getattr(arguments, option) not in (None, False):
                raise ValueError(f"--{option.replace('_', '-')} cannot be used with --concurrency")
        if max(arguments.concurrency) > _core.MAX_LOGIT_ROWS:
            raise ValueError(f"--concurrency must be at most {_core.MAX_LOGIT_ROWS}")
    if arguments.no_steps and arguments.no_prompts:
        raise ValueError("--no-steps and --no-prompts leave nothing to measure")
    for option, part in (
        ("plot", "steps"),
        ("bandwidth", "steps"),
        ("prompts", "prompts"),
        ("limit", "prompts"),
        ("draft_tokens", "prompts"),
        ("compare", "prompts"),
        ("lengths", "prompts"),
        ("ignore_eos", "prompts"),
    ):
        value = getattr(arguments, option)
        if value is not None and value is not False and getattr(arguments, f"no_{part}"):
            raise ValueError(f"--{option.replace('_', '-')} has no effect with --no-{part}")
    if arguments.draft_tokens is not None and arguments.draft is None and not arguments.compare:
        raise ValueError("--draft-tokens has no effect with --draft none")
    if arguments.lengths and arguments.draft is None:
        raise ValueError("--lengths has no effect with --draft none")
    if max(arguments.rows) > _core.MAX_LOGIT_ROWS:
        raise ValueError(f"--rows must be at most {_core.MAX_LOGIT_ROWS}")
    if arguments.bandwidth is not None and not 0 < arguments.bandwidth < math.inf:
        raise ValueError(f"--bandwidth must be above 0, not {arguments.bandwidth:g}")
    if not 0 <= arguments.temperature < math.inf:
        raise ValueError(f"--temperature must be at least 0, not {arguments.temperature:g}")
    if arguments.plot is not None:
        if find_spec("matplotlib") is None:
            raise UnsupportedError("--plot needs matplotlib: pip install matplotlib")
        from draftline.bench.plot import check_destination

        check_destination(arguments.plot)
