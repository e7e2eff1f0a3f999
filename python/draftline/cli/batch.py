"""`draftline batch`: answers a prompt file, and goes on where it stopped when it is repeated."""

import argparse
import json
import os
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

from draftline.batch import CONCURRENCY
from draftline.cli.generation import add_generation_options, generation_options, template_options
from draftline.cli.options import (
    add_model_options,
    add_replicas_option,
    at_least,
    load_model,
    open_replicas,
    summarize,
    warn,
)
from draftline.hub.cache import digest
from draftline.job.formats import MAX_SAMPLES, Item, Settings, unread_keys
from draftline.job.output import Output
from draftline.job.worker import Answerer, Worker, answer_in_order
from draftline.text.records import STDIN, Record, read_records

_MOST_KEYS_NAMED = 8


def register(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    summary = "answer a file of prompts as JSON Lines; repeat the command to resume it"
    parser = commands.add_parser("batch", help=summary, description=summary)
    add = parser.add_argument
    add("prompts", type=Path, metavar="PROMPTS", help="JSON Lines, JSON, .txt or OpenAI's format")
    add("-o", "--output", type=Path, metavar="FILE", help="default: stdout, which cannot resume")
    add("--samples", type=at_least(1), default=1, metavar="N", help="replies to each prompt (1)")
    add("--logprobs", type=at_least(0), metavar="N", help="of each token, with N alternatives")
    at_once = "replies that share a step (%(default)s)"
    add("--concurrency", type=at_least(1), default=CONCURRENCY, metavar="N", help=at_once)
    add("--cache-tokens", type=at_least(1), metavar="N", help="in all KV caches together")
    add_replicas_option(parser)
    add_generation_options(parser, seed="from which each reply's own is derived (default: 0)")
    add_model_options(parser)
    parser.set_defaults(handler=_batch)


def _batch(arguments: argparse.Namespace) -> int:
    source, settings = arguments.prompts, _settings(arguments)
    status = os.fstat(0) if source == STDIN else source.stat()
    is_file = stat.S_ISREG(status.st_mode)
    # Counting reads the whole file, so one that cannot be read is refused before any work.
    only_once = source == STDIN or not (is_file or source.is_dir())
    total = None if only_once else sum(1 for _ in read_records(source))
    mode = 0o600 | status.st_mode & 0o066 if is_file else 0o666  # private stays private
    with ExitStack() as stack:
        output = stack.enter_context(closing(Output(arguments.output, mode)))
        answerer = _open_answerer(arguments, settings, stack)
        print(answerer.description, file=sys.stderr)
        job = (answerer.identity.model, answerer.identity.settings, answerer.context, settings)
        records = enumerate(_naming_unread_keys(read_records(source)))
        items = (Item(n, digest(job, n, record.value), record) for n, record in records)
        _run(answerer, output.resume(items), output, total)
    if output.first_error:
        warn(f"the first error is at {output.first_error}")
    if len(output.fingerprints) > 1:
        warn("the lines were made by several builds or devices; see their fingerprints")
    return 1 if output.errors == output.lines else 0


def _naming_unread_keys(records: Iterator[Record]) -> Iterator[Record]:
    """Warns of each key at its first record, since it may be a misspelled option or a question."""
    named = set[str]()
    for record in records:
        if new := sorted(unread_keys(record) - named)[: _MOST_KEYS_NAMED - len(named)]:
            named.update(new)
            keys = ", ".join(map(json.dumps, new))
            warn(f"{record.place}: the model does not get {keys}, which the output only repeats")
        yield record


def _open_answerer(arguments: argparse.Namespace, settings: Settings, stack: ExitStack) -> Answerer:
    if arguments.replicas == 1:
        return stack.enter_context(closing(_open_worker(arguments, settings)))
    cluster = stack.enter_context(open_replicas(arguments))
    from draftline.replicas.job import Replicas

    return Replicas(cluster, partial(_open_worker, arguments, settings))


def _open_worker(arguments: argparse.Namespace, settings: Settings) -> Worker:
    model, limits = load_model(arguments), ("concurrency", "cache_tokens", "draft_tokens")
    given = {name: getattr(arguments, name) for name in limits}
    return Worker(model, summarize(model), settings, **given)


def _settings(arguments: argparse.Namespace) -> Settings:
    if arguments.samples > MAX_SAMPLES:
        raise ValueError(f"--samples must be at most {MAX_SAMPLES}")
    options = generation_options(arguments)
    if arguments.samples > 1 and not (options.get("temperature") or options.get("sampling")):
        warn("greedy replies are all the same; give --temperature")
    seed, template = options.pop("seed", 0), template_options(arguments)
    return Settings(
        options,
        template,
        arguments.system,
        arguments.raw,
        arguments.samples,
        seed,
        arguments.context,
    )


def _run(answerer: Answerer, items: Iterator[Item], output: Output, total: int | None) -> None:
    from tqdm import tqdm

    earlier, tokens, start = output.lines, 0, time.monotonic()
    try:
        with tqdm(total=total, initial=earlier, unit="record", leave=False, disable=None) as bar:
            for lines, new_tokens in answer_in_order(answerer, items):
                output.write(lines)
                tokens += new_tokens
                bar.set_postfix_str(f"{tokens / (time.monotonic() - start):,.0f} tokens/s", False)
                bar.update(len(lines))
    finally:
        facts = [f"{output.lines} of {total} records" if total else f"{output.lines} records"]
        facts += [f"{earlier} from an earlier run"] * bool(earlier)
        facts += [f"{output.errors} with an error"] * bool(output.errors)
        facts.append(f"{tokens:,} tokens at {tokens / (time.monotonic() - start):,.1f} tokens/s")
        print(f"[{', '.join(facts)}]", file=sys.stderr)
