"""The hook entry that `install` gives another agent, and the script that it runs.

The entry names only the script, so it stays the same when overloop or Python is upgraded. It succeeds whatever has
been deleted: these agents deny a call when a hook fails.
"""

from __future__ import annotations

import os
import shlex
from typing import TYPE_CHECKING

from overloop import BOOT, below_home, field, path_for_cmd

if TYPE_CHECKING:
    from overloop import Json

SECONDS = 30  # After this the agent gives up on the hook, and lets the call run.


def script_name(agent: str) -> str:
    """Name an agent's script. The name also marks an entry as overloop's, so it must never change."""
    return f"overloop-{agent}-hook"


def script_stem(agent: str, lib: str) -> str:
    """Return the path of an agent's script, less the ending that it has on Windows."""
    return os.path.join(os.path.dirname(lib), "bin", script_name(agent))


def scripts(agent: str, python: str, lib: str) -> dict[str, bytes]:
    """Return the script that starts an agent's hook, by its path."""
    boot = BOOT.format(f"overloop_extras.agents.{agent}.adapter")
    if os.name == "nt":
        one_line = f"exec({boot!r})"  # A batch file cannot hold a line break.
        program = f'"{path_for_cmd(python)}"' if path_for_cmd(python) else "py -3"
        words = f'{program} -I -S -c "{one_line}"'
        return {script_stem(agent, lib) + ".cmd": f'@{words} "%~dp0..\\lib" %*\r\n@exit /b 0\r\n'.encode()}
    command = shlex.join([python, "-I", "-S", "-c", boot, lib])
    return {script_stem(agent, lib): os.fsencode(f'#!/bin/sh\nexec {command} "$@"\n')}


def for_sh(stem: str, *arguments: str) -> str:
    """Return the command for a POSIX shell. Through $HOME, a project's entry serves everyone who has overloop."""
    relative = below_home(stem).replace(os.sep, "/")
    script = f'"$HOME"/{shlex.quote(relative)}' if relative else shlex.quote(stem)
    return " ".join([script, *arguments, "2>/dev/null || true"])


def for_powershell(stem: str, *arguments: str) -> str:
    """Return the command for PowerShell."""
    relative = below_home(stem).replace(os.sep, "/")
    quoted = "'{}.cmd'".format((relative or stem).replace("'", "''"))
    script = f"(Join-Path $HOME {quoted})" if relative else quoted
    return "try { " + " ".join(["&", script, *arguments]) + " } catch {}; exit 0"


def runs_script(entry: Json, agent: str) -> bool:
    """Tell whether a hook entry is overloop's."""
    return any(script_name(agent) in field(entry, key) for key in ("command", "bash"))


def small_loop(result: Json) -> list[Json]:
    """Return the payloads of a listing made three times over. The last must be denied."""
    call = {"session_id": "self-test", "cwd": os.sep, "tool_name": "Bash", "tool_input": {"command": "ls"}}
    payloads = []
    for attempt in "123":
        payloads.append({**call, "hook_event_name": "PreToolUse", "tool_use_id": attempt})
        payloads.append({**call, "hook_event_name": "PostToolUse", "tool_use_id": attempt, **result})
    return payloads[:-1]
