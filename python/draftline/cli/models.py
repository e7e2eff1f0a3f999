"""`draftline pull`, `list` and `rm`: the models that are stored on this machine."""

import argparse
import json
import sys
import time
from dataclasses import asdict

from draftline.cli.display import print_table
from draftline.hub.resolve import resolve_draft, resolve_target
from draftline.memory import format_size


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "download and convert a model for later use offline, and print its file"
    parser = commands.add_parser("pull", help=summary, description=summary)
    parser.add_argument("name", nargs="?", metavar="NAME", help="as for -m, with its default")
    parser.add_argument("-m", "--model", help=argparse.SUPPRESS)
    parser.add_argument("-d", "--draft", metavar="NAME", help="also this drafter for it")
    parser.set_defaults(handler=_pull)

    summary = "list the models in draftline's and Hugging Face's caches and in Ollama's store"
    parser = commands.add_parser("list", aliases=["ls"], help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print them as JSON, with their files")
    parser.set_defaults(handler=_list)

    summary = "delete conversions and downloaded GGUF files"
    parser = commands.add_parser("rm", help=summary, description=summary)
    parser.add_argument("names", nargs="+", metavar="NAME", help="as `list` shows it, or as for -m")
    parser.set_defaults(handler=_remove)


def _pull(arguments: argparse.Namespace) -> int:
    if arguments.name is not None and arguments.model is not None:
        raise ValueError("name one model, either as NAME or with -m")
    print(target := resolve_target(arguments.model if arguments.name is None else arguments.name))
    if arguments.draft is not None:
        print(resolve_draft(arguments.draft, target))
    return 0


def _list(arguments: argparse.Namespace) -> int:
    from draftline.hub.inventory import entries

    found = entries()
    if arguments.json:
        print(json.dumps(list(map(asdict, found)), indent=2, default=str))
    elif found:
        rows = [("NAME", "KIND", "SIZE", "MODIFIED")]
        for entry in found:
            day = time.strftime("%Y-%m-%d", time.localtime(entry.modified))
            rows.append((entry.name, entry.kind, format_size(entry.size), day))
        print_table(rows)
    else:
        print("No models yet; `draftline pull OWNER/REPO` gets one.", file=sys.stderr)
    return 0


def _remove(arguments: argparse.Namespace) -> int:
    from draftline.hub import inventory

    # Every name is looked up first, so that a mistyped one deletes nothing.
    chosen = {e.files[0]: e for name in arguments.names for e in inventory.meant_by(name)}
    for entry in chosen.values():
        inventory.remove(entry)
        print(f"Deleted {entry.name} ({format_size(entry.size)})")
        if source := inventory.checkpoint_of(entry):
            print(
                f"Its {format_size(source.size)} of safetensors stay, since other tools may use "
                f"them; `hf cache rm model/{source.name}` deletes those."
            )
    return 0
