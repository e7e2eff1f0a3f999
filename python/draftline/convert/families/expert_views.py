"""Presents a checkpoint's stack of experts as [expert, output, input], however it is stored."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.convert.safetensors import StoredTensor


class ExpertView:
    """Is indexed as StoredTensor.data is. It holds one expert until its last row has been read."""

    def __init__(self, read_expert: Callable[[int], NDArray[Any]]) -> None:
        self._read_expert = read_expert
        self._held: dict[int, NDArray[Any]] = {}

    def __getitem__(self, index: tuple[int, slice]) -> NDArray[Any]:
        expert, rows = index
        if expert not in self._held:
            self._held = {expert: self._read_expert(expert)}
        matrix = self._held[expert]
        if rows.stop == len(matrix):
            self._held = {}
        return matrix[rows]


def transposed(stack: StoredTensor, outputs: slice = slice(None)) -> StoredTensor:
    """Some outputs of a stack that is stored as [expert, input, output]."""
    count, inputs, stored_outputs = stack.shape
    view = ExpertView(lambda expert: np.ascontiguousarray(stack.data[expert][:, outputs].T))
    return StoredTensor(stack.type, (count, len(range(stored_outputs)[outputs]), inputs), view)
