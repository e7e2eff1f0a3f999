"""What a training run is asked to do."""

import math
from dataclasses import dataclass

DEFAULT_MINUTES = 30.0
DEFAULT_LAYERS = 3
DEFAULT_BLOCK_SIZE = 8
KINDS = ("dflash", "dflash2", "dspark", "domino")

# What the runtime loads.
_MAX_BLOCK_SIZE = 64
_RANK_MULTIPLE = 32


@dataclass(frozen=True)
class Settings:
    """Everything that shapes the drafter. A run resumes only under equal settings.

    docs/training.md describes each field, under the name of its command-line option.
    """

    kind: str = "dflash"
    rank: int | None = None
    minutes: float | None = None
    steps: int | None = None
    generate_minutes: float | None = None
    answers: int = 4
    skip_answers: int = 0
    max_prompt_tokens: int = 256
    max_answer_tokens: int = 320
    layers: int | None = None
    block_size: int | None = None
    mask_token: int | None = None
    batch_tokens: int | None = None
    learning_rate: float = 2e-3
    seed: int = 0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {self.kind!r}")
        if self.kind == "dflash" and self.rank is not None:
            raise ValueError("rank is the size of a head, and a dflash drafter has none")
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
        if self.rank is not None and self.rank % _RANK_MULTIPLE:
            raise ValueError(f"rank must be a multiple of {_RANK_MULTIPLE}, got {self.rank}")
        if self.block_size is not None and self.block_size > _MAX_BLOCK_SIZE:
            raise ValueError(f"block_size must be at most {_MAX_BLOCK_SIZE}, got {self.block_size}")
        if self.kind != "dflash" and self.block_size == 2:
            raise ValueError(f"{self.kind} links drafts to each other: block_size must exceed 2")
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
    "rank": 1,
    "steps": 1,
    "answers": 1,
    "skip_answers": 0,
    "max_prompt_tokens": 1,
    "max_answer_tokens": 2,
    "layers": 1,
    "block_size": 2,
    "mask_token": 0,
    "batch_tokens": 1,
    "seed": 0,
}
