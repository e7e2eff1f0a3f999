"""`draftline bench`: its options, and the checks on them that need no model."""

import argparse
import json
import math
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from draftline import _core
from draftline.cli.options import add_model_options, at_least, warn
from draftline.errors import UnsupportedError
from draftline.options import parse_options

# Options and their defaults, under the flags that turn their part of the benchmark off.
_PARTS: dict[tuple[str, ...], dict[str, object]] = {
    ("concurrency", "no_steps"): {"rows": [1, 2, 4, 8, 16, 32], "context": 512, "repeats": 15}
    | dict.fromkeys(["plot", "bandwidth", "options"]),
    ("no_prompts",): {"max_tokens": 256, "temperature": 0.0}
    | dict.fromkeys(["prompts", "limit", "concurrency", "ignore_eos"]),
    ("concurrency", "no_prompts"): dict.fromkeys(["compare", "lengths"]),
    ("concurrency", "no_prompts", "no_peer"): {"peer_server": None},
}


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "time steps and decoding, beside llama.cpp if llama-cpp-python is installed"
    parser = commands.add_parser("bench", help=summary, description=summary)
    add = parser.add_argument
    add("--json", action="store_true", help="print the results as JSON")
    add("--no-steps", action="store_true", help="skip the timing of single steps")
    add("--no-prompts", action="store_true", help="skip decoding on prompts")
    add("--no-peer", action="store_true", help="skip the llama.cpp baseline")
    add_model_options(parser)

    count = at_least(1)
    add = parser.add_argument_group("steps").add_argument
    add("--rows", type=count, nargs="+", metavar="N", help="tokens in a step (1 2 4 8 16 32)")
    add("--context", type=count, metavar="N", help="tokens before a step (512)")
    add("--repeats", type=count, metavar="N", help="timings per median (15)")
    add("--bandwidth", type=float, metavar="GB/S", help="of the memory (default: measured)")
    add("--plot", type=Path, metavar="FILE", help="draw step time against rows")
    options = """also time a step under these, as in '{"top_p": 0.9}' (default: the usual ones)"""
    add("--options", type=_keywords, nargs="*", metavar="JSON", help=options)

    add = parser.add_argument_group("prompts").add_argument
    add("--prompts", type=Path, metavar="FILE", help="JSON Lines, JSON or .txt (default: built in)")
    add("--limit", type=count, metavar="N", help="use only the first N prompts")
    add("-n", "--max-tokens", type=count, metavar="N", help="default: 256")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--ignore-eos", action="store_true", default=None, help="make every reply as long as -n")
    add("--compare", nargs="+", metavar="DRAFT", help="more drafters; `wrong` is never right")
    add("--lengths", type=count, nargs="+", metavar="N", help="also run -d at these fixed lengths")
    add("--concurrency", type=count, nargs="+", metavar="N", help="time only batches of N requests")
    server = "also time this llama.cpp, as in 'llama-server --spec-type ngram-mod'; may be repeated"
    add("--peer-server", action="append", metavar="COMMAND", help=server)
    parser.set_defaults(handler=_bench)


def _keywords(text: str) -> dict[str, Any]:
    try:
        parse_options(keywords := json.loads(text))
        return dict(keywords)
    except (ValueError, TypeError) as error:
        raise argparse.ArgumentTypeError(f"not a JSON object of options: {error}") from None


def _bench(arguments: argparse.Namespace) -> int:
    from draftline.cli.bench_run import Benchmark

    _fill_defaults(arguments)
    _check(arguments)
    return Benchmark(arguments).run()


def _fill_defaults(arguments: argparse.Namespace) -> None:
    """For a part that will not run, a changed default is a warning and other options are errors."""
    for flags, defaults in _PARTS.items():
        off = [flag for flag in flags if getattr(arguments, flag)]
        for option, default in defaults.items():
            if getattr(arguments, option) is None:
                setattr(arguments, option, default)
            elif off:
                message = f"--{option} has no effect with --{off[0]}".replace("_", "-")
                if default is None:
                    raise ValueError(message)
                warn(message)


def _check(arguments: argparse.Namespace) -> None:
    if arguments.no_steps and arguments.no_prompts:
        raise ValueError("--no-steps and --no-prompts leave nothing to measure")
    if arguments.draft_tokens is not None and arguments.draft is None and not arguments.compare:
        raise ValueError("--draft-tokens has no effect with --draft none")
    if arguments.lengths and arguments.draft is None:
        raise ValueError("--lengths has no effect with --draft none")
    for option in ("rows", "concurrency"):
        if max(getattr(arguments, option) or [0]) > _core.MAX_LOGIT_ROWS:
            raise ValueError(f"--{option} must be at most {_core.MAX_LOGIT_ROWS}")
    if arguments.bandwidth is not None and not 0 < arguments.bandwidth < math.inf:
        raise ValueError(f"--bandwidth must be above 0, not {arguments.bandwidth:g}")
    if not 0 <= arguments.temperature < math.inf:
        raise ValueError(f"--temperature must be at least 0, not {arguments.temperature:g}")
    if arguments.plot is not None:
        if find_spec("matplotlib") is None:
            raise UnsupportedError("--plot needs matplotlib: pip install matplotlib")
        from draftline.bench.plot import check_destination

        check_destination(arguments.plot)
