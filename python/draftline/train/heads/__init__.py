"""Draft heads, which turn the backbone's hidden states into tokens. Each kind has a module."""

from draftline.convert import heads as specs
from draftline.convert.drafter import DrafterLayout
from draftline.train.heads.dflash import DFlash
from draftline.train.heads.dflash2 import DFlash2
from draftline.train.heads.domino import Domino
from draftline.train.heads.dspark import DSpark
from draftline.train.target import Target


def head_of(layout: DrafterLayout, target: Target) -> DFlash:
    kinds: dict[type, type] = {specs.DFlash2: DFlash2, specs.DSpark: DSpark, specs.Domino: Domino}
    spec = layout.draft_head
    return DFlash(target) if spec is None else kinds[type(spec)](target, spec)
