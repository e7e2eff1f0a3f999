"""Checkpoints from strangers convert or are refused by name, and never take much memory.

For a longer search, pass `--hypothesis-profile=thorough`.
"""

import json
import os
import tracemalloc
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from draftline.convert.config import MAX_JSON_BYTES
from draftline.convert.files import INDEX_FILE, SINGLE_FILE
from draftline.errors import Error, FormatError
from support import checkpoints, deepseek4
from support.checkpoints import build_target, converted, edit_config, edit_weights, save

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

STACK = {"model_type": "qwen3", "vocab_size": 251, "hidden_size": 96, "intermediate_size": 160}
STACK |= {"num_hidden_layers": 1, "num_attention_heads": 6, "num_key_value_heads": 2}
STACK |= {"head_dim": 32}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
DRAFTER_CONFIGS = {
    "dflash": STACK
    | {"rope_scaling": YARN, "layer_types": ["sliding_attention"], "use_sliding_window": True}
    | {"dflash_config": {"target_layer_ids": [0], "mask_token_id": 3, "output_multiplier": 0.5}},
    "speculators": {
        "speculators_model_type": "dflash",
        "transformer_layer_config": STACK,
        "aux_hidden_state_layer_ids": [1],
        "mask_token_id": 3,
        "speculators_config": {"proposal_methods": [{"speculative_tokens": 7}]},
    },
}
TARGETS = ("llama", "mixtral", "qwen3moe", "qwen35moe", "gemma4-moe", "gemma4-e2b")
TARGETS += ("phi3", "gpt-oss")
# Keys that the converter reads, and that these checkpoints lack.
ABSENT = [
    "text_config",
    "rope_scaling",
    "rope_theta",
    "layer_types",
    "full_attention_interval",
    "sliding_window",
    "global_head_dim",
    "num_global_key_value_heads",
    "partial_rotary_factor",
    "architectures",
    "block_size",
    "num_target_layers",
    "draft_vocab_size",
    "markov_rank",
    "projector_type",
    "conv_kernel_size",
    "gru_hidden_dim",
    "input_embedding_scale",
    "swa_window_size",
    "use_swa",
    "is_causal",
    "spec_config",
    "shift_label",
]

SCALARS = (
    st.sampled_from([None, True, False, 0, 1, -1, 2, 3, 2**31 - 2, 2**31, 2**64, 10**400])
    | st.sampled_from([1e-300, 1e-30, 1e30, 1e39, 0.5])
    | st.sampled_from(["", ".", "..", "../x", "/x", "a\0", "\ud800", "x" * 300])
    | st.sampled_from(["F16", "I64", "llama", "gemma4", "qwen3_5", "full_attention", "domino"])
    | st.integers(0, 300)
    | st.floats()
)
VALUES = SCALARS | st.lists(SCALARS, max_size=4) | st.dictionaries(st.sampled_from(ABSENT), SCALARS)


def places(value):
    """Every (container, key) within a JSON value."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(data, text, new_keys=()):
    document = json.loads(text)
    choices = [*places(document), *((document, key) for key in new_keys)]
    for index in data.draw(st.lists(st.sampled_from(range(len(choices))), min_size=1, max_size=3)):
        container, key = choices[index]
        container[key] = data.draw(VALUES, label=str(key))
    return json.dumps(document).encode()


@contextmanager
def replaced(path, contents):
    kept = path.rename(path.with_name("kept"))
    try:
        path.write_bytes(contents)
        yield
    finally:
        kept.replace(path)


def converts_or_is_refused(folder, **options):
    tracemalloc.start()
    try:
        converted(folder, **options)
    except (Error, ValueError, FileNotFoundError) as error:
        assert str(folder) in str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 20e6


def with_header(header, data=b""):
    return len(header).to_bytes(8, "little") + header + data


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Sound checkpoints, each with the options that convert it."""
    root = tmp_path_factory.mktemp("sound")
    folders = {name: (save(build_target(name), root / name), {}) for name in TARGETS}
    edit_config(folders["llama"][0], rope_parameters=LLAMA3)
    deepseek4.build_target([0, 4, 128], 1).save_pretrained(root / "deepseek4")
    folders["deepseek4"] = root / "deepseek4", {}
    folders["shards"] = save(build_target("llama"), root / "shards", shards=2), {}
    drafting = {"target": converted(save(build_target("qwen3"), root / "target"))}
    folders["dspark"] = checkpoints.save_gemma4_dspark(root / "dspark"), drafting
    own = {"fc.weight": torch.ones(96, 96), "hidden_norm.weight": torch.ones(96)}
    for name, config in DRAFTER_CONFIGS.items():
        folder = edit_weights(save(build_target("qwen3", num_hidden_layers=1), root / name), own)
        (folder / "config.json").write_text(json.dumps(config))
        folders[name] = folder, drafting
    for folder, options in folders.values():
        converted(folder, **options)
    return folders


@pytest.fixture
def llama(tmp_path):
    return save(build_target("llama", num_hidden_layers=1), tmp_path / "llama")


@pytest.mark.parametrize("name", [*TARGETS, *DRAFTER_CONFIGS, "dspark", "deepseek4"])
@given(data=st.data())
def test_any_config(folders, name, data):
    folder, options = folders[name]
    path = folder / "config.json"
    with replaced(path, mutated(data, path.read_bytes(), ABSENT)):
        converts_or_is_refused(folder, **options)


@given(data=st.data())
def test_any_index(folders, data):
    path = folders["shards"][0] / INDEX_FILE
    with replaced(path, mutated(data, path.read_bytes())):
        converts_or_is_refused(path.parent)


@pytest.mark.parametrize("name", ["qwen35moe", "dflash"])
@given(data=st.data())
def test_any_header(folders, name, data):
    folder, options = folders[name]
    contents = (folder / SINGLE_FILE).read_bytes()
    end = 8 + int.from_bytes(contents[:8], "little")
    contents = with_header(mutated(data, contents[8:end], ["d2t"]), contents[end:])
    length = data.draw(st.just(len(contents)) | st.integers(0, len(contents)))
    with replaced(folder / SINGLE_FILE, contents[:length]):
        converts_or_is_refused(folder, **options)


@pytest.mark.parametrize("shard", ["", "..", "../x", "/x", "a/b", "a\\b", "a\0", "x" * 256])
def test_an_index_names_only_files_beside_it(llama, shard):
    (llama / SINGLE_FILE).rename(llama.parent / "x")
    (llama / INDEX_FILE).write_text(json.dumps({"weight_map": {"w": shard}}))
    with pytest.raises(FormatError, match="not a file beside the index"):
        converted(llama)


def test_tensors_may_not_share_bytes(llama):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
    header = json.dumps({"a": entry, "b": entry | {"data_offsets": [4, 12]}})
    (llama / SINGLE_FILE).write_bytes(with_header(header.encode(), bytes(12)))
    with pytest.raises(FormatError, match="invalid offset for tensor `b`"):
        converted(llama)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rms_norm_eps": 10**400}, "rms_norm_eps must be positive, from 1e-30 to 1e30, got inf"),
        ({"rms_norm_eps": 1e39}, "rms_norm_eps must be positive, from 1e-30 to 1e30"),
        ({"head_dim": 2**31 - 2, "rope_parameters": LLAMA3}, "head_dim must be from 1 to 4096"),
    ],
)
def test_numbers_have_limits(llama, changes, message):
    with pytest.raises(FormatError, match=message):
        converted(edit_config(llama, **changes))


def test_json_has_limits(llama):
    path, sound = llama / "config.json", (llama / "config.json").read_text().rstrip()[:-1]
    for depth in [*range(800, 1000, 2), 100_000]:
        path.write_text(f'{sound}, "vocab_size": {"[" * depth}{"]" * depth}}}')
        with pytest.raises(FormatError, match=r"vocab_size must be of type int|invalid JSON"):
            converted(llama)
    os.truncate(path, MAX_JSON_BYTES + 1)
    with pytest.raises(FormatError, match="has 100000001 bytes, and the limit is 100000000"):
        converted(llama)


def test_a_weight_that_would_overflow_its_blocks_scale(llama):
    edit_weights(llama, {"lm_head.weight": torch.full([251, 96], 1e30)})
    with pytest.raises(ValueError, match=r"output\.weight holds 1e\+30, which Q8_0 cannot"):
        converted(llama, quant="Q8_0")


def test_files_as_editors_save_them(tmp_path):
    model = build_target("qwen3", num_hidden_layers=1)
    clean, edited = (save(model, tmp_path / name / "m", shards=2) for name in ("a", "модель é 模"))
    for path in edited.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=2)
        path.write_text(f"\n{text}\n\n", encoding="utf-8-sig", newline="\r\n")
    assert converted(edited).read_bytes() == converted(clean).read_bytes()
