"""Whatever a session has been through, it answers as a fresh plain session does.

With `--hypothesis-profile=thorough`, every target meets every drafter, and the seed is random.
"""

from itertools import cycle, product

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from draftline import ContextError
from draftline.synth.shapes import SHAPES, WITH_MTP
from support import batches, drafters, models

TINY = {name.removeprefix("tiny-"): s for name, s in SHAPES.items() if name.startswith("tiny-")}
DRAFTERS = [name for name, layout in TINY.items() if layout.architecture == "dflash"]
TARGETS = [name for name in TINY if name not in DRAFTERS and f"tiny-{name}" not in WITH_MTP]
DRAFTERS += ["model", "foreign", "ngram", "function"]
if settings().derandomize:
    PAIRS = list(zip(reversed(TARGETS), cycle(DRAFTERS)))
else:
    PAIRS = list(product(TARGETS, DRAFTERS))
PAIRS += [("qwen35-mtp", "mtp"), ("gemma4", "gemma4-assistant")]

# Around a block, a page, and a ring of the shortest window. A run repeats, so that n-grams match.
LENGTHS = st.sampled_from([5, 1, 2, 9, 17, 30, 63, 64, 65, 130, 650])
RUNS = st.builds(
    lambda length, period, seed: (models.random_ids(period, seed=seed) * length)[:length],
    LENGTHS,
    st.sampled_from([650, 7]),
    st.integers(0, 3),
)
CUTS = st.sampled_from([0, 1, 2, 8, 9, 20, 70, 600, 10_000])  # tokens taken off the end
OPTIONS = st.builds(
    lambda sampling, seed, count: sampling | {"seed": seed, "max_tokens": count},
    st.sampled_from(batches.SETTINGS),
    st.integers(0, 3),
    st.sampled_from([12, 0, 1, 3, 30]),
)


def fallible(model):
    """Drafts the greedy continuation, with a mistake in a place that depends on the text."""
    helper = model.session(draft=False)

    def draft(tokens):
        right = helper.generate(tokens, max_tokens=3, ignore_eos=True).tokens
        return [abs(id - 1) if place == len(tokens) % 4 else id for place, id in enumerate(right)]

    return draft


class History(RuleBasedStateMachine):
    def __init__(self, model, draft):
        super().__init__()
        self.model, self.draft, self.tokens = model, draft, []

    @initialize(
        context=st.sampled_from([900, 150]),
        draft_tokens=st.sampled_from([3, None, 1]),
        commit=st.sampled_from(["direct", "direct", "replay"]),
    )
    def open(self, **options):
        self.options = options | {"draft": self.draft}
        self.session = self.model.session(**self.options)

    def plain(self):
        return self.model.session(context=self.session.context, draft=False)

    def kept(self, cut):
        return self.tokens[: max(len(self.tokens) - cut, 0)]

    def refuses(self, call, prompt):
        if len(prompt) < self.session.context:
            return False
        with pytest.raises(ContextError, match="leaves no room for a reply"):
            call(prompt)
        return True

    @rule(cut=CUTS, run=RUNS, options=OPTIONS)
    def generate(self, cut, run, options):
        prompt = self.kept(cut) + run
        if self.refuses(self.session.generate, prompt):
            return
        reply = self.session.generate(prompt, **options)
        assert batches.essence(reply) == batches.essence(self.plain().generate(prompt, **options))
        self.tokens = prompt + reply.tokens

    @rule(cut=CUTS, run=RUNS, options=OPTIONS, chunks=st.integers(0, 4), closed=st.booleans())
    def stream_and_cancel(self, cut, run, options, chunks, closed):
        prompt = self.kept(cut) + run
        if self.refuses(self.session.stream, prompt):
            return
        stream = self.session.stream(prompt, **options)
        seen = [chunk for _, chunk in zip(range(chunks), stream, strict=False)]
        if closed:
            stream.close()
        tokens = [token for chunk in seen for token in chunk.tokens]
        if seen:
            expected = self.plain().generate(prompt, **options)
            assert tokens == expected.tokens[: len(tokens)]
            assert expected.text.startswith("".join(chunk.text for chunk in seen))
        self.tokens = prompt + tokens

    @rule(run=RUNS)
    def eval(self, run):
        if len(self.tokens + run) > self.session.context:
            with pytest.raises(ContextError, match="do not fit the context"):
                self.session.eval(run)
            return
        plain = self.plain()
        plain.native.append(self.tokens)
        assert models.same_bits(self.session.eval(run), plain.eval(run))
        assert self.session.native.target_state() == plain.native.target_state()
        self.tokens += run

    @precondition(lambda self: 0 < len(self.tokens) < self.session.context)
    @rule(anchor=st.integers(0, 3))
    def propose(self, anchor):
        """Replies are right whatever the drafter's cache holds, so this looks at the drafts."""
        fresh = self.model.session(**self.options)
        fresh.native.append(self.tokens)
        assert self.session.propose(anchor) == fresh.propose(anchor)
        assert self.session.native.draft_state() == fresh.native.draft_state()

    @precondition(lambda self: self.tokens)
    @rule(cut=CUTS)
    def rewind(self, cut):
        self.tokens = self.kept(cut)
        self.session.rewind(len(self.tokens))

    @precondition(lambda self: len(self.tokens) > 100)
    @rule()
    def reset(self):
        self.tokens = []
        self.session.reset()

    @invariant()
    def holds_its_tokens(self):
        assert self.session.tokens == self.tokens


@pytest.mark.parametrize(("target", "drafter"), PAIRS)
def test_a_sessions_history_changes_nothing(load, tiny, tmp_path, target, drafter):
    if drafter == "model":
        path = tiny(target, "Q4_0")
    elif drafter == "foreign":
        path = drafters.write_foreign(tiny("qwen3", "Q4_0"), tmp_path / "foreign.gguf")
    else:
        path = tiny(drafter) if drafter in TINY else {"function": None}.get(drafter, drafter)
    model = load(tiny(target), path)
    draft = fallible(model) if drafter == "function" else True
    budget = settings(max_examples=4, stateful_step_count=12)
    run_state_machine_as_test(lambda: History(model, draft), settings=budget)
