"""Takes JSON Schemas apart, for call formats whose arguments are not JSON.

llguidance compiles a schema only to JSON, so these formats need rules built from its parts.
"""

from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

_TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}

# The keywords that restrict a value, by the type that they apply to. Others are annotations.
_ASSERTIONS = {
    None: "enum const $ref $dynamicRef anyOf oneOf allOf not if",
    "string": "minLength maxLength pattern format",
    "integer": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "number": "minimum maximum exclusiveMinimum exclusiveMaximum multipleOf",
    "array": "items prefixItems minItems maxItems uniqueItems contains unevaluatedItems",
    "object": "properties required additionalProperties patternProperties propertyNames "
    "minProperties maxProperties dependentRequired dependentSchemas unevaluatedProperties",
}
_MAX_EXPANSIONS = 256  # for one value, since references can loop or multiply


def type_of(value: object) -> str:
    return _TYPES[type(value)]


def assertions(schema: Schema) -> set[str]:
    """The keywords that restrict one of the `alternatives` beyond its type."""
    return schema.keys() & f"{_ASSERTIONS[None]} {_ASSERTIONS.get(schema['type'], '')}".split()


def alternatives(
    schema: Any, root: Schema, budget: Iterator[int] | None = None
) -> Iterator[Schema]:
    """Schemas of a single type each, of which a value must match one. A const becomes an enum.

    A oneOf is read as anyOf. What cannot be taken apart stays in them, for `assertions` to report.
    """
    if schema is False:
        return
    rest = dict(schema) if isinstance(schema, dict) else {}
    budget = budget or iter(range(1, _MAX_EXPANSIONS))
    if (target := _resolve(rest.get("$ref"), root)) is not None:
        parts, keyword = [target], "$ref"
    elif isinstance(rest.get("allOf"), list) and len(rest["allOf"]) == 1:
        parts, keyword = rest["allOf"], "allOf"
    else:
        keyword = "anyOf" if "anyOf" in rest else "oneOf"
        parts = rest.get(keyword, [])
    if parts and isinstance(parts, list) and next(budget, 0):
        siblings = {key: value for key, value in rest.items() if key != keyword}
        if all(isinstance(part, dict) and _agree(part, siblings) for part in parts):
            for part in parts:
                yield from alternatives(siblings | part, root, budget)
            return
    if "const" in rest and "enum" not in rest:
        rest["enum"] = [rest.pop("const")]
    named = rest.get("type")
    for kind in _TYPES.values():
        if named is not None and kind not in (named if isinstance(named, list) else [named]):
            continue
        if not isinstance(rest.get("enum"), list):
            yield rest | {"type": kind}
        elif values := [value for value in rest["enum"] if is_a(value, kind)]:
            yield rest | {"type": kind, "enum": values}


def is_a(value: object, kind: str) -> bool:
    return kind == type_of(value) or (kind, type_of(value)) == ("number", "integer")


def properties(schema: Schema) -> Schema:
    listed = schema.get("properties")
    return listed if isinstance(listed, dict) else {}


def property_types(root: Schema, key: str) -> set[str]:
    """The types that an object which matches `root` may have under `key`."""
    objects = list(alternatives(root | {"type": "object"}, root)) or [{}]
    values = [properties(each)[key] for each in objects if key in properties(each)]
    values = values or [each.get("additionalProperties", True) for each in objects]
    return {each["type"] for value in values for each in alternatives(value, root)}


def without_patterns(value: Any, unwanted: Callable[[str], object]) -> Any:
    """A copy of a schema, less each `pattern` that is `unwanted`."""
    if isinstance(value, list):
        return [without_patterns(item, unwanted) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: without_patterns(item, unwanted)
        for key, item in value.items()
        if not (key == "pattern" and isinstance(item, str) and unwanted(item))
    }


def standalone(part: Schema, root: Schema) -> Schema:
    """A part of `root` as a schema of its own, whose references still lead where they did."""

    def moved(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(moved, value))
        if not isinstance(value, dict):
            return value
        if isinstance(reference := value.get("$ref"), str) and reference.startswith("#"):
            value = value | {"$ref": "#/$defs/root" + reference[1:]}
        return {key: moved(item) for key, item in value.items()}

    result: Schema = moved(part)
    return result if result == part else result | {"$defs": {"root": moved(root)}}


def _agree(one: Schema, other: Schema) -> bool:
    """Whether merging two schemas loses no restriction."""
    restricting = {"type", *" ".join(_ASSERTIONS.values()).split()}
    return all(one[key] == other[key] for key in one.keys() & other.keys() & restricting)


def _resolve(reference: object, root: Schema) -> Any:
    if not isinstance(reference, str) or not reference.startswith("#"):
        return None
    target: Any = root
    for key in unquote(reference).split("/")[1:]:
        key = key.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list):
            target = {str(index): item for index, item in enumerate(target)}
        target = target.get(key) if isinstance(target, dict) else None
    return target
