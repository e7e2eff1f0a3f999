"""The marks around a model's thinking, and the split of a reply into thinking and answer."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

from draftline.text.marks import TAG, split, tagged, undecided

if TYPE_CHECKING:
    from draftline.text.tokenizer import Tokenizer


class ThoughtMarks(NamedTuple):
    open: str
    close: str
    answer: str = ""  # begins an answer that is not a tool call


THINK = ThoughtMarks("<think>", "</think>")  # Qwen, DeepSeek and most others
CHANNEL = ThoughtMarks("<|channel>thought", "<channel|>")  # Gemma 4
BRACKETS = ThoughtMarks("[THINK]", "[/THINK]")  # Mistral
HARMONY = ThoughtMarks(  # gpt-oss
    "<|channel|>analysis<|message|>", "<|end|><|start|>assistant", "<|channel|>final<|message|>"
)

# These tokens decode to their spelling whatever type a file gives them, or nobody could tell the
# thinking from the answer.
VISIBLE_TOKENS = frozenset({THINK.open, THINK.close, "<|channel>", CHANNEL.close})

_PROMPT_TAIL = 32  # tokens: enough to spell an opening mark byte by byte


def thought_marks(tokens: Collection[str]) -> ThoughtMarks:
    """The marks of a vocabulary with these special tokens."""
    by_token = {CHANNEL.close: CHANNEL, "<|channel|>": HARMONY, BRACKETS.close: BRACKETS}
    return next((marks for token, marks in by_token.items() if token in tokens), THINK)


class ThoughtSplitter:
    """Splits tagged text. Thinking counts only if it begins the reply, or the prompt opens it."""

    def __init__(self, tokenizer: "Tokenizer", prompt: Sequence[int]) -> None:
        self.marks = tokenizer.thought_marks
        spellings = split("\0".join(self.marks), tokenizer.markup)[1::2]
        self.tokens = {tokenizer.markup[each] for each in spellings}  # the special ones in marks
        self._open, self._close, self._answer = (tagged(mark, spellings) for mark in self.marks)
        tail = prompt[-_PROMPT_TAIL:]
        pieces = (TAG * (id in self.tokens) + tokenizer.decode([id], special=True) for id in tail)
        ending = "".join(pieces).rstrip()
        self.thinking = ending.endswith(self._open)
        # Harmony's closing mark is also what begins every turn.
        self.closed_by_prompt = ending.endswith(self._open * bool(self._answer) + self._close)
        self._answering = False
        self._after_mark = self.thinking  # line breaks there are layout, and belong to neither part
        self._held = ""  # may turn out to be part of a mark

    def push(self, text: str, final: bool) -> tuple[str, str, str]:
        """The newly final text: all that precedes the answer, the thinking in that, the answer."""
        if self._answering and not (self._after_mark or self._answer):
            return "", "", text
        given = rest = self._held + text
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
            if closed:
                self.thinking, self._answering, self._after_mark = False, True, True
            elif not final:
                start = undecided(reasoning, self._close)
                reasoning, self._held = reasoning[:start], reasoning[start:]
        answer = self._skip_answer_mark(self._skip_layout(rest)) if self._answering else ""
        return given[: len(given) - len(answer) - len(self._held)], reasoning, answer

    def _skip_layout(self, text: str) -> str:
        if self._after_mark:
            text = text.lstrip("\n")
            self._after_mark = not text
        return text

    def _skip_answer_mark(self, text: str) -> str:
        if len(text) < len(self._answer) and self._answer.startswith(text):
            self._held = text
            return ""
        text, self._answer = text.removeprefix(self._answer), ""
        return text
