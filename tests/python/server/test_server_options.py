"""Several replies, scoring, constraints, recommended sampling, infilling and the tokenizer."""

import json

import pytest

import draftline
from draftline.synth import tiny_vocabulary
from support import models
from support.servers import CHAT, HELLO, MESSAGES, RESPONSES, TEXT, events, hosted

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

HOT = {"temperature": 6.0, "seed": 5, "max_tokens": 12}
SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
SCHEMA["additionalProperties"] = False


@pytest.fixture(scope="module")
def model(placement, tiny):
    with draftline.Model(tiny(), **placement) as model:
        yield model


@pytest.fixture(scope="module")
def server(model):
    with hosted(model) as server:
        yield server


def test_each_prompt_has_n_choices_with_seeds_of_their_own(server, model):
    prompts = [[7, 8, 9], [7, 8, 9], [10]]
    body = {"prompt": prompts, "n": 2, "return_token_ids": True} | HOT
    response = server.post(TEXT, body)
    choices = response["choices"]
    assert [choice["index"] for choice in choices] == list(range(6))
    assert [choice["prompt_token_ids"] for choice in choices[::2]] == prompts
    assert choices[0]["token_ids"] == model.session().generate(prompts[0], **HOT).tokens
    assert len({choice["text"] for choice in choices}) == 6
    assert response["usage"]["prompt_tokens"] == 7
    assert response["usage"]["completion_tokens"] == sum(len(c["token_ids"]) for c in choices)
    assert response["system_fingerprint"] == model.fingerprint

    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = events(server.ask(TEXT, body)[1])
    texts = [""] * 6
    for (choice,) in (chunk["choices"] for chunk in chunks):
        texts[choice["index"]] += choice["text"]
    assert texts == [choice["text"] for choice in choices]
    assert last["usage"]["total_tokens"] == response["usage"]["total_tokens"]


def test_a_chat_has_n_choices_and_token_ids(server, model):
    response = server.post(CHAT, {"messages": HELLO, "n": 3, "return_token_ids": True} | HOT)
    assert response["prompt_token_ids"] == model.tokenizer.encode_chat(HELLO)
    expected = model.generate_batch([HELLO], n=3, **HOT)
    assert [choice["token_ids"] for choice in response["choices"]] == [r.tokens for r in expected]


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echo_scores_the_prompt(server, model, max_tokens):
    prompt, options = "<|im_start|>the cat sat", {"max_tokens": max_tokens, "temperature": 0}
    expected = model.session().generate(prompt, logprobs=1, prompt_logprobs=1, **options)
    body = {"prompt": prompt, "echo": True, "logprobs": 1} | options
    (choice,) = server.post(TEXT, body)["choices"]
    scores, entries = choice["logprobs"], expected.prompt_logprobs + expected.logprobs
    assert choice["text"] == prompt + expected.text
    assert scores["token_logprobs"] == [None, *(entry.logprob for entry in entries)]
    best = [max(top.values()) for top in scores["top_logprobs"][1:]]
    assert best == [entry.alternatives[0][1] for entry in entries]
    count = expected.stats.prompt_tokens
    starts = scores["text_offset"][:count]
    assert [prompt[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)] == (
        scores["tokens"][:count]
    )
    assert events(server.ask(TEXT, body | {"stream": True})[1])[0]["choices"] == [choice]
    ids = model.tokenizer.encode_prompt(prompt)
    assert server.post(TEXT, body | {"prompt": [ids]})["choices"] == [choice]


def test_prompt_logprobs_in_vllms_shape(server, model):
    expected = model.session().generate([7, 8, 9], max_tokens=1, prompt_logprobs=1).prompt_logprobs
    body = {"prompt": [7, 8, 9], "max_tokens": 1, "prompt_logprobs": 1}
    first, *rest = server.post(TEXT, body)["choices"][0]["prompt_logprobs"]
    assert first is None
    for got, entry in zip(rest, expected, strict=True):
        assert got[str(entry.token)]["logprob"] == entry.logprob
        assert got[str(entry.alternatives[0][0])]["rank"] == 1


def test_every_protocol_enforces_a_schema(server):
    form, off = {"type": "json_schema", "schema": SCHEMA}, {"enable_thinking": False, "seed": 1}
    nested = {"type": "json_schema", "json_schema": {"name": "n", "schema": SCHEMA}}
    chat = server.post(CHAT, {"messages": HELLO, "response_format": nested} | off)
    response = server.post(RESPONSES, {"input": "a", "text": {"format": form}} | off)
    message = server.post(MESSAGES, {"messages": HELLO, "output_config": {"format": form}} | off)
    for text in (
        chat["choices"][0]["message"]["content"],
        response["output"][0]["content"][0]["text"],
        message["content"][0]["text"],
    ):
        assert json.loads(text) in ({"ok": True}, {"ok": False})


def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(server):
    form = {
        "type": "json_schema",
        "json_schema": {"schema": {"type": "array", "uniqueItems": True}},
    }
    error = json.loads(server.ask(CHAT, {"messages": HELLO, "response_format": form})[1])["error"]
    assert error["param"] == "response_format" and "uniqueItems" in error["message"]


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"response_format": {"type": "json_object"}}, {"json_schema": {"type": "object"}}),
        ({"json_schema": SCHEMA}, {"json_schema": SCHEMA}),
        ({"grammar": 'root ::= "a"+'}, {"grammar": 'root ::= "a"+'}),
        ({"structured_outputs": {"regex": "[0-9]+"}}, {"regex": "[0-9]+"}),
        ({"structured_outputs": {"choice": ["a", "b"]}}, {"choices": ["a", "b"]}),
        ({"logit_bias": {"77": 100}}, {"logit_bias": {77: 100}}),
    ],
    ids=lambda value: str(value)[:30],
)
def test_constraints_reach_the_engine(server, model, fields, options):
    expected = model.session().generate("a", **HOT, **options).text
    assert expected != model.session().generate("a", **HOT).text
    assert server.post(TEXT, {"prompt": "a"} | HOT | fields)["choices"][0]["text"] == expected


def test_min_tokens_holds_off_the_end(server):
    body = {"prompt": "a", "logit_bias": {str(models.EOS): 100}, "min_tokens": 5} | HOT
    assert server.post(TEXT, body)["usage"]["completion_tokens"] == 6


def test_a_prediction_is_drafted(load, tmp_path):
    text = "ABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
    model = load(
        models.write_reciter(tmp_path / "m.gguf", [*models.byte_ids(text), models.EOS]), "ngram"
    )
    body = {"messages": HELLO, "temperature": 0}
    with hosted(model, draft_tokens=7) as server:
        response = server.post(CHAT, body | {"prediction": {"type": "content", "content": text}})
    assert response["choices"][0]["message"]["content"] == text
    assert response["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 10


def test_recommended_sampling_applies_only_where_a_request_names_none(load, tiny, tmp_path):
    keys = {"general.sampling.temp": 9.0, "general.sampling.top_k": 3}
    model = load(models.rewrite(tiny(), tmp_path / "m.gguf", keys))
    common = {"prompt": "a", "seed": 1, "max_tokens": 30}
    with hosted(model) as server:
        for fields, options in (
            ({}, {"sampling": "model"}),
            ({"temperature": 9}, {"temperature": 9}),
            ({"top_k": 50}, {"temperature": 1, "top_k": 50}),
        ):
            expected = model.session().generate(**common, **options).text
            assert server.post(TEXT, common | fields)["choices"][0]["text"] == expected
    assert model.recommended_sampling["top_k"] == 3


@pytest.mark.parametrize("token_type", [3, 4], ids=["control", "user-defined"])
def test_infilling_by_suffix_and_by_its_own_route(load, tiny, tmp_path, token_type):
    keys, marks = tiny_vocabulary.metadata(), [504, 505, 506]
    for id, name in zip(marks, ("prefix", "suffix", "middle"), strict=True):
        keys["tokenizer.ggml.tokens"][id] = f"<|fim_{name}|>"
        keys["tokenizer.ggml.token_type"][id] = token_type
    del keys["tokenizer.ggml.merges"][-3:]
    model = load(models.rewrite(tiny(), tmp_path / "m.gguf", keys))
    encode, after = model.tokenizer.encode_literal, "<|fim_middle|>"
    prompt = [marks[0], *encode("def f("), marks[1], *encode(after), marks[2]]
    assert prompt.count(marks[2]) == 1
    with hosted(model) as server:
        body = {"prompt": "def f(", "suffix": after, "return_token_ids": True} | HOT
        (choice,) = server.post(TEXT, body)["choices"]
        assert choice["prompt_token_ids"] == prompt
        body = {"input_prefix": "def", "prompt": " f(", "input_suffix": after, "n_indent": 0} | HOT
        reply = server.post("/infill", body)
        assert (reply["content"], reply["stop_type"]) == (choice["text"], "limit")

        body |= {"input_extra": [{"filename": "a.py", "text": "x = 1"}], "stream": True}
        lines = server.ask("/infill", body)[1].split("\n\n")[:-1]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    expected = model.session().generate(encode("x = 1\n\n") + prompt, **HOT).text
    assert ("".join(chunk["content"] for chunk in chunks), chunks[-1]["stop"]) == (expected, True)


def test_the_tokenizer_in_vllms_and_llama_cpps_spellings(server, model):
    text = "né<|im_end|>"
    ids = model.tokenizer.encode(text, special=True)
    for key in ("prompt", "content"):
        assert server.post("/tokenize", {key: text})["tokens"] == ids
        assert server.post("/detokenize", {"tokens": ids})[key] == text
    plain = server.post("/tokenize", {"content": text, "parse_special": False})
    assert plain["tokens"] == model.tokenizer.encode(text) != ids
    assert server.post("/tokenizer_info", None)["eos_token"] == "<|im_end|>"
    assert server.ask("/tokenize", {"prompt": "a" * 2_000_000})[0] == 400
