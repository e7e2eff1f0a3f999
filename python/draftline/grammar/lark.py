"""Writes grammars in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping
from typing import Any

from draftline.text.marks import split

ANY_TEXT = "/(?s:.*)/"  # which never includes a special token

# Fixed spacing, that of chat templates, makes more tokens forced and rules out endless whitespace.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "json_allow_general_unicode_escapes": True,
}


class Lark:
    """Collects rules. `markup` gives the ids of the special tokens, by spelling."""

    def __init__(self, markup: Mapping[str, int]) -> None:
        self._markup = markup
        self._definitions: dict[str, str] = {}
        self._shared: dict[tuple[str, str], str] = {}

    def source(self, start: str) -> str:
        definitions = {"start": start} | self._definitions
        return "".join(f"{name}: {body}\n" for name, body in definitions.items())

    def rule(self, body: str) -> str:
        """Adds a rule, and returns its name."""
        name = f"rule{len(self._definitions)}"
        self.define(name, body)
        return name

    def define(self, name: str, body: str) -> None:
        self._definitions[name] = body

    def lexeme(self, body: str, lazy: bool = False) -> str:
        """Text that the lexer matches in one piece: as much as it can or, if `lazy`, as little."""
        stem = "lazy" if lazy else "TEXT"
        name = self._shared.setdefault((stem, body), f"{stem}{len(self._shared)}")
        self.define(name + "[lazy]" * lazy, body)
        return name

    def literal(self, text: str) -> str:
        """Exactly `text`, in which a special token's spelling stands for that token."""
        return " ".join(map(self._piece, filter(None, split(text, self._markup))))

    def until(self, mark: str) -> str:
        """Any text, up to and including the first `mark`."""
        plain, *rest = split(mark, self._markup)
        head = self.lexeme(f"{ANY_TEXT} {quote(plain) if plain else ''}".strip(), lazy=not rest)
        return f"{head} {self.literal(''.join(rest))}"

    def without(self, mark: str) -> str:
        """Any text that does not hold `mark`."""
        if len(split(mark, self._markup)) > 1:
            return self.lexeme(ANY_TEXT)
        return self.lexeme(f"{ANY_TEXT} & ~({ANY_TEXT} {quote(mark)} {ANY_TEXT})")

    def _piece(self, text: str) -> str:
        return f"<[{self._markup[text]}]>" if text in self._markup else quote(text)


def quote(text: str) -> str:
    """Exactly `text`, in ordinary tokens."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def json_rule(schema: Mapping[str, Any]) -> str:
    return f"%json {_styled(schema)}"


def schema_fault(schema: Mapping[str, Any]) -> str:
    """Why llguidance cannot enforce a schema, naming the keyword; empty if it can."""
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar(f'{{"grammars": [{{"json_schema": {_styled(schema)}}}]}}')


def _styled(schema: Mapping[str, Any]) -> str:
    own = schema.get("x-guidance")
    style = _JSON_STYLE | own if isinstance(own, dict) else _JSON_STYLE
    return json.dumps({**schema, "x-guidance": style})
