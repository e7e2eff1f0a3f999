"""Turns a record into tasks, and their replies into its output line, in our format or OpenAI's."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from importlib.util import find_spec
from typing import Any

from draftline.arguments import integer
from draftline.errors import NumericError, UnsupportedError
from draftline.hub.cache import digest
from draftline.model import Model
from draftline.options import CONSTRAINTS, Options
from draftline.reply import Logprob, Reply
from draftline.task import Task, derive_seed
from draftline.text.prompts import KNOWN_KEYS, conversation, fields_of
from draftline.text.records import Record
from draftline.text.schemas import unwrap_schema

Json = dict[str, Any]

MAX_SAMPLES = 1024

_RECORD_OPTIONS = {option.name for option in fields(Options)} - {"trace"}
_CHAT_KEYS = ("messages", "conversations", "system", "instruction", "input", "context")
_READ_KEYS = {*KNOWN_KEYS, *_RECORD_OPTIONS, "n", "chat_template_kwargs"}
_READ_KEYS |= {"max_completion_tokens", "response_format"}
# Fields of a request's body that set the same thing, so that any one replaces the command's.
_RIVAL_FIELDS = (
    {"max_tokens", "max_completion_tokens", "n_predict"},
    {"response_format", "json_schema", "grammar", "structured_outputs"},
)
_RANDOM_SEED = -1  # gives way to the job's seed, or the line would not repeat
_BAN = -100  # OpenAI's lowest logit bias


@dataclass(frozen=True)
class Settings:
    """The command's choices that change replies. A record's own take their place."""

    options: Json
    template: Json  # keywords for the chat template
    system: str | None
    raw: bool
    samples: int
    seed: int
    context: int | None


@dataclass(frozen=True)
class Item:
    """A record, with its number from 0 and the id of its line."""

    index: int
    id: str
    record: Record


class Request(ABC):
    def __init__(self, model: Model, settings: Settings, item: Item) -> None:
        self.item, self._model, self._settings = item, model, settings
        self._seed = derive_seed(settings.seed, item.index + 1)  # 0 would be the seed itself

    @staticmethod
    def of(model: Model, settings: Settings, item: Item) -> "Request":
        """Raises if no record of this kind can be answered."""
        if _is_openai(item.record.value):
            if find_spec("pydantic") is None:
                raise UnsupportedError("OpenAI's batch format needs the `server` extra installed")
            return _OpenAiRequest(model, settings, item)
        if not settings.raw:
            model.tokenizer.chat_template  # noqa: B018 (raises if there is none)
        return _PromptRequest(model, settings, item)

    @abstractmethod
    def tasks(self) -> list[Task]:
        """Raises ValueError, among others, for a bad record."""

    def line(self, replies: Sequence[Reply]) -> Json:
        for error in filter(None, (reply.error for reply in replies)):
            return self.error_line(error)
        return self._line([self._repeatable(*numbered) for numbered in enumerate(replies)])

    @abstractmethod
    def error_line(self, error: Exception) -> Json: ...

    @abstractmethod
    def _line(self, replies: Sequence[Reply]) -> Json: ...

    def _repeatable(self, sample: int, reply: Reply) -> Reply:
        """The reply, without what is random or depends on the drafter or the other requests."""
        numbered = enumerate(reply.tool_calls)
        calls = [replace(c, id=f"call_{digest(self.item.id, sample, n)}") for n, c in numbered]
        stats = replace(reply.stats, reused_tokens=0, drafted=(), accepted=())
        return replace(reply, tool_calls=calls, stats=stats)

    def _with_system(self, messages: list[Json]) -> list[Json]:
        if self._settings.system is None or messages[0].get("role") in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self._settings.system}, *messages]


class _PromptRequest(Request):
    def tasks(self) -> list[Task]:
        given, settings = fields_of(self.item.record), self._settings
        options, runtime = self._options(given), self._model.runtime
        if not settings.raw:
            if not isinstance(own := given.get("chat_template_kwargs", {}), dict):
                raise ValueError('"chat_template_kwargs" must be an object')
            messages = self._with_system(conversation(given))
            template = settings.template | own | {"literal_messages": True}
            task = Task.of_messages(runtime, messages, options, template)
        elif "prompt" not in given or given.keys() & _CHAT_KEYS:
            raise ValueError('with --raw, a record needs a "prompt", and no system or messages')
        else:
            task = Task.of_prompt(runtime, given["prompt"], options)
        return task.samples(integer("n", given.get("n", settings.samples), 1, MAX_SAMPLES))

    def error_line(self, error: Exception) -> Json:
        return self._envelope(None, f"{self.item.record.place}: {error}")

    def _options(self, given: Mapping[str, Any]) -> Options:
        own = {name: value for name, value in given.items() if name in _RECORD_OPTIONS}
        if "max_completion_tokens" in given:
            own["max_tokens"] = given["max_completion_tokens"]
        for key in ("response_format", "json_schema"):
            if given.get(key) not in (None, {"type": "text"}):
                own["json_schema"] = unwrap_schema(given[key], f'"{key}"')
        if own.get("seed") == _RANDOM_SEED:
            del own["seed"]
        if isinstance(biases := own.get("logit_bias"), dict):  # JSON's keys are strings
            if not all(map(str.isdecimal, biases)):
                raise ValueError('the keys of "logit_bias" must be token ids')
            own["logit_bias"] = {int(id): bias for id, bias in biases.items()}
        replaced = CONSTRAINTS if own.keys() & CONSTRAINTS else ()
        shared = {k: value for k, value in self._settings.options.items() if k not in replaced}
        return Options(**{**shared, "seed": self._seed, **own})

    def _line(self, replies: Sequence[Reply]) -> Json:
        return self._envelope(list(map(self._describe, replies)), None)

    def _envelope(self, replies: list[Json] | None, error: str | None) -> Json:
        head = {"id": self.item.id, "index": self.item.index, "record": self.item.record.value}
        return head | {"replies": replies, "error": error, "fingerprint": self._model.fingerprint}

    def _describe(self, reply: Reply) -> Json:
        calls = [{"id": c.id, "name": c.name, "arguments": c.arguments} for c in reply.tool_calls]
        optional = {"reasoning": reply.reasoning, "tool_calls": calls}
        return {
            "content": reply.content,
            **{key: value for key, value in optional.items() if value},
            "finish_reason": reply.finish_reason,
            "seed": reply.seed,
            "prompt_tokens": reply.stats.prompt_tokens,
            "tokens": reply.tokens,
            **_scores("logprobs", reply.logprobs),
            **_scores("prompt_logprobs", reply.prompt_logprobs),
        }


class _OpenAiRequest(Request):
    """The server's own adapters read the body and write the response."""

    def tasks(self) -> list[Task]:
        from draftline.server.errors import ApiError
        from draftline.server.openai.completions import ChatAdapter, TextAdapter
        from draftline.server.settings import Settings as ServerSettings

        routes = {"/v1/chat/completions": ChatAdapter, "/v1/completions": TextAdapter}
        url, body, settings = self._value.get("url"), self._value["body"], self._settings
        if not (isinstance(url, str) and url in routes and isinstance(body, dict)):
            raise ValueError(f'needs a "url" of {" or ".join(routes)}, and an object as "body"')
        own = {key: value for key, value in body.items() if value is not None}
        if own.get("seed") == _RANDOM_SEED:
            del own["seed"]
        replaced = {name for rivals in _RIVAL_FIELDS if rivals & own.keys() for name in rivals}
        replaced |= {"top_logprobs"} if own.get("logprobs") is False else set()
        shared = _as_fields(settings, chat=routes[url] is ChatAdapter)
        shared = {name: value for name, value in shared.items() if name not in replaced}
        body = {**shared, "n": settings.samples, "seed": self._seed, **own, "stream": False}
        if isinstance(messages := body.get("messages"), list) and messages:
            body["messages"] = (
                self._with_system(messages) if type(messages[0]) is dict else messages
            )
        served = ServerSettings(name=self._model.runtime.name, context=settings.context)
        self._adapter = routes[url](self._model, served)
        self._adapter.id, self._adapter.created = self._adapter.ID_PREFIX + self.item.id, 0
        try:
            return self._adapter.parse(body)
        except ApiError as error:
            raise ValueError(str(error)) from None

    def error_line(self, error: Exception) -> Json:
        code = "server_error" if isinstance(error, NumericError) else "invalid_request"
        message = f"{self.item.record.place}: {error}"
        return self._envelope(None, {"code": code, "message": message})

    @property
    def _value(self) -> Json:
        assert isinstance(self.item.record.value, dict)
        return self.item.record.value

    def _line(self, replies: Sequence[Reply]) -> Json:
        body = json.loads(self._adapter.response(replies))
        return self._envelope({"status_code": 200, "request_id": self.item.id, "body": body}, None)

    def _envelope(self, response: Json | None, error: Json | None) -> Json:
        head = {"id": self.item.id, "custom_id": self._value.get("custom_id")}
        return head | {"response": response, "error": error, "fingerprint": self._model.fingerprint}


def unread_keys(record: Record) -> set[str]:
    """The keys that reach neither the prompt nor the options."""
    if not isinstance(record.value, dict) or _is_openai(record.value):
        return set()
    return {key for key in record.value if key.strip().lower() not in _READ_KEYS}


def _is_openai(value: object) -> bool:
    """A web page's record can have a "url" and a "body" too, but that body is text."""
    if not (isinstance(value, dict) and "body" in value):
        return False
    return "custom_id" in value or ("url" in value and isinstance(value["body"], dict))


def _as_fields(settings: Settings, chat: bool) -> Json:
    """The command's options, under the names that the server has for them."""
    body: Json = json.loads(json.dumps(settings.options))
    body.pop("sampling", None)  # its default
    for name, field in (("regex", "regex"), ("choices", "choice")):
        if name in body:
            body["structured_outputs"] = {field: body.pop(name)}
    if "prediction" in body:
        body["prediction"] = {"type": "content", "content": body["prediction"]}
    if "logit_bias" in body:
        body["logit_bias"] = {id: max(bias, _BAN) for id, bias in body["logit_bias"].items()}
    if chat and "logprobs" in body:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    return body | settings.template if chat else body


def _scores(name: str, entries: list[Logprob] | None) -> Json:
    """A number for each token and, if there are alternatives, their [token, logprob] pairs."""
    if entries is None:
        return {}
    top = [[pair for pair in e.alternatives if math.isfinite(pair[1])] for e in entries]
    own = [entry.logprob if math.isfinite(entry.logprob) else None for entry in entries]
    return {name: own} | ({f"top_{name}": top} if any(top) else {})
