"""Runs the parts of `draftline bench` in order: loads the models, measures and prints."""

import argparse
import json
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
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
from draftline.bench.llama_server import LlamaServer
from draftline.bench.options import USUAL_OPTIONS, USUAL_SCHEMA, measure_options
from draftline.bench.steps import Steps, measure_steps
from draftline.cli.display import describe_fit, waiting
from draftline.cli.options import (
    draft_options,
    drafter_name,
    place_model,
    summarize,
    wanted_context,
)
from draftline.draft_options import DraftOptions
from draftline.errors import ContextError, DeviceError, TemplateError, UnsupportedError
from draftline.hub.cache import display_name
from draftline.hub.drafters import choose_draft
from draftline.hub.resolve import repository_of, resolve_target
from draftline.model import KV_TYPES, Model
from draftline.options import Options
from draftline.text.prompts import Prompt, read_prompts

T = TypeVar("T")

_NEED_PROMPTS = ("no_steps", "concurrency", "peer_server")


class Benchmark:
    """Prints the verdict and then the parts' details, or with --json, one object."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._results: dict[str, Any] = dict.fromkeys(["steps", "decoding", "peer"])
        self._results["skipped"] = []
        self._lines: list[str] = []
        self._fit_line = ""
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
            self._open.callback(self._print_lines)  # an error or Ctrl-C loses no finished part
            model = self._load()
            self._print_lines()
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
        arguments, decoding = self._arguments, None
        step_context = 0 if arguments.no_steps else arguments.context + max(arguments.rows)
        if step_context > model.context:
            raise ContextError(
                f"--context and --rows come to {step_context} tokens, "
                f"but the model's context is {model.context}"
            )
        if arguments.draft_tokens and not prompts:
            if model.draft == "ngram":
                raise ValueError("--draft-tokens has no effect on steps with n-gram lookup")
            model.session(draft_tokens=arguments.draft_tokens).close()  # refuses a bad length
        setups = self._setups(model) if prompts else {}
        servers = []
        if not arguments.no_peer:
            ids = (model.tokenizer.encode_chat(prompt.messages) for prompt in prompts)
            context = max([step_context, *(len(each) + arguments.max_tokens for each in ids)])
            threads = arguments.threads or _core.default_threads()
            with waiting(lambda: "Loading the model in llama.cpp"):
                for command in arguments.peer_server or ():
                    server = LlamaServer(command, model, context, threads)
                    servers.append(self._open.enter_context(closing(server)))
                self._start_baseline(model, context, threads)
        with waiting(lambda: "Timing single steps"):
            steps = None if arguments.no_steps else self._steps(model)
        if prompts:
            length = arguments.draft_tokens
            decode = partial(measure_decoding, setups, prompts, options, length, servers)
            decoding = self._measure(decode)
            self._report(["", *report.decoding_lines(decoding)], decoding=asdict(decoding))
        peak = machine.peak_resident_bytes()
        self._report(["", f"Peak resident memory: {peak / 1e6:,.0f} MB"], peak_resident_bytes=peak)
        builds = [self._results.get("peer_build"), *(server.build for server in servers)]
        caveat = report.build_caveat(model.description, filter(None, builds))
        self._lines[:0] = [*report.verdict_lines(steps, decoding), self._fit_line, *caveat]
        if steps and arguments.plot:
            from draftline.bench.plot import plot_steps

            plot_steps(steps, f"{display_name(model.path)} on {model.description}", arguments.plot)
        return decoding is None or decoding.identical

    def _steps(self, model: Model) -> Steps:
        arguments = self._arguments
        given = arguments.bandwidth and arguments.bandwidth * 1e9
        bandwidth = given or machine.measure_bandwidth(model.device, arguments.threads)
        sizes = {name: vars(arguments)[name] for name in ("context", "repeats", "draft_tokens")}
        steps = self._measure(
            partial(measure_steps, model, rows=arguments.rows, bandwidth=bandwidth, **sizes)
        )
        self._report(["", *report.steps_lines(steps)], steps=asdict(steps))
        if arguments.options is not None:
            usual = USUAL_OPTIONS + [USUAL_SCHEMA] * model.has_tokenizer
            timed = measure_options(model, arguments.options or usual, **sizes)
            self._report(["", *report.options_lines(timed)], options=list(map(asdict, timed)))
        return steps

    def _load(self) -> Model:
        arguments = self._arguments
        target = resolve_target(arguments.model, arguments.lora)  # before the clock starts
        repository, options = repository_of(arguments.model), draft_options(arguments)
        draft = choose_draft(arguments.draft, target, repository, arguments.device)
        if arguments.compare and draft in ("ngram", None):
            options = replace(options, lookup=None)  # it is meant for the drafters compared
        draft_file = draft if isinstance(draft, Path) else target if draft == "mtp" else None
        device = _core.DeviceOptions(
            arguments.device,
            kv_type=KV_TYPES[arguments.kv_cache],
            gpu_memory=arguments.gpu_memory,
            context=wanted_context(arguments),
        )
        fit = _core.fit(device, target, draft_file)
        self._fit_line = f"Fits:    {describe_fit(fit)}"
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
            longest_context=fit.longest_context,
        )
        return model

    def _choose_prompts(self, model: Model, given: list[Prompt] | None) -> Sequence[Prompt]:
        if self._arguments.no_prompts:
            return []
        try:
            # A model without a tokenizer has random weights, whose acceptance would mean nothing.
            model.tokenizer.chat_template  # noqa: B018 (raises if there is none)
        except (UnsupportedError, TemplateError) as error:
            if given or any(vars(self._arguments)[name] for name in _NEED_PROMPTS):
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
        if model.draft not in ("ngram", None):
            setups["drafter"] = Setup(model, True, length)
        own = list(setups)[-1]
        setups |= {f"{own} at {n}": Setup(model, True, n) for n in arguments.lengths or ()}
        for name in arguments.compare or ():
            label = f"{name} (compared)" if Path(name).name in setups else Path(name).name
            if name == WRONG:
                setups[label] = Setup(model, WRONG, length)
                continue
            draft = choose_draft(name, model.path)
            lookup = arguments.draft_lookup if draft not in ("ngram", None) else None
            other = place_model(arguments, model.path, draft, DraftOptions(lookup=lookup))
            setups[label] = Setup(self._open.enter_context(other), True, length)
            if model.offloading or other.offloading:
                raise DeviceError("--compare loads the target again, and the copies do not all fit")
        for setup in setups.values():
            setup.session([]).close()  # refuses a bad length before anything is timed
        return setups

    def _start_baseline(self, model: Model, context: int, threads: int) -> None:
        if model.offloading:
            return self._skip("llama.cpp's steps; only its programs offload, so use --peer-server")
        if find_spec("llama_cpp") is None:
            return self._skip("llama.cpp's steps, which need `pip install llama-cpp-python`")
        self._baseline = Baseline(model.path, context, threads, model.device == "cuda")
        self._open.callback(self._baseline.close)
        if loaded := self._measure(lambda baseline: baseline and baseline.receive()):
            name, build = f"llama-cpp-python {loaded[0]}, {threads} threads", loaded[1]
            self._report([f"llama.cpp is {name}, built with {build}"], peer=name, peer_build=build)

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
        self._lines += lines

    def _print_lines(self) -> None:
        lines, self._lines = self._lines, []
        if lines and not self._arguments.json:
            print(*lines, sep="\n", flush=True)

    def _skip(self, reason: str) -> None:
        self._report([f"Skipped: {reason}"], skipped=[*self._results["skipped"], reason])
