"""Tool calls over the three chat protocols, with the official clients and a scripted model."""

import json
import re
import threading
from contextlib import closing

import pytest

import draftline
from draftline.tools.formats import FALLBACK  # the tiny models' format
from support import round_trips
from support.scripts import scripted_chats
from support.servers import CHAT, HELLO, MESSAGES, PATIENCE, RESPONSES, events, hosted, named_events

anthropic = pytest.importorskip("anthropic")
openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

CITIES = ["Paris", ' Zürich\n"Nord" ']
CALLS = "<think>Two cities.</think>Looking.\n"
CALLS += FALLBACK.write(("get_weather", {"city": city}) for city in CITIES)
TOOL = round_trips.NAME | {"parameters": round_trips.PARAMETERS}
# The same request in each protocol.
BODIES = {
    CHAT: {"messages": HELLO, "tools": [{"type": "function", "function": TOOL}]},
    RESPONSES: {"input": "hello there", "tools": [{"type": "function", **TOOL}]},
    MESSAGES: {
        "messages": HELLO,
        "tools": [round_trips.NAME | {"input_schema": round_trips.PARAMETERS}],
        "thinking": {"type": "adaptive"},
    },
}


@pytest.fixture(scope="module")
def model(placement, tiny):
    with draftline.Model(tiny(), **placement) as model:
        yield model


@pytest.fixture(scope="module")
def server(model):
    with hosted(model) as server:
        yield server


def saying(text):
    return scripted_chats(lambda *_: text)


def translated(server, path, body):
    """The messages and the options into which a request is turned."""
    with saying("Hi") as requests:
        server.post(path, body)
    return requests[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("round_trip", round_trips.ROUND_TRIPS)
def test_the_official_clients_complete_a_tool_round_trip(server, round_trip, stream):
    with scripted_chats(lambda turns, _: CALLS if len(turns) == 1 else "Sunny.") as requests:
        calls, answer = round_trip(server, stream)
    assert (calls, answer) == ([("get_weather", {"city": city}) for city in CITIES], "Sunny.")
    _, turn, *results = requests[1][0]
    assert (turn["reasoning_content"], turn["content"]) == ("Two cities.", "Looking.")
    assert [(each["role"], each["tool_call_id"], each["content"]) for each in results] == [
        ("tool", call["id"], round_trips.RESULT) for call in turn["tool_calls"]
    ]


@pytest.mark.skipif(not hasattr(anthropic, "beta_tool"), reason="needs a later client")
@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_keeps_its_history_and_its_tools(server, stream):
    """It sends only the newest turn, unless the server says that it stores no threads."""

    @anthropic.beta_tool
    def get_weather(city: str) -> str:
        return round_trips.RESULT

    with scripted_chats(lambda turns, _: CALLS if turns == HELLO else "Sunny.") as requests:
        runner = server.anthropic_client().beta.messages.tool_runner(
            model="any", messages=HELLO, tools=[get_weather], max_tokens=500, stream=stream
        )
        assert runner.until_done().content[0].text == "Sunny."
    turns, options = requests[-1]
    assert [turn["role"] for turn in turns] == ["user", "assistant", "tool", "tool"]
    assert options.tools


def test_the_betas_name_for_a_schema_is_honoured(server):
    format = {"type": "json_schema", "schema": {"const": 7}}
    reply = server.post(MESSAGES, {"messages": HELLO, "max_tokens": 9, "output_format": format})
    assert reply["content"] == [{"type": "text", "text": "7"}]


@pytest.mark.parametrize(
    ("path", "key"), [(f"{MESSAGES}/count_tokens", "input_tokens"), ("/tokenize", "count")]
)
def test_a_chat_over_the_context_can_be_counted(server, model, path, key):
    def body(characters):
        return {"messages": [{"role": "user", "content": "word " * (characters // 5)}]}

    assert server.post(path, body(20 * model.context))[key] > model.context
    assert server.ask(path, body(2**21))[0] == 400


def test_a_foreign_page_is_refused_in_the_routes_protocol(server):
    status, text = server.ask(MESSAGES, {"messages": HELLO}, {"Origin": "http://other.example"})
    assert (status, json.loads(text)["error"]["type"]) == (403, "permission_error")


def test_a_required_call_follows_its_schema_with_no_script(server):
    schema = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
    tool = {"name": "f", "input_schema": schema | {"additionalProperties": False}, "strict": True}
    choice = {"type": "tool", "name": "f", "disable_parallel_tool_use": True}
    reply = server.post(MESSAGES, {"messages": HELLO, "tools": [tool], "tool_choice": choice})
    (call,) = reply["content"]
    assert (reply["stop_reason"], call["name"]) == ("tool_use", "f")
    assert call["input"] in ({"unit": "C"}, {"unit": "F"})


def test_the_protocols_give_one_prompt_and_share_its_cache(server):
    def ask(path):
        return server.post(path, BODIES[path] | {"cache_salt": "shared"})["usage"]

    with saying("Hi"):
        count, responses, messages = ask(CHAT)["prompt_tokens"], ask(RESPONSES), ask(MESSAGES)
    assert responses["input_tokens"] == count
    assert responses["input_tokens_details"]["cached_tokens"] == count - 1
    assert (messages["input_tokens"], messages["cache_read_input_tokens"]) == (1, count - 1)
    assert server.post(f"{MESSAGES}/count_tokens", BODIES[MESSAGES]) == {"input_tokens": count}
    assert server.post("/tokenize", BODIES[CHAT])["count"] == count


def test_the_events_come_in_each_protocols_order(server):
    def outline(path):
        found = named_events(server.ask(path, BODIES[path] | {"stream": True})[1])
        names = " ".join(event["type"].removeprefix("response.") for event in found)
        return found, re.sub(r"(\S+)( \1)+", r"\1", names)

    with saying(CALLS):
        (_, messages), (found, responses) = outline(MESSAGES), outline(RESPONSES)
    block = "content_block_start content_block_delta content_block_stop "
    assert messages == f"message_start {block * 4}message_delta message_stop"
    text = "content_part.added {0}.delta {0}.done content_part.done"
    call = "function_call_arguments.delta function_call_arguments.done"
    items = text.format("reasoning_text"), text.format("output_text"), call, call
    middle = " ".join(f"output_item.added {each} output_item.done" for each in items)
    assert responses == f"created in_progress {middle} completed"
    assert [event["sequence_number"] for event in found] == list(range(len(found)))
    done = [event["item"] for event in found if event["type"] == "response.output_item.done"]
    assert done == found[-1]["response"]["output"]
    openai.types.responses.Response.model_validate(found[-1]["response"], strict=True)


def test_a_call_that_is_cut_off_ends_at_the_limit(server):
    limit = {"max_tokens": 60, "stream": True}
    with saying(FALLBACK.write([("get_weather", {"city": "x" * 200})])):
        last = events(server.ask(CHAT, BODIES[CHAT] | limit)[1])[-1]
        assert last["choices"][0]["finish_reason"] == "length"
        *_, ending, _ = named_events(server.ask(MESSAGES, BODIES[MESSAGES] | limit)[1])
        assert ending["delta"]["stop_reason"] == "max_tokens"
        body = BODIES[RESPONSES] | {"max_output_tokens": 60, "stream": True}
        response = named_events(server.ask(RESPONSES, body)[1])[-1]["response"]
    assert response["status"] == response["output"][0]["status"] == "incomplete"


def test_a_stop_sequence_is_named(server):
    with saying("one two three"):
        reply = server.post(MESSAGES, {"messages": HELLO, "stop_sequences": ["x", " two"]})
    assert reply["content"] == [{"type": "text", "text": "one"}]
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", " two")


def test_what_claude_code_sends(server):
    def text(words):
        return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}

    use = {"type": "tool_use", "id": "toolu_1", "name": "get_weather", "input": {"city": "Rome"}}
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "is_error": True}
    result["content"] = [text("No."), {"type": "image", "source": {}}]
    body = BODIES[MESSAGES] | {"max_tokens": 32000, "context_management": {"edits": []}}
    body["system"] = [text("x-anthropic-billing-header: cc=1"), text("Be"), text("brief.")]
    body["tools"] = [*body["tools"], {"type": "web_search_20250305", "name": "web_search"}]
    body["messages"] = [
        *HELLO,
        {"role": "system", "content": "Reminder."},
        {"role": "assistant", "content": [{"type": "redacted_thinking", "data": "x"}, use]},
        {"role": "user", "content": [result, text("Go on.")]},
    ]
    messages, options = translated(server, f"{MESSAGES}?beta=true", body)
    assert [(each["role"], each["content"]) for each in messages] == [
        ("system", "Be\n\nbrief."),
        ("user", "hello there\n\nReminder."),
        ("assistant", ""),
        ("tool", "Error: No.\n[image omitted: this model reads only text]"),
        ("user", "Go on."),
    ]
    assert len(options.tools) == 1


def test_one_users_sessions_share_a_prefix_and_two_users_do_not(server):
    def reused(device, session):
        user = json.dumps({"device_id": device, "session_id": session})
        body = {"messages": HELLO, "max_tokens": 1, "metadata": {"user_id": user}}
        return server.post(MESSAGES, body)["usage"]["cache_read_input_tokens"] > 0

    assert [reused("a", "1"), reused("a", "2"), reused("b", "1")] == [False, True, False]


@pytest.mark.parametrize("stream", [False, True])
def test_what_codex_sends(server, stream):
    patch = {"type": "custom", "name": "patch", "format": {"definition": 'start: "x"'}}
    space = {"type": "namespace", "name": "sky", "tools": BODIES[RESPONSES]["tools"]}
    developer = {"role": "developer", "content": [{"type": "input_text", "text": "Rule."}]}
    body = {"instructions": "Code.", "input": [developer, developer, *HELLO], "stream": stream}
    body |= {"tools": [patch, space, {"type": "web_search"}], "client_metadata": {"a": "b"}}
    body |= {"store": False, "include": ["reasoning.encrypted_content"], "reasoning": None}
    script = FALLBACK.write([("patch", {"input": " a\n"}), ("sky__get_weather", {"city": "Rome"})])
    with saying(script):
        text = server.ask(RESPONSES, body)[1]
    response = named_events(text)[-1]["response"] if stream else json.loads(text)
    custom, function = response["output"]
    assert (custom["type"], custom["name"], custom["input"]) == (
        "custom_tool_call",
        "patch",
        " a\n",
    )
    assert (function["namespace"], function["name"]) == ("sky", "get_weather")

    output = {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done."}
    body |= {"input": [*body["input"], custom, function, output], "stream": False}
    (system, _, turn, result), _ = translated(server, RESPONSES, body)
    assert (system["content"], result["content"]) == ("Code.\n\nRule.\n\nRule.", "Done.")
    assert [call["function"] for call in turn["tool_calls"]] == [
        {"name": "patch", "arguments": {"input": " a\n"}},
        {"name": "sky__get_weather", "arguments": '{"city": "Rome"}'},
    ]


def test_an_overflow_is_reported_as_each_agent_expects(server):
    long = [{"role": "user", "content": "1" * 3000}]
    with (
        server.anthropic_client() as client,
        pytest.raises(anthropic.BadRequestError, match="prompt is too long"),
    ):
        client.messages.create(model="m", messages=long, max_tokens=1, stream=True)
    last = named_events(server.ask(RESPONSES, {"input": long, "stream": True})[1])[-1]
    assert last["type"] == "response.failed"
    assert last["response"]["error"]["code"] == "context_length_exceeded"
    assert server.ask(RESPONSES, {"input": long})[0] == 400


@pytest.mark.parametrize(
    ("path", "fields", "message"),
    [
        (MESSAGES, {"messages": []}, "messages: List should have at least 1"),
        (MESSAGES, {"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "type image"),
        (MESSAGES, {"messages": [*HELLO, {"role": "assistant", "content": "a"}]}, "continued"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "other"}}, "other"),
        (MESSAGES, {"temperature": -1}, "temperature"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id is not supported"),
        (RESPONSES, {"input": [{"type": "item_reference"}]}, "item_reference, in input[0]"),
        (RESPONSES, {"input": [{"content": [{"type": "input_image"}]}]}, "type input_image"),
        (RESPONSES, {"input": []}, "must not be empty"),
        (CHAT, {"tools": [{"type": "function"}]}, "tool"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_refusal_names_its_cause(server, path, fields, message):
    status, text = server.ask(path, BODIES[path] | fields)
    error = json.loads(text)
    assert (status, error["error"]["type"]) == (400, "invalid_request_error")
    assert message in error["error"]["message"]
    assert error.get("type") == ("error" if path == MESSAGES else None)


def test_anthropics_header_carries_the_key(model):
    request = {"model": "m", "messages": HELLO}
    with hosted(model, api_key="k") as server:
        with server.anthropic_client("k") as client:
            assert client.messages.count_tokens(**request).input_tokens > 0
        with server.anthropic_client("x") as client, pytest.raises(anthropic.APIError) as caught:
            client.messages.count_tokens(**request)
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (
        401,
        "authentication_error",
    )


def test_no_think_yields_only_to_the_switch_itself(model):
    def thinks(path, **fields):
        body = {"messages": HELLO, "input": HELLO} if path != CHAT else {"messages": HELLO}
        usage = server.post(path, body | fields | {"max_tokens": 1, "max_output_tokens": None})
        usage = usage["usage"]
        count = usage.get("prompt_tokens") or usage["input_tokens"]
        return count + usage.get("cache_read_input_tokens", 0) == with_thinking

    with_thinking = len(model.tokenizer.encode_chat(HELLO))
    for think in (True, False):
        with saying("Hi"), hosted(model, think=think) as server:
            assert thinks(CHAT) == thinks(CHAT, reasoning_effort="high") == think
            assert thinks(RESPONSES, reasoning={"effort": "low"}) == think
            assert thinks(MESSAGES, thinking={"type": "enabled", "budget_tokens": 9}) == think
            assert thinks(CHAT, enable_thinking=True)
            assert not thinks(MESSAGES)


@pytest.mark.parametrize(
    ("path", "sign"),
    [(CHAT, b": keep-alive"), (MESSAGES, b"event: ping"), (RESPONSES, b'"sequence_number": 2')],
)
def test_a_silent_stream_is_kept_alive(server, monkeypatch, path, sign):
    heard, advance = threading.Event(), draftline.Batch.advance
    monkeypatch.setattr("draftline.server.connection.KEEP_ALIVE_SECONDS", 0.01)
    monkeypatch.setattr(draftline.Batch, "advance", lambda *a: heard.wait(PATIENCE) and advance(*a))
    with saying("Hi"), closing(server.send(path, BODIES[path] | {"stream": True})) as connection:
        response = connection.getresponse()
        assert any(sign in line for line in response)
        heard.set()
        assert re.search(rb"\[DONE]|message_stop|response.completed", response.read())
