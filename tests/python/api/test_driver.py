"""A machine whose NVIDIA driver is too old for the build is told so."""

import os
import shutil
import subprocess
import sys

import pytest

from draftline import _core

OLD_DRIVER = 'extern "C" int cuDriverGetVersion(int* version) { *version = 11040; return 0; }'


def test_an_old_driver_is_named_with_its_version(tiny, tmp_path):
    if "built without it" in _core.cuda_unavailable_reason() or not shutil.which("c++"):
        pytest.skip("needs a build with CUDA, and a compiler")
    compile = ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile, input=OLD_DRIVER, text=True, check=True)
    run = subprocess.run(
        [sys.executable, "-m", "draftline", "run", "--device", "cuda", "-m", tiny(), "Hi"],
        env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 1
    assert "driver supports CUDA 11.4" in run.stderr and "update the driver" in run.stderr
