"""What a protocol implements. Nothing here or in an adapter knows of HTTP connections."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from draftline.model import Model
from draftline.reply import Chunk, Reply
from draftline.server.errors import ApiError, refusal
from draftline.server.schema import Json
from draftline.server.settings import Settings
from draftline.server.tasks import TaskMaker
from draftline.task import Task


class Adapter(ABC):
    """Translates one request: its body into `Task`s, and their replies into the route's format."""

    PROMPT_FIELD: ClassVar[str]  # the `param` of an error in encoding the prompt
    ID_PREFIX: ClassVar[str] = ""
    ONLY_TOKENIZES: ClassVar[bool] = False  # whether its prompt may be over the context

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings = model, settings
        self.maker = TaskMaker(model, settings, self.ONLY_TOKENIZES)
        self.id, self.created = self.ID_PREFIX + secrets.token_hex(16), int(time.time())
        self.tasks: list[Task] = []

    def parse(self, body: Json) -> list[Task]:
        """Validates and tokenizes, in a thread. A route that generates nothing has no tasks."""
        try:
            self.tasks = self._parse(body)
        except Exception as error:
            raise refusal(error, self.PROMPT_FIELD) from None
        return self.tasks

    @abstractmethod
    def _parse(self, body: Json) -> list[Task]: ...

    @abstractmethod
    def response(self, replies: Sequence[Reply]) -> str:
        """The JSON of a response that is not streamed, from each task's reply. Runs in a thread."""

    @staticmethod
    def error_body(error: ApiError) -> Json:
        return error.body()


class StreamingAdapter(Adapter):
    """Its methods return server-sent events, or an empty string."""

    stream = False  # whether the client asked for them; `parse` sets it

    def first_events(self) -> str:
        return ""

    @abstractmethod
    def events(self, index: int, chunk: Chunk) -> str:
        """For a chunk of the task with that index. The last chunk of the last task ends them."""

    @abstractmethod
    def error_events(self, error: ApiError) -> str:
        """Ends the stream early."""

    def keep_alive(self) -> str:
        """Sent during a long prefill, since clients give up on a silent stream."""
        return ": keep-alive\n\n"

    def streams_refusal(self, error: ApiError) -> bool:
        """Whether clients expect this error within a stream, though nothing has been sent."""
        return False


def named_event(kind: str, **fields: object) -> str:
    return f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n"
