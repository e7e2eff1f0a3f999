"""The forms of prompt file that `bench` and `train` read."""

import json

import pytest

from draftline.errors import FormatError
from draftline.text import records
from draftline.text.prompts import read_prompts
from draftline.text.records import read_records

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "Translate.\n\nÉté"}
ANSWER = {"role": "assistant", "content": "Summer"}
SHAREGPT = [
    {"from": "system", "value": "Be brief."},
    {"from": "human", "value": USER["content"]},
    {"from": "gpt", "value": "Summer"},
]


@pytest.fixture
def read(tmp_path):
    def read(text, name="prompts.jsonl", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return read_prompts(tmp_path / name)

    return read


@pytest.mark.parametrize(
    "record",
    [
        {"system": "Be brief.", "prompt": "Translate.", "input": "Été"},
        {"System": "Be brief.", "PROMPT": USER["content"], "input": "", "id": 7},
        {"system": "Be brief.", "instruction": "Translate.", "input": "Été", "output": "Summer"},
        {"messages": [SYSTEM, USER, ANSWER]},
        {"messages": [turn | {"role": turn["role"].title()} for turn in (SYSTEM, USER, ANSWER)]},
        {"system": "Be brief.", "prompt": USER["content"], "messages": [USER, ANSWER]},
        {"conversations": SHAREGPT},
        {"conversations": [*SHAREGPT[:2], {"from": "chatgpt", "value": "Summer"}]},
        {"prompt": [SYSTEM, USER]},
        {"system": "Be brief.", "instruction": USER["content"], "input": float("nan")},
    ],
)
def test_every_form_of_record_gives_the_whole_conversation(read, record):
    lines = f"{json.dumps(record)}\n" * 2
    array = json.dumps([record] * 2, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    for prompts in (read(lines), read(lines, "p.txt"), read(array, "p.json", "utf-8-sig")):
        assert [prompt.messages for prompt in prompts] == [[SYSTEM, USER]] * 2


def test_earlier_turns_are_kept_and_tell_prompts_apart(read):
    records = [{"messages": [USER, ANSWER, USER, ANSWER]}, {"prompt": USER["content"]}]
    long, short = read(json.dumps(records))
    assert long.messages == [USER, ANSWER, USER]
    assert long.key != short.key == USER["content"]


def test_plain_text_has_a_prompt_on_each_line(read):
    prompts = read("[1] Why? \r\n\r\nHow?", "p.TXT", "utf-8-sig")
    assert [prompt.text for prompt in prompts] == ["[1] Why?", "How?"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"prompt": "a"}\n{"prompt": "b", "tools": [1]}', 'line 3: "tools" is not supported'),
        ('[{"prompt": "a"},\n{"prompt": "b", "input": 1}]', 'record 2: "input" must be a string'),
        ('{"messages": "a"}', "must be a list of objects"),
        (json.dumps({"messages": [SYSTEM, ANSWER]}), 'needs a "prompt"'),
        (json.dumps({"messages": [USER], "prompt": "b"}), "not part of the conversation"),
        ('{"question": "a"}', 'needs a "prompt".* but has "question"'),
        ('{"prompt": "a", "Prompt": "b"}', '"Prompt" is given twice'),
        ('[{"prompt": "a"},\n{"prompt": "b"}', "cut short: its array has no end after record 2"),
        ('[{"prompt": "a"},\n{"prompt" "b"}]', "line 2, record 2: not JSON"),
        (json.dumps({"messages": [{"content": "a"}, USER]}), "role must be one of .* not ''"),
        (json.dumps({"messages": [USER | {"role": "observation"}, USER]}), "not 'observation'"),
        ("1. Why?", r"line 1: expected an object .* name plain text \.txt"),
        ("Why?", r"line 1: not JSON .* name plain text \.txt"),
    ],
)
def test_what_cannot_be_used_is_refused_with_its_place(read, text, message):
    with pytest.raises(FormatError, match=message):
        read(text)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_is_named(read, encoding):
    with pytest.raises(FormatError, match=r"line 1: not UTF-8 text.*UTF-16"):
        read("Why?", "p.txt", encoding)


def test_keys_that_are_left_out_are_named(read):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    record = {"messages": [{"role": "user", "content": parts}], "id": 1, "hint": "c"}
    with pytest.warns(UserWarning, match='the prompts leave out "hint"$'):
        assert read(json.dumps(record))[0].text == "a\nb"


@pytest.mark.parametrize("chunk", [1, 1 << 16])
def test_each_line_is_one_record_despite_indents_commas_and_boms(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    lines = ['  {"n": "cut', '  {"n": 2},', '\ufeff{"n": 3}', '4,"a",b', '\t{"n": 5}']
    (path := tmp_path / "p.jsonl").write_bytes("\n".join(lines).encode())
    assert [r.value for r in read_records(path)] == [None, {"n": 2}, {"n": 3}, None, {"n": 5}]


@pytest.mark.parametrize("chunk", [1, 7, 1 << 16])
def test_a_broken_line_costs_only_its_record_wherever_reading_stops(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(records, "_CHUNK", chunk)
    lines = [b'{"n": "\\u00e9"}', b'{"n": "cut', b'{"n":', b'{"n": true}', b"", b"word", b"word"]
    lines += [b'{"n": "\xe9"}', b"{", b'  "n" 1', b"}", b"{", b'  "n": -1.5e3', b"}", b'{"n": 2']
    (path := tmp_path / "p.jsonl").write_bytes(b"\r\n".join(lines))
    read = {record.line: record.value for record in read_records(path)}
    good = {1: {"n": "é"}, 4: {"n": True}, 12: {"n": -1500}}
    assert read == good | dict.fromkeys([2, 3, 6, 7, 8, 9, 15])
    path.write_text(json.dumps(list(good.values())))
    assert [record.value for record in read_records(path)] == list(good.values())
