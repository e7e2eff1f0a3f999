"""MTP heads in the decode loop: exactness, their state, and the files that hold them."""

import numpy as np
import pytest

from draftline import DraftOptions, _core
from draftline.errors import MismatchError, UnsupportedError
from support import batches, models
from support.batches import HOT

HEADS = ["qwen35", "qwen35moe", "gemma4"]


@pytest.fixture
def with_head(load, tiny):
    def with_head(name, **options):
        if name == "gemma4":
            return load(tiny(name), tiny("gemma4-assistant"), **options)
        return load(tiny(f"{name}-mtp"), "mtp", **options)

    return with_head


def proposal(model, tokens, anchor=7):
    session = model.session(draft_tokens=3)
    session.native.append(tokens)
    return session.native.propose(anchor)


@pytest.mark.parametrize("name", HEADS)
def test_plain_direct_and_replay_agree(with_head, name):
    model, prompt = with_head(name), models.random_ids(50)
    options = HOT | {"temperature": 12, "max_tokens": 60, "seed": 3, "logprobs": 1}
    plain = model.session(draft=False)
    expected = batches.essence(plain.generate(prompt, **options)), models.state(plain)
    for length, commit in ((3, "direct"), (3, "replay"), (None, "direct")):
        session = model.session(draft_tokens=length, commit=commit)
        reply = session.generate(prompt, **options)
        assert (batches.essence(reply), models.state(session)) == expected
        assert length is None or 5 < sum(reply.stats.accepted) < sum(reply.stats.drafted)


@pytest.mark.parametrize("shortlist", [None, True])
@pytest.mark.parametrize("name", HEADS[1:])
def test_the_chain_in_the_graph_drafts_what_single_steps_do(with_head, name, shortlist):
    if name == "gemma4" and shortlist:
        with pytest.raises(ValueError, match="the drafter has no shortlist"):
            with_head(name, draft_options=DraftOptions(shortlist=True))
        return
    model = with_head(name, draft_options=DraftOptions(shortlist=shortlist))
    session = model.session(draft_tokens=3)
    reply = session.generate(models.random_ids(60), max_tokens=12, ignore_eos=True, trace=True)
    for step in reply.trace[:-3]:
        *before, anchor = session.tokens[: step.position]
        assert list(step.drafts) == proposal(model, before, anchor).tokens


@pytest.mark.parametrize("length", [3, None])
@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_a_batch_drafts_what_each_request_would_alone(with_head, name, length):
    model = with_head(name)
    requests = [
        (prompt, options | {"trace": True}) for prompt, options in batches.mixed_requests(9)
    ]
    with model.batch(concurrency=5, draft_tokens=length) as batch:
        replies = batches.drain(batch, requests)
    assert list(map(batches.essence, replies)) == batches.solo(model, requests)
    if length:
        for (prompt, options), reply in zip(requests, replies, strict=True):
            alone = model.session(draft_tokens=length).generate(prompt, **options)
            assert [step.drafts for step in reply.trace] == [step.drafts for step in alone.trace]


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_drafts_do_not_depend_on_how_the_text_was_reached(with_head, name):
    model = with_head(name)
    session = model.session(draft_tokens=3)
    session.generate(models.random_ids(200), max_tokens=150, seed=1, **HOT)
    # Within the last step, at a page's edge, past the kept hidden states, and before a checkpoint.
    for length in (349, 320, 230, 100, 1):
        session.rewind(length)
        resumed = session.native.propose(7)
        assert models.same_bits(resumed.logits, proposal(model, session.tokens).logits), length


@pytest.mark.parametrize("name", ["qwen35", "gemma4"])
def test_drafting_may_come_before_any_pass_of_the_target(with_head, name):
    model, prompt = with_head(name), models.random_ids(100)
    assert model.session().propose(5)
    session = model.session(draft_tokens=3)
    session.eval(prompt)
    assert models.same_bits(session.fork().native.propose(7).logits, proposal(model, prompt).logits)
    for text in (prompt[:1], prompt):
        session = model.session()
        session.generate(text, max_tokens=0)
        plain = model.session(draft=False).generate(text, max_tokens=8)
        assert session.fork().generate(text, max_tokens=8).tokens == plain.tokens


def test_a_shortlist_keeps_the_logits_of_common_and_control_tokens(with_head):
    tokens = models.random_ids(20)
    whole, short = (
        proposal(with_head("qwen35", draft_options=DraftOptions(shortlist=on)), tokens)
        for on in (False, True)
    )
    first, common = short.logits.reshape(3, -1)[0], 204  # two fifths of the vocabulary
    assert common <= len(first) < common + 10
    assert np.array_equal(first[:common], whole.logits[:common])
    assert set(first[common:]) <= set(whole.logits[common:509])
    assert 0 < short.confidence[0] == pytest.approx(1 / np.exp(first - first.max()).sum(), rel=1e-3)


@pytest.fixture
def sidecar(tiny, tmp_path):
    names = [name for name in models.stored_tensors(tiny("qwen35-mtp")) if name.startswith("blk.")]
    layers = dict.fromkeys(name for name in names if not name.startswith("blk.6."))
    return models.rewrite(tiny("qwen35-mtp"), tmp_path / "mtp-m.gguf", tensors=layers)


def test_a_sidecar_drafts_what_the_embedded_head_does(load, tiny, sidecar, tmp_path):
    head = [name for name in models.stored_tensors(sidecar) if name.startswith("blk.")]
    target = models.rewrite(tiny("qwen35-mtp"), tmp_path / "m.gguf", tensors=dict.fromkeys(head))
    model, tokens = load(target, "mtp"), models.random_ids(20)
    assert model.draft == sidecar and not _core.has_mtp_head(target)
    expected = proposal(load(tiny("qwen35-mtp"), "mtp"), tokens)
    assert models.same_bits(proposal(model, tokens).logits, expected.logits)


def test_a_head_that_does_not_fit_is_refused_by_name(load, tiny, sidecar):
    with pytest.raises(UnsupportedError, match="found no MTP head for qwen3-"):
        load(tiny(), "mtp")
    with pytest.raises(MismatchError, match="an MTP head, which can only draft"):
        load(sidecar)
    with pytest.raises(MismatchError, match="is for a qwen35 model, but the target is qwen35moe"):
        load(tiny("qwen35moe"), sidecar)
    with pytest.raises(MismatchError, match="layer 0 reads a sliding KV cache of 4 heads"):
        load(tiny("gemma4-e2b"), tiny("gemma4-assistant"))
    with pytest.raises(ValueError, match="an MTP head takes no draft options but"):
        load(tiny("qwen35-mtp"), "mtp", draft_options=DraftOptions(window=8))
