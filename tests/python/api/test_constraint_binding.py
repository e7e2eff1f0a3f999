"""The engine calls a constraint that is written in Python, without holding its own lock."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from draftline import _core
from draftline.options import Options


class Alternating:
    """Allows even and odd tokens by turns."""

    def __init__(self, on_fill=lambda: None):
        self.length, self.on_fill = 0, on_fill

    def commit(self, tokens):
        self.length += len(tokens)
        return []

    def fill(self, drafts, masks):
        self.on_fill()
        for row in range(len(drafts) + 1):
            masks[row] = ~0x55555555 if (self.length + row) % 2 else 0x55555555


def start(session, constraint, seed=0):
    sampling = Options(temperature=4.0).sampler(seed)
    options = _core.GenerationOptions(max_tokens=24, sampling=sampling, constraint=constraint)
    return _core.Generation(session.native, [1, 2, 3], options)


def finish(generation):
    while generation.finish == _core.Finish.RUNNING:
        generation.advance(1)
    return generation.take_tokens()


def test_threads_whose_constraints_use_the_engine(load, tiny):
    model = load(tiny(), tiny())

    def reply(seed, **drafting):
        # Opening and freeing a session takes the engine's lock, here with the GIL held.
        constraint = Alternating(lambda: model.session(draft=False).close())
        return finish(start(model.session(**drafting), constraint, seed))

    plain = [reply(seed, draft=False) for seed in range(3)]
    assert [token % 2 for token in plain[0]] == [0, 1] * 12
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda seed: reply(seed, draft_tokens=3), range(3))) == plain


def test_a_constraint_that_raises_ends_its_reply_and_is_released(load, tiny):
    constraint = Alternating()
    generation = start(load(tiny()).session(), constraint)
    generation.advance(0)
    constraint.on_fill = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        generation.advance(0)
    assert len(finish(generation)) == 1
    assert generation.finish == _core.Finish.NO_TOKEN_ALLOWED
    alive = weakref.ref(constraint)
    del constraint
    assert alive() is None
