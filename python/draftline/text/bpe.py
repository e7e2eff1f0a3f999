"""Byte-level BPE, which GGUF calls "gpt2"."""

from draftline.errors import UnsupportedError
from draftline.text.merges import Merger
from draftline.text.vocabulary import BYTE_ALPHABET, Vocabulary

DIGIT_PATTERN = r"\p{N}"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DEEPSEEK_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
)
_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"


def _word_pattern(word: str, number: str, not_symbol: str) -> str:
    """The pattern of Llama 3 and Qwen, which differ only in these three classes."""
    contraction = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
    symbols = rf" ?[^\s{not_symbol}]+[\r\n]*"
    return "|".join([contraction, r"[^\r\n\p{L}\p{N}]?" + word, number, symbols, _SPACES])


# By `tokenizer.ggml.pre`. Each pattern cuts up the pieces that the one before it left.
SPLIT_PATTERNS: dict[str, tuple[str, ...]] = {
    "gpt-2": (GPT2_PATTERN,),
    "smollm": (DIGIT_PATTERN, GPT2_PATTERN),
    "llama-bpe": (_word_pattern(r"\p{L}+", r"\p{N}{1,3}", r"\p{L}\p{N}"),),
    "qwen2": (_word_pattern(r"\p{L}+", r"\p{N}", r"\p{L}\p{N}"),),
    "qwen35": (_word_pattern(r"[\p{L}\p{M}]+", r"\p{N}", r"\p{L}\p{M}\p{N}"),),
    "joyai-llm": (r"\p{N}{1,3}", _HAN_AND_KANA, _DEEPSEEK_WORDS),
}
_ALIASES = {
    "llama3": "llama-bpe",
    "llama-v3": "llama-bpe",
    "deepseek-r1-qwen": "qwen2",
    "deepseek-v3": "joyai-llm",
}
_BYTES = {character: bytes([byte]) for byte, character in enumerate(BYTE_ALPHABET)}


class BytePairCodec:
    adds_space_prefix = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        name = vocabulary.value("pre", str, "")
        scheme = _ALIASES.get(name, name)
        if scheme not in SPLIT_PATTERNS:
            raise UnsupportedError(
                f"{vocabulary.source}: the pre-tokenizer {name!r:.60} (tokenizer.ggml.pre) is not "
                f"supported; known ones are {', '.join([*SPLIT_PATTERNS, *_ALIASES])}"
            )
        self.adds_bos_by_default = scheme == "llama-bpe"

        # Llama 3 takes a piece that is a token whole, even if no merges lead to it.
        self._merger = Merger(vocabulary, SPLIT_PATTERNS[scheme], whole=scheme == "llama-bpe")

    def encode(self, text: str) -> list[int]:
        return self._merger.encode(text)

    def spell(self, token: str) -> bytes:
        """The text of a normal token."""
        return b"".join(_BYTES.get(character) or character.encode() for character in token)
