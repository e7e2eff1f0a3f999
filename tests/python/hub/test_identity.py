"""What changes a fingerprint, and what does not."""

import shutil

import pytest

from draftline import identity
from draftline.hub import cache


@pytest.mark.parametrize("block", [1 << 18, 1 << 26])
def test_one_bit_of_any_part_changes_it_and_the_place_does_not(tiny, tmp_path, monkeypatch, block):
    monkeypatch.setattr(cache, "_BLOCK_BYTES", block)

    def copy(folder, flipped=None):
        (tmp_path / folder).mkdir()
        first, second = (tmp_path / folder / f"{folder}-0000{n}-of-00002.gguf" for n in (1, 2))
        shutil.copy(tiny(), first)
        data = bytearray(tiny().read_bytes())
        if flipped is not None:
            data[flipped] ^= 1
        second.write_bytes(data)
        return identity.fingerprint(first, "cpu avx2")

    assert copy("a") == copy("b")
    assert len({copy("c"), copy("d", 0), copy("e", 1 << 18), copy("f", -1)}) == 4


def test_the_kernels_the_settings_and_the_build_change_it(tiny, monkeypatch):
    cases = [("cpu avx2", "f16"), ("cpu neon", "f16"), ("cpu avx2", "q8")]
    found = {identity.fingerprint(tiny(), *case) for case in cases}
    monkeypatch.setattr(identity, "build_digest", lambda: "another")
    assert len(found | {identity.fingerprint(tiny(), *cases[0])}) == 4
