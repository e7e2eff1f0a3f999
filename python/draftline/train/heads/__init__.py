"""What each kind of drafter does with the backbone's hidden states: one module for each."""

from typing import Protocol

from torch import Tensor

from draftline.convert import heads as specs
from draftline.convert.drafter import DrafterLayout
from draftline.train.batches import Batch
from draftline.train.drafter import Drafter, Weights
from draftline.train.heads.dflash import DFlash
from draftline.train.heads.dflash2 import DFlash2
from draftline.train.heads.domino import Domino
from draftline.train.heads.dspark import DSpark
from draftline.train.loss import Loss
from draftline.train.target import Target


class Head(Protocol):
    def add_parameters(self, drafter: Drafter) -> None:
        """Adds the head's weights, at values that leave the backbone's drafts as they are."""

    def loss(self, weights: Weights, states: Tensor, batch: Batch) -> Loss:
        """Teacher-forced: a slot of `states` [groups, blocks, slots, width] reads true tokens."""

    def draft(self, weights: Weights, states: Tensor, anchors: Tensor) -> Tensor:
        """The greedy drafts [blocks, slots] after the tokens `anchors`, each fed to the next."""


def head_of(layout: DrafterLayout, target: Target) -> Head:
    match layout.draft_head:
        case None:
            return DFlash(target)
        case specs.DFlash2() as spec:
            return DFlash2(target, spec)
        case specs.DSpark() as spec:
            return DSpark(target, spec)
        case specs.Domino() as spec:
            return Domino(target, spec)
