"""Runs the parts of `draftline bench` in order, and prints each as it ends."""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypeVar

import draftline
from draftline import _core
from draftline.bench import machine, report
from draftline.bench.concurrency import measure_concurrency
from draftline.bench.decoding import BUILT_IN_PROMPTS, WRONG, Contender, encode, measure_decoding
from draftline.bench.peer import Peer, PeerError
from draftline.bench.steps import Steps, measure_steps
from draftline.cli.options import draft_options, drafter_name, place_model, summarize
from draftline.draft_options import DraftOptions
from draftline.errors import ContextError, TemplateError, UnsupportedError
from draftline.hub.cache import display_name
from draftline.hub.resolve import resolve_target
from draftline.model import Model, choose_draft
from draftline.text.prompts import Prompt, read_prompts

T = TypeVar("T")


class _Results:
    """Prints text as it comes, or else one JSON object at the end."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._values: dict[str, Any] = {"steps": None, "decoding": None, "peer": None}
        self._skipped: list[str] = []

    def add(self, lines: Iterable[str], **values: object) -> None:
        self._values |= values
        if not self._as_json:
            print(*lines, sep="\n", flush=True)

    def skip(self, reason: str) -> None:
        self._skipped.append(reason)
        self.add([f"Skipped: {reason}"])

    def finish(self) -> None:
        if self._as_json:
            print(json.dumps(self._values | {"skipped": self._skipped}, indent=2))


def run(arguments: argparse.Namespace) -> int:
    """Returns 1 if a drafted reply differed from the plain one."""
    results = _Results(arguments.json)
    given = None if arguments.prompts is None else read_prompts(arguments.prompts)
    identical = True
    with ExitStack() as stack:
        model = stack.enter_context(_load(arguments, results))
        prompts = _choose_prompts(model, given, arguments, results)
        step_context = 0 if arguments.no_steps else arguments.context + max(arguments.rows)
        if step_context > model.context:
            raise ContextError(
                f"--context and --rows come to {step_context} tokens, "
                f"but the model's context is {model.context}"
            )
        lengths = [len(encode(model, prompt)) + arguments.max_tokens for prompt in prompts]
        contenders = _contenders(model, arguments, stack) if prompts else {}
        peer = _open_peer(model, max([step_context, *lengths]), arguments, results)
        if peer:
            stack.callback(peer.close)

        steps = None
        if not arguments.no_steps:
            steps, peer = _beside(peer, partial(_steps, model, arguments, results), results)
        if prompts:
            measure = partial(
                measure_decoding,
                contenders,
                prompts=prompts,
                max_tokens=arguments.max_tokens,
                draft_tokens=arguments.draft_tokens,
                temperature=arguments.temperature,
                ignore_eos=arguments.ignore_eos,
            )
            decoding, peer = _beside(peer, measure, results)
            identical = decoding.identical
            values = asdict(decoding) | {"identical": identical}
            results.add(["", *report.decoding_lines(decoding)], decoding=values)
        peak = machine.peak_resident_bytes()
        results.add(["", f"Peak resident memory: {peak / 1e6:,.0f} MB"], peak_resident_bytes=peak)
    results.finish()
    if steps and arguments.plot:
        from draftline.bench.plot import plot_steps

        plot_steps(steps, f"{display_name(model.path)} on {model.description}", arguments.plot)
    return 0 if identical else 1


def run_concurrency(arguments: argparse.Namespace) -> int:
    """Returns 1 if a reply in a batch differed from the solo plain one."""
    results = _Results(arguments.json)
    prompts = BUILT_IN_PROMPTS if arguments.prompts is None else read_prompts(arguments.prompts)
    with _load(arguments, results) as model:
        loads = measure_concurrency(
            model,
            prompts[: arguments.limit],
            arguments.concurrency,
            max_tokens=arguments.max_tokens,
            draft_tokens=arguments.draft_tokens,
            temperature=arguments.temperature,
        )
    results.add(["", *report.concurrency_lines(loads)], concurrency=list(map(asdict, loads)))
    results.finish()
    return 1 if any(load.differing_prompts for load in loads) else 0


def _load(arguments: argparse.Namespace, results: _Results) -> Model:
    # Downloading and converting are not part of the load time.
    target = resolve_target(arguments.model)
    draft = choose_draft(arguments.draft, target)
    options = draft_options(arguments)
    if arguments.compare and not isinstance(draft, Path):
        options = replace(options, lookup=None)  # it is meant for the drafters compared
    start = time.perf_counter()
    model = place_model(arguments, target, draft, options)
    seconds = time.perf_counter() - start
    results.add(
        [f"{summarize(model)}, loaded in {seconds:.2f} s"],
        version=draftline.__version__,
        model=str(target),
        draft=drafter_name(model),
        device=model.description,
        load_seconds=seconds,
    )
    return model


def _contenders(
    model: Model, arguments: argparse.Namespace, stack: ExitStack
) -> dict[str, Contender]:
    """Each further drafter comes with a copy of the target."""
    length = arguments.draft_tokens
    contenders = {"plain": Contender(model, False)}
    if model.draft is not None:
        contenders["ngram"] = Contender(model, "ngram", length)
    if isinstance(model.draft, Path):
        contenders["drafter"] = Contender(model, True, length)
    own = list(contenders)[-1]
    for fixed in arguments.lengths or ():
        contenders[f"{own} at {fixed}"] = Contender(model, True, fixed)
    for name in arguments.compare or ():
        short = Path(name).name
        label = f"{name} (compared)" if short in contenders else short
        if name == WRONG:
            contenders[label] = Contender(model, WRONG, length)
            continue
        draft = choose_draft(name, model.path)
        lookup = arguments.draft_lookup if isinstance(draft, Path) else None
        other = place_model(arguments, model.path, draft, DraftOptions(lookup=lookup))
        contenders[label] = Contender(stack.enter_context(other), True, length)
    for contender in contenders.values():
        contender.session([]).close()  # refuses a bad length before anything is timed
    return contenders


def _choose_prompts(
    model: Model, given: list[Prompt] | None, arguments: argparse.Namespace, results: _Results
) -> Sequence[Prompt]:
    if arguments.no_prompts:
        return []
    try:
        # A model without a tokenizer has random weights, whose acceptance would mean nothing.
        model.tokenizer.chat_template  # noqa: B018 (raises if there is none)
    except (UnsupportedError, TemplateError) as error:
        if given or arguments.no_steps:
            raise
        results.skip(f"acceptance and speed-up: {error}")
        return []
    return (given or BUILT_IN_PROMPTS)[: arguments.limit]


def _open_peer(
    model: Model, context: int, arguments: argparse.Namespace, results: _Results
) -> Peer | None:
    if arguments.no_peer:
        return None
    if find_spec("llama_cpp") is None:
        results.skip("llama.cpp: the llama-cpp-python package is not installed")
        return None
    threads = arguments.threads or _core.default_threads()
    try:
        peer = Peer(model.path, context, threads, gpu=model.device == "cuda")
    except PeerError as error:
        results.skip(str(error))
        return None
    name = f"llama-cpp-python {peer.version}, {threads} threads"
    results.add([f"llama.cpp is {name}"], peer=name)
    return peer


def _beside(
    peer: Peer | None, measure: Callable[[Peer | None], T], results: _Results
) -> tuple[T, Peer | None]:
    """The measurement and the peer. If the peer fails, it is dropped and the part starts again."""
    if peer:
        try:
            return measure(peer), peer
        except PeerError as error:
            results.skip(str(error))
            peer.close()
    return measure(None), None


def _steps(
    model: Model, arguments: argparse.Namespace, results: _Results, peer: Peer | None
) -> Steps:
    if arguments.bandwidth is None:
        bandwidth = machine.measure_bandwidth(model.device, arguments.threads)
    else:
        bandwidth = arguments.bandwidth * 1e9
    steps = measure_steps(
        model,
        peer,
        rows=arguments.rows,
        context=arguments.context,
        repeats=arguments.repeats,
        bandwidth=bandwidth,
    )
    results.add(["", *report.steps_lines(steps)], steps=asdict(steps))
    return steps
