"""The DFlash backbone: from the target's features and an anchor to a hidden state per block row.

It knows no head. DFlash's is the target's output matrix alone (see `loss`); one with weights of its
own would add them under further names and read the same hidden states.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import functional

from draftline.files.layout import Layout
from draftline.train.batches import Batch
from draftline.train.ops import Backend, attend, attention_bias, rms_norm, rope_table
from draftline.train.target import Target

Weights = Mapping[str, Tensor]
"""A drafter's tensors, named as in its GGUF file."""

_TAP_DEPTHS = (0.07, 0.35, 0.68, 0.87, 1.0)


def drafter_layout(target: Target, layers: int, block_size: int, mask_token: int) -> Layout:
    """Layers of the target's own shape, and taps spread over its depth."""
    depth = len(target.layers)
    # llama.cpp can tap the input of any layer, but not the output of the last.
    taps = {min(max(1, round(share * depth)), depth - 1) for share in _TAP_DEPTHS}
    return Layout(
        architecture="dflash",
        layers=layers,
        width=target.width,
        heads=target.heads,
        kv_heads=target.kv_heads,
        head_size=target.head_size,
        ffn_width=target.ffn_width,
        vocabulary=len(target.embedding),
        context=target.context_length,
        rope_base=target.rope_base,
        norm_epsilon=1e-6,
        embedding=False,
        head=False,
        taps=tuple(sorted(taps)),
        block_size=block_size,
        mask_token=mask_token,
    )


class Drafter:
    """The float32 parameters being trained.

    A weight is its parameter times a fixed gain. The gains absorb the scales that the frozen target
    dictates, so one learning rate suits every parameter and the file needs no extra key.
    """

    def __init__(self, layout: Layout, target: Target, features: Tensor, seed: int) -> None:
        """`features` is a sample [rows, taps * width] of ordinary tokens' taps."""
        self.layout = layout
        random = torch.Generator().manual_seed(seed)
        self.parameters: dict[str, Tensor] = {}
        for name, size in layout.shapes().items():
            if len(size) == 1:
                initial = torch.ones(size)
            else:
                initial = torch.randn(size, generator=random) * 0.5 * size[1] ** -0.5
            self.parameters[name] = initial.to(target.backend.device).requires_grad_()

        # Sublayers write in proportion to the embedding. They must not drown the anchor's, yet must
        # outgrow the mask's, which a tied head reads as a vote for the mask token.
        residual_gain = 8 * target.embedding.float().square().mean().sqrt()
        writers = ("attn_output.weight", "ffn_down.weight")
        self.gains = {name: residual_gain for name in self.parameters if name.endswith(writers)}
        self.gains["fc.weight"] = _feature_gains(features, len(layout.taps))
        # The logits start with a standard deviation of about 2.
        self.gains["output_norm.weight"] = 2 / target.head.float().norm(dim=-1).mean()

    def weights(self) -> dict[str, Tensor]:
        return {
            name: parameter * self.gains[name] if name in self.gains else parameter
            for name, parameter in self.parameters.items()
        }


def _feature_gains(features: Tensor, taps: int) -> Tensor:
    """Evens out the channels of the taps, whose sizes differ by hundreds of times."""
    rms = features.float().square().mean(dim=0).sqrt().view(taps, -1)
    typical = rms.median(dim=1, keepdim=True).values
    # 32 neighbouring columns of fc share a Q8_0 scale, which must serve them all.
    return (typical.mean() / rms.clamp(typical / 2, typical * 16)).flatten()


def block_states(
    layout: Layout,
    weights: Weights,
    features: Tensor,
    batch: Batch,
    table: Tensor,
    backend: Backend,
) -> Tensor:
    """Runs every block of a batch, and returns its normed rows: [groups, blocks, rows, width].

    `features` is [sequences, length, taps * width], and `table` the target's embedding.
    """
    sequences, length = batch.tokens.shape
    groups = len(batch.owners)
    cast = {name: weight.to(backend.dtype) for name, weight in weights.items()}
    pairs = torch.arange(layout.head_size // 2, device=backend.device)
    frequencies = layout.rope_base ** (-2 * pairs / layout.head_size)
    row = torch.arange(layout.block_size, device=backend.device)
    context_positions = torch.arange(length, device=backend.device).repeat(sequences)
    context_rope = rope_table(context_positions[:, None] * frequencies, backend.dtype)
    block_positions = (batch.anchors[..., None] + row).flatten()
    block_rope = rope_table(block_positions[:, None] * frequencies, backend.dtype)
    bias = _block_bias(layout, batch.anchors, length, backend.dtype)

    def linear(x: Tensor, name: str) -> Tensor:
        return functional.linear(x, cast[f"{name}.weight"])

    def norm(x: Tensor, name: str) -> Tensor:
        return rms_norm(x, cast[f"{name}.weight"], layout.norm_epsilon)

    def rotated(x: Tensor, rope: Tensor, name: str) -> Tensor:
        heads = linear(x, name).view(len(x), -1, layout.head_size)
        return backend.rotate(heads, rope, cast[f"{name}_norm.weight"], layout.norm_epsilon)

    def joined(of_context: Tensor, of_blocks: Tensor) -> Tensor:
        """A group's keys or values: those of its sequence, then those of its own blocks."""
        size = (-1, layout.kv_heads, layout.head_size)
        owned = of_context.reshape(sequences, *size).index_select(0, batch.owners)
        return torch.cat([owned, of_blocks.reshape(groups, *size)], dim=1).transpose(1, 2)

    context = norm(linear(features.flatten(0, 1), "fc"), "enc.output_norm")
    anchor_tokens = batch.tokens[batch.owners[:, None], batch.anchors]
    tokens = torch.where(row == 0, anchor_tokens[..., None], layout.mask_token)
    x = functional.embedding(tokens.flatten(), table)
    for index in range(layout.layers):
        attn, ffn = f"blk.{index}.attn", f"blk.{index}.ffn"
        u = norm(x, f"{attn}_norm")
        q = torch.unflatten(rotated(u, block_rope, f"{attn}_q"), 0, (groups, -1))
        k = joined(rotated(context, context_rope, f"{attn}_k"), rotated(u, block_rope, f"{attn}_k"))
        v = joined(linear(context, f"{attn}_v"), linear(u, f"{attn}_v"))
        x = x + linear(attend(q, k, v, bias).flatten(0, 1), f"{attn}_output")
        u = norm(x, f"{ffn}_norm")
        gated = backend.swiglu(linear(u, f"{ffn}_gate"), linear(u, f"{ffn}_up"))
        x = x + linear(gated, f"{ffn}_down")
    return norm(x, "output_norm").view(*tokens.shape, -1)


def _block_bias(layout: Layout, anchors: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """A block sees itself, and the context strictly below its anchor: the rest holds its answer."""
    groups, blocks = anchors.shape
    context = torch.arange(length, device=anchors.device) < anchors[..., None]
    block_of_key = (
        torch.arange(blocks * layout.block_size, device=anchors.device) // layout.block_size
    )
    own = block_of_key == torch.arange(blocks, device=anchors.device)[:, None]
    bias = attention_bias(torch.cat([context, own.expand(groups, -1, -1)], dim=-1), dtype)
    rows = layout.block_size * (layout.heads // layout.kv_heads)
    return bias[:, :, None].expand(-1, -1, rows, -1).reshape(groups, 1, blocks * rows, -1)
