"""Has a real model complete a tool round trip with each official client, streamed and not.

    PYTHONPATH=tests python tests/tools/round_trips.py HuggingFaceTB/SmolLM3-3B:Q4_K_M --no-think

Arguments after the model go to `draftline serve`.
"""

import sys
from itertools import product

from support.round_trips import ROUND_TRIPS
from support.servers import Server

if __name__ == "__main__":
    with Server({}, *sys.argv[1:]) as server:
        for round_trip, stream in product(ROUND_TRIPS, (False, True)):
            calls, answer = round_trip(server, stream)
            print(f"{round_trip.__name__}, stream={stream}: {calls} {answer!r}", flush=True)
            assert calls == [("get_weather", {"city": "Paris"})] and "23" in answer
        metrics = server.metrics()
    print(
        "{reused_tokens_total:.0f} of {prompt_tokens_total:.0f} prompt tokens reused".format(
            **metrics
        )
    )
