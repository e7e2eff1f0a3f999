"""The names of the quantization recipes, for commands that must start without NumPy."""

from collections.abc import Sequence

# Each recipe's label in `general.file_type`, which has its own numbering.
_FILE_TYPES = {
    "F32": 0,
    "F16": 1,
    "BF16": 32,
    "Q8_0": 7,
    "Q4_0": 2,
    "Q4_1": 3,
    "Q5_0": 8,
    "Q5_1": 9,
    "Q4_K": 14,
    "Q5_K": 16,
    "Q6_K": 18,
    "Q4_K_M": 15,
    "Q5_K_M": 17,
}
QUANTS = tuple(_FILE_TYPES)
# Types that draftline runs but does not quantize real weights to.
_RANDOM_FILE_TYPES = {
    **{"Q2_K": 10, "Q3_K": 11, "IQ4_NL": 25, "IQ4_XS": 30, "MXFP4": 38, "NVFP4": 39},
    **{"IQ1_S": 24, "IQ1_M": 31, "IQ2_XXS": 19, "IQ2_XS": 20, "IQ2_S": 28},
    **{"IQ3_XXS": 23, "IQ3_S": 26, "TQ1_0": 36, "TQ2_0": 37},
}
RANDOM_QUANTS = (*QUANTS, *_RANDOM_FILE_TYPES)
FILE_TYPES = _FILE_TYPES | _RANDOM_FILE_TYPES


def parse_quant(name: str, choices: Sequence[str] = QUANTS) -> str:
    """The entry of `choices` that `name` spells, in either case."""
    if not isinstance(name, str) or name.upper() not in choices:
        raise ValueError(f"unknown quantization {name!r}; choose from {', '.join(choices)}")
    return name.upper()
