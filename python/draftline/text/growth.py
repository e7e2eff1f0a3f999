"""Bounds, known beforehand, on what a template's operations make.

Most operations make no more than a small multiple of their input, and can be checked afterwards.
Those here can make far more, or take far longer. Each bound takes the operation's own arguments,
and is compared with the limit on a value's size.
"""

import codecs
import re
import string
from collections.abc import Callable, Mapping, Set
from typing import Any

from draftline.text.budget import ITEM, MAX_DEPTH, TEXT, Budget, check_bits, check_size

Bound = Callable[..., float]

_SCANS = 64  # comparisons of characters that count as one unit of size
_MATCHES = 4  # and steps of a regular expression
_LONGEST_ESCAPE, _LONGEST_NAME = 10, 100  # that an encoding may write for one character


def check_operator(budget: Budget, operator: str, left: Any, right: Any) -> None:
    if operator == "*":
        for repeated, count in ((left, right), (right, left)):
            if isinstance(repeated, (*TEXT, list, tuple)) and isinstance(count, int):
                check_size(budget.size(repeated) * count)
    elif operator == "**" and isinstance(left, int) and isinstance(right, int):
        check_bits((abs(left).bit_length() - 1) * right if left else 0)
    elif operator == "%" and isinstance(left, TEXT):
        check_size(_percent(budget, left, *(right if isinstance(right, tuple) else [right])))
    elif operator == "-" and (isinstance(left, Set) or isinstance(right, Set)):
        raise TypeError("the keys or items of a dict cannot be subtracted")  # sets are not measured


def check_method(budget: Budget, name: str, /, *args: Any, **kwargs: Any) -> None:
    """The first of `args` is the string, or the bytes, whose method is to be called."""
    named = {key: _as_string(value) for key, value in kwargs.items()}
    check_size(STRING_METHODS[name](budget, *map(_as_string, args), **named))


def _as_string(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value


def _length(budget: Budget, /, *args: Any, **kwargs: Any) -> float:
    """For an operation that may make an object of every character."""
    return ITEM * sum(len(each) for each in (*args, *kwargs.values()) if isinstance(each, TEXT))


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


def _expand(budget: Budget, text: str, tabsize: int = 8) -> float:
    return text.count("\t") * tabsize


def _translate(budget: Budget, text: str, table: Any, delete: Any = None) -> float:
    if not isinstance(table, Mapping | list | tuple):
        return 0
    entries = table.values() if isinstance(table, Mapping) else table
    return len(text) * max((len(each) for each in entries if isinstance(each, str)), default=1)


def _recode(budget: Budget, text: str, encoding: str = "utf-8", errors: str = "") -> float:
    if codecs.lookup(encoding).name in ("idna", "punycode"):  # which take quadratic time
        return ITEM * len(text) ** 2
    return len(text) * (_LONGEST_NAME if errors == "namereplace" else _LONGEST_ESCAPE)


def _strip_tags(budget: Budget, value: Any) -> float:
    """Some versions of MarkupSafe copy the text at every tag."""
    text = str(value)
    return max(_split(budget, text), text.count("<") * len(text) / _SCANS)


def _words(budget: Budget, value: Any, added: int) -> float:
    """For patterns that take quadratic time in a word's length, and may add to each word."""
    check_size(_length(budget, text := str(value)))
    words = re.findall(r"\S+|\s+", text, re.ASCII)
    return max(sum(len(word) ** 2 for word in words) / _MATCHES, len(text) * added)


def _urlize(budget: Budget, text: Any, /, *args: Any, **kwargs: Any) -> float:
    return _words(budget, text, sum(map(budget.size, (*args, *kwargs.values()))))


def _wrap(
    budget: Budget,
    text: Any,
    width: float = 79,
    break_long_words: bool = True,
    wrapstring: str | None = None,
    break_on_hyphens: bool = True,
) -> float:
    if not width > 0:  # textwrap never finishes with NaN
        raise ValueError(f"cannot wrap at a width of {width}")
    return _words(budget, text, budget.size(wrapstring or ""))


def _pretty(budget: Budget, value: Any) -> float:
    """Any word may get a line of its own, which is indented past the keys that lead to it."""
    return budget.size(value) * (ITEM + _margin(value))


def _margin(value: Any) -> int:
    if isinstance(value, Mapping):
        margins = (len(repr(key)) + _margin(item) for key, item in value.items())
        return 3 + max(margins, default=0)
    if isinstance(value, list | tuple):
        return 1 + max((_margin(item) for item in value), default=0)
    return 0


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


# Templates get these filters and these methods of strings and bytes, and no others.
FILTERS: dict[str, Bound] = {
    **dict.fromkeys(("abs", "attr", "capitalize", "count", "d", "default", "dictsort"), _small),
    **dict.fromkeys(("e", "escape", "filesizeformat", "first", "float", "forceescape"), _small),
    **dict.fromkeys(("int", "items", "last", "length", "lower", "random", "reverse"), _small),
    **dict.fromkeys(("safe", "string", "truncate", "upper", "xmlattr"), _small),
    **dict.fromkeys(("from_json", "groupby", "list", "map", "max", "min", "reject"), _length),
    **dict.fromkeys(("rejectattr", "select", "selectattr", "slice", "sort", "title"), _length),
    **dict.fromkeys(("unique", "urlencode", "wordcount"), _length),
    "batch": _batch,
    "center": _pad,
    "format": _percent,
    "indent": _indent,
    "join": _join,
    "pprint": _pretty,
    "replace": _replace,
    "round": _round,
    "striptags": _strip_tags,
    "sum": _sum,
    "tojson": _json,
    "trim": _scan,
    "urlize": _urlize,
    "wordwrap": _wrap,
}
STRING_METHODS: dict[str, Bound] = {
    **{name: _small for name in dir(str) if name.startswith("is")},
    **dict.fromkeys(("capitalize", "casefold", "count", "endswith", "find", "index"), _small),
    **dict.fromkeys(("lower", "partition", "removeprefix", "removesuffix", "startswith"), _small),
    **dict.fromkeys(("hex", "maketrans", "swapcase", "title", "upper"), _small),
    **dict.fromkeys(("decode", "encode"), _recode),
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _pad),
    **dict.fromkeys(("lstrip", "rstrip", "strip", "rfind", "rindex", "rpartition"), _scan),
    **dict.fromkeys(("format", "format_map"), _braces),
    "expandtabs": _expand,
    "join": _join_method,
    "replace": _replace,
    "rsplit": _rsplit,
    "split": _split,
    "splitlines": _lines,
    "striptags": _strip_tags,
    "translate": _translate,
    "unescape": _length,
}
