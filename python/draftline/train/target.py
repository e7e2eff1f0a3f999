"""The frozen target. The runtime computes it; PyTorch holds only its embedding and LM head."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from draftline import _core
from draftline.errors import DeviceError, DeviceWarning
from draftline.memory import describe_offloading, format_size
from draftline.model import Model
from draftline.train.ops import Backend
from draftline.train.reader import WeightReader


def _check_resident(file: _core.GgufFile) -> None:
    """An offloaded target would fill the GPU, and leave PyTorch nothing."""
    fit = _core.fit(_core.DeviceOptions("cuda"), file.path, None)
    if describe_offloading(fit.offloaded):
        raise DeviceError(
            f"{file.path}: training needs the whole target on the GPU, but {fit.device} has only "
            f"{format_size(fit.free_bytes)} free"
        )


class Target:
    def __init__(self, file: _core.GgufFile, backend: Backend) -> None:
        self.backend = backend
        no_cuda = backend.is_gpu and _core.cuda_unavailable_reason()
        if no_cuda:
            warnings.warn(f"the target runs on the CPU: {no_cuda}", DeviceWarning, 2)
        device = "cpu" if no_cuda else backend.device.type
        if device == "cuda":
            _check_resident(file)
        self.model = Model(file.path, "ngram", device, torch.get_num_threads())

        shape = _core.describe(file)
        self.architecture, self.layers, self.hidden_size = (
            shape.architecture,
            shape.layers,
            shape.hidden_size,
        )
        # Its hyperparameters, less the architecture's prefix.
        self.keys = {
            k.removeprefix(f"{shape.architecture}."): v for k, v in file.metadata().items()
        }

        weights = WeightReader(file, backend)
        embedding = weights.float32("token_embd.weight")
        head = weights.float32("output.weight") if "output.weight" in weights.unused else embedding
        self.embedding = embedding.to(backend.dtype)
        # Softmax ignores an offset common to all logits, and bfloat16 has no bits to spare for it.
        self.head = (head - head.mean(dim=0)).to(backend.dtype)

    def features(self, tokens: Tensor, layers: Sequence[int]) -> Tensor:
        """The hidden states after each of `layers`: [batch, length, len(layers) * hidden]."""
        shape = (len(layers), *tokens.shape, self.hidden_size)
        states = torch.empty(shape, dtype=torch.float32, device=self.model.device)
        if states.is_cuda:  # the runtime has its own stream, and this memory may still be in use
            torch.cuda.synchronize()
        _core.write_hidden_states(
            self.model.native, tokens.tolist(), layers, states.data_ptr(), states.numel()
        )
        return states.to(self.backend.device, self.backend.dtype).permute(1, 2, 0, 3).flatten(2)
