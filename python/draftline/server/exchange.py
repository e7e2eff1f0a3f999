"""Carries one generating request over ASGI. Only its `Adapter` knows the route's protocol."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import ClassVar

import anyio
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from draftline.errors import ContextError
from draftline.model import Model
from draftline.reply import Chunk, Reply
from draftline.server.errors import ApiError, failure, refusal, shutting_down
from draftline.server.settings import Settings
from draftline.server.worker import Worker
from draftline.task import Task

# How long a client may take to send its body, or to take more of its response. Without a deadline,
# a stalled client would keep its slot for ever.
CLIENT_TIMEOUT_SECONDS = 60.0

_BYTES_PER_TOKEN = 8  # twice what ordinary text has, so that few prompts are tokenized twice
_PIECE, _CUT_TOKENS = 16384, 64  # characters counted at once, and an allowance for each cut
_START = "http.response.start"
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Adapter(ABC):
    """Translates one request: its body into a `Task`, and its `Chunk`s into the route's format."""

    PROMPT_FIELD: ClassVar[str]  # the `param` of an error in encoding the prompt
    stream = False  # whether the client asked for server-sent events; `parse` sets it

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.settings = model, settings

    def refuse_overlong(self, body_bytes: int, prompt: Callable[[], str]) -> None:
        """Counts a huge prompt's tokens in pieces, since tokenizing it whole takes much memory."""
        context, count = self.settings.context or self.model.context, 0
        text = prompt() if body_bytes > _BYTES_PER_TOKEN * context else ""
        for start in range(0, len(text), _PIECE):
            ids = self.model.tokenizer.encode(text[start : start + _PIECE], special=True)
            if (count := count + len(ids) - _CUT_TOKENS) > context:
                raise ContextError(f"the prompt has more tokens than the context of {context}")

    @abstractmethod
    def parse(self, body: bytes, headers: Headers) -> Task:
        """Validates and tokenizes, in a thread."""

    @abstractmethod
    def response(self, reply: Reply) -> str:
        """The JSON of a response that is not streamed. Runs in a thread."""

    @abstractmethod
    def events(self, chunk: Chunk | ApiError) -> str:
        """The next server-sent events. An error, or a chunk with a reply, ends the stream."""


class Exchange(Response):
    """Admission, deadlines and streaming. As a `Response`, it is handed the connection."""

    def __init__(self, adapter: Adapter, worker: Worker, slots: asyncio.Semaphore) -> None:
        super().__init__()
        self._adapter, self._worker, self._slots = adapter, worker, slots
        self._started = False  # whether the status has been sent

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request, self._raw_send = Request(scope, receive), send
        self._asgi = (scope, receive, self._send)
        with suppress(ClientDisconnect, asyncio.CancelledError):
            try:
                if self._slots.locked():
                    raise ApiError(429, "too many requests are in progress", code="queue_full")
                async with self._slots:
                    await self._answer_unless_disconnected(await self._body())
            except ClientDisconnect:
                raise
            except asyncio.CancelledError:  # the host's grace period is over
                await self._fail(shutting_down())
            except Exception as error:
                await self._fail(failure(error))

    async def _body(self) -> bytes:
        limit, body = self._adapter.settings.max_body_bytes, bytearray()
        too_large = ApiError(413, f"the body is over {limit} bytes", code="request_too_large")
        if int(self._request.headers.get("content-length", 0)) > limit:
            raise too_large
        with anyio.move_on_after(CLIENT_TIMEOUT_SECONDS):
            async for piece in self._request.stream():
                body += piece
                if len(body) > limit:
                    raise too_large
            return bytes(body)
        raise ApiError(408, "the body took too long to arrive", code="timeout")

    async def _answer_unless_disconnected(self, body: bytes) -> None:
        answer = asyncio.create_task(self._answer(body))
        disconnect = asyncio.ensure_future(self._request.receive())  # all that follows the body
        try:
            await asyncio.wait([answer, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            disconnect.cancel()

    async def _answer(self, body: bytes) -> None:
        adapter = self._adapter
        try:
            task = await asyncio.to_thread(adapter.parse, body, self._request.headers)
            chunks = self._worker.generate(task)
            await anext(chunks)  # the scheduler has accepted the task, so the status is known
        except Exception as error:
            raise refusal(error, adapter.PROMPT_FIELD) from None
        async with aclosing(chunks):
            if adapter.stream:
                await self._send({"type": _START, "status": 200, "headers": _EVENT_HEADERS})
            async for chunk in chunks:
                if adapter.stream:
                    await self._send_events(chunk)
                elif chunk.reply:
                    json = await asyncio.to_thread(adapter.response, chunk.reply)
                    await Response(json, media_type="application/json")(*self._asgi)

    async def _fail(self, error: ApiError) -> None:
        if not self._started:
            await error.response()(*self._asgi)
        elif self._adapter.stream:
            await self._send_events(error)

    async def _send_events(self, chunk: Chunk | ApiError) -> None:
        body, more = self._adapter.events(chunk), isinstance(chunk, Chunk) and not chunk.reply
        await self._send({"type": "http.response.body", "body": body.encode(), "more_body": more})

    async def _send(self, message: Message) -> None:
        if message["type"] == _START:
            self._started = True
            self._worker.metrics.responses.labels(message["status"]).inc()
        # Not asyncio.wait_for, which before Python 3.12 can swallow the cancellation of a request.
        with anyio.move_on_after(CLIENT_TIMEOUT_SECONDS):
            return await self._raw_send(message)
        raise ClientDisconnect
