"""Reads Claude Code's transcripts."""

from __future__ import annotations

import gzip
import heapq
import io
import os
import zlib
from datetime import datetime
from typing import TYPE_CHECKING, Any

import overloop
from overloop import OverloopError, field, newest
from overloop_replay.files import find_files
from overloop_replay.replay import Recorded, Replay

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from overloop import Config, Json


# The client writes these in the user's name, and they are not prompts.
NOT_PROMPTS = ("<local-command-", "<command-name>/compact", "<system-reminder>", "Caveat: ")


def open_transcript(path: str) -> io.TextIOWrapper:
    """Open a transcript as text, whether or not it is compressed, in the encoding that it was saved in."""
    with open(path, "rb") as file:
        opener: Any = gzip.open if file.read(2) == b"\x1f\x8b" else open
    with opener(path, "rb") as file:
        encoding = overloop.encoding_of(file.read(2))
    return io.TextIOWrapper(opener(path, "rb"), encoding, "replace")


def seconds(stamp: str) -> float:
    """Return a row's time, or 0 if it has none."""
    try:
        return datetime.fromisoformat(stamp.replace("Z", "+00:00")).timestamp() if stamp else 0.0
    except (ValueError, OverflowError, OSError):
        return 0.0


def subagent_files(path: str) -> list[str]:
    """Return the transcripts of a session's subagents."""
    folder = os.path.join(path.removesuffix(".gz").removesuffix(".jsonl"), "subagents")
    return find_files([folder], (".jsonl", ".jsonl.gz")) if os.path.isdir(folder) else []


class Transcript:
    """Streams one session, subagents included, through a replay."""

    def __init__(self, path: str, config: Config, watch: Callable[[Recorded], None] | None = None) -> None:
        self.path, self.replay, self.watch = path, Replay(config), watch
        self.rows = self.unreadable = self.chars = 0
        self.problem = ""
        self.usage = overloop.Meter()
        self.estimate = 0
        self.open: dict[str, tuple[str, dict[str, Recorded]]] = {}  # agent: (message id, its calls)
        self.seen: Json = {}
        self.subagents = subagent_files(path)
        for _, row in self.merged():
            self.take(row)
        for agent in list(self.open):
            self.flush(agent)

    def read(self, path: str) -> Iterator[tuple[float, Json]]:
        """Yield a file's rows with their times, and count the lines that are no rows."""
        when = 0.0
        try:
            with open_transcript(path) as file:
                while line := file.readline(overloop.MAX_BYTES + 1):
                    try:
                        row = overloop.loads_bounded(line.removeprefix("\ufeff").strip() or "{}")
                    except (ValueError, OverloopError) as error:
                        row = None
                        self.problem = self.problem or (f"a line is {error}" if "limit" in str(error) else "")
                        while line and not line.endswith("\n"):
                            line = file.readline(overloop.CHUNK)
                    if not isinstance(row, dict):
                        self.unreadable += 1
                    elif field(row, "type"):
                        self.rows += 1
                        when = max(when, seconds(field(row, "timestamp")))
                        yield when, row if path == self.path else {"agentId": path, **row, "isSidechain": True}
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            self.unreadable += 1
            self.problem = f"could not be read to the end: {error}"

    def merged(self) -> Iterator[tuple[float, Json]]:
        """Yield the rows of all the session's files in order of time, with a file open only while its agent runs."""

        def lazily(path: str) -> Iterator[tuple[float, Json]]:
            counts = self.rows, self.unreadable
            start = next((when for when, _ in self.read(path)), 0.0)
            self.rows, self.unreadable = counts
            yield start, {}
            yield from self.read(path)

        return heapq.merge(self.read(self.path), *map(lazily, self.subagents), key=lambda timed: timed[0])

    def flush(self, agent: str) -> None:
        """Replay an agent's open message."""
        if calls := list(self.open.pop(agent, ("", {}))[1].values()):
            self.replay.message(calls, agent)
            if self.watch:
                for call in calls:
                    self.watch(call)

    def flush_finished(self, speaker: str) -> None:
        """Replay the speaker's last message and others that have all their results, in the order that they ended."""
        for agent, (_, calls) in list(self.open.items()):
            if agent == speaker or all(call.result is not None for call in calls.values()):
                self.flush(agent)

    def take(self, row: Json) -> None:
        """Take in one row."""
        agent = (field(row, "agentId") or "sidechain") if row.get("isSidechain") else ""
        kind, content = row.get("type"), field(row, "message", dict).get("content")
        blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
        blocks = [block for block in blocks if isinstance(block, dict)] if isinstance(blocks, list) else []
        if kind == "assistant":
            self.take_calls(row, blocks, agent)
        elif kind == "user" and any(block.get("type") == "tool_result" for block in blocks):
            self.take_results(row, blocks, agent)
        elif kind == "user" and not (agent or row.get("isMeta") or row.get("isCompactSummary")):
            self.take_prompt(overloop.text_of(blocks))
        elif field(row.get("attachment"), "type") == "queued_command" and not agent:
            self.take_prompt(overloop.text_of(row["attachment"].get("prompt")))
        elif kind == "system" and row.get("subtype") in ("compact_boundary", "microcompact_boundary"):
            self.flush(agent)
            self.replay.happen("compact", agent)

    def take_prompt(self, text: str) -> None:
        """Replay a prompt, or the client's report on a background task."""
        self.chars += len(text)
        if not text.lstrip().startswith(NOT_PROMPTS) or "</system-reminder>\n" in text.strip():
            self.flush_finished("")
            self.replay.happen("notification" if text.lstrip().startswith("<task-notification>") else "prompt")

    def take_calls(self, row: Json, blocks: list[Json], agent: str) -> None:
        """Add an assistant row's calls to its message. A message's blocks come one to a row."""
        message = field(row["message"] if blocks else {}, "id")
        opened, calls = self.open.get(agent, ("", {}))
        if opened != message or (not message and any(call.result is not None for call in calls.values())):
            self.flush_finished(agent)
            self.estimate += self.chars // overloop.CHARS_PER_TOKEN  # Each request sends the whole context again.
        calls = self.open.setdefault(agent, (message, {}))[1]
        if usage := self.replay.host.usage(row):
            self.replay.spend(usage.request_id, usage.context_tokens + usage.output_tokens)
            self.usage.add(usage.request_id, usage.context_tokens + usage.output_tokens)
        for block in blocks:
            self.chars += len(field(block, "text")) + len(overloop.dumps(block.get("input", "")))
            if block.get("type") == "tool_use" and field(block, "id") and block["id"] not in self.seen:
                newest(self.seen, block["id"], True, 1000)
                calls[block["id"]] = Recorded(
                    block["id"],
                    field(block, "name"),
                    field(block, "input", dict),
                    field(row, "cwd"),
                    seconds(field(row, "timestamp")),
                    tokens=self.usage.tokens or self.estimate,
                )

    def take_results(self, row: Json, blocks: list[Json], agent: str) -> None:
        """Join results to their calls."""
        self.open[agent] = self.open.pop(agent, ("", {}))
        calls = self.open[agent][1]
        for block in blocks:
            if call := calls.get(field(block, "tool_use_id")):
                call.result, call.failed = block.get("content") or "", bool(block.get("is_error"))
                call.output = row.get("toolUseResult") if len(blocks) == 1 else None
                self.chars += len(call.text)
