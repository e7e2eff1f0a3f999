import tracemalloc

import pytest

from draftline.errors import TemplateError
from draftline.text import budget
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
        ("{{ 1 ~ none ~ missing ~ [2] }} {{ 2 ** 3 * 2 - 1 }}", "1None[2] 15"),
        ("{{ '%s%3d' % ('a', 1) }}{{ '{}{n:>2}'.format('b', n=2) }}", "a  1b 2"),
        ("{{ messages | join(attribute='role') }}{{ '-'.join('ab' | map('upper')) }}", "userA-B"),
        ("{{ [[1], [2]] | sum(start=[]) }}{{ dict([(1, 2)], a=3) }}", "[1, 2]{1: 2, 'a': 3}"),
        (
            "{% for a, b in [(1, 2), (2, 3)] if a is odd %}{{ loop.length, b }}{% endfor %}",
            "(1, 2)",
        ),
        ("{% set a | upper %}a{% endset %}{% filter trim %} {{ a[::-1] }} {% endfilter %}", "A"),
        ("{% generation %}A{% endgeneration %}B", "AB"),
        ("{% block a %}{{ 'a'.upper() }}{% endblock %}{{ self.a() }}", "AA"),
        ("{% if false %}{% include 'other' %}{% endif %}{{ (5).bit_length() }}", "3"),
        ("{{ lipsum(2, false, 3, 4) | wordcount }}", "6"),
        ("{{ messages | pprint }}", "[{'content': '<é>', 'role': 'user'}]"),
        ("{{ '<b>a</b>  b c' | striptags | wordwrap(3) }}{{ {'k': 1} | xmlattr }}", 'a b\nc k="1"'),
        ("{{ 'a@b.org' | urlize }}", '<a href="mailto:a@b.org">a@b.org</a>'),
        ("{{ 'é'.encode() | length }}{{ 'é'.encode()[:1].decode(errors='replace') }}", "2\ufffd"),
        ("{{ 'a\tb'.expandtabs(2).translate(''.maketrans('a', 'c')) }}", "c b"),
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
        ("{% include 'other' %}", "failed: it may not load other templates"),
        ("{{ " + "(" * 5000 + " }}", "is not valid"),
        ("{{ 'a' | wordwrap('nan' | float) }}", "failed: cannot wrap at a width of nan"),
        ("{{ (1).to_bytes(10 ** 9, 'big') }}", "failed: access to attribute 'to_bytes'"),
        ("{{ '{:{}}'.format(1, 10 ** 9) }}", "failed: a format field may not hold"),
        ("{{ strftime_now('%999999999d') }}", "failed: the format of a date is too long"),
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


@pytest.mark.parametrize("before", ["", "\ufeff", "\ufeff\r\n\r\n"])
def test_a_template_may_be_saved_with_a_bom_crlf_and_blank_lines(before):
    source = "{% if true %}\r\nA\r\n{{ 'B\r\n' }}{% endif %}\r\n\r\n\r\n"
    assert ChatTemplate(before + source).render(HELLO) == "A\nB\n"


def repeat(step, first="'a'", times=99):
    """A template that sets `s.x` to `step` again and again."""
    loop = f"{{% for _ in range({times}) %}}{{% set s.x = {step} %}}{{% endfor %}}"
    return f"{{% set s = namespace(x={first}) %}}{loop}"


BIG = "{% set big = 'a' * 10 ** 6 %}"


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10 ** 9 }}",
        "{{ 10 ** 8 * [0] }}",
        "{{ 'a' | center(10 ** 9) }}",
        "{{ 'a'.zfill(10 ** 9) }}",
        "{{ ['a'] | map('center', 10 ** 9) | list }}",
        "{{ ('\\n' * 1000) | indent(10 ** 6, blank=true) }}",
        "{{ '%999999999d' % 1 }}",
        "{{ '%.*f' | format(10 ** 9, 1.0) }}",
        "{{ '{:999999999}'.format(1) }}",
        "{{ range(1000) | list | tojson(indent=10 ** 6) }}",
        "{{ [1] | batch(10 ** 8, 0) | list }}",
        "{{ lipsum(10 ** 9) }}",
        "{{ '\t'.expandtabs(10 ** 9) }}",
        "{{ 'a'.encode() * 10 ** 9 }}",
        "{{ 'a'.encode().zfill(10 ** 9) }}",
        "{{ '%999999999d'.encode() % 1 }}",
        "{{ ('é' * 10 ** 4).encode('punycode') }}",
        "{{ ('a ' * 1000) | wordwrap(1, wrapstring='b' * 10 ** 6) }}",
        "{{ ('www.a.org ' * 1000) | urlize(target='b' * 10 ** 6) }}",
        "{{ ('.' * 10 ** 5 ~ 'a.') | urlize }}",
        "{{ ('<>' * 10 ** 6) | striptags }}",
        BIG + "{{ {big: [0] * 1000} | pprint }}",
        BIG + "{{ big.translate({97: 'b' * 1000}) }}",
        BIG + "{{ big.encode().replace('a'.encode(), 'b'.encode() * 1000) }}",
        "{% if false %}{% block a %}{% for _ in range(200) %}{{ 'a' * 10 ** 6 }}"
        "{% endfor %}{% endblock %}{% endif %}{{ self.a() }}",
        BIG + "{{ ('{0}' * 1000).format(big) }}",
        BIG + "{{ big.replace('a', 'b' * 1000) }}",
        BIG + "{{ big | replace('', 'b' * 1000) }}",
        BIG + "{{ big.join('b' * 1000) }}",
        BIG + "{{ range(1000) | join(big) }}",
        BIG + "{{ ([namespace(x=big)] * 1000) | join(attribute='x') }}",
        BIG + "{{ (big * 10) | list }}",
        BIG + "{{ big.rfind('b' ~ big[:500000]) }}",
        BIG + "{{ big" + " ~ big" * 1000 + " }}",
        BIG + "{% for _ in range(1000) %}{{ big }}{% endfor %}",
        BIG + "{% set all %}{% for _ in range(200) %}{{ big }}{% endfor %}{% endset %}",
        repeat("s.x + s.x"),
        repeat("[s.x, s.x]", times=30) + "{{ s.x }}",
    ],
    ids=lambda source: source[-50:],
)
def test_a_huge_value_is_refused_before_it_is_made(source):
    template = ChatTemplate(source)
    tracemalloc.start()
    try:
        with pytest.raises(TemplateError, match="limit of 16,777,216 characters in one value"):
            template.render(HELLO)
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{{ 9 ** (9 ** 9) }}", "256 bits in an integer"),
        ("{{ 1 | round(-(10 ** 9)) }}", "256 bits in an integer"),
        (repeat("s.x * s.x", first=3), "256 bits in an integer"),
        (repeat("(s.x,)"), "64 nested lists or dicts"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "64 nested calls"),
        ("{% block a %}{{ self.a() }}{% endblock %}", "64 nested calls"),
        ("{% for _ in [1] recursive %}{{ loop([1]) }}{% endfor %}", "64 nested calls"),
        (BIG + repeat("big + '.'", times=1000), "512 MiB of memory"),
        ("".join(f"{{{{ v{n} }}}}" for n in range(501)), "500 variables"),
        ("a" * 2**18 + "a", "262,144 characters of source"),
        ("{{ [" + "1," * 20_000 + "] }}", "20,000 expressions and statements"),
    ],
    ids=lambda value: value[-30:],
)
def test_each_limit_is_named(source, limit):
    with pytest.raises(TemplateError, match=f"went over its limit of {limit}"):
        ChatTemplate(source).render(HELLO)


@pytest.mark.parametrize(
    "body",
    [
        "{% for _ in all %}{% for _ in all %}{% endfor %}{% endfor %}",
        "{% for _ in big * 16 if false %}{% endfor %}",
        "{{ all | select('in', all | map('string') | list) | list }}",
        "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(60) }}",
    ],
)
def test_time_runs_out(monkeypatch, body):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.1)
    with pytest.raises(TemplateError, match=r"limit of 0\.1 seconds"):
        ChatTemplate(BIG + "{% set all = range(20000) %}" + body).render(HELLO)


def test_a_long_conversation_is_within_the_limits():
    template = ChatTemplate("{% for m in messages %}{{ messages|length ~ m.content }}.{% endfor %}")
    messages = [{"role": "user", "content": "é" * 2000}] * 2000
    assert template.render(messages) == ("2000" + "é" * 2000 + ".") * 2000
