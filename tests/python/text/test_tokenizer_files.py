"""Tokenizers, templates and prompts as their publishers and users save them."""

import codecs
import json

import pytest

from draftline.convert.hf_tokenizer import read_tokenizer
from draftline.errors import FormatError
from draftline.text.prompts import Prompt, read_prompts
from support import vocabularies

HELLO = [{"role": "user", "content": "a"}]
QWEN35_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# DeepSeek's file has real line breaks in its patterns, where others have escapes.
DEEPSEEK_PATTERNS = [
    "\\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "modèle 模型").mkdir()
    (folder / "config.json").write_text("{}")
    return folder


def convert(folder):
    metadata = read_tokenizer(folder, 400)
    return metadata, vocabularies.write_vocabulary(folder / "vocabulary.gguf", metadata)


@pytest.mark.parametrize(
    ("pattern", "pre"), [(QWEN35_PATTERN, "qwen35"), (DEEPSEEK_PATTERNS, "joyai-llm")]
)
def test_a_scheme_is_known_by_its_patterns(folder, pattern, pre):
    reference = vocabularies.train_byte_level(folder, pattern=pattern)
    metadata, tokenizer = convert(folder)
    assert metadata["tokenizer.ggml.pre"] == pre
    for text in vocabularies.TEXTS:
        assert tokenizer.encode_prompt(text) == reference.encode(text).ids


def test_gemma_gives_the_same_ids_after_conversion(folder):
    pytest.importorskip("transformers")
    reference = vocabularies.build_gemma(folder)
    metadata, tokenizer = convert(folder)
    assert metadata["tokenizer.ggml.model"] == "gemma4"
    for text in [*vocabularies.TEXTS[:-1], "<|turn>abc  ab ccc\n\n<turn|> a</s>"]:
        expected = reference.encode(text, add_special_tokens=False).ids
        assert tokenizer.encode_prompt(text) == [2, *expected]
    assert metadata["tokenizer.ggml.token_type"][:9] == [3] * 6 + [4] * 3
    assert tokenizer.end_tokens == {1, 4, 8}


def test_a_conversion_without_draftlines_tokenizer_keys_still_opens(folder):
    """As files of format version 1 were first written: scores, and no merges."""
    reference = vocabularies.build_byte_fallback(folder)
    metadata = {key: value for key, value in convert(folder)[0].items() if ".ggml." in key}
    tokenizer = vocabularies.write_vocabulary(folder / "first.gguf", metadata, merges=None)
    for text in [*vocabularies.TEXTS, "abc ab</s>ccc cab"]:
        assert tokenizer.encode_prompt(text) == reference.encode(text).ids


def test_a_multimodal_checkpoint_keeps_its_parts_elsewhere(folder):
    vocabularies.train_byte_level(folder)
    added = {"added_tokens_decoder": {"399": {"content": "<late>", "special": True}}}
    (folder / "tokenizer_config.json").write_text(json.dumps(added))
    (folder / "config.json").write_text('{"text_config": {"eos_token_id": 2}}')
    (folder / "chat_template.json").write_text('{"chat_template": "<late>"}')
    tokenizer = convert(folder)[1]
    assert (tokenizer.eos_token, tokenizer.encode_chat(HELLO)) == (2, [399])


def test_only_deepseek_v4_is_given_a_template(folder):
    vocabularies.train_byte_level(folder)
    assert "tokenizer.chat_template" not in convert(folder)[0]
    (folder / "config.json").write_text('{"model_type": "deepseek_v4"}')
    assert convert(folder)[1].chat_template.render(HELLO).endswith("Assistant\uff5c></think>")


def test_a_bom_and_crlf_change_nothing(folder):
    vocabularies.train_byte_level(folder)
    (folder / "chat_template.jinja").write_bytes("é\n{{ messages[0].content }}\n".encode())
    clean = convert(folder)[0]
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert convert(folder)[0] == clean
    (folder / "chat_template.jinja").write_bytes(b"\xe9")
    with pytest.raises(FormatError, match=r"chat_template\.jinja: not UTF-8"):
        convert(folder)


def test_a_prompt_file_as_an_editor_saves_it(folder):
    path = folder / "prompts.jsonl"
    path.write_bytes('\ufeff\r\n{"prompt": "é"}\r\n \r\n{"prompt": "b"}\r\n\r\n'.encode())
    assert read_prompts(path) == [Prompt("é"), Prompt("b")]
    path.write_text("[" * 100_000)
    with pytest.raises(FormatError, match="line 1, record 1: too deeply nested"):
        read_prompts(path)
