"""Packs answers into training batches: padded sequences, and the anchors of their blocks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, groupby

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from draftline.train.generate import TEACHER_CANDIDATES, Answer
from draftline.train.ops import Backend

# Blocks attend in groups that share a sequence. A larger group copies the context less often, and
# a smaller one wastes less attention on its own masked-out blocks.
GROUP_BLOCKS = 16

# More anchors amortize the target's forward pass; fewer put more sequences into a step.
_ANCHOR_FRACTION = 0.5
_LENGTH_STEP = 16

Positions = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Batch:
    """Slot `j` of the block anchored at position `a` is the token at `a + 1 + j`."""

    tokens: Tensor  # [sequences, length], padded on the right. It alone stays on the host.
    owners: Tensor  # [groups]: the sequence of each group
    anchors: Tensor  # [groups, blocks]: positions; 0 pads a group
    previous: Tensor  # [groups, blocks, slots]: the token before each slot, first the anchor
    candidates: Tensor  # [groups, blocks, slots, candidates]: the teacher's tokens, best first
    probabilities: Tensor  # the same shape
    supervised: Tensor  # [groups, blocks, slots]: in the answer, and after greedy tokens only


def anchor_positions(answer: Answer) -> Positions:
    """Every position that decoding can draft from: the answer's tokens, but for its last."""
    return np.arange(len(answer.prompt), len(answer) - 1, dtype=np.int64)


def make_batch(
    answers: Sequence[Answer], anchors: Sequence[Positions], block_size: int, backend: Backend
) -> Batch:
    """`anchors[i]` holds the positions of the blocks in `answers[i]`."""
    length = max(map(_padded_length, answers))
    shape = (len(answers), length + block_size)  # blocks may hang over the end
    tokens = np.zeros(shape, dtype=np.int64)
    in_answer = np.zeros(shape, dtype=np.bool_)
    candidates = np.zeros((*shape, TEACHER_CANDIDATES), dtype=np.int32)
    probabilities = np.zeros((*shape, TEACHER_CANDIDATES), dtype=np.float16)
    for row, answer in enumerate(answers):
        span = slice(len(answer.prompt), len(answer))
        tokens[row, : span.start], tokens[row, span] = answer.prompt, answer.tokens
        candidates[row, span], probabilities[row, span] = answer.candidates, answer.probabilities
        in_answer[row, span] = True

    padded = [np.pad(positions, (0, -len(positions) % GROUP_BLOCKS)) for positions in anchors]
    groups = [len(positions) // GROUP_BLOCKS for positions in padded]
    owners = backend.upload(np.repeat(np.arange(len(answers)), groups))
    blocks = backend.upload(np.concatenate(padded)).view(-1, GROUP_BLOCKS)
    slots = (owners[:, None, None], blocks[..., None] + backend.upload(np.arange(1, block_size)))
    # Slots after a token that was not the target's argmax get no loss: greedy decoding would have
    # rejected the block there.
    departs = backend.upload(tokens != candidates[..., 0])[slots].long()
    on_track = departs.cumsum(-1) == departs
    return Batch(
        tokens=torch.from_numpy(tokens[:, :length]),
        owners=owners,
        anchors=blocks,
        previous=backend.upload(tokens)[slots[0], slots[1] - 1],
        candidates=backend.upload(candidates)[slots].long(),
        probabilities=backend.upload(probabilities)[slots].float(),
        supervised=backend.upload(in_answer)[slots] & on_track & (blocks > 0)[..., None],
    )


def by_length(answers: Sequence[Answer], batch_tokens: int) -> list[list[Answer]]:
    """Batches of answers of similar length, each at most `batch_tokens` with its padding."""
    batches: list[list[Answer]] = []
    for answer in sorted(answers, key=_padded_length):
        if not batches or (len(batches[-1]) + 1) * _padded_length(answer) > batch_tokens:
            batches.append([])
        batches[-1].append(answer)
    return batches


def training_batches(
    answers: Sequence[Answer], batch_tokens: int, seed: int, first: int, stride: int
) -> Iterator[tuple[list[Answer], list[Positions]]]:
    """Answers and their anchors, for every `stride`th shuffled batch from number `first` on.

    A batch depends only on the seed and its number, so runs can resume and ranks take turns.
    """
    # Shuffling changes which answers share a batch, but not how many batches there are.
    per_epoch = len(by_length(answers, batch_tokens))
    for epoch, numbers in groupby(count(first, stride), lambda number: number // per_epoch):
        random = np.random.default_rng([seed, epoch])
        batches = by_length([answers[i] for i in random.permutation(len(answers))], batch_tokens)
        order = random.permutation(per_epoch)
        for index in (order[number % per_epoch] for number in numbers):
            draws = np.random.default_rng([seed, epoch, 1 + index])
            yield batches[index], [_draw_anchors(answer, draws) for answer in batches[index]]


def _draw_anchors(answer: Answer, random: np.random.Generator) -> Positions:
    positions = anchor_positions(answer)
    groups = max(1, round(_ANCHOR_FRACTION * len(positions) / GROUP_BLOCKS))
    return random.permutation(positions)[: groups * GROUP_BLOCKS]


def _padded_length(answer: Answer) -> int:
    return -(-len(answer) // _LENGTH_STEP) * _LENGTH_STEP
