"""Muon for the matrices and AdamW for the rest."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.1
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)

# A token table's row is updated only when its token occurs, so it gets a higher learning rate. The
# epsilon, near one occurrence's gradient, stops AdamW amplifying absent tokens' tiny gradients.
_TABLE_RATE = 5.0
_TABLE_EPSILON = 0.1


def orthogonalize(matrices: Tensor) -> Tensor:
    """Newton-Schulz: brings the singular values of [count, rows <= columns, columns] near 1."""
    a, b, c = _NEWTON_SCHULZ
    x: Tensor = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Optimizer:
    """Matrices of one shape are orthogonalized as a batch, since kernel launches dominate."""

    def __init__(
        self, parameters: Mapping[str, Tensor], tables: Collection[str], dtype: torch.dtype
    ) -> None:
        """`tables` names the parameters that have a row for each token."""
        by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        rows, others = [p for name, p in parameters.items() if name in tables], []
        for parameter in (p for name, p in parameters.items() if name not in tables):
            if parameter.ndim == 2 and len(parameter) > 1:
                by_shape[tuple(sorted(parameter.shape))].append(parameter)
            else:
                others.append(parameter)
        self._dtype = dtype
        self._groups = list(by_shape.values())
        self._momenta = [group[0].new_zeros(len(group), *size) for size, group in by_shape.items()]
        groups: list[dict[str, Any]] = [{"params": others}, {"params": rows, "eps": _TABLE_EPSILON}]
        self._adamw = torch.optim.AdamW(groups, betas=(0.9, 0.98), weight_decay=0.0, fused=True)

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Applies the gradients, and clears them."""
        for group, momentum in zip(self._groups, self._momenta, strict=True):
            gradients = torch.stack([_wide(p.grad) for p in group if p.grad is not None])
            momentum.lerp_(gradients, 1 - _MOMENTUM)
            updates = orthogonalize(gradients.lerp_(momentum, _MOMENTUM).to(self._dtype))
            # This gives the update about AdamW's RMS, so that the two can share a learning rate.
            rate = learning_rate * 0.2 * momentum.shape[2] ** 0.5
            for parameter, update in zip(group, updates, strict=True):
                parameter.mul_(1 - learning_rate * _WEIGHT_DECAY)
                _wide(parameter).sub_(update, alpha=rate)
                parameter.grad = None
        self._adamw.param_groups[0]["lr"] = learning_rate
        self._adamw.param_groups[1]["lr"] = learning_rate * _TABLE_RATE
        self._adamw.step()
        self._adamw.zero_grad()

    def state(self) -> dict[str, Any]:
        return {"momenta": self._momenta, "adamw": self._adamw.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        self._momenta = state["momenta"]
        self._adamw.load_state_dict(state["adamw"])


def _wide(matrix: Tensor) -> Tensor:
    return matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
