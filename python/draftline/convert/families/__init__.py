"""The architectures that convert: each one's GGUF schema, and how its checkpoints map to it."""

from draftline.convert.families import (
    deepseek4,
    gemma3,
    gemma4,
    gemma4_assistant,
    glm4_moe,
    gpt_oss,
    lfm2,
    llama,
    mistral3,
    phi3,
    qwen3_next,
    qwen3_vl,
    qwen35,
)

# By a checkpoint's `model_type`, less "_text".
FAMILIES = {
    **llama.FAMILIES,
    **mistral3.FAMILIES,
    **phi3.FAMILIES,
    **qwen3_vl.FAMILIES,
    **qwen3_next.FAMILIES,
    **qwen35.FAMILIES,
    **gemma3.FAMILIES,
    **gemma4.FAMILIES,
    **gemma4_assistant.FAMILIES,
    **gpt_oss.FAMILIES,
    **glm4_moe.FAMILIES,
    **lfm2.FAMILIES,
    **deepseek4.FAMILIES,
}
