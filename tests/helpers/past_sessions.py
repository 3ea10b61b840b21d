"""Writes the least of a session's transcript, where its agent would keep it."""

import json
import os
import re
import time
import uuid
from pathlib import Path


def claude(session, folder):
    path = Path(".claude", "projects", re.sub("[^A-Za-z0-9]", "-", folder)[:200], f"{session}.jsonl")
    use = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {"command": "ls"}}
    opening = {"type": "user", "message": {"content": 'What is a "tool_use"?'}, "cwd": folder}
    return path, opening, {"type": "assistant", "message": {"content": [use]}, "cwd": folder}


def codex(session, folder):
    path = Path(".codex", "sessions", "2026", "01", session[:1], f"rollout-2026-01-01T00-00-00-{session}.jsonl")
    opening = {"type": "session_meta", "payload": {"id": session, "cwd": folder, "source": "exec"}}
    return path, opening, {"type": "response_item", "payload": {"type": "function_call", "call_id": "call_1"}}


def copilot(session, folder):
    path = Path(".copilot", "session-state", session, "events.jsonl")
    opening = {"type": "session.start", "data": {"sessionId": session, "context": {"cwd": folder}}}
    return path, opening, {"type": "tool.execution_start", "data": {"toolCallId": "call_1", "toolName": "bash"}}


WRITERS = {"claude": claude, "codex": codex, "copilot": copilot}


def past_session(agent, folder, when, has_call=True, session=None, padding=0):
    """Write a session that took one moment, and return its file. `padding` is the length of its last answer."""
    path, opening, call = WRITERS[agent](session or str(uuid.uuid4()), str(folder))
    stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(when))
    rows = [opening, *[call] * has_call, {"type": "answer", "text": "x" * padding}]
    (path := Path.home() / path).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps({**row, "timestamp": stamp}, separators=(",", ":")) + "\n" for row in rows))
    os.utime(path, (when, when))
    return path
