"""BPE by a ranked list of merges, over bytes (GGUF's "gpt2") or over characters."""

import re
from collections.abc import Callable

import tokenizers
from tokenizers import pre_tokenizers

from draftline.errors import UnsupportedError
from draftline.text.vocabulary import SPACE, Vocabulary

Encoder = Callable[[str], list[int]]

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


# The pre-tokenizers, by `tokenizer.ggml.pre`. Each pattern splits the pieces of the one before.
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


def pre_tokenizer_name(vocabulary: Vocabulary) -> str:
    name = vocabulary.value("pre", str, "")
    return _ALIASES.get(name, name)


def byte_level_encoder(vocabulary: Vocabulary) -> Encoder:
    if (name := pre_tokenizer_name(vocabulary)) not in SPLIT_PATTERNS:
        raise UnsupportedError(
            f"{vocabulary.source}: the pre-tokenizer {name!r:.60} (tokenizer.ggml.pre) is not "
            f"supported; known ones are {', '.join([*SPLIT_PATTERNS, *_ALIASES])}"
        )
    patterns = map(tokenizers.Regex, SPLIT_PATTERNS[name])
    splits = [pre_tokenizers.Split(pattern, "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _encoder(vocabulary, [*splits, to_bytes], ignore_merges=name == "llama-bpe")


def byte_fallback_encoder(vocabulary: Vocabulary) -> Encoder:
    """Writes spaces as SentencePiece does. A character with no token becomes byte tokens."""
    vocabulary.byte_ids()  # without all of them, text would be dropped in silence
    split = vocabulary.value("hf.split_words", bool, False)
    encode = _encoder(vocabulary, [pre_tokenizers.Metaspace(SPACE, "never", split)])
    if vocabulary.from_transformers:
        return encode
    # llama.cpp merges Gemma 4's text line by line, and looks runs of line breaks up whole.
    breaks = {token: [id] for id, token in enumerate(vocabulary.tokens) if token.startswith("\n")}
    return lambda text: [
        id for run in re.findall(r"\n+|[^\n]+", text) for id in breaks.get(run) or encode(run)
    ]


def _encoder(
    vocabulary: Vocabulary, steps: list[pre_tokenizers.PreTokenizer], ignore_merges: bool = False
) -> Encoder:
    """`ignore_merges` takes a piece that is a token whole, even if no merges lead to it."""
    size = vocabulary.value("hf.model_size", int, len(vocabulary.tokens))
    ids = {token: id for id, token in enumerate(vocabulary.tokens[:size])}
    # Ordinary text must never merge into markup.
    markup = {token for token in vocabulary.markup if len(token) > 1}
    merges = []
    for merge in vocabulary.array("merges", str, [] if vocabulary.from_transformers else None):
        space = merge.find(" ", 1)  # the left part may itself be a space
        left, right = merge[:space], merge[space + 1 :]
        if space < 0 or left not in ids or right not in ids or left + right not in ids:
            raise vocabulary.fault("merges", f"joins {left!r:.60} and {right!r:.60} without tokens")
        if markup.isdisjoint((left, right, left + right)):
            merges.append((left, right))
    try:
        model = tokenizers.models.BPE(
            {token: id for token, id in ids.items() if token not in markup},
            merges,
            byte_fallback=vocabulary.model != "gpt2",
            ignore_merges=vocabulary.value("hf.ignore_merges", bool, ignore_merges),
        )
    except (TypeError, UnicodeError):
        raise vocabulary.fault("tokens", "must be valid UTF-8") from None
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    return lambda text: tokenizer.encode(text).ids
