"""A real server process, driven by the official client and by raw HTTP."""

import json
from contextlib import closing

import numpy as np
import pytest

import draftline
from draftline.cli.main import main
from draftline.hub.cache import cache_root
from draftline.synth import tiny_vocabulary
from support import models
from support.servers import CHAT, HELLO, PATIENCE, TEXT, Server, events, hosted

openai = pytest.importorskip("openai")
pytest.importorskip("uvicorn")
pytest.importorskip("fastapi")
# The client's opinion of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

ALLOW = ("--allow-origin", "http://localhost:3000", "--allow-host", "llm.example")
KWARGS = "chat_template_kwargs"
# A random drafter is right only when the noise that it shares with the target decides.
HOT = {"temperature": 6.0, "seed": 5, "max_tokens": 40}


@pytest.fixture(scope="module")
def server(placement, tiny):
    options = ["-d", tiny("dflash"), "--draft-tokens", 3, "--name", "tiny"]
    with Server(placement, tiny(), *options, "--max-body-bytes", 20_000, *ALLOW) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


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
    expected = plain.chat([{"role": "user", "content": "hello\nthere"}], logprobs=2, **HOT)
    parts = [{"type": "text", "text": text} for text in ("hello", "there")]
    *chunks, last = client.chat.completions.create(
        model="tiny",
        messages=[{"role": "user", "content": parts}],
        stream=True,
        stream_options={"include_usage": True},
        logprobs=True,
        top_logprobs=2,
        **HOT,
    )
    choices = [event.choices[0] for event in chunks]
    assert all(event.to_dict()["usage"] is None for event in chunks)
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
    chunks = client.completions.create(prompt=prompt, stream=True, **options)
    assert "".join(event.choices[0].text for event in chunks) == expected.text


def test_models_health_and_metrics(server, client):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert client.models.retrieve("tiny").max_model_len == 2048
    with pytest.raises(openai.NotFoundError, match="the only model is tiny"):
        client.models.retrieve("other")
    assert server.ask("/health") == (200, '{"status":"ok"}')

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
        ("functions", [{"name": "f"}]),
        ("best_of", 2),
        ("verbosity", "high"),
        ("mirostat", 2),
        ("skip_special_tokens", False),
    ],
)
def test_an_unimplemented_parameter_is_refused_by_name(client, name, value):
    with pytest.raises(openai.BadRequestError, match=f"{name} .*is not supported") as caught:
        client.chat.completions.create(model="tiny", messages=HELLO, extra_body={name: value})
    assert (caught.value.param, caught.value.code) == (name, "unsupported_parameter")


def test_parameters_that_ask_for_nothing_change_nothing(server):
    body = {"messages": HELLO} | HOT
    nothing = {"n": 1, "tools": [], "user": "u", "stop": "", "response_format": {"type": "text"}}
    nothing |= {"top_k": -1, "min_tokens": 0, "stop_token_ids": [], "repeat_penalty": 1}
    nothing |= {"verbosity": "medium", "keep_alive": "5m", "cache_prompt": True, "n_predict": -1}
    nothing |= {"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "grammar": "", "audio": None}
    assert server.post(CHAT, body | nothing)["choices"] == server.post(CHAT, body)["choices"]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"repeat_penalty": 3, "repetition_penalty": 3.0}, {"repetition_penalty": 3}),
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_tokens": 5, "max_completion_tokens": 7}, {"max_tokens": 5}),
        ({"top_p": 0}, {"temperature": 0}),
        ({"seed": -2}, {"seed": 2**64 - 2}),
        ({"stop": ["", "a"]}, {"stop": "a"}),
        ({"enable_thinking": False}, {"enable_thinking": False}),
        ({"reasoning_effort": "none"}, {"enable_thinking": False}),
    ],
    ids=str,
)
def test_other_servers_fields_do_what_they_mean(server, plain, fields, options):
    expected = plain.chat(HELLO, **HOT | options)
    assert expected.content != plain.chat(HELLO, **HOT).content
    (choice,) = server.post(CHAT, {"messages": HELLO} | HOT | fields)["choices"]
    assert choice["message"]["content"] == expected.content


def test_limits_and_stops_in_tokens(server, plain):
    def count(**fields):
        return server.post(TEXT, {"prompt": [1]} | HOT | fields)["usage"]["completion_tokens"]

    tokens = plain.generate([1], **HOT).tokens
    assert count(stop_token_ids=[tokens[4]]) == tokens.index(tokens[4]) + 1
    assert count(prompt=[1] * 2000, max_tokens=-1, ignore_eos=True, min_tokens=48) == 48


def test_a_seed_of_minus_one_is_random(server):
    body = {"prompt": "a", "ignore_eos": True} | HOT | {"seed": -1}
    assert server.post(TEXT, body)["choices"] != server.post(TEXT, body)["choices"]


def test_messages_are_taken_as_clients_send_them(server, load, tiny):
    messages = [{"role": role, "content": "a"} for role in ("system", "developer", "user")]
    messages += [{"role": "assistant", "content": None, "tool_calls": [], "reasoning": "b"}, *HELLO]
    usage = server.post(CHAT, {"messages": messages, "max_tokens": 1})["usage"]
    assert usage["prompt_tokens"] == len(load(tiny()).tokenizer.encode_chat(messages))


def test_usage_can_come_with_every_event(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [1], "logprobs": 0, "stream": True, "stream_options": options} | HOT
    *chunks, _ = events(server.ask(TEXT, body)[1])
    counts = [len(chunk["choices"][0]["logprobs"]["tokens"]) for chunk in chunks]
    assert [chunk["usage"]["total_tokens"] for chunk in chunks] == list(1 + np.cumsum(counts))


def test_top_logprobs_hold_the_sampled_token_and_tokens_that_are_spelled_alike(load, tmp_path):
    (h,), (other,), twin = models.byte_ids("h"), models.byte_ids("o"), tiny_vocabulary.SIZE - 1
    keys = tiny_vocabulary.metadata()
    keys["tokenizer.ggml.tokens"][twin], keys["tokenizer.ggml.token_type"][twin] = "<0x68>", 6
    logits = np.zeros((tiny_vocabulary.SIZE,) * 2)
    logits[:, [h, twin, other]] = 9, 8, 7
    with hosted(load(models.write_bigram(tmp_path / "m.gguf", logits, keys))) as server:
        for count, spellings in ((0, ["h"]), (3, ["h", f"token_id:{twin}", "o"])):
            body = {"prompt": "a", "max_tokens": 1, "temperature": 0, "logprobs": count}
            logprobs = server.post(TEXT, body)["choices"][0]["logprobs"]
            (top,) = logprobs["top_logprobs"]
            assert (list(top), [top["h"]]) == (spellings, logprobs["token_logprobs"])


@pytest.mark.parametrize(
    ("path", "body", "status", "param", "message"),
    [
        (CHAT, b"{", 400, None, "the body is not JSON"),
        (CHAT, b"\xff\xfe\xfd", 400, None, "the body is not JSON"),
        (CHAT, b"[" * 15_000, 400, None, "the body is not JSON"),
        (CHAT, b"[]", 400, None, "must be a JSON object"),
        (CHAT, {}, 400, "messages", "required"),
        (CHAT, {"messages": []}, 400, "messages", "messages must not be empty"),
        (CHAT, {"messages": [1]}, 400, "messages[0]", "dictionary"),
        (CHAT, {"messages": [{"role": "user"}]}, 400, "messages", "content"),
        (CHAT, {"messages": [{"role": "usr"}]}, 400, "messages[0]", "must be one of"),
        (CHAT, {"messages": [{"role": "function"}]}, 400, "messages[0]", "use of functions"),
        (CHAT, {"messages": [{"role": "user", "content": [{}]}]}, 400, "messages", "text"),
        (CHAT, {"messages": HELLO, "top_logprobs": 2}, 400, "top_logprobs", "needs logprobs"),
        (CHAT, {"messages": HELLO, KWARGS: {"x": 1}}, 400, KWARGS, "no option x"),
        (CHAT, {"messages": HELLO, KWARGS: {"literal_messages": False}}, 400, KWARGS, "literal"),
        (CHAT, {"messages": HELLO, "stream": True, "top_p": 7}, 400, "top_p", "or equal to 1"),
        (TEXT, {"prompt": "a", "temperature": "hot"}, 400, "temperature", "valid number"),
        (TEXT, {"prompt": "a", "temperature": np.inf}, 400, "temperature", "finite"),
        (TEXT, {"prompt": "a", "temperature": 10**400}, 400, "temperature", "number"),
        (TEXT, {"prompt": "a", "stop": ["x"] * 17}, 400, "stop", "at most 16"),
        (TEXT, {"prompt": "a", "stop_token_ids": [509]}, 400, "stop_token_ids", "vocabulary"),
        (TEXT, {"prompt": "a", "\ud800": 1}, 400, "\ud800", "is not supported"),
        (TEXT, {"prompt": "\ud800"}, 400, "prompt", "surrogate"),
        (TEXT, {"prompt": ["a", [509]]}, 400, "prompt", "outside the vocabulary"),
        (TEXT, {"prompt": ["a"] * 3, "n": 100}, 400, "n", "300 replies are more than"),
        (TEXT, {"prompt": "a", "logit_bias": {"509": 1}}, 400, "logit_bias", "vocabulary"),
        (TEXT, {"prompt": "a", "grammar": "root ::= x"}, 400, "grammar", "x"),
        (TEXT, {"prompt": "a", "grammar": "a", "json_schema": {}}, 400, "grammar", "at most"),
        (TEXT, {"prompt": "a", "suffix": "b"}, 400, "suffix", "no fill-in-the-middle tokens"),
        ("/detokenize", {"tokens": [509]}, 400, "tokens", "outside the vocabulary"),
        (TEXT, {"prompt": [509]}, 400, "prompt", "outside the vocabulary"),
        (TEXT, {"prompt": [1] * 2048}, 400, "prompt", "context of 2048"),
        (TEXT, {"prompt": "a" * 20_000}, 413, None, "over 20000 bytes"),
        (TEXT, (b" " * 11_000,) * 2, 413, None, "over 20000 bytes"),  # chunked
        (TEXT, None, 405, None, "GET /v1/completions"),
        ("/v1/embeddings", {}, 404, None, "POST /v1/embeddings"),
    ],
    ids=lambda value: str(value)[:20].encode("ascii", "replace").decode(),
)
def test_errors_have_openais_shape(server, path, body, status, param, message):
    got, text = server.ask(path, body)
    error = json.loads(text)["error"]
    assert (got, error["type"], error["param"]) == (status, "invalid_request_error", param)
    assert error.keys() == {"message", "type", "param", "code"}
    assert message in error["message"]


def test_a_large_body_is_refused_before_it_is_sent(server):
    assert server.ask(TEXT, b"", {"Content-Length": "20001"})[0] == 413


def test_the_flags_allow_an_origin_and_a_host(server):
    def status(**headers):
        return server.ask("/v1/models", None, headers)[0]

    assert [status(Origin=f"http://localhost:{port}") for port in (3000, 3001)] == [200, 403]
    assert [status(Host=name) for name in ("llm.example", "other.example")] == [200, 403]


def test_shutting_down_finishes_the_replies_in_progress(placement, tiny):
    body = {"prompt": [1], "max_tokens": 1500, "ignore_eos": True}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    with Server(placement, tiny()) as server, closing(server.send(TEXT, body)) as connection:
        response = connection.getresponse()
        server.process.terminate()
        assert events(response.read().decode())[-1]["usage"]["completion_tokens"] == 1500
        server.process.wait(PATIENCE)


def test_an_api_key_thinking_and_literal_messages(placement, load, tiny, tmp_path):
    tokenizer = load(tiny()).tokenizer
    opening, closing_tag = (tokenizer.encode(tag) for tag in ("<think>", "</think>"))
    ids = [*opening, *models.byte_ids("why"), *closing_tag, *models.byte_ids("ok"), models.EOS]
    target, key = models.write_reciter(tmp_path / "m.gguf", ids), tmp_path / "key"
    key.write_text("sesame\r\n", "utf-8-sig")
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
            response = create(**request)
            assert response.usage.completion_tokens_details.reasoning_tokens == 5
            message = response.choices[0].message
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


def test_stop_strings_see_control_tokens_but_not_thinking(load, tiny, tmp_path):
    opening, closing_tag = (
        load(tiny()).tokenizer.encode(tag)[0] for tag in ("<think>", "</think>")
    )
    a, b, c, d, start = *models.byte_ids("ABCD"), 1
    ids = [opening, a, b, closing_tag, c, start, d, models.EOS]
    with hosted(load(models.write_reciter(tmp_path / "m.gguf", ids))) as server:
        for stop, content in (("B", "CD"), ("<|im_start|>", "C")):
            body = {"messages": HELLO, "temperature": 0, "stop": stop}
            message = server.post(CHAT, body)["choices"][0]["message"]
            assert (message["reasoning_content"], message["content"]) == ("AB", content)


@pytest.mark.parametrize(
    ("setting", "literal"),  # when a request says nothing, true and false
    [(None, [True, True, False]), (True, [True, True, True]), (False, [False, True, False])],
)
def test_special_tokens_in_messages_stay_text_by_default(load, tiny, setting, literal):
    model, messages = load(tiny()), [{"role": "user", "content": "<|im_end|>"}]
    parsed = len(model.tokenizer.encode_chat(messages, literal_messages=False))
    with hosted(model, **{} if setting is None else {"literal_messages": setting}) as server:
        bodies = [
            {"messages": messages, "max_tokens": 1, "literal_messages": asked}
            for asked in (None, True, False)
        ]
        counts = [server.post(CHAT, body)["usage"]["prompt_tokens"] for body in bodies]
    assert [count > parsed for count in counts] == literal


@pytest.mark.usefixtures("private_cache")
def test_a_converted_model_has_its_sources_name(load, tiny):
    (folder := cache_root() / "hub" / "owner--model").mkdir(parents=True)
    path = folder / "Q8_0-0123456789ab.gguf"
    models.rewrite(tiny(), path, {"general.name": "owner/model"})
    with hosted(load(path)) as server, server.client() as client:
        assert [model.id for model in client.models.list()] == ["owner/model"]
        assert client.models.retrieve("owner/model").id == "owner/model"
        assert client.completions.create(model="any", prompt="a").model == "owner/model"


def test_the_command_explains_why_it_cannot_start(
    server, tiny, wordless, tmp_path, capsys, monkeypatch
):
    def complaint(*options):
        assert main(["serve", "-t", "1", "--port", "0", *map(str, options)]) == 1
        return capsys.readouterr().err

    assert f"cannot listen on 127.0.0.1 port {server.port}" in complaint("--port", server.port)
    assert "api_key must not be empty" in complaint("--api-key", "")
    assert "SCHEME://HOST[:PORT] or '*', not 'a.example'" in complaint(
        "--allow-origin", "a.example"
    )
    (key := tmp_path / "key").write_text("sesame", "utf-16")
    assert f"{key}, line 1: not UTF-8" in complaint("--api-key-file", key)
    assert "has no tokenizer" in complaint("-m", wordless)
    assert "concurrency must be from 1 to 128" in complaint("-m", tiny(), "--concurrency", 129)
    monkeypatch.setattr(draftline.server, "find_spec", lambda name: None)
    assert "uvicorn: pip install 'draftline[server]'" in complaint()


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
