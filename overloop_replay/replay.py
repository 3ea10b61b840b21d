"""Sends recorded calls through the guards, in a world made of the record."""

from __future__ import annotations

import io
import itertools
import os
import re
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import overloop
from overloop import OverloopError, digest, field, newest

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import BinaryIO

    from overloop import Config, Json, Step, Verdict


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
                self.findings.append(
                    {
                        "tool_use_id": call_id,
                        "call": place,
                        "agent": agent,
                        **facts,
                        "chars_saved": overloop.chars_saved(found),
                    }
                )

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
