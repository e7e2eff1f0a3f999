"""Adapters and their bases by hub name."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from draftline.errors import HubError
from draftline.hub.adapters import resolve_adapter
from draftline.hub.inventory import entries
from draftline.hub.resolve import resolve_target
from support import gguf_files
from support.checkpoints import build_target, save

NAME = "blk.0.attn_v.weight"


def test_a_checkpoint_on_the_hub_is_merged_before_it_is_quantized(hub):
    base = save(build_target("llama", num_hidden_layers=1), hub.root / "owner/model")
    (adapter := hub.root / "owner/tuned").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "lora_alpha": 1}))
    module = "base_model.model.model.layers.0.self_attn.v_proj"
    factors = {"A": np.ones((1, 96), np.float32), "B": np.ones((64, 1), np.float32)}
    tensors = {f"{module}.lora_{name}.weight": values for name, values in factors.items()}
    save_file(tensors, adapter / "adapter_model.safetensors")
    shutil.copytree(adapter, shutil.copytree(base, hub.root / "owner/both"), dirs_exist_ok=True)

    merged = resolve_target("owner/model", "owner/tuned")
    assert gguf_files.metadata(merged)["general.name"] == "owner/model+tuned"
    assert [e.name.rpartition("-")[0] for e in entries() if merged in e.files] == ["tuned-Q8_0"]
    plain = gguf_files.weights(resolve_target("owner/model"))[NAME]
    for path in (merged, resolve_target("owner/both")):
        assert gguf_files.types(path)[NAME] == "Q8_0"
        np.testing.assert_allclose(gguf_files.weights(path)[NAME], plain + 1, atol=0.01)


def test_a_gguf_adapter_is_chosen_by_part_of_its_name(publish):
    publish("tuned-F16.gguf", "tuned-Q8_0.gguf")
    assert resolve_adapter("owner/gguf:q8_0").name == "tuned-Q8_0.gguf"
    with pytest.raises(HubError, match=r"found tuned-F16\.gguf, tuned-Q8_0\.gguf"):
        resolve_adapter("owner/gguf")
