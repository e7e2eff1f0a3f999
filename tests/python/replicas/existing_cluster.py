"""`--replicas` with RAY_ADDRESS set. test_on_ray.py runs these."""

import json
import subprocess
import sys

import pytest

from support.servers import PATIENCE

HOLD_A_CLUSTER = """
import json, os, sys
from draftline.replicas.cluster import open_cluster

with open_cluster(2, "cpu", None):
    import ray

    address = ray.get_runtime_context().gcs_address
    print(json.dumps(dict(os.environ, RAY_ADDRESS=address)), flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def command():
    """Runs draftline with the address and the token of another process's cluster."""

    def command(*arguments):
        line = [sys.executable, "-m", "draftline", *map(str, arguments), "--device=cpu"]
        return subprocess.run(line, env=env, capture_output=True, text=True, timeout=PATIENCE)

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_A_CLUSTER], **pipes) as holder:
        env = json.loads(holder.stdout.readline())
        yield command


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
