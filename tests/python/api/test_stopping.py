"""Where replies end, and what their text holds."""

import pytest

import draftline
from support import models

ALPHABET = "abcdefghijklmnopqrstuvwxyz"
PROMPT = models.byte_ids("?")
DRAFT_LENGTHS = [0, 1, 2, 8, 16]
IM_START, THINK, END_THINK = 1, 4, 5


@pytest.fixture
def reciting(load, tmp_path):
    """Makes a session that recites `ids` after PROMPT, with `drafts` perfect drafts a pass."""

    def reciting(ids, drafts=0, keys=None, commit="direct"):
        model = load(models.write_reciter(tmp_path / "m.gguf", ids, keys))
        draft = models.scripted(PROMPT + ids, drafts)
        return model.session(draft=draft, draft_tokens=drafts, commit=commit)

    return reciting


def both_ways(session, **options):
    """The reply and its chunks, having checked that streaming changes nothing."""
    reply = session.generate(PROMPT, **options)
    assert session.tokens == PROMPT + reply.tokens
    stream = session.stream(PROMPT, **options)
    chunks = list(stream)
    assert session.tokens == PROMPT + reply.tokens
    assert "".join(chunk.text for chunk in chunks) == stream.reply.text == reply.text
    assert [id for chunk in chunks for id in chunk.tokens] == stream.reply.tokens == reply.tokens
    assert [chunk.reply for chunk in chunks] == [None] * (len(chunks) - 1) + [stream.reply]
    assert stream.reply.finish_reason == reply.finish_reason
    assert stream.reply.stats.accepted == reply.stats.accepted
    assert reply.stats.generated_tokens == len(reply.tokens) >= sum(reply.stats.accepted)
    return reply, chunks


@pytest.mark.parametrize("commit", ["direct", "replay"])
@pytest.mark.parametrize("drafts", DRAFT_LENGTHS)
def test_nothing_outlives_the_end_token(reciting, drafts, commit):
    ids = models.byte_ids(ALPHABET)
    session = reciting(ids, drafts, {"tokenizer.ggml.eos_token_id": ids[2]}, commit)
    reply, _ = both_ways(session)
    assert (reply.tokens, reply.text, reply.finish_reason) == (ids[:3], "ab", "stop")
    assert reply.stats.acceptance_length <= 3
    past, _ = both_ways(session, max_tokens=20, ignore_eos=True)
    assert (past.text, past.finish_reason) == (ALPHABET[:20], "length")


@pytest.mark.parametrize("drafts", DRAFT_LENGTHS)
@pytest.mark.parametrize(
    ("stop", "text", "count"),
    [("bc", "a", 3), (["xyz", "efg", "f"], "abcde", 6), ("a", "", 1), (["cdX", "qr"], None, 18)],
)
def test_a_stop_string_ends_the_reply_at_its_last_token(reciting, drafts, stop, text, count):
    ids = models.byte_ids(ALPHABET)
    reply, _ = both_ways(reciting(ids, drafts), stop=stop)
    assert reply.text == (ALPHABET[:16] if text is None else text)
    assert (reply.tokens, reply.finish_reason) == (ids[:count], "stop")


def test_statistics_stop_with_the_stop_string(reciting):
    reply, _ = both_ways(reciting(models.byte_ids(ALPHABET), 16), stop="bc")
    assert reply.stats.accepted == (1,) * 3 + (0,) * 13
    assert reply.stats.acceptance_length == 3


def test_the_start_of_a_stop_string_is_released_when_the_reply_ends(reciting):
    session = reciting([*models.byte_ids("abc"), models.EOS])
    assert both_ways(session, stop="bcd")[0].text == "abc"
    cut, _ = both_ways(session, stop="bcd", max_tokens=2)
    assert (cut.text, cut.finish_reason) == ("ab", "length")
    assert both_ways(session, stop="b", max_tokens=2)[0].finish_reason == "stop"


@pytest.mark.parametrize("drafts", [0, 1, 2, 4])
def test_characters_split_across_passes_arrive_whole(reciting, drafts):
    text = "🐢거북이"
    reply, chunks = both_ways(reciting([*models.byte_ids(text), models.EOS], drafts))
    assert reply.text == text
    assert len(chunks) == -(-14 // (drafts + 1))


@pytest.mark.parametrize("max_tokens", [0, 1, 5])
def test_max_tokens_cuts_a_block(reciting, max_tokens):
    reply, _ = both_ways(reciting(models.byte_ids(ALPHABET), 8), max_tokens=max_tokens)
    assert (reply.text, reply.finish_reason) == (ALPHABET[:max_tokens], "length")


def test_by_default_a_reply_runs_until_the_context_is_full(load, tiny):
    model, messages = load(tiny()), [{"role": "user", "content": "hello"}]
    replies = [model.session(context=320).chat(messages, ignore_eos=True)]
    replies += model.generate_batch([messages, [1]], context=320, ignore_eos=True)
    assert [reply.stats.prompt_tokens + len(reply.tokens) for reply in replies] == [320] * 3


def test_a_stop_token_ends_the_reply_even_if_end_tokens_are_ignored(reciting):
    ids = models.byte_ids(ALPHABET)
    reply, _ = both_ways(reciting(ids, 8), stop_token_ids=[ids[2]], ignore_eos=True)
    assert (reply.tokens, reply.text, reply.finish_reason) == (ids[:3], "ab", "stop")
    assert repr(reply).startswith("Reply(text='ab', ")


def test_a_stop_string_may_be_a_control_token(reciting):
    ids = [*models.byte_ids("A"), IM_START, *models.byte_ids("BC"), models.EOS]
    reply, _ = both_ways(reciting(ids, 4), stop=["<|im_start|>"])
    assert (reply.tokens, reply.text) == (ids[:2], "A")


def test_a_chat_splits_thinking_from_the_answer_and_stops_only_in_the_answer(load, tmp_path):
    ids = [THINK, *models.byte_ids("AB"), END_THINK, *models.byte_ids("CD"), models.EOS]
    model = load(models.write_reciter(tmp_path / "m.gguf", ids))
    session, messages = model.session(), [{"role": "user", "content": "hello"}]
    stop = ["B", "D"]
    chunks = list(session.stream(messages, stop=stop))
    batched = model.generate_batch([messages], stop=stop)
    for reply in (session.chat(messages, stop=stop), chunks[-1].reply, *batched):
        assert (reply.text, reply.stats.reasoning_tokens) == ("<think>AB</think>C", 4)
        assert reply.message == {"role": "assistant", "content": "C", "reasoning_content": "AB"}
    assert "".join(chunk.reasoning for chunk in chunks) == "AB"
    assert "".join(chunk.content for chunk in chunks) == "C"
    direct = session.chat(messages, enable_thinking=False)
    assert direct.message == {"role": "assistant", "content": "CD"}
    raw = session.generate(PROMPT, stop=stop)
    assert (raw.text, raw.content, raw.reasoning) == ("<think>A", "<think>A", "")


@pytest.mark.parametrize(("uses", "printed"), [(True, True), (True, False), (False, False)])
def test_a_prompt_has_one_bos_if_the_model_uses_one(load, tiny, tmp_path, uses, printed):
    keys = {
        "tokenizer.ggml.add_bos_token": uses,
        "tokenizer.chat_template": "{{ bos_token }}" * printed + "{{ messages[0].content }}",
    }
    model = load(models.rewrite(tiny(), tmp_path / "m.gguf", keys))
    session = model.session()
    expected = [model.tokenizer.bos_token] * uses + model.tokenizer.encode("hello")
    session.chat([{"role": "user", "content": "hello"}], max_tokens=0)
    assert session.tokens == expected
    session.generate("hello", max_tokens=0)
    assert session.tokens == expected


def test_chat_splits_its_keywords_and_reuses_earlier_turns(load, tiny):
    model, messages = load(tiny()), [{"role": "user", "content": "hello"}]
    session = model.session()
    reply = session.chat(messages, max_tokens=6, enable_thinking=False, ignore_eos=True)
    prompt = model.tokenizer.decode(session.tokens[:-6], special=True)
    assert prompt == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n<think></think>"
    assert reply.text == model.tokenizer.decode(reply.tokens)

    stream = session.stream(messages, max_tokens=6, enable_thinking=False, ignore_eos=True)
    assert "".join(chunk.text for chunk in stream) == reply.text
    assert stream.reply.stats.reused_tokens == reply.stats.prompt_tokens - 1


def test_a_model_with_no_tokenizer_works_with_ids_and_keeps_its_end_token(load, tiny, tmp_path):
    expected = load(tiny()).session().generate([1, 2, 3], max_tokens=3, ignore_eos=True).tokens
    assert expected[2] not in expected[:2]
    keys = {"tokenizer.ggml.eos_token_id": expected[2]}
    model = load(models.strip_tokenizer(tiny(), tmp_path / "m.gguf", keys))
    session = model.session()
    reply = session.generate([1, 2, 3])
    assert (reply.tokens, reply.finish_reason) == (expected, "stop")
    assert [chunk.tokens for chunk in session.stream([1, 2, 3])] == [[id] for id in expected]
    for use in (
        lambda: reply.text,
        lambda: model.tokenizer,
        lambda: session.generate("text"),
        lambda: session.generate([1], stop="x"),
        lambda: session.chat([{"role": "user", "content": "hello"}]),
    ):
        with pytest.raises(draftline.UnsupportedError, match=r"m\.gguf has no tokenizer"):
            use()
