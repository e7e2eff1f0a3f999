"""Turns a validated request into `Task`s. Every protocol comes through here."""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from draftline.arguments import INT32_MAX
from draftline.errors import ContextError, OptionError
from draftline.model import Model
from draftline.options import Options
from draftline.server.errors import ApiError, refusal, unsupported
from draftline.server.infill import File, infill_prompt
from draftline.server.schema import Body, ChatBody, Json, Sampling
from draftline.server.settings import Settings
from draftline.task import Task, derive_seed

UNSHARED = "unshared:"  # begins the cache scope of a request that no other may share
MAX_TOKENIZED = 1 << 20  # characters on routes that only tokenize; each takes some 60 bytes

_SAMPLERS = {"temperature", "top_k", "top_p", "min_p"}
_PASSED_ON = {"stop_token_ids", "ignore_eos", "prompt_logprobs", "logprobs_mode"}
_PASSED_ON |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
_SWITCHES = {"enable_thinking", "reasoning_effort", "verbosity"}
_ROLES = ("system", "developer", "user", "assistant", "tool")

_CHARACTERS_PER_TOKEN = 8  # twice what ordinary text has, so that few prompts are tokenized twice
_PIECE, _CUT_TOKENS = 16384, 64  # characters counted at once, and an allowance for each cut


class TaskMaker:
    """Its methods render, tokenize and compile grammars, so the server calls them in a thread."""

    def __init__(self, model: Model, settings: Settings, only_tokenizes: bool) -> None:
        self._model, self._settings = model, settings
        self._context = settings.context or model.context
        # The most characters that are tokenized whole, however many tokens they make.
        self._affordable = max(
            _CHARACTERS_PER_TOKEN * self._context, MAX_TOKENIZED if only_tokenizes else 0
        )

    def chat(self, fields: ChatBody) -> list[Task]:
        for index, message in enumerate(fields.messages):
            where = f"messages[{index}]"
            if message.get("function_call") or message.get("role") == "function":
                raise unsupported(where, f"the use of functions in {where}, in place of tools,")
            if message.get("role") not in _ROLES:  # a template may drop such a message in silence
                raise ApiError(400, f"the role of {where} must be one of {_ROLES}", param=where)
        self.refuse_too_many(fields.n)
        template = self._template_options(fields)
        render = self._model.tokenizer.chat_template.render
        size = len(json.dumps([fields.messages, fields.tools, template]))
        self._refuse_overlong(
            size, partial(render, fields.messages, tools=fields.tools, **template)
        )

        policy, asked = self._settings.literal_messages, fields.literal_messages
        template["literal_messages"] = policy or (policy is None if asked is None else asked)
        tools = {}
        if fields.tools or fields.tool_choice not in ("auto", "none"):
            tools = fields.model_dump(include={"tools", "tool_choice", "parallel_tool_calls"})
        logprobs = fields.top_logprobs if fields.logprobs else None
        with _naming_the_field(fields):
            options = self._options(fields, None, logprobs=logprobs, **tools)
            task = Task.of_messages(self._model.runtime, fields.messages, options, template)
        return replace(task, cache_scope=_scope(fields)).samples(fields.n)

    def text(
        self, fields: Body, prompts: Sequence[object], default_limit: int | None, **more: Any
    ) -> list[Task]:
        """The `n` tasks of each prompt in turn. `more` are generation options."""
        self.refuse_too_many(len(prompts) * fields.n)
        tasks, scope = list[Task](), _scope(fields)
        with _naming_the_field(fields):
            options = self._options(fields, default_limit, **more)
            for prompt in prompts:
                if isinstance(prompt, str):
                    self._refuse_overlong(len(prompt), partial(str, prompt))
                own = replace(options, seed=derive_seed(options.seed, len(tasks)))
                task = Task.of_prompt(self._model.runtime, prompt, own)
                tasks += replace(task, cache_scope=scope).samples(fields.n)
        return tasks

    def infill(self, prefix: str, suffix: str, files: Sequence[File] = ()) -> list[int]:
        """The prompt that asks for the text between `prefix` and `suffix`."""
        text = "".join([prefix, suffix, *(file.filename + file.text for file in files)])
        self._refuse_overlong(len(text), partial(str, text))
        return infill_prompt(self._model.tokenizer, prefix, suffix, files)

    def can_think(self) -> bool:
        try:
            self._check_template_option("enable_thinking", True)
        except ValueError:
            return False
        return True

    def _options(self, fields: Body, default_limit: int | None, **more: Any) -> Options:
        given = (fields.max_tokens, fields.max_completion_tokens, fields.n_predict)
        limits = [n if 0 <= n < INT32_MAX else INT32_MAX for n in given if n is not None]
        biases = {int(id): bias for id, bias in fields.logit_bias.items()}
        for name, ids in (("stop_token_ids", fields.stop_token_ids), ("logit_bias", biases)):
            if any(id >= self._model.vocabulary for id in ids):
                raise ApiError(400, f"{name} has a token outside the vocabulary", param=name)
        return Options(
            max_tokens=min(limits, default=default_limit),
            min_tokens=fields.min_tokens
            if fields.stop_token_ids or not fields.ignore_eos
            else None,
            seed=None if fields.seed == -1 else fields.seed % 2**64,  # OpenAI's seeds are signed
            stop=[each for each in fields.stop if each],
            logit_bias=biases or None,
            prediction=self._prediction(fields),
            **{option: value for _, option, value in _constraints(fields)},
            **_samplers(fields),
            **fields.model_dump(include=_PASSED_ON, exclude_none=True) | more,
        )

    def _prediction(self, fields: Body) -> list[int]:
        """Cut to the context, which bounds its cost and cannot change the reply."""
        text = "".join(part.text for part in fields.prediction.content)
        try:
            ids = self._model.tokenizer.encode(text[: _CHARACTERS_PER_TOKEN * self._context])
        except ValueError as error:
            raise refusal(error, "prediction") from None
        return ids[: self._context]

    def _template_options(self, fields: ChatBody) -> Json:
        options = fields.model_dump(include=_SWITCHES, exclude_none=True)
        options |= fields.chat_template_kwargs
        for name, value in options.items():  # one at a time, to name the field at fault
            try:
                self._check_template_option(name, value)
            except ValueError as error:
                field = "chat_template_kwargs" if name in fields.chat_template_kwargs else name
                raise refusal(error, field) from None
        known = self._model.tokenizer.chat_template.options
        if fields.verbosity not in (None, "medium") and "verbosity" not in known:
            raise unsupported("verbosity", "with this model, verbosity other than medium")
        if not self._settings.think and not options.get("enable_thinking", options.get("thinking")):
            options.pop("reasoning_effort", None)
            options["enable_thinking"] = False
        return options

    def _check_template_option(self, name: str, value: object) -> None:
        if name in ("tools", "literal_messages"):
            raise ValueError(f"{name} is a field of the request, and no option of the template")
        template = self._model.tokenizer.chat_template
        template.variables([{"role": "user", "content": ""}], {name: value})

    def refuse_too_many(self, replies: int) -> None:
        if replies > (slots := self._settings.slots):
            message = f"{replies} replies are more than the server's {slots}; see --max-queue"
            raise ApiError(400, message, param="n")

    def _refuse_overlong(self, characters: int, prompt: Callable[[], str]) -> None:
        """Counts a huge prompt's tokens in pieces, since tokenizing it whole takes much memory."""
        text = prompt() if characters > self._affordable else ""
        count = 0
        for start in range(0, len(text), _PIECE):
            ids = self._model.tokenizer.encode(text[start : start + _PIECE], special=True)
            if (count := count + len(ids) - _CUT_TOKENS) > self._context:
                raise ContextError(
                    f"the prompt has more tokens than the context of {self._context}"
                )


def _samplers(fields: Sampling) -> Json:
    """The model's recommended settings apply only if the request names none of its own."""
    if not (given := fields.model_dump(include=_SAMPLERS, exclude_none=True)):
        return {"sampling": "model"}
    top_k = 1 if fields.top_p == 0 else max(fields.top_k or 0, 0)
    return {"temperature": 1.0} | given | {"top_k": top_k, "top_p": fields.top_p or 1.0}


def _constraints(fields: Body) -> list[tuple[str, str, Any]]:
    """The request's constraints: the field of each, its generation option and its value."""
    found = [
        ("response_format", "json_schema", fields.response_format.constraint()),
        ("json_schema", "json_schema", fields.json_schema),
        ("grammar", "grammar", fields.grammar or None),
        *(("structured_outputs", *each) for each in fields.structured_outputs),
    ]
    found = [(field, option, value) for field, option, value in found if value is not None]
    if len(found) > 1:
        raise ApiError(400, "a request takes one schema or grammar at most", param=found[1][0])
    return found


@contextmanager
def _naming_the_field(fields: Body) -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        sources = {option: field for field, option, _ in _constraints(fields)}
        raise refusal(error, sources.get(error.option, error.option)) from None


def _scope(fields: Sampling) -> str:
    if not fields.cache_prompt:
        return UNSHARED + secrets.token_hex(16)
    return ascii([fields.user, fields.safety_identifier, fields.cache_salt])
