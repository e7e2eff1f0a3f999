"""The marks around a model's thinking, and the split of a reply into thinking and answer."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from draftline.text.tokenizer import Tokenizer


class ThoughtMarks(NamedTuple):
    open: str
    close: str


THINK = ThoughtMarks("<think>", "</think>")  # Qwen and DeepSeek
CHANNEL = ThoughtMarks("<|channel>thought", "<channel|>")  # Gemma 4

# A reply's text shows these tokens whatever type its file gives them, or nobody could tell the
# thinking from the answer.
VISIBLE_TOKENS = frozenset({*THINK, "<|channel>", CHANNEL.close})

# Precedes the text of a mark's own token, to tell it from the same letters in ordinary tokens.
# Decoded text never holds a lone surrogate.
TOKEN_TAG = "\ud800"
_PROMPT_TAIL = 32  # tokens: enough to spell an opening mark byte by byte


class ThoughtSplitter:
    """Splits streamed text. Thinking counts only if it begins the reply, or the prompt opens it."""

    def __init__(self, tokenizer: "Tokenizer", prompt: Sequence[int]) -> None:
        self.marks = tokenizer.thought_marks
        firsts = [tokenizer.encode(mark, special=True)[0] for mark in self.marks]
        self._tags = {id: TOKEN_TAG for id in firsts if tokenizer.decode([id]) in VISIBLE_TOKENS}
        self._open, self._close = (
            self._tags.get(id, "") + mark for id, mark in zip(firsts, self.marks, strict=True)
        )
        tail = prompt[-_PROMPT_TAIL:]
        ending = [self._tags.get(id, "") + tokenizer.decode([id], special=True) for id in tail]
        self.thinking = "".join(ending).rstrip().endswith(self._open)
        self.closed_by_prompt = "".join(ending).rstrip().endswith(self._close)
        self._answering = False
        self._after_mark = self.thinking  # line breaks there are layout, and belong to neither part
        self._held = ""  # may turn out to be part of a mark

    def push(self, text: str, token: int | None, final: bool) -> tuple[str, str, str]:
        """The newly final text: all that precedes the answer, the thinking in that, the answer."""
        if self._answering and not self._after_mark:
            return "", "", text
        given = rest = self._held + (TOKEN_TAG if token in self._tags else "") + text
        reasoning = self._held = ""
        if not self.thinking and not self._answering:
            if rest.lstrip().startswith(self._open):
                rest = rest.lstrip().removeprefix(self._open)
                self.thinking = self._after_mark = True
            elif self._open.startswith(rest.lstrip()) and not (final and rest):
                self._held = rest
                return "", "", ""
            else:
                self._answering = True
        if self.thinking:
            reasoning, closed, rest = self._skip_layout(rest).partition(self._close)
            start = reasoning.rfind(self._close[0])
            if closed:
                self.thinking, self._answering, self._after_mark = False, True, True
            elif not final and start >= 0 and self._close.startswith(reasoning[start:]):
                reasoning, self._held = reasoning[:start], reasoning[start:]
        answer = self._skip_layout(rest) if self._answering else ""
        before = given[: len(given) - len(answer) - len(self._held)]
        before, reasoning, answer = (t.replace(TOKEN_TAG, "") for t in (before, reasoning, answer))
        return before, reasoning, answer

    def _skip_layout(self, text: str) -> str:
        if self._after_mark:
            text = text.lstrip("\n")
            self._after_mark = not text
        return text
