"""Counts of the work done, in Prometheus's text format."""

from collections import Counter
from dataclasses import dataclass, field

from draftline.reply import Stats


@dataclass
class Metrics:
    """Each field has one thread that writes it."""

    # The event loop's.
    responses: Counter[int] = field(default_factory=Counter)  # to completion requests, by status
    # The worker's.
    running: int = 0
    waiting: int = 0
    cached_tokens: int = 0
    cancelled: int = 0
    generated_tokens: int = 0
    busy_seconds: float = 0.0
    # Also the worker's, over the replies that were finished.
    prompt_tokens: int = 0
    reused_tokens: int = 0
    passes: int = 0
    drafted: int = 0
    accepted: int = 0
    reply_tokens: int = 0

    def count_reply(self, stats: Stats) -> None:
        self.prompt_tokens += stats.prompt_tokens
        self.reused_tokens += stats.reused_tokens
        self.passes += stats.passes
        self.drafted += sum(stats.drafted)
        self.accepted += sum(stats.accepted)
        self.reply_tokens += stats.generated_tokens

    def render(self) -> str:
        acceptance = self.reply_tokens / self.passes if self.passes else 0
        speed = self.generated_tokens / self.busy_seconds if self.busy_seconds else 0
        lines = _heading("responses_total", "Responses to completion requests.")
        for status, count in sorted(self.responses.items()):
            lines.append(f'draftline_responses_total{{status="{status}"}} {count}')
        for name, value, meaning in (
            ("requests_running", self.running, "Requests in the latest step."),
            ("requests_waiting", self.waiting, "Requests that wait for a place or for memory."),
            (
                "requests_cancelled_total",
                self.cancelled,
                "Replies cut short by a client's leaving.",
            ),
            ("cached_tokens", self.cached_tokens, "Tokens that the caches have memory for."),
            ("prompt_tokens_total", self.prompt_tokens, "Tokens in prompts."),
            ("reused_tokens_total", self.reused_tokens, "Tokens in prompts that were cached."),
            ("generated_tokens_total", self.generated_tokens, "Tokens in replies."),
            ("passes_total", self.passes, "Verifying passes, counted for each reply in them."),
            ("drafted_tokens_total", self.drafted, "Drafts made."),
            ("accepted_tokens_total", self.accepted, "Drafts accepted."),
            ("busy_seconds_total", self.busy_seconds, "Time spent on steps."),
            ("acceptance_length", acceptance, "Tokens per verifying pass, since the start."),
            ("tokens_per_second", speed, "Tokens generated per busy second, since the start."),
        ):
            lines += [*_heading(name, meaning), f"draftline_{name} {value}"]
        return "\n".join(lines) + "\n"


def _heading(name: str, meaning: str) -> list[str]:
    kind = "counter" if name.endswith("_total") else "gauge"
    return [f"# HELP draftline_{name} {meaning}", f"# TYPE draftline_{name} {kind}"]
