"""Runs the tests that start Ray in a network namespace whose only interface is loopback."""

import subprocess
import sys
from pathlib import Path

import pytest

NAMESPACE = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs a network namespace")
@pytest.mark.parametrize("tests", ["private_cluster.py", "existing_cluster.py"])
def test_on_loopback(tests):
    command = [sys.executable, "-m", "pytest", "-qx", "-pno:cacheprovider"]
    command.append(Path(__file__).with_name(tests))
    run = subprocess.run([*NAMESPACE, *command], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
