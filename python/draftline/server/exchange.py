"""Answers one POST request with this process's engine. Only its `Adapter` knows the protocol."""

import asyncio
from contextlib import aclosing
from dataclasses import replace

from starlette.responses import Response

from draftline.async_engine import AsyncEngine
from draftline.reply import Reply
from draftline.server.access import cache_scope, error_response
from draftline.server.adapter import Adapter, StreamingAdapter
from draftline.server.connection import BODY, START, Admission, Connection
from draftline.server.errors import ApiError, refusal
from draftline.server.schema import parse_json
from draftline.task import Task

_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Exchange(Connection):
    def __init__(self, admission: Admission, adapter: Adapter, engine: AsyncEngine) -> None:
        super().__init__(admission)
        self._adapter, self._engine = adapter, engine
        self._open_stream: StreamingAdapter | None = None  # from its first events to its last

    @property
    def _streamer(self) -> StreamingAdapter | None:
        adapter = self._adapter
        return adapter if isinstance(adapter, StreamingAdapter) and adapter.stream else None

    def _parse(self, body: bytes) -> list[Task]:
        tasks = self._adapter.parse(parse_json(body))
        scope = cache_scope(self._request.headers, tasks[0].cache_scope) if tasks else ""
        return [replace(task, cache_scope=scope) for task in tasks]

    async def _answer(self, body: bytes) -> None:
        tasks = await asyncio.to_thread(self._parse, body)
        streamer, replies = self._streamer, dict[int, Reply]()
        with self._admission.take(max(len(tasks) - 1, 0)):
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
                await self._respond(Response(text, media_type="application/json"))

    async def _fail(self, error: ApiError) -> None:
        if not self._started and (streamer := self._streamer) and streamer.streams_refusal(error):
            await self._begin_stream(streamer)
        if self._open_stream:
            await self._send_events(self._open_stream.error_events(error), last=True)
        elif not self._started:
            await self._respond(error_response(error, self._adapter.error_body))

    async def _keep_alive(self) -> None:
        if self._open_stream:
            await self._send_events(self._open_stream.keep_alive())

    async def _begin_stream(self, streamer: StreamingAdapter) -> None:
        await self._send({"type": START, "status": 200, "headers": _EVENT_HEADERS})
        self._open_stream = streamer
        await self._send_events(streamer.first_events())

    async def _send_events(self, events: str, last: bool = False) -> None:
        if last:
            self._open_stream = None
        if events or last:
            await self._send({"type": BODY, "body": events.encode(), "more_body": not last})
