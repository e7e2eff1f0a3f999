"""DFlash: each slot drafts alone, through the target's output matrix."""

from dataclasses import dataclass

import torch
from torch import Tensor

from draftline.train.batches import Batch
from draftline.train.drafter import Drafter, Weights
from draftline.train.loss import Loss, fit
from draftline.train.target import Target


@dataclass(frozen=True)
class DFlash:
    target: Target

    def add_parameters(self, drafter: Drafter) -> None:
        """It has none."""

    def loss(self, weights: Weights, states: Tensor, batch: Batch) -> Loss:
        return fit(states, self.target.head, batch).loss(batch)

    def draft(self, weights: Weights, states: Tensor, anchors: Tensor) -> Tensor:
        drafts = [(state @ self.target.head.T).argmax(dim=-1) for state in states.unbind(1)]
        return torch.stack(drafts, dim=1)
