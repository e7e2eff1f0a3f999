"""The adapter of /v1/responses. The server stores nothing, so a request holds its whole history."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from draftline.model import Model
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
    text_parts,
    validate,
)
from draftline.server.settings import Settings
from draftline.task import Task

_NOT_IMPLEMENTED = ("previous_response_id", "conversation", "prompt", "background", "top_logprobs")
_ECHOED = ("instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "top_p")
_TEXT_TYPES = ("input_text", "output_text", "text")
# By a block's kind: the prefix of its item's id, and the name of its events.
_ITEMS = {
    "thinking": ("rs", "reasoning_text"),
    "text": ("msg", "output_text"),
    "call": ("fc", "function_call_arguments"),
}
# A custom tool takes free text. The model sees a function with one string.
_FREE_TEXT = {
    "type": "object",
    "properties": {"input": {"type": "string"}},
    "required": ["input"],
    "additionalProperties": False,
}


class Part(Schema):
    type: str
    text: str = ""


Parts = Annotated[list[Part], text_parts("text")]


class Item(Schema):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: Parts = Field([])
    summary: Parts = Field([])  # of reasoning
    call_id: str = ""  # the rest are a call's, or its output's
    name: str = ""
    namespace: str = ""
    arguments: str = "{}"
    input: str = ""
    output: Parts = Field([])


class Tool(Schema):
    type: str
    name: str = ""
    description: str = ""
    parameters: Json = Field({})
    strict: bool = False
    format: Json = Field({})  # of a custom tool
    tools: list["Tool"] = Field([])  # of a namespace


class Text(Schema):
    format: ResponseFormat = ResponseFormat()


class Reasoning(Schema):
    effort: str | None = None


class ResponsesBody(ChatSwitches):
    input: Annotated[
        list[Item], BeforeValidator(lambda v: [{"content": v}] if isinstance(v, str) else v)
    ] = Field(fail_fast=True)
    instructions: str = ""
    max_output_tokens: int | None = Field(None, ge=0)
    tools: list[Tool] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()


class ResponsesAdapter(BlockAdapter):
    PROMPT_FIELD, ID_PREFIX = "input", "resp_"

    def __init__(self, model: Model, settings: Settings) -> None:
        super().__init__(model, settings)
        self._numbers = count()
        self._echo: Json = {}
        self._tools: dict[str, tuple[str, Tool]] = {}  # by flat name, with their namespaces
        self._output: list[Json] = []  # the items that the stream has closed

    def _parse(self, body: Json) -> list[Task]:
        fields = validate(ResponsesBody, body)
        for name in filter(body.get, _NOT_IMPLEMENTED):
            raise unsupported(name, name)
        self.stream = fields.stream
        self._echo = {name: body.get(name) for name in _ECHOED} | {"tools": body.get("tools") or []}
        self._echo |= fields.model_dump(include={"tool_choice", "parallel_tool_calls"})
        for outer in fields.tools:
            namespace, tools = (outer.name, outer.tools) if outer.tools else ("", [outer])
            for tool in tools:
                if tool.type in ("function", "custom"):  # the others run on OpenAI's servers
                    self._tools[_flat_name(namespace, tool.name)] = namespace, tool
        if isinstance(choice := fields.tool_choice, dict) and "name" in choice:
            name = _flat_name(choice.get("namespace"), choice["name"])
            choice = {"type": "function", "function": {"name": name}}
        request = ChatBody.translated(
            fields,
            messages=_messages(fields),
            max_tokens=fields.max_output_tokens,
            tools=[_function(name, tool) for name, (_, tool) in self._tools.items()],
            tool_choice=choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            response_format=fields.text.format,
            reasoning_effort=fields.reasoning.effort,
        )
        return self.maker.chat(request)

    def response(self, replies: Sequence[Reply]) -> str:
        (reply,) = replies
        self._output = [self._item(*each, "completed") for each in enumerate(blocks_of(reply))]
        if self._output and reply.finish_reason == "length" and not reply.tool_calls:
            self._output[-1]["status"] = "incomplete"
        return json.dumps(self._finished(reply))

    def first_events(self) -> str:
        return self._event("created", response=self._response("in_progress")) + self.keep_alive()

    def keep_alive(self) -> str:
        return self._event("in_progress", response=self._response("in_progress"))

    def error_events(self, error: ApiError) -> str:
        details = {"code": error.code or "server_error", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": details})

    def streams_refusal(self, error: ApiError) -> bool:
        return error.code == CONTEXT_EXCEEDED  # which is where Codex looks for it

    def _opened(self, index: int, block: Block) -> str:
        item = self._item(index, block, "in_progress")
        if block.kind == "call":
            return self._event("output_item.added", output_index=index, item=item)
        added = self._event("output_item.added", output_index=index, item=item | {"content": []})
        return added + self._part_event("content_part.added", index, block, part=item["content"][0])

    def _grown(self, index: int, block: Block, piece: str) -> str:
        if self._is_custom(block):  # its text is known only once the JSON around it is whole
            return ""
        return self._part_event(f"{_ITEMS[block.kind][1]}.delta", index, block, delta=piece)

    def _closed(self, index: int, block: Block, whole: bool) -> str:
        item = self._item(index, block, "completed" if whole else "incomplete")
        self._output.append(item)
        done = f"{_ITEMS[block.kind][1]}.done"
        if self._is_custom(block):
            events = self._part_event(
                "custom_tool_call_input.done", index, block, input=item["input"]
            )
        elif block.kind == "call":
            events = self._part_event(done, index, block, name=item["name"], arguments=block.text)
        else:
            events = self._part_event(done, index, block, text=block.text)
            events += self._part_event("content_part.done", index, block, part=item["content"][0])
        return events + self._event("output_item.done", output_index=index, item=item)

    def _ended(self, reply: Reply) -> str:
        response = self._finished(reply)
        return self._event(response["status"], response=response)

    def _event(self, name: str, /, **fields: object) -> str:
        return named_event(f"response.{name}", sequence_number=next(self._numbers), **fields)

    def _part_event(self, name: str, index: int, block: Block, /, **fields: object) -> str:
        if block.kind != "call":
            fields["content_index"] = 0
        if name.startswith("output_text"):
            fields["logprobs"] = []
        return self._event(name, item_id=self._item_id(index, block), output_index=index, **fields)

    def _item_id(self, index: int, block: Block) -> str:
        return f"{_ITEMS[block.kind][0]}_{self.id.removeprefix(self.ID_PREFIX)}{index:02}"

    def _is_custom(self, block: Block) -> bool:
        return block.kind == "call" and self._tools[block.name][1].type == "custom"

    def _item(self, index: int, block: Block, status: str) -> Json:
        item: Json = {"id": self._item_id(index, block), "status": status}
        part: Json = {"type": _ITEMS[block.kind][1], "text": block.text}
        if block.kind == "thinking":
            return item | {"type": "reasoning", "summary": [], "content": [part]}
        if block.kind == "text":
            content: list[Json] = [part | {"annotations": []}]
            return item | {"type": "message", "role": "assistant", "content": content}
        namespace, tool = self._tools[block.name]
        item |= {"call_id": block.call_id, "name": tool.name}
        item |= {"namespace": namespace} if namespace else {}
        if tool.type == "function":
            return item | {"type": "function_call", "arguments": block.text}
        item |= {"type": "custom_tool_call", "input": ""}
        with suppress(ValueError, KeyError):  # the call has just begun, or was cut off
            item["input"] = json.loads(block.text)["input"]
        return item

    def _response(self, status: str) -> Json:
        head = {"id": self.id, "object": "response", "created_at": self.created, "status": status}
        head |= {"model": self.settings.name, "output": self._output, "store": False}
        return head | self._echo | {"error": None, "incomplete_details": None, "usage": None}

    def _finished(self, reply: Reply) -> Json:
        stats, cut_off = reply.stats, reply.finish_reason == "length"
        return self._response("incomplete" if cut_off else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if cut_off else None,
            "usage": {
                "input_tokens": stats.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": stats.reused_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": stats.generated_tokens,
                "output_tokens_details": {"reasoning_tokens": stats.reasoning_tokens},
                "total_tokens": stats.prompt_tokens + stats.generated_tokens,
            },
        }


def _messages(fields: ResponsesBody) -> list[Json]:
    chat = Conversation()
    if fields.instructions:
        chat.add("system", fields.instructions)
    for index, item in enumerate(fields.input):
        where = f"input[{index}]"
        if item.type == "message":
            for kind in (part.type for part in item.content if part.type not in _TEXT_TYPES):
                raise unsupported(where, f"content of type {kind}, in {where},")
            chat.add(item.role, _text(item.content))
        elif item.type == "reasoning":
            chat.add_thinking("\n".join(part.text for part in item.content or item.summary))
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            chat.add_call(item.call_id, _flat_name(item.namespace, item.name), arguments)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            chat.add_result(item.call_id, _text(item.output))
        else:
            raise unsupported(where, f"an item of type {item.type}, in {where},")
    return chat.messages


def _text(parts: list[Part]) -> str:
    return "\n".join(p.text if p.type in _TEXT_TYPES else OMITTED.format(p.type) for p in parts)


def _flat_name(namespace: str | None, name: str) -> str:
    return f"{namespace}__{name}" if namespace else name


def _function(name: str, tool: Tool) -> Json:
    description, parameters = tool.description, tool.parameters
    if tool.type == "custom":
        parameters = _FREE_TEXT
        if grammar := tool.format.get("definition"):
            description += f"\n\nThe input follows this grammar:\n{grammar}"
    return declaration(name, description, parameters, tool.strict)
