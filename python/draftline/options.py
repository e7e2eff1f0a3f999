"""The keywords of every way of generating, each declared once with its check."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import partial
from typing import Any, Literal, ParamSpec, Protocol, TypeVar

from draftline import _core
from draftline.arguments import INT32_MAX, Ids, choice, flag, integer, real, refuse_type, token_ids
from draftline.errors import OptionError
from draftline.reply import Reply
from draftline.tools.toolset import declarations, json_copy

P = ParamSpec("P")
T = TypeVar("T")

CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")
LOGPROBS_MODES = {
    "raw": _core.LogprobsMode.RAW,
    "penalized": _core.LogprobsMode.PENALIZED,
    "sampled": _core.LogprobsMode.SAMPLED,
}

# The sampler's settings that change nothing.
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NEUTRAL |= {"presence_penalty": 0.0, "frequency_penalty": 0.0}
# The names under "general.sampling." in a GGUF file, and the values that the sampler takes.
_RECOMMENDED_KEYS: dict[str, tuple[str, Callable[[float], bool]]] = {
    "temperature": ("temp", lambda value: 0 <= value < math.inf),
    "top_k": ("top_k", lambda value: isinstance(value, int) and 0 <= value <= INT32_MAX),
    "top_p": ("top_p", lambda value: 0 < value <= 1),
    "min_p": ("min_p", lambda value: 0 <= value <= 1),
    "repetition_penalty": ("penalty_repeat", lambda value: 0 < value < math.inf),
}
_LLAMA_CPP_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


def recommended_sampling(metadata: Mapping[str, Any]) -> dict[str, float]:
    """What a file recommends, or else llama.cpp's defaults. A value out of range means "off"."""
    found = {
        name: value if isinstance(value, int) else float(f"{value:.7g}")  # stored as float32
        for name, (key, valid) in _RECOMMENDED_KEYS.items()
        if isinstance(value := metadata.get(f"general.sampling.{key}"), int | float)
        and valid(value)
    }
    return {"temperature": 1.0} | (found or _LLAMA_CPP_SAMPLING)


def _option(default: T, check: Callable[[str, Any], object]) -> T:
    return field(default=default, metadata={"check": check})


def _seed(name: str, value: object) -> int | None:
    seed = integer(name, value, least=-1, most=2**64 - 1)
    return None if seed == -1 else seed  # llama.cpp's and Ollama's way to ask for a random seed


def _string(name: str, value: object) -> str:
    if not isinstance(value, str):
        refuse_type(name, "a string", value)
    return str(json_copy(name, value))  # refuses lone surrogates


def _stop_strings(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, Sequence | None):
        refuse_type(name, "a string or a list of strings", value)
    strings = (value,) if isinstance(value, str) else tuple(value or ())
    if not all(isinstance(string, str) for string in strings):
        raise TypeError(f"{name} must be a list of strings, got {value!r}")
    if not all(strings):
        raise ValueError("a stop string must not be empty")
    return strings


def _choices(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        refuse_type(name, "a list of strings", value)
    if not value:
        raise OptionError(name, "must not be empty")
    return tuple(_string(f"each of {name}", each) for each in value)


def _schema(name: str, value: object) -> dict[str, Any]:
    if value is False:
        raise OptionError(name, "is false, which no value matches")
    if value is not True and not isinstance(value, Mapping):
        refuse_type(name, "a dict", value)
    return {} if value is True else dict(json_copy(name, dict(value)))


def _biases(name: str, value: object) -> dict[int, float]:
    if not isinstance(value, Mapping):
        refuse_type(name, "a dict from token ids to numbers", value)
    ids = token_ids(name, list(value), INT32_MAX)
    return {id: real(f"each of {name}", bias) for id, bias in zip(ids, value.values(), strict=True)}


def _text_or_ids(name: str, value: object) -> str | list[int]:
    return _string(name, value) if isinstance(value, str) else token_ids(name, value, INT32_MAX)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Types are checked here, and ranges by the engine. None always means "not given"."""

    max_tokens: int | None = _option(None, integer)  # None: until an end token or a full context
    min_tokens: int | None = _option(None, integer)
    sampling: Literal["model"] | None = _option(None, partial(choice, choices=["model"]))
    temperature: float | None = _option(None, real)
    top_k: int | None = _option(None, integer)
    top_p: float | None = _option(None, real)
    min_p: float | None = _option(None, real)
    repetition_penalty: float | None = _option(None, real)
    presence_penalty: float | None = _option(None, real)
    frequency_penalty: float | None = _option(None, real)
    logit_bias: Mapping[int, float] | None = _option(None, _biases)
    seed: int | None = _option(None, _seed)
    stop: str | Sequence[str] | None = _option((), _stop_strings)  # a tuple once checked
    stop_token_ids: Sequence[int] = _option((), partial(token_ids, vocabulary=INT32_MAX))
    ignore_eos: bool = _option(False, flag)
    json_schema: Mapping[str, Any] | bool | None = _option(None, _schema)  # a dict once checked
    regex: str | None = _option(None, _string)
    choices: Sequence[str] | None = _option(None, _choices)
    grammar: str | None = _option(None, _string)
    tools: Sequence[Mapping[str, Any]] | None = _option(None, declarations)
    tool_choice: str | Mapping[str, Any] | None = _option(None, json_copy)
    parallel_tool_calls: bool | None = _option(None, flag)
    prediction: str | Sequence[int] | None = _option(None, _text_or_ids)
    logprobs: int | None = _option(None, integer)
    prompt_logprobs: int | None = _option(None, integer)
    logprobs_mode: str | None = _option(None, partial(choice, choices=LOGPROBS_MODES))
    trace: bool = _option(False, flag)

    def __post_init__(self) -> None:
        for name, option in _OPTIONS.items():
            if (value := getattr(self, name)) is not option.default:
                object.__setattr__(self, name, option.metadata["check"](name, value))
        if len(given := self._constraints) > 1:
            raise OptionError(given[1], f"cannot be combined with {given[0]}")
        if self.ignore_eos and (self.constraint or self.tools):
            reason = (
                f"cannot be combined with {self.constraint or 'tools'}, which must be able to end"
            )
            raise OptionError("ignore_eos", reason)

    @property
    def constraint(self) -> str | None:
        """The name of the option that describes the answer, if one does."""
        return next(iter(self._constraints), None)

    @property
    def _constraints(self) -> list[str]:
        return [name for name in CONSTRAINTS if getattr(self, name) is not None]

    def sampler(self, seed: int, recommended: Mapping[str, float] | None = None) -> _core.Sampling:
        defaults = recommended if self.sampling and recommended else {"temperature": 0.0}
        given = {name: value for name in _NEUTRAL if (value := getattr(self, name)) is not None}
        settings: dict[str, Any] = {**_NEUTRAL, **defaults, **given}
        return _core.Sampling(seed=seed, **settings)


_OPTIONS = {option.name: option for option in fields(Options)}


def parse_options(keywords: Mapping[str, Any]) -> Options:
    for name in sorted(keywords.keys() - _OPTIONS.keys()):
        raise _unexpected(name)
    return Options(**keywords)


def split_options(
    keywords: Mapping[str, Any], known: Collection[str]
) -> tuple[Options, dict[str, Any]]:
    """The options, and the other keywords. Of those, an un`known` near miss is a misspelling."""
    rest = {name: value for name, value in keywords.items() if name not in _OPTIONS}
    for name in sorted(rest):
        if name not in known and _meant(name):
            raise _unexpected(name)
    return Options(**{name: keywords[name] for name in keywords.keys() - rest.keys()}), rest


def _meant(name: str) -> list[str]:
    return get_close_matches(name, _OPTIONS, n=1, cutoff=0.75)


def _unexpected(name: str) -> TypeError:
    hint = "".join(f"; did you mean {meant!r}?" for meant in _meant(name))
    return TypeError(f"unexpected keyword argument {name!r}{hint}")


class _Generate(Protocol[P]):
    def __call__(self, prompt: str | Ids, *args: P.args, **kwargs: P.kwargs) -> Reply: ...


def keywords_of(source: Callable[P, object]) -> Callable[[Any], _Generate[P]]:
    """Shows `source`'s keywords in place of a method's `**options`, to help() and type checkers."""

    def decorate(method: Any) -> Any:
        own = inspect.signature(method)
        *named, _ = own.parameters.values()
        keywords = inspect.signature(source).parameters.values()
        method.__signature__ = own.replace(parameters=[*named, *keywords])
        return method

    return decorate
