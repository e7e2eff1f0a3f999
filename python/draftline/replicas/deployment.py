"""One replica of the server: a Ray Serve deployment that holds a model and answers requests."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from ipaddress import ip_address
from logging.handlers import QueueHandler
from types import SimpleNamespace

import ray
from ray.serve._private import replica as serve_replica
from starlette.types import Message

from draftline.async_engine import Counters
from draftline.model import Model
from draftline.replicas.cluster import Outcome
from draftline.server.service import ModelCard, ModelService
from draftline.server.settings import Settings

OpenModel = Callable[[], tuple[Model, str]]  # with a line that describes it


@dataclass(frozen=True)
class Greeting:
    card: ModelCard
    fingerprint: str
    description: str


class Deployment:
    """It has no HTTP route of its own, so only the gateway, which checks clients, can call it."""

    _service: ModelService | None = None  # if the model has loaded

    def __init__(self, open_model: OpenModel, settings: Settings) -> None:
        def load() -> Greeting:
            model, description = open_model()
            self._service = ModelService(model, settings)
            return Greeting(self._service.card, model.fingerprint, description)

        _keep_serve_on_loopback()
        self._greeting, self._greeted = Outcome(load), False

    async def watch(self) -> AsyncIterator[Outcome[Greeting] | str]:
        """Yields the greeting and then each log message. It ends only when this process does."""
        self._greeted = True
        yield self._greeting
        records = asyncio.Queue[logging.LogRecord]()
        loop = asyncio.get_running_loop()

        def post(record: logging.LogRecord) -> None:
            loop.call_soon_threadsafe(records.put_nowait, record)

        handler = QueueHandler(SimpleNamespace(put_nowait=post))
        logger = logging.getLogger("draftline")
        logger.addHandler(handler)
        try:
            while True:
                yield (await records.get()).getMessage()
        finally:
            logger.removeHandler(handler)

    async def answer(self, path: str, credentials: str, body: bytes) -> AsyncIterator[Message]:
        """Yields the ASGI messages of the response to a POST."""
        assert self._service
        scope = {"type": "http", "headers": [(b"authorization", credentials.encode())]}
        received, sent = asyncio.Queue[Message](), asyncio.Queue[Message]()
        received.put_nowait({"type": "http.request", "body": body})
        exchange = asyncio.create_task(self._service.answer(path)(scope, received.get, sent.put))
        exchange.add_done_callback(lambda _: sent.put_nowait({}))
        try:
            while message := await sent.get():
                yield message
        finally:
            received.put_nowait({"type": "http.disconnect"})

    async def counters(self) -> Counters:
        assert self._service
        return (await self._service.counters())[""]

    async def check_health(self) -> None:
        """Serve replaces a replica for which this keeps raising."""
        if self._service:
            self._service.check()
        elif self._greeted:
            raise RuntimeError("the model did not load")

    async def __del__(self) -> None:
        """Serve awaits this before it stops the process. It writes `--cache-dir`."""
        if service := self._service:
            self._service = None
            await service.aclose()


def _keep_serve_on_loopback() -> None:
    """Serve opens a port for each replica on every address, even where Ray's are on loopback.

    It has no setting for that, so this replaces the function through which it binds.
    """
    if ip_address(ray.util.get_node_ip_address()).is_loopback:
        names = vars(serve_replica)
        bind = names["add_port_to_grpc_server"]
        names["add_port_to_grpc_server"] = lambda server, _: bind(server, "127.0.0.1:0")
