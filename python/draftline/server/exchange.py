"""Carries one POST request over ASGI. Only its `Adapter` knows the route's protocol."""

import asyncio
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, replace

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from draftline.async_engine import AsyncEngine
from draftline.reply import Reply
from draftline.server.access import cache_scope, error_response
from draftline.server.adapter import Adapter, StreamingAdapter
from draftline.server.errors import ApiError, failure, refusal, shutting_down
from draftline.server.metrics import Metrics
from draftline.server.schema import parse_json
from draftline.server.settings import CLIENT_TIMEOUT_SECONDS
from draftline.task import Task

KEEP_ALIVE_SECONDS = 15.0

_START, _BODY = "http.response.start", "http.response.body"
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


@dataclass
class Slots:
    """Bounds the work that the server holds. An upload takes one, and a request one a reply."""

    free: int

    @contextmanager
    def take(self, count: int) -> Iterator[None]:
        if count > self.free:
            raise ApiError(429, "too many requests are in progress", code="queue_full")
        self.free -= count
        try:
            yield
        finally:
            self.free += count


class Exchange(Response):
    """Admission, deadlines and streaming. As a `Response`, it is handed the connection."""

    def __init__(
        self, adapter: Adapter, engine: AsyncEngine, slots: Slots, metrics: Metrics
    ) -> None:
        super().__init__()
        self._adapter, self._engine, self._slots, self._metrics = adapter, engine, slots, metrics
        self._started = False  # whether the status has been sent
        self._open_stream: StreamingAdapter | None = None  # from its first events to its last
        self._silent = False  # whether nothing has been sent since the last look

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request, self._raw_send = Request(scope, receive), send
        self._asgi = (scope, receive, self._send)
        with suppress(ClientDisconnect, asyncio.CancelledError):
            try:
                with self._slots.take(1):
                    await self._answer_unless_disconnected(await self._body())
            except ClientDisconnect:
                raise
            except asyncio.CancelledError:  # the host's grace period is over
                await self._fail(shutting_down())
            except Exception as error:
                await self._fail(failure(error))

    @property
    def _streamer(self) -> StreamingAdapter | None:
        adapter = self._adapter
        return adapter if isinstance(adapter, StreamingAdapter) and adapter.stream else None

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
        either, first = (answer, disconnect), asyncio.FIRST_COMPLETED
        try:
            while not (await asyncio.wait(either, timeout=KEEP_ALIVE_SECONDS, return_when=first))[
                0
            ]:
                if self._open_stream and self._silent:
                    await self._send_events(self._open_stream.keep_alive())
                self._silent = True
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            disconnect.cancel()

    def _parse(self, body: bytes) -> list[Task]:
        tasks = self._adapter.parse(parse_json(body))
        scope = cache_scope(self._request.headers, tasks[0].cache_scope) if tasks else ""
        return [replace(task, cache_scope=scope) for task in tasks]

    async def _answer(self, body: bytes) -> None:
        tasks = await asyncio.to_thread(self._parse, body)
        streamer, replies = self._streamer, dict[int, Reply]()
        with self._slots.take(max(len(tasks) - 1, 0)):
            async with aclosing(self._engine.run(tasks, stream=bool(streamer))) as outputs:
                try:
                    await anext(outputs)  # the tasks are accepted, so the status is known
                except Exception as error:
                    raise refusal(error, self._adapter.PROMPT_FIELD) from None
                if streamer:
                    await self._begin_stream(streamer)
                async for output in outputs:
                    replies |= {index: chunk.reply for index, chunk in output if chunk.reply}
                    if streamer:
                        events = "".join(streamer.events(*each) for each in output)
                        await self._send_events(events, last=len(replies) == len(tasks))
            if not streamer:
                ordered = [replies[index] for index in range(len(tasks))]
                text = await asyncio.to_thread(self._adapter.response, ordered)
                await Response(text, media_type="application/json")(*self._asgi)

    async def _fail(self, error: ApiError) -> None:
        if not self._started and (streamer := self._streamer) and streamer.streams_refusal(error):
            await self._begin_stream(streamer)
        if self._open_stream:
            await self._send_events(self._open_stream.error_events(error), last=True)
        elif not self._started:
            await error_response(error, self._adapter.error_body)(*self._asgi)

    async def _begin_stream(self, streamer: StreamingAdapter) -> None:
        await self._send({"type": _START, "status": 200, "headers": _EVENT_HEADERS})
        self._open_stream = streamer
        await self._send_events(streamer.first_events())

    async def _send_events(self, events: str, last: bool = False) -> None:
        if last:
            self._open_stream = None
        if events or last:
            self._silent = False
            await self._send({"type": _BODY, "body": events.encode(), "more_body": not last})

    async def _send(self, message: Message) -> None:
        if message["type"] == _START:
            self._started = True
            self._metrics.responses[message["status"]] += 1
        # Not asyncio.wait_for, which before Python 3.12 can swallow the cancellation of a request.
        with anyio.move_on_after(CLIENT_TIMEOUT_SECONDS):
            return await self._raw_send(message)
        raise ClientDisconnect
