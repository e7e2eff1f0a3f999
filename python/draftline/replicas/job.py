"""Spreads a batch job over Ray actors, each with its own model."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import RayActorError

from draftline.errors import Error
from draftline.identity import Identity
from draftline.job.formats import Item, Json
from draftline.job.worker import Progress, Worker
from draftline.replicas.cluster import Cluster, Outcome, check_alike


class Replicas:
    """Has `Worker`'s interface. `open_worker` runs in each actor."""

    def __init__(self, cluster: Cluster, open_worker: Callable[[], Worker]) -> None:
        self._backlog: deque[Item] = deque()
        actor = ray.remote(_Actor).options(**cluster.resources)
        self._replicas = [_Replica(number, actor.remote()) for number in range(cluster.replicas)]
        opening = [replica.actor.open.remote(open_worker) for replica in self._replicas]
        facts = map(_Replica.result, self._replicas, opening)
        identities, descriptions, concurrencies, contexts = zip(*facts, strict=True)
        check_alike([identity.fingerprint for identity in identities], descriptions)
        if len(set(contexts)) > 1:  # at which replies are cut off
            raise Error(
                f"the replicas have room for different contexts; add --context {min(contexts)}"
            )
        self.identity, self.context = identities[0], contexts[0]
        self.description = f"{cluster.replicas} x {descriptions[0]}"
        self.concurrency = sum(concurrencies)

    def advance(self, items: Sequence[Item]) -> Progress:
        """Each replica runs on its own, and gets new records whenever it has reported."""
        self._backlog += items
        for replica in self._replicas:
            replica.start_from(self._backlog)
        busy = {replica.call: replica for replica in self._replicas if replica.call is not None}
        if busy:
            ray.wait(list(busy))
        lines, tokens = dict[int, Json](), 0
        for call in ray.wait(list(busy), num_returns=len(busy), timeout=0)[0]:
            progress = busy[call].finish()
            lines |= progress.lines
            tokens += progress.tokens
        room = sum(replica.room for replica in self._replicas) - len(self._backlog)
        return Progress(lines, tokens, max(room, 0))


class _Replica:
    """An actor as the job sees it, with at most one call under way."""

    def __init__(self, number: int, actor: Any) -> None:
        self.actor, self.room, self._unanswered, self._number = actor, 1, 0, number
        self.call: Any = None

    def start_from(self, backlog: deque[Item]) -> None:
        if self.call is None and (backlog or self._unanswered):
            items = [backlog.popleft() for _ in range(min(self.room, len(backlog)))]
            self.room -= len(items)
            self._unanswered += len(items)
            self.call = self.actor.advance.remote(items)

    def finish(self) -> Progress:
        progress: Progress = self.result(self.call)
        self.call, self.room = None, progress.room
        self._unanswered -= len(progress.lines)
        return progress

    def result(self, call: Any) -> Any:
        try:
            return ray.get(call).unwrap()
        except RayActorError:
            raise Error(f"replica {self._number} died; repeat the command to resume") from None


class _Actor:
    def open(self, open_worker: Callable[[], Worker]) -> Outcome[tuple[Identity, str, int, int]]:
        def load() -> tuple[Identity, str, int, int]:
            self._worker = worker = open_worker()
            return worker.identity, worker.description, worker.concurrency, worker.context

        return Outcome(load)

    def advance(self, items: Sequence[Item]) -> Outcome[Progress]:
        return Outcome(lambda: self._worker.advance(items))
