"""Computes acceptance length offline, by comparing drafts with the target's greedy answers."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from draftline.convert.drafter import DrafterLayout
from draftline.train.backbone import slot_states
from draftline.train.batches import Batch, anchor_positions, by_length, make_batch
from draftline.train.drafter import Weights
from draftline.train.generate import Answer
from draftline.train.heads import head_of
from draftline.train.target import Target

_BATCH_TOKENS = 4096
_HEAD_BLOCKS = 4096


class Acceptance(NamedTuple):
    tokens: int
    steps: int

    @property
    def length(self) -> float:
        """Tokens committed per speculative step."""
        return self.tokens / self.steps


def count_steps(accepted: Sequence[int]) -> int:
    """The speculative steps that an answer takes, given the drafts accepted at each anchor."""
    anchor = steps = 0
    while anchor < len(accepted):
        anchor += accepted[anchor] + 1
        steps += 1
    return steps


@torch.no_grad()
def greedy_drafts(layout: DrafterLayout, weights: Weights, target: Target, batch: Batch) -> Tensor:
    """What decoding would propose at each anchor: [groups, blocks, slots]."""
    head = head_of(layout, target)
    states = slot_states(layout, weights, target, batch, target.backend)
    chunks = (torch.split(x.flatten(0, 1), _HEAD_BLOCKS) for x in (states, batch.previous[..., 0]))
    drafts = [head.draft(weights, *chunk) for chunk in zip(*chunks, strict=True)]
    return torch.cat(drafts).view_as(batch.previous)


def acceptance(
    layout: DrafterLayout, weights: Weights, target: Target, answers: Sequence[Answer]
) -> Acceptance:
    """Drafts from every position of greedy answers, then follows the anchors decoding would use."""
    tokens = steps = 0
    for group in by_length(answers, _BATCH_TOKENS):
        anchors = [anchor_positions(answer) for answer in group]
        batch = make_batch(group, anchors, layout.block_size, target.backend)
        drafts = greedy_drafts(layout, weights, target, batch)
        right = (drafts == batch.candidates[..., 0]) & batch.supervised
        accepted = right.long().cumprod(dim=-1).sum(dim=-1)[batch.anchors > 0].cpu()
        tokens += len(accepted)
        for part in torch.split(accepted, [len(positions) for positions in anchors]):
            steps += count_steps(part.tolist())
    return Acceptance(tokens, steps)
