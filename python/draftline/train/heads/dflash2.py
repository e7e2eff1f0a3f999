"""DFlash2's selector: each slot's best candidates are scored again, given the token before."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from draftline.convert import heads
from draftline.train.batches import Batch
from draftline.train.drafter import Drafter, Weights
from draftline.train.heads.dflash import DFlash
from draftline.train.loss import Loss, distill, log_probability, slot_weights
from draftline.train.ops import top_ids


@dataclass(frozen=True)
class DFlash2(DFlash):
    spec: heads.DFlash2

    def add_parameters(self, drafter: Drafter) -> None:
        drafter.add_matrix("selector_hidden.weight", 1.0, drafter.state_gain())
        drafter.add_table("selector_predecessor.weight", self.target.embedding, 1.0)
        drafter.add_table("selector_successor.weight", self.target.head, 0.0, self.spec.rank**-0.5)

    def loss(self, weights: Weights, states: Tensor, batch: Batch) -> Loss:
        """The backbone's loss, which keeps the label among the candidates, plus the selector's."""
        base = distill(states, self.target.head, batch, keep=self.spec.top_k)
        scores = log_probability(base.best) + _edges(weights, states, batch.previous, base.best_ids)
        # The teacher's probability outside the candidates is dropped: no choice here can use it.
        same = base.best_ids[..., None] == batch.candidates[..., None, :]
        teacher = (same * batch.probabilities[..., None, :]).sum(dim=-1)
        losses = -(teacher * scores.log_softmax(dim=-1)).sum(dim=-1)
        weight = slot_weights(base.student[..., 0], batch.supervised)
        return Loss(base.objective + (weight * losses).sum(), base.loss(batch).mean)

    def draft(self, weights: Weights, states: Tensor, anchors: Tensor) -> Tensor:
        tokens = [anchors]
        for state in states.unbind(1):
            logits = state @ self.target.head.T
            ids = top_ids(logits, self.spec.top_k)
            scores = logits.gather(1, ids) + _edges(weights, state, tokens[-1], ids)
            tokens.append(ids.gather(1, scores.argmax(dim=-1, keepdim=True))[:, 0])
        return torch.stack(tokens[1:], dim=1)


def _edges(weights: Weights, states: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
    """What following `previous` [...] adds to the logits of `candidates` [..., k], in float32."""
    hidden = functional.linear(states, weights["selector_hidden.weight"].to(states.dtype))
    query = hidden * functional.embedding(previous, weights["selector_predecessor.weight"])
    successors = functional.embedding(candidates, weights["selector_successor.weight"])
    return (successors * query[..., None, :]).sum(dim=-1)
