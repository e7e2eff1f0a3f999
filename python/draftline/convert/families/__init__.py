"""The architectures that convert: each one's GGUF schema, and how its checkpoints map to it."""

from draftline.convert.families import deepseek4, gemma4, llama, qwen35

# By a checkpoint's `model_type`, less "_text".
FAMILIES = llama.FAMILIES | qwen35.FAMILIES | gemma4.FAMILIES | deepseek4.FAMILIES
