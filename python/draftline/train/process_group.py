"""Data parallelism under torchrun. Started in any other way, a run has a world size of one."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from importlib import import_module
from io import StringIO
from typing import TypeVar

import torch
from torch import Tensor, distributed

from draftline.errors import DeviceError
from draftline.train.ops import Backend

T = TypeVar("T")


@dataclass(frozen=True)
class ProcessGroup:
    """Collectives on Python values and tensors. Every rank must call them in the same order."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Rank 0 alone keeps the time, prints and writes files."""
        return self.rank == 0

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in order."""
        values = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's value."""
        return self.all_gather(value)[0]

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        if self.world_size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor.detach(), src=0)

    def all_reduce_gradients(self, parameters: Iterable[Tensor]) -> None:
        """The objective is a sum over blocks, so this is the gradient of all the batches as one."""
        if self.world_size > 1:
            gradients = [p.grad for p in parameters if p.grad is not None]
            total = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(total)
            parts = torch.split(total, [gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view_as(gradient))


def select_gpu() -> None:
    """Under torchrun, hides every GPU but this rank's, since the runtime always takes the first.

    It must be called before anything in the process uses CUDA.
    """
    if not _is_launched() or not (count := torch.cuda.device_count()):
        return
    if (index := int(os.environ["LOCAL_RANK"])) >= count:
        raise DeviceError(f"torchrun started more processes than there are GPUs ({count})")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)


def _is_launched() -> bool:
    return distributed.is_available() and distributed.is_torchelastic_launched()


@contextmanager
def init_process_group(backend: Backend) -> Iterator[ProcessGroup]:
    """Joins the processes that torchrun started."""
    if not _is_launched():
        yield ProcessGroup()
        return
    # PyTorch imports this later, and its default arguments would then keep the group alive. Gloo's
    # threads would outlast the run, and might abort the interpreter as it ends.
    import_module("torch.distributed.nn")
    # Python values travel by Gloo, so that broadcasting the time never waits for a GPU.
    distributed.init_process_group("cpu:gloo,cuda:nccl" if backend.is_gpu else "gloo")
    try:
        group = ProcessGroup(distributed.get_rank(), distributed.get_world_size())
        with redirect_stderr(sys.stderr if group.is_main else StringIO()):
            yield group
    finally:
        distributed.destroy_process_group()
