"""overloop's offline work on transcripts and captured cases: `scan`, `eval`, `plot`, and showing incidents.

    transcript or case -> the events that the client would have sent -> overloop.Judge -> findings

The guards are the hook's own. Only the world is different: time, files and tokens come from the record, and nothing
is written. The hook never imports this file.
"""

from __future__ import annotations

import gzip
import heapq
import html
import io
import itertools
import json
import math
import os
import re
import sys
import zlib
from collections import Counter
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

import overloop
from overloop import OverloopError, counted, digest, field, newest, one_line, say

if TYPE_CHECKING:
    from argparse import Namespace
    from collections.abc import Callable, Iterator
    from typing import BinaryIO

    from overloop import Config, Json, Step, Verdict

# ---- Replaying calls

NUMBERED_LINE = re.compile(r"^ {0,9}(\d{1,9})[\t→](.*)$", re.MULTILINE)
OWN_REFUSAL = re.compile(r"(?:PreToolUse:\S{1,200} hook error: )?overloop: ")
OWN_PREVIEW = re.compile(r"overloop: output trimmed\. All ([\d,]{1,20}) characters")
BACKGROUND = ("Command running in background", "Command did not complete within")  # The client's words, not output.
FAILURE_CHARS = 11000  # Of a longer failure, the client passes on only the two ends.
KEPT = 200  # Agents, files and results that a replay remembers.


@dataclass
class Call:
    """A recorded tool call. `result` is what the model was shown, and `output` the tool's structured form of it."""

    id: str
    tool: str
    input: Json
    cwd: str = ""
    time: float = 0.0
    result: Any = None
    failed: bool = False
    output: Any = None
    stamp: str = ""  # A case file may say what state a Read's file was in.
    tokens: int = 0  # The transcript's tokens up to this call.

    @property
    def text(self) -> str:
        return overloop.text_of(self.result or "")


class RecordedWorld(overloop.World):
    """A world made of the record. A Read's recorded result stands in for looking at the file."""

    def __init__(self, likeness: Callable[[str, str], float]) -> None:
        super().__init__()
        self.compare, self.now = likeness, 0.0
        self.calls: dict[str, Call] = {}
        self.files: dict[str, Json] = {}
        self.versions = itertools.count()

    def look(self, step: Step) -> Json:
        call = self.calls[step["id"]]
        shown = NUMBERED_LINE.findall(call.text.partition("\n<system-reminder>")[0]) if not call.failed else []
        lines: dict[Any, int] = {int(number): hash(text) for number, text in shown}
        if not lines and call.result is not None:
            lines = {step["call"]: hash(call.text)}
        if call.result is not None:
            lines["missing"] = call.failed
        file = self.files.get(step["path"])
        if not file or any(file["lines"].get(number, text) != text for number, text in lines.items()):
            file = {"stamp": str(next(self.versions)), "lines": {}, "length": 0, "sizes": {}}
        newest(self.files, step["path"], file, KEPT)
        file["lines"].update(lines)
        if shown:
            last = int(shown[-1][0]) - (not shown[-1][1] and len(shown) > 1)
            total = field(field(call.output, "file", dict), "totalLines", int)
            file["length"] = max(file["length"], last, total - 1)
            file["sizes"].update((int(number), len(number) + len(text) + 2) for number, text in shown)
        wanted = overloop.wanted_lines(step["input"], file["length"])
        if wanted and "limit" in step["input"] and call.result is not None and not shown:
            wanted = []
        chars = sum(size for number, size in file["sizes"].items() if wanted and wanted[0] <= number <= wanted[1])
        return {"stamp": call.stamp or file["stamp"], "lines": wanted, "chars": chars}

    def likeness(self, first: str, second: str) -> float:
        return self.compare(first, second)

    def open_saved(self, path: str, start: str) -> BinaryIO:
        """Return as much of a saved output as the transcript holds. Its file's name keeps it unlike any other."""
        return io.BytesIO(overloop.encode(f"{start}\n{path}"))

    def spill(self, config: Config, name: str, stream: BinaryIO, facts: Json) -> None:
        """Save nothing."""

    def count_tokens(self, run: Json, transcript: str) -> None:
        """Read nothing: the replay adds usage as it meets it."""


def structured(call: Call) -> Any:
    """Return a call's output as PostToolUse has it, made up from the text where the record lacks it."""
    if call.tool.startswith("mcp__"):
        return call.result
    if overloop.output_of(call.tool, call.output) is not None:
        return call.output
    saved = re.match(r"<persisted-output>\n[^\n]{0,100} saved to: ([^\n]*)", call.text)
    path = saved[1] if saved else ""
    shapes = {
        "Bash": {"stdout": "" if call.text.startswith(BACKGROUND) else call.text, "persistedOutputPath": path},
        "Read": {"file": {"content": call.text}},
        "Grep": {"content": call.text},
        "Glob": {"filenames": call.text.split("\n")},
        "WebFetch": {"result": call.text},
    }
    return shapes.get(call.tool)


class Replay:
    """Sends recorded calls through the guards as the client would have, and collects the verdicts."""

    def __init__(self, config: Config) -> None:
        self.config, self.world = config, RecordedWorld(likeness_for(config))
        self.run, self.calls, self.totals = overloop.new_run(), 0, Counter[str]()
        self.histories: Json = {}
        self.results: dict[str, Call] = {}
        self.findings: list[Json] = []
        self.places: dict[str, tuple[str, int]] = {}

    def send(self, name: str, agent: str = "", **fields: Any) -> list[Verdict]:
        """Judge one event."""
        event = {"hook_event_name": name, "agent_id": agent, **fields}
        history = self.histories.get(agent) or overloop.new_history()
        newest(self.histories, agent, history, KEPT)
        output = overloop.guard_size(self.config, event, self.world) if name == "PostToolUse" else {}
        verdicts = overloop.Judge(self.config, self.run, history, event, self.world).verdicts(output)
        for found in verdicts:
            self.keep(found, agent)
        return verdicts

    def keep(self, found: Verdict, agent: str) -> None:
        """Add a verdict to the totals and the findings."""
        if not found.get("counted"):
            self.totals.update(overloop.counts_of(found))
            if found["action"]:
                call_id, place = self.places[found["step"]]
                facts = {key: found[key] for key in ("guard", "rule", "action", "summary")}
                self.findings.append({"tool_use_id": call_id, "call": place, "agent": agent, **facts,
                                      "chars_saved": overloop.chars_saved(found)})

    def happen(self, kind: str, agent: str = "") -> None:
        """Replay something other than a call."""
        if kind == "compact":
            self.send("SessionStart", agent, source="compact")
        elif kind == "prompt":
            self.send("UserPromptSubmit", prompt=str(self.calls))
        elif kind == "notification":
            self.send("UserPromptSubmit", prompt="<task-notification>", prompt_id="")
        elif kind == "change":
            self.run["changes"] += 1
        else:
            history = self.histories.setdefault(agent, overloop.new_history())
            overloop.Judge(self.config, self.run, history, {}, self.world).mark(kind)

    def message(self, calls: list[Call], agent: str = "") -> None:
        """Replay the calls of one model message."""
        batch = []
        self.world.calls, self.places = {}, {}
        for call in calls:
            self.calls += 1
            self.world.calls[digest(call.id)], self.places[digest(call.id)] = call, (call.id, self.calls)
            self.world.now = call.time or self.world.now
            fields = {"tool_name": call.tool, "tool_input": call.input, "tool_use_id": call.id}
            if (shown := self.call(call, agent, {**fields, "cwd": call.cwd})) is not None:
                batch.append({**fields, "tool_response": shown})
        if batch:
            self.send("PostToolBatch", agent, tool_calls=batch, cwd=calls[-1].cwd)

    def call(self, call: Call, agent: str, fields: Json) -> Any:
        """Replay one call up to its PostToolUse. Return what the model would have seen."""
        if call.text.startswith(overloop.REJECTION):
            return call.result
        self.restore(call, agent)
        for found in self.send("PreToolUse", agent, **fields):
            if found["action"] in ("deny", "ask", "halt"):
                return found["message"]
        if call.result is None or self.is_refusal(call):
            return call.result
        if call.failed:
            error = call.text if len(call.text) <= FAILURE_CHARS else f"{call.text[:5000]}\n…\n{call.text[-5000:]}"
            self.send("PostToolUseFailure", agent, error=error, **fields)
            return error
        if call.tool in overloop.EDIT_TOOLS:
            self.world.files.pop(os.path.normpath(os.path.join(call.cwd, field(call.input, "file_path"))), None)
        if (output := structured(call)) is not None:
            for found in self.send("PostToolUse", agent, tool_response=output, **fields):
                if call.tool != "Read":
                    return found["message"]
                return "\n".join(call.text.split("\n")[: found["message"].count("\n") + 1])
        return call.result

    @staticmethod
    def is_refusal(call: Call) -> bool:
        """Tell whether the record shows that a call never ran."""
        return call.failed and overloop.batch_outcome(call.tool, call.text[:300])["status"] == "refused"

    def restore(self, call: Call, agent: str) -> None:
        """Undo what a live overloop did to the record, which keeps its blocks and notes in place of results."""
        key = digest(overloop.dumps([agent, call.tool, {**call.input, "description": ""}], sort=True))
        blocked = call.failed and OWN_REFUSAL.match(call.text)
        if blocked or call.text.endswith(overloop.SAME_OUTPUT):
            earlier = self.results.get(key) or Call("", "", {})
            call.result, call.failed, call.output = earlier.result, earlier.failed, earlier.output
            return
        if call.result is not None:
            newest(self.results, key, call, overloop.HISTORY_STEPS)
        if size := OWN_PREVIEW.search(call.text[:200]):
            chars = int(size[1].replace(",", "") or 0)
            shown = overloop.CLIENT_SHOWS if overloop.client_cuts(call.tool, chars) else chars
            trim = overloop.verdict("trim", "size", "replace", call.tool, message=call.text, avoided=shown)
            self.keep({**trim, "step": digest(call.id)}, agent)


def likeness_for(config: Config) -> Callable[[str, str], float]:
    """Return how to compare texts under these settings."""
    if config["similarity"] == "model":
        try:
            import overloop_semantic

            return overloop_semantic.load(overloop.model_folder(config)).likeness
        except (ImportError, OverloopError) as error:
            overloop.warn(f"{error}; using hashed vectors")
            config["similarity"] = "hashed"
    return overloop.hashed_likeness


# ---- Reading transcripts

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


def find_files(paths: list[str], endings: tuple[str, ...]) -> list[str]:
    """Return the given files, and those with the endings below the given folders."""
    files = []
    for path in paths:
        if not os.path.exists(path):
            raise OverloopError(f"{path}: no such file or folder")
        below = (os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names)
        files += sorted(name for name in below if name.lower().endswith(endings)) if os.path.isdir(path) else [path]
    return list(dict.fromkeys(map(os.path.normpath, files)))


def subagent_files(path: str) -> list[str]:
    """Return the transcripts of a session's subagents."""
    folder = os.path.join(path.removesuffix(".gz").removesuffix(".jsonl"), "subagents")
    return find_files([folder], (".jsonl", ".jsonl.gz")) if os.path.isdir(folder) else []


class Transcript:
    """Streams one session, subagents included, through a replay."""

    def __init__(self, path: str, config: Config, watch: Callable[[Call], None] | None = None) -> None:
        self.path, self.replay, self.watch = path, Replay(config), watch
        self.rows = self.unreadable = self.chars = 0
        self.problem = ""
        self.usage = overloop.new_run()
        self.estimate = 0
        self.open: dict[str, tuple[str, dict[str, Call]]] = {}  # agent: (message id, its calls)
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
        overloop.add_usage(self.replay.run, row)
        overloop.add_usage(self.usage, row)
        for block in blocks:
            self.chars += len(field(block, "text")) + len(overloop.dumps(block.get("input", "")))
            if block.get("type") == "tool_use" and field(block, "id") and block["id"] not in self.seen:
                newest(self.seen, block["id"], True, 1000)
                calls[block["id"]] = Call(block["id"], field(block, "name"), field(block, "input", dict),
                                          field(row, "cwd"), seconds(field(row, "timestamp")),
                                          tokens=self.usage["tokens"] or self.estimate)

    def take_results(self, row: Json, blocks: list[Json], agent: str) -> None:
        """Join results to their calls."""
        self.open[agent] = self.open.pop(agent, ("", {}))
        calls = self.open[agent][1]
        for block in blocks:
            if call := calls.get(field(block, "tool_use_id")):
                call.result, call.failed = block.get("content") or "", bool(block.get("is_error"))
                call.output = row.get("toolUseResult") if len(blocks) == 1 else None
                self.chars += len(call.text)


# ---- scan


def sessions_in(paths: list[str]) -> list[str]:
    """Return the transcripts at these paths, less the subagent files that will be replayed with their session."""
    files = find_files(paths, (".jsonl", ".jsonl.gz"))
    joined = {name for path in files for name in subagent_files(path)}
    return [path for path in files if path not in joined]


def totals_of(counts: Counter[str]) -> Json:
    """Return counts in the shape of `stats`."""
    return overloop.total([dict(counts)])


def print_scan(reports: list[Json], totals: Json, top: int) -> None:
    """Print the worst transcripts and the sums."""
    flagged = [report for report in reports if report["findings"]]
    if flagged and top > 0:
        rows = [[report["calls"], *(report["totals"][name] for name in overloop.COUNTERS[:5]),
                 report["totals"]["tokens_saved_estimate"], os.path.basename(report["path"])]
                for report in flagged[:top]]
        overloop.print_table([["calls", "loops", "warned", "reads", "trims", "halts", "~tokens", "transcript"], *rows])
        for report in flagged[: min(top, 3)]:
            if loop := next((found for found in report["findings"] if found["guard"] == "loop"), None):
                say("", report["path"], f"  call {loop['call']}, {loop['rule']}: {loop['summary']}")
        say("")
    say(
        f"{counted(len(reports), 'transcript')}, {counted(sum(report['calls'] for report in reports), 'call')}. "
        f"overloop would have acted in {len(flagged):,}.",
        "  " + ", ".join(f"{label}: {totals[name]:,}" for label, name in zip(overloop.LABELS, overloop.COUNTERS)),
        "  {chars_saved:,} characters saved, an estimated {tokens_saved_estimate:,} tokens".format(**totals),
        "A replay cannot show how the model would have reacted to a block.",
    )
    if unreadable := sum(report["unreadable_lines"] for report in reports):
        say(f"{counted(unreadable, 'line')} could not be read.")


def scan(args: Namespace, config: Config) -> int:
    """Report what overloop would have done in past sessions."""
    history = os.path.join(os.path.dirname(overloop.settings_path(None)), "projects")
    files = sessions_in(args.names or [history] * os.path.isdir(history))
    if not files:
        overloop.warn(f"there are no .jsonl or .jsonl.gz transcripts in {', '.join(args.names or [history])}")
    reports: list[Json] = []
    totals = Counter[str]()
    for index, path in enumerate(files):
        if sys.stderr.isatty():
            print(f"\rScanning {index + 1:,} of {len(files):,}", end="", file=sys.stderr, flush=True)
        done = Transcript(path, config)
        if done.problem or (done.unreadable and not done.rows):
            overloop.warn(f"{path}: {done.problem or 'this is not a transcript, with one JSON object a line'}")
        totals.update(done.replay.totals)
        reports.append({"path": path, "calls": done.replay.calls, "findings": done.replay.findings,
                        "totals": totals_of(done.replay.totals), "unreadable_lines": done.unreadable,
                        "subagent_files": done.subagents})
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    reports.sort(key=lambda report: [-report["totals"][name] for name in ("halts", "loops_blocked", "chars_saved")])
    if args.json:
        unreadable = sum(report["unreadable_lines"] for report in reports)
        overloop.print_json({"transcripts": reports, "totals": totals_of(totals), "unreadable_lines": unreadable})
    else:
        print_scan(reports, totals_of(totals), args.top)
    return 0


# ---- Cases: eval, and showing and exporting incidents

CASE_STEPS = 20000
CASE_EVENTS = ("prompt", "compact", "notification", "change", "answer")
ACTIONS = {"warn": 1, "block": 2, "halt": 3}
CHOICES = {"at_most": ("none", *ACTIONS), "guard": ("loop", "dedup", "budget"),
           "rule": ("repeat", "cycle", "same-error", "similar", "thrash", "read", "fetch", "calls", "tokens")}
STEP_KEYS = ("tool", "input", "result", "error", "cwd", "time", "wait", "agent", "file", "parallel", "blocked",
             "allow", "event", "repeat", "steps", "note")


def number_in(holder: Json, key: str, default: float = 0) -> float:
    """Return a number from a case, which may have it as text."""
    try:
        value = float(holder.get(key, default))
        if 0 <= value < 1e15:
            return value
    except (TypeError, ValueError, OverflowError):
        pass
    raise OverloopError(f"{key!r} must be a number, 0 or more, not {overloop.dumps(holder[key])[:40]}")


def flag_in(holder: Json, key: str) -> bool:
    """Return a yes or no from a case, in any usual spelling."""
    word = str(holder.get(key, False)).strip().lower()
    if word not in overloop.YES + overloop.NO:
        raise OverloopError(f"{key!r} must be true or false, not {overloop.dumps(holder[key])[:40]}")
    return word in overloop.YES


def only_keys(holder: Any, what: str, keys: tuple[str, ...]) -> None:
    """Refuse a misspelt key, which would otherwise make a case test less than it seems to."""
    if not isinstance(holder, dict):
        raise OverloopError(f"{what} must be an object")
    for key in holder.keys() - set(keys):
        raise OverloopError(f"{what} has the unknown key {key!r}; the nearest is {overloop.nearest(key, keys)!r}")


def expand(steps: Any, lap: int = 0) -> Iterator[Json]:
    """Yield a case's steps with their `repeat` blocks unrolled. Inside one, {n} is the lap's number."""
    if not isinstance(steps, list) or not steps:
        raise OverloopError("'steps' must be a list of one or more steps")
    for step in steps:
        only_keys(step, "a step", STEP_KEYS)
        if "repeat" in step:
            if number_in(step, "repeat") < 1:
                raise OverloopError("'repeat' must be 1 or more")
            for number in range(int(number_in(step, "repeat"))):
                yield from expand(step.get("steps"), number + 1)
        elif step.get("event") not in CASE_EVENTS and not field(step, "tool"):
            raise OverloopError(f"a step needs a 'tool', or an 'event' out of {', '.join(CASE_EVENTS)}")
        elif not isinstance(step.get("input", {}), dict):
            raise OverloopError("a step's 'input' must be an object")
        else:
            step = overloop.loads(overloop.dumps(step).replace("{n}", str(lap))) if lap else step
            yield {**step, **{key: flag_in(step, key) for key in ("error", "parallel", "allow")},
                   **{key: number_in(step, key) for key in ("time", "wait") if key in step}}


def read_expectation(given: Any) -> Json:
    """Return a case's `expect`, checked."""
    only_keys(given, "'expect'", ("catch", *CHOICES))
    only_keys(catch := given.get("catch", {}), "'catch'", tuple(ACTIONS))
    expect: Json = {"catch": {action: int(number_in(catch, action)) for action in catch}}
    for key in given.keys() & CHOICES:
        expect[key] = str(given[key]).strip().lower()
        if expect[key] not in CHOICES[key]:
            raise OverloopError(f"{key!r} must be one of {', '.join(CHOICES[key])}, not {expect[key][:40]!r}")
    if not catch and expect.get("at_most", "halt") == "halt":
        raise OverloopError("'expect' needs a 'catch', or 'at_most' with none, warn or block")
    return expect


def read_case(path: str) -> Json:
    """Return a checked case with its steps unrolled."""
    case = overloop.parse_object(overloop.read_text(path), path)
    try:
        if number_in(case, "version") != overloop.FORMAT:
            raise OverloopError(f'a case needs "version": {overloop.FORMAT}; a higher one needs a newer overloop')
        steps = list(itertools.islice(expand(case.get("steps")), CASE_STEPS + 1))
        if len(steps) > CASE_STEPS:
            raise OverloopError(f"more than the limit of {CASE_STEPS:,} steps")
        expect = read_expectation(case.get("expect"))
        spent = {unit: int(number_in(field(case, "spent", dict), unit)) for unit in ("calls", "tokens")}
        budgets = {key: int(number_in(field(case, "settings", dict), key)) for key in ("budget_calls", "budget_tokens")}
    except OverloopError as error:
        raise OverloopError(f"{path}: {error}") from None
    return {**case, "steps": steps, "expect": expect, "spent": spent, "budgets": budgets}


def replay_case(case: Json, config: Config) -> list[Json]:
    """Return the findings for a case. Budgets are off by default, so a case about one brings its own."""
    about_budget = case["expect"].get("guard") == "budget"
    budgets = {key: config[key] or recorded * about_budget for key, recorded in case["budgets"].items()}
    replay, now = Replay({**config, **budgets}), 1.0
    replay.run.update(calls=case["spent"]["calls"] * about_budget)
    message: list[Call] = []
    agent = ""
    steps: list[Json] = [*case["steps"], {"event": "end"}]
    for index, step in enumerate(steps):
        if message and not step.get("parallel"):
            if step.get("event") == "end" and about_budget:
                replay.run["tokens"] = case["spent"]["tokens"]
            replay.message(message, agent)
            message = []
        now, agent = 1 + step["time"] if "time" in step else now + step.get("wait", 1), field(step, "agent")
        if "event" in step:
            replay.happen(step["event"], agent)
        else:
            result = step.get("result", "overloop: blocked" if step.get("blocked") else "")
            cwd, failed = field(step, "cwd") or "/project", step["error"] or bool(step.get("blocked"))
            message.append(Call(str(index), step["tool"], field(step, "input", dict), cwd, now, result, failed,
                                stamp=field(step, "file")))
    return replay.findings


def failures(case: Json, findings: list[Json]) -> list[str]:
    """Return the ways in which findings fall short of what a case expects."""
    expect, wrong = case["expect"], []
    stops = [found for found in findings if found["action"] != "replace"]
    for action, within in expect["catch"].items():
        if not any(found["call"] <= within and overloop.SEVERITY[found["action"]] >= ACTIONS[action]
                   and found["guard"] == expect.get("guard", "loop")
                   and found["rule"] == expect.get("rule", found["rule"]) for found in stops):
            wrong.append(f"no {action} within {within} calls")
    for found in stops:
        severity = overloop.SEVERITY[found["action"]]
        allowed = case["steps"][int(found["tool_use_id"])]["allow"]
        if severity > ACTIONS.get(expect.get("at_most", "halt"), 0) or (allowed and severity > 1):
            return [*wrong, f"{found['action']} at call {found['call']} ({found['rule']}): {found['summary']}"]
    return wrong


def evaluate(args: Namespace, config: Config) -> int:
    """Replay cases, and exit 1 if one fails or 2 if one is unreadable."""
    if not (files := find_files(args.names, (".json",))):
        raise OverloopError(f"there are no .json case files in {', '.join(args.names)}")
    results: list[Json] = []
    for path in files:
        try:
            case = read_case(path)
        except (OverloopError, OSError) as error:
            results.append({"path": path, "result": "unreadable", "problems": [str(error)], "findings": []})
            overloop.warn(str(error))
            continue
        wrong = failures(case, findings := replay_case(case, config))
        results.append({"path": path, "result": "fail" if wrong else "pass", "problems": wrong, "findings": findings})
        if not args.json:
            say(f"{'FAIL' if wrong else 'pass'}  {path}", *(f"      {problem}" for problem in wrong))
    counts = Counter(result["result"] for result in results)
    if args.json:
        overloop.print_json({"cases": results, "passed": counts["pass"], "failed": counts["fail"],
                             "unreadable": counts["unreadable"]})
    else:
        say(f"{counts['pass']} passed, {counts['fail']} failed, {counts['unreadable']} unreadable")
    return 2 if counts["unreadable"] else 1 if counts["fail"] else 0


def timeline_row(step: Json) -> list[str]:
    """Describe one step of a case: when, what came of it, and what it was."""
    when = "{}:{:02}".format(*divmod(int(step.get("time", 0)), 60)) if "time" in step else ""
    if "event" in step:
        return [when, "", f"({'a change by another agent' if step['event'] == 'change' else step['event']})"]
    text, state = overloop.text_of(step.get("result", "")), "failed" if step["error"] else "ok"
    call = overloop.describe({"tool": step["tool"], "input": step.get("input", {})})
    status = "rejected" if text.startswith(overloop.REJECTION) else state
    said = overloop.key_line({"text": text, "status": status, "kind": overloop.kind_of(step["tool"], {})})
    return [when, "BLOCKED" if step.get("blocked") else state, f"{call} -> {one_line(said, 80)}" if said else call]


def show_incident(args: Namespace, config: Config) -> int:
    """Print an incident as a timeline."""
    row = overloop.find_stored("incidents", args.names)[0]
    case = read_case(row["path"])
    if args.json:
        overloop.print_json(overloop.parse_object(overloop.read_text(row["path"]), row["path"]))
        return 0
    say(f"Incident {row['id']}: {row['rule']}, {row['action']}, {overloop.clock(row['time'])}",
        f"Project  {row['project']}", f"Session  {row['session']} {field(case, 'agent')}".rstrip(), "")
    overloop.print_table([["time", "outcome", "step"], *map(timeline_row, case["steps"])])
    say("", field(case, "message"), "",
        f"If this was wrong: overloop incidents export {row['id']} --expect none -o wrong-block.json")
    return 0


def export_incident(args: Namespace, config: Config) -> int:
    """Write an incident as a regression case, without the session and project that it came from."""
    path = overloop.find_stored("incidents", args.names)[0]["path"]
    read_case(path)
    case = overloop.parse_object(overloop.read_text(path), path)
    case = {key: value for key, value in case.items() if key not in ("session", "agent", "project")}
    if args.expect == "none":
        case["expect"] = {"guard": case.get("guard", "loop"), "at_most": "none"}
    text = json.dumps(case, indent=1) + "\n"
    if not args.output:
        sys.stdout.write(text)
    elif os.path.lexists(args.output) and not args.force:
        raise OverloopError(f"{args.output} exists; --force overwrites it")
    else:
        overloop.write_file(os.path.realpath(args.output), [text.encode()])
        if args.json:
            overloop.print_json({"path": args.output})
        else:
            say(f"Wrote {args.output}. It quotes commands and output, so read it before you share it.")
    return 0


# ---- plot

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 380, 64, 730, 84, 326
# name: (colour, the path of a marker around its point)
MARKERS = {
    "warning": ("#b7791f", "m0 -6l6 11h-12z"),
    "block": ("#d1242f", "m-5 -5l10 10m0 -10l-10 10"),
    "halt": ("#6e0a12", "m-5 -5h10v10h-10z"),
    "read saved": ("#1a7f37", "m0 -5l5 5l-5 5l-5 -5z"),
    "trim": ("#8250df", "m0 6l6 -11h-12z"),
}


def ticks(limit: float) -> list[int]:
    """Return round values from 0 to at least `limit`."""
    rough = max(limit / 5, 1)
    gap = next(gap for step in (1, 2, 5, 10) if (gap := step * 10 ** int(math.log10(rough))) >= rough)
    return list(range(0, max(math.ceil(limit / gap), 1) * gap + 1, gap))


def short_number(value: int) -> str:
    """Return 1500000 as 1.5M."""
    return next((f"{value / size:g}{unit}" for size, unit in ((1e6, "M"), (1e3, "k")) if value >= size), str(value))


def marker(name: str, x: float, y: float, title: str = "") -> str:
    """Draw one marker."""
    colour, shape = MARKERS[name]
    return (f'<path d="M{x:.1f} {y:.1f}{shape}" fill="{colour}" stroke="{colour}" stroke-width="2">'
            f"<title>{html.escape(overloop.printable(title or name))}</title></path>")


def draw(points: list[tuple[int, int]], findings: list[Json], title: str, estimated: bool) -> str:
    """Return the SVG of (tokens, progress) for each call, with the findings marked."""
    across, up = ticks(max(x for x, _ in points)), ticks(points[-1][1])

    def place(x: float, y: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * x / across[-1], 1), round(BOTTOM - (BOTTOM - TOP) * y / up[-1], 1)

    def text(x: float, y: float, words: str, style: str = 'text-anchor="middle"') -> str:
        return f'<text x="{x}" y="{y}" {style}>{html.escape(one_line(words, 90))}</text>'

    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
             text(LEFT, 30, title, 'font-size="16" font-weight="bold" fill="#1f2328"')]
    for value in up:
        parts += [f'<path d="M{LEFT} {place(0, value)[1]}H{RIGHT}" stroke="{"#e5e8eb" if value else "#8c959f"}"/>',
                  text(LEFT - 8, place(0, value)[1] + 4, short_number(value), 'text-anchor="end"')]
    parts += [text(place(value, 0)[0], BOTTOM + 18, short_number(value)) for value in across]
    label = "cumulative tokens" + " (estimated from the length of the text)" * estimated
    parts.append(text((LEFT + RIGHT) / 2, HEIGHT - 14, label))
    parts.append(text(-(TOP + BOTTOM) / 2, 20, "progress: calls that gave something new",
                      'text-anchor="middle" transform="rotate(-90)"'))
    line = " ".join("{},{}".format(*place(x, y)) for x, y in [(0, 0), *points])
    parts.append(f'<polyline points="{line}" fill="none" stroke="#0969da" stroke-width="2" stroke-linejoin="round"/>')
    names = [{"dedup": "read saved", "trim": "trim"}.get(found["guard"])
             or {"warn": "warning", "halt": "halt"}.get(found["action"], "block") for found in findings]
    for name, found in zip(names, findings):
        parts.append(marker(name, *place(*points[found["call"] - 1]), f"call {found['call']}: {found['summary']}"))
    for index, name in enumerate(name for name in MARKERS if name in names):
        parts += [marker(name, LEFT + 6 + index * 105, 56), text(LEFT + 20 + index * 105, 60, name, "")]
    start = (f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" '
             f'viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-size="12" fill="#57606a">')
    return "\n".join([start, *parts, "</svg>\n"])


def plot(args: Namespace, config: Config) -> int:
    """Draw a transcript's progress against its tokens."""
    if not os.path.isfile(args.transcript):
        raise OverloopError(f"{args.transcript}: no such file")
    if os.path.realpath(args.output) == os.path.realpath(args.transcript):
        raise OverloopError("the output would overwrite the transcript")
    seen: set[str] = set()
    points: list[tuple[int, int]] = []

    def watch(call: Call) -> None:
        """Count a call if its result is new. For a failure that is a new error, whatever the call was."""
        result = overloop.outcome(call.text, call.failed)["result"]
        if call.result is not None:
            seen.add(result if call.failed else overloop.new_step(
                {"tool_name": call.tool, "tool_input": call.input}, call.cwd, 0)["call"] + result)
        points.append((max(call.tokens, points[-1][0] if points else 0), len(seen)))

    done = Transcript(args.transcript, config, watch)
    if not points:
        raise OverloopError(f"{args.transcript}: {done.problem or 'no tool calls were found in it'}")
    estimated, findings = not done.usage["tokens"], done.replay.findings
    title = f"{os.path.basename(args.transcript).split('.jsonl')[0]}: {len(points):,} calls"
    with open(args.output, "w", encoding="utf-8") as file:
        file.write(draw(points, findings, title, estimated))
    if args.json:
        overloop.print_json({"path": args.output, "estimated": estimated, "points": points, "findings": findings})
    else:
        say(f"Wrote {args.output}: {counted(len(points), 'call')}, {counted(len(findings), 'finding')}.")
    return 0
