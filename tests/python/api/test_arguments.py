"""Bad arguments are named, and change nothing."""

import inspect
import math
import subprocess
import sys

import numpy as np
import pytest

import draftline
from draftline import ContextError, _core
from support import models


@pytest.fixture(scope="module")
def model(tiny, placement):
    with draftline.Model(tiny(), tiny("dflash"), **placement) as model:
        yield model


@pytest.fixture
def session(model):
    """Holds three tokens, and must still hold them when the test ends."""
    with model.session(context=200) as session:
        session.eval([4, 5, 6])
        yield session
        assert session.tokens == [4, 5, 6]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "gpu"}, ValueError, "device must be one of 'auto', 'cpu', 'cuda', not 'gpu'"),
        ({"device": 0}, TypeError, "device must be a string, not int"),
        ({"threads": 0}, ValueError, "threads must be at least 1, not 0"),
        ({"threads": 2**40}, ValueError, "threads must be at most"),
        ({"threads": True}, TypeError, "threads must be an integer, not bool"),
        ({"device": "cpu", "kernels": "mmx"}, ValueError, "'mmx' is not available"),
        ({"kernels": 2}, TypeError, "kernels must be a string"),
        ({"draft": 0}, TypeError, "draft must be 'auto', 'mtp', 'ngram', None or a model's name"),
        ({"draft": "absent.gguf"}, FileNotFoundError, "absent.gguf does not exist"),
        ({"target": "absent.gguf"}, FileNotFoundError, "absent.gguf does not exist"),
        ({"target": 3}, TypeError, "a model is a path or a hub name, got int"),
    ],
)
def test_model_arguments(load, tiny, options, error, message):
    with pytest.raises(error, match=message):
        load(**{"target": tiny()} | options)


@pytest.mark.skipif(not _core.cuda_unavailable_reason(), reason="CUDA can be used")
def test_an_unusable_gpu_is_an_error_only_if_it_was_asked_for(tiny):
    with pytest.raises(draftline.DeviceError, match=r"CUDA cannot be used: .+"):
        draftline.Model(tiny(), device="cuda")
    with draftline.Model(tiny()) as model:
        assert model.device == "cpu"


def test_a_model_says_what_it_is(model, tiny, placement):
    assert (model.path, model.draft, model.device) == (tiny(), tiny("dflash"), placement["device"])
    assert (model.vocabulary, model.context, model.session().context) == (509, 2048, 2048)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"context": 0}, ValueError, "context must be at least 1, not 0"),
        ({"context": 2049}, ValueError, "context must be from 1 to this model's 2048"),
        ({"context": 64.0}, TypeError, "context must be an integer, not float"),
        ({"draft": 1}, TypeError, "draft must be True, False, 'ngram' or a function, not int"),
        ({"draft": "auto"}, ValueError, "must be one of 'ngram', 'none', not 'auto'"),
        ({"draft_tokens": 16}, ValueError, "draft_tokens must be from 0 to 15 with this drafter"),
        ({"draft_tokens": -1}, ValueError, "draft_tokens must be at least 0"),
        ({"draft": False, "draft_tokens": 3}, ValueError, "the session has no drafter"),
        ({"commit": "lazy"}, ValueError, "commit must be one of 'direct', 'replay', not 'lazy'"),
    ],
)
def test_session_arguments(model, options, error, message):
    with pytest.raises(error, match=message):
        model.session(**options)


@pytest.mark.parametrize("method", ["generate", "stream"])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompt": []}, ValueError, "the prompt is empty"),
        ({"prompt": ""}, ValueError, "the prompt is empty"),
        ({"prompt": None}, TypeError, "must be a list of token ids, not NoneType"),
        ({"prompt": b"hi"}, TypeError, "must be a list of token ids, not bytes"),
        ({"prompt": [1, True]}, TypeError, "must be an integer, not bool"),
        ({"prompt": np.ones(3)}, TypeError, "must be an integer, not float64"),
        ({"prompt": np.ones((2, 2), int)}, TypeError, "must be an integer, not ndarray"),
        ({"prompt": [1, -1]}, ValueError, "token id -1 .* outside the vocabulary of 509"),
        ({"prompt": [2**80]}, ValueError, "outside the vocabulary of 509"),
        ({"prompt": [1] * 200}, ContextError, "200 tokens leaves no room .* context of 200"),
        ({"max_tokens": -1}, ValueError, "max_tokens must be at least 0, not -1"),
        ({"max_tokens": 2**31}, ValueError, "max_tokens must be at most 2147483647"),
        ({"max_tokens": "5"}, TypeError, "max_tokens must be an integer, not str"),
        ({"temperature": -0.5}, ValueError, "temperature must be finite and at least 0"),
        ({"temperature": math.nan}, ValueError, "temperature must be finite"),
        ({"temperature": 10**400}, ValueError, "temperature is too large"),
        ({"temperature": [1]}, TypeError, "temperature must be a number, not list"),
        ({"top_k": 1.5}, TypeError, "top_k must be an integer, not float"),
        ({"top_p": 0}, ValueError, "top_p must be above 0 and at most 1"),
        ({"min_p": 1.5}, ValueError, "min_p must be from 0 to 1"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be finite and above 0"),
        ({"seed": -2}, ValueError, "seed must be at least -1"),
        ({"seed": 2**64}, ValueError, "seed must be at most"),
        ({"stop": ""}, ValueError, "a stop string must not be empty"),
        ({"stop": [1]}, TypeError, "stop must be a list of strings"),
        ({"stop": 1}, TypeError, "stop must be a string or a list of strings, not int"),
        ({"stop_token_ids": [509]}, ValueError, "509 in stop_token_ids is outside the vocabulary"),
        ({"ignore_eos": "no"}, TypeError, "ignore_eos must be True or False, not str"),
        ({"max_token": 5}, TypeError, "unexpected keyword argument 'max_token'"),
    ],
)
def test_generation_arguments(session, method, options, error, message):
    with pytest.raises(error, match=message):
        getattr(session, method)(**{"prompt": [1, 2]} | options)


@pytest.mark.parametrize(
    ("method", "argument", "error", "message"),
    [
        ("eval", [1] * 150 + [509], ValueError, "token id 509 in ids is outside the vocabulary"),
        ("eval", [1] * 198, ContextError, "201 tokens do not fit the context of 200"),
        ("eval", "text", TypeError, "ids must be a list of token ids, not str"),
        ("eval", 3, TypeError, "ids must be a list of token ids, not int"),
        ("propose", 509, ValueError, "token id 509 is outside the vocabulary of 509"),
        ("propose", [1], TypeError, "anchor must be an integer, not list"),
        ("rewind", 4, ValueError, "cannot rewind to 4 tokens: the session holds 3"),
        ("rewind", -1, ValueError, "length must be at least 0"),
        ("chat", "hello", TypeError, "messages must be a list of dicts, got str"),
    ],
)
def test_other_arguments(session, method, argument, error, message):
    with pytest.raises(error, match=message):
        getattr(session, method)(argument)


def test_a_misspelt_chat_option_is_named(session):
    messages = [{"role": "user", "content": "hello"}]
    with pytest.raises(TypeError, match="'temprature'; did you mean 'temperature'"):
        session.chat(messages, temprature=1)
    with pytest.raises(ValueError, match="colour"):
        session.chat(messages, colour=1)


def test_the_signature_of_generate_lists_the_options(session):
    parameters = inspect.signature(session.generate).parameters
    assert list(parameters)[:3] == ["prompt", "max_tokens", "min_tokens"]
    assert parameters["ignore_eos"].default is False


@pytest.mark.parametrize(("draft", "meaning"), [("none", None), (False, None), (True, "ngram")])
def test_other_spellings_of_a_models_draft(load, tiny, draft, meaning):
    assert load(tiny(), draft).draft == meaning


def test_a_model_says_why_it_passed_a_gpu_over(load, tiny, monkeypatch):
    assert load(tiny()).fallback_reason is None
    monkeypatch.setattr(_core.Engine, "passed_over", "the driver is too old")
    with pytest.warns(draftline.DeviceWarning, match="on the CPU: the driver is too old"):
        model = load(tiny(), device="cpu", kernels=None)
    assert (model.device, model.fallback_reason) == ("cpu", "the driver is too old")


def test_a_seed_of_minus_one_is_random(model):
    session, options = model.session(), {"max_tokens": 8, "temperature": 6.0, "ignore_eos": True}
    first, second = (session.generate([1], seed=-1, **options) for _ in range(2))
    assert first.tokens != second.tokens
    assert session.generate([1], seed=first.seed, **options).tokens == first.tokens


def test_a_plain_session_proposes_nothing(model):
    with pytest.raises(ValueError, match="the session has no drafter"):
        model.session(draft=False).propose(1)


def test_numpy_values_serve_as_ids_and_numbers(model):
    expected = model.session().eval([1, 2, 3])
    assert (expected.shape, expected.dtype) == ((3, 509), np.float32)
    for ids in (np.array([1, 2, 3], np.uint16), np.arange(1, 4), (1, 2, 3), range(1, 4)):
        assert models.same_bits(model.session().eval(ids), expected)
    assert model.session().eval([]).shape == (0, 509)
    options = {"max_tokens": np.int64(1), "temperature": np.float32(0)}
    assert model.session().generate(np.arange(1, 4), **options).tokens == [expected[2].argmax()]


def test_importing_leaves_the_heavy_packages_alone():
    heavy = {"gguf", "huggingface_hub", "jinja2", "numpy", "torch"}
    code = f"import sys, draftline.cli.main; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_sessions_and_batches_show_their_state(load, tiny):
    model = load(tiny())
    session, batch = model.session(context=64), model.batch()
    session.eval([1, 2])
    batch.submit([1])
    assert repr(session).endswith(", 2 of 64 tokens>")
    assert repr(batch).endswith(", 1 requests>")
    model.close()
    assert all(repr(each).endswith(", closed>") for each in (session, batch))
