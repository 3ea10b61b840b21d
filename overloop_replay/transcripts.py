"""Reads Claude Code's transcripts, and its stream-json logs."""

from __future__ import annotations

import os
from collections import Counter
from typing import TYPE_CHECKING, Any

import overloop
from overloop import field
from overloop_replay.files import find_files
from overloop_replay.records import (
    Compaction,
    ModelRequest,
    Opening,
    Reader,
    Restart,
    Subtotal,
    Title,
    Tokens,
    ToolCall,
    ToolResult,
    UserText,
)

if TYPE_CHECKING:
    from collections.abc import Iterator

    from overloop import Json
    from overloop_replay.lines import Lines
    from overloop_replay.records import Fact

# Claude Code writes these in the user's name, and they are not prompts.
NOT_PROMPTS = ("<local-command-", "<command-name>/compact", "<system-reminder>", "Caveat: ")
# Bulky rows that repeat what others say.
IGNORED_ROWS = ('{"type":"api-request', '{"type":"file-history-snapshot"')
# The requests that no conversation shows, such as a compaction's, are kept here, beside the subagents.
SIDE_REQUESTS = os.path.join("subagents", "model-calls", "calls.jsonl.record")
# The API's ids are longer. A shorter one was numbered by some converter, and recurs in unrelated files.
UNIQUE_ID_CHARS = 16
MOST_TOKENS = 10**12


def config_folder() -> str:
    """Return Claude Code's own folder."""
    return os.path.abspath(os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"))


def without_ending(path: str) -> str:
    """Return a transcript's path less .jsonl or .jsonl.gz, which is also the folder of its other files."""
    return path.removesuffix(".gz").removesuffix(".jsonl")


def session_id(path: str) -> str:
    """Return the id by which a transcript is named."""
    return os.path.basename(without_ending(path))


def subagent_files(path: str) -> list[str]:
    """Return the transcripts of a session's subagents."""
    folder = os.path.join(without_ending(path), "subagents")
    return find_files([folder], (".jsonl", ".jsonl.gz")) if os.path.isdir(folder) else []


def count_in(holder: Json, key: str) -> int:
    """Return a count, or 0 for anything that cannot be one."""
    value = holder.get(key)
    return value if type(value) is int and 0 < value < MOST_TOKENS else 0


def tokens_in(usage: Json) -> Tokens:
    """Return the tokens in the API's `usage`."""
    written = count_in(usage, "cache_creation_input_tokens")
    for_an_hour = min(written, count_in(field(usage, "cache_creation", dict), "ephemeral_1h_input_tokens"))
    return Tokens(
        count_in(usage, "input_tokens"),
        count_in(usage, "output_tokens"),
        count_in(usage, "cache_read_input_tokens"),
        written - for_an_hour,
        for_an_hour,
    )


def request_from(usage: Json, request_id: str, agent: str, when: float, model: str) -> ModelRequest:
    """Return the request that the API's `usage` describes."""
    request = ModelRequest(request_id, agent, when, model, tokens_in(usage))
    request.fast = usage.get("speed") == "fast"
    request.us_only = usage.get("inference_geo") == "us"
    request.searches = count_in(field(usage, "server_tool_use", dict), "web_search_requests")
    return request


def blocks_in(message: Json) -> list[Json]:
    """Return a message's content as a list of blocks."""
    content = message.get("content")
    if isinstance(content, list):
        return [block for block in content if isinstance(block, dict)]
    return [{"type": "text", "text": content}] if isinstance(content, str) else []


def prompt_in(text: str) -> Iterator[Fact]:
    """Yield the prompt, unless Claude Code wrote the text for itself."""
    if not text.lstrip().startswith(NOT_PROMPTS) or "</system-reminder>\n" in text.strip():
        yield UserText(text)


class ClaudeTranscript:
    """Turns the rows of one session into records."""

    def __init__(self, path: str, subagents: list[str]) -> None:
        self.path = path
        self.agents_with_files = {session_id(name).removeprefix("agent-") for name in subagents}
        self.began = 0.0
        self.cwd = ""
        self.version = ""
        self.run: str | None = None  # In a stream-json log, the session of the latest `init` row.
        self.runs = 0
        self.answers: Counter[str] = Counter()  # By agent. It tells apart the messages that have no id.
        self.last_usage: tuple[str, Any] = ("", None)
        self.side_model = ""

    def agent_of(self, row: Json, path: str) -> str:
        """Return the subagent that a row belongs to, or nothing for the main agent."""
        if path != self.path:
            return str(field(row, "agentId") or path)
        if row.get("isSidechain"):
            return str(field(row, "agentId") or "sidechain")
        if row.get("parent_tool_use_id"):
            return str(row["parent_tool_use_id"])
        return ""

    def records(self, rows: Iterator[tuple[float, str, Json]]) -> Iterator[Fact]:
        """Yield the records of all the rows."""
        for when, path, row in rows:
            self.began = self.began or when
            cwd = row.get("cwd")
            if cwd != self.cwd and isinstance(cwd, str):
                self.cwd = cwd
                yield Opening(cwd, self.began)
            kind = row.get("type")
            if kind == "assistant":
                yield from self.assistant(row, self.agent_of(row, path), when, row)
            elif kind == "user":
                yield from self.user(row, self.agent_of(row, path))
            elif kind == "progress":
                yield from self.progress(row, when)
            elif kind == "attachment":
                yield from self.attachment(row, self.agent_of(row, path), when)
            elif kind == "system":
                yield from self.system(row, self.agent_of(row, path))
            elif kind == "result":
                yield Subtotal(tokens_in(field(row, "usage", dict)))
            elif kind == "custom-title":
                yield Title(field(row, "customTitle"), chosen=True)
            elif kind == "ai-title":
                yield Title(field(row, "aiTitle"))

    def assistant(self, row: Json, agent: str, when: float, outer: Json) -> Iterator[Fact]:
        """Yield a message's request and calls. Its blocks come one to a row, and each row repeats the usage."""
        message = field(row, "message", dict)
        blocks = blocks_in(message)
        message_id = field(message, "id")
        is_unique = len(message_id) >= UNIQUE_ID_CHARS
        if not is_unique:
            message_id = f"{self.runs} {agent} {message_id or self.answers[agent]}"
        usage = field(message, "usage", dict)
        if not usage or (message_id, usage) != self.last_usage:
            self.last_usage = message_id, usage
            request = request_from(usage, message_id, agent, when, field(message, "model"))
            if not usage:
                request.text_chars = sum(len(field(block, "text")) for block in blocks)
            if is_unique:
                request.shared_as = message_id
            elif when:
                request.shared_as = f"{message_id} {when} {blocks}"
            yield request
        for block in blocks:
            if block.get("type") == "tool_use" and (call_id := field(block, "id")):
                cwd = field(outer, "cwd") or self.cwd
                version = field(outer, "version") or self.version
                tool, tool_input = field(block, "name"), field(block, "input", dict)
                yield ToolCall(call_id, agent, when, message_id, tool, tool_input, cwd, version)

    def user(self, row: Json, agent: str) -> Iterator[Fact]:
        """Yield the results in a row, or its prompt."""
        self.answers[agent] += 1
        blocks = blocks_in(field(row, "message", dict))
        results = [block for block in blocks if block.get("type") == "tool_result"]
        output = row.get("toolUseResult", row.get("tool_use_result")) if len(blocks) == 1 else None
        for block in results:
            content = block.get("content") or ""
            yield ToolResult(field(block, "tool_use_id"), agent, content, bool(block.get("is_error")), output)
        if not (results or agent or row.get("isMeta") or row.get("isCompactSummary") or row.get("isSynthetic")):
            yield from prompt_in(overloop.text_of(blocks))

    def progress(self, row: Json, when: float) -> Iterator[Fact]:
        """Yield a subagent's turn. Some versions keep these only inside the parent's `progress` rows."""
        data = field(row, "data", dict)
        agent = field(data, "agentId") or field(row, "parentToolUseID") or "sidechain"
        inner = field(data, "message", dict)
        if agent in self.agents_with_files:
            return
        if inner.get("type") == "assistant":
            yield from self.assistant(inner, agent, when, row)
        elif inner.get("type") == "user":
            yield from self.user(inner, agent)

    def attachment(self, row: Json, agent: str, when: float) -> Iterator[Fact]:
        """Yield a prompt that was typed while the agent worked, or a request that is in no conversation."""
        attachment = field(row, "attachment", dict)
        if attachment.get("type") == "queued_command" and not agent:
            yield from prompt_in(overloop.text_of(attachment.get("prompt")))
        elif attachment.get("type") == "model_call":
            self.side_model = field(attachment.get("sent"), "model") or self.side_model
            if usage := field(attachment.get("came"), "usage", dict):
                name = field(row, "uuid")
                request = request_from(usage, name, f"side request {name}", when, self.side_model)
                request.shared_as = name
                yield request

    def system(self, row: Json, agent: str) -> Iterator[Fact]:
        """Yield a compaction, or the start of a later run in a stream-json log."""
        if row.get("subtype") in ("compact_boundary", "microcompact_boundary"):
            yield Compaction(agent)
        elif row.get("subtype") == "init":
            run = field(row, "session_id")
            if self.run is not None:
                yield Restart(resumed=run == self.run)
            self.run = run
            self.runs += 1
            self.version = field(row, "claude_code_version")


def read(path: str, subagents: list[str], lines: Lines) -> Iterator[Fact]:
    """Yield a session's records, its subagents' among them, in order of time."""
    paths = [path, *subagents]
    side_requests = os.path.join(without_ending(path), SIDE_REQUESTS)
    if os.path.isfile(side_requests):
        paths.append(side_requests)
    return ClaudeTranscript(path, subagents).records(lines.merged(paths, IGNORED_ROWS))


READER = Reader(
    name="claude",
    folders=lambda: [os.path.join(config_folder(), "projects")],
    recognises=lambda row: True,
    session_id=session_id,
    subagent_files=subagent_files,
    read=read,
)
