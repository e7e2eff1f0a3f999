"""What the device's memory cannot hold is refused before any of it is allocated."""

import math
import re

import gguf
import numpy as np
import pytest

from draftline import DeviceError

LONGEST = 2**24
FIGURES = r"needs (\d+) bytes \([\d.]+ GB\), but .* has (\d+) bytes \([\d.]+ GB\) free; "


def write_hollow(path, *, layers, width, heads):
    """A llama of zeros in F16, as a sparse file. Returns the bytes of its matrices."""
    shapes = {"token_embd": (32, width), "output_norm": (width,)}
    for layer in range(layers):
        own = dict.fromkeys(("attn_norm", "ffn_norm"), (width,))
        own |= dict.fromkeys(("attn_q", "attn_k", "attn_v"), (heads * 128, width))
        own |= dict.fromkeys(("ffn_gate", "ffn_up", "ffn_down"), (width, width))
        own["attn_output"] = (width, heads * 128)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(LONGEST)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(heads)
    writer.add_key_length(128)
    writer.add_layer_norm_rms_eps(1e-6)
    sizes = {name: 2 * math.prod(shape) for name, shape in shapes.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float16), sizes[name])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + 32 + sum(sizes.values()))
    return sum(sizes.values())


def test_weights_that_do_not_fit(load, placement, tmp_path):
    weights = write_hollow(tmp_path / "huge.gguf", layers=4, width=2**18, heads=512)
    assert weights > 2e12
    offloaded = "and offloaded as far as it can be, " if placement["device"] == "cuda" else ""
    subject = rf"huge\.gguf: with a context of 512 tokens, {offloaded}the model"
    message = f"{subject} {FIGURES}no context would fit"
    with pytest.raises(DeviceError, match=message) as caught:
        load(tmp_path / "huge.gguf")
    (tmp_path / "huge.gguf").unlink()
    needed, free = map(int, re.search(FIGURES, str(caught.value)).groups())
    assert 2**28 < free < needed < 1.01 * weights
    assert offloaded or weights < needed


def test_a_context_is_refused_only_if_it_was_asked_for(load, tmp_path):
    write_hollow(tmp_path / "deep.gguf", layers=8, width=32, heads=32)
    per_token = 8 * 2 * 32 * 128 * 2
    model = load(tmp_path / "deep.gguf")
    for context in (None, 1000):
        assert model.session(context=context).eval([1, 2]).shape == (2, 32)

    message = rf"a context of {LONGEST} tokens {FIGURES}a context of (\d+) would fit"
    with pytest.raises(DeviceError, match=message) as caught:
        model.session(context=LONGEST)
    needed, free, fitting = map(int, re.search(message, str(caught.value)).groups())
    assert needed == pytest.approx(LONGEST * per_token, rel=0.01)
    reserve = needed - LONGEST * per_token  # for the workspace and graphs
    assert fitting == pytest.approx((free - reserve) / per_token, abs=64)
    with pytest.raises(DeviceError, match=message):
        model.batch(cache_tokens=LONGEST, context=LONGEST)


def test_a_drafting_models_cache_counts_too(load, tmp_path):
    write_hollow(path := tmp_path / "deep.gguf", layers=8, width=32, heads=32)
    model, needs = load(path, path), []
    for draft in (False, True):
        with pytest.raises(DeviceError, match=FIGURES) as caught:
            model.session(context=LONGEST, draft=draft)
        needs.append(int(re.search(FIGURES, str(caught.value))[1]))
    assert needs[1] == pytest.approx(2 * needs[0], rel=1e-3)  # a GPU's reserve counts once
