"""Options that choose the device, and fixtures that make and load models on it.

Write `--device=cuda`, with the sign: pytest takes a separate word that names a file or folder for a
place to find tests, and then never reads this file.
"""

import signal
from contextlib import ExitStack
from functools import cache

import pytest

import draftline
from draftline.hub.resolve import resolve_target
from draftline.model import KV_TYPES
from draftline.synth.weights import synthesize
from support import models


def pytest_addoption(parser):
    add = parser.getgroup("draftline").addoption
    add("--device", choices=("cpu", "cuda"), default="cpu", help="where models run")
    add("--kernels", help="a CPU instruction set, or sm80 or eager on CUDA")
    add("--kv-cache", choices=KV_TYPES, default="f16", help="of the models that tests load")
    add("--schemas", type=int, default=24, help="how many generated JSON Schemas to try")
    add("--smollm2", metavar="PATH", help="SmolLM2-135M-Instruct as GGUF (default: download it)")


@pytest.hookimpl(tryfirst=True)  # before hypothesis looks for its profile
def pytest_configure(config):
    # A shell starts a background job with SIGINT ignored, and some tests send it.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    config.addinivalue_line("markers", "real: uses the default model's real weights")
    if config.pluginmanager.has_plugin("hypothesispytest"):
        from hypothesis import HealthCheck, settings

        common = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
        settings.register_profile("quick", max_examples=30, derandomize=True, **common)
        settings.register_profile("thorough", max_examples=300, derandomize=False, **common)
        settings.load_profile(config.getoption("--hypothesis-profile") or "quick")


@pytest.fixture(scope="session")
def placement(request):
    """Keywords for Model. One thread, since tiny models gain nothing from more."""
    option = request.config.getoption
    return {"device": option("--device"), "kernels": option("--kernels"), "threads": 1}


@pytest.fixture(scope="session")
def tolerance(placement):
    """The largest `models.error` allowed with unquantized weights.

    Both devices cache keys and values as fp16, and CUDA also multiplies in fp16.
    """
    return 2e-2 if placement["device"] == "cuda" else 5e-3


@pytest.fixture
def load(placement, request):
    """Loads models that are closed when the test ends."""
    defaults = placement | {"kv_cache": request.config.getoption("--kv-cache")}
    with ExitStack() as stack:

        def load(target, draft=None, **options):
            return stack.enter_context(draftline.Model(target, draft, **defaults | options))

        yield load


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    """Keeps converted folders out of the user's cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The file of a tiny random model, written once. A `window` makes a drafter slide."""

    @cache
    def tiny(architecture="qwen3", quant="Q8_0", window=None):
        # Each has its own folder, since draft="auto" takes a drafter from beside its target.
        path = tmp_path_factory.mktemp("tiny") / f"{architecture}-{quant}-{window}.gguf"
        if window is None:
            synthesize(f"tiny-{architecture}", quant, path)
            return path
        keys = {"dflash.attention.sliding_window": window}
        return models.rewrite(tiny(architecture, quant), path, keys)

    return tiny


@pytest.fixture(scope="session")
def wordless(tiny, tmp_path_factory):
    """The tiny target without its tokenizer."""
    return models.strip_tokenizer(tiny(), tmp_path_factory.mktemp("tiny") / "wordless.gguf")


@pytest.fixture(scope="session")
def smollm2(request):
    return resolve_target(request.config.getoption("--smollm2"))
