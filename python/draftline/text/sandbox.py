"""Runs chat templates, which are untrusted programs, in a child process (sandbox_worker.py).

One child serves every template and thread. It is a fresh interpreter and not a fork, so it shares
no locks or CUDA state with this process. It starts on first use, and again after a template has
ended it. It exits when its stdin closes, so it does not outlive a parent that was killed.
"""

import atexit
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen
from typing import Any, cast

from draftline.errors import TemplateError

MAX_SECONDS = 10.0  # of CPU time, so that a busy machine changes nothing
MAX_BYTES = 1 << 29
MAX_CHARACTERS = 1 << 24  # of the input as JSON, and of the output

_lock = threading.Lock()
_child: Popen[bytes] | None = None


def run(source: str, variables: dict[str, Any] | None = None) -> Any:
    """The rendered text or, without `variables`, the names of those that the template reads."""
    limits = {"seconds": MAX_SECONDS, "characters": MAX_CHARACTERS}
    request = json.dumps({"source": source, "variables": variables, **limits}, ensure_ascii=False)
    if len(request) > MAX_CHARACTERS:
        raise TemplateError(f"the chat template and its input exceed {MAX_CHARACTERS:,} characters")
    with _lock:
        try:
            reply = _exchange(request.encode("utf-8", "surrogatepass") + b"\n")
        except BaseException:  # also Ctrl-C, which would leave this reply for the next caller
            _stop()
            raise
    if "error" in reply:
        raise TemplateError(f"the chat template {reply['error']}")
    return reply["result"]


def start() -> None:
    """Starts the child without waiting for it, so that it is ready by the first `run`."""
    with _lock:
        _running_child()


def _running_child() -> Popen[bytes]:
    global _child
    if _child is None or _child.poll() is not None:
        _stop()
        _child = Popen(
            [sys.executable, "-S", Path(__file__).with_name("sandbox_worker.py"), str(MAX_BYTES)],
            stdin=PIPE,
            stdout=PIPE,
            stderr=DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path)))},
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
    return _child


def _exchange(request: bytes) -> Any:
    child = _running_child()
    assert child.stdin and child.stdout
    with suppress(BrokenPipeError):
        child.stdin.write(request)
        child.stdin.flush()
    if (line := child.stdout.readline()).endswith(b"\n"):
        return json.loads(line)
    if (status := child.wait()) == -signal.SIGPROF:
        raise TemplateError(f"the chat template went over its limit of {MAX_SECONDS:g} seconds")
    raise TemplateError(f"the process that runs the chat template ended with status {status}")


@atexit.register
def _stop() -> None:
    global _child
    child, _child = _child, None
    if child is not None:
        with suppress(BrokenPipeError), child:  # leaving this closes the pipes and waits
            child.kill()


def _after_fork() -> None:
    """A forked process must not share the pipes. It starts a child of its own if it needs one."""
    global _child, _lock
    if _child is not None:
        for pipe in (_child.stdin, _child.stdout):
            cast(BufferedReader, pipe).raw.close()  # another thread may have held the buffer's lock
        _child.returncode = 0  # the original process waits for it
    _child, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_after_fork)
