"""Keeps the extension's objects, which run without the GIL, to one caller at a time."""

import atexit
import signal
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from draftline.errors import StateError

_guards: "weakref.WeakSet[Guard]" = weakref.WeakSet()
_exiting = threading.Event()


class Guard:
    """Admits one call at a time to a session or a batch, until it is closed."""

    def __init__(self, owner: str = "session") -> None:
        self._owner = owner
        self._closed = False
        # Reentrant only so that a draft function may close its own session without a deadlock.
        self._lock = threading.RLock()
        self._busy = False
        _guards.add(self)

    def check(self) -> None:
        """Raises if the call should not go on. Long calls check between steps."""
        if _exiting.is_set() and threading.current_thread().daemon:
            raise SystemExit
        if self._closed:
            raise StateError(f"the {self._owner} is closed")

    @contextmanager
    def hold(self) -> Iterator[None]:
        self.check()
        if self._busy or not self._lock.acquire(blocking=False):
            raise StateError(
                f"the {self._owner} is busy with another call; give each thread its own"
            )
        try:
            self._busy = True
            yield
        finally:
            self._busy = False
            self._lock.release()

    def close(self) -> None:
        """Refuses further calls, and waits for the one in another thread, if any, to end."""
        self._closed = True
        self.wait()

    def wait(self) -> None:
        with self._lock:
            pass


@contextmanager
def deferred_interrupt() -> Iterator[None]:
    """Runs the handler of a Ctrl-C that arrives within the block only once the block is over."""
    handler, frames = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda _, frame: frames.append(frame))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if frames:
            handler(signal.SIGINT, frames[0])


@atexit.register
def _end_daemon_calls() -> None:
    # CPython kills a daemon thread that asks for the GIL during shutdown, and doing so to one with
    # C++ frames on its stack aborts the process.
    _exiting.set()
    for guard in list(_guards):
        guard.wait()
