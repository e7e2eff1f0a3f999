"""What changes a model's fingerprint, and what does not."""

import shutil

import pytest

from draftline import Error, _core, identity
from draftline.hub import cache


def test_replies_carry_it_and_drafters_threads_and_paths_leave_it_alone(load, tiny, tmp_path):
    model = load(copy := shutil.copy(tiny(), tmp_path))
    shutil.copy(tiny("qwen3", "Q4_0"), copy)  # after loading
    assert model.session().generate([1], max_tokens=1).fingerprint == model.fingerprint
    assert model.generate_batch([[1]], max_tokens=1)[0].fingerprint == model.fingerprint
    assert load(tiny(), tiny("dflash"), threads=2).fingerprint == model.fingerprint
    assert load(copy).fingerprint != model.fingerprint


def test_the_kernels_and_the_build_change_it(load, tiny, monkeypatch):
    names = _core.cpu_kernels()
    found = [load(tiny(), device="cpu", kernels=name).fingerprint for name in (None, *names)]
    assert found[0] == found[1] and len(set(found)) == len(names)
    monkeypatch.setattr(identity, "build_digest", lambda: "another")
    assert load(tiny(), device="cpu", kernels=None).fingerprint not in found


@pytest.mark.parametrize("block", [1 << 18, 1 << 26])
def test_one_bit_of_any_part_changes_it(tiny, tmp_path, monkeypatch, private_cache, block):
    monkeypatch.setattr(cache, "_BLOCK_BYTES", block)

    def digest(name, flipped=None):
        first, second = (tmp_path / f"{name}-0000{n}-of-00002.gguf" for n in (1, 2))
        shutil.copy(tiny(), first)
        data = bytearray(tiny().read_bytes())
        if flipped is not None:
            data[flipped] ^= 1
        second.write_bytes(data)
        return identity.model_digest(first)

    assert digest("a") == digest("b")
    assert len({digest("c"), digest("d", 0), digest("e", 1 << 18), digest("f", -1)}) == 4


def test_a_file_that_is_replaced_during_the_load_is_refused(load, tiny, tmp_path, monkeypatch):
    path, other, engine = shutil.copy(tiny(), tmp_path), tiny("qwen3", "Q4_0"), _core.Engine
    monkeypatch.setattr(_core, "Engine", lambda *a: (engine(*a), shutil.copy(other, path))[0])
    with pytest.raises(Error, match="changed while it was being loaded"):
        load(path)


@pytest.mark.parametrize(("size", "digest"), [(5, "beed38a8d310"), (2**26 + 5, "b87dba435533")])
def test_the_digest_that_saved_sessions_store_never_changes(tmp_path, private_cache, size, digest):
    with (path := tmp_path / "m.gguf").open("wb") as file:
        file.write(b"GGUF")
        file.truncate(size)
    assert identity.model_digest(path) == digest
