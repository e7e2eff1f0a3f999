"""Measures throughput and latency when several requests are in progress at once."""

import math
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from statistics import median

from tqdm import tqdm

from draftline.batch import Batch
from draftline.bench.decoding import CPU_WARM_UP_TOKENS
from draftline.model import Model
from draftline.options import Options
from draftline.reply import Reply
from draftline.task import Task
from draftline.text.prompts import Prompt

# Each client sends at least this many requests, so that the batch is full for most of the run.
_ROUNDS = 4
_SLICE_SECONDS = 0.01  # how often replies in progress are read, as a server would


@dataclass(frozen=True)
class Load:
    concurrency: int
    mode: str  # "plain" or "drafted"
    requests: int
    tokens: int
    tokens_per_second: float  # of the wall clock, with prefills and the decoding to text
    acceptance_length: float
    median_first_token_ms: float
    median_reply_ms: float
    p95_reply_ms: float
    differing_prompts: list[int]  # counted from 1: those whose tokens were not solo plain's


@dataclass
class _Request:
    sent: float
    first_token: float = math.inf  # seconds after that
    ended: float = math.inf
    reply: Reply | None = None


class _Clients:
    """Closed-loop clients: each sends its next request as soon as its last is answered.

    Their clock stands still between turns, so that several batches can share the machine.
    """

    def __init__(self, batch: Batch, work: list[Task], count: int) -> None:
        self._batch, self._work, self._count = batch, work, count
        self.requests: list[_Request] = []  # by request id
        self.tokens = 0
        self.seconds = 0.0

    @property
    def busy(self) -> bool:
        return len(self.requests) < len(self._work) or len(self._batch) > 0

    def take_turn(self) -> None:
        start, sent = time.perf_counter(), len(self.requests)
        starting = self._work[sent : sent + self._count - len(self._batch)]
        for task in starting:
            self.requests.append(_Request(self.seconds))
            # Prompts are repeated, and a copy must not draft from another's reply or its cache.
            self._batch.submit_task(replace(task, cache_scope=str(len(self.requests))))
        chunks = self._batch.advance(0 if starting else _SLICE_SECONDS)
        self.seconds += time.perf_counter() - start
        for id, chunk in chunks.items():
            request = self.requests[id]
            request.ended, request.reply = self.seconds - request.sent, chunk.reply
            request.first_token = min(request.first_token, request.ended)
            self.tokens += len(chunk.tokens)


def measure_concurrency(
    model: Model,
    prompts: Sequence[Prompt],
    levels: Sequence[int],
    options: Options,
    draft_tokens: int | None,
) -> list[Load]:
    ids = (model.tokenizer.encode_chat(prompt.messages) for prompt in prompts)
    tasks = [Task(each, replace(options, seed=seed), False) for seed, each in enumerate(ids)]
    with model.session(draft=False) as session:
        expected = [
            session.generate(task.prompt, **vars(task.options)).tokens
            for task in tqdm(tasks, unit="prompt", leave=False, disable=None)
        ]
    modes = ["plain"] if model.draft is None else ["plain", "drafted"]

    def serve(work: list[Task], level: int) -> dict[str, _Clients]:
        """The mode that has had less time goes next, so that both see the same noise."""
        with ExitStack() as stack:
            clients = {}
            # New batches each time, so that no prefix and no draft length is left from before.
            for mode in modes:
                drafts = mode == "drafted"
                length = draft_tokens if drafts else None
                batch = model.batch(concurrency=level, draft=drafts, draft_tokens=length)
                clients[mode] = _Clients(stack.enter_context(batch), work, level)
            while busy := [each for each in clients.values() if each.busy]:
                min(busy, key=lambda each: each.seconds).take_turn()
        return clients

    loads = []
    for level in tqdm(levels, unit="level", leave=False, disable=None):
        work = tasks * math.ceil(_ROUNDS * level / len(tasks))
        if model.device == "cuda":  # a server has long since captured its CUDA graphs
            serve(work[: _ROUNDS * level], level)
        else:
            serve([replace(tasks[0], options=Options(max_tokens=CPU_WARM_UP_TOKENS))], level)
        loads += [_load(level, *each, expected) for each in serve(work, level).items()]
    return loads


def _load(level: int, mode: str, clients: _Clients, expected: list[list[int]]) -> Load:
    requests = clients.requests
    replies = [request.reply for request in requests if request.reply]
    latencies = sorted(request.ended for request in requests)
    places = (index % len(expected) for index in range(len(requests)))
    pairs = zip(places, replies, strict=True)
    return Load(
        concurrency=level,
        mode=mode,
        requests=len(requests),
        tokens=clients.tokens,
        tokens_per_second=clients.tokens / clients.seconds,
        acceptance_length=clients.tokens / sum(reply.stats.passes for reply in replies),
        median_first_token_ms=median(request.first_token for request in requests) * 1e3,
        median_reply_ms=median(latencies) * 1e3,
        p95_reply_ms=latencies[math.ceil(0.95 * len(latencies)) - 1] * 1e3,
        differing_prompts=sorted({at + 1 for at, reply in pairs if reply.tokens != expected[at]}),
    )
