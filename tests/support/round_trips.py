"""A tool round trip through each official client: ask, run the calls, return results, ask again.

Each function returns the calls, as (name, arguments) pairs, and the final answer.
"""

import json

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
NAME = {"name": "get_weather", "description": "The current weather in a city."}
RESULT = "Sunny, 23 degrees"
LIMIT = 400


def chat_completions(server, stream):
    tools = [{"type": "function", "function": NAME | {"parameters": PARAMETERS}}]

    def ask(*messages):
        request = {"model": "m", "messages": messages, "tools": tools, "temperature": 0}
        if not stream:
            return client.chat.completions.create(**request, max_tokens=LIMIT).choices[0]
        with client.chat.completions.stream(**request, max_tokens=LIMIT) as events:
            return events.get_final_completion().choices[0]

    with server.client() as client:
        first = ask(QUESTION)
        calls = first.message.tool_calls
        results = [{"role": "tool", "tool_call_id": call.id, "content": RESULT} for call in calls]
        second = ask(QUESTION, first.message, *results)
    assert (first.finish_reason, second.finish_reason) == ("tool_calls", "stop")
    pairs = [(call.function.name, json.loads(call.function.arguments)) for call in calls]
    return pairs, second.message.content


def responses(server, stream):
    tools = [{"type": "function", **NAME, "parameters": PARAMETERS, "strict": False}]

    def ask(*items):
        request = {"model": "m", "input": list(items), "tools": tools, "temperature": 0}
        if not stream:
            return client.responses.create(**request, max_output_tokens=LIMIT)
        with client.responses.stream(**request, max_output_tokens=LIMIT) as events:
            return events.get_final_response()

    with server.client() as client:
        first = ask(QUESTION)
        calls = [item for item in first.output if item.type == "function_call"]
        results = [
            {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
            for call in calls
        ]
        second = ask(QUESTION, *first.output, *results)
    assert first.status == second.status == "completed"
    return [(call.name, json.loads(call.arguments)) for call in calls], second.output_text


def messages(server, stream):
    def ask(*turns):
        request = {"model": "m", "messages": turns, "tools": [NAME | {"input_schema": PARAMETERS}]}
        request |= {"thinking": {"type": "adaptive"}, "extra_body": {"temperature": 0}}
        if not stream:
            return client.messages.create(**request, max_tokens=LIMIT)
        with client.messages.stream(**request, max_tokens=LIMIT) as events:
            return events.get_final_message()

    with server.anthropic_client() as client:
        first = ask(QUESTION)
        calls = [block for block in first.content if block.type == "tool_use"]
        results = [{"type": "tool_result", "tool_use_id": c.id, "content": RESULT} for c in calls]
        answer = {"role": "assistant", "content": first.content}
        second = ask(QUESTION, answer, {"role": "user", "content": results})
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    return [(call.name, call.input) for call in calls], second.content[-1].text


ROUND_TRIPS = (chat_completions, responses, messages)
