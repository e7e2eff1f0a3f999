"""A mix of good, malformed and abandoned requests, each reply checked against a plain session's."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from support import models
from support.servers import TEXT, events

CLIENTS, USERS = 12, 3
CACHE_TOKENS = 512  # too few for all the clients, so some wait
OPTIONS = ("--concurrency", 8, "--cache-tokens", CACHE_TOKENS)
MALFORMED = [b"{", b"null", {"prompt": []}, {"prompt": "a", "n": 0}, {"prompt": [1] * 600}]


def make_body(seed):
    rng = random.Random(seed)
    return {
        "prompt": models.random_ids(rng.choice([1, 5, 12, 58, 140]), seed=seed % 25),
        "max_tokens": rng.randint(1, 12),
        "temperature": rng.choice([0.0, 1.0, 6.0]),
        "frequency_penalty": rng.choice([0.0, 0.5]),
        "stop": rng.choice([None, None, "a"]),
        "seed": seed,
    }


def text_of(server, body, stream):
    status, text = server.ask(TEXT, body | {"stream": stream})
    assert status == 200, text
    if not stream:
        return json.loads(text)["choices"][0]["text"]
    return "".join(event["choices"][0]["text"] for event in events(text))


def leave_early(server, body, stream):
    body = body | {"max_tokens": 300, "ignore_eos": True, "stop": None, "stream": stream}
    with closing(server.send(TEXT, body)) as connection:
        if stream:
            with connection.getresponse() as response:
                assert response.readline().startswith((b"data: ", b": keep-alive"))


def soak(server, session, rounds, per_round):
    """Yields the server's resident bytes after each round. A tenth leave, and a tenth are bad."""
    bodies = [make_body(seed) for seed in range(97)]
    expected = [session.generate(**body).text for body in bodies]

    def request(number):
        # Neighbours have one prompt, under two users, so that some of them share a prefix.
        which, stream = number // 4 % len(bodies), number % 3 > 0
        body = bodies[which] | {"user": number // 2 % USERS}
        if number % 10 == 3:
            leave_early(server, body, stream)
        elif number % 10 == 7:
            assert server.ask(TEXT, MALFORMED[number // 10 % len(MALFORMED)])[0] == 400
        else:
            assert text_of(server, body, stream) == expected[which]

    with ThreadPoolExecutor(CLIENTS) as pool:
        for first in range(0, rounds * per_round, per_round):
            list(pool.map(request, range(first, first + per_round)))
            server.wait_for(requests_running=0, requests_waiting=0)
            yield server.memory()
