"""A GGUF file's weights as PyTorch tensors."""

from concurrent.futures import ThreadPoolExecutor
from math import prod

import gguf
import numpy as np
import torch
from torch import Tensor

from draftline import _core
from draftline.errors import FormatError
from draftline.train.ops import Backend

_ROWS_AT_ONCE = 1024


class WeightReader:
    """Dequantizes tensors by name. `unused` holds those that have not been read."""

    def __init__(self, file: _core.GgufFile, backend: Backend) -> None:
        self._file, self._backend = file, backend
        self.unused = {info.name: info for info in file.tensors()}

    def float32(self, name: str) -> Tensor:
        if name not in self.unused:
            raise FormatError(f"the model has no tensor {name}")
        info = self.unused.pop(name)
        stored = np.frombuffer(self._file.tensor_bytes(name), dtype=np.uint8)
        shape, kind = tuple(reversed(info.shape)), gguf.GGMLQuantizationType[info.type]
        rows = stored.reshape(prod(shape[:-1]), -1)
        values = torch.empty((len(rows), shape[-1]), device=self._backend.device)

        def fill(start: int) -> None:
            part = slice(start, start + _ROWS_AT_ONCE)
            values[part] = torch.tensor(gguf.dequantize(rows[part], kind))

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, range(0, len(rows), _ROWS_AT_ONCE)))
        return values.view(shape)
