"""The adapters of /v1/chat/completions and /v1/completions."""

import json
import math
import secrets
import time
from abc import abstractmethod
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from starlette.datastructures import Headers

from draftline.arguments import INT32_MAX
from draftline.reply import Chunk, Logprob, Reply, Stats
from draftline.server.access import cache_scope
from draftline.server.errors import ApiError, refusal, unsupported
from draftline.server.exchange import Adapter
from draftline.server.openai.schema import Body, ChatBody, TextBody, parse_body
from draftline.task import Options, Task

Json = dict[str, Any]

_PASSED_ON = {"temperature", "min_p", "stop_token_ids", "ignore_eos"}
_PASSED_ON |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
_ROLES = ("system", "developer", "user", "assistant")
_DONE = "data: [DONE]\n\n"


class _CompletionAdapter(Adapter):
    """What the two routes share: sampling options, the response's envelope, and usage."""

    SCHEMA: ClassVar[type[Body]]
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    EVENT_OBJECT: ClassVar[str]
    _generated = 0  # tokens in the events so far

    def parse(self, body: bytes, headers: Headers) -> Task:
        fields = parse_body(self.SCHEMA, body)
        task = self._task(fields, len(body))
        self.stream, self._stream_options = fields.stream, fields.stream_options
        self._prompt_tokens = len(task.prompt)
        self._head = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(16)}",
            "object": self.EVENT_OBJECT if self.stream else self.OBJECT,
            "created": int(time.time()),
            "model": self.settings.name,
        }
        salt = fields.cache_salt if fields.cache_prompt else secrets.token_hex(16)
        scope = cache_scope(headers, fields.user, fields.safety_identifier, salt)
        return replace(task, cache_scope=scope)

    def response(self, reply: Reply) -> str:
        return self._json([self._choice(reply, reply)], usage=_usage(reply.stats))

    def events(self, chunk: Chunk | ApiError) -> str:
        if isinstance(chunk, ApiError):
            return f"data: {chunk.json()}\n\n{_DONE}"
        self._generated += len(chunk.tokens)
        usage: Json = {"usage": None} if self._stream_options.include_usage else {}
        if usage and self._stream_options.continuous_usage_stats:
            usage = {"usage": _counts(self._prompt_tokens, self._generated)}
        events = f"data: {self._json([self._choice(chunk, chunk.reply)], **usage)}\n\n"
        if chunk.reply and usage:
            events += f"data: {self._json([], usage=_usage(chunk.reply.stats))}\n\n"
        return events + _DONE if chunk.reply else events

    def _json(self, choices: list[Json], **usage: Json | None) -> str:
        # Logprob entries are callables. Building each as it is written keeps a long reply's memory
        # small, and lets the encoder give up the GIL.
        return json.dumps({**self._head, "choices": choices, **usage}, default=lambda make: make())

    def _choice(self, part: Chunk | Reply, reply: Reply | None) -> Json:
        return {
            "index": 0,
            **self._content(part),
            "logprobs": None if part.logprobs is None else self._logprobs(part.logprobs),
            "finish_reason": reply and reply.finish_reason,
        }

    def _options(self, fields: Body, default_limit: int | None, logprobs: int | None) -> Options:
        stop = [each for each in fields.stop if each]
        if fields.min_tokens and (stop or fields.stop_token_ids or not fields.ignore_eos):
            raise unsupported("min_tokens", "min_tokens for a reply that could end early")
        given = (fields.max_tokens, fields.max_completion_tokens, fields.n_predict)
        limits = [n if 0 <= n < INT32_MAX else INT32_MAX for n in given if n is not None]
        if any(id >= self.model.vocabulary for id in fields.stop_token_ids):
            raise ApiError(400, "a stop token is outside the vocabulary", param="stop_token_ids")
        return Options(
            max_tokens=min(limits, default=default_limit),
            top_k=max(fields.top_k, 0) if fields.top_p else 1,
            top_p=fields.top_p or 1.0,
            seed=None if fields.seed == -1 else fields.seed % 2**64,  # OpenAI's seeds are signed
            stop=stop,
            logprobs=logprobs,
            **fields.model_dump(include=_PASSED_ON),
        )

    def _bytes(self, token: int) -> bytes:
        return self.model.tokenizer.token_bytes(token, special=True)

    def _spelling(self, token: int) -> str:
        return self._bytes(token).decode("utf-8", "backslashreplace")

    @abstractmethod
    def _task(self, fields: Any, body_bytes: int) -> Task: ...

    @abstractmethod
    def _content(self, part: Chunk | Reply) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: list[Logprob]) -> Json: ...


class ChatAdapter(_CompletionAdapter):
    SCHEMA, PROMPT_FIELD, ID_PREFIX = ChatBody, "messages", "chatcmpl"
    OBJECT, EVENT_OBJECT = "chat.completion", "chat.completion.chunk"
    _begun = False

    def _task(self, fields: ChatBody, body_bytes: int) -> Task:
        if fields.top_logprobs and not fields.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        options = self._options(fields, None, fields.top_logprobs if fields.logprobs else None)
        for index, message in enumerate(fields.messages):
            where, role = f"messages[{index}]", message.get("role")
            calls = message.get("tool_calls") or message.get("function_call")
            if calls or role in ("tool", "function"):
                raise unsupported(where, f"the use of tools in {where}")
            if role not in _ROLES:  # a template may drop such a message in silence
                raise ApiError(400, f"the role of {where} must be one of {_ROLES}", param=where)

        tokenizer, policy = self.model.tokenizer, self.settings.literal_messages
        switches = {"enable_thinking", "reasoning_effort", "verbosity"}
        template = fields.model_dump(include=switches, exclude_none=True)
        template |= fields.chat_template_kwargs
        for name, value in template.items():  # one at a time, to name the field at fault
            try:
                tokenizer.chat_template.variables([{"role": "user", "content": ""}], {name: value})
            except ValueError as error:
                field = "chat_template_kwargs" if name in fields.chat_template_kwargs else name
                raise refusal(error, field) from None
        verbose = fields.verbosity not in (None, "medium")
        if verbose and "verbosity" not in tokenizer.chat_template.options:
            raise unsupported("verbosity", "with this model, verbosity other than medium")
        render = partial(tokenizer.chat_template.render, fields.messages, **template)
        self.refuse_overlong(body_bytes, render)
        asked = fields.literal_messages
        literal = policy or (policy is None if asked is None else asked)
        prompt = tokenizer.encode_chat(fields.messages, literal_messages=literal, **template)
        return Task(prompt, options, continuation=False)

    def _content(self, part: Chunk | Reply) -> Json:
        message = {} if self._begun else {"role": "assistant", "content": "", "refusal": None}
        self._begun = True
        texts = {"reasoning_content": part.reasoning, "content": part.content}
        message |= {key: text for key, text in texts.items() if text}
        return {"delta" if self.stream else "message": message}

    def _logprobs(self, entries: list[Logprob]) -> Json:
        def describe(token: int, logprob: float) -> Json:
            text, data = self._spelling(token), list(self._bytes(token))
            return {"token": text, "logprob": _finite(logprob), "bytes": data}

        def entry_json(entry: Logprob) -> Json:
            top = [describe(*other) for other in entry.alternatives]
            return describe(entry.token, entry.logprob) | {"top_logprobs": top}

        return {"content": [partial(entry_json, entry) for entry in entries], "refusal": None}


class TextAdapter(_CompletionAdapter):
    SCHEMA, PROMPT_FIELD, ID_PREFIX = TextBody, "prompt", "cmpl"
    OBJECT = EVENT_OBJECT = "text_completion"
    _characters = 0  # in the text of the tokens so far

    def _task(self, fields: TextBody, body_bytes: int) -> Task:
        options = self._options(fields, 16, fields.logprobs)  # OpenAI's default limit
        prompt = fields.prompt
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
            if len(prompt) > 1:
                raise unsupported("prompt", "a list of prompts")
            prompt = prompt[0]
        if isinstance(prompt, str):
            self.refuse_overlong(body_bytes, lambda: prompt)
        return Task.of_prompt(self.model.runtime, prompt, options)

    def _content(self, part: Chunk | Reply) -> Json:
        return {"text": part.text}

    def _logprobs(self, entries: list[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._characters)
            data = self.model.tokenizer.token_bytes(entry.token)
            self._characters += sum(not 0x80 <= byte < 0xC0 for byte in data)  # UTF-8 lead bytes
        return {
            "tokens": [self._spelling(entry.token) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [partial(self._top_logprobs, entry) for entry in entries],
            "text_offset": offsets,
        }

    def _top_logprobs(self, entry: Logprob) -> Json:
        """The alternatives and the sampled token, by spelling, or by id where that is taken."""
        top, owners = {}, {self._spelling(entry.token): entry.token}
        for token, logprob in (*entry.alternatives, (entry.token, entry.logprob)):
            owner = owners.setdefault(key := self._spelling(token), token)
            top[key if owner == token else f"token_id:{token}"] = _finite(logprob)
        return top


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else -9999.0  # OpenAI's minus infinity


def _counts(prompt: int, reply: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": reply, "total_tokens": prompt + reply}


def _usage(stats: Stats) -> Json:
    return _counts(stats.prompt_tokens, stats.generated_tokens) | {
        "prompt_tokens_details": {"cached_tokens": stats.reused_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": stats.reasoning_tokens,
            "accepted_prediction_tokens": sum(stats.accepted),
            "rejected_prediction_tokens": sum(stats.drafted) - sum(stats.accepted),
        },
    }
