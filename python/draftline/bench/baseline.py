"""The baseline: llama.cpp, timed on the same file.

It has a process of its own, so that its memory is not counted as ours and its aborts are errors.
"""

import multiprocessing
import re
import signal
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Literal

from draftline.bench.machine import wait_until_idle
from draftline.errors import Error


class BaselineError(Error):
    """llama.cpp could not do what was asked."""


def features(system_info: str) -> str:
    """Shortens llama.cpp's "CPU : AVX2 = 1 | FMA = 1 | " to "CPU: AVX2 FMA"."""
    return " ".join(re.sub(r" = 1\b|\w+ = 0\b|\|", "", system_info).replace(" :", ":").split())


class Baseline:
    """A `LlamaRunner` in a child process. The first `receive` gives its version and build."""

    def __init__(self, path: Path, context: int, threads: int, gpu: bool) -> None:
        processes = multiprocessing.get_context("spawn")
        self._connection, theirs = processes.Pipe()
        arguments = (theirs, path, context, threads, gpu)
        self._process = processes.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def call(self, method: Literal["prefill", "steps", "decode"], *arguments: object) -> Any:
        wait_until_idle()  # only one of the two processes is ever awake
        with suppress(ConnectionError):  # it has died, which receiving reports
            self._connection.send((method, arguments))
        return self.receive()

    def receive(self) -> Any:
        try:
            result = self._connection.recv()
        except (EOFError, ConnectionError):
            raise BaselineError("llama.cpp crashed") from None
        if isinstance(result, BaselineError):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._connection.close()


def _serve(connection: Connection, path: Path, context: int, threads: int, gpu: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    try:
        from draftline.bench.llama import LlamaRunner

        runner = LlamaRunner(path, context, threads, gpu)
        result: object = (runner.version, features(runner.system_info))
        while True:
            wait_until_idle()
            connection.send(result)
            method, arguments = connection.recv()
            result = getattr(runner, method)(*arguments)
    except (EOFError, ConnectionError):
        return
    except (ImportError, OSError, RuntimeError) as error:
        connection.send(BaselineError(f"llama.cpp {error}"))
