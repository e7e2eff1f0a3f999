"""What Responses and Messages share: both see a chat as a run of thinking, text and tool calls."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from draftline.reply import Chunk, Reply
from draftline.server.adapter import StreamingAdapter
from draftline.server.schema import Json

# Agents resend their history, so refusing a tool's image would end the conversation for good.
OMITTED = "[{} omitted: this model reads only text]"


class Conversation:
    """Gathers blocks into the messages of chat completions."""

    def __init__(self) -> None:
        self.messages: list[Json] = []

    def add(self, role: str, text: str, key: str = "content") -> None:
        """Instructions in mid-chat become user text: moved up, they would break the prefix."""
        if role in ("system", "developer"):
            opening = all(message["role"] == "system" for message in self.messages)
            role = "system" if opening else "user"
        turn = self._turn(role)
        turn[key] = "\n\n".join(filter(None, (turn.get(key), text)))

    def add_thinking(self, text: str) -> None:
        if text:
            self.add("assistant", text, "reasoning_content")

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        self._turn("assistant").setdefault("tool_calls", []).append(call)

    def add_result(self, id: str, text: str) -> None:
        self.messages.append({"role": "tool", "tool_call_id": id, "content": text})

    def _turn(self, role: str) -> Json:
        if not self.messages or self.messages[-1]["role"] != role:
            self.messages.append({"role": role, "content": ""})
        return self.messages[-1]


def declaration(name: str, description: str, parameters: Json, strict: bool) -> Json:
    """A tool of chat completions. Templates print it whole, so `strict` is there only if true."""
    function: Json = {"name": name, "description": description}
    function |= {key: v for key, v in (("parameters", parameters), ("strict", strict)) if v}
    return {"type": "function", "function": function}


@dataclass
class Block:
    kind: Literal["thinking", "text", "call"]
    pieces: list[str] = field(default_factory=list)  # of a call, its arguments as JSON
    call_id: str = ""
    name: str = ""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockAdapter(StreamingAdapter):
    """Streams one reply as blocks, each of which opens, grows and closes before the next."""

    _blocks: tuple[Block, ...] = ()

    def events(self, index: int, chunk: Chunk) -> str:
        news = [
            Block("call", [delta.arguments], delta.id or "", delta.name or "")
            for delta in chunk.tool_call_deltas
        ]
        events = []
        for new in _text_blocks(chunk) + news:
            piece = new.pieces.pop()
            if not self._blocks or new.call_id or new.kind != self._blocks[-1].kind:
                events.append(self._close_last(whole=True))
                events.append(self._opened(len(self._blocks), new))
                self._blocks += (new,)
            if piece:
                self._blocks[-1].pieces.append(piece)
                events.append(self._grown(len(self._blocks) - 1, self._blocks[-1], piece))
        if reply := chunk.reply:
            events.append(self._close_last(whole=reply.finish_reason != "length"))
            events.append(self._ended(reply))
        return "".join(events)

    def _close_last(self, whole: bool) -> str:
        return self._closed(len(self._blocks) - 1, self._blocks[-1], whole) if self._blocks else ""

    @abstractmethod
    def _opened(self, index: int, block: Block) -> str: ...

    @abstractmethod
    def _grown(self, index: int, block: Block, piece: str) -> str: ...

    @abstractmethod
    def _closed(self, index: int, block: Block, whole: bool) -> str: ...

    @abstractmethod
    def _ended(self, reply: Reply) -> str: ...


def blocks_of(reply: Reply) -> list[Block]:
    calls = [Block("call", [call.arguments_json], call.id, call.name) for call in reply.tool_calls]
    return _text_blocks(reply) + calls


def _text_blocks(part: Chunk | Reply) -> list[Block]:
    blocks = Block("thinking", [part.reasoning]), Block("text", [part.content])
    return [block for block in blocks if block.text]
