"""Chat templates. They come from model files, so they run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from draftline.errors import TemplateError

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, source: str, *, bos_token: str = "", eos_token: str = "") -> None:
        environment = _environment()
        try:
            tree = environment.parse(source)
            variables = meta.find_undeclared_variables(tree)
            self._template = environment.from_string(tree)
        except (jinja2.TemplateError, RecursionError) as error:
            raise TemplateError(f"the chat template is not valid: {error}") from None
        self._tokens = {"bos_token": bos_token, "eos_token": eos_token}
        self.options = frozenset(variables - {"messages", *self._tokens})

    def render(self, messages: Sequence[Message], /, **options: Any) -> str:
        """The prompt for `messages`, ending where the assistant's answer begins."""
        _check_messages(messages)
        # A misspelt option would otherwise change nothing, and nobody would notice.
        if unread := sorted(options.keys() - self.options):
            raise ValueError(f"this model's chat template has no option {', '.join(unread)}")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self._template.render(defaults | options | self._tokens, messages=messages)
        except TemplateError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template failed: {error}") from error


def _check_messages(messages: Sequence[Message]) -> None:
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence):
        raise TypeError(f"messages must be a list of dicts, got {type(messages).__name__}")
    if not messages:
        raise ValueError("messages must not be empty")
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            raise TypeError(f"message {index} must be a dict, got {type(message).__name__}")
        only_calls = message.get("tool_calls") and message.get("content") is None
        for key in ("role",) if only_calls else ("role", "content"):
            if key not in message:
                raise ValueError(f"message {index} has no {key!r}")
            if not isinstance(message[key], str):
                got = type(message[key]).__name__
                raise TypeError(f"the {key} of message {index} must be a string, got {got}")


class _GenerationTag(Extension):
    """Passes through the `{% generation %}` blocks that mark the answers for training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> jinja2.Environment:
    """The dialect that templates are written for, which is that of transformers."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    environment.filters.update(tojson=_to_json, from_json=json.loads)
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return environment


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps key order and escapes nothing for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(f"the chat template refused the messages: {reason}")


def _format_now(format: str) -> str:
    return datetime.now().strftime(format)
