"""GGUF files that are sound in form but extreme in content, as tests/fuzz makes them."""

import os
from dataclasses import replace

import pytest

from draftline import UnsupportedError, _core
from draftline.convert.heads import DSpark
from draftline.convert.writer import Tensor, _write_header
from draftline.synth.shapes import SHAPES
from support import memory


def write_sparse(path, layout, extra=None):
    """A model of zeros, in floats, that takes no room on the disk whatever its size."""
    shapes = layout.shapes() | (extra or {})
    tensors = [Tensor(name, shape, "F32", list) for name, shape in shapes.items()]
    _write_header(path, layout.metadata(), tensors)
    os.truncate(path, path.stat().st_size + sum(tensor.nbytes + 32 for tensor in tensors) + 32)
    return path


def test_a_buffer_too_long_for_an_int_index_is_refused(tmp_path):
    backbone = replace(SHAPES["tiny-dflash"].backbone, layers=1, hidden_size=2**16)
    layout = replace(SHAPES["tiny-dflash"], backbone=backbone, target_layers=(1,) * 64)
    with pytest.raises(UnsupportedError, match="buffer of 2147483648 values; the limit is"):
        _core.describe(write_sparse(tmp_path / "wide.gguf", layout))


def test_checking_a_file_copies_none_of_its_matrices(tmp_path):
    layout, rank = replace(SHAPES["tiny-dspark"], draft_head=DSpark(rank=2**14)), 2**14
    gate = {
        "markov_gate.weight": (rank, layout.backbone.hidden_size + rank),
        "markov_gate.bias": (rank,),
    }
    path = write_sparse(tmp_path / "gated.gguf", layout, gate)
    faults = memory.page_faults()
    assert _core.describe(path).role == "drafter"
    assert memory.page_faults() - faults < 5000
