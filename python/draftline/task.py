"""A request before it runs: its prompt, encoded, and its grammar, compiled."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from draftline.arguments import Ids, integer, token_ids
from draftline.errors import OptionError
from draftline.grammar.lark import ANY_TEXT, Lark
from draftline.grammar.reply import after_thinking, constraint_rule
from draftline.options import Options, parse_options, split_options
from draftline.runtime import Runtime
from draftline.tools.grammar import answer_rule
from draftline.tools.parser import CallParser
from draftline.tools.toolset import Toolset

if TYPE_CHECKING:
    from llguidance import LLMatcher

Messages = Sequence[Mapping[str, Any]]
Prompt = str | Ids | Messages


@dataclass(frozen=True)
class Task:
    """An encoded prompt, and how to answer it. It can be made in any thread, and run many times."""

    prompt: list[int]
    options: Options
    continuation: bool  # whether the reply continues the prompt's text, or is a chat message
    cache_scope: str = ""  # a batch reuses a cached prefix only among tasks of equal scope
    prediction: Sequence[int] = ()
    grammar: "LLMatcher | None" = None  # of the whole reply
    call_parser: Callable[[], CallParser] | None = None  # if the reply may call tools

    @staticmethod
    def of_prompt(runtime: Runtime, prompt: object, options: Options) -> "Task":
        if options.tools or options.tool_choice not in (None, "auto", "none"):
            raise OptionError("tools", "need a list of messages, not a plain prompt")
        if isinstance(prompt, str):
            ids = runtime.tokenizer.encode_prompt(prompt)
        else:
            ids = token_ids("a prompt that is not text", prompt, runtime.vocabulary)
        task = Task(ids, options, True, prediction=_prediction(runtime, options))
        if not options.constraint:
            return task
        lark = Lark(runtime.tokenizer.markup)
        source = lark.source(constraint_rule(lark, options))
        return replace(task, grammar=_compile(runtime, source, options))

    @staticmethod
    def of_messages(
        runtime: Runtime, messages: Any, options: Options, template: Mapping[str, Any]
    ) -> "Task":
        """`template` holds the keywords of `Tokenizer.encode_chat`, but for the tools."""
        tokenizer, declared = runtime.tokenizer, options.tools or ()
        parallel = options.parallel_tool_calls is not False
        toolset = Toolset.choose(declared, options.tool_choice, parallel)
        format = tokenizer.chat_template.tools.format if declared else None
        if toolset.tools and format is None:
            problem = "cannot be called: the chat template writes calls in an unknown format"
            raise OptionError("tools", f"{problem}; tool_choice='none' gives the model's raw text")
        ids = tokenizer.encode_chat(
            messages, **{**template, "tools": declared} if declared else template
        )
        task = Task(ids, options, False, prediction=_prediction(runtime, options))
        if not (options.constraint or format):
            return task

        lark, constrained = Lark(tokenizer.markup), options.constraint is not None
        answer = constraint_rule(lark, options) if constrained else ""
        if answer_mark := tokenizer.thought_marks.answer:
            answer = f"{lark.literal(answer_mark)} {answer or ANY_TEXT}"
        parser = None
        if format:
            answer = answer_rule(lark, format, toolset, answer)
            if toolset.tools:
                parser = partial(CallParser, format, toolset, tokenizer.markup, constrained)
        is_text = not (constrained or toolset.required)
        source = lark.source(after_thinking(lark, tokenizer, ids, answer, is_text))
        return replace(task, grammar=_compile(runtime, source, options), call_parser=parser)

    @staticmethod
    def of_chat(runtime: Runtime, messages: Any, keywords: Mapping[str, Any]) -> "Task":
        """Keywords that are not generation options go to the chat template."""
        options, template = split_options(keywords, runtime.tokenizer.chat_template.options)
        return Task.of_messages(runtime, messages, options, template)

    @staticmethod
    def of_either(runtime: Runtime, prompt: object, keywords: Mapping[str, Any]) -> "Task":
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            return Task.of_chat(runtime, prompt, keywords)
        return Task.of_prompt(runtime, prompt, parse_options(keywords))

    def with_seed(self, seed: int | None) -> "Task":
        return replace(self, options=replace(self.options, seed=seed))

    def samples(self, n: int) -> list["Task"]:
        """`n` copies, each with a seed of its own. The first keeps this one's."""
        count = integer("n", n, least=1)
        return [self.with_seed(derive_seed(self.options.seed, index)) for index in range(count)]


def derive_seed(seed: int | None, index: int) -> int | None:
    """Sampling noise depends only on seed, position and token, so one seed would tie the replies.

    A hash, unlike `seed + index`, also keeps apart the batches of neighbouring seeds.
    """
    if index == 0 or seed is None or seed == -1:
        return seed
    return int.from_bytes(sha256(b"%d %d" % (seed, index)).digest()[:8], "little") >> 1


def _prediction(runtime: Runtime, options: Options) -> list[int]:
    if isinstance(options.prediction, str):
        return runtime.tokenizer.encode(options.prediction)
    return token_ids("prediction", options.prediction or (), runtime.vocabulary)


def _compile(runtime: Runtime, source: str, options: Options) -> "LLMatcher":
    try:
        return runtime.grammars.compile(source)
    except ValueError as error:
        raise OptionError(options.constraint or "tools", f"cannot be enforced: {error}") from None
