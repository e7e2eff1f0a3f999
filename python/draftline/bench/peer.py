"""llama.cpp, timed on the same file.

It has a process of its own, so that its memory is not counted as ours and its aborts are errors.
"""

import multiprocessing
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from draftline.bench.machine import settle
from draftline.errors import Error


class PeerError(Error):
    """llama.cpp could not do what was asked."""


class Peer:
    """Has the methods of `LlamaRunner`. Only one of the two processes is ever awake."""

    def __init__(self, path: Path, context: int, threads: int, gpu: bool) -> None:
        processes = multiprocessing.get_context("spawn")
        self._connection, theirs = processes.Pipe()
        self._process = processes.Process(
            target=_serve, args=(theirs, path, context, threads, gpu), daemon=True
        )
        self._process.start()
        theirs.close()
        try:
            self.version: str = self._receive()
        except BaseException:
            self.close()
            raise

    def prefill(self, ids: list[int]) -> float:
        return float(self._call("prefill", ids))

    def steps(self, position: int, ids: list[int], repeats: int) -> list[float]:
        return list(self._call("steps", position, ids, repeats))

    def decode(self, prompt: list[int], count: int) -> float:
        return float(self._call("decode", prompt, count))

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()

    def _call(self, method: str, *arguments: object) -> Any:
        settle()
        with suppress(ConnectionError):  # it has died, which receiving reports
            self._connection.send((method, arguments))
        return self._receive()

    def _receive(self) -> Any:
        try:
            result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise PeerError("llama.cpp crashed") from None
        if isinstance(result, PeerError):
            raise result
        return result


def _serve(connection: Connection, path: Path, context: int, threads: int, gpu: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    try:
        from draftline.bench.llama import LlamaRunner

        runner = LlamaRunner(path, context, threads, gpu)
        result: object = runner.version
        while True:
            settle()
            connection.send(result)
            method, arguments = connection.recv()
            result = getattr(runner, method)(*arguments)
    except (EOFError, ConnectionError):
        return
    except (ImportError, OSError, RuntimeError) as error:
        connection.send(PeerError(f"llama.cpp {error}"))
