"""Runs the parts of `draftline bench` in order: loads the models, measures and prints."""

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
from draftline.bench.baseline import Baseline, BaselineError
from draftline.bench.concurrency import measure_concurrency
from draftline.bench.decoding import BUILT_IN_PROMPTS, WRONG, Setup, measure_decoding
from draftline.bench.steps import measure_steps
from draftline.cli.options import draft_options, drafter_name, place_model, summarize
from draftline.draft_options import DraftOptions
from draftline.errors import ContextError, TemplateError, UnsupportedError
from draftline.hub.cache import display_name
from draftline.hub.resolve import resolve_target
from draftline.model import Model, choose_draft
from draftline.task import Options
from draftline.text.prompts import Prompt, read_prompts

T = TypeVar("T")


class Benchmark:
    """Prints each part as it ends, or with --json, one object at the end."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._results: dict[str, Any] = dict.fromkeys(["steps", "decoding", "peer"])
        self._results["skipped"] = []
        self._open = ExitStack()
        self._baseline: Baseline | None = None

    def run(self) -> int:
        """Returns 1 if a drafted or batched reply differed from the plain one."""
        arguments = self._arguments
        given = None if arguments.prompts is None else read_prompts(arguments.prompts)
        options = Options(
            max_tokens=arguments.max_tokens,
            temperature=arguments.temperature,
            ignore_eos=bool(arguments.ignore_eos),
        )
        with self._open:
            model = self._load()
            prompts = self._choose_prompts(model, given)
            measure = self._batches if arguments.concurrency else self._single_requests
            identical = measure(model, prompts, options)
        if arguments.json:
            print(json.dumps(self._results, indent=2))
        return 0 if identical else 1

    def _batches(self, model: Model, prompts: Sequence[Prompt], options: Options) -> bool:
        levels, length = self._arguments.concurrency, self._arguments.draft_tokens
        loads = measure_concurrency(model, prompts, levels, options, length)
        self._report(["", *report.concurrency_lines(loads)], concurrency=list(map(asdict, loads)))
        return not any(load.differing_prompts for load in loads)

    def _single_requests(self, model: Model, prompts: Sequence[Prompt], options: Options) -> bool:
        arguments, steps, identical = self._arguments, None, True
        step_context = 0 if arguments.no_steps else arguments.context + max(arguments.rows)
        if step_context > model.context:
            raise ContextError(
                f"--context and --rows come to {step_context} tokens, "
                f"but the model's context is {model.context}"
            )
        setups = self._setups(model) if prompts else {}
        if not arguments.no_peer:
            ids = (model.tokenizer.encode_chat(prompt.messages) for prompt in prompts)
            lengths = [len(each) + arguments.max_tokens for each in ids]
            self._start_baseline(model, max([step_context, *lengths]))
        if not arguments.no_steps:
            given = arguments.bandwidth and arguments.bandwidth * 1e9
            bandwidth = given or machine.measure_bandwidth(model.device, arguments.threads)
            sizes = {name: getattr(arguments, name) for name in ("rows", "context", "repeats")}
            steps = self._measure(partial(measure_steps, model, bandwidth=bandwidth, **sizes))
            self._report(["", *report.steps_lines(steps)], steps=asdict(steps))
        if prompts:
            length = arguments.draft_tokens
            decoding = self._measure(partial(measure_decoding, setups, prompts, options, length))
            identical = decoding.identical
            self._report(["", *report.decoding_lines(decoding)], decoding=asdict(decoding))
        peak = machine.peak_resident_bytes()
        self._report(["", f"Peak resident memory: {peak / 1e6:,.0f} MB"], peak_resident_bytes=peak)
        if steps and arguments.plot:
            from draftline.bench.plot import plot_steps

            plot_steps(steps, f"{display_name(model.path)} on {model.description}", arguments.plot)
        return identical

    def _load(self) -> Model:
        arguments = self._arguments
        target = resolve_target(arguments.model)  # downloads and converts, before the clock starts
        draft, options = choose_draft(arguments.draft, target), draft_options(arguments)
        if arguments.compare and not isinstance(draft, Path):
            options = replace(options, lookup=None)  # it is meant for the drafters compared
        start = time.perf_counter()
        model = self._open.enter_context(place_model(arguments, target, draft, options))
        seconds = time.perf_counter() - start
        self._report(
            [f"{summarize(model)}, loaded in {seconds:.2f} s"],
            version=draftline.__version__,
            model=str(target),
            draft=drafter_name(model),
            device=model.description,
            load_seconds=seconds,
        )
        return model

    def _choose_prompts(self, model: Model, given: list[Prompt] | None) -> Sequence[Prompt]:
        if self._arguments.no_prompts:
            return []
        try:
            # A model without a tokenizer has random weights, whose acceptance would mean nothing.
            model.tokenizer.chat_template  # noqa: B018 (raises if there is none)
        except (UnsupportedError, TemplateError) as error:
            if given or self._arguments.no_steps or self._arguments.concurrency:
                raise
            self._skip(f"acceptance and speed-up: {error}")
            return []
        return (given or BUILT_IN_PROMPTS)[: self._arguments.limit]

    def _setups(self, model: Model) -> dict[str, Setup]:
        """The ways of decoding to compare. Each further drafter loads the target again."""
        arguments, length = self._arguments, self._arguments.draft_tokens
        setups = {"plain": Setup(model, False)}
        if model.draft is not None:
            setups["ngram"] = Setup(model, "ngram", length)
        if isinstance(model.draft, Path):
            setups["drafter"] = Setup(model, True, length)
        own = list(setups)[-1]
        setups |= {f"{own} at {n}": Setup(model, True, n) for n in arguments.lengths or ()}
        for name in arguments.compare or ():
            label = f"{name} (compared)" if Path(name).name in setups else Path(name).name
            if name == WRONG:
                setups[label] = Setup(model, WRONG, length)
                continue
            draft = choose_draft(name, model.path)
            lookup = arguments.draft_lookup if isinstance(draft, Path) else None
            other = place_model(arguments, model.path, draft, DraftOptions(lookup=lookup))
            setups[label] = Setup(self._open.enter_context(other), True, length)
        for setup in setups.values():
            setup.session([]).close()  # refuses a bad length before anything is timed
        return setups

    def _start_baseline(self, model: Model, context: int) -> None:
        if find_spec("llama_cpp") is None:
            return self._skip("llama.cpp: the llama-cpp-python package is not installed")
        threads = self._arguments.threads or _core.default_threads()
        self._baseline = Baseline(model.path, context, threads, gpu=model.device == "cuda")
        self._open.callback(self._baseline.close)
        if version := self._measure(lambda baseline: baseline and baseline.receive()):
            name = f"llama-cpp-python {version}, {threads} threads"
            self._report([f"llama.cpp is {name}"], peer=name)

    def _measure(self, part: Callable[[Baseline | None], T]) -> T:
        """If llama.cpp fails, it is dropped and the part starts again without it."""
        if self._baseline:
            try:
                return part(self._baseline)
            except BaselineError as error:
                self._skip(str(error))
                self._baseline.close()
                self._baseline = None
        return part(None)

    def _report(self, lines: Iterable[str], **values: object) -> None:
        self._results |= values
        if not self._arguments.json:
            print(*lines, sep="\n", flush=True)

    def _skip(self, reason: str) -> None:
        self._report([f"Skipped: {reason}"], skipped=[*self._results["skipped"], reason])
