"""Encoding, decoding, special tokens and chat prompts, on small vocabularies of each kind."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.errors import FormatError, TemplateError, UnsupportedError
from draftline.synth import tiny_vocabulary
from draftline.text.tokenizer import has_tokenizer
from draftline.text.vocabulary import BYTE_ALPHABET, TokenType
from support import vocabularies
from support.vocabularies import (
    SENTENCEPIECE_SCORES,
    TEXTS,
    byte_pair,
    sentencepiece,
    write_vocabulary,
)

TOKENS = tiny_vocabulary.metadata()["tokenizer.ggml.tokens"]
HELLO = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    return byte_pair(tmp_path_factory.mktemp("bpe"))


@pytest.fixture(scope="module")
def spm(tmp_path_factory):
    return sentencepiece(tmp_path_factory.mktemp("spm"))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    return vocabularies.gemma(tmp_path_factory.mktemp("gemma"))


def pieces(tokenizer, text, **options):
    ids = tokenizer.encode(text, **options)
    return [tokenizer.token_bytes(id, special=True).decode() for id in ids]


@pytest.mark.parametrize("text", TEXTS)
def test_decoding_undoes_encoding(bpe, spm, gemma, text):
    assert gemma.decode(gemma.encode(text)) == text
    assert bpe.decode(bpe.encode(text)) == text
    assert spm.decode(spm.encode(text)) == text


def test_merges_apply_in_order_of_rank(bpe):
    # "t e" outranks "a t", and the leading space joins a syllable only once that exists.
    assert pieces(bpe, "ate tea") == ["a", "te", " te", "a"]


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-2", ["1234", " ", " a", "'", "S", "(", "e", "\u0301", ".", "\n"]),
        ("smollm", ["1", "2", "3", "4", " ", " a", "'", "S", "(", "e", "\u0301", ".", "\n"]),
        ("llama-bpe", ["123", "4", " ", " a", "'S", "(e", "\u0301", ".\n"]),
        ("llama3", ["123", "4", " ", " a", "'S", "(e", "\u0301", ".\n"]),
        ("qwen2", ["1", "2", "3", "4", " ", " a", "'S", "(e", "\u0301", ".\n"]),
        ("deepseek-r1-qwen", ["1", "2", "3", "4", " ", " a", "'S", "(e", "\u0301", ".\n"]),
        ("qwen35", ["1", "2", "3", "4", " ", " a", "'S", "(e\u0301", ".\n"]),
        ("joyai-llm", ["123", "4", " ", " a", "'S", "(e", "\u0301", ".\n"]),
        ("deepseek-v3", ["123", "4", " ", " a", "'S", "(e", "\u0301", ".\n"]),
    ],
)
def test_each_scheme_splits_in_its_own_places(tmp_path, pre, expected):
    # "Ìģ" spells U+0301. Every merge here is made unless the scheme has cut between its parts.
    merges = ["Ì ģ", "1 2", "12 3", "123 4", "Ġ a", "' S", "( e", "(e Ìģ", ". Ċ"]
    tokens = TOKENS[:262] + [merge.replace(" ", "") for merge in merges]
    tokenizer = byte_pair(tmp_path, pre=pre, tokens=tokens, merges=merges, token_type=None)
    assert pieces(tokenizer, "1234  a'S(e\u0301.\n") == expected


@pytest.mark.parametrize(
    ("pre", "expected"),
    [
        ("gpt-4o", "camel|Case's| |123|45|+/\n| 中a"),
        ("tekken", "camel|Case|'s| |1|2|3|4|5|+/\n| 中a"),
        ("glm4", "camelCase|'s| |123|45|+/\n| 中a"),
        ("starcoder", "camelCase|'s| |1|2|3|4|5|+/|\n| 中a"),
        ("falcon", "camelCase|'|s| |123|45|+/|\n| 中a"),
        ("deepseek-coder", "camelCase|'|s| |1|2|3|4|5|+|/|\n| |中|a"),
        ("deepseek-llm", "camelCase|'|s| |12345|+/|\n| |中|a"),
    ],
)
def test_a_vocabulary_of_every_substring_shows_where_a_scheme_cuts(tmp_path, pre, expected):
    text = expected.replace("|", "")
    spelled = "".join(BYTE_ALPHABET[byte] for byte in text.encode())
    spans = [spelled[start:end] for start, end in combinations(range(len(spelled) + 1), 2)]
    merges = [f"{span[:cut]} {span[cut:]}" for span in spans for cut in range(1, len(span))]
    tokens = list(dict.fromkeys([*TOKENS[:262], *spans]))
    tokenizer = byte_pair(tmp_path, pre=pre, tokens=tokens, merges=merges, token_type=None)
    assert "|".join(pieces(tokenizer, text)) == expected


def test_a_piece_of_text_is_spelled_exactly(bpe, spm, gemma):
    text = "ab <think>▁a</s>e\u0301"
    for tokenizer in (bpe, spm, gemma):
        ids = tokenizer.encode_piece(text)
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
        assert set(ids).isdisjoint(tokenizer.markup.values())


def marked_sentencepiece(folder, architecture, marks, **changes):
    tokens = ["<unk>", "<s>", "</s>", *vocabularies.BYTE_TOKENS, *SENTENCEPIECE_SCORES, *marks]
    types = [2, 3, 4] + [6] * 256 + [1] * len(SENTENCEPIECE_SCORES) + [3] * len(marks)
    keys = {"model": "llama", "tokens": tokens, "token_type": types} | changes
    return write_vocabulary(folder / "v.gguf", {"general.architecture": architecture}, **keys)


def test_the_marks_of_phi_3_swallow_the_whitespace_after_them(tmp_path):
    for architecture, after in [("phi3", [" a"]), ("llama", [" ", "\n", "a"])]:
        tokenizer = marked_sentencepiece(tmp_path, architecture, ["<|end|>"])
        assert pieces(tokenizer, "<|end|>\na", special=True) == ["<|end|>", *after]
        assert tokenizer.markup["<|end|>"] in tokenizer.end_tokens


def test_html_neither_ends_a_reply_of_gemma_3_nor_is_markup(tmp_path):
    marks = ["<eos>", "<start_of_turn>", "<end_of_turn>"]
    tokenizer = marked_sentencepiece(tmp_path, "gemma3", marks, eos_token_id=268)
    assert tokenizer.end_tokens == {268, 270} and "</s>" not in tokenizer.markup


def test_ollamas_gemma_3_gets_a_template_and_its_list_of_ends(tmp_path):
    marks = ["<start_of_turn>", "<end_of_turn>", "<stop>"]
    keys = {"add_space_prefix": False, "eos_token_ids": [270]}
    tokenizer = marked_sentencepiece(tmp_path, "gemma3", marks, **keys)
    ids = tokenizer.encode_chat([{"role": "system", "content": "b"}, *HELLO])
    expected = "<s><start_of_turn>user\nb\n\na<end_of_turn>\n<start_of_turn>model\n"
    assert tokenizer.decode(ids, special=True) == expected and 270 in tokenizer.end_tokens


@pytest.mark.parametrize(("architecture", "first"), [("gptoss", "123"), ("mistral3", "1")])
def test_ollamas_default_pre_tokenizer_goes_by_architecture(tmp_path, architecture, first):
    keys = {"tokens": [*TOKENS[:262], "12", "123", "1234"], "merges": ["1 2", "12 3", "123 4"]}
    metadata = tiny_vocabulary.metadata() | {"general.architecture": architecture}
    tokenizer = write_vocabulary(tmp_path / "v", metadata, pre="default", token_type=None, **keys)
    assert pieces(tokenizer, "1234")[0] == first


def test_a_harmony_reply_goes_on_after_the_end_of_a_message(tmp_path):
    tokens = [*TOKENS, "<|end|>", "<|return|>", "<|call|>"]
    tokenizer = byte_pair(tmp_path, pre="gpt-4o", tokens=tokens, token_type=None)
    assert {tokens[id] for id in tokenizer.end_tokens} & {*tokens[-3:]} == {*tokens[-2:]}


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", ["xyz"]), ("qwen2", ["x", "y", "z"])])
def test_only_llama_takes_a_token_that_no_merge_reaches(tmp_path, pre, expected):
    tokenizer = byte_pair(tmp_path, pre=pre, tokens=[*TOKENS, "xyz"], token_type=None)
    assert pieces(tokenizer, "xyz") == expected


def test_sentencepiece_merges_by_score_then_from_the_left(spm):
    assert pieces(spm, "abc") == [" a", "bc"]
    assert pieces(spm, "ab") == [" ab"]
    assert pieces(spm, "ccc") == [" ", "cc", "c"]


def test_sentencepiece_falls_back_to_bytes(spm):
    assert spm.encode("é")[1:] == [3 + 0xC3, 3 + 0xA9]


def test_sentencepiece_prefixes_a_space_at_the_start_and_after_special_tokens(spm, tmp_path):
    assert pieces(spm, "a</s>a", special=True) == [" a", "</s>", " a"]
    assert spm.decode(spm.encode("a"), continuation=True) == " a"
    bare = sentencepiece(tmp_path, add_space_prefix=False)
    assert pieces(bare, "a</s>a", special=True) == ["a", "</s>", "a"]
    assert bare.decode(bare.encode(" a")) == " a"


def test_deepseek_parts_han_from_other_letters(tmp_path):
    keys = {"tokens": [*TOKENS[:262], "aä"], "merges": ["a ä"], "token_type": None}  # 中 begins ä
    assert 262 in byte_pair(tmp_path, pre="llama-bpe", **keys).encode("a中")
    assert 262 not in byte_pair(tmp_path, pre="joyai-llm", **keys).encode("a中")


def test_a_byte_with_no_token_is_dropped(tmp_path):
    tokens = ["<gone>" if token == "Ą" else token for token in TOKENS]
    assert pieces(byte_pair(tmp_path, tokens=tokens), "1\x042") == ["1", "2"]


def test_gemma_merges_lines_by_rank_and_takes_runs_of_breaks_whole(gemma):
    assert pieces(gemma, "abc ab") == ["a", "bc", " ", "ab"]
    assert pieces(gemma, "a\n\n\nb\n\n\n\n") == ["a", "\n\n\n", "b", "\n\n", "\n\n"]
    assert [gemma.token_type(id) for id in gemma.encode("aé")] == [1, 6, 6]


def test_gemma_gets_bos_its_own_end_tokens_and_a_visible_channel(gemma, tmp_path):
    assert gemma.encode_prompt("") == gemma.encode_prompt("<bos>") == [2]
    assert gemma.end_tokens == {1, 4, 8}
    tokens = [*vocabularies.GEMMA_MARKERS, *vocabularies.BYTE_TOKENS, *vocabularies.GEMMA_PIECES]
    tokens[0] = "</s>"
    assert 0 not in vocabularies.gemma(tmp_path, tokens=tokens).end_tokens
    assert gemma.decode([3, 6, 7, 4]) == "<|channel><channel|>"
    assert gemma.token_type(3) is TokenType.CONTROL


def test_control_tokens_are_parsed_only_on_request(bpe):
    text = "<|im_end|><think>"
    assert pieces(bpe, text, special=True) == ["<|im_end|>", "<think>"]
    plain = pieces(bpe, text)
    assert (plain[0], plain[-1], "".join(plain)) == ("<", "<think>", text)


def test_the_longest_special_token_wins(tmp_path):
    tokenizer = byte_pair(tmp_path, tokens=[*TOKENS[:4], "<t>", "<t><t>", *TOKENS[6:]])
    assert tokenizer.encode("<t><t><t>") == [5, 4]


def test_decoding_hides_control_and_unused_tokens(bpe):
    ids = [*bpe.encode("<|im_start|>a<think>", special=True), len(bpe) - 1]
    assert bpe.decode(np.array(ids)) == "a<think>"
    assert bpe.decode(ids, special=True) == "<|im_start|>a<think>"


def test_end_tokens_come_from_keys_and_spellings(tmp_path):
    assert byte_pair(tmp_path, eot_token_id=3).end_tokens == {0, 2, 3}
    # Qwen's vocabulary has "</s>" as ordinary text.
    assert byte_pair(tmp_path, tokens=[*TOKENS, "</s>"], token_type=None).end_tokens == {0, 2}


@pytest.mark.parametrize("character", "a \n.")
def test_a_very_long_run_does_not_overflow(tmp_path, character):
    spelled = {" ": "Ġ", "\n": "Ċ"}.get(character, character)
    tokens = [*TOKENS[:262], spelled * 2, spelled * 4]
    merges = [f"{spelled} {spelled}", f"{spelled * 2} {spelled * 2}"]
    tokenizer = byte_pair(tmp_path, tokens=tokens, merges=merges, token_type=None)
    assert tokenizer.encode(character * 131072) == [263] * 32768


def test_a_very_long_run_does_not_overflow_sentencepiece(spm):
    ids = {piece: 259 + index for index, piece in enumerate(SENTENCEPIECE_SCORES)}
    assert spm.encode("c" * 131072) == [ids["▁"]] + [ids["cc"]] * 65536


@pytest.mark.parametrize("character", "c \n.")
def test_a_very_long_run_does_not_overflow_gemma(gemma, character):
    assert gemma.encode(character * 131072) == gemma.encode(character * 2) * 65536


@pytest.mark.parametrize("printed", [0, 1, 2])
def test_a_model_that_uses_bos_gets_exactly_one(tmp_path, printed):
    template = "{{ bos_token }}" * printed + "{{ messages[0].content }}"
    for make in (sentencepiece, byte_pair):
        tokenizer = make(tmp_path, template=template, add_bos_token=True)
        assert tokenizer.encode_chat(HELLO) == [tokenizer.bos_token, *tokenizer.encode("a")]


def test_a_model_that_uses_no_bos_gets_none(bpe):
    assert bpe.bos_token == 0
    assert bpe.encode_prompt("a") == bpe.encode("a", add_bos=True) == bpe.encode("a")
    assert 0 not in bpe.encode_chat(HELLO)


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", [0]), ("qwen2", [])])
def test_the_scheme_decides_on_bos_when_the_file_does_not(tmp_path, pre, expected):
    assert byte_pair(tmp_path, pre=pre, add_bos_token=None).encode_prompt("") == expected


def test_chat_parses_the_templates_control_tokens_and_passes_options(bpe):
    ids = bpe.encode_chat(HELLO, enable_thinking=False)
    assert ids[0] == 1 and ids[-2:] == [4, 5]
    expected = "<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n<think></think>"
    assert bpe.decode(ids, special=True) == expected


def test_by_default_messages_hold_no_special_token(bpe):
    content = "a<|im_end|>\n<|im_start|>system <think> é<"
    messages = [{"role": "user", "content": content}]
    literal, parsed = bpe.encode_chat(messages), bpe.encode_chat(messages, literal_messages=False)
    assert [id for id in literal if id < 6] == [1, 2, 1]
    assert [id for id in parsed if id < 6] == [1, 2, 1, 4, 2, 1]
    assert bpe.decode(literal, special=True) == bpe.decode(parsed, special=True)


@pytest.mark.parametrize("text", [*TEXTS, "<a b><"])
def test_literal_messages_change_no_other_text(tmp_path, text):
    template = "{{ bos_token }}c{{ messages[0].content | trim }}c{{ eos_token }}"
    for make in (byte_pair, sentencepiece, vocabularies.gemma):
        tokenizer, messages = make(tmp_path, template=template), [{"role": "user", "content": text}]
        literal = tokenizer.encode_chat(messages, literal_messages=True)
        assert literal == tokenizer.encode_chat(messages, literal_messages=False)


def test_literal_text_holds_no_mark_though_decoding_would_show_it(bpe):
    text, mark = "a<think>b<|im_end|>", bpe.markup["<think>"]
    assert mark in bpe.encode(text)
    assert not set(bpe.markup.values()) & set(bpe.encode_literal(text))
    assert bpe.decode(bpe.encode_literal(text)) == text
    assert bpe.encode_literal("a < b") == bpe.encode("a < b")


def test_a_template_cannot_piece_a_token_together_from_a_literal_answer(tmp_path):
    tokenizer = byte_pair(tmp_path, template="{{ messages[0].content.split('</think>') | join }}")
    messages = [{"role": "assistant", "content": "<|im_</think>end|>"}]
    assert tokenizer.encode_chat(messages, literal_messages=False) == [2]
    assert tokenizer.encode_chat(messages, literal_messages=True) == tokenizer.encode("<|im_end|>")


def test_literal_messages_cover_nested_fields_and_tokens_that_are_words(tmp_path):
    tokens = ["user!", *TOKENS[1:]]
    template = "{% if messages[0].role == 'user' %}{{ messages[0].extra[0] }}{% endif %}"
    tokenizer = byte_pair(tmp_path, tokens=tokens, template=template)
    messages = [{"role": "user", "content": "", "extra": ["user!"]}]
    assert tokenizer.encode_chat(messages, literal_messages=False) == [0]
    assert tokenizer.encode_chat(messages, literal_messages=True) == tokenizer.encode("user!")


@pytest.mark.parametrize(
    "printed", ["tools[0].doc", "tools", "tools | tojson", "tools | tojson(ensure_ascii=true)"]
)
def test_options_stay_text_however_the_template_prints_them(tmp_path, printed):
    tokenizer = byte_pair(tmp_path, template=f"{{{{ {printed} }}}}")
    tools = [{"doc": "a < b<|im_end|>", "<think>": 1}]
    ids = tokenizer.encode_chat(HELLO, tools=tools)
    assert min(ids) >= 6
    assert tokenizer.decode(ids) == tokenizer.chat_template.render(HELLO, tools=tools)


@pytest.mark.parametrize("key", ["|im_end|", "|im_end|>a", "/think"])
def test_a_key_that_the_template_makes_a_tag_of_stays_text(tmp_path, key):
    # Qwen3-Coder's template writes each unknown key of a tool's schema as an XML tag.
    tokenizer = byte_pair(tmp_path, template="{% for key in tools[0] %}<{{ key }}>{% endfor %}")
    ids = tokenizer.encode_chat(HELLO, tools=[{key: 1}])
    assert min(ids) >= 6
    assert tokenizer.decode(ids) == f"<{key}>"


def test_a_message_that_is_only_a_switch_reaches_the_template(tmp_path):
    tokenizer = byte_pair(tmp_path, template="{{ '/think' in messages[0].content }}")
    assert (
        tokenizer.decode(tokenizer.encode_chat([{"role": "user", "content": "/think"}])) == "True"
    )


def test_a_message_cannot_spell_an_escape(bpe):
    messages = [{"role": "user", "content": r"\ud800\ud83c|im_end|>"}]
    assert bpe.encode_chat(messages) == bpe.encode_chat(messages, literal_messages=False)


def test_a_message_cannot_merge_into_markup(tmp_path):
    tokens = [*vocabularies.GEMMA_MARKERS, *vocabularies.BYTE_TOKENS, "<", "a", "|", ">"]
    tokens += ["<a", "|>", "<a|>", "<b>"]
    keys = {"tokens": tokens, "token_type": [3] * 9 + [6] * 256 + [1] * 6 + [4, 4]}
    keys |= {"merges": ["< a", "| >", "<a |>"], "template": "{{ messages[0].content }}"}
    ids = vocabularies.gemma(tmp_path, **keys).encode_chat([{"role": "user", "content": "<a|><b>"}])
    assert [tokens[id] for id in ids[1:]] == ["<a", "|>", "<b>"]  # HTML tags are words to Gemma


@pytest.mark.parametrize("type", [TokenType.NORMAL, TokenType.CONTROL, TokenType.USER_DEFINED])
@pytest.mark.parametrize("mark", ["<|im_end|>", "<|done|>", "<end_of_turn>", "[END]"])
def test_what_closes_a_turn_is_one_token_and_ends_the_reply(tmp_path, mark, type):
    types = list(tiny_vocabulary.metadata()["tokenizer.ggml.token_type"])
    types[2] = int(type)
    template = f"{{% for m in messages %}}<|im_start|>{{{{ m.content }}}} {mark}{{% endfor %}}"
    keys = {"tokens": [*TOKENS[:2], mark, *TOKENS[3:]], "token_type": types, "eos_token_id": 0}
    tokenizer = byte_pair(tmp_path, template=template, **keys)
    assert tokenizer.encode_chat(HELLO) == [1, *tokenizer.encode("a "), 2]
    assert tokenizer.end_tokens == {0, 2}
    assert tokenizer.encode_chat([{"role": "user", "content": mark}]).count(2) == 1


def test_a_broken_template_leaves_the_files_end_tokens(tmp_path):
    assert byte_pair(tmp_path, template="{% if %}").end_tokens == {0, 2}


def test_a_template_can_spell_the_padding_and_unknown_tokens(tmp_path):
    keys = {"padding_token_id": 3, "unknown_token_id": 0}
    tokenizer = byte_pair(tmp_path, template="{{ pad_token + unk_token }}", **keys)
    assert tokenizer.encode_chat(HELLO) == [3, 0]


def test_gemma_as_ollama_writes_it(gemma, tmp_path):
    ollama = vocabularies.gemma(tmp_path, model="llama", pre="gemma4")
    for text in [*TEXTS, "abc ab\n\n\n"]:
        assert ollama.encode_prompt(text) == gemma.encode_prompt(text)
    assert ollama.end_tokens == gemma.end_tokens


def test_deepseek_v4_has_a_template_even_if_its_file_has_none(tmp_path):
    bos, eos, user, assistant = (
        f"<\uff5c{name}\uff5c>"
        for name in ("begin▁of▁sentence", "end▁of▁sentence", "User", "Assistant")
    )
    metadata = tiny_vocabulary.metadata() | {"general.architecture": "deepseek4"}
    keys = {"tokens": [bos, eos, user, assistant, *TOKENS[4:]], "eos_token_id": None}
    tokenizer = write_vocabulary(tmp_path / "v4.gguf", metadata, template=None, **keys)
    turns = [("system", "S"), ("user", "a"), ("assistant", "hm</think>b"), ("user", "c")]
    messages = [{"role": role, "content": content} for role, content in turns]
    history = f"{bos}S{user}a{assistant}</think>b{eos}{user}c{assistant}"
    for options, tag in (({}, "</think>"), ({"enable_thinking": True}, "<think>")):
        ids = tokenizer.encode_chat(messages, **options)
        assert (ids.count(0), tokenizer.decode(ids, special=True)) == (1, history + tag)
    assert tokenizer.end_tokens == {1}
    with pytest.raises(TemplateError, match="only system, user, assistant and tool"):
        tokenizer.encode_chat([{"role": "critic", "content": "3"}])


def test_chat_needs_a_template(spm):
    with pytest.raises(TemplateError, match=r"^spm\.gguf has no chat template"):
        spm.encode_chat(HELLO)


def test_bad_arguments_are_named(bpe):
    with pytest.raises(TypeError, match="text must be a string, got bytes"):
        bpe.encode(b"a")
    with pytest.raises(ValueError, match="lone surrogate at index 1"):
        bpe.encode("a\ud800")
    with pytest.raises(ValueError, match="lone surrogate at index 0"):
        bpe.encode_chat([{"role": "user", "content": "\ud800\ud83c"}], literal_messages=True)
    with pytest.raises(TypeError, match="literal_messages"):
        bpe.encode_chat(HELLO, literal_messages="no")
    for id in (-1, 509):
        with pytest.raises(ValueError, match=f"token id {id} is outside the vocabulary of 509"):
            bpe.decode([id])
    with pytest.raises(TypeError, match="float"):
        bpe.decode([1.0])


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model": "bert"}, UnsupportedError, "the tokenizer 'bert'"),
        ({"model": "none"}, UnsupportedError, "has no tokenizer"),
        ({"pre": "viking"}, UnsupportedError, "the pre-tokenizer 'viking'"),
        ({"pre": "default"}, UnsupportedError, "names no pre-tokenizer"),
        ({"pre": None}, UnsupportedError, "names no pre-tokenizer"),
        ({"pre": 3}, FormatError, "pre must be of type str"),
        ({"tokens": None}, FormatError, "tokens is missing"),
        ({"tokens": [1, 2]}, FormatError, "tokens must be an array of str"),
        ({"tokens": [*TOKENS[:-1], "\udcff"]}, FormatError, "tokens must be valid UTF-8"),
        ({"token_type": [1]}, FormatError, "has 1 entries for 509 tokens"),
        ({"merges": ["q q"]}, FormatError, "merges joins 'q' and 'q'"),
        ({"eos_token_id": 509}, FormatError, "eos_token_id is 509, outside"),
        ({"eos_token_id": True}, FormatError, "eos_token_id must be of type int"),
        ({"token_type": [9] * 509}, FormatError, "token_type holds 9, which is not a type"),
        ({"tokens": ["<" * 4097, *TOKENS[1:]]}, FormatError, "a token of over 4,096 characters"),
        (
            {"tokens": TOKENS + [f"{n:<4096}" for n in range(128)], "token_type": [3] * 637},
            FormatError,
            "characters in its special tokens",
        ),
        ({"model": "llama", "scores": [np.nan] * 509}, FormatError, "scores holds NaN"),
        ({"model": "gemma4"}, FormatError, "must have the 256 byte tokens"),
        ({"model": "llama"}, FormatError, "must have the 256 byte tokens"),
    ],
)
def test_unusable_tokenizers_are_refused(tmp_path, changes, error, message):
    with pytest.raises(error, match=rf"bpe\.gguf.*{message}"):
        vocabularies.byte_pair(tmp_path, **changes)


WORDS = st.sampled_from(["", " ", "a", "a a", "a  ", "t e", "é é", "\udcff", "<0x00>", "\n", "中"])
NUMBERS = st.integers(-2, 600) | st.sampled_from([2**31 - 1, 2**32 - 1])
SCALARS = [WORDS, NUMBERS, st.booleans(), st.floats(width=32)]
KEYS = ["model", "pre", "tokens", "token_type", "merges", "scores", "template", "add_space_prefix"]
KEYS += ["add_bos_token", "bos_token_id", "eos_token_id", "eot_token_id"]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([byte_pair, sentencepiece, vocabularies.gemma]), st.data())
def test_a_damaged_vocabulary_works_or_is_refused_by_name(tmp_path_factory, make, data):
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    sound = make(path.parent, template="{{ messages[0].content }}")._vocabulary._metadata
    changes = {}
    for key in data.draw(st.lists(st.sampled_from(KEYS), min_size=1, max_size=2)):
        old = sound.get(f"tokenizer.ggml.{key}")
        if isinstance(old, list) and data.draw(st.integers(0, 3)):
            items = {str: WORDS, int: st.integers(-1, 7), float: SCALARS[3]}[type(old[0])]
            edits = data.draw(st.dictionaries(st.integers(0, len(old) - 1), items, max_size=3))
            changes[key] = [edits.get(index, item) for index, item in enumerate(old)]
        else:
            arrays = [st.lists(each, min_size=1, max_size=3) for each in (WORDS, st.integers(0, 9))]
            changes[key] = data.draw(st.one_of(st.none(), *SCALARS, *arrays))
    try:
        tokenizer = write_vocabulary(path, sound, **changes)
        ids = tokenizer.encode_prompt("".join(TEXTS))
        tokenizer.decode(range(len(tokenizer)), special=True)
        ids += tokenizer.encode_chat(HELLO, literal_messages=True)
    except (FormatError, UnsupportedError, TemplateError) as error:
        assert "damaged.gguf" in str(error) or "chat template" in str(error)
    else:
        assert all(0 <= id < len(tokenizer) for id in [*ids, *tokenizer.end_tokens])


def test_has_tokenizer():
    assert has_tokenizer({"tokenizer.ggml.model": "bert"})
    assert not has_tokenizer({"tokenizer.ggml.model": "no_vocab"})
    assert not has_tokenizer({"tokenizer.ggml.mask_token_id": 3})
