"""Reads back the GGUF files that tests write, decoding them with the gguf package."""

import gguf
import numpy as np

from draftline import _core


def metadata(path):
    return _core.GgufFile(path).metadata()


def types(path):
    return {tensor.name: tensor.type for tensor in _core.GgufFile(path).tensors()}


def weights(path):
    """Every tensor as float32, or a table as int32, in NumPy's order of dimensions."""
    file, decoded = _core.GgufFile(path), {}
    for tensor in file.tensors():
        data = np.frombuffer(file.tensor_bytes(tensor.name), dtype=np.uint8)
        type = gguf.GGMLQuantizationType[tensor.type]
        values = data.view("<i4") if tensor.type == "I32" else gguf.dequantize(data, type)
        decoded[tensor.name] = values.reshape(tensor.shape[::-1])
    return decoded
