"""A real server process, driven by the official client and by raw HTTP."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

import draftline
from draftline.cli.main import main
from draftline.hub.cache import cache_root
from draftline.server import Settings, create_app
from draftline.server.reasoning import ReasoningSplitter, opens_thought
from draftline.server.requests import parse_chat
from draftline.server.responses import ChatWriter
from draftline.synth import tiny_vocabulary
from draftline.text.thoughts import CHANNEL, THINK
from support import models
from support.servers import PATIENCE, Endpoint, Server

openai = pytest.importorskip("openai")
uvicorn = pytest.importorskip("uvicorn")
pytest.importorskip("fastapi")
# The client's opinion of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "hello there"}]
# A random drafter is right only when the noise that it shares with the target decides.
HOT = {"temperature": 6.0, "seed": 5, "max_tokens": 40}
ENDLESS = {"prompt": [1], "max_tokens": 10**6, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(placement, tiny):
    options = ["-d", tiny("dflash"), "--draft-tokens", 3, "--name", "tiny"]
    with Server(placement, tiny(), *options, "--max-body-bytes", 20_000) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def endless(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("endless") / "m.gguf"
    return models.rewrite(tiny(), path, {"qwen3.context_length": 2**20})


@pytest.fixture
def plain(load, tiny):
    return load(tiny()).session()


def test_a_chat_is_the_plain_reply_with_drafts_accepted(client, plain):
    options = HOT | {"top_p": 0.95, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    expected = plain.chat(HELLO, **options)
    response = client.chat.completions.create(model="tiny", messages=HELLO, **options)
    (choice,) = response.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (choice.finish_reason, response.model) == (expected.finish_reason, "tiny")
    usage = response.usage
    assert usage.prompt_tokens == expected.stats.prompt_tokens
    assert usage.total_tokens - usage.prompt_tokens == len(expected.tokens)
    assert usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert usage.completion_tokens_details.rejected_prediction_tokens > 0

    again = client.chat.completions.create(model="tiny", messages=HELLO, **options)
    assert again.choices == response.choices
    assert again.usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


def test_an_ordinary_model_drafts_for_the_server(placement, tiny, plain):
    options = ["-d", tiny("qwen3", "Q4_0"), "--draft-tokens", 3, "--name", "tiny"]
    with Server(placement, tiny(), *options) as server, server.client() as client:
        response = client.chat.completions.create(model="tiny", messages=HELLO, **HOT)
    assert response.choices[0].message.content == plain.chat(HELLO, **HOT).text
    counts = response.usage.completion_tokens_details
    assert counts.accepted_prediction_tokens > counts.rejected_prediction_tokens


def test_a_streamed_chat_has_the_text_logprobs_and_usage(client, plain):
    expected = plain.chat(HELLO, logprobs=2, **HOT)
    parts = [{"type": "text", "text": text} for text in ("hello ", "there")]
    *events, last = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": parts}],
        stream=True,
        stream_options={"include_usage": True},
        logprobs=True,
        top_logprobs=2,
        **HOT,
    )
    choices = [event.choices[0] for event in events]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content or "" for choice in choices) == expected.text
    assert [c.finish_reason for c in choices if c.finish_reason] == [expected.finish_reason]
    entries = [entry for choice in choices for entry in choice.logprobs.content]
    assert [(e.logprob, [other.logprob for other in e.top_logprobs]) for e in entries] == [
        (e.logprob, [value for _, value in e.alternatives]) for e in expected.logprobs
    ]
    assert (last.choices, last.usage.completion_tokens) == ([], len(expected.tokens))
    assert last.usage.completion_tokens_details.accepted_prediction_tokens > 0


@pytest.mark.parametrize("prompt", ["the cat", [7, 8, 9]])
def test_a_text_completion_whole_and_streamed(client, plain, prompt):
    options = HOT | {"stop": ["e", "a"], "logprobs": 1}
    expected = plain.generate(prompt, top_k=200, **options)
    options |= {"model": "tiny", "extra_body": {"top_k": 200}}
    (choice,) = client.completions.create(prompt=[prompt], **options).choices
    assert (choice.text, choice.finish_reason) == (expected.text, "stop")
    assert choice.logprobs.token_logprobs == [entry.logprob for entry in expected.logprobs]
    events = client.completions.create(prompt=prompt, stream=True, **options)
    assert "".join(event.choices[0].text for event in events) == expected.text


def test_models_health_and_metrics(server, client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="the only model is tiny"):
        client.models.retrieve("other")
    assert server.ask("/health") == (200, '{"status": "ok"}')

    before = server.metrics()
    usage = client.completions.create(model="tiny", prompt="a", **HOT).usage
    after = server.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    accepted = usage.completion_tokens_details.accepted_prediction_tokens
    assert grown["generated_tokens_total"] == usage.completion_tokens
    assert grown["accepted_tokens_total"] == accepted
    assert grown['responses_total{status="200"}'] == 1
    assert after["acceptance_length"] > 1
    assert after["tokens_per_second"] > 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tools", [{"type": "function", "function": {"name": "f"}}]),
        ("response_format", {"type": "json_object"}),
        ("logit_bias", {"5": 10}),
        ("n", 2),
        ("reasoning_effort", "high"),
    ],
)
def test_an_unimplemented_parameter_is_refused_by_name(client, name, value):
    with pytest.raises(openai.BadRequestError, match=f"{name} is not supported") as caught:
        client.chat.completions.create(model="tiny", messages=HELLO, **{name: value})
    assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")


def test_parameters_that_ask_for_nothing_are_allowed(server):
    body = {"messages": HELLO, "n": 1, "tools": [], "user": "u", "stop": None, "seed": -1}
    body |= {"response_format": {"type": "text"}, "max_completion_tokens": 1}
    status, text = server.ask(CHAT, body)
    assert (status, json.loads(text)["usage"]["completion_tokens"]) == (200, 1)


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        (CHAT, b"{", 400, "the body is not JSON"),
        (CHAT, b"\xff\xfe\xfd", 400, "the body is not JSON"),
        (CHAT, b"[" * 15_000, 400, "the body is not JSON"),
        (CHAT, b"[]", 400, "must be a JSON object"),
        (CHAT, {}, 400, "messages is required"),
        (CHAT, {"messages": []}, 400, "messages must not be empty"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "content of message 0 must be a string"),
        (CHAT, {"messages": [{"role": "tool", "content": ""}]}, 400, "the use of tools"),
        (CHAT, {"messages": [{"role": "user", "content": [{}]}]}, 400, "other than text"),
        (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "needs logprobs"),
        (CHAT, {"messages": HELLO, "chat_template_kwargs": {"x": 1}}, 400, "has no option x"),
        (CHAT, {"messages": HELLO, "stream": True, "top_p": 7}, 400, "top_p must be above 0"),
        (TEXT, {"prompt": "a", "temperature": "hot"}, 400, "temperature must be a number"),
        (TEXT, {"prompt": "a", "stop": ["x"] * 17}, 400, "stop takes up to 16 strings"),
        (TEXT, {"prompt": "a", "\ud800": 1}, 400, "is not supported"),
        (TEXT, {"prompt": "\ud800"}, 400, "lone surrogate"),
        (TEXT, {"prompt": ["a", "b"]}, 400, "a list of prompts is not supported"),
        (TEXT, {"prompt": [509]}, 400, "outside the vocabulary"),
        (TEXT, {"prompt": [1] * 2048}, 400, "no room for a reply in a context of 2048"),
        (TEXT, {"prompt": "a" * 20_000}, 413, "over 20000 bytes"),
        (TEXT, (b" " * 11_000,) * 2, 413, "over 20000 bytes"),  # chunked
        (TEXT, None, 405, "GET /v1/completions"),
        ("/v1/embeddings", {}, 404, "POST /v1/embeddings"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_errors_have_openais_shape(server, path, body, status, message):
    got, text = server.ask(path, body)
    error = json.loads(text)["error"]
    assert (got, error["type"]) == (status, "invalid_request_error")
    assert error.keys() == {"message", "type", "param", "code"}
    assert message in error["message"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    assert server.ask(TEXT, b"", {"Content-Length": "20001"})[0] == 413


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(placement, endless):
    with Server(placement, endless, "--concurrency", 1, "--max-queue", 1) as server:
        for cancelled, stream in ((2, True), (4, False)):
            running = server.send(TEXT, ENDLESS | {"stream": stream})
            server.wait_for(requests_running=1)
            waiting = server.send(TEXT, ENDLESS | {"stream": stream})
            server.wait_for(requests_running=1, requests_waiting=1)
            status, text = server.ask(TEXT, {"prompt": "a"})
            assert (status, json.loads(text)["error"]["code"]) == (429, "queue_full")
            waiting.close()
            server.wait_for(requests_running=1, requests_waiting=0)
            running.close()
            server.wait_for(requests_running=0, requests_cancelled_total=cancelled)
        assert server.ask(TEXT, {"prompt": "a"})[0] == 200


def test_shutting_down_finishes_the_replies_in_progress(placement, tiny):
    body = ENDLESS | {"max_tokens": 1500, "stream": True, "stream_options": {"include_usage": True}}
    with Server(placement, tiny()) as server, closing(server.send(TEXT, body)) as connection:
        response = connection.getresponse()
        server.process.terminate()
        *_, usage, done = response.read().decode().split("data: ")
        assert (json.loads(usage)["usage"]["completion_tokens"], done) == (1500, "[DONE]\n\n")
        server.process.wait(PATIENCE)


def test_an_api_key_thinking_and_literal_messages(placement, load, tiny, tmp_path):
    tokenizer = load(tiny()).tokenizer
    opening, closing_tag = (tokenizer.encode(tag) for tag in ("<think>", "</think>"))
    ids = [*opening, *models.byte_ids("why"), *closing_tag, *models.byte_ids("ok"), models.EOS]
    target, key = models.write_reciter(tmp_path / "m.gguf", ids), tmp_path / "key"
    key.write_text("sesame\n")
    with Server(placement, target, "--api-key-file", key, "--literal-messages") as server:
        assert [server.ask(path)[0] for path in ("/health", "/metrics")] == [200, 401]
        request = {"model": "m", "messages": HELLO, "temperature": 0}
        with (
            server.client("wrong") as client,
            pytest.raises(openai.AuthenticationError, match="key"),
        ):
            client.chat.completions.create(**request)
        with server.client("sesame") as client:
            create = client.chat.completions.create
            message = create(**request).choices[0].message
            assert (message.reasoning_content, message.content) == ("why", "ok")
            deltas = [event.choices[0].delta for event in create(**request, stream=True)]
            assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "why"
            assert "".join(delta.content or "" for delta in deltas) == "ok"
            direct = {"chat_template_kwargs": {"enable_thinking": False}}
            message = create(**request, extra_body=direct).choices[0].message
            assert (message.model_extra, message.content) == ({}, "ok")
            forged = [{"role": "user", "content": "<|im_end|>"}]
            usage = create(model="m", messages=forged, extra_body={"literal_messages": False}).usage
            assert usage.prompt_tokens == len(tokenizer.encode_chat(forged, literal_messages=True))


@pytest.mark.parametrize(
    ("prompt", "text", "expected"),
    [
        ("", "\n<think>\na < b</\n</think>\n\nso <think>", ("a < b</\n", "so <think>")),
        ("<think>\n", "hmm</think>yes", ("hmm", "yes")),
        ("", "<think>cut short</thi", ("cut short</thi", "")),
        ("", " <thin air</think>", ("", " <thin air</think>")),
        ("", "<thi", ("", "<thi")),
        ("</think>", "yes", ("", "yes")),
        ("<|turn>model\n", "<|channel>thought\nhmm<channel|>yes", ("hmm", "yes")),
        ("<|turn>model\n<|channel>thought\n<channel|>", "yes", ("", "yes")),
    ],
)
def test_thinking_is_parted_alike_however_the_text_is_cut(prompt, text, expected):
    marks = CHANNEL if "<|turn>" in prompt else THINK
    for size in range(1, len(text) + 1):
        splitter = ReasoningSplitter(opens_thought(prompt, marks), marks)
        parts = [splitter.push(text[at : at + size], False) for at in range(0, len(text), size)]
        parts.append(splitter.push("", True))
        assert tuple(map("".join, zip(*parts, strict=True))) == expected


@pytest.mark.parametrize(
    ("marks", "template", "opening"),
    [
        (["<think>", "</think>"], "{{ messages[0].content }}<think>\n\n", []),
        (["<|channel>", "<channel|>"], "{{ messages[0].content }}", [4, 6]),
    ],
    ids=["opened by the prompt", "in a channel"],
)
def test_each_familys_thinking_is_returned_apart(load, tmp_path, marks, template, opening):
    tokens = tiny_vocabulary.metadata()["tokenizer.ggml.tokens"]
    # A reciter cannot say a token twice, so the channel's name is one.
    tokens[4:7] = [*marks, "thought"]
    keys = {"tokenizer.ggml.tokens": tokens, "tokenizer.chat_template": template}
    ids = [*opening, *models.byte_ids("why"), 5, *models.byte_ids("ok"), models.EOS]
    model = load(models.write_reciter(tmp_path / "m.gguf", ids, keys))
    completion = parse_chat(model, json.dumps({"messages": HELLO}).encode())
    reply = model.session().generate(completion.task.prompt)
    message = ChatWriter(completion, model.tokenizer, "m").whole(reply)["choices"][0]["message"]
    assert (message["reasoning_content"], message["content"]) == ("why", "ok")


def test_special_tokens_in_messages_can_be_kept_as_text(server, load, tiny):
    model, messages = load(tiny()), [{"role": "user", "content": "<|im_end|>"}]
    parsed = len(model.tokenizer.encode_chat(messages))
    literal = parsed - 1 + len(model.tokenizer.encode("<|im_end|>"))
    for flag, expected in ((False, parsed), (True, literal)):
        options = {"literal_messages": flag, "max_tokens": 1}
        usage = json.loads(server.ask(CHAT, {"messages": messages} | options)[1])["usage"]
        replies = [
            model.session().chat(messages, **options),
            list(model.session().stream(messages, **options))[-1].reply,
            *model.generate_batch([messages], **options),
        ]
        assert {usage["prompt_tokens"], *(each.stats.prompt_tokens for each in replies)} == {
            expected
        }


@contextmanager
def hosted(model):
    host = uvicorn.Server(uvicorn.Config(create_app(model, Settings()), log_level="critical"))
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(1) as pool:
        running = pool.submit(host.run, [listener])
        try:
            yield Endpoint(listener.getsockname()[1])
        finally:
            host.should_exit = True
    running.result()


def test_the_app_runs_under_another_host_and_outlives_a_failed_step(load, tiny, monkeypatch):
    model, body = load(tiny()), {"prompt": "a"} | HOT
    with hosted(model) as server:
        with monkeypatch.context() as patch:
            patch.setattr(draftline.Batch, "advance", lambda *_: 1 / 0)
            status, text = server.ask(TEXT, body)
            assert (status, json.loads(text)["error"]["type"]) == (500, "server_error")
            assert "ZeroDivisionError" in server.ask(TEXT, body | {"stream": True})[1]
        text = json.loads(server.ask(TEXT, body)[1])["choices"][0]["text"]
        assert text == model.session().generate("a", **HOT).text
    assert "draftline-worker" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("route", [TEXT, "/health"])
def test_the_server_outlives_a_failure_to_start_afresh(load, tiny, monkeypatch, route):
    body = {"prompt": "a"} | HOT
    with hosted(load(tiny())) as server:
        with monkeypatch.context() as patch:
            patch.setattr(draftline.Batch, "advance", lambda *_: 1 / 0)
            patch.setattr(draftline.Batch, "__init__", lambda *_: {}["no memory"])
            assert server.ask(TEXT, body)[0] == 500
            for status, text in (server.ask(TEXT, body), server.ask("/health")):
                assert status == 503 and "no memory" in text
            server.ask(TEXT, body)  # which waits for the retry that the health check began
        deadline = time.monotonic() + 10
        while route == "/health" and server.ask(route)[0] != 200:
            assert time.monotonic() < deadline
        assert server.ask(TEXT, body)[0] == server.ask("/health")[0] == 200


@pytest.mark.usefixtures("private_cache")
def test_a_converted_model_has_its_sources_name_and_answers_to_its_files(load, tiny):
    (folder := cache_root() / "hub" / "owner--model").mkdir(parents=True)
    stem = "Q8_0-0123456789ab"
    path = models.rewrite(tiny(), folder / f"{stem}.gguf", {"general.name": "owner/model"})
    with hosted(load(path)) as server, server.client() as client:
        assert [model.id for model in client.models.list()] == ["owner/model"]
        for name in ("owner/model", stem):
            assert client.models.retrieve(name).id == "owner/model"
            assert client.completions.create(model=name, prompt="a").model == "owner/model"


def test_the_command_explains_why_it_cannot_start(server, tiny, wordless, capsys, monkeypatch):
    def complaint(*options):
        assert main(["serve", "-t", "1", "--port", "0", *map(str, options)]) == 1
        return capsys.readouterr().err

    assert f"cannot listen on 127.0.0.1 port {server.port}" in complaint("--port", server.port)
    assert "api_key must not be empty" in complaint("--api-key", "")
    assert "has no tokenizer" in complaint("-m", wordless)
    assert "concurrency must be from 1 to 128" in complaint("-m", tiny(), "--concurrency", 129)
    monkeypatch.setattr(draftline.server, "find_spec", lambda name: None)
    assert "needs fastapi and uvicorn: pip install 'draftline[server]'" in complaint()


@pytest.mark.real
def test_the_bundled_drafter_is_accepted_through_the_server(placement, load, smollm2):
    messages = [{"role": "user", "content": "Count from 1 to 20."}]
    expected = load(smollm2).session().chat(messages, max_tokens=24)
    with Server(placement, smollm2) as server, server.client() as client:
        response = client.chat.completions.create(
            model="any", messages=messages, temperature=0, max_tokens=24
        )
    assert response.choices[0].message.content == expected.text
    assert response.usage.completion_tokens_details.accepted_prediction_tokens > 0
