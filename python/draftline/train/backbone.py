"""The DFlash backbone: from the target's features and an anchor to a hidden state per block row.

DFlash2's convolutions are here too, since they wrap its sublayers. The heads are in `heads`.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from draftline.convert.drafter import DrafterLayout
from draftline.convert.heads import DFlash2
from draftline.train.batches import Batch
from draftline.train.drafter import Drafter, Weights
from draftline.train.ops import Backend, attend, attention_bias, rms_norm, rope_table
from draftline.train.target import Target

# The dynamic part of a kernel scales a whole sublayer, so it must move gently.
_KERNEL_GAIN = 0.25


def add_backbone(drafter: Drafter, target: Target, features: Tensor) -> None:
    """Adds the parameters. `features` is a sample [rows, taps * width] of ordinary tokens' taps."""
    layout = drafter.layout
    shapes = replace(layout, draft_head=None).shapes()
    # Sublayers write in proportion to the embedding. They must not drown the anchor's, yet must
    # outgrow the mask's, which a tied head reads as a vote for the mask token.
    residual_gain = 8 * target.embedding.float().square().mean().sqrt()
    writers = ("attn_output.weight", "ffn_down.weight")
    gains = {name: residual_gain for name in shapes if name.endswith(writers)}
    gains["fc.weight"] = _feature_gains(features, len(layout.target_layers))
    # The logits start with a standard deviation of about 2.
    gains["output_norm.weight"] = 2 / target.head.float().norm(dim=-1).mean()
    for name, shape in shapes.items():
        if len(shape) == 1:
            drafter.add(name, 1.0, gains.get(name, 1.0))
        else:
            drafter.add_matrix(name, 0.5, gains.get(name, 1.0))
    # A convolution starts as the identity.
    for name, shape in layout.shapes().items():
        if name.endswith("_conv_base"):
            drafter.add(name, torch.eye(shape[1], 1))
        elif name.endswith("_conv_proj.weight"):
            drafter.add(name, 0.0, _KERNEL_GAIN)


def _feature_gains(features: Tensor, taps: int) -> Tensor:
    """Evens out the channels of the taps, whose sizes differ by hundreds of times."""
    rms = features.float().square().mean(dim=0).sqrt().view(taps, -1)
    typical = rms.median(dim=1, keepdim=True).values
    # 32 neighbouring columns of fc share a Q8_0 scale, which must serve them all.
    return (typical.mean() / rms.clamp(typical / 2, typical * 16)).flatten()


def block_states(
    layout: DrafterLayout,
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
    pairs = torch.arange(layout.backbone.head_size // 2, device=backend.device)
    frequencies = layout.backbone.rope_base ** (-2 * pairs / layout.backbone.head_size)
    row = torch.arange(layout.block_size, device=backend.device)
    context_positions = torch.arange(length, device=backend.device).repeat(sequences)
    context_rope = rope_table(context_positions[:, None] * frequencies, backend.dtype)
    block_positions = (batch.anchors[..., None] + row).flatten()
    block_rope = rope_table(block_positions[:, None] * frequencies, backend.dtype)
    bias = _block_bias(layout, batch.anchors, length, backend.dtype)

    def linear(x: Tensor, name: str) -> Tensor:
        return functional.linear(x, cast[f"{name}.weight"])

    def norm(x: Tensor, name: str) -> Tensor:
        return rms_norm(x, cast[f"{name}.weight"], layout.backbone.norm_epsilon)

    def rotated(x: Tensor, rope: Tensor, name: str) -> Tensor:
        heads = linear(x, name).view(len(x), -1, layout.backbone.head_size)
        return backend.rotate(
            heads, rope, cast[f"{name}_norm.weight"], layout.backbone.norm_epsilon
        )

    def joined(of_context: Tensor, of_blocks: Tensor) -> Tensor:
        """A group's keys or values: those of its sequence, then those of its own blocks."""
        size = (-1, layout.backbone.kv_heads, layout.backbone.head_size)
        owned = of_context.reshape(sequences, *size).index_select(0, batch.owners)
        return torch.cat([owned, of_blocks.reshape(groups, *size)], dim=1).transpose(1, 2)

    def attention(u: Tensor, name: str) -> Tensor:
        q = torch.unflatten(rotated(u, block_rope, f"{name}_q"), 0, (groups, -1))
        k = joined(rotated(context, context_rope, f"{name}_k"), rotated(u, block_rope, f"{name}_k"))
        v = joined(linear(context, f"{name}_v"), linear(u, f"{name}_v"))
        return linear(attend(q, k, v, bias).flatten(0, 1), f"{name}_output")

    def mlp(u: Tensor, name: str) -> Tensor:
        gated = backend.swiglu(linear(u, f"{name}_gate"), linear(u, f"{name}_up"))
        return linear(gated, f"{name}_down")

    def sublayer(x: Tensor, function: Callable[[Tensor, str], Tensor], name: str) -> Tensor:
        u = norm(x, f"{name}_norm")
        if not isinstance(layout.draft_head, DFlash2):
            return x + function(u, name)
        base = cast[f"{name}_conv_base"]
        size = (
            -1,
            layout.block_size,
            *base.shape[:2],
            layout.backbone.hidden_size // layout.draft_head.group_size,
        )
        before, after = linear(u, f"{name}_conv_proj").view(size).unbind(2)
        return x + _convolve(function(_convolve(u, base[0], before), name), base[1], after)

    context = norm(linear(features.flatten(0, 1), "fc"), "enc.output_norm")
    tokens = torch.where(row == 0, batch.previous[..., :1], layout.mask_token)
    x = functional.embedding(tokens.flatten(), table)
    for index in range(layout.backbone.layers):
        x = sublayer(x, attention, f"blk.{index}.attn")
        x = sublayer(x, mlp, f"blk.{index}.ffn")
    return norm(x, "output_norm").view(*tokens.shape, -1)


def slot_states(states: Tensor) -> Tensor:
    """The rows that draft. In the fill-in layout, the anchor's own row predicts nothing."""
    return states[:, :, 1:]


def _convolve(x: Tensor, base: Tensor, dynamic: Tensor) -> Tensor:
    """A causal convolution along each block of x [blocks * rows, width].

    A row's kernel is `base` [taps, width] plus its own `dynamic` [blocks, rows, taps, groups].
    """
    blocks, rows, taps, groups = dynamic.shape
    shifted = x.view(blocks, rows, groups, -1)
    kernels = (
        fixed + own[..., None]
        for fixed, own in zip(base.view(taps, groups, -1), dynamic.unbind(2), strict=True)
    )
    y: Tensor = next(kernels) * shifted
    for kernel in kernels:
        shifted = functional.pad(shifted, (0, 0, 0, 0, 1, -1))
        y = torch.addcmul(y, kernel, shifted)
    return y.reshape(x.shape)


def _block_bias(layout: DrafterLayout, anchors: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """A block sees itself, and the context strictly below its anchor: the rest holds its answer."""
    groups, blocks = anchors.shape
    context = torch.arange(length, device=anchors.device) < anchors[..., None]
    block_of_key = (
        torch.arange(blocks * layout.block_size, device=anchors.device) // layout.block_size
    )
    own = block_of_key == torch.arange(blocks, device=anchors.device)[:, None]
    bias = attention_bias(torch.cat([context, own.expand(groups, -1, -1)], dim=-1), dtype)
    rows = layout.block_size * (layout.backbone.heads // layout.backbone.kv_heads)
    return bias[:, :, None].expand(-1, -1, rows, -1).reshape(groups, 1, blocks * rows, -1)
