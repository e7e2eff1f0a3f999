"""`serve --replicas` with two CPU replicas. test_on_ray.py runs these, which share a server."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from ipaddress import ip_address

import psutil
import pytest

import draftline
from support import models
from support.servers import (
    CHAT,
    HELLO,
    MESSAGES,
    PATIENCE,
    RESPONSES,
    TEXT,
    Server,
    events,
    wait_until,
)

KEY = {"Authorization": "Bearer secret"}
CHOICES = 8
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True, "stream": True, "n": CHOICES}


@pytest.fixture(scope="module")
def target(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("long") / "m.gguf"
    return models.rewrite(tiny(), path, {"qwen3.context_length": 32768})


def replica_processes(server):
    """By their numbers. Ray titles a process after its application."""
    found = {}
    for child in psutil.Process(server.process.pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess, IndexError):
            if (title := child.cmdline()[0]).startswith("ray::ServeReplica:"):
                found[int(title.split(":")[3].rpartition("-")[2])] = child
    return found


def by_replica(server, name):
    metrics = server.metrics(KEY)
    return [metrics.get(f'{name}{{replica="{number}"}}') for number in range(2)]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("prefixes")


@pytest.fixture(scope="module")
def server(target, tiny, cache_dir):
    options = ["--replicas", 2, "--api-key", "secret", "--max-body-bytes", 10_000]
    options += ["-d", tiny("dflash"), "--cache-dir", cache_dir]
    server = Server({"device": "cpu"}, target, *options)
    yield server
    server.process.kill()


def test_every_reply_is_its_solo_plain_one(server, target):
    bodies = [
        {"prompt": models.random_ids(5 + 9 * n, seed=n), "max_tokens": 40, "seed": n}
        | {"temperature": n % 3}
        for n in range(16)
    ]
    with draftline.Model(target, None, "cpu", 1) as model:
        expected = [model.session().generate(**body).text for body in bodies]

    def ask(body):
        if body["seed"] % 2:
            return server.post(TEXT, body, KEY)["choices"][0]["text"]
        stream = events(server.ask(TEXT, body | {"stream": True}, KEY)[1])
        return "".join(event["choices"][0]["text"] for event in stream)

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, bodies)) == expected
    assert all(by_replica(server, "generated_tokens_total"))
    assert server.announcement.startswith("Serving 2 x m.gguf")


def test_a_conversation_keeps_its_cache(server):
    def converse(number):
        messages, earlier = [{"role": "system", "content": "Be brief."}], 0
        for turn in range(4):
            messages.append({"role": "user", "content": f"{number} asks for the {turn}. time"})
            usage = server.post(CHAT, {"messages": messages, "max_tokens": 4}, KEY)["usage"]
            assert usage["prompt_tokens_details"]["cached_tokens"] >= earlier
            messages.append({"role": "assistant", "content": "Yes."})
            earlier = usage["prompt_tokens"]

    before = by_replica(server, "prompt_tokens_total")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(converse, range(4)))
    assert all(map(float.__gt__, by_replica(server, "prompt_tokens_total"), before))


def test_routes_key_and_limits_are_a_single_servers(server):
    hello = {"messages": HELLO, "max_tokens": 2}
    assert server.post(MESSAGES, hello, {"X-Api-Key": "secret"})["type"] == "message"
    assert server.post(RESPONSES, {"input": "hi", "max_output_tokens": 16}, KEY)["output"]
    assert json.loads(server.ask("/v1/models", None, KEY)[1])["data"][0]["id"] == "m"
    assert server.ask("/health")[0] == 200
    assert server.ask(CHAT, hello)[0] == server.ask("/metrics")[0] == 401
    assert server.ask(CHAT, hello, KEY | {"Origin": "http://other.example"})[0] == 403
    assert server.ask(CHAT, b" " * 10_001, KEY)[0] == 413
    assert server.ask(CHAT, b"{", KEY)[0] == 400


def test_clients_caches_stay_apart(server):
    body = {"prompt": models.random_ids(100, seed=99), "max_tokens": 1}
    usages = [server.post(TEXT, body, KEY | {"Api-Key": key})["usage"] for key in "aabc"]
    assert [u["prompt_tokens_details"]["cached_tokens"] for u in usages] == [0, 99, 0, 0]


def test_ray_listens_only_on_loopback_and_wants_a_token(server):
    listening = [each for each in psutil.net_connections() if each.status == "LISTEN"]
    hosts = [ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in listening]
    assert len(hosts) > 3 and all(host.is_loopback for host in hosts), listening
    (port,) = (
        each.laddr.port for each in listening if psutil.Process(each.pid).name() == "gcs_server"
    )
    probe = "import ray._raylet as r, sys; r.GcsClient(address=sys.argv[1]).get_all_job_info()"
    run = subprocess.run(
        [sys.executable, "-c", probe, f"127.0.0.1:{port}"], capture_output=True, text=True
    )
    assert run.returncode and "token" in run.stderr.lower(), run.stderr


def test_ray_gathers_no_usage_statistics(server):
    commands = [each.cmdline() for each in psutil.Process(server.process.pid).children(True)]
    assert any("gcs_server" in command[0] for command in commands if command)
    assert not any("UsageStats" in word for command in commands for word in command)


def test_a_client_that_leaves_frees_its_replica(server):
    with closing(server.send(TEXT, {"prompt": "a"} | ENDLESS, KEY)):
        wait_until(lambda: sum(by_replica(server, "requests_running")) == CHOICES)
    wait_until(lambda: sum(by_replica(server, "requests_cancelled_total")) == CHOICES)


def test_a_killed_replica_loses_only_its_own_requests_and_is_replaced(server):
    streams = []
    for prompt in "bc":
        streams.append(server.send(TEXT, {"prompt": prompt} | ENDLESS, KEY))
        wait_until(lambda: sum(by_replica(server, "requests_running")) == CHOICES * len(streams))
        if len(streams) == 1:
            victim = by_replica(server, "requests_running").index(CHOICES)
    doomed, spared = (stream.getresponse() for stream in streams)
    replica_processes(server)[victim].kill()
    assert doomed.read().decode().split("\n\n")[-2].startswith("event: error\ndata: ")
    wait_until(lambda: by_replica(server, "requests_running")[victim] is None)
    assert server.ask(TEXT, {"prompt": "b", "max_tokens": 2}, KEY)[0] == 200
    assert by_replica(server, "requests_running")[1 - victim] == CHOICES
    assert spared.readline().startswith(b"data: {")
    for each in (spared, *streams):
        each.close()
    wait_until(lambda: by_replica(server, "generated_tokens_total")[victim] == 0)
    server.post(TEXT, {"prompt": "d", "max_tokens": 2, "ignore_eos": True}, KEY)
    assert by_replica(server, "generated_tokens_total")[victim] == 2


def test_stopping_saves_the_caches_and_leaves_nothing_running(server, cache_dir):
    children = psutil.Process(server.process.pid).children(recursive=True)
    for process in (server.process, *children):  # as systemd does
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    log = server.process.communicate(timeout=PATIENCE)[1]
    assert server.process.returncode == 0 and "died, and is being replaced" in log, log
    assert "Traceback" not in log and list(cache_dir.glob("*.session"))
    wait_until(lambda: not any(map(is_alive, children)))
