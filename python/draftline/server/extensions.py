"""The adapters of routes from llama.cpp and vLLM: /infill, /tokenize and /detokenize."""

import json
from collections.abc import Sequence

from pydantic import AliasChoices, Field

from draftline.reply import Chunk, Reply
from draftline.server.adapter import Adapter, StreamingAdapter
from draftline.server.errors import ApiError, unsupported
from draftline.server.infill import File
from draftline.server.schema import Body, ChatBody, Json, Schema, validate
from draftline.server.tasks import MAX_TOKENIZED
from draftline.task import Task


class InfillBody(Body):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: list[File] = Field([], fail_fast=True)
    prompt: str = ""  # the start of the cursor's line, which follows the prefix


class InfillAdapter(StreamingAdapter):
    PROMPT_FIELD = "input_prefix"

    def _parse(self, body: Json) -> list[Task]:
        fields = validate(InfillBody, body)
        if fields.n > 1:
            raise unsupported("n", "on this route, n above 1")
        self.stream, prefix = fields.stream, fields.input_prefix + fields.prompt
        prompt = self.maker.infill(prefix, fields.input_suffix, fields.input_extra)
        return self.maker.text(fields, [prompt], None)

    def response(self, replies: Sequence[Reply]) -> str:
        (reply,) = replies
        return json.dumps({"content": reply.text} | self._summary(reply))

    def events(self, index: int, chunk: Chunk) -> str:
        rest = self._summary(chunk.reply) if chunk.reply else {"stop": False}
        return f"data: {json.dumps({'content': chunk.text} | rest)}\n\n"

    def error_events(self, error: ApiError) -> str:
        return f"data: {json.dumps(error.body())}\n\n"

    def _summary(self, reply: Reply) -> Json:
        stats, ending = reply.stats, "word" if reply.stop_string else "eos"
        timings = {
            "cache_n": stats.reused_tokens,
            "prompt_n": stats.prompt_tokens - stats.reused_tokens,
            "prompt_ms": 1000 * stats.prefill_seconds,
            "predicted_n": stats.generated_tokens,
            "predicted_ms": 1000 * stats.decode_seconds,
            "predicted_per_second": stats.tokens_per_second,
        }
        return {
            "model": self.settings.name,
            "stop": True,
            "stop_type": "limit" if reply.finish_reason == "length" else ending,
            "stopping_word": reply.stop_string or "",
            "tokens_evaluated": stats.prompt_tokens,
            "tokens_predicted": stats.generated_tokens,
            "timings": timings,
        }


class TokenizeBody(Schema):
    """vLLM's `prompt` gets BOS by default, and llama.cpp's `content` does not."""

    text: str = Field(validation_alias=AliasChoices("prompt", "content"), max_length=MAX_TOKENIZED)
    add_special: bool | None = Field(
        None, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )
    parse_special: bool = True


class TokenizeAdapter(Adapter):
    PROMPT_FIELD, ONLY_TOKENIZES = "prompt", True

    def _parse(self, body: Json) -> list[Task]:
        if "messages" in body:
            self._ids = self.maker.chat(validate(ChatBody, body))[0].prompt
            return []
        fields = validate(TokenizeBody, body)
        bos = "prompt" in body if fields.add_special is None else fields.add_special
        self._ids = self.model.tokenizer.encode(fields.text, bos, fields.parse_special)
        return []

    def response(self, replies: Sequence[Reply]) -> str:
        counts = {"count": len(self._ids), "max_model_len": self.settings.context}
        return json.dumps({"tokens": self._ids} | counts)


class DetokenizeBody(Schema):
    tokens: list[int] = Field(fail_fast=True, max_length=MAX_TOKENIZED // 4)


class DetokenizeAdapter(Adapter):
    PROMPT_FIELD = "tokens"

    def _parse(self, body: Json) -> list[Task]:
        self._text = self.model.tokenizer.decode(
            validate(DetokenizeBody, body).tokens, special=True
        )
        return []

    def response(self, replies: Sequence[Reply]) -> str:
        return json.dumps({"prompt": self._text, "content": self._text})  # vLLM's, llama.cpp's
