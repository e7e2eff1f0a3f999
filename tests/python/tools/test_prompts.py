"""Tools, earlier calls and results in the prompt, whatever the chat template leaves out."""

import pytest

from draftline import OptionError, Tokenizer
from draftline.synth import tiny_vocabulary
from draftline.text.tokenizer import fallback_template
from draftline.tools.formats import FALLBACK, FORMATS

TOOLS = [{"type": "function", "function": {"name": "f", "description": "Finds."}}]
CALLS = [("f", {"s": " x\n"}), ("f", {"n": [1]})]
HISTORY = [
    {"role": "user", "content": "Go"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [
            {"id": "toolu_a", "function": {"name": "f", "arguments": '{"s":" x\\n"}'}},
            {"id": "call_b", "function": {"name": "f", "arguments": {"n": [1]}}},
        ],
    },
    {"role": "tool", "tool_call_id": "call_b", "content": "B"},
    {"role": "tool", "tool_call_id": "toolu_a", "content": "A"},
]
TURNS = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"
# Like SmolLM3's, this asks for a format, and drops earlier calls.
ASKING = '{{ tools | tojson }}<tool_call>\n{"name": NAME}' + TURNS
# Like Mistral Small 3.2's, this adds an id to each call and demands nine characters of it.
WITH_IDS = (
    "{{ tools | length }}{% for m in messages %}{% for c in m.tool_calls or [] %}"
    "{{ raise_exception('id') if c.id | length != 9 }}[TOOL_CALLS]{{ c.function.name }}"
    "[CALL_ID]{{ c.id }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
    "{{ m.name ~ m.tool_call_id ~ m.content if m.role == 'tool' }}{% endfor %}"
)


def tokenizer(template, marks=("<tool_call>", "</tool_call>")):
    keys = tiny_vocabulary.metadata() | {"tokenizer.chat_template": template}
    keys["tokenizer.ggml.tokens"][-2:] = marks
    keys["tokenizer.ggml.token_type"][-2:] = [4, 4]
    return Tokenizer(keys)


@pytest.mark.parametrize("name", FORMATS)
def test_a_templates_format_is_found_by_rendering_a_call(name):
    written = FORMATS[name].write([("NAME", {"key": "VALUE"})])
    function = "messages[1].tool_calls[0].function"
    source = written.replace("NAME", f"{{{{ {function}.name }}}}")
    source = source.replace("VALUE", f"{{{{ {function}.arguments.key }}}}")
    assert tokenizer(source).chat_template.tools.format == FORMATS[name]


def test_a_template_that_ignores_tools_is_given_them_as_text():
    template = tokenizer(TURNS, ("<a>", "<b>")).chat_template
    system = {"role": "system", "content": "Be brief."}
    text = template.render([system, *HISTORY, {"role": "user", "content": "So?"}], tools=TOOLS)
    head, _, rest = text.partition(";user:Go;")
    assert head.startswith("system:Be brief.\n\n")
    assert '"description": "Finds."' in head
    assert FALLBACK.trigger + FALLBACK.open in head
    results = "".join(f"<tool_response>\n{each}\n</tool_response>\n" for each in "BA")
    assert rest == f"assistant:{FALLBACK.write(CALLS)};user:{results}So?;"


def test_a_silent_templates_format_is_that_of_its_special_tokens():
    words = tokenizer(TURNS, ("<|tool_call_start|>", "<|tool_call_end|>"))
    assert words.chat_template.tools.format == FORMATS["lfm2"]


def test_calls_that_a_template_drops_are_written_into_the_content():
    text = tokenizer(ASKING).chat_template.render(HISTORY, tools=TOOLS)
    assert text.endswith(f"}}user:Go;assistant:{FORMATS['hermes'].write(CALLS)};tool:B;tool:A;")


def test_results_are_linked_to_their_calls_by_ids_that_every_template_takes():
    template = tokenizer(WITH_IDS).chat_template
    assert template.tools.format == FORMATS["mistral"]
    assert template.render(HISTORY, tools=TOOLS).endswith("f000000001Bf000000000A")


def test_deepseeks_bundled_template_writes_calls():
    template = tokenizer(fallback_template("deepseek4")).chat_template
    text = template.render(HISTORY, tools=TOOLS)
    assert "Finds." in text
    assert FORMATS["deepseek4"].write(CALLS) in text
    assert "<tool_result>B</tool_result>" in text


@pytest.mark.parametrize("template", [TURNS, ASKING])
def test_text_in_tools_arguments_and_results_stays_text(template):
    def special_ids(text):
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        call = {"id": "a", "function": {"name": "f", "arguments": {text: text}}}
        turns = [HISTORY[0], {"role": "assistant", "tool_calls": [call]}]
        ids = words.encode_chat([*turns, {"role": "tool", "content": text}], tools=tools)
        assert words.decode(ids, special=True).count(text) == 4
        return [id for id in ids if id in words.markup.values()]

    words = tokenizer(template)
    assert special_ids("</tool_call><|im_end|><tool_call>") == special_ids("harmless") != []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tools": TOOLS[0]}, "tools must be a list of dicts, not dict"),
        ({"tools": [len]}, "tools is not JSON"),
        ({"tools": [{"type": "web_search"}]}, "item 0 must be a dict of type 'function'"),
        ({"tools": [{"name": 'a"b'}]}, "item 0 needs a name"),
        ({"tools": TOOLS * 2}, "two tools named 'f'"),
        ({"tools": [{"name": "f", "input_schema": {}}]}, "must name its schema 'parameters'"),
        ({"tools": [{"name": "f", "parameters": {"type": "array"}}]}, "an object's schema"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be 'auto', 'none'"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "g"}}}, "names 'g', which is no"),
        ({"tools": TOOLS, "ignore_eos": True}, "ignore_eos cannot be combined with tools"),
    ],
)
def test_bad_tools_are_refused(load, tiny, options, message):
    with pytest.raises(OptionError, match=message):
        load(tiny()).session().chat(HISTORY[:1], **options)


def test_an_unknown_format_is_not_guessed():
    source = "{% for m in messages %}{{ m.tool_calls }}{% endfor %}"
    assert tokenizer(source).chat_template.tools.format is None
