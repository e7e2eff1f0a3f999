"""The DFlash backbone: from the target's hidden states and an anchor to a block's hidden states.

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

# A convolution's dynamic weights scale a whole sublayer, so they get a lower effective rate.
_KERNEL_GAIN = 0.25


def add_backbone(drafter: Drafter, target: Target, features: Tensor) -> None:
    """Adds the parameters. `features` samples `Target.features`: [tokens, layers * hidden]."""
    layout = drafter.layout
    shapes = replace(layout, draft_head=None).shapes()
    # Sublayer outputs are scaled to the embedding's RMS. Too large, they hide the anchor's
    # embedding; too small, the mask's remains, and a tied LM head predicts the mask token.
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


def _feature_gains(features: Tensor, layers: int) -> Tensor:
    """Normalizes the channels of the target's hidden states, whose RMS differ a hundredfold."""
    rms = features.float().square().mean(dim=0).sqrt().view(layers, -1)
    typical = rms.median(dim=1, keepdim=True).values
    # The clamp bounds the spread of the 32 columns of fc that share a Q8_0 scale.
    return (typical.mean() / rms.clamp(typical / 2, typical * 16)).flatten()


def block_states(
    layout: DrafterLayout,
    weights: Weights,
    features: Tensor,
    batch: Batch,
    table: Tensor,
    backend: Backend,
) -> Tensor:
    """The final hidden states of a batch's blocks: [groups, blocks, block size, hidden].

    `features` is [sequences, length, target layers * hidden], and `table` the token embedding.
    """
    (sequences, length), groups, shape = batch.tokens.shape, len(batch.owners), layout.backbone
    cast = {name: weight.to(backend.dtype) for name, weight in weights.items()}
    pairs = torch.arange(shape.head_size // 2, device=backend.device)
    frequencies = shape.rope_base ** (-2 * pairs / shape.head_size)
    row = torch.arange(layout.block_size, device=backend.device)
    positions = torch.arange(length, device=backend.device).repeat(sequences)
    context_rope = rope_table(positions[:, None] * frequencies, backend.dtype)
    block_positions = (batch.anchors[..., None] + row).view(-1, 1)
    block_rope = rope_table(block_positions * frequencies, backend.dtype)
    bias = _block_bias(layout, batch.anchors, length, backend.dtype)

    def linear(x: Tensor, name: str) -> Tensor:
        return functional.linear(x, cast[f"{name}.weight"])

    def norm(x: Tensor, name: str) -> Tensor:
        return rms_norm(x, cast[f"{name}.weight"], shape.norm_epsilon)

    def rotated(x: Tensor, rope: Tensor, name: str) -> Tensor:
        heads = linear(x, name).view(len(x), -1, shape.head_size)
        return backend.rope(heads, rope, cast[f"{name}_norm.weight"], shape.norm_epsilon)

    def joined(of_context: Tensor, of_blocks: Tensor) -> Tensor:
        """A group's keys or values: those of its sequence, then those of its own blocks."""
        size = (-1, shape.kv_heads, shape.head_size)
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
        conv_groups = shape.hidden_size // layout.draft_head.group_size
        size = (-1, layout.block_size, *base.shape[:2], conv_groups)
        before, after = linear(u, f"{name}_conv_proj").view(size).unbind(2)
        return x + _convolve(function(_convolve(u, base[0], before), name), base[1], after)

    context = norm(linear(features.flatten(0, 1), "fc"), "enc.output_norm")
    tokens = torch.where(row == 0, batch.previous[..., :1], layout.mask_token)
    x = functional.embedding(tokens.flatten(), table)
    for index in range(shape.layers):
        x = sublayer(x, attention, f"blk.{index}.attn")
        x = sublayer(x, mlp, f"blk.{index}.ffn")
    return norm(x, "output_norm").view(*tokens.shape, -1)


def slot_states(
    layout: DrafterLayout, weights: Weights, target: Target, batch: Batch, backend: Backend
) -> Tensor:
    """Runs the target and the backbone, and drops each block's anchor, which drafts nothing."""
    features = target.features(batch.tokens, layout.target_layers)
    return block_states(layout, weights, features, batch, target.embedding, backend)[:, :, 1:]


def _convolve(x: Tensor, base: Tensor, dynamic: Tensor) -> Tensor:
    """A causal convolution along each block of x [blocks * rows, hidden].

    A row's kernel is `base` [taps, hidden] plus its own `dynamic` [blocks, rows, taps, groups].
    """
    blocks, rows, taps, groups = dynamic.shape
    shifted = x.view(blocks, rows, groups, -1)
    first, *later = (base.view(taps, groups, -1) + dynamic[..., None]).unbind(2)
    y = first * shifted
    for kernel in later:
        shifted = functional.pad(shifted, (0, 0, 0, 0, 1, -1))
        y = torch.addcmul(y, kernel, shifted)
    return y.reshape(x.shape)


def _block_bias(layout: DrafterLayout, anchors: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """The attention mask: a block sees itself and the context before its anchor, not its labels."""
    groups, blocks = anchors.shape
    context = torch.arange(length, device=anchors.device) < anchors[..., None]
    own = torch.eye(blocks, device=anchors.device).bool().repeat_interleave(layout.block_size, 1)
    bias = attention_bias(torch.cat([context, own.expand(groups, -1, -1)], dim=-1), dtype)
    rows = layout.block_size * (layout.backbone.heads // layout.backbone.kv_heads)
    return bias[:, :, None].expand(-1, -1, rows, -1).reshape(groups, 1, blocks * rows, -1)
