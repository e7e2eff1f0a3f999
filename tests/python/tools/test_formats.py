"""Each format's writer, parser and grammar, against one another and against published examples."""

import json
import random
from functools import cache, partial
from itertools import pairwise

import jsonschema
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline import OptionError, Tokenizer
from draftline.grammar.lark import Lark
from draftline.grammar.masks import Grammars
from draftline.reply import Text
from draftline.synth import tiny_vocabulary
from draftline.text.stream import TextStream
from draftline.tools.formats import FORMATS
from draftline.tools.grammar import answer_rule
from draftline.tools.parser import CallParser
from draftline.tools.toolset import Tool, Toolset

D = "\uff5cDSML\uff5c"
# f(n=1, s="x") as each family's chat template writes it, and the marks that are special tokens.
EXAMPLES = {
    "hermes": '<tool_call>\n{"name": "f", "arguments": {"n": 1, "s": "x"}}\n</tool_call>',
    "qwen-xml": "<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n"
    "<parameter=s>\nx\n</parameter>\n</function>\n</tool_call>",
    "llama3": '{"name": "f", "parameters": {"n": 1, "s": "x"}}',
    "mistral": '[TOOL_CALLS]f[ARGS]{"n": 1, "s": "x"}',
    "mistral-nemo": '[TOOL_CALLS][{"name": "f", "arguments": {"n": 1, "s": "x"}}]',
    "mistral-v0.3": '[TOOL_CALLS] [{"name": "f", "arguments": {"n": 1, "s": "x"}}]',
    "gemma4": '<|tool_call>call:f{n:1,s:<|"|>x<|"|>}<tool_call|>',
    "deepseek4": f'<{D}tool_calls>\n<{D}invoke name="f">\n'
    f'<{D}parameter name="n" string="false">1</{D}parameter>\n'
    f'<{D}parameter name="s" string="true">x</{D}parameter>\n</{D}invoke>\n</{D}tool_calls>',
    "glm4.5": "<tool_call>f\n<arg_key>n</arg_key>\n<arg_value>1</arg_value>\n"
    "<arg_key>s</arg_key>\n<arg_value>x</arg_value>\n</tool_call>",
    "glm4.7": "<tool_call>f<arg_key>n</arg_key><arg_value>1</arg_value>"
    "<arg_key>s</arg_key><arg_value>x</arg_value></tool_call>",
    "gpt-oss": "<|channel|>commentary to=functions.f <|constrain|>json<|message|>"
    '{"n": 1, "s": "x"}',
    "lfm2": "<|tool_call_start|>[f(n=1, s='x')]<|tool_call_end|>",
    "smollm2": '<tool_call>[{"name": "f", "arguments": {"n": 1, "s": "x"}}]</tool_call>',
}
MARKS = ["<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|tool_call>", "<tool_call|>", D]
MARKS += ['<|"|>', "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
MARKS += ["<|tool_call_start|>", "<|tool_call_end|>", "<|constrain|>", "<|message|>"]

STRING = {"type": "string"}
ANYTHING = {"type": ["integer", "boolean", "null", "array", "object"]}
SCHEMA = {"type": "object", "properties": {"n": ANYTHING, "s": {"type": "string"}}}
TOOLS = Toolset((Tool("f", SCHEMA, False), Tool("f2", SCHEMA, False)), False, True)

each_format = pytest.mark.parametrize("name", FORMATS)
both_spellings = pytest.mark.parametrize("special", [True, False], ids=["tokens", "spelled"])

strings = st.lists(
    st.sampled_from([*" \n\t\"'\\{}[](),:=<né🐢a1", "\r\n", "</", "\n</param", "True", "<|"]),
    max_size=8,
).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99),
    lambda inner: (
        st.lists(inner | strings, max_size=2)
        | st.dictionaries(st.sampled_from("ab"), inner | strings, max_size=2)
    ),
    max_leaves=4,
)
arguments = st.fixed_dictionaries({}, optional={"n": values, "s": strings})
call_lists = st.lists(
    st.tuples(st.sampled_from(["f", "f2"]), arguments.map(lambda a: dict(sorted(a.items())))),
    min_size=1,
    max_size=3,
)


@cache
def vocabulary(special, more=()):
    """The tiny tokenizer, perhaps with every format's marks as control tokens, and its grammars."""
    keys = tiny_vocabulary.metadata()
    keys["tokenizer.ggml.tokens"] += [*MARKS * special, *more]
    keys["tokenizer.ggml.token_type"] += [3] * (len(MARKS) * special + len(more))
    tokenizer = Tokenizer(keys)
    return tokenizer, Grammars(tokenizer, len(tokenizer))


def matcher(name, special, toolset, other=""):
    tokenizer, grammars = vocabulary(special)
    lark = Lark(tokenizer.markup)
    return grammars.compile(lark.source(answer_rule(lark, FORMATS[name], toolset, other)))


def allows(grammar, special, text):
    ids = vocabulary(special)[0].encode(text, special=True)
    copy = grammar.deep_copy()
    return copy.try_consume_tokens(ids) == len(ids) and copy.is_accepting()


def read(name, special, ids, toolset=TOOLS, stop=()):
    """The content and the calls, after checking that the streamed pieces add up to them."""
    tokenizer, _ = vocabulary(special)
    parser = CallParser(FORMATS[name], toolset, tokenizer.markup)
    stream = TextStream(tokenizer, stop, continuation=False, calls=parser)
    pieces, deltas = [], []
    for id in ids:
        pieces.append(stream.push(id))
        deltas += parser.take_deltas()
    pieces.append(stream.flush())
    assert "".join(piece.whole for piece in pieces) == tokenizer.decode(ids, special=True)
    for index, call in enumerate(parser.calls):
        first, *rest = own = [delta for delta in deltas if delta.index == index]
        assert (first.id, first.name) == (call.id, call.name)
        assert not any(delta.id or delta.name for delta in rest)
        assert "".join(delta.arguments for delta in own) == call.arguments_json
    calls = [(call.name, call.arguments) for call in parser.calls]
    return "".join(piece.content for piece in pieces), calls


def read_text(name, special, text, **options):
    return read(name, special, vocabulary(special)[0].encode(text, special=True), **options)


@each_format
@both_spellings
def test_the_published_example(name, special):
    call = ("f", {"n": 1, "s": "x"})
    assert FORMATS[name].write([call]) == EXAMPLES[name]
    assert read_text(name, special, EXAMPLES[name]) == ("", [call])
    assert allows(matcher(name, special, TOOLS), special, EXAMPLES[name])


@each_format
@given(calls=call_lists, cuts=st.lists(st.integers(0, 400)))
def test_any_split_gives_the_same_calls_with_their_whitespace(name, calls, cuts):
    format = FORMATS[name]
    calls, content = calls if format.between else calls[:1], format.trigger and "A <tool\n b"
    text = (content and content + "\n\n") + format.write(calls)
    parser = CallParser(format, TOOLS, {})
    edges = [0, *sorted(cut % len(text) for cut in cuts), len(text)]
    shown = [parser.push(text[start:end])[0] for start, end in pairwise(edges)]
    assert "".join(shown) == content
    assert [(call.name, call.arguments) for call in parser.calls] == calls
    for special in (True, False):
        assert read_text(name, special, text) == (content, calls)
    assert allows(matcher(name, True, TOOLS), True, text)


@each_format
@both_spellings
def test_every_path_through_the_grammar_parses_to_valid_calls(name, special):
    tree = {
        "type": "object",
        "properties": {"kids": {"type": "array", "items": {"$ref": "#/$defs/t"}}},
    }
    listed = {
        "text": {"type": "string"},
        "mode": {"anyOf": [{"enum": ["r", "r w", "1"]}, {"type": "null"}]},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "flag": {"type": "boolean"},
        "tree": {"$ref": "#/$defs/t"},
    }
    closed = {"additionalProperties": False}
    schema = {
        "properties": listed,
        "required": ["text", "count"],
        "$defs": {"t": tree | closed},
    } | closed
    toolset = Toolset((Tool("f", schema, True), Tool("f2", closed, True)), True, True)
    tokenizer, start = vocabulary(special)[0], matcher(name, special, toolset)
    # A random walk would stay in a raw string for ever, so it often follows the example instead.
    guide = tokenizer.encode(EXAMPLES[name], special=True) + tokenizer.encode('"')
    closers = tokenizer.encode_piece("]})")
    rng, seen = random.Random(0), set()
    for walk in range(50):
        if walk >= 4 and len(seen) > 2:  # an optional argument too
            break
        grammar, ids, script = start.deep_copy(), [], []
        while not (grammar.is_accepting() and (grammar.is_stopped() or rng.random() < 0.7)):
            bits = np.unpackbits(
                np.frombuffer(grammar.compute_bitmask(), np.uint8), bitorder="little"
            )
            allowed = [id for id in np.flatnonzero(bits).tolist() if id not in tokenizer.end_tokens]
            if len(allowed) > 100 and not script and rng.random() < 0.3:
                script = guide[rng.randrange(len(guide)) :]
            if not (script and script[0] in allowed):
                closing = [id for id in closers if id in allowed and rng.random() < 0.4]
                script = closing[:1] or [rng.choice(allowed)]
            ids.append(script.pop(0))
            assert grammar.consume_token(ids[-1])
            assert len(ids) < 20_000
        content, calls = read(name, special, ids, toolset)
        assert (content, bool(calls)) == ("", True)
        for tool, values in calls:
            jsonschema.validate(values, schema if tool == "f" else closed)
            seen |= values.keys()
    assert len(seen) > 2


@each_format
@both_spellings
def test_the_grammar_follows_the_toolset(name, special):
    def allowed(calls, before="", **changes):
        toolset = Toolset(**vars(TOOLS) | changes)
        text = before + (FORMATS[name].write(calls) if calls else "")
        return allows(matcher(name, special, toolset), special, text)

    one, marked = [("f2", {"s": " a\n"})], bool(FORMATS[name].trigger)
    assert allowed([], "Only <text>.\n")
    assert allowed(one, required=True)
    assert not allowed([], "Only text.", required=True)
    assert not allowed(one, "First, ", required=True)
    assert not allowed([("f", {"n": "text"})])
    if marked:
        assert allowed(one, "First,\n")
        assert not allowed([("g", {})])
        assert not allowed(one, tools=())
    if FORMATS[name].between:
        assert allowed(one * 2)
        assert not allowed(one * 2, parallel=False)


@each_format
def test_a_strict_schema_is_enforced_or_refused_by_keyword(name):
    schema = {"properties": {"n": {"type": "array", "uniqueItems": True}}}
    with pytest.raises(OptionError, match=r"strict tool 'f'.*uniqueItems"):
        matcher(name, True, Toolset((Tool("f", schema, True),), True, True))
    lenient = matcher(name, True, Toolset((Tool("f", schema, False),), True, True))
    assert allows(lenient, True, FORMATS[name].write([("f", {"n": [1, 1]})]))
    assert not allows(lenient, True, FORMATS[name].write([("f", {"n": 1})]))
    unusable = {"properties": {"n": {"items": {"pattern": "(?=a)"}}}}
    anything = matcher(name, True, Toolset((Tool("f", unusable, False),), True, True))
    assert allows(anything, True, FORMATS[name].write([("f", {"n": ["a"]})]))


@each_format
def test_references_lead_to_the_root_and_may_loop(name):
    def allowed(schema, strict, value):
        toolset = Toolset((Tool("f", schema, strict),), True, True)
        return allows(
            matcher(name, True, toolset), True, FORMATS[name].write([("f", {"n": value})])
        )

    nested = {"type": "object", "properties": {"n": {"type": "array", "items": {"$ref": "#"}}}}
    assert allowed(nested, True, [{"n": []}])
    assert not allowed(nested, True, [[]])
    looping = {"anyOf": [{"type": "integer"}, *[{"$ref": "#/properties/n"}] * 9]}
    assert allowed({"properties": {"n": looping}}, False, 1)


def test_a_mark_spelled_in_ordinary_tokens_is_text_where_it_is_a_token():
    ids = vocabulary(True)[0].encode_piece(EXAMPLES["hermes"])
    assert read("hermes", True, ids) == (EXAMPLES["hermes"], [])


def test_json_that_names_no_tool_is_llamas_text():
    for text in ('{"name": "Ada", "parameters": {}}', '{"name": "f', "See " + EXAMPLES["llama3"]):
        assert read_text("llama3", True, text) == (text, [])
        assert allows(matcher("llama3", True, TOOLS), True, text)


def test_a_call_within_thinking_is_thinking():
    text = f"<think>{EXAMPLES['hermes']}</think>\n\nSo:\n{EXAMPLES['hermes']}"
    assert read_text("hermes", True, text) == ("So:", [("f", {"n": 1, "s": "x"})])


@pytest.mark.parametrize(
    ("ending", "content", "calls"),
    [("<|channel|>final<|message|>B\n", "B\n", []), (EXAMPLES["gpt-oss"], "", ["f"])],
)
@pytest.mark.parametrize("thought", ["", "A <|end|>"])
def test_harmonys_channels(thought, ending, content, calls):
    tokenizer, _ = vocabulary(True, ("<|channel|>", "<|end|>", "<|start|>"))
    encode = partial(tokenizer.encode, special=True)
    ids = encode("<|channel|>analysis<|message|>") + tokenizer.encode(thought)
    ids = (ids + encode("<|end|><|start|>assistant") if thought else []) + encode(ending)
    parser = CallParser(FORMATS["gpt-oss"], TOOLS, tokenizer.markup)
    prompt = encode("<|end|><|start|>assistant")
    stream = TextStream(tokenizer, continuation=False, prompt=prompt, calls=parser)
    text = Text.join([*map(stream.push, ids), stream.flush()])
    assert text == (tokenizer.decode(ids, special=True), thought, content)
    assert [call.name for call in parser.calls] == calls


def test_stop_strings_leave_calls_alone():
    found = read_text("hermes", True, "a x" + EXAMPLES["hermes"], stop=["name", "x<"])
    assert found == ("a x", [("f", {"n": 1, "s": "x"})])


@each_format
def test_a_call_that_is_cut_off_is_not_complete(name):
    text = EXAMPLES[name][: EXAMPLES[name].rindex("x", 0, -9 if "xml" in name else None) + 1]
    assert read_text(name, True, text) == ("", [])


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"type": ["string", "number"]}, "NaN", "NaN"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"a"', '"a"'),
    ],
)
def test_the_schema_types_an_untyped_value(schema, written, value):
    toolset = Toolset((Tool("f", {"properties": {"v": schema}}, False),), False, True)
    text = FORMATS["qwen-xml"].write([("f", {"v": written})])
    _, [(_, found)] = read_text("qwen-xml", True, text, toolset=toolset)
    assert json.dumps(found) == json.dumps({"v": value})
    assert allows(matcher("qwen-xml", True, toolset), True, text)


def held_to(name, schema, strict=False):
    """A function that says whether a call is allowed. If it is, it must be read back unchanged."""
    toolset = Toolset((Tool("f", schema, strict),), True, True)
    grammar = matcher(name, True, toolset)

    def allowed(**values):
        text = FORMATS[name].write([("f", values)])
        if not allows(grammar, True, text):
            return False
        _, [(_, found)] = read_text(name, True, text, toolset=toolset)
        assert json.dumps(found) == json.dumps(values)
        return True

    return allowed


def requiring(**listed):
    return {"type": "object", "properties": listed, "required": list(listed)}


@each_format
@pytest.mark.parametrize("strict", [False, True])
def test_one_of_restricts_and_types_a_value(name, strict):
    pets = {"cat": requiring(kind={"const": "cat"}), "dog": requiring(kind={"const": "dog"})}
    pet = {"oneOf": [{"$ref": f"#/$defs/{kind}"} for kind in pets]}
    pet["discriminator"] = {"propertyName": "kind"}  # as pydantic writes a tagged union
    schema = requiring(pet=pet, size={"oneOf": [{"const": "1"}, {"const": "true"}]})
    allowed = held_to(name, schema | {"$defs": pets}, strict)
    assert allowed(pet={"kind": "cat"}, size="1") and allowed(pet={"kind": "dog"}, size="true")
    assert not allowed(pet={"kind": "cow"}, size="1")
    assert not allowed(pet={"kind": "cat"}, size="2")


@each_format
def test_a_strict_one_of_must_be_disjoint(name):
    schema = requiring(n={"oneOf": [{"type": "integer"}, {"type": "number"}]})
    with pytest.raises(OptionError, match="oneOf"):
        held_to(name, schema, strict=True)


@each_format
@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_the_parameters_may_be_a_union(name, keyword):
    allowed = held_to(name, {keyword: [requiring(n={"type": "integer"}), requiring(s=STRING)]})
    assert allowed(n=1) and allowed(s="1") and not allowed()


@each_format
def test_a_reference_is_a_json_pointer_in_a_url(name):
    schema = requiring(n={"$ref": "#/$defs/a%20b/anyOf/0"}, s={"$ref": "#/$defs/a%20b/anyOf/1"})
    allowed = held_to(name, schema | {"$defs": {"a b": {"anyOf": [{"type": "integer"}, STRING]}}})
    assert allowed(n=1, s="1") and not allowed(n="x", s="1")


@each_format
def test_a_pattern_with_look_around_frees_only_its_own_string(name):
    address = STRING | {"pattern": r"^(?!\.)\S+@\S+$"}  # as zod's addresses begin
    allowed = held_to(
        name, requiring(n={"type": "integer"}, to={"type": "array", "items": address})
    )
    assert allowed(n=1, to=["a@b"]) and not allowed(to=["a@b"]) and not allowed(n=1, to=[1])


@each_format
def test_the_keys_of_a_map_may_be_paths(name):
    allowed = held_to(name, requiring(files={"type": "object", "additionalProperties": STRING}))
    assert allowed(files={"@app/read me.md": "1"})
