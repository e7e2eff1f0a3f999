"""The target's answers from the runtime's batches, with its top-k distribution at each token."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import numpy.typing as npt

from draftline import _core
from draftline.errors import DeviceError, NumericError
from draftline.generation import SLICE_SECONDS
from draftline.model import Model
from draftline.options import Options

Tokens = npt.NDArray[np.int32]
_Scores = tuple[Tokens, npt.NDArray[np.float32]]  # [tokens, the chosen one and then the candidates]

# The teacher is sharpened, because a draft counts only if it is the target's first choice. At this
# temperature a few candidates hold nearly all of the probability.
TEACHER_TEMPERATURE = 0.5
TEACHER_CANDIDATES = 8

# A sampled answer draws its first tokens freely, and the rest almost greedily. That reaches new
# text, while most blocks remain the greedy continuations that the drafter must predict.
_OPENING_TOKENS = 6
_LATER_TEMPERATURE = 0.15

_CONCURRENCY = {"cuda": 128, "cpu": 32}
_COMPARED_TOKENS = 16


@dataclass(frozen=True)
class Answer:
    """A prompt's continuation, up to and including its end token."""

    prompt: Tokens
    tokens: Tokens
    candidates: Tokens  # [tokens, candidates]: the target's top-k at each token, best first
    probabilities: npt.NDArray[np.float16]  # theirs, at the teacher's temperature

    def __len__(self) -> int:
        return len(self.prompt) + len(self.tokens)


def answer_together(
    models: Sequence[Model], prompts: Sequence[Tokens], max_tokens: int, seeds: Sequence[int] | None
) -> list[Answer]:
    """The same answers as `answer` gives, from copies of a model that each have a thread."""
    if len(models) == 1:
        return answer(models[0], prompts, max_tokens, seeds)
    size = -(-len(prompts) // len(models))
    # By default a scheduler budgets all the free memory, which here they must share.
    cache_tokens = _scheduler(models[0]).cache_tokens // len(models)

    def part(model: Model, start: int) -> list[Answer]:
        own = slice(start, start + size)
        return answer(model, prompts[own], max_tokens, seeds and seeds[own], cache_tokens)

    with ThreadPoolExecutor(len(models)) as pool:
        return list(chain.from_iterable(pool.map(part, models, range(0, len(prompts), size))))


def _scheduler(model: Model, cache_tokens: int | None = None) -> _core.Scheduler:
    # A Batch would decode text and make objects for every candidate, which takes longer than a GPU.
    concurrency, source = _CONCURRENCY[model.device], _core.DraftSource.NGRAM
    if model.device == "cuda":  # there the requests fill all rows of a step
        source = _core.DraftSource.NONE
    return _core.Scheduler(model.native, concurrency, cache_tokens, None, source, None, True, False)


def answer(
    model: Model,
    prompts: Sequence[Tokens],
    max_tokens: int,
    seeds: Sequence[int] | None = None,
    cache_tokens: int | None = None,
) -> list[Answer]:
    """Answers greedily, or with some tokens sampled if each prompt has a seed."""
    stages = [(max_tokens, 0.0)]
    if seeds is not None:
        opening = min(_OPENING_TOKENS, max_tokens)
        stages = [(opening, 1.0), (max_tokens - opening, _LATER_TEMPERATURE)]
    scheduler = _scheduler(model, cache_tokens)
    texts = {index: prompt.tolist() for index, prompt in enumerate(prompts)}
    parts: list[list[_Scores]] = [[] for _ in prompts]
    for length, temperature in stages:
        sampler = Options(temperature=temperature, top_k=TEACHER_CANDIDATES).sampler
        options = partial(
            _core.GenerationOptions,
            max_tokens=length,
            alternatives=TEACHER_CANDIDATES,
            end_tokens=sorted(model.end_tokens),
        )
        running = {
            scheduler.submit(text, options(sampling=sampler(seeds[index] if seeds else 0))): index
            for index, text in texts.items()
        }
        for index, generation in _as_they_end(scheduler, running):
            parts[index].append(generation.take_score_arrays(1 + TEACHER_CANDIDATES))
            if generation.finish == _core.Finish.LENGTH:
                texts[index] += generation.take_tokens()
            else:
                del texts[index]
    return list(map(_answer_of, prompts, parts))


def _as_they_end(
    scheduler: _core.Scheduler, running: dict[_core.Generation, int]
) -> Iterator[tuple[int, _core.Generation]]:
    while running:
        for generation in scheduler.advance(SLICE_SECONDS):
            if generation.finish == _core.Finish.DEVICE_FAILED:
                raise DeviceError(generation.failure)
            if generation.finish == _core.Finish.NOT_FINITE:
                raise NumericError("the target computed logits that are not finite")
            if generation.finish != _core.Finish.RUNNING:
                yield running.pop(generation), generation


def _answer_of(prompt: Tokens, parts: Sequence[_Scores]) -> Answer:
    ids, logprobs = (np.concatenate(arrays) for arrays in zip(*parts, strict=True))
    teacher = _teacher(logprobs[:, 1:].astype(np.float64)).astype(np.float16)
    return Answer(prompt, ids[:, 0].copy(), ids[:, 1:].copy(), teacher)


def _teacher(logits: npt.NDArray[Any]) -> npt.NDArray[Any]:
    weights = np.exp((logits - logits.max(axis=-1, keepdims=True)) / TEACHER_TEMPERATURE)
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def distance(model: Model, saved: Answer) -> float:
    """How far an answer's stored distributions are from the target's now, from 0 to 1.

    It is the mean total variation distance over the first tokens, which depend most on the prompt.
    """
    count = min(len(saved.tokens), _COMPARED_TOKENS)
    with model.session(draft=False) as session:
        text = [*saved.prompt.tolist(), *saved.tokens[: count - 1].tolist()]
        now = _teacher(session.eval(text)[-count:])
    shared = np.take_along_axis(now, saved.candidates[:count], axis=1)
    return float(1 - np.minimum(shared, saved.probabilities[:count]).sum(axis=1).mean())
