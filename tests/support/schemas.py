"""Random JSON Schemas, of the keywords that grammars enforce."""

import random

_KEYS = ["name", "id", "tags", "size", "naïve", "path", "n"]
_SCALARS = [
    {"type": "string", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": "string", "pattern": "^[a-f]{2}-[0-9]{1,3}$"},
    {"type": "string", "format": "date"},
    {"type": "integer", "minimum": -20, "maximum": 300},
    {"type": "integer", "minimum": 1, "maximum": 99, "multipleOf": 7},
    {"type": "number", "minimum": 0, "exclusiveMaximum": 1000, "multipleOf": 0.5},
    {"type": "boolean"},
    {"type": ["boolean", "null"]},
    {"enum": ["red", "green", 'a "quoted"\nline', "🐢", 3, None]},
    {"const": "the same every time"},
    {"$ref": "#/$defs/chain"},
]
_CHAIN = {
    "type": "object",
    "properties": {"next": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/chain"}]}},
    "additionalProperties": False,
}


def random_schema(seed):
    """Every value is bounded, or nearly so, so that even a random model finishes its reply."""
    return _schema(random.Random(seed), 3) | {"$defs": {"chain": _CHAIN}}


def _schema(rng, depth):
    kinds = ["scalar"] * (3 - depth) + ["object", "object", "array", "tuple", "anyOf"] * (depth > 0)
    kind = rng.choice(kinds)
    if kind == "scalar":
        return rng.choice(_SCALARS)
    parts = [_schema(rng, depth - 1) for _ in range(rng.randint(1, 3))]
    if kind == "anyOf":
        return {"anyOf": parts}
    if kind == "array":
        return {"type": "array", "items": parts[0], "minItems": rng.randint(0, 2), "maxItems": 3}
    if kind == "tuple":
        return {"type": "array", "prefixItems": parts, "items": False, "minItems": len(parts)}
    keys = rng.sample(_KEYS, len(parts))
    return {
        "type": "object",
        "properties": dict(zip(keys, parts, strict=True)),
        "required": [key for key in keys if rng.random() < 0.7],
        "additionalProperties": False,
    }
