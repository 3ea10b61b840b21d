"""Feed many events, one a line on stdin, to overloop in one process:  feed.py PYZ DAYS_AGO

For data that one hook process for each event cannot make: thousands of spills, or spills of an earlier day.
"""

import importlib
import os
import sys
import time
from pathlib import Path
from unittest import mock


def main(pyz: str, days_ago: str) -> None:
    sys.path.insert(0, os.path.join(pyz, "site-packages"))
    overloop = importlib.import_module("overloop")
    folder, then = Path(overloop.home("spill")), time.time() - int(days_ago) * 86400
    earlier = set(folder.glob("*.txt"))
    # Expiry is off: it lists every spill for each new one, and would take the old spills that `prune` is to find.
    with mock.patch.object(overloop, "expired", return_value=[]), mock.patch("time.time", lambda: then):
        for line in sys.stdin:
            overloop.respond(line.encode(), overloop.ClaudeCode())
    if int(days_ago):
        for spill in set(folder.glob("*.txt")) - earlier:
            os.utime(spill, (then, then))
        folder.touch()  # A file's new date does not change its folder, which is what the extension watches.


if __name__ == "__main__":
    main(*sys.argv[1:])
