"""The distillation loss: cross-entropy to the target's top-k, with a weight for each slot."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from draftline.train.batches import Batch
from draftline.train.ops import top_ids

# Bounds the logits that exist at once.
_CHUNK_LOGITS = 2**29

# Smooths each slot's acceptance probability, so that later slots learn while early ones fail.
_CONFIDENCE_FLOOR = 0.5


class Loss(NamedTuple):
    objective: Tensor  # the weighted sum to minimise
    mean: Tensor  # the plain cross-entropy of a supervised slot, to show


class Scores(NamedTuple):
    """The student's logits, scored against the teacher. Only `objective` has a gradient."""

    objective: Tensor
    student: Tensor  # [groups, blocks, slots, candidates]: its probabilities of the teacher's top-k
    best_ids: Tensor  # [groups, blocks, slots, keep]: the student's own top tokens
    best: Tensor  # their probabilities

    def loss(self, batch: Batch) -> Loss:
        losses = _cross_entropy(batch.probabilities, self.student)
        return Loss(self.objective, (losses * batch.supervised).sum() / batch.supervised.sum())


def distill(
    inputs: Tensor, head: Tensor, batch: Batch, *, table: Tensor | None = None, keep: int = 0
) -> Scores:
    """Scores the logits `inputs @ [head ‖ table].T`, of which `head` is frozen.

    `inputs` is [groups, blocks, slots, columns]. A low-rank correction to the logits thus costs a
    few more columns in the same matmul, and no kernel of its own to add it.
    """
    teacher = (batch.candidates, batch.probabilities, batch.supervised)
    objective, *rest = _WeightedCrossEntropy.apply(  # type: ignore[no-untyped-call]
        inputs.flatten(0, 1), table, head, *(x.flatten(0, 1) for x in teacher), keep
    )
    return Scores(objective, *(torch.unflatten(x, 0, batch.anchors.shape) for x in rest))


class _WeightedCrossEntropy(torch.autograd.Function):
    """Cross-entropy against a few weighted candidates per slot, summed under `slot_weights`.

    The logits are by far the largest tensor of a step. Both gradients are matmuls with
    (softmax - teacher), so they are computed while the logits are at hand: those are never saved,
    widened to float32 or visited again by the backward pass.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        table: Tensor | None,
        head: Tensor,
        candidates: Tensor,
        teacher: Tensor,
        supervised: Tensor,
        keep: int,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        matrix = head if table is None else torch.cat([head, table.to(head.dtype)], dim=1)
        inputs = inputs.contiguous()
        input_gradient = torch.empty_like(inputs)
        table_gradient = None if table is None else torch.zeros_like(table)
        student, weights = torch.empty_like(teacher), teacher.new_empty(supervised.shape)
        best_ids = candidates.new_empty((*supervised.shape, keep))
        best = teacher.new_empty(best_ids.shape)
        # A chunk holds whole blocks, since a slot's weight depends on its neighbours.
        chunk = max(1, _CHUNK_LOGITS // (len(head) * inputs.shape[1]))
        for start in range(0, len(inputs), chunk):
            part = slice(start, start + chunk)
            error = (inputs[part] @ matrix.T).softmax(dim=-1)
            rows = error.flatten(0, 1)
            student[part] = error.gather(2, candidates[part])
            weights[part] = slot_weights(student[part, :, 0], supervised[part])
            if keep:
                best_ids[part] = top_ids(rows, keep).view_as(best_ids[part])
                best[part] = error.gather(2, best_ids[part])
            error.scatter_(2, candidates[part], (student[part] - teacher[part]).to(error.dtype))
            torch.mm(rows, matrix, out=input_gradient[part].flatten(0, 1))
            if table_gradient is not None:
                weighted = inputs[part, :, head.shape[1] :] * weights[part, :, None]
                table_gradient += rows.T @ weighted.flatten(0, 1).to(rows.dtype)
        input_gradient *= weights[..., None].to(inputs.dtype)
        ctx.save_for_backward(input_gradient, table_gradient)
        ctx.mark_non_differentiable(student, best_ids, best)
        return (weights * _cross_entropy(teacher, student)).sum(), student, best_ids, best

    @staticmethod
    def backward(ctx: Any, scale: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients = (None if saved is None else saved * scale for saved in ctx.saved_tensors)
        return (*gradients, None, None, None, None, None)


def _cross_entropy(teacher: Tensor, student: Tensor) -> Tensor:
    return -(teacher * log_probability(student)).sum(dim=-1)


def log_probability(probability: Tensor) -> Tensor:
    """Finite even where the softmax has underflowed."""
    return probability.clamp_min(1e-30).log()


def slot_weights(confidence: Tensor, supervised: Tensor) -> Tensor:
    """How many accepted tokens depend on each slot: the weights of D-PACE (arXiv 2605.18810).

    A draft is accepted only if all before it are, so the expected acceptance length is the sum of
    the running products of the confidences. This is its derivative by each log-confidence.
    """
    chance = (_CONFIDENCE_FLOOR + (1 - _CONFIDENCE_FLOOR) * confidence) * supervised
    return chance.cumprod(dim=-1).flip(-1).cumsum(dim=-1).flip(-1)
