"""Starts a private Ray cluster or joins the user's, and divides its GPUs or cores."""

import io
import logging
import os
import secrets
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any, Generic, TypeVar

from draftline import _core
from draftline.errors import EXPECTED_ERRORS, DeviceError, UnsupportedError

_OBJECT_STORE_BYTES = 256 << 20  # only long prompts and replies pass through it


T = TypeVar("T")


@dataclass(frozen=True)
class Cluster:
    replicas: int
    threads: int  # of each replica
    resources: dict[str, float]  # of each replica, as options of a Ray actor


class Outcome(Generic[T]):
    """The result of a call in a replica, with what it printed, to be sent to the command.

    Ray would wrap a raised error in a traceback, and mix printed lines with its own.
    """

    def __init__(self, call: Callable[[], T]) -> None:
        self._error: Exception | None = None
        with redirect_stderr(io.StringIO()) as printed:
            try:
                self._value = call()
            except EXPECTED_ERRORS as error:
                self._error = error
        self._printed = printed.getvalue()

    def unwrap(self) -> T:
        sys.stderr.write(self._printed)
        if self._error:
            raise self._error
        return self._value


def existing_address() -> str | None:
    return os.environ.get("RAY_ADDRESS")


@contextmanager
def open_cluster(replicas: int, device: str, threads: int | None) -> Iterator[Cluster]:
    """Joins the existing cluster if there is one. Otherwise it starts one, and stops it."""
    if not find_spec("ray"):
        raise UnsupportedError("several replicas need Ray: pip install 'draftline[ray]'")
    with ExitStack() as stack:
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        address = existing_address()
        options = {"address": address} if address else stack.enter_context(_private_cluster())
        import ray  # which reads the environment

        stack.callback(ray.shutdown)
        with _sigterm_blocked():
            ray.init(logging_level=logging.ERROR, log_to_driver=False, **options)
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        yield divide(nodes, replicas, device, threads)


@contextmanager
def _sigterm_blocked() -> Iterator[None]:
    """Ray's processes inherit the blocked signal, so that only the command stops them.

    systemd and `timeout` signal every process at once, and the command needs Ray to stop cleanly.
    """
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


@contextmanager
def _private_cluster() -> Iterator[dict[str, Any]]:
    """Options for `ray.init`. Whoever can call a Ray cluster can run code on it."""
    os.environ |= {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on every system, this means loopback only
        "RAY_AUTH_MODE": "token",  # against the machine's other users, and web pages
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_enable_worker_prestart": "0",  # or it starts an idle process for each core
    }
    from ray._private.node import Node

    # Without a dashboard this process only gathers usage statistics, and it asks the clouds'
    # metadata services where it runs even when they are off. Ray has no setting to leave it out.
    Node.start_api_server = lambda *_, **__: None  # type: ignore[method-assign]
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as logs:
        yield {
            "address": "local",
            "include_dashboard": False,
            "num_cpus": _core.default_threads(),
            "object_store_memory": _OBJECT_STORE_BYTES,
            "_temp_dir": logs,
        }


def divide(
    nodes: Sequence[dict[str, float]], replicas: int, device: str, threads: int | None
) -> Cluster:
    """Gives each replica a GPU, or else the largest equal share of cores that the nodes hold."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    if device == "cuda" or (device == "auto" and gpus):
        if gpus < replicas:
            raise DeviceError(f"{replicas} replicas need as many GPUs, but there are {gpus}")
        return Cluster(replicas, threads or 1, {"num_gpus": 1, "num_cpus": 0})
    cores = [int(node.get("CPU", 0)) for node in nodes]
    shares = range(threads or max(cores), 0, -1)
    share = next((n for n in shares if sum(each // n for each in cores) >= replicas), 0)
    return Cluster(replicas, threads or max(share, 1), {"num_cpus": share})


def check_alike(fingerprints: Sequence[str], descriptions: Sequence[str]) -> None:
    """Otherwise a reply would depend on which replica wrote it."""
    for number, fingerprint in enumerate(fingerprints):
        if fingerprint != fingerprints[0]:
            raise DeviceError(
                "replicas need the same model, build and kind of device, but replica 0 is "
                f"{descriptions[0]} and replica {number} is {descriptions[number]}"
            )
