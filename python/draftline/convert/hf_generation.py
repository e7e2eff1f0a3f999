"""A checkpoint's generation_config.json as GGUF keys. Its end tokens are `hf_tokenizer`'s."""

from pathlib import Path
from typing import Any

from draftline.convert.config import MAX_COUNT, Config

# llama.cpp's name for each of transformers' sampling settings.
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


def read_generation(folder: Path, vocab_size: int) -> dict[str, Any]:
    """The recommended sampling, and the tokens never to generate, such as those for images."""
    config = Config.read(folder / "generation_config.json", optional=True)
    suppressed = config.items("suppress_tokens", int, [])
    if not all(0 <= id < vocab_size for id in suppressed):
        raise config.fault("suppress_tokens", f"must list tokens below {vocab_size}")
    keys: dict[str, Any] = {"tokenizer.ggml.suppress_tokens": suppressed}
    for setting, name in _SAMPLING.items():
        if setting in config:
            keys[f"general.sampling.{name}"] = _sampling_value(config, setting)
    if not config.get("do_sample", bool, True):
        keys["general.sampling.temp"] = 0.0
    return keys


def _sampling_value(config: Config, setting: str) -> float:
    value = config.get(setting, float)
    if setting == "top_k" and value == -1:  # vLLM's way to turn it off
        return 0
    most = 1 if setting in ("top_p", "min_p") else MAX_COUNT
    if not 0 <= value <= most:
        raise config.fault(setting, f"must be from 0 to {most}, got {value}")
    return int(value) if setting == "top_k" else value
