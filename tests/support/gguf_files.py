"""Reads back the GGUF files that tests write, decoding them with the gguf package."""

import gguf
import numpy as np

from draftline import _core


def metadata(path):
    return _core.GgufFile(path).metadata()


def types(path):
    return {tensor.name: tensor.type for tensor in _core.GgufFile(path).tensors()}


def weights(path):
    """Every tensor as float32, in NumPy's order of dimensions."""
    file, decoded = _core.GgufFile(path), {}
    for tensor in file.tensors():
        data = np.frombuffer(file.tensor_bytes(tensor.name), dtype=np.uint8)
        values = gguf.dequantize(data, gguf.GGMLQuantizationType[tensor.type])
        decoded[tensor.name] = values.reshape(tensor.shape[::-1])
    return decoded
