"""How each model family spells its tool calls."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

Call = tuple[str, Mapping[str, Any]]  # a tool's name and its arguments

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # as some templates write them
PYTHON_ESCAPES = {"\\": r"\\", "'": r"\'", "\n": r"\n", "\r": r"\r", "\t": r"\t"}

to_json = partial(json.dumps, ensure_ascii=False)


@dataclass(frozen=True)
class Tagged:
    """Each argument stands between tags. Strings are written raw, and other values as JSON."""

    before_key: str
    before_string: str
    before_other: str  # equal to before_string where only the schema tells the types apart
    after_value: str

    def write(self, arguments: Mapping[str, Any]) -> str:
        def value(item: object) -> str:
            if isinstance(item, str):
                return self.before_string + item
            return self.before_other + to_json(item)

        return "".join(
            self.before_key + key + value(item) + self.after_value
            for key, item in arguments.items()
        )


@dataclass(frozen=True)
class Quoted:
    """Compact JSON with bare, sorted keys, whose strings are raw between two `quote` marks."""

    quote: str

    def write(self, value: object) -> str:
        if isinstance(value, str):
            return self.quote + value + self.quote
        if isinstance(value, Mapping):
            return "{" + ",".join(f"{key}:{self.write(value[key])}" for key in sorted(value)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self.write, value)) + "]"
        return to_json(value)


@dataclass(frozen=True)
class Keywords:
    """Python's keyword arguments. A value is JSON, a string in single quotes, or a Python word."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        def value(item: object) -> str:
            if isinstance(item, str):
                return "'" + item.translate(str.maketrans(PYTHON_ESCAPES)) + "'"
            return to_json(item) if isinstance(item, list | Mapping) else repr(item)

        return "(" + ", ".join(f"{key}={value(item)}" for key, item in arguments.items()) + ")"


@dataclass(frozen=True)
class Format:
    """The fixed strings around a model's tool calls. Two calls are written as:

    trigger open NAME after_name ARGUMENTS close between NAME after_name ARGUMENTS close end
    """

    trigger: str  # ends the text. If it is empty, a call must be the whole answer.
    open: str
    after_name: str
    close: str
    between: str | None  # None if a turn holds only one call
    end: str = ""
    arguments: Tagged | Quoted | Keywords | None = None  # None: a JSON object
    signs: tuple[str, ...] = ()  # identify a template that writes calls otherwise than its model

    def write(self, calls: Iterable[Call]) -> str:
        write = self.arguments.write if self.arguments else to_json
        each = (name + self.after_name + write(values) + self.close for name, values in calls)
        return self.trigger + self.open + (self.between or "").join(each) + self.end


_DSML = "\uff5cDSML\uff5c"

_JSON_LIST = Format("<tool_call>", '[{"name": "', '", "arguments": ', "}", ', {"name": "', "]")

FORMATS = {
    # Qwen2.5, Qwen3 and SmolLM3
    "hermes": Format(
        trigger="<tool_call>",
        open='\n{"name": "',
        after_name='", "arguments": ',
        close="}\n</tool_call>",
        between='\n<tool_call>\n{"name": "',
    ),
    # Qwen3-Coder, Qwen3.5 and later
    "qwen-xml": Format(
        trigger="<tool_call>",
        open="\n<function=",
        after_name=">\n",
        close="</function>\n</tool_call>",
        between="\n<tool_call>\n<function=",
        arguments=Tagged("<parameter=", ">\n", ">\n", "\n</parameter>\n"),
    ),
    "llama3": Format(
        trigger="", open='{"name": "', after_name='", "parameters": ', close="}", between=None
    ),
    "mistral": Format(
        trigger="[TOOL_CALLS]", open="", after_name="[ARGS]", close="", between="[TOOL_CALLS]"
    ),
    "mistral-nemo": replace(_JSON_LIST, trigger="[TOOL_CALLS]"),
    "mistral-v0.3": replace(_JSON_LIST, trigger="[TOOL_CALLS]", open=' [{"name": "'),
    "gemma4": Format(
        trigger="<|tool_call>",
        open="call:",
        after_name="",
        close="<tool_call|>",
        between="<|tool_call>call:",
        arguments=Quoted('<|"|>'),
    ),
    "deepseek4": Format(
        trigger=f"<{_DSML}",
        open=f'tool_calls>\n<{_DSML}invoke name="',
        after_name='">\n',
        close=f"</{_DSML}invoke>\n",
        between=f'<{_DSML}invoke name="',
        end=f"</{_DSML}tool_calls>",
        arguments=Tagged(
            f'<{_DSML}parameter name="',
            '" string="true">',
            '" string="false">',
            f"</{_DSML}parameter>\n",
        ),
    ),
    "glm4.5": Format(
        trigger="<tool_call>",
        open="",
        after_name="\n",
        close="</tool_call>",
        between="\n<tool_call>",
        arguments=Tagged(
            "<arg_key>", "</arg_key>\n<arg_value>", "</arg_key>\n<arg_value>", "</arg_value>\n"
        ),
    ),
    "glm4.7": Format(
        trigger="<tool_call>",
        open="",
        after_name="",
        close="</tool_call>",
        between="<tool_call>",
        arguments=Tagged(
            "<arg_key>", "</arg_key><arg_value>", "</arg_key><arg_value>", "</arg_value>"
        ),
    ),
    "gpt-oss": Format(
        trigger="<|channel|>commentary to=functions.",
        open="",
        after_name=" <|constrain|>json<|message|>",
        close="",
        between=None,
        signs=("<|start|>assistant to=functions.",),
    ),
    "lfm2": Format(
        trigger="<|tool_call_start|>",
        open="[",
        after_name="",
        close="",
        between=", ",
        end="]<|tool_call_end|>",
        arguments=Keywords(),
        signs=("<|tool_call_start|>[", "<|tool_list_start|>"),
    ),
    "smollm2": replace(_JSON_LIST, end="]</tool_call>"),
}

# What a model is asked to write if neither its template nor its vocabulary knows tools.
FALLBACK = FORMATS["smollm2"]
