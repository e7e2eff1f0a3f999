"""The HTTP side of one POST request: admission, the upload, deadlines and disconnects."""

import asyncio
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import anyio
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from draftline.server.errors import ApiError, failure, shutting_down
from draftline.server.settings import CLIENT_TIMEOUT_SECONDS

KEEP_ALIVE_SECONDS = 15.0

START, BODY = "http.response.start", "http.response.body"


@dataclass
class Admission:
    """Bounds the work that a server holds. An upload takes one slot, and a request one a reply."""

    free_slots: int
    max_body_bytes: int
    responses: Counter[int] = field(default_factory=Counter)  # by HTTP status

    @contextmanager
    def take(self, slots: int) -> Iterator[None]:
        if slots > self.free_slots:
            raise ApiError(429, "too many requests are in progress", code="queue_full")
        self.free_slots -= slots
        try:
            yield
        finally:
            self.free_slots += slots


class Connection(Response, ABC):
    """As a `Response`, it is handed the ASGI connection. A subclass answers the body."""

    def __init__(self, admission: Admission) -> None:
        super().__init__()
        self._admission = admission
        self._started = False  # whether the status has been sent
        self._silent = False  # whether nothing has been sent since the last keep-alive was due

    @abstractmethod
    async def _answer(self, body: bytes) -> None:
        """Sends the response through `_send`. It is cancelled if the client leaves."""

    @abstractmethod
    async def _fail(self, error: ApiError) -> None:
        """Reports the error, as far as what has been sent allows."""

    async def _keep_alive(self) -> None:
        """Called when nothing has been sent for a while."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._request, self._raw_send = Request(scope, receive), send
        with suppress(ClientDisconnect, asyncio.CancelledError):
            try:
                with self._admission.take(1):
                    await self._answer_unless_disconnected(await self._body())
            except ClientDisconnect:
                raise
            except asyncio.CancelledError:  # the host's grace period is over
                await self._fail(shutting_down())
            except Exception as error:
                await self._fail(failure(error))

    async def _body(self) -> bytes:
        limit, body = self._admission.max_body_bytes, bytearray()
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
            while not (answer.done() or disconnect.done()):
                if self._silent:
                    await self._keep_alive()
                self._silent = True
                await asyncio.wait(either, timeout=KEEP_ALIVE_SECONDS, return_when=first)
            if answer.done():
                answer.result()
        finally:
            answer.cancel()
            disconnect.cancel()

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _send(self, message: Message) -> None:
        self._silent = False
        if message["type"] == START:
            self._started = True
            self._admission.responses[message["status"]] += 1
        # Not asyncio.wait_for, which before Python 3.12 can swallow the cancellation of a request.
        with anyio.move_on_after(CLIENT_TIMEOUT_SECONDS):
            return await self._raw_send(message)
        raise ClientDisconnect
