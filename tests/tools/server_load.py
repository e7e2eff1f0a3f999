"""Measures a server process on a tiny model, so that the server's own part shows. Linux only.

PYTHONPATH=tests python tests/tools/server_load.py streaming|limits|soak
"""

import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import draftline
from draftline.synth.weights import synthesize
from support import models
from support import soak as mix
from support.servers import CHAT, HELLO, MESSAGES, TEXT, Server

ONE_THREAD = {"threads": 1}
MB = 10**6
REMEMBERED_TOKENS = 1 << 17  # of one user's past replies


def streaming(folder):
    """Tokens a second through HTTP, beside a loop over `Batch.advance` in this process."""
    path, tokens = tiny(folder, "qwen3"), 500
    options = {"max_tokens": tokens, "ignore_eos": True, "temperature": 1.0, "seed": 1}

    def direct(streams, more):
        with model.batch(draft=False) as batch:
            for _ in range(streams):
                batch.submit(HELLO, **options, **more)
            while len(batch):
                batch.advance()

    def served(streams, more):
        body = {"messages": HELLO, "stream": True} | options | more
        for status, _ in pool.map(lambda _: server.ask(CHAT, body), range(streams)):
            assert status == 200

    with (
        draftline.Model(path, None, threads=1) as model,
        Server(ONE_THREAD, path, "-d", "none") as server,
        ThreadPoolExecutor(16) as pool,
    ):
        for streams, more in ((1, {}), (1, {"stop": "never"}), (16, {}), (16, {"stop": "never"})):
            runs = [[seconds(way, streams, more) for way in (direct, served)] for _ in range(5)]
            batch, http = (streams * tokens / min(times) for times in zip(*runs, strict=True))
            print(
                f"{streams} streams {more}: batch {batch:.0f}, HTTP {http:.0f} ({http / batch:.0%})"
            )


def limits(folder):
    """What costly requests do to the server's peak memory, and to the latency of /health."""
    path = models.write_reciter(folder / "m.gguf", [9], {"llama.context_length": 32768})
    huge = [{"role": "user", "content": "a" * 3_900_000}]
    long = {"messages": HELLO, "max_tokens": 20_000, "ignore_eos": True}
    long |= {"logprobs": True, "top_logprobs": 20}

    def uploads(server):
        with ExitStack() as stack:
            headers = {"Content-Length": "4000001"}
            for _ in range(100):
                stack.enter_context(closing(server.send(TEXT, b" " * 4_000_000, headers)))
        return "abandoned"

    def asking(route, body, count):
        data = json.dumps(body).encode()
        return lambda server: set(pool.map(lambda _: server.ask(route, data)[0], range(count)))

    with ThreadPoolExecutor(8) as pool:
        for name, job in {
            "100 unfinished 4 MB uploads, with 20 slots": uploads,
            "six 3.9 MB prompts": asking(TEXT, {"prompt": huge[0]["content"]}, 6),
            "six 3.9 MB chats": asking(MESSAGES, {"messages": huge}, 6),
            "20,000 tokens with 20 alternatives": asking(CHAT, long, 1),
        }.items():
            with Server(ONE_THREAD, path, "--concurrency", 4, "--max-queue", 16) as server:
                server.post(CHAT, {"messages": HELLO, "max_tokens": 1})
                before, slowest, running = server.memory("VmHWM"), 0, pool.submit(job, server)
                while not running.done():
                    slowest = max(slowest, seconds(server.ask, "/health"))
                    time.sleep(0.01)
                grown = (server.memory("VmHWM") - before) / MB
                print(f"{name}: {running.result()}, +{grown:.0f} MB, /health in {slowest:.2f} s")


def soak(folder):
    """20,000 requests under a memory cap, among clients that stall and never close."""
    target, drafter = tiny(folder, "qwen3"), tiny(folder, "dflash")
    unread = {"messages": HELLO, "stream": True, "n": 8, "max_tokens": 400, "ignore_eos": True}
    unread |= {"logprobs": True, "top_logprobs": 20}
    filler = {"prompt": [1], "max_tokens": 400, "ignore_eos": True, "temperature": 6.0}
    next_stall = 0.0

    def stall():
        """By the clock, so that as many are stalled at once however fast the rest goes."""
        nonlocal next_stall
        if time.monotonic() > next_stall:
            next_stall = time.monotonic() + 30
            for request in ((CHAT, unread), (TEXT, b"{", {"Content-Length": "9"})):
                stalled.enter_context(closing(server.send(*request)))

    with (
        draftline.Model(target, None, threads=1) as model,
        Server(ONE_THREAD, target, "-d", drafter, *mix.OPTIONS) as server,
        ExitStack() as stalled,
    ):
        cap = server.memory("VmData") + 300 * MB
        resource.prlimit(server.process.pid, resource.RLIMIT_DATA, (cap, cap))
        # Lookup's index of past replies grows until it is full, which would hide a leak.
        for number in range(mix.USERS * (REMEMBERED_TOKENS // filler["max_tokens"] + 1)):
            server.post(TEXT, filler | {"user": number % mix.USERS})
            stall()
        for round, resident in enumerate(mix.soak(server, model.session(), 20, 1000), 1):
            files = len(list(Path(f"/proc/{server.process.pid}/fd").iterdir()))
            print(
                f"{round},000 requests: {resident / MB:.1f} MB resident, {files} open files",
                flush=True,
            )
            stall()
        metrics = server.metrics()
    print({name: value for name, value in metrics.items() if "total" in name})
    assert not any('status="5' in name for name in metrics)


def tiny(folder, architecture):
    synthesize(f"tiny-{architecture}", "Q8_0", path := folder / f"{architecture}.gguf")
    return path


def seconds(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        {job.__name__: job for job in (streaming, limits, soak)}[sys.argv[1]](Path(name))
