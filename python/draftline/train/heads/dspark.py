"""DSpark: a low-rank bias from the token before each draft, and a guess at its acceptance."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from draftline.convert import heads
from draftline.train.batches import Batch
from draftline.train.drafter import Drafter, Weights
from draftline.train.loss import Loss, fit
from draftline.train.target import Target

# AdamW moves every column at once, so a wide row that makes one number needs a short stride.
_CONFIDENCE_GAIN = 0.25


@dataclass(frozen=True)
class DSpark:
    """The vanilla Markov head, with a confidence head that reads its embedding too."""

    target: Target
    spec: heads.DSpark

    def add_parameters(self, drafter: Drafter) -> None:
        drafter.add_table("markov_w1.weight", self.target.embedding, 1.0)
        drafter.add_table("markov_w2.weight", self.target.head, 0.0, self.spec.rank**-0.5)
        gains = drafter.input_gains(self.spec.rank)
        drafter.add("conf_proj.weight", 0.0, _CONFIDENCE_GAIN * gains)
        drafter.add("conf_proj.bias", 0.0)

    def loss(self, weights: Weights, states: Tensor, batch: Batch) -> Loss:
        inputs = _joined(weights, states, batch.previous)
        drafts = fit(inputs, self.target.head, batch, table=weights["markov_w2.weight"])
        # The overlap of two distributions is the chance that a draft from one passes the other.
        overlap = torch.minimum(drafts.student, batch.probabilities).sum(dim=-1).clamp_max(1)
        # The guess is about a draft that is reached, and must not bend the drafts to its own ends.
        reached = functional.pad(overlap[..., :-1].cumprod(dim=-1), (1, 0), value=1.0)
        guess = functional.linear(
            inputs.detach().float(), weights["conf_proj.weight"], weights["conf_proj.bias"]
        )
        guessing = functional.binary_cross_entropy_with_logits(
            guess[..., 0], overlap, reached * batch.supervised, reduction="sum"
        )
        return Loss(drafts.objective + guessing, drafts.loss(batch).mean)

    def draft(self, weights: Weights, states: Tensor, anchors: Tensor) -> Tensor:
        matrix = torch.cat([self.target.head, weights["markov_w2.weight"].to(states.dtype)], dim=1)
        tokens = [anchors]
        for state in states.unbind(1):
            tokens.append((_joined(weights, state, tokens[-1]) @ matrix.T).argmax(dim=-1))
        return torch.stack(tokens[1:], dim=1)


def _joined(weights: Weights, states: Tensor, previous: Tensor) -> Tensor:
    """Each hidden state, followed by the Markov embedding of the token before its draft."""
    embedded = functional.embedding(previous, weights["markov_w1.weight"])
    return torch.cat([states, embedded.to(states.dtype)], dim=-1)
