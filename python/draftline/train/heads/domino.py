"""Domino: a GRU reads the anchor and the drafts so far, and corrects the next draft's logits."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from draftline.convert import heads
from draftline.train.batches import Batch
from draftline.train.drafter import Drafter, Weights
from draftline.train.loss import Loss, fit
from draftline.train.target import Target


@dataclass(frozen=True)
class Domino:
    """Drafts over the whole vocabulary, as the runtime does without a candidate pool."""

    target: Target
    spec: heads.Domino

    def add_parameters(self, drafter: Drafter) -> None:
        embedding_gain = self.target.embedding.float().square().mean().rsqrt()
        drafter.add_matrix("domino_gru_input.weight", 1.0, embedding_gain)
        drafter.add_matrix("domino_gru_state.weight", 0.5)
        # The GRU's state and the output of SiLU each have an RMS of about a half.
        drafter.add_matrix("domino_down.weight", 1.0, drafter.input_gains(self.spec.gru_size, 2.0))
        drafter.add_table("domino_up.weight", self.target.head, 0.0, 2 * self.spec.rank**-0.5)

    def loss(self, weights: Weights, states: Tensor, batch: Batch) -> Loss:
        gru = _Gru(weights, self.target.embedding)
        inputs = [
            self._joined(weights, slot, state, gru.read(previous))
            for slot, (state, previous) in enumerate(
                zip(states.unbind(2), batch.previous.unbind(2), strict=True)
            )
        ]
        table = weights["domino_up.weight"]
        return fit(torch.stack(inputs, dim=2), self.target.head, batch, table=table).loss(batch)

    def draft(self, weights: Weights, states: Tensor, anchors: Tensor) -> Tensor:
        matrix = torch.cat([self.target.head, weights["domino_up.weight"].to(states.dtype)], dim=1)
        gru, tokens = _Gru(weights, self.target.embedding), [anchors]
        for slot, state in enumerate(states.unbind(1)):
            inputs = self._joined(weights, slot, state, gru.read(tokens[-1]))
            tokens.append((inputs @ matrix.T).argmax(dim=-1))
        return torch.stack(tokens[1:], dim=1)

    def _joined(self, weights: Weights, slot: int, state: Tensor, prefix: Tensor) -> Tensor:
        """A slot's hidden state, followed by what `domino_up` turns into its correction."""
        if slot < self.spec.plain_prefix:
            return functional.pad(state, (0, self.spec.rank))
        down = weights["domino_down.weight"].to(state.dtype)
        correction = functional.silu(functional.linear(torch.cat([state, prefix], dim=-1), down))
        return torch.cat([state, correction], dim=-1)


class _Gru:
    """A GRU without biases over the embeddings of tokens, from a state of zeros."""

    def __init__(self, weights: Weights, embedding: Tensor) -> None:
        self._embedding = embedding
        self._input = weights["domino_gru_input.weight"].to(embedding.dtype)
        self._recurrent = weights["domino_gru_state.weight"].to(embedding.dtype)
        self._state: Tensor | None = None

    def read(self, tokens: Tensor) -> Tensor:
        """Takes one more token of each block, and returns the state after it."""
        width, state = self._recurrent.shape[1], self._state
        if state is None:
            state = self._input.new_zeros((*tokens.shape, width))
        embedded = functional.embedding(tokens, self._embedding)
        gates, new = torch.split(functional.linear(embedded, self._input), 2 * width, dim=-1)
        fed_gates, fed = torch.split(functional.linear(state, self._recurrent), 2 * width, dim=-1)
        reset, update = (gates + fed_gates).sigmoid().chunk(2, dim=-1)
        self._state = torch.lerp(torch.addcmul(new, reset, fed).tanh(), state, update)
        return self._state
