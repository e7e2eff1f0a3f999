"""How much memory the process and the GPU have in use."""

import ctypes
import os
import re
import resource
from contextlib import contextmanager
from pathlib import Path

import pytest


def of_process(field="VmRSS"):
    """In bytes, by its name in /proc/self/status."""
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


class Gpu:
    """The first GPU, through the driver, in the context that draftline uses."""

    def __init__(self):
        if "PYTEST_XDIST_WORKER" in os.environ:
            pytest.skip("needs the GPU to itself, so run it without -n")
        self._driver = driver = ctypes.CDLL("libcuda.so.1")
        context = ctypes.c_void_p()
        assert driver.cuInit(0) == 0
        assert driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert driver.cuCtxSetCurrent(context) == 0

    def used(self):
        free, total = ctypes.c_size_t(), ctypes.c_size_t()
        assert self._driver.cuCtxSynchronize() == 0
        assert self._driver.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total)) == 0
        return total.value - free.value

    @contextmanager
    def filled(self):
        """Takes all the memory that can be had."""
        self.used()  # waits, so that pending frees have happened
        blocks, size = [], 1 << 38
        try:
            while size >= 1 << 20:
                block = ctypes.c_uint64()
                if self._driver.cuMemAlloc_v2(ctypes.byref(block), ctypes.c_size_t(size)) == 0:
                    blocks.append(block)
                else:
                    size //= 2
            yield
        finally:
            for block in blocks:
                self._driver.cuMemFree_v2(block)
