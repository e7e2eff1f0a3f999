"""Builds the ASGI application: its routes, and who may call them."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from prometheus_client import generate_latest
from starlette.exceptions import HTTPException

from draftline.errors import StateError
from draftline.server.access import BrowserGuard, check_api_key, error_response
from draftline.server.adapter import Adapter
from draftline.server.errors import ApiError, failure
from draftline.server.metrics import Metrics
from draftline.server.service import ADAPTERS, Service
from draftline.server.settings import Settings


def build_app(service: Service, settings: Settings) -> FastAPI:
    """The application closes `service` when its host stops it."""
    card = service.card
    entry = {"id": card.name, "object": "model", "created": int(time.time())}
    entry |= {"owned_by": "draftline", "max_model_len": card.context}

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        async with aclosing(service):
            service.check()
            yield

    async def authorize(request: Request) -> None:
        check_api_key(request.headers, settings.api_key)

    def route_for(path: str) -> Callable[[], Awaitable[Response]]:
        async def route() -> Response:
            return service.answer(path)

        return route

    handlers: dict[Any, Any] = dict.fromkeys((ApiError, StateError, HTTPException), _on_error)
    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers=handlers)
    keyed = APIRouter(dependencies=[Depends(authorize)])
    for path in ADAPTERS:
        keyed.post(path)(route_for(path))

    @keyed.get("/v1/models")
    async def list_models() -> Any:
        return {"object": "list", "data": [entry]}

    @keyed.get("/v1/models/{wanted:path}")
    async def describe_model(wanted: str) -> Any:
        if wanted != card.name:
            raise ApiError(404, f"the only model is {card.name}", code="model_not_found")
        return entry

    @keyed.get("/tokenizer_info")
    async def describe_tokenizer() -> Any:
        return {"bos_token": card.bos_token, "eos_token": card.eos_token}

    @keyed.get("/metrics")
    async def scrape() -> Response:
        metrics = Metrics(service.admission.responses, await service.counters())
        return Response(generate_latest(metrics), media_type="text/plain; version=0.0.4")

    @app.get("/health")
    async def health() -> Any:
        service.check()
        return {"status": "ok"}

    app.include_router(keyed)
    app.add_middleware(BrowserGuard, settings=settings, refuse=_refuse)
    return app


def _refuse(path: str, error: ApiError) -> Response:
    return error_response(error, ADAPTERS.get(path, Adapter).error_body)


async def _on_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return _refuse(request.url.path, failure(error))
    message = f"{error.detail}: {request.method} {request.url.path}"  # no such route or method
    response = _refuse(request.url.path, ApiError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response
