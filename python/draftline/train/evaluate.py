"""Acceptance length, worked out from the target's greedy answers with no verifying pass."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from draftline.convert.drafter import DrafterLayout
from draftline.train.backbone import block_states, slot_states
from draftline.train.batches import GROUP_BLOCKS, Batch, anchor_positions, by_length, make_batch
from draftline.train.drafter import Weights
from draftline.train.generate import Answer
from draftline.train.heads import head_of
from draftline.train.target import Target

_BATCH_TOKENS = 4096
_HEAD_BLOCKS = 4096


@dataclass(frozen=True)
class Acceptance:
    tokens: int
    passes: int

    @property
    def length(self) -> float:
        """Tokens committed per verifying pass."""
        return self.tokens / self.passes


def count_passes(accepted: Sequence[int]) -> int:
    """The verifying passes that an answer takes, given the drafts accepted at each anchor."""
    anchor = passes = 0
    while anchor < len(accepted):
        anchor += accepted[anchor] + 1
        passes += 1
    return passes


@torch.no_grad()
def greedy_drafts(layout: DrafterLayout, weights: Weights, target: Target, batch: Batch) -> Tensor:
    """What decoding would propose at each anchor: [groups, blocks, slots]."""
    backend, head = target.backend, head_of(layout, target)
    features = target.features(batch.tokens, layout.target_layers, backend)
    states = slot_states(block_states(layout, weights, features, batch, target.embedding, backend))
    chunks = (torch.split(x.flatten(0, 1), _HEAD_BLOCKS) for x in (states, batch.previous[..., 0]))
    drafts = [head.draft(weights, *chunk) for chunk in zip(*chunks, strict=True)]
    return torch.cat(drafts).view_as(batch.previous)


def acceptance(
    layout: DrafterLayout, weights: Weights, target: Target, answers: Sequence[Answer]
) -> Acceptance:
    """Drafts from every position of greedy answers, then follows the anchors decoding would use."""
    tokens = passes = 0
    for group in by_length(answers, _BATCH_TOKENS):
        anchors = [anchor_positions(answer) for answer in group]
        batch = make_batch(group, anchors, layout.block_size, target.backend)
        drafts = greedy_drafts(layout, weights, target, batch)
        right = (drafts == batch.candidates[..., 0]) & batch.supervised
        accepted = right.long().cumprod(dim=-1).sum(dim=-1).flatten().tolist()
        first = 0
        for positions in anchors:
            tokens += len(positions)
            passes += count_passes(accepted[first : first + len(positions)])
            first += -(-len(positions) // GROUP_BLOCKS) * GROUP_BLOCKS
    return Acceptance(tokens, passes)
