"""From the JSON of a completion request to a task. No parameter that matters is passed over."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from draftline import arguments
from draftline.arguments import INT32_MAX
from draftline.model import Model
from draftline.server.errors import ApiError
from draftline.server.reasoning import opens_thought
from draftline.task import Options, Task

# Stop strings are searched for between steps, at every request's expense.
_MAX_STOPS = 16
_MAX_STOP_LENGTH = 256

_OPTIONS = (
    *("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed", "stop"),
    *("top_k", "min_p", "repetition_penalty", "ignore_eos"),  # not OpenAI's
)
# These cannot change a reply.
_HARMLESS = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention", "parallel_tool_calls", "prediction"),
)
# Not implemented, so allowed only with values that ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "logit_bias": ({},),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
}
_SHARED = frozenset({*_OPTIONS, *_HARMLESS, "max_tokens", "logprobs", "stream", "stream_options"})
_CHAT = _SHARED | {
    *("messages", "max_completion_tokens", "top_logprobs"),
    *("chat_template_kwargs", "literal_messages"),  # not OpenAI's
}
_TEXT = _SHARED | {"prompt"}
_TEXT_MAX_TOKENS = 16  # OpenAI's default
_ENDING_TOKENS = 32  # enough to spell an opening tag byte by byte


@dataclass(frozen=True)
class Completion:
    """A request that has been understood."""

    task: Task
    stream: bool
    stream_usage: bool
    thinking: bool = False  # whether the prompt leaves a thought open


def parse_chat(model: Model, body: bytes, always_literal: bool = False) -> Completion:
    fields = _fields(body, _CHAT, "messages")
    if "max_tokens" in fields and "max_completion_tokens" in fields:
        raise _invalid("max_tokens", "give max_tokens or max_completion_tokens, not both")
    max_tokens = fields.get("max_completion_tokens", fields.get("max_tokens", INT32_MAX))
    logprobs = None
    if arguments.flag("logprobs", fields.get("logprobs", False)):
        logprobs = arguments.integer("top_logprobs", fields.get("top_logprobs", 0))
    elif fields.get("top_logprobs"):
        raise _invalid("top_logprobs", "top_logprobs needs logprobs to be true")
    options = _options(fields, max_tokens, logprobs)

    if not isinstance(fields["messages"], list):
        raise _invalid("messages", "messages must be a list")
    messages = [_message(index, each) for index, each in enumerate(fields["messages"])]
    literal = arguments.flag("literal_messages", fields.get("literal_messages", False))
    tokenizer, switches = model.tokenizer, _object(fields, "chat_template_kwargs")
    if "literal_messages" in switches:
        raise _invalid("chat_template_kwargs", "literal_messages is not an option of the template")
    prompt = tokenizer.encode_chat(messages, literal_messages=literal or always_literal, **switches)
    ending = tokenizer.decode(prompt[-_ENDING_TOKENS:], special=True)
    thinking = opens_thought(ending, tokenizer.thought_marks)
    return Completion(Task(prompt, options, continuation=False), *_streaming(fields), thinking)


def parse_text(model: Model, body: bytes) -> Completion:
    fields = _fields(body, _TEXT, "prompt")
    options = _options(fields, fields.get("max_tokens", _TEXT_MAX_TOKENS), fields.get("logprobs"))
    prompt = fields["prompt"]
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise _unsupported("prompt", "a list of prompts")
        prompt = prompt[0]
    return Completion(Task.of_prompt(model.runtime, prompt, options), *_streaming(fields))


def _fields(body: bytes, known: frozenset[str], required: str) -> dict[str, Any]:
    """The body's fields, less those that are null."""
    try:
        parsed = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise ApiError(400, f"the body is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise ApiError(400, "the body must be a JSON object")
    fields = {name: value for name, value in parsed.items() if value is not None}
    if required not in fields:
        raise _invalid(required, f"{required} is required")
    for name, value in fields.items():
        if name not in known and value not in _NEUTRAL.get(name, ()):
            raise _unsupported(name, f"this value of {name}" if name in _NEUTRAL else name)
    return fields


def _options(fields: Mapping[str, Any], max_tokens: Any, logprobs: Any) -> Options:
    given = {"temperature": 1.0} | {name: fields[name] for name in _OPTIONS if name in fields}
    if "seed" in given:  # OpenAI's are signed
        given["seed"] = arguments.integer("seed", given["seed"], -(2**63), 2**64 - 1) % 2**64
    keywords: dict[str, Any] = given
    options = Options(max_tokens=max_tokens, logprobs=logprobs, **keywords)
    stops = options.stop or ()
    if len(stops) > _MAX_STOPS or any(
        isinstance(stop, str) and len(stop) > _MAX_STOP_LENGTH for stop in stops
    ):
        raise _invalid(
            "stop", f"stop takes up to {_MAX_STOPS} strings of up to {_MAX_STOP_LENGTH} characters"
        )
    return options


def _streaming(fields: Mapping[str, Any]) -> tuple[bool, bool]:
    usage = _object(fields, "stream_options").get("include_usage")
    return (
        arguments.flag("stream", fields.get("stream", False)),
        usage is not None and arguments.flag("include_usage", usage),
    )


def _message(index: int, message: object) -> dict[str, Any]:
    """As chat templates want it, with its content in one string."""
    where = f"messages[{index}]"
    if not isinstance(message, dict):
        raise _invalid(where, f"{where} must be an object")
    role, content = message.get("role"), message.get("content")
    if role in ("tool", "function") or message.get("tool_calls") or message.get("function_call"):
        raise _unsupported(where, f"the use of tools in {where}")
    if role not in ("system", "developer", "user", "assistant"):
        raise _invalid(where, f"the role of {where} must be system, developer, user or assistant")
    if isinstance(content, list):
        if not all(
            isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
        ):
            raise _unsupported(where, f"content other than text in {where}")
        content = "".join(part["text"] for part in content)
    return message | {"role": "system" if role == "developer" else role, "content": content}


def _object(fields: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := fields.get(name, {}), dict):
        raise _invalid(name, f"{name} must be an object")
    return value


def _invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, param=param)


def _unsupported(param: str, what: str) -> ApiError:
    return ApiError(400, f"{what} is not supported", param=param, code="unsupported_parameter")
