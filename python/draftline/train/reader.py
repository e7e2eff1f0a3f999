"""A GGUF file's weights as PyTorch tensors."""

import gguf
import numpy as np
import torch
from torch import Tensor

from draftline import _core
from draftline.errors import FormatError
from draftline.train.ops import Backend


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
        rows = stored.reshape(*reversed(info.shape[1:]), -1)
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[info.type])
        return torch.tensor(values, device=self._backend.device)
