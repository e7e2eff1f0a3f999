"""Small tokenizers, as vocabulary-only GGUF files and as a checkpoint's tokenizer.json."""

import json

from tokenizers import Regex, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers import Tokenizer as Reference

from draftline.files import tiny_vocabulary
from draftline.files.writer import write_gguf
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
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    keys = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *byte_tokens, *SENTENCEPIECE_SCORES],
        "token_type": [2, 3, 3] + [6] * 256 + [1] * len(SENTENCEPIECE_SCORES),
        "scores": [0.0] * 259 + list(SENTENCEPIECE_SCORES.values()),
    }
    return write_vocabulary(folder / "spm.gguf", {}, **(keys | changes))


def train_byte_level(folder, *, pattern=None, bos=False):
    """Saves and returns a tokenizer of under 400 tokens that splits by `pattern`, or as SmolLM2."""
    reference = Reference(models.BPE())
    if pattern is None:
        first = pre_tokenizers.Digits(individual_digits=True)
    else:
        first = pre_tokenizers.Split(Regex(pattern), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    reference.pre_tokenizer = pre_tokenizers.Sequence([first, to_bytes])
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
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{n:02X}>" for n in range(256)), *SENTENCEPIECE_SCORES]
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
