"""Qwen3-Next: Qwen3.5's MoE layers, with DeltaNet's value heads in the checkpoint's order."""

from dataclasses import dataclass, replace

from draftline.convert.config import Config
from draftline.convert.families import common, qwen35
from draftline.convert.hf_weights import Source
from draftline.convert.layout import Shapes

_SUCCESSOR = qwen35.FAMILIES["qwen3_5_moe"]


@dataclass(frozen=True, kw_only=True)
class Qwen3Next(qwen35.Qwen35):
    def layer_shapes(self, layer: int) -> Shapes:
        """Two pairs of projections are fused, with their rows interleaved by key head."""
        shapes = super().layer_shapes(layer)
        fused = {"ssm_in": ("attn_qkv", "attn_gate"), "ssm_ba": ("ssm_beta", "ssm_alpha")}
        for name, parts in fused.items() if self.recurrent[layer] else ():
            rows = sum(shapes.pop(f"{part}.weight")[0] for part in parts)
            shapes[f"{name}.weight"] = (rows, self.hidden_size)
        return shapes


def _read(config: Config) -> Qwen3Next:
    config.require_neutral({"decoder_sparse_step": 1})
    return replace(Qwen3Next(**vars(_SUCCESSOR.read(config))), architecture="qwen3next")


def _adapt(layout: Qwen3Next, name: str, source: Source) -> Source:
    return replace(_SUCCESSOR.adapt(layout, name, source), rows=None, columns=None)


FAMILIES = {"qwen3_next": common.Family(_read, _adapt)}
