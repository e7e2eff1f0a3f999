"""2,000 requests to one server. tests/tools/server_load.py runs ten times as many."""

import sys

import pytest

from support import soak
from support.servers import Server

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_wrong_reply_no_hang_and_flat_memory(placement, load, tiny):
    with Server(placement, tiny(), "-d", tiny("dflash"), *soak.OPTIONS) as server:
        resident = list(soak.soak(server, load(tiny()).session(), rounds=5, per_round=400))
        metrics = server.metrics()
    assert metrics['responses_total{status="400"}'] == 200
    assert 100 < metrics["requests_cancelled_total"] <= 200
    assert metrics["accepted_tokens_total"] > 0 and metrics["reused_tokens_total"] > 1000
    assert metrics["cached_tokens"] <= soak.CACHE_TOKENS
    assert resident[-1] - resident[1] < 4 << 20
