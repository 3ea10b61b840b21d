"""Feed many events, one a line on stdin, to overloop in one process:  feed.py PYZ SPILL_FOLDER DAYS_AGO

For data that one hook process for each event cannot make: thousands of spills, or spills of an earlier day.
"""

import importlib
import io
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

# overloop lists the spill folder for each new spill, so new ones wait elsewhere, and are moved there this often.
BATCH = 50


def main(pyz: str, spill_folder: str, days_ago: str) -> None:
    sys.path.insert(0, os.path.join(pyz, "site-packages"))
    overloop = importlib.import_module("overloop")
    folder, then = Path(spill_folder), time.time() - int(days_ago) * 86400
    earlier = set(folder.glob("*.txt"))
    events = sys.stdin.buffer.readlines()
    with tempfile.TemporaryDirectory(dir=folder.parent) as waiting, mock.patch("time.time", lambda: then):
        for start in range(0, len(events), BATCH):
            for event in events[start : start + BATCH]:
                with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(event))), mock.patch("os._exit", int):
                    overloop.hook()  # It ends by os._exit, which here only returns.
            for spill in set(folder.glob("*.txt")) - earlier:
                spill.rename(Path(waiting, spill.name))
        for spill in Path(waiting).iterdir():
            if int(days_ago):
                os.utime(spill, (then, then))
            spill.rename(folder / spill.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
