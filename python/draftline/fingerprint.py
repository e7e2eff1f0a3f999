"""Recognises a model in any quantization, and its fine-tunes, so that a drafter can name it."""

import hashlib
from collections.abc import Mapping
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline import _core
from draftline.errors import FormatError

FINGERPRINT_KEY = "draftline.target_fingerprint"
NAME_KEY = "draftline.target_name"
_SAMPLE_KEY = "draftline.target_norm_sample"

# No quantization changes the final RMSNorm, and a full fine-tune does. A merged LoRA keeps its
# base's fingerprint, so this finds a drafter that fits, and does not identify the weights.
_TENSOR = "output_norm.weight"

# Fine-tuning moves that norm's weights little against their spread, while those of a model that was
# pretrained apart are unrelated, channel by channel.
_SAMPLE_SIZE = 32
_LEAST_CORRELATION = 0.9


def fingerprint(file: _core.GgufFile) -> str:
    """The SHA-256, in hex, of the final norm's weights as little-endian float32."""
    return hashlib.sha256(_final_norm(file).astype("<f4").tobytes()).hexdigest()


def target_keys(target: _core.GgufFile) -> dict[str, Any]:
    """The metadata by which a drafter records its target."""
    keys: dict[str, Any] = {FINGERPRINT_KEY: fingerprint(target)}
    keys[_SAMPLE_KEY] = _final_norm(target)[:_SAMPLE_SIZE].tolist()
    name = target.metadata().get("general.name")
    return keys | {NAME_KEY: name} if name else keys


def recorded_target(drafter: Mapping[str, Any]) -> dict[str, Any]:
    """What a drafter's metadata says of its target; empty if `train` did not write it."""
    return {key: drafter[key] for key in (FINGERPRINT_KEY, NAME_KEY, _SAMPLE_KEY) if key in drafter}


def is_trained_for(drafter: Mapping[str, Any], target: _core.GgufFile) -> bool:
    """Whether a drafter with this metadata was trained for `target`, or for a close relative."""
    recorded = recorded_target(drafter)
    if recorded.get(FINGERPRINT_KEY) == fingerprint(target):
        return True
    theirs, ours = recorded.get(_SAMPLE_KEY), _final_norm(target)[:_SAMPLE_SIZE]
    if not isinstance(theirs, list) or [type(value) for value in theirs] != [float] * len(ours):
        return False
    with np.errstate(all="ignore"):  # equal weights have no correlation
        return bool(np.corrcoef(theirs, ours)[0, 1] > _LEAST_CORRELATION)


def _final_norm(file: _core.GgufFile) -> NDArray[np.float32]:
    info = next((tensor for tensor in file.tensors() if tensor.name == _TENSOR), None)
    if info is None:
        raise FormatError(f"the model has no tensor {_TENSOR}")
    stored = np.frombuffer(file.tensor_bytes(_TENSOR), dtype=np.uint8)
    return np.asarray(gguf.dequantize(stored, gguf.GGMLQuantizationType[info.type]), np.float32)
