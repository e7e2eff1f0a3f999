"""How a file may store a mixture of experts, and what it may not claim."""

import numpy as np
import pytest

from draftline import FormatError
from support import gguf_files, models


def test_gate_and_up_may_share_a_tensor(load, tiny, tmp_path):
    path = tiny("qwen3moe", "F32")
    weights, changes = gguf_files.weights(path), {}
    for gate in (name for name in weights if name.endswith("ffn_gate_exps.weight")):
        up, fused = gate.replace("gate", "up"), gate.replace("gate", "gate_up")
        changes |= {gate: None, up: None, fused: np.concatenate([weights[gate], weights[up]], 1)}
    assert changes
    other = models.rewrite(path, tmp_path / "fused.gguf", tensors=changes)
    ids = models.random_ids(20)
    assert models.same_bits(load(other).session().eval(ids), load(path).session().eval(ids))


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"expert_count": 513}, {}, "expert_count is 513, outside 1 to 512"),
        ({"expert_count": 6}, {}, r"ffn_gate_inp.weight has shape \[256, 7\]"),
        ({"expert_used_count": 8}, {}, "expert_used_count is 8, outside 1 to 7"),
        ({"expert_used_count": None}, {}, "expert_used_count is missing"),
        ({"expert_feed_forward_length": 128}, {}, r"call for \[256, 128, 7\]"),
        ({}, {"blk.1.ffn_up_exps.weight": None}, "blk.1.ffn_up_exps.weight is missing"),
        (
            {},
            {"blk.1.ffn_down_exps.weight": np.zeros((6, 256, 256), np.float32)},
            r"ffn_down_exps.weight has shape \[256, 256, 6\]",
        ),
    ],
)
def test_a_faulty_moe_layer(load, tiny, tmp_path, keys, tensors, message):
    keys = {f"qwen3moe.{key}": value for key, value in keys.items()}
    path = models.rewrite(tiny("qwen3moe"), tmp_path / "bad.gguf", keys, tensors)
    with pytest.raises(FormatError, match=rf"bad\.gguf: .*{message}"):
        load(path)
