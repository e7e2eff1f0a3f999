"""Bounds, known beforehand, on what a template's operations make.

Most operations make no more than a small multiple of their input, and can be checked afterwards.
Those here can make far more, or take far longer. Each bound takes the operation's own arguments,
and is compared with the limit on a value's size.
"""

import re
import string
from collections.abc import Callable, Mapping, Set
from typing import Any

from draftline.text.budget import ITEM, MAX_DEPTH, Budget, check_bits, check_size

Bound = Callable[..., float]

_SCANS = 64  # comparisons of characters that count as one unit of size


def check_operator(budget: Budget, operator: str, left: Any, right: Any) -> None:
    if operator == "*":
        for repeated, count in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple) and isinstance(count, int):
                check_size(budget.size(repeated) * count)
    elif operator == "**" and isinstance(left, int) and isinstance(right, int):
        check_bits((abs(left).bit_length() - 1) * right if left else 0)
    elif operator == "%" and isinstance(left, str):
        check_size(_percent(budget, left, *(right if isinstance(right, tuple) else [right])))
    elif operator == "-" and (isinstance(left, Set) or isinstance(right, Set)):
        raise TypeError("the keys or items of a dict cannot be subtracted")  # sets are not measured


def _length(budget: Budget, /, *args: Any, **kwargs: Any) -> float:
    """For an operation that may make an object of every character."""
    return ITEM * sum(len(each) for each in (*args, *kwargs.values()) if isinstance(each, str))


def _pad(budget: Budget, text: Any, width: int = 0, *_: Any) -> float:
    return width


def _indent(budget: Budget, text: Any, width: int | str = 4, *_: Any, **__: Any) -> float:
    return _lines(budget, text) / ITEM * (ITEM + _width(width))


def _lines(budget: Budget, text: Any, *_: Any, **__: Any) -> float:
    return ITEM * (1 + sum(map(str(text).count, "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029")))


def _split(budget: Budget, text: str, sep: str | None = None, maxsplit: int = -1) -> float:
    pieces = text.count(sep) if sep else len(text) // 2
    return ITEM * (pieces if maxsplit < 0 else min(pieces, maxsplit))


def _scan(budget: Budget, text: Any, chars: Any = None, *_: Any) -> float:
    """For a search that may compare every character of one string with each of another."""
    return budget.size(text) * len(chars or "") / _SCANS


def _rsplit(budget: Budget, text: str, sep: str | None = None, maxsplit: int = -1) -> float:
    return max(_scan(budget, text, sep), _split(budget, text, sep, maxsplit))


def _replace(budget: Budget, text: Any, old: Any, new: Any, count: Any = None) -> float:
    return str(text).count(str(old)) * budget.size(new)


def _join(budget: Budget, items: Any, separator: Any) -> float:
    return len(items) * max(ITEM, budget.size(separator))


def _join_method(budget: Budget, separator: str, items: Any) -> float:
    return _join(budget, items, separator)


def _percent(budget: Budget, format: Any, /, *values: Any, **named: Any) -> float:
    stars = [abs(value) for value in values if isinstance(value, int) and "*" in str(format)]
    return _fields(budget, str(format), "%", (values, named), sum(stars))


def _braces(budget: Budget, format: str, /, *values: Any, **named: Any) -> float:
    check_size(_length(budget, format))
    for _, field, spec, _ in string.Formatter().parse(format):
        if "{" in (spec or "") or re.search(r"[.\[]", field or ""):
            raise ValueError("a format field may not hold a look-up or another field")
    return _fields(budget, format, "{", (values, named), 0)


def _fields(budget: Budget, format: str, mark: str, values: Any, given_widths: int) -> float:
    """Any field may print every value, and any number in the format may be a width."""
    check_size(_length(budget, format))
    widths = given_widths + sum(map(float, re.findall(r"\d+", format)))
    return format.count(mark) * budget.size(values) + widths


def _json(
    budget: Budget,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: Any = (),
    sort_keys: bool = False,
) -> float:
    per_item = _width(indent or 0) * MAX_DEPTH + budget.size(separators or ())
    return _count(value) * per_item if per_item else 0


def _count(value: Any) -> int:
    items = value.values() if isinstance(value, Mapping) else value
    return 1 + sum(map(_count, items)) if isinstance(value, Mapping | list | tuple) else 1


def _batch(budget: Budget, items: Any, linecount: int, fill_with: Any = None) -> float:
    return max(_length(budget, items), 0 if fill_with is None else ITEM * linecount)


def _round(budget: Budget, value: Any, precision: int = 0, method: str = "") -> float:
    check_bits(3 * abs(precision))
    return 0


def _sum(budget: Budget, items: Any, start: Any) -> float:
    if isinstance(start, int | float):
        return 0
    return len(items) * (budget.size(items) + budget.size(start)) / _SCANS  # copied at each item


def _width(width: int | str) -> int:
    return len(width) if isinstance(width, str) else max(width, 0)


def _small(budget: Budget, /, *_: Any, **__: Any) -> float:
    return 0


# Templates get these filters and string methods, and no others.
FILTERS: dict[str, Bound] = {
    **dict.fromkeys(("abs", "attr", "capitalize", "count", "d", "default", "dictsort"), _small),
    **dict.fromkeys(("e", "escape", "filesizeformat", "first", "float", "forceescape"), _small),
    **dict.fromkeys(("int", "items", "last", "length", "lower", "random", "reverse"), _small),
    **dict.fromkeys(("safe", "string", "truncate", "upper"), _small),
    **dict.fromkeys(("from_json", "groupby", "list", "map", "max", "min", "reject"), _length),
    **dict.fromkeys(("rejectattr", "select", "selectattr", "slice", "sort", "title"), _length),
    **dict.fromkeys(("unique", "urlencode", "wordcount"), _length),
    "batch": _batch,
    "center": _pad,
    "format": _percent,
    "indent": _indent,
    "join": _join,
    "replace": _replace,
    "round": _round,
    "sum": _sum,
    "tojson": _json,
    "trim": _scan,
}
STRING_METHODS: dict[str, Bound] = {
    **{name: _small for name in dir(str) if name.startswith("is")},
    **dict.fromkeys(("capitalize", "casefold", "count", "endswith", "find", "index"), _small),
    **dict.fromkeys(("lower", "partition", "removeprefix", "removesuffix", "startswith"), _small),
    **dict.fromkeys(("swapcase", "title", "upper"), _small),
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _pad),
    **dict.fromkeys(("lstrip", "rstrip", "strip", "rfind", "rindex", "rpartition"), _scan),
    **dict.fromkeys(("format", "format_map"), _braces),
    "join": _join_method,
    "replace": _replace,
    "rsplit": _rsplit,
    "split": _split,
    "splitlines": _lines,
}
