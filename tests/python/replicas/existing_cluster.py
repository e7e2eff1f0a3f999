"""`--replicas` on a cluster that `ray start` made. test_on_ray.py runs these."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile

import pytest

from support.servers import (
    PATIENCE,
    wait_until,
)


@pytest.fixture(scope="module")
def command():
    """Runs draftline with RAY_ADDRESS set to a cluster that `ray start` made."""
    ray_env = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}
    env = os.environ | ray_env | {"RAY_ADDRESS": "127.0.0.1:6379"}
    head = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
    head += ["--disable-usage-stats", "--include-dashboard=false", "--num-cpus=2"]

    def command(*arguments):
        line = [sys.executable, "-m", "draftline", *map(str, arguments), "--device=cpu"]
        return subprocess.run(line, env=env, capture_output=True, text=True, timeout=PATIENCE)

    def is_up():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", 6379)) == 0

    with (
        tempfile.TemporaryDirectory() as logs,
        subprocess.Popen([*head, f"--temp-dir={logs}"], env=env, start_new_session=True) as cluster,
    ):
        wait_until(is_up)
        yield command
        os.killpg(cluster.pid, signal.SIGKILL)  # asked politely, it takes half a minute


def test_a_job_writes_the_lines_of_a_single_process(command, tiny, tmp_path):
    lines = ["broken", *(json.dumps({"prompt": f"say {n}"}) for n in range(12))]
    (source := tmp_path / "prompts.jsonl").write_text("\n".join(lines))
    job = ["batch", source, "-m", tiny(), "--temperature=1.5", "-n3"]
    spread = command(*job, "--replicas=2", "--concurrency=1")
    assert spread.stderr.startswith("2 x qwen3"), spread.stderr
    assert spread.stdout == command(*job).stdout and spread.stdout.count("\n") == 13


def test_a_model_that_does_not_load_is_one_line_of_error(command, tmp_path):
    (damaged := tmp_path / "damaged.gguf").write_bytes(b"GGUF")
    alone = command("serve", "-m", damaged, "--port=0")
    spread = command("serve", "-m", damaged, "--port=0", "--replicas=2")
    assert (spread.returncode, spread.stderr) == (1, alone.stderr)
