"""Small tokenizers, as vocabulary-only GGUF files and as a checkpoint's tokenizer.json."""

import json

from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Reference

from draftline.convert.writer import write_gguf
from draftline.synth import tiny_vocabulary
from draftline.text.tokenizer import Tokenizer

TEXTS = [
    "",
    " ",
    "the cat sat on the mat",
    "  It's 12345 o'clock;\tWE'LL see...\r\n\r\n  then   stop  ",
    "naïve café, 中文, 🐢거북이",
    "x = f(a_1, b)[0] ** 2.50\n\n\n",
]

SENTENCEPIECE_SCORES = {
    **{"▁": -1.0, "a": -2.0, "b": -3.0, "c": -4.0},
    **{"bc": -5.0, "ab": -6.0, "▁a": -7.0, "cc": -8.0, "▁ab": -9.0},
}

GEMMA_MARKERS = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>"]
GEMMA_MARKERS += ["<|channel>", "<channel|>", "<|tool_response>"]
GEMMA_MERGES = ["b c", "a b", "▁ a", "▁a b", "c c", "\n \n", "▁ ▁", ". ."]
GEMMA_PIECES = [*"▁abc\n.", *(merge.replace(" ", "") for merge in GEMMA_MERGES), "\n\n\n", "</s>"]
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def write_vocabulary(path, metadata, **changes):
    """A Tokenizer from GGUF keys. Keywords set `tokenizer.ggml.*` keys, and None removes one."""
    keys = {"general.architecture": "llama"} | metadata
    if "template" in changes:
        keys["tokenizer.chat_template"] = changes.pop("template")
    keys |= {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    write_gguf(path, {key: value for key, value in keys.items() if value is not None}, [])
    return Tokenizer(path)


def byte_pair(folder, **changes):
    """The tiny models' tokenizer."""
    return write_vocabulary(folder / "bpe.gguf", tiny_vocabulary.metadata(), **changes)


def sentencepiece(folder, **changes):
    """Llama 2's layout of special and byte tokens, followed by SENTENCEPIECE_SCORES."""
    keys = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *BYTE_TOKENS, *SENTENCEPIECE_SCORES],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(SENTENCEPIECE_SCORES),
        "scores": [0.0] * 259 + list(SENTENCEPIECE_SCORES.values()),
    }
    return write_vocabulary(folder / "spm.gguf", {}, **(keys | changes))


def gemma(folder, **changes):
    """As an early Gemma 4 file: every marker is a control token, and BOS is not asked for."""
    keys = {
        "model": "gemma4",
        "tokens": [*GEMMA_MARKERS, *BYTE_TOKENS, *GEMMA_PIECES],
        "token_type": [3] * len(GEMMA_MARKERS) + [6] * 256 + [1] * len(GEMMA_PIECES),
        "merges": GEMMA_MERGES,
        "add_bos_token": False,
    }
    return write_vocabulary(folder / "gemma.gguf", {}, **(keys | changes))


def build_gemma(folder):
    """Saves that vocabulary with transformers' own class, and returns the tokenizer inside."""
    from transformers import GemmaTokenizer

    tokens = [*GEMMA_MARKERS, *BYTE_TOKENS, *GEMMA_PIECES, "<unk>", "<mask>"]
    tokenizer = GemmaTokenizer(
        vocab={token: id for id, token in enumerate(tokens)},
        merges=[tuple(merge.split(" ")) for merge in GEMMA_MERGES],
        extra_special_tokens=GEMMA_MARKERS[3:],
    )
    tokenizer.save_pretrained(folder)
    return tokenizer.backend_tokenizer


def train_byte_level(folder, *, pattern=None, bos=False):
    """Saves and returns a tokenizer of under 400 tokens that splits by `pattern`, or as SmolLM2.

    A list of patterns is applied in turn.
    """
    reference = Reference(models.BPE())
    if pattern is None:
        splits = [pre_tokenizers.Digits(individual_digits=True)]
    else:
        patterns = [pattern] if isinstance(pattern, str) else pattern
        splits = [pre_tokenizers.Split(Regex(each), "isolated") for each in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    reference.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    trainer = trainers.BpeTrainer(
        vocab_size=380,
        special_tokens=["<s>", "</s>", "<turn>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    reference.train_from_iterator(TEXTS, trainer)
    reference.add_tokens(["<think>"])
    return _save(reference, folder, bos)


def build_byte_fallback(folder):
    """Saves and returns SENTENCEPIECE_SCORES in the form that Llama 2's tokenizer.json has."""
    tokens = ["<unk>", "<s>", "</s>", *BYTE_TOKENS, *SENTENCEPIECE_SCORES]
    merges = [("b", "c"), ("a", "b"), ("▁", "a"), ("c", "c"), ("▁", "ab"), ("▁a", "b")]
    ids = {token: id for id, token in enumerate(tokens)}
    reference = Reference(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    reference.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    reference.add_special_tokens(tokens[:3])
    return _save(reference, folder, bos=True)


def _save(reference, folder, bos):
    if bos:
        reference.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", reference.token_to_id("<s>"))]
        )
    reference.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return reference
