"""RMSNorm, RoPE, SwiGLU, GQA and top-k in PyTorch, and the device that the drafter trains on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy.typing as npt
import torch
from torch import Tensor
from torch.nn import functional

from draftline.errors import DeviceError

# Finite, so that a fused kernel never takes the softmax of a tile that holds only -inf.
_MASKED = -30000.0
_VOCABULARY_CHUNK = 128


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def rope_table(angles: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns angles [rows, D/2] into the factors [rows, 2, D] that `rope` takes."""
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([cos, cos, -sin, sin], dim=-1).view(len(angles), 2, -1).to(dtype)


def rope(x: Tensor, table: Tensor, norm: Tensor, eps: float) -> Tensor:
    """QK-norm, then NeoX-style RoPE, on [rows, heads, D]."""
    x = rms_norm(x, norm, eps)
    swapped = torch.unflatten(x, -1, (2, -1)).flip(-2).flatten(-2)
    return torch.addcmul(x * table[:, :1], swapped, table[:, 1:])


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    """Grouped-query attention of q [batch, rows, heads, D] to k and v [batch, kv heads, keys, D].

    The query heads that share a KV head become further rows of it, so K and V are never copied.
    `bias` is [batch, 1, rows * group, keys], in that order of rows.
    """
    rows, kv_heads = q.shape[1], k.shape[1]
    folded = torch.unflatten(q, 2, (kv_heads, -1)).transpose(1, 2).flatten(2, 3)
    out = functional.scaled_dot_product_attention(folded, k, v, attn_mask=bias)
    return torch.unflatten(out, 2, (rows, -1)).transpose(1, 2).flatten(2)


def attention_bias(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, _MASKED)


def top_ids(logits: Tensor, count: int) -> Tensor:
    """`topk` in one pass over the logits: the top tokens lie in the chunks with the best maxima."""
    size = _VOCABULARY_CHUNK
    if logits.shape[1] < count * size:
        return logits.topk(count).indices
    if padding := -logits.shape[1] % size:
        logits = functional.pad(logits, (0, padding), value=-torch.inf)
    chunked = logits.view(len(logits), -1, size)
    chunks = chunked.amax(-1).topk(count).indices
    within = chunked.gather(1, chunks[:, :, None].expand(-1, -1, size)).flatten(1)
    places = within.topk(count).indices
    return chunks.gather(1, places // size) * size + places % size


@dataclass(frozen=True)
class Backend:
    """The device, the compute dtype, and the ops that torch.compile may fuse."""

    device: torch.device
    dtype: torch.dtype
    rope: Callable[[Tensor, Tensor, Tensor, float], Tensor] = rope
    swiglu: Callable[[Tensor, Tensor], Tensor] = swiglu

    @staticmethod
    def open(name: str) -> "Backend":
        """Opens "cpu" (float32), "cuda" (bfloat16), or for "auto" the better of them."""
        if name != "cpu" and torch.cuda.is_available():
            return Backend(torch.device("cuda"), torch.bfloat16)
        if name == "cuda":
            raise DeviceError(f"PyTorch {torch.__version__} finds no CUDA device")
        return Backend(torch.device("cpu"), torch.float32)

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    def compiled(self) -> "Backend":
        """The same backend, with each chain of elementwise kernels fused into one."""
        return Backend(self.device, self.dtype, _compile(rope), _compile(swiglu))

    def upload(self, array: npt.NDArray[Any]) -> Tensor:
        """Copies an array to the device without waiting for the work that is queued there."""
        tensor = torch.from_numpy(array)
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.is_gpu else tensor


def _compile(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compiles a function of two tensors whose shapes are fixed but for the number of rows."""
    compiled = torch.compile(function, dynamic=False)

    def call(first: Tensor, second: Tensor, *constants: object) -> Tensor:
        torch._dynamo.maybe_mark_dynamic(first, 0)
        torch._dynamo.maybe_mark_dynamic(second, 0)
        return compiled(first, second, *constants)

    return call
