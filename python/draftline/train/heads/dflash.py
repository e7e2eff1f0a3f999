"""DFlash: each slot drafts independently, through the target's LM head."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from draftline.train.batches import Batch
from draftline.train.drafter import Drafter, Weights
from draftline.train.loss import Loss, distill
from draftline.train.target import Target

Slots = Sequence[Tensor]  # a tensor for each slot of a block


@dataclass(frozen=True)
class DFlash:
    """The plain head, and the base of the others."""

    target: Target
    table: ClassVar[str] = ""  # a head's [vocab, rank] weight that adds columns to the LM head

    def add_parameters(self, drafter: Drafter) -> None:
        """Adds the head's weights, at values that leave the backbone's drafts as they are."""

    def loss(self, weights: Weights, states: Tensor, batch: Batch) -> Loss:
        """Teacher-forced: a slot of `states` [groups, blocks, slots, hidden] reads true tokens."""
        return distill(states, self.target.head, batch).loss(batch)

    def draft(self, weights: Weights, states: Tensor, anchors: Tensor) -> Tensor:
        """The greedy drafts [blocks, slots] after the tokens `anchors`."""
        matrix, tokens = self.target.head, [anchors]
        if self.table:
            matrix = torch.cat([matrix, weights[self.table].to(states.dtype)], dim=1)
        for inputs in self.inputs(weights, states.unbind(1), tokens):
            tokens.append((inputs @ matrix.T).argmax(dim=-1))
        return torch.stack(tokens[1:], dim=1)

    def inputs(self, weights: Weights, states: Slots, previous: Slots) -> Iterable[Tensor]:
        """The LM head's input for each slot. `previous[i]` is known only once slot `i` is due."""
        return states
