"""Reads GitHub Copilot CLI's transcripts."""

from __future__ import annotations

import os
import re
from typing import TYPE_CHECKING

from overloop import field
from overloop_hosts import copilot_tools as tools
from overloop_hosts.copilot import HOST, copilot_home
from overloop_replay.lines import seconds
from overloop_replay.records import (
    Compaction,
    ModelRequest,
    Opening,
    Reader,
    Title,
    Tokens,
    ToolCall,
    ToolResult,
    UserText,
)
from overloop_replay.transcripts import count_in, without_ending

if TYPE_CHECKING:
    from collections.abc import Iterator

    from overloop import Json
    from overloop_replay.lines import Lines
    from overloop_replay.records import Fact

# Bulky rows that repeat what others say.
IGNORED_ROWS = ('{"type":"hook.', '{"type":"system.message"')
CUT_ABOVE_CHARS = 20 << 10  # Copilot saves a longer output,
CUT_SHOWN_CHARS = 870  # and shows about this much: its start, in a notice.
# What Copilot puts between a result and a hook's remark on it.
REMARK = re.compile(r'\n\nTool "[^"\n]{1,200}" (?:succeeded|failed)\. Additional guidance from')
BY_A_HOOK = ("Denied by preToolUse hook: ", "Permission denied by a PermissionRequest hook: ")
REFUSED = "Permission for this call was denied. "  # The replay knows a refusal by Claude Code's words for one.
NOTIFICATION = "<task-notification>"  # And a notification likewise.


def session_id(path: str) -> str:
    """Return a session's id. Every transcript has the same name, in a folder that is named for its session."""
    name = os.path.basename(without_ending(path))
    return os.path.basename(os.path.dirname(os.path.abspath(path))) if name == "events" else name


def tokens_in(usage: Json) -> Tokens:
    """Return a request's tokens. Copilot's input includes those of the cache."""
    read, written = count_in(usage, "cacheReadTokens"), count_in(usage, "cacheWriteTokens")
    return Tokens(
        max(count_in(usage, "inputTokens") - read - written, 0), count_in(usage, "outputTokens"), read, written
    )


def numbered(text: str, first: int) -> str:
    """Return a file's lines as a Read shows them, which is how the replay knows what the model has."""
    return "\n".join(f"{number}\t{line}" for number, line in enumerate(text.split("\n"), first))


def error_text(error: Json) -> str:
    """Return why a call failed, with overloop's own words at the start if it blocked the call."""
    message = REMARK.split(field(error, "message"))[0]
    if field(error, "code") != "denied" and not message.startswith(BY_A_HOOK):
        return message
    reason = message.partition("hook: ")[2]
    return reason if reason.startswith("overloop: ") else REFUSED + message


class CopilotTranscript:
    """Turns the rows of one session into records."""

    def __init__(self) -> None:
        self.cwd = ""
        self.requests: dict[str, str] = {}  # Each agent's latest.
        self.open_calls: dict[str, ToolCall] = {}

    def records(self, row: Json) -> Iterator[Fact]:
        """Yield the records of one row."""
        kind, data = field(row, "type"), field(row, "data", dict)
        agent, when = field(row, "agentId"), seconds(row.get("timestamp"))
        if kind in ("session.start", "session.resume", "session.context_changed"):
            self.cwd = field(data.get("context"), "cwd") or field(data, "cwd") or self.cwd
            yield Opening(self.cwd, when)
        elif kind == "session.usage_record":
            usage = field(data, "usage", dict)
            name = field(usage, "apiCallId") or field(row, "id")
            self.requests[agent] = name
            yield ModelRequest(name, agent, when, field(usage, "model"), tokens_in(usage), shared_as=name)
        elif kind == "assistant.message":
            name = field(data, "apiCallId") or field(row, "id")
            self.requests[agent] = name
            yield ModelRequest(
                name, agent, when, field(data, "model"), Tokens(), text_chars=len(field(data, "content"))
            )
        elif kind == "tool.execution_start":
            yield from self.call(data, agent, when)
        elif kind == "tool.execution_complete" and (call := self.open_calls.pop(field(data, "toolCallId"), None)):
            yield self.result(call, data)
        elif kind in ("user.message", "system.notification") and not agent:
            text = field(data, "content")
            yield UserText(NOTIFICATION + text if text.lstrip().startswith(tools.NOT_FROM_THE_PERSON) else text)
        elif kind == "session.truncation" or (kind == "session.compaction_complete" and data.get("success")):
            yield Compaction(agent)
        elif kind == "session.title_changed":
            yield Title(field(data, "title"))

    def call(self, data: Json, agent: str, when: float) -> Iterator[Fact]:
        """Yield a call, unless the guards would never see it."""
        name, call_id = field(data, "toolName"), field(data, "toolCallId")
        if call_id and name not in tools.UNGUARDED:
            tool, arguments = tools.translated(name, data.get("arguments"))
            call = ToolCall(call_id, agent, when, self.requests.get(agent, call_id), tool, arguments, self.cwd)
            self.open_calls[call_id] = call
            yield call

    def result(self, call: ToolCall, data: Json) -> ToolResult:
        """Return what the model was shown for a call."""
        if not data.get("success"):
            return ToolResult(call.id, call.agent, error_text(field(data, "error", dict)), failed=True)
        text = REMARK.split(field(data.get("result"), "content"))[0]
        if call.tool in ("Bash", "PowerShell"):
            shell = tools.ShellText(text)
            if shell.has_ended():
                return ToolResult(call.id, call.agent, shell.result().text, failed=bool(shell.exit_code()))
        elif call.tool == "Read" and tools.lines_shown(text):
            text = numbered(text, field(call.input, "offset", int) or 1)
        return ToolResult(call.id, call.agent, text)


def read(path: str, subagents: list[str], lines: Lines) -> Iterator[Fact]:
    """Yield a session's records. Its subagents' are in the same file."""
    transcript = CopilotTranscript()
    for row in lines.rows(path, IGNORED_ROWS):
        yield from transcript.records(row)


READER = Reader(
    name=HOST.name,
    folders=lambda: [os.path.join(copilot_home(), "session-state")],
    recognises=lambda row: row.get("type") == "session.start",
    session_id=session_id,
    subagent_files=lambda path: [],
    read=read,
    cuts=(CUT_ABOVE_CHARS, CUT_SHOWN_CHARS),
)
