"""Fill-in-the-middle prompts, in prefix-suffix-middle order, from the vocabulary's own marks."""

from collections.abc import Sequence

from draftline.server.errors import unsupported
from draftline.server.schema import Schema
from draftline.text.tokenizer import Tokenizer

_MARKS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder
    tuple(f"<\uff5cfim▁{name}\uff5c>" for name in ("begin", "hole", "end")),  # DeepSeek
]
_REPOSITORY_MARKS = [("<|repo_name|>", "<|file_sep|>"), ("<repo_name>", "<file_sep>")]


class File(Schema):
    """Other code that the model should see."""

    filename: str = "snippet"
    text: str


def infill_prompt(
    tokenizer: Tokenizer, prefix: str, suffix: str, files: Sequence[File]
) -> list[int]:
    """The texts stay text, even where they spell a mark."""
    if not (marks := _find(tokenizer, _MARKS)):
        raise unsupported("suffix", "with a model that has no fill-in-the-middle tokens, a suffix")
    encode, ids = tokenizer.encode_literal, tokenizer.encode("", add_bos=True)
    if files and (found := _find(tokenizer, _REPOSITORY_MARKS)):
        repository, separator = found
        ids += [repository, *encode("project\n")]
        for file in files:
            ids += [separator, *encode(f"{file.filename}\n{file.text}")]
        ids += [separator, *encode("current\n")]
    else:
        ids += encode("".join(f"{file.text}\n\n" for file in files))
    return [*ids, marks[0], *encode(prefix), marks[1], *encode(suffix), marks[2]]


def _find(tokenizer: Tokenizer, candidates: Sequence[Sequence[str]]) -> list[int]:
    """The ids of the first set of marks of which each is one token."""
    for marks in candidates:
        if len(ids := tokenizer.encode("".join(marks), special=True)) == len(marks):
            return ids
    return []
