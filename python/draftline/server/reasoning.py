"""Parts a model's thinking from its answer, as the text arrives."""

from typing import Literal

_OPEN, _CLOSE = "<think>", "</think>"


def opens_thought(prompt: str) -> bool:
    """Some chat templates write the opening tag themselves."""
    return prompt.rstrip().endswith(_OPEN)


class ReasoningSplitter:
    """Only a thought that begins the reply counts. How the text is cut up changes nothing."""

    def __init__(self, thinking: bool) -> None:
        self._part: Literal["unknown", "thought", "answer"] = "thought" if thinking else "unknown"
        self._held = ""  # may turn out to be part of a tag
        self._after_tag = thinking  # where line breaks are only layout

    def push(self, text: str, final: bool) -> tuple[str, str]:
        """The thinking and the answer that have become certain."""
        text, self._held = self._held + text, ""
        if self._part == "unknown":
            start = text.lstrip()
            if start.startswith(_OPEN):
                text, self._part, self._after_tag = start.removeprefix(_OPEN), "thought", True
            elif _OPEN.startswith(start) and not final:
                self._held = text
                return "", ""
            else:
                self._part = "answer"
        if self._part == "answer":
            return "", self._trimmed(text)

        thought, closed, answer = self._trimmed(text).partition(_CLOSE)
        if closed:
            self._part, self._after_tag = "answer", True
            return thought, self._trimmed(answer)
        if not final and (start_of_tag := thought.rfind("<")) >= 0:
            tail = thought[start_of_tag:]
            if _CLOSE.startswith(tail):
                thought, self._held = thought[:start_of_tag], tail
        return thought, ""

    def _trimmed(self, text: str) -> str:
        if self._after_tag:
            text = text.lstrip("\n")
            self._after_tag = not text
        return text
