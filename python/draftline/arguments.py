"""Checks that arguments fit the C++ types that they become. The engine checks their meaning."""

import operator
from collections.abc import Iterable, Mapping, Set
from numbers import Real
from typing import Any, NoReturn, SupportsIndex

INT32_MAX = 2**31 - 1

Ids = Iterable[SupportsIndex]


def refuse_type(name: str, expected: str, value: object) -> NoReturn:
    raise TypeError(f"{name} must be {expected}, not {type(value).__name__}") from None


def integer(name: str, value: Any, least: int = 0, most: int = INT32_MAX) -> int:
    if isinstance(value, bool):
        refuse_type(name, "an integer", value)
    try:
        number = operator.index(value)
    except TypeError:
        refuse_type(name, "an integer", value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    if number > most:
        raise ValueError(f"{name} must be at most {most}, not {number}")
    return number


def optional_integer(name: str, value: object, least: int = 0, most: int = INT32_MAX) -> int | None:
    return None if value is None else integer(name, value, least, most)


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        refuse_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is too large") from None


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        refuse_type(name, "True or False", value)
    return value


def choice(name: str, value: object, choices: Iterable[str]) -> str:
    if not isinstance(value, str):
        refuse_type(name, "a string", value)
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def token_ids(name: str, values: object, vocabulary: int) -> list[int]:
    if isinstance(values, str | bytes | bytearray | Mapping | Set) or not isinstance(
        values, Iterable
    ):
        refuse_type(name, "a list of token ids", values)
    each = f"each token id in {name}"
    ids = [id if type(id) is int else integer(each, id, -(2**64), 2**64) for id in values]
    for id in ids:
        if not 0 <= id < vocabulary:
            raise ValueError(f"token id {id} in {name} is outside the vocabulary of {vocabulary}")
    return ids
