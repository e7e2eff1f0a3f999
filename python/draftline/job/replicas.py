"""Spreads a job over several processes of this machine, each with its own GPU and model."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from draftline.errors import DeviceError, Error
from draftline.job.formats import Item, Json
from draftline.job.worker import Progress, Worker


class Replicas:
    """Has `Worker`'s interface. `open_worker` must be picklable, and runs in each process."""

    def __init__(self, count: int, open_worker: Callable[[], Worker]) -> None:
        self._backlog: deque[Item] = deque()
        self._replicas = [_Replica(number, open_worker) for number in range(count)]
        try:
            ready = [replica.receive() for replica in self._replicas]
            self.identity, description, concurrency, self.context = ready[0]
            for number, (identity, other, *_) in enumerate(ready):
                if identity != self.identity:  # a line would depend on which of them wrote it
                    raise DeviceError(
                        f"{count} replicas need as many GPUs of one kind, but replica 0 is "
                        f"{description} and replica {number} is {other}"
                    )
        except BaseException:
            self.close()
            raise
        self.description, self.concurrency = f"{count} x {description}", count * concurrency

    def advance(self, items: Sequence[Item]) -> Progress:
        """Each replica runs on its own, and gets new records whenever it has reported."""
        self._backlog += items
        for replica in self._replicas:
            replica.start_from(self._backlog)
        busy: dict[object, _Replica] = {
            replica.connection: replica for replica in self._replicas if replica.busy
        }
        lines, tokens = dict[int, Json](), 0
        for connection in wait([replica.connection for replica in busy.values()]) if busy else ():
            progress = busy[connection].finish()
            lines |= progress.lines
            tokens += progress.tokens
        room = sum(replica.room for replica in self._replicas) - len(self._backlog)
        return Progress(lines, tokens, max(room, 0))

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()


class _Replica:
    """One call at a time is under way, so neither side can block on a full pipe."""

    def __init__(self, number: int, open_worker: Callable[[], Worker]) -> None:
        self.busy, self.room, self._unanswered, self._number = False, 1, 0, number
        processes = multiprocessing.get_context("spawn")
        self.connection, theirs = processes.Pipe()
        arguments = (theirs, number, open_worker)
        self._process = processes.Process(target=_serve, args=arguments, daemon=True)
        self._process.start()
        theirs.close()

    def start_from(self, backlog: deque[Item]) -> None:
        if self.busy or not (backlog or self._unanswered):
            return
        items = [backlog.popleft() for _ in range(min(self.room, len(backlog)))]
        self.busy, self.room = True, self.room - len(items)
        self._unanswered += len(items)
        with suppress(ConnectionError):  # it has died, which receiving reports
            self.connection.send(items)

    def finish(self) -> Progress:
        progress: Progress = self.receive()
        self.busy, self.room = False, progress.room
        self._unanswered -= len(progress.lines)
        return progress

    def receive(self) -> Any:
        try:
            result = self.connection.recv()
        except (EOFError, ConnectionError):
            raise Error(f"replica {self._number} died; repeat the command to resume") from None
        if isinstance(result, Exception):
            raise result
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()


def _serve(connection: Connection, number: int, open_worker: Callable[[], Worker]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process
    given = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = [str(number)] if given is None else given.split(",")[number : number + 1]
    os.environ["CUDA_VISIBLE_DEVICES"] = "".join(gpus)
    with suppress(EOFError, ConnectionError):  # the parent was killed
        try:
            worker = open_worker()
            facts = (worker.identity, worker.description, worker.concurrency, worker.context)
            connection.send(facts)
            while True:
                connection.send(worker.advance(connection.recv()))
        except (Error, ValueError, OSError, MemoryError) as error:
            connection.send(error)
