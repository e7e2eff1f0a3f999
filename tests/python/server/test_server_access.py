"""Foreign pages and hosts are refused, and no client learns of another's prompt or of the disk.

Foreign names appear as header values only. Every request goes to the test's own loopback port.
"""

import json
from contextlib import closing

import pytest

from support import models
from support.servers import CHAT, HELLO, TEXT, hosted

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

BODY = {"prompt": "a", "max_tokens": 1}
PAGE = "https://chat.example"


def statuses(server, header, values, **more):
    return {server.ask(TEXT, BODY, {header: value} | more)[0] for value in values}


def test_foreign_pages_and_hosts_are_refused_by_default(load, tiny):
    with hosted(load(tiny())) as server:
        status, text = server.ask(TEXT, BODY, {"Origin": PAGE, "Content-Type": "text/plain"})
        assert status == 403 and "--allow-origin" in json.loads(text)["error"]["message"]
        assert statuses(server, "Origin", ["null", "", "http://127.0.0.1:1"]) == {403}
        foreign = ["a.example", "A.example.:80", "localhost.a.example", "127.0.0.1.a.example"]
        assert statuses(server, "Host", foreign) == {403}
        assert server.ask("/metrics", None, {"Host": "a.example"})[0] == 403
        assert statuses(server, "Origin", ["http://a.local"], Host="a.local") == {403}
        assert server.metrics()["generated_tokens_total"] == 0

        private = ["LocalHost:80", "[::1]:8000", "192.0.2.1", "gpu-box", "host.docker.internal:1"]
        assert statuses(server, "Host", private) == {200}
        assert statuses(server, "Origin", [f"http://127.0.0.1:{server.port}"]) == {200}


def test_a_proxys_name_needs_a_setting_or_an_api_key(load, tiny):
    with hosted(load(tiny()), allow_hosts=["LLM.example"]) as server:
        assert statuses(server, "Origin", ["https://llm.example"], Host="llm.example") == {200}
        assert statuses(server, "Host", ["a.llm.example"]) == {403}
    with hosted(load(tiny()), api_key="k") as server:
        assert statuses(server, "Host", ["llm.example"], Authorization="Bearer k") == {200}
        assert statuses(server, "Host", ["llm.example"]) == {401}
        assert statuses(server, "Origin", [PAGE], Authorization="Bearer k") == {403}


@pytest.mark.parametrize("allowed", ["https://Chat.example/", "*"])
def test_an_allowed_origin_gets_cors_on_preflights_streams_and_errors(load, tiny, allowed):
    readers, page = ("*" if allowed == "*" else PAGE), {"Origin": PAGE}
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-any"}
    with hosted(load(tiny()), allow_origins=[allowed], api_key="k") as server:
        for method, body, headers, status in (
            ("OPTIONS", None, asks, 200),
            (None, BODY | {"stream": True}, {"Authorization": "Bearer k"}, 200),
            (None, {}, {"Authorization": "Bearer k"}, 400),
            (None, BODY, {}, 401),
        ):
            with closing(server.send(TEXT, body, page | headers, method)) as connection:
                response = connection.getresponse()
            assert (response.status, response.headers["access-control-allow-origin"]) == (
                status,
                readers,
            )
            assert response.headers["access-control-allow-headers"] == (method and "x-any")


@pytest.mark.parametrize(
    ("fields", "headers"),
    [
        ({"user": "b"}, {}),
        ({"user": None, "cache_salt": "a"}, {}),
        ({"safety_identifier": "b"}, {}),
        ({"cache_salt": "b"}, {}),
        ({"cache_prompt": False}, {}),
        ({}, {"Authorization": "Bearer b"}),
        ({}, {"X-Api-Key": "b"}),
    ],
    ids=str,
)
def test_a_prefix_is_reused_only_by_the_same_client(load, tiny, fields, headers):
    body = {"prompt": models.random_ids(70), "max_tokens": 1, "user": "a"}

    def reused(*request):
        return server.post(TEXT, *request)["usage"]["prompt_tokens_details"]["cached_tokens"]

    with hosted(load(tiny())) as server:
        assert [reused(body), reused(body | fields, headers), reused(body)] == [0, 0, 69]


def test_a_missing_template_is_reported_without_the_models_path(load, tiny, tmp_path):
    path = models.rewrite(tiny(), tmp_path / "m.gguf", {"tokenizer.chat_template": None})
    with hosted(load(path)) as server:
        status, text = server.ask(CHAT, {"messages": HELLO})
    assert status == 400 and "no chat template" in text and str(tmp_path) not in text
