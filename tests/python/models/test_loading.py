"""Split files load, and faulty ones are refused with their name and the fault."""

import struct

import numpy as np
import pytest

import draftline
from draftline import FormatError, MismatchError, UnsupportedError, _core
from draftline.convert.writer import Tensor, write_gguf
from support import gguf_files, models

I8 = Tensor("output.weight", (509, 256), "I8", lambda: [np.zeros(509 * 256, np.uint8)])


def text(string):
    return struct.pack("<Q", len(string)) + string.encode()


def gguf_bytes(keys=(), tensors=(), version=3):
    header = struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(keys))
    return b"".join([header, *keys, *tensors, bytes(256)])


def tensor(shape, type=0, offset=0, name="t"):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, type, offset)


def key(name, type, value):
    return text(name) + struct.pack("<I", type) + value


def test_a_split_model_needs_and_reads_every_part(load, tiny, tmp_path):
    tensors = list(models.stored_tensors(tiny()).values())
    parts = [tmp_path / f"m-0000{number}-of-00002.gguf" for number in (1, 2)]
    for index, keys in enumerate([gguf_files.metadata(tiny()), {"general.architecture": "qwen3"}]):
        split = {"split.no": index, "split.count": 2, "split.tensors.count": len(tensors)}
        write_gguf(parts[index], keys | split, tensors[index::2])
    ids = models.random_ids(10)
    assert models.same_bits(load(parts[0]).session().eval(ids), load(tiny()).session().eval(ids))

    with pytest.raises(FormatError, match=r"open the one whose name ends in -00001-of-00002\.gguf"):
        load(parts[1])
    parts[1].unlink()
    with pytest.raises(FileNotFoundError, match=r"m-00002-of-00002\.gguf: part 2 of 2 is missing"):
        load(parts[0])


MALFORMED = {
    "not a GGUF file": b"",
    "version 1 is not supported": gguf_bytes(version=1),
    "big-endian": gguf_bytes(version=3 << 24),
    "claims 1099511627776 tensors": struct.pack("<4sIQQ", b"GGUF", 3, 2**40, 0),
    "claims 65537 keys": struct.pack("<4sIQQ", b"GGUF", 3, 0, 2**16 + 1),
    "alignment is 0": gguf_bytes([key("general.alignment", 4, bytes(4))]),
    "alignment is 48, not a power": gguf_bytes([key("general.alignment", 0, b"\x30")]),
    "alignment must be an integer": gguf_bytes([key("general.alignment", 8, text("32"))]),
    "cut short in the key k": gguf_bytes([key("k", 8, struct.pack("<Q", 2**63))]),
    r"k claims \d+ values": gguf_bytes([key("k", 9, struct.pack("<IQ", 0, 2**60))]),
    "unknown value type 99": gguf_bytes([key("k", 99, b"")]),
    "key k appears twice": gguf_bytes([key("k", 0, b"\0")] * 2),
    "t has a dimension of 0": gguf_bytes(tensors=[tensor([1, 0])]),
    "t has 5 dimensions": gguf_bytes(tensors=[tensor([1] * 5)]),
    "t has unknown type 200": gguf_bytes(tensors=[tensor([32], type=200)]),
    "Q8_0 comes in blocks of 32": gguf_bytes(tensors=[tensor([33], type=8)]),
    "cut short in the data of tensor t": gguf_bytes(tensors=[tensor([2**30] * 4)]),
    "t is misaligned": gguf_bytes(tensors=[tensor([4], offset=4)]),
    "u overlaps": gguf_bytes(tensors=[tensor([16]), tensor([4], offset=32, name="u")]),
    "general.architecture is missing": gguf_bytes(),
}


@pytest.mark.parametrize("message", MALFORMED)
def test_a_malformed_file(load, tmp_path, message):
    (path := tmp_path / "bad.gguf").write_bytes(MALFORMED[message])
    with pytest.raises((FormatError, UnsupportedError), match=rf"bad\.gguf: .*{message}"):
        load(path, "auto")


def test_a_file_cut_short_anywhere(load, tiny, tmp_path):
    contents, path = tiny().read_bytes(), tmp_path / "cut.gguf"
    for size in (*range(4, 14_000, 97), len(contents) // 2, len(contents) - 40):
        path.write_bytes(contents[:size])
        with pytest.raises(FormatError, match=r"cut\.gguf: the file is cut short"):
            _core.describe(path)
    with pytest.raises(FormatError, match="cut short in the data of tensor"):
        load(path)


def test_damage_to_a_header_is_survived(wordless, tmp_path):
    contents, path = wordless.read_bytes(), tmp_path / "damaged.gguf"
    path.write_bytes(contents)
    refused = 0
    with path.open("r+b", buffering=0) as file:
        for offset in range(1500):
            file.seek(offset)
            file.write(bytes([contents[offset] ^ 0x81]))
            try:
                _core.describe(path)
            except draftline.Error as error:
                assert "damaged.gguf" in str(error)
                refused += 1
            file.seek(offset)
            file.write(contents[offset : offset + 1])
    assert refused > 1000


@pytest.mark.parametrize(
    ("keys", "tensors", "error", "message"),
    [
        ({"general.architecture": "mamba"}, {}, UnsupportedError, "'mamba' is not supported"),
        ({"qwen3.block_count": None}, {}, FormatError, "qwen3.block_count is missing"),
        ({"qwen3.block_count": 5}, {}, FormatError, "blk.4.attn_norm.weight is missing"),
        ({"qwen3.block_count": 3}, {}, UnsupportedError, "blk.3.* has no use"),
        ({"qwen3.embedding_length": "256"}, {}, FormatError, "must be an integer"),
        ({"qwen3.feed_forward_length": 512}, {}, FormatError, r"call for \[256, 512\]"),
        ({"qwen3.attention.head_count_kv": 3}, {}, FormatError, "8 heads cannot share 3"),
        ({"qwen3.rope.freq_base": float("nan")}, {}, FormatError, "freq_base is nan"),
        ({"qwen3.rope.scaling.type": "dynamic"}, {}, UnsupportedError, "'dynamic' is not"),
        ({"draftline.format_version": 2}, {}, UnsupportedError, "format_version is 2"),
        ({}, {"output_norm.weight": None}, FormatError, "output_norm.weight is missing"),
        ({}, {"output.weight": I8}, UnsupportedError, "output.weight has type I8"),
    ],
)
def test_a_faulty_target(load, tiny, tmp_path, keys, tensors, error, message):
    path = models.rewrite(tiny(), tmp_path / "bad.gguf", keys, tensors)
    with pytest.raises(error, match=rf"bad\.gguf: .*{message}"):
        load(path, "auto")


KV_HEADS = "gemma4.attention.head_count_kv"


@pytest.mark.parametrize(
    ("variant", "keys", "tensors", "message"),
    [
        ("gemma4", {KV_HEADS: [4, 4]}, {}, "head_count_kv has no entry for layer 2"),
        ("gemma4", {KV_HEADS: [4, 0, 2, 4, 4, 2]}, {}, "is 0 for layer 1, outside 1 to 8"),
        ("gemma4", {"gemma4.attention.sliding_window": 0}, {}, "sliding_window is 0"),
        ("gemma4", {"gemma4.attention.sliding_window_pattern": [True]}, {}, "1 entries, not 6"),
        ("gemma4", {"gemma4.attention.key_length": 1024}, {}, "the head size is 1024"),
        ("gemma4", {"tokenizer.ggml.suppress_tokens": [509]}, {}, "is 509, outside 0 to 508"),
        ("gemma4", {}, {"blk.3.post_ffw_norm.weight": None}, "post_ffw_norm.weight is missing"),
        ("gemma4-e2b", {"gemma4.attention.shared_kv_layers": 4}, {}, "no layer of its kind"),
        ("gemma4-e2b", {KV_HEADS: [2, 2, 2, 4, 2, 2]}, {}, "layer 3 has other head counts"),
        ("gemma4-moe", {}, {"blk.1.ffn_down_exps.scale": None}, "exps.scale is missing"),
        ("qwen3", {}, {"blk.1.attn_v.weight": None}, "blk.1.attn_v.weight is missing"),
    ],
)
def test_a_faulty_layer(load, tiny, tmp_path, variant, keys, tensors, message):
    path = models.rewrite(tiny(variant), tmp_path / "bad.gguf", keys, tensors)
    with pytest.raises((FormatError, UnsupportedError), match=rf"bad\.gguf: .*{message}"):
        load(path, "auto")


@pytest.mark.parametrize(
    ("keys", "tensors", "error", "message"),
    [
        ({"dflash.target_layers": [1, 5]}, {}, MismatchError, "5 layers, but the target has 4"),
        ({"dflash.target_layers": [1]}, {}, FormatError, "fc.weight has shape"),
        ({"tokenizer.ggml.mask_token_id": 509}, {}, MismatchError, "mask token is 509"),
        ({"tokenizer.ggml.mask_token_id": None}, {}, FormatError, "mask_token_id is missing"),
        ({"dflash.hidden_activation": "gelu"}, {}, UnsupportedError, "'gelu' is not supported in"),
        ({"dflash.block_size": 1}, {}, FormatError, "block_size is 1, outside 2 to 64"),
        ({"dflash.attention.sliding_window_pattern": [True] * 3}, {}, FormatError, "0 slides"),
        ({"dflash.attention.causal_pattern": [True]}, {}, FormatError, "1 entries, not 3"),
    ],
)
def test_a_faulty_drafter(load, tiny, tmp_path, keys, tensors, error, message):
    path = models.rewrite(tiny("dflash"), tmp_path / "bad.gguf", keys, tensors)
    with pytest.raises(error, match=rf"bad\.gguf: .*{message}"):
        load(tiny(), path)


def test_models_that_do_not_belong_together(load, tiny, tmp_path):
    narrow = models.write_bigram(tmp_path / "narrow.gguf", np.eye(8))
    with pytest.raises(MismatchError, match="width is 256, but the target's is 64"):
        load(narrow, tiny("dflash"))
    with pytest.raises(MismatchError, match="this is a drafter, not a target"):
        load(tiny("dflash"), "auto")
