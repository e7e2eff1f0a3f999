"""How well a model predicts a text, and how far a second model's predictions lie from its own.

The windows are llama-perplexity's, so the figures can be compared: the text is cut into windows
that do not overlap, and only the second half of each is scored, so that every token has context.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline import _core
from draftline.errors import MismatchError, NumericError
from draftline.model import Model
from draftline.options import Options
from draftline.session import Session

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # the standard error, if tokens were independent


@dataclass(frozen=True)
class Comparison:
    """With the model of `--against` as the reference."""

    reference_perplexity: Estimate
    kl_divergence: Estimate  # of the model from the reference, in nats a token
    kl_median: float
    kl_99th_percentile: float
    kl_most: float
    same_top_token: Estimate  # a share of the tokens


def cut_windows(model: Model, text: str, size: int) -> list[list[int]]:
    """Whole windows only. Where the model begins a text with BOS, so does each window."""
    start = model.tokenizer.encode("", add_bos=True)
    ids = start + model.tokenizer.encode(text)
    ends = range(size, len(ids) + 1, size)
    if not ends:
        raise ValueError(f"the text has {len(ids)} tokens, fewer than one window of {size}")
    return [start + ids[end - size + len(start) : end] for end in ends]


def score(session: Session, window: list[int]) -> Floats:
    """The log-probabilities of the tokens after the middle one, taken on the device."""
    options = _core.GenerationOptions(
        max_tokens=0,
        sampling=Options().sampler(0),
        prompt_alternatives=0,
        first_scored=len(window) // 2 + 1,  # the rows before it skip the LM head
    )
    generation = _core.Generation(session.native, window, options)
    while generation.finish == _core.Finish.RUNNING:
        generation.advance(0)
    if generation.finish == _core.Finish.NOT_FINITE:
        raise NumericError("the logits are not finite: a weight is damaged or a value overflowed")
    return np.array([logprob for (_, logprob), *_ in generation.take_prompt_scores()])


def check_comparable(model: Model, reference: Model, text: str) -> None:
    if model.vocabulary != reference.vocabulary or (
        model.tokenizer.encode(text) != reference.tokenizer.encode(text)
    ):
        names = f"{model.runtime.name} and {reference.runtime.name}"
        raise MismatchError(f"{names} have different tokenizers, so they cannot be compared")


def compare(session: Session, reference: Session, window: list[int]) -> Floats:
    """[4, scored tokens]: each model's logprob, the KL divergence, and 1 for an equal top token."""
    blocks = zip(_distributions(session, window), _distributions(reference, window), strict=True)
    following, found = iter(window[len(window) // 2 + 1 :]), []
    for ours, theirs in blocks:
        for q, p, token in zip(ours, theirs, following, strict=False):
            possible = p > -math.inf
            divergence = np.exp(p[possible]) @ (p[possible] - q[possible])
            found.append((q[token], p[token], max(divergence, 0), q.argmax() == p.argmax()))
    return np.array(found, np.float64).T


def perplexity(logprobs: Floats) -> Estimate:
    mean = _mean(-logprobs)
    return Estimate(value := float(np.exp(mean.value)), value * mean.error)


def summarize_comparison(columns: Floats) -> Comparison:
    _, reference, divergence, same = columns
    median, high, most = map(float, np.quantile(divergence, [0.5, 0.99, 1], method="nearest"))
    return Comparison(perplexity(reference), _mean(divergence), median, high, most, _mean(same))


def _distributions(session: Session, window: Sequence[int]) -> Iterator[Iterator[Floats]]:
    """The log-softmax of each scored row, from a few rows' logits at a time."""
    middle = len(window) // 2
    session.rewind(0)
    session.native.append(window[:middle])  # prefilled with no logits
    for start in range(middle, len(window) - 1, _core.MAX_LOGIT_ROWS):
        yield map(_log_softmax, session.eval(window[start:-1][: _core.MAX_LOGIT_ROWS]))


def _log_softmax(logits: NDArray[np.float32]) -> Floats:
    shifted: Floats = logits.astype(np.float64) - logits.max()
    return shifted - math.log(np.exp(shifted).sum())


def _mean(values: Floats) -> Estimate:
    error = values.std() / math.sqrt(max(len(values) - 1, 1))
    return Estimate(float(values.mean()), float(error))
