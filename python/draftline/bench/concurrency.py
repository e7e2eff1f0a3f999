"""Throughput and latency when several requests are in progress at once."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import median

from tqdm import tqdm

from draftline.batch import Batch
from draftline.bench.decoding import encode
from draftline.files.prompts import Prompt
from draftline.generation import Options, Task
from draftline.model import Model
from draftline.reply import Reply

# Each client sends at least this many requests, so that the thinning tail does not set the figure.
_TURNS = 4
_SLICE_SECONDS = 0.01  # how often replies in progress are read, as a server would
_CPU_WARM_UP_TOKENS = 16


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
    sent: float = field(default_factory=time.perf_counter)
    first_token: float = math.inf  # seconds after that
    ended: float = math.inf
    reply: Reply | None = None


def measure_concurrency(
    model: Model,
    prompts: Sequence[Prompt],
    levels: Sequence[int],
    *,
    max_tokens: int,
    draft_tokens: int | None,
    temperature: float,
) -> list[Load]:
    tasks = [
        Task(
            encode(model, prompt),
            Options(max_tokens=max_tokens, temperature=temperature, seed=seed),
            continuation=False,
        )
        for seed, prompt in enumerate(prompts)
    ]
    with model.session(draft=False) as session:
        expected = [
            session.generate(task.prompt, **vars(task.options)).tokens
            for task in tqdm(tasks, unit="prompt", leave=False, disable=None)
        ]
    modes = ["plain"] if model.draft is None else ["plain", "drafted"]
    runs = [(level, mode) for level in levels for mode in modes]
    return [
        _measure(model, tasks, expected, level, mode, draft_tokens if mode == "drafted" else None)
        for level, mode in tqdm(runs, unit="run", leave=False, disable=None)
    ]


def _measure(
    model: Model,
    tasks: list[Task],
    expected: list[list[int]],
    level: int,
    mode: str,
    draft_tokens: int | None,
) -> Load:
    def serve(work: list[Task]) -> tuple[list[_Request], float]:
        # A new batch each time, so that no prefix and no draft length is left from the warm-up.
        with model.batch(
            concurrency=level, draft=mode == "drafted", draft_tokens=draft_tokens
        ) as batch:
            start = time.perf_counter()
            return _serve(batch, work, level), time.perf_counter() - start

    work = tasks * math.ceil(_TURNS * level / len(tasks))
    if model.device == "cuda":
        serve(work[: _TURNS * level])  # a server has long since captured its graphs
    else:
        serve([replace(tasks[0], options=Options(max_tokens=_CPU_WARM_UP_TOKENS))])
    requests, seconds = serve(work)

    replies = [request.reply for request in requests if request.reply]
    tokens = sum(len(reply.tokens) for reply in replies)
    latencies = sorted(request.ended for request in requests)
    places = (index % len(tasks) for index in range(len(work)))
    pairs = zip(places, replies, strict=True)
    return Load(
        concurrency=level,
        mode=mode,
        requests=len(requests),
        tokens=tokens,
        tokens_per_second=tokens / seconds,
        acceptance_length=tokens / sum(reply.stats.passes for reply in replies),
        median_first_token_ms=median(request.first_token for request in requests) * 1e3,
        median_reply_ms=median(latencies) * 1e3,
        p95_reply_ms=latencies[math.ceil(0.95 * len(latencies)) - 1] * 1e3,
        differing_prompts=sorted({at + 1 for at, reply in pairs if reply.tokens != expected[at]}),
    )


def _serve(batch: Batch, work: list[Task], clients: int) -> list[_Request]:
    """Each client sends its next request as soon as its last is answered."""
    requests: list[_Request] = []  # by ticket
    while len(requests) < len(work) or len(batch) > 0:
        starting = work[len(requests) : len(requests) + clients - len(batch)]
        for task in starting:
            requests.append(_Request())
            batch.submit_task(task)
        chunks = batch.advance(0 if starting else _SLICE_SECONDS)
        now = time.perf_counter()
        for ticket, chunk in chunks.items():
            request = requests[ticket]
            request.first_token = min(request.first_token, now - request.sent)
            request.ended, request.reply = now - request.sent, chunk.reply
    return requests
