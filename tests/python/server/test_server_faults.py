"""Stalled clients, full queues, failed steps and shutdown end within the protocol."""

import json
import socket
import threading
from contextlib import closing

import numpy as np
import pytest

import draftline
from draftline.synth import tiny_vocabulary
from support import models
from support.servers import CHAT, HELLO, PATIENCE, TEXT, events, hosted, wait_until

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

SHORT = {"prompt": "a", "temperature": 1, "seed": 5, "max_tokens": 8}
ENDLESS = {"prompt": [1], "max_tokens": 10**6, "ignore_eos": True}


@pytest.fixture
def endless(load, tiny, tmp_path):
    return load(models.rewrite(tiny(), tmp_path / "m.gguf", {"qwen3.context_length": 2**20}))


def wait_for_status(server, status, path=TEXT, body=SHORT):
    wait_until(lambda: server.ask(path, body)[0] == status)


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_slot(endless):
    with hosted(endless, concurrency=1, max_queue=1) as server:
        for cancelled, stream in ((2, True), (4, False)):
            running = server.send(TEXT, ENDLESS | {"stream": stream})
            server.wait_for(requests_running=1)
            waiting = server.send(TEXT, ENDLESS | {"stream": stream})
            server.wait_for(requests_running=1, requests_waiting=1)
            status, text = server.ask(TEXT, SHORT)
            assert (status, json.loads(text)["error"]["code"]) == (429, "queue_full")
            waiting.close()
            server.wait_for(requests_running=1, requests_waiting=0)
            running.close()
            server.wait_for(requests_running=0, requests_cancelled_total=cancelled)
        assert server.ask(TEXT, SHORT)[0] == 200


def test_each_reply_of_a_request_takes_a_slot_and_all_end_with_it(endless):
    with hosted(endless, concurrency=2, max_queue=2) as server:
        with closing(server.send(TEXT, ENDLESS | {"n": 3})):
            server.wait_for(requests_running=2, requests_waiting=1)
            assert server.ask(TEXT, SHORT | {"n": 2})[0] == 429
        server.wait_for(requests_running=0, requests_cancelled_total=3)
        assert server.ask(TEXT, SHORT | {"prompt": [[1], [1] * 2**20]})[0] == 400
        server.wait_for(requests_running=0, requests_waiting=0)
        assert server.ask(TEXT, SHORT | {"n": 4})[0] == 200


def test_an_unfinished_upload_holds_a_slot_until_its_deadline(endless, monkeypatch):
    unfinished = (TEXT, b"{", {"Content-Length": "9"})
    with hosted(endless, concurrency=1, max_queue=0) as server:
        with closing(server.send(*unfinished)):
            server.ask("/health")
            assert server.ask(TEXT, SHORT)[0] == 429
        wait_for_status(server, 200)
        monkeypatch.setattr("draftline.server.connection.CLIENT_TIMEOUT_SECONDS", 0.2)
        assert server.ask(*unfinished)[0] == 408


def test_a_connection_that_sends_no_whole_headers_is_closed(endless, monkeypatch):
    monkeypatch.setattr("draftline.server.headers.CLIENT_TIMEOUT_SECONDS", 0.5)
    with (
        hosted(endless) as server,
        closing(server.send(TEXT, ENDLESS)),
        closing(server.send("/health")) as used,
        socket.create_connection(("127.0.0.1", server.port), PATIENCE) as silent,
    ):
        used.getresponse().read()
        used.sock.sendall(b"POST / HT")
        assert silent.recv(1) == used.sock.recv(1) == b""
        server.wait_for(requests_running=1, requests_cancelled_total=0)  # a long reply goes on


def test_a_client_that_stops_reading_loses_its_slot(endless, monkeypatch):
    monkeypatch.setattr("draftline.server.connection.CLIENT_TIMEOUT_SECONDS", 0.5)
    with (
        hosted(endless, concurrency=1, max_queue=0) as server,
        closing(server.send(TEXT, ENDLESS | {"stream": True, "logprobs": 20})),
    ):
        server.wait_for(requests_cancelled_total=1)
        assert server.ask(TEXT, SHORT)[0] == 200


@pytest.mark.parametrize("path", [TEXT, CHAT])
def test_a_prompt_far_over_the_context_is_not_tokenized_whole(load, tiny, monkeypatch, path):
    model, text, lengths = load(tiny()), "a" * 3_900_000, []
    encode = model.tokenizer.encode
    monkeypatch.setattr(
        model.tokenizer,
        "encode",
        lambda text, **how: lengths.append(len(text)) or encode(text, **how),
    )
    body = {"prompt": text} if path == TEXT else {"messages": [HELLO[0] | {"content": text}]}
    with hosted(model) as server:
        error = json.loads(server.ask(path, body)[1])["error"]
    assert error["code"] == "context_length_exceeded"
    assert 0 < sum(lengths) < 100_000


def test_a_long_text_that_just_fits_the_context_is_answered(load, tiny):
    body = {"prompt": "<|im_start|>" * 2047, "max_tokens": 1}  # counted in two pieces
    with hosted(load(tiny())) as server:
        assert server.post(TEXT, body)["usage"]["prompt_tokens"] == 2047


def test_writing_a_whole_reply_does_not_hold_up_other_requests(load, tiny, monkeypatch):
    writing, answered, waits = threading.Event(), threading.Event(), []

    def slowly(*_, **options):
        if options.get("special") and not writing.is_set():  # the first entry of the logprobs
            writing.set()
            waits.append(answered.wait(PATIENCE / 10))
        return b"a"

    model = load(tiny())
    with hosted(model) as server:
        monkeypatch.setattr(type(model.tokenizer), "token_bytes", slowly)
        with closing(server.send(TEXT, SHORT | {"logprobs": 20})) as connection:
            assert writing.wait(PATIENCE)
            assert server.ask("/health")[0] == 200
            answered.set()
            assert connection.getresponse().status == 200
    assert waits == [True]


def test_requests_that_outlast_the_grace_period_get_an_error(endless):
    with (
        hosted(endless, grace=0) as server,
        closing(server.send(TEXT, ENDLESS)) as whole,
        closing(server.send(TEXT, ENDLESS | {"stream": True})) as streamed,
    ):
        server.wait_for(requests_running=2)
        server.host.should_exit = True
        last = events(streamed.getresponse().read().decode())[-1]
        assert last["error"]["message"] == "the server is shutting down"
        assert whole.getresponse().status == 503


def test_logits_that_are_not_finite_fail_that_request_alone(load, tmp_path):
    a, b, c, x = models.byte_ids("abcx")
    following = np.full(tiny_vocabulary.SIZE, x)  # "x" for ever, but "abc" leads to a NaN
    following[[a, b]] = b, c
    logits, keys = 30 * np.eye(tiny_vocabulary.SIZE)[following], tiny_vocabulary.metadata()
    path = models.write_bigram(tmp_path / "whole.gguf", logits, keys)
    embedding = np.eye(*models.stored_tensors(path)["token_embd.weight"].shape, dtype=np.float32)
    embedding[c] = np.nan
    keys, tensors = {"llama.context_length": 2**20}, {"token_embd.weight": embedding}
    with (
        hosted(load(models.rewrite(path, tmp_path / "m.gguf", keys, tensors))) as server,
        closing(server.send(TEXT, ENDLESS | {"temperature": 0})),
    ):
        server.wait_for(requests_running=1)
        bad = {"prompt": [a], "temperature": 0}
        status, text = server.ask(TEXT, bad)
        assert (status, json.loads(text)["error"]["code"]) == (500, "logits_not_finite")
        *chunks, last = events(server.ask(TEXT, bad | {"stream": True})[1])
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == "bc"
        assert last["error"]["code"] == "logits_not_finite"
        server.wait_for(requests_running=1)  # the first request still runs


def test_a_failed_step_is_logged_escaped_and_the_server_goes_on(load, tiny, monkeypatch, caplog):
    def fail(*_):
        raise draftline.DeviceError("/private/m.gguf\x1b[2J")

    model = load(tiny())
    with hosted(model) as server:
        with monkeypatch.context() as patch:
            patch.setattr(draftline.Batch, "advance", fail)
            status, text = server.ask(TEXT, SHORT)
            assert (status, json.loads(text)["error"]["type"]) == (500, "server_error")
            assert "DeviceError" in text and "/private" not in text
            assert events(server.ask(TEXT, SHORT | {"stream": True})[1]) == [json.loads(text)]
        expected = model.session().generate(**SHORT).text
        assert server.post(TEXT, SHORT)["choices"][0]["text"] == expected
    assert "/private/m.gguf\\x1b[2J" in caplog.messages[0]
    assert "draftline-worker" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(("path", "body"), [(TEXT, SHORT), ("/health", None)])
def test_the_server_outlives_a_failure_to_recover(load, tiny, monkeypatch, path, body):
    with hosted(load(tiny())) as server:
        with monkeypatch.context() as patch:
            patch.setattr(draftline.Batch, "advance", lambda *_: 1 / 0)
            patch.setattr(draftline.Batch, "__init__", lambda *_: {}["no memory"])
            assert server.ask(TEXT, SHORT)[0] == 500
            for status, text in (server.ask(TEXT, SHORT), server.ask("/health")):
                assert status == 503 and "KeyError" in text
            server.ask(TEXT, SHORT)  # which waits for the retry that the health check began
        wait_for_status(server, 200, path, body)
        assert server.ask(TEXT, SHORT)[0] == server.ask("/health")[0] == 200
