"""BPE by a ranked list of merges. Only this file knows the tokenizers package."""

from collections.abc import Sequence
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from draftline.text.vocabulary import Vocabulary

# From 1.0 a tokenizer is compiled before use, and the model maps the bytes itself.
_COMPILES = hasattr(tokenizers.Tokenizer, "compile")


class Merger:
    """Joins the lowest-ranked pair of neighbours until none is left.

    With `patterns`, the text is cut up by each in turn and spelt in `BYTE_ALPHABET`. Without,
    its characters are merged, and one that has no token falls back to byte tokens. With `whole`,
    a piece that is a token skips the merges.
    """

    def __init__(
        self, vocabulary: Vocabulary, patterns: Sequence[str] = (), *, whole: bool = False
    ) -> None:
        ids = {token: id for id, token in enumerate(vocabulary.tokens)}
        merges = [_split(merge) for merge in vocabulary.array("merges", str)]
        for left, right in merges:
            if not right or left not in ids or right not in ids or left + right not in ids:
                problem = f"joins {left!r:.60} and {right!r:.60}, which need tokens"
                raise vocabulary.fault("merges", problem)

        options: dict[str, Any] = {"ignore_merges": whole, "byte_fallback": not patterns}
        steps: list[Any] = [
            pre_tokenizers.Split(tokenizers.Regex(each), "isolated") for each in patterns
        ]
        if patterns and _COMPILES:
            options["byte_level"] = True
        elif patterns:
            steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
        try:
            tokenizer: Any = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, **options))
        except (TypeError, UnicodeError):
            raise vocabulary.fault("tokens", "must be valid UTF-8") from None
        if steps:
            tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
        self._tokenizer = tokenizer.compile() if _COMPILES else tokenizer

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids


def _split(merge: str) -> tuple[str, str]:
    """Splits at the first space after the first character, as the left part may be a space."""
    left, _, right = merge[1:].partition(" ")
    return merge[:1] + left, right
