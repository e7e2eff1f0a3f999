"""The server's Prometheus metrics, read from the engine's counters at each scrape."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from draftline.async_engine import Counters


class Metrics(Collector):
    def __init__(self, counters: Counters) -> None:
        self._counters = counters
        self.responses = Counter[int]()  # by HTTP status

    def collect(self) -> Iterator[Metric]:
        responses = CounterMetricFamily(
            "draftline_responses", "To POST requests.", labels=["status"]
        )
        for status, count in self.responses.items():
            responses.add_metric([str(status)], count)
        yield responses

        now = self._counters
        for name, value, meaning in (
            ("requests_cancelled", now.cancelled, "Replies cut short by a disconnect."),
            ("preemptions", now.preemptions, "Times that a request gave its memory up."),
            ("generated_tokens", now.generated_tokens, "Tokens in replies."),
            ("busy_seconds", now.busy_seconds, "Time spent on steps."),
            ("prompt_tokens", now.prompt_tokens, "Tokens in prompts."),
            ("reused_tokens", now.reused_tokens, "Prompt tokens from the prefix cache."),
            ("drafted_tokens", now.drafted_tokens, "Draft tokens proposed."),
            ("accepted_tokens", now.accepted_tokens, "Draft tokens accepted."),
            ("passes", now.passes, "Verifying passes, counted for each reply in them."),
        ):
            yield CounterMetricFamily(f"draftline_{name}", meaning, value)

        length = now.reply_tokens / now.passes if now.passes else 0
        speed = now.generated_tokens / now.busy_seconds if now.busy_seconds else 0
        for name, value, meaning in (
            ("requests_running", now.running, "Requests in the latest step."),
            ("requests_waiting", now.waiting, "Requests that wait for a slot or for memory."),
            ("cached_tokens", now.cached_tokens, "Tokens that the KV caches have memory for."),
            ("cached_bytes", now.cached_bytes, "Memory of all caches, counting shared pages once."),
            ("acceptance_length", length, "Tokens per verifying pass, since the start."),
            ("tokens_per_second", speed, "Tokens generated per busy second, since the start."),
        ):
            yield GaugeMetricFamily(f"draftline_{name}", meaning, value)
