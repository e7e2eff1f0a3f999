"""Settings for a drafter. All but `lookup` replace those in a block drafter's file."""

from dataclasses import dataclass

from draftline import _core, arguments

_MAX_CONTEXT = 1 << 24
_FLOAT32_RANGE = (1e-30, 1e30)


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    """None keeps what the file says. No option can change the output, only how fast it comes."""

    window: int | None = None  # every layer's sliding window, which bounds the KV cache; 0 is none
    causal: bool | None = None  # whether attention within a draft block is causal
    embedding_scale: float | None = None
    yarn_factor: float | None = None  # 1 turns YaRN off
    yarn_context: int | None = None  # the trained length that `yarn_factor` stretches
    pool: int | None = None  # Domino's candidates (default 2048); 0 is the whole vocabulary
    shortlist: bool | None = None  # draft only the file's common tokens; by default, on the CPU
    lookup: bool | None = None  # whether an n-gram match may replace a draft; by default it may

    def __post_init__(self) -> None:
        for name, least in (("window", 0), ("yarn_context", 1), ("pool", 0)):
            arguments.optional_integer(name, getattr(self, name), least, _MAX_CONTEXT)
        for name in ("causal", "shortlist", "lookup"):
            if (value := getattr(self, name)) is not None:
                arguments.flag(name, value)
        for name, low in (("embedding_scale", _FLOAT32_RANGE[0]), ("yarn_factor", 1.0)):
            if (value := getattr(self, name)) is not None:
                high = _FLOAT32_RANGE[1]
                if not low <= arguments.real(name, value) <= high:
                    raise ValueError(f"{name} must be from {low:g} to {high:g}, not {value}")
        if self.yarn_context is not None and self.yarn_factor is None:
            raise ValueError("yarn_context needs a yarn_factor")

    def native(self) -> _core.DraftOptions:
        return _core.DraftOptions(
            **{name: value for name, value in vars(self).items() if name != "lookup"}
        )
