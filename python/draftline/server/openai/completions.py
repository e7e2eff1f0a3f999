"""The adapters of /v1/chat/completions and /v1/completions."""

import json
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from draftline.model import Model
from draftline.reply import Chunk, Reply, Stats
from draftline.server.adapter import StreamingAdapter
from draftline.server.errors import ApiError, unsupported
from draftline.server.openai.logprobs import LogprobWriter
from draftline.server.schema import Body, ChatBody, Json, TextBody, validate_all
from draftline.server.settings import Settings
from draftline.task import Task

_DONE = "data: [DONE]\n\n"


class _CompletionAdapter(StreamingAdapter):
    """What the two routes share: the response's envelope, token ids and usage."""

    OBJECT: ClassVar[str]
    EVENT_OBJECT: ClassVar[str]
    _fields: Body

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self._logprobs = LogprobWriter(model.tokenizer)
        self._begun: set[int] = set()  # the choices that have had an event
        self._finished: dict[int, Stats] = {}
        self._generated = 0  # tokens in the events so far

    def response(self, replies: Sequence[Reply]) -> str:
        self._finished = {index: reply.stats for index, reply in enumerate(replies)}
        choices = [self._choice(index, reply, reply) for index, reply in enumerate(replies)]
        return self._json(choices, **self._opening(), usage=self._usage())

    def events(self, index: int, chunk: Chunk) -> str:
        return self._events(index, chunk, chunk.reply)

    def error_events(self, error: ApiError) -> str:
        return f"data: {json.dumps(error.body())}\n\n{_DONE}"

    def _events(self, index: int, part: Chunk | Reply, reply: Reply | None) -> str:
        self._generated += len(part.tokens)
        options, more = self._fields.stream_options, {} if self._begun else self._opening()
        if options.include_usage:
            more["usage"] = (
                self._counts(self._generated) if options.continuous_usage_stats else None
            )
        events = f"data: {self._json([self._choice(index, part, reply)], **more)}\n\n"
        if reply:
            self._finished[index] = reply.stats
        if len(self._finished) < len(self.tasks):
            return events
        if options.include_usage:
            events += f"data: {self._json([], usage=self._usage())}\n\n"
        return events + _DONE

    def _json(self, choices: list[Json], **more: object) -> str:
        body = {
            "id": self.id,
            "object": self.EVENT_OBJECT if self.stream else self.OBJECT,
            "created": self.created,
            "model": self.settings.name,
            "system_fingerprint": self.model.fingerprint,
            "choices": choices,
        }
        return json.dumps(body | more, default=lambda make: make())  # see LogprobWriter

    def _choice(self, index: int, part: Chunk | Reply, reply: Reply | None) -> Json:
        choice = {"index": index, **self._content(index, part, first=index not in self._begun)}
        self._begun.add(index)
        if self._fields.return_token_ids:
            choice["token_ids"] = part.tokens
        if reply and self._fields.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._logprobs.by_id(reply.prompt_logprobs or [])
        return choice | {"finish_reason": reply and reply.finish_reason}

    def _counts(self, generated: int) -> Json:
        prompt = sum(len(task.prompt) for task in self.tasks[:: self._fields.n])
        counts = {"prompt_tokens": prompt, "completion_tokens": generated}
        return counts | {"total_tokens": prompt + generated}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        stats, n = [self._finished[index] for index in range(len(self.tasks))], self._fields.n
        reused = [each.reused_tokens for each in stats]
        accepted = sum(sum(each.accepted) for each in stats)
        return self._counts(sum(each.generated_tokens for each in stats)) | {
            "prompt_tokens_details": {
                "cached_tokens": sum(min(reused[i : i + n]) for i in range(0, len(stats), n))
            },
            "completion_tokens_details": {
                "reasoning_tokens": sum(each.reasoning_tokens for each in stats),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(sum(each.drafted) for each in stats) - accepted,
            },
        }

    def _opening(self) -> Json:
        """Fields of the response, or of the stream's first event."""
        return {}

    @abstractmethod
    def _content(self, index: int, part: Chunk | Reply, first: bool) -> Json: ...


class ChatAdapter(_CompletionAdapter):
    PROMPT_FIELD, ID_PREFIX = "messages", "chatcmpl-"
    OBJECT, EVENT_OBJECT = "chat.completion", "chat.completion.chunk"

    def _parse(self, body: Json) -> list[Task]:
        fields = self._fields = validate_all(ChatBody, body)
        if fields.top_logprobs and not fields.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        self.stream = fields.stream
        return self.maker.chat(fields)

    def _opening(self) -> Json:
        return {"prompt_token_ids": self.tasks[0].prompt} if self._fields.return_token_ids else {}

    def _content(self, index: int, part: Chunk | Reply, first: bool) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None} if first else {}
        texts = {"reasoning_content": part.reasoning, "content": part.content}
        message |= {key: text for key, text in texts.items() if text}
        if isinstance(part, Chunk) and part.tool_call_deltas:
            message["tool_calls"] = _call_deltas(part)
        elif isinstance(part, Reply) and part.tool_calls:
            message |= {"content": part.content or None, "tool_calls": part.message["tool_calls"]}
        logprobs = None if part.logprobs is None else self._logprobs.chat(part.logprobs)
        return {"delta" if self.stream else "message": message, "logprobs": logprobs}


class TextAdapter(_CompletionAdapter):
    PROMPT_FIELD, ID_PREFIX = "prompt", "cmpl-"
    OBJECT = EVENT_OBJECT = "text_completion"
    _fields: TextBody

    def _parse(self, body: Json) -> list[Task]:
        fields = self._fields = validate_all(TextBody, body)
        self.stream, prompts = fields.stream, fields.prompt
        if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
            prompts = [prompts]
        if fields.suffix:
            if fields.echo or not all(isinstance(prompt, str) for prompt in prompts):
                raise unsupported("suffix", "suffix with echo or with token ids")
            self.maker.refuse_too_many(len(prompts))
            prompts = [self.maker.infill(prompt, fields.suffix) for prompt in prompts]
        self._prompts = prompts
        self._characters: dict[int, int] = {}  # in the text of each choice's tokens so far
        self._scores_prompt = fields.echo and fields.logprobs is not None
        more = {"prompt_logprobs": fields.logprobs} if self._scores_prompt else {}
        return self.maker.text(fields, prompts, 16, logprobs=fields.logprobs, **more)

    def events(self, index: int, chunk: Chunk) -> str:
        if not self._scores_prompt:
            return super().events(index, chunk)
        # The prompt's log-probabilities go first, and only the reply has them.
        return self._events(index, chunk.reply, chunk.reply) if chunk.reply else ""

    def _content(self, index: int, part: Chunk | Reply, first: bool) -> Json:
        ids, echo = self.tasks[index].prompt, ""
        if first and self._fields.echo:
            given = self._prompts[index // self._fields.n]
            echo = (
                given if isinstance(given, str) else self.model.tokenizer.decode(ids, special=True)
            )
        content: Json = {"text": echo + part.text, "logprobs": None}
        if first and self._fields.return_token_ids:
            content["prompt_token_ids"] = ids
        if part.logprobs is not None:
            start = self._characters.get(index, len(echo))
            logprobs, self._characters[index] = self._logprobs.text(part.logprobs, start)
            if self._scores_prompt and isinstance(part, Reply):
                before = self._logprobs.echoed(ids[0], part.prompt_logprobs or [], len(echo))
                logprobs = {key: before[key] + logprobs[key] for key in logprobs}
            content["logprobs"] = logprobs
        return content


def _call_deltas(chunk: Chunk) -> list[Json]:
    """One entry for each call, since some clients read only the first entry with an index."""
    calls: dict[int, Json] = {}
    for delta in chunk.tool_call_deltas:
        call = calls.setdefault(delta.index, {"index": delta.index, "function": {"arguments": ""}})
        call["function"]["arguments"] += delta.arguments
        if delta.id:
            call |= {"id": delta.id, "type": "function"}
            call["function"]["name"] = delta.name
    return list(calls.values())
