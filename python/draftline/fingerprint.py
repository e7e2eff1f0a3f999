"""Recognises a model in any quantization, so that a drafter can name its target."""

import hashlib

import gguf
import numpy as np

from draftline import _core
from draftline.errors import FormatError

FINGERPRINT_KEY = "draftline.target_fingerprint"

# No quantization changes the final RMSNorm, and a full fine-tune does. A merged LoRA keeps its
# base's fingerprint, so this finds a drafter that fits, and does not identify the weights.
_TENSOR = "output_norm.weight"


def fingerprint(file: _core.GgufFile) -> str:
    """The SHA-256, in hex, of the final norm's weights as little-endian float32."""
    info = next((tensor for tensor in file.tensors() if tensor.name == _TENSOR), None)
    if info is None:
        raise FormatError(f"the model has no tensor {_TENSOR}")
    stored = np.frombuffer(file.tensor_bytes(_TENSOR), dtype=np.uint8)
    weights = gguf.dequantize(stored, gguf.GGMLQuantizationType[info.type])
    return hashlib.sha256(weights.astype("<f4").tobytes()).hexdigest()
