"""Parts a model's thinking from its answer, as the text arrives."""

from typing import Literal

from draftline.text.thoughts import THINK, ThoughtMarks


def opens_thought(prompt: str, marks: ThoughtMarks = THINK) -> bool:
    """Some chat templates write the opening tag themselves."""
    return prompt.rstrip().endswith(marks.open)


class ReasoningSplitter:
    """Only a thought that begins the reply counts. How the text is cut up changes nothing."""

    def __init__(self, thinking: bool, marks: ThoughtMarks = THINK) -> None:
        self._open, self._close = marks
        self._part: Literal["unknown", "thought", "answer"] = "thought" if thinking else "unknown"
        self._held = ""  # may turn out to be part of a tag
        self._after_tag = thinking  # where line breaks are only layout

    def push(self, text: str, final: bool) -> tuple[str, str]:
        """The thinking and the answer that have become certain."""
        text, self._held = self._held + text, ""
        if self._part == "unknown":
            start = text.lstrip()
            if start.startswith(self._open):
                text, self._part, self._after_tag = start.removeprefix(self._open), "thought", True
            elif self._open.startswith(start) and not final:
                self._held = text
                return "", ""
            else:
                self._part = "answer"
        if self._part == "answer":
            return "", self._trimmed(text)

        thought, closed, answer = self._trimmed(text).partition(self._close)
        if closed:
            self._part, self._after_tag = "answer", True
            return thought, self._trimmed(answer)
        if not final and (start_of_tag := thought.rfind("<")) >= 0:
            tail = thought[start_of_tag:]
            if self._close.startswith(tail):
                thought, self._held = thought[:start_of_tag], tail
        return thought, ""

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
