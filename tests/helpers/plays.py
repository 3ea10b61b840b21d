"""What the tests with the real Claude Code give it, and how they read what it did."""

import json
import re
import sys

from support import ROOT

MCP = [
    "--mcp-config",
    json.dumps(
        {"mcpServers": {"lab": {"command": sys.executable, "args": [str(ROOT / "tests/helpers/mcp_server.py")]}}}
    ),
]


def texts(played):
    return [made["text"] for made in played["calls"]]


def blocked(played):
    return ["overloop: blocked" in (made["text"] or "") for made in played["calls"]]


def told(played):
    """What the person is shown."""
    by_hooks = [event["content"] for event in played["events"] if event.get("subtype") == "informational"]
    by_plugin = [f"overloop: {text}" for text in told_by_plugin(played)]
    return "\n".join(by_hooks + by_plugin)


def write_build(project, log):
    """Make `make` print a log."""
    (project / "log").write_text(log)
    (project / "Makefile").write_text("all:\n\t@cat log\n")


def ending(played):
    return [event for event in played["events"] if event["type"] == "result"][-1]


def told_by_plugin(played):
    return [event["text"] for event in played["events"] if event.get("subtype") == "ui_log"]


def only_error(data):
    """Return the one line of the error log, less its time."""
    return re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d (.+)\n", (data / "errors.log").read_text())[1]


def program(path, script):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path.parent
