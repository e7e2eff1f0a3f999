"""Under a tight budget, no history of sharing, forks, eviction, preemption, saving and loading
changes a reply.

The history is a seeded random walk, since short examples never fill the cache. With
`--hypothesis-profile=thorough` it is ten times as long, from a random seed.
"""

import random
from collections import Counter

import pytest
from hypothesis import settings

from support import batches, models

CONTEXT = 704


class History:
    def __init__(self, model, folder, rng):
        self.model, self.folder, self.rng = model, folder, rng
        self.seen = Counter()
        self.texts = [models.random_ids(250)]
        self.sessions = [model.session(context=CONTEXT, draft_tokens=3)]
        self.open_batch()

    def open_batch(self):
        self.batch = self.model.batch(concurrency=3, cache_tokens=CONTEXT, draft_tokens=3)
        self.requests = {}

    def request(self):
        """A recent text, less a cut at its end, and then a run that may end a turn."""
        pick = self.rng.choice
        text, cut = pick(self.texts[-5:]), pick([0, 0, 1, 5, 9, 40, 100, CONTEXT])
        run = models.random_ids(pick([1, 5, 20, 63, 64, 130]), seed=pick(range(3)))
        run += pick([[], [models.EOS]])
        prompt = text[: min(max(len(text) - cut, 0), CONTEXT // 2)] + run
        options = {"seed": pick(range(3)), "max_tokens": pick([0, 1, 12, 12, 100])}
        return prompt, pick(batches.SETTINGS) | options

    def check(self, prompt, options, reply):
        expected = batches.solo(self.model, [(prompt, options)], context=CONTEXT)
        assert [batches.essence(reply)] == expected
        self.texts.append(prompt + reply.tokens)

    def submit(self):
        for _ in range(self.rng.randint(1, 4)):
            prompt, options = self.request()
            scope = self.rng.choice(["", "", "other"])
            self.requests[self.batch.submit(prompt, cache_scope=scope, **options)] = prompt, options

    def crowd(self):
        """The middle one needs all the memory. The last passes it, and is then preempted."""
        while self.requests:
            self.advance()
        for length, count in [(5, 9), (CONTEXT - 40, 9), (5, 40)]:
            prompt = models.random_ids(length, seed=self.rng.getrandbits(32))
            options = batches.HOT | {"seed": 1, "max_tokens": count}
            self.requests[self.batch.submit(prompt, **options)] = prompt, options

    def advance(self):
        for _ in range(self.rng.choice([1, 7, 40])):
            before, preemptions = self.batch.cached_tokens, self.batch.preemptions
            for ticket, chunk in self.batch.advance(0).items():
                if chunk.reply:
                    self.check(*self.requests.pop(ticket), chunk.reply)
                    self.seen["sharing"] += chunk.reply.stats.reused_tokens > 0
            self.seen["eviction"] += self.batch.cached_tokens < before
            self.seen["preemption"] += self.batch.preemptions - preemptions
            assert self.batch.cached_tokens <= CONTEXT
            assert self.batch.cached_bytes <= self.batch.cache_bytes

    def cancel(self):
        if self.requests:
            self.batch.cancel(ticket := self.rng.choice(list(self.requests)))
            del self.requests[ticket]

    def restart(self):
        while self.requests:
            self.advance()
        prefixes = self.batch.prefixes()[:3]
        for number, prefix in enumerate(prefixes):
            self.batch.save_prefix(prefix, self.folder / f"prefix{number}")
        self.batch.close()
        self.open_batch()
        for number, prefix in enumerate(prefixes):
            loaded = self.batch.load_prefix(self.folder / f"prefix{number}", prefix.scope)
            self.seen["saved prefixes"] += loaded > 0

    def used_session(self):
        session, (prompt, options) = self.rng.choice(self.sessions[-3:]), self.request()
        self.check(prompt, options, session.generate(prompt, **options))
        return session

    def fork(self):
        self.sessions.append(self.used_session().fork())
        self.seen["forks"] += 1

    def save_and_load(self):
        self.used_session().save(path := self.folder / "session")
        self.sessions.append(self.model.load_session(path, context=CONTEXT, draft_tokens=3))
        self.batch.load_prefix(path)
        self.seen["saved sessions"] += 1


@pytest.mark.parametrize(
    ("target", "drafter", "window"),
    [("qwen3", "dflash", 40), ("qwen35-mtp", None, None), ("gemma4", "qwen3", None)],
)
def test_no_history_changes_a_reply(load, tiny, tmp_path, target, drafter, window):
    seed = 0 if settings().derandomize else random.getrandbits(32)
    print("seed", seed)
    draft = tiny(drafter, window=window) if drafter else "mtp"
    model, rng = load(tiny(target), draft), random.Random(seed)
    history = History(model, tmp_path, rng)
    moves = [history.submit, history.advance] * 4 + [history.fork, history.save_and_load]
    moves += [history.cancel, history.crowd, history.restart]
    # It goes on until all six things have happened, if one round is not enough.
    for round in range(20):
        for move in rng.sample(moves, len(moves)):
            move()
        if len(+history.seen) == 6 and round + 1 >= settings().max_examples // 30:
            history.restart()
            return
    pytest.fail(f"not all of it was exercised: {history.seen}")
