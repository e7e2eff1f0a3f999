"""Running out of memory is a clear error, after which everything works as before.

On CUDA these tests take all of the card's memory for a moment, so nothing else should be using it.
"""

import resource
import sys
from contextlib import contextmanager
from dataclasses import replace

import pytest

from draftline import DeviceError
from draftline.synth.shapes import SHAPES
from draftline.synth.weights import synthesize
from support import batches, memory, models

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

SLACK = 2 << 20  # for the interpreter, and less than a page of the cache
PROMPT = models.random_ids(100)
OUT_OF_MEMORY = "out of (GPU )?memory"


@contextmanager
def without_host_memory():
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (memory.of_process("VmSize") + SLACK, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.fixture(scope="module")
def starved(placement):
    return memory.Gpu().filled if placement["device"] == "cuda" else without_host_memory


@pytest.fixture(scope="module")
def options(placement):
    """A reply that outgrows what the GPU's allocator may have in hand, which is up to 32 MB."""
    count = 800 if placement["device"] == "cuda" else 40
    return batches.HOT | {"max_tokens": count, "seed": 1, "repetition_penalty": 1.1}


@pytest.fixture(scope="module", params=["qwen3", "qwen35"])
def hungry(request, tmp_path_factory):
    """A tiny target whose cache takes 4 MB for each page."""
    path = tmp_path_factory.mktemp("hungry") / "m.gguf"
    head_size = {"qwen3": 128, "qwen35": 256}[request.param]  # in four caches, and in two
    layout = replace(SHAPES[f"tiny-{request.param}"], heads=32, kv_heads=32, head_size=head_size)
    layout = replace(layout, context=8192)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SHAPES, "tiny-hungry", layout)
        synthesize("tiny-hungry", "Q8_0", path)
    return path


def test_in_the_middle_of_a_reply(load, tiny, hungry, starved, options):
    model = load(hungry, tiny("dflash"))
    expected = model.session(draft=False).generate(PROMPT, **options).tokens
    session = model.session(draft_tokens=3)
    stream = session.stream(PROMPT, **options)
    seen = [token for _ in range(3) for token in next(stream).tokens]
    with pytest.raises(DeviceError, match=OUT_OF_MEMORY), starved():
        for chunk in stream:
            seen += chunk.tokens
    assert session.tokens == PROMPT + seen
    rest = session.generate(session.tokens, **options | {"max_tokens": len(expected) - len(seen)})
    assert seen + rest.tokens == expected
    assert session.generate(PROMPT, **options).tokens == expected


def test_in_a_models_first_pass(load, tiny, hungry, starved, options):
    ids = models.random_ids(options["max_tokens"])
    session = load(hungry, tiny("dflash")).session()
    with pytest.raises(DeviceError, match=OUT_OF_MEMORY), starved():
        session.eval(ids)
    assert session.tokens == []
    assert models.same_bits(session.eval(ids), load(hungry).session().eval(ids))


def test_a_batch_evicts_and_preempts_and_fails_only_what_does_not_fit_alone(
    load, tiny, hungry, starved, options
):
    """The batch is left the memory that it holds, which is far less than its budget."""
    model, growth = load(hungry, tiny("dflash")), options["max_tokens"]
    prompts = [models.random_ids(60, seed=seed) for seed in range(5)]
    requests = [(prompt, options) for prompt in prompts[:3]]
    requests.insert(1, (models.random_ids(1000 + 3 * growth), options))
    expected = batches.solo(model, [requests[0], *requests[2:]])
    batch = model.batch(draft_tokens=3)
    batches.drain(
        batch, [(prompt, options | {"max_tokens": growth + 30}) for prompt in prompts[3:]]
    )
    for prompt, settings in requests:
        batch.submit(prompt, **settings)
    with starved():
        first, too_long, *others = batches.drain(batch)
    assert list(map(batches.essence, [first, *others])) == expected
    assert batch.preemptions > 0
    with pytest.raises(DeviceError, match=OUT_OF_MEMORY):
        raise too_long.error
