"""The server's Prometheus metrics. Each application has a registry of its own."""

from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge

from draftline.reply import Stats


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        counter = partial(Counter, namespace="draftline", registry=self.registry)
        gauge = partial(Gauge, namespace="draftline", registry=self.registry)
        self.responses = counter("responses", "Responses to completion requests.", ["status"])
        self.running = gauge("requests_running", "Requests in the latest step.")
        self.waiting = gauge("requests_waiting", "Requests that wait for a slot or for memory.")
        self.cancelled = counter("requests_cancelled", "Replies cut short by a disconnect.")
        self.cached_tokens = gauge("cached_tokens", "Tokens that the KV caches have memory for.")
        self.generated_tokens = counter("generated_tokens", "Tokens in replies.")
        self.busy_seconds = counter("busy_seconds", "Time spent on steps.")
        # These count finished replies only.
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts.")
        self._reused_tokens = counter("reused_tokens", "Prompt tokens from the prefix cache.")
        self._drafted = counter("drafted_tokens", "Draft tokens proposed.")
        self._accepted = counter("accepted_tokens", "Draft tokens accepted.")
        self._passes = counter("passes", "Verifying passes, counted for each reply in them.")
        self._reply_tokens = counter("reply_tokens", "The tokens of those passes.", registry=None)

        length = gauge("acceptance_length", "Tokens per verifying pass, since the start.")
        length.set_function(partial(_ratio, self._reply_tokens, self._passes))
        speed = gauge("tokens_per_second", "Tokens generated per busy second, since the start.")
        speed.set_function(partial(_ratio, self.generated_tokens, self.busy_seconds))

    def count_reply(self, stats: Stats) -> None:
        self._prompt_tokens.inc(stats.prompt_tokens)
        self._reused_tokens.inc(stats.reused_tokens)
        self._drafted.inc(sum(stats.drafted))
        self._accepted.inc(sum(stats.accepted))
        self._passes.inc(stats.passes)
        self._reply_tokens.inc(stats.generated_tokens)


def _ratio(*counters: Counter) -> float:
    amount, per = (next(iter(counter.collect())).samples[0].value for counter in counters)
    return amount / per if per else 0.0
