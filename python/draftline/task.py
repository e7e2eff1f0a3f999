"""A request before it runs: the generation options, checked, and the prompt, encoded."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import partial
from typing import Any, ParamSpec, Protocol, TypeVar

from draftline import _core
from draftline.arguments import INT32_MAX, Ids, flag, integer, real, refuse_type, token_ids
from draftline.reply import Reply
from draftline.runtime import Runtime

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Ids | Messages

P = ParamSpec("P")
T = TypeVar("T")


def _option(default: T, check: Callable[[str, Any], object], *, sampler: bool = False) -> T:
    """Declares an option. The `sampler` options are the keywords of `_core.Sampling`."""
    return field(default=default, metadata={"check": check, "sampler": sampler})


def _seed(name: str, value: object) -> int | None:
    seed = integer(name, value, least=-1, most=2**64 - 1)
    return None if seed == -1 else seed  # llama.cpp's and Ollama's way to ask for a random seed


def _strings(name: str, value: object) -> tuple[str, ...]:
    if not isinstance(value, Sequence | None):
        refuse_type(name, "a string or a list of strings", value)
    strings = (value,) if isinstance(value, str) else tuple(value or ())
    if not all(isinstance(string, str) for string in strings):
        raise TypeError(f"{name} must be a list of strings, got {value!r}")
    if not all(strings):
        raise ValueError("a stop string must not be empty")
    return strings


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of every way of generating. Types are checked here, and ranges by the engine."""

    max_tokens: int | None = _option(None, integer)  # None: until an end token or a full context
    temperature: float = _option(0.0, real, sampler=True)
    top_k: int = _option(0, integer, sampler=True)
    top_p: float = _option(1.0, real, sampler=True)
    min_p: float = _option(0.0, real, sampler=True)
    repetition_penalty: float = _option(1.0, real, sampler=True)
    presence_penalty: float = _option(0.0, real, sampler=True)
    frequency_penalty: float = _option(0.0, real, sampler=True)
    seed: int | None = _option(None, _seed)
    stop: str | Sequence[str] | None = _option((), _strings)  # a tuple once checked
    stop_token_ids: Sequence[int] = _option((), partial(token_ids, vocabulary=INT32_MAX))
    ignore_eos: bool = _option(False, flag)
    logprobs: int | None = _option(None, integer)
    trace: bool = _option(False, flag)

    def __post_init__(self) -> None:
        for name, option in _OPTIONS.items():
            if (value := getattr(self, name)) is not option.default:
                object.__setattr__(self, name, option.metadata["check"](name, value))

    def sampling(self, seed: int) -> _core.Sampling:
        names = (name for name, option in _OPTIONS.items() if option.metadata["sampler"])
        return _core.Sampling(seed=seed, **{name: getattr(self, name) for name in names})


_OPTIONS = {option.name: option for option in fields(Options)}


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


@dataclass(frozen=True)
class Task:
    """An encoded prompt, and how to answer it. It can be made in any thread."""

    prompt: list[int]
    options: Options
    continuation: bool  # whether the reply continues the prompt's text, or is a chat message
    cache_scope: str = ""  # a batch reuses a cached prefix only among tasks of equal scope

    @staticmethod
    def of_prompt(runtime: Runtime, prompt: object, options: Options) -> "Task":
        if isinstance(prompt, str):
            return Task(runtime.tokenizer.encode_prompt(prompt), options, True)
        ids = token_ids("a prompt that is not text", prompt, runtime.vocabulary)
        return Task(ids, options, True)

    @staticmethod
    def of_chat(runtime: Runtime, messages: Any, keywords: Mapping[str, Any]) -> "Task":
        """Keywords that are not generation options go to the chat template."""
        tokenizer, rest = runtime.tokenizer, dict(keywords)
        own = {name: rest.pop(name) for name in _OPTIONS.keys() & keywords}
        options = parse_options(own, rest.keys() - tokenizer.chat_template.options)
        return Task(tokenizer.encode_chat(messages, **rest), options, False)

    @staticmethod
    def of_either(runtime: Runtime, prompt: object, keywords: Mapping[str, Any]) -> "Task":
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return Task.of_chat(runtime, prompt, keywords)
        return Task.of_prompt(runtime, prompt, parse_options(keywords))


def parse_options(keywords: Mapping[str, Any], others: Collection[str] = ()) -> Options:
    """Refuses unknown keywords, and those of `others` that look like a misspelt option."""
    for name in sorted({*keywords, *others} - _OPTIONS.keys()):
        meant = get_close_matches(name, _OPTIONS, n=1, cutoff=0.75)
        if meant or name in keywords:
            hint = f"; did you mean {meant[0]!r}?" if meant else ""
            raise TypeError(f"unexpected keyword argument {name!r}{hint}")
    return Options(**keywords)
