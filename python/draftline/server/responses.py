"""From replies and their chunks to OpenAI's JSON."""

import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

from draftline.reply import Chunk, Logprob, Reply, Text
from draftline.server.reasoning import ReasoningSplitter
from draftline.server.requests import Completion
from draftline.text.tokenizer import Tokenizer

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # OpenAI's log-probability for minus infinity, which JSON lacks


class Writer(ABC):
    """Writes one response, either whole or as events."""

    _ID_PREFIX: str
    _OBJECT: str
    _EVENT_OBJECT: str

    def __init__(self, completion: Completion, tokenizer: Tokenizer, name: str) -> None:
        self._completion = completion
        self._tokenizer = tokenizer
        self._head = {
            "id": f"{self._ID_PREFIX}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }

    def whole(self, reply: Reply) -> Json:
        text = Text(reply.text, reply.reasoning, reply.content)
        choice = self._choice(Chunk(reply.tokens, text, reply, logprobs=reply.logprobs))
        return self._head | {"object": self._OBJECT, "choices": [choice], "usage": _usage(reply)}

    def events(self, chunk: Chunk) -> Iterator[Json]:
        head = self._head | {"object": self._EVENT_OBJECT}
        yield head | {"choices": [self._choice(chunk)]}
        if chunk.reply and self._completion.stream_usage:
            yield head | {"choices": [], "usage": _usage(chunk.reply)}

    def _choice(self, chunk: Chunk) -> Json:
        return {
            "index": 0,
            **self._content(chunk),
            "logprobs": None if chunk.logprobs is None else self._logprobs(chunk.logprobs),
            "finish_reason": chunk.reply and chunk.reply.finish_reason,
        }

    def _spelling(self, token: int) -> str:
        return self._tokenizer.token_bytes(token, special=True).decode("utf-8", "backslashreplace")

    @abstractmethod
    def _content(self, chunk: Chunk) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: list[Logprob]) -> Json: ...


class ChatWriter(Writer):
    _ID_PREFIX = "chatcmpl"
    _OBJECT = "chat.completion"
    _EVENT_OBJECT = "chat.completion.chunk"

    def __init__(self, completion: Completion, tokenizer: Tokenizer, name: str) -> None:
        super().__init__(completion, tokenizer, name)
        self._splitter = ReasoningSplitter(completion.thinking, tokenizer.thought_marks)
        self._begun = False

    def _content(self, chunk: Chunk) -> Json:
        thought, answer = self._splitter.push(chunk.text, final=chunk.reply is not None)
        message = {} if self._begun else {"role": "assistant", "content": ""}
        self._begun = True
        if thought:
            message["reasoning_content"] = thought
        if answer:
            message["content"] = answer
        return {"delta" if self._completion.stream else "message": message}

    def _logprobs(self, entries: list[Logprob]) -> Json:
        def describe(token: int, logprob: float) -> Json:
            return {
                "token": self._spelling(token),
                "logprob": _finite(logprob),
                "bytes": list(self._tokenizer.token_bytes(token, special=True)),
            }

        return {
            "content": [
                describe(entry.token, entry.logprob)
                | {"top_logprobs": [describe(*other) for other in entry.alternatives]}
                for entry in entries
            ]
        }


class TextWriter(Writer):
    _ID_PREFIX = "cmpl"
    _OBJECT = _EVENT_OBJECT = "text_completion"

    def __init__(self, completion: Completion, tokenizer: Tokenizer, name: str) -> None:
        super().__init__(completion, tokenizer, name)
        self._characters = 0  # that the reply's tokens have begun so far

    def _content(self, chunk: Chunk) -> Json:
        return {"text": chunk.text}

    def _logprobs(self, entries: list[Logprob]) -> Json:
        offsets = []
        for entry in entries:
            offsets.append(self._characters)
            data = self._tokenizer.token_bytes(entry.token)
            self._characters += sum(not 0x80 <= byte < 0xC0 for byte in data)
        return {
            "tokens": [self._spelling(entry.token) for entry in entries],
            "token_logprobs": [_finite(entry.logprob) for entry in entries],
            "top_logprobs": [
                {self._spelling(token): _finite(value) for token, value in entry.alternatives}
                for entry in entries
            ],
            "text_offset": offsets,
        }


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


def _usage(reply: Reply) -> Json:
    stats = reply.stats
    return {
        "prompt_tokens": stats.prompt_tokens,
        "completion_tokens": stats.generated_tokens,
        "total_tokens": stats.prompt_tokens + stats.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": stats.reused_tokens},
        "completion_tokens_details": {
            "accepted_prediction_tokens": sum(stats.accepted),
            "rejected_prediction_tokens": sum(stats.drafted) - sum(stats.accepted),
        },
    }
