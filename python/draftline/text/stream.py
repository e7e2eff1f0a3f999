"""Incremental detokenization: turns tokens into text that never has to be taken back."""

import codecs
from collections.abc import Sequence

from draftline.reply import Text
from draftline.text.marks import TAG, undecided, untagged
from draftline.text.thoughts import ThoughtSplitter
from draftline.text.tokenizer import Tokenizer
from draftline.tools.parser import CallParser


class TextStream:
    """Decodes one token at a time, up to the first stop string. Later tokens are ignored.

    The pieces join up to `tokenizer.decode(tokens, continuation=continuation)`, cut just before
    the stop string, but marks are shown even if they are control tokens.

    A reply that is no `continuation` is a chat message. Its thinking, which the `prompt` may have
    opened, and its tool `calls` are split from its answer, to which alone stop strings apply.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        stop: Sequence[str] = (),
        *,
        continuation: bool = True,
        prompt: Sequence[int] = (),
        calls: CallParser | None = None,
    ) -> None:
        self.stop_string: str | None = None  # the one that ended the text
        self._calls = calls
        self.reasoning_tokens = 0  # counting the marks
        self._tokenizer = tokenizer
        self._stop = stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drop_space = tokenizer.adds_space_prefix and not continuation
        self._splitter = None if continuation else ThoughtSplitter(tokenizer, prompt)
        self._marks = {id for each in (self._splitter, calls) if each for id in each.tokens}
        self._pushed = 0
        # A stop string may match the visible text, or the text with control tokens spelled out.
        # Of each, this is the tail at which a match may yet begin.
        self._visible = self._spelled = ""
        self._is_visible: list[bool] = []  # for each character of _spelled

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token: int) -> Text:
        """The text that is safe to show now that `token` has arrived. It may be empty."""
        self._pushed += 1
        if token in self._marks:
            mark = TAG + self._tokenizer.token_bytes(token, special=True).decode()
            return self._advance(self._decoder.decode(b"", final=True) + mark)
        if data := self._tokenizer.token_bytes(token):
            return self._advance(self._decoder.decode(data))
        return self._advance("", self._tokenizer.decode([token], special=True))

    def flush(self) -> Text:
        """The text still held back, once no token will follow."""
        return self._advance(self._decoder.decode(b"", final=True), final=True)

    def _advance(self, text: str, control: str = "", final: bool = False) -> Text:
        if self.stopped:
            return Text()
        if self._drop_space and text:
            text, self._drop_space = text.removeprefix(" "), False
        thought = reasoning = ""
        if splitter := self._splitter:
            was_thinking = splitter.thinking
            thought, reasoning, text = splitter.push(text, final or bool(control))
            thought, reasoning = untagged(thought), untagged(reasoning)
            if was_thinking or thought:
                self.reasoning_tokens = self._pushed
                if not splitter.thinking and splitter.marks.close in self._stop:
                    self.stop_string = (
                        splitter.marks.close
                    )  # the caller asked for the thinking alone
                    return Text(thought.rpartition(splitter.marks.close)[0], reasoning)
            if splitter.thinking:
                return Text(thought, reasoning)
        call_text = ""
        if self._calls:
            text, call_text = self._calls.push(text, final or bool(control))
            final |= self._calls.calling
        answer = self._until_stop(untagged(text), control, final) if self._stop else untagged(text)
        whole = thought + answer + ("" if self.stopped else untagged(call_text))
        return Text(whole, reasoning, answer)

    def _until_stop(self, text: str, control: str, final: bool) -> str:
        visible, spelled = self._visible + text, self._spelled + text + control
        is_visible = self._is_visible + [True] * len(text) + [False] * len(control)
        cuts = [(start, stop) for stop in self._stop if (start := visible.find(stop)) >= 0]
        starts = [(start, stop) for stop in self._stop if (start := spelled.find(stop)) >= 0]
        cuts += [(len(visible) - sum(is_visible[start:]), stop) for start, stop in starts]
        if cuts or final:
            cut, self.stop_string = min(cuts) if cuts else (None, None)
            self._stop = ()  # the answer is over
            return visible[:cut]
        start = undecided(spelled, *self._stop)
        self._spelled, self._is_visible = spelled[start:], is_visible[start:]
        safe = min(undecided(visible, *self._stop), len(visible) - sum(self._is_visible))
        self._visible = visible[safe:]
        return visible[:safe]
