"""The settings of a training run. Each is an option of `draftline train`, of the same name."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

DEFAULT_MINUTES = 30.0
DEFAULT_LAYERS = 3
DEFAULT_BLOCK_SIZE = 8
KINDS = ("dflash", "dflash2", "dspark", "domino")

# The runtime's limits.
_MAX_BLOCK_SIZE = 64
_RANK_MULTIPLE = 32


def _setting(help: str, default: object = None, least: int | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least})


@dataclass(frozen=True)
class Settings:
    """A run resumes only under equal settings. Checkpoints store these names, so keep them."""

    kind: str = _setting(f"one of {', '.join(KINDS)}", "dflash")
    rank: int | None = _setting("of the head's token tables (default: by hidden size)", least=1)
    minutes: float | None = _setting(f"wall time of the whole run (default: {DEFAULT_MINUTES:g})")
    steps: int | None = _setting("train for this many steps, instead of by the clock", least=1)
    generate_minutes: float | None = _setting("time for answers (default: a quarter of the run)")
    answers: int = _setting("most answers to each prompt; the first is greedy", 4, least=1)
    skip_answers: int = _setting("leave out each prompt's first answers, for --init", 0, least=0)
    max_prompt_tokens: int = _setting("skip longer prompts", 256, least=1)
    max_answer_tokens: int = _setting("cut answers off here", 320, least=2)
    layers: int | None = _setting(f"the drafter's layers (default: {DEFAULT_LAYERS})", least=1)
    block_size: int | None = _setting(f"drafts plus one (default: {DEFAULT_BLOCK_SIZE})", least=2)
    mask_token: int | None = _setting("id that fills a block (default: a spare token)", least=0)
    batch_tokens: int | None = _setting("per step (default: 12288 on a GPU, else 1024)", least=1)
    learning_rate: float = _setting("peak learning rate", 2e-3)
    seed: int = _setting("seed of every random choice", 0, least=0)

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, got {self.kind!r}")
        if self.kind == "dflash" and self.rank is not None:
            raise ValueError("rank is the size of a head, and a dflash drafter has none")
        if self.minutes is not None and self.steps is not None:
            raise ValueError("give minutes or steps, not both")
        for setting in fields(self):
            name, least = setting.name, setting.metadata["least"]
            value = getattr(self, name)
            if value is not None and least is not None and value < least:
                raise ValueError(f"{name} must be at least {least}, got {value}")
            if isinstance(value, int | float) and least is None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be a positive number, got {value}")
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
