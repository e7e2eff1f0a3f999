"""Random models, and the writer and encoders under them."""

from collections import Counter
from dataclasses import replace
from math import prod

import gguf
import numpy as np
import pytest

from draftline import _core
from draftline.convert import quants
from draftline.convert.drafter import backbone_of
from draftline.convert.recipes import tensor_types
from draftline.convert.writer import Tensor, tokenizer_metadata, write_gguf
from draftline.synth.blocks import TYPES
from draftline.synth.shapes import SHAPES
from draftline.synth.weights import synthesize
from draftline.text.tokenizer import Tokenizer, has_tokenizer
from support import gguf_files

TINY = [name.removeprefix("tiny-") for name in SHAPES if name.startswith("tiny-")]
ARCHITECTURE = {"general.architecture": "llama"}


def round_trip(values, type):
    return gguf.dequantize(quants.encode(values, type), gguf.GGMLQuantizationType[type])


@pytest.mark.parametrize(("type", "rival"), [("Q4_K", "Q4_1"), ("Q5_K", "Q5_1")])
def test_k_types_beat_the_larger_plain_types(type, rival):
    values = np.random.default_rng(0).standard_normal((32, 512), dtype=np.float32)
    assert (round_trip(values, type) - values).std() < (round_trip(values, rival) - values).std()


def test_q6_k_halves_the_error_of_q5_k():
    values = np.random.default_rng(0).standard_normal((32, 512), dtype=np.float32)
    errors = [(round_trip(values, type) - values).std() for type in ("Q6_K", "Q5_K")]
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("type", ["Q4_K", "Q5_K", "Q6_K"])
def test_k_types_favour_the_columns_of_unusual_size(type):
    values = np.random.default_rng(0).standard_normal((256, 512), dtype=np.float32)
    values[:, 300] /= 4
    importance = quants.column_importance(np.split(values, 4), type)
    blocks = quants.encode(values, type, importance)
    weighted = gguf.dequantize(blocks, gguf.GGMLQuantizationType[type]) - values
    plain = round_trip(values, type) - values
    assert weighted[:, 300].std() < 0.8 * plain[:, 300].std()
    assert weighted.std() < 1.05 * plain.std()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("type", ["Q4_K", "Q5_K", "Q6_K"])
def test_k_types_encode_constant_blocks(type):
    values = np.repeat(np.float32([[0], [3], [-3], [1e-30]]), 256, axis=1)
    np.testing.assert_allclose(round_trip(values, type), values, atol=0.01)


@pytest.mark.parametrize(
    ("shape", "quant", "counts", "size"),
    [
        # What llama.cpp's rules give for the real models.
        ("qwen3-8b", "Q4_K_M", {"F32": 145, "Q4_K": 217, "Q6_K": 37}, 5_021_827_072),
        ("qwen3-30b-a3b", "Q4_K_M", {"F32": 241, "Q4_K": 289, "Q6_K": 49}, 18_550_716_416),
        ("qwen3.5-27b", "Q4_K_M", {"F32": 353, "Q4_K": 433, "Q6_K": 65}, 16_536_406_016),
        ("qwen3.5-35b-a3b", "Q4_K_M", {"F32": 301, "Q4_K": 371, "Q6_K": 61}, 21_155_768_832),
        ("gemma4-31b", "Q4_K_M", {"F32": 421, "Q4_K": 355, "Q6_K": 56}, 18_671_228_144),
        ("gemma4-e2b", "Q4_K_M", {"F32": 262, "BF16": 1, "Q4_K": 251, "Q6_K": 26}, 3_400_302_732),
        (
            "smollm2-135m",
            "Q4_K_M",
            {"F32": 61, "Q5_0": 166, "Q8_0": 15, "Q4_K": 16, "Q6_K": 14},
            103_668_480,
        ),
    ],
)
def test_recipes_mix_types_as_llama_cpp_does(shape, quant, counts, size):
    # The 27B's figures are for a file without its MTP head.
    shapes = {name: size for name, size in SHAPES[shape].shapes().items() if "blk.64." not in name}
    types = tensor_types(quant, shapes)
    assert Counter(types.values()) == counts
    assert sum(quants.byte_size(shapes[name], types[name]) for name in shapes) == size


@pytest.mark.parametrize(
    ("shape", "count"),
    {
        **{"qwen3.5-4b": 426, "qwen3.5-9b": 427, "qwen3.5-27b": 866, "qwen3.5-35b-a3b": 733},
        **{"gemma4-26b-a4b": 658, "gemma4-31b": 833, "qwen3.5-27b-dflash2": 81},
    }.items(),
)
def test_shapes_have_as_many_tensors_as_the_published_files(shape, count):
    assert len(SHAPES[shape].shapes() | backbone_of(SHAPES[shape]).constants()) == count


def test_the_27b_has_as_many_weights_as_the_published_file():
    assert sum(map(prod, SHAPES["qwen3.5-27b"].shapes().values())) == 27_320_697_856


def test_the_mixed_recipes_choose_the_same_layers_as_llama_cpp():
    types = tensor_types("Q5_K_M", SHAPES["qwen3-8b"].shapes())
    chosen = [n for n in range(36) if types[f"blk.{n}.attn_v.weight"] == "Q6_K"]
    assert chosen == [0, 1, 2, 3, *range(6, 30, 3), *range(30, 36)]


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    path = tmp_path_factory.mktemp("synth") / "f32.gguf"
    synthesize("tiny-qwen2", "F32", path)
    return gguf_files.weights(path)


@pytest.mark.parametrize(
    ("quant", "tolerance"),
    {
        **{"F16": 5e-4, "BF16": 4e-3, "Q8_0": 0.01, "Q6_K": 0.025},
        **dict.fromkeys(["Q5_0", "Q5_1", "Q5_K"], 0.06),
        **dict.fromkeys(["Q4_0", "Q4_1", "Q4_K"], 0.12),
    }.items(),
)
def test_every_type_holds_the_same_model(tmp_path, exact, quant, tolerance):
    path = tmp_path / "model.gguf"
    synthesize("tiny-qwen2", quant.lower(), path)
    types = gguf_files.types(path)
    assert types.pop("token_embd.weight") == ("Q6_K" if quant == "Q4_0" else quant)
    assert set(types.values()) == {"F32", quant}
    for name, values in gguf_files.weights(path).items():
        assert (values - exact[name]).std() < tolerance * exact[name].std(), name


@pytest.mark.parametrize("type", TYPES)
def test_every_type_gives_weights_of_the_right_size(tmp_path, type):
    synthesize("tiny-qwen2", type, tmp_path / "model.gguf", layers=1)
    assert gguf_files.types(tmp_path / "model.gguf")["blk.0.ffn_up.weight"] == type
    spread = gguf_files.weights(tmp_path / "model.gguf")["blk.0.ffn_up.weight"].std()
    assert spread * 256**0.5 == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize("name", TINY)
def test_no_two_parameters_are_alike(tiny, name):
    weights = gguf_files.weights(tiny(name, "F32")).values()
    assert all(np.ptp(values) > 0 for values in weights if values.size > 1)
    assert len({values.ravel()[:8].tobytes() for values in weights}) == len(weights)


def test_the_seed_decides_the_file(tmp_path):
    def contents(seed):
        synthesize("tiny-dflash", "F16", tmp_path / "model.gguf", seed=seed)
        return (tmp_path / "model.gguf").read_bytes()

    assert contents(1) == contents(1) != contents(2)


@pytest.mark.parametrize("name", TINY)
def test_tiny_models_load_and_have_a_tokenizer(tiny, name):
    path = tiny(name, "F32")
    assert _core.describe(path).architecture == SHAPES[f"tiny-{name}"].architecture
    assert len(Tokenizer(path)) == 509


@pytest.mark.parametrize("layers", [2, 7, 11])
@pytest.mark.parametrize("name", ["qwen35", "gemma4-e2b"])
def test_a_target_and_its_drafter_at_another_depth(load, tmp_path, name, layers):
    target, drafter = tmp_path / "target.gguf", tmp_path / "drafter.gguf"
    synthesize(f"tiny-{name}", "F16", target, layers=layers)
    synthesize("tiny-dflash", "F16", drafter, layers=layers)
    assert _core.describe(target).layers == layers
    assert np.isfinite(load(target, drafter).session().eval([5, 6, 7])).all()


def test_a_published_shape_repeats_rows_and_has_no_tokenizer(tmp_path):
    path = tmp_path / "model.gguf"
    synthesize("smollm2-135m", "Q4_0", path)
    assert _core.describe(path).vocabulary == 49152
    assert not has_tokenizer(gguf_files.metadata(path))
    file = _core.GgufFile(path)
    rows = np.frombuffer(file.tensor_bytes("token_embd.weight"), np.uint8).reshape(49152, -1)
    assert len({row.tobytes() for row in rows[:127]}) == 127
    assert np.array_equal(rows[127:], rows[:-127])
    assert file.tensor_bytes("blk.0.ffn_up.weight") != file.tensor_bytes("blk.1.ffn_up.weight")


def test_a_published_shape_has_routers_whose_rows_all_differ(tmp_path, monkeypatch):
    full = SHAPES["qwen3.5-35b-a3b"]
    narrow = replace(
        full, hidden_size=256, vocab_size=512, experts=replace(full.experts, ffn_size=32)
    )
    monkeypatch.setitem(SHAPES, "narrow", narrow)
    synthesize("narrow", "Q8_0", tmp_path / "model.gguf", layers=1)
    router = gguf_files.weights(tmp_path / "model.gguf")["blk.0.ffn_gate_inp.weight"]
    assert np.linalg.matrix_rank(router) > 250


def test_bad_requests_are_refused(tmp_path):
    path = tmp_path / "model.gguf"
    with pytest.raises(ValueError, match="unknown shape 'huge'; choose from smollm2-135m"):
        synthesize("huge", "F32", path)
    with pytest.raises(ValueError, match="unknown quantization 'Q9_K'; choose from F32"):
        synthesize("tiny-llama", "Q9_K", path)
    with pytest.raises(ValueError, match="seed must not be negative"):
        synthesize("tiny-llama", "F32", path, seed=-1)
    with pytest.raises(ValueError, match="layers must be from 2 to 1024, got 1"):
        synthesize("tiny-dflash", "F32", path, layers=1)
    with pytest.raises(FileNotFoundError, match=r"there is no folder .*missing"):
        synthesize("tiny-dflash", "F32", tmp_path / "missing" / "model.gguf")
    with pytest.raises(ValueError, match="is not a regular file"):
        synthesize("tiny-dflash", "F32", tmp_path)


def test_the_gguf_package_reads_what_the_writer_wrote(tmp_path):
    keys = {"count": 3, "ratio": 0.5, "flag": True, "ids": [1, -2], "names": ["a", "é"]}
    arrays = {"odd": np.arange(3.0), "matrix": np.arange(10.0).reshape(2, 5)}
    tensors = [Tensor.from_array(name, values, "F16") for name, values in arrays.items()]
    write_gguf(tmp_path / "file.gguf", ARCHITECTURE | keys, tensors)

    reader = gguf.GGUFReader(tmp_path / "file.gguf")
    assert {key: reader.fields[key].contents() for key in keys} == keys
    stored = [reader.fields[key].types[-1].name for key in keys]
    assert stored == ["UINT32", "FLOAT32", "BOOL", "INT32", "STRING"]
    assert [tensor.name for tensor in reader.tensors] == list(arrays)
    assert all(np.array_equal(tensor.data, arrays[tensor.name]) for tensor in reader.tensors)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file.gguf"
    path.write_text("old")
    short = Tensor("short", (8,), "F32", lambda: [np.zeros(7, np.float32)])
    with pytest.raises(ValueError, match="short has 28 bytes, not 32"):
        write_gguf(path, ARCHITECTURE, [short])
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"


def test_tokenizer_keys_are_copied_byte_for_byte(tmp_path):
    keys = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a", "\udcff"]}
    write_gguf(tmp_path / "target.gguf", ARCHITECTURE | keys, [])
    assert tokenizer_metadata(tmp_path / "target.gguf") == keys
