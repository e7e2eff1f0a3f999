"""Constrained replies match their constraint, and are the same with any drafter and in batches."""

import json
import re

import jsonschema
import pytest
from llguidance import LLParserLimits

from draftline import ConstraintError, OptionError
from draftline.grammar import masks
from support import models
from support.batches import drain, essence, solo, total
from support.schemas import random_schema

HELLO = [{"role": "user", "content": "Hello"}]
SAMPLINGS = [{}, {"temperature": 4.0, "top_k": 100, "repetition_penalty": 1.1, "logprobs": 1}]
DRAFTERS = ["ngram", "dflash", "dspark", "model"]


@pytest.fixture
def model(load, tiny):
    return load(tiny(), "ngram")


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_generated_schemas(load, tiny, request, drafter):
    """Each drafter takes its share of --schemas."""
    files = {"ngram": "ngram", "model": tiny(quant="Q4_0")}
    model = load(tiny(), files.get(drafter) or tiny(drafter))
    seeds = range(DRAFTERS.index(drafter), request.config.getoption("--schemas"), len(DRAFTERS))
    requests = [
        ([9, seed % 500], sampling | {"json_schema": random_schema(seed), "seed": seed})
        for seed in seeds
        for sampling in SAMPLINGS
    ]
    requests = [(prompt, options | {"max_tokens": 400}) for prompt, options in requests]
    expected = solo(model, requests)
    finished = [
        (options, e[1])
        for (_, options), e in zip(requests, expected, strict=True)
        if e[2] == "stop"
    ]
    assert len(finished) >= 0.9 * len(requests)
    for options, text in finished:
        jsonschema.validate(json.loads(text), options["json_schema"])

    session = model.session(draft_tokens=5)
    alone = [session.generate(prompt, **options) for prompt, options in requests]
    batched = drain(model.batch(concurrency=7), requests)
    for replies in (alone, batched):
        assert list(map(essence, replies)) == expected
        assert total(replies, "accepted") > 0


@pytest.mark.parametrize("commit", ["direct", "replay"])
@pytest.mark.parametrize("wrong_at", [(None,), (0, 1, 2, 6)])
def test_right_and_wrong_drafts_run_past_the_grammars_end(model, commit, wrong_at):
    options = {"regex": "[a-z]{30}", "temperature": 2.0, "seed": 1}
    expected = model.session(draft=False).generate([7], **options).tokens
    draft = models.scripted([7, *expected, models.EOS, 8, 9], wrong_at=wrong_at)
    reply = model.session(draft=draft, draft_tokens=7, commit=commit).generate([7], **options)
    assert reply.tokens == expected
    assert reply.stats.passes < len(expected)


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"\d{3}/é[ab]"}, r"[0-9]{3}/é[ab]"),
        ({"regex": ""}, ""),
        ({"choices": ['y"es', "<think>", "🐢\n"]}, 'y"es|<think>|🐢\n'),
        ({"grammar": '\ufeff# pairs\r\nroot ::= (x "}"){2}\r\nx ::= [0-9]\r\n'}, r"(\d}){2}"),
        ({"grammar": 'start: X "}" X // a pair\nX: /[0-9]/'}, r"\d}\d"),
        ({"json_schema": {"const": "<|im_end|>"}}, r'"<\|im_end\|>"'),
    ],
)
def test_each_kind_of_constraint(model, options, pattern):
    for seed in range(3):
        stream = model.session().stream("Go", temperature=9.0, seed=seed, **options)
        assert re.fullmatch(pattern, "".join(chunk.text for chunk in stream))
        assert stream.reply.finish_reason == "stop"


def test_forced_tokens_are_drafts_that_plain_decoding_does_without(model):
    options = {"choices": ["a long answer that is the only one"], "trace": True}
    reply, plain = (model.session(draft=d).generate("Go", **options) for d in (True, False))
    assert reply.tokens == plain.tokens
    assert plain.stats.passes == len(plain.tokens) > 3 * reply.stats.passes
    assert reply.trace[0].source == "forced"


@pytest.mark.parametrize("thinks", [True, False])
def test_a_chat_may_think_before_its_constrained_answer(model, thinks):
    begin, end = (model.tokenizer.markup[mark] for mark in ("<think>", "</think>"))
    options = {"logit_bias": {begin: 50, end: 4}, "temperature": 1.0, "seed": 0}
    reply = model.session().chat(HELLO, choices=["yes"], enable_thinking=thinks, **options)
    assert (reply.content, bool(reply.reasoning)) == ("yes", thinks)


def test_logit_bias_and_min_tokens(model):
    session, eager = model.session(), {"logit_bias": {models.EOS: 100.0}}
    assert session.generate([7], **eager).tokens == [models.EOS]
    for draft in (False, lambda ids: [ids[-1], models.EOS, 5]):
        reply = model.session(draft=draft).generate([7], min_tokens=9, **eager)
        assert (len(reply.tokens), reply.finish_reason) == (10, "stop")
    assert len(session.generate([7], min_tokens=9, regex="[0-9]{1,3}", **eager).text) == 3


def test_a_request_with_no_token_left_fails_alone(model):
    banned = {"choices": ["7"], "logit_bias": {models.byte_ids("7")[0]: float("-inf")}}
    with pytest.raises(ConstraintError, match="logit_bias"):
        model.session().generate([7], **banned)
    failed, other = drain(model.batch(), [([7], banned), ([7], {"choices": ["7"]})])
    assert (failed.finish_reason, type(failed.error), other.text) == ("error", ConstraintError, "7")


def test_a_limit_of_the_grammar_fails_only_a_row_that_is_committed(model, monkeypatch):
    monkeypatch.setattr(masks, "_LIMITS", LLParserLimits(max_items_in_row=20, verbose_errors=False))
    wide = " | ".join(f'"{n}" "!"' for n in range(40))
    options = {"grammar": f'start: X X "?" ({wide}) | X X "."\nX: /[0-9]/'}
    stop, go = models.byte_ids(".?")
    digit = {models.byte_ids("1")[0]: 100.0}
    session = model.session(
        draft=lambda ids: [*models.byte_ids("11?1")][len(ids) - 1 :], draft_tokens=4
    )
    assert session.generate([7], logit_bias=digit | {stop: 100.0}, **options).text == "11."
    with pytest.raises(ConstraintError, match=r"token [34] of the reply.*items"):
        session.generate([7], logit_bias=digit | {go: 100.0}, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"items": {"uniqueItems": True}}}, "json_schema cannot.*uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}}}, "json_schema cannot.*not"),
        ({"json_schema": {"type": "string", "format": "isbn"}}, "format: isbn"),
        ({"json_schema": False}, "no value matches"),
        ({"json_schema": {"const": float("nan")}}, "json_schema is not JSON"),
        ({"regex": "a(?=b)"}, "(?s)regex cannot.*look-around"),
        ({"choices": []}, "choices must not be empty"),
        ({"grammar": "root ::= missing"}, "grammar is not valid GBNF.*missing"),
        ({"grammar": "start: missing"}, "grammar cannot.*missing"),
        ({"regex": "a", "choices": ["a"]}, "choices cannot be combined with regex"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos cannot be combined with regex"),
        ({"tools": [{"name": "f"}]}, "tools need a list of messages"),
    ],
)
def test_what_cannot_be_enforced_is_refused(model, options, message):
    with pytest.raises(OptionError, match=message):
        model.session().generate([7], **options)


def test_a_prediction_changes_only_the_speed(model):
    options = {"max_tokens": 90, "temperature": 2.0, "seed": 1, "ignore_eos": True}
    plain = model.session(draft=False).generate([7], **options).tokens
    edited = [*plain[:40], 11, 12, 13, *plain[42:]]
    reply = model.session(draft_tokens=15).generate([7], prediction=edited, **options)
    assert reply.tokens == plain
    assert reply.stats.passes < 20
    assert model.session().generate([7], prediction="Wrong.", **options).tokens == plain
