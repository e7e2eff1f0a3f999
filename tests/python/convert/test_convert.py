"""Converting targets, drafters and tokenizers to GGUF, and refusing what cannot be converted."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2_PATTERN

from draftline.convert.checkpoint import convert
from draftline.errors import FormatError, MismatchError, UnsupportedError
from draftline.text.tokenizer import Tokenizer
from support import checkpoints, gguf_files, models, vocabularies
from support.checkpoints import (
    build_drafter,
    build_target,
    converted,
    edit_config,
    edit_weights,
    save,
)

LLAMA3_PATTERN = TikTokenConverter().pattern
SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.fixture
def llama(tmp_path):
    return save(build_target("llama", vocab_size=400, num_hidden_layers=1), tmp_path / "llama")


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    folder = save(build_target("qwen3", vocab_size=400), tmp_path_factory.mktemp("qwen3") / "model")
    vocabularies.train_byte_level(folder)
    return converted(folder)


@pytest.mark.parametrize(
    ("architecture", "overrides"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {}),
    ],
)
def test_every_weight_arrives_under_its_standard_name(tmp_path, architecture, overrides):
    model = build_target(architecture, **overrides)
    written = gguf_files.weights(converted(save(model, tmp_path / "model")))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 4)
    for name, parameter in model.named_parameters():
        values = written.pop(names.get_name(name, try_suffixes=(".weight", ".bias")))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            heads = values.reshape(-1, 32, *values.shape[1:])
            values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(values.shape)
        assert np.array_equal(values, parameter.detach()), name
    assert not written


def test_sizes_become_keys(llama):
    edit_config(llama, rope_parameters=None, rope_theta=5e5, rms_norm_eps=2**-10)
    expected = {
        "general.architecture": "llama",
        "general.name": "llama",
        "llama.block_count": 1,
        "llama.context_length": 512,
        "llama.embedding_length": 96,
        "llama.feed_forward_length": 160,
        "llama.attention.head_count": 6,
        "llama.attention.head_count_kv": 2,
        "llama.attention.key_length": 32,
        "llama.attention.layer_norm_rms_epsilon": 2**-10,
        "llama.rope.freq_base": 5e5,
        "tokenizer.ggml.model": "none",
    }
    assert gguf_files.metadata(converted(llama)).items() >= expected.items()


@pytest.mark.parametrize(("dtype", "type"), [(torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_the_stored_precision_is_kept(tmp_path, dtype, type):
    model = build_target("qwen3")
    path = converted(save(model, tmp_path / "model", dtype=dtype))
    types, weights = gguf_files.types(path), gguf_files.weights(path)
    assert (types["output.weight"], types["output_norm.weight"]) == (type, "F32")
    for name, module in [("output", model.lm_head), ("output_norm", model.model.norm)]:
        assert np.array_equal(weights[f"{name}.weight"], module.weight.detach().to(dtype).float())


def test_quantizing_falls_back_where_rows_are_not_whole_blocks(tmp_path):
    model = build_target("qwen3", num_hidden_layers=1, hidden_size=256, intermediate_size=40)
    path = converted(save(model, tmp_path / "model"), quant="q4_k_m")
    types = gguf_files.types(path)
    roles = ["attn_q", "attn_v", "attn_output", "ffn_down"]
    assert [types[f"blk.0.{role}.weight"] for role in roles] == ["Q4_K", "Q6_K", "Q5_0", "F16"]
    exact = model.lm_head.weight.detach().numpy()
    assert (gguf_files.weights(path)["output.weight"] - exact).std() < 0.02 * exact.std()


def test_a_tied_head_that_was_stored_twice_is_written_once(llama):
    edit_config(llama, tie_word_embeddings=True)
    assert "output.weight" in gguf_files.types(converted(llama))
    embedding = load_file(llama / "model.safetensors")["model.embed_tokens.weight"]
    edit_weights(llama, {"lm_head.weight": embedding})
    assert "output.weight" not in gguf_files.types(converted(llama))


YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 128}
YARN_KEYS = {"type": "yarn", "factor": 4.0, "original_context_length": 128}


@pytest.mark.parametrize("section", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    ("rope", "expected"),
    [
        ({"type": "linear", "factor": 2}, {"type": "linear", "factor": 2.0}),
        (YARN, YARN_KEYS),
        (
            YARN | {"attention_factor": 1.5, "beta_fast": 16, "beta_slow": 2},
            YARN_KEYS | {"yarn_attn_factor": 1.5, "yarn_beta_fast": 16.0, "yarn_beta_slow": 2.0},
        ),
    ],
)
def test_rope_scaling_becomes_keys(llama, section, rope, expected):
    metadata = gguf_files.metadata(converted(edit_config(llama, **{section: rope})))
    prefix = "llama.rope.scaling."
    assert {k.removeprefix(prefix): v for k, v in metadata.items() if prefix in k} == expected


def test_llama3_scaling_gives_the_frequencies_of_transformers(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    model = build_target("llama", rope_parameters=rope | {"original_max_position_embeddings": 128})
    divisors = gguf_files.weights(converted(save(model, tmp_path / "model")))["rope_freqs.weight"]
    assert len(set(divisors)) > 2
    frequencies = 1e4 ** -(np.arange(16) / 16) / divisors
    np.testing.assert_allclose(frequencies, model.model.rotary_emb.inv_freq, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"model_type": "gemma"}, UnsupportedError, 'model_type = "gemma"'),
        ({"hidden_act": "gelu"}, UnsupportedError, 'hidden_act = "gelu"'),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor = 0.5"),
        ({"quantization_config": {"bits": 4}}, UnsupportedError, "quantization_config"),
        ({"layer_types": [SLIDING]}, UnsupportedError, "sliding-window layers"),
        ({"rope_scaling": {"type": "dynamic"}}, UnsupportedError, 'rope_scaling.type = "dynamic"'),
        ({"rope_scaling": YARN | {"mscale": 1}}, UnsupportedError, "rope_scaling.mscale = 1"),
        ({"rope_scaling": YARN | {"truncate": False}}, UnsupportedError, "truncate = false"),
        ({"hidden_size": None}, FormatError, "hidden_size is missing"),
        ({"hidden_size": "96"}, FormatError, "hidden_size must be of type int"),
        ({"num_attention_heads": 0}, FormatError, "num_attention_heads must be from 1 to"),
        ({"num_key_value_heads": 4}, FormatError, "must divide the 6 attention heads"),
        ({"num_hidden_layers": 10**9}, FormatError, "must be from 1 to 1024"),
        ({"num_hidden_layers": 2}, FormatError, "layers.1.input_layernorm.weight is missing"),
        ({"intermediate_size": 64}, FormatError, r"\[160, 96\], but config.json implies \[64, 96"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(llama, changes, error, message):
    with pytest.raises(error, match=message):
        converted(edit_config(llama, **changes))


@pytest.mark.parametrize(
    ("name", "value", "error", "message"),
    [
        ("score.weight", torch.ones(2), UnsupportedError, "no place for tensor score.weight"),
        ("lm_head.weight", None, FormatError, "lm_head.weight is missing"),
        ("model.norm.weight", torch.ones(96).int(), UnsupportedError, "has type I32"),
        ("model.norm.weight", torch.full([96], torch.nan), FormatError, "hold NaN or infinity"),
        ("lm_head.weight", torch.full([400, 96], 1e5), ValueError, "which F16 cannot"),
    ],
)
def test_weights_that_cannot_be_honoured_are_refused(llama, name, value, error, message):
    edit_weights(llama, {name: value})
    with pytest.raises(error, match=message):
        converted(llama, quant="F16")
    assert list(llama.parent.iterdir()) == [llama]


def safetensors_file(entry):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | entry})
    return len(header).to_bytes(8, "little") + header.encode() + bytes(8)


@pytest.mark.parametrize(
    "contents",
    [
        b"",
        b"\xff" * 16,
        b"\1\0\0\0\0\0\0\0{",
        safetensors_file({})[:-1],
        safetensors_file({"data_offsets": [-8, 0]}),
        *(safetensors_file({"shape": shape}) for shape in ([2**40], [-1, -2], [2.0])),
    ],
)
def test_a_malformed_safetensors_file_is_named(llama, contents):
    (llama / "model.safetensors").write_bytes(contents)
    with pytest.raises(FormatError, match=r"model\.safetensors: damaged or incomplete"):
        converted(llama)


def test_shards_give_the_same_file_and_must_all_be_there(tmp_path, target):
    drafter = build_drafter()
    single = converted(save(drafter, tmp_path / "one" / "drafter"), target=target)
    folder = save(drafter, tmp_path / "two" / "drafter", shards=2)
    assert converted(folder, target=target).read_bytes() == single.read_bytes()

    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="lacks the shard model-00002-of-00002"):
        converted(folder, target=target)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"w": "../other"}}')
    with pytest.raises(FormatError, match="not a file beside the index"):
        converted(folder, target=target)


@pytest.mark.parametrize(
    ("pattern", "pre"), [(None, "smollm"), (QWEN2_PATTERN, "qwen2"), (LLAMA3_PATTERN, "llama-bpe")]
)
def test_a_byte_level_tokenizer_gives_the_same_ids_after_conversion(llama, pattern, pre):
    reference = vocabularies.train_byte_level(llama, pattern=pattern, bos=pre == "llama-bpe")
    path = converted(llama)
    assert gguf_files.metadata(path)["tokenizer.ggml.pre"] == pre
    tokenizer = Tokenizer(path)
    for text in [*vocabularies.TEXTS, "the<turn> cat<think>"]:
        assert tokenizer.encode_prompt(text) == reference.encode(text).ids
    assert tokenizer.decode([*tokenizer.encode_prompt("<turn><think>"), 399]) == "<think>"


def test_a_sentencepiece_tokenizer_gives_the_same_ids_after_conversion(llama):
    reference = vocabularies.build_byte_fallback(llama)
    tokenizer = Tokenizer(converted(llama))
    for text in [*vocabularies.TEXTS, "abc ab ccc cab"]:
        assert tokenizer.encode_prompt(text) == reference.encode(text).ids


def test_the_template_and_every_end_token_are_carried_over(llama):
    vocabularies.train_byte_level(llama)
    (llama / "generation_config.json").write_text('{"eos_token_id": [1, 2]}')
    (llama / "chat_template.jinja").write_text("{{ messages[0].content + eos_token }}")
    tokenizer = Tokenizer(converted(llama))
    assert tokenizer.end_tokens == {1, 2}
    assert tokenizer.encode_chat([{"role": "user", "content": ""}]) == [1]


@pytest.mark.parametrize("tokenizer", [True, False])
@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_no_end_token_is_lost(llama, load, tokenizer, file):
    ends = [1, 30, 31, 32, 33]
    if tokenizer:
        vocabularies.train_byte_level(llama)
    edit_config(llama, eos_token_id=ends if file == "config.json" else 7)
    if file == "generation_config.json":
        (llama / file).write_text(json.dumps({"eos_token_id": ends}))
    path = converted(llama)
    assert load(path).end_tokens == set(ends)

    spoiled = models.rewrite(path, llama / "spoiled.gguf", {"draftline.end_token_ids": [400]})
    with pytest.raises(FormatError, match="end_token_ids must be an array of ids below 400"):
        load(spoiled).session().generate([1])


def test_no_input_is_overwritten(llama, target, tmp_path):
    for name in ("model.safetensors", "config.json"):
        with pytest.raises(ValueError, match=f"{name}: it is one of the inputs"):
            convert(llama, llama / name)
    copy = shutil.copy(target, tmp_path / "target.gguf")
    with pytest.raises(ValueError, match=r"target\.gguf: it is one of the inputs"):
        convert(save(build_drafter(), tmp_path / "drafter"), copy, target=copy)
    for _ in range(2):  # an earlier output is no input
        convert(llama, llama / "model.gguf")


def test_a_tokenizer_that_cannot_be_honoured_is_refused(llama, tmp_path):
    (llama / "tokenizer.model").touch()
    with pytest.raises(UnsupportedError, match=r"has tokenizer\.model but no tokenizer\.json"):
        converted(llama)
    vocabularies.train_byte_level(llama, pattern=r"\w+")
    with pytest.raises(UnsupportedError, match=r"pre_tokenizer .* is none of .*gpt-2"):
        converted(llama)
    small = save(build_target("llama"), tmp_path / "small")
    vocabularies.train_byte_level(small)
    with pytest.raises(FormatError, match="but vocab_size is 251"):
        converted(small)


def test_a_drafter_gets_its_tensors_target_layers_and_the_targets_tokenizer(tmp_path, target):
    scalars = {"input_embedding_scale": 3, "output_multiplier": 0.5, "final_logit_softcapping": 30}
    drafter = build_drafter(dflash_config=scalars | {"block_size": 6})
    path = converted(save(drafter, tmp_path / "drafter"), target=target)

    written = gguf_files.weights(path)
    assert len(written) == 3 + 11 * 2
    assert np.array_equal(written["fc.weight"], drafter.fc.weight.detach())
    assert np.array_equal(written["enc.output_norm.weight"], drafter.hidden_norm.weight.detach())
    query = drafter.layers[1].self_attn.q_proj.weight.detach()
    assert np.array_equal(written["blk.1.attn_q.weight"], query)
    expected = {
        "general.architecture": "dflash",
        "dflash.target_layers": [1, 3],
        "dflash.block_size": 6,
        "dflash.embedding_scale": 3.0,
        "dflash.logit_scale": 0.5,
        "dflash.final_logit_softcapping": 30.0,
        "tokenizer.ggml.mask_token_id": checkpoints.VOCABULARY - 1,
        "tokenizer.ggml.merges": gguf_files.metadata(target)["tokenizer.ggml.merges"],
    }
    assert gguf_files.metadata(path).items() >= expected.items()


@pytest.mark.parametrize("layers", [1, 3])
def test_absent_target_layers_are_those_that_the_dflash_package_picks(tmp_path, layers):
    build_target_layer_ids = pytest.importorskip("dflash.model").build_target_layer_ids

    model = build_target("qwen3", num_hidden_layers=9)
    ids = build_target_layer_ids(9, layers)
    drafter = build_drafter(
        model, num_hidden_layers=layers, dflash_config={"target_layer_ids": ids}
    )
    folder = edit_config(save(drafter, tmp_path / "drafter"), dflash_config={"mask_token_id": 1})
    path = converted(folder, target=converted(save(model, tmp_path / "target")))
    assert gguf_files.metadata(path)["dflash.target_layers"] == [id + 1 for id in ids]


WINDOW = {"use_sliding_window": True, "sliding_window": 16}


@pytest.mark.parametrize(
    ("overrides", "pattern", "causal"),
    [
        ({}, None, False),
        ({"is_causal": True, "dflash_config": {"causal": False}}, None, True),
        ({"dflash_config": {"causal": True}}, None, True),
        (WINDOW | {"layer_types": [SLIDING, SLIDING]}, [True, True], True),
        (WINDOW | {"layer_types": [SLIDING, FULL]}, [True, False], [True, False]),
        (WINDOW | {"layer_types": [SLIDING, FULL], "is_causal": False}, [True, False], False),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 16}}, [True, True], False),
    ],
)
def test_a_drafters_windows_and_causality(tmp_path, target, overrides, pattern, causal):
    path = converted(save(build_drafter(**overrides), tmp_path / "drafter"), target=target)
    keys = gguf_files.metadata(path)
    assert keys.get("dflash.attention.sliding_window") == (16 if pattern else None)
    assert keys.get("dflash.attention.sliding_window_pattern") == pattern
    mixed = isinstance(causal, list)
    assert keys.get("dflash.attention.causal") == (None if mixed else causal)
    assert keys.get("dflash.attention.causal_pattern") == (causal if mixed else None)
    assert keys.get("draftline.format_version") == (1 if mixed else None)


@pytest.mark.parametrize(
    ("overrides", "error", "message"),
    [
        ({"dflash_config": {"selector_rank": 8}}, FormatError, "conv_kernel_size is missing"),
        ({"architectures": ["Qwen3DSparkModel"]}, FormatError, "markov_rank is missing"),
        ({"dflash_config": {"gru_hidden_dim": 8}}, FormatError, "emb_dim is missing"),
        ({"dflash_config": {"projector_type": "new"}}, UnsupportedError, 'projector_type = "new"'),
        ({"dflash_config": {"novelty": 1}}, UnsupportedError, "dflash_config.novelty = 1"),
        ({"dflash_config": {"attention_value_scale": 2}}, UnsupportedError, "value_scale = 2"),
        ({"rope_is_neox_style": False}, UnsupportedError, "rope_is_neox_style = false"),
        ({"target_hidden_size": 128}, UnsupportedError, "target_hidden_size = 128"),
        ({"dflash_config": {"mask_token_id": None}}, FormatError, "mask_token_id is missing"),
        ({"dflash_config": {"mask_token_id": 400}}, MismatchError, "mask token 400"),
        ({"dflash_config": {"target_layer_ids": [4]}}, MismatchError, "5 layers, of only 4"),
        ({"hidden_size": 64}, MismatchError, "its hidden size is 64 and the target's is 96"),
    ],
)
def test_a_drafter_that_cannot_be_honoured_is_refused(tmp_path, target, overrides, error, message):
    folder = save(build_drafter(**overrides), tmp_path / "drafter")
    with pytest.raises(error, match=message):
        converted(folder, target=target)


def test_a_separate_mask_embedding_is_refused(tmp_path, target):
    folder = save(build_drafter(), tmp_path / "drafter")
    (folder / "mask_embedding.pt").touch()
    with pytest.raises(UnsupportedError, match="a separate mask embedding"):
        converted(folder, target=target)


def test_only_a_drafter_takes_a_target(tmp_path, llama, target):
    with pytest.raises(ValueError, match="holds a llama model, not a drafter"):
        converted(llama, target=target)
    with pytest.raises(ValueError, match="holds a drafter, which can only be converted for"):
        converted(save(build_drafter(), tmp_path / "drafter"))
