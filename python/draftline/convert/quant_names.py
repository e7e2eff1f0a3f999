"""The names of the quantization recipes, for commands that must start without NumPy."""

from collections.abc import Sequence

QUANTS = (
    *("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1"),
    *("Q4_K", "Q5_K", "Q6_K", "Q4_K_M", "Q5_K_M"),
)
# `synth` also writes the types that draftline runs but does not quantize real weights to.
RANDOM_QUANTS = (
    *QUANTS,
    *("Q2_K", "Q3_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "IQ1_S", "IQ1_M"),
    *("IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"),
)


def parse_quant(name: str, choices: Sequence[str] = QUANTS) -> str:
    """The entry of `choices` that `name` spells, in either case."""
    if not isinstance(name, str) or name.upper() not in choices:
        raise ValueError(f"unknown quantization {name!r}; choose from {', '.join(choices)}")
    return name.upper()
