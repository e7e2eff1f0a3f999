"""The server's side of `serve --replicas`: deploys the replicas, and relays requests to them.

Each replica is a Serve application of its own, so that the gateway can address it. Serve places
it, checks its health and replaces it when it dies.
"""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from dataclasses import replace
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from draftline.async_engine import Counters
from draftline.errors import EXPECTED_ERRORS, Error
from draftline.replicas.cluster import Cluster, Outcome, check_alike
from draftline.replicas.deployment import Deployment, Greeting, OpenModel
from draftline.replicas.routing import Destination, choose, prefix_digests
from draftline.server.access import cache_scope, error_response
from draftline.server.connection import BODY, START, Admission, Connection
from draftline.server.errors import ApiError
from draftline.server.service import ADAPTERS
from draftline.server.settings import Settings
from draftline.text.terminal import escape

_LOST = (RayError, RayServeException)  # what a call raises when its replica is gone
_RETRY_SECONDS, _SCRAPE_SECONDS, _SAVE_SECONDS = 1.0, 5.0, 120.0
_QUIET = {"log_level": "ERROR", "enable_access_log": False}


@contextmanager
def deployed(
    cluster: Cluster, name: str, open_model: OpenModel, settings: Settings
) -> Iterator[list[DeploymentHandle[Deployment]]]:
    """Replaces any applications of that name, which a killed gateway would have left."""
    deployment = serve.deployment(
        Deployment,
        ray_actor_options=cluster.resources,
        max_ongoing_requests=1 << 20,  # the gateway and the replica refuse what is too much
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=_SAVE_SECONDS,
    )
    application = deployment.bind(open_model, replace(settings, api_key=None))
    targets = [
        serve.RunTarget(application, f"{name}-{number}", route_prefix=None, logging_config=_QUIET)
        for number in range(cluster.replicas)
    ]
    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    serve.start(proxy_location="Disabled", logging_config=_QUIET)
    with ExitStack() as stack:
        for target in targets:
            stack.callback(serve.delete, target.name)
        try:
            handles = serve.run_many(targets)
        except RuntimeError as error:  # as when a node lacks draftline, or a replica was killed
            raise Error(f"Ray Serve could not start the replicas: {error}") from None
        yield handles


class _Replica(Destination):
    """Watches one replica, which takes requests only while it is `ready`."""

    def __init__(self, number: int, handle: DeploymentHandle[Deployment]) -> None:
        super().__init__()
        self.number, self.handle, self.ready = number, handle, False
        self.first_greeting: asyncio.Future[Greeting] = asyncio.Future()
        self.watcher = asyncio.create_task(self._keep_watching())

    @asynccontextmanager
    async def stream(self, method: str, *arguments: object) -> AsyncIterator[Any]:
        """Calls a generator of the deployment. Leaving the block cancels it."""
        outputs: Any = self.handle.options(method_name=method, stream=True).remote(*arguments)
        try:
            yield outputs
        finally:
            outputs.cancel()

    async def _keep_watching(self) -> None:
        while True:
            with suppress(*_LOST):
                async with self.stream("watch") as news:
                    self._welcome(await anext(news))
                    async for message in news:
                        self._log(f"says: {message}")
            if self.ready:
                self._log("died, and is being replaced")
            self.ready = False
            self.forget()
            await asyncio.sleep(_RETRY_SECONDS)

    def _welcome(self, outcome: Outcome[Greeting]) -> None:
        first = self.first_greeting
        try:
            greeting = outcome.unwrap()
        except EXPECTED_ERRORS as error:
            return self._log(f"failed: {error}") if first.done() else first.set_exception(error)
        if not first.done():
            first.set_result(greeting)
        self.ready = greeting.fingerprint == first.result().fingerprint
        if not self.ready:
            self._log(f"is not used, since its replies would differ: {greeting.description}")

    def _log(self, event: str) -> None:
        logging.getLogger("draftline.server").error("replica %d %s", self.number, escape(event))


class Gateway:
    """A `Service` whose models are replicas. Make it with `open`, in the server's event loop."""

    def __init__(self, replicas: list[_Replica], greetings: list[Greeting], settings: Settings):
        self._replicas, self._slots = replicas, settings.slots
        self.description = f"{len(replicas)} x {greetings[0].description}"
        self.card = min((each.card for each in greetings), key=lambda card: card.context)
        self.admission = Admission(len(replicas) * settings.slots, settings.max_body_bytes)

    @classmethod
    async def open(
        cls, handles: list[DeploymentHandle[Deployment]], settings: Settings
    ) -> "Gateway":
        replicas = [_Replica(number, handle) for number, handle in enumerate(handles)]
        greetings = await asyncio.gather(*(each.first_greeting for each in replicas))
        check_alike([g.fingerprint for g in greetings], [g.description for g in greetings])
        return cls(replicas, greetings, settings)

    def answer(self, path: str) -> Connection:
        return _Relay(self, path)

    def check(self) -> None:
        if not self._ready():
            raise ApiError(503, "no replica is running")

    async def counters(self) -> Mapping[str, Counters]:
        found = {}

        async def scrape(replica: _Replica) -> None:
            with suppress(asyncio.TimeoutError, *_LOST):
                counters = replica.handle.counters.remote()
                found[str(replica.number)] = await asyncio.wait_for(counters, _SCRAPE_SECONDS)

        await asyncio.gather(*map(scrape, self._ready()))
        return dict(sorted(found.items()))

    async def aclose(self) -> None:
        for replica in self._replicas:
            replica.watcher.cancel()

    @contextmanager
    def route(self, digests: list[int]) -> Iterator[_Replica]:
        """The replica for a prompt, whose load counts it until the block ends."""
        self.check()
        ready = self._ready()
        replica = ready[choose(ready, digests, self._slots)]
        replica.remember(digests)
        replica.load += 1
        try:
            yield replica
        finally:
            replica.load -= 1

    def _ready(self) -> list[_Replica]:
        return [replica for replica in self._replicas if replica.ready]


class _Relay(Connection):
    """Passes a request's body to a replica, and its response back."""

    def __init__(self, gateway: Gateway, path: str) -> None:
        super().__init__(gateway.admission)
        self._gateway, self._path = gateway, path
        self._streaming = False  # whether a stream has begun and not ended

    async def _answer(self, body: bytes) -> None:
        credentials = cache_scope(self._request.headers, "")  # a digest, so no key crosses Ray
        digests = await asyncio.to_thread(prefix_digests, body, credentials)
        try:
            with self._gateway.route(digests) as replica:
                async with replica.stream("answer", self._path, credentials, body) as messages:
                    async for message in messages:
                        if message["type"] == START:
                            self._streaming = b"content-length" not in dict(message["headers"])
                        else:
                            self._streaming = message.get("more_body", False)
                        await self._send(message)
        except _LOST:
            raise ApiError(503, "the replica that had this request died") from None

    async def _fail(self, error: ApiError) -> None:
        shape = ADAPTERS[self._path].error_body
        if not self._started:
            await self._respond(error_response(error, shape))
        elif self._streaming:  # the clients of all three protocols raise on this event
            event = f"event: error\ndata: {json.dumps(shape(error))}\n\n"
            await self._send({"type": BODY, "body": event.encode()})
