"""`draftline run`: streams the reply to one prompt, or starts a chat."""

import argparse
import os
import re
import stat
import sys
import threading
from dataclasses import fields
from functools import partial
from pathlib import Path

from draftline.cli.chat import Chat
from draftline.cli.options import add_model_options, at_least, load_model, summarize, warn
from draftline.hub import ollama
from draftline.model import Model
from draftline.options import Options
from draftline.reply import Cycle, Reply
from draftline.session import Session, Stream
from draftline.task import Messages
from draftline.text.records import decode_text
from draftline.text.terminal import escape, unescaped

_OPEN_ENDED_TOKENS = 1024  # the limit for a reply that may have no end token
_QUIET_SECONDS = 3
# A path, a hub name, a URL, Ollama's name:tag, or a model file.
_MODEL_NAME = re.compile(r"(?=.*[a-z])[\w.~-]*[/:][\w./:-]+|\S+\.(gguf|safetensors)", re.A | re.I)


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "stream a reply to a prompt, or with no prompt, chat"
    parser = commands.add_parser("run", help=summary, description=summary)
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="follows any piped text; - is that text alone")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--system", metavar="TEXT", help="the system message")
    form("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--context", type=at_least(1), metavar="N", help="most tokens (default: the model's)")
    add("--commit", choices=("direct", "replay"), default="direct", help="replay is a slow audit")
    add("--trace", action="store_true", help="list each pass's drafts on stderr after the reply")
    add_model_options(parser)

    add = parser.add_argument_group("sampling").add_argument
    limit = f"default: no limit, or {_OPEN_ENDED_TOKENS} with --raw or --ignore-eos"
    add("-n", "--max-tokens", type=int, metavar="N", help=limit)
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep this much probability")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="default: 1, for none")
    add("--presence-penalty", type=float, metavar="X", help="from -2 to 2")
    add("--frequency-penalty", type=float, metavar="X", help="from -2 to 2")
    add("--seed", type=int, metavar="N", help="default: a fresh one for each reply")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past an end token")
    parser.set_defaults(handler=_run)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.raw and arguments.prompt is None:
        raise ValueError("--raw needs a prompt")
    if arguments.max_tokens is None and (arguments.raw or arguments.ignore_eos):
        arguments.max_tokens = _OPEN_ENDED_TOKENS
    sys.stdin = sys.stdin or Path(os.devnull).open()  # noqa: SIM115 (the caller closed it)
    prompt = None if arguments.prompt is None else _read_prompt(arguments)
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    with load_model(arguments) as model:
        session = model.session(arguments.context, True, arguments.draft_tokens, arguments.commit)
        answer = partial(_answer, model, session, arguments)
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
    piped = piped.replace("\r\n", "\n")
    return f"{piped.rstrip()}\n\n{typed}" if piped.strip() and typed else typed or piped


def _answer(
    model: Model, session: Session, arguments: argparse.Namespace, prompt: str | Messages
) -> Reply:
    """Prints the reply on stdout as it comes, and then its statistics on stderr."""
    given = {field.name: getattr(arguments, field.name, None) for field in fields(Options)}
    stream = session.stream(prompt, **{k: value for k, value in given.items() if value is not None})
    _print_stream(stream)
    assert stream.reply is not None
    for step in stream.reply.trace or ():
        print(_trace_line(model, step), file=sys.stderr)
    print(_statistics(model, stream.reply, arguments), file=sys.stderr)
    return stream.reply


def _print_stream(stream: Stream) -> None:
    """A pipe gets the exact text. A terminal gets it escaped, with the thinking dimmed."""
    out, gap = unescaped(sys.stdout), ""
    terminal = out.isatty()
    try:
        for chunk in stream:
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


def _statistics(model: Model, reply: Reply, arguments: argparse.Namespace) -> str:
    stats = reply.stats
    count = stats.generated_tokens
    parts = [
        f"{count} tokens at {stats.tokens_per_second:.1f} tokens/s on {model.description}",
        f"{stats.acceptance_length:.2f} tokens per pass",
        f"prompt of {stats.prompt_tokens} in {stats.prefill_seconds:.2f} s",
    ]
    if stats.drafted:
        parts.insert(2, f"{stats.draft_seconds / stats.decode_seconds:.0%} of the time drafting")
    if arguments.temperature:
        parts.append(f"seed {reply.seed}")
    if reply.finish_reason == "length":
        limit = f"-n {count}" if count == arguments.max_tokens else "the end of the context"
        parts.append(f"cut off at {limit}")
    return f"[{', '.join(parts)}]"
