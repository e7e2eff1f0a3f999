import pytest

from draftline.errors import TemplateError
from draftline.text.template import ChatTemplate

HELLO = [{"role": "user", "content": "<é>"}]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("  {% if true %}\nA\n  {% endif %}\nB", "A\nB"),
        ("{{ bos_token }}|{{ eos_token }}", "<s>|</s>"),
        ("{{ add_generation_prompt }} {{ tools is none }}", "True True"),
        ("{{ messages[0] | tojson }}", '{"role": "user", "content": "<é>"}'),
        ("{{ [1] | tojson(indent=1) }}", "[\n 1\n]"),
        ("{{ ('{\"a\": 2}' | from_json).a }}", "2"),
        ("{{ strftime_now('%%') }}", "%"),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        (
            "{% set s = namespace(n=0) %}{% for _ in 'ab' %}{% set s.n = 5 %}{% endfor %}{{ s.n }}",
            "5",
        ),
        ("{% macro twice(x) %}{{ x * 2 }}{% endmacro %}{{ twice('a') }}", "aa"),
        ("{% generation %}A{% endgeneration %}B", "AB"),
    ],
)
def test_templates_get_the_dialect_of_transformers(source, expected):
    assert ChatTemplate(source, bos_token="<s>", eos_token="</s>").render(HELLO) == expected


def test_an_option_is_accepted_only_if_the_template_reads_it():
    template = ChatTemplate(
        "{% if think is not defined %}{% set think = 'yes' %}{% endif %}"
        "{% for message in messages %}{{ think }}{% endfor %}{{ bos_token }}"
    )
    assert template.render(HELLO) == "yes"
    assert template.render(HELLO, think="no") == "no"
    for name in ("thinking", "message", "messages", "bos_token"):
        with pytest.raises(ValueError, match=f"has no option {name}$"):
            template.render(HELLO, **{name: True})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('no system turn') }}", "refused the messages: no system turn"),
        ("{% if %}", "is not valid: Expected an expression"),
        ("{{ messages | shout }}", "is not valid: No filter named 'shout'"),
        ("{{ 1 + messages[0].content }}", "failed: unsupported operand"),
        ("{{ messages.__class__.__name__ }}", "failed: access to attribute '__class__'"),
        ("{{ messages.clear() }}", "failed: access to attribute 'clear'"),
    ],
)
def test_a_failing_template_raises_template_error(source, message):
    with pytest.raises(TemplateError, match=message):
        ChatTemplate(source).render(list(HELLO))


@pytest.mark.parametrize(
    ("messages", "error", "message"),
    [
        ("hello", TypeError, "must be a list of dicts, got str"),
        (HELLO[0], TypeError, "must be a list of dicts, got dict"),
        ([], ValueError, "must not be empty"),
        (["hello"], TypeError, "message 0 must be a dict, got str"),
        ([*HELLO, {"content": "a"}], ValueError, "message 1 has no 'role'"),
        ([{"role": "user"}], ValueError, "message 0 has no 'content'"),
        ([{"role": "user", "content": 1}], TypeError, "content of message 0 must be a string"),
    ],
)
def test_messages_are_checked(messages, error, message):
    with pytest.raises(error, match=message):
        ChatTemplate("").render(messages)


def test_a_turn_of_tool_calls_needs_no_content():
    turn = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    assert ChatTemplate("{{ messages[0].tool_calls[0].name }}").render([turn]) == "add"
