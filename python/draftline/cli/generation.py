"""The options of `run` and `batch` that shape a reply."""

import argparse
import json
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from draftline.cli.options import at_least
from draftline.options import Options, parse_options
from draftline.text.records import decode_text
from draftline.text.schemas import unwrap_schema

_OPEN_ENDED_TOKENS = 1024  # the limit for a reply that may have no end token


def add_generation_options(parser: argparse.ArgumentParser, seed: str) -> None:
    """`seed` is the help of --seed."""
    add = parser.add_mutually_exclusive_group().add_argument
    add("--system", metavar="TEXT", help="the system message")
    add("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    add = parser.add_argument
    add("--think", action=argparse.BooleanOptionalAction, help="default: as the chat template says")
    add("--context", type=at_least(1), metavar="N", help="most tokens (default: the model's)")

    add = parser.add_argument_group("sampling").add_argument
    limit = f"default: no limit, or {_OPEN_ENDED_TOKENS} with --raw or --ignore-eos"
    add("-n", "--max-tokens", type=int, metavar="N", help=limit)
    add("--sampling", choices=["model"], help="take the model's recommendations as the defaults")
    add("--temperature", type=float, metavar="T", help="default: 0, which is greedy")
    add("--top-k", type=int, metavar="K", help="keep the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="keep this much probability")
    add("--min-p", type=float, metavar="P", help="keep tokens at least P times the likeliest")
    add("--repetition-penalty", type=float, metavar="X", help="default: 1, for none")
    add("--presence-penalty", type=float, metavar="X", help="from -2 to 2")
    add("--frequency-penalty", type=float, metavar="X", help="from -2 to 2")
    bias = "add to a token's logit; -inf bans it; may be repeated"
    add("--logit-bias", type=_bias, action="append", metavar="ID=BIAS", help=bias)
    add("--seed", type=int, metavar="N", help=seed)
    add("--stop", action="append", metavar="TEXT", help="end before this text; may be repeated")
    add("--ignore-eos", action="store_true", default=None, help="go on past an end token")
    add("--prediction", metavar="FILE", help="text that the reply may repeat, used as drafts")

    add = parser.add_argument_group("constraints").add_mutually_exclusive_group().add_argument
    add("--json-schema", metavar="FILE", help="answer in JSON that fits; or the schema itself")
    add("--regex", metavar="PATTERN", help="the whole answer matches this")
    add("--choices", nargs="+", action="extend", metavar="TEXT", help="the answer is one of these")
    add("--grammar", metavar="FILE", help="in GBNF or Lark; or the grammar itself")


def generation_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """The keywords of `Options` that were given, with their files read, and checked."""
    names, values = [field.name for field in fields(Options)], vars(arguments)
    given = {name: values[name] for name in names if values.get(name) is not None}
    if given.get("max_tokens") == -1:  # llama.cpp's and Ollama's way to ask for no limit
        del given["max_tokens"]
    elif arguments.raw or arguments.ignore_eos:
        given.setdefault("max_tokens", _OPEN_ENDED_TOKENS)
    if "logit_bias" in given:
        given["logit_bias"] = dict(given["logit_bias"])
    if len(given.get("choices", "ab")) < 2:
        raise ValueError("--choices needs two or more, with spaces between them")
    if "prediction" in given:
        given["prediction"] = _read(given["prediction"])
    if (grammar := given.get("grammar")) is not None:
        is_text = re.search(r"::=|\bstart\s*:", grammar) and not os.access(grammar, os.F_OK)
        given["grammar"] = grammar if is_text else _read(grammar)
    if (schema := given.get("json_schema")) is not None:
        given["json_schema"] = _schema(schema)
    parse_options(given)  # before a long load
    return given


def template_options(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.think is not None and arguments.raw:
        raise ValueError("--think and --no-think need the chat template, which --raw leaves out")
    return {} if arguments.think is None else {"enable_thinking": arguments.think}


def _bias(text: str) -> tuple[int, float]:
    """Also llama.cpp's forms, 15043+1 and 15043-inf."""
    if found := re.fullmatch(r"(\d+)(?:=|(?=[+-]))([+-]?(?:inf|\d*\.?\d+))", text.strip(), re.A):
        return int(found[1]), float(found[2])
    raise argparse.ArgumentTypeError(f"must be a token id and a number, as in 13=-5, not {text!r}")


def _read(name: str) -> str:
    return decode_text(Path(name).read_bytes(), name).replace("\r\n", "\n")


def _schema(given: str) -> dict[str, Any] | bool:
    is_text = given.lstrip().startswith("{")
    source = "--json-schema" if is_text else given
    try:
        schema = json.loads(given if is_text else _read(given))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not JSON: {error}") from None
    return unwrap_schema(schema, source)
