"""A checkpoint's tokenizer.json and chat template as GGUF keys.

GGUF names a splitting scheme where tokenizer.json spells it out, so the scheme is recognized by
its patterns. Anything else is refused, since a near miss would give plausible but wrong ids.
"""

import re
from pathlib import Path
from typing import Any

from draftline.convert.config import Config
from draftline.errors import FormatError, UnsupportedError
from draftline.text.bpe import DIGIT_PATTERN, GPT2_PATTERN, SPLIT_PATTERNS
from draftline.text.sentencepiece import SPACE
from draftline.text.thoughts import VISIBLE_TOKENS
from draftline.text.tokenizer import fallback_template
from draftline.text.vocabulary import MORE_ENDS_KEY, TokenType

FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
    "chat_template.jinja",
    "chat_template.json",
)
UNREADABLE_FILES = ("tokenizer.model", "vocab.json", "tekken.json")
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Gemma 4 flags these as special, but a reply needs them to be understood.
_SHOWN = VISIBLE_TOKENS | {
    *("<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
}


def read_tokenizer(folder: Path, size: int) -> dict[str, Any]:
    """The tokenizer keys for a model whose embedding has `size` rows."""
    if not (folder / "tokenizer.json").is_file():
        for name in UNREADABLE_FILES:
            if (folder / name).exists():
                raise UnsupportedError(
                    f"{folder} has {name} but no tokenizer.json; load the tokenizer with "
                    "transformers and call save_pretrained to make one"
                )
        return {"tokenizer.ggml.model": "none"} | _end_keys(_end_ids(folder, size), ["eos"])

    spec = Config.read(folder / "tokenizer.json")
    settings = Config.read(folder / "tokenizer_config.json", optional=True)
    model = spec.section("model")
    model.require_neutral(
        {"type": "BPE", "continuing_subword_prefix": "", "end_of_word_suffix": ""}
    )
    tokens, types = _tokens(spec, settings, size)
    if model.get("byte_fallback", bool, False):
        keys = _byte_fallback_keys(spec, tokens, types)
    else:
        keys = _byte_level_keys(spec)
    keys |= {"tokens": tokens, "token_type": [int(type) for type in types]}
    keys |= _special_ids(folder, settings, tokens)
    keys.setdefault("add_bos_token", settings.get("add_bos_token", bool, _prepends_token(spec)))
    if "clean_up_tokenization_spaces" in settings:  # for llama.cpp; draftline never alters text
        keys["clean_spaces"] = settings.get("clean_up_tokenization_spaces", bool)

    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    others = [id for id in reversed(_end_ids(folder, size)) if id != keys.get("eos_token_id")]
    metadata |= _end_keys(others, ["eot", "eom"])
    if template := _chat_template(folder, settings):
        metadata["tokenizer.chat_template"] = template
    return metadata


def _tokens(spec: Config, settings: Config, size: int) -> tuple[list[str], list[TokenType]]:
    vocabulary = spec.section("model").get("vocab", dict)
    entries = [(id, text, TokenType.NORMAL) for text, id in vocabulary.items()]
    for values in spec.items("added_tokens", dict, []):
        added = Config(values, spec.source, "added_tokens.")
        entries.append((added.get("id", int), added.get("content", str), _added_type(added)))
    # transformers also adds those that only the settings list.
    taken, listed = {str(id) for id, *_ in entries}, settings.section("added_tokens_decoder")
    for key in listed.values:
        if key not in taken and re.fullmatch("[0-9]{1,9}", key) and int(key) < size:
            added = listed.section(key)
            entries.append((int(key), added.get("content", str), _added_type(added)))

    tokens, types = [f"[PAD{id}]" for id in range(size)], [TokenType.UNUSED] * size
    for id, text, kind in entries:
        if type(id) is not int or not 0 <= id < size:
            problem = f"{text!r:.60} has id {id!r:.60}, but vocab_size is {size}"
            raise FormatError(f"{spec.source}: {problem}")
        tokens[id], types[id] = text, kind
    return tokens, types


def _added_type(added: Config) -> TokenType:
    text = added.get("content", str)
    # Qwen leaves markers such as <|fim_pad|> unflagged; llama.cpp goes by the spelling too.
    control = added.get("special", bool, False) or re.fullmatch(r"<[|\uff5c].*[|\uff5c]>", text)
    return TokenType.CONTROL if control and text not in _SHOWN else TokenType.USER_DEFINED


def _byte_level_keys(spec: Config) -> dict[str, Any]:
    # NFC is let through: GGUF cannot record it, and it leaves nearly all text as it is.
    if any(step.get("type", str) != "NFC" for step in _steps(spec, "normalizer")):
        raise spec.unsupported("normalizer")
    patterns = []
    for step in _steps(spec, "pre_tokenizer"):
        match step.values:
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated"}:
                if step.get("invert", bool, False):
                    raise spec.unsupported("pre_tokenizer")
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT_PATTERN)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2_PATTERN] if step.get("use_regex", bool, True) else []
            case _:
                raise spec.unsupported("pre_tokenizer")
    for name, known in SPLIT_PATTERNS.items():
        if tuple(patterns) == known:
            merges = [" ".join(pair) for pair in _merges(spec)]
            return {"model": "gpt2", "pre": name, "merges": merges, "add_space_prefix": False}
    raise spec.unsupported("pre_tokenizer", f"it is none of {', '.join(SPLIT_PATTERNS)}")


def _byte_fallback_keys(spec: Config, tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    """For SentencePiece or Gemma 4. Also corrects `types`."""
    prefix, gemma = False, "<turn|>" in tokens
    for key in ("normalizer", "pre_tokenizer"):
        for step in _steps(spec, key):
            match step.values:
                case {"type": "Prepend", "prepend": "▁"}:
                    prefix = True
                case {"type": "Metaspace", "replacement": "▁"}:
                    prefix = step.get("prepend_scheme", str, "always") != "never"
                case {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
                    pass
                # Gemma's does nothing, since the normalizer has replaced every space.
                case {"type": "Split", "pattern": {"String": " "}}:
                    gemma = True
                case _:
                    raise spec.unsupported(key)
    for id, token in enumerate(tokens):
        if re.fullmatch("<0x[0-9A-F]{2}>", token):
            types[id] = TokenType.BYTE
    if gemma and not prefix:
        for id, token in enumerate(tokens):
            if types[id] == TokenType.USER_DEFINED and SPACE in token:  # it stands for spaces
                types[id] = TokenType.NORMAL
        merges = [" ".join(pair) for pair in _merges(spec)]
        return {
            "model": "gemma4",
            "merges": merges,
            "add_space_prefix": False,
            "add_bos_token": True,
        }

    # The merges were derived from SentencePiece's scores, so their order gives the scores back.
    ranks: dict[str, int] = {}
    for left, right in _merges(spec):
        ranks.setdefault(left + right, len(ranks))
    scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": prefix}


def _merges(spec: Config) -> list[tuple[str, str]]:
    model, pairs = spec.section("model"), []
    for merge in model.get("merges", list):
        match merge.split(" ") if isinstance(merge, str) else merge:
            case [str(left), str(right)]:
                pairs.append((left, right))
            case _:
                raise model.fault("merges", f"holds {merge!r:.60}, which is not a pair")
    return pairs


def _steps(spec: Config, key: str) -> list[Config]:
    """A stage of the pipeline, which is nothing, one step, or a sequence of steps."""
    stage = spec.section(key)
    for plural in ("normalizers", "pretokenizers", "processors"):
        if plural in stage:
            return [Config(step, spec.source, f"{key}.") for step in stage.items(plural, dict)]
    return [stage] if stage.values else []


def _prepends_token(spec: Config) -> bool:
    for step in _steps(spec, "post_processor"):
        match step.values:
            case {"type": "TemplateProcessing", "single": [{"SpecialToken": _}, *_]}:
                return True
    return False


def _special_ids(folder: Path, settings: Config, tokens: list[str]) -> dict[str, int]:
    config = _model_config(folder)
    spellings = Config.read(folder / "special_tokens_map.json", optional=True).values
    spellings |= settings.values
    ids = {}
    for short, role in _ROLES.items():
        spelling = spellings.get(f"{short}_token")
        if isinstance(spelling, dict):
            spelling = spelling.get("content")
        if spelling in tokens:
            ids[f"{role}_token_id"] = tokens.index(spelling)
        elif listed := _listed_ids(config, f"{short}_token_id", len(tokens)):
            ids[f"{role}_token_id"] = listed[0]
    return ids


def _model_config(folder: Path) -> Config:
    config = Config.read(folder / "config.json")
    return Config(config.section("text_config").values | config.values, config.source)


def _end_ids(folder: Path, size: int) -> list[int]:
    """The tokens at which transformers would stop."""
    generation = Config.read(folder / "generation_config.json", optional=True)
    config = generation if "eos_token_id" in generation else _model_config(folder)
    return _listed_ids(config, "eos_token_id", size)


def _end_keys(ids: list[int], roles: list[str]) -> dict[str, Any]:
    """The first ids fill these roles of GGUF's, and the rest go under draftline's own key."""
    keys = {f"tokenizer.ggml.{role}_token_id": id for role, id in zip(roles, ids, strict=False)}
    surplus = ids[len(roles) :]
    return {**keys, MORE_ENDS_KEY: surplus} if surplus else keys


def _listed_ids(config: Config, key: str, size: int) -> list[int]:
    """One id or a list of them. Out-of-range ids, usually -1, mean that there is no such token."""
    value = config.values.get(key)
    ids = [value] if isinstance(value, int) else config.items(key, int, [])
    return [id for id in ids if 0 <= id < size]


def _chat_template(folder: Path, settings: Config) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        try:
            return file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise FormatError(f"{file}: not UTF-8 text") from None
    if "chat_template" not in settings:  # a multimodal checkpoint may keep it with its processor
        settings = Config.read(folder / "chat_template.json", optional=True)
    if "chat_template" not in settings:
        deepseek = Config.read(folder / "config.json").values.get("model_type") == "deepseek_v4"
        return fallback_template("deepseek4") if deepseek else None
    if not isinstance(settings.values["chat_template"], list):
        return settings.get("chat_template", str)
    for named in settings.items("chat_template", dict):
        if named.get("name") == "default":
            return Config(named, settings.source, "chat_template.").get("template", str)
    return None
