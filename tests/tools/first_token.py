"""Times a short request and a running stream, alone and behind a long prompt.

Usage: python tests/tools/first_token.py [MODEL]
"""

import random
import sys
from statistics import median
from time import perf_counter

import draftline

LONG, SHORT = 2500, 20


def prompt(length: int) -> list[int]:
    return [random.randrange(100, 1000) for _ in range(length)]


def first_token(batch: draftline.Batch, length: int) -> float:
    start, ticket = perf_counter(), batch.submit(prompt(length), max_tokens=1)
    while ticket not in batch.advance(0):
        pass
    return perf_counter() - start


def step(batch: draftline.Batch) -> float:
    start = perf_counter()
    batch.advance(0)
    return perf_counter() - start


def report(what: str, alone: list[float], behind: list[float]) -> None:
    base = median(alone)
    print(
        f"{what}: {1e3 * base:.1f} ms alone; behind the long prompt {median(behind) / base:.1f} "
        f"times that in the median, and at most {max(behind) / base:.1f}"
    )


def main() -> None:
    model = draftline.Model(sys.argv[1] if sys.argv[1:] else None, draft=None)
    batch = model.batch()
    alone = [first_token(batch, SHORT) for _ in range(15)]
    batch.submit(prompt(LONG), max_tokens=1)
    behind = []
    while len(batch):  # the worst case: each arrives just as a step has begun
        behind.append(step(batch) + first_token(batch, SHORT))
    report("first token", alone, behind)

    stream = batch.submit(prompt(SHORT), ignore_eos=True)
    alone = [step(batch) for _ in range(30)]
    batch.submit(prompt(LONG), max_tokens=1)
    behind = []
    while len(batch) > 1:
        behind.append(step(batch))
    batch.cancel(stream)
    report("a stream's gaps", alone, behind)

    chunked, start = first_token(batch, LONG), perf_counter()
    model.generate_batch([prompt(LONG)], max_tokens=1)
    print(f"the long prompt: {chunked:.2f} s, or {perf_counter() - start:.2f} s in generate_batch")


if __name__ == "__main__":
    main()
