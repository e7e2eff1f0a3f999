"""Byte-level BPE, which GGUF calls "gpt2", on the tokenizers package."""

import tokenizers
from tokenizers import pre_tokenizers

from draftline.errors import UnsupportedError
from draftline.text.vocabulary import BYTE_ALPHABET, Vocabulary

DIGIT_PATTERN = r"\p{N}"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _word_pattern(word: str, number: str, not_symbol: str) -> str:
    """The pattern of Llama 3 and Qwen, which differ only in these three classes."""
    contraction = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    symbols = rf" ?[^\s{not_symbol}]+[\r\n]*"
    spaces = r"\s*[\r\n]+|\s+(?!\S)|\s+"
    return "|".join([contraction, r"[^\r\n\p{L}\p{N}]?" + word, number, symbols, spaces])


# By `tokenizer.ggml.pre`. Each pattern cuts up the pieces that the one before it left.
SPLIT_PATTERNS: dict[str, tuple[str, ...]] = {
    "gpt-2": (GPT2_PATTERN,),
    "smollm": (DIGIT_PATTERN, GPT2_PATTERN),
    "llama-bpe": (_word_pattern(r"\p{L}+", r"\p{N}{1,3}", r"\p{L}\p{N}"),),
    "qwen2": (_word_pattern(r"\p{L}+", r"\p{N}", r"\p{L}\p{N}"),),
    "qwen35": (_word_pattern(r"[\p{L}\p{M}]+", r"\p{N}", r"\p{L}\p{M}\p{N}"),),
}
_ALIASES = {"llama3": "llama-bpe", "llama-v3": "llama-bpe", "deepseek-r1-qwen": "qwen2"}
_BYTES = {character: bytes([byte]) for byte, character in enumerate(BYTE_ALPHABET)}


class BytePairCodec:
    adds_space_prefix = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        name = vocabulary.value("pre", str, "")
        scheme = _ALIASES.get(name, name)
        if scheme not in SPLIT_PATTERNS:
            raise UnsupportedError(
                f"{vocabulary.source}: the pre-tokenizer {name!r} (tokenizer.ggml.pre) is not "
                f"supported; known ones are {', '.join([*SPLIT_PATTERNS, *_ALIASES])}"
            )
        self.adds_bos_by_default = scheme == "llama-bpe"

        ids = {token: id for id, token in enumerate(vocabulary.tokens)}
        merges = [_split_merge(merge) for merge in vocabulary.array("merges", str)]
        for left, right in merges:
            if left not in ids or right not in ids or left + right not in ids:
                raise vocabulary.fault("merges", f"joins {left!r} and {right!r}, which need tokens")
        try:
            # Llama 3 takes a piece that is a token whole, even if no merges lead to it.
            model = tokenizers.models.BPE(ids, merges, ignore_merges=scheme == "llama-bpe")
        except (TypeError, UnicodeError):
            raise vocabulary.fault("tokens", "must be valid UTF-8") from None
        splits = [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
            for pattern in SPLIT_PATTERNS[scheme]
        ]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self._tokenizer = tokenizers.Tokenizer(model)
        self._tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self._tokenizer.encode(text, add_special_tokens=False).ids
        return ids

    def spell(self, token: str) -> bytes:
        """The text of a normal token."""
        return b"".join(_BYTES.get(character) or character.encode() for character in token)


def _split_merge(merge: str) -> tuple[str, str]:
    """Splits at the first space after the first character, as the left part may be a space."""
    left, _, right = merge[1:].partition(" ")
    return merge[:1] + left, right
