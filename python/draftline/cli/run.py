"""`draftline run`: streams a reply, or holds a chat."""

import argparse
import sys
from contextlib import suppress
from dataclasses import fields

from draftline.cli.options import add_model_options, at_least, load_model
from draftline.errors import ContextError
from draftline.model import Model
from draftline.reply import Cycle, Reply
from draftline.session import Session
from draftline.task import Messages, Options


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "stream a reply to a prompt, or with no prompt, chat"
    parser = commands.add_parser("run", help=summary, description=summary)
    add = parser.add_argument
    add("prompt", nargs="?", metavar="PROMPT", help="a message, or - to read it from stdin")
    form = parser.add_mutually_exclusive_group().add_argument
    form("--system", metavar="TEXT", help="the system message")
    form("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add("--context", type=at_least(1), metavar="N", help="most tokens (default: the model's)")
    add(
        "--commit",
        choices=("direct", "replay"),
        default="direct",
        help="replay decodes accepted tokens again, as a slow audit (default: %(default)s)",
    )
    add("--trace", action="store_true", help="list each pass's drafts on stderr after the reply")
    add_model_options(parser)

    add = parser.add_argument_group("sampling").add_argument
    add("-n", "--max-tokens", type=int, default=1024, metavar="N", help="default: %(default)s")
    add("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, default=0, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, default=1.0, metavar="P", help="keep this much probability")
    add("--min-p", type=float, default=0.0, metavar="P", help="keep tokens within P of the best")
    add("--repetition-penalty", type=float, default=1.0, metavar="X", help="default: 1, for none")
    add("--presence-penalty", type=float, default=0.0, metavar="X", help="from -2 to 2")
    add("--frequency-penalty", type=float, default=0.0, metavar="X", help="from -2 to 2")
    add("--seed", type=int, metavar="N", help="default: a fresh one for each reply")
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", help="go on past an end token")
    parser.set_defaults(handler=_run, logprobs=None, stop_token_ids=())


def _run(arguments: argparse.Namespace) -> int:
    prompt = sys.stdin.read() if arguments.prompt == "-" else arguments.prompt
    if arguments.raw and prompt is None:
        raise ValueError("--raw needs a prompt")
    system = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    with load_model(arguments) as model:
        session = model.session(arguments.context, True, arguments.draft_tokens, arguments.commit)
        if prompt is None:
            _chat(model, session, system, arguments)
        elif arguments.raw:
            _answer(model, session, prompt, arguments)
        else:
            _answer(model, session, [*system, {"role": "user", "content": prompt}], arguments)
    return 0


def _chat(model: Model, session: Session, opening: Messages, arguments: argparse.Namespace) -> None:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (gives input() line editing)
        print("Ctrl-C drops a reply, /reset starts afresh, Ctrl-D leaves.", file=sys.stderr)
    messages = opening
    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if line == "/reset":
            messages = opening
        elif line:
            asked = [*messages, {"role": "user", "content": line}]
            try:
                reply = _answer(model, session, asked, arguments)
                messages = [*asked, {"role": "assistant", "content": reply.text}]
            except (KeyboardInterrupt, ContextError) as error:
                if not interactive:
                    raise
                print(f"\n[{str(error) or 'dropped'}]", file=sys.stderr)


def _answer(
    model: Model, session: Session, prompt: str | Messages, arguments: argparse.Namespace
) -> Reply:
    options = {field.name: getattr(arguments, field.name) for field in fields(Options)}
    stream = session.stream(prompt, **options)
    for chunk in stream:
        print(chunk.text, end="", flush=True)
    print(flush=True)
    assert stream.reply is not None
    for cycle in stream.reply.trace or ():
        print(_trace_line(model, cycle), file=sys.stderr)
    print(_summary(stream.reply, sampled=arguments.temperature > 0), file=sys.stderr)
    return stream.reply


def _trace_line(model: Model, cycle: Cycle) -> str:
    """A bar divides the accepted drafts from the rest."""
    words = [
        repr(model.tokenizer.decode([id], special=True, continuation=True)) for id in cycle.drafts
    ]
    if words:
        words.insert(cycle.accepted, "|")
    return (
        f"{cycle.position:6} {cycle.source or 'plain':7} {cycle.accepted:2}/{len(cycle.drafts):<2} "
        f"{cycle.draft_seconds * 1e3:6.2f} + {cycle.verify_seconds * 1e3:.2f} ms  {' '.join(words)}"
    ).rstrip()


def _summary(reply: Reply, sampled: bool) -> str:
    stats = reply.stats
    parts = [
        f"{stats.generated_tokens} tokens at {stats.tokens_per_second:.1f} tokens/s",
        f"{stats.acceptance_length:.2f} tokens per pass",
        f"prompt of {stats.prompt_tokens} in {stats.prefill_seconds:.2f} s",
    ]
    if stats.drafted:
        parts.insert(2, f"{stats.draft_seconds / stats.decode_seconds:.0%} of the time drafting")
    if sampled:
        parts.append(f"seed {reply.seed}")
    if reply.finish_reason == "length":
        parts.append("cut off at the length limit")
    return f"[{', '.join(parts)}]"
