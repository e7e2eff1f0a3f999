"""The entry point of the `draftline` command: parsing, error messages and the exit status."""

import argparse
import os
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from itertools import takewhile

import draftline
from draftline import _core
from draftline.cli import (
    batch,
    bench,
    convert,
    inspect,
    models,
    perplexity,
    run,
    serve,
    smoke,
    synth,
    train,
    verify,
)
from draftline.cli.options import warn
from draftline.errors import EXPECTED_ERRORS
from draftline.text.terminal import escape_output

_COMMANDS = [run, serve, batch, models, inspect, verify, bench, perplexity]
_COMMANDS += [convert, synth, train, smoke]
# What to do in place of llama.cpp's and Ollama's options.
_HINTS = {
    "name the drafter with -d": ("-md", "-hfd", "--model-draft"),
    "-m takes a hub name": ("-hf", "--hf-repo"),
    "the GPU is used by default; see --device": ("-ngl", "--n-gpu-layers", "--gpu-layers"),
    "use --context": ("-c", "--ctx-size"),
    "give the prompt with no option, or pipe it in": ("-p", "--prompt", "-f", "--file"),
    "use --system": ("-sys", "--system-prompt"),
    "use --repetition-penalty": ("--repeat-penalty",),
    "use --json-schema": ("-j", "--format"),
    "use --grammar": ("--grammar-file",),
    "use --kv-cache": ("-ctk", "-ctv", "--cache-type-k", "--cache-type-v"),
    "use --concurrency": ("-np", "--parallel"),
    "use --stop": ("-r", "--reverse-prompt"),
    "use --logit-bias": ("-l",),
    "use --seed": ("-s",),
    "use -n": ("--n-predict", "--predict"),
    "use --think or --no-think": ("--reasoning", "--reasoning-budget"),
    "it is not needed": ("-fa", "--flash-attn", "--jinja", "-b", "-ub", "--cont-batching"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Wrong usage exits with 2, as in argparse."""
    arguments = _parse(sys.argv[1:] if argv is None else argv)
    escape_output()
    try:
        with warnings.catch_warnings():
            warnings.showwarning = warn  # such as Model's, when it passes over a GPU
            status: int = arguments.handler(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes again on exit, and would report the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except EXPECTED_ERRORS as error:
        print(f"draftline: error: {' '.join(_explain(error).splitlines())}", file=sys.stderr)
        return 1
    return status


def _explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename and error.strerror and not error.filename2:
        return f"{error.filename}: {error.strerror}"
    return str(error) or type(error).__name__


class _Version(argparse.Action):
    """Unlike argparse's own, it starts the CUDA driver only when asked for the version."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        reason = _core.cuda_unavailable_reason()
        print(f"draftline {draftline.__version__}")
        print(f"CPU: {', '.join(_core.cpu_kernels())}; {_core.default_threads()} threads")
        print(f"CUDA: not usable: {reason}" if reason else "CUDA: usable")
        parser.exit()


def _parse(words: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="draftline", description=draftline.__doc__)
    parser.add_argument(
        "--version", action=_Version, nargs=0, help="show the version and the usable devices"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in _COMMANDS:
        command.register(commands)
    # argparse would read llama.cpp's -md as `-m d`, and then blame a later word.
    for word in takewhile("--".__ne__, words):
        if re.fullmatch("-[a-z]{2,3}", word):
            parser.error(_unknown(word))
    arguments, extra = parser.parse_known_args(words)
    if extra and extra[0].startswith("-"):
        parser.error(_unknown(extra[0]))
    elif extra:
        parser.error(f"unexpected {extra[0]!r}; quote several words, and name a model with -m")
    return arguments


def _unknown(option: str) -> str:
    hints = (hint for hint, options in _HINTS.items() if option.partition("=")[0] in options)
    return "; ".join([f"unknown option {option}", *hints])
