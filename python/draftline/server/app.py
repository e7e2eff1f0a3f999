"""The routes, and the limits that guard them."""

import asyncio
import hmac
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from draftline.hub import cache
from draftline.model import Model
from draftline.server.errors import ApiError
from draftline.server.metrics import Metrics
from draftline.server.requests import Completion, parse_chat, parse_text
from draftline.server.responses import ChatWriter, Json, TextWriter, Writer
from draftline.server.settings import Settings
from draftline.server.worker import Job, Worker

Parse = Callable[[Model, bytes], Completion]

_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


def build_app(model: Model, settings: Settings) -> FastAPI:
    service = _Service(model, settings)

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(service.worker.close)

    async def on_error(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            message = f"{error.detail}: {request.method} {request.url.path}"
            return _error_response(ApiError(error.status_code, message), error.headers)
        return _error_response(error if isinstance(error, ApiError) else ApiError.of_failure(error))

    guarded = APIRouter(dependencies=[Depends(service.authorize)])
    guarded.add_api_route("/v1/chat/completions", service.chat, methods=["POST"])
    guarded.add_api_route("/v1/completions", service.text, methods=["POST"])
    guarded.add_api_route("/v1/models", service.list_models)
    guarded.add_api_route("/v1/models/{name:path}", service.describe_model)
    guarded.add_api_route("/metrics", service.report)

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.include_router(guarded)
    app.add_api_route("/health", service.health)
    for kind in (ApiError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)
    return app


class _Service:
    def __init__(self, model: Model, settings: Settings) -> None:
        self._model = model
        self._tokenizer = model.tokenizer  # a model without one is refused now, not per request
        self._settings = settings
        self._name = settings.name or cache.title(model.path) or model.path.stem
        self._alias = settings.name or model.path.stem
        self._created = int(time.time())
        self._metrics = Metrics()
        self._in_progress = 0
        open_batch = partial(
            model.batch,
            concurrency=settings.concurrency,
            cache_tokens=settings.cache_tokens,
            context=settings.context,
            draft_tokens=settings.draft_tokens,
        )
        self.worker = Worker(open_batch, self._metrics)

    async def authorize(self, request: Request) -> None:
        if self._settings.api_key is None:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(key.encode("latin-1"), self._settings.api_key.encode())
        if not right or scheme.lower() != "bearer":
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def health(self) -> Response:
        self.worker.check()
        return _json_response({"status": "ok"})

    async def report(self) -> Response:
        return Response(self._metrics.render(), media_type="text/plain; version=0.0.4")

    async def list_models(self) -> Response:
        return _json_response({"object": "list", "data": [self._description()]})

    async def describe_model(self, name: str) -> Response:
        if name not in (self._name, self._alias):
            raise ApiError(404, f"the only model is {self._name}", code="model_not_found")
        return _json_response(self._description())

    async def chat(self) -> Response:
        parse = partial(parse_chat, always_literal=self._settings.literal_messages)
        return _Deferred(partial(self._exchange, parse, ChatWriter))

    async def text(self) -> Response:
        return _Deferred(partial(self._exchange, parse_text, TextWriter))

    def _description(self) -> Json:
        return {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "draftline",
            "max_model_len": self.worker.context,
        }

    async def _exchange(
        self, parse: Parse, writer: type[Writer], scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            body = await self._read(Request(scope, receive))
            with self._place():
                await _unless_disconnected(
                    receive, self._answer(parse, writer, body, scope, receive, send)
                )
        except ApiError as error:
            self._metrics.responses[error.status] += 1
            await _error_response(error)(scope, receive, send)
        except ClientDisconnect:
            pass

    async def _read(self, request: Request) -> bytes:
        limit = self._settings.max_body_bytes
        too_large = ApiError(413, f"the body is over {limit} bytes", code="request_too_large")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) > limit:
                raise too_large
        return bytes(body)

    @contextmanager
    def _place(self) -> Iterator[None]:
        most = self._settings.concurrency + self._settings.max_queue
        if self._in_progress >= most:
            raise ApiError(429, f"{most} requests are in progress already", code="queue_full")
        self._in_progress += 1
        try:
            yield
        finally:
            self._in_progress -= 1

    async def _answer(
        self,
        parse: Parse,
        make_writer: type[Writer],
        body: bytes,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        try:
            # A long prompt takes a while to encode, and other replies are streaming.
            completion = await asyncio.to_thread(parse, self._model, body)
        except ApiError:
            raise
        except Exception as error:
            raise ApiError.of_refusal(error) from error
        writer = make_writer(completion, self._tokenizer, self._name)
        async with self.worker.job(completion.task) as job:
            if completion.stream:
                self._metrics.responses[200] += 1
                await _stream(job, writer, send)
                return
            while (reply := (await job.next_chunk()).reply) is None:
                pass
        self._metrics.responses[200] += 1
        await _json_response(writer.whole(reply))(scope, receive, send)


class _Deferred(Response):
    """Hands the connection to a coroutine, which can then watch it for as long as it works."""

    def __init__(self, respond: Callable[[Scope, Receive, Send], Awaitable[None]]) -> None:
        super().__init__()
        self._respond = respond

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._respond(scope, receive, send)


async def _unless_disconnected(receive: Receive, work: Coroutine[Any, Any, None]) -> None:
    """Runs `work`, and cancels it if the client leaves. The request's body must have been read."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.create_task(work), asyncio.create_task(watch())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        watching.cancel()


async def _stream(job: Job, writer: Writer, send: Send) -> None:
    async def emit(*payloads: str, more: bool = True) -> None:
        body = "".join(f"data: {payload}\n\n" for payload in payloads).encode()
        await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
    try:
        while True:
            chunk = await job.next_chunk()
            await emit(*map(json.dumps, writer.events(chunk)))
            if chunk.reply:
                break
    except ApiError as error:  # too late for a status
        await emit(json.dumps(error.body()))
    await emit("[DONE]", more=False)


def _json_response(
    content: Json, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    # Escaped to ASCII, since an error may quote a lone surrogate from the request.
    return Response(json.dumps(content), status, headers, "application/json")


def _error_response(error: ApiError, headers: Mapping[str, str] | None = None) -> Response:
    advice = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
    return _json_response(error.body(), error.status, headers or advice.get(error.status))
