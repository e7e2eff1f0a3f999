"""A model under a cap on GPU memory gives the resident model's bits.

The slot cache's logic and the choice of a placement are tested without a GPU in tests/engine.
"""

import bisect
import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest

from draftline import DeviceError, DeviceWarning, Model, _core
from draftline.audit import audit
from draftline.cli.main import main
from draftline.memory import describe_offloading, offloading_warning, parse_size
from draftline.synth.shapes import SHAPES
from draftline.synth.weights import synthesize
from support import batches, memory, models

PROMPT = models.random_ids(2700)  # a pass of 2,048 rows, and a shorter one
REPLY = {"max_tokens": 24, "temperature": 4.0, "seed": 1, "ignore_eos": True}

# The target, its type and its drafter.
CASES = {
    "dense": ("qwen3", "Q8_0", "dflash"),
    "hybrid": ("qwen35-mtp", "Q8_0", "mtp"),
    "moe": ("qwen3moe", "Q4_K_M", "dflash"),
    "hybrid-moe": ("qwen35moe-mtp", "Q8_0", "mtp"),
    "fused-experts": ("gemma4-moe", "Q8_0", "gemma4-dflash"),
    "biased-experts": ("gpt-oss", "Q8_0", "ngram"),
    "latent": ("deepseek4", "Q8_0", "deepseek4-dspark"),
}


@pytest.fixture(scope="module", params=CASES)
def case(request, placement, tiny, tmp_path_factory):
    """A tiny model whose MLPs are so wide that they outweigh the buffers of a pass."""
    if placement["device"] != "cuda":
        pytest.skip("only a GPU offloads")
    name, quant, draft = CASES[request.param]
    layout = replace(SHAPES[f"tiny-{name}"], context=8192)
    if request.param == "moe":
        layout = replace(layout, layers=12)  # with two types of experts, in several layers each
    if layout.experts:
        experts = replace(layout.experts, count=64, top_k=4, ffn_size=8192)
        layout = replace(layout, experts=experts, ffn_size=experts.ffn_size)
    else:
        layout = replace(layout, ffn_size=1 << 17)
    path = tmp_path_factory.mktemp("large") / "m.gguf"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(SHAPES, "large", layout)
        synthesize("large", quant, path, tokenizer=True)
    yield path, draft if draft in ("mtp", "ngram") else tiny(draft)
    shutil.rmtree(path.parent)


def least_cap(target, draft, holds):
    """The least gpu_memory, to a MiB, under which a loaded model `holds`."""

    def enough(mebibytes):
        options = _core.DeviceOptions("cuda", gpu_memory=mebibytes << 20)
        drafter = target if draft == "mtp" else None if draft == "ngram" else draft
        fit = _core.fit(options, target, drafter)
        return fit.longest_context >= 4096 and holds(fit.offloaded)

    return bisect.bisect_left(range(1 << 14), True, key=enough) << 20


def caps(target, draft):
    """From one at which a matrix or an expert is just offloaded, to the least that works."""
    least = least_cap(target, draft, lambda _: True)
    most = least_cap(target, draft, lambda each: each.experts + each.matrices == 0) - (1 << 20)
    assert least < most
    return most, (least + most) // 2, least


def load_capped(load, target, draft, cap):
    with pytest.warns(DeviceWarning, match="host memory holds .* and there is room for"):
        return load(target, draft, gpu_memory=cap)


def results(model):
    """Each pass runs three times: eagerly, while it is captured, and replayed."""
    logits = []
    with model.session() as session:
        for seed in range(3):
            session.reset()
            reply = session.generate(PROMPT, **REPLY)
            logits.append(session.eval(models.random_ids(40, seed=seed)).tobytes())
        state = session.native.target_state()
    prompts = [models.random_ids(30 + 70 * seed, seed=seed) for seed in range(5)]
    return (
        reply.tokens,
        logits,
        state,
        list(map(batches.essence, model.generate_batch(prompts, **REPLY))),
    )


def test_every_cap_gives_the_resident_models_bits(load, case):
    with load(*case) as resident:
        assert resident.offloading is None
        expected = results(resident)
    most, middle, least = caps(*case)
    for cap in (most, middle, least):
        with load_capped(load, *case, cap) as model:
            assert model.fingerprint == resident.fingerprint
            assert results(model) == expected, model.offloading
            reads, misses = model.native.expert_reads()
            assert (0 < misses <= reads) == (model.native.offloaded.experts > 0)
            if cap == middle:
                checks = list(audit(model, PROMPT[:100], max_tokens=8, temperature=4.0, seed=1))
                assert len(checks) > 5 and not any(check.mismatch for check in checks)


@pytest.mark.parametrize("case", ["moe"], indirect=True)
def test_the_cap_holds_and_leaves_room_for_the_context(load, case):
    gpu, cap = memory.Gpu(), caps(*case)[0]
    load(*case).session().eval(PROMPT[:9])  # CUDA's context and kernels are outside the cap
    before = gpu.used()
    with pytest.warns(DeviceWarning):
        model = load(*case, gpu_memory=cap, context=8000)
    for _ in range(2):
        with model.session(8000) as session:
            session.generate(models.random_ids(7900), **REPLY)
            assert gpu.used() - before <= cap
    with pytest.raises(DeviceError, match="offloaded as far as it can be, the model needs"):
        load(*case, gpu_memory="300MiB")


@pytest.mark.parametrize("case", ["dense"], indirect=True)
def test_the_warning_names_a_context_that_needs_no_offloading(load, case):
    cap = least_cap(*case, lambda each: describe_offloading(each) is None) - (1 << 20)
    with pytest.warns(DeviceWarning, match="would keep it all on the GPU"):
        context = load(*case, gpu_memory=cap).native.offloaded.resident_context
    assert load(*case, gpu_memory=cap, context=context).offloading is None


@pytest.mark.parametrize("case", ["moe"], indirect=True)
@pytest.mark.filterwarnings("always::draftline.DeviceWarning")
def test_perplexity_shares_a_cap_between_two_models(case, tmp_path, capsys):
    (text := tmp_path / "text").write_text("Some words. " * 40)
    target, cap = str(case[0]), f"{2 * caps(case[0], 'ngram')[1]}B"
    options = ["--context", "64", "--limit", "2", "--json", "--gpu-memory", cap]
    assert main(["perplexity", str(text), "-m", target, "--against", target, *options]) == 0
    assert capsys.readouterr().err.count("host memory holds") == 2


@pytest.mark.parametrize(
    ("context", "ending"),
    [(511, "8,192 tokens"), (3840, "tokens; a context of 3,840 would keep it all on the GPU")],
)
def test_only_a_useful_context_is_suggested(context, ending):
    offloaded = SimpleNamespace(experts=0, matrices=1 << 20, tables=0, resident_context=context)
    assert offloading_warning(offloaded, 8192).endswith(ending)


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("12GiB", 12 << 30),
        (" 1.5 g ", 3 << 29),
        ("12GB", 12 * 10**9),
        ("512Mi", 1 << 29),
        ("7B", 7),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size("gpu_memory", text) == size


@pytest.mark.parametrize("size", ["12", "12,5GB", "-1GB", "0GiB", "GB", "12GiB x", 0, 1 << 70])
def test_a_bad_cap_is_refused(tiny, size):
    with pytest.raises(ValueError, match="gpu_memory must be"):
        Model(tiny(), gpu_memory=size)


def test_a_cap_is_refused_for_the_cpu(tiny):
    with pytest.raises(ValueError, match="gpu_memory has no effect on the CPU"):
        Model(tiny(), device="cpu", gpu_memory="1GiB")
