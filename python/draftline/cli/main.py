"""The entry point of the `draftline` command."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import draftline
from draftline import _core
from draftline.cli import bench, convert, inspect, run, serve, smoke, synth, train, verify


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Wrong usage exits with 2, as in argparse."""
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.handler(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt:
        print(file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes again on exit, and would report the same pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except (draftline.Error, ValueError, OSError, MemoryError) as error:
        message = " ".join(str(error).splitlines()) or type(error).__name__
        print(f"draftline: error: {message}", file=sys.stderr)
        return 1
    return status


class _Version(argparse.Action):
    """Unlike argparse's own, it starts the CUDA driver only when asked for the version."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        reason = _core.cuda_unavailable_reason()
        print(f"draftline {draftline.__version__}")
        print(f"CPU: {', '.join(_core.cpu_kernels())}; {_core.default_threads()} threads")
        print(f"CUDA: not usable: {reason}" if reason else "CUDA: usable")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="draftline", description=draftline.__doc__)
    parser.add_argument(
        "--version", action=_Version, nargs=0, help="show the version and the usable devices"
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in (run, serve, verify, smoke, bench, convert, synth, inspect, train):
        command.register(commands)
    return parser
