"""Starts a llama-server and times it on the benchmark's prompts.

llama.cpp's speculative decoding is in its programs, and not in the C interface that llama.py uses.
"""

import json
import re
import shlex
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import Any

from draftline.bench.baseline import features
from draftline.bench.machine import wait_until_idle
from draftline.errors import Error
from draftline.model import Model
from draftline.options import Options

_POLL_SECONDS = 0.05
_DRAFT_ROOM = 128  # tokens of context, since it stops drafting near the end


@dataclass(frozen=True)
class ServerReply:
    tokens: list[int]
    seconds: float  # of decoding, by the server's own clock
    drafted: int
    accepted: int


class LlamaServer:
    """A llama-server of our own, on a Unix socket in a private folder.

    `command` is the program and the user's options, which override all of ours but the socket.
    """

    def __init__(self, command: str, model: Model, context: int, threads: int) -> None:
        self.command = command
        program, *given = shlex.split(command) or [""]
        ours = [
            "-m",
            str(model.path),
            "-t",
            str(threads),
            "-c",
            str(context + _DRAFT_ROOM),
            "-np",
            "1",
        ]
        if model.device == "cpu":
            ours += ["-ngl", "0", "--device", "none"]
        elif not model.offloading:  # else it is left to fit the model to the free memory
            ours += ["-ngl", "999"]
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self._address, self._log = str(folder / "llama.sock"), folder / "log"
            with self._log.open("wb") as log:
                self._process = subprocess.Popen(
                    [Path(program).expanduser(), *ours, *given, "--host", self._address],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            stack.callback(self._process.wait)
            stack.callback(self._process.kill)
            self.build = self._describe_build()
            self.close = stack.pop_all().close

    def decode(self, prompt: list[int], options: Options) -> ServerReply:
        neutral = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1, "cache_prompt": False}
        wait_until_idle()
        reply = self._request(
            "/completion",
            neutral
            | {"prompt": prompt, "n_predict": options.max_tokens, "return_tokens": True}
            | {name: getattr(options, name) for name in ("temperature", "seed", "ignore_eos")},
        )
        timings = reply["timings"]
        drafts = (timings.get(key, 0) for key in ("draft_n", "draft_n_accepted"))
        return ServerReply(reply["tokens"], timings["predicted_ms"] / 1e3, *drafts)

    def _describe_build(self) -> str:
        """Waits until the model is loaded."""
        while self._process.poll() is None:
            with suppress(Error):
                self._request("/health")
                break
            time.sleep(_POLL_SECONDS)
        number = self._request("/props").get("build_info", "an unknown build")
        line = re.search("system_info: .*?\\| (.*)", self._log.read_text(errors="replace"))
        return f"{number}, built with {features(line[1])}" if line else str(number)

    def _request(self, route: str, body: object = None) -> Any:
        try:
            with closing(HTTPConnection("localhost")) as connection:
                connection.sock = socket.socket(socket.AF_UNIX)
                connection.sock.connect(self._address)
                data = None if body is None else json.dumps(body)
                connection.request("POST" if data else "GET", route, data)
                response = connection.getresponse()
                if response.status == 200:
                    return json.load(response)
                reason = response.read().decode(errors="replace")
        except (OSError, HTTPException, ValueError) as error:
            lines = self._log.read_text(errors="replace").strip().splitlines()
            errors = [line for line in lines if "error" in line.lower()]
            reason = (errors or lines[-1:] or [str(error)])[0]
        raise Error(f"`{self.command}` failed: {reason}")
