"""Finds a chat template's tool-call format, and supplies what the template leaves out."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from draftline.errors import TemplateError
from draftline.tools.formats import FALLBACK, FORMATS, Call, Format, to_json

Variables = dict[str, Any]
Turn = dict[str, Any]

_PROBE: Call = ("probe", {"key": "value"})
_PROBE_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "A."}}}
_PROBE_ID = "000000000"
# Some of Mistral's templates add an id to an earlier call, where the model writes none.
_WRITTEN_ID = re.compile(rf'\[CALL_ID\]{_PROBE_ID}|, "id": "{_PROBE_ID}"')

_LISTING = "You have access to these tools:\n<tools>{}</tools>"
_INSTRUCTION = (
    "To call tools, write exactly this format, and then wait for the results:\n{}\n"
    "If no tool is needed, or the results are in, answer in plain text."
)


class ToolPrompt:
    def __init__(
        self,
        source: str,
        reads_tools: bool,
        markup: Container[str],
        render: Callable[[Variables], str],
    ) -> None:
        self._render, self._reads_tools = render, reads_tools
        self._reads_calls = bool(re.search(r"""[.'"]tool_calls\b""", source))
        # A model knows a format whose trigger is one of its special tokens.
        self._fallback = next((f for f in FORMATS.values() if f.trigger in markup), FALLBACK)

    @property
    def format(self) -> Format | None:
        """None if the template writes calls in a way that the table lacks."""
        return self._own_format or (None if self._reads_calls else self._fallback)

    def complete(self, variables: Variables) -> Variables:
        """Rewrites the messages so that the prompt shows the tools, earlier calls and results.

        The variables are escaped already, so only the marks added here become special tokens.
        """
        tools, turns = variables.get("tools"), variables["messages"]
        if not (tools or any(turn.get("tool_calls") for turn in turns)) or self.format is None:
            return variables
        turns = _link_results(turns)
        if not self._reads_calls:
            turns = [_calls_as_content(turn, self.format) for turn in turns]
        if not (self._own_format or self._reads_tools):
            turns = _results_as_user_turns(turns)
        if tools and not (self._reads_tools and self._own_format):
            example = self.format.write([("tool_name", {"argument": "value"})])
            listing = [] if self._reads_tools else [_LISTING.format(to_json(tools))]
            turns = _with_system_text(turns, "\n\n".join([*listing, _INSTRUCTION.format(example)]))
        return variables | {"messages": turns}

    @cached_property
    def _own_format(self) -> Format | None:
        """The format in which the template writes a call, or failing that asks for one."""
        if not (self._reads_calls or self._reads_tools):
            return None
        function = {"name": _PROBE[0], "description": "A.", "parameters": _PROBE_SCHEMA}
        call = {"type": "function", "function": {"name": _PROBE[0], "arguments": _PROBE[1]}}
        turns = [
            {"role": "user", "content": "Go."},
            {"role": "assistant", "content": "", "tool_calls": [{"id": _PROBE_ID, **call}]},
            {"role": "tool", "content": "Done.", "tool_call_id": _PROBE_ID, "name": _PROBE[0]},
        ]
        text = ""
        with suppress(TemplateError):
            tools = [{"type": "function", "function": function}]
            text = _WRITTEN_ID.sub("", self._render({"messages": turns, "tools": tools}))
        for format in FORMATS.values():
            asked = format.trigger and format.open and format.trigger + format.open.rstrip('"')
            shown = format.write([_PROBE]) if self._reads_calls else asked
            if any(sign and sign in text for sign in (shown, *format.signs)):
                return format
        return None


def _link_results(turns: Sequence[Turn]) -> list[Turn]:
    """Names each result's tool, and numbers the calls, in the nine characters that Mistral needs.

    Numbers also keep the prompt, and so the reply, from depending on randomly drawn ids.
    """
    linked, links, count = [], dict[object, Turn](), 0
    for original in turns:
        linked.append(turn := dict(original))
        if turn["role"] == "tool":
            turn |= links.get(turn.get("tool_call_id"), {})
        elif turn.get("tool_calls"):
            turn["tool_calls"] = [dict(call) for call in turn["tool_calls"]]
            for call in turn["tool_calls"]:
                id, count = f"{count:09d}", count + 1
                links[call.get("id", id)] = {"tool_call_id": id, "name": call["function"]["name"]}
                call["id"] = id
    return linked


def _calls_as_content(turn: Turn, format: Format) -> Turn:
    if not turn.get("tool_calls"):
        return turn
    functions: list[Mapping[str, Any]] = [call["function"] for call in turn["tool_calls"]]
    calls = format.write((function["name"], function["arguments"]) for function in functions)
    return turn | {"content": "\n".join(filter(None, [turn["content"], calls]))}


def _results_as_user_turns(turns: Sequence[Turn]) -> list[Turn]:
    """Neighbours are merged, since many templates demand that users and the assistant alternate."""
    merged: list[Turn] = []
    after_result = False
    for turn in turns:
        content, is_result = turn["content"], turn["role"] == "tool"
        if is_result:
            content = f"<tool_response>\n{content}\n</tool_response>"
        if after_result and (is_result or turn["role"] == "user"):
            merged[-1]["content"] += "\n" + content
        else:
            merged.append({"role": "user", "content": content} if is_result else turn)
            after_result = is_result
    return merged


def _with_system_text(turns: list[Turn], text: str) -> list[Turn]:
    if turns[0]["role"] not in ("system", "developer"):
        return [{"role": "system", "content": text}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
