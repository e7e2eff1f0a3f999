"""A block drafter's GGUF schema: a backbone fed by a target's hidden states, and a head."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar

from draftline.convert.heads import DraftHead, DSpark
from draftline.convert.layout import Layout, Shapes, annotated_keys, prefixed

D2T = "d2t"  # I64: the target's id of each token in a reduced draft vocabulary
FORMAT_VERSION = 1  # of draftline's additions to llama.cpp's format


@dataclass(frozen=True, kw_only=True)
class DrafterLayout:
    architecture: ClassVar[str] = "dflash"

    backbone: Layout
    # The auxiliary hidden states: entry i is the target's residual stream after i layers.
    target_layers: tuple[int, ...]
    block_size: Annotated[int, "block_size"] = 16
    mask_token: int
    draft_head: DraftHead | None = None  # without one, it is plain DFlash
    sample_from_anchor: bool = False  # row j predicts draft j + 1, rather than filling in draft j
    draft_vocab_size: int | None = None  # if reduced; the drafter then has its own LM head, and D2T
    settings: Mapping[str, Any] = field(default_factory=dict)  # further keys, less their prefix

    def metadata(self) -> dict[str, Any]:
        keys = {**self.backbone.keys(), **annotated_keys(self), **self.settings}
        keys["target_layers"] = list(self.target_layers)
        if self.draft_head:
            keys |= annotated_keys(self.draft_head)
        if self.sample_from_anchor or isinstance(self.draft_head, DSpark):
            keys["sample_from_anchor"] = self.sample_from_anchor
        metadata = prefixed(self.architecture, keys)
        if self._extends_format():
            metadata["draftline.format_version"] = FORMAT_VERSION
        return metadata | {"tokenizer.ggml.mask_token_id": self.mask_token}

    def shapes(self) -> Shapes:
        """Every learned tensor, in the file's order."""
        hidden_size = self.backbone.hidden_size
        outputs = self.draft_vocab_size or self.backbone.vocab_size
        shapes: Shapes = {
            "fc.weight": (hidden_size, len(self.target_layers) * hidden_size),
            "enc.output_norm.weight": (hidden_size,),
            **self.backbone.shapes(),
        }
        if self.backbone.lm_head:
            shapes["output.weight"] = (outputs, hidden_size)
        if self.draft_head:
            shapes |= self.draft_head.shapes(self.backbone, outputs)
        return shapes

    def _extends_format(self) -> bool:
        """Whether llama.cpp would refuse the file, or draft something else with it."""
        if self.sample_from_anchor and not isinstance(self.draft_head, DSpark):
            return True
        if "attention.causal_pattern" in self.settings:
            return True
        return self.draft_head is not None and self.draft_head.extends_format


def backbone_of(layout: Layout | DrafterLayout) -> Layout:
    """A drafter's backbone, or a target itself."""
    return layout.backbone if isinstance(layout, DrafterLayout) else layout
