"""The frozen target in PyTorch: one forward pass for llama, qwen2 and qwen3, from its GGUF."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from draftline import _core
from draftline.errors import FormatError, UnsupportedError
from draftline.train.ops import Backend, rms_norm, rope_table
from draftline.train.reader import WeightReader

_ARCHITECTURES = ("llama", "qwen2", "qwen3")

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""Takes a layer's index and its q, k and v, each [rows, heads, D]; returns [rows, heads * D]."""


@dataclass(frozen=True)
class _Layer:
    attn_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None
    q_norm: Tensor | None
    k_norm: Tensor | None
    output: Tensor
    ffn_norm: Tensor
    gate: Tensor
    up: Tensor
    down: Tensor


class Target:
    """A target model. It is close enough to the runtime's to train on, but not bit-identical."""

    def __init__(self, file: _core.GgufFile, backend: Backend) -> None:
        metadata = file.metadata()
        self.architecture = metadata.get("general.architecture")
        if self.architecture not in _ARCHITECTURES:
            raise UnsupportedError(
                f"cannot train for architecture {self.architecture!r}: "
                f"the target must be one of {', '.join(_ARCHITECTURES)}"
            )
        keys = {key.removeprefix(f"{self.architecture}."): value for key, value in metadata.items()}
        if keys.get("expert_count"):
            raise UnsupportedError("cannot train for a target with experts: it must be dense")
        self.backend = backend
        self.hidden_size = int(_scalar(keys, "embedding_length"))
        self.ffn_size = int(_scalar(keys, "feed_forward_length"))
        self.heads = int(_scalar(keys, "attention.head_count"))
        self.kv_heads = int(_scalar(keys, "attention.head_count_kv", self.heads))
        self.head_size = int(_scalar(keys, "attention.key_length", self.hidden_size // self.heads))
        self.context_length = int(_scalar(keys, "context_length"))
        window = self.architecture == "llama" and int(_scalar(keys, "attention.sliding_window", 0))
        self.max_length = min(self.context_length, window or math.inf)  # no window slides here
        self.eps = _scalar(keys, "attention.layer_norm_rms_epsilon")
        self.rope_base = _scalar(keys, "rope.freq_base", 10000.0)
        if _scalar(keys, "rope.dimension_count", self.head_size) != self.head_size:
            raise UnsupportedError("cannot train for a target with partial RoPE")

        weights = WeightReader(file, backend)
        frequencies, self._rope_gain = _rope_frequencies(keys, self.head_size, self.rope_base)
        self._frequencies = frequencies.to(backend.device)
        if "rope_freqs.weight" in weights.unused:
            self._frequencies /= weights.float32("rope_freqs.weight")
        embedding = weights.float32("token_embd.weight")
        head = weights.float32("output.weight") if "output.weight" in weights.unused else embedding
        self.embedding = embedding.to(backend.dtype)
        # Softmax ignores an offset common to all logits, and bfloat16 has no bits to spare for it.
        self.head = (head - head.mean(dim=0)).to(backend.dtype)
        self.output_norm = weights.take("output_norm.weight")
        depth = int(_scalar(keys, "block_count"))
        self.layers = [self._load_layer(weights, f"blk.{index}.") for index in range(depth)]
        if weights.unused:
            raise UnsupportedError(f"cannot train for a target with tensor {min(weights.unused)}")

    def _load_layer(self, weights: WeightReader, prefix: str) -> _Layer:
        has_bias = any(f"{prefix}attn_{part}.bias" in weights.unused for part in ("q", "qkv"))
        return _Layer(
            attn_norm=weights.take(prefix + "attn_norm.weight"),
            qkv=self._load_qkv(weights, prefix, "weight"),
            qkv_bias=self._load_qkv(weights, prefix, "bias") if has_bias else None,
            q_norm=weights.optional(prefix + "attn_q_norm.weight"),
            k_norm=weights.optional(prefix + "attn_k_norm.weight"),
            output=weights.take(prefix + "attn_output.weight"),
            ffn_norm=weights.take(prefix + "ffn_norm.weight"),
            gate=weights.take(prefix + "ffn_gate.weight"),
            up=weights.take(prefix + "ffn_up.weight"),
            down=weights.take(prefix + "ffn_down.weight"),
        )

    def _load_qkv(self, weights: WeightReader, prefix: str, kind: str) -> Tensor:
        qkv = weights.optional(f"{prefix}attn_qkv.{kind}")
        if qkv is None:
            qkv = torch.cat([weights.take(f"{prefix}attn_{part}.{kind}") for part in "qkv"])
        if self.architecture != "llama":
            return qkv
        # A llama file interleaves each head's RoPE pairs; undo that, so that one RoPE serves all.
        rotated = (self.heads + self.kv_heads) * self.head_size
        pairs = torch.unflatten(qkv[:rotated], 0, (-1, self.head_size // 2, 2))
        return torch.cat([pairs.transpose(1, 2).flatten(0, 2), qkv[rotated:]])

    def residuals(
        self, tokens: Tensor, positions: Tensor, attention: Attention, backend: Backend
    ) -> Iterator[Tensor]:
        """Yields the residual stream [rows, hidden] after 0, 1, ... layers, updated in place."""
        table = rope_table(positions[:, None] * self._frequencies, backend.dtype, self._rope_gain)
        x = functional.embedding(tokens, self.embedding)
        yield x
        for index, layer in enumerate(self.layers):
            qkv = functional.linear(
                rms_norm(x, layer.attn_norm, self.eps), layer.qkv, layer.qkv_bias
            )
            x.addmm_(attention(index, *self._split(layer, qkv, table, backend)), layer.output.T)
            u = rms_norm(x, layer.ffn_norm, self.eps)
            yield x.addmm_(backend.swiglu(u @ layer.gate.T, u @ layer.up.T), layer.down.T)

    def _split(
        self, layer: _Layer, qkv: Tensor, table: Tensor, backend: Backend
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads = qkv.view(len(qkv), -1, self.head_size)
        qk, v = heads[:, : -self.kv_heads], heads[:, -self.kv_heads :]
        if layer.q_norm is None:
            qk = backend.rope(qk, table, None, self.eps)
            return qk[:, : self.heads], qk[:, self.heads :], v
        q = backend.rope(qk[:, : self.heads], table, layer.q_norm, self.eps)
        return q, backend.rope(qk[:, self.heads :], table, layer.k_norm, self.eps), v

    def prefill(
        self, tokens: Tensor, backend: Backend, cache: Tensor | None = None
    ) -> Iterator[Tensor]:
        """`residuals` of right-padded sequences [batch, length], flattened into rows.

        K and V go to the start of `cache`, which is [layers, 2, batch, kv heads, columns, D].
        """
        batch, length = tokens.shape

        def attention(layer: int, *qkv: Tensor) -> Tensor:
            q, k, v = (torch.unflatten(x, 0, (batch, length)).transpose(1, 2) for x in qkv)
            if cache is not None:
                cache[layer, 0, :, :, :length] = k
                cache[layer, 1, :, :, :length] = v
            out = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return out.transpose(1, 2).reshape(batch * length, -1)

        positions = torch.arange(length, device=tokens.device).repeat(batch)
        return self.residuals(tokens.flatten(), positions, attention, backend)

    def features(self, tokens: Tensor, layers: Sequence[int], backend: Backend) -> Tensor:
        """The hidden states after each of `layers`: [batch, length, len(layers) * hidden]."""
        features = self.embedding.new_empty(tokens.numel(), len(layers), self.hidden_size)
        streams = self.prefill(tokens, backend)
        for depth, x in zip(range(max(layers) + 1), streams, strict=False):
            if depth in layers:
                features[:, layers.index(depth)] = x
        return features.view(*tokens.shape, -1)


def _scalar(keys: dict[str, Any], name: str, default: float | None = None) -> float:
    value = keys.get(name, default)
    if value is None:
        raise FormatError(f"the target has no key {name}")
    if isinstance(value, list) and len(set(value)) != 1:
        raise UnsupportedError(f"cannot train for a target whose {name} varies by layer")
    return float(value[0] if isinstance(value, list) else value)


def _rope_frequencies(keys: dict[str, Any], size: int, base: float) -> tuple[Tensor, float]:
    """RoPE's inverse frequencies, and the factor on cos and sin, as in the runtime."""
    pairs = torch.arange(size // 2)
    frequencies: Tensor = base ** (-2 * pairs / size)
    scaling = keys.get("rope.scaling.type", "linear")
    factor = _scalar(keys, "rope.scaling.factor", _scalar(keys, "rope.scale_linear", 1.0))
    if scaling in ("none", "linear"):
        return frequencies / (factor if scaling == "linear" else 1), 1.0
    if scaling != "yarn":
        raise UnsupportedError(f"cannot train for a target with RoPE scaling {scaling!r}")

    def correction_dim(times: float) -> float:
        context = _scalar(keys, "rope.scaling.original_context_length")
        return size * math.log(context / (2 * math.pi * times)) / (2 * math.log(base))

    low = max(0, math.floor(correction_dim(_scalar(keys, "rope.scaling.yarn_beta_fast", 32))))
    high = min(size - 1, math.ceil(correction_dim(_scalar(keys, "rope.scaling.yarn_beta_slow", 1))))
    ramp = ((pairs - low) / max(high - low, 0.001)).clamp(0, 1)
    usual = 1 + 0.1 * math.log(max(factor, 1))
    gain = _scalar(keys, "rope.scaling.yarn_attn_factor", usual)
    if "general.size_label" in keys and abs(gain - usual) > 1e-3:  # from llama.cpp's converter
        gain *= usual
    return frequencies * (1 - ramp + ramp / factor), gain
