"""Chat templates. They come from model files, so they run in a sandbox."""

import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser

from draftline.errors import TemplateError
from draftline.text.sandbox import Sandbox

Message = Mapping[str, Any]

_MAX_REASON = 500  # characters of an error that the template words
_MAX_DATE_FORMAT = 256


class ChatTemplate:
    def __init__(self, source: str, *, bos_token: str = "", eos_token: str = "") -> None:
        environment = self._environment = _environment()
        try:
            source.encode()  # a file's strings need not be UTF-8
            tree = environment.parse_bounded(_tidy(source))
            variables = environment.variables_read(tree)
            self._template = environment.from_string(tree)
        except TemplateError:
            raise
        except Exception as error:  # Jinja's, or Python's on the code that Jinja writes
            raise TemplateError(f"the chat template is not valid: {_brief(error)}") from None
        self._tokens = {"bos_token": bos_token, "eos_token": eos_token}
        self.options = frozenset(variables - {"messages", *self._tokens})

    def render(self, messages: Sequence[Message], /, **options: Any) -> str:
        """The prompt for `messages`, ending where the assistant's answer begins."""
        self.check(messages)
        # A misspelt option would otherwise change nothing, and nobody would notice.
        if unread := sorted(options.keys() - self.options):
            raise ValueError(f"this model's chat template has no option {', '.join(unread)}")
        defaults = {"add_generation_prompt": True, "tools": None, "documents": None}
        variables = defaults | options | self._tokens | {"messages": messages}
        try:
            return self._environment.run(self._template, variables)
        except TemplateError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise TemplateError(f"the chat template failed: {_brief(error)}") from error

    @staticmethod
    def check(messages: Sequence[Message]) -> None:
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


def _tidy(source: str) -> str:
    """Drops what an editor may have left around the template. Jinja sees to CRLF itself."""
    source = source.removeprefix("\ufeff")
    if source.lstrip().startswith(("{%", "{{", "{#")):
        source = re.sub(r"\A\s*\n", "", source)
    return source.rstrip() if source.rstrip().endswith(("%}", "#}")) else source


def _brief(reason: object) -> str:
    return str(reason)[:_MAX_REASON]


class _GenerationTag(Extension):
    """Passes through the `{% generation %}` blocks that mark the answers for training."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance variable)

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _environment() -> Sandbox:
    """The dialect that templates are written for, which is that of transformers."""
    environment = Sandbox(
        {"tojson": _to_json, "from_json": _from_json},
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[loopcontrols, _GenerationTag],
    )
    environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
    return environment


def _to_json(
    value: object,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Unlike Jinja's own filter, this keeps key order and escapes nothing for HTML."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _from_json(text: str) -> Any:
    return json.loads(text)


def _refuse(reason: str) -> NoReturn:
    raise TemplateError(f"the chat template refused the messages: {_brief(reason)}")


def _format_now(format: str) -> str:
    if len(format) > _MAX_DATE_FORMAT or re.search(r"%[-_^#+]*\d{3}", format):
        raise ValueError("the format of a date is too long")
    return datetime.now().strftime(format)
