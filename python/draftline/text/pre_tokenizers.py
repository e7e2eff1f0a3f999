"""The pre-tokenizers of byte-level BPE, which cut a text into the pieces that are merged.

A GGUF file only names its pre-tokenizer, in `tokenizer.ggml.pre`. The patterns are spelled as in
the models' own tokenizer.json, by which conversion recognizes them.
"""

from typing import NamedTuple


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # each splits the pieces that the one before left
    ignore_merges: bool = False  # a piece that is a token is taken whole
    adds_bos: bool = False  # in a file that has no `add_bos_token`


DIGIT_PATTERN = r"\p{N}"
GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_BEFORE_WORD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _words(word: str, number: str, not_symbol: str) -> tuple[str]:
    """The pattern of Llama 3 and Qwen, which differ only in these three classes."""
    symbols = rf" ?[^\s{not_symbol}]+[\r\n]*"
    return ("|".join([_CONTRACTION, _BEFORE_WORD + word, number, symbols, _SPACES]),)


def _cased_words(suffix: str, number: str) -> tuple[str]:
    """The pattern of o200k and Tekken, which also cuts camelCase."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    words = [_BEFORE_WORD + word + suffix for word in (f"{upper}*{lower}+", f"{upper}+{lower}*")]
    return ("|".join([*words, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", _SPACES]),)


_LLAMA3 = _words(r"\p{L}+", r"\p{N}{1,3}", r"\p{L}\p{N}")
_HAN_TO_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_CASED_LETTERS = (  # most of Unicode's
    "A-Za-z\xb5\xc0-\xd6\xd8-\xf6\xf8-\u01ba\u01bc-\u01bf\u01c4-\u0293\u0295-\u02af\u0370-\u0373"
    "\u0376\u0377\u037b-\u037d\u037f\u0386\u0388-\u038a\u038c\u038e-\u03a1\u03a3-\u03f5"
    "\u03f7-\u0481\u048a-\u052f\u0531-\u0556\u10a0-\u10c5\u13a0-\u13f5\u13f8-\u13fd\u1c90-\u1cba"
    "\u1cbd-\u1cbf\u1d00-\u1d2b\u1d6b-\u1d77\u1d79-\u1d9a\u1e00-\u1f15\u1f18-\u1f1d\u1f20-\u1f45"
    "\u1f48-\u1f4d\u1f50-\u1f57\u1f59\u1f5b\u1f5d\u1f5f-\u1f7d\u1f80-\u1fb4\u1fb6-\u1fbc\u1fbe"
    "\u1fc2-\u1fc4\u1fc6-\u1fcc\u1fd0-\u1fd3\u1fd6-\u1fdb\u1fe0-\u1fec\u1ff2-\u1ff4\u1ff6-\u1ffc"
    "\u2102\u2107\u210a-\u2113\u2115\u2119-\u211d\u2124\u2126\u2128\u212a-\u212d\u212f-\u2134"
    "\u2139\u213c-\u213f\u2145-\u2149\u214e\u2183\u2184\u2c00-\u2c7b\u2c7e-\u2ce4\u2ceb-\u2cee"
    "\u2cf2\u2cf3\ua640-\ua66d\ua680-\ua69b\ua722-\ua76f\ua771-\ua787\ua78b-\ua78e\uab70-\uabbf"
    "\ufb00-\ufb06\ufb13-\ufb17\uff21-\uff3a\uff41-\uff5a\U00010400-\U0001044f"
    "\U000104b0-\U000104d3\U000104d8-\U000104fb\U00010c80-\U00010cb2\U00010cc0-\U00010cf2"
    "\U000118a0-\U000118df\U0001e900-\U0001e943"
)
_DEEPSEEK_LLM = (
    r"[\r\n]",
    rf"\s?[{_CASED_LETTERS}]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    _HAN_TO_HANGUL,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",  # Han and kana
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)

# Conversion writes the first name that has a checkpoint's patterns.
_TABLE = {
    "gpt-2 mpt phi-2 olmo": PreTokenizer((GPT2_PATTERN,)),
    "smollm starcoder refact command-r": PreTokenizer((DIGIT_PATTERN, GPT2_PATTERN)),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(_LLAMA3, True, True),
    "glm4 glm5": PreTokenizer(_LLAMA3, ignore_merges=True),
    "dbrx smaug-bpe chatglm-bpe": PreTokenizer(_LLAMA3),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_words(r"\p{L}+", r"\p{N}", r"\p{L}\p{N}")),
    "qwen35": PreTokenizer(_words(r"[\p{L}\p{M}]+", r"\p{N}", r"\p{L}\p{M}\p{N}")),
    "gpt-4o llama4 minimax-m2": PreTokenizer(_cased_words(f"{_CONTRACTION}?", r"\p{N}{1,3}")),
    "tekken pixtral": PreTokenizer(_cased_words("", r"\p{N}"), True, True),
    "joyai-llm deepseek-v3": PreTokenizer(_DEEPSEEK_V3),
    "deepseek-llm": PreTokenizer(_DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_TO_HANGUL, DIGIT_PATTERN)
    ),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2_PATTERN, "[0-9][0-9][0-9]")),
}
PRE_TOKENIZERS = {name: row for names, row in _TABLE.items() for name in names.split()}

# For files that name none, or only "default", as Ollama's and the oldest do.
BY_ARCHITECTURE = {"gptoss": "gpt-4o", "mistral3": "tekken", "lfm2": "lfm2", "lfm2moe": "lfm2"}
