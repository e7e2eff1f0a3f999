"""Checks chat messages, and brings the shapes that clients send to the one that templates read."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from draftline.text.thoughts import ThoughtMarks

Message = Mapping[str, Any]

# Clients and templates each use one of these names for an earlier turn's reasoning.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


def normalize(
    messages: Sequence[Message], *, developer_role: bool, marks: ThoughtMarks | None
) -> list[dict[str, Any]]:
    """Copies of the messages, each with a string as content, and its reasoning under every name.

    `developer_role` says that the template knows that role, which otherwise becomes "system".
    With `marks`, reasoning that an answer holds inline is moved out of its content.
    """
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of dicts, got {type(messages).__name__}")
    if not messages:
        raise ValueError("messages must not be empty")
    turns: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        turn = _checked(message, f"message {index}")
        if turn["role"] == "assistant":
            _normalize_answer(turn, marks, f"message {index}")
        elif turn["role"] == "developer" and not developer_role:
            turn["role"] = "system"
            if turns and turns[-1]["role"] == "system":
                turn["content"] = turns.pop()["content"] + "\n\n" + turn["content"]
        turns.append(turn)
    return turns


def _checked(message: Message, name: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise TypeError(f"{name} must be a dict, got {type(message).__name__}")
    turn = {key: value for key, value in message.items() if value is not None}
    if turn.get("role") == "assistant":
        turn.setdefault("content", "")
    if isinstance(parts := turn.get("content"), list | tuple):
        texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"{name} has content other than text, which is not supported")
        turn["content"] = "\n".join(map(str, texts))
    for key in ("role", "content"):
        if key not in turn:
            raise ValueError(f"{name} has no {key!r}")
        if not isinstance(turn[key], str):
            raise TypeError(f"the {key} of {name} must be a string, got {type(turn[key]).__name__}")
    return turn


def _normalize_answer(turn: dict[str, Any], marks: ThoughtMarks | None, name: str) -> None:
    reasoning = next(filter(None, map(turn.get, REASONING_FIELDS)), None)
    if reasoning is None and marks and marks.close in turn["content"]:
        before, _, after = turn["content"].partition(marks.close)
        # The opening mark is absent if it was the end of the prompt.
        reasoning = before.lstrip().removeprefix(marks.open).strip("\n")
        turn["content"] = after.lstrip("\n")
    if reasoning is not None:
        turn.update(dict.fromkeys(REASONING_FIELDS, reasoning))
    if calls := turn.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise TypeError(f"the tool_calls of {name} must be a list, got {type(calls).__name__}")
        turn["tool_calls"] = [_checked_call(call, f"a tool call of {name}") for call in calls]


def _checked_call(call: Any, name: str) -> dict[str, Any]:
    """OpenAI's clients send a call's arguments as JSON text, and templates want a dict."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f"{name} has no function name")
    if not isinstance(call.get("id"), str | int | None):
        raise TypeError(f"the id of {name} must be a string, got {type(call['id']).__name__}")
    arguments: Any = function.get("arguments") or {}
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)
    if not isinstance(arguments, Mapping):
        # Clients echo a call that max_tokens cut off. Refusing it would end the conversation.
        arguments = {"unparsed_arguments": arguments}
    return {**call, "function": {"name": function["name"], "arguments": arguments}}
