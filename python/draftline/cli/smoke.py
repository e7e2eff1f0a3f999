"""`draftline smoke`: runs the C++ smoke executables that are installed with the package."""

import argparse
import subprocess
from pathlib import Path

from draftline import _core
from draftline.errors import DeviceError
from draftline.model import DEVICES


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "check the installation and the device on tiny models, with no download"
    parser = commands.add_parser("smoke", help=summary, description=summary)
    add = parser.add_argument
    add("--device", choices=DEVICES, default="auto", help="default: %(default)s")
    add("--kernels", metavar="NAME", help="a CPU instruction set, or sm80 or eager on CUDA")
    parser.set_defaults(handler=_smoke)


def _smoke(arguments: argparse.Namespace) -> int:
    folder = Path(_core.__file__).with_name("bin")
    programs = sorted(folder.glob("smoke_*"))
    if not programs:
        raise FileNotFoundError(f"no smoke executables are in {folder}; reinstall draftline")
    if arguments.device == "cuda" and (reason := _core.cuda_unavailable_reason()):
        raise DeviceError(f"CUDA cannot be used: {reason}")
    options = ["--device", arguments.device]
    if arguments.kernels is not None:
        options += ["--kernels", arguments.kernels]

    failed = []
    for program in programs:
        print(program, flush=True)
        if subprocess.run([program, *options], check=False).returncode != 0:
            failed.append(program.name)
    print(f"FAILED: {', '.join(failed)}" if failed else f"All {len(programs)} passed.")
    return 1 if failed else 0
