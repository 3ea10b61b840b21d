"""A stand-in for Claude Code under `overloop run`."""

import sys

from support import (
    ROOT,
)

RUN = [sys.executable, ROOT / "overloop.py", "run", "--"]

# The stand-in runs Python code. `hook` sends an event to the entries in its --settings, as Claude Code would.
STAND_IN = """
import json, os, signal, subprocess, sys, time
path = sys.argv[sys.argv.index("--settings") + 1]
settings = json.load(open(path))

def hook(name, raw=None, **fields):
    event = raw or json.dumps({"session_id": "job", "cwd": os.getcwd(), "hook_event_name": name, **fields})
    entry = settings["hooks"][name][-1]["hooks"][0]
    subprocess.run([entry["command"], *entry["args"]], input=event.encode(), capture_output=True, check=True)

def calls(number, **fields):
    for n in range(number):
        hook("PreToolUse", tool_name="Bash", tool_input={"command": f"touch {n}"}, tool_use_id=str(n), **fields)

open("started", "w").close()
exec(sys.argv[1])
"""
STARTS = "hook('SessionStart', source='startup')\n"
