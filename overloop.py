#!/usr/bin/env python3
"""overloop: a Claude Code hook that stops an agent from paying for work it already did.

    host's payload -> Event -> guards (Findings) -> policy (Decision) -> store, record -> host's reply

The file has four parts, in sections of one job each. A section uses only those above it.

    1. Decides    Types, fingerprints, guards, policy and engine. Every verdict is made here. It does no I/O, and
                  knows no agent's tools or wording.
    2. Speaks     The adapter for Claude Code.
    3. Touches    Files, configuration, state, the ledger, incidents, the hook and the installer.
    4. Commands   What runs when you type a command.

Start-up is most of what a hook costs. So modules that an ordinary call does not need (`re` and `json` among them) are
imported where they are used, and records are plain classes: a dataclass costs more to define than a hook takes to run.
"""

from __future__ import annotations

import io
import marshal
import os
import sys
import time

# `json` and `hashlib` cost more to import than the rest of a hook takes to run. These are the C parts behind them.
try:
    from _blake2 import blake2b
    from _json import encode_basestring, make_encoder, make_scanner
except ImportError:
    from hashlib import blake2b  # `loads` and `dumps` then meet a NameError, and turn to `json`.

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from typing import Any, BinaryIO, Literal, TypeVar

    T = TypeVar("T")
    Json = dict[str, Any]

# The only names that other programs may rely on. All others can change in any release.
__all__ = ["__version__", "hook", "main"]
__version__ = "0.1.0"

# ==== Part 1: Decides

# ---- JSON and text

# The version of every stored format and of every JSON document that a command prints.
FORMAT = 1

# Far above real use: the largest events are a few megabytes and a dozen levels deep.
MAX_BYTES = 32 << 20
MAX_DEPTH = 200

MINUTE, HOUR, DAY = 60, 3600, 86400
CHARS_PER_TOKEN = 4
PUNCTUATION = str.maketrans(dict.fromkeys("!\"#$%&'()*+,./:;<=>?@[\\]^_`{|}~", " "))


class OverloopError(Exception):
    """Bad input or a bad set-up. The message names the cause."""


class JsonDefaults:
    """The options that the C scanner reads from a JSONDecoder."""

    strict = True
    object_hook = object_pairs_hook = array_hook = None
    parse_float = parse_constant = float
    parse_int = int


def loads(text: str) -> Any:
    """Parse JSON. Whatever the C scanner does not take whole goes to `json`, which words the error."""
    try:
        value, end = make_scanner(JsonDefaults)(text, 0)  # type: ignore[arg-type]
        if not text[end:].strip():
            return value
    except Exception:
        pass
    import json

    return json.loads(text)


def dumps(value: Any, sort: bool = False) -> str:
    """Return compact JSON on one line."""
    try:
        return "".join(make_encoder(None, str, encode_basestring, None, ":", ",", sort, False, True)(value, 0))
    except (NameError, TypeError):
        import json

        return json.dumps(value, ensure_ascii=False, separators=(",", ":"), sort_keys=sort)


def loads_bounded(text: str) -> Any:
    """Parse JSON from outside, refusing what is past the stated limits."""
    if len(text) > MAX_BYTES:
        raise OverloopError(f"larger than the limit of {MAX_BYTES >> 20} MB")
    too_deep = OverloopError(f"nested deeper than the limit of {MAX_DEPTH} levels")
    try:
        value = loads(text)
    except RecursionError:
        raise too_deep from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        objects = [item.values() for item in level if isinstance(item, dict)]
        lists = [item for item in level if isinstance(item, list)]
        if not objects and not lists:
            return value
        level = [child for children in (*objects, *lists) for child in children]
    raise too_deep


def encode(text: str) -> bytes:
    """Return UTF-8. A lone surrogate becomes its backslash escape, which JSON reads back."""
    return text.encode("utf-8", "backslashreplace")


def digest(data: str | bytes) -> str:
    """Return a 64-bit fingerprint. It is also the only way that an outside id becomes a file name."""
    if isinstance(data, str):
        data = data.encode("utf-8", "surrogatepass")
    return blake2b(data, digest_size=8).hexdigest()


def field(record: Any, key: str, kind: type = str) -> Any:
    """Return record[key] if it is of that type, and the type's empty value for anything else."""
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, kind) else kind()


def printable(text: str, keep: str = "") -> str:
    """Escape whatever could steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text)


def one_line(text: str, width: int) -> str:
    """Return the text as one printable line of at most `width` characters."""
    line = printable(" ".join(text[: width * 4].split()))
    return line if len(line) <= width else line[: width - 1] + "…"


def words_of(text: str) -> list[str]:
    """Split text into lower-case words."""
    return text.lower().translate(PUNCTUATION).split()


def counted(number: int, noun: str) -> str:
    """Return "1 call" or "2,000 calls"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def newest(mapping: dict[str, T], key: str, value: T, limit: int) -> None:
    """Store an entry in a mapping that keeps only its `limit` most recent ones."""
    mapping.pop(key, None)
    mapping[key] = value
    while len(mapping) > limit:
        del mapping[next(iter(mapping))]


def listed(tool: str, patterns: list[str]) -> bool:
    """Tell whether a tool is in a list of names and globs."""
    if any(sign in pattern.rstrip("*") for pattern in patterns for sign in "*?["):
        from fnmatch import fnmatchcase

        return any(fnmatchcase(tool, pattern) for pattern in patterns)
    return any(tool.startswith(p.rstrip("*")) if p.endswith("*") else tool == p for p in patterns)


# ---- Types: what comes in

if TYPE_CHECKING:
    Mode = Literal["deny", "ask", "warn", "halt"]
    Role = Literal["shell", "file-read", "search", "fetch", "edit", "poll", "question", "agent", "remote", "other"]
    Effect = Literal["noop", "read", "act", "edit"]
    # A call is "rejected" as invalid, "refused" by a permission rule or another hook, "declined" by the person, and
    # "blocked" by overloop. None of these four ran.
    Status = Literal["running", "ok", "failed", "rejected", "refused", "declined", "blocked"]


class Config:
    """The settings in force. docs/configuration.md explains each, and OPTIONS has the defaults."""

    mode: Mode
    loop_threshold: int
    loop_window: int
    loop_exclude_tools: list[str]
    dedup_enabled: bool
    dedup_tools: list[str]
    truncate_enabled: bool
    truncate_tools: list[str]
    truncate_max_chars: int
    similarity: Literal["hashed", "off", "model"]
    similarity_threshold: float
    similarity_steps: int
    similarity_model: str
    budget_calls: int
    budget_tokens: int
    notify_command: list[str]
    prices: dict[str, dict[str, float]]
    spill_max_days: float
    spill_max_mb: float

    def __init__(self, values: Json) -> None:
        self.__dict__.update(values)


class Call:
    """One use of a tool, as the model asked for it."""

    id = ""  # Empty on a host that gives its calls no id.
    effect: Effect = "act"
    command = ""
    path = ""
    target = ""  # The part of the input by which a person would know the call.
    lines: tuple[int, int | None] | None = None  # For a file read that is understood: the first line, and how many.
    names_a_range = False
    waits = False  # It sleeps, polls, or looks at a background task's output.
    is_gesture = False  # It clicks or types in a browser or on a desktop.

    def __init__(self, tool: str, role: Role, arguments: Json, cwd: str) -> None:
        self.tool = tool
        self.role = role
        self.input = arguments  # Without any caption, which makes no difference to what the call does.
        self.cwd = cwd

    def fingerprint(self) -> str:
        """Return what is equal for two calls exactly when they are the same call."""
        return digest(dumps([self.tool, self.cwd, self.input], sort=True))


class Survey:
    """What one pass over an output of any size found."""

    fingerprint = ""
    size = 0  # In bytes.
    chars = 0
    lines = 0
    head = b""
    tail = b""
    errors: Sequence[tuple[int, int, bytes, bool]] = ()


class Result:
    """What a call gave."""

    aside = ""  # More output, which the model is shown beside the text and which is never replaced.
    can_be_replaced = False
    host_cuts_it = False  # Left alone, the host would show only its start.
    preview_room = 0  # How much it would show then.
    saved_path = ""  # Where the host saved the whole output, if `text` is only its start.
    saved_size = 0
    first_line = 1
    lines_delivered = 0  # For a file read: how many lines the model was shown.
    has_image = False
    is_silent = False  # It failed with nothing to show but its exit code, as a search with no match may.
    survey: Survey | None = None

    def __init__(self, status: Status, text: str) -> None:
        self.status = status
        self.text = text
        self.shown_chars = len(text)  # What the model gets if overloop does nothing.


class Origin:
    """Who an event is from."""

    agent = ""  # A subagent's id. The main agent has none.
    project = ""
    transcript = ""
    turn_id = ""

    def __init__(self, session: str) -> None:
        self.session = session


class Event:
    """Something that happened in a session."""


class CallStarting(Event):
    """A call is about to run, and can still be blocked."""

    def __init__(self, call: Call) -> None:
        self.call = call


class CallFinished(Event):
    """A call has run, and the model has yet to see its result."""

    def __init__(self, call: Call, result: Result) -> None:
        self.call = call
        self.result = result


class MessageDelivered(Event):
    """The model is given the results of one message's calls, those that never ran included."""

    def __init__(self, calls: list[tuple[Call, Result]]) -> None:
        self.calls = calls


class Prompt(Event):
    """The person has sent a prompt."""

    def __init__(self, text: str) -> None:
        self.text = text


class Notification(Event):
    """Something other than the person has spoken to the agent."""


class Compacted(Event):
    """The agent's context has been replaced by a summary."""


class SessionStarted(Event):
    """A session has been started, cleared, resumed or forked."""

    def __init__(self, copies_history: bool = False) -> None:
        self.copies_history = copies_history  # Its transcript will begin with a copy of another's, usage and all.


class SessionEnded(Event):
    """The session is over."""


# ---- Types: what goes out

if TYPE_CHECKING:
    Guard = Literal["loop", "dedup", "trim", "budget"]
    Action = Literal["replace", "warn", "ask", "deny", "halt"]
    Count = Literal[
        "loops_blocked",
        "loop_warnings",
        "reads_blocked",
        "outputs_trimmed",
        "halts",
        "chars_saved",
        "runs",
        "runs_looped",
    ]

SEVERITY: dict[Action, int] = {"replace": 0, "warn": 1, "ask": 2, "deny": 2, "halt": 3}
LEADS: dict[Action, str] = {"deny": "blocked. ", "halt": "the turn was ended. "}


class Record:
    """A class whose instances are kept from one event to the next. Only the fields that were set are stored."""

    nested: tuple[str, ...] = ()  # The fields that hold other records.


class Finding(Record):
    """What a guard found, and what it wants done. The policy may change the action."""

    step_id = ""
    advice = ""
    first_call = 0  # The number of the earliest call in its evidence.
    avoided_chars = 0  # What the model would have been shown but for it.
    is_for_person = False  # The model is not told.
    files: Sequence[str] = ()

    def __init__(self, guard: Guard, rule: str, action: Action, summary: str) -> None:
        self.guard = guard
        self.rule = rule
        self.action = action
        self.summary = summary

    def stops(self) -> bool:
        """Tell whether the call does not run, or runs only if the person agrees."""
        return self.action in ("ask", "deny", "halt")

    def message(self) -> str:
        """Return the words for the model."""
        advice = "" if self.guard == "dedup" and self.action == "warn" else self.advice
        return f"overloop: {LEADS.get(self.action, '')}{self.summary} {advice}".rstrip()


class Replacement:
    """Text that an output rule offers in place of an output."""

    notice = ""  # It goes beside the text, where a notice inside could be taken for content.
    spill_path = ""  # Where the whole output must be saved first.

    def __init__(self, guard: Guard, rule: str, text: str) -> None:
        self.guard = guard
        self.rule = rule
        self.text = text

    def chars(self) -> int:
        """Return how much the model is shown."""
        return len(self.text) + len(self.notice)


class Tally:
    """Counts to add to the ledger."""

    def __init__(self, source: Guard | Literal["run"], counts: dict[Count, int]) -> None:
        self.source = source
        self.counts = counts


class Incident:
    """A finding whose evidence is to be saved."""

    def __init__(self, name: str, finding: Finding, is_new: bool) -> None:
        self.name = name
        self.finding = finding
        self.is_new = is_new


class Decision(Record):
    """All that follows from an event: what to answer, and what to store."""

    nested = ("findings",)
    replacement: Replacement | None = None
    parting_words = ""  # Why the last run was halted, for a host that showed nothing at the time.
    is_repeat = False  # The event has come twice, and this is the answer that it got the first time.
    tallies: Sequence[Tally] = ()
    incidents: Sequence[Incident] = ()

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self.for_model: list[str] = []
        self.for_person: list[str] = []

    def count(self, source: Guard | Literal["run"], counts: dict[Count, int]) -> None:
        """Add counts for the ledger."""
        self.tallies = [*self.tallies, Tally(source, counts)]

    def stop(self) -> Finding | None:
        """Return the strongest finding that stops the call or the turn."""
        stops = [finding for finding in self.findings if finding.stops()]
        return max(stops, key=lambda finding: SEVERITY[finding.action], default=None)

    def answer(self) -> Decision:
        """Return the part to give again if the event comes twice."""
        again = Decision()
        again.findings = self.findings
        again.for_model = self.for_model
        again.for_person = self.for_person
        return again


# ---- Types: the host and the world


class Reply:
    """What a hook process gives back to its host."""

    stdout = ""
    stderr = ""
    exit_code = 0


class Usage:
    """The tokens of one request to the model, as a transcript records them."""

    def __init__(self, request_id: str, context_tokens: int, output_tokens: int) -> None:
        self.request_id = request_id
        self.context_tokens = context_tokens
        self.output_tokens = output_tokens
        self.timestamp = ""  # In ISO form, UTC.
        self.model = ""


class Registration:
    """What `install` must put in a host's settings file."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.entries: list[tuple[str, str, Json]] = []  # The event, its matcher if it has one, and the hook entry.
        self.defaults: Json = {}  # Top-level keys that the file needs, where it lacks them.
        self.files: dict[str, bytes] = {}  # Scripts that the entries run, by path.


class Host:
    """An agent program that runs hooks. Its adapter turns payloads into events, and decisions into replies."""

    name = ""
    title = ""
    can_ask = True
    can_halt = True
    can_replace = True
    can_dedupe = True  # A hook can tell what the model was shown.
    reports_messages = True  # One event follows all the calls of a message. Otherwise each result counts as one.
    spill_hint = "search it, or read a range"
    partial_view_notice = "overloop: you were shown only lines {first}-{last} of this file; a copy is in {path}"

    def origin(self, payload: Json) -> Origin:
        """Say who a payload is from."""
        raise NotImplementedError

    def read(self, payload: Json) -> list[Event]:
        """Turn a payload into events."""
        raise NotImplementedError

    def reply(self, payload: Json, decision: Decision) -> Reply:
        """Put a decision in the host's terms."""
        raise NotImplementedError

    def registration(self, python: str, lib: str, project: str | None) -> Registration:
        """Describe the entries that start the hook: for one project, or with None for the user."""
        raise NotImplementedError

    def readable_folder(self, origin: Origin) -> str:
        """Return a folder in which the agent may read a spill, if it may not read overloop's own."""
        return ""

    def transcripts(self, origin: Origin) -> list[str]:
        """Return the files in which a session's usage is recorded."""
        return []

    def usage(self, row: Json) -> Usage | None:
        """Return the usage in one row of such a file."""
        return None


class FileView:
    """A file as it is now, and what a read of it would give."""

    lines: tuple[int, int] | None = None  # The first and the last.
    chars = 0

    def __init__(self, stamp: str) -> None:
        self.stamp = stamp  # It changes when the file does.


class Meter(Record):
    """What a run has spent."""

    calls = 0
    tokens = 0
    counts_from = ""  # Usage with an earlier timestamp was copied from another session.
    has_offsets = False

    def __init__(self) -> None:
        self.offsets: dict[str, int] = {}  # How far each transcript has been counted.
        self.requests: dict[str, int] = {}
        self.warned_of: list[str] = []
        self.spent_on: list[str] = []

    def add(self, request_id: str, tokens: int) -> None:
        """Count a request once, however many rows repeat its growing usage."""
        key = digest(request_id)
        known = self.requests.get(key, 0)
        self.tokens += max(tokens - known, 0)
        newest(self.requests, key, max(tokens, known), 100)


class World:
    """All that the guards may ask of the machine. `scan` and `eval` answer from a record instead."""

    now = 0.0

    def timestamp(self) -> str:
        """Return the time in the form that transcripts use."""
        return ""

    def look(self, call: Call) -> FileView:
        """Look at the file that a call would read."""
        raise NotImplementedError

    def likeness(self, first: str, second: str) -> float:
        """Return how alike two texts are, from 0 to 1."""
        raise NotImplementedError

    def chunks(self, result: Result) -> Iterable[bytes]:
        """Return a whole output in pieces, which end at line ends where they can."""
        return [result.text.encode("utf-8", "surrogatepass")]

    def spill_path(self, call: Call, survey: Survey) -> str:
        """Return where an output would be saved. The same output gets the same path."""
        raise NotImplementedError

    def looks_into_spill(self, call: Call) -> bool:
        """Tell whether a call reads a saved output."""
        raise NotImplementedError

    def save_spill(self, path: str, call: Call, result: Result) -> None:
        """Save an output whole. If that fails this raises, and nothing is cut."""

    def count_tokens(self, meter: Meter) -> None:
        """Add to a meter the usage that has been recorded since the last time."""


# ---- Shell commands

# Taking an action for a read would hide progress and could cause a wrong block, so anything not here is an action.
WAIT_WORDS = {"sleep", "wait", "watch", "poll", "start-sleep"}
NO_OPS = {"true", "false", ":", "echo", "printf", "sleep", "wait"}
VIEWERS = {"cat", "head", "tail", "nl", "sed", "diff", "jq", "git diff", "git show", "git blame"}
READERS = (
    NO_OPS
    | VIEWERS
    | {
        "cd",
        "pwd",
        "ls",
        "find",
        "grep",
        "egrep",
        "rg",
        "wc",
        "sort",
        "cut",
        "tr",
        "stat",
        "file",
        "which",
        "du",
        "df",
        "ps",
        "date",
        "test",
        "[",
        "git status",
        "git log",
        "git grep",
        "git ls-files",
        "git rev-parse",
    }
)
WRITING_FLAGS = {"find": ("-delete", "-exec", "-ok", "-fprint", "-fls"), "git": ("--output",), "rg": ("--pre",)}
SHELL_CHARS = 4000  # A longer command is a script, and is not looked into.


def split_shell(command: str) -> list[list[str]]:
    """Split a shell line roughly into commands, each a list of words whose first is the separator before it."""
    for harmless in ("2>&1", ">&2", "2>/dev/null", "2> /dev/null", "&>/dev/null", ">/dev/null", "> /dev/null", "\\\n"):
        command = command.replace(harmless, " ")
    commands, quote, escaped, comment = [[";", ""]], "", False, False
    for char in command.replace("||", ";"):
        words = commands[-1]
        comment = char != "\n" and (comment or (char == "#" and not quote and not words[-1]))
        if comment:
            continue
        if escaped or (char == "\\" and quote != "'"):
            words[-1], escaped = words[-1] + char, not escaped
        elif char in "'\"" and quote in ("", char):
            quote = "" if quote else char
        elif quote or char not in ";&|\n()> \t":
            words[-1] += char
        elif char in " \t":
            words.append("")
        else:
            commands.append([char, ""])
    commands = [[word for word in words if word] for words in commands]
    return [words for words in commands if len(words) > 1 or words[0] == ">"]


def program(words: list[str]) -> str:
    """Name the program of one command from `split_shell`, with git's subcommand."""
    rest = [word for word in words[1:] if word not in ("do", "then", "--no-pager") and "PAGER=" not in word]
    while rest[:2] in (["git", "-C"], ["git", "-c"]):
        del rest[1:3]
    return " ".join(rest[:2] if rest[:1] == ["git"] else rest[:1])


def only_reads(words: list[str]) -> bool:
    """Tell whether one command from `split_shell` is known to change nothing."""
    name = program(words)
    if words[0] == ">" or name not in READERS or (name == "sort" and any(w[0] == "-" and "o" in w for w in words)):
        return False
    if name == "sed":  # A sed script can write files, so only the plain `sed -n 1,5p FILE` is known.
        script = words[3] if len(words) > 3 and words[2] == "-n" else ""
        return bool(script) and not script.strip("0123456789,;$p ") and not any(w[0] == "-" for w in words[4:])
    return not any(word.startswith(WRITING_FLAGS.get(name.split()[0], ())) for word in words)


def shell_effect(command: str) -> Effect:
    """Say what a shell command may do."""
    if len(command) > SHELL_CHARS or any(sign in command for sign in ("$(", "`", "<<")):
        return "act"
    commands = split_shell(command)
    names = {program(words) for words in commands}
    if names == {"cd"} or not all(map(only_reads, commands)):
        return "act"
    return "noop" if names <= NO_OPS and "$" not in command and "*" not in command else "read"


def shell_waits(command: str) -> bool:
    """Tell whether a shell command sleeps or polls."""
    return any(word.lstrip("-") in WAIT_WORDS for word in words_of(command[:SHELL_CHARS]))


# ---- Results

# Most telling first. Lines with these, in any case, are the ones that a preview keeps and a message quotes.
ERROR_MARKS = ("error:", "fatal", "panic", "exception", "failed", "error", "fail", "not found", "no such", "denied")
TIME_UNITS = {"ns", "us", "µs", "ms", "s", "sec", "secs", "second", "seconds", "m", "min", "minutes", "h", "ms/step"}
ID_LABELS = {"pid", "goroutine", "request-id", "request_id", "seed"}
TEMPORARY_NAMES = ("tmp", "pip-", "pytest-", "go-build")
MASKED = "#"
BREAKS = str.maketrans({char: f"\0{char}\0" for char in " \t\n\x1b\"'()[]{}<>,;=|@#/\\"})
NO_DIGITS = str.maketrans("", "", "0123456789")
DIGITS_AS_ZERO = str.maketrans("123456789", "0" * 9)


def is_volatile(word: str, before: str, after: str) -> bool:
    """Tell whether a word is a time, duration, rate, address or generated id, given the words around it."""
    shape = word.translate(DIGITS_AS_ZERO).strip(".:").lower()
    if "0" not in shape:
        return False
    unit, bare = shape.lstrip("0.~+") or after.lower().rstrip(".,;)]"), shape.rpartition("_")[2].replace("-", "")
    is_time = shape == "00:00" or any(form in shape for form in ("0:00:00", "00-00-00"))
    is_duration = shape[0] in "0~+" and (unit in TIME_UNITS or not shape.strip("0.hms") and shape[-1] == "s")
    is_rate = shape[0] == "0" and after.rstrip(".,;)]").endswith("/s")
    is_address = word.lower().startswith("0x") or shape.startswith(("localhost:00000", "000.0.0.0:00000"))
    is_id = len(bare) >= (8 if bare.strip("0") else 10) and not bare.strip("0abcdef")
    return is_time or is_duration or is_rate or is_address or is_id or before.lower().rstrip(":") in ID_LABELS


def mask_line(line: str) -> str:
    """Replace by # what differs between two runs of one failure. Counts and percentages stay."""
    pieces = line.rstrip("\r").rpartition("\r")[2].translate(BREAKS).split("\0")  # A progress bar's last state.
    before, in_temp = "", False
    for index, word in enumerate(pieces):
        if len(word) > 1 or word.isdigit():
            after = "".join(pieces[index + 1 : index + 6]).split() or [""]
            temporary = in_temp and (word.startswith(TEMPORARY_NAMES) or word[-6:].isdigit())
            milliseconds = len(word) == 3 and pieces[index - 2 : index] == [MASKED, ","]
            if temporary or milliseconds or is_volatile(word, before, after[0]):
                pieces[index] = MASKED
            before, in_temp = word, in_temp or word in ("tmp", "Temp", "folders")
    return "".join(pieces)


def mask(text: str) -> str:
    """Mask a failure. A host shows about 10,000 characters of one; past twice that, the middle stays as it is."""
    if len(text) > 20000:
        return mask(text[:10000]) + text[10000:-10000] + mask(text[-10000:])
    return "\n".join(map(mask_line, text.split("\n")))


def error_lines(text: str) -> list[str]:
    """Return the last two lines that report an error, of the most telling kind that the text has."""
    end = text[-20000:]
    lowered = end.lower()
    for mark in ERROR_MARKS:
        if mark in lowered:
            return [line.strip()[:140] for line in end.splitlines() if mark in line.lower()][-2:]
    return []


# ---- Steps

if TYPE_CHECKING:
    Mark = Literal["prompt", "answer", "notification", "compact", "change"]

INPUT_CHARS = 400
EXCERPT_CHARS = 800
ACKNOWLEDGEMENT_CHARS = 200
GESTURE_CHARS = 800  # Tools that drive a browser or a desktop wrap their "ok" in the page's title and address.


def seal(fingerprint: str) -> str:
    """Mark a cut, so that shortened texts are equal only where the whole ones were. Letters survive masking."""
    return f"[…{fingerprint.translate(str.maketrans('0123456789', 'ghijkmnpqr'))}…]"


def shorten(value: Any) -> Any:
    """Return a bounded copy of a value from a call's input, to quote and to keep. Fingerprints use the original."""
    text = value if isinstance(value, str) else dumps(value, sort=True)
    return value if len(text) <= INPUT_CHARS else f"{text[: INPUT_CHARS - 120]} {seal(digest(text))} {text[-80:]}"


def shorten_input(arguments: Json) -> Json:
    """Return a bounded copy of a call's input."""
    kept = {key[:40]: shorten(value) for key, value in list(arguments.items())[:12]}
    return kept if len(kept) == len(arguments) else {"input": shorten(arguments)}


class Step(Record):
    """One entry in an agent's history: a call with what came of it, or a mark between calls."""

    mark: Mark | None = None
    time = 0.0

    id = ""
    number = 0  # Its place among the agent's calls.
    message = 0  # The place of its message among the agent's messages.
    call_print = ""
    tool = ""
    role: Role = "other"
    effect: Effect = "act"
    input: Json  # Shortened.
    command = ""
    label = ""
    cwd = ""
    path = ""
    waits = False
    is_gesture = False

    status: Status = "running"
    result_print = ""
    error_print = ""  # It holds over differing attempts, and is empty if the call did not fail.
    excerpt = ""
    key_line = ""
    size = 0
    shown_chars = 0
    has_image = False
    is_silent = False
    is_fresh = False  # The history holds no other attempt at this call with this result.

    file_stamp = ""
    lines: tuple[int, int] | None = None
    found_file_changed = False  # A read whose file has changed since this agent last saw it.
    streak = 0  # How many unchanged attempts came before it, and
    since = 0.0  # when they began.
    stopped_by: Guard | None = None
    invites_retry = False  # overloop's message said to ask again.
    refund_chars = 0
    was_invited = False

    has_started = False
    has_finished = False
    was_delivered = False

    def describe(self) -> str:
        """Name the call for a message."""
        return f"{one_line(self.tool, 60)} `{self.label}`"

    def never_ran(self) -> bool:
        """Tell whether someone kept a valid call from running."""
        return self.status in ("refused", "declined", "blocked")

    def was_rejected(self) -> bool:
        """Tell whether the call was turned down as it stood, and so did nothing. An edit is all or nothing."""
        return self.status == "rejected" or (self.status == "failed" and self.effect == "edit")

    def may_have_changed_something(self) -> bool:
        """Tell whether the step may have changed something, or found a file changed. It counts from its start."""
        if self.mark or self.found_file_changed:
            return True
        return self.effect in ("act", "edit") and not self.was_rejected()

    def is_acknowledgement(self) -> bool:
        """Tell whether an action succeeded while saying next to nothing about its effect."""
        if self.status != "ok" or self.effect not in ("act", "edit") or self.has_image:
            return False
        return self.size <= (GESTURE_CHARS if self.is_gesture else ACKNOWLEDGEMENT_CHARS)

    def is_progress_for(self, later: Step) -> bool:
        """Tell whether this step may have changed what a later call gives."""
        if later.effect == "noop" and self.mark == "change":
            return False  # Others' work cannot change what `true` does, and is what it usually waits for.
        if self.call_print == later.call_print:
            return False
        return self.may_have_changed_something() or (later.waits and self.is_fresh)


def step_of(call: Call) -> Step:
    """Return what the history keeps of a call."""
    step = Step()
    step.call_print = call.fingerprint()
    step.tool = call.tool
    step.role = call.role
    step.effect = call.effect
    step.input = shorten_input(call.input)
    step.command = shorten(call.command)
    step.label = one_line(call.target or dumps(step.input), 120)
    step.cwd = shorten(call.cwd)
    step.path = shorten(call.path)
    step.waits = call.waits
    step.is_gesture = call.is_gesture
    return step


def error_print_of(step: Step) -> str:
    """Return a fingerprint of a step's failure that holds over differing attempts, or nothing if it did not fail."""
    if step.was_rejected():
        return digest(f"{step.tool} {step.path or step.excerpt}")
    # A pipe into `tail` hides the exit code, but not a traceback.
    crashed = step.effect == "act" and "Traceback (most recent call last)" in step.excerpt
    if step.status != "failed" and not crashed:
        return ""
    if step.is_silent:
        return step.call_print
    # The last lines tell where it failed, and one error in ever new places is progress.
    ending = step.excerpt.strip().rpartition("\n…\n")[2].splitlines()[-4:]
    return digest(without_line_numbers(mask("\n".join([*error_lines(step.excerpt), *ending]))))


def without_line_numbers(text: str) -> str:
    """Drop the digits of a text, which edits shift, but for those of counts and percentages."""
    words = text.split()
    kept = []
    for before, word in zip(["", *words], words):
        is_count = word.rstrip("%,").isdigit() and before != "line"
        kept.append(word if is_count else word.translate(NO_DIGITS))
    return " ".join(kept)


def key_line_of(step: Step) -> str:
    """Return the line of a result that says the most."""
    text = step.excerpt.strip()
    lines = text.splitlines()[:1] if step.was_rejected() else error_lines(text) or text.splitlines()
    return one_line(lines[-1], 160) if lines else ""


def record_result(step: Step, result: Result) -> None:
    """Keep fingerprints of a result, and an excerpt that is enough to replay it."""
    failed = result.status in ("failed", "rejected")
    text = result.text + result.aside
    compared = mask(text) if failed else text
    step.status = result.status
    step.result_print = digest(compared)
    step.size = len(text)
    step.has_image = result.has_image
    step.is_silent = result.is_silent
    step.excerpt = text
    if step.size > EXCERPT_CHARS:
        step.excerpt = "\n".join(
            [compared[:160], seal(step.result_print), *error_lines(compared), "…", compared[-300:]]
        )
    if result.saved_path and result.survey:  # The event holds only the start, and two outputs may differ after it.
        step.result_print = result.survey.fingerprint
        step.excerpt = f"{step.excerpt[:700]}\n{seal(step.result_print)}"
    step.error_print = error_print_of(step)
    if step.error_print:
        step.key_line = key_line_of(step)


def calls_since(steps: list[Step], ends: Callable[[Step], bool]) -> list[Step]:
    """Return the calls that ran, or were rejected, after the last step for which `ends` holds."""
    calls = []
    for step in reversed(steps):
        if step.status == "blocked":
            continue
        if ends(step):
            break
        if not step.mark and not step.never_ran():
            calls.append(step)
    return calls[::-1]


def messages(steps: list[Step]) -> int:
    """Count the model messages that made these calls. Within one, the model could not learn from a result."""
    return len({step.message for step in steps})


# ---- The loop guard: exact evidence, which blocks

LONGEST_CYCLE = 8
VARIANTS = 4  # Model messages that must have got one result before a cycle of no fixed order counts.
PATIENT_WARN, PATIENT_BLOCK = 10, 20  # Unchanged results that waiting, or a bare acknowledgement, is allowed.
PAUSE = 20  # Seconds from one call to the next that show the agent, or the command, to be waiting.
EDITORS = {"sed", "perl", "patch", "cp", "git apply"}

ADVICE = {
    "failed": "Change the code, the input or the approach first; after a change this call runs again. "
    "If you are waiting for something, put a `sleep` before it. If you are stuck, tell the user.",
    "ok": "Use the result that you have, or make a different call. If you are waiting, put a `sleep` before it.",
    "noop": "This call does nothing. If you are waiting for background work, end your turn: you will be notified.",
    "waits": "If nothing is going to change, try something else, or end your turn and tell the user.",
    "cycle": "Another lap will end the same way. Try a change that you have not tried yet, or tell the user.",
    "error": "These attempts are not reaching its cause. Find out why it happens, or tell the user what is missing.",
    "rejected": "Look at the error and the file again, and send a different, complete call.",
}


class Repetition:
    """The earlier attempts that a call repeats, and all calls from the first of them on."""

    streak = 0
    since = 0.0

    def __init__(self, rule: Literal["repeat", "cycle"], attempts: list[Step], span: list[Step]) -> None:
        self.rule = rule
        self.attempts = attempts
        self.span = span


def repeated(config: Config, steps: list[Step], step: Step, trusts_unreported: bool) -> Repetition:
    """Find this call's earlier attempts with one result and no progress since."""
    calls = calls_since(steps, lambda earlier: earlier.is_progress_for(step))
    attempts: list[Step] = []
    start = len(calls)
    results = set()
    for index in reversed(range(len(calls))):
        earlier = calls[index]
        if earlier.call_print != step.call_print:
            continue
        if earlier.status == "rejected":
            break  # The host has let this attempt get further, so what it objected to is mended.
        if earlier.status != "running":
            results.add(earlier.result_print)
        elif not trusts_unreported:
            break
        watched = earlier.is_acknowledgement() and any(call.is_fresh for call in calls[index + 1 : start])
        if len(results) > 1 or watched or earlier.file_stamp != step.file_stamp:
            break
        if start - index > config.loop_window:
            break
        attempts.insert(0, earlier)
        start = index
    return Repetition("repeat", attempts, calls[start:])


def breaks_cycle(step: Step) -> bool:
    """Tell whether a step is a mark, or a call that someone else refused."""
    return step.mark is not None or step.never_ran()


def cycled(config: Config, steps: list[Step], step: Step) -> Repetition | None:
    """Find the equal laps that this call would continue."""
    calls = calls_since(steps, breaks_cycle)
    laps = max(2, config.loop_threshold - 1)
    for period in range(2, min(LONGEST_CYCLE, len(calls) // laps) + 1):
        span = calls[-period * laps :]
        trail = [(earlier.call_print, earlier.result_print) for earlier in span]
        if (
            span[0].call_print == step.call_print
            and span[0].status != "rejected"
            and span[-period].file_stamp == step.file_stamp
            and trail[period:] == trail[:-period]
            and all(earlier.status != "running" for earlier in span)
            and len(set(trail)) > 1
        ):
            return Repetition("cycle", span[::period], span)
    return None


def circled(config: Config, steps: list[Step], step: Step) -> Repetition | None:
    """Find a cycle of no fixed order: among variants that all gave one telling result."""
    calls = calls_since(steps, breaks_cycle)[-config.loop_window :]
    last = next((earlier for earlier in reversed(calls) if earlier.call_print == step.call_print), step)
    if step.effect != "act" or last.status == "running" or last.is_acknowledgement() or last.is_silent:
        return None

    def is_variant(earlier: Step) -> bool:
        return earlier.tool == step.tool and earlier.result_print == last.result_print

    span = calls_since(calls, lambda earlier: earlier.may_have_changed_something() and not is_variant(earlier))
    attempts = [earlier for earlier in span if earlier.call_print == step.call_print]
    if len(attempts) < max(2, config.loop_threshold - 1) or messages(list(filter(is_variant, span))) < VARIANTS:
        return None
    return Repetition("cycle", attempts, span)


def waited(span: list[Step]) -> bool:
    """Tell whether the last of these calls waits itself, or is spaced out by sleeps or in time."""
    slept = any(step.waits and (step.role == "shell" or step.effect != "read") for step in span)
    return span[-1].waits or slept or any(b.time - a.time >= PAUSE for a, b in zip(span, span[1:]))


def find_repetition(config: Config, steps: list[Step], step: Step, trusts_unreported: bool) -> Repetition:
    """Find what a call repeats. `streak` and `since` go on from step to step, to outlast the bounded history."""
    found = repeated(config, steps, step, trusts_unreported)
    for find in (cycled, circled):
        if len(found.attempts) < config.loop_threshold - 1:
            found = find(config, steps, step) or found
    found.streak = len(found.attempts)
    found.since = (found.attempts or [step])[0].time
    if found.streak > 1:
        found.streak = max(found.streak, found.attempts[-1].streak + 1)
        found.since = found.attempts[-1].since or found.since
    return found


def proves_nothing(lap: list[Step]) -> bool:
    """Tell whether calls rest on an acknowledgement. Shell edits that undo each other count as the edits they are."""
    quiet = {step.call_print: split_shell(step.command) for step in lap if step.is_acknowledgement()}
    edits = [any(words[0] == ">" or program(words) in EDITORS for words in commands) for commands in quiet.values()]
    return bool(quiet) and not (len(edits) > 1 and all(edits) and any(step.status == "failed" for step in lap))


def loop_action(config: Config, step: Step, found: Repetition) -> Action | None:
    """Say what is to be done about a call with that evidence against it."""
    needed = config.loop_threshold - 1
    if found.streak < needed:
        return None
    waiting = waited([*found.span, step])
    lap = found.attempts if found.rule == "repeat" else [earlier for earlier in found.span if earlier.effect != "edit"]
    if not waiting and not proves_nothing(lap):
        window = found.span[-max(config.loop_window, needed) :]
        recent = [earlier for earlier in window if earlier.call_print == step.call_print]
        return "deny" if found.rule == "cycle" or len(recent) >= needed else None
    may_yet_end = waiting and found.attempts[-1].status != "failed" and step.time - found.since < HOUR
    if found.streak >= PATIENT_BLOCK and not may_yet_end:
        return "deny"
    return "warn" if found.streak >= PATIENT_WARN else None


def guard_loop(config: Config, step: Step, found: Repetition) -> Finding | None:
    """The `repeat` and `cycle` rules, before a call runs."""
    if not (action := loop_action(config, step, found)):
        return None
    last = found.attempts[-1]
    failed = last.status == "failed"
    times = "once" if found.streak == 1 else f"{found.streak} times"
    if found.rule == "cycle":
        calls = len({earlier.call_print for earlier in found.span})
        summary = f"starts another lap: the same {calls} calls have gone round {times} with unchanged results."
        last = next((earlier for earlier in reversed(found.span) if earlier.status == "failed"), last)
    else:
        result = {"failed": "failed the same way", "running": "been called"}.get(last.status, "given the same result")
        summary = f"has already {result} {times}, with nothing changed in between."
    if last.status == "failed":
        summary += f' The error: "{last.key_line}"'
    situations = {
        "noop": step.effect == "noop",
        "waits": waited([*found.span, step]),
        "cycle": found.rule == "cycle",
        "failed": failed,
        "ok": True,
    }
    finding = Finding("loop", found.rule, action, f"{step.describe()} {summary}")
    finding.advice = ADVICE[next(name for name, holds in situations.items() if holds)]
    finding.first_call = found.span[0].number
    finding.avoided_chars = found.attempts[-1].shown_chars
    return finding


def ignored_blocks(steps: list[Step], step: Step) -> int:
    """Count the model messages in which this call was blocked since the agent last did something new."""
    blocked = []
    for earlier in reversed(steps):
        if earlier.never_ran():
            if earlier.call_print == step.call_print and earlier.stopped_by == "loop":
                blocked.append(earlier)
        elif earlier.is_progress_for(step) and (earlier.is_fresh or earlier.status == "running"):
            break
    return messages([*blocked, step]) - 1


# ---- The loop guard: looser evidence, which warns

SAME_ERRORS = 4  # Model messages that met one failure,
SAME_ERROR_WINDOW = 24  # among this many calls.
REJECTIONS_WARN = 3
REJECTIONS_HALT = 8  # Identical rejections are exact evidence, which no hook gets the chance to block.
VARIED_REJECTIONS = 5
SHORT_RUN = 6  # The first few calls of a run explore, and often look alike.


def loop_warning(rule: str, summary: str, advice: str, first: Step) -> Finding:
    """Return a warning whose evidence begins at a step."""
    finding = Finding("loop", rule, "warn", summary)
    finding.advice = advice
    finding.first_call = first.number
    return finding


def guard_rejections(steps: list[Step]) -> Finding | None:
    """The `same-error` rule for calls that the host rejects before any hook could block them."""
    step = steps[-1]
    calls = calls_since(steps, lambda earlier: earlier.may_have_changed_something() and earlier.mark != "prompt")
    rejected = [earlier for earlier in calls if earlier.error_print == step.error_print]
    identical = [earlier for earlier in rejected if earlier.result_print == step.result_print]
    if messages(identical) < REJECTIONS_WARN and messages(rejected) < VARIED_REJECTIONS:
        return None
    summary = f'{step.describe()} has been rejected {len(rejected)} times: "{step.key_line}"'
    finding = loop_warning("same-error", summary, ADVICE["rejected"], rejected[0])
    unprompted = [earlier for earlier in calls_since(steps, Step.may_have_changed_something) if earlier in identical]
    if messages(unprompted) >= REJECTIONS_HALT:
        finding.action = "halt"
    return finding


def guard_same_error(steps: list[Step]) -> Finding | None:
    """The `same-error` rule: the last step's failure keeps coming back, and no attempt gets past it."""
    step = steps[-1]
    if not step.error_print:
        return None
    if step.was_rejected():
        return guard_rejections(steps)
    calls = calls_since(steps, lambda earlier: earlier.mark == "answer")[-SAME_ERROR_WINDOW:]
    failing = {earlier.call_print for earlier in calls if earlier.error_print == step.error_print}
    calls = calls_since(calls, lambda earlier: earlier.call_print in failing and not earlier.error_print)
    same = [earlier for earlier in calls if earlier.error_print == step.error_print]
    retried = len(failing) > 1 or any(earlier.is_progress_for(step) for earlier in calls[calls.index(same[0]) :])
    may_be_polling = step.waits or not retried
    if messages(same) < (PATIENT_WARN if may_be_polling else SAME_ERRORS):
        return None
    summary = f'The same failure has come back {len(same)} times, last from {step.describe()}: "{step.key_line}"'
    return loop_warning("same-error", summary, ADVICE["error"], same[0])


def word_vector(text: str) -> int:
    """Hash a text's words into a vector of 4,093 bits."""
    vector = 0
    for word in words_of(text):
        vector |= 1 << int.from_bytes(encode(word), "little") % 4093
    return vector


def hashed_likeness(first: str, second: str) -> float:
    """Return the cosine of two texts' hashed word vectors."""
    a = word_vector(first)
    b = word_vector(second)
    if a == b:
        return 1.0
    if not a or not b:
        return 0.0
    shared, in_a, in_b = (bin(vector).count("1") for vector in (a & b, a, b))
    return float(shared / (in_a * in_b) ** 0.5)


def action_text(step: Step) -> str:
    """Return a call as text to compare. How long it sleeps makes no difference to what it does."""
    words = " ".join(value if isinstance(value, str) else dumps(value) for value in step.input.values()).split()
    return " ".join(word for before, word in zip(["", *words], words) if before != "sleep")


def similar_span(config: Config, steps: list[Step]) -> list[Step]:
    """Return the recent calls of the last step's tool, if there are enough of them and no new work lies between."""
    last = steps[-1]
    count = config.similarity_steps
    if last.waits or last.is_acknowledgement():
        count = max(count, PATIENT_WARN)

    def is_work(step: Step) -> bool:
        worked = step.may_have_changed_something() and step.tool != last.tool and step.role in ("edit", "shell")
        return worked or step.status == "running"

    calls = calls_since(steps, lambda step: step.mark in ("prompt", "answer", "compact"))
    recent = calls_since(calls, is_work)[-max(config.loop_window, count + 1) :]
    span = [step for step in recent if step.tool == last.tool]
    if len({step.call_print for step in span[-count:]}) == 1:
        # Equal calls are for `repeat`, or are checks of the work between. Only a file read to no purpose is left.
        between = recent[recent.index(span[-count:][0]) :]
        if last.role != "file-read" or not any(step.is_progress_for(last) for step in between):
            return []
        count += 1
    return span[-count:] if len(calls) >= SHORT_RUN and messages(span[-count:]) == count else []


def guard_similar(config: Config, steps: list[Step], likeness: Callable[[str, str], float]) -> Finding | None:
    """The `similar` rule: calls of one tool are each near-equal to the one before, in action and in result."""
    last = steps[-1]
    if config.similarity == "off" or last.was_invited or (last.effect == "edit" and last.status == "ok"):
        return None
    span = similar_span(config, steps)
    if len({(step.status, step.path) for step in span}) != 1:
        return None
    if last.status == "ok" and len({step.result_print for step in span}) > 1:
        return None  # Changing output is never a loop.
    for earlier, later in zip(span, span[1:]):
        if likeness(action_text(earlier), action_text(later)) < config.similarity_threshold:
            return None
        if likeness(earlier.excerpt, later.excerpt) < config.similarity_threshold:
            return None
    summary = f"{len(span)} recent calls were nearly the same, and so were their results. The last: {last.describe()}."
    return loop_warning("similar", summary, ADVICE["noop" if last.effect == "noop" else "waits"], span[0])


# ---- The loop guard: thrash

THRASH_COMPACTIONS = 3
THRASH_FILES = 3


class Thrash(Record):
    """For the files read in the last context and in this one: how many contexts in a row have read each."""

    def __init__(self) -> None:
        self.before: dict[str, int] = {}
        self.now: dict[str, int] = {}

    def compacted(self) -> None:
        """Begin a new context."""
        if self.now:
            self.before = self.now
            self.now = {}


def guard_thrash(memory: Thrash, step: Step) -> Finding | None:
    """The `thrash` rule: the agent reads the same files after each compaction, and edits nothing."""
    if step.path in memory.now or step.waits:
        return None
    newest(memory.now, step.path, memory.before.get(step.path, 0) + 1, 40)
    again = [path for path, contexts in memory.now.items() if contexts == THRASH_COMPACTIONS + 1]
    if step.path not in again or len(again) != min(THRASH_FILES, (len(memory.before) + 1) // 2):
        return None
    names = one_line(", ".join(path.replace("\\", "/").rpartition("/")[2] for path in again), 120)
    summary = f"The agent has read the same files after each of {THRASH_COMPACTIONS} compactions and edited nothing"
    finding = loop_warning(
        "thrash", f"{summary}: {names}.", "The task may not fit its context; try splitting it.", step
    )
    finding.is_for_person = True
    finding.files = list(memory.before)
    return finding


# ---- The redundant-read guard

CLOSER_LOOK_CHARS = 3000  # Looking again at a small part of a file is ordinary work, and a retry costs a request.
FETCH_CACHE = 15 * MINUTE
REMEMBERED = 100  # Files, and outputs, for each agent.
SAME_OUTPUT = (
    "overloop: this call ran, and its output is identical to the one you got from it earlier, "
    "so it is not shown again. If you no longer have it, repeat the call for the full text."
)
ASK_AGAIN = "If you no longer have it, repeat this call and it will go through."


class KnownFile(Record):
    """The lines of one version of a file that an agent has been shown."""

    def __init__(self, stamp: str) -> None:
        self.stamp = stamp
        self.ranges: list[tuple[int, int]] = []

    def covers(self, first: int, last: int) -> bool:
        """Tell whether every line from the first to the last was shown."""
        unseen = first
        for start, end in sorted(self.ranges):
            if start <= unseen:
                unseen = max(unseen, end + 1)
        return unseen > last


class KnownOutput(Record):
    """The last output that an agent got from one call."""

    result_print = ""
    shown_chars = 0  # What the host would have shown, and
    delivered_chars = 0  # what the agent was given.
    time = 0.0


class Shown(Record):
    """The files and outputs that an agent has in its context, as far as a hook can tell."""

    nested = ("files", "outputs")

    def __init__(self) -> None:
        self.files: dict[str, KnownFile] = {}
        self.outputs: dict[str, KnownOutput] = {}

    def remember_lines(self, call: Call, step: Step, result: Result, world: World) -> None:
        """Remember the lines of a file read, provided that the file held still while it ran."""
        known = self.files.pop(digest(call.path), None)
        if not step.lines or not result.lines_delivered or world.look(call).stamp != step.file_stamp:
            return
        if not known or known.stamp != step.file_stamp:
            known = KnownFile(step.file_stamp)
        first, last = step.lines
        known.ranges = [*known.ranges[-7:], (first, min(last, first + result.lines_delivered - 1))]
        newest(self.files, digest(call.path), known, REMEMBERED)

    def remember_output(self, step: Step, result: Result) -> None:
        """Remember the output of any other call."""
        known = self.outputs.get(step.call_print) or KnownOutput()
        if not known.result_print or step.time - known.time >= FETCH_CACHE:  # A hit does not renew the host's cache.
            known.time = step.time
        known.result_print = step.result_print
        known.shown_chars = step.shown_chars
        if not step.invites_retry:
            known.delivered_chars = len(result.text)
        newest(self.outputs, step.call_print, known, REMEMBERED)

    def forget(self, call: Call, step: Step) -> None:
        """Forget what a call that failed has put in doubt."""
        self.outputs.pop(step.call_print, None)
        if step.effect == "edit":
            self.files.pop(digest(call.path), None)


def dedupes(config: Config, call: Call) -> bool:
    """Tell whether the redundant-read guard covers a call."""
    return config.dedup_enabled and listed(call.tool, config.dedup_tools)


def wanted_lines(call: Call, total: int) -> tuple[int, int] | None:
    """Return the first and last line that a call would read of a file with so many."""
    if not call.lines:
        return None
    first, count = call.lines
    last = total if count is None else min(first + count - 1, total)
    return (first, last) if first <= last else None


def redundant(rule: str, summary: str, chars: int) -> Finding | None:
    """Return a block of a call whose result the agent has, unless the block would be the longer of the two."""
    finding = Finding("dedup", rule, "deny", summary)
    finding.advice = ASK_AGAIN
    finding.avoided_chars = chars
    return finding if len(finding.message()) < chars else None


def guard_read(call: Call, step: Step, view: FileView, shown: Shown) -> Finding | None:
    """The `read` rule: this agent was given these lines, and the file is the same right now."""
    known = shown.files.get(digest(call.path))
    if not view.lines or not known or known.stamp != view.stamp or call.waits:
        return None
    first, last = view.lines
    is_closer_look = view.lines not in known.ranges and view.chars < CLOSER_LOOK_CHARS
    if is_closer_look or not known.covers(first, last):
        return None
    summary = f"You already have lines {first}-{last} of {step.label}, and the file has not changed."
    return redundant("read", summary, view.chars)


def guard_fetch(step: Step, shown: Shown) -> Finding | None:
    """The `fetch` rule: the host would answer this fetch from its own cache."""
    known = shown.outputs.get(step.call_print)
    if not known or step.time - known.time >= FETCH_CACHE:
        return None
    summary = f"You fetched {step.label} with this prompt in the last 15 minutes, and the page is cached."
    return redundant("fetch", summary, known.shown_chars)


def invitation(steps: list[Step], step: Step) -> Step | None:
    """Return the step after which overloop or the host asked for this call to be made again."""
    candidates = [next((earlier for earlier in reversed(steps) if earlier.call_print == step.call_print), None)]
    if step.role == "file-read":
        candidates.append(next((earlier for earlier in reversed(steps) if earlier.path == step.path), None))
    for last in filter(None, candidates):
        if last.invites_retry or (step.role == "file-read" and last.effect == "edit" and last.error_print):
            return last
    return None


# ---- Previews

CONTINUATIONS = bytes(range(0x80, 0xC0))  # In UTF-8, the bytes of a character after its first.
PREVIEW_CHARS = 4000
ERROR_LINE_BYTES, LINES_PER_MARK, HITS_PER_MARK = 200, 12, 20000
GOOD_NEWS = (b"passed\n", b"passed [", b" ok\n", b" 0 error", b" 0 fail", b" no error")


def reports_error(line: bytes, at: int, mark: str) -> bool:
    """Tell whether a mark stands in a line as a word, as in "KeyError" but not "-Werror" or "errors.c"."""
    before, after = line[at - 1 : at] if at else b"", line[at + len(mark) :][:1]
    joined = before in (b"_", b"/") or (before.isalpha() and line[at : at + 1].islower()) or after in (b"_", b"/")
    if mark.endswith(":"):
        return not joined
    return not joined and not after.isalpha() and not any(news in b" " + line.lower() + b"\n" for news in GOOD_NEWS)


def find_errors(chunk: bytes, offset: int, line: int, found: dict[str, Json]) -> None:
    """Add a chunk's error lines to `found`: for each mark the first few of different shape, at a bounded cost."""
    lowered = chunk.lower()
    for mark, seen in found.items():
        end, last_hit, number = 0, 0, line
        while len(seen["lines"]) < LINES_PER_MARK and seen["hits"] < HITS_PER_MARK:
            if (hit := lowered.find(mark.encode(), end)) < 0:
                break
            low = max(hit - ERROR_LINE_BYTES, 0)
            start = chunk.rfind(b"\n", low, hit) + 1 or (low and hit - ERROR_LINE_BYTES // 2)
            text = chunk[start : hit + ERROR_LINE_BYTES].partition(b"\n")[0]
            end, number, last_hit = start + len(text), number + chunk.count(b"\n", last_hit, hit), hit
            whole = chunk[start - 1 : start] in (b"", b"\n") and chunk[end : end + 1] in (b"", b"\n")
            seen["hits"] += 1
            if reports_error(text, hit - start, mark):
                seen["lines"].setdefault(text.translate(None, b"0123456789"), (number, offset + hit, text, whole))


def survey_of(result: Result, world: World) -> Survey:
    """Go through an output of any size once, and return its fingerprint, its measures, its ends and its errors."""
    if result.survey:
        return result.survey
    survey = Survey()
    hasher = blake2b(digest_size=8)
    found: dict[str, Json] = {mark: {"hits": 0, "lines": {}} for mark in ERROR_MARKS}
    for chunk in world.chunks(result):
        hasher.update(chunk)
        find_errors(chunk, survey.size, survey.lines + 1, found)
        survey.head = (survey.head + chunk[:PREVIEW_CHARS])[:PREVIEW_CHARS]
        survey.tail = (survey.tail + chunk[-PREVIEW_CHARS:])[-PREVIEW_CHARS:]
        survey.size += len(chunk)
        survey.lines += chunk.count(b"\n")
        survey.chars += len(chunk if chunk.isascii() else chunk.translate(None, CONTINUATIONS))
    if not survey.tail.endswith(b"\n"):
        survey.lines += 1
    # Telling marks come first, but a flood of one mark does not crowd out the first line with another.
    ranked = [
        (rank + place, line)
        for rank, seen in enumerate(found.values())
        for place, line in enumerate(seen["lines"].values())
    ]
    survey.errors = [line for _, line in sorted(ranked)]
    survey.fingerprint = hasher.hexdigest()
    result.survey = survey
    return survey


def decode_piece(piece: bytes) -> str:
    """Decode part of an output, leaving out a character that is cut in two at either end."""
    from codecs import utf_8_decode

    return utf_8_decode(piece.lstrip(CONTINUATIONS), "replace", False)[0]


def middle_errors(survey: Survey, start: int, end: int, room: int) -> list[str]:
    """Return the most telling error lines between two offsets that fit the room, numbered and in order."""
    chosen: dict[int, str] = {}
    for number, at, text, whole in survey.errors:
        line = f"[line {number}{'' if whole else ', in part'}] {decode_piece(text)}"
        if start <= at < end and number not in chosen and len(line) < room:
            chosen[number] = line
            room -= len(line) + 1
    return [chosen[number] for number in sorted(chosen)]


def preview(survey: Survey, path: str, hint: str, room: int) -> str:
    """Return a verbatim head, error lines and tail in `room` characters, with each cut marked."""
    title = (
        f"overloop: output trimmed. All {survey.chars:,} characters ({survey.lines:,} lines) are in {path} ({hint})."
    )
    room = max(room - len(title) - 120, 120)  # The marks at the cuts take up to 120.
    head = survey.head[: room // 4]
    head = head[: head.rfind(b"\n") + 1] or head
    errors = middle_errors(survey, len(head), survey.size - room * 2 // 5, room // 3)
    tail = survey.tail[-(room * 2 // 5) :]
    whole_tail = tail.rstrip().partition(b"\n")[2]
    tail = tail.partition(b"\n")[2] if whole_tail else tail
    resume = survey.lines - tail.count(b"\n", 0, len(tail) - 1)
    cut = "cut" if head.endswith(b"\n") else "cut in mid-line"
    return "\n".join(
        [
            title,
            decode_piece(head).removesuffix("\n"),
            f"[… {cut}; error lines follow …]" if errors else f"[… {cut} …]",
            *errors,
            f"[… resumes {'at' if whole_tail else 'in the middle of'} line {resume} …]",
            decode_piece(tail),
        ]
    )


# ---- Output rules


class Output:
    """A call's output, with all that an output rule may consult."""

    def __init__(self, call: Call, step: Step, result: Result, shown: Shown, host: Host, world: World) -> None:
        self.call = call
        self.step = step
        self.result = result
        self.shown = shown
        self.host = host
        self.world = world


def note_same_output(config: Config, output: Output) -> Replacement | None:
    """The `result` rule: this is, byte for byte, the output that the agent has from the same call."""
    if not dedupes(config, output.call) or output.call.role in ("file-read", "fetch") or output.step.was_invited:
        return None
    known = output.shown.outputs.get(output.step.call_print)
    if not known or known.result_print != output.step.result_print:
        return None
    return Replacement("dedup", "result", SAME_OUTPUT)


def was_asked_for(call: Call, world: World) -> bool:
    """Tell whether a call asks for particular content, so that trimming it would only buy a second call."""
    if world.looks_into_spill(call) or call.names_a_range:
        return True
    commands = split_shell(call.command[:SHELL_CHARS].partition("<<")[0]) if call.role == "shell" else []
    viewing = False  # Whether what flows down the pipe so far is content that a viewer was told to show.
    for words, after in zip(commands, [*commands[1:], [";"]]):
        viewing = program(words) in VIEWERS and (len(words) > 2 or (viewing and words[0] == "|"))
        if viewing and after[0] not in "|>":
            return True
    return False


def is_oversized(config: Config, output: Output) -> bool:
    """Tell whether an output is to be trimmed."""
    result = output.result
    if not config.truncate_enabled or not listed(output.call.tool, config.truncate_tools):
        return False
    if max(len(result.text), result.saved_size) <= config.truncate_max_chars:
        return False
    return result.host_cuts_it or not was_asked_for(output.call, output.world)


def trim_oversized(config: Config, output: Output) -> Replacement | None:
    """The `size` rule: a preview stands in for an output that is saved whole."""
    if not is_oversized(config, output):
        return None
    result = output.result
    survey = survey_of(result, output.world)
    path = output.world.spill_path(output.call, survey)
    room = min(result.preview_room if result.host_cuts_it else PREVIEW_CHARS, config.truncate_max_chars)
    if output.call.role == "file-read":
        head = result.text[: room * 3 // 4].rpartition("\n")[0] or result.text  # A read cannot resume in mid-line.
        last = result.first_line + head.count("\n")
        replacement = Replacement("trim", "size", head)
        notice = output.host.partial_view_notice
        replacement.notice = notice.format(first=result.first_line, last=last, next=last + 1, path=path)
    else:
        replacement = Replacement("trim", "size", preview(survey, path, output.host.spill_hint, room))
    replacement.spill_path = path
    return replacement


# The first rule whose replacement is shorter than the output wins.
OUTPUT_RULES = (note_same_output, trim_oversized)

# ---- Budgets

BUDGET_WARNING_SHARE = 0.8


def guard_budget(config: Config, meter: Meter) -> Finding | None:
    """Halt a run that has spent a budget, and warn it once beforehand. The meter includes the call at hand."""
    if 0 < config.budget_calls < meter.calls:
        return budget_spent("calls", config.budget_calls)
    if 0 < config.budget_tokens <= meter.tokens:
        return budget_spent("tokens", config.budget_tokens)
    budgets = (("calls", meter.calls, config.budget_calls), ("tokens", meter.tokens, config.budget_tokens))
    for unit, spent, limit in budgets:
        if limit and spent / limit >= BUDGET_WARNING_SHARE and unit not in meter.warned_of:
            meter.warned_of.append(unit)
            finding = Finding("budget", unit, "warn", f"This run has used {spent:,} of its {limit:,} {unit}.")
            finding.advice = "Finish what matters most and report where you stand."
            return finding
    return None


def budget_spent(unit: str, limit: int) -> Finding:
    """Return the halt of a run that has spent a budget."""
    finding = Finding("budget", unit, "halt", f"This run has spent its budget of {limit:,} {unit} (budget_{unit}).")
    finding.advice = "A new prompt starts a new run."
    return finding


# ---- Runs and histories

HISTORY_STEPS = 40
WARNING_GAP = 5  # Calls until a second warning about one loop. Each later gap is twice as long.


class Episode(Record):
    """One loop: all the findings that share evidence."""

    severity = 0
    last_call = 0
    quiet_until = 0
    gap = WARNING_GAP

    def __init__(self, name: str) -> None:
        self.name = name


class Run(Record):
    """What all agents of a session share, for the work that follows one prompt."""

    nested = ("meter",)
    prompt_print = ""
    turn_id = ""
    changes = 0  # It grows when any agent may have changed something.
    contexts = 0  # It grows when any agent's context may have lost something.
    has_looped = False
    halt_reason = ""

    def __init__(self, number: int = 0) -> None:
        self.number = number
        self.meter = Meter()
        self.untold_halts: list[tuple[str, str]] = []  # A subagent's id, and why it was stopped.


class History(Record):
    """What is known of one agent: its recent steps, and each guard's memory."""

    nested = ("steps", "shown", "thrash", "episode", "answers")
    run_number = -1
    changes = 0  # The run's counts, as this agent last saw them.
    contexts = 0
    calls = 0
    messages = 0
    episode: Episode | None = None

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.shown = Shown()
        self.thrash = Thrash()
        self.answers: dict[str, Decision] = {}  # For the latest message, in case the hook is registered twice.

    def before(self, step: Step) -> list[Step]:
        """Return the steps before one of them."""
        return self.steps[: self.steps.index(step)]

    def add_mark(self, mark: Mark, now: float) -> None:
        """Note something that happened outside the agent's own calls."""
        if self.steps and self.steps[-1].mark != mark:
            step = Step()
            step.mark = mark
            step.time = round(now, 2)
            self.steps.append(step)


# ---- The policy: findings in, a decision out

IGNORED_BLOCKS = 3


def chars_saved(finding: Finding) -> int:
    """Return what a finding kept out of the model's context, less its own words."""
    if finding.action == "replace":
        return finding.avoided_chars
    if finding.action == "ask" or finding.is_for_person:
        return 0
    avoided = finding.avoided_chars if finding.stops() else 0
    return avoided - len(finding.message())


def counts_of(finding: Finding) -> dict[Count, int]:
    """Return what a finding adds to the ledger."""
    counts: dict[Count, int] = {"chars_saved": chars_saved(finding)}
    if finding.action == "warn":
        if finding.guard == "loop":
            counts["loop_warnings"] = 1
    elif finding.guard == "loop" and finding.rule != "same-error":  # That rule halts after calls that never ran.
        counts["loops_blocked"] = 1
    elif finding.guard == "dedup":
        counts["reads_blocked"] = 1
    elif finding.guard == "trim":
        counts["outputs_trimmed"] = 1
    return counts


class Policy:
    """Passes findings through the mode, the ladder and the rate limit, and into a decision."""

    def __init__(self, config: Config, host: Host, run: Run, history: History, decision: Decision) -> None:
        self.config = config
        self.host = host
        self.run = run
        self.history = history
        self.decision = decision

    def decide(self, finding: Finding | None, step: Step) -> None:
        """Settle what is done about a finding."""
        if not finding:
            return
        finding.step_id = step.id
        if finding.guard == "loop":
            self.decide_loop(finding, step)
        elif finding.guard == "budget" and finding.action == "halt":
            self.decide_spent_budget(finding, step)
        else:
            self.soften(finding)
            self.announce(finding)

    def soften(self, finding: Finding) -> None:
        """Make a block or a halt what the mode and the host allow."""
        if self.config.mode == "warn" and finding.stops():
            finding.action = "warn"
        elif self.config.mode == "ask" and finding.action == "deny" and self.host.can_ask:
            finding.action = "ask"

    def announce(self, finding: Finding) -> None:
        """Put a finding in the answer and in the ledger."""
        self.decision.findings.append(finding)
        self.decision.count(finding.guard, counts_of(finding))

    def open_incident(self, name: str, finding: Finding, is_new: bool) -> None:
        """Have a finding's evidence saved. A halt counts here, once, however many calls it stops."""
        self.decision.incidents = [*self.decision.incidents, Incident(name, finding, is_new)]
        if finding.action == "halt":
            self.decision.count(finding.guard, {"halts": 1})

    def decide_spent_budget(self, finding: Finding, step: Step) -> None:
        """Stop every further call of the run, and record it once."""
        self.soften(finding)
        meter = self.run.meter
        if finding.rule not in meter.spent_on:
            meter.spent_on.append(finding.rule)
            self.announce(finding)
            self.open_incident(digest(f"{step.id}{step.time} budget"), finding, is_new=True)
        elif finding.stops():
            self.decision.findings.append(finding)
            self.decision.is_repeat = True

    def climb_ladder(self, finding: Finding, step: Step) -> None:
        """Make a block a halt, in `halt` mode or when the agent has ignored the blocks before it."""
        if self.config.mode == "halt":
            finding.action = "halt"
        elif (ignored := ignored_blocks(self.history.before(step), step)) >= IGNORED_BLOCKS:
            finding.action = "halt"
            finding.summary += f" {ignored} blocks were ignored."

    def episode_of(self, finding: Finding, step: Step) -> Episode:
        """Return the episode whose evidence a finding shares, or a new one."""
        episode = self.history.episode
        if not episode or finding.first_call > episode.last_call:
            episode = self.history.episode = Episode(digest(f"{step.id}{step.time}"))
        episode.last_call = step.number
        return episode

    def decide_loop(self, finding: Finding, step: Step) -> None:
        """Give a loop's finding, unless it is only one more warning too soon."""
        if finding.action == "deny":
            self.climb_ladder(finding, step)
        self.soften(finding)
        episode = self.episode_of(finding, step)
        if SEVERITY[finding.action] > episode.severity:
            self.open_incident(episode.name, finding, is_new=not episode.severity)
            episode.severity = SEVERITY[finding.action]
        elif finding.action == "warn" and step.number < episode.quiet_until:
            return
        episode.quiet_until = step.number + episode.gap
        if finding.action == "warn":
            episode.gap *= 2
        if not self.run.has_looped:
            self.run.has_looped = True
            self.decision.count("loop", {"runs_looped": 1})
        self.announce(finding)


# ---- The engine: events in, a decision out


class Engine:
    """Takes the events of one payload through the guards, and keeps the run and the agent's history up to date."""

    def __init__(self, config: Config, host: Host, world: World, origin: Origin, run: Run, history: History) -> None:
        self.config = config
        self.host = host
        self.world = world
        self.origin = origin
        self.run = run
        self.history = history
        self.decision = Decision()
        self.policy = Policy(config, host, run, history, self.decision)

    def judge(self, events: list[Event]) -> Decision:
        """Return what follows from some events."""
        self.catch_up()
        for event in events:
            if isinstance(event, CallStarting):
                self.call_starting(event.call)
            elif isinstance(event, CallFinished):
                self.call_finished(event.call, event.result)
            elif isinstance(event, MessageDelivered):
                self.message_delivered(event.calls)
            elif isinstance(event, Prompt):
                self.prompted(event.text)
            elif isinstance(event, Notification):
                self.notified()
            elif isinstance(event, Compacted):
                self.compacted()
            elif isinstance(event, SessionStarted):
                self.session_started(event)
            elif isinstance(event, SessionEnded):
                self.session_ended()
        return self.decision

    def catch_up(self) -> None:
        """Bring into this agent's history what has happened in the session since its last event."""
        history = self.history
        if history.run_number != self.run.number:
            history.run_number = self.run.number
            history.changes = self.run.changes
            history.shown = Shown()
            history.episode = None
            self.mark("prompt")
        if history.changes != self.run.changes:
            history.changes = self.run.changes
            self.mark("change")
        if history.contexts != self.run.contexts:
            history.contexts = self.run.contexts
            history.shown = Shown()

    def mark(self, mark: Mark) -> None:
        """Note something that happened outside the agent's own calls."""
        self.history.add_mark(mark, self.world.now)

    def tell_others(self) -> None:
        """Put a "change" mark in every other agent's history, at its next event."""
        self.run.changes += 1
        self.history.changes = self.run.changes

    def tell_others_of(self, step: Step) -> None:
        """Tell the other agents of a possible change, both as it starts and as it ends. A mere repeat is none."""
        if step.may_have_changed_something() and (step.effect == "edit" or step.streak < 2):
            self.tell_others()

    def watches(self, step: Step) -> bool:
        """Tell whether the loop guard covers a call."""
        return step.role != "question" and not listed(step.tool, self.config.loop_exclude_tools)

    def add_step(self, call: Call) -> Step:
        """Add a call to the history."""
        self.history.calls += 1
        step = step_of(call)
        step.id = digest(call.id or f"{self.world.now} {self.history.calls}")
        step.number = self.history.calls
        step.message = self.history.messages
        step.time = round(self.world.now, 2)
        self.history.steps.append(step)
        return step

    def known_step(self, call: Call, awaits: Callable[[Step], bool]) -> Step | None:
        """Return a call's step. With no id, that is the oldest equal call which still awaits this event."""
        if call.id:
            known = digest(call.id)
            return next((step for step in reversed(self.history.steps) if step.id == known), None)
        fingerprint = call.fingerprint()
        return next((step for step in self.history.steps if step.call_print == fingerprint and awaits(step)), None)

    def drop_old_steps(self, message_size: int) -> None:
        """Keep the history bounded."""
        needed = max(self.config.loop_window, self.config.loop_threshold) + 10
        del self.history.steps[: -max(HISTORY_STEPS, needed, message_size)]

    def keep_answer(self, key: str) -> None:
        """Remember this event's answer, if it had one."""
        if self.decision.findings or self.decision.for_model or self.decision.for_person:
            newest(self.history.answers, key, self.decision.answer(), HISTORY_STEPS)

    def answer_again(self, key: str) -> None:
        """Give an event that has come twice the same answer, and count nothing."""
        self.decision = self.history.answers.get(key, Decision()).answer()
        self.decision.is_repeat = True

    # Before a call

    def call_starting(self, call: Call) -> None:
        """Block a spent budget, a loop or a redundant read."""
        step = self.known_step(call, lambda step: False) or self.add_step(call)
        if step.has_started:
            self.answer_again(f"start {step.id}")
            return
        step.has_started = True
        self.spend(step, calls=1)
        if not self.decision.stop():
            self.check_call(call, step)
        if stop := self.decision.stop():
            self.stop_call(step, stop)
        if step.status != "blocked":
            self.tell_others_of(step)
        self.keep_answer(f"start {step.id}")
        self.drop_old_steps(1)

    def spend(self, step: Step, calls: int) -> None:
        """Apply the budgets."""
        self.run.meter.calls += calls
        if self.config.budget_tokens:
            self.world.count_tokens(self.run.meter)
        self.policy.decide(guard_budget(self.config, self.run.meter), step)

    def check_call(self, call: Call, step: Step) -> None:
        """Apply the loop guard and the redundant-read guard to a call that has yet to run."""
        steps = self.history.before(step)
        view = self.look(call, step, steps) if call.role == "file-read" else None
        trusts_unreported = self.host.reports_messages and (step.role == "shell" or step.effect == "read")
        repetition = find_repetition(self.config, steps, step, trusts_unreported)
        step.streak = repetition.streak
        step.since = repetition.since
        if invited := invitation(steps, step):
            self.let_through(step, invited, steps)
        elif self.watches(step) and (finding := guard_loop(self.config, step, repetition)):
            self.policy.decide(finding, step)
        elif not self.host.can_dedupe or not dedupes(self.config, call):
            return
        elif view:
            self.policy.decide(guard_read(call, step, view, self.history.shown), step)
        elif call.role == "fetch":
            self.policy.decide(guard_fetch(step, self.history.shown), step)

    def look(self, call: Call, step: Step, steps: list[Step]) -> FileView:
        """Look at the file that a call will read, and note whether it has changed unseen."""
        view = self.world.look(call)
        step.file_stamp = view.stamp
        step.lines = view.lines
        last = next((earlier for earlier in reversed(steps) if earlier.path == step.path), step)
        step.found_file_changed = last.file_stamp not in ("", view.stamp) and not step.waits
        return view

    def let_through(self, step: Step, invited: Step, steps: list[Step]) -> None:
        """Pass a call that was asked for again, and take back the saving if it was for nothing."""
        step.was_invited = True
        was_needless = invited.stopped_by or invited in calls_since(steps, Step.may_have_changed_something)
        if invited.refund_chars and was_needless:
            self.decision.count("dedup", {"chars_saved": -invited.refund_chars})
        invited.refund_chars = 0

    def stop_call(self, step: Step, stop: Finding) -> None:
        """Note that a call was blocked, or put to the person."""
        step.stopped_by = stop.guard
        step.invites_retry = stop.guard == "dedup"
        if stop.action == "ask":
            return
        step.status = "blocked"
        if stop.guard == "dedup":
            step.refund_chars = stop.avoided_chars
        if not self.host.reports_messages:
            self.history.messages += 1  # No other event will come for this call.
        self.note_halt()

    def note_halt(self) -> None:
        """Keep the reason for a halt, which a host may tell neither a subagent's parent nor a script."""
        stop = self.decision.stop()
        if not stop or stop.action != "halt":
            return
        self.run.halt_reason = stop.message()
        if agent := self.origin.agent:
            reason = f"overloop: subagent {one_line(agent, 40)} was stopped before it finished. {stop.summary}"
            self.run.halt_reason = reason
            self.run.untold_halts = [*self.run.untold_halts[-9:], (agent[:200], reason)]

    # After a call

    def call_finished(self, call: Call, result: Result) -> None:
        """Record a result, and replace an output that the agent already has or that is too large."""
        step = self.known_step(call, lambda step: step.status == "running") or self.add_step(call)
        if result.saved_path:
            survey_of(result, self.world)
        self.settle(step, result)
        if step.status == "ok" and result.can_be_replaced and self.host.can_replace:
            self.replace_output(call, step, result)
        if step.has_finished:
            self.decision.tallies = ()
            self.decision.is_repeat = True
        step.has_finished = True
        self.drop_old_steps(1)

    def settle(self, step: Step, result: Result) -> None:
        """Record a call's result from the first event that has it, which is before any replacement."""
        if step.status != "running":
            return
        record_result(step, result)
        if step.never_ran():
            if step.stopped_by:
                step.status = "blocked"
            elif result.status == "declined":
                self.mark("answer")
            return
        if result.can_be_replaced:
            step.shown_chars = result.shown_chars
        equals = [other for other in self.history.steps if other.call_print == step.call_print and other is not step]
        step.is_fresh = all(other.result_print != step.result_print for other in equals)
        if step.stopped_by or step.role == "question":  # A call that was put to the person, and ran, was approved.
            step.stopped_by = None
            self.mark("answer")
        if step.effect == "edit" and result.status == "ok":
            self.history.thrash = Thrash()
        self.tell_others_of(step)

    def replace_output(self, call: Call, step: Step, result: Result) -> None:
        """Apply the output rules. Nothing is cut until the whole output is on disk."""
        output = Output(call, step, result, self.history.shown, self.host, self.world)
        offers = (rule(self.config, output) for rule in OUTPUT_RULES)
        replacement = next((offer for offer in offers if offer and offer.chars() < result.shown_chars), None)
        if not replacement:
            return
        if replacement.spill_path:
            self.world.save_spill(replacement.spill_path, call, result)
        if replacement.guard == "dedup":
            step.invites_retry = True
            step.refund_chars = self.history.shown.outputs[step.call_print].delivered_chars
        finding = Finding(replacement.guard, replacement.rule, "replace", step.describe())
        finding.avoided_chars = result.shown_chars - replacement.chars()
        self.decision.replacement = replacement
        self.policy.decide(finding, step)

    # After a message

    def message_delivered(self, calls: list[tuple[Call, Result]]) -> None:
        """Record what the model was shown, then warn or halt."""
        if not calls:
            return
        steps = [self.delivered_step(call, result) for call, result in calls]
        if steps[0].was_delivered:
            self.answer_again(f"message {steps[0].id}")
            return
        for step, (call, result) in zip(steps, calls):
            step.was_delivered = True
            self.settle(step, result)
            self.deliver(call, step, result)
        self.history.messages += 1
        self.review(steps)
        if any(step.status == "rejected" for step in steps):  # These had no event before they were turned down.
            self.spend(steps[-1], calls=0)
        self.note_halt()
        if self.run.untold_halts:
            self.relay_halts("\n".join(result.text for _, result in calls))
        self.history.answers = {}
        self.keep_answer(f"message {steps[0].id}")
        self.drop_old_steps(len(calls))

    def delivered_step(self, call: Call, result: Result) -> Step:
        """Return the step of a call in a delivered message."""
        if step := self.known_step(call, lambda step: not step.was_delivered and step.status != "blocked"):
            return step
        if result.status == "rejected":  # Any other call has been counted at its start, and since forgotten.
            self.run.meter.calls += 1
        return self.add_step(call)

    def deliver(self, call: Call, step: Step, result: Result) -> None:
        """Remember what has now reached the model, and charge what it reads back from a spill."""
        if step.never_ran():
            return
        step.shown_chars = max(step.shown_chars, result.shown_chars)
        if self.world.looks_into_spill(call):
            self.decision.count("trim", {"chars_saved": -result.shown_chars})
        if step.status != "ok":
            self.history.shown.forget(call, step)
        elif call.role == "file-read":
            self.history.shown.remember_lines(call, step, result, self.world)
            if self.watches(step):
                self.policy.decide(guard_thrash(self.history.thrash, step), step)
        elif self.host.can_dedupe and dedupes(self.config, call):
            self.history.shown.remember_output(step, result)

    def review(self, steps: list[Step]) -> None:
        """Apply the rules that need results, and give at most one finding for a message."""
        for step in reversed(steps):
            if step.never_ran() or not self.watches(step):
                continue
            so_far = [*self.history.before(step), step]
            if finding := guard_same_error(so_far) or guard_similar(self.config, so_far, self.world.likeness):
                self.policy.decide(finding, step)
                return

    def relay_halts(self, results: str = "") -> None:
        """Tell the main agent, or the agent whose results name the subagent, why a subagent was stopped."""
        me = self.origin.agent
        due = [halt for halt in self.run.untold_halts if not me or (halt[0] != me and halt[0] in results)]
        self.run.untold_halts = [halt for halt in self.run.untold_halts if halt not in due]
        for reason in dict.fromkeys(reason for _, reason in due):
            self.decision.for_model.append(reason)
            self.decision.for_person.append(reason)
            self.decision.count("loop", {"chars_saved": -len(reason)})

    # Between calls

    def prompted(self, text: str) -> None:
        """Start a run."""
        prompt_print = digest(self.origin.turn_id + text)
        if self.run.prompt_print == prompt_print and not self.run.meter.calls:
            return  # The same event again.
        self.relay_halts()
        self.start_run(self.run.meter.counts_from)
        self.run.prompt_print = prompt_print
        self.run.turn_id = self.origin.turn_id
        self.decision.count("run", {"runs": 1})

    def notified(self) -> None:
        """Note progress that does not start a run."""
        self.mark("notification")
        self.tell_others()
        if self.origin.turn_id != self.run.turn_id:  # A new turn, so there may have been a rewind, which fires nothing.
            self.run.turn_id = self.origin.turn_id
            self.run.contexts += 1
        self.relay_halts()

    def start_run(self, counts_from: str) -> None:
        """Begin a new run. Each agent's history learns of it at its next event."""
        self.run.__dict__ = vars(Run(self.run.number + 1))
        self.run.meter.counts_from = counts_from
        if self.config.budget_tokens:
            self.world.count_tokens(self.run.meter)

    def compacted(self) -> None:
        """Forget what has left the context."""
        self.mark("compact")
        self.history.shown = Shown()
        self.history.thrash.compacted()

    def session_started(self, event: SessionStarted) -> None:
        """Begin afresh."""
        self.start_run(self.world.timestamp() if event.copies_history else self.run.meter.counts_from)

    def session_ended(self) -> None:
        """Give the reason once more if the last run was halted."""
        self.decision.parting_words = self.run.halt_reason
        self.run.halt_reason = ""


# ==== Part 2: Speaks

# ---- Claude Code: its tools


class Tool:
    """What overloop knows of one of Claude Code's tools."""

    def __init__(self, role: Role, effect: Effect, output: str = "", limit: int = 50000, caption: bool = False) -> None:
        self.role = role
        self.effect = effect
        self.output_key = output  # Where its structured output has the text that can be replaced.
        self.limit = limit  # Above this many characters Claude Code saves an output and shows only its start.
        self.has_caption = caption  # Its `description` makes no difference to what it does.


TOOLS = {
    "Bash": Tool("shell", "act", output="stdout", limit=30000, caption=True),
    "PowerShell": Tool("other", "act", caption=True),
    "Read": Tool("file-read", "read", output="content", limit=MAX_BYTES),
    "Grep": Tool("search", "read", output="content", limit=20000),
    "Glob": Tool("search", "read", output="filenames"),
    "LS": Tool("search", "read"),
    "LSP": Tool("search", "read"),
    "ToolSearch": Tool("search", "read"),
    "WebSearch": Tool("remote", "read"),
    "WebFetch": Tool("fetch", "read", output="result"),
    "Edit": Tool("edit", "edit"),
    "MultiEdit": Tool("edit", "edit"),
    "Write": Tool("edit", "edit"),
    "NotebookEdit": Tool("edit", "edit"),
    "TodoWrite": Tool("other", "read"),
    "TaskOutput": Tool("poll", "read"),
    "BashOutput": Tool("poll", "read"),
    "TaskList": Tool("poll", "read"),
    "TaskGet": Tool("poll", "read"),
    "ListAgents": Tool("poll", "read"),
    "CronList": Tool("poll", "read"),
    "Monitor": Tool("poll", "read", caption=True),
    "ScheduleWakeup": Tool("poll", "read"),
    "AskUserQuestion": Tool("question", "act"),
    "ExitPlanMode": Tool("question", "act"),
    "Agent": Tool("agent", "act", caption=True),
    "Task": Tool("agent", "act", caption=True),
}
MCP_TOOL = Tool("remote", "act")
UNKNOWN_TOOL = Tool("other", "act")
GESTURES = {"click", "press", "type", "scroll", "swipe", "tap", "computer"}
TARGET_KEYS = ("command", "pattern", "file_path", "url", "query")


def tool_named(name: str) -> Tool:
    """Return a tool's row."""
    return MCP_TOOL if name.startswith("mcp__") else TOOLS.get(name, UNKNOWN_TOOL)


def waits(call: Call) -> bool:
    """Tell whether a call sleeps, polls or looks at a background task's output."""
    target = (call.command or field(call.input, "file_path"))[:SHELL_CHARS].replace("\\", "/")
    if call.role == "poll" or ("/tasks/" in target and ".output" in target):
        return True
    if call.tool.startswith("mcp__"):
        words = words_of(f"{call.tool.rpartition('__')[2].replace('-', ' ')} {field(call.input, 'action')}")
        return not (WAIT_WORDS | {"status"}).isdisjoint(words)
    return shell_waits(call.command)


def lines_asked_for(arguments: Json) -> tuple[int, int | None] | None:
    """Return the first line of a Read and its limit, or nothing if it asks in a way that is not known here."""
    if arguments.keys() - {"file_path", "offset", "limit"}:
        return None
    if any(type(arguments.get(key, 0)) is not int for key in ("offset", "limit")) or arguments.get("offset", 1) < 0:
        return None
    return max(arguments.get("offset", 1), 1), arguments.get("limit")


def call_of(name: str, tool_input: Json, cwd: str) -> Call:
    """Turn a use of one of Claude Code's tools into a call."""
    tool = tool_named(name)
    arguments = dict(tool_input)
    if tool.has_caption:
        arguments.pop("description", None)
    if field(arguments, "file_path"):
        arguments["file_path"] = os.path.normpath(os.path.join(cwd, arguments["file_path"]))
    call = Call(name[:200], tool.role, arguments, cwd)
    call.command = field(arguments, "command")
    call.path = field(arguments, "file_path") or field(arguments, "notebook_path")
    call.target = next(filter(None, (field(arguments, key) for key in TARGET_KEYS)), "")
    call.effect = shell_effect(call.command) if tool.role == "shell" else tool.effect
    call.waits = waits(call)
    call.is_gesture = not GESTURES.isdisjoint(words_of(call.tool))
    if tool.role == "file-read":
        call.lines = lines_asked_for(arguments)
        call.names_a_range = "offset" in arguments or "limit" in arguments
    return call


# ---- Claude Code: its results

REJECTION = "<tool_use_error>"  # How it begins the result of a call that it found invalid.
EXIT_CODE = "Exit code "
# How it begins the result of a call that never ran. Tried only on a call that reported no result of its own.
BY_THE_PERSON = ("The user doesn't want to", "[Request interrupted by user")
REFUSALS = (
    "overloop:",
    "PreToolUse:",
    "Claude requested permissions",
    "Permission to use",
    "Permission for this",
    REJECTION + "Sibling tool call",
    REJECTION + "Cancelled",
)
CUT_PREVIEW_CHARS = 2000  # What it shows of an output that it has cut,
CUT_SHOWN_CHARS = 2200  # and the same with its wrapper.


def text_of(response: Any) -> str:
    """Return what a model sees of a string or a list of blocks, with a fingerprint for each image or the like."""
    if isinstance(response, str):
        return response
    if not isinstance(response, list):
        return dumps(response, sort=True)
    return "\n".join(
        field(block, "text") if field(block, "type") == "text" else seal(digest(dumps(block, sort=True)))
        for block in response
    )


def has_image(response: Any) -> bool:
    """Tell whether a list of blocks holds something other than text."""
    return isinstance(response, list) and any(field(block, "type") != "text" for block in response)


def output_of(name: str, response: Any) -> str | None:
    """Return the text in a tool's structured output, or None for a shape that is not known here."""
    tool = tool_named(name)
    if tool is MCP_TOOL:
        return text_of(response) if isinstance(response, (str, list)) else None
    holder = field(response, "file", dict) if tool.role == "file-read" else response
    if not tool.output_key or not isinstance(holder, dict) or holder.get("isImage"):
        return None
    if isinstance(text := holder.get(tool.output_key), str):
        return text
    return "\n".join(map(str, field(holder, "filenames", list))) if tool.role == "search" else None


def with_output(name: str, response: Any, text: str) -> Any:
    """Return a tool's output with other text in it. Claude Code ignores a replacement of any other shape."""
    tool = tool_named(name)
    if isinstance(response, str):
        return text
    if isinstance(response, list):
        return [{"type": "text", "text": text}, *(block for block in response if field(block, "type") != "text")]
    if tool.role == "file-read":
        return {**response, "file": {**response["file"], "content": text, "numLines": text.count("\n") + 1}}
    # While the persisted path is there, Claude Code wraps the replacement and cuts it again.
    response = {key: value for key, value in response.items() if not key.startswith("persistedOutput")}
    if isinstance(response.get(tool.output_key), str):
        return {**response, tool.output_key: text}
    return {**response, "filenames": text.split("\n")}


def result_of_success(name: str, response: Any) -> Result | None:
    """Read the structured output of a call that succeeded."""
    if (text := output_of(name, response)) is None:
        return None
    tool = tool_named(name)
    result = Result("ok", text)
    result.aside = field(response, "stderr")
    result.can_be_replaced = True
    result.has_image = has_image(response)
    result.first_line = field(field(response, "file", dict), "startLine", int) or 1
    if tool.role == "shell":
        result.saved_path = field(response, "persistedOutputPath")
        result.saved_size = field(response, "persistedOutputSize", int)
    if result.saved_path or len(text) > tool.limit:
        result.host_cuts_it = True
        result.preview_room = CUT_PREVIEW_CHARS
        result.shown_chars = CUT_SHOWN_CHARS
    return result


def result_of_failure(text: str) -> Result:
    """Read the text of a call that failed."""
    result = Result("failed", text)
    result.is_silent = text.startswith(EXIT_CODE) and "\n" not in text.strip()
    return result


def delivered_count(text: str) -> int:
    """Count the numbered lines that a Read's result showed to the model."""
    if not text.lstrip()[:1].isdigit():
        return 0
    lines = text.partition("\n<system-reminder>")[0].split("\n")
    while lines and not lines[-1][:12].replace("→", "\t").partition("\t")[0].strip().isdigit():
        lines.pop()
    return len(lines)


def result_as_delivered(name: str, response: Any) -> Result:
    """Read what the model was shown. PostToolBatch has no error flag, so the wording decides."""
    text = text_of(response)
    if text.startswith(BY_THE_PERSON):
        return Result("declined", text)
    if text.startswith(EXIT_CODE):
        return result_of_failure(text)
    if text.startswith(REFUSALS) or (name == "Bash" and " approval" in text):  # That is worded in many ways.
        return Result("refused", text)
    if text.startswith(REJECTION):
        result = Result("rejected", text.removeprefix(REJECTION).replace("</tool_use_error>", ""))
        result.shown_chars = len(text)
        return result
    result = Result("ok", text)
    result.has_image = has_image(response)
    if tool_named(name).role == "file-read":
        result.lines_delivered = delivered_count(text)
    return result


# ---- Claude Code: its events and answers

EVENTS = {
    "PreToolUse": "",
    "PostToolUse": "^(Bash|Read|Grep|Glob|WebFetch|mcp__.*)$",  # The tools whose output can be replaced.
    "PostToolUseFailure": "",
    "PostToolBatch": "",
    "UserPromptSubmit": "",
    "SessionStart": "",
    "SessionEnd": "",
}
# `python missing.py` exits 2, which would block every tool. This exits 0 when the files are gone.
BOOT = """import sys
try:sys.path.insert(0,sys.argv[1]);from {} import hook
except Exception:sys.exit()
hook(sys.argv[1])"""
# Every text of BOOT that has been released. 0.1.0's entries have no other mark, so never take one out.
RELEASED_BOOTS = (
    "import sys\ntry:sys.path.insert(0,sys.argv[1]);from {} import hook\n"
    "except Exception:sys.exit()\nhook(sys.argv[1])",
)
# Python accepts any name after -X. It marks an entry as overloop's, and is what /hooks shows of it.
ENTRY_MARKS = {"overloop": "overloop", "overloop_semantic": "overloop-model"}
USAGE_KEYS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def settings_path(project: str | None) -> str:
    """Return the user's settings file, or the local one of the repository that holds a folder."""
    if project is None:
        folder = os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude")
        return os.path.abspath(os.path.join(folder, "settings.json"))
    start = folder = os.path.abspath(project)
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == os.path.dirname(folder):
            return os.path.join(start, ".claude", "settings.local.json")
        folder = os.path.dirname(folder)
    return os.path.join(folder, ".claude", "settings.local.json")


def hook_entry_for(python: str, lib: str) -> Json:
    """Return the entry that starts the hook: no shell, no site packages, cached bytecode."""
    arguments = ["-X", ENTRY_MARKS["overloop"], "-I", "-S", "-c", BOOT.format("overloop"), lib]
    return {"type": "command", "command": python, "args": arguments, "timeout": 30}


def model_entry_for(python: str, lib: str) -> Json:
    """Return the entry that starts the embedding model's hook, off the blocking path."""
    arguments = ["-X", ENTRY_MARKS["overloop_semantic"], "-I", "-c", BOOT.format("overloop_semantic"), lib]
    return {"type": "command", "command": python, "args": arguments, "async": True}


def module_of(entry: Any) -> str:
    """Name the module of overloop's that an entry starts. For the user's own entries that is none."""
    arguments = field(entry, "args", list)
    for module, mark in ENTRY_MARKS.items():
        if arguments[:2] == ["-X", mark] or any(boot.format(module) in arguments[:-1] for boot in RELEASED_BOOTS):
            return module
    return ""


class ClaudeCode(Host):
    """The adapter for Claude Code."""

    name = "claude"
    title = "Claude Code"
    spill_hint = "search it, or Read a range"
    partial_view_notice = (
        "overloop: you were shown only lines {first}-{last} of this file. Do not Write the file from this view: "
        "the rest would be lost. Read on with offset={next}; a copy is in {path}"
    )

    def origin(self, payload: Json) -> Origin:
        if not field(payload, "hook_event_name") or not field(payload, "session_id"):
            raise OverloopError("unreadable event: it needs a hook_event_name and a session_id")
        origin = Origin(payload["session_id"])
        origin.agent = field(payload, "agent_id")
        origin.project = os.environ.get("CLAUDE_PROJECT_DIR") or field(payload, "cwd")
        origin.transcript = field(payload, "transcript_path")
        origin.turn_id = field(payload, "prompt_id")
        return origin

    def call(self, use: Json, payload: Json) -> Call:
        """Return the call in a tool event, or in one item of a batch."""
        call = call_of(field(use, "tool_name"), field(use, "tool_input", dict), field(payload, "cwd"))
        call.id = field(use, "tool_use_id")
        return call

    def read(self, payload: Json) -> list[Event]:
        name = payload["hook_event_name"]
        if name == "PreToolUse":
            return [CallStarting(self.call(payload, payload))]
        if name == "PostToolUse":
            result = result_of_success(field(payload, "tool_name"), payload.get("tool_response"))
            return [CallFinished(self.call(payload, payload), result)] if result else []
        if name == "PostToolUseFailure":
            error = field(payload, "error")
            failure = Result("refused", error) if payload.get("is_interrupt") else result_of_failure(error)
            return [CallFinished(self.call(payload, payload), failure)]
        if name == "PostToolBatch":
            return [self.read_batch(payload)]
        if name == "UserPromptSubmit":
            text = field(payload, "prompt")
            return [Notification() if text.lstrip().startswith("<task-notification>") else Prompt(text)]
        if name == "SessionStart":
            source = field(payload, "source")
            return [Compacted() if source == "compact" else SessionStarted(copies_history=source == "fork")]
        return [SessionEnded()] if name == "SessionEnd" else []

    def read_batch(self, payload: Json) -> MessageDelivered:
        """Read the one event that sees every call."""
        calls = []
        for use in field(payload, "tool_calls", list):
            if isinstance(use, dict):
                call = self.call(use, payload)
                calls.append((call, result_as_delivered(call.tool, use.get("tool_response"))))
        return MessageDelivered(calls)

    def answer(self, payload: Json, decision: Decision) -> Json:
        """Return the JSON of a reply. There is no way to say `allow`, which would skip the permission check."""
        name = payload["hook_event_name"]
        answer: Json = {}
        specific: Json = {}
        warnings = [finding for finding in decision.findings if finding.action == "warn"]
        for_model = [finding.message() for finding in warnings if not finding.is_for_person]
        for_person = [finding.message() for finding in warnings if finding.is_for_person]
        if replacement := decision.replacement:
            output = with_output(payload["tool_name"], payload["tool_response"], replacement.text)
            specific["updatedToolOutput"] = output
            for_model.append(replacement.notice)
        stop = decision.stop()
        if stop and name == "PreToolUse":
            specific["permissionDecision"] = "ask" if stop.action == "ask" else "deny"
            specific["permissionDecisionReason"] = stop.message()
        if stop and stop.action == "halt":
            answer["continue"] = False
            answer["stopReason"] = stop.message()
            for_person.append(stop.message())
        if context := "\n".join(filter(None, for_model + decision.for_model)):
            specific["additionalContext"] = context
        if shown := "\n".join(for_person + decision.for_person):
            answer["systemMessage"] = shown
        if specific:
            answer["hookSpecificOutput"] = {"hookEventName": name, **specific}
        return answer

    def reply(self, payload: Json, decision: Decision) -> Reply:
        reply = Reply()
        if decision.parting_words and os.environ.get("CLAUDE_CODE_ENTRYPOINT", "").startswith("sdk"):
            # Plain `claude -p` prints nothing for a halted turn. The stderr of a failed SessionEnd hook it does print.
            reply.stderr = "\n" + decision.parting_words
            reply.exit_code = 1
        elif answer := self.answer(payload, decision):
            reply.stdout = dumps(answer)
        return reply

    def registration(self, python: str, lib: str, project: str | None) -> Registration:
        registration = Registration(settings_path(project))
        registration.entries = [(event, matcher, hook_entry_for(python, lib)) for event, matcher in EVENTS.items()]
        return registration

    def transcripts(self, origin: Origin) -> list[str]:
        subagents = os.path.join(origin.transcript.removesuffix(".jsonl"), "subagents")
        walk = os.walk(subagents) if os.path.isdir(subagents) else ()
        paths = [origin.transcript, *(os.path.join(folder, name) for folder, _, names in walk for name in names)]
        return [path for path in paths if path.endswith(".jsonl")]

    def usage(self, row: Json) -> Usage | None:
        if field(row, "type") != "assistant":
            return None
        message = field(row, "message", dict)
        tokens = field(message, "usage", dict)
        context = sum(field(tokens, key, int) for key in USAGE_KEYS)
        usage = Usage(field(message, "id") or field(row, "uuid"), context, field(tokens, "output_tokens", int))
        usage.timestamp = field(row, "timestamp")
        usage.model = field(message, "model")
        return usage


# ---- List prices


class Price:
    """A model's list prices, in dollars for a million tokens of each kind."""

    fast = 1.0  # What fast mode multiplies every rate by.
    long_prompt, long = 0, 1.0  # A prompt of more tokens than the first multiplies every rate by the second.

    def __init__(self, input: float, output: float, cache_read: float, **others: float) -> None:
        self.input = input
        self.output = output
        self.cache_read = cache_read
        self.cache_write = input * 1.25
        self.cache_write_1h = input * 2
        vars(self).update(others)


# What Claude Code 2.1.358 charges in its own `total_cost_usd`; tests/test_prices.py holds every row to that.
# model: (input, output, cache read, what else differs)
PRICES: dict[str, tuple[float, float, float, dict[str, float]]] = {
    "3-5-haiku": (0.8, 4, 0.08, {}),
    "haiku-4-5": (1, 5, 0.1, {}),
    "haiku-5-5": (0.1, 0.5, 0.01, {"long_prompt": 100_000, "long": 5}),
    "3-5-sonnet 3-7-sonnet sonnet-4 sonnet-4-5 sonnet-4-6": (3, 15, 0.3, {}),
    "sonnet-5": (2, 10, 0.2, {}),
    "sonnet-5-5 sonnet-5-6": (2, 10, 0.1, {}),
    "opus-4 opus-4-1": (15, 75, 1.5, {}),
    "opus-4-5": (5, 25, 0.5, {}),
    "opus-4-6 opus-4-7": (5, 25, 0.5, {"fast": 6}),
    "opus-4-8 opus-5": (5, 25, 0.5, {"fast": 2}),
    "opus-5-5 opus-5-6": (4, 20, 0.2, {"fast": 2}),
    "fable-5 mythos-5": (10, 50, 1, {}),
    "fable-5-1 mythos-5-1": (10, 50, 0.25, {}),
    "fable-5-2 mythos-5-2": (8, 40, 0.2, {"fast": 2}),
}


def plain_model(model: str) -> str:
    """Return `opus-4-6` for `us.anthropic.claude-opus-4-6-v1`, and nothing for a model that is not Claude."""
    name = model.lower().partition("claude-")[2]
    for mark in "[@:":
        name = name.partition(mark)[0]
    words = name.replace(".", "-").split("-")
    while words and (words[-1] in ("0", "v1", "v2", "latest") or (len(words[-1]) == 8 and words[-1].isdigit())):
        words.pop()
    return "-".join(words)


def price_of(model: str, extra: dict[str, dict[str, float]]) -> Price | None:
    """Return a model's prices, from the config or the table. A model that neither names exactly has none."""
    plain = plain_model(model)
    for name, rates in extra.items():
        if name == model or (plain and plain_model(name) == plain):
            return Price(**{"cache_read": rates["input"] / 10, **rates})
    for names, (input, output, cache_read, others) in PRICES.items():
        if plain in names.split():
            return Price(input, output, cache_read, **others)
    return None


# ==== Part 3: Touches

# ---- Files

# Hooks hold a lock for about a millisecond, so one that is held this long will never be released.
LOCK_WAIT = 1.0
LOG_BYTES = 64 << 10


def home(*parts: str) -> str:
    """Return a path in overloop's data folder."""
    return os.path.join(os.path.abspath(os.path.expanduser(os.environ.get("OVERLOOP_HOME") or "~/.overloop")), *parts)


def make_folder(path: str) -> None:
    """Create a folder and its parents, each private to the user."""
    if not os.path.isdir(path) and path != os.path.dirname(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def open_private(path: str, mode: str) -> Any:
    """Open a binary file for writing, creating it and its folder for the user alone."""
    make_folder(os.path.dirname(path))
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def remove(path: str) -> None:
    """Delete a file if that can be done."""
    try:
        os.unlink(path)
    except OSError:
        pass


def write_file(path: str, chunks: Iterable[bytes], mode: int = 0o600, sync: bool = False) -> None:
    """Replace a file in one step: a reader, or a crash, finds the old content or the new."""
    temporary = f"{path}.{os.getpid()}.tmp"
    try:
        with open_private(temporary, "wb") as file:
            file.writelines(chunks)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.chmod(temporary, mode)
        for tries_left in range(20 if os.name == "nt" else 0, -1, -1):
            try:
                return os.replace(temporary, path)
            except PermissionError:  # Windows refuses while another process has the file open.
                if not tries_left:
                    raise
                time.sleep(0.01)
    finally:
        remove(temporary)


def read_file(path: str) -> bytes:
    """Return a file's bytes, up to just past the size limit. A missing file is empty."""
    try:
        with open(path, "rb") as file:
            return file.read(min(os.fstat(file.fileno()).st_size or MAX_BYTES, MAX_BYTES + 1))
    except FileNotFoundError:
        return b""


def encoding_of(start: bytes) -> str:
    """Name the encoding of a JSON file that an editor or a Windows shell saved, from its first bytes."""
    if start[:2] in (b"\xff\xfe", b"\xfe\xff"):
        return "utf-16"
    return {0: "utf-16-be", 1: "utf-16-le"}.get(start[:2].find(0), "utf-8-sig")


def read_text(path: str) -> str:
    """Return the text of a file that a person keeps."""
    data = read_file(path)
    if len(data) > MAX_BYTES:
        raise OverloopError(f"{path}: larger than the limit of {MAX_BYTES >> 20} MB")
    try:
        return data.decode(encoding_of(data))
    except UnicodeError:
        line = data.decode("utf-8", "replace").partition("\ufffd")[0].count("\n") + 1
        raise OverloopError(f"{path}, line {line}: not UTF-8 or UTF-16 text; save it as UTF-8") from None


def parse_object(text: str, path: str) -> Json:
    """Parse the JSON object in a person's file. An empty file is an empty object."""
    try:
        value = loads_bounded(text) if text.strip() else {}
    except OverloopError as error:
        raise OverloopError(f"{path}: {error}") from None
    except ValueError as error:
        at = getattr(error, "pos", 0)
        cause, before, after = getattr(error, "msg", str(error)), text[:at].rstrip(), text[at:]
        if after.startswith(("//", "/*", "#")):
            cause = "JSON does not allow comments"
        elif "trailing comma" in cause or (before.endswith(",") and after.startswith(("}", "]"))):
            cause, at = "JSON does not allow a trailing comma", text.rfind(",", 0, at + 1)
        line = text.count("\n", 0, at) + 1
        raise OverloopError(f"{path}, line {line}: {cause}") from None
    if not isinstance(value, dict):
        raise OverloopError(f"{path}: expected a JSON object, in {{ }}")
    return value


def parse_row(line: bytes) -> Json:
    """Parse one line of a file of JSON objects. Anything unreadable is empty."""
    try:
        row = loads(line.decode("utf-8", "replace").removeprefix("\ufeff").strip())
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


def log_error(message: str) -> None:
    """Add a line to the bounded error log. This is the last resort, so it cannot fail."""
    try:
        with open_private(home("errors.log"), "ab") as log:
            log.write(encode(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {one_line(message, 500)}\n"))
            full = log.tell() > LOG_BYTES
        if full:
            write_file(home("errors.log"), [read_file(home("errors.log"))[-LOG_BYTES // 2 :].partition(b"\n")[2]])
    except OSError:
        pass


def lock(path: str) -> BinaryIO:
    """Return an open file that holds an exclusive lock until it is closed or the process dies."""
    file: BinaryIO = open_private(path, "ab")
    deadline = time.monotonic() + LOCK_WAIT
    while True:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return file
        except OSError:
            if time.monotonic() > deadline:
                file.close()
                remove(path)  # The next hook makes a new lock and does not wait at all.
                raise OverloopError(f"gave up waiting for the lock {path}") from None
            time.sleep(0.002)


def stored(folder: str) -> list[tuple[float, int, str]]:
    """List (time, size, name) of overloop's files in a data folder, newest first. Their names start with a digest."""
    files = []
    for name in os.listdir(home(folder)) if os.path.isdir(home(folder)) else []:
        if name[16:17] == "." and not name[:16].strip("0123456789abcdef"):
            try:
                status = os.stat(home(folder, name))
            except FileNotFoundError:  # Another process has just expired it.
                continue
            files.append((status.st_mtime, status.st_size, name))
    return sorted(files, reverse=True)


def expired(folder: str, days: float, megabytes: float) -> list[str]:
    """Name the files past an age or a total size; 0 is no limit. The newest may exceed the size: it is in use."""
    names, total, now = [], 0, time.time()
    for index, (changed, size, name) in enumerate(stored(folder)):
        total += size
        if (days and now - changed > days * DAY) or (megabytes and index and total > megabytes * 2**20):
            names.append(name)
    return names


# ---- Configuration

# key: (default, the allowed words or the range of a number)
OPTIONS: dict[str, tuple[Any, Any]] = {
    "mode": ("deny", ("deny", "ask", "warn", "halt")),
    "loop_threshold": (3, (2, 100)),
    "loop_window": (10, (1, 100)),
    "loop_exclude_tools": (["TodoWrite"], None),
    "dedup_enabled": (True, None),
    "dedup_tools": (["Read", "Grep", "Glob", "WebFetch", "Bash"], None),
    "truncate_enabled": (True, None),
    "truncate_tools": (["Bash", "Grep", "Glob", "WebFetch"], None),
    "truncate_max_chars": (10000, (500, 10**12)),
    "similarity": ("hashed", ("hashed", "off", "model")),
    "similarity_threshold": (0.92, (0.1, 1)),
    "similarity_steps": (3, (2, 20)),
    "similarity_model": ("", None),
    "budget_calls": (0, (0, 10**12)),
    "budget_tokens": (0, (0, 10**12)),
    "notify_command": ([], None),
    "prices": ({}, None),
    "spill_max_days": (7.0, (0, 10**6)),
    "spill_max_mb": (500.0, (0, 10**9)),
}
RATES = {"input", "output", "cache_read", "cache_write", "cache_write_1h"}
SHORT_VARIABLES = {"OVERLOOP_DEDUP": "dedup_enabled", "OVERLOOP_TRUNCATE": "truncate_enabled"}
YES, NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "none")


def parse_option(key: str, value: Any) -> Any:
    """Return an option's value from JSON or from text, or raise ValueError with what it must be."""
    default, allowed = OPTIONS[key]
    word = str(value).strip().lower()
    if isinstance(default, dict):
        return parse_prices(value)
    if isinstance(default, list):
        return [] if word in NO else parse_list(value, commas=key != "notify_command")
    if isinstance(default, bool):
        if word not in YES + NO:
            raise ValueError("true or false")
        return word in YES
    if isinstance(default, str):
        if not allowed:
            if not isinstance(value, str):
                raise ValueError("a folder's path")
            return value
        if (word := "off" if word in NO else word) not in allowed:
            raise ValueError("one of " + ", ".join(allowed))
        return word
    try:
        number = 0.0 if word in NO else float(word)
        if allowed[0] <= number <= allowed[1] and number == type(default)(number):
            return type(default)(number)
    except ValueError:
        pass
    raise ValueError(f"a {'whole ' * isinstance(default, int)}number from {allowed[0]} to {allowed[1]:,}")


def parse_prices(value: Any) -> Json:
    """Return prices by model, from an object or from JSON text."""

    def is_price(rates: Any) -> bool:
        if not isinstance(rates, dict) or not {"input", "output"} <= rates.keys() <= RATES:
            return False
        return all(type(rate) in (int, float) and 0 <= rate < 1e9 for rate in rates.values())

    prices = parse_row(encode(value)) or value if isinstance(value, str) else value
    if not isinstance(prices, dict) or not all(map(is_price, prices.values())):
        raise ValueError('dollars for a million tokens, such as {"my-model": {"input": 3, "output": 15}}')
    return prices


def parse_list(value: Any, commas: bool) -> list[str]:
    """Return a list of strings from a list, from JSON text or, for tool names, from "a, b"."""
    try:
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = loads_bounded(value)
        elif isinstance(value, str) and commas:
            value = value.replace(",", " ").split()
    except (ValueError, OverloopError):
        pass
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise ValueError('a list of strings, such as ["a", "b"]')
    return value


def read_config_file() -> Json:
    """Parse config.json, where a value may also be a bare False, no or off."""
    text = read_text(home("config.json"))
    try:
        return parse_object(text, home("config.json"))
    except OverloopError:
        import re

        quoted = re.sub(r'(?i)((?<!\\)"\s{0,99}:\s{0,99})(true|false|yes|no|on|off|none)\b', r'\1"\2"', text)
        return parse_object(quoted, home("config.json"))


def load_config() -> tuple[Config, list[str]]:
    """Return the settings in force and what is wrong with them. A bad value gives way to the default."""
    config, problems = {key: default for key, (default, _) in OPTIONS.items()}, []
    try:
        given = [(key, key, value) for key, value in read_config_file().items() if value is not None]
    except (OverloopError, OSError) as error:
        given, problems = [], [f"{error}; the defaults apply"]
    variables = {**SHORT_VARIABLES, **{"OVERLOOP_" + key.upper(): key for key in OPTIONS}}
    given += [(f"{name} ({key})", key, os.environ[name]) for name, key in variables.items() if os.environ.get(name)]
    for name, key, value in given:
        if key in OPTIONS:
            try:
                config[key] = parse_option(key, value)
            except ValueError as error:
                config[key] = OPTIONS[key][0]
                problems.append(f"{name} must be {error}, not {dumps(value)[:60]}; using {dumps(config[key])}")
        elif (key, str(value)) != ("version", str(FORMAT)):
            problems.append(f"config.json has the unknown key {key[:60]!r}; the nearest is {nearest(key, OPTIONS)!r}")
    return Config(config), problems


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return the choice that shares the most letter pairs with a misspelt word."""

    def pairs(text: str) -> set[tuple[str, str]]:
        return set(zip("^" + text[:60].lower(), text[:60].lower() + "$"))

    return max(choices, key=lambda choice: len(pairs(word) & pairs(choice)) / len(pairs(word) | pairs(choice)))


# ---- The machine: files, spills and transcripts

CHUNK = 1 << 20
STAMP_BYTES = 1 << 20  # Four times what Claude Code reads whole. A larger file is known by its times and size alone.


def delete_spills(names: Iterable[str]) -> None:
    """Delete spill files and what is recorded about them."""
    for name in names:
        remove(home("spill", name))
        if name.endswith(".txt"):
            remove(home("spill-info", name[:16] + ".json"))


def link_or_copy(source: str, target: str) -> None:
    """Make a file appear in a second place, without using more space where that is possible."""
    make_folder(os.path.dirname(target))
    remove(target)
    try:
        os.link(source, target)
    except OSError:
        with open(source, "rb") as file:
            write_file(target, iter(lambda: file.read(CHUNK), b""))


class Machine(World):
    """The world of a live session."""

    def __init__(self, config: Config, host: Host, origin: Origin) -> None:
        self.now = time.time()
        self.config = config
        self.host = host
        self.origin = origin

    def timestamp(self) -> str:
        return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(self.now))

    def look(self, call: Call) -> FileView:
        view = FileView("missing")
        try:
            status = os.stat(call.path)
            view.stamp = f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_size}"
            if status.st_size > STAMP_BYTES or os.path.isdir(call.path):
                return view
            if not os.path.isfile(call.path):  # A device or a pipe: reading could block, and is never the same.
                return FileView(f"{call.id} {self.now}")
            with open(call.path, "rb") as file:
                content = file.read(STAMP_BYTES)
        except (OSError, ValueError):
            return view
        view.stamp = digest(view.stamp.encode() + content)
        lines = content.removesuffix(b"\n").split(b"\n")
        view.lines = wanted_lines(call, len(lines))
        if view.lines:
            first, last = view.lines
            text = b"\n".join(lines[first - 1 : last]).decode("utf-8", "replace")
            view.chars = len(text) + sum(len(str(number)) + 1 for number in range(first, last + 1))
        return view

    def likeness(self, first: str, second: str) -> float:
        return hashed_likeness(first, second)

    def chunks(self, result: Result) -> Iterable[bytes]:
        if not result.saved_path:
            yield from super().chunks(result)
            return
        if not os.path.isfile(result.saved_path):
            raise OverloopError(f"the saved output {result.saved_path} is missing, so it was not trimmed")
        with open(result.saved_path, "rb") as file:
            while chunk := file.read(CHUNK) + file.readline(CHUNK):
                yield chunk

    def spill_path(self, call: Call, survey: Survey) -> str:
        name = digest(dumps([self.origin.session, call.tool, call.target, survey.fingerprint]))
        if folder := self.host.readable_folder(self.origin):
            return os.path.join(folder, f"overloop-spill-{name}.txt")
        return home("spill", f"{name}.txt")

    def looks_into_spill(self, call: Call) -> bool:
        target = f"{call.command} {call.path} {field(call.input, 'path')}".replace("\\", "/")
        if "/spill" not in target:
            return False
        return any(f"{folder}/spill" in target for folder in (os.path.basename(home()), "OVERLOOP_HOME"))

    def save_spill(self, path: str, call: Call, result: Result) -> None:
        name = path.removesuffix(".txt")[-16:]
        write_file(home("spill", name + ".txt"), self.chunks(result))
        if self.host.readable_folder(self.origin):
            link_or_copy(home("spill", name + ".txt"), path)
        info = {
            "version": FORMAT,
            "tool": call.tool,
            "summary": step_of(call).label,
            "chars": survey_of(result, self).chars,
            "session": self.origin.session[:200],
            "project": self.origin.project[:1000],
        }
        write_file(home("spill-info", name + ".json"), [encode(dumps(info))])
        delete_spills(expired("spill", self.config.spill_max_days, self.config.spill_max_mb))

    def count_tokens(self, meter: Meter) -> None:
        for path in filter(os.path.isfile, self.host.transcripts(self.origin)):
            key = digest(path)
            if not meter.has_offsets:  # What a run finds there at its start belongs to earlier runs.
                meter.offsets[key] = os.path.getsize(path)
            elif meter.offsets.setdefault(key, 0) < os.path.getsize(path):
                meter.offsets[key] = self.count_from(meter, path, meter.offsets[key])
        meter.has_offsets = True

    def count_from(self, meter: Meter, path: str, offset: int) -> int:
        """Add the usage in a transcript past an offset to a meter, and return how far it got."""
        with open(path, "rb") as file:
            file.seek(offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break  # It is half written.
                offset += len(line)
                usage = self.host.usage(parse_row(line)) if b"usage" in line else None
                if usage and usage.timestamp >= meter.counts_from:
                    meter.add(usage.request_id, usage.context_tokens + usage.output_tokens)
        return offset


# ---- Session state

STATE_BYTES = 240 << 10
STATE_VERSION = 2  # Raise it when a field of a Record is renamed or changes its meaning.
MARSHAL_VERSION = 4  # The newest that every supported Python reads, so hooks on different Pythons share their state.
RECORDS = {kind.__name__: kind for kind in Record.__subclasses__()}


def flattened(value: Any) -> Any:
    """Turn a record, or a list or mapping of them, into plain data."""
    if isinstance(value, list):
        return [flattened(item) for item in value]
    if isinstance(value, dict):
        return {key: flattened(item) for key, item in value.items()}
    if value is None:
        return None
    fields = vars(value)
    if value.nested:
        fields = {**fields, **{name: flattened(getattr(value, name)) for name in value.nested}}
    return type(value).__name__, fields


def restored(value: Any) -> Any:
    """Undo `flattened`."""
    if isinstance(value, list):
        return [restored(item) for item in value]
    if isinstance(value, dict):
        return {key: restored(item) for key, item in value.items()}
    if value is None:
        return None
    kind, fields = value
    record = object.__new__(RECORDS[kind])
    for name in record.nested:
        fields[name] = restored(fields[name])
    record.__dict__ = fields
    return record


def pack(record: Record) -> bytes:
    """Return a record as bytes."""
    return marshal.dumps(flattened(record), MARSHAL_VERSION)


def state_path(session: str) -> str:
    """Return the file that holds a session's run and histories."""
    return home("state", digest(session) + ".state")


def state_header(body: bytes) -> bytes:
    """Return the first line of a state file. Whatever does not match it, torn or from another version, is dropped."""
    return f"overloop state {STATE_VERSION} {__version__} {digest(body)}".encode()


class State:
    """A session's run, one agent's history, and the other agents' histories still packed."""

    def __init__(self, origin: Origin) -> None:
        self.path = state_path(origin.session)
        self.key = digest(origin.agent)
        self.run = Run()
        self.history = History()
        self.others: dict[str, bytes] = {}
        header, _, body = read_file(self.path).partition(b"\n")
        if header == state_header(body):
            run, self.others = marshal.loads(body)
            self.run = restored(run)
        if self.key in self.others:
            self.history = restored(marshal.loads(self.others.pop(self.key)))

    def body(self) -> bytes:
        """Return the state as bytes."""
        return marshal.dumps((flattened(self.run), {**self.others, self.key: pack(self.history)}), MARSHAL_VERSION)

    def save(self) -> None:
        """Write the state. To stay in bounds it drops the agents idle the longest, then old steps."""
        if self.history.run_number != self.run.number:
            self.others = {}
        while len(body := self.body()) > STATE_BYTES and (self.others or self.history.steps):
            if self.others:
                del self.others[next(iter(self.others))]
            else:
                del self.history.steps[: len(self.history.steps) // 4 + 1]
        # Not write_file: a rename over a file makes ext4 flush it, and a history that lacks an event is best lost.
        remove(self.path)
        with open_private(self.path, "wb") as file:
            file.write(state_header(body) + b"\n" + body)


# ---- The ledger

COUNTERS: tuple[Count, ...] = (
    "loops_blocked",
    "loop_warnings",
    "reads_blocked",
    "outputs_trimmed",
    "halts",
    "chars_saved",
    "runs",
    "runs_looped",
)
# Ledger rows are summed ever more coarsely as they age: (up to this age, by this period). Older ones go by day.
LEDGER_PERIODS = ((2 * HOUR, MINUTE), (2 * DAY, 15 * MINUTE))
LEDGER_SLACK, LEDGER_SESSIONS = 128 << 10, 2000


def json_line(row: Json) -> bytes:
    """Return one line of a file of JSON objects."""
    return encode(dumps(row) + "\n")


def read_ledger() -> tuple[list[Json], int]:
    """Return the ledger's rows, and how many of its lines are damaged."""
    rows, damaged = [], 0
    if os.path.exists(home("ledger.jsonl")):
        with open(home("ledger.jsonl"), "rb") as file:
            for line in filter(bytes.strip, file):
                row = parse_row(line)
                if 0 < field(row, "time", int) < 2**34:
                    names = {key: field(row, key) for key in ("project", "session", "guard")}
                    counts: Json = {name: row[name] for name in COUNTERS if field(row, name, int)}
                    rows.append({"time": row["time"], **names, **counts})
                elif "version" not in row:
                    damaged += 1
    return rows, damaged


def fold_ledger(now: float) -> None:
    """Sum the ledger's rows by period, so that it stays small and no count is lost."""
    sums: dict[tuple[Any, ...], Json] = {}
    sessions: set[str] = set()
    for row in sorted(read_ledger()[0], key=lambda row: -row["time"]):
        if len(sessions) < LEDGER_SESSIONS:
            sessions.add(row["session"])
        row["session"] = row["session"] if row["session"] in sessions else ""
        period = next((period for age, period in LEDGER_PERIODS if now - row["time"] < age), 0)
        when = (period, row["time"] // period) if period else time.localtime(row["time"])[:3]
        total = sums.setdefault((when, row["project"], row["session"], row["guard"]), row)
        if total is not row:
            total.update({name: total.get(name, 0) + row[name] for name in COUNTERS if name in row})
    body = b"".join(encode(dumps(row) + "\n") for row in reversed(sums.values()))
    write_file(home("ledger.jsonl"), [encode(dumps({"version": FORMAT, "folded": len(body)}) + "\n"), body], sync=True)


def ends_with_newline(file: BinaryIO) -> bool:
    """Tell whether the last line of a file is whole."""
    file.seek(-1, os.SEEK_END)
    return file.read() == b"\n"


def record(rows: list[Json], now: float) -> None:
    """Append rows to the ledger, and fold it each time it has doubled."""
    with lock(home("ledger.lock")):
        with open_private(home("ledger.jsonl"), "a+b") as ledger:
            ledger.seek(0)
            header = ledger.readline(100)
            if not header:
                ledger.write(json_line({"version": FORMAT}))
            elif not ends_with_newline(ledger):  # A hook was killed in mid-line.
                ledger.write(b"\n")
            ledger.write(b"".join(map(json_line, rows)))
            size = ledger.tell()
        if size > 2 * min(field(parse_row(header), "folded", int), size) + LEDGER_SLACK:
            fold_ledger(now)


def record_tallies(tallies: Sequence[Tally], origin: Origin, now: float) -> None:
    """Add a decision's counts to the ledger, in one row for each guard."""
    rows: dict[str, Json] = {}
    for tally in tallies:
        where = {"time": int(now), "project": origin.project[:1000], "session": origin.session[:200]}
        row = rows.setdefault(tally.source, {**where, "guard": tally.source})
        for name, count in tally.counts.items():
            row[name] = row.get(name, 0) + count
    if rows:
        record(list(rows.values()), now)


# ---- Expiry

RETENTION = {"state": (7, 50), "incidents": (90, 50)}  # Days and megabytes. Spills have theirs in the configuration.


def sweep(config: Config) -> None:
    """Delete what has expired, at most once an hour."""
    if os.path.exists(home("swept")) and 0 <= time.time() - os.path.getmtime(home("swept")) < HOUR:
        return
    write_file(home("swept"), [])
    delete_spills(expired("spill", config.spill_max_days, config.spill_max_mb))
    for folder, limits in RETENTION.items():
        for name in expired(folder, *limits):
            remove(home(folder, name))
    for name in expired("spill-info", 1, 0):
        if not os.path.exists(home("spill", name[:16] + ".txt")):
            remove(home("spill-info", name))


# ---- Secrets

SECRET_NAME = r"(?i:secret|token|passw(?:or)?d|passphrase|apikey|[a-z][_-](?:key|pass|pwd)|cookie)"
# Each has one group, the secret. Every repeat is bounded or ends the pattern, so matching takes linear time.
SECRETS = (
    r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----[^-]*)",
    r"(?i:bearer|authorization: {0,2}(?:basic|token)) {1,3}([\w.~+/=-]{8,})",
    SECRET_NAME + r"""(?:_\w{1,20})?\\?["']? {0,3}[=:] {0,3}\\?("[^"\n]{1,200}|'[^'\n]{1,200}|[^\s"',;&]{4,})""",
    "--[a-z-]{0,20}" + SECRET_NAME + r" {1,3}([^\s-]\S*)",
    r"://[^\s:/@]{1,80}:([^\s/@]{1,200})(?=@)",
    r"""(?: -u | --user )["']?[^\s:/@]{1,80}:([^\s"';]+)""",
    r"\bmysql\w{0,9} [^\n]{0,200}?(?<= )-p([^\s;]+)",
    r"\b((?:[sr]k[-_]|gh[pousr]_|github_pat_|glpat-|xox[a-z]-|hf_|npm_|AKIA|ASIA|AIza|eyJ)[\w.-]{12,})",
    r"(?m)^([A-Za-z0-9+/]{64,76}={0,2})$",
)


def mask_secrets(value: Any, seen: dict[str, int], key: str = "") -> Any:
    """Return JSON data with obvious secrets numbered, so that equal ones stay equal and different ones differ."""
    import re

    def number(secret: str) -> str:
        return secret if "[secret-" in secret else f"[secret-{seen.setdefault(secret, len(seen) + 1)}]"

    if isinstance(value, dict):
        return {name: mask_secrets(item, seen, name) for name, item in value.items()}
    if isinstance(value, list):
        return [mask_secrets(item, seen, key) for item in value]
    if not isinstance(value, str):
        return value
    if re.search(f"(?:{SECRET_NAME}|(?i:authorization))$", key):
        return number(value)
    for pattern in SECRETS:
        value = re.sub(pattern, lambda found: found[0][: found.start(1) - found.start()] + number(found[1]), value)
    return value


# ---- Notification

NOTIFY_SECONDS = 30


def notify(command: list[str], document: bytes) -> str:
    """Run the user's command, with no shell, on a JSON document. Return what went wrong, if anything did."""
    import subprocess
    import tempfile

    with tempfile.TemporaryFile() as output:  # Not a pipe, which a child left behind would hold open.
        try:
            code = subprocess.run(
                [os.path.expanduser(command[0]), *command[1:]],
                input=document,
                stdout=output,
                stderr=output,
                timeout=NOTIFY_SECONDS,
                check=False,
            ).returncode
        except subprocess.TimeoutExpired:
            return f"notify_command was stopped after {NOTIFY_SECONDS} s"
        except (OSError, ValueError) as error:
            return f"notify_command could not start: {error}"
        output.seek(0)
        return f"notify_command exited with {code}: {output.read(200).decode('utf-8', 'replace')}" if code else ""


def notify_from_stdin() -> None:
    """Be the detached process that waits for the user's command and logs its failure."""
    if problem := notify(load_config()[0].notify_command, sys.stdin.buffer.read()):
        log_error(problem)


def notify_detached(path: str) -> None:
    """Hand an incident to a process of its own, which outlives the hook and the client."""
    import subprocess

    code = "import sys; sys.path.insert(0, sys.argv[1]); import overloop; overloop.notify_from_stdin()"
    try:
        with open(path, "rb") as incident:
            subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", code, os.path.dirname(os.path.abspath(__file__))],
                stdin=incident,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=home(),
                env={**os.environ, "OVERLOOP_HOME": home()},
                start_new_session=True,
                creationflags=0x08000200 if os.name == "nt" else 0,  # CREATE_NO_WINDOW | CREATE_NEW_PROCESS_GROUP
            )
    except OSError as error:
        log_error(f"notify_command could not start: {error}")


# ---- Incidents


def case_step(step: Step, start: float, is_parallel: bool) -> Json:
    """Return a step as a case file has it."""
    at = round(step.time - start, 2)
    if step.mark:
        return {"event": step.mark, "time": at}
    case: Json = {"tool": step.tool, "input": step.input, "cwd": step.cwd, "time": at}
    if step.status == "rejected":
        case["result"] = REJECTION + step.excerpt
    elif step.result_print:
        case["result"] = step.excerpt
    facts = {
        "file": step.file_stamp,
        "parallel": is_parallel,
        "error": step.status in ("failed", "rejected"),
        "image": step.has_image,
        "blocked": step.stopped_by,
    }
    return {**case, **{key: value for key, value in facts.items() if value}}


def case_steps(steps: list[Step], finding: Finding) -> list[Json]:
    """Return a history as the steps of a case file."""
    if finding.files:  # The evidence of thrash outlives the history, so it is set out afresh.
        lap: list[Json] = [{"tool": "Read", "input": {"file_path": path}} for path in finding.files]
        return lap + [{"event": "compact"}, *lap] * THRASH_COMPACTIONS
    recent = steps[-HISTORY_STEPS:]
    case = []
    message = None
    for step in recent:
        case.append(case_step(step, recent[0].time, is_parallel=step.message == message))
        if not step.mark:
            message = step.message
    return case


def save_incident(engine: Engine, incident: Incident) -> None:
    """Write an episode's case file, anew each time it escalates, and send word when it opens."""
    finding = incident.finding
    steps = case_steps(engine.history.steps, finding)
    calls = len([step for step in steps if "tool" in step])
    case = {
        "version": FORMAT,
        "id": incident.name,
        "time": int(engine.world.now),
        "overloop": __version__,
        "session": engine.origin.session[:200],
        "agent": engine.origin.agent[:200],
        "project": engine.origin.project[:1000],
        "guard": finding.guard,
        "rule": finding.rule,
        "action": finding.action,
        "summary": finding.summary,
        "message": finding.message(),
        "evidence": {"last_calls": min(calls, engine.history.calls - finding.first_call + 1)},
        "settings": {key: value for key, value in vars(engine.config).items() if key != "notify_command"},
        "spent": {"calls": max(engine.run.meter.calls - calls, 0), "tokens": engine.run.meter.tokens},
        "steps": steps,
        "expect": {"guard": finding.guard, "catch": {"warn": calls}},
    }
    path = home("incidents", incident.name + ".json")
    write_file(path, [json_line(mask_secrets(case, {}))])
    for name in expired("incidents", *RETENTION["incidents"]):
        remove(home("incidents", name))
    if incident.is_new and engine.config.notify_command:
        notify_detached(path)


# ---- The hook


def in_session(world: Machine, work: Callable[[Engine], Decision]) -> Decision:
    """Do some judging under the session's lock, and store all that follows from it before anyone is answered."""
    with lock(state_path(world.origin.session).removesuffix(".state") + ".lock"):
        state = State(world.origin)
        engine = Engine(world.config, world.host, world, world.origin, state.run, state.history)
        decision = work(engine)
        state.save()
        for incident in decision.incidents:
            save_incident(engine, incident)
        record_tallies(decision.tallies, world.origin, world.now)
    return decision


def handle(payload: Json, host: Host) -> Decision:
    """Take one payload through the guards."""
    world = Machine(load_config()[0], host, host.origin(payload))
    events = host.read(payload)
    for event in events:
        if isinstance(event, CallFinished) and event.result.saved_path:
            survey_of(event.result, world)  # It takes a while, so it is done before the lock is taken.
    decision = in_session(world, lambda engine: engine.judge(events))
    if any(isinstance(event, (SessionStarted, Prompt)) for event in events):
        sweep(world.config)
    return decision


def parse_payload(raw: bytes) -> Json:
    """Parse what the host sent. It is UTF-8, whatever the console's code page."""
    try:
        if len(raw) > MAX_BYTES:
            raise OverloopError(f"larger than the limit of {MAX_BYTES >> 20} MB")
        payload = loads_bounded(raw.decode("utf-8", "replace").removeprefix("\ufeff"))
    except (OverloopError, ValueError) as error:
        raise OverloopError(f"unreadable event: {error}") from None
    if not isinstance(payload, dict):
        raise OverloopError("unreadable event: it is not a JSON object")
    return payload


def session_in(raw: bytes, host: Host) -> str:
    """Return the session of a payload, even of one that cannot be parsed."""
    try:
        return host.origin(parse_payload(raw)).session
    except Exception:
        after_key = raw[:4096].partition(b'"session_id"')[2]
        return b"".join(after_key.split(b'"')[1:2]).decode("utf-8", "replace")


def describe_fault(error: BaseException) -> str:
    """Word a fault for the error log."""
    if isinstance(error, (OverloopError, OSError)):
        return str(error)
    place = ""
    trace = error.__traceback__
    while trace:
        place = f"line {trace.tb_lineno} of {os.path.basename(trace.tb_frame.f_code.co_filename)}"
        trace = trace.tb_next
    return f"bug: {error!r} at {place}, overloop {__version__}"


def respond(raw: bytes, host: Host, work: Callable[[Json, Host], Decision] = handle) -> Reply:
    """Answer one payload. Any fault lets the call through, and is logged."""
    try:
        payload = parse_payload(raw)
        return host.reply(payload, work(payload, host))
    except BaseException as error:
        remove(state_path(session_in(raw, host)))  # With an event missing, the history could justify a wrong block.
        log_error(describe_fault(error))
        return Reply()


def hook(lib: str = "", work: Callable[[Json, Host], Decision] = handle, host: Host | None = None) -> None:
    """Answer one event from stdin and exit. `lib` is where `install` put this file."""
    reply = Reply()
    try:
        if lib and not os.environ.get("OVERLOOP_HOME"):
            os.environ["OVERLOOP_HOME"] = os.path.dirname(lib)
        raw = sys.stdin.buffer.read(MAX_BYTES + 1)
        while len(raw) > MAX_BYTES and sys.stdin.buffer.read(CHUNK):
            pass  # Too large to judge, but the host must not find its pipe broken.
        reply = respond(raw, host or ClaudeCode(), work)
        sys.stdout.buffer.write(encode(reply.stdout))
        sys.stdout.buffer.flush()
        if reply.stderr:
            os.write(2, encode(reply.stderr))
    except BaseException as error:
        log_error(describe_fault(error))
    finally:
        # All is written and closed. The interpreter's own shutdown would add a tenth to the cost.
        os._exit(reply.exit_code)


# ---- The installer

if TYPE_CHECKING:
    Check = tuple[str, str, str, str]  # name, "ok" | "note" | "fault", what was found, how to mend it

OLDEST_CLIENT = (2, 1, 139)  # The first with `args`. Some older ones ignore a whole file that names a new event.
# What may stand beside overloop.py. overloop_replay.py is what 0.1.0 had in place of the package.
COMPANIONS = ("overloop_replay", "overloop_replay.py", "overloop_hosts", "overloop_control.py", "overloop_semantic.py")
# Without this the client drops the end of a failing log past 30,000 characters. The model is shown no more with it.
OUTPUT_VARIABLE, OUTPUT_LENGTH = "BASH_MAX_OUTPUT_LENGTH", "150000"
# What `install` had to create is listed in the SessionStart entry, so `uninstall` needs no other file to undo it.
RECEIPT = "added:"
MAIN = """import os, sys
os.environ["OVERLOOP_HOME"] = os.environ.get("OVERLOOP_HOME") or os.path.dirname(os.path.dirname(__file__))
from overloop import main
sys.exit(main())
"""


def read_settings(path: str) -> tuple[Json, str]:
    """Return a settings file's content and text, refusing one that could not be written back whole."""
    import json

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        if len(names := [name for name, _ in pairs]) > len(set(names)):
            twice = next(a for a, b in zip(sorted(names), sorted(names)[1:]) if a == b)
            raise OverloopError(f"{path}: the key {twice!r} appears twice in one object; keep one")
        return dict(pairs)

    text = read_text(path)
    settings = parse_object(text, path)
    json.loads(text.strip() or "{}", object_pairs_hook=unique)
    shapes: list[tuple[Json, str, type]] = [(settings, key, dict) for key in ("hooks", "env", "permissions")]
    shapes += [(field(settings, "permissions", dict), "allow", list)]
    shapes += [(field(settings, "hooks", dict), event, list) for event in EVENTS]
    for holder, key, kind in shapes:
        if not isinstance(holder.get(key, kind()), kind):
            raise OverloopError(f"{path}: {key!r} must be {'an object' if kind is dict else 'a list'}")
    return settings, text


def readable_settings(path: str) -> Json:
    """Return a file's settings, or none if it has faults, for callers that only look."""
    try:
        return parse_object(read_text(path), path)
    except (OverloopError, OSError):
        return {}


def backup_path(path: str, content: bytes) -> str:
    """Return where one version of a settings file is backed up."""
    return home("backup", f"{digest(path)}.{digest(content)}.json")


def laid_out(settings: Json, like: str) -> str:
    """Return settings as JSON with the indentation and line ends of another text."""
    import json

    keyed = next((line for line in like.split("\n") if line.lstrip().startswith('"')), '  "')
    text = json.dumps(settings, indent=keyed.partition('"')[0], ensure_ascii=False, allow_nan=False)
    return (text + "\n" * (like.endswith("\n") or not like)).replace("\n", "\r\n" if "\r\n" in like else "\n")


def render_settings(settings: Json, old: str, path: str) -> bytes:
    """Return settings in the layout of the old text, or the very bytes of a backup that comes to the same."""
    try:
        text = laid_out(settings, old)
        for backup in (home("backup", name) for _, _, name in stored("backup")):
            intact = backup == backup_path(path, read_file(backup))
            if intact and laid_out(readable_settings(backup), read_text(backup)) == text:
                return read_file(backup)
    except ValueError:
        raise OverloopError(f"{path}: a number in it is too large, or is NaN") from None
    return encode(text)


def write_settings(path: str, content: bytes | None, backup: bool = True) -> None:
    """Back up a settings file, then replace it through any link and with its mode, or with None delete it."""
    real, mode = os.path.realpath(path), 0o600
    if os.path.exists(real):
        mode, old = os.stat(real).st_mode & 0o7777, read_file(real)
        if backup:
            write_file(backup_path(path, old), [old], sync=True)
            say(f"Backup: {backup_path(path, old)}")
    if content is None:
        os.unlink(real)
    else:
        write_file(real, [content], mode, sync=True)


def entries(settings: Json) -> Iterator[tuple[str, Json, Any]]:
    """Yield (event, group, entry) for every hook in the settings."""
    for event in list(field(settings, "hooks", dict)):
        for group in list(field(settings["hooks"], event, list)):
            for hook_entry in list(field(group, "hooks", list)):
                yield event, group, hook_entry


def own_entries(settings: Json, module: str = "overloop") -> dict[str, Json]:
    """Return overloop's entries by event."""
    return {event: hook_entry for event, _, hook_entry in entries(settings) if module_of(hook_entry) == module}


def receipt(settings: Json) -> list[str]:
    """Return what an earlier `install` created in these settings, besides its hook entries."""
    last = own_entries(settings).get("SessionStart", {}).get("args", [""])[-1]
    return str(last).split(" ", 1)[1].split("|") if str(last).startswith(RECEIPT + " ") else []


def spill_rule() -> str:
    """Return the permission rule that lets the agent read spills without a prompt."""
    folder, user = home("spill"), os.path.expanduser("~").rstrip(os.sep) + os.sep
    drive, rest = os.path.splitdrive(folder)
    absolute = f"//{drive[0].lower()}{rest}" if drive else "/" + rest  # One slash would mean the project's root.
    place = "~/" + folder[len(user) :] if folder.startswith(user) else absolute
    return "Read({}/**)".format("".join("\\" * (char in "*?[]") + char for char in place.replace(os.sep, "/")))


def stable_python() -> str:
    """Return this interpreter by the path that should last longest: outside any environment, with no version in it."""
    base = os.path.join(sys.base_prefix, "python.exe" if os.name == "nt" else "bin/python3")
    exact = os.path.join(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
    real = next((path for path in (exact, base) if os.path.exists(path)), os.path.realpath(sys.executable))
    usual = ("/opt/homebrew/bin/python3", "/usr/local/bin/python3", "/usr/bin/python3", base)
    return next((path for path in usual if os.path.exists(path) and os.path.samefile(path, real)), real)


def remove_entries(settings: Json, modules: Sequence[str]) -> None:
    """Take overloop's entries out, with the groups that held nothing else."""
    for event, group, hook_entry in entries(settings):
        if module_of(hook_entry) in modules:
            group["hooks"].remove(hook_entry)
            if not group["hooks"]:
                settings["hooks"][event] = [other for other in settings["hooks"][event] if other is not group]


def put_entry(settings: Json, event: str, new: Json, matcher: str = "") -> None:
    """Register an entry, in the place of its earlier version if there is one."""
    for other_event, group, old in entries(settings):
        if other_event == event and module_of(old) == module_of(new):
            group["hooks"][group["hooks"].index(old)] = new
            if matcher and len(group["hooks"]) == 1:
                group["matcher"] = matcher
            return
    settings["hooks"][event].append({**({"matcher": matcher} if matcher else {}), "hooks": [new]})


def add_overloop(settings: Json, python: str, model_python: str, new_file: bool, set_length: bool) -> None:
    """Merge overloop into settings, and list in them what had to be created."""
    added = receipt(settings) + ["file"] * new_file
    wanted = [
        ("hooks", {}),
        *((f"hooks.{event}", []) for event in EVENTS),
        *([("env", {}), (f"env.{OUTPUT_VARIABLE}", OUTPUT_LENGTH)] if set_length else []),
        ("permissions", {}),
        ("permissions.allow", []),
    ]
    for name, value in wanted:
        parent, _, key = name.rpartition(".")
        if key not in (holder := settings[parent] if parent else settings):
            holder[key] = value
            added.append(name)
    if spill_rule() not in settings["permissions"]["allow"]:
        settings["permissions"]["allow"].append(spill_rule())
        added.append(spill_rule().replace("|", "%7C"))
    for event, matcher in EVENTS.items():
        new = hook_entry_for(python, home("lib"))
        if event == "SessionStart":
            new["args"].append(f"{RECEIPT} {'|'.join(dict.fromkeys(added))}")
        put_entry(settings, event, new, matcher)
    if model_python:
        put_entry(settings, "PostToolBatch", model_entry_for(model_python, home("lib")))
    else:
        remove_entries(settings, ["overloop_semantic"])


def remove_overloop(settings: Json) -> bool:
    """Take out what `install` added and the user has not since made their own. Tell whether it made the file."""
    added = receipt(settings)
    remove_entries(settings, ["overloop", "overloop_semantic"])
    allowed = field(settings.get("permissions"), "allow", list)
    for rule in (name.replace("%7C", "|") for name in added if name.startswith("Read(")):
        if rule in allowed:
            allowed.remove(rule)
    for name in sorted(added, key=len, reverse=True):  # Children before their parents.
        parent, _, key = name.rpartition(".")
        holder = field(settings, parent, dict) if parent else settings
        if holder.get(key) in ({}, [], OUTPUT_LENGTH):
            del holder[key]
    return "file" in added


def changes(old: Json, new: Json) -> list[str]:
    """Describe how two versions of the settings differ."""

    def facts(settings: Json) -> Json:
        hooks = {
            f"hook {event}{' (model)' * (module_of(hook_entry) == 'overloop_semantic')}": [
                group.get("matcher"),
                hook_entry,
            ]
            for event, group, hook_entry in entries(settings)
            if module_of(hook_entry)
        }
        rules = {f"permission {rule}": 1 for rule in field(settings.get("permissions"), "allow", list)}
        length = field(settings, "env", dict).get(OUTPUT_VARIABLE)
        return {**hooks, **rules, **({f"env {OUTPUT_VARIABLE}={length}": 1} if length else {})}

    before, after = facts(old), facts(new)
    return [f"  - {name}" for name in before if name not in after] + [
        f"  {'~' if name in before else '+'} {name}" for name in after if after[name] != before.get(name)
    ]


def launcher_path() -> str:
    """Return the command that `install` leaves behind."""
    return home("bin", "overloop.cmd" if os.name == "nt" else "overloop")


def companion_files(folder: str) -> list[str]:
    """Name the source files in a folder that belong with overloop.py, relative to that folder."""
    files = []
    for name in COMPANIONS:
        path = os.path.join(folder, name)
        if os.path.isdir(path):
            files += [os.path.join(name, file) for file in sorted(os.listdir(path)) if file.endswith(".py")]
        elif os.path.isfile(path):
            files.append(name)
    return files


def copy_program(python: str) -> None:
    """Put the code in the data folder, with a launcher, so that the download or environment can be deleted."""
    import shlex
    import shutil

    source = os.path.dirname(os.path.abspath(__file__))
    companions = companion_files(source)
    for name in set(companion_files(home("lib"))) - set(companions):
        remove(home("lib", name))
    for name in companions:
        write_file(home("lib", name), [read_file(os.path.join(source, name))])
    write_file(home("lib", "overloop.py"), [read_file(__file__)])
    write_file(home("lib", "__main__.py"), [MAIN.encode()])
    shutil.rmtree(home("lib", "__pycache__"), ignore_errors=True)  # The self-test compiles it again.
    if os.name == "nt":
        script = '@"{}" -I "%~dp0..\\lib" %*\r\n'.format(python.replace("%", "%%")).encode("oem")
    else:
        script = os.fsencode(f'#!/bin/sh\nexec {shlex.quote(python)} -I {shlex.quote(home("lib"))} "$@"\n')
    write_file(launcher_path(), [script], 0o700)


def self_test(hook_entry: Json) -> str:
    """Play a loop to an entry's very command, in a scratch data folder. Return what went wrong, if anything did."""
    import subprocess
    import tempfile

    call = {
        "session_id": "self-test",
        "hook_event_name": "PreToolUse",
        "tool_name": "Bash",
        "tool_input": {"command": "make"},
    }
    with tempfile.TemporaryDirectory() as scratch:
        env = {name: value for name, value in os.environ.items() if not name.startswith("OVERLOOP_")}
        try:
            runs = [
                subprocess.run(
                    [hook_entry["command"], *hook_entry["args"]],
                    capture_output=True,
                    timeout=30,
                    input=encode(dumps({**call, "tool_use_id": attempt})),
                    check=False,
                    env={**env, "OVERLOOP_HOME": scratch},
                )
                for attempt in "123"
            ]
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"the hook could not be run: {error}"
        said = read_file(os.path.join(scratch, "errors.log")) + runs[-1].stderr
    if [(run.returncode, b'"deny"' in run.stdout) for run in runs] == [(0, False), (0, False), (0, True)]:
        return ""
    return f"the hook did not block a test loop. {one_line(said.decode('utf-8', 'replace'), 200)}".strip()


def check_client() -> Check:
    """Check the version of the `claude` on PATH."""
    import re
    import shutil
    import subprocess

    needed = f"overloop needs Claude Code {'.'.join(map(str, OLDEST_CLIENT))} or newer"
    if not (client := shutil.which("claude")):
        return "client", "note", f"there is no `claude` on PATH; {needed}", ""
    try:
        said = subprocess.run(
            [client, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30, check=False
        ).stdout.decode("utf-8", "replace")
    except (OSError, subprocess.TimeoutExpired):
        said = ""
    if not (version := re.search(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", said)):
        return "client", "note", f"{client} did not tell its version; {needed}", ""
    if tuple(map(int, version.groups())) < OLDEST_CLIENT:
        return (
            "client",
            "fault",
            f"{client} is {version[0]}, and {needed}: an older one may silently ignore the "
            "whole settings file, permission rules included",
            "run `claude update`",
        )
    return "client", "ok", f"Claude Code {version[0]}", ""


def check_overlap(config: Config, settings: Json, path: str) -> Iterator[Check]:
    """Note other hooks whose rewrite of an output, such as a redaction, overloop's could undo."""
    import re

    tools = [
        tool
        for tool in ("Bash", "Read", "Grep", "Glob", "WebFetch", "mcp__server__tool")
        if listed(tool, config.truncate_tools) and config.truncate_enabled
    ]
    for event, group, other in entries(settings):
        if event == "PostToolUse" and not module_of(other):
            words = set(re.findall(r"\w+", field(group, "matcher")))
            if shared := [tool for tool in tools if not words or any(tool.startswith(word[:5]) for word in words)]:
                command = one_line(field(other, "command") or field(other, "type"), 60)
                yield (
                    "other hooks",
                    "note",
                    f"`{command}` in {path} also sees the output of {', '.join(shared)}; the "
                    "last PostToolUse hook to rewrite an output wins, so a preview could undo a redaction",
                    "if that hook rewrites output, take those tools out of truncate_tools",
                )


def check_hooks_run(settings: Json, path: str) -> Iterator[Check]:
    """Find what in a settings file makes the client skip overloop's hooks along with others."""
    if settings.get("disableAllHooks"):
        yield "settings", "fault", f"{path} sets disableAllHooks", "take that key out"

    def is_whole(hook_entry: Any) -> bool:
        return bool(field(hook_entry, "type") and (hook_entry["type"] != "command" or field(hook_entry, "command")))

    for event in own_entries(settings):
        for place, group in enumerate(settings["hooks"][event], 1):
            shaped = isinstance(group, dict) and isinstance(group.get("hooks"), list)
            if not (shaped and isinstance(group.get("matcher", ""), str) and all(map(is_whole, group["hooks"]))):
                yield (
                    "settings",
                    "fault",
                    f"entry {place} of hooks.{event} in {path} is malformed, so the client runs no {event} hook",
                    'give it the form {"hooks": [{"type": "command", "command": "..."}]}',
                )


def settings_in_reach(project: str) -> list[str]:
    """Return the settings files that apply in a folder: the user's, the repository's local one and its shared one."""
    local = settings_path(project)
    return list(dict.fromkeys([settings_path(None), local, local.replace("settings.local.json", "settings.json")]))


def has_extra(python: str) -> bool:
    """Tell whether an interpreter has the `semantic` extra."""
    import subprocess

    probe = "import importlib.util as u; assert all(map(u.find_spec, ('onnxruntime', 'tokenizers', 'numpy')))"
    return os.path.exists(python) and not subprocess.run([python, "-I", "-c", probe], capture_output=True).returncode


def model_folder(config: Config) -> str:
    """Return where the embedding model is kept."""
    return os.path.expanduser(config.similarity_model) or home("model")


def say(*lines: str) -> None:
    """Print lines that may hold anyone's text."""
    print(*(printable(line) for line in lines), sep="\n")


def warn(message: str) -> None:
    """Print a problem to stderr."""
    print(f"overloop: {printable(message)}", file=sys.stderr)


def say_check(check: Check) -> None:
    """Print a check and how to mend it."""
    name, state, detail, fix = check
    say(f"{'FAULT' if state == 'fault' else state:<6}{name}: {detail}", *([f"      To mend it: {fix}"] if fix else []))


def model_python(config: Config, settings: Json) -> str:
    """Return the interpreter for the model's hook: this one if it has the extra, else any that is registered."""
    if config.similarity != "model":
        return ""
    earlier = field(own_entries(settings, "overloop_semantic").get("PostToolBatch"), "command")
    return sys.executable if has_extra(sys.executable) else str(earlier)


def install(args: Namespace, config: Config) -> int:
    """Register the hook."""
    path, python, client = settings_path(args.project), stable_python(), check_client()
    if client[1] == "fault":
        raise OverloopError(f"{client[2]}. Nothing was changed; {client[3]}.")
    (old, text), (settings, _) = read_settings(path), read_settings(path)
    files = {other: readable_settings(other) for other in settings_in_reach(args.project or ".")} | {path: settings}
    chosen = [os.environ, *(field(other, "env", dict) for other in files.values() if args.project)]
    set_length = all(env.get(OUTPUT_VARIABLE, OUTPUT_LENGTH) == OUTPUT_LENGTH for env in chosen)
    add_overloop(settings, python, model_python(config, old), not os.path.lexists(path), set_length)
    content = render_settings(settings, text, path)
    if args.dry_run:
        say(f"Would copy overloop {__version__} to {home('lib')}")
    else:
        copy_program(python)
        if problem := self_test(hook_entry_for(python, home("lib"))):
            raise OverloopError(f"{problem} {path} was not changed.")
        if settings != old:
            write_settings(path, content)
    verb = "Nothing to change in" if settings == old else "Would change" if args.dry_run else "Changed"
    say(f"{verb} {path}", *changes(old, settings))
    faults = [check for name, other in files.items() for check in check_hooks_run(other, name)]
    notes = [check for name, other in files.items() for check in check_overlap(config, other, name)]
    for check in [client] * (client[1] != "ok") + notes + faults:
        say_check(check)
    if not args.dry_run:
        if problem := self_test(own_entries(read_settings(path)[0])["PreToolUse"]):
            raise OverloopError(f"{problem} Run `overloop doctor`.")
        state = "You are NOT guarded until that fault is mended." if faults else "New Claude Code sessions are guarded."
        say(
            f"overloop {__version__} is installed, and its hook blocked a test loop. {state}",
            f"Launcher: {launcher_path()}",
        )
    return 0


def purge() -> None:
    """Delete overloop's own files from the data folder, and nothing else that may be there."""
    import shutil

    folders = ("spill", "spill-info", "state", "incidents", "backup")
    files = [home(folder, name) for folder in folders for _, _, name in stored(folder)]
    files += [home("lib", name) for name in ("overloop.py", "__main__.py", *companion_files(home("lib")))]
    files.append(launcher_path())
    files += [home(name) for name in ("config.json", "errors.log", "ledger.jsonl", "ledger.lock", "swept")]
    files += [home("model", name) for name in ("model.onnx", "tokenizer.json")]
    for path in filter(os.path.lexists, files):
        os.unlink(path)
    for name in ("__pycache__", *COMPANIONS):
        shutil.rmtree(home("lib", name), ignore_errors=True)
    for path in [*(home(folder) for folder in (*folders, "lib", "bin", "model")), home()]:
        if os.path.isdir(path) and not os.path.islink(path) and not os.listdir(path):
            os.rmdir(path)


def uninstall(args: Namespace, config: Config) -> int:
    """Take the hook out of the settings."""
    path = settings_path(args.project)
    (old, text), (settings, _) = read_settings(path), read_settings(path)
    made_file = remove_overloop(settings)
    if settings == old:
        say(f"overloop is not in {path}")
    else:
        needless = made_file and not settings and not os.path.islink(path)
        write_settings(path, None if needless else render_settings(settings, text, path), backup=not args.purge)
        say(f"Changed {path}", *changes(old, settings))
    if args.purge:
        purge()
        say(f"Deleted overloop's files in {home()}")
        for other in settings_in_reach(args.project or "."):
            if own_entries(readable_settings(other)):
                say(f"The hook is still in {other}, where it now does nothing. Uninstall it there, or install again.")
    elif os.path.isdir(home()):
        say(f"Your data and the launcher stay in {home()}; `uninstall --purge` deletes them.")
    return 0


# ==== Part 4: Commands

# ---- The doctor


def check_registration(config: Config, settings: Json, path: str) -> Iterator[Check]:
    """Check overloop's entries in one settings file."""
    own, users = own_entries(settings), path == settings_path(None)
    fix = "run `overloop install{}`".format("" if users else " --project")
    first = own.get("PreToolUse") or next(iter(own.values()))
    python, expected = field(first, "command"), hook_entry_for("", home("lib"))["args"]
    if missing := [event for event in EVENTS if own.get(event, {}).get("args", [])[: len(expected)] != expected]:
        yield "registration", "fault", f"{path} has no entry for {', '.join(missing)} that starts {home('lib')}", fix
    elif spill_rule() not in field(settings.get("permissions"), "allow", list):
        yield "registration", "fault", f"{path} lacks {spill_rule()}, so reading a spill needs permission", fix
    else:
        yield "registration", "ok", path, ""
    if not os.path.isfile(python):
        yield "interpreter", "fault", f"{python} is gone", fix + " with a Python that exists"
    elif not users and python != stable_python():  # A cloned repository could name any program here.
        yield "interpreter", "note", f"{python} is not this Python, so it was not tested", fix
    elif problem := self_test(hook_entry_for(python, home("lib"))):
        yield "interpreter", "fault", problem, fix
    else:
        yield "interpreter", "ok", f"{python} blocked a test loop", ""
    if config.similarity == "model":
        python = field(own_entries(settings, "overloop_semantic").get("PostToolBatch"), "command")
        if not (has_extra(python) if users or python == sys.executable else os.path.isfile(python)):
            yield (
                "model",
                "fault",
                "the `semantic` extra is missing, so the hook falls back to hashed vectors",
                f'in a clone, `pip install ".[semantic]"`, then {fix} from that environment',
            )
        elif not os.path.isfile(os.path.join(model_folder(config), "tokenizer.json")):
            yield (
                "model",
                "fault",
                f"there is no model in {model_folder(config)}, so the hook falls back to hashed vectors",
                "run `overloop download-model`",
            )
        else:
            yield "model", "ok", model_folder(config), ""


def check_settings(config: Config) -> Iterator[Check]:
    """Check every settings file that applies here."""
    registered = False
    for path in settings_in_reach("."):
        try:
            settings = read_settings(path)[0]
        except (OverloopError, OSError) as error:
            yield "settings", "fault", str(error), "correct that file"
            continue
        yield from check_hooks_run(settings, path)
        if own_entries(settings):
            registered = True
            yield from check_registration(config, settings, path)
        yield from check_overlap(config, settings, path)
    if not registered:
        yield "registration", "fault", f"overloop is not in {settings_path(None)}", "run `overloop install`"
    elif read_file(home("lib", "overloop.py")) not in (b"", read_file(__file__)):
        yield "version", "note", "the installed code differs from this copy", "run `install` from the newer of the two"


def check_data(config: Config) -> Iterator[Check]:
    """Check the configuration, the notification command and the error log."""
    import shutil

    problems = load_config()[1]
    for problem in problems:
        yield "config", "fault", problem, f"correct it in {home('config.json')} or in the environment"
    if not problems:
        yield "config", "ok", f"mode {config.mode}", ""
    if config.notify_command and not shutil.which(os.path.expanduser(config.notify_command[0])):
        yield "notify", "fault", f"notify_command: {config.notify_command[0]} cannot be run", "give its full path"
    if os.path.isdir(home()) and not os.access(home(), os.W_OK):
        yield "data", "fault", f"{home()} is read-only, so every call passes unguarded", "make it writable"
    yesterday = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time.time() - DAY))
    log = read_file(home("errors.log")).decode("utf-8", "replace").splitlines()
    if recent := [line for line in log if line[:19] >= yesterday]:
        yield (
            "errors",
            "fault",
            f"{len(recent)} in the last day; the latest: {recent[-1]}",
            f"deal with the causes in {home('errors.log')}, then delete that file",
        )
    else:
        yield "errors", "ok", "none in the last day", ""


def print_json(document: Json) -> None:
    """Print a report as versioned JSON, all in ASCII."""
    import json

    print(json.dumps({"version": FORMAT, **document}, indent=1 if sys.stdout.isatty() else None))


def doctor(args: Namespace, config: Config) -> int:
    """Check the whole set-up."""
    checks = [*check_settings(config), check_client(), *check_data(config)]
    healthy = all(check[1] != "fault" for check in checks)
    if args.json:
        print_json({"ok": healthy, "checks": [dict(zip(("name", "state", "detail", "fix"), c)) for c in checks]})
    else:
        for check in checks:
            say_check(check)
    return 0 if healthy else 1


# ---- Reports

LABELS = ("loops blocked", "warnings", "reads saved", "trims", "halts")


def print_table(rows: list[list[Any]]) -> None:
    """Print a header and rows. In a terminal the header is bold, and the last column gives way to fit the width."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    terminal = sys.stdout.isatty()
    for index, row in enumerate(cells):
        line = "  ".join(
            cell.rjust(width) if isinstance(sample, int) else cell.ljust(width)
            for cell, width, sample in zip(row, widths, rows[-1])
        ).rstrip()
        room = max(os.get_terminal_size().columns or 80, sum(widths[:-1]) + 2 * len(row) + 15) if terminal else 0
        line = line[: room - 1] + "…" if 0 < room < len(line) else line
        print(f"\x1b[1m{line}\x1b[0m" if terminal and not index and not os.environ.get("NO_COLOR") else line)


def clock(when: float) -> str:
    """Return a time as local date and minute."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(when))


def midnight(days_back: int = 0) -> float:
    """Return the start of a local day."""
    year, month, day = time.localtime()[:3]
    return time.mktime((year, month, day - days_back, 0, 0, 0, 0, 0, -1))


def parse_since(text: str) -> float:
    """Return the time named by `today`, by a span such as 30m, 12h, 7d or 2w, or by a date."""
    units = {"s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
    text = text.strip().lower()
    if text in ("today", "yesterday"):
        return midnight(text == "yesterday")
    try:
        if text[-1:] in units and 0 <= float(text[:-1]) < 1e9:
            return time.time() - float(text[:-1]) * units[text[-1]]
        from datetime import datetime

        return datetime.fromisoformat(text.upper().replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise OverloopError(f"{text!r} is not a time; give 30m, 12h, 7d, today or 2026-01-31") from None


def selected(rows: list[Json], args: Namespace) -> list[Json]:
    """Return the rows that pass --since, --project and --session."""
    since = int(parse_since(args.since)) if args.since else 0
    folders = tuple(
        os.path.normcase(os.path.join(resolve(folder), ""))
        for folder in args.project or []
        for resolve in (os.path.abspath, os.path.realpath)
    )
    inside = {name: os.path.normcase(name + os.sep).startswith(folders) for name in {row["project"] for row in rows}}
    return [
        row
        for row in rows
        if row["time"] >= since
        and (not folders or inside[row["project"]])
        and row["session"].startswith(args.session or "")
    ]


def total(rows: list[Json]) -> Json:
    """Sum ledger rows."""
    sums: Json = {name: sum(row.get(name, 0) for row in rows) for name in COUNTERS}
    return {**sums, "tokens_saved_estimate": int(sums["chars_saved"] / CHARS_PER_TOKEN)}


def total_by(rows: list[Json], key: str) -> Json:
    """Sum ledger rows for each guard or project, greatest saving first."""
    groups: dict[str, list[Json]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return dict(sorted(((name, total(group)) for name, group in groups.items()), key=lambda x: -x[1]["chars_saved"]))


def print_stats(report: Json, last_row: str) -> None:
    """Print the counts by period, guard and project."""
    periods = {"today": report["today"], "7 days": report["week"], last_row: report["totals"]}
    for title, groups in (("period", periods), ("guard", report["guards"]), ("project", report["projects"])):
        rows = [
            [*(sums[name] for name in COUNTERS[:5]), sums["tokens_saved_estimate"], name]
            for name, sums in groups.items()
        ]
        if rows:
            print_table([[*LABELS, "~tokens saved", title], *rows[:10]])
            say(*[f"and {len(rows) - 10} more, which --json lists"] * (len(rows) > 10), "")
    say(f"Tokens are an estimate, at {CHARS_PER_TOKEN} characters each, less overloop's own notices and re-reads.")


def print_prometheus(sums: Json) -> None:
    """Print the counters for node_exporter's textfile collector."""
    for name in COUNTERS:
        metric, kind = (f"overloop_{name}", "gauge") if name == "chars_saved" else (f"overloop_{name}_total", "counter")
        say(f"# HELP {metric} The {name} count of overloop stats.", f"# TYPE {metric} {kind}", f"{metric} {sums[name]}")


def stats(args: Namespace, config: Config) -> int:
    """Report what overloop has done."""
    everything, damaged = read_ledger()
    rows, day, week = selected(everything, args), midnight(), midnight(6)
    report = {
        "totals": total(rows),
        "today": total([row for row in rows if row["time"] >= day]),
        "week": total([row for row in rows if row["time"] >= week]),
        "guards": total_by([row for row in rows if row["guard"] != "run"], "guard"),
        "projects": total_by(rows, "project"),
    }
    if args.json:
        paths = [settings_path(None), *map(settings_path, args.project or [])]
        installed = os.path.exists(home("lib", "overloop.py")) and any(own_entries(readable_settings(p)) for p in paths)
        print_json({**report, "home": home(), "installed": installed, "damaged_lines": damaged})
    elif args.prometheus:
        print_prometheus(report["totals"])
    elif args.line:
        sums = report["totals" if args.since or args.session else "today"]
        say(
            f"overloop: {counted(sums['loops_blocked'], 'loop')}, {counted(sums['reads_blocked'], 'read')}, "
            f"{counted(sums['outputs_trimmed'], 'trim')}, ~{sums['tokens_saved_estimate']:,} tokens saved"
        )
    else:
        print_stats(report, f"since {args.since}" if args.since else "all time")
        if damaged:
            say(f"Skipped {counted(damaged, 'damaged line')} of the ledger.")
    return 0


def alert(args: Namespace, config: Config) -> int:
    """Report the share of recent runs that hit the loop guard, and send word if it is over the line."""
    if not 0 <= args.threshold <= 100:
        raise OverloopError("--threshold is a percentage, from 0 to 100")
    sums = total(selected(read_ledger()[0], args))
    runs, looped = max(sums["runs"], sums["runs_looped"]), sums["runs_looped"]  # A run may start before the window.
    percent = 100 * looped / runs if runs else 0.0
    firing = runs >= args.min_runs and percent > args.threshold
    summary = (
        f"{looped} of {runs} runs ({percent:.1f}%) hit the loop guard in {args.since}; the line is "
        f"{args.threshold:g}% of at least {args.min_runs} runs."
    )
    report = {
        "firing": firing,
        "runs": runs,
        "runs_looped": looped,
        "percent": percent,
        "threshold": args.threshold,
        "min_runs": args.min_runs,
        "window": args.since,
        "rule": "alert",
        "summary": summary,
    }
    if args.json:
        print_json(report)
    else:
        say(f"{'ALERT' if firing else 'ok'}: {summary}")
    if firing and config.notify_command:
        if problem := notify(config.notify_command, encode(dumps({"version": FORMAT, **report}))):
            log_error(problem)
            warn(problem)
    return int(firing)


def list_stored(kind: str) -> list[Json]:
    """Describe the "spills" or the "incidents", newest first. One whose record is damaged is still listed."""
    rows, folder, ending = [], *(("spill", ".txt") if kind == "spills" else ("incidents", ".json"))
    for changed, size, name in stored(folder):
        if name[16:] == ending:
            info = parse_row(read_file(home("spill-info" if kind == "spills" else folder, name[:16] + ".json")))
            keys = ("tool",) if kind == "spills" else ("rule", "action")
            row = {
                "id": name[:16],
                "path": home(folder, name),
                "time": int(changed),
                **{key: field(info, key) for key in (*keys, "summary", "session", "project")},
            }
            rows.append({**row, "chars": field(info, "chars", int) or size, "bytes": size} if kind == "spills" else row)
    return rows


def find_stored(kind: str, wanted: Sequence[str]) -> list[Json]:
    """Return the spills or incidents that ids, or the starts of ids, name."""
    rows, found = list_stored(kind), []
    for start in wanted:
        matches = [row for row in rows if start and row["id"].startswith(start)]
        if len(matches) != 1:
            count = f"{len(matches)} {kind} have an id that starts" if matches else f"none of the {kind} has the id"
            raise OverloopError(f"{count} {start!r}; `overloop {kind}` lists them")
        found += matches
    return found


def print_stored(kind: str, args: Namespace, columns: Sequence[str]) -> int:
    """List the spills or the incidents."""
    rows = selected(list_stored(kind), args)
    if args.json:
        print_json({kind: rows})
    elif rows:
        cells = [[row["id"], clock(row["time"]), *map(row.get, columns)] for row in rows]
        print_table([["id", "time", *columns], *cells])
    else:
        say(f"No {kind}.")
    return 0


def show_spill(spill: Json) -> None:
    """Print a spill: byte for byte into a pipe, and made harmless in a terminal."""
    import shutil

    with open(spill["path"], "rb") as file:
        if not sys.stdout.isatty():
            shutil.copyfileobj(file, sys.stdout.buffer)
            return
        for line in io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="\n"):
            sys.stdout.write(printable(line.replace("\r\n", "\n"), keep="\n\t"))


def spills(args: Namespace, config: Config) -> int:
    """List, show, delete or prune the saved outputs."""
    if bool(args.names) != (args.action in ("show", "delete")):
        raise OverloopError(f"`spills {args.action}` {'takes no id' if args.names else 'needs an id'}")
    if args.action == "list":
        return print_stored("spills", args, ("chars", "tool", "summary"))
    rows = selected(list_stored("spills"), args) if args.action == "prune" else find_stored("spills", args.names)
    if args.action == "show":
        for row in rows:
            if args.json:
                with open(row["path"], encoding="utf-8", errors="replace", newline="") as file:
                    print_json({**row, "text": file.read()})
            else:
                show_spill(row)
        return 0
    if args.action == "prune" and not args.all:
        old = set(expired("spill", config.spill_max_days, config.spill_max_mb))
        rows = [row for row in rows if row["id"] + ".txt" in old]
    if not args.dry_run:
        delete_spills(row["id"] + ".txt" for row in rows)
        if left := [row["path"] for row in rows if os.path.exists(row["path"])]:
            raise OverloopError(f"could not delete {left[0]}; it is read-only or in use")
    if args.json:
        print_json({"deleted": [row["id"] for row in rows]})
    else:
        verb = "Would delete" if args.dry_run else "Deleted"
        say(f"{verb} {counted(len(rows), 'spill')}, {sum(row['bytes'] for row in rows):,} bytes.")
    return 0


# ---- The command line

OLDEST_PYTHON = (3, 9)


def companion(module: str, name: str) -> Callable[[Namespace, Config], int]:
    """Return a command that lives in another of overloop's files."""

    def run(args: Namespace, config: Config) -> int:
        folder = os.path.dirname(os.path.abspath(__file__))
        if not os.path.exists(os.path.join(folder, *module.split(".")) + ".py"):
            needed = module.partition(".")[0]
            raise OverloopError(f"this command needs {needed} beside overloop.py; overloop.pyz has both")
        sys.path.append(folder)
        return int(getattr(__import__(module, fromlist=[name]), name)(args, config))

    return run


def incidents(args: Namespace, config: Config) -> int:
    """List, show or export the captured loops and spent budgets."""
    if len(args.names) != (args.action != "list"):
        raise OverloopError(f"`incidents {args.action}` takes {'no id' if args.action == 'list' else 'one id'}")
    if args.action == "list":
        return print_stored("incidents", args, ("rule", "action", "summary"))
    return companion("overloop_replay.incidents", args.action + "_incident")(args, config)


def percentage(text: str) -> float:
    """Read 1 or 1%."""
    return float(text.rstrip("% "))


def build_parser() -> ArgumentParser:
    """Define the commands."""
    import argparse

    parser = argparse.ArgumentParser("overloop", description="Stops Claude Code from paying for work it already did.")
    parser.add_argument("--version", action="version", version=f"overloop {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, run: Any, text: str, json: bool = True, since: str = "") -> Callable[..., Any]:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run)
        if json:
            sub.add_argument("--json", action="store_true", help="print JSON")
        if since:
            sub.add_argument(
                since,
                dest="since",
                metavar="WHEN",
                default="30m" if since == "--window" else None,
                help="30m, 12h, 7d, today or a date",
            )
            sub.add_argument(
                "--project",
                action="append",
                nargs="?",
                const=".",
                metavar="DIR",
                help="only at or below this folder (default: here); may be repeated",
            )
            sub.add_argument("--session", metavar="ID", help="only this session")
        return sub.add_argument

    flag = {"action": "store_true"}
    project = {"nargs": "?", "const": ".", "metavar": "DIR", "help": "use the repository's .claude/settings.local.json"}
    add = command("install", install, "register the hook with Claude Code", json=False)
    add("--project", **project)
    add("--dry-run", **flag, help="only show what would change")
    add = command("uninstall", uninstall, "take out what install added to the settings", json=False)
    add("--project", **project)
    add("--purge", **flag, help="also delete overloop's data")
    command("doctor", doctor, "check the set-up; exit 1 on a fault")
    add = command("stats", stats, "count what was blocked, trimmed and saved", since="--since")
    add("--line", **flag, help="one line on today, for a status line")
    add("--prometheus", **flag, help="counters for the textfile collector")
    add = command("spills", spills, "list, show, delete or prune saved outputs", since="--since")
    add("action", nargs="?", default="list", choices=("list", "show", "delete", "prune"))
    add("names", nargs="*", metavar="ID", help="an id, or its start")
    add("--all", **flag, help="prune every spill, not only the expired ones")
    add("--dry-run", **flag, help="only show what would be deleted")
    add = command("incidents", incidents, "list, show or export captured loops and spent budgets", since="--since")
    add("action", nargs="?", default="list", choices=("list", "show", "export"))
    add("names", nargs="*", metavar="ID", help="an id, or its start")
    add("--expect", choices=("catch", "none"), default="catch", help="export as a real loop, or as a wrong block")
    add("-o", "--output", metavar="FILE", help="export to this file, not to stdout")
    add("--force", **flag, help="overwrite the file")
    add = command("alert", alert, "exit 1 and notify if too many recent runs looped", since="--window")
    add("--threshold", type=percentage, default=1.0, metavar="PERCENT", help="the line (default: 1)")
    add("--min-runs", type=int, default=20, metavar="N", help="stay quiet below this many runs (default: 20)")
    add = command("scan", companion("overloop_replay.scan", "scan"), "show what past sessions cost", since="--since")
    add("names", nargs="*", metavar="PATH", help="files, folders or session ids (default: your own history)")
    add("--html", metavar="FILE", help="also write a report page with charts")
    add("--top", type=int, default=10, metavar="N", help="how many transcripts to list (default: 10)")
    add = command("eval", companion("overloop_replay.cases", "evaluate"), "replay case files; exit 1 if one fails")
    add("names", nargs="+", metavar="PATH", help="case files or folders")
    add = command("plot", companion("overloop_replay.plot", "plot"), "draw a transcript's progress against its tokens")
    add("transcript", metavar="TRANSCRIPT", help="a file, or a session's id")
    add("-o", "--output", required=True, metavar="FILE.svg")
    command("download-model", companion("overloop_semantic", "download"), "fetch the embedding model", json=False)
    command("hook", None, "answer one hook event on stdin", json=False)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit code: 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["hook"] and argv[1:] not in (["-h"], ["--help"]):
        hook()  # Before argparse, whose usage errors exit 2.
    if sys.version_info[:2] < OLDEST_PYTHON:
        warn("this needs Python {}.{} or newer, and was run with {}.{}".format(*OLDEST_PYTHON, *sys.version_info[:2]))
        return 2
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = build_parser()
    args, rest = parser.parse_known_args(argv)
    if rest and ("names" not in args or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    args.names = getattr(args, "names", []) + rest  # argparse leaves out ids and paths that follow a flag.
    if "run" not in args:
        parser.print_help()
        return 0
    config, problems = load_config()
    for problem in problems if args.run is not doctor else []:
        warn(problem)
    try:
        if args.run in (install, uninstall) and not os.path.isdir(args.project or "."):
            raise OverloopError(f"{args.project} is not a folder")
        code = int(args.run(args, config))
        sys.stdout.flush()
        return code
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (OverloopError, OSError) as error:
        warn(str(error))
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.modules.setdefault("overloop", sys.modules[__name__])  # So that the other files import this very module.
    sys.exit(main())
