"""BPE by a ranked list of merges, over bytes (GGUF's "gpt2") or over characters."""

import re
from collections.abc import Callable

import tokenizers
from tokenizers import pre_tokenizers

from draftline.errors import UnsupportedError
from draftline.text.pre_tokenizers import BY_ARCHITECTURE, PRE_TOKENIZERS, PreTokenizer
from draftline.text.vocabulary import SPACE, Vocabulary

Encoder = Callable[[str], list[int]]


def pre_tokenizer(vocabulary: Vocabulary) -> PreTokenizer:
    if (name := vocabulary.value("pre", str, "default")) == "default":
        is_llama3 = vocabulary.added.get("<|start_header_id|>") == 128006
        name = "llama-bpe" if is_llama3 else BY_ARCHITECTURE.get(vocabulary.architecture, "")
    if not name:  # llama.cpp would guess, and warn that the text will suffer
        raise UnsupportedError(
            f"{vocabulary.source} names no pre-tokenizer (tokenizer.ggml.pre), so its text cannot "
            "be split as in training; use a newer conversion of the model"
        )
    if name not in PRE_TOKENIZERS:
        raise UnsupportedError(
            f"{vocabulary.source}: the pre-tokenizer {name!r:.60} (tokenizer.ggml.pre) is not "
            f"supported; known ones are {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    return PRE_TOKENIZERS[name]


def byte_level_encoder(vocabulary: Vocabulary) -> Encoder:
    patterns, ignore_merges, _ = pre_tokenizer(vocabulary)
    splits = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return _encoder(vocabulary, [*splits, to_bytes], ignore_merges)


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
