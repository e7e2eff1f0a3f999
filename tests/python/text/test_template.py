"""Chat templates: their Jinja dialect, the messages that they get, and the sandbox's limits."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from draftline.errors import TemplateError
from draftline.text import sandbox
from draftline.text.template import ChatTemplate, tidy
from draftline.text.thoughts import THINK

HELLO = [{"role": "user", "content": "<é>"}]
TRANSCRIPT = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}"


def compiled(source):
    return ChatTemplate(source, THINK, {"bos_token": "<s>", "eos_token": "</s>"})


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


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
    ],
)
def test_templates_get_the_dialect_of_transformers(source, expected):
    assert compiled(source).render(HELLO) == expected


def test_an_option_is_accepted_only_if_the_template_reads_it():
    template = compiled(
        "{% if think is not defined %}{% set think = 'yes' %}{% endif %}"
        "{% for message in messages %}{{ think }}{% endfor %}{{ bos_token[:0] }}"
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
        ("{% include 'other' %}", "failed: no loader"),
        ("{{ " + "(" * 5000 + " }}", "is not valid"),
        ("{{ messages.clear() }}", "failed: access to attribute 'clear'"),
    ],
)
def test_a_failing_template_raises_template_error(source, message):
    with pytest.raises(TemplateError, match=message):
        compiled(source).render(list(HELLO))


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
        (chat(("user", [{"type": "image_url"}])), ValueError, "0 has content other than text"),
    ],
)
def test_messages_are_checked(messages, error, message):
    with pytest.raises(error, match=message):
        compiled("").render(messages)


def test_a_tool_calls_id_must_be_a_string():
    turn = {"role": "assistant", "tool_calls": [{"name": "add", "id": []}]}
    with pytest.raises(TypeError, match="the id of a tool call of message 0 must be a string"):
        compiled("").render([turn])


def test_a_turn_of_tool_calls_needs_no_content():
    turn = {"role": "assistant", "content": None, "tool_calls": [{"name": "add"}]}
    assert compiled("{{ messages[0].tool_calls[0].function.name }}").render([turn]) == "add"


def test_text_parts_are_joined_by_line_breaks_and_an_answer_may_be_null():
    parts = [{"type": "text", "text": "Say one"}, {"type": "text", "text": "two"}]
    messages = chat(("user", parts), ("assistant", None))
    assert compiled(TRANSCRIPT).render(messages) == "user:Say one\ntwo;assistant:;"
    assert messages == chat(("user", parts), ("assistant", None))


@pytest.mark.parametrize("role", ["developer", "system"])
@pytest.mark.parametrize("roles", ["['system']", "['system', 'developer']"])
def test_instructions_are_merged_for_a_template_with_one_system_turn(role, roles):
    check = f"{{% for m in messages[1:] if m.role in {roles} %}}"
    template = compiled(check + "{{ raise_exception('not first') }}{% endfor %}" + TRANSCRIPT)
    messages = chat(("system", "A"), (role, "B"), ("user", "C"))
    assert template.render(messages) == "system:A\n\nB;user:C;"


def test_the_developer_role_is_kept_only_if_the_template_knows_it():
    assert compiled(TRANSCRIPT).render(chat(("developer", "A"))) == "system:A;"
    knowing = compiled("{{ messages[0].role == 'developer' }}")
    assert knowing.render(chat(("developer", "A"))) == "True"


@pytest.mark.parametrize("read", ["reasoning_content", "thinking", "reasoning"])
@pytest.mark.parametrize(
    "answer",
    [
        {"content": "B", "reasoning_content": "A"},
        {"content": "B", "reasoning": "A", "reasoning_content": None},
        {"content": "B", "thinking": "A"},
        {"content": "<think>\nA\n</think>\n\nB"},
        {"content": "A</think>B"},
    ],
)
def test_past_thinking_reaches_the_template_under_its_name(read, answer):
    template = compiled(f"{{{{ messages[0].{read} }}}}|{{{{ messages[0].content }}}}")
    assert template.render([{"role": "assistant", **answer}]) == "A|B"


def test_thinking_can_always_be_turned_off():
    assert compiled("A").render(HELLO, enable_thinking=False, tools=[]) == "A"
    with pytest.raises(ValueError, match="has no option enable_thinking"):
        compiled("A").render(HELLO, enable_thinking=True)
    assert compiled("{{ thinking }}").render(HELLO, enable_thinking=False) == "False"
    assert compiled("{{ enable_thinking }}").render(HELLO, reasoning_effort="none") == "False"
    assert compiled("<think>").render(HELLO, enable_thinking=False) == "<think>\n</think>\n\n"


def test_a_tool_calls_arguments_reach_the_template_as_a_dict():
    turn = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": '{"a": 2}'}]}
    assert compiled("{{ messages[0].tool_calls[0].function.arguments.a }}").render([turn]) == "2"


@pytest.mark.parametrize("before", ["", "\ufeff", "\ufeff\r\n\r\n"])
def test_a_template_may_be_saved_with_a_bom_crlf_and_blank_lines(before):
    source = "{% if true %}\r\nA\r\n{{ 'B\r\n' }}{% endif %}\r\n\r\n\r\n"
    assert compiled(tidy(before + source)).render(HELLO) == "A\nB\n"


@pytest.mark.parametrize(
    ("source", "limit"),
    [
        ("{{ 'a' * 10 ** 9 }}", "512 MiB of memory"),
        ("{{ '%999999999d' % 1 }}", "512 MiB of memory"),
        ("{{ messages * 10 ** 9 }}", "512 MiB of memory"),
        ("{{ messages[0].content * 6 * 10 ** 6 }}", "16,777,216 characters"),
    ],
)
def test_memory_runs_out(source, limit):
    with pytest.raises(TemplateError, match=f"went over its limit of {limit}"):
        compiled(source).render(HELLO)
    assert compiled("A").render(HELLO) == "A"


@pytest.mark.parametrize(
    "source",
    [
        "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}",
        "{{ 9 ** (9 ** 9) }}",  # one call into C, made while compiling
    ],
)
def test_time_runs_out(monkeypatch, source):
    with monkeypatch.context() as patch:
        patch.setattr(sandbox, "MAX_SECONDS", 0.1)
        with pytest.raises(TemplateError, match=r"limit of 0\.1 seconds"):
            compiled(source).render(HELLO)
    assert compiled("A").render(HELLO) == "A"


def echoes(name):
    template, texts = compiled("{{ messages[0].content }}"), [f"{name}{n}" for n in range(50)]
    return [template.render(chat(("user", text))) for text in texts] == texts


def test_threads_share_one_worker_and_get_their_own_prompts():
    compiled("")
    worker = sandbox._child
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(echoes, "abcd"))
    assert sandbox._child is worker


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_a_render_gets_its_own_worker():
    compiled("")
    with sandbox._lock:
        if not (pid := os.fork()):
            status = 1
            try:
                signal.alarm(60)
                status = int(not echoes("child"))
            finally:
                os._exit(status)
    assert echoes("parent")
    assert os.waitpid(pid, 0)[1] == 0


def test_the_worker_ends_with_a_killed_parent():
    program = (
        "import os; from draftline.text import sandbox; sandbox.run('');"
        "print(sandbox._child.pid, flush=True); os.kill(os.getpid(), 9)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=False)
    status, deadline = Path(f"/proc/{int(done.stdout)}/status"), time.monotonic() + 60
    with suppress(FileNotFoundError, ProcessLookupError):
        while "zombie" not in status.read_text():
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_a_long_conversation_is_within_the_limits():
    template = compiled("{% for m in messages %}{{ messages|length ~ m.content }}.{% endfor %}")
    messages = [{"role": "user", "content": "é" * 2000}] * 2000
    assert template.render(messages) == ("2000" + "é" * 2000 + ".") * 2000
