"""Answers, cut into batches of sequences and of the blocks to draft in them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice

import numpy as np
import numpy.typing as npt
from torch import Tensor

from draftline.train.generate import TEACHER_CANDIDATES, Answer
from draftline.train.ops import Backend

# Blocks attend in groups that share a sequence. A larger group copies the context less often, and
# a smaller one wastes less attention on its own masked-out blocks.
GROUP_BLOCKS = 16

# More anchors spread the cost of the target's pass; fewer put more sequences into a step.
_ANCHOR_SHARE = 0.5
_LENGTH_STEP = 16


@dataclass(frozen=True)
class Batch:
    """Slot `j` of the block anchored at position `a` is the token at `a + 1 + j`."""

    tokens: Tensor  # [sequences, length], padded on the right
    owners: Tensor  # [groups]: the sequence of each group
    anchors: Tensor  # [groups, blocks]: positions; 0 pads a group
    previous: Tensor  # [groups, blocks, slots]: the token before each slot, first the anchor
    candidates: Tensor  # [groups, blocks, slots, candidates]: the teacher's tokens, best first
    probabilities: Tensor  # the same shape
    supervised: Tensor  # [groups, blocks, slots]: in the answer, and after greedy tokens only


def anchor_positions(answer: Answer) -> npt.NDArray[np.int64]:
    """Every position that decoding can draft from: the answer's tokens, but for its last."""
    return np.arange(len(answer.prompt), len(answer) - 1, dtype=np.int64)


def make_batch(
    answers: Sequence[Answer],
    anchors: Sequence[npt.NDArray[np.int64]],
    block_size: int,
    backend: Backend,
) -> Batch:
    """Lays out answers, each with its own anchors."""
    length = max(map(_padded_length, answers))
    shape = (len(answers), length + block_size)  # blocks may hang over the end
    tokens = np.zeros(shape, dtype=np.int64)
    in_answer = np.zeros(shape, dtype=np.bool_)
    candidates = np.zeros((*shape, TEACHER_CANDIDATES), dtype=np.int32)
    probabilities = np.zeros((*shape, TEACHER_CANDIDATES), dtype=np.float16)
    group_counts = [-(-len(positions) // GROUP_BLOCKS) for positions in anchors]
    grouped = np.zeros(sum(group_counts) * GROUP_BLOCKS, dtype=np.int64)
    first = 0
    for row, (answer, positions) in enumerate(zip(answers, anchors, strict=True)):
        span = slice(len(answer.prompt), len(answer))
        tokens[row, : span.start], tokens[row, span] = answer.prompt, answer.tokens
        candidates[row, span], probabilities[row, span] = answer.candidates, answer.probabilities
        in_answer[row, span] = True
        grouped[first : first + len(positions)] = positions
        first += group_counts[row] * GROUP_BLOCKS

    owners = backend.upload(np.repeat(np.arange(len(answers)), group_counts))
    blocks = backend.upload(grouped).view(-1, GROUP_BLOCKS)
    slots = (owners[:, None, None], blocks[..., None] + backend.upload(np.arange(1, block_size)))
    # After a token that was not the target's first choice, the rest of a block answers a question
    # that greedy drafting never asks.
    departs = backend.upload(tokens != candidates[..., 0])[slots].long()
    on_track = departs.cumsum(-1) == departs
    return Batch(
        tokens=backend.upload(np.ascontiguousarray(tokens[:, :length])),
        owners=owners,
        anchors=blocks,
        previous=backend.upload(tokens)[slots[0], slots[1] - 1],
        candidates=backend.upload(candidates)[slots].long(),
        probabilities=backend.upload(probabilities)[slots].float(),
        supervised=backend.upload(in_answer)[slots] & on_track & (blocks > 0)[..., None],
    )


def by_length(answers: Sequence[Answer], batch_tokens: int) -> list[list[Answer]]:
    """Cuts answers into batches of like length, and at most `batch_tokens` with their padding."""
    batches: list[list[Answer]] = []
    for answer in sorted(answers, key=_padded_length):
        if not batches or (len(batches[-1]) + 1) * _padded_length(answer) > batch_tokens:
            batches.append([])
        batches[-1].append(answer)
    return batches


def training_batches(
    answers: Sequence[Answer],
    *,
    batch_tokens: int,
    block_size: int,
    seed: int,
    first: int,
    stride: int,
    backend: Backend,
) -> Iterator[Batch]:
    """Every `stride`th of an endless series of shuffled batches, from the one numbered `first`.

    A batch depends only on the seed and its number, so runs can resume and processes take turns.
    """
    # Shuffling changes which answers share a batch, but not how many batches there are.
    first_epoch, skipped = divmod(first, len(by_length(answers, batch_tokens)))

    def series() -> Iterator[tuple[list[Answer], list[int]]]:
        for epoch in count(first_epoch):
            random = np.random.default_rng([seed, epoch])
            shuffled = [answers[i] for i in random.permutation(len(answers))]
            batches = by_length(shuffled, batch_tokens)
            for index in random.permutation(len(batches)):
                yield batches[index], [seed, epoch, 1 + index]

    for batch, entropy in islice(series(), skipped, None, stride):
        draws = np.random.default_rng(entropy)
        anchors = [_draw_anchors(answer, draws) for answer in batch]
        yield make_batch(batch, anchors, block_size, backend)


def _draw_anchors(answer: Answer, random: np.random.Generator) -> npt.NDArray[np.int64]:
    positions = anchor_positions(answer)
    groups = max(1, round(_ANCHOR_SHARE * len(positions) / GROUP_BLOCKS))
    return random.permutation(positions)[: groups * GROUP_BLOCKS]


def _padded_length(answer: Answer) -> int:
    return -(-len(answer) // _LENGTH_STEP) * _LENGTH_STEP
