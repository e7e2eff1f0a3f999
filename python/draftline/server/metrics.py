"""One scrape of the server's Prometheus metrics, from the engines' counters."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from draftline.async_engine import Counters

# Each metric's name, its attribute of `Counters` and its meaning.
_TOTALS = (
    ("requests_cancelled", "cancelled", "Replies cut short by a disconnect."),
    ("preemptions", "preemptions", "Times that a request gave its memory up."),
    ("generated_tokens", "generated_tokens", "Tokens in replies."),
    ("busy_seconds", "busy_seconds", "Time spent on steps."),
    ("prompt_tokens", "prompt_tokens", "Tokens in prompts."),
    ("reused_tokens", "reused_tokens", "Prompt tokens from the prefix cache."),
    ("drafted_tokens", "drafted_tokens", "Draft tokens proposed."),
    ("accepted_tokens", "accepted_tokens", "Draft tokens accepted."),
    ("passes", "passes", "Verifying passes, counted for each reply in them."),
)
_GAUGES = (
    ("requests_running", "running", "Requests in the latest step."),
    ("requests_waiting", "waiting", "Requests that wait for a slot or for memory."),
    ("cached_tokens", "cached_tokens", "Tokens that the KV caches have memory for."),
    ("cached_bytes", "cached_bytes", "Memory of all caches, counting shared pages once."),
    ("acceptance_length", "acceptance_length", "Tokens per verifying pass, since the start."),
    ("tokens_per_second", "speed", "Tokens generated per busy second, since the start."),
)


@dataclass(frozen=True)
class Metrics(Collector):
    responses: Mapping[int, int]  # by HTTP status
    engines: Mapping[str, Counters]  # by replica

    def collect(self) -> Iterator[Metric]:
        responses = CounterMetricFamily(
            "draftline_responses", "To POST requests.", labels=["status"]
        )
        for status, count in self.responses.items():
            responses.add_metric([str(status)], count)
        yield responses

        labels = ["replica"] if any(self.engines) else []
        for kind, table in ((CounterMetricFamily, _TOTALS), (GaugeMetricFamily, _GAUGES)):
            for name, attribute, meaning in table:
                family = kind(f"draftline_{name}", meaning, labels=labels)
                for replica, counters in self.engines.items():
                    family.add_metric([replica] if labels else [], getattr(counters, attribute))
                yield family
