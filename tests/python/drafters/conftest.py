"""A tiny Qwen3 in transformers, and its GGUF file, for the tests that compare with references."""

import pytest

from draftline.convert.checkpoint import convert


@pytest.fixture(scope="module")
def target():
    from support import checkpoints  # it imports torch, which the other tests here do without

    return checkpoints.build_target("qwen3")


@pytest.fixture(scope="module")
def target_file(target, tmp_path_factory):
    from support import checkpoints

    folder = tmp_path_factory.mktemp("target")
    convert(checkpoints.save(target, folder), folder / "target.gguf")
    return folder / "target.gguf"
