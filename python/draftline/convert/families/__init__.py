"""The families of targets. Each module reads its configs and lists its shapes for `synth`."""

from collections.abc import Callable

from draftline.convert.config import Config
from draftline.convert.families import deepseek4, gemma4, llama, qwen35
from draftline.convert.layout import Layout

_FAMILIES = (llama, qwen35, gemma4, deepseek4)

# By a checkpoint's `model_type`, less "_text".
READERS: dict[str, Callable[[Config], Layout]] = {
    model_type: read for family in _FAMILIES for model_type, read in family.READERS.items()
}
SHAPES: dict[str, Layout] = {
    name: layout for family in _FAMILIES for name, layout in family.SHAPES.items()
}
