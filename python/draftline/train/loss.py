"""DFlash's objective: the target's distribution at each slot, weighted by the slot's worth."""

from typing import Any

import torch
from torch import Tensor

from draftline.train.batches import Batch

# Bounds the logits that exist at once.
_CHUNK_LOGITS = 2**29

# The least chance that a slot is credited with, so that later slots learn while early ones fail.
_CONFIDENCE_FLOOR = 0.5


class _TeacherCrossEntropy(torch.autograd.Function):
    """Cross-entropy through a frozen head, against a few weighted candidates per row.

    The logits are by far the largest tensor of a step. With the head frozen, a row's gradient is
    (softmax - teacher) @ head times a scalar, so it is computed while the logits are at hand: they
    are never saved, widened to float32 or visited again by the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, candidates: Tensor, teacher: Tensor
    ) -> tuple[Tensor, Tensor]:
        gradient, student = torch.empty_like(hidden), torch.empty_like(teacher)
        chunk = max(1, _CHUNK_LOGITS // len(head))
        for start in range(0, len(hidden), chunk):
            rows = slice(start, start + chunk)
            error = (hidden[rows] @ head.T).softmax(dim=-1)
            student[rows] = error.gather(1, candidates[rows])
            error.scatter_(1, candidates[rows], (student[rows] - teacher[rows]).to(error.dtype))
            torch.mm(error, head, out=gradient[rows])
        ctx.save_for_backward(gradient)
        ctx.mark_non_differentiable(student)
        return -(teacher * student.clamp_min(1e-30).log()).sum(dim=-1), student

    @staticmethod
    def backward(ctx: Any, scale: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        (gradient,) = ctx.saved_tensors
        return gradient * scale[:, None].to(gradient.dtype), None, None, None


def teacher_cross_entropy(
    hidden: Tensor, head: Tensor, candidates: Tensor, teacher: Tensor
) -> tuple[Tensor, Tensor]:
    """Each row's loss, and the probabilities that the row gives to the candidates."""
    result: tuple[Tensor, Tensor] = _TeacherCrossEntropy.apply(hidden, head, candidates, teacher)  # type: ignore[no-untyped-call]
    return result


def slot_weights(confidence: Tensor, supervised: Tensor) -> Tensor:
    """How many accepted tokens depend on each slot: the weights of D-PACE (arXiv 2605.18810).

    A draft is accepted only if all before it are, so the expected acceptance length is the sum of
    the running products of the confidences. This is its derivative by each log-confidence.
    """
    chance = (_CONFIDENCE_FLOOR + (1 - _CONFIDENCE_FLOOR) * confidence) * supervised
    return chance.cumprod(dim=-1).flip(-1).cumsum(dim=-1).flip(-1)


def dflash_loss(states: Tensor, head: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """The weighted sum to minimise, and the plain mean cross-entropy to show."""
    losses, student = teacher_cross_entropy(
        slot_states(states).flatten(0, 2),
        head,
        batch.candidates.flatten(0, 2),
        batch.probabilities.flatten(0, 2),
    )
    slots = batch.supervised.shape
    losses = losses.view(slots)
    weights = slot_weights(student[:, 0].view(slots), batch.supervised)
    mean = (losses.detach() * batch.supervised).sum() / batch.supervised.sum()
    return (weights * losses).sum(), mean


def slot_states(states: Tensor) -> Tensor:
    """The rows that draft. In the fill-in layout, the anchor's own row predicts nothing."""
    return states[:, :, 1:]
