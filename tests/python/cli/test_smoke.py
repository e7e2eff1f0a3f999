"""`draftline smoke`, on stand-ins for the executables. `.ci/run` runs it on the real ones."""

import pytest

from draftline import _core
from draftline.cli.main import main


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.setattr(_core, "__file__", str(tmp_path / "_core.so"))

    def install(name, script):
        path = tmp_path / "bin" / f"smoke_{name}"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)

    return install


def test_options_reach_every_program(install, capfd):
    for name in "ab":
        install(name, 'echo "$@"')
    assert main(["smoke", "--device", "cpu", "--kernels", "portable"]) == 0
    out = capfd.readouterr().out
    assert out.count("--device cpu --kernels portable\n") == 2
    assert out.endswith("All 2 passed.\n")


def test_failures_are_named_and_the_rest_still_run(install, capfd):
    install("a", "exit 1")
    install("b", "true")
    install("c", "kill -KILL $$")
    assert main(["smoke"]) == 1
    assert capfd.readouterr().out.endswith("FAILED: smoke_a, smoke_c\n")


def test_having_nothing_to_run_is_an_error(install, capfd):
    assert main(["smoke"]) == 1
    assert "no smoke executables are in" in capfd.readouterr().err


def test_asking_for_an_unusable_gpu_says_why(install, capfd, monkeypatch):
    install("a", "true")
    monkeypatch.setattr(_core, "cuda_unavailable_reason", lambda: "no driver")
    assert main(["smoke", "--device", "cuda"]) == 1
    assert "CUDA cannot be used: no driver" in capfd.readouterr().err
