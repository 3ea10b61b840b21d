"""Waits for all that a test has started, even for a process whose parent has gone. Only Linux lets it."""

import contextlib
import ctypes
import os
import signal
import sys
import time
from pathlib import Path

PR_SET_CHILD_SUBREAPER = 36


def children():
    """Return the name of each child by its id. One that has ended counts until it is waited for."""
    found = {}
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            name, _, fields = (path / "stat").read_text(errors="replace").partition("(")[2].rpartition(")")
            if fields.split()[1:2] == [str(os.getpid())]:
                found[int(path.name)] = name
    return found


@contextlib.contextmanager
def all_ended(seconds=60):
    """Leave the block only when every process that began in it has ended. Kill those that will not, and fail."""
    if sys.platform != "linux":
        yield
        return
    assert ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0  # Orphans now become children.
    earlier = children()
    yield
    deadline = time.monotonic() + seconds
    killed = set()
    while left := {pid: name for pid, name in children().items() if pid not in earlier}:
        for pid, name in left.items():
            with contextlib.suppress(ChildProcessError):  # Its `Popen` has waited for it meanwhile.
                if not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() > deadline:
                    os.kill(pid, signal.SIGKILL)
                    killed.add(name)
        time.sleep(0.02)
    assert not killed, f"still running after {seconds} s: {', '.join(sorted(killed))}"
