"""What a training run is asked to do."""

import math
from dataclasses import dataclass

DEFAULT_MINUTES = 30.0


@dataclass(frozen=True)
class Settings:
    """Everything that shapes the drafter. A run resumes only under equal settings.

    docs/training.md describes each field, under the name of its command-line option.
    """

    minutes: float | None = None
    steps: int | None = None
    generate_minutes: float | None = None
    answers: int = 4
    max_prompt_tokens: int = 256
    max_answer_tokens: int = 320
    layers: int = 3
    block_size: int = 8
    mask_token: int | None = None
    batch_tokens: int | None = None
    learning_rate: float = 2e-3
    seed: int = 0

    def __post_init__(self) -> None:
        if self.minutes is not None and self.steps is not None:
            raise ValueError("give minutes or steps, not both")
        for name in ("minutes", "generate_minutes", "learning_rate"):
            value = getattr(self, name)
            if value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, got {value}")
        for name, least in _LEAST.items():
            value = getattr(self, name)
            if value is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, got {value}")
        if self.generate_minutes is not None and self.generate_seconds >= self.total_seconds:
            raise ValueError("generate_minutes must be less than minutes, which includes it")

    @property
    def total_seconds(self) -> float:
        """The wall time of the whole run; infinite if it is counted in steps."""
        return math.inf if self.steps is not None else 60 * (self.minutes or DEFAULT_MINUTES)

    @property
    def generate_seconds(self) -> float:
        """The time after which no further batch of answers is begun."""
        if self.generate_minutes is None:
            return self.total_seconds / 4
        return 60 * self.generate_minutes


_LEAST = {
    "steps": 1,
    "answers": 1,
    "max_prompt_tokens": 1,
    "max_answer_tokens": 2,
    "layers": 1,
    "block_size": 2,
    "mask_token": 0,
    "batch_tokens": 1,
    "seed": 0,
}
