"""The target's answers from the runtime's batches, with its top-k distribution at each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from draftline.batch import Batch
from draftline.model import Model
from draftline.reply import Logprob, Reply

Tokens = npt.NDArray[np.int32]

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


def answer(
    model: Model, prompts: Sequence[Tokens], max_tokens: int, seeds: Sequence[int] | None = None
) -> list[Answer]:
    """Answers greedily, or with some tokens sampled if each prompt has a seed."""
    texts = {index: prompt.tolist() for index, prompt in enumerate(prompts)}
    scores: list[list[Logprob]] = [[] for _ in prompts]
    stages = [(max_tokens, 0.0)]
    if seeds is not None:
        opening = min(_OPENING_TOKENS, max_tokens)
        stages = [(opening, 1.0), (max_tokens - opening, _LATER_TEMPERATURE)]
    with model.batch(concurrency=_CONCURRENCY[model.device]) as batch:
        for length, temperature in stages:
            replies = _run(batch, texts, seeds, max_tokens=length, temperature=temperature)
            for index, reply in replies.items():
                scores[index] += reply.logprobs or []
            unfinished = (i for i, reply in replies.items() if reply.finish_reason == "length")
            texts = {index: texts[index] + replies[index].tokens for index in unfinished}
    return list(map(_answer_of, prompts, scores))


def _run(
    batch: Batch, texts: Mapping[int, list[int]], seeds: Sequence[int] | None, **options: Any
) -> dict[int, Reply]:
    options |= {"top_k": TEACHER_CANDIDATES, "logprobs": TEACHER_CANDIDATES}
    tickets = {batch.submit(texts[i], seed=seeds[i] if seeds else 0, **options): i for i in texts}
    replies = {}
    while len(batch):
        for ticket, chunk in batch.advance().items():
            if chunk.error:
                raise chunk.error
            if chunk.reply:
                replies[tickets[ticket]] = chunk.reply
    return replies


def _answer_of(prompt: Tokens, scores: Sequence[Logprob]) -> Answer:
    tokens = np.array([score.token for score in scores], np.int32)
    ids, logprobs = np.array([score.alternatives for score in scores]).transpose(2, 0, 1)
    return Answer(prompt, tokens, ids.astype(np.int32), _teacher(logprobs).astype(np.float16))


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
