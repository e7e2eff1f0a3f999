"""`kv_cache="q8"`: exact within itself, close to fp16, and half its size.

`pytest --kv-cache=q8` runs the other tests of exactness with it too.
"""

import numpy as np
import pytest

from draftline import UnsupportedError, _core
from draftline.audit import audit
from draftline.model import KV_TYPES
from support import models

Q8, F16 = {"kv_cache": "q8"}, {"kv_cache": "f16"}


@pytest.mark.parametrize(
    ("target", "draft"),
    [("qwen3", "dflash"), ("qwen35", None), ("gemma4", None), ("gpt-oss", None)],
)
def test_it_is_exact_and_close_to_fp16(load, tiny, target, draft):
    ids = models.random_ids(150)
    model = load(tiny(target, "F32"), tiny(draft) if draft else "ngram", **Q8)
    checks = list(audit(model, ids, max_tokens=24, temperature=4.0, seed=1))
    assert len(checks) > 5 and not any(check.mismatch for check in checks)
    logits = model.session().eval(ids)
    expected = load(tiny(target, "F32"), **F16).session().eval(ids)
    live = np.isfinite(expected).all(axis=0)
    assert 0 < np.median((logits - expected)[:, live].std(1) / expected[:, live].std(1)) < 0.02


@pytest.mark.parametrize("target", ["qwen3", "gemma4"])
def test_it_takes_at_most_55_percent_of_the_memory(load, tiny, target):
    def sizes(options):
        session = load(tiny(target), **options).session()
        session.eval(models.random_ids(200))
        described = _core.describe(tiny(target), KV_TYPES[options["kv_cache"]])
        return np.array([session.native.target_cache_bytes, described.state_bytes(200)])

    assert all(sizes(Q8) <= 0.55 * sizes(F16))


def test_a_session_saved_with_the_other_type_is_computed_again(load, tiny, tmp_path):
    ids, path = models.random_ids(100), tmp_path / "saved"
    f16, q8 = load(tiny(), **F16), load(tiny(), **Q8)
    assert f16.fingerprint != q8.fingerprint
    for writer, reader in ((f16, q8), (q8, f16), (q8, q8)):
        session = writer.session()
        session.eval(ids[:90])
        session.save(path)
        expected = reader.session().eval(ids)[90:]
        assert models.same_bits(reader.load_session(path).eval(ids[90:]), expected)


def test_what_has_no_q8_cache_is_refused(load, tiny):
    with pytest.raises(ValueError, match="kv_cache"):
        load(tiny(), kv_cache="q4")
    with pytest.raises(UnsupportedError, match="latent attention has no q8"):
        load(tiny("deepseek4"), **Q8)
