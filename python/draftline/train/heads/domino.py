"""Domino: a GRU reads the anchor and the drafts so far, and corrects the next draft's logits."""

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


@dataclass(frozen=True)
class Domino(DFlash):
    """Drafts over the whole vocabulary, as the runtime does without a candidate pool."""

    spec: heads.Domino
    table = "domino_up.weight"

    def add_parameters(self, drafter: Drafter) -> None:
        embedding_gain = self.target.embedding.float().square().mean().rsqrt()
        drafter.add_matrix("domino_gru_input.weight", 1.0, embedding_gain)
        drafter.add_matrix("domino_gru_state.weight", 0.5)
        # The GRU's state and the output of SiLU each have an RMS of about a half.
        drafter.add_matrix("domino_down.weight", 1.0, drafter.input_gains(self.spec.gru_size, 2.0))
        drafter.add_table(self.table, self.target.head, 0.0, 2 * self.spec.rank**-0.5)

    def loss(self, weights: Weights, states: Tensor, batch: Batch) -> Loss:
        slots = list(self.inputs(weights, states.unbind(2), batch.previous.unbind(2)))
        inputs = torch.stack(slots, dim=2)
        return distill(inputs, self.target.head, batch, table=weights[self.table]).loss(batch)

    def inputs(self, weights: Weights, states: Slots, previous: Slots) -> Iterable[Tensor]:
        """Appends an MLP's output to each hidden state. The GRU has no biases, and starts at 0."""
        names, size = ("gru_input", "gru_state", "down"), self.spec.gru_size
        w_input, w_state, down = (weights[f"domino_{n}.weight"].to(states[0].dtype) for n in names)
        gru = w_input.new_zeros((*previous[0].shape, size))
        for slot, state in enumerate(states):
            embedded = functional.embedding(previous[slot], self.target.embedding)
            gates, new = torch.split(functional.linear(embedded, w_input), 2 * size, dim=-1)
            fed_gates, fed = torch.split(functional.linear(gru, w_state), 2 * size, dim=-1)
            reset, update = (gates + fed_gates).sigmoid().chunk(2, dim=-1)
            gru = torch.lerp(torch.addcmul(new, reset, fed).tanh(), gru, update)
            if slot < self.spec.plain_prefix:
                yield functional.pad(state, (0, self.spec.rank))
            else:
                low_rank = functional.linear(torch.cat([state, gru], dim=-1), down)
                yield torch.cat([state, functional.silu(low_rank)], dim=-1)
