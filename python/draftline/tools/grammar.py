"""Builds the Lark rules that hold a reply's tool calls to a model's format and the tools' schemas.

Functions add rules to a `Lark`, and return a rule's name or body. `Format`, in formats.py, names
the parts of a call, such as the trigger that ends the text before it.
"""

import json
from collections.abc import Callable
from typing import Any

from draftline.errors import OptionError
from draftline.grammar.lark import ANY_TEXT, Lark, json_rule, quote, schema_fault
from draftline.tools.formats import PYTHON_WORDS, Format, Keywords, Quoted, Tagged
from draftline.tools.schema import (
    Schema,
    alternatives,
    assertions,
    properties,
    standalone,
    without_patterns,
)
from draftline.tools.toolset import Tool, Toolset

_ANY_OBJECT = {"type": "object"}
_LENIENT = {"x-guidance": {"lenient": True, "coerce_one_of": True}}  # skips unknown keywords
_ANY_KEY = r"/[\w.$@+\/-]+( [\w.$@+\/-]+)*/"  # with none of any format's punctuation
_SINGLE_QUOTED = r"/'([^'\\]|\\(?s:.))*'/"
_WORD_TYPES = {"true": "boolean", "false": "boolean", "null": "null"}


class _Unenforceable(Exception):
    pass


def answer_rule(lark: Lark, format: Format, toolset: Toolset, other: str) -> str:
    """A rule for an answer that may hold calls. If it has none, it matches `other`, or is text."""
    if not toolset.tools:
        return other or lark.rule(lark.without(format.trigger) if format.trigger else ANY_TEXT)
    # With no trigger, only a tool's name tells a call from text, so it is one lexeme with the rest.
    before_name = "" if format.trigger else format.open
    heads = [lark.literal(before_name + tool.name + format.after_name) for tool in toolset.tools]
    tails = [_arguments(lark, format, tool) for tool in toolset.tools]
    call = lark.rule(" | ".join(f"{head} {tail}" for head, tail in zip(heads, tails, strict=True)))
    call = lark.rule(f"{call} {lark.literal(format.close)}")
    if format.between and toolset.parallel:
        call = f"{call} ({lark.literal(format.between)} {call})*"
    opening = format.open if format.trigger else ""
    calls = f"{lark.literal(opening)} {call} {lark.literal(format.end)}"
    if toolset.required:
        return lark.rule(f"{lark.literal(format.trigger)} {calls}")
    if format.trigger and other:
        return lark.rule(f"{lark.literal(format.trigger)} {calls} | {other}")
    if format.trigger:
        return lark.rule(f"{lark.until(format.trigger)} {calls} | {lark.without(format.trigger)}")
    if other:
        raise OptionError(
            "tools", "cannot be optional beside a constraint: this model's calls are bare JSON"
        )
    text = lark.lexeme(f"{ANY_TEXT} & ~(({' | '.join(heads)}) {ANY_TEXT})")
    return lark.rule(f"{calls} | {text}")


def _arguments(lark: Lark, format: Format, tool: Tool) -> str:
    def build(parameters: Schema) -> str:
        arguments, schema = _Arguments(lark, parameters, tool.strict), parameters | _ANY_OBJECT
        # `alternatives` reads oneOf as anyOf, which is exact only if llguidance accepts it.
        if tool.strict and format.arguments and (fault := schema_fault(schema)):
            raise _Unenforceable(fault)
        if isinstance(format.arguments, Tagged):
            return arguments.tagged(format.arguments, schema)
        if isinstance(format.arguments, Quoted):
            return arguments.quoted(format.arguments, schema)
        return arguments.keywords(schema) if format.arguments else arguments.json(schema)

    try:
        return build(tool.parameters)
    except (_Unenforceable, RecursionError) as error:
        if tool.strict:
            problem = f"has the strict tool {tool.name!r}, whose schema cannot be enforced: {error}"
            raise OptionError("tools", problem) from None
    return build(_ANY_OBJECT)


def _pattern_fault(pattern: str) -> str:
    """Even when lenient, llguidance refuses a whole schema over one pattern with look-around."""
    return schema_fault({"type": "string", "pattern": pattern})


class _Arguments:
    """Rules for one tool's arguments. Unless it is strict, they skip what they cannot enforce."""

    def __init__(self, lark: Lark, root: Schema, strict: bool) -> None:
        self._lark, self._root, self._strict = lark, root, strict
        self._values: dict[str, str] = {}  # rules by schema, so that a recursive one ends

    def json(self, schema: Schema) -> str:
        schema = standalone(schema, self._root)
        if not self._strict:
            schema = without_patterns(schema, _pattern_fault) | _LENIENT
        if fault := schema_fault(schema):
            raise _Unenforceable(fault)
        return self._lark.rule(json_rule(schema))

    def tagged(self, style: Tagged, schema: Schema) -> str:
        lark = self._lark

        def member(key: str | None, value: Any) -> str:
            opening = lark.literal(style.before_key) + " " + (quote(key) if key else _ANY_KEY)
            return f"{opening} ({self._tagged_value(style, value)})"

        objects = self._alternatives(schema)
        if self._strict and len(objects) > 1:  # the parser could give a key another one's type
            raise _Unenforceable("anyOf or oneOf at the top of the parameters")
        return lark.rule(" | ".join(self._members(each, member, "", list) for each in objects))

    def quoted(self, style: Quoted, schema: Any) -> str:
        key = json.dumps(schema, sort_keys=True)
        if key not in self._values:
            name = self._values[key] = self._lark.rule(ANY_TEXT)  # until it is defined below
            each = [self._quoted_value(style, one) for one in self._alternatives(schema)]
            self._lark.define(name, " | ".join(each))
        return self._values[key]

    def keywords(self, schema: Schema) -> str:
        def member(key: str | None, value: Any) -> str:
            options = self._alternatives(value)
            rules = [self._json_or_word(options)]
            for each in (each for each in options if each["type"] == "string"):
                if assertions(each) == {"enum"}:
                    rules += [quote(Keywords().write({"": text})[2:-1]) for text in each["enum"]]
                elif not (self._strict and assertions(each)):
                    rules.append(_SINGLE_QUOTED)
            return f'{quote(key) if key else _ANY_KEY} "=" ({" | ".join(rules)})'

        objects = (
            self._members(each, member, quote(", "), list) for each in self._alternatives(schema)
        )
        return self._lark.rule(f'"(" ({" | ".join(objects)}) ")"')

    def _json_or_word(self, options: list[Schema]) -> str:
        free = {each["type"] for each in options if not assertions(each)}
        words = [word for word, meaning in PYTHON_WORDS.items() if _WORD_TYPES[meaning] in free]
        return f"({' | '.join([self.json({'anyOf': options}), *map(quote, words)])})"

    def _tagged_value(self, style: Tagged, schema: Any) -> str:
        lark, options = self._lark, self._alternatives(schema)
        strings = [each for each in options if each["type"] == "string"]
        others = [each for each in options if each["type"] != "string"]
        before, after = lark.literal(style.before_other), lark.literal(style.after_value)
        rules = []
        if strings:
            raw = self._raw_string(strings, style.after_value)
            rules.append(f"{lark.literal(style.before_string)} {raw}")
        if style.before_string == style.before_other and strings:
            for each in others:  # these would be told from a string only by how they read
                self._enforce(each, set())
            if not all("enum" in each for each in strings):
                return rules[0]
        if others:
            rules.append(f"{before} {self._json_or_word(others)} {after}")
        return " | ".join(rules)

    def _quoted_value(self, style: Quoted, schema: Schema) -> str:
        if schema["type"] == "string":
            return f"{self._lark.literal(style.quote)} {self._raw_string([schema], style.quote)}"
        if schema["type"] == "array":
            self._enforce(schema, {"items"})
            item = self.quoted(style, schema.get("items", True))
            return f'"[" ({item} ("," {item})*)? "]"'
        if schema["type"] != "object":
            return self.json(schema)

        def member(key: str | None, value: Any) -> str:
            return f'{quote(key) if key else _ANY_KEY} ":" {self.quoted(style, value)}'

        return f'"{{" {self._members(schema, member, quote(","), sorted)} "}}"'

    def _raw_string(self, schemas: list[Schema], end: str) -> str:
        for schema in schemas:
            self._enforce(schema, {"enum"})
        if not all(isinstance(schema.get("enum"), list) for schema in schemas):
            return self._lark.until(end)
        values = [quote(value) for each in schemas for value in each["enum"]]
        return f"({' | '.join(values)}) {self._lark.literal(end)}"

    def _members(
        self,
        schema: Schema,
        member: Callable[[str | None, Any], str],
        comma: str,
        order: Callable[[list[str]], list[str]],
    ) -> str:
        """Required members come in order. Optional ones fit anywhere, since models reorder them."""
        self._enforce(schema, {"properties", "required", "additionalProperties"})
        listed, extra = properties(schema), schema.get("additionalProperties", True)
        needed = schema.get("required")
        needed = [key for key in needed if isinstance(key, str)] if isinstance(needed, list) else []
        listed = listed | {key: extra for key in needed if key not in listed}
        keys = [key for key in order(list(listed)) if listed[key] is not False or key in needed]
        rules = {key: self._lark.rule(member(key, listed[key])) for key in keys}
        optional = [rule for key, rule in rules.items() if key not in needed]
        if not listed and extra is not False:
            optional.append(self._lark.rule(member(None, extra)))
        one = f"({' | '.join(optional)})"
        before, after = (f"({one} {comma})*", f"({comma} {one})*") if optional else ("", "")
        if needed:
            each = (f" {rules[key]} {after}" for key in keys if key in needed)
            return before + f" {comma} ".join(each)
        return f"({one} {after})?" if optional else '""'

    def _alternatives(self, schema: Any) -> list[Schema]:
        if options := list(alternatives(schema, self._root)):
            return options
        raise _Unenforceable(f"no value matches {json.dumps(schema):.100}")

    def _enforce(self, schema: Schema, handled: set[str]) -> None:
        if self._strict and (keywords := assertions(schema) - handled):
            raise _Unenforceable(
                f"this model's call format cannot hold to {', '.join(sorted(keywords))}"
            )
