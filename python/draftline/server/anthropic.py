"""The adapters of Anthropic's /v1/messages and /v1/messages/count_tokens."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Literal

from pydantic import Field

from draftline.reply import Reply
from draftline.server.adapter import named_event
from draftline.server.blocks import (
    OMITTED,
    Block,
    BlockAdapter,
    Conversation,
    blocks_of,
    declaration,
)
from draftline.server.errors import CONTEXT_EXCEEDED, ApiError, unsupported
from draftline.server.schema import (
    ChatBody,
    ChatSwitches,
    Json,
    ResponseFormat,
    Schema,
    Stops,
    text_parts,
    validate,
)
from draftline.task import Task

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
# On this code Anthropic's client sends the whole conversation, and not just its newest turn.
_NO_THREADS = "thread_unsupported_request"
_SIGNATURE = "unsigned"  # clients drop thinking that has none
# Claude Code's first system block may change with each request, which would break the prefix.
_BILLING = "x-anthropic-billing-header:"
# Its user id names the session too, and one user's sessions should share their system prompt.
_SESSION = re.compile(r'"session_id": ?"[^"]*"|_session_[\w-]+$')


class Part(Schema):
    type: str
    text: str = ""
    tool_name: str = ""


class ContentBlock(Part):
    thinking: str = ""
    id: str = ""  # this and the next two are a tool_use's
    name: str = ""
    input: Json = Field({})
    tool_use_id: str = ""  # this and the next two are a tool_result's
    content: Annotated[list[Part], text_parts("text")] = Field([])
    is_error: bool = False


class Message(Schema):
    role: Literal["user", "assistant", "system"]
    content: Annotated[list[ContentBlock], text_parts("text")] = Field(fail_fast=True)


class Tool(Schema):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Json = Field({})
    strict: bool = False


class ToolChoice(Schema):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def translated(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class Thinking(Schema):
    type: str = "disabled"


class OutputConfig(Schema):
    effort: str | None = None
    format: ResponseFormat = ResponseFormat()


class Metadata(Schema):
    user_id: str = ""


class MessagesBody(ChatSwitches):
    messages: list[Message] = Field(min_length=1, fail_fast=True)
    system: Annotated[list[Part], text_parts("text")] = Field([])
    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = Field([])
    tools: list[Tool] = Field([])
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: ResponseFormat | None = None  # the beta's name for output_config.format
    metadata: Metadata = Metadata()


class MessagesAdapter(BlockAdapter):
    PROMPT_FIELD, ID_PREFIX = "messages", "msg_"

    def _parse(self, body: Json) -> list[Task]:
        if body.get("thread"):
            message = "thread is not supported, since the server stores no conversations"
            raise ApiError(400, message, code=_NO_THREADS)
        fields = validate(MessagesBody, body)
        self.stream, self._max_tokens = fields.stream, fields.max_tokens
        think = fields.enable_thinking
        if think is None:  # agents ask every model to think, so that is no error where it can't
            think = fields.thinking.type != "disabled" and self.settings.think
            think = think and self.maker.can_think()
        tools = [
            declaration(tool.name, tool.description, tool.input_schema, tool.strict)
            for tool in fields.tools
            if tool.type == "custom"  # the others run on Anthropic's servers, or have no schema
        ]
        request = ChatBody.translated(
            fields,
            messages=_messages(fields),
            max_tokens=fields.max_tokens,
            stop=fields.stop_sequences,
            tools=tools,
            tool_choice=fields.tool_choice.translated(),
            parallel_tool_calls=not fields.tool_choice.disable_parallel_tool_use,
            response_format=fields.output_format or fields.output_config.format,
            enable_thinking=think,
            reasoning_effort=fields.output_config.effort if think else None,
            user=_SESSION.sub("", fields.metadata.user_id) or fields.user,
        )
        return self.maker.chat(request)

    def response(self, replies: Sequence[Reply]) -> str:
        (reply,) = replies
        content = [_content(block) for block in blocks_of(reply)]
        return json.dumps(self._message(content, _usage(reply)) | self._stop(reply))

    @staticmethod
    def error_body(error: ApiError) -> Json:
        kind = "invalid_request_error" if error.status < 500 else "api_error"
        # Claude Code compacts its history when it reads these words.
        message = f"prompt is too long: {error}" if error.code == CONTEXT_EXCEEDED else str(error)
        fields: Json = {"type": _ERROR_TYPES.get(error.status, kind), "message": message}
        if error.code == _NO_THREADS:
            fields["details"] = {"error_code": error.code}
        return {"type": "error", "error": fields}

    def first_events(self) -> str:
        usage = {"input_tokens": len(self.tasks[0].prompt), "output_tokens": 0}
        return named_event("message_start", message=self._message([], usage))

    def error_events(self, error: ApiError) -> str:
        return named_event("error", **self.error_body(error))

    def keep_alive(self) -> str:
        return named_event("ping")

    def _opened(self, index: int, block: Block) -> str:
        return named_event("content_block_start", index=index, content_block=_content(block))

    def _grown(self, index: int, block: Block, piece: str) -> str:
        kind, key = _DELTAS[block.kind]
        return named_event("content_block_delta", index=index, delta={"type": kind, key: piece})

    def _closed(self, index: int, block: Block, whole: bool) -> str:
        delta = {"type": "signature_delta", "signature": _SIGNATURE}
        signed = named_event("content_block_delta", index=index, delta=delta)
        stop = named_event("content_block_stop", index=index)
        return signed + stop if block.kind == "thinking" else stop

    def _ended(self, reply: Reply) -> str:
        delta = named_event("message_delta", delta=self._stop(reply), usage=_usage(reply))
        return delta + named_event("message_stop")

    def _message(self, content: list[Json], usage: Json) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.settings.name}
        return head | {
            "content": content,
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }

    def _stop(self, reply: Reply) -> Json:
        if reply.finish_reason == "length":
            asked = len(reply.tokens) == self._max_tokens
            reason = "max_tokens" if asked else "model_context_window_exceeded"
        elif reply.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if reply.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": reply.stop_string}


class CountTokensAdapter(MessagesAdapter):
    ONLY_TOKENIZES = True

    def _parse(self, body: Json) -> list[Task]:
        (task,) = super()._parse(body | {"stream": False})
        self._count = len(task.prompt)
        return []

    def response(self, replies: Sequence[Reply]) -> str:
        return json.dumps({"input_tokens": self._count})


def _messages(fields: MessagesBody) -> list[Json]:
    chat = Conversation()
    for part in fields.system:
        if part.text and not part.text.startswith(_BILLING):
            chat.add("system", part.text)
    for index, message in enumerate(fields.messages):
        for block in message.content:
            if block.type == "text":
                chat.add(message.role, block.text)
            elif block.type in ("thinking", "redacted_thinking"):
                chat.add_thinking(block.thinking)
            elif block.type == "tool_use":
                chat.add_call(block.id, block.name, block.input)
            elif block.type == "tool_result":
                text = "\n".join(map(_result_text, block.content))
                chat.add_result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
            else:
                where = f"messages[{index}]"
                raise unsupported(where, f"content of type {block.type}, in {where},")
    if fields.messages[-1].role == "assistant":
        raise unsupported("messages", "a last message from the assistant, to be continued,")
    return chat.messages


def _result_text(part: Part) -> str:
    if part.type == "tool_reference":
        return f"The tool {part.tool_name} is available."
    return part.text if part.type == "text" else OMITTED.format(part.type)


def _content(block: Block) -> Json:
    if block.kind == "call":
        arguments = json.loads(block.text or "{}")
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}
    if block.kind == "thinking":
        return {"type": "thinking", "thinking": block.text, "signature": block.text and _SIGNATURE}
    return {"type": "text", "text": block.text}


def _usage(reply: Reply) -> Json:
    stats = reply.stats
    return {
        "input_tokens": stats.prompt_tokens - stats.reused_tokens,
        "cache_read_input_tokens": stats.reused_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": stats.generated_tokens,
        "output_tokens_details": {"thinking_tokens": stats.reasoning_tokens},
    }
