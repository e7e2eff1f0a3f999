"""The frozen target. The runtime computes it; PyTorch holds only its embedding and LM head."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

from draftline import _core
from draftline.errors import DeviceError, DeviceWarning
from draftline.memory import describe_offloading, format_size
from draftline.model import Model
from draftline.train.ops import Backend
from draftline.train.reader import WeightReader

# A step of a small target leaves the GPU idle for half its time, while the host works. So copies of
# it answer at once, as many as have this many bytes of weights between them.
_MOST_COPIES, _COPIED_BYTES = 3, 2**30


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
        self._idle_stream = None
        if device == "cuda":
            self._idle_stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        self._weight_bytes = sum(info.nbytes for info in file.tensors())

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

    @contextmanager
    def copies(self) -> Iterator[list[Model]]:
        """The model, and as many more of it as make answers faster."""
        model, count = self.model, min(_MOST_COPIES, _COPIED_BYTES // self._weight_bytes)
        with ExitStack() as closing:
            more = range(count - 1 if model.device == "cuda" else 0)
            copies = [closing.enter_context(Model(model.path, None, "cuda")) for _ in more]
            # The path may name another file by now.
            yield [each for each in (model, *copies) if each.fingerprint == model.fingerprint]

    def features(self, tokens: Tensor, layers: Sequence[int]) -> Tensor:
        """The hidden states after each of `layers`: [batch, length, len(layers) * hidden].

        With `tokens` on the host, the target runs beside what PyTorch has queued on the GPU.
        """
        shape = (len(layers), *tokens.shape, self.hidden_size)
        states = self._idle_memory(shape)
        _core.write_hidden_states(
            self.model.native, tokens.tolist(), layers, states.data_ptr(), states.numel()
        )
        return states.to(self.backend.device, self.backend.dtype).permute(1, 2, 0, 3).flatten(2)

    def _idle_memory(self, shape: tuple[int, ...]) -> Tensor:
        """Floats that no queued kernel uses, since the runtime writes them on its own stream."""
        if self._idle_stream is None:
            return torch.empty(shape, dtype=torch.float32)
        # PyTorch keeps each stream's memory apart, and reuses none that a recorded stream needs.
        with torch.cuda.stream(self._idle_stream):
            states = torch.empty(shape, dtype=torch.float32, device="cuda")
        states.record_stream(torch.cuda.current_stream())
        return states
