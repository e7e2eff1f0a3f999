"""Builds the ASGI application: the table of routes, and the routes that take no body."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException

from draftline.async_engine import AsyncEngine
from draftline.errors import StateError
from draftline.hub import cache
from draftline.model import Model
from draftline.server.access import BrowserGuard, check_api_key, error_response
from draftline.server.adapter import Adapter
from draftline.server.anthropic import CountTokensAdapter, MessagesAdapter
from draftline.server.errors import ApiError, failure
from draftline.server.exchange import Exchange, Slots
from draftline.server.extensions import DetokenizeAdapter, InfillAdapter, TokenizeAdapter
from draftline.server.metrics import Metrics
from draftline.server.openai.completions import ChatAdapter, TextAdapter
from draftline.server.openai.responses import ResponsesAdapter
from draftline.server.prefix_store import PrefixStore
from draftline.server.settings import Settings
from draftline.text.terminal import escape

ADAPTERS: dict[str, type[Adapter]] = {
    "/v1/chat/completions": ChatAdapter,
    "/v1/completions": TextAdapter,
    "/v1/responses": ResponsesAdapter,
    "/v1/messages": MessagesAdapter,
    "/v1/messages/count_tokens": CountTokensAdapter,
    "/infill": InfillAdapter,
    "/tokenize": TokenizeAdapter,
    "/detokenize": DetokenizeAdapter,
}


def build_app(model: Model, settings: Settings) -> FastAPI:
    tokenizer = model.tokenizer  # a model without one is refused now, not at each request
    engine = _open_engine(model, settings)
    name = escape(settings.name or cache.title(model.path) or model.path.stem)
    settings = replace(settings, name=name, context=engine.context)
    slots, metrics = Slots(settings.slots), Metrics(engine.counters)
    card = {"id": name, "object": "model", "created": int(time.time()), "owned_by": "draftline"}
    card["max_model_len"] = engine.context

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with engine:
            yield

    async def authorize(request: Request) -> None:
        check_api_key(request.headers, settings.api_key)

    def route_for(adapter: type[Adapter]) -> Callable[[], Awaitable[Response]]:
        async def route() -> Response:
            return Exchange(adapter(model, settings), engine, slots, metrics)

        return route

    handlers: dict[Any, Any] = dict.fromkeys((ApiError, StateError, HTTPException), _on_error)
    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers=handlers)
    keyed = APIRouter(dependencies=[Depends(authorize)])
    for path, adapter in ADAPTERS.items():
        keyed.post(path)(route_for(adapter))

    @keyed.get("/v1/models")
    async def list_models() -> Any:
        return {"object": "list", "data": [card]}

    @keyed.get("/v1/models/{wanted:path}")
    async def describe_model(wanted: str) -> Any:
        if wanted != name:
            raise ApiError(404, f"the only model is {name}", code="model_not_found")
        return card

    @keyed.get("/tokenizer_info")
    async def describe_tokenizer() -> Any:
        ids = {"bos_token": tokenizer.bos_token, "eos_token": tokenizer.eos_token}
        return {
            role: None if id is None else tokenizer.decode([id], special=True)
            for role, id in ids.items()
        }

    @keyed.get("/metrics")
    async def scrape() -> Response:
        return Response(generate_latest(metrics), media_type="text/plain; version=0.0.4")

    @app.get("/health")
    async def health() -> Any:
        engine.check()
        return {"status": "ok"}

    app.include_router(keyed)
    app.add_middleware(BrowserGuard, settings=settings)
    return app


def _open_engine(model: Model, settings: Settings) -> AsyncEngine:
    store = None
    if settings.cache_dir is not None:
        folder = Path(settings.cache_dir).expanduser().absolute()
        store = PrefixStore(folder, settings.cache_dir_bytes, model.fingerprint)
    open_batch = partial(
        model.batch,
        concurrency=settings.concurrency,
        cache_tokens=settings.cache_tokens,
        context=settings.context,
        draft_tokens=settings.draft_tokens,
    )
    return AsyncEngine(model.runtime, open_batch, store)


async def _on_error(request: Request, error: Exception) -> Response:
    shape = ADAPTERS.get(request.url.path, Adapter).error_body
    if not isinstance(error, HTTPException):
        return error_response(failure(error), shape)
    message = f"{error.detail}: {request.method} {request.url.path}"  # no such route or method
    response = error_response(ApiError(error.status_code, message), shape)
    response.headers.update(error.headers or {})
    return response
