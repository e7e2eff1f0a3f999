"""The processes that share a run under torchrun. Started in any other way, it is a team of one."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from draftline.errors import DeviceError
from draftline.train.ops import Backend

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """Every process must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        """Whether this is the one process that keeps the time, prints and writes files."""
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def agree(self, value: T) -> T:
        """The leader's value."""
        values: list[Any] = [value]
        if self.size > 1:
            distributed.broadcast_object_list(values, src=0)
        agreed: T = values[0]
        return agreed

    def copy_from_leader(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor.detach(), src=0)

    def sum_gradients(self, parameters: Iterable[Tensor]) -> None:
        """The objective is a sum over blocks, so this is the gradient of all the batches as one."""
        if self.size > 1:
            gradients = [p.grad for p in parameters if p.grad is not None]
            total = torch.cat([gradient.flatten() for gradient in gradients])
            distributed.all_reduce(total)
            parts = torch.split(total, [gradient.numel() for gradient in gradients])
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view_as(gradient))


@contextmanager
def join_team(backend: Backend) -> Iterator[Team]:
    """Joins the processes that torchrun started, each on the GPU of its local rank."""
    if not distributed.is_available() or not distributed.is_torchelastic_launched():
        yield Team()
        return
    if backend.is_gpu:
        index, count = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
        if index >= count:
            raise DeviceError(f"torchrun started more processes than there are GPUs ({count})")
        torch.cuda.set_device(index)
    # PyTorch imports this later, and its default arguments would then keep the group alive. Gloo's
    # threads would outlast the run, and might abort the interpreter as it ends.
    import_module("torch.distributed.nn")
    # Python values travel by Gloo, so that agreeing on the time never waits for a GPU.
    distributed.init_process_group("cpu:gloo,cuda:nccl" if backend.is_gpu else "gloo")
    try:
        team = Team(distributed.get_rank(), distributed.get_world_size())
        with (
            Path(os.devnull).open("w") as void,
            redirect_stderr(sys.stderr if team.leads else void),
        ):
            yield team
    finally:
        distributed.destroy_process_group()
