"""Streamed text: stop strings, characters that span tokens, and the split of thinking."""

import random

import pytest

from draftline import Tokenizer
from draftline.synth import tiny_vocabulary
from draftline.text.stream import TextStream
from support import models, vocabularies

TOKENS = "tokenizer.ggml.tokens"


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    return vocabularies.byte_pair(tmp_path_factory.mktemp("bpe"))


@pytest.fixture(scope="module")
def spm(tmp_path_factory):
    return vocabularies.sentencepiece(tmp_path_factory.mktemp("spm"))


def run(stream, tokens):
    """What each token releases, and then what the end does."""
    return [piece.whole for piece in (*map(stream.push, tokens), stream.flush())]


def test_a_stop_string_across_two_tokens_of_a_block_is_never_shown(bpe):
    tokens = bpe.encode("tonasehi" + "to" * 12)
    assert [bpe.decode([token]) for token in tokens[:3]] == ["to", "na", "se"]
    assert len(tokens) == 16
    stream = TextStream(bpe, ["as", "zz"])
    assert run(stream, tokens) == ["to", "n"] + [""] * 15
    assert stream.stop_string == "as"


def test_a_false_start_is_released_as_soon_as_it_fails(bpe):
    stream = TextStream(bpe, ["112"])
    assert run(stream, bpe.encode("11131")) == ["", "", "1", "113", "", "1"]
    assert not stream.stopped


def test_the_earliest_of_two_stop_strings_in_one_token_wins(bpe):
    assert run(TextStream(bpe, ["in", "th"]), bpe.encode("<think>")) == ["<", ""]


def test_characters_split_across_tokens_come_out_whole(bpe, spm):
    for tokenizer in (bpe, spm):
        tokens = tokenizer.encode("🐢거북이")
        assert len(tokens) >= 13
        pieces = run(TextStream(tokenizer, [], continuation=False), tokens)
        assert [piece for piece in pieces if piece] == list("🐢거북이")


def test_a_stop_string_may_be_made_of_split_characters(bpe):
    assert "".join(run(TextStream(bpe, ["북이"]), bpe.encode("🐢거북이!"))) == "🐢거"


def test_an_unfinished_character_is_flushed_as_a_replacement(bpe):
    assert run(TextStream(bpe, []), bpe.encode("🐢")[:2]) == ["", "", "\ufffd"]


def test_a_continuation_keeps_the_space_before_its_first_word(spm):
    tokens = [spm.bos_token, *spm.encode("ab a")]
    assert "".join(run(TextStream(spm, []), tokens)) == " ab a"
    assert "".join(run(TextStream(spm, [], continuation=False), tokens)) == "ab a"


@pytest.mark.parametrize("continuation", [False, True])
def test_pieces_join_to_the_decoded_text_for_any_tokens(bpe, spm, continuation):
    generator = random.Random(0)
    stopped = 0
    for tokenizer in [bpe, spm] * 300:
        choices = [1, *tokenizer.encode("eb cc é🐢")]
        tokens = generator.choices(choices, k=generator.randrange(20))
        stop = "".join(generator.choices("ebc \ufffd", k=generator.randint(1, 3)))
        text = tokenizer.decode(tokens, continuation=continuation)
        stream = TextStream(tokenizer, [stop], continuation=continuation)
        assert "".join(run(stream, tokens)) == text.partition(stop)[0]
        assert stream.stopped == (stop in text)
        stopped += stream.stopped
    assert 100 < stopped < 500


def parts(stream, tokens):
    """The whole text, the reasoning and the content."""
    return tuple(map("".join, zip(*map(stream.push, tokens), stream.flush(), strict=True)))


@pytest.fixture(scope="module")
def tokenizers(tiny, tmp_path_factory):
    """The tiny vocabulary, whose tokens 4 and 5 are Qwen's marks, Gemma's, or no marks at all."""
    folder, tokens = tmp_path_factory.mktemp("marks"), tiny_vocabulary.metadata()[TOKENS]
    marks = {"qwen": tokens[4:6], "gemma": ["<|channel>", "<channel|>"], "none": ["<a>", "<b>"]}
    return {
        name: Tokenizer(
            models.rewrite(tiny(), folder / name, {TOKENS: [*tokens[:4], *pair, *tokens[6:]]})
        )
        for name, pair in marks.items()
    }


@pytest.mark.parametrize(
    ("family", "prompt", "text", "expected"),
    [
        *(
            (family, *case)
            for family in ("qwen", "none")
            for case in [
                ("", "\n<think>\na < b</\n</think>\n\nso <think>", ("a < b</\n", "so <think>")),
                ("<think>\n", "hmm</think>yes", ("hmm", "yes")),
                ("", "<think>cut short</thi", ("cut short</thi", "")),
                ("", " <thin air</think>", ("", " <thin air</think>")),
                ("", "<thi", ("", "<thi")),
                ("</think>", "yes", ("", "yes")),
                ("<think><|im_start|>", "yes", ("", "yes")),
            ]
        ),
        ("gemma", "model\n", "<|channel>thought\nhmm<channel|>yes", ("hmm", "yes")),
        ("gemma", "<|channel>thought\n<channel|>", "yes", ("", "yes")),
        ("gemma", "", "<|channel>other<channel|>", ("", "<|channel>other<channel|>")),
    ],
)
def test_thinking_is_split_from_the_answer(tokenizers, family, prompt, text, expected):
    tokenizer = tokenizers[family]
    stream = TextStream(tokenizer, continuation=False, prompt=tokenizer.encode_prompt(prompt))
    assert parts(stream, tokenizer.encode(text, special=True)) == (text, *expected)


def test_a_mark_that_has_a_token_does_not_count_when_it_is_spelled(tokenizers):
    def split(*pieces, prompt=()):
        stream = TextStream(tokenizers["qwen"], continuation=False, prompt=prompt)
        return parts(stream, [id for piece in pieces for id in piece])[1:]

    spell = models.byte_ids
    assert split([4], spell("a</think>b"), [5], spell("c")) == ("a</think>b", "c")
    assert split(spell("<think>a"), [5]) == ("", "<think>a</think>")
    assert split(spell("a"), prompt=spell("<think>")) == ("", "a")


@pytest.mark.parametrize(
    ("text", "stop", "expected"),
    [
        ("A<|im_start|>BC", "<|im_start|>", ("A", "", "A")),
        ("<|im_start|>BC", "<|im_start|>", ("", "", "")),
        ("A\n<|im_start|>user", "\n<|im_start|>u", ("A", "", "A")),
        ("A<|im_start|>BC", "<|im_start|>C", ("ABC", "", "ABC")),
        ("ZA<|im_start|>BC", "AB", ("Z", "", "Z")),
        ("<think>A<|mask|>B</think>C", "<|mask|>", ("<think>AB</think>C", "AB", "C")),
        ("<think>A</think>\n\nB\nC", "\n", ("<think>A</think>\n\nB", "A", "B")),
        ("<think>A</think>B", "</think>", ("<think>A", "A", "")),
    ],
)
def test_stop_strings_see_control_tokens_but_not_thinking(tokenizers, text, stop, expected):
    tokenizer = tokenizers["qwen"]
    stream = TextStream(tokenizer, [stop], continuation=False)
    assert parts(stream, tokenizer.encode(text, special=True)) == expected
