"""The parameters being trained, and how they make a drafter's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor

from draftline.convert.drafter import DrafterLayout
from draftline.train.target import Target

Weights = Mapping[str, Tensor]  # a drafter's tensors, named as in its GGUF file
_MIX = ":mix"  # ends the name of a token table's projection


class Drafter:
    """The float32 parameters of a backbone, and those that its head adds.

    A weight is its parameter times a fixed gain. The gains absorb the scales that the frozen target
    dictates, so one learning rate suits every parameter and the file needs no extra key.
    """

    def __init__(self, layout: DrafterLayout, target: Target, seed: int, given: Weights) -> None:
        """The weights named in `given` start at those values."""
        self.layout = layout
        self.parameters: dict[str, Tensor] = {}
        self.gains: dict[str, Tensor] = {}
        self.pretrained: set[str] = set()  # the parameters behind the given weights
        self.tables: dict[str, Tensor] = {}  # each token table's frozen [vocab, hidden] basis
        self._shapes, self._given, self._device = layout.shapes(), given, target.backend.device
        self._random = torch.Generator().manual_seed(seed)

    def add(self, name: str, start: Tensor | float, gain: Tensor | float = 1.0) -> None:
        """Adds a weight whose parameter starts at `start`, broadcast to its shape."""
        self.gains[name] = torch.as_tensor(gain, device=self._device)
        if name in self._given:
            start = self._given[name] / self.gains[name]
            self.pretrained.add(name)
        self._keep(name, torch.as_tensor(start).expand(self._shapes[name]))

    def add_matrix(self, name: str, spread: float, gain: Tensor | float = 1.0) -> None:
        """Adds a random matrix whose parameter turns an input of RMS 1 into one of RMS `spread`."""
        self.add(name, self._draw(self._shapes[name], spread), gain)

    def add_table(self, name: str, rows: Tensor, spread: float, gain: float = 1.0) -> None:
        """Adds a [vocab, rank] table: a learned projection of frozen `rows`, plus a residual.

        Most tokens are too rare to learn a row from scratch, but all train the projection.
        """
        self.add(name, 0.0, gain)
        centred = rows.float() - rows.float().mean(dim=0)
        self.tables[name] = torch.rms_norm(centred, centred.shape[1:]).to(rows.dtype)
        if name in self._given:
            spread = 0.0
            self.pretrained.add(name + _MIX)
        self._keep(name + _MIX, self._draw((self._shapes[name][1], rows.shape[1]), spread))

    def _draw(self, shape: tuple[int, ...], spread: float) -> Tensor:
        matrix: Tensor = torch.randn(shape, generator=self._random) * spread * shape[1] ** -0.5
        return matrix

    def _keep(self, name: str, start: Tensor) -> None:
        self.parameters[name] = torch.empty(start.shape, device=self._device).copy_(start)
        self.parameters[name].requires_grad_()

    def weights(self) -> dict[str, Tensor]:
        return {name: self.weight(name) for name in self._shapes}

    def weight(self, name: str) -> Tensor:
        value = self.parameters[name]
        if (basis := self.tables.get(name)) is not None:
            value = value + basis @ self.parameters[name + _MIX].to(basis.dtype).T
        return value * self.gains[name]

    def state_gain(self) -> Tensor:
        """The gain that brings the backbone's hidden states to an RMS of about 1."""
        return self.weight("output_norm.weight").detach().square().mean().rsqrt()

    def input_gains(self, columns: int, gain: float = 1.0) -> Tensor:
        """The gains of a matrix that reads a hidden state and then `columns` further values."""
        further = torch.full((columns,), gain, device=self._device)
        return torch.cat([self.state_gain().expand(self.layout.backbone.hidden_size), further])
