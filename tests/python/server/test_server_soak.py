"""2,000 requests to one server, of which a tenth are cancelled and a tenth malformed."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from support import models
from support.servers import Server, events

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")

PATH = "/v1/completions"
ROUNDS, PER_ROUND, CLIENTS = 5, 400, 12
CACHE_TOKENS = 512  # too few for all the clients, so some wait
MALFORMED = [b"{", b"null", {"prompt": []}, {"prompt": "a", "n": 3}, {"prompt": [1] * 600}]


def make_body(seed):
    rng = random.Random(seed)
    return {
        "prompt": models.random_ids(rng.choice([1, 5, 12, 58]), seed=seed % 25),
        "max_tokens": rng.randint(1, 12),
        "temperature": rng.choice([0.0, 1.0, 6.0]),
        "frequency_penalty": rng.choice([0.0, 0.5]),
        "stop": rng.choice([None, None, "a"]),
        "seed": seed,
    }


def text_of(server, body, stream):
    status, text = server.ask(PATH, body | {"stream": stream})
    assert status == 200, text
    if not stream:
        return json.loads(text)["choices"][0]["text"]
    return "".join(event["choices"][0]["text"] for event in events(text))


def leave_early(server, body, stream):
    body = body | {"max_tokens": 400, "ignore_eos": True, "stop": None, "stream": stream}
    with closing(server.send(PATH, body)) as connection:
        if stream:
            with connection.getresponse() as response:
                assert response.readline().startswith(b"data: ")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_wrong_reply_no_hang_and_flat_memory(placement, load, tiny):
    session, bodies = load(tiny()).session(), [make_body(seed) for seed in range(97)]
    expected = [session.generate(**body).text for body in bodies]
    options = ["-d", tiny("dflash"), "--concurrency", 8, "--cache-tokens", CACHE_TOKENS]

    with Server(placement, tiny(), *options) as server, ThreadPoolExecutor(CLIENTS) as pool:

        def request(number):
            body, stream = bodies[number % len(bodies)], number % 3 > 0
            if number % 10 == 3:
                leave_early(server, body, stream)
            elif number % 10 == 7:
                assert server.ask(PATH, MALFORMED[number // 10 % len(MALFORMED)])[0] == 400
            else:
                assert text_of(server, body, stream) == expected[number % len(bodies)]

        resident = []
        for first in range(0, ROUNDS * PER_ROUND, PER_ROUND):
            list(pool.map(request, range(first, first + PER_ROUND)))
            server.wait_for(requests_running=0, requests_waiting=0)
            resident.append(server.resident_bytes())
        metrics = server.metrics()

    assert metrics['responses_total{status="400"}'] == 200
    assert 100 < metrics["requests_cancelled_total"] <= 200
    assert metrics["accepted_tokens_total"] > 0
    assert metrics["cached_tokens"] <= CACHE_TOKENS
    assert resident[-1] - resident[1] < 4 << 20
