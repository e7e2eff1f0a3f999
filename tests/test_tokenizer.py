import numpy as np
import pytest

from draftline.errors import FormatError, TemplateError, UnsupportedError
from draftline.files import tiny_vocabulary
from draftline.text.tokenizer import has_tokenizer
from support import vocabularies
from support.vocabularies import SENTENCEPIECE_SCORES, TEXTS, byte_pair, sentencepiece

TOKENS = tiny_vocabulary.metadata()["tokenizer.ggml.tokens"]
HELLO = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    return byte_pair(tmp_path_factory.mktemp("bpe"))


@pytest.fixture(scope="module")
def spm(tmp_path_factory):
    return sentencepiece(tmp_path_factory.mktemp("spm"))


def pieces(tokenizer, text, **options):
    ids = tokenizer.encode(text, **options)
    return [tokenizer.token_bytes(id, special=True).decode() for id in ids]


@pytest.mark.parametrize("text", TEXTS)
def test_decoding_undoes_encoding(bpe, spm, text):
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
    ],
)
def test_each_scheme_splits_in_its_own_places(tmp_path, pre, expected):
    # "Ìģ" spells U+0301. Every merge here is made unless the scheme has cut between its parts.
    merges = ["Ì ģ", "1 2", "12 3", "123 4", "Ġ a", "' S", "( e", "(e Ìģ", ". Ċ"]
    tokens = TOKENS[:262] + [merge.replace(" ", "") for merge in merges]
    tokenizer = byte_pair(tmp_path, pre=pre, tokens=tokens, merges=merges, token_type=None)
    assert pieces(tokenizer, "1234  a'S(e\u0301.\n") == expected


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
    assert byte_pair(tmp_path, tokens=[*TOKENS, "</s>"], token_type=None).end_tokens == {2}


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


def test_chat_needs_a_template(spm):
    with pytest.raises(TemplateError, match=r"spm\.gguf has no chat template"):
        spm.encode_chat(HELLO)


def test_bad_arguments_are_named(bpe):
    with pytest.raises(TypeError, match="text must be a string, got bytes"):
        bpe.encode(b"a")
    with pytest.raises(ValueError, match="lone surrogate at index 1"):
        bpe.encode("a\ud800")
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
        ({"pre": "falcon"}, UnsupportedError, "the pre-tokenizer 'falcon'"),
        ({"pre": 3}, FormatError, "pre must be of type str"),
        ({"tokens": None}, FormatError, "tokens is missing"),
        ({"tokens": [1, 2]}, FormatError, "tokens must be an array of str"),
        ({"tokens": [*TOKENS[:-1], "\udcff"]}, FormatError, "tokens must be valid UTF-8"),
        ({"token_type": [1]}, FormatError, "has 1 entries for 509 tokens"),
        ({"merges": ["q q"]}, FormatError, "merges joins 'q' and 'q'"),
        ({"eos_token_id": 509}, FormatError, "eos_token_id is 509, outside"),
        ({"model": "llama"}, FormatError, "must have the 256 byte tokens"),
    ],
)
def test_unusable_tokenizers_are_refused(tmp_path, changes, error, message):
    with pytest.raises(error, match=rf"bpe\.gguf.*{message}"):
        vocabularies.byte_pair(tmp_path, **changes)


def test_has_tokenizer():
    assert has_tokenizer({"tokenizer.ggml.model": "bert"})
    assert not has_tokenizer({"tokenizer.ggml.model": "no_vocab"})
    assert not has_tokenizer({"tokenizer.ggml.mask_token_id": 3})
