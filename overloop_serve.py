"""The `serve` command: one process answers all the hook events of a Claude Code, for the plugin.

It first prints a greeting. Then each line of stdin is a hook's input, and gets one line on stdout: the hook's output,
or `{}`. It ends when stdin does. All state is in the data folder, as for the hooks, so it can be killed at any time.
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


class Plugin(overloop.ClaudeCode):
    """Claude Code as its plugin hears it."""

    hears_every_result = True
    is_settings_hook = False

    def readable_folder(self, origin: overloop.Origin) -> str:
        """A plugin cannot add a permission rule. Claude Code needs none for the folder of its own saved outputs."""
        if not os.path.isabs(origin.transcript):
            return ""
        return os.path.join(origin.transcript.removesuffix(".jsonl"), "tool-results")


class Server:
    """Judges events, and holds the lock of each session that it serves, so that the settings hooks stand down."""

    def __init__(self) -> None:
        self.host = Plugin()
        self.locks: dict[str, BinaryIO] = {}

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
        return overloop.handle(payload, host)

    def claim(self, session: str) -> None:
        """Take a session's lock, unless it is held here already."""
        if session in self.locks:
            return
        path = overloop.home("state", overloop.digest(session) + ".served")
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
