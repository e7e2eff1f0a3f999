"""Replays one multi-turn agent workload against `draftline serve` and then llama-server.

    PYTHONPATH=tests python tests/tools/agent_workload.py MODEL.gguf PATH/TO/llama-server [THREADS]

Eight clients start together, under one long system prompt. At each turn a client adds the server's
own answer and a new piece of source code to its history, and asks again at once.
"""

import argparse
import inspect
import json
import socket
import statistics
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

from support.servers import CHAT, Endpoint, Server

CLIENTS, TURNS, REPLY_TOKENS, CONTEXT = 8, 5, 48, 4096
SYSTEM = "You are a coding agent. The project's conventions:\n" + inspect.getsource(textwrap)[:6000]
CODE, PIECE = inspect.getsource(argparse), 800


def converse(server, client):
    """The seconds to the first token, and the usage, of each turn."""
    messages, turns = [{"role": "system", "content": SYSTEM}], []
    for turn in range(TURNS):
        code = CODE[(client * TURNS + turn) * PIECE :][:PIECE]
        messages.append({"role": "user", "content": f"The tool read:\n{code}\nExplain this code."})
        body = {"messages": messages, "temperature": 0, "max_tokens": REPLY_TOKENS, "stream": True}
        body["stream_options"] = {"include_usage": True}
        start, first, text = time.perf_counter(), None, ""
        with closing(server.send(CHAT, body)) as connection:
            for line in connection.getresponse():
                if line.startswith(b"data: {"):
                    event = json.loads(line.removeprefix(b"data: "))
                    text += "".join(each["delta"].get("content") or "" for each in event["choices"])
                    first = first or (text and time.perf_counter() - start)
        turns.append((first or time.perf_counter() - start, event["usage"]))
        messages.append({"role": "assistant", "content": text})
    return turns


def measure(name, server):
    server.post(CHAT, {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4})
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = list(pool.map(converse, [server] * CLIENTS, range(CLIENTS)))
    seconds = time.perf_counter() - start
    waits, usages = zip(*(turn for turns in clients for turn in turns), strict=True)
    prompts, replies = (
        sum(u[key] for u in usages) for key in ("prompt_tokens", "completion_tokens")
    )
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    print(
        f"{name}: first token after {statistics.mean(waits):.2f} s on average, "
        f"{statistics.median(waits):.2f} s at the median and {max(waits):.2f} s at worst; "
        f"{replies} tokens in {seconds:.1f} s, {replies / seconds:.1f} a second; "
        f"{prompts - cached} of {prompts} prompt tokens computed",
        flush=True,
    )


@contextmanager
def llama_server(program, model, threads):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        server = Endpoint(probe.getsockname()[1])
    options = ["--port", server.port, "-t", threads, "-np", CLIENTS, "-c", CLIENTS * CONTEXT]
    command = list(map(str, [program, "-m", model, "--host", "127.0.0.1", *options]))
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError):
                    if server.ask("/health")[0] == 200:
                        break
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()


def main(model, program, threads=2):
    with Server({"threads": threads}, model) as server:
        measure("draftline", server)
    with llama_server(program, model, threads) as server:
        measure("llama-server", server)


if __name__ == "__main__":
    main(*sys.argv[1:])
