"""Builds the ASGI application: the table of routes, and the routes that generate nothing."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException

from draftline.hub import cache
from draftline.model import Model
from draftline.server.access import BrowserGuard, check_api_key
from draftline.server.errors import ApiError, failure
from draftline.server.exchange import Adapter, Exchange
from draftline.server.openai.completions import ChatAdapter, TextAdapter
from draftline.server.settings import Settings
from draftline.server.worker import Worker
from draftline.text.terminal import escape


def build_app(model: Model, settings: Settings) -> FastAPI:
    model.tokenizer  # noqa: B018 (a model without one is refused now, not at each request)
    worker = Worker(model, settings)
    name = escape(settings.name or cache.title(model.path) or model.path.stem)
    settings = replace(settings, name=name, context=worker.context)
    slots = asyncio.Semaphore(settings.concurrency + settings.max_queue)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "draftline"}
    card["max_model_len"] = worker.context

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        yield
        await asyncio.to_thread(worker.close)

    async def authorize(request: Request) -> None:
        check_api_key(request.headers, settings.api_key)

    def generating(adapter: type[Adapter]) -> Callable[[], Awaitable[Response]]:
        async def route() -> Response:
            return Exchange(adapter(model, settings), worker, slots)

        return route

    handlers: dict[Any, Any] = {ApiError: _on_error, HTTPException: _on_error}
    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers=handlers)
    keyed = APIRouter(dependencies=[Depends(authorize)])
    keyed.post("/v1/chat/completions")(generating(ChatAdapter))
    keyed.post("/v1/completions")(generating(TextAdapter))

    @keyed.get("/v1/models")
    async def list_models() -> Any:
        return {"object": "list", "data": [card]}

    @keyed.get("/v1/models/{wanted:path}")
    async def describe_model(wanted: str) -> Any:
        if wanted != name:
            raise ApiError(404, f"the only model is {name}", code="model_not_found")
        return card

    @keyed.get("/metrics")
    async def metrics() -> Response:
        text = generate_latest(worker.metrics.registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    @app.get("/health")
    async def health() -> Any:
        worker.check()
        return {"status": "ok"}

    app.include_router(keyed)
    app.add_middleware(BrowserGuard, settings=settings)
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):  # no such route or method
        message = f"{error.detail}: {request.method} {request.url.path}"
        return ApiError(error.status_code, message).response(error.headers)
    return failure(error).response()
