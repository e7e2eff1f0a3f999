"""Memory bandwidth, the bytes that a forward pass reads, and this process's use of the machine."""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from draftline import _core
from draftline.errors import DeviceError
from draftline.model import Model

_IDLE_SECONDS = 0.02
_IDLE_TRIES = 50
_LOOKED_UP = ("per_layer_token_embd.weight", "ffn_gate_tid2eid.weight")  # a row per token


def measure_bandwidth(device: str, threads: int | None) -> float:
    """The bytes a second that a device can read.

    A child process measures it, so that its large buffer does not count towards our peak memory.
    """
    code = f"from draftline import _core; print(_core.read_bandwidth({device!r}, {threads or 0}))"
    child = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    if child.returncode != 0:
        reason = child.stderr.strip().rpartition("\n")[2]
        raise DeviceError(f"cannot measure the memory's bandwidth ({reason}); give --bandwidth")
    return float(child.stdout)


def pass_bytes(model: Model, context: int, rows: int = 1) -> int:
    """What a pass after `context` tokens must read: its weights, KV cache and recurrent state.

    Of the routed experts, that is as many as `rows` rows touch on average if they choose at random.
    """
    file = _core.GgufFile(model.path)
    keys, sizes = file.metadata(), {tensor.name: tensor.nbytes for tensor in file.tensors()}
    if "output.weight" in sizes:  # the embedding is then only looked up, a row per token
        del sizes["token_embd.weight"]
    total = sum(size for name, size in sizes.items() if not name.endswith(_LOOKED_UP))
    if routed := sum(size for name, size in sizes.items() if name.endswith("_exps.weight")):
        prefix = keys["general.architecture"]
        # Either key may repeat its value for each layer.
        used, count = (np.max(keys[f"{prefix}.expert_{key}"]) for key in ("used_count", "count"))
        total -= round(routed * (1 - used / count) ** rows)
    return total + sum(count * size for *_, count, size in model.native.state_parts(context))


def peak_resident_bytes() -> int:
    # Linux's getrusage would also count the peak of whichever process started this one.
    status = Path("/proc/self/status")
    for line in status.read_text().splitlines() if status.exists() else []:
        if line.startswith("VmHWM:"):
            return int(line.split()[1]) * 1024
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def wait_until_idle() -> None:
    """Waits until this process's threads stop spinning, so that they take no time from another."""
    for _ in range(_IDLE_TRIES):
        used = time.process_time()
        time.sleep(_IDLE_SECONDS)
        if time.process_time() - used < _IDLE_SECONDS / 10:
            return
