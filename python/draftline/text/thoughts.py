"""The marks between which models think before they answer."""

from typing import NamedTuple


class ThoughtMarks(NamedTuple):
    open: str
    close: str


THINK = ThoughtMarks("<think>", "</think>")  # Qwen and DeepSeek
CHANNEL = ThoughtMarks("<|channel>thought", "<channel|>")  # Gemma 4

# A reply's text shows these tokens whatever type its file gives them, or nobody could tell the
# thinking from the answer.
VISIBLE_TOKENS = frozenset({*THINK, "<|channel>", CHANNEL.close})
