"""The drafters on the hub that `draft="auto"` knows of, best first for each target."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal["block", "mtp", "model"]


@dataclass(frozen=True)
class Entry:
    """Shapes cannot tell one release of a family from the next, so most entries go by name."""

    architecture: str
    drafter: str  # a hub name
    kind: Kind
    words: str = ""  # all of which the target's name, or its base model's, must have
    shape: tuple[int, int, int] | None = None  # the target's layers, hidden size and vocabulary


def _each(architecture: str, drafter: str, kind: Kind, words: str, sizes: str) -> list[Entry]:
    return [
        Entry(architecture, drafter.format(size), kind, f"{words} {size}") for size in sizes.split()
    ]


_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

TABLE = [
    Entry("llama", _SMOLLM2, "model", shape=(24, 2048, 49152)),  # SmolLM2-1.7B
    Entry("llama", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", "block", "llama 3.1 8b instruct"),
    *_each("qwen3", "deepseek-ai/dspark_qwen3_{}_block7", "block", "qwen3", "4b 8b 14b"),
    Entry("qwen3", "Qwen/Qwen3-0.6B:Q4_0", "model", "qwen3 32b"),
    Entry("qwen3moe", "z-lab/Qwen3-Coder-30B-A3B-DFlash", "block", "qwen3 coder 30b a3b"),
    Entry("qwen35", "z-lab/Qwen3.8-27B-DFlash2-GGUF", "block", "qwen3.8 27b"),
    Entry("qwen35", "z-lab/Qwen3.6-27B-DFlash", "block", "qwen3.6 27b"),
    *_each("qwen35", "z-lab/Qwen3.5-{}-DFlash", "block", "qwen3.5", "4B 9B 27B"),
    Entry("qwen35moe", "z-lab/Qwen3.6-35B-A3B-DFlash", "block", "qwen3.6 35b a3b"),
    *_each("qwen35moe", "z-lab/Qwen3.5-{}-DFlash", "block", "qwen3.5", "35B-A3B 122B-A10B"),
    Entry("gemma4", "deepseek-ai/dspark_gemma4_12b_block7", "block", "gemma 4 12b it"),
    *_each(
        "gemma4", "google/gemma-4-{}-it-assistant", "mtp", "gemma 4 it", "E2B E4B 12B 26B-A4B 31B"
    ),
]
