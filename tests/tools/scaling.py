"""Measures what ten times the work costs, on a model so small that the host's part shows.

    PYTHONPATH=tests python tests/tools/scaling.py [JOB...]

Each measurement has a process of its own. It reports processor time, and how far the peak of
resident memory rose, after the same job has run once at a small size.
"""

import os
import sys
import tempfile
import time
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import draftline
from draftline.synth.shapes import SHAPES
from draftline.synth.weights import synthesize
from support import memory, models

SENTENCE = "The quick brown fox, número 42, jumps over the lazy dog. "
SAMPLED = {"temperature": 3.0, "seed": 0, "ignore_eos": True}


def write_model(path):
    """One narrow layer with a window, so that the model's own cost for a token is constant."""
    layout = SHAPES["tiny-gemma4"]
    sizes = {"layers": 1, "hidden_size": 32, "ffn_size": 32, "heads": 1, "kv_heads": 1}
    sizes["context"] = 2**20
    window = replace(layout.window, kv_heads=1)
    SHAPES["tiny-scaling"] = replace(layout, **sizes, window=window, sliding=[True])
    synthesize("tiny-scaling", "Q8_0", path)


def reply(model, count, draft=False, **options):
    session = model.session(draft=draft, draft_tokens=3 if draft else None)
    return session.generate([1], max_tokens=count, **SAMPLED, **options)


def text_prompt(model, count):
    model.session().generate(SENTENCE * (count // len(SENTENCE)), max_tokens=1)


def chat(model, count):
    turns = [
        {"role": ("user", "assistant")[i % 2], "content": "Hi there"} for i in range(count + 1)
    ]
    model.session().chat(turns, max_tokens=1)


def stream(model, count):
    stop = ["never said", "e" * 100]
    chunks = model.session().stream([1], max_tokens=count, stop=stop, logprobs=2, **SAMPLED)
    assert sum(len(chunk.tokens) for chunk in chunks) == count


def turns(model, count):
    """Each takes a checkpoint, and the next rewinds into the reply."""
    session, ids = model.session(), []
    for turn in range(count):
        ids += models.random_ids(100, seed=turn)
        session.generate(ids, max_tokens=20, **SAMPLED)


def batch(model, count):
    model.generate_batch([[1 + i % 500, 2] for i in range(count)], max_tokens=2, concurrency=4)


def rounds(model, count):
    for _ in range(count):
        with draftline.Model(model.path, None, "cpu", 1) as another:
            another.session().generate("Hello", max_tokens=2)


# The unit of size, the smaller size, and the job.
JOBS = {
    "prompt": ("characters", 20_000, text_prompt),
    "chat": ("messages", 1_000, chat),
    "reply": ("tokens", 3_000, reply),
    "stream": ("tokens", 3_000, stream),
    "penalty": ("tokens", 3_000, lambda model, n: reply(model, n, repetition_penalty=1.1)),
    "ngram": ("tokens", 3_000, lambda model, n: reply(model, n, "ngram")),
    "function": ("tokens", 1_000, lambda model, n: reply(model, n, lambda ids: ids[-3:])),
    "turns": ("turns", 30, turns),
    "batch": ("requests", 4_000, batch),
    "rounds": ("loads", 20, rounds),
}


def measure(path, name, size):
    model, job = draftline.Model(path, None, "cpu", 1), JOBS[name][2]
    job(model, JOBS[name][1] // 10)
    resident, start = memory.of_process(), time.process_time()
    job(model, size)
    return time.process_time() - start, memory.of_process("VmHWM") - resident


def main():
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    with tempfile.TemporaryDirectory() as folder:
        write_model(path := Path(folder, "scaling.gguf"))
        print("| Job | Size | Seconds | Ratio | Memory, MB |\n| --- | --- | --- | --- | --- |")
        for name in sys.argv[1:] or JOBS:
            unit, size, _ = JOBS[name]
            with get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                small, large = (pool.apply(measure, (path, name, n)) for n in (size, 10 * size))
            print(
                f"| {name} | {size:,} → {10 * size:,} {unit} | {small[0]:.2f} → {large[0]:.2f} "
                f"| {large[0] / small[0]:.1f} | {small[1] / 1e6:.1f} → {large[1] / 1e6:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
