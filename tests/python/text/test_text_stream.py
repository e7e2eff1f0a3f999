import random

import pytest

from draftline.text.stream import TextStream
from support import vocabularies


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    return vocabularies.byte_pair(tmp_path_factory.mktemp("bpe"))


@pytest.fixture(scope="module")
def spm(tmp_path_factory):
    return vocabularies.sentencepiece(tmp_path_factory.mktemp("spm"))


def run(stream, tokens):
    """What each token releases, and then what the end does."""
    return [*map(stream.push, tokens), stream.flush()]


def test_a_stop_string_across_two_tokens_of_a_block_is_never_shown(bpe):
    tokens = bpe.encode("tonasehi" + "to" * 12)
    assert [bpe.decode([token]) for token in tokens[:3]] == ["to", "na", "se"]
    assert len(tokens) == 16
    stream = TextStream(bpe, ["as"])
    assert run(stream, tokens) == ["to", "n"] + [""] * 15
    assert stream.stopped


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
        choices = [1, *tokenizer.encode("ab cc é🐢")]
        tokens = generator.choices(choices, k=generator.randrange(20))
        stop = "".join(generator.choices("abc \ufffd", k=generator.randint(1, 3)))
        text = tokenizer.decode(tokens, continuation=continuation)
        stream = TextStream(tokenizer, [stop], continuation=continuation)
        assert "".join(run(stream, tokens)) == text.partition(stop)[0]
        assert stream.stopped == (stop in text)
        stopped += stream.stopped
    assert 100 < stopped < 500


def test_bad_stop_strings_are_refused(bpe):
    for stop in ("end", [1], None):
        with pytest.raises(TypeError, match="stop must be a list of strings"):
            TextStream(bpe, stop)
    with pytest.raises(ValueError, match="must not be empty"):
        TextStream(bpe, ["a", ""])
