"""Validates a request's tools, and works out which of them the reply may or must call."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from draftline.errors import OptionError
from draftline.tools.schema import Schema

# No format escapes a name, so it must not hold any format's punctuation.
_NAME = re.compile(r"[\w.:/-]{1,128}")
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool  # whether a schema that cannot be enforced is an error


@dataclass(frozen=True)
class Toolset:
    tools: tuple[Tool, ...]  # those that the reply may call
    required: bool  # whether it must call one
    parallel: bool  # whether it may make several calls

    @staticmethod
    def choose(declared: Sequence[Mapping[str, Any]], choice: Any, parallel: bool) -> "Toolset":
        """`declared` is what `declarations` returned, and `choice` is OpenAI's `tool_choice`."""
        tools = tuple(
            Tool(each["name"], each.get("parameters", _NO_PARAMETERS), each.get("strict", False))
            for each in (tool["function"] for tool in declared)
        )
        if choice in (None, "auto", "none"):
            return Toolset(() if choice == "none" else tools, False, parallel)
        if choice == "required":
            if not tools:
                raise OptionError("tool_choice", "is 'required', but there are no tools")
            return Toolset(tools, True, parallel)
        function = choice.get("function", choice) if isinstance(choice, Mapping) else None
        if not isinstance(function, Mapping) or "name" not in function:
            forms = "'auto', 'none', 'required' or {'type': 'function', 'function': {'name': ...}}"
            raise OptionError("tool_choice", f"must be {forms}, not {choice!r:.100}")
        if not (named := tuple(tool for tool in tools if tool.name == function["name"])):
            raise OptionError("tool_choice", f"names {function['name']!r:.100}, which is no tool")
        return Toolset(named, True, False)


def declarations(option: str, tools: object) -> tuple[dict[str, Any], ...]:
    """Copies of the tools in the nested shape of OpenAI's chat API, which templates read."""
    if isinstance(tools, str) or not isinstance(tools, Sequence):
        raise OptionError(option, f"must be a list of dicts, not {type(tools).__name__}")
    functions: dict[str, dict[str, Any]] = {}
    for index, tool in enumerate(json_copy(option, list(tools))):
        if not isinstance(tool, dict) or tool.pop("type", "function") != "function":
            raise OptionError(option, f"item {index} must be a dict of type 'function'")
        function = tool.get("function", tool)
        name = function.get("name") if isinstance(function, dict) else None
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            rule = "a name of up to 128 letters, digits or any of _ . : / -"
            raise OptionError(option, f"item {index} needs {rule}, not {name!r:.150}")
        if name in functions:
            raise OptionError(option, f"has two tools named {name!r}")
        if "input_schema" in function:
            raise OptionError(option, f"item {index} must name its schema 'parameters'")
        function = functions[name] = {k: v for k, v in function.items() if v is not None}
        parameters = function.get("parameters", {})
        if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
            raise OptionError(option, f"item {index} must have an object's schema as parameters")
    return tuple({"type": "function", "function": function} for function in functions.values())


def json_copy(option: str, value: object) -> Any:
    try:
        return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise OptionError(option, f"is not JSON: {error}") from None
