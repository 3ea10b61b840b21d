"""The `serve` command: one process answers all the hook events of a Claude Code, for the plugin.

It first prints a greeting. Then each line of stdin is a hook's input, and gets one line on stdout: the hook's output,
or `{}`. It ends when stdin does, and can be killed at any time.
"""

from __future__ import annotations

import os
import sys

import overloop

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import Namespace
    from collections.abc import Iterator
    from typing import BinaryIO

    from overloop import Json

# The plugin's own event: some events of this session were let through unjudged.
EVENTS_LOST = "EventsLost"
# Reading and writing the state would be most of what these events cost, so it is written only so often.
FREQUENT_EVENTS = ("PreToolUse", "PostToolUse", "PostToolUseFailure", "PostToolBatch")
UNSAVED_EVENTS = 30


class Plugin(overloop.ClaudeCode):
    """Claude Code as its plugin hears it."""

    hears_every_result = True
    is_settings_hook = False

    def readable_folder(self, origin: overloop.Origin) -> str:
        """A plugin cannot add a permission rule. Claude Code needs none for the folder of its own saved outputs."""
        if not os.path.isabs(origin.transcript):
            return ""
        return os.path.join(origin.transcript.removesuffix(".jsonl"), "tool-results")


class KeptState(overloop.State):
    """A session's state, kept in memory from one event to the next. Its file may be some events behind."""

    may_wait = False  # The event being judged need not be written at once.

    def __init__(self, origin: overloop.Origin, faults: int) -> None:
        super().__init__(origin, faults)
        self.header = b""  # The file's first line as this process wrote it. It changes whenever the file does.
        self.unsaved_events = 0

    def header_on_disk(self) -> bytes:
        """Return the file's first line."""
        try:
            with open(self.path("state"), "rb", buffering=0) as file:
                return file.read(100).partition(b"\n")[0]
        except FileNotFoundError:
            return b""

    def is_current(self, origin: overloop.Origin, faults: int) -> bool:
        """Tell whether this is an event's state, and no one has written or voided its file since this process did."""
        if (origin.session, faults) != (self.origin.session, self.faults):
            return False
        return bool(self.header) and self.header == self.header_on_disk()

    def turn_to(self, origin: overloop.Origin) -> None:
        """Unpack an agent's history in the place of the last one's."""
        if origin.agent != self.origin.agent:
            self.others = self.packed_histories(overloop.STATE_BYTES)
            self.key = overloop.digest(origin.agent)
            packed = self.others.pop(self.key, None)
            self.history = overloop.unpack(packed[1]) if packed else overloop.History()
        self.origin = origin

    def save(self, has_budget: bool) -> None:
        """Write the state, unless that can wait. A budget must lose no call, and another process may tell of a halt."""
        self.unsaved_events += 1
        is_needed = has_budget or self.run.halt_reason or not self.header
        if self.may_wait and not is_needed and self.unsaved_events < UNSAVED_EVENTS:
            return
        # The file counts one more change, so that whoever reads it blocks nothing for what it may have missed.
        self.run.changes += 1
        super().save(has_budget)
        self.run.changes -= 1
        self.header = self.header_on_disk()
        self.unsaved_events = 0


class Server:
    """Judges events, and holds the lock of each session that it serves, so that the settings hooks stand down."""

    def __init__(self) -> None:
        self.host = Plugin()
        self.locks: dict[str, BinaryIO] = {}
        self.state: KeptState | None = None
        self.event_name = ""

    def answer(self, line: bytes) -> bytes:
        """Return the line that answers a line."""
        reply = overloop.respond(line, self.host, self.handle)
        return overloop.encode(reply.stdout or "{}") + b"\n"

    def handle(self, payload: Json, host: overloop.Host) -> overloop.Decision:
        """Take one payload through the guards."""
        session = host.origin(payload).session
        if payload["hook_event_name"] == EVENTS_LOST:
            raise overloop.OverloopError("the plugin's process did not answer in time, and was started again")
        if payload["hook_event_name"] == "SessionStart" and session not in self.locks:
            self.release_sessions()  # Claude Code has left them, and another may resume them without the plugin.
        self.claim(session)
        self.event_name = payload["hook_event_name"]
        return overloop.handle(payload, host, self.state_of)

    def state_of(self, origin: overloop.Origin, faults: int) -> overloop.State:
        """Return the state for an event: from memory, unless the file has something newer."""
        if not self.state or not self.state.is_current(origin, faults):
            self.state = KeptState(origin, faults)
        self.state.turn_to(origin)
        self.state.may_wait = self.event_name in FREQUENT_EVENTS
        return self.state

    def claim(self, session: str) -> None:
        """Take a session's lock, unless it is held here already."""
        if session in self.locks:
            return
        path = overloop.session_file(session, "served")
        try:
            self.locks[session] = overloop.lock(path)
        except overloop.OverloopError:  # Another Claude Code has the same session open. The failure made way.
            self.locks[session] = overloop.lock(path)

    def release_sessions(self) -> None:
        """Give up every lock."""
        while self.locks:
            self.locks.popitem()[1].close()


def lines_of(stream: BinaryIO) -> Iterator[bytes]:
    """Yield each whole line. Of one that is too long, yield only enough to show that."""
    while line := stream.readline(overloop.MAX_BYTES + 1):
        end = line
        while end and not end.endswith(b"\n"):
            end = stream.readline(overloop.CHUNK)
        yield line


def answer_lines(source: BinaryIO, sink: BinaryIO) -> None:
    """Greet, then answer each line until there are no more."""
    server = Server()
    greeting = {"version": overloop.FORMAT, "overloop": overloop.__version__, "python": sys.executable}
    try:
        sink.write(overloop.json_line(greeting))
        sink.flush()
        for line in lines_of(source):
            sink.write(server.answer(line))
            sink.flush()
    finally:
        server.release_sessions()


def serve(args: Namespace, config: overloop.Config) -> int:
    """Answer hook events from stdin, one to a line."""
    answer_lines(sys.stdin.buffer, sys.stdout.buffer)
    return 0


def main() -> None:
    """Serve for the plugin, without the command line's imports. On an old Python exit, so that it tries another."""
    if sys.version_info[:2] < overloop.OLDEST_PYTHON:
        sys.exit(1)
    answer_lines(sys.stdin.buffer, sys.stdout.buffer)
