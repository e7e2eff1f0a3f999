"""The byte-level BPE tokenizer and ChatML template that the tiny models share."""

from itertools import chain, islice, product
from typing import Any

from draftline.text.vocabulary import BYTE_ALPHABET, TokenType

SIZE = 509  # prime, so no tile size divides it
MASK = 3

_CONTROL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|mask|>"]
_USER_DEFINED = ["<think>", "</think>"]
_UNUSED = 2  # real embedding tables are padded too

_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}"
    "<|im_start|>assistant\n"
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
    "{% endif %}"
)


def metadata(size: int = SIZE) -> dict[str, Any]:
    """A larger `size` adds made-up words of two and three syllables, for a full-size shape."""
    # Syllables and word beginnings, so that ordinary text takes merges of merges.
    pairs = list(product("tnshrdlcmwfgypbvk", "eaoiu"))
    space, syllables = BYTE_ALPHABET[ord(" ")], list(map("".join, pairs))
    starts = [prefix + syllable for syllable in syllables for prefix in ("", space)]
    every_merge = chain(
        pairs,
        product(space, syllables),
        product("eaoiu", "tnshrdlcmwfgypbvk"),
        product(starts, syllables),
        product(map("".join, product(starts, syllables)), syllables),
    )
    count = size - len(_CONTROL) - len(_USER_DEFINED) - len(BYTE_ALPHABET) - _UNUSED
    merges = list(islice(every_merge, count))
    groups = {
        TokenType.CONTROL: _CONTROL,
        TokenType.USER_DEFINED: _USER_DEFINED,
        TokenType.NORMAL: [*BYTE_ALPHABET, *(left + right for left, right in merges)],
        TokenType.UNUSED: [f"[PAD{id}]" for id in range(size - _UNUSED, size)],
    }
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": [token for group in groups.values() for token in group],
        "tokenizer.ggml.token_type": [int(type) for type, group in groups.items() for _ in group],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in merges],
        "tokenizer.ggml.bos_token_id": _CONTROL.index("<|endoftext|>"),
        "tokenizer.ggml.eos_token_id": _CONTROL.index("<|im_end|>"),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": _TEMPLATE,
    }
