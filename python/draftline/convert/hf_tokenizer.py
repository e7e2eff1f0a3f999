"""A checkpoint's tokenizer.json and chat template as GGUF keys.

GGUF names a splitting scheme where tokenizer.json spells it out, so the scheme is recognized by
its patterns. Settings that llama.cpp's keys cannot hold go under draftline's own (see `full_key`).
Anything else is refused, since a near miss would give plausible but wrong ids.
"""

from pathlib import Path
from typing import Any

from draftline.convert.config import Config, check_file
from draftline.errors import FormatError, UnsupportedError
from draftline.text.pre_tokenizers import DIGIT_PATTERN, GPT2_PATTERN, PRE_TOKENIZERS
from draftline.text.thoughts import VISIBLE_TOKENS
from draftline.text.tokenizer import fallback_template
from draftline.text.vocabulary import BYTE_ALPHABET, BYTE_TOKEN, MORE_ENDS_KEY, TokenType, full_key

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
# The steps that a tokenizer with byte fallback may have.
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_NORMALIZERS = [{"type": "NFC"}, {"type": "Prepend", "prepend": "▁"}, _REPLACE]
_RESTORE = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
_DECODERS = [_RESTORE, {"type": "ByteFallback"}, {"type": "Fuse"}]
_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def read_tokenizer(folder: Path, size: int) -> dict[str, Any]:
    """The tokenizer keys for a model whose embedding has `size` rows."""
    if not check_file(folder / "tokenizer.json"):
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
        {"type": "BPE", "continuing_subword_prefix": "", "end_of_word_suffix": "", "dropout": 0}
    )
    settings.require_neutral({"split_special_tokens": False})
    if "added_tokens_decoder" not in settings:  # only then does transformers read the older file
        older = Config.read(folder / "special_tokens_map.json", optional=True)
        settings = older.with_defaults(settings.values)
    named, unnamed = _special_tokens(settings)
    keys = _token_keys(spec, settings, {*named.values(), *unnamed}, size)
    merges = _merges(model)
    if model.get("byte_fallback", bool, False):
        keys |= _byte_fallback_keys(spec, settings, keys["tokens"], merges)
    else:
        keys |= _byte_level_keys(spec)
    keys |= _special_ids(folder, named, keys["tokens"])
    keys |= _post_processor_keys(spec, keys.get("bos_token_id"))
    keys["merges"] = [" ".join(pair) for pair in merges]
    keys["hf.ignore_merges"] = model.get("ignore_merges", bool, False)
    keys["hf.named_tokens"] = [f"{name}={token}" for name, token in named.items()]
    if "clean_up_tokenization_spaces" in settings:  # for llama.cpp; it does not apply to BPE
        keys["clean_spaces"] = settings.get("clean_up_tokenization_spaces", bool)

    metadata = {full_key(key): value for key, value in keys.items()}
    others = [id for id in reversed(_end_ids(folder, size)) if id != keys.get("eos_token_id")]
    metadata |= _end_keys(others, ["eot", "eom"])
    if template := _chat_template(folder, settings):
        metadata["tokenizer.chat_template"] = template
    return metadata


def _special_tokens(settings: Config) -> tuple[dict[str, str], list[str]]:
    """Those with a name such as `pad_token`, which templates get as variables, and the others."""
    values = settings.values
    extra = values.get("extra_special_tokens") or values.get("additional_special_tokens")
    values = values | (extra if isinstance(extra, dict) else {})
    named = {name: _content(token) for name, token in values.items() if name.endswith("_token")}
    unnamed = list(map(_content, extra)) if isinstance(extra, list) else []
    return {name: text for name, text in named.items() if text}, unnamed


def _content(token: object) -> str:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""


def _token_keys(spec: Config, settings: Config, listed: set[str], size: int) -> dict[str, Any]:
    """`listed` holds the tokens that the settings call special."""
    vocabulary = spec.section("model").get("vocab", dict)
    falls_back = spec.section("model").get("byte_fallback", bool, False)
    entries = (Config(each, spec.source) for each in spec.items("added_tokens", dict, []))
    added = {token.get("content", str): token for token in entries}
    ids = vocabulary | {text: token.get("id", int) for text, token in added.items()}
    tokens, types = [f"[PAD{id}]" for id in range(size)], [TokenType.UNUSED] * size
    for text, id in ids.items():
        if type(id) is not int or not 0 <= id < size:
            problem = f"{text!r:.60} has id {id!r:.60}, but vocab_size is {size}"
            raise FormatError(f"{spec.source}: {problem}")
        byte = falls_back and BYTE_TOKEN.fullmatch(text)
        tokens[id], types[id] = text, TokenType.BYTE if byte else TokenType.NORMAL

    # tokenizer_config.json overrides the flags of added tokens, and may add more.
    decoder = settings.section("added_tokens_decoder")
    for key in decoder.values:
        text = decoder.section(key).get("content", str)
        added[text] = decoder.section(key)
        if key.isdecimal() and len(key) < 10 and TokenType.UNUSED in types[int(key) : int(key) + 1]:
            ids.setdefault(text, int(key))
    for text in sorted(listed - added.keys()):
        added[text] = Config({"special": True}, settings.source)

    flags: dict[str, list[int]] = {"lstrip": [], "rstrip": [], "single_word": [], "normalized": []}
    added = {text: token for text, token in added.items() if text in ids}
    for text, token in added.items():
        id, special = ids[text], token.get("special", bool, False)
        if types[id] != TokenType.BYTE:
            hidden = special and text not in _SHOWN
            tokens[id], types[id] = text, TokenType.CONTROL if hidden else TokenType.USER_DEFINED
        for flag, flagged in flags.items():
            flagged += [id] * token.get(flag, bool, flag == "normalized" and not special)
    return {f"hf.{flag}_ids": flagged for flag, flagged in flags.items()} | {
        "tokens": tokens,
        "token_type": [int(type) for type in types],
        "hf.added_ids": [ids[text] for text in added],
        "hf.model_size": max((ids[text] for text in vocabulary), default=-1) + 1,
    }


def _byte_level_keys(spec: Config) -> dict[str, Any]:
    model, normalizers = spec.section("model"), _types(spec, "normalizer")
    if set(normalizers) - {"NFC"}:
        raise spec.unsupported("normalizer")
    if _types(spec, "decoder") not in ([], ["ByteLevel"]):
        raise spec.unsupported("decoder")
    if "unk_token" in model and not model.get("vocab", dict).keys() >= set(BYTE_ALPHABET):
        raise model.unsupported("unk_token", "some bytes have no token")
    steps, patterns = _steps(spec, "pre_tokenizer"), []
    for step in steps:
        match step.values:
            case {"type": type} if (type == "ByteLevel") != (step is steps[-1]):
                raise spec.unsupported("pre_tokenizer", "ByteLevel must be its last step")
            case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": behavior}:
                patterns.append(pattern.replace("\r", r"\r").replace("\n", r"\n"))
                # A pattern that is a pre-tokenizer alone leaves no text unmatched, so keeping only
                # its matches, as Phi-4 does, is the same as isolating them.
                alone = any(row.patterns == (patterns[-1],) for row in PRE_TOKENIZERS.values())
                allowed = [("Isolated", False), *[("Removed", True)] * alone]
                if (behavior, step.get("invert", bool, False)) not in allowed:
                    raise spec.unsupported("pre_tokenizer")
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(DIGIT_PATTERN)
            case {"type": "ByteLevel", "add_prefix_space": False}:
                patterns += [GPT2_PATTERN] if step.get("use_regex", bool, True) else []
            case _:
                raise spec.unsupported("pre_tokenizer")
    for name, known in PRE_TOKENIZERS.items():
        if tuple(patterns) == known.patterns:
            keys = {"model": "gpt2", "pre": name, "add_space_prefix": False}
            return keys | {"hf.normalizers": normalizers}
    raise spec.unsupported("pre_tokenizer", f"it is none of {', '.join(sorted(PRE_TOKENIZERS))}")


def _byte_fallback_keys(
    spec: Config, settings: Config, tokens: list[str], merges: list[tuple[str, str]]
) -> dict[str, Any]:
    """For SentencePiece's BPE, as in Llama 2, and for Gemma 4."""
    normalizers, decoders = _types(spec, "normalizer"), _values(spec, "decoder")
    known = all(step in _NORMALIZERS for step in _values(spec, "normalizer"))
    if not known or len(set(normalizers)) < len(normalizers):
        raise spec.unsupported("normalizer")
    if decoders not in ([], _DECODERS, [*_DECODERS, _STRIP]):
        raise spec.unsupported("decoder")
    scheme, split = "", False
    match _values(spec, "pre_tokenizer"):
        case [{"type": "Metaspace", "replacement": "▁"} as step]:
            default = "always" if step.get("add_prefix_space", True) else "never"
            scheme, split = step.get("prepend_scheme", default), bool(step.get("split", True))
        # Gemma's Split does nothing, since the normalizer has replaced every space.
        case [] | [{"type": "Split", "pattern": {"String": " "}, "invert": False}]:
            scheme = "never" if "Replace" in normalizers else ""
    if scheme not in ("always", "first", "never"):
        raise spec.unsupported("pre_tokenizer")
    prefix = scheme != "never" or "Prepend" in normalizers
    strip = _STRIP in decoders if decoders else prefix
    if settings.get("tokenizer_class", str, "").removesuffix("Fast") == "LlamaTokenizer":
        # This class ignores the steps in tokenizer.json, and builds its own from these settings.
        prefix = strip = settings.get("add_prefix_space", bool, True)
        scheme = "always" if settings.get("legacy", bool, False) else "first"
        normalizers, scheme, split = [], scheme if prefix else "never", False
    keys = {"hf.normalizers": normalizers, "hf.prepend_scheme": scheme, "hf.split_words": split}
    keys |= {"hf.strip": strip, "add_space_prefix": prefix}
    if "<turn|>" in tokens and not prefix:
        return keys | {"model": "gemma4"}

    # llama.cpp needs SentencePiece's scores. The merges were sorted by them, and so give them back.
    ranks: dict[str, int] = {}
    for left, right in merges:
        ranks.setdefault(left + right, len(ranks))
    scores = [-float(ranks.get(token, len(ranks))) for token in tokens]
    return keys | {"model": "llama", "pre": "default", "scores": scores}


def _merges(model: Config) -> list[tuple[str, str]]:
    pairs = []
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
    for plural in ("normalizers", "pretokenizers", "processors", "decoders"):
        if plural in stage:
            return [Config(step, spec.source, f"{key}.") for step in stage.items(plural, dict)]
    return [stage] if stage.values else []


def _values(spec: Config, key: str) -> list[dict[str, Any]]:
    return [step.values for step in _steps(spec, key)]


def _types(spec: Config, key: str) -> list[str]:
    return [step.get("type", str) for step in _steps(spec, key)]


def _post_processor_keys(spec: Config, bos: int | None) -> dict[str, Any]:
    """The tokens that go around a plain prompt."""
    before: list[int] = []
    after: list[int] = []
    for step in _steps(spec, "post_processor"):
        if step.get("type", str) == "TemplateProcessing":
            side = before
            for piece in step.items("single", dict):
                match piece:
                    case {"SpecialToken": {"id": str(name)}}:
                        side += step.section("special_tokens").section(name).items("ids", int)
                    case _:
                        side = after
        elif step.get("type", str) != "ByteLevel":
            raise spec.unsupported("post_processor")
    if before not in ([], [bos]):
        raise spec.unsupported("post_processor", "only the bos_token may precede a text")
    return {"add_bos_token": bool(before), "hf.suffix_ids": after}


def _special_ids(folder: Path, named: dict[str, str], tokens: list[str]) -> dict[str, int]:
    config, ids = _model_config(folder), {}
    for short, role in _ROLES.items():
        if (spelling := named.get(f"{short}_token")) in tokens:
            ids[f"{role}_token_id"] = tokens.index(spelling)
        elif listed := _listed_ids(config, f"{short}_token_id", len(tokens)):
            ids[f"{role}_token_id"] = listed[0]
    return ids


def _model_config(folder: Path) -> Config:
    config = Config.read(folder / "config.json", optional=True)  # an adapter has none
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
    if check_file(file := folder / "chat_template.jinja"):
        try:
            return file.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError:
            raise FormatError(f"{file}: not UTF-8 text") from None
    if "chat_template" not in settings:  # a multimodal checkpoint may keep it with its processor
        settings = Config.read(folder / "chat_template.json", optional=True)
    if "chat_template" not in settings:
        deepseek = _model_config(folder).values.get("model_type") == "deepseek_v4"
        return fallback_template("deepseek4") if deepseek else None
    if not isinstance(settings.values["chat_template"], list):
        return settings.get("chat_template", str)
    for named in settings.items("chat_template", dict):
        if named.get("name") == "default":
            return Config(named, settings.source, "chat_template.").get("template", str)
    return None
