"""Finds the JSON schema in what a user gave for one, on the command line or in a record."""

from typing import Any

# JSON Schema ignores unknown keys, so an object with none of these allows almost any reply.
_KEYWORDS = {"type", "enum", "const", "$ref", "allOf", "anyOf", "oneOf", "properties", "items"}


def unwrap_schema(given: object, source: str) -> dict[str, Any] | bool:
    """The schema itself, or the one in OpenAI's `response_format`. An error names `source`."""
    for wrapper in ("json_schema", "schema"):
        if isinstance(given, dict) and isinstance(given.get(wrapper), dict):
            given = given[wrapper]
    if given == {"type": "json_object"}:
        return {"type": "object"}
    if not isinstance(given, dict | bool):
        raise ValueError(f"{source} must hold a JSON object")
    if isinstance(given, dict) and given and _KEYWORDS.isdisjoint(given):
        raise ValueError(
            f'{source} has no "type", so it would not constrain the reply; '
            'a schema looks like {"type": "object", "properties": {...}}'
        )
    return given
