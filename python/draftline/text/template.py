"""A model's chat template: the options that it takes, and the prompt that it makes of messages."""

import re
from collections.abc import Container, Mapping, Sequence
from typing import Any

from draftline.errors import TemplateError
from draftline.text import sandbox
from draftline.text.messages import REASONING_FIELDS, Message, normalize
from draftline.text.thoughts import ThoughtMarks
from draftline.tools.prompt import ToolPrompt

# Clients send these to every model, so they are accepted even if the template never reads them.
_HINTS = {"reasoning_effort", "verbosity", "preserve_thinking", "clear_thinking", "tools"}
_THINKING_SWITCHES = {"enable_thinking", "thinking"}
_SYSTEM_ROLES = ("system", "developer")
_DEFAULTS = {"add_generation_prompt": True, "tools": None, "documents": None}


class ChatTemplate:
    def __init__(
        self,
        source: str,
        marks: ThoughtMarks,
        special_tokens: dict[str, str],
        markup: Container[str] = (),
    ) -> None:
        """`special_tokens` are the variables that hold a token's text, such as `bos_token`."""
        self._source, self._marks, self._special_tokens = source, marks, special_tokens
        self.options = frozenset(sandbox.run(source)) - {"messages", *special_tokens}
        self._developer_role = bool(re.search("['\"]developer['\"]", source))
        self._reads_reasoning = bool(re.search(rf"[.'\"]({'|'.join(REASONING_FIELDS)})\b", source))
        self.tools = ToolPrompt(source, "tools" in self.options, markup, self._run)

    def render(self, messages: Sequence[Message], /, **options: Any) -> str:
        """The prompt for `messages`, ending where the assistant's answer begins."""
        return self.run(self.variables(messages, options))

    def variables(self, messages: Sequence[Message], options: Mapping[str, Any]) -> dict[str, Any]:
        """Everything that the caller gives the template, checked and normalized."""
        marks = self._marks if self._reads_reasoning else None
        turns = normalize(messages, developer_role=self._developer_role, marks=marks)
        given = {name: value for name, value in options.items() if value is not None}
        unread = {name for name in given.keys() - self.options - _HINTS if given[name] != []}
        thinks = self.options & _THINKING_SWITCHES or self._marks.open in self._source
        unread -= {name for name in unread & _THINKING_SWITCHES if thinks or not given[name]}
        if unread:  # a misspelt option would otherwise change nothing, and nobody would notice
            names = ", ".join(sorted(unread))
            raise ValueError(f"this model's chat template has no option {names}")
        # Families name the switch differently, and OpenAI's API has only the effort.
        effort = given["reasoning_effort"] != "none" if "reasoning_effort" in given else None
        if (think := given.get("enable_thinking", given.get("thinking", effort))) is not None:
            given = {"enable_thinking": think, "thinking": think} | given
        return given | {"messages": turns}

    def run(self, variables: dict[str, Any]) -> str:
        return self._run(self.tools.complete(variables))

    def _run(self, variables: dict[str, Any]) -> str:
        variables = _DEFAULTS | variables | self._special_tokens
        try:
            text: str = sandbox.run(self._source, variables)
        except TemplateError:
            # Some templates, such as Qwen3.5's, take a system turn only at the start.
            turns = variables["messages"]
            if all(turn["role"] not in _SYSTEM_ROLES for turn in turns[1:]):
                raise
            system = "\n\n".join(turn["content"] for turn in turns if turn["role"] in _SYSTEM_ROLES)
            rest = [turn for turn in turns if turn["role"] not in _SYSTEM_ROLES]
            variables["messages"] = [{"role": "system", "content": system}, *rest]
            text = sandbox.run(self._source, variables)
        if variables.get("enable_thinking") is False:  # some templates have no switch
            if text.rstrip().endswith(self._marks.open):
                return f"{text}\n{self._marks.close}\n\n"
            if self._marks.answer and text.endswith(self._marks.close):
                return text + self._marks.open + self._marks.close
        return text

    def after_answer(self) -> str:
        """The text that follows an answer in the middle of a conversation."""
        turns = [("user", "First?"), ("assistant", "Answer0"), ("user", "Second?")]
        text = self.render([{"role": role, "content": content} for role, content in turns])
        return text.partition("Answer0")[2].lstrip()


def tidy(source: str) -> str:
    """Drops what an editor may have left around a template. Jinja handles CRLF itself."""
    source = re.sub(r"\A\s*\n(?=[ \t]*\{[%{#])", "", source.removeprefix("\ufeff"))
    return source.rstrip() if source.rstrip().endswith(("%}", "#}")) else source
