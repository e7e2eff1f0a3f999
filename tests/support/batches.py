"""Mixed requests, and their replies from a batch and from a plain session."""

import random

from support import models

# A random drafter is right only when the noise that it shares with the target decides.
HOT = {"temperature": 6.0, "ignore_eos": True}
SETTINGS = [
    {},
    HOT,
    HOT | {"top_k": 40, "top_p": 0.9, "logprobs": 2},
    HOT | {"presence_penalty": 1.0, "frequency_penalty": 0.5, "logprobs": 0},
    {"temperature": 1.0, "repetition_penalty": 1.2, "min_p": 0.05},
    HOT | {"stop": ["a", "t"]},
]


def mixed_requests(count, longest=80, most_tokens=40):
    rng = random.Random(count)
    return [
        (
            models.random_ids(rng.randint(1, longest), seed=seed),
            rng.choice(SETTINGS) | {"seed": seed, "max_tokens": rng.randint(0, most_tokens)},
        )
        for seed in range(count)
    ]


def essence(reply):
    return reply.tokens, reply.text, reply.finish_reason, reply.logprobs


def solo(model, requests, **session_options):
    with model.session(draft=False, **session_options) as session:
        return [essence(session.generate(prompt, **options)) for prompt, options in requests]


def drain(batch, requests=(), each_step=lambda: None):
    """Submits the requests at random steps, and returns every reply in the order of the tickets."""
    rng, waiting, replies, tokens = random.Random(0), list(requests), {}, {}
    while waiting or len(batch):
        for _ in range(min(rng.choice([0, 0, 1, 5]), len(waiting))):
            prompt, options = waiting.pop(0)
            batch.submit(prompt, **options)
        for ticket, chunk in batch.advance(0).items():
            tokens[ticket] = tokens.get(ticket, []) + chunk.tokens
            if chunk.reply:
                assert tokens[ticket] == chunk.reply.tokens
                replies[ticket] = chunk.reply
        each_step()
    return [replies[ticket] for ticket in sorted(replies)]


def total(replies, name):
    return sum(sum(getattr(reply.stats, name)) for reply in replies)
