"""Every quantized type means what the gguf package says it means."""

import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

from draftline.convert import quants
from draftline.convert.layout import Layout
from draftline.convert.writer import Tensor, write_gguf
from draftline.synth.blocks import TYPES, random_rows

WIDTH = 512  # a square matrix of this size uses every entry of the largest codebook
QUANTIZED = [type for type in TYPES if quants.block_size(type)[0] > 1]


def decode(rows, type):
    return gguf.dequantize(rows, gguf.GGMLQuantizationType[type])


def random_matrix(type):
    """Random bytes wherever the format allows them, and their values."""
    random = np.random.default_rng(1)
    rows = random_rows(type, (WIDTH, WIDTH), 0.1, random)
    blocks = rows.reshape(-1, quants.block_size(type)[1])
    if type.startswith("TQ"):  # an encoder never writes some of their bytes
        blocks[:, :-2] = random.integers(256, size=blocks[:, :-2].shape)
    if type == "NVFP4":
        blocks[:, :4] = random.choice([*range(40), 0x7F], size=(len(blocks), 4))
    return rows, decode(rows, type)


def write_model(path, name, type, rows, columns=WIDTH):
    """A llama that only multiplies its normalized embedding by its head.

    The tensor `name` holds `rows`, and the other of the two is the identity.
    """
    sizes = {"layers": 1, "heads": 1, "kv_heads": 1, "head_size": 32, "ffn_size": 32}
    layout = Layout(
        architecture="llama",
        hidden_size=WIDTH,
        vocab_size=WIDTH,
        context=WIDTH,
        rope_base=1e4,
        norm_epsilon=1e-12,
        **sizes,
    )
    weights = {key: np.zeros(shape) for key, shape in layout.shapes().items()}
    weights["token_embd.weight"] = weights["output.weight"] = np.eye(WIDTH)
    weights["output_norm.weight"][:] = WIDTH**-0.5
    tensors = {key: Tensor.from_array(key, values) for key, values in weights.items()}
    tensors[name] = Tensor(name, (WIDTH, columns), type, lambda: [rows])
    write_gguf(path, layout.metadata(), list(tensors.values()))
    return path


def assert_close(actual, expected):
    """Within the rounding of fp16 and of 8-bit activations, which is far below one level."""
    allowed = 3e-3 * np.abs(expected).max(axis=1, keepdims=True)
    wrong = np.argwhere(~(np.abs(actual - expected) <= allowed))
    assert len(wrong) == 0, f"{len(wrong)} wrong weights, at (row, column) {wrong[:8].tolist()}"


def test_the_list_is_everything_that_the_package_can_dequantize():
    def known(type):
        try:
            decode(np.zeros(quants.block_size(type)[1], np.uint8), type)
        except NotImplementedError:
            return False
        return True

    assert sorted(TYPES) == sorted(filter(known, gguf.GGMLQuantizationType.__members__))


@pytest.mark.parametrize("type", QUANTIZED)
def test_a_matmul(load, tmp_path, type):
    rows, values = random_matrix(type)
    model = load(write_model(tmp_path / "model.gguf", "output.weight", type, rows))
    assert_close(model.session().eval(list(range(WIDTH))).T, values)


@pytest.mark.parametrize("type", QUANTIZED)
def test_an_embedding(load, tmp_path, type):
    rows, values = random_matrix(type)
    model = load(write_model(tmp_path / "model.gguf", "token_embd.weight", type, rows))
    logits = model.session().eval(list(range(WIDTH)))
    assert_close(logits, values / np.linalg.norm(values, axis=1, keepdims=True))


def narrow_matrix(type):
    """Random rows of a type that the gguf package cannot decode: its id, the bytes, the values."""
    random = np.random.default_rng(2)
    if type == "F8_E4M3":
        rows = random.choice([byte for byte in range(256) if byte & 127 != 127], (WIDTH, WIDTH))
        rows = rows.astype(np.uint8)
        return 43, rows, rows.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
    id, bits, levels = {"Q1_0": (41, 1, [-1, 1]), "Q2_0": (42, 2, [-1, 0, 1, 2])}[type]
    codes = random.integers(len(levels), size=(WIDTH * WIDTH * bits // 128, 16, 8 // bits))
    scales = random.uniform(-1, 1, (len(codes), 1)).astype("<f2")
    packed = (codes << np.arange(0, 8, bits)).sum(axis=2).astype(np.uint8)
    values = np.float32(levels)[codes].reshape(len(codes), -1) * scales
    return id, np.hstack([scales.view(np.uint8), packed]), values.reshape(WIDTH, WIDTH)


@pytest.mark.parametrize("name", ["output.weight", "token_embd.weight"])
@pytest.mark.parametrize("type", ["Q1_0", "Q2_0", "F8_E4M3"])
def test_a_type_that_is_widened(load, tmp_path, type, name):
    id, rows, values = narrow_matrix(type)
    # The writer does not know these types, so the tensor is written as bytes and then relabelled.
    columns = rows.size // WIDTH
    path = write_model(tmp_path / "model.gguf", name, "I8", rows, columns)
    entry = struct.pack("<Q", len(name)) + name.encode()
    old, new = (
        entry + struct.pack("<IQQI", 2, n, WIDTH, t) for n, t in [(columns, 24), (WIDTH, id)]
    )
    path.write_bytes(path.read_bytes().replace(old, new))

    logits = load(path).session().eval(list(range(WIDTH)))
    if name == "output.weight":
        assert_close(logits.T, values)
    else:
        assert_close(logits, values / np.linalg.norm(values, axis=1, keepdims=True))


@pytest.mark.parametrize("type", TYPES)
def test_random_rows_have_the_spread_asked_for(type):
    values = decode(random_rows(type, (64, 1024), 0.02, np.random.default_rng(0)), type)
    assert values.shape == (64, 1024)
    assert abs(values.mean()) < 0.002
    assert values.std() == pytest.approx(0.02, rel=0.3)
