"""`draftline run`: streams the reply to one prompt, or starts a chat."""

import argparse
import os
import re
import stat
import sys
import threading
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from draftline.cli.chat import Chat
from draftline.cli.display import waiting
from draftline.cli.generation import add_generation_options, generation_options, template_options
from draftline.cli.options import add_model_options, drafter_name, load_model, summarize, warn
from draftline.hub import ollama
from draftline.model import Model
from draftline.reply import Cycle, Reply
from draftline.session import Session, Stream
from draftline.task import Messages
from draftline.text.records import decode_text
from draftline.text.terminal import escape, unescaped

_QUIET_SECONDS = 3
# A path, a hub name, a URL, Ollama's name:tag, or a model file.
_MODEL_NAME = re.compile(r"(?=.*[a-z])[\w.~-]*[/:][\w./:-]+|\S+\.(gguf|safetensors)", re.A | re.I)


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "stream a reply to a prompt, or with no prompt, chat"
    parser = commands.add_parser("run", help=summary, description=summary)
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="follows any piped text; - is that text alone")
    add("--commit", choices=("direct", "replay"), default="direct", help="replay is a slow audit")
    add("--trace", action="store_true", help="list each pass's drafts on stderr after the reply")
    add_generation_options(parser, seed="default: a fresh one for each reply")
    add_model_options(parser)
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.raw and arguments.prompt is None:
        raise ValueError("--raw needs a prompt")
    if arguments.choices and arguments.prompt is None:
        raise ValueError("--choices takes every word after it, so put PROMPT first")
    options = generation_options(arguments) | template_options(arguments)
    sys.stdin = sys.stdin or Path(os.devnull).open()  # noqa: SIM115 (the caller closed it)
    prompt = None if arguments.prompt is None else _read_prompt(arguments)
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    with load_model(arguments) as model:
        session = model.session(arguments.context, True, arguments.draft_tokens, arguments.commit)
        answer = partial(_answer, model, session, options)
        if prompt is None:
            print(summarize(model), file=sys.stderr)
            Chat(answer, system).run()
        else:
            answer(prompt if arguments.raw else [*system, {"role": "user", "content": prompt}])
    return 0


def _read_prompt(arguments: argparse.Namespace) -> str:
    """The text piped to stdin, followed by PROMPT."""
    typed: str = "" if arguments.prompt == "-" else arguments.prompt
    is_checkpoint = typed and os.access(Path(typed, "config.json"), os.F_OK)
    is_model = is_checkpoint or _MODEL_NAME.fullmatch(typed) or ollama.find(typed)
    if arguments.model is None and is_model:
        raise ValueError(f"{typed} looks like a model: use -m {typed}, or pipe it in as a prompt")
    piped = ""
    if arguments.prompt == "-" or not stat.S_ISCHR(os.fstat(0).st_mode):  # a pipe or a file
        hint = threading.Timer(_QUIET_SECONDS, warn, ["waiting for stdin; </dev/null skips it"])
        if typed:
            hint.start()
        try:
            piped = decode_text(sys.stdin.buffer.read(), "stdin")
        finally:
            hint.cancel()
        if typed and not piped.strip():
            warn("stdin is empty, so the model gets PROMPT alone")
    if not (piped + typed).strip():
        raise ValueError("the prompt is empty")
    if arguments.raw:
        return piped + typed
    piped = re.sub("\r\n?", "\n", piped)
    return f"{piped.rstrip()}\n\n{typed}" if piped.strip() and typed else typed or piped


def _answer(
    model: Model, session: Session, options: dict[str, Any], prompt: str | Messages
) -> Reply:
    """Prints the reply on stdout as it comes, and then its statistics on stderr."""
    stream = session.stream(prompt, **options)
    _print_stream(stream)
    assert stream.reply is not None
    for step in stream.reply.trace or ():
        print(_trace_line(model, step), file=sys.stderr)
    print(_statistics(model, stream.reply, options), file=sys.stderr)
    return stream.reply


def _print_stream(stream: Stream) -> None:
    """A pipe gets the exact text. A terminal gets it escaped, with the thinking dimmed."""
    out, gap = unescaped(sys.stdout), ""
    terminal = out.isatty()
    try:
        with waiting(lambda: "Reading the prompt: {:,} of {:,} tokens".format(*stream.progress)):
            first = next(stream)
        for chunk in chain([first], stream):
            if terminal and chunk.reasoning:
                out.write(f"\x1b[2m{escape(chunk.reasoning)}\x1b[0m")
                gap = "\n" if chunk.reasoning.endswith("\n") else "\n\n"
            if terminal and chunk.content:
                out.write(gap + escape(chunk.content))
                gap = ""
            print("" if terminal else chunk.text, end="", file=out, flush=True)
    finally:
        if terminal or stream.reply:  # on a terminal, an error too starts its own line
            print(flush=True)


def _trace_line(model: Model, step: Cycle) -> str:
    """One speculative step. A bar divides the accepted drafts from the rest."""
    decode = partial(model.tokenizer.decode, special=True, continuation=True)
    words = [repr(decode([id])) for id in step.drafts]
    if words:
        words.insert(step.accepted, "|")
    return (
        f"{step.position:6} {step.source or 'plain':7} {step.accepted:2}/{len(step.drafts):<2} "
        f"{step.draft_seconds * 1e3:6.2f} + {step.verify_seconds * 1e3:.2f} ms  {' '.join(words)}"
    ).rstrip()


def _statistics(model: Model, reply: Reply, options: dict[str, Any]) -> str:
    stats = reply.stats
    count = stats.generated_tokens
    parts = [
        f"{count} tokens at {stats.tokens_per_second:.1f} tokens/s on {model.description}",
        f"{stats.acceptance_length:.2f} tokens per pass",
        f"prompt of {stats.prompt_tokens} in {stats.prefill_seconds:.2f} s",
    ]
    if stats.drafted:
        parts.insert(2, f"{stats.draft_seconds / stats.decode_seconds:.0%} of the time drafting")
        parts.append(f"draft {drafter_name(model)}")
    if options.get("temperature", options.get("sampling")):
        parts.append(f"seed {reply.seed}")
    if reply.finish_reason == "length":
        limit = f"-n {count}" if count == options.get("max_tokens") else "the end of the context"
        parts.append(f"cut off at {limit}")
    return f"[{', '.join(parts)}]"
