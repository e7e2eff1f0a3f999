"""Servers on a free loopback port: a real `draftline serve` process, or a thread of this one."""

import http.client
import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from draftline.server import Settings, create_app

PATIENCE = 120  # seconds; it only turns a hang into a failure
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
HELLO = [{"role": "user", "content": "hello there"}]


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class Endpoint:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}/v1"

    def client(self, api_key="unused"):
        import openai

        transport = openai.DefaultHttpxClient(trust_env=False)  # no proxy
        return openai.OpenAI(
            base_url=self.url,
            api_key=api_key,
            max_retries=0,
            timeout=PATIENCE,
            http_client=transport,
        )

    def anthropic_client(self, api_key="unused"):
        import anthropic

        return anthropic.Anthropic(
            base_url=self.url.removesuffix("/v1"),
            api_key=api_key,
            max_retries=0,
            timeout=PATIENCE,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    def send(self, path, body=None, headers=None, method=None):
        """Sends a request, and returns its connection without waiting for the response."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        """The status and the text of the response."""
        with closing(self.send(path, body, headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def post(self, path, body, headers=None):
        """The JSON of a response that must succeed."""
        status, text = self.ask(path, body, headers)
        assert status == 200, text
        return json.loads(text)

    def metrics(self, headers=None):
        lines = self.ask("/metrics", None, headers)[1].splitlines()
        pairs = (line.removeprefix("draftline_").split() for line in lines if line[0] != "#")
        return {name: float(value) for name, value in pairs}

    def wait_for(self, **wanted):
        deadline = time.monotonic() + PATIENCE
        while not wanted.items() <= (metrics := self.metrics()).items():
            assert time.monotonic() < deadline, metrics
            time.sleep(0.01)


def events(text):
    """The JSON events of a stream, which must end with [DONE]."""
    *payloads, done = (event.removeprefix("data: ") for event in text.split("\n\n")[:-1])
    assert done == "[DONE]"
    return [json.loads(payload) for payload in payloads if not payload.startswith(":")]


def named_events(text):
    """The JSON events of a stream in which each is named after its type."""
    pairs = [event.split("\ndata: ") for event in text.split("\n\n")[:-1]]
    found = [json.loads(payload) for _, payload in pairs]
    assert [name for name, _ in pairs] == [f"event: {each['type']}" for each in found]
    return found


class Server(Endpoint):
    def __init__(self, placement, target, *options):
        command = [sys.executable, "-m", "draftline", "serve", "--port", "0", "-m", target]
        for name, value in placement.items():
            command += [] if value is None else [f"--{name}", value]
        self.process = subprocess.Popen(
            list(map(str, [*command, *options])), stderr=subprocess.PIPE, text=True
        )
        self.announcement = line = self.process.stderr.readline()
        found = re.search(r"http://127\.0\.0\.1:(\d+)/v1", line)
        assert found, line
        super().__init__(int(found[1]))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        """It must leave when asked, and must have had nothing to complain of."""
        self.process.terminate()
        try:
            complaints = self.process.communicate(timeout=PATIENCE)[1]
        finally:
            self.process.kill()
        assert (self.process.returncode, complaints) == (0, ""), complaints

    def memory(self, field="VmRSS"):
        """In bytes, by its name in /proc/PID/status."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(rf"{field}:\s+(\d+)", status)[1]) * 1024


@contextmanager
def hosted(model, grace=None, **settings):
    """The application under uvicorn in this process, which starts faster and can be patched."""
    import uvicorn

    from draftline.server.headers import HeaderDeadline

    app = create_app(model, Settings(**settings))
    config = uvicorn.Config(
        app, http=HeaderDeadline, log_level="critical", timeout_graceful_shutdown=grace
    )
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)  # a stall shows soon
        endpoint = Endpoint(listener.getsockname()[1])
        endpoint.host = uvicorn.Server(config)
        running = pool.submit(endpoint.host.run, [listener])
        try:
            yield endpoint
        finally:
            endpoint.host.should_exit = True
            running.result()
