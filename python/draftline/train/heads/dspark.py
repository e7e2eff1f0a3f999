"""DSpark: a low-rank bias from the token before each draft, and a confidence head."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from draftline.convert import heads
from draftline.train.batches import Batch
from draftline.train.drafter import Drafter, Weights
from draftline.train.heads.dflash import DFlash, Slots
from draftline.train.loss import Loss, distill

# AdamW moves every weight by about the learning rate, which is too much for a [1, hidden] matrix.
_CONFIDENCE_GAIN = 0.25


@dataclass(frozen=True)
class DSpark(DFlash):
    """The vanilla Markov head, with a confidence head that reads its embedding too."""

    spec: heads.DSpark
    table = "markov_w2.weight"

    def add_parameters(self, drafter: Drafter) -> None:
        drafter.add_table("markov_w1.weight", self.target.embedding, 1.0)
        drafter.add_table(self.table, self.target.head, 0.0, self.spec.rank**-0.5)
        gains = drafter.input_gains(self.spec.rank)
        drafter.add("conf_proj.weight", 0.0, _CONFIDENCE_GAIN * gains)
        drafter.add("conf_proj.bias", 0.0)

    def loss(self, weights: Weights, states: Tensor, batch: Batch) -> Loss:
        inputs = _head_input(weights, states, batch.previous)
        drafts = distill(inputs, self.target.head, batch, table=weights[self.table])
        # The overlap of two distributions is the acceptance rate of speculative sampling.
        overlap = torch.minimum(drafts.student, batch.probabilities).sum(dim=-1).clamp_max(1)
        # Confidence is conditional on the earlier drafts' acceptance, and sends no gradient back.
        reached = functional.pad(overlap[..., :-1].cumprod(dim=-1), (1, 0), value=1.0)
        confidence = functional.linear(
            inputs.detach().float(), weights["conf_proj.weight"], weights["conf_proj.bias"]
        )
        confidence_loss = functional.binary_cross_entropy_with_logits(
            confidence[..., 0], overlap, reached * batch.supervised, reduction="sum"
        )
        return Loss(drafts.objective + confidence_loss, drafts.loss(batch).mean)

    def inputs(self, weights: Weights, states: Slots, previous: Slots) -> Iterable[Tensor]:
        return (_head_input(weights, state, previous[slot]) for slot, state in enumerate(states))


def _head_input(weights: Weights, states: Tensor, previous: Tensor) -> Tensor:
    """Each hidden state, followed by the Markov embedding of the token before its draft."""
    embedded = functional.embedding(previous, weights["markov_w1.weight"])
    return torch.cat([states, embedded.to(states.dtype)], dim=-1)
