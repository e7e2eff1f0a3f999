"""Tool calls from end to end. The grammar makes even a random model write valid ones."""

import jsonschema
import pytest

from draftline.synth import tiny_vocabulary
from draftline.text.vocabulary import TokenType
from support import models
from support.batches import drain

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", " Rome\n"]}, "days": {"enum": [1, 2]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"name": name, "parameters": SCHEMA, "strict": True} for name in ("rain", "wind")]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def model(load, tiny):
    return load(tiny(), tiny("dflash"))


def ask(model, messages=HELLO, **options):
    options = {"enable_thinking": False, "temperature": 5.0, "seed": 0} | options
    return model.session().chat(messages, tools=TOOLS, **options)


def calls(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


def test_required_calls_are_valid_and_the_same_in_every_mode(model):
    options = {"tools": TOOLS, "tool_choice": "required", "enable_thinking": False}
    requests = [(HELLO, options | {"temperature": 5.0, "seed": seed}) for seed in range(6)]
    replies = drain(model.batch(), requests)
    for reply, (messages, options) in zip(replies, requests, strict=True):
        chunks = list(model.session(draft=False).stream(messages, **options))
        assert (reply.tokens, calls(reply)) == (chunks[-1].reply.tokens, calls(chunks[-1].reply))
        assert (reply.finish_reason, reply.content) == ("tool_calls", "")
        streamed = "".join(delta.arguments for chunk in chunks for delta in chunk.tool_call_deltas)
        assert streamed == "".join(call.arguments_json for call in reply.tool_calls)
        for call in reply.tool_calls:
            jsonschema.validate(call.arguments, SCHEMA)
    assert max(len(reply.tool_calls) for reply in replies) > 1


def test_a_round_trip_reuses_the_call_as_it_was_written(model):
    session, options = model.session(), {"tools": TOOLS, "max_tokens": 200}
    thinking = {model.tokenizer.markup["<think>"]: float("-inf")}
    choice = {"type": "function", "function": {"name": "wind"}}
    first = session.chat(HELLO, tool_choice=choice, logit_bias=thinking, **options)
    [call] = first.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "Calm"}
    second = session.chat([*HELLO, first.message, result], tool_choice="none", **options)
    assert (call.name, second.tool_calls) == ("wind", [])
    assert second.stats.reused_tokens > first.stats.prompt_tokens
    assert first.text + "<|im_end|>" in model.tokenizer.decode(session.tokens, special=True)


def test_with_a_constraint_the_answer_is_a_call_or_a_match(model):
    replies = [ask(model, choices=["7"], parallel_tool_calls=False, seed=n) for n in range(8)]
    assert {(r.content, len(r.tool_calls)) for r in replies} == {("7", 0), ("", 1)}


def test_a_reply_that_is_cut_off_or_calls_nothing_says_so(model):
    cut = ask(model, tool_choice="required", max_tokens=25)
    assert (cut.finish_reason, cut.tool_calls, cut.content) == ("length", [], "")
    plain = ask(model, min_tokens=3, logit_bias={models.EOS: 1000.0})
    assert (plain.finish_reason, plain.content) == ("stop", plain.text)
    assert "tool_calls" not in plain.message


def test_harmony_thinks_and_then_calls_or_answers(load, tiny, tmp_path):
    keys = tiny_vocabulary.metadata()
    names = {1: "call", 2: "return", 3: "channel", 4: "message", 5: "end"}
    for id, name in (names | {-2: "start", -1: "constrain"}).items():
        keys["tokenizer.ggml.tokens"][id] = f"<|{name}|>"
        keys["tokenizer.ggml.token_type"][id] = TokenType.CONTROL.value
    keys["tokenizer.chat_template"] = (
        "{% for m in messages %}{{ '<|start|>assistant to=functions.' if m.tool_calls }}"
        "{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
    )
    model = load(models.rewrite(tiny(), tmp_path / "harmony.gguf", keys))
    options = {"choices": ["7"], "logit_bias": {5: 25.0}, "enable_thinking": None}
    replies = [ask(model, seed=seed, **options) for seed in range(16)]
    assert {(r.content, len(r.tool_calls)) for r in replies} == {("7", 0), ("", 1)}
    assert {bool(reply.reasoning) for reply in replies} == {True, False}
    unthinking = [ask(model, seed=seed, choices=["7"]).text for seed in range(8)]
    assert not any("analysis" in text for text in unthinking)
