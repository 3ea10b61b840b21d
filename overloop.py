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
    from re import Pattern
    from typing import Any, BinaryIO, Literal, TypeVar

    from typing_extensions import dataclass_transform

    T = TypeVar("T")
    Json = dict[str, Any]
else:

    def dataclass_transform(**options):  # It only tells a type checker how records are made.
        return lambda kind: kind


# The only names that other programs may rely on. All others can change in any release.
__all__ = ["__version__", "hook", "main"]
__version__ = "0.2.0"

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


def word_set(words: str) -> frozenset[str]:
    """Return the words of a table that is written as text. In it, `git+log` stands for `git log`."""
    return frozenset(word.replace("+", " ") for word in words.split())


def phrase_list(phrases: str) -> list[str]:
    """Return the phrases of a table that is written as text with commas. Spaces around each keep it to whole words."""
    return [f" {phrase.strip()} " for phrase in phrases.split(",")]


def mentions(text: str, phrases: Sequence[str]) -> bool:
    """Tell whether a text has one of some phrases."""
    words = f" {' '.join(words_of(text))} "
    return any(phrase in words for phrase in phrases)


def counted(number: int, noun: str) -> str:
    """Return "1 call" or "2,000 calls"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def times(number: int) -> str:
    """Return "once" or "3 times"."""
    return "once" if number == 1 else f"{number:,} times"


def newest(mapping: dict[str, T], key: str, value: T, limit: int) -> None:
    """Store an entry in a mapping that keeps only its `limit` most recent ones."""
    mapping.pop(key, None)
    mapping[key] = value
    while len(mapping) > limit:
        del mapping[next(iter(mapping))]


def listed(name: str, patterns: Sequence[str]) -> bool:
    """Tell whether a name is in a list of names and globs."""
    for glob in patterns:
        stem = glob.rstrip("*")
        if "*" in stem or "?" in stem or "[" in stem:
            from fnmatch import fnmatchcase

            if fnmatchcase(name, glob):
                return True
        elif name == glob or (stem != glob and name.startswith(stem)):
            return True
    return False


# ---- Types: what comes in

if TYPE_CHECKING:
    Mode = Literal["deny", "ask", "warn", "halt", "off"]
    Role = Literal["shell", "file-read", "search", "fetch", "edit", "poll", "question", "agent", "remote", "other"]
    Effect = Literal["noop", "read", "act", "edit"]
    # A call is "rejected" as invalid, "refused" by a permission rule or another hook, "declined" by the person,
    # "cancelled" along with another call, or "blocked" by overloop. None of these five ran.
    Status = Literal["running", "ok", "failed", "rejected", "refused", "declined", "cancelled", "blocked"]


@dataclass_transform(kw_only_default=True, eq_default=False)
class Record:
    """Named fields, given by keyword. Only those that were set are held, and stored from one event to the next."""

    nested: tuple[str, ...] = ()  # The fields that hold other records.

    def __init__(self, **fields: Any) -> None:
        self.__dict__ = fields


class Fresh:
    """A field's default that each record makes for itself, when the field is first used."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self.make = make

    def __set_name__(self, kind: type, name: str) -> None:
        self.name = name

    def __get__(self, record: Record, kind: type) -> Any:
        return vars(record).setdefault(self.name, self.make())


fresh: Callable[[Callable[[], Any]], Any] = Fresh


class Config:
    """The settings in force. docs/configuration.md explains each, and OPTIONS has the defaults."""

    mode: Mode
    loop_threshold: int
    loop_window: int
    loop_exclude_tools: list[str]
    loop_exclude_commands: list[str]
    dedup_enabled: bool
    dedup_tools: list[str]
    truncate_enabled: bool
    truncate_tools: list[str]
    truncate_max_chars: int | Literal["auto"]
    similarity: Literal["hashed", "off", "model"]
    similarity_threshold: float
    similarity_steps: int
    similarity_model: str
    budget_calls: int
    budget_tokens: int
    notify_command: list[str]
    summary: bool
    context_notice_tokens: int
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
    asks_for_content = False  # It names the file or the lines that it wants to see.
    prints_a_log = False  # It builds, tests, installs or lints, and does nothing else that prints.
    parts: Sequence[str] = ()  # The simple commands of a shell line.
    program = ""  # The one of them that does the work.
    writes_a_file = False
    depends_on_outside = False  # What it gives can change with no change in the project, as a server's answer can.
    leaves_a_process = False
    builds = False  # Some part of it builds, tests, installs or lints.
    hides_exit_code = False  # What follows that part, such as `| tail`, makes a failure look like a success.
    overrules = False  # The model says that this attempt will differ.
    task = ""  # What it hands to a subagent, and
    task_name = ""  # the model's short name for that.
    scheduled_prompt = ""
    waits = False  # It sleeps, polls, or looks at a background task's output.
    is_gesture = False  # It clicks or types in a browser or on a desktop.
    known_fingerprint = ""

    def __init__(self, tool: str, role: Role, arguments: Json, cwd: str) -> None:
        self.tool = tool
        self.role = role
        self.input = arguments  # Without any caption, which makes no difference to what the call does.
        self.cwd = cwd

    def fingerprint(self) -> str:
        """Return what is equal for two calls exactly when they are the same call."""
        self.known_fingerprint = self.known_fingerprint or digest(dumps([self.tool, self.cwd, self.input], sort=True))
        return self.known_fingerprint


class Survey(Record):
    """What one pass over an output of any size found."""

    fingerprint: str = ""
    chars: int = 0
    line_count: int = 0
    lines: dict[int, str] = fresh(dict)  # By number: all that are not blank, or of a huge output a sample.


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
    failure_name = ""  # In a case file, it stands for the words of a failure that is quoted only in part.
    cut_hint = ""  # If the host has cut a failure's output: how the model can see all of it.
    was_deduped = False  # The host has itself answered a re-read with a note.
    is_shown_later = False  # The call has run, but only the delivered message will have its text.
    needed_an_event = False  # Had the call run, an earlier event would have reported that.
    timed_out = False  # It hung, and was left to run in the background.
    background_id = ""
    subagent_id = ""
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
    process = ""  # It tells apart two copies of the host that have resumed one session.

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
    """A prompt has come that looks like the person's."""

    may_be_scheduled = True  # The host does not say who sent it.

    def __init__(self, text: str) -> None:
        self.text = text


class Notification(Event):
    """Something other than the person has spoken to the agent."""

    ended_task = ""

    def __init__(self, text: str = "") -> None:
        self.text = text


class TurnEnded(Event):
    """The agent has finished what it was asked."""


class HaltPossible(Event):
    """The host can end the turn now, which it could not when the call was starting."""


class Instruction(Event):
    """The person has typed one of overloop's own commands into the host."""

    def __init__(self, words: list[str]) -> None:
        self.words = words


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
    LoopCount = Literal["loops", "loops_blocked", "loop_warnings", "halts", "overruled", "runs", "runs_looped"]
    Count = Literal[LoopCount, "reads_blocked", "asked_again", "outputs_trimmed", "chars_saved", "notice_chars"]

SEVERITY: dict[Action, int] = {"replace": 0, "warn": 1, "ask": 2, "deny": 2, "halt": 3}
LEADS: dict[Action, str] = {"deny": "blocked. ", "halt": "the turn was ended. "}


class Finding(Record):
    """What a guard found, and what it wants done. The policy may change the action."""

    step_id = ""
    advice = ""  # For the model.
    subject = ""  # For the person: the call, if it is about one,
    brief = ""  # what is wrong with it,
    next_step = ""  # and what they can do.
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
        advice = self.advice
        if self.action == "warn" and self.guard != "budget":  # A warning may be wrong.
            advice = f"If that is expected, go on. If not: {advice}" if self.guard == "loop" else ""
        return f"overloop: {LEADS.get(self.action, '')}{self.summary} {advice}".rstrip()

    def title(self, width: int = 160) -> str:
        """Say what was found in the person's words, with the call shortened to fit."""
        if not self.subject:
            return self.brief or self.summary
        room = max(min(width - len(self.brief) - 3, 60), 12)
        subject = self.subject
        if len(subject) > room:
            subject = f"{subject[: room // 2]}…{subject[-((room - 1) // 2) :]}"
        return f"`{subject}` {self.brief}"

    def line(self, width: int = 200) -> str:
        """Return the words for the person."""
        lead = f"overloop: {LEADS.get(self.action, '')}"
        return f"{lead}{self.title(width - len(lead) - len(self.next_step) - 1)} {self.next_step}".rstrip()


class Replacement(Record):
    """Text that an output rule offers in place of an output."""

    notice = ""  # It goes beside the text, where a notice inside could be taken for content.
    brief = ""  # What the person is told of the call.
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

    def __init__(self, name: str, finding: Finding, is_new: bool, blocks: int) -> None:
        self.name = name
        self.finding = finding
        self.is_new = is_new
        self.blocks = blocks


class Decision(Record):
    """All that follows from an event: what to answer, and what to store."""

    nested = ("findings", "replacement")
    replacement: Replacement | None = None
    parting_words = ""  # Why the last run was halted, for a host that showed nothing at the time.
    instruction_output = ""
    event = ""  # The fingerprint of the event that it answers.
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
        self.is_fast = False


class Context:
    """How large an agent's context is, and what it costs to read once more."""

    def __init__(self, tokens: int = 0, dollars_a_step: float | None = None) -> None:
        self.tokens = tokens  # 0 if it is not known.
        self.dollars_a_step = dollars_a_step


class Check:
    """One thing that `doctor` has looked at."""

    def __init__(self, name: str, state: Literal["ok", "note", "fault"], detail: str, fix: str = "") -> None:
        self.name = name
        self.state = state
        self.detail = detail
        self.fix = fix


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
    answers_rereads = False  # It has a note of its own for a file that is read again.
    is_settings_hook = True  # And not a process that serves a whole session, as the plugin's does.
    shows_subagent_notes = True  # The person sees what a hook says to them from within a subagent.
    overrule_hint = ""
    control_hint = "`overloop why` explains; `overloop pause` turns it off."
    why_hint = "`overloop why` explains."
    compact_hint = "Compact or clear the conversation to make steps cheaper."
    next_steps: tuple[str, ...] = ()  # What the person must do after `install`,
    after_uninstall: tuple[str, ...] = ()  # and after `uninstall`.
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

    def owns(self, entry: Any) -> bool:
        """Tell whether a hook entry is overloop's, of any release."""
        raise NotImplementedError

    def self_test(self, registration: Registration) -> tuple[list[str], list[Json]]:
        """Return the command that an entry runs, and the payloads of a loop whose last call must be blocked."""
        raise NotImplementedError

    def checks(self, registration: Registration) -> list[Check]:
        """Look for what would keep the host from running the entries."""
        return []

    def is_present(self) -> bool:
        """Tell whether the host is on this machine."""
        return False

    def own_transcript(self, origin: Origin) -> str:
        """Return the file in which one agent's requests are recorded."""
        return origin.transcript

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
    is_paused = False

    def conceal(self, text: str, name: str = "") -> str:
        """Mask the secrets in a text, which may be the value of a named field."""
        return text

    def context(self) -> Context:
        """Find out how large the agent's context is. That takes a read of the disk, so it is asked for rarely."""
        return Context()

    def timestamp(self) -> str:
        """Return the time in the form that transcripts use."""
        return ""

    def look(self, call: Call) -> FileView:
        """Look at the file that a call would read."""
        raise NotImplementedError

    def has_changed(self, paths: Iterable[str], folder: str, since: float) -> bool:
        """Tell whether one of some files has been written since a time."""
        return False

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
NO_OPS = word_set("true false : echo printf sleep wait write-output write-host start-sleep")
VIEWERS = word_set("cat head tail nl sed diff jq git+diff git+show git+blame get-content gc select-object")
WATCHERS = word_set("ps pgrep df free date lsof ss netstat get-process get-date")  # They look at a moving machine.
READERS = (NO_OPS | VIEWERS | WATCHERS) | word_set("""
    cd pwd ls find grep egrep rg wc sort cut tr stat file which type du test [ for done fi
    git+status git+log git+grep git+ls-files git+ls-tree git+rev-parse git+rev-list git+diff-index git+diff-files
    get-childitem gci dir get-item get-location get-command select-string sls test-path resolve-path sort-object
    measure-object where-object format-table format-list out-string
""")
BRANCH_QUESTIONS = word_set("--show-current --list -a -r -v -vv")
WRITING_FLAGS = {"find": ("-delete", "-exec", "-ok", "-fprint", "-fls"), "git": ("--output",), "rg": ("--pre",)}
NETWORK = word_set("""
    curl wget http ssh scp rsync ping nc dig nslookup gh glab kubectl oc helm docker docker-compose podman aws gcloud az
    gsutil terraform vercel flyctl psql pg_isready mysql redis-cli mongosh grpcurl systemctl journalctl adb
    git+push git+pull git+fetch git+clone git+ls-remote invoke-webrequest invoke-restmethod iwr irm test-netconnection
""")
DETACHERS = word_set("start-process start-job setsid sbatch pm2")
WAIT_WORDS = word_set("sleep wait watch poll")

# A log is what these print,
LOG_PROGRAMS = word_set("""
    make gmake ninja cmake meson gcc cc clang rustc javac tsc msbuild xcodebuild webpack configure pytest unittest tox
    nox jest vitest mocha rspec phpunit prove bats ctest gotestsum eslint ruff mypy pyright flake8 pylint rubocop
    shellcheck golangci-lint clang-tidy pre-commit git+commit git+push ava jasmine tap karma cypress cucumber behave
    busted pest esbuild rollup biome stylelint pyrefly phpstan kotlinc scalac swiftc ghc
""") | {"g++", "c++", "clang++"}
# and what these print when they are given one of the jobs below. So does a shell script that is named after one.
DRIVERS = word_set("""
    npm yarn pnpm bun deno npx bunx uvx uv poetry pipenv pip conda coverage cargo go dotnet swift mix flutter dart zig
    mvn mvnw gradle gradlew bazel sbt apt apt-get brew gem bundle composer pod rake rails just task mise nx turbo next
    vite ng playwright docker podman bash sh cabal stack dune lein rebar3 ant hatch pdm pixi
""")
INTERPRETERS = word_set("python node ruby php perl lua rscript julia elixir")  # They print a log if they run a test.
TEST_FILE_MARKS = ("/test/", "/tests/", "/spec/", "_test.", ".test.", "_spec.", ".spec.")
LAUNCHERS = word_set("docker podman cargo go dotnet swift")  # After `run`, the words are for another program.
SCRIPT_JOBS = word_set("build rebuild compile test tests lint ci")  # A script named `check` or `sync` may do anything.
LOG_JOBS = SCRIPT_JOBS | word_set("""
    package assemble verify nextest check typecheck clippy vet install i add sync restore
""")
QUESTIONS = word_set("""
    --help help --version --list list ls -list doc view info show logs query why --dry-run --diff --collect-only --co
    --fixtures --json -E -S --showConfig --print-config inspect history config tree explain search describe expand
""")
QUIET = word_set("""
    cd pushd popd set-location export set source . mkdir rm touch chmod cp mv tee git+add for done fi nproc nvm
""")

PREFIXES = word_set("do then else if while until ! { } time sudo env nice nohup command exec timeout xargs")
HARMLESS = ("2>&1", ">&2", "2>/dev/null", "2> /dev/null", "&>/dev/null", ">/dev/null", "> /dev/null", "2>$null", "\\\n")
SHELL_CHARS = 4000  # A longer command is a script, and is not looked into.


def names_a_job(word: str) -> bool:
    """Tell whether a subcommand, a target or a shell script is named after building, testing or the like."""
    name = word.rpartition("/")[2].removesuffix(".sh").removesuffix(".ps1")
    is_file_or_script = "." in name or " " in name
    jobs = LOG_JOBS if name == word else SCRIPT_JOBS
    return not is_file_or_script and not jobs.isdisjoint(words_of(name.replace("-", " ")))


class Command:
    """One simple command of a shell line."""

    def __init__(self, separator: str, words: list[str]) -> None:
        self.separator = separator  # What stands before it. After ">" it is no command but a file that is written.
        self.words = words
        rest = [word for word in words if word != "--no-pager"]
        while rest and (rest[0] in PREFIXES or "=" in rest[0] or rest[0].rstrip("sm").isdigit()):
            del rest[0]
        while rest[:2] in (["git", "-C"], ["git", "-c"]):
            del rest[1:3]
        length = 2 if rest[:1] == ["git"] else 1
        self.program = " ".join(rest[:length]).lower()
        self.arguments = rest[length:]

    def name(self) -> str:
        """Return the program without its folder."""
        return self.program.rpartition("/")[2].removesuffix(".exe").removesuffix(".cmd").removesuffix(".bat")

    def subcommands(self) -> list[str]:
        """Return the first few arguments, up to the first flag."""
        words = []
        for word in self.arguments[:3]:
            if word.startswith("-"):
                break
            words.append(word)
        return words

    def only_reads(self) -> bool:
        """Tell whether the command is known to change nothing."""
        if self.separator == ">":
            return False
        lists_branches = self.program == "git branch" and set(self.arguments) <= BRANCH_QUESTIONS
        if lists_branches or self.arguments == ["--version"]:
            return True
        if self.program not in READERS:
            return False
        flags = [word for word in self.arguments if word.startswith("-")]
        if self.program == "sort":
            return not any("o" in flag for flag in flags)
        if self.program == "sed":  # A sed script can write files, so only the plain `sed -n 1,5p FILE` is known.
            is_plain = flags == ["-n"] and self.arguments[0] == "-n" and len(self.arguments) > 1
            return is_plain and not self.arguments[1].strip("0123456789,;$p ")
        return not any(flag.startswith(WRITING_FLAGS.get(self.program.split()[0], ())) for flag in flags)

    def waits(self) -> bool:
        """Tell whether the command sleeps or polls. A file that is merely named so does not count."""
        words = words_of(self.name().replace("-", " "))
        if self.program not in READERS:
            words += [*self.subcommands(), *(word[2:] for word in self.arguments if word.startswith("--"))]
        return not WAIT_WORDS.isdisjoint(words) or any(
            "sleep(" in word or "sleep " in word[:6] for word in self.arguments
        )

    def talks_to_outside(self) -> bool:
        """Tell whether the command asks a server or a moving machine, itself or through a wrapper or a script."""
        if self.program in READERS and not any("$(" in word for word in self.words):
            return self.program in WATCHERS
        words = " ".join(self.words).replace("$(", " ").split()
        return self.program in NETWORK or any(word.rpartition("/")[2].lower() in NETWORK for word in words)

    def detaches(self) -> bool:
        """Tell whether the command leaves a process running."""
        if self.name() in ("docker", "docker-compose", "podman", "tmux", "screen"):
            return any(word == "--detach" or word.startswith("-d") for word in self.arguments)
        return self.name() in DETACHERS

    def prints_a_log(self) -> bool:
        """Tell whether the command builds, tests, installs or lints. Anything else may print the answer."""
        name = self.name().rstrip("0123456789.-")  # As in python3.11 and gcc-12.
        if name.startswith("git "):  # Its other words may be a message.
            return name in LOG_PROGRAMS and "--dry-run" not in self.arguments
        is_dry_run = name == "make" and "-n" in self.arguments
        if is_dry_run or not QUESTIONS.isdisjoint(self.arguments) or self.program in READERS:
            return False
        if name in LOG_PROGRAMS:
            return True
        if name in ("python", "py") and "-m" in self.arguments:
            return Command(";", self.arguments[self.arguments.index("-m") + 1 :]).prints_a_log()
        if name in INTERPRETERS:
            script = next((word for word in self.arguments if not word.startswith("-")), "")
            is_test = any(mark in f"/{script}" for mark in TEST_FILE_MARKS)
            return is_test or self.arguments[:2] == ["manage.py", "test"] or "--test" in self.arguments[:1]
        if name not in DRIVERS:
            return "/" in self.program and names_a_job(self.program)
        places = [place for place, word in enumerate(self.arguments) if not word.startswith("-")][:4]
        if inner := [place for place in places if self.arguments[place] in LOG_PROGRAMS]:
            return Command(";", self.arguments[inner[0] :]).prints_a_log()
        if name in LAUNCHERS and ("run" in self.arguments or "exec" in self.arguments):
            return False
        return any(names_a_job(self.arguments[place]) for place in places[:3]) or (name == "yarn" and not places)

    def adds_nothing(self) -> bool:
        """Tell whether the command prints little or nothing of its own."""
        passes_on = self.separator == "|" and (
            self.program == "cat" or [self.program, *self.arguments[:1]] == ["grep", "-v"]
        )
        return self.separator == ">" or not self.program or self.program in QUIET | NO_OPS or passes_on


def split_shell(line: str) -> list[Command]:
    """Split a shell line roughly into its commands. One that is left running is followed by an "&" with no words."""
    for harmless in HARMLESS:
        line = line.replace(harmless, " ")
    pieces = [(";", [""])]
    quote = ""
    is_escaped = False
    is_comment = False
    for char in line.replace("||", ";").replace("&&", ";").replace("|&", "|").replace("&>", ">"):
        words = pieces[-1][1]
        starts_comment = char == "#" and not quote and not words[-1]
        is_comment = (is_comment or starts_comment) and char != "\n"
        if is_comment:
            continue
        if is_escaped or (char == "\\" and quote != "'"):
            words[-1] += char
            is_escaped = not is_escaped
        elif char in "'\"" and quote in ("", char):
            quote = "" if quote else char
        elif quote or char not in ";&|\n()> \t":
            words[-1] += char
        elif char in " \t":
            words.append("")
        else:
            pieces.append((char, [""]))
    commands = [Command(separator, list(filter(None, words))) for separator, words in pieces]
    return [command for command in commands if command.words or command.separator in ">&"]


def effect_of(line: str, commands: list[Command]) -> Effect:
    """Say what a shell line may do."""
    if len(line) > SHELL_CHARS or "$(" in line or "`" in line or "<<" in line:
        return "act"
    programs = {command.program for command in commands}
    if programs == {"cd"} or not all(command.only_reads() for command in commands):
        return "act"
    return "noop" if programs <= NO_OPS and "$" not in line and "*" not in line else "read"


def shows_content(commands: list[Command]) -> bool:
    """Tell whether a pipeline ends in content that a viewer was told to show."""
    is_viewing = False
    for command, following in zip(commands, [*commands[1:], Command(";", [])]):
        is_fed = is_viewing and command.separator == "|"
        has_subject = bool(command.arguments) or command.program.startswith("git ")
        is_viewing = command.program in VIEWERS and (has_subject or is_fed)
        if is_viewing and following.separator not in "|>":
            return True
    return False


def study_shell(call: Call, line: str) -> None:
    """Fill in what a shell line, in POSIX or PowerShell form, tells about its call."""
    commands = split_shell(line[:SHELL_CHARS].partition("<<")[0])
    working = [command for command in commands if not command.adds_nothing()]
    call.effect = effect_of(line, commands)
    call.parts = [" ".join(command.words) for command in commands]
    call.waits = any(command.waits() for command in commands if command.separator != ">")
    call.depends_on_outside = any(command.talks_to_outside() for command in working)
    is_detached = line.rstrip().endswith("&") or any(command.separator == "&" for command in commands[1:])
    call.leaves_a_process = is_detached or any(command.detaches() for command in commands)
    call.builds = any(command.prints_a_log() for command in working)
    call.hides_exit_code = call.builds and (commands[-1].separator == "|" or commands[-1].only_reads())
    call.writes_a_file = any(command.separator == ">" or "-i" in command.arguments[:1] for command in commands)
    wants_coverage = any(word.startswith(("--cov", "-cover")) for command in working for word in command.arguments)
    call.asks_for_content = shows_content(commands) or wants_coverage
    call.prints_a_log = bool(working) and all(command.prints_a_log() for command in working)
    if working:
        call.program = " ".join([working[0].name(), *filter(str.isalpha, working[0].subcommands()[:1])])


# ---- Trouble
#
# A tool prints much that changes from run to run, and no list of that noise can be complete. So overloop looks instead
# for the lines that report trouble. They are what a failure is known by, what a block quotes and what a preview keeps.
# These patterns run on other people's text: every repeat is bounded or anchored, and so is the length of a line.

# How much a line tells.
PASSING, PLAIN, VERDICT, DETAIL, CAUSE = range(-1, 4)
LINE_PATTERNS = {
    PASSING: r"""(?x)
        ^\s*(?: [✓✔√] | ok\b | PASS | ---\ PASS | ===\ RUN | \#\ Subtest | \[\ +OK\ )
        | (?<!not)[ .](?:ok|OK|PASSED|Passed)(?:\ [^:,A-Za-z]{0,14}(?:sec|m?s)?\W?)?$
    """,
    CAUSE: r"""(?x)
        ^E\ \ | (?: \b(?i:error|fatal|panic) | Error | Exception ) (?:\ ?\[?[A-Z]\w{0,30}\]?)? :(?!:)
        | \b(?i: panicked | assertion | failed\ asserting )\b | ^(?:\w{1,40}\.){1,9}[A-Z]\w{1,60}:\s
    """,
    DETAIL: r"""(?xi)
        \b(?: expected | received: | actual: | got: | want | undefined | unresolved | not\ found | no\ such | denied
            | refused | cannot | could\ not | unable\ to | timed\ out | segmentation\ fault )(?!\w)
    """,
    VERDICT: r"""(?x)
        (?<![/-])\b(?i: errors? | fail(?:s|ed|ing|ures?)? | fatal | traceback | exception | aborted | killed
            | fehler | erreur | ошибка )\b(?![/-]|\.\w)
        | ^\s*(?:not\ ok|\d+\)\ ) | ERR! | :\ \*\*\* | [✕✗✘✖×●❌] | 错误 | 失败 | エラー | 오류
    """,
}
NO_TROUBLE = r"(?i)\b(?:0|no) (?:error|fail)[a-z]{0,4}|\b(?:error|fail)[a-z]{0,4}[:= ] {0,9}0(?![\w.])"
# A summary that says that all went well.
SUCCESS = r"(?i)\b\d+ pass(?:ed|ing)\b|^ok\s+\D|^ok$|\bsuccess|^\s*finished\s+\W|\bbuilt in\b|^exit(?: code)?:? 0$"
# What differs between any two runs of one command.
VOLATILE = r"""(?x)
      \b\d{4}-\d\d-\d\d (?:[T_][\d:.+Z-]{1,30})?                        # a date
    | (?<![\w:.]) \d\d?:\d\d (?::\d\d)? (?:[.,]\d{1,9})? (?![\w:])      # a time
    | (?<![\w.]) (?:\d{1,9}[hm]){0,2} \d[\d.]{0,20}\ ?                  # a duration or a rate
      (?: ms/step | \w{0,9}/s | [nuµm]?s | secs? | seconds? | m | min | minutes | h )\b
    | \b0x[0-9a-fA-F]+ | \b(?:localhost|127\.0\.0\.1):\d{5}             # an address
    | (?<=[/\\]) (?:tmp|pip-|pytest-|go-build)[\w.-]+                   # a temporary name
"""
PLAIN_WORD = r"(?<![\w-])(?:[^\W\d]+(?:-[^\W\d]+)*(?![\w-])|\d+(?= (?:fail|error)))"
PLACE = r"""(?<![\w./\\-])((?:[A-Z]:)?[\w./\\-]{1,200}\.[A-Za-z]\w{0,9})\b(?:(?::|\(|",\ line\ )(\d+))?"""  # File, line
COLOUR = r"\x1b\[[0-9;?]{0,30}[A-Za-z]"
GRADED_CHARS = 400  # Of one line.
REPORT_LINES = 80
FAILURE_CHARS = 30000  # Of a longer failure only the two ends are read.
QUOTE_CHARS = 300


def pattern(source: str) -> Pattern[str]:
    """Compile a pattern. Only a failure or a long output pays for importing `re`."""
    import re

    return re.compile(source)


def screen_lines(text: str) -> list[str]:
    """Split a text into lines as a terminal leaves them: with no colour codes, and a progress bar at its last state."""
    lines = pattern(COLOUR).sub("", text).split("\n")
    return [line.rstrip().rpartition("\r")[2].rpartition("\b")[2] for line in lines]


def grades_of(lines: Iterable[str]) -> list[int]:
    """Grade each line by the first of the patterns that it matches. A count of no errors is no trouble."""
    searches = [(grade, pattern(source).search) for grade, source in LINE_PATTERNS.items()]
    no_trouble = pattern(NO_TROUBLE)
    texts = (no_trouble.sub("", line[:GRADED_CHARS]) for line in lines)
    return [next((grade for grade, search in searches if search(text)), PLAIN) for text in texts]


def report_at(first: int, lines: list[str], grades: list[int]) -> range:
    """Return the places of a report: a line of trouble, and the indented lines below it or the line after its colon."""
    end = first + 1
    last = min(first + REPORT_LINES, len(lines))
    while end < last and lines[end][0].isspace() and grades[end] != PASSING:
        end += 1
    return range(first, min(max(end, first + 2), last) if lines[first].endswith(":") else end)


def clipped(text: str, width: int) -> str:
    """Cut the middle out of a text that is too long."""
    return text if len(text) <= width else f"{text[: width * 2 // 3]}[…]{text[3 - width // 3 :]}"


def mask(text: str) -> str:
    """Return a text without its times, durations, rates, addresses and temporary names. Counts stay."""
    return pattern(VOLATILE).sub("#", "\n".join(screen_lines(text)))


def plain_words(text: str) -> str:
    """Keep of each line only the words that have no digit, so no number, id or hash, and any count of failures."""
    return "\n".join(" ".join(pattern(PLAIN_WORD).findall(line)) for line in text.split("\n"))


def ends_in_failure(text: str) -> bool:
    """Tell whether a text reports a failure, and no success after it. That stands in for an exit code."""
    lowered = text[-FAILURE_CHARS:].lower()
    if not any(stem in lowered for stem in ("err", "fail", "fatal", "panic", "assert", "exception", "not ok", "***")):
        return False  # So an ordinary call does without `re`.
    failure = pattern(f"(?x){LINE_PATTERNS[VERDICT][4:]}|{LINE_PATTERNS[CAUSE][4:]}")
    for line in reversed(screen_lines(text[-FAILURE_CHARS:])):
        line = line[:GRADED_CHARS]
        if failure.search(pattern(NO_TROUBLE).sub("", line)) and grades_of([line]) != [PASSING]:
            return True
        if pattern(SUCCESS).search(line):
            return False
    return False


class Failure:
    """What a failed call says went wrong.

    Its `words` are those of the reports of trouble, without numbers and in no order. They are the same for two runs of
    one failure, whatever the seeds, process ids, durations and the order of parallel jobs, and an edit that only moves
    the failure leaves them so. If no line reports trouble, every line stands in. Its `places` are the files and lines
    that the reports name, which tell apart two tests that fail in the same words.
    """

    def __init__(self, text: str) -> None:
        self.lines = lines = list(filter(None, screen_lines(clipped(text, FAILURE_CHARS))))
        self.grades = grades = grades_of(lines)
        reports = [report_at(first, lines, grades) for first, grade in enumerate(grades) if grade > PLAIN]
        self.reports = "\n".join(lines[place] for place in sorted(set().union(*reports)))
        self.places = sorted(place for place in pattern(PLACE).findall(mask(self.reports)) if place[1])
        # Below a bare verdict, parallel jobs may print anything.
        said = [report for report in reports if grades[report[0]] > VERDICT or lines[report[0]].endswith(":")]
        said = [report[:1] for report in reports] + [report[-3:] for report in said]
        telling = mask("\n".join(lines[place] for place in set().union(*said) or range(len(lines))))
        self.words = sorted(filter(None, plain_words(telling).split("\n")))

    def cause(self) -> str:
        """Return the first of the most telling lines, with the trouble right above it and the lines below it."""
        if not self.reports:
            return "".join(self.lines[-1:])
        first = self.grades.index(max(self.grades))
        if first and self.grades[first - 1] == DETAIL:
            first -= 1
        below = zip(self.lines[first : first + REPORT_LINES], self.grades[first:])
        return "\n".join(line for line, grade in below if grade != PASSING and any(map(str.isalnum, line)))


# ---- Steps

if TYPE_CHECKING:
    Mark = Literal["prompt", "answer", "notification", "compact", "change"]

PASSING_TROUBLE = phrase_list("""
    connection refused, econnrefused, connection reset, econnreset, failed to connect, couldn t connect,
    cannot connect, could not connect, unable to connect, resolve host, unreachable, timed out, etimedout,
    timeouterror, i o timeout, socket hang up, eai again, enotfound, eaddrinuse, actively refused,
    connectionrefusederror, network error, internal server error, try again, temporary, temporarily, unavailable,
    rate limit, rate limited, too many requests, bad gateway, is locked, index lock, get lock, in use, busy, 429, 502,
    503, 504
""")
PENDING = phrase_list("""
    pending, queued, in progress, in-progress, still running, is running, status running, state running, not ready,
    containercreating, status processing, state processing, status starting, state starting, status waiting
""")
INPUT_CHARS = 400
EXCERPT_CHARS = 800
ACKNOWLEDGEMENT_CHARS = 200
GESTURE_CHARS = 800  # Tools that drive a browser or a desktop wrap their "ok" in the page's title and address.
CONCEALED_CHARS = 3000  # How far from each end of a text secrets are looked for. Far less than that is kept.


# How far equal results predict the next one, from the surest on. A wait is patient, and also gets an hour.
SURE, DOUBTFUL, PATIENT, WAITING = range(4)


class Streak(Record):
    """The attempts in a row at one call that gave one result, with the same work between each and the next."""

    work: list[tuple[str, str]]  # For a cycle: the other calls of a lap, and their results.
    rule: Literal["repeat", "cycle"]
    result_print: str
    lap_tier: int  # By the last lap alone.
    tier: int  # The more patient of the last two laps'.
    first_call: int
    first_time: float
    last_message: int
    attempts: int = 1
    messages: int = 1
    was_blocked: bool = False


class Step(Record):
    """One entry in an agent's history: a call with what came of it, or a mark between calls."""

    nested = ("streak",)
    mark: Mark | None = None
    time = 0.0
    end_time = 0.0

    # The call
    id = ""
    number = 0  # Its place among the agent's calls.
    message = 0  # The place of its message among the agent's messages.
    call_print = ""
    tool = ""
    role: Role = "other"
    effect: Effect = "act"
    input: Json = fresh(dict)  # Shortened, and with its secrets masked.
    label = ""
    program = ""
    cwd = ""
    path = ""
    waits = False
    is_gesture = False
    writes_a_file = False
    depends_on_outside = False
    overrules = False
    is_excluded = False
    is_in_doubt = False  # Something that overloop cannot see into may have changed what it gives.

    # Its result
    status: Status = "running"
    result_print = ""
    error_print = ""  # It holds over differing attempts, and is empty if the call did not fail.
    excerpt = ""
    key_line = ""
    size = 0
    shown_chars = 0
    has_image = False
    is_acknowledgement = False  # An action succeeded, and said next to nothing about its effect.
    says_pending = False
    says_passing = False  # A failure that calls itself temporary.
    is_failed_build = False
    named_files: Sequence[str] = ()  # Those that its failure names.
    is_silent = False
    is_fresh = False  # The history holds no other attempt at this call with this result.
    found_change = False  # A repeated read found something new.
    showed_nothing_new = False
    file_stamp = ""
    lines: tuple[int, int] | None = None

    streak: Streak | None = None  # The attempts that led up to it. So a count outlasts the bounded history.

    # What overloop did, and which events have come
    stopped_by: Guard | None = None
    was_noted = False  # Its output was replaced by a note.
    was_invited = False
    has_started = False
    has_finished = False
    was_delivered = False

    def describe(self) -> str:
        """Name the call for the model."""
        return f"{one_line(self.tool, 60)} `{self.label}`"

    def subject(self) -> str:
        """Name the call for the person."""
        if self.role != "shell":
            label = self.label[len(self.cwd) + 1 :] if self.is_below_cwd() else self.label
            return f"{one_line(self.tool, 60)} {label}"
        if self.label.startswith("cd ") and " && " in self.label:
            return self.label.partition(" && ")[2]
        return self.label

    def is_below_cwd(self) -> bool:
        """Tell whether the call's label is a path in its working folder."""
        return len(self.cwd) > 1 and self.label.startswith((f"{self.cwd}/", f"{self.cwd}\\"))

    def trace(self) -> tuple[str, str]:
        """Return what is equal for two steps when the same call went the same way."""
        return self.call_print, self.result_print

    def outcome(self) -> tuple[str, str]:
        return self.status, self.result_print

    def never_ran(self) -> bool:
        """Tell whether someone kept a valid call from running."""
        return self.status in ("refused", "declined", "cancelled", "blocked")

    def was_rejected(self) -> bool:
        """Tell whether the call was turned down as it stood, and so did nothing. An edit is all or nothing."""
        return self.status == "rejected" or (self.status == "failed" and self.effect == "edit")

    def may_have_changed_something(self) -> bool:
        """Tell whether the step may have changed something, or found something changed. It counts from its start."""
        if self.mark or self.found_change:
            return True
        return self.effect in ("act", "edit") and self.status != "blocked" and not self.was_rejected()

    def is_progress_for(self, later: Step) -> bool:
        """Tell whether this step may have changed what a later call gives."""
        if later.effect == "noop" and self.mark == "change":
            return False  # Others' work cannot change what `true` does, and is what it usually waits for.
        return self.call_print != later.call_print and self.may_have_changed_something()


def seal(fingerprint: str) -> str:
    """Mark a cut, so that shortened texts are equal only where the whole ones were. Letters survive masking."""
    return f"[…{fingerprint.translate(str.maketrans('0123456789', 'ghijkmnpqr'))}…]"


def shorten(value: Any, world: World, name: str = "") -> Any:
    """Return a bounded copy of a value, to quote and to keep. Fingerprints use the original."""
    text = value if isinstance(value, str) else dumps(value, sort=True)
    concealed = world.conceal(text[:CONCEALED_CHARS], name)
    if len(concealed) <= INPUT_CHARS and len(text) <= CONCEALED_CHARS:
        return value if concealed == text else concealed
    end = world.conceal(text[-CONCEALED_CHARS:], name)[-80:]
    return f"{concealed[: INPUT_CHARS - 120]} {seal(digest(text))} {end}"


def step_of(call: Call, world: World) -> Step:
    """Return what the history keeps of a call."""
    step = Step()
    step.call_print = call.fingerprint()
    step.tool = call.tool
    step.role = call.role
    step.effect = call.effect
    step.input = {key[:40]: shorten(value, world, key) for key, value in list(call.input.items())[:12]}
    if len(step.input) < len(call.input):
        step.input = {"input": shorten(call.input, world)}
    step.label = one_line(world.conceal(call.target[:CONCEALED_CHARS]) or dumps(step.input), 120)
    step.program = call.program[:40]
    step.cwd = shorten(call.cwd, world)
    step.path = shorten(call.path, world)
    for fact in ("waits", "is_gesture", "writes_a_file", "depends_on_outside", "overrules"):
        if getattr(call, fact):
            setattr(step, fact, True)
    return step


def record_failure(step: Step, call: Call, result: Result, text: str, world: World) -> None:
    """Keep what a failure says. A build or a test is known by that alone, and anything else by all its text."""
    failure = Failure(text)
    step.key_line = one_line(world.conceal(failure.cause()[:CONCEALED_CHARS]), QUOTE_CHARS)
    step.says_passing = mentions(mask("\n".join([failure.reports, *failure.lines[-4:]])), PASSING_TROUBLE)
    files = dict(pattern(PLACE).findall(f"{call.command[:SHELL_CHARS]}\n{failure.reports}"))
    step.named_files = [world.conceal(name) for name in list(files)[:10]]
    step.is_failed_build = call.builds and bool(failure.reports)
    step.error_print = step.call_print if result.is_silent else digest(dumps([step.path, sorted(set(failure.words))]))
    step.result_print = digest(dumps([failure.words, failure.places]) if step.is_failed_build else mask(text))
    if result.failure_name:
        step.error_print, step.result_print = result.failure_name.partition(" ")[0], result.failure_name


def record_result(step: Step, call: Call, result: Result, world: World) -> None:
    """Keep fingerprints of a result, an excerpt, and what it says of itself."""
    text = result.text + result.aside
    step.result_print = digest(text)
    if result.saved_path and result.survey:  # The event holds only the start, and two outputs may differ after it.
        text = "\n".join(result.survey.lines.values())
        step.result_print = result.survey.fingerprint
    is_hidden_failure = result.status == "ok" and call.hides_exit_code and ends_in_failure(text)
    step.status = "failed" if is_hidden_failure else result.status
    step.end_time = world.now
    step.size = len(text)
    step.has_image = result.has_image
    step.is_silent = result.is_silent
    if step.was_rejected() or step.never_ran():
        step.result_print = digest(mask(text))
        step.error_print = digest(f"{step.tool} {step.path or step.result_print}")
        step.key_line = one_line(world.conceal(text[:CONCEALED_CHARS]).strip().partition("\n")[0], 160)
    elif step.status == "failed":
        record_failure(step, call, result, text, world)

    step.excerpt = world.conceal(text[:CONCEALED_CHARS])  # Masked first, since a cut secret cannot be recognised.
    if step.size > EXCERPT_CHARS or result.saved_path:
        ending = world.conceal(text[-CONCEALED_CHARS:])[-300:]
        start = step.excerpt[:160]
        if step.status == "failed":  # So that equal failures have equal excerpts.
            start, ending = start.partition("\n")[0], step.key_line
        step.excerpt = "\n".join([start, seal(step.result_print), "…", ending])
    read_tone(step, result)


def read_tone(step: Step, result: Result) -> None:
    """Note whether a result is a bare acknowledgement, or says that work is pending. One with an error is neither."""
    is_short = step.size <= (GESTURE_CHARS if step.is_gesture else ACKNOWLEDGEMENT_CHARS)
    may_acknowledge = is_short and step.status == "ok" and step.effect == "act"
    is_file_content = step.effect == "read" and step.role != "remote" and step.size > EXCERPT_CHARS
    is_quoted = is_file_content or step.role in ("search", "edit") or step.program.startswith(("grep", "rg"))
    is_long_failure = step.status == "failed" and not is_short and not step.depends_on_outside
    may_be_pending = not is_quoted and not is_long_failure and step.effect != "noop" and mentions(step.excerpt, PENDING)
    if (may_acknowledge or may_be_pending) and not ends_in_failure(step.excerpt):
        step.is_acknowledgement = may_acknowledge and not result.has_image and not result.timed_out
        step.says_pending = may_be_pending


def calls_since(steps: list[Step], ends: Callable[[Step], bool]) -> list[Step]:
    """Return the calls after the last step for which `ends` holds, less those that overloop blocked."""
    calls = []
    for step in reversed(steps):
        if step.status == "blocked":
            continue
        if ends(step):
            break
        if not step.mark:
            calls.append(step)
    return calls[::-1]


def those_that_ran(steps: list[Step]) -> list[Step]:
    """Leave out the calls that someone kept from running. They are no evidence of what a call gives."""
    return [step for step in steps if not step.never_ran()]


def attempts_at(step: Step, steps: list[Step]) -> list[Step]:
    """Return the steps that made the same call."""
    return [other for other in steps if other.call_print == step.call_print]


def messages(steps: list[Step]) -> int:
    """Count the model messages that made these calls. Within one, the model could not learn from a result."""
    return len({step.message for step in steps})


# ---- The loop guard: repeats and cycles

PATIENT_WARN = 10  # Model messages.
PATIENT_BLOCK = 20
LONGEST_WAIT = HOUR
PAUSE = 20  # Seconds from one attempt's result to the next one's start, in which the world may well have moved on.

ADVICE = {
    "failed": "Change the code, the input or the approach first; after a change this call runs again. "
    "If you are waiting for something, put a `sleep` before it. If you are stuck, tell the user.",
    "ok": "Use the result that you have, or make a different call. If you are waiting, put a `sleep` before it.",
    "noop": "This call does nothing. If you are waiting for background work, end your turn: you will be notified.",
    "waits": "Try something else, or end your turn and tell the user.",
    "cycle": "Try a change that you have not tried yet, or tell the user.",
    "error": "Find out why it happens, or tell the user what is missing.",
    "rejected": "Look at the error and the file again, and send a different, complete call.",
    "refused": "Do the work another way, or tell the user what you need.",
}


def lap_before(steps: list[Step], step: Step) -> list[Step]:
    """Return the last attempt at a call that ran, and all that came after it but the calls that overloop blocked."""
    attempts = those_that_ran(attempts_at(step, steps))
    since = steps[steps.index(attempts[-1]) :] if attempts else []
    return [other for other in since if other.status != "blocked"]


def tier_of(config: Config, lap: list[Step], work: list[Step], step: Step) -> int:
    """Say how far a lap that went like the one before predicts the next. The most patient tier that fits holds."""
    last = lap[0]
    is_paced = step.time - (last.end_time or last.time) >= PAUSE
    sleeps = any(other.waits and (other.role == "shell" or other.effect == "act") for other in lap)
    if step.waits or sleeps or (last.says_pending and is_paced):
        return WAITING
    witnesses = [other for other in [last, *work] if other.effect != "edit"]  # Edits are judged by what they lead to.
    if any(other.is_acknowledgement or other.says_pending for other in witnesses):
        return PATIENT
    if not work and 2 * len(lap) > config.loop_window:  # As a plan is, that is read between tasks.
        return DOUBTFUL if last.status == "failed" else PATIENT
    for other in witnesses:
        may_differ = other.depends_on_outside or other.has_image or other.says_passing or other.overrules
        if may_differ or (other.status == "ok" and other.effect == "act") or (is_paced and not other.is_failed_build):
            return DOUBTFUL
    return SURE if witnesses or last.status == "failed" else DOUBTFUL


def standing_streak(steps: list[Step], step: Step) -> Streak | None:
    """Return the streak for which a call's last attempt was blocked, if the agent has done nothing new since."""
    last = [step, *attempts_at(step, steps)][-1]
    if not last.streak or last.stopped_by != "loop" or last.file_stamp != step.file_stamp:
        return None
    news = [other for other in steps[steps.index(last) + 1 :] if other.is_progress_for(step) or other.waits]
    return last.streak if all(other.trace() in last.streak.work for other in news) else None


def streak_before(config: Config, host: Host, steps: list[Step], step: Step) -> Streak | None:
    """Return the streak that a call would add to: its last attempt, and that one's streak if the lap was the same."""
    lap = lap_before(steps, step)
    if not lap or len(lap) >= max(config.loop_window, 2):
        return None
    last = lap[0]
    # A host that reports whole messages overlaps only calls that change nothing, and those give what their twins give.
    is_trusted = host.reports_messages and (step.role == "shell" or step.effect == "read")
    if last.status == "rejected" or (last.status == "running" and not is_trusted) or last.file_stamp != step.file_stamp:
        return None
    progress = [other for other in lap[1:] if other.is_progress_for(step)]
    is_telling_failure = last.status == "failed" and not last.is_silent  # Then a variant that fails alike is no work.
    work = [other for other in progress if not is_telling_failure or other.outcome() != last.outcome()]
    if any(other.mark or other.found_change or other.status == "running" or other.never_ran() for other in work):
        return None
    tier = tier_of(config, lap, work, step)
    if tier >= PATIENT and any(other.is_fresh for other in lap[1:]):
        return None  # Another call has shown something new, which may be this one's doing.
    streak = Streak(
        work=[other.trace() for other in work],
        rule="cycle" if progress else "repeat",
        result_print=last.result_print,
        lap_tier=tier,
        tier=tier,
        first_call=last.number,
        first_time=last.time,
        last_message=last.message,
    )
    earlier = last.streak
    if earlier and earlier.work == streak.work and last.result_print in ("", earlier.result_print):
        streak.tier = max(tier, earlier.lap_tier)
        streak.first_call = earlier.first_call
        streak.first_time = earlier.first_time
        streak.attempts += earlier.attempts
        streak.messages = earlier.messages + (last.message != earlier.last_message)
        streak.was_blocked = earlier.was_blocked
    return streak


def streak_finding(streak: Streak, lap: list[Step], step: Step, action: Action) -> Finding:
    """Word the `repeat` or the `cycle` rule."""
    last = lap[0] if lap else step
    count = times(streak.attempts + (step.status != "running"))
    if streak.work:
        fact = f"starts another lap: the same {len(streak.work) + 1} calls have gone round {count} with equal results."
        brief = f"is in a cycle that went round {count}."
    else:
        outcome = {"failed": "failed the same way", "running": "been called"}.get(last.status, "given the same result")
        fact = f"has already {outcome} {count}, and you changed nothing that matters to it in between."
        brief = f"has {outcome} {count}."
    if last.status == "failed":
        fact += f' The error: "{last.key_line}"'
    elif failed := [other for other in lap if other.status == "failed" and other.trace() in streak.work]:
        fact += f' In each, {failed[-1].describe()} fails: "{failed[-1].key_line}"'
    finding = Finding("loop", streak.rule, action, f"{step.describe()} {fact}")
    kind = "waits" if streak.tier == WAITING else "cycle" if streak.work else last.status
    finding.advice = ADVICE.get("noop" if step.effect == "noop" else kind, ADVICE["ok"])
    finding.subject = step.subject()
    finding.brief = brief
    finding.first_call = streak.first_call
    finding.avoided_chars = last.shown_chars
    return finding


def is_due(config: Config, streak: Streak, step: Step) -> bool:
    """Tell whether a streak is as long as its tier allows, so that the call is to be blocked before it runs."""
    threshold = config.loop_threshold
    if streak.work and streak.attempts < 2:
        return False
    if streak.tier == SURE and not step.overrules and not step.is_in_doubt:
        return streak.attempts + 1 >= threshold
    if streak.tier <= DOUBTFUL:
        return streak.attempts + 1 >= 2 * threshold and streak.messages >= threshold  # So it was warned.
    may_yet_end = streak.tier == WAITING and step.time - streak.first_time < LONGEST_WAIT
    return streak.messages >= max(PATIENT_BLOCK, 2 * threshold) and not may_yet_end


def guard_streak(config: Config, host: Host, steps: list[Step], step: Step) -> Finding | None:
    """Block a call whose streak is due."""
    if not step.streak or not is_due(config, step.streak, step):
        return None
    finding = streak_finding(step.streak, lap_before(steps, step), step, "deny")
    is_sure = step.streak.tier == SURE and not step.overrules and not step.is_in_doubt
    if is_sure and step.role == "shell" and step.effect != "noop":
        finding.advice = f"{finding.advice} {host.overrule_hint}".rstrip()
    return finding


def review_streak(config: Config, steps: list[Step], step: Step) -> Finding | None:
    """Warn of a call that has run, and has made its streak longer."""
    streak = step.streak
    if not streak or streak.result_print != step.result_print or streak.last_message == step.message:
        return None
    needed = max(PATIENT_WARN, config.loop_threshold) if streak.tier >= PATIENT else config.loop_threshold - 1
    is_sure = streak.tier == SURE and not step.overrules and not step.is_in_doubt
    if is_sure or streak.messages < needed or (streak.work and streak.attempts < 2):
        return None
    return streak_finding(streak, lap_before(steps, step), step, "warn")


# ---- The loop guard: one failure, over differing attempts

SAME_ERRORS = 4  # Model messages that met one failure,
SAME_ERROR_WINDOW = 24  # among this many calls.
REJECTIONS_WARN = 3
REJECTIONS_HALT = 8  # Identical rejections are exact evidence, which no hook gets the chance to block.
VARIED_REJECTIONS = 5


def loop_warning(rule: str, summary: str, advice: str, evidence: list[Step]) -> Finding:
    """Return a warning about the last of some steps."""
    finding = Finding("loop", rule, "warn", summary)
    finding.advice = advice
    finding.subject = evidence[-1].subject()
    finding.first_call = evidence[0].number
    return finding


def guard_rejections(steps: list[Step]) -> Finding | None:
    """The `same-error` rule for calls that the host rejects as invalid, or that it or another hook refuses."""
    step = steps[-1]

    def is_progress(earlier: Step) -> bool:
        is_news = earlier.is_fresh or earlier.status == "running"
        return earlier.may_have_changed_something() and is_news

    def is_identical(earlier: Step) -> bool:
        is_same_request = step.status != "refused" or earlier.call_print == step.call_print
        return is_same_request and earlier.result_print == step.result_print

    def is_progress_on_invalid_call(earlier: Step) -> bool:
        return is_progress(earlier) and earlier.mark != "prompt"  # A prompt can lift a refusal, but not mend a call.

    calls = calls_since(steps, is_progress if step.status == "refused" else is_progress_on_invalid_call)
    turned_down = [earlier for earlier in calls if earlier.error_print == step.error_print]
    identical = list(filter(is_identical, turned_down))
    if messages(identical) < REJECTIONS_WARN and messages(turned_down) < VARIED_REJECTIONS:
        return None
    verb = "refused" if step.status == "refused" else "rejected"
    fact = f"has been {verb} {times(len(turned_down))}"
    finding = loop_warning("same-error", f'{step.describe()} {fact}: "{step.key_line}"', ADVICE[verb], turned_down)
    finding.brief = f"{fact}."
    unprompted = [earlier for earlier in calls_since(steps, is_progress) if earlier in identical]
    if messages(unprompted) >= REJECTIONS_HALT:
        finding.action = "halt"
    return finding


def guard_same_error(steps: list[Step]) -> Finding | None:
    """The `same-error` rule: the last step's failure keeps coming back, and no attempt gets past it."""
    step = steps[-1]
    if step.status != "failed":
        return None
    calls = those_that_ran(calls_since(steps, lambda earlier: earlier.mark == "answer"))
    calls = calls[-SAME_ERROR_WINDOW:]
    failing = [earlier for earlier in calls if earlier.error_print == step.error_print]
    failing_calls = {earlier.call_print for earlier in failing}
    failing_programs = {earlier.program for earlier in failing if earlier.program}

    def got_past_it(earlier: Step) -> bool:
        is_retry = earlier.call_print in failing_calls or earlier.program in failing_programs
        return is_retry and not earlier.error_print

    calls = calls_since(calls, got_past_it)
    same = [earlier for earlier in calls if earlier.error_print == step.error_print]
    may_be_polling = step.says_pending or any(earlier.waits for earlier in calls[calls.index(same[0]) :])
    if messages(same) < (PATIENT_WARN if may_be_polling else SAME_ERRORS):
        return None
    summary = f'The same failure has come back {len(same)} times, last from {step.describe()}: "{step.key_line}"'
    finding = loop_warning("same-error", summary, ADVICE["error"], same)
    finding.brief = f"met a failure that has come back {len(same)} times."
    return finding


# ---- The loop guard: near-equal calls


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


def guard_similar(config: Config, steps: list[Step], likeness: Callable[[str, str], float]) -> Finding | None:
    """The `similar` rule: calls of one tool are each near-equal to the one before, in action and in result."""
    last = steps[-1]
    if config.similarity == "off" or last.was_invited or (last.effect == "edit" and last.status == "ok"):
        return None
    if last.status == "ok" and not any(step.result_print == last.result_print for step in steps[:-1]):
        return None  # The usual case, and a quick one.
    calls = those_that_ran(calls_since(steps, lambda step: step.mark in ("prompt", "answer", "compact")))
    count = max(config.similarity_steps, PATIENT_WARN if last.waits or last.is_acknowledgement else 0)
    recent = calls[-max(config.loop_window, count + 1) :]
    span = [step for step in recent if step.tool == last.tool and step.input][-count:]
    if messages(span) < count or len({step.call_print for step in span}) == 1:
        return None  # Equal calls are for `repeat`, or check the work between.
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
    finding = loop_warning("similar", summary, ADVICE["noop" if last.effect == "noop" else "waits"], span)
    finding.brief = f"is one of {len(span)} calls that were nearly the same."
    return finding


# ---- The loop guard: no news

NO_NEWS = 9  # Model messages whose calls showed nothing new,
NO_NEWS_WINDOW = 12  # among this many calls.
REMEMBERED_LINES = 4000
CHECKSUM_PRIME = 1073741789


class SeenLines(Record):
    """Checksums of the lines that an agent has lately been shown, end to end. As one string they load at no cost."""

    checksums = b""

    def add(self, text: str) -> bool:
        """Take in a result, and tell whether any line of it is new once its number is left out."""
        lines = text[: 100 * REMEMBERED_LINES].split("\n")
        if text.lstrip()[:1].isdigit():
            lines = list(map(without_number, lines))
        distinct = set(map(bytes.strip, encode("\n".join(lines)).split(b"\n"))) - {b""}
        checksums = [(int.from_bytes(line, "little") % CHECKSUM_PRIME).to_bytes(4, "little") for line in distinct]
        if all(checksum in self.checksums for checksum in checksums):
            return False
        self.checksums = (self.checksums + b"".join(checksums))[-4 * REMEMBERED_LINES :]
        return True


def without_number(line: str) -> str:
    """Drop the line number that a viewer or a search has put before a line."""
    rest = line.lstrip().lstrip("0123456789")
    return rest[1:] if rest[:1] in (":", "\t", "→") else line


def showed_nothing_new(step: Step, has_new_line: bool, is_first_attempt: bool) -> bool:
    """Tell whether a call was of no use. Waiting is not, and nor is an action that is merely terse."""
    if step.effect == "noop":
        return not step.waits
    if has_new_line or step.waits or step.effect == "edit":
        return False
    return not (step.is_acknowledgement or step.says_pending) or (step.is_fresh and not is_first_attempt)


def guard_no_news(steps: list[Step]) -> Finding | None:
    """The `no-news` rule: call after call shows only what the agent has seen, and nothing is edited."""
    if not steps[-1].showed_nothing_new:
        return None

    def is_fresh_start(step: Step) -> bool:
        has_edited = step.status == "ok" and (step.effect == "edit" or step.writes_a_file)
        return has_edited or step.mark in ("prompt", "answer", "compact", "notification")

    calls = those_that_ran(calls_since(steps, is_fresh_start))[-NO_NEWS_WINDOW:]
    useless = [step for step in calls if step.showed_nothing_new]
    if messages(useless) < NO_NEWS:
        return None
    fact = f"{len(useless)} of the last {len(calls)} calls showed nothing new"
    advice = ADVICE["noop"] if steps[-1].effect == "noop" else "Act on what you know, or tell the user what is missing."
    finding = loop_warning("no-news", f"{fact}. The last: {steps[-1].describe()}.", advice, useless)
    finding.subject = ""
    finding.brief = f"{fact}."
    return finding


# ---- The loop guard: thrash

THRASH_COMPACTIONS = 3
THRASH_FILES = 3


class Thrash(Record):
    """For the files read in the last context and in this one: how many contexts in a row have read each."""

    before: dict[str, int] = fresh(dict)
    now: dict[str, int] = fresh(dict)


def guard_thrash(memory: Thrash, step: Step) -> Finding | None:
    """The `thrash` rule: the agent reads the same files after each compaction, and edits nothing."""
    if step.path in memory.now or step.waits:
        return None
    newest(memory.now, step.path, memory.before.get(step.path, 0) + 1, 40)
    again = [path for path, contexts in memory.now.items() if contexts == THRASH_COMPACTIONS + 1]
    if step.path not in again or len(again) != max(THRASH_FILES, len(memory.before) // 2):
        return None
    names = one_line(", ".join(path.replace("\\", "/").rpartition("/")[2] for path in again), 120)
    fact = f"The agent has read the same files after each of {THRASH_COMPACTIONS} compactions and edited nothing"
    finding = Finding("loop", "thrash", "warn", f"{fact}: {names}.")
    finding.brief = f"{fact}."
    finding.next_step = "The task may not fit its context; try splitting it."
    finding.first_call = step.number
    finding.is_for_person = True
    finding.files = list(memory.before)
    return finding


# ---- The loop guard: wake-ups and subagents

IDLE_WAKE_UPS = 10
HAND_OFFS = 10
HALTED_HAND_OFFS = 2


class Ruts(Record):
    """How often in a row each of some things has happened, with nothing new in between. At a limit someone is told."""

    counts: dict[str, int] = fresh(dict)

    def count(self, thing: str) -> int:
        return self.counts.get(digest(thing), 0)

    def deepen(self, thing: str) -> int:
        newest(self.counts, digest(thing), self.count(thing) + 1, 50)
        return self.count(thing)


class Subagent(Record):
    """What is known of one subagent."""

    task_print: str = ""
    task_name: str = ""
    halt_summary: str = ""  # Why it was halted, for its parent.
    halt_title: str = ""  # The same, for the person.
    is_halt_told: bool = False

    def name(self) -> str:
        """Name it by its task."""
        return f'subagent "{self.task_name}"' if self.task_name else "a subagent"


def guard_halted_task(halts: int, step: Step) -> Finding | None:
    """The `same-error` rule for a task whose subagents keep being halted, in the background too."""
    if halts < HALTED_HAND_OFFS:
        return None
    fact = f"This task's subagents have been stopped {times(halts)}."
    finding = loop_warning("same-error", fact, ADVICE["error"], [step])
    finding.subject = ""
    finding.brief = fact
    return finding


# ---- The redundant-read guard

# A block that makes the agent ask again costs a request, which reads the whole context. So a call is blocked only if
# the agent can hardly have meant it, or if its result is large beside that context.
RECENT_CALLS = 5
CONTEXT_SHARE = 1 / 40
CLOSER_LOOK_CHARS = 3000  # Looking again at a small part of a file is ordinary work.
FETCH_CACHE = 15 * MINUTE
REMEMBERED = 100  # Files, and outputs, for each agent.
ASK_AGAIN = "If you no longer have it, repeat this call and it will go through."


class KnownFile(Record):
    """The lines of one version of a file that an agent has been shown."""

    def __init__(self, stamp: str) -> None:
        self.stamp = stamp
        self.reads: list[tuple[int, int, int]] = []  # The first line, the last line, and the call's number.

    def covers(self, first: int, last: int, since_call: int = 0) -> bool:
        """Tell whether every line from the first to the last was shown, by that call or later ones."""
        unseen = first
        for start, end, call in sorted(self.reads):
            if start <= unseen and call >= since_call:
                unseen = max(unseen, end + 1)
        return unseen > last


class KnownOutput(Record):
    """The last output that an agent got from one call."""

    result_print = ""
    call = 0
    shown_chars = 0  # What the host would have shown, and
    delivered_chars = 0  # what the agent was given.
    time = 0.0


class Invitation(Record):
    """A call that overloop or the host has told the agent to make again, and which must therefore pass."""

    refund_chars = 0  # The saving to take back,
    at_actions: int | None = None  # unless the run's count of actions has moved on from this.


class Shown(Record):
    """The files and outputs that an agent has in its context, as far as a hook can tell."""

    nested = ("files", "outputs", "invitations", "lines")

    def __init__(self, lines: SeenLines | None = None) -> None:
        self.files: dict[str, KnownFile] = {}
        self.outputs: dict[str, KnownOutput] = {}
        self.invitations: dict[str, Invitation] = {}
        self.lines = lines or SeenLines()

    def invite(self, step: Step) -> Invitation:
        """Let this call, or the next read of its file, through once."""
        invitation = Invitation()
        key = digest(step.path) if step.effect == "edit" else step.call_print
        newest(self.invitations, key, invitation, 2 * REMEMBERED)
        return invitation

    def take_invitation(self, step: Step) -> Invitation | None:
        """Use up the invitation for a call, if there is one."""
        for_file = self.invitations.pop(digest(step.path), None) if step.role == "file-read" else None
        return self.invitations.pop(step.call_print, for_file)

    def remember_lines(self, call: Call, step: Step, result: Result, world: World) -> None:
        """Remember the lines of a file read, provided that the file held still while it ran."""
        known = self.files.pop(digest(call.path), None)
        if not step.lines or not result.lines_delivered or world.look(call).stamp != step.file_stamp:
            return
        if not known or known.stamp != step.file_stamp:
            known = KnownFile(step.file_stamp)
        first, last = step.lines
        known.reads = [*known.reads[-7:], (first, min(last, first + result.lines_delivered - 1), step.number)]
        newest(self.files, digest(call.path), known, REMEMBERED)

    def remember_output(self, step: Step, result: Result, actions: int) -> None:
        """Remember the output of any other call."""
        known = self.outputs.get(step.call_print) or KnownOutput()
        if not known.result_print or step.time - known.time >= FETCH_CACHE:  # A hit does not renew the host's cache.
            known.time = step.time
        known.result_print = step.result_print
        known.call = step.number
        known.shown_chars = step.shown_chars
        if step.was_noted:
            invitation = self.invite(step)
            invitation.refund_chars = known.delivered_chars
            invitation.at_actions = actions
        else:
            known.delivered_chars = len(result.text)
        newest(self.outputs, step.call_print, known, REMEMBERED)

    def forget(self, call: Call, step: Step) -> None:
        """Forget what a call that failed has put in doubt. A host that rejects an edit may demand a read first."""
        self.outputs.pop(step.call_print, None)
        if step.effect == "edit":
            self.files.pop(digest(call.path), None)
            self.invite(step)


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


def redundant(rule: str, step: Step, summary: str, chars: int) -> Finding | None:
    """Return a block of a call whose result the agent has, unless the block would be the longer of the two."""
    finding = Finding("dedup", rule, "deny", summary)
    finding.advice = ASK_AGAIN
    finding.subject = step.subject()
    finding.brief = "repeats what the agent has."
    finding.next_step = "It goes through if the agent asks again."
    finding.avoided_chars = chars
    return finding if len(finding.message() + finding.line()) < chars else None


def is_large_beside_context(chars: int, world: World) -> bool:
    """Tell whether keeping a text out of the context is worth the risk of one more request."""
    tokens = world.context().tokens
    return tokens > 0 and chars / CHARS_PER_TOKEN > tokens * CONTEXT_SHARE


def guard_read(call: Call, step: Step, view: FileView, shown: Shown, world: World) -> Finding | None:
    """The `read` rule: this agent was given these lines, and the file is the same right now."""
    known = shown.files.get(digest(call.path))
    if not view.lines or not known or known.stamp != view.stamp or call.waits:
        return None
    first, last = view.lines
    is_closer_look = view.chars < CLOSER_LOOK_CHARS and all(read[:2] != view.lines for read in known.reads)
    if is_closer_look or not known.covers(first, last):
        return None
    if not known.covers(first, last, step.number - RECENT_CALLS) and not is_large_beside_context(view.chars, world):
        return None
    summary = f"You already have lines {first}-{last} of {step.label}, and the file has not changed."
    return redundant("read", step, summary, view.chars)


def guard_fetch(step: Step, shown: Shown, world: World) -> Finding | None:
    """The `fetch` rule: the host would answer this fetch from its own cache."""
    known = shown.outputs.get(step.call_print)
    if not known or step.time - known.time >= FETCH_CACHE:
        return None
    if step.number - known.call > RECENT_CALLS and not is_large_beside_context(known.shown_chars, world):
        return None
    summary = f"You fetched {step.label} with this prompt in the last 15 minutes, and the page is cached."
    return redundant("fetch", step, summary, known.shown_chars)


# ---- Previews
#
# A preview is the lines of an output that score best, in their order. A line scores for trouble on it or near it, for
# being near the end, and for having a rare shape. What repeats scores less each time, so each cause gets its turn.

PREVIEW_CHARS = 4000
LINE_CHARS = 240  # A longer line loses its middle, unless there are so few that they all have more room.
LONG_LINE_CHARS = 2000
READ_ON_CHARS = 20000
CONTINUATIONS = bytes(range(0x80, 0xC0))  # In UTF-8, the bytes of a character after its first.
# Scoring a line takes as long as reading a hundred. So of a huge output only the start is scored whole, and the last
# two chunks. In between, overloop takes the lines around these words, until it has as much again.
SCORED_CHARS = 500_000
SAMPLED_WORDS = (b"error:", b"error[", b" error ", b"fail", b"panic")


def passages_in(chunk: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the lines around the first place of each sampled word, with the number of lines before them."""
    lowered = chunk.lower()
    for place in sorted(place for place in map(lowered.find, SAMPLED_WORDS) if place >= 0):
        start = chunk.rfind(b"\n", 0, max(place - 200, 0)) + 1
        yield chunk.count(b"\n", 0, start), chunk[start : place + 1000].rpartition(b"\n")[0]


def survey_of(result: Result, world: World) -> Survey:
    """Go through an output of any size once, and keep its fingerprint, its measures and the lines to score."""
    if result.survey:
        return result.survey
    survey = result.survey = Survey()
    hasher = blake2b(digest_size=8)
    passages: list[tuple[int, bytes]] = []  # Each with the number of its first line.
    ending: list[tuple[int, bytes]] = []
    taken = 0
    for chunk in world.chunks(result):
        hasher.update(chunk)
        survey.chars += len(chunk if chunk.isascii() else chunk.translate(None, CONTINUATIONS))
        ending.append((survey.line_count + 1, chunk))
        survey.line_count += chunk.count(b"\n")
        if len(ending) <= 2:
            continue
        number, earlier = ending.pop(0)
        if taken < 2 * SCORED_CHARS:
            for skipped, passage in [(0, earlier)] if taken < SCORED_CHARS else passages_in(earlier):
                passages.append((number + skipped, passage))
                taken += len(passage) + 20 * passage.count(b"\n")
    for first, passage in passages + ending:
        for number, line in enumerate(screen_lines(passage.decode("utf-8", "replace")), first):
            known = survey.lines.get(number, "")
            if line and line != known:  # A line may go on in the next chunk, or lie in two passages.
                survey.lines[number] = clipped(known + line, PREVIEW_CHARS)
    survey.line_count = max([survey.line_count, *survey.lines])
    survey.fingerprint = hasher.hexdigest()
    return survey


def count_up(counts: dict[str, int], key: str) -> int:
    """Add one to a count, and return it."""
    counts[key] = counts.get(key, 0) + 1
    return counts[key]


def scores_of(lines: list[str], grades: list[int], copies: dict[str, int], is_log: bool) -> list[float]:
    """Say what each line is worth to a reader, for its length. Of anything but a log, the start matters too."""
    shapes = [pattern(r"\d+").sub("0", " ".join(line.split())) for line in lines]
    alike: dict[str, int] = {}
    trouble = []
    for line, grade, shape in zip(lines, grades, shapes):
        weight = {VERDICT: 1, DETAIL: 1, CAUSE: 1.5}.get(grade, 0)
        trouble.append(weight * (1 + copies[line] ** 0.5) / 2 / count_up(alike, shape))
    if max(grades) > PLAIN:
        for place in report_at(grades.index(max(grades)), lines, grades)[:20]:  # The first failure is shown whole.
            trouble[place] += 1.5
    for place in range(1, len(lines)):  # A report goes on for some lines below its first,
        trouble[place] = max(trouble[place], 0.75 * trouble[place - 1])
    for place in reversed(range(len(lines) - 1)):  # and the few above it say where it is.
        trouble[place] = max(trouble[place], 0.5 * trouble[place + 1])
    scores = []
    for place, line in enumerate(lines):
        rarity = 1 / alike[shapes[place]]
        near_end = 1.5 * rarity**0.3 / (1 + (len(lines) - 1 - place) / 25)
        near_start = 0.2 / (1 + place) if is_log else 1.5 / (1 + place / 25)
        worth = trouble[place] + near_end + near_start + 0.4 * rarity
        worth *= 0.1 if grades[place] == PASSING else 1 if any(map(str.isalnum, line)) else 0.5
        scores.append(worth / (40 + len(line)) ** 0.5 if worth > 0.12 else 0)  # Room is not filled for its own sake.
    return scores


def best_lines(survey: Survey, room: int, is_log: bool) -> list[str]:
    """Return the lines that are worth most, with a mark at each cut, and a count of the trouble that is left out."""
    numbers = list(survey.lines)
    width = min(max(LINE_CHARS, room // len(numbers)), room) - 20
    lines = [clipped(line, width) for line in survey.lines.values()]
    grades = grades_of(lines)
    copies: dict[str, int] = {}
    for line in lines:
        count_up(copies, line)
    scores = scores_of(lines, grades, copies, is_log)
    mark_chars = len(f"[line {survey.line_count}]\n")
    chosen: dict[int, str] = {}
    unshown = {line for line, grade in zip(lines, grades) if grade > PLAIN}
    for place in sorted(range(len(lines)), key=lambda place: -scores[place]):
        line = lines[place]
        is_copied = grades[place] > PLAIN and copies[line] > 1
        text = f"{line} [on {copies[line]:,} lines]" if is_copied else line
        cost = len(text) + 1 + mark_chars * (1 - (place - 1 in chosen) - (place + 1 in chosen))
        if scores[place] and cost <= room and (line in unshown or not is_copied):
            chosen[place] = text
            unshown.discard(line)
            room -= cost
    shown = []
    for place in sorted(chosen):
        if place and place - 1 not in chosen:
            shown.append(f"[line {numbers[place]}]")
        shown.append(chosen[place])
    return [f"[{counted(len(unshown), 'more line')} of trouble left out]", *shown] if unshown else shown


def preview(survey: Survey, path: str, hint: str, room: int, is_log: bool) -> str:
    """Return where an output is saved and its best lines, in `room` characters."""
    size = f"{survey.chars:,} characters ({counted(survey.line_count, 'line')})"
    way_on = f" ({hint})."
    if survey.chars > survey.line_count * LONG_LINE_CHARS:  # No reader of lines can page through these.
        quoted = path.replace("'", "'\\''")
        way_on = f"\nShow a part with: cut -c 1-{READ_ON_CHARS} '{quoted}'"
    title = f"overloop: output trimmed. All {size} are in {path}{way_on}"
    lines = best_lines(survey, max(room - len(title) - 40, 120), is_log) if survey.lines else []
    return "\n".join([title, *lines])


# ---- Output rules

LOG_CHARS = 10000
SAME_OUTPUT = "overloop: this call ran, and its output is identical to the one you got from it earlier"


class Output:
    """A call's output, with all that an output rule may consult."""

    def __init__(self, call: Call, step: Step, result: Result, shown: Shown, host: Host, world: World) -> None:
        self.call = call
        self.step = step
        self.result = result
        self.shown = shown
        self.host = host
        self.world = world


def is_oversized(config: Config, output: Output) -> bool:
    """Tell whether an output is to be trimmed. Trimming what may be the answer only buys a second call."""
    call = output.call
    result = output.result
    if not config.truncate_enabled or not listed(call.tool, config.truncate_tools):
        return False
    limit = LOG_CHARS if config.truncate_max_chars == "auto" else config.truncate_max_chars
    if result.host_cuts_it and config.truncate_max_chars == "auto":
        return True
    if max(len(result.text), result.saved_size) <= limit:
        return False
    if result.host_cuts_it:
        return True
    if call.asks_for_content or output.world.looks_into_spill(call):
        return False
    was_opted_in = call.role in ("file-read", "remote")  # No default lists these, and they never print a log.
    return config.truncate_max_chars != "auto" or call.prints_a_log or was_opted_in


def trim_oversized(config: Config, output: Output) -> Replacement | None:
    """The `size` rule: a preview stands in for an output that is saved whole."""
    if not is_oversized(config, output):
        return None
    result = output.result
    survey = survey_of(result, output.world)
    path = output.world.spill_path(output.call, survey)
    room = result.preview_room if result.host_cuts_it else PREVIEW_CHARS
    if config.truncate_max_chars != "auto":
        room = min(room, config.truncate_max_chars)
    if output.call.role == "file-read":
        head = result.text[: room * 3 // 4].rpartition("\n")[0] or result.text  # A read cannot resume in mid-line.
        last = result.first_line + head.count("\n")
        replacement = Replacement("trim", "size", head)
        notice = output.host.partial_view_notice
        replacement.notice = notice.format(first=result.first_line, last=last, next=last + 1, path=path)
    else:
        text = preview(survey, path, output.host.spill_hint, room, output.call.prints_a_log)
        replacement = Replacement("trim", "size", text)
    replacement.spill_path = path
    replacement.brief = f"printed {survey.chars:,} characters, which were saved and trimmed."
    return replacement


def note_same_output(config: Config, output: Output) -> Replacement | None:
    """The `result` rule: this is, byte for byte, the output that the agent has from the same call."""
    if not dedupes(config, output.call) or output.call.role in ("file-read", "fetch") or output.step.was_invited:
        return None
    known = output.shown.outputs.get(output.step.call_print)
    if not known or known.result_print != output.step.result_print:
        return None
    note = Replacement("dedup", "result", f"{SAME_OUTPUT}, so it is not shown again. ")
    note.brief = "printed what the agent has, so it got a note instead."
    if trimmed := trim_oversized(config, output):
        note.spill_path = trimmed.spill_path
        note.text += f"All of it is in {note.spill_path} ({output.host.spill_hint})."
    else:
        note.text += "If you no longer have it, repeat the call to see it."
    return note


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
    finding.brief = f"The budget of {limit:,} {unit} (budget_{unit}) is spent."
    return finding


# ---- Runs and histories

HISTORY_STEPS = 40
LARGEST_MESSAGE = 200
WARNING_GAP = 5  # Calls until a second warning about one loop. Each later gap is twice as long.
TASK_LIFE = HOUR  # How long a background task is taken to run if nothing is heard of it.


class Episode(Record):
    """One loop: all the findings that share evidence."""

    severity = 0
    blocks = 0
    last_call = 0
    quiet_until = 0
    gap = WARNING_GAP

    def __init__(self, name: str) -> None:
        self.name = name
        self.rules: list[str] = []


class Ladder(Record):
    """The blocks that an agent has had since it last heeded one."""

    messages = 0
    last_message = -1
    last_call = 0


class Session(Record):
    """What outlasts a run."""

    nested = ("subagents",)
    subagents: dict[str, Subagent] = fresh(dict)
    scheduled: dict[str, bool] = fresh(dict)  # The prompts that the agent has scheduled, which look like the person's.
    busy_until: dict[str, float] = fresh(dict)  # For each agent, task or hook. Until then nothing is sure for others.
    told: dict[str, bool] = fresh(dict)
    untold: list[str] = fresh(list)  # Lines for the person, which the host would not have shown when they arose.
    host_dedupes: bool = False
    hears_twice: bool = False  # The hook is registered twice.
    context_doublings: int = 0  # How far past `context_notice_tokens` the context was at the end of the last turn.

    def subagent(self, agent: str) -> Subagent:
        """Return a subagent's record, which is made if there is none."""
        subagent = self.subagents.get(agent[:80]) or Subagent()
        newest(self.subagents, agent[:80], subagent, 120)
        return subagent

    def keep_busy(self, worker: str, until: float) -> None:
        newest(self.busy_until, digest(worker), max(until, self.busy_until.get(digest(worker), 0)), 120)


class Run(Record):
    """What all agents of a session share, for the work that follows one prompt of the person's."""

    nested = ("meter", "session", "wake_ups", "hand_offs")
    wake_ups: Ruts = fresh(Ruts)
    hand_offs: Ruts = fresh(Ruts)
    has_hinted = False
    number = 0
    turn_id = ""
    changes = 0  # It grows when any agent edits a file,
    actions = 0  # and this when any agent may have changed anything.
    other_warnings = 0  # In this turn, beside its `turn_counts`.
    has_looped = False
    halt_reason = ""

    def __init__(self) -> None:
        self.meter = Meter()
        self.session = Session()
        self.turn_counts: dict[Count, int] = {}

    def start_next(self) -> None:
        """Begin a new run. Each agent's history learns of it at its next event."""
        following = Run()
        following.number = self.number + 1
        following.meter.counts_from = self.meter.counts_from
        following.session = self.session
        self.__dict__ = vars(following)


class History(Record):
    """What is known of one agent: its recent steps, and each guard's memory."""

    nested = ("steps", "shown", "thrash", "ladder", "episode", "halt", "answers")
    run_number = -1
    changes = 0  # The run's counts, as this agent last saw them.
    files: dict[str, bool] = fresh(dict)  # Those that it has read or edited.
    calls = 0
    messages = 0
    episode: Episode | None = None
    halt: Finding | None = None  # A halt that the host has yet to carry out.

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.shown = Shown()
        self.thrash = Thrash()
        self.ladder = Ladder()
        self.answers: dict[str, Decision] = {}  # By event, in case the hook is registered twice.

    def before(self, step: Step) -> list[Step]:
        """Return the steps before one of them."""
        return self.steps[: self.steps.index(step)]

    def add_mark(self, mark: Mark, now: float) -> None:
        """Note something that happened outside the agent's own calls."""
        if mark in ("prompt", "notification"):
            self.halt = None
        if self.steps and self.steps[-1].mark != mark:
            step = Step()
            step.mark = mark
            step.time = now
            self.steps.append(step)

    def start_afresh(self, now: float) -> None:
        """Note that the person has acted, after which no earlier block counts."""
        self.add_mark("prompt", now)
        self.shown = Shown()
        self.ladder = Ladder()
        self.episode = None
        self.messages += 1

    def may_be_looping(self) -> bool:
        """Tell whether one of the last few calls has repeated an earlier one."""
        return any(step.streak and not step.streak.work for step in self.steps[-4:])

    def shrink(self) -> None:
        """Give up what takes most room and matters least. Forgetting can make a guard miss a loop, but never block."""
        detailed = [step for step in self.steps if not step.mark and step.input]
        for step in detailed:
            step.input = {}
            step.excerpt = ""
        invitations = self.shown.invitations
        self.shown = Shown()
        self.thrash = Thrash()
        self.answers = {}
        self.files = {}
        if detailed:
            self.shown.invitations = invitations
        else:
            del self.steps[: (len(self.steps) + 2) // 3]


# ---- Lines for the person

TURN_PHRASES: dict[Count, tuple[str, str]] = {
    "loops_blocked": ("blocked", "looping call"),
    "loop_warnings": ("gave", "loop warning"),
    "reads_blocked": ("skipped", "repeated read"),
    "outputs_trimmed": ("trimmed", "long output"),
}


def turn_line(counts: dict[Count, int], others: int, host: Host) -> str:
    """Say what overloop did in a turn, if it did anything."""
    deeds = [f"{verb} {counted(counts[name], noun)}" for name, (verb, noun) in TURN_PHRASES.items() if name in counts]
    if others:
        deeds.append(f"gave {counted(others, 'other warning')}")
    return f"overloop: {', '.join(deeds)}. {host.why_hint}" if deeds else ""


def context_line(config: Config, session: Session, context: Context, host: Host) -> str:
    """Say that the context has passed the size in the configuration, or has doubled since."""
    doublings = (context.tokens // config.context_notice_tokens).bit_length()
    has_grown = doublings > session.context_doublings
    if context.tokens:
        session.context_doublings = doublings
    if not has_grown:
        return ""
    cost = "reads all of it again"
    if context.dollars_a_step is not None:
        cost = f"costs ${context.dollars_a_step:.2f} at list price"
    return f"overloop: the context is {context.tokens:,} tokens, so each step {cost}. {host.compact_hint}"


# ---- The policy: findings in, a decision out

IGNORED_BLOCKS = 3


def notice_chars(finding: Finding) -> int:
    """Return how much overloop's own words add to the model's context."""
    if finding.action == "replace" or finding.is_for_person:
        return 0
    return len(finding.message()) + (len(finding.line()) if finding.action == "deny" else 0)


def chars_saved(finding: Finding) -> int:
    """Return what a finding kept out of the model's context, less its own words."""
    avoided = 0 if finding.action in ("warn", "ask") else finding.avoided_chars
    return avoided - notice_chars(finding)


def deed_of(finding: Finding) -> Count | None:
    """Name the count that a finding adds to."""
    if finding.action == "warn":
        return "loop_warnings" if finding.guard == "loop" else None
    if finding.guard == "loop":
        return None if finding.rule == "same-error" else "loops_blocked"  # That rule halts after calls that never ran.
    if finding.guard == "budget":
        return None
    return "reads_blocked" if finding.guard == "dedup" else "outputs_trimmed"


def counts_of(finding: Finding) -> dict[Count, int]:
    """Return what a finding adds to the ledger."""
    counts: dict[Count, int] = {"chars_saved": chars_saved(finding), "notice_chars": notice_chars(finding)}
    if deed := deed_of(finding):
        counts[deed] = 1
    return counts


class Policy:
    """Passes findings through the pause, the mode, the ladder and the rate limit, and into a decision."""

    def __init__(self, config: Config, host: Host, world: World, run: Run, history: History) -> None:
        self.config = config
        self.host = host
        self.run = run
        self.history = history
        self.is_off = world.is_paused or config.mode == "off"
        self.decision = Decision()

    def decide(self, finding: Finding | None, step: Step) -> None:
        """Settle what is done about a finding."""
        if not finding or self.is_off:
            return
        finding.step_id = step.id
        if finding.guard == "loop":
            self.decide_loop(finding, step)
        elif finding.guard == "budget" and finding.action == "halt":
            self.decide_spent_budget(finding, step)
        else:
            self.soften(finding, step)
            self.announce(finding)

    def tell_person(self, line: str) -> None:
        """Show the person a line that the model does not see."""
        if line and not self.is_off:
            self.decision.for_person.append(line)

    def tell_person_once(self, line: str) -> None:
        """Do so, unless it has been done in this session."""
        if digest(line) not in self.run.session.told:
            newest(self.run.session.told, digest(line), True, 20)
            self.tell_person(line)

    def soften(self, finding: Finding, step: Step) -> None:
        """Make a block or a halt what the mode and the host allow, and say what the person can do about it."""
        if self.config.mode == "warn" and finding.stops():
            finding.action = "warn"
        elif finding.action == "halt" and not self.host.can_halt:
            finding.action = "warn" if step.was_delivered else "deny"
            finding.next_step = f"{self.host.title} cannot be stopped by a hook, so interrupt it."
            self.tell_person_once(finding.line())
        elif finding.action == "halt":
            finding.next_step = f"Send a prompt to go on. {self.host.why_hint}"
        elif finding.action == "deny" and finding.guard == "loop":
            is_asked = self.config.mode == "ask" and self.host.can_ask and step.role != "file-read"
            finding.action = "ask" if is_asked else "deny"
            finding.next_step = "Run it once more?" if is_asked else self.host.control_hint

    def announce(self, finding: Finding) -> None:
        """Put a finding in the answer, the ledger and the turn's line."""
        self.decision.findings.append(finding)
        self.decision.count(finding.guard, counts_of(finding))
        if finding.is_for_person:
            self.tell_person(finding.line())
        elif finding.action == "ask":
            return  # The person has seen it.
        elif deed := deed_of(finding):
            self.run.turn_counts[deed] = self.run.turn_counts.get(deed, 0) + 1
        elif finding.action == "warn":
            self.run.other_warnings += 1

    def save_evidence(self, incident: Incident) -> None:
        """Have an incident's file written."""
        self.decision.incidents = [*self.decision.incidents, incident]

    def decide_spent_budget(self, finding: Finding, step: Step) -> None:
        """Stop every further call of the run, and record it once."""
        self.soften(finding, step)
        meter = self.run.meter
        if finding.rule not in meter.spent_on:
            meter.spent_on.append(finding.rule)
            self.announce(finding)
            blocks = 1 if finding.stops() else 0
            self.save_evidence(Incident(digest(f"{step.id}{step.time} budget"), finding, True, blocks))
            if finding.action == "halt":
                self.decision.count("budget", {"halts": 1})
        elif finding.stops():
            self.decision.findings.append(finding)
            self.decision.is_repeat = True

    def climb_ladder(self, finding: Finding, step: Step) -> None:
        """Make a block a halt, in `halt` mode or when the agent has ignored the blocks before it."""
        ladder = self.history.ladder
        if finding.first_call > ladder.last_call:  # It did heed them, and this is a new loop.
            ladder = self.history.ladder = Ladder()
        if step.message != ladder.last_message:
            ladder.messages += 1
        ladder.last_message = step.message
        ladder.last_call = step.number
        ignored = ladder.messages - 1
        if self.config.mode == "halt":
            finding.action = "halt"
        elif ignored >= IGNORED_BLOCKS and self.config.mode != "warn":
            finding.action = "halt"
            finding.summary += f" {ignored} blocks were ignored."
            finding.brief = f"{finding.brief.rstrip('.')}, and the agent ignored the blocks."

    def episode_of(self, finding: Finding, step: Step) -> Episode:
        """Return the episode whose evidence a finding shares, or a new one."""
        episode = self.history.episode
        if not episode or finding.first_call > episode.last_call:
            episode = self.history.episode = Episode(digest(f"{step.id}{step.time}"))
            self.decision.count("loop", {"loops": 1})
        if not self.run.has_looped:
            self.run.has_looped = True
            self.decision.count("loop", {"runs_looped": 1})
        episode.last_call = step.number
        return episode

    def decide_loop(self, finding: Finding, step: Step) -> None:
        """Give a loop's finding, unless it is only one more warning too soon."""
        if finding.action == "deny":
            self.climb_ladder(finding, step)
        self.soften(finding, step)
        episode = self.episode_of(finding, step)
        severity = SEVERITY[finding.action]
        is_first_exact = finding.rule in ("repeat", "cycle") and finding.rule not in episode.rules
        is_too_soon = step.number < episode.quiet_until and not is_first_exact  # No block comes without its warning.
        if finding.action == "warn" and is_too_soon:
            return
        episode.quiet_until = step.number + episode.gap
        if finding.action == "warn":
            episode.gap *= 2
        elif deed_of(finding):
            episode.blocks += 1
        if finding.action == "halt" and severity > episode.severity:  # Once, however many calls it stops.
            self.decision.count("loop", {"halts": 1})
        if finding.stops() or not episode.severity:
            self.save_evidence(Incident(episode.name, finding, not episode.severity, episode.blocks))
        episode.rules = [*{*episode.rules, finding.rule}]
        episode.severity = max(episode.severity, severity)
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
        self.session = run.session
        self.history = history
        self.policy = Policy(config, host, world, run, history)
        self.decision = self.policy.decision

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
            elif isinstance(event, HaltPossible):
                self.repeat_halt()
            elif isinstance(event, Prompt):
                self.prompted(event)
            elif isinstance(event, Notification):
                self.notified(event)
            elif isinstance(event, TurnEnded):
                self.turn_ended()
            elif isinstance(event, Compacted):
                self.compacted()
            elif isinstance(event, SessionStarted):
                self.session_started(event)
            elif isinstance(event, SessionEnded):
                self.session_ended()
        if self.origin.agent and not self.host.shows_subagent_notes:
            self.session.untold = [*self.session.untold, *self.decision.for_person][-5:]
            self.decision.for_person = []
        return self.decision

    def catch_up(self) -> None:
        """Bring into this agent's history what has happened in the session since its last event."""
        history = self.history
        if history.run_number != self.run.number:
            history.run_number = self.run.number
            history.changes = self.run.changes
            history.start_afresh(self.world.now)
        if history.changes != self.run.changes:
            history.changes = self.run.changes
            self.mark("change")

    def mark(self, mark: Mark) -> None:
        """Note something that happened outside the agent's own calls."""
        self.history.add_mark(mark, self.world.now)

    def tell_others(self) -> None:
        """Put a "change" mark in every other agent's history, at its next event."""
        self.run.changes += 1
        self.history.changes = self.run.changes

    def tell_others_of(self, step: Step) -> None:
        """Tell the other agents of a call, at its start and its end. To them an edit is progress, an action a doubt."""
        if not step.may_have_changed_something():
            return
        self.run.actions += 1
        self.session.keep_busy(self.origin.agent, self.world.now)
        if step.effect == "edit" or step.writes_a_file:
            self.tell_others()

    def is_excluded(self, call: Call) -> bool:
        """Tell whether the loop guard leaves a call alone."""
        if call.role == "question" or listed(call.tool, self.config.loop_exclude_tools):
            return True
        patterns = self.config.loop_exclude_commands
        return bool(call.command) and any(listed(text, patterns) for text in (call.command.strip(), *call.parts))

    def is_in_doubt(self, call: Call, step: Step, streak: Streak, steps: list[Step]) -> bool:
        """Tell whether something that overloop cannot see into may have changed what a call gives."""
        others = [until for worker, until in self.session.busy_until.items() if worker != digest(self.origin.agent)]
        if step.effect != "noop" and any(until > streak.first_time for until in others):
            return True
        commands = [other for other in steps if other.role == "shell" and other.is_progress_for(step)]
        if not self.host.reports_messages and any(other.status == "running" for other in commands):
            return True  # Such a host may leave a slow command running, and say nothing until it ends.
        lap = lap_before(steps, step)
        if streak.tier != SURE or not lap or step.effect == "noop" or not is_due(self.config, streak, step):
            return False
        # A command may write the files that its error names, so those count only from its end.
        named = [name for other in lap for name in other.named_files]
        changed = self.world.has_changed
        return changed(self.history.files, call.cwd, lap[0].time) or changed(named, call.cwd, lap[0].end_time)

    def add_step(self, call: Call) -> Step:
        """Add a call to the history."""
        self.history.calls += 1
        step = step_of(call, self.world)
        step.id = digest(call.id or f"{self.world.now} {self.history.calls}")
        step.number = self.history.calls
        step.message = self.history.messages
        step.time = self.world.now
        if self.is_excluded(call):
            step.is_excluded = True
        if step.path:
            newest(self.history.files, step.path, True, REMEMBERED)
        self.history.steps.append(step)
        return step

    def known_step(self, call: Call, awaits: Callable[[Step], bool]) -> Step | None:
        """Return the oldest step of a call that awaits an event. A provider may give many calls one id, or none."""
        waiting = [step for step in self.history.steps if awaits(step) and (not call.id or step.id == digest(call.id))]
        equal = [step for step in waiting if step.call_print == call.fingerprint()]
        return next(
            iter(equal or waiting if call.id else equal), None
        )  # Events may spell one call's input in two ways.

    def drop_old_steps(self, message: int) -> None:
        """Keep the history bounded, but keep the message at hand whole."""
        needed = max(self.config.loop_window, self.config.loop_threshold) + 10
        at_hand = len([step for step in self.history.steps if step.message == message])
        del self.history.steps[: -max(HISTORY_STEPS, needed, min(at_hand, LARGEST_MESSAGE))]

    # Before a call

    def call_starting(self, call: Call) -> None:
        """Block a spent budget, a loop or a redundant read."""
        self.notice_unannounced_turn()
        step = self.add_step(call)
        step.has_started = True
        self.spend(step, calls=1)
        if not self.decision.stop():
            self.check_call(call, step)
        if stop := self.decision.stop():
            self.stop_call(step, stop)
        if step.status != "blocked":
            self.let_start(call, step)
        self.drop_old_steps(step.message)

    def notice_unannounced_turn(self) -> None:
        """Take a new turn that no prompt began for the person's own command, which may follow a rewind."""
        if self.origin.agent or self.origin.turn_id in ("", self.run.turn_id):
            return
        self.run.turn_id = self.origin.turn_id
        self.run.halt_reason = ""
        self.history.start_afresh(self.world.now)
        self.tell_others()

    def spend(self, step: Step, calls: int) -> None:
        """Apply the budgets."""
        self.run.meter.calls += calls
        if self.config.budget_tokens:
            self.world.count_tokens(self.run.meter)
        self.policy.decide(guard_budget(self.config, self.run.meter), step)

    def check_call(self, call: Call, step: Step) -> None:
        """Apply the loop guard and the redundant-read guard to a call that has yet to run."""
        steps = self.history.before(step)
        shown = self.history.shown
        view = self.look(call, step, steps) if call.role == "file-read" else None
        if streak := standing_streak(steps, step) or streak_before(self.config, self.host, steps, step):
            step.streak = streak
            step.is_in_doubt = self.is_in_doubt(call, step, streak, steps)
        loop = guard_streak(self.config, self.host, steps, step)
        if invitation := shown.take_invitation(step):
            self.let_through(step, invitation)
        elif loop and not step.is_excluded:
            self.policy.decide(loop, step)
        elif call.task and not step.is_excluded:
            self.policy.decide(guard_halted_task(self.run.hand_offs.count(f"halted {digest(call.task)}"), step), step)
        elif not self.host.can_dedupe or not dedupes(self.config, call) or (streak and streak.attempts > 1):
            return
        elif view and not self.host.answers_rereads and not self.session.host_dedupes:
            self.policy.decide(guard_read(call, step, view, shown, self.world), step)
        elif call.role == "fetch":
            self.policy.decide(guard_fetch(step, shown, self.world), step)

    def look(self, call: Call, step: Step, steps: list[Step]) -> FileView:
        """Look at the file that a call will read, and note whether it has changed unseen."""
        view = self.world.look(call)
        step.file_stamp = view.stamp
        step.lines = view.lines
        last = next((earlier for earlier in reversed(steps) if earlier.path == step.path), step)
        if last.file_stamp not in ("", view.stamp):
            step.found_change = True
        return view

    def let_through(self, step: Step, invitation: Invitation) -> None:
        """Pass a call that was asked for again, and take back the saving if it was for nothing."""
        step.was_invited = True
        if invitation.refund_chars and invitation.at_actions in (None, self.run.actions):
            self.decision.count("dedup", {"chars_saved": -invitation.refund_chars, "asked_again": 1})

    def let_start(self, call: Call, step: Step) -> None:
        """Note what a call sets going."""
        self.tell_others_of(step)
        if call.task and self.run.hand_offs.deepen(call.task) == HAND_OFFS:
            fact = f'one task has been handed to {HAND_OFFS} subagents: "{self.task_name(call)}"'
            self.policy.tell_person(f"overloop: {fact}. Interrupt if that is not meant.")
        if call.scheduled_prompt:
            newest(self.session.scheduled, digest(call.scheduled_prompt.strip()), True, 50)

    def task_name(self, call: Call) -> str:
        """Name the task that a call hands to a subagent."""
        return one_line(self.world.conceal((call.task_name or call.task)[:CONCEALED_CHARS]), 40)

    def stop_call(self, step: Step, stop: Finding) -> None:
        """Note that a call was blocked, or put to the person."""
        step.stopped_by = stop.guard
        if step.streak and stop.guard == "loop":
            step.streak.was_blocked = True
        if stop.action == "ask":
            return
        step.status = "blocked"
        if stop.guard == "dedup":
            self.history.shown.invite(step).refund_chars = stop.avoided_chars
        if not self.host.reports_messages:
            self.history.messages += 1  # No other event will come for this call.
        if stop.action == "halt":
            self.history.halt = stop
            self.note_halt(stop)

    def note_halt(self, halt: Finding) -> None:
        """Keep the reason for a halt, which a host may tell neither a subagent's parent nor a script."""
        self.run.halt_reason = f"overloop: {LEADS['halt']}{halt.title()}"
        if self.origin.agent:
            subagent = self.session.subagent(self.origin.agent)
            subagent.halt_summary = halt.summary
            subagent.halt_title = halt.title()
            subagent.is_halt_told = False
            self.run.hand_offs.deepen(f"halted {subagent.task_print}")
            self.session.busy_until.pop(digest(self.origin.agent), None)
            self.run.halt_reason = f"overloop: {subagent.name()} was stopped before it finished. {halt.title()}"

    def repeat_halt(self) -> None:
        """Give a halt again, to a host that could not act on it before the call."""
        if self.history.halt and not self.decision.stop() and not self.policy.is_off:
            self.decision.findings = [self.history.halt]
            self.decision.is_repeat = True

    # After a call

    def call_finished(self, call: Call, result: Result) -> None:
        """Record a result, and replace an output that the agent already has or that is too large."""
        known = self.known_step(
            call, lambda step: step.status == "running" and not step.has_finished and not step.was_delivered
        )
        step = known or self.add_step(call)
        if result.saved_path:
            survey_of(result, self.world)
        if halt := self.follow_up(call, result):
            result = Result("failed", halt)
        if not result.is_shown_later:
            self.settle(call, step, result)
        if result.can_be_replaced and self.host.can_replace and not self.policy.is_off:
            self.replace_output(call, step, result)
        if result.cut_hint and self.config.truncate_enabled and not self.run.has_hinted and not self.policy.is_off:
            self.run.has_hinted = True
            self.decision.for_model.append(result.cut_hint)
            self.decision.count("trim", {"chars_saved": -len(result.cut_hint), "notice_chars": len(result.cut_hint)})
        step.has_finished = True
        self.drop_old_steps(step.message)

    def settle(self, call: Call, step: Step, result: Result) -> None:
        """Record a call's result from the first event that has it, which is before any replacement."""
        if step.status != "running":
            return
        record_result(step, call, result, self.world)
        if step.never_ran():
            if step.stopped_by:
                step.status = "blocked"
            elif result.status == "declined":
                self.mark("answer")
            return
        if result.can_be_replaced:
            step.shown_chars = result.shown_chars
        self.weigh_news(call, step, result)
        if step.overrules and step.streak and step.streak.was_blocked and step.result_print != step.streak.result_print:
            self.decision.count("loop", {"overruled": 1})
        if step.stopped_by or step.role == "question":  # A call that was put to the person, and ran, was approved.
            step.stopped_by = None
            self.mark("answer")
        if step.effect == "edit" and result.status == "ok":
            self.history.thrash = Thrash()
        self.tell_others_of(step)

    def follow_up(self, call: Call, result: Result) -> str:
        """Note the tasks that a call has started or ended. If its subagent was halted, return why."""
        if result.background_id or (call.leaves_a_process and result.status == "ok"):
            self.session.keep_busy(result.background_id or "shell", self.world.now + TASK_LIFE)
        if result.was_deduped:
            self.session.host_dedupes = True
        if not result.subagent_id:
            return ""
        subagent = self.session.subagent(result.subagent_id)
        subagent.task_print = digest(call.task)
        subagent.task_name = self.task_name(call)
        if subagent.halt_summary:  # Only now is it known which task was halted.
            self.run.hand_offs.deepen(f"halted {subagent.task_print}")
        return subagent.halt_summary

    def weigh_news(self, call: Call, step: Step, result: Result) -> None:
        """Note whether a result has told the agent anything."""
        earlier = [other for other in those_that_ran(attempts_at(step, self.history.steps)) if other is not step]
        known = {other.result_print for other in earlier if other.status != "running"}
        step.is_fresh = step.result_print not in known
        if step.is_fresh and known and step.effect == "read" and step.role != "file-read":  # Its stamp tells.
            step.found_change = True
        lately = calls_since(self.history.steps[-7:], lambda other: bool(other.mark))
        is_polled = step.is_fresh and step.role == "shell" and len(attempts_at(step, lately)) > 3
        text = plain_words(result.text[:FAILURE_CHARS]) if is_polled else result.text  # Then a spinner is no news.
        has_new_line = step.effect != "edit" and self.history.shown.lines.add(text) and step.effect != "noop"
        if showed_nothing_new(step, has_new_line, is_first_attempt=not earlier):
            step.showed_nothing_new = True
        if step.is_fresh and not step.showed_nothing_new and not call.scheduled_prompt:  # The next alarm is no news.
            self.run.wake_ups.counts = {}

    def replace_output(self, call: Call, step: Step, result: Result) -> None:
        """Apply the output rules. Nothing is cut until the whole output is on disk."""
        output = Output(call, step, result, self.history.shown, self.host, self.world)
        offers = (rule(self.config, output) for rule in OUTPUT_RULES)
        replacement = next((offer for offer in offers if offer and offer.chars() < result.shown_chars), None)
        if not replacement:
            return
        if replacement.spill_path:
            self.world.save_spill(replacement.spill_path, call, result)
        self.decision.replacement = replacement
        step.was_noted = replacement.guard == "dedup"
        finding = Finding(replacement.guard, replacement.rule, "replace", step.describe())
        finding.subject = step.subject()
        finding.brief = replacement.brief
        finding.first_call = step.number
        finding.avoided_chars = result.shown_chars - replacement.chars()
        self.policy.decide(finding, step)

    # After a message

    def message_delivered(self, calls: list[tuple[Call, Result]]) -> None:
        """Record what the model was shown, then warn or halt."""
        if not calls:
            return
        self.notice_unannounced_turn()
        steps = []
        for call, result in calls:
            steps.append(step := self.delivered_step(call, result))
            step.was_delivered = True
            if result.needed_an_event and step.has_started and not step.has_finished:
                result.status = "refused"
            self.settle(call, step, result)
            self.deliver(call, step, result)
        self.history.messages += 1
        self.review(steps)
        if any(step.status == "rejected" for step in steps):  # These had no event before they were turned down.
            self.spend(steps[-1], calls=0)
        if (stop := self.decision.stop()) and stop.action == "halt":
            self.history.halt = stop
            self.note_halt(stop)
        elif self.history.halt and any(step.id == self.history.halt.step_id for step in steps):
            self.repeat_halt()
        self.pass_on_notes([result for _, result in calls])
        self.drop_old_steps(steps[-1].message)

    def delivered_step(self, call: Call, result: Result) -> Step:
        """Return the step of a call in a delivered message."""
        if step := self.known_step(
            call, lambda step: not step.was_delivered and (self.host.reports_messages or step.status != "blocked")
        ):
            return step
        if result.status == "rejected":  # Any other call has been counted at its start, and since forgotten.
            self.run.meter.calls += 1
        return self.add_step(call)

    def deliver(self, call: Call, step: Step, result: Result) -> None:
        """Remember what has now reached the model, and charge what it reads back from a spill."""
        if step.never_ran():
            return
        shown = self.history.shown
        step.shown_chars = max(step.shown_chars, result.shown_chars)
        if self.world.looks_into_spill(call):
            self.decision.count("trim", {"chars_saved": -result.shown_chars})
        if step.status != "ok":
            shown.forget(call, step)
        elif call.role == "file-read":
            shown.remember_lines(call, step, result, self.world)
            if not step.is_excluded:
                self.policy.decide(guard_thrash(self.history.thrash, step), step)
        elif self.host.can_dedupe and dedupes(self.config, call):
            shown.remember_output(step, result, self.run.actions)

    def review(self, steps: list[Step]) -> None:
        """Apply the rules that need results, and give at most one finding for a message."""
        for step in reversed(steps):
            if finding := self.review_step(step):
                self.policy.decide(finding, step)
                return

    def review_step(self, step: Step) -> Finding | None:
        """Return the most exact finding that a result gives rise to."""
        before = self.history.before(step)
        steps = [*before, step]
        if step.status == "refused":
            return guard_rejections(steps)
        if step.was_rejected():
            return guard_rejections(steps) or self.review_looser(steps)
        if step.never_ran() or step.is_excluded:
            return None
        exact = None if step.was_invited else review_streak(self.config, before, step)
        return exact or guard_same_error(steps) or self.review_looser(steps)

    def review_looser(self, steps: list[Step]) -> Finding | None:
        """Apply the rules that compare loosely."""
        if steps[-1].is_excluded:
            return None
        return guard_similar(self.config, steps, self.world.likeness) or guard_no_news(steps)

    def pass_on_notes(self, results: Sequence[Result] = ()) -> None:
        """Tell the main agent, or the agent whose results name the subagent, why a subagent was stopped."""
        me = self.origin.agent
        for agent, subagent in self.session.subagents.items():
            if not subagent.halt_summary or subagent.is_halt_told or agent == me:
                continue
            if me and not any(agent in result.text for result in results):
                continue
            subagent.is_halt_told = True
            news = f"overloop: {subagent.name()} was stopped before it finished."
            self.decision.for_model.append(f"{news} {subagent.halt_summary}")
            self.decision.for_person.append(f"{news} {subagent.halt_title}")
            self.run.halt_reason = self.run.halt_reason and self.decision.for_person[-1]  # Now it has a name.
            chars = len(self.decision.for_model[-1])
            self.decision.count("loop", {"chars_saved": -chars, "notice_chars": chars})
        self.show_untold()

    def show_untold(self) -> None:
        """Show the person what arose where the host would not have shown it."""
        if not self.origin.agent:
            self.decision.for_person += self.session.untold
            self.session.untold = []

    # Between calls

    def prompted(self, prompt: Prompt) -> None:
        """Start a run, if this is the person speaking."""
        if prompt.may_be_scheduled and digest(prompt.text.strip()) in self.session.scheduled:
            self.notified(Notification(prompt.text))
            return
        self.pass_on_notes()
        self.start_run()
        self.decision.count("run", {"runs": 1})

    def notified(self, notification: Notification) -> None:
        """Note progress that does not start a run."""
        self.mark("notification")
        self.run.actions += 1
        if notification.ended_task:
            self.session.busy_until.pop(digest(notification.ended_task), None)
            self.tell_others()
        if self.origin.turn_id != self.run.turn_id:  # A new turn, so there may have been a rewind, which fires nothing.
            self.run.turn_id = self.origin.turn_id
            self.history.shown = Shown(self.history.shown.lines)
        if self.run.wake_ups.deepen(notification.text) == IDLE_WAKE_UPS + 1:
            fact = f"the agent was woken {IDLE_WAKE_UPS} times in a row, and found nothing new"
            self.policy.tell_person(f"overloop: {fact}. Tell it to stop.")
        self.pass_on_notes()

    def start_run(self) -> None:
        """Begin a new run."""
        self.run.start_next()
        self.run.turn_id = self.origin.turn_id
        if not self.host.reports_messages:  # Such a host may name a subagent's transcript only in its own events.
            self.run.meter.counts_from = self.world.timestamp()
        if self.config.budget_tokens:
            self.world.count_tokens(self.run.meter)

    def turn_ended(self) -> None:
        """Tell the person what overloop did in the turn, and when the context has grown dear."""
        self.session.keep_busy(
            "another hook", self.world.now
        )  # If the agent goes on with no prompt, that sent it back.
        self.history.halt = None
        if self.origin.agent:
            return
        self.show_untold()
        if self.config.summary:
            self.policy.tell_person(turn_line(self.run.turn_counts, self.run.other_warnings, self.host))
        self.run.turn_counts = {}
        self.run.other_warnings = 0
        if self.config.context_notice_tokens:
            self.policy.tell_person(context_line(self.config, self.session, self.world.context(), self.host))

    def compacted(self) -> None:
        """Forget what has left the context."""
        self.mark("compact")
        self.history.shown = Shown()
        self.history.thrash = Thrash(before=self.history.thrash.now or self.history.thrash.before)

    def session_started(self, event: SessionStarted) -> None:
        """Begin afresh."""
        if event.copies_history:
            self.run.meter.counts_from = self.world.timestamp()
        self.session.busy_until = {}
        self.start_run()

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
    "PowerShell": Tool("shell", "act", output="stdout", limit=30000, caption=True),
    "Read": Tool("file-read", "read", output="content", limit=MAX_BYTES),
    "Grep": Tool("search", "read", output="content", limit=20000),
    "Glob": Tool("search", "read", output="filenames"),
    "LS": Tool("search", "read"),
    "LSP": Tool("search", "read"),
    "ToolSearch": Tool("search", "read"),
    "WebFetch": Tool("fetch", "read", output="result"),
    "WebSearch": Tool("remote", "read"),
    "ListMcpResourcesTool": Tool("remote", "read"),
    "ReadMcpResourceTool": Tool("remote", "read"),
    "Edit": Tool("edit", "edit"),
    "MultiEdit": Tool("edit", "edit"),
    "Write": Tool("edit", "edit"),
    "NotebookEdit": Tool("edit", "edit"),
    "TodoWrite": Tool("other", "read"),
    "Monitor": Tool("poll", "act", caption=True),  # It runs any shell command.
    "TaskOutput": Tool("poll", "read"),
    "BashOutput": Tool("poll", "read"),
    "TaskCreate": Tool("poll", "read"),  # A to-do list changes nothing, and may be gone over many times.
    "TaskUpdate": Tool("poll", "read"),
    "TaskList": Tool("poll", "read"),
    "TaskGet": Tool("poll", "read"),
    "GetTask": Tool("poll", "read"),
    "Poll": Tool("poll", "read"),
    "McpTaskCheck": Tool("poll", "read"),
    "ReadNotifications": Tool("poll", "read"),
    "WaitForMcpServers": Tool("poll", "read"),
    "ListAgents": Tool("poll", "read"),
    "CronList": Tool("poll", "read"),
    "ScheduleWakeup": Tool("poll", "read"),
    "AskUserQuestion": Tool("question", "act"),
    "ExitPlanMode": Tool("question", "act"),
    "Agent": Tool("agent", "act", caption=True),
    "Task": Tool("agent", "act", caption=True),
}
MCP_TOOL = Tool("remote", "act")
UNKNOWN_TOOL = Tool("other", "act")
GESTURES = word_set("click press type scroll swipe tap computer")
OVERRULE = "again:"
TARGET_KEYS = ("command", "pattern", "file_path", "url", "query")


def tool_named(name: str) -> Tool:
    """Return a tool's row."""
    return MCP_TOOL if name.startswith("mcp__") else TOOLS.get(name, UNKNOWN_TOOL)


def waits(call: Call) -> bool:
    """Tell whether a tool sleeps or polls, or a call looks at a background task's output."""
    target = (call.command or call.path)[:SHELL_CHARS].replace("\\", "/")
    if call.role == "poll" or ("/tasks/" in target and ".output" in target):
        return True
    if not call.tool.startswith("mcp__"):
        return False
    words = words_of(f"{call.tool.rpartition('__')[2].replace('-', ' ')} {field(call.input, 'action')}")
    return "status" in words or not WAIT_WORDS.isdisjoint(words)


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
    call.effect = tool.effect
    call.command = field(arguments, "command")
    call.path = field(arguments, "file_path") or field(arguments, "notebook_path")
    call.target = next(filter(None, (field(arguments, key) for key in TARGET_KEYS)), "")
    call.depends_on_outside = tool.role in ("fetch", "remote", "agent")
    call.is_gesture = tool is MCP_TOOL and not GESTURES.isdisjoint(words_of(call.tool))
    if tool.role == "shell":
        study_shell(call, call.command.replace("\\", "/") if name == "PowerShell" else call.command)
        call.overrules = field(tool_input, "description").lstrip().lower().startswith(OVERRULE)
    elif tool.role == "file-read":
        call.lines = lines_asked_for(arguments)
        call.asks_for_content = "offset" in arguments or "limit" in arguments
    elif tool.role == "agent":
        call.task = field(arguments, "prompt")
        call.task_name = field(tool_input, "description")
    elif name in ("CronCreate", "ScheduleWakeup"):
        call.scheduled_prompt = field(arguments, "prompt")
    call.waits = call.waits or waits(call)
    return call


# ---- Claude Code: its results

REJECTION = "<tool_use_error>"  # How it begins the result of a call that it found invalid.
EXIT_CODE = "Exit code "
CUT_MARK = " characters truncated] ..."
CUT_HINT = (  # No hook can replace or save a failed command's output.
    "overloop: part of this output was cut, and is saved nowhere. If you need it, run the command again with "
    '`2>&1; echo "exit $?"` after it. You will then get all of it, or its telling lines and a file that has the rest.'
)
# How it begins the result of a call that never ran. The many other refusals are known by their lack of a result event.
BY_THE_PERSON = ("The user doesn't want to", "[Request interrupted by user")
CANCELLATIONS = (REJECTION + "Sibling tool call", REJECTION + "Cancelled")
REFUSALS = ("overloop:", "PreToolUse:", "Claude requested permissions", "Permission to use", "Permission for this")
COUNTERS_AFTER_RESULTS = ("[rerun: ", "[result-id: ")  # Versions 2.1.92 to 2.1.108 put one after each result.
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


def without_counter(text: str) -> str:
    """Drop the counter that makes every result of some versions differ."""
    start = text.rfind("[", -40)
    if start >= 0 and text.startswith(COUNTERS_AFTER_RESULTS, start) and text.rstrip().endswith("]"):
        return text[:start].rstrip("\n ")
    return text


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


def result_of_other_shape(response: Any) -> Result:
    """Read an output that cannot be replaced, such as an image or a subagent's report."""
    is_image = field(response, "type") in ("image", "pdf", "parts") or field(response, "isImage", bool)
    if is_image:
        result = Result("ok", seal(digest(dumps(response, sort=True))))
    else:
        result = Result("ok", "")
        result.is_shown_later = True
    result.has_image = is_image
    result.was_deduped = field(response, "type") == "file_unchanged"
    result.subagent_id = field(response, "agentId")
    if field(response, "status") == "async_launched":
        result.background_id = result.subagent_id
    elif isinstance(response, dict) and "timeoutMs" in response:  # Monitor's, and not a to-do's.
        result.background_id = field(response, "taskId")
    return result


def result_of_success(name: str, response: Any, limit: int = 0) -> Result:
    """Read the structured output of a call that ran. A `limit` stands in for the tool's usual one."""
    if (text := output_of(name, response)) is None:
        return result_of_other_shape(response)
    tool = tool_named(name)
    if tool.role == "fetch" and field(response, "code", int) >= 400:
        return Result("failed", f"HTTP {response['code']}\n{text}")
    result = Result("ok", without_counter(text))
    result.aside = field(response, "stderr")
    result.can_be_replaced = True
    result.has_image = has_image(response)
    result.first_line = field(field(response, "file", dict), "startLine", int) or 1
    if tool.role == "shell":
        result.saved_path = field(response, "persistedOutputPath")
        result.saved_size = field(response, "persistedOutputSize", int)
        result.background_id = field(response, "backgroundTaskId")
        result.timed_out = "timedOutAfterMs" in response
    if result.saved_path or len(text) > (limit or tool.limit):
        result.host_cuts_it = True
        result.preview_room = CUT_PREVIEW_CHARS
        result.shown_chars = CUT_SHOWN_CHARS
    return result


def result_of_failure(text: str) -> Result:
    """Read the text of a call that failed."""
    text = without_counter(text)
    start, cut, end = text.partition(CUT_MARK)
    if cut:  # The cut falls in mid-line, and moves with every digit before it.
        start, _, count = start.rpartition("\n\n... [")
        text = "\n".join([start.rpartition("\n")[0], f"[… {count} …]", end.lstrip("\n").partition("\n")[2]])
    result = Result("failed", text)
    result.shown_chars = len(start) + len(end)
    result.cut_hint = CUT_HINT if cut and text.startswith(EXIT_CODE) else ""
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


def result_as_delivered(name: str, response: Any, reports_results: bool = False) -> Result:
    """Read what the model was shown. PostToolBatch has no error flag, so the text must tell."""
    text = without_counter(text_of(response))
    if text.startswith(BY_THE_PERSON):
        return Result("declined", text)
    if text.startswith(CANCELLATIONS):
        return Result("cancelled", text)
    if text.startswith(EXIT_CODE):
        return result_of_failure(text)
    if text.startswith(REJECTION):
        result = Result("rejected", text.removeprefix(REJECTION).replace("</tool_use_error>", ""))
        result.shown_chars = len(text)
        return result
    result = Result("refused" if text.startswith(REFUSALS) else "ok", text)
    result.needed_an_event = reports_results
    result.has_image = has_image(response)
    if tool_named(name).role == "file-read":
        result.lines_delivered = delivered_count(text)
    return result


# ---- Claude Code: its settings

EVENTS = {
    "PreToolUse": "",
    "PostToolUse": "",
    "PostToolUseFailure": "",
    "PostToolBatch": "",
    "UserPromptSubmit": "",
    "UserPromptExpansion": "overloop",
    "Stop": "",
    "SubagentStop": "",
    "SessionStart": "",
    "SessionEnd": "",
}
# What 0.1.0's PostToolUse entry matches.
RELEASED_RESULT_TOOLS = ("Bash", "Read", "Grep", "Glob", "WebFetch", "mcp__*")
MANAGED_FOLDERS = {"darwin": "/Library/Application Support/ClaudeCode", "win32": "C:\\Program Files\\ClaudeCode"}
# `python missing.py` exits 2, which would block every tool. This exits 0 when the files are gone.
# A hook lives too briefly to need the garbage collector, which would take a tenth of its time.
BOOT = """import gc,sys
gc.disable()
try:sys.path.insert(0,sys.argv[1]);from {} import hook
except Exception:sys.exit()
hook(sys.argv[1])"""
# The boot texts that were released before entries had a mark. Nothing else identifies those, so never take one out.
UNMARKED_BOOTS = (
    "import sys\ntry:sys.path.insert(0,sys.argv[1]);from {} import hook\n"
    "except Exception:sys.exit()\nhook(sys.argv[1])",
)
# Copilot CLI and VS Code load a project's entries too, without their `args`. They prefer these keys to `command`.
IDLE_ELSEWHERE = {"bash": "exit 0", "powershell": "exit 0"}
# Without this Claude Code drops the end of a failing log past 30,000 characters. The model is shown no more with it.
OUTPUT_VARIABLE = "BASH_MAX_OUTPUT_LENGTH"
OUTPUT_LENGTH = "150000"
# Python accepts any name after -X. It marks an entry as overloop's, and is what /hooks shows of it.
ENTRY_MARKS = {"overloop": "overloop", "overloop_semantic": "overloop-model"}


def expand_home(path: str) -> str:
    """Return an absolute path for one that may begin with ~."""
    expanded = os.path.expanduser(path)
    if path.startswith("~") and (not os.path.isabs(expanded) or os.environ.get("HOME") == ""):
        raise OverloopError(f"there is no home folder for {path}; set HOME")
    return os.path.abspath(expanded)


def is_repository(folder: str) -> bool:
    """Tell whether a folder is a repository's root. A shared one such as /tmp is not, whatever was left in it."""
    return os.path.exists(os.path.join(folder, ".git")) and not os.stat(folder).st_mode & 0o1000


def repository_root(folder: str) -> str:
    """Return the root of the repository that holds a folder, or the folder itself if none does."""
    start = root = os.path.abspath(folder)
    while not is_repository(root):
        if root == os.path.dirname(root):
            return start
        root = os.path.dirname(root)
    return root


def settings_path(project: str | None) -> str:
    """Return the user's settings file, or the local one of the repository that holds a folder."""
    if project is None:
        return os.path.join(expand_home(os.environ.get("CLAUDE_CONFIG_DIR") or "~/.claude"), "settings.json")
    return os.path.join(repository_root(project), ".claude", "settings.local.json")


def settings_in_reach(project: str) -> list[str]:
    """Return the user's and the project's settings files that apply in a folder, the weakest first."""
    here = [
        os.path.join(os.path.abspath(project), ".claude", name) for name in ("settings.json", "settings.local.json")
    ]
    return list(dict.fromkeys([settings_path(None), *here, settings_path(project)]))


def managed_settings_paths() -> list[str]:
    """Return the settings files that an administrator may have put on this machine, the weakest first."""
    folder = MANAGED_FOLDERS.get(sys.platform, "/etc/claude-code")
    extras = os.path.join(folder, "managed-settings.d")
    names = sorted(os.listdir(extras)) if os.path.isdir(extras) and os.access(extras, os.R_OK) else []
    paths = [os.path.join(extras, name) for name in names if name.endswith(".json")]
    return [os.path.join(folder, "managed-settings.json"), *paths]


def shell_limit(project: str) -> int:
    """Return the `bashOutputMaxChars` in force, or 0. No event tells whether an output under 150,000 will be cut."""
    limit = 0
    for path in (*settings_in_reach(project), *managed_settings_paths()):
        try:
            with open(path, encoding="utf-8-sig") as file:
                limit = field(loads(file.read(MAX_BYTES).strip()), "bashOutputMaxChars", int) or limit
        except (OSError, ValueError, RecursionError):
            continue
    return limit


def hook_entry_for(python: str, lib: str) -> Json:
    """Return the entry that starts the hook: no shell, no site packages, cached bytecode."""
    arguments = ["-X", ENTRY_MARKS["overloop"], "-I", "-S", "-c", BOOT.format("overloop"), lib]
    return {"type": "command", "command": python, "args": arguments, "timeout": 30, **IDLE_ELSEWHERE}


def model_entry_for(python: str, lib: str) -> Json:
    """Return the entry that starts the embedding model's hook, off the blocking path."""
    arguments = ["-X", ENTRY_MARKS["overloop_semantic"], "-I", "-c", BOOT.format("overloop_semantic"), lib]
    return {"type": "command", "command": python, "args": arguments, "async": True, **IDLE_ELSEWHERE}


def module_of(entry: Any) -> str:
    """Name the module of overloop's that an entry starts. For the user's own entries that is none."""
    arguments = field(entry, "args", list)
    for module, mark in ENTRY_MARKS.items():
        if arguments[:2] == ["-X", mark] or any(boot.format(module) in arguments[:-1] for boot in UNMARKED_BOOTS):
            return module
    return ""


# ---- Claude Code: its events and answers

USAGE_KEYS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
NOT_THE_PERSON = ("<task-notification>", "<agent-message ", "<teammate-message ", "<cross-session-message ")
WAKE_UP_SOURCES = ("system", "loop_wakeup", "schedule_wakeup", "poll_event")
COMMAND_NAMES = ("overloop", "overloop:overloop")  # The second is the plugin's.
REASON_CHARS = 200  # What the screen shows of a denial, Claude Code's own prefix included.
OWN_DEDUP_VERSIONS = ((2, 1, 86), (2, 1, 317))  # From the first, and up to the second, it answers a re-read itself.


def dedupes_itself(version: str) -> bool:
    """Tell whether a version of Claude Code, such as 2.1.139, answers a re-read with a note of its own."""
    numbers = tuple(int(part) for part in version.split(".")[:3] if part.isascii() and part.isdigit())
    return OWN_DEDUP_VERSIONS[0] <= numbers < OWN_DEDUP_VERSIONS[1]


def between(text: str, start: str, end: str) -> str:
    """Return what stands between two marks."""
    return text.partition(start)[2].partition(end)[0]


def read_prompt(payload: Json) -> list[Event]:
    """Tell the person's prompts from all else that comes as one."""
    text = field(payload, "prompt")
    opening = text.lstrip()[:200]
    if opening.startswith("/") and opening[1:].split()[:1] in [[name] for name in COMMAND_NAMES]:
        return []  # UserPromptExpansion follows, and the model never sees it.
    is_tagged = any(line.startswith(NOT_THE_PERSON) for line in opening.split("\n")[:3])
    if is_tagged or field(payload, "source") in WAKE_UP_SOURCES:
        notification = Notification(text)
        if "<status>" in text:
            notification.ended_task = between(text, "<task-id>", "</task-id>")
        return [notification]
    prompt = Prompt(text)
    prompt.may_be_scheduled = field(payload, "source") != "user"
    return [prompt]


class ClaudeCode(Host):
    """The adapter for Claude Code."""

    name = "claude"
    title = "Claude Code"
    hears_every_result = False  # Its PostToolUse entry matches every tool. Only entries with a mark are known to.
    overrule_hint = f"If you know that the result will differ, repeat it with a `description` that starts `{OVERRULE}`."
    control_hint = "See /overloop why or /overloop pause."
    why_hint = "/overloop why explains."
    compact_hint = "Use /compact, or /clear between tasks."
    spill_hint = "search it, or Read a range"
    partial_view_notice = (
        "overloop: you were shown only lines {first}-{last} of this file. Do not Write the file from this view: "
        "the rest would be lost. Read on with offset={next}; a copy is in {path}"
    )

    def __init__(self) -> None:
        entry_point = os.environ.get("CLAUDE_CODE_ENTRYPOINT", "")
        version = between(os.environ.get("AI_AGENT", ""), "claude-code_", "_").replace("-", ".")
        is_older = bool(entry_point) and "CLAUDE_PID" not in os.environ  # For when the user has set AI_AGENT.
        self.answers_rereads = dedupes_itself(version) if version else is_older
        self.is_unattended = entry_point.startswith("sdk")
        self.shows_subagent_notes = self.is_unattended or not entry_point
        self.hears_every_result = self.hears_every_result or ENTRY_MARKS["overloop"] in sys._xoptions

    def origin(self, payload: Json) -> Origin:
        if not field(payload, "hook_event_name") or not field(payload, "session_id"):
            raise OverloopError("unreadable event: it needs a hook_event_name and a session_id")
        origin = Origin(payload["session_id"])
        origin.agent = field(payload, "agent_id")
        origin.project = os.environ.get("CLAUDE_PROJECT_DIR") or field(payload, "cwd")
        origin.transcript = field(payload, "transcript_path")
        origin.turn_id = field(payload, "prompt_id")
        origin.process = os.environ.get("CLAUDE_PID") or str(os.getppid())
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
            return [self.read_success(payload)]
        if name == "PostToolUseFailure":
            error = field(payload, "error")
            failure = Result("declined", error) if payload.get("is_interrupt") else result_of_failure(error)
            return [CallFinished(self.call(payload, payload), failure)]
        if name == "PostToolBatch":
            return [self.read_batch(payload)]
        if name == "UserPromptSubmit":
            return read_prompt(payload)
        if name == "UserPromptExpansion" and field(payload, "command_name") in COMMAND_NAMES:
            return [Instruction(field(payload, "command_args").split())]
        if name == "Stop" or (name == "SubagentStop" and field(payload, "agent_type")):  # A compaction has no type.
            return [TurnEnded()]
        if name == "SessionStart":
            source = field(payload, "source")
            return [Compacted() if source == "compact" else SessionStarted(copies_history=source == "fork")]
        return [SessionEnded()] if name == "SessionEnd" else []

    def read_success(self, payload: Json) -> CallFinished:
        """Read the output of a call that ran. The settings are looked at only when they could matter."""
        call = self.call(payload, payload)
        response = payload.get("tool_response")
        is_long = call.role == "shell" and len(field(response, "stdout")) > LOG_CHARS
        limit = shell_limit(self.origin(payload).project or ".") if is_long else 0
        return CallFinished(call, result_of_success(call.tool, response, limit))

    def read_batch(self, payload: Json) -> MessageDelivered:
        """Read the one event that sees every call."""
        calls = []
        for use in field(payload, "tool_calls", list):
            if isinstance(use, dict):
                call = self.call(use, payload)
                reports_results = self.hears_every_result or listed(call.tool, RELEASED_RESULT_TOOLS)
                calls.append((call, result_as_delivered(call.tool, use.get("tool_response"), reports_results)))
        return MessageDelivered(calls)

    def verdict(self, stop: Finding, tool: str) -> Json:
        """Return the fields that stop a call. There is no way to say `allow`, which would skip the permission check."""
        if stop.action == "ask":
            return {"permissionDecision": "ask", "permissionDecisionReason": stop.line()}
        reason = stop.line(REASON_CHARS - len(f"PreToolUse:{tool} hook error: "))
        if stop.action == "halt":
            reason = "overloop: blocked."  # The screen shows the halt's own line right below.
        return {"permissionDecision": "deny", "permissionDecisionReason": reason}

    def answer(self, payload: Json, decision: Decision) -> Json:
        """Return the JSON of a reply."""
        name = payload["hook_event_name"]
        answer: Json = {}
        specific: Json = {}
        for_person = list(decision.for_person)
        spoken = [finding for finding in decision.findings if finding.action != "replace" and not finding.is_for_person]
        for_model = [finding.message() for finding in spoken if finding.action != "halt"] + decision.for_model
        if replacement := decision.replacement:
            output = with_output(payload["tool_name"], payload["tool_response"], replacement.text)
            specific["updatedToolOutput"] = output
            for_model.append(replacement.notice)
        stop = decision.stop()
        if stop and name == "PreToolUse":
            specific.update(self.verdict(stop, field(payload, "tool_name")))
        if stop and stop.action == "halt":
            answer["continue"] = False
            answer["stopReason"] = stop.line()
            if self.is_unattended and not decision.is_repeat:  # Its output has no trace of a stopReason.
                for_person.append(stop.line())
        if decision.instruction_output:
            answer["decision"] = "block"
            answer["reason"] = decision.instruction_output
            specific["suppressOriginalPrompt"] = True
        if context := "\n".join(filter(None, for_model)):
            specific["additionalContext"] = context
        if for_person:
            answer["systemMessage"] = "\n".join(for_person)
        if specific:
            answer["hookSpecificOutput"] = {"hookEventName": name, **specific}
        return answer

    def reply(self, payload: Json, decision: Decision) -> Reply:
        reply = Reply()
        if decision.parting_words and self.is_unattended and not os.environ.get("OVERLOOP_JOB"):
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

    def owns(self, entry: Any) -> bool:
        return bool(module_of(entry))

    def self_test(self, registration: Registration) -> tuple[list[str], list[Json]]:
        entry = registration.entries[0][2]
        call = {"session_id": "self-test", "hook_event_name": "PreToolUse", "tool_name": "Bash"}
        payloads = [{**call, "tool_input": {"command": "make"}, "tool_use_id": attempt} for attempt in "123"]
        return [entry["command"], *entry["args"]], payloads

    def own_transcript(self, origin: Origin) -> str:
        if not origin.agent:
            return origin.transcript
        name = os.path.basename(f"agent-{origin.agent}.jsonl")
        return os.path.join(origin.transcript.removesuffix(".jsonl"), "subagents", name)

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
        # A gateway may give every answer one id. Newer versions have an id of their own, and contexts differ anyway.
        request = field(row, "requestRef") or f"{field(message, 'id') or field(row, 'uuid')} {context}"
        usage = Usage(request, context, field(tokens, "output_tokens", int))
        usage.timestamp = field(row, "timestamp")
        usage.model = field(message, "model")
        usage.is_fast = field(tokens, "speed") == "fast"
        return usage


# ---- List prices


class Price:
    """A model's list prices, in dollars for a million tokens of each kind."""

    fast = 1.0  # What fast mode multiplies every rate by.
    long_prompt = 0  # A prompt of more tokens than this
    long = 1.0  # multiplies every rate by this.

    def __init__(self, input: float, output: float, cache_read: float, **others: float) -> None:
        self.input = input
        self.output = output
        self.cache_read = cache_read
        self.cache_write = input * 1.25
        self.cache_write_1h = input * 2
        vars(self).update(others)

    def of_rereading(self, usage: Usage) -> float:
        """Return the dollars that it costs to read a request's context once more, from the cache."""
        dollars = usage.context_tokens * self.cache_read / 10**6
        if usage.is_fast:
            dollars *= self.fast
        if usage.context_tokens > self.long_prompt:
            dollars *= self.long
        return dollars


# What Claude Code 2.1.358 charges in its own `total_cost_usd`; tests/scan/test_prices.py holds every row to that.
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
    return os.path.join(expand_home(os.environ.get("OVERLOOP_HOME") or "~/.overloop"), *parts)


def below_home(path: str) -> str:
    """Return the part of a path after the user's home folder, or nothing if it lies elsewhere."""
    user = os.path.join(os.path.expanduser("~"), "")
    return path[len(user) :] if path.startswith(user) else ""


def make_folder(path: str) -> None:
    """Create a folder and its parents, each private to the user."""
    if not os.path.isdir(path) and path != os.path.dirname(path):
        make_folder(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def open_private(path: str, mode: str) -> Any:
    """Open a binary file for writing, creating it and its folder for the user alone."""
    make_folder(os.path.dirname(path))
    return open(path, mode, opener=lambda name, flags: os.open(name, flags | os.O_CREAT, 0o600))


def remove(path: str) -> None:
    """Delete a file if that can be done."""
    try:
        os.unlink(path)
    except OSError:
        pass


def replace_file(source: str, target: str) -> None:
    """Rename a file over another. Windows refuses that while some process has the other open, so it is tried again."""
    for _ in range(20 if os.name == "nt" else 0):
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(0.01)
    return os.replace(source, target)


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
        replace_file(temporary, path)
    finally:
        remove(temporary)


def append_file(path: str, data: bytes) -> None:
    """Add to a file if that can be done."""
    try:
        with open_private(path, "ab") as file:
            file.write(data)
    except OSError:
        pass


def size_of(path: str) -> int:
    """Return a file's size. A missing file is empty."""
    try:
        return os.stat(path).st_size
    except FileNotFoundError:
        return 0


def json_line(row: Json) -> bytes:
    """Return one line of a file of JSON objects."""
    return encode(dumps(row) + "\n")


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


def explain_json_error(text: str, error: ValueError) -> str:
    """Say where and why a person's file is not JSON."""
    at = getattr(error, "pos", 0)
    cause = getattr(error, "msg", str(error))
    follows_comma = text[:at].rstrip().endswith(",") and text.startswith(("}", "]"), at)
    if text.startswith(("//", "/*", "#"), at):
        cause = "JSON does not allow comments"
    elif "trailing comma" in cause or follows_comma:
        cause = "JSON does not allow a trailing comma"
        at = text.rfind(",", 0, at + 1)
    line = text.count("\n", 0, at) + 1
    return f"line {line}: {cause}"


def parse_object(text: str, path: str) -> Json:
    """Parse the JSON object in a person's file. An empty file is an empty object."""
    try:
        value = loads_bounded(text) if text.strip() else {}
    except OverloopError as error:
        raise OverloopError(f"{path}: {error}") from None
    except ValueError as error:
        raise OverloopError(f"{path}, {explain_json_error(text, error)}") from None
    if not isinstance(value, dict):
        raise OverloopError(f"{path}: expected a JSON object, in {{ }}")
    return value


def parse_row(line: bytes) -> Json:
    """Parse one line of a file of JSON objects. Anything unreadable is empty."""
    text = line.decode("utf-8", "replace").removeprefix("\ufeff").strip()
    try:
        return dict(loads(text)) if text.startswith("{") else {}
    except (ValueError, RecursionError):
        return {}


def tell_job(row: Json) -> None:
    """Report to `overloop run`, if it has started this session."""
    if path := os.environ.get("OVERLOOP_JOB"):
        append_file(path, json_line(row))


def log_error(message: str) -> None:
    """Add a line to the bounded error log. This is the last resort, so it cannot fail."""
    line = one_line(message, 500)
    tell_job({"fault": line})
    try:
        path = home("errors.log")
        append_file(path, encode(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {line}\n"))
        if size_of(path) > LOG_BYTES:
            write_file(path, [read_file(path)[-LOG_BYTES // 2 :].partition(b"\n")[2]])
    except (OSError, OverloopError):
        pass


def try_lock(file: BinaryIO, shared: bool = False) -> bool:
    """Lock an open file until it is closed or the process dies, and tell whether that could be done at once."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except OSError:
        return False
    return True


def lock(path: str) -> BinaryIO:
    """Return an open file that holds an exclusive lock."""
    file: BinaryIO = open_private(path, "ab")
    deadline = time.monotonic() + LOCK_WAIT
    while not try_lock(file):
        if time.monotonic() > deadline:
            file.close()
            remove(path)  # The next hook makes a new lock and does not wait at all.
            raise OverloopError(f"gave up waiting for the lock {path}")
        time.sleep(0.002)
    return file


def is_still_held(file: BinaryIO, path: str) -> bool:
    """Tell whether a lock is still the one at its path, and has not been given up on by others."""
    return os.path.exists(path) and os.path.samestat(os.fstat(file.fileno()), os.stat(path))


def is_locked(path: str) -> bool:
    """Tell whether some process holds a lock."""
    if not os.path.exists(path):
        return False
    with open_private(path, "a+b") as file:
        return not try_lock(file, shared=True)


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
    names = []
    total = 0
    for index, (changed, size, name) in enumerate(stored(folder)):
        total += size
        is_too_old = days > 0 and time.time() - changed > days * DAY
        is_too_much = megabytes > 0 and index > 0 and total > megabytes * 2**20
        if is_too_old or is_too_much:
            names.append(name)
    return names


# ---- Configuration

# key: (default, the allowed words or the range of a number)
OPTIONS: dict[str, tuple[Any, Any]] = {
    "mode": ("deny", ("deny", "ask", "warn", "halt", "off")),
    "loop_threshold": (3, (2, 100)),
    "loop_window": (10, (1, 100)),
    "loop_exclude_tools": (["TodoWrite"], None),
    "loop_exclude_commands": ([], None),
    "dedup_enabled": (True, None),
    "dedup_tools": (["Read", "Grep", "Glob", "WebFetch", "Bash", "PowerShell"], None),
    "truncate_enabled": (True, None),
    "truncate_tools": (["Bash", "PowerShell", "Grep", "Glob", "WebFetch"], None),
    "truncate_max_chars": ("auto", (500, 10**12)),
    "similarity": ("hashed", ("hashed", "off", "model")),
    "similarity_threshold": (0.92, (0.1, 1)),
    "similarity_steps": (3, (2, 20)),
    "similarity_model": ("", None),
    "budget_calls": (0, (0, 10**12)),
    "budget_tokens": (0, (0, 10**12)),
    "notify_command": ([], None),
    "summary": (True, None),
    "context_notice_tokens": (200000, (0, 10**12)),
    "prices": ({}, None),
    "spill_max_days": (7.0, (0, 10**6)),
    "spill_max_mb": (500.0, (0, 10**9)),
}
RATES = {"input", "output", "cache_read", "cache_write", "cache_write_1h"}
SHORT_VARIABLES = {"OVERLOOP_DEDUP": "dedup_enabled", "OVERLOOP_TRUNCATE": "truncate_enabled"}
YES = ("1", "true", "yes", "on")
NO = ("0", "false", "no", "off", "none")
UNREADABLE_CONFIG = "until that is fixed, overloop only warns"
MULTIPLES = {"k": 10**3, "m": 10**6}


def parse_option(key: str, value: Any) -> Any:
    """Return an option's value from JSON or from text, or raise ValueError with what it must be."""
    default, allowed = OPTIONS[key]
    word = str(value).strip().lower()
    if isinstance(default, dict):
        return parse_prices(value)
    if isinstance(default, list):
        return [] if word in NO else parse_list(key, value)
    if isinstance(default, bool):
        if word not in YES + NO:
            raise ValueError("true or false")
        return word in YES
    if default == "auto":
        return word if word == "auto" else parse_number(word, int, allowed, "auto, or ")
    if not isinstance(default, str):
        return parse_number(word, type(default), allowed)
    if allowed:
        return parse_choice("off" if word in NO else word, allowed)
    if not isinstance(value, str):
        raise ValueError("a folder's path")
    return value


def parse_choice(word: str, choices: Sequence[str]) -> str:
    """Return a word that must be one of several."""
    if word not in choices:
        raise ValueError("one of " + ", ".join(choices))
    return word


def parse_number(word: str, kind: type, limits: tuple[float, float], otherwise: str = "") -> Any:
    """Return an int or a float within its limits. It may be written 500k or 2M."""
    low, high = limits
    multiple = MULTIPLES.get(word[-1:], 1)
    try:
        number = 0.0 if word in NO else round(float(word[:-1] if multiple > 1 else word) * multiple, 9)
        if low <= number <= high and number == kind(number):
            return kind(number)
    except ValueError:
        pass
    noun = "whole number" if kind is int else "number"
    raise ValueError(f"{otherwise}a {noun} from {low} to {high:,}")


def parse_prices(value: Any) -> Json:
    """Return prices by model, from an object or from JSON text."""

    def is_price(rates: Any) -> bool:
        if not isinstance(rates, dict) or not {"input", "output"} <= rates.keys() <= RATES:
            return False
        return all(type(rate) in (int, float) and 0 <= rate < 1e9 for rate in rates.values())

    prices = parse_row(encode(f'{{"prices": {value}}}')).get("prices") if isinstance(value, str) else value
    if not isinstance(prices, dict) or not all(map(is_price, prices.values())):
        raise ValueError('dollars for a million tokens, such as {"my-model": {"input": 3, "output": 15}}')
    return prices


def parse_list(key: str, value: Any) -> list[str]:
    """Return a list of strings from a list, from JSON text or, for tools and commands, from "a, b"."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_row(encode(f'{{"list": {value}}}')).get("list")
    elif isinstance(value, str) and key.endswith("_tools"):
        value = value.replace(",", " ").split()
    elif isinstance(value, str) and key.endswith("_commands"):
        value = [glob.strip() for glob in value.split(",") if glob.strip()]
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


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return the choice that shares the most letter pairs with a misspelt word."""

    def pairs(text: str) -> set[tuple[str, str]]:
        return set(zip("^" + text[:60].lower(), text[:60].lower() + "$"))

    return max(choices, key=lambda choice: len(pairs(word) & pairs(choice)) / len(pairs(word) | pairs(choice)))


def load_config() -> tuple[Config, list[str]]:
    """Return the settings in force and what is wrong with them. A bad value gives way to the default."""
    values = {key: default for key, (default, _) in OPTIONS.items()}
    problems = []
    try:
        given = [(key, key, value) for key, value in read_config_file().items() if value is not None]
    except (OverloopError, OSError) as error:
        given = [("mode", "mode", "warn")]  # The file may hold exclusions, so blocking by the defaults could be wrong.
        problems.append(f"{error}; {UNREADABLE_CONFIG}")
    variables = {**SHORT_VARIABLES, **{"OVERLOOP_" + key.upper(): key for key in OPTIONS}}
    given += [(f"{name} ({key})", key, os.environ[name]) for name, key in variables.items() if os.environ.get(name)]
    for name, key, value in given:
        if key in OPTIONS:
            try:
                values[key] = parse_option(key, value)
            except ValueError as error:
                values[key] = OPTIONS[key][0]
                problems.append(f"{name} must be {error}, not {dumps(value)[:60]}; using {dumps(values[key])}")
        elif (key, str(value)) != ("version", str(FORMAT)):
            problems.append(f"config.json has the unknown key {key[:60]!r}; the nearest is {nearest(key, OPTIONS)!r}")
    return Config(values), problems


def parse_span(text: str) -> float | None:
    """Return the seconds in a span such as 30m, 12h, 7d or 2w, or None if it is not one."""
    units = {"s": 1, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
    try:
        number = float(text[:-1])
    except ValueError:
        return None
    return number * units[text[-1]] if text[-1] in units and 0 <= number < 1e9 else None


# ---- Pauses

DEFAULT_PAUSE = "30m"
LONGEST_PAUSE = 30 * DAY


def read_pauses() -> dict[str, float]:
    """Return when each pause that is in force ends. Its key is the start of a session's id, or empty for all."""
    pauses = field(parse_row(read_file(home("pause.json"))), "until", dict)
    now = time.time()
    return {key: end for key, end in pauses.items() if type(end) in (int, float) and 0 < end - now <= LONGEST_PAUSE + 1}


def write_pauses(pauses: dict[str, float]) -> None:
    """Store the pauses."""
    if pauses:
        write_file(home("pause.json"), [json_line({"version": FORMAT, "until": pauses})])
    elif os.path.exists(home("pause.json")):
        os.unlink(home("pause.json"))


def paused_until(session: str) -> float:
    """Return when a session's pause ends, or 0 if it has none."""
    return max((end for start, end in read_pauses().items() if session.startswith(start)), default=0)


def start_pause(span: str, session: str) -> int:
    """Pause one session, or with no id all of them, and return when that ends."""
    seconds = parse_span(span.strip().lower())
    if not seconds or seconds > LONGEST_PAUSE:
        raise OverloopError(f"{span!r} is not a length of time up to 30d; give 30m, 2h or 1d")
    end = round(time.time() + seconds)
    write_pauses({**read_pauses(), session: end})
    return end


def end_pauses(session: str) -> bool:
    """End the pauses that cover a session, or with no id every pause. Tell whether there was one."""
    pauses = read_pauses()
    others = {key: end for key, end in pauses.items() if not session.startswith(key) and not key.startswith(session)}
    write_pauses(others)
    return others != pauses


def time_of_day(when: float) -> str:
    """Return a time as the local hour and minute, with its date unless that is today."""
    is_today = time.localtime(when)[:3] == time.localtime()[:3]
    return time.strftime("%H:%M" if is_today else "%Y-%m-%d %H:%M", time.localtime(when))


# ---- Secrets

# This runs on every call, so it does without `re`. Each search is bounded, so it takes linear time.
LETTERS_AND_DIGITS = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"
NAME_CHARS = LETTERS_AND_DIGITS + "_-"
SECRET_WORDS = ("secret", "token", "password", "passwd", "passphrase", "cookie", "authorization", "credential")
SECRET_STEMS = ("secret", "token", "pass", "pwd", "key", "cookie", "authorization", "credential", "sig=")
SECRET_ENDINGS = ("key", "pass", "pwd")  # Only at the end of a longer name, such as DB_PASS or AccountKey.
SCHEMES = ("bearer ", "basic ", "token ")
KEY_PREFIXES = (
    *("sk-", "sk_", "rk_", "ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "xox", "hf_", "npm_"),
    *("pypi-", "AKIA", "ASIA", "AIza", "eyJ"),
)
# A program, and its flag that takes a password.
PASSWORD_FLAGS = (("mysql", " -p"), ("login ", " -p"), ("sshpass", " -p"), ("redis-cli", " -a "))
SECRET_TAG = "[secret-"
LONGEST_SECRET = 3000


def places_of(mark: str, text: str) -> Iterator[int]:
    """Yield each place where a mark begins."""
    at = text.find(mark)
    while at >= 0:
        yield at
        at = text.find(mark, at + len(mark))


def run_length(text: str, at: int, chars: str, limit: int) -> int:
    """Count the characters from a place on that are all among some."""
    piece = text[at : at + limit]
    return len(piece) - len(piece.lstrip(chars))


def value_at(text: str, at: int) -> tuple[int, int]:
    """Return the span of the quoted or bare value that begins at a place."""
    at += run_length(text, at, "\\", 3)
    quote = text[at : at + 1]
    is_quoted = quote in ("'", '"')
    start = at + 1 if is_quoted else at
    piece = text[start : start + LONGEST_SECRET]
    for end in (quote, "\n") if is_quoted else " \n\t\r\"',;&":
        piece = piece.partition(end)[0]
    return start, start + len(piece.rstrip("\\"))


def is_secret_name(name: str) -> bool:
    """Tell whether the value of a variable, a flag or a field with this name is a secret."""
    lowered = name.lower()
    if any(lowered.endswith(word) or f"{word}_" in lowered for word in SECRET_WORDS):
        return True
    if not lowered.endswith(SECRET_ENDINGS) or len(lowered) < 5:
        return False
    at = len(name) - (4 if lowered.endswith("pass") else 3)
    return name[at - 1] in "_-" or name[at].isupper() or lowered.endswith(("apikey", "secretkey", "accesskey"))


def named_secrets(text: str, lowered: str) -> Iterator[tuple[int, int]]:
    """Find the values of names such as `password`, in assignments, headers, JSON, flags and queries."""
    for at in (at for stem in SECRET_STEMS for at in places_of(stem, lowered)):
        lead = text[max(at - 40, 0) : at].rstrip(NAME_CHARS)
        start = max(at - 40, 0) + len(lead)
        end = at + run_length(text, at, NAME_CHARS, 40)
        name = text[start:end]
        is_in_query = lead.endswith(("?", "&")) and name.lower() in ("key", "sig", "pass", "pwd")
        if not is_in_query and not is_secret_name(name):
            continue
        sign = end + run_length(text, end, "\\\"' ", 5)
        if text[sign : sign + 1] in (":", "="):
            value = sign + 1 + run_length(text, sign + 1, " ", 3)
        elif text[end : end + 1] == " " and (name.startswith("--") or "secret_" in name or "_token" in name):
            value = end + run_length(text, end, " ", 9)
        else:
            continue
        if not lowered.startswith((*SCHEMES, "-"), value):
            span = value_at(text, value)
            if span[1] - span[0] >= 4 or span[0] > value:
                yield span


def credentials(text: str, lowered: str) -> Iterator[tuple[int, int]]:
    """Find what follows `Bearer`, a program's password flag or `-u user:`, and what precedes the @ of a URL."""
    for scheme in SCHEMES:
        for at in places_of(scheme, lowered):
            start, end = value_at(text, at + len(scheme))
            if end - start >= 8 and (scheme == "bearer " or "authorization" in lowered[max(at - 20, 0) : at]):
                yield start, end
    for program, flag in PASSWORD_FLAGS:
        for at in places_of(program, text):
            place = text[at : at + 200].replace("\\\n", "  ").partition("\n")[0].find(flag)
            if place >= 0:
                value = at + place + len(flag)
                yield value_at(text, value if program == "mysql" else value + run_length(text, value, " ", 9))
    for flag in (" -u ", " --user "):
        for at in places_of(flag, text):
            start, end = value_at(text, at + len(flag))
            if ":" in text[start:end] and "://" not in text[start:end]:
                yield text.index(":", start) + 1, end
    for at in places_of("://", text):
        authority = "".join(text[at + 3 : at + 500].split(None, 1)[:1]).partition("/")[0]
        login = authority.rpartition("@")[0]
        if ":" in login or len(login) >= 8:
            yield at + 3 + login.find(":") + 1, at + 3 + len(login)


def looks_random(word: str) -> bool:
    """Tell a generated key from a name such as sk-learn-experiments."""
    runs = word.replace("_", "-").replace(".", "-").split("-")
    has_long_run = any(len(run) >= 12 and not run.isalpha() for run in runs)
    return len(word) >= 12 and (has_long_run or len([char for char in word[:60] if char.isupper()]) > 2)


def known_keys(text: str) -> Iterator[tuple[int, int]]:
    """Find keys by their well-known prefixes, and private keys."""
    for prefix in KEY_PREFIXES:
        for at in places_of(prefix, text):
            if at and text[at - 1] in NAME_CHARS:
                continue
            end = at + run_length(text, at, NAME_CHARS + ".", LONGEST_SECRET)
            if looks_random(text[at + len(prefix) : end]):
                yield at, end
    for at in places_of("PRIVATE KEY-----", text):
        start = at + len("PRIVATE KEY-----")
        if "BEGIN" in text[max(at - 30, 0) : at]:
            yield start, start + len(text[start : start + 2 * LONGEST_SECRET].partition("-----END")[0])
    at = 0
    for line in text.split("\n"):
        if 64 <= len(line) <= 78 and not line.strip(LETTERS_AND_DIGITS + "+/=") and not line.islower():
            yield at, at + len(line)  # One line of a key whose first line has been cut off.
        at += len(line) + 1


def tag_for(secret: str) -> str:
    """Return what stands for a secret. Equal ones stay equal, and different ones differ."""
    return f"{SECRET_TAG}{seal(digest(secret))[2:8]}]"


def conceal(text: str, name: str = "") -> str:
    """Mask the obvious secrets in a text, which may be the value of a named field."""
    if text and is_secret_name(name):
        return tag_for(text)
    lowered = text.lower() if text.isascii() else text.encode("ascii", "replace").decode().lower()
    pieces = []
    done = 0
    for start, end in sorted({*named_secrets(text, lowered), *credentials(text, lowered), *known_keys(text)}):
        if start == end or text.startswith(SECRET_TAG, start):
            continue
        if start >= done:
            pieces += [text[done:start], tag_for(text[start:end])]
        done = max(done, end)
    return "".join(pieces) + text[done:]


def number_secrets(text: str) -> str:
    """Replace the tags of secrets by 1, 2 and so on, so that a file to be shared says nothing about them."""
    first, *pieces = text.split(SECRET_TAG)
    numbers: dict[str, int] = {}
    for index, piece in enumerate(pieces):
        if piece[:6].isalpha() and piece[6:7] == "]":
            pieces[index] = f"{numbers.setdefault(piece[:6], len(numbers) + 1)}{piece[6:]}"
    return SECRET_TAG.join([first, *pieces])


# ---- The machine: files, spills and transcripts

CHUNK = 64 << 10
TRANSCRIPT_TAILS = (128 << 10, 4 << 20)
COPY_PREFIX = "overloop-spill-"
STAMP_BYTES = 1 << 20  # Four times what Claude Code reads whole. A larger file is known by its times and size alone.


def delete_spills(names: Iterable[str]) -> None:
    """Delete spill files, what is recorded about them, and their copies in a host's own folder."""
    for name in names:
        remove(home("spill", name))
        if name.endswith(".txt"):
            info = home("spill-info", name[:16] + ".json")
            copy = field(parse_row(read_file(info)), "copy")
            if os.path.basename(copy) == COPY_PREFIX + name:
                remove(copy)
            remove(info)


def spill_folder() -> str:
    """Return the spill folder as the agent is told it. A permission rule does not match through a link."""
    return os.path.realpath(home("spill"))


def last_usage(path: str, host: Host) -> Usage | None:
    """Return the usage of the latest request in a transcript, from no more than its last few megabytes."""
    for tail in TRANSCRIPT_TAILS if os.path.isfile(path) else ():
        with open(path, "rb") as file:
            file.seek(max(size_of(path) - tail, 0))
            lines = file.read(tail).split(b"\n")
        for line in reversed(lines):
            usage = host.usage(parse_row(line)) if b"usage" in line else None
            if usage and usage.context_tokens:
                return usage
    return None


def whereabouts(origin: Origin, host: Host) -> Json:
    """Return the fields by which everything that is stored can be filtered."""
    return {"project": origin.project[:1000], "session": origin.session[:200], "host": host.name}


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

    def conceal(self, text: str, name: str = "") -> str:
        return conceal(text, name)

    def context(self) -> Context:
        usage = last_usage(self.host.own_transcript(self.origin), self.host)
        if not usage:
            return Context()
        price = price_of(usage.model, self.config.prices)
        return Context(usage.context_tokens, price.of_rereading(usage) if price else None)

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

    def has_changed(self, paths: Iterable[str], folder: str, since: float) -> bool:
        files = filter(os.path.isfile, (os.path.join(folder, path) for path in paths))
        return any(since < max(os.path.getmtime(file), os.path.getctime(file)) <= time.time() for file in files)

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
            return os.path.join(folder, f"{COPY_PREFIX}{name}.txt")
        return os.path.join(spill_folder(), f"{name}.txt")

    def looks_into_spill(self, call: Call) -> bool:
        target = f"{call.command} {call.path} {field(call.input, 'path')} ".replace("\\", "/")
        if "spill" not in target:
            return False
        folders = (home("spill"), spill_folder(), ".overloop/spill", "OVERLOOP_HOME/spill", "OVERLOOP_HOME}/spill")
        names = [folder.replace("\\", "/") + end for folder in folders for end in "/ '\""]
        return COPY_PREFIX in target or any(name in target for name in names)

    def save_spill(self, path: str, call: Call, result: Result) -> None:
        name = path.removesuffix(".txt")[-16:]
        info = {
            "version": FORMAT,
            "tool": call.tool,
            "summary": number_secrets(step_of(call, self).label),
            "chars": survey_of(result, self).chars,
            **whereabouts(self.origin, self.host),
        }
        write_file(home("spill", name + ".txt"), self.chunks(result))
        if self.host.readable_folder(self.origin):
            link_or_copy(home("spill", name + ".txt"), path)
            info["copy"] = path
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
# Bytes below which a history is not shrunk. The first holds two calls, so over a hundred agents can be watched at once.
SMALL_HISTORY = 1900
SMALL_LOOPING_HISTORY = 8000
ENTRY_BYTES = 35  # What a history's key and floor add to it.
STATE_VERSION = 5  # Raise it when a field of a Record is renamed or changes its meaning.
MARSHAL_VERSION = 4  # The newest that every supported Python reads, so hooks on different Pythons share their state.
RECORDS = {kind.__name__: kind for kind in Record.__subclasses__()}


def flattened(value: Any) -> Any:
    """Turn a record, or a list or mapping of them, into plain data."""
    if isinstance(value, Record):
        fields = vars(value)
        if value.nested:
            fields = {**fields, **{name: flattened(fields[name]) for name in value.nested if name in fields}}
        return type(value).__name__, fields
    if isinstance(value, dict):
        return dict(zip(value, map(flattened, value.values())))
    return None if value is None else list(map(flattened, value))


def restored(value: Any) -> Any:
    """Undo `flattened`."""
    if isinstance(value, tuple):
        record = object.__new__(RECORDS[value[0]])
        record.__dict__ = fields = value[1]
        for name in fields.keys() & record.nested:
            fields[name] = restored(fields[name])
        return record
    if isinstance(value, dict):
        return dict(zip(value, map(restored, value.values())))
    return None if value is None else list(map(restored, value))


def pack(record: Record | list[Record]) -> bytes:
    """Return a record as bytes."""
    return marshal.dumps(flattened(record), MARSHAL_VERSION)


def unpack(packed: bytes) -> Any:
    """Undo `pack`."""
    return restored(marshal.loads(packed))


def session_file(session: str, ending: str) -> str:
    """Return one of the files that are kept for a session."""
    return home("state", f"{digest(session)}.{ending}")


def sealed(body: bytes, faults: int) -> bytes:
    """Put a header before stored state. What does not match it is dropped: torn, older than a fault, or foreign."""
    return f"overloop state {STATE_VERSION} {__version__} {faults} {digest(body)}\n".encode() + body


def read_sealed(path: str, faults: int) -> bytes:
    """Return the state in a file, or nothing if it must be dropped."""
    content = read_file(path)
    body = content.partition(b"\n")[2]
    return body if content == sealed(body, faults) else b""


def count_faults(session: str) -> int:
    """Return how many of a session's hooks have failed. Each leaves one byte."""
    return size_of(session_file(session, "faults"))


def note_fault(session: str) -> None:
    """Void a session's histories and its lock: with an event missing, a history could justify a wrong block."""
    append_file(session_file(session, "faults"), b".")
    remove(session_file(session, "state"))  # This much works on a full disk too.


class State:
    """A session's run, one agent's history, and the other agents' histories still packed."""

    def __init__(self, origin: Origin, faults: int) -> None:
        self.origin = origin
        self.faults = faults
        self.key = digest(origin.agent)
        self.stem = f"{digest(origin.process)}." if os.path.exists(self.own_path()) else ""
        self.owner = origin.process
        self.run = Run()
        self.history = History()
        self.others: dict[str, tuple[int, bytes]] = {}  # Each with the size below which it is not shrunk.
        if body := read_sealed(self.path("state"), faults):
            self.owner, run, self.others = marshal.loads(body)
            self.run = restored(run)
        elif meter := read_sealed(self.path("meter"), 0):
            self.run.meter, self.run.session = unpack(meter)
        if self.key in self.others:
            self.history = unpack(self.others.pop(self.key)[1])

    def own_path(self) -> str:
        """Return the state file of this process, which exists only if another had the session first."""
        return session_file(self.origin.session, f"{digest(self.origin.process)}.state")

    def path(self, ending: str) -> str:
        """Return one of this state's files."""
        return session_file(self.origin.session, self.stem + ending)

    def part_from_owner(self) -> None:
        """Give a process that resumes another's session a state of its own, since the other may still be running."""
        if self.owner != self.origin.process:
            self.stem = f"{digest(self.origin.process)}."
            self.owner = self.origin.process
            self.history = History()
            self.others = {}

    def count_missed_calls(self) -> None:
        """Add to the meter the calls that went through because of a fault."""
        if missed := size_of(session_file(self.origin.session, "missed")):
            self.run.meter.calls += missed
            remove(session_file(self.origin.session, "missed"))

    def packed_histories(self, room: int) -> dict[str, tuple[int, bytes]]:
        """Return all histories in so many bytes. Large and idle ones shrink first, and only then is any dropped."""
        floor = SMALL_LOOPING_HISTORY if self.history.may_be_looping() else SMALL_HISTORY
        packed = {**self.others, self.key: (floor, pack(self.history))}
        while packed and sum(len(body) + ENTRY_BYTES for _, body in packed.values()) > room:
            idleness = {key: len(packed) - place for place, key in enumerate(packed)}
            excess = {key: (len(body) - floor) * idleness[key] for key, (floor, body) in packed.items()}
            key = max(excess, key=lambda key: excess[key])
            floor, body = packed[key]
            if excess[key] <= 0:
                del packed[next(iter(packed))]
                continue
            history = unpack(body)
            history.shrink()
            smaller = pack(history)
            packed[key] = (floor if len(smaller) < len(body) else len(smaller), smaller)
        return packed

    def save(self, has_budget: bool) -> None:
        """Write the state. With a budget its meter gets a copy of its own, which no fault voids."""
        if self.history.run_number != self.run.number:
            self.others = {}
        run = flattened(self.run)
        histories = self.packed_histories(STATE_BYTES - len(marshal.dumps(run, MARSHAL_VERSION)))
        body = marshal.dumps((self.owner, run, histories), MARSHAL_VERSION)
        if has_budget:
            write_file(
                self.path("meter"), [sealed(pack([self.run.meter, Session(scheduled=self.run.session.scheduled)]), 0)]
            )
        # In place: a rename over a file makes ext4 flush it, and Windows cannot delete one that a reader has open.
        with open_private(self.path("state"), "r+b") as file:
            file.write(sealed(body, self.faults))
            file.truncate()


# ---- The ledger

COUNTERS: tuple[Count, ...] = (
    *("loops_blocked", "loop_warnings", "reads_blocked", "outputs_trimmed", "halts", "chars_saved", "runs"),
    *("runs_looped", "loops", "overruled", "asked_again", "notice_chars"),
)
# Ledger rows are summed ever more coarsely as they age: (up to this age, by this period). Older ones go by day.
LEDGER_PERIODS = ((2 * HOUR, MINUTE), (2 * DAY, 15 * MINUTE))
LEDGER_SLACK = 128 << 10
# Only the latest sessions and projects keep their names, and only the latest rows their own day. No count is lost.
LEDGER_SESSIONS = 2000
LEDGER_PROJECTS = 1000
LEDGER_ROWS = 12000


def ledger_row(row: Json) -> Json | None:
    """Return a row of the ledger with all its names and only its sound counts, or None if it has no time."""
    if not 0 < field(row, "time", int) < 2**34:
        return None
    sound: Json = {"time": row["time"], "host": field(row, "host") or ClaudeCode.name}
    for key in ("project", "session", "guard"):
        sound[key] = field(row, key)
    for key, count in row.items():
        if key in COUNTERS and type(count) is int and count:
            sound[key] = count
    if "host" not in row and "runs_looped" in sound:  # 0.1.0 counted no episodes, but such a run had one at least.
        sound["loops"] = sound["runs_looped"]
    return sound


def parse_ledger(lines: Iterable[bytes]) -> tuple[list[Json], int]:
    """Return the rows in some of the ledger's lines, and how many of those lines are damaged."""
    rows = []
    damaged = 0
    for line in filter(bytes.strip, lines):
        parsed = parse_row(line)
        if row := ledger_row(parsed):
            rows.append(row)
        elif "version" not in parsed:
            damaged += 1
    return rows, damaged


def read_ledger(wanted: Callable[[bytes], bool] = bool) -> tuple[list[Json], int]:
    """Parse the ledger's lines, or only those that pass a quick test."""
    if not os.path.exists(home("ledger.jsonl")):
        return [], 0
    with open(home("ledger.jsonl"), "rb") as file:
        return parse_ledger(filter(wanted, file))


def rows_of_session(session: str) -> list[Json]:
    """Return the ledger's rows for the sessions whose id starts so."""
    hint = encode(session) if session.isascii() and session.replace("-", "").isalnum() else b""
    return [row for row in read_ledger(lambda line: hint in line)[0] if row["session"].startswith(session)]


def total(rows: list[Json]) -> Json:
    """Sum ledger rows."""
    sums: Json = dict.fromkeys(COUNTERS, 0)
    for row in rows:
        for name in sums.keys() & row.keys():
            sums[name] += row[name]
    kept_out = max(sums["chars_saved"] + sums["notice_chars"], 0)
    sums["tokens_saved_estimate"] = int(sums["chars_saved"] / CHARS_PER_TOKEN)
    sums["tokens_kept_out_estimate"] = kept_out // CHARS_PER_TOKEN
    return sums


def name_if_among_first(name: str, kept: set[str], limit: int) -> str:
    """Return a name if it is one of the first so many that were offered, and nothing if not."""
    if len(kept) < limit:
        kept.add(name)
    return name if name in kept else ""


def period_of(when: int, now: float) -> tuple[int, ...]:
    """Return what is equal for two times whose rows are to be summed."""
    for age, period in LEDGER_PERIODS:
        if now - when < age:
            return period, when // period
    return time.localtime(when)[:3]


def folded(rows: list[Json], now: float) -> list[Json]:
    """Sum rows by period, so that they stay few."""
    sums: dict[tuple[Any, ...], Json] = {}
    sessions: set[str] = set()
    projects: set[str] = set()
    for row in sorted(rows, key=lambda row: -row["time"]):
        row["session"] = name_if_among_first(row["session"], sessions, LEDGER_SESSIONS)
        row["project"] = name_if_among_first(row["project"], projects, LEDGER_PROJECTS)
        period = period_of(row["time"], now)
        if len(sums) >= LEDGER_ROWS:
            row["session"] = ""
            period = period if now - row["time"] < 8 * DAY else ()
        first = sums.setdefault((period, row["project"], row["session"], row["guard"], row["host"]), row)
        for name in COUNTERS if first is not row else ():
            if name in row:
                first[name] = first.get(name, 0) + row[name]
    return list(sums.values())[::-1]


def fold_ledger(now: float) -> None:
    """Fold the ledger. The slow part is done without its lock, and what others append meanwhile is carried over."""
    path = home("ledger.jsonl")
    with open_private(home("fold.lock"), "ab") as folding:
        if not try_lock(folding):
            return
        with open(path, "rb") as file:
            old = file.read()
        old = old[: old.rfind(b"\n") + 1]
        body = b"".join(map(json_line, folded(parse_ledger(old.split(b"\n"))[0], now)))
        with lock(home("ledger.lock")) as held:
            with open(path, "rb") as file:
                file.seek(len(old))
                appended = file.read()
            if is_still_held(held, home("ledger.lock")):
                write_file(path, [json_line({"version": FORMAT, "folded": len(body)}), body, appended], sync=True)


def ends_with_newline(file: BinaryIO) -> bool:
    """Tell whether the last line of a file is whole."""
    file.seek(-1, os.SEEK_END)
    return file.read() == b"\n"


def record(rows: list[Json]) -> bool:
    """Append rows to the ledger, and tell whether it has doubled since it was last folded."""
    with lock(home("ledger.lock")), open_private(home("ledger.jsonl"), "a+b") as ledger:
        ledger.seek(0)
        header = ledger.readline(100)
        if not header:
            ledger.write(json_line({"version": FORMAT}))
        elif not ends_with_newline(ledger):  # A hook was killed in mid-line.
            ledger.write(b"\n")
        ledger.write(b"".join(map(json_line, rows)))
        size: int = ledger.tell()
    return bool(size > 2 * min(field(parse_row(header), "folded", int), size) + LEDGER_SLACK)


def rows_of(tallies: Sequence[Tally], world: Machine) -> list[Json]:
    """Return a decision's counts as ledger rows, one for each guard."""
    rows: dict[str, Json] = {}
    for tally in tallies:
        names = {"time": int(world.now), **whereabouts(world.origin, world.host), "guard": tally.source}
        row = rows.setdefault(tally.source, names)
        for name, count in tally.counts.items():
            if count:
                row[name] = row.get(name, 0) + count
    return list(rows.values())


# ---- Expiry

# Days and megabytes. Spills have theirs in the configuration.
RETENTION = {"state": (7, 50), "findings": (7, 20), "incidents": (90, 50)}


def sweep(config: Config) -> None:
    """Delete what has expired, at most once an hour."""
    if os.path.exists(home("swept")) and 0 <= time.time() - os.path.getmtime(home("swept")) < HOUR:
        return
    write_file(home("swept"), [])
    delete_spills(expired("spill", config.spill_max_days, config.spill_max_mb))
    for folder, limits in RETENTION.items():
        for name in expired(folder, *limits):
            if not name.endswith(".served") or not is_locked(home(folder, name)):
                remove(home(folder, name))
    for name in expired("spill-info", 1, 0):
        if not os.path.exists(home("spill", name[:16] + ".txt")):
            remove(home("spill-info", name))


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
    """Hand an incident to a process of its own, which outlives the hook and its host."""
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


def case_step(step: Step, at: float, is_parallel: bool) -> Json:
    """Return a step as a case file has it."""
    if step.mark:
        return {"event": step.mark, "time": at}
    arguments = step.input or {"command" if step.role == "shell" else "input": step.label}
    if step.overrules:
        arguments = {**arguments, "description": OVERRULE}
    case: Json = {"tool": step.tool, "input": arguments, "cwd": step.cwd, "time": at}
    if step.result_print and step.status != "blocked":
        excerpt = step.excerpt if step.input else f"{step.key_line} {seal(step.result_print)}"
        case["result"] = REJECTION + excerpt if step.status == "rejected" else excerpt
    facts = {
        "file": step.file_stamp,
        "lines": step.lines,
        "size": step.shown_chars if step.status == "ok" and step.size > EXCERPT_CHARS else 0,
        "parallel": is_parallel,
        "error": step.status in ("failed", "rejected"),
        "refused": step.status == "refused",
        "image": step.has_image,
        "background": step.is_in_doubt,
        "failure": f"{step.error_print} {step.result_print}"
        if step.status == "failed" and step.size > EXCERPT_CHARS
        else "",
        "took": round(max(step.end_time - step.time, 0)),
        "blocked": step.stopped_by,
    }
    return {**case, **{key: value for key, value in facts.items() if value}}


def case_steps(steps: list[Step], finding: Finding) -> list[Json]:
    """Return a history as the steps of a case file."""
    if finding.files:  # The evidence of thrash outlives the history, so it is set out afresh.
        lap: list[Json] = [{"tool": "Read", "input": {"file_path": path}, "result": path} for path in finding.files]
        return lap + [{"event": "compact"}, *lap] * THRASH_COMPACTIONS
    if finding.guard in ("dedup", "trim"):  # These never rest on anything before the last prompt.
        steps = steps[max((index for index, step in enumerate(steps) if step.mark == "prompt"), default=0) :]
    recent = [step for step in steps[-HISTORY_STEPS:] if step.status not in ("declined", "cancelled")]
    case = []
    at = 0.0
    message = None
    for previous, step in zip([*recent[:1], *recent], recent):
        at = round(at + max(step.time - previous.time, 0), 2)  # Parallel hooks, and clocks, can go backwards.
        case.append(case_step(step, at, is_parallel=step.message == message))
        if not step.mark:
            message = step.message
    return case


def expectation(finding: Finding, calls: int, has_all_evidence: bool) -> Json:
    """Return what a replay of a finding's case must find."""
    if finding.action == "replace":
        return {"guard": finding.guard, "catch": {"replace": calls}}
    catch = {"warn": calls}
    if finding.stops() and has_all_evidence:
        catch["halt" if finding.action == "halt" else "block"] = calls
    return {"guard": finding.guard, "catch": catch}


def case_of(engine: Engine, incident: Incident) -> bytes:
    """Return a finding with its evidence, as a case file."""
    finding = incident.finding
    history = engine.history
    steps = case_steps(history.steps, finding)
    calls = len([step for step in steps if "tool" in step])
    evidence = history.calls - finding.first_call + 1 if finding.first_call and not finding.files else calls
    step = next((step for step in history.steps[::-1] if step.id == finding.step_id and finding.subject), Step())
    case = {
        "version": FORMAT,
        "id": incident.name,
        "time": int(engine.world.now),
        "overloop": __version__,
        **whereabouts(engine.origin, engine.host),
        "agent": engine.origin.agent[:200],
        "guard": finding.guard,
        "rule": finding.rule,
        "action": finding.action,
        "title": finding.title(),
        "tool": step.tool,
        "target": step.label,
        "blocks": incident.blocks,
        "summary": finding.summary,
        "message": finding.message(),
        "evidence": {"last_calls": min(calls, evidence)},
        "settings": {key: value for key, value in vars(engine.config).items() if key != "notify_command"},
        "spent": {"calls": max(engine.run.meter.calls - calls, 0), "tokens": engine.run.meter.tokens},
        "steps": steps,
        "expect": expectation(finding, calls, has_all_evidence=evidence <= calls),
    }
    return encode(number_secrets(dumps(case)) + "\n")


def last_finding_path(session: str) -> str:
    """Return the case file that `why` explains."""
    return home("findings", f"{digest(session)}.json")


def save_findings(engine: Engine, decision: Decision) -> None:
    """Write each incident anew, send word of those that open, and keep the last finding of any guard for `why`."""
    last = b""
    for incident in decision.incidents:
        path = home("incidents", incident.name + ".json")
        last = case_of(engine, incident)
        write_file(path, [last])
        if incident.is_new:
            for name in expired("incidents", *RETENTION["incidents"]):
                remove(home("incidents", name))
        if incident.is_new and engine.config.notify_command:
            notify_detached(path)
    if decision.findings and not decision.is_repeat:
        finding = decision.stop() or decision.findings[-1]
        last = last or case_of(engine, Incident(digest(engine.origin.session), finding, False, 0))
        write_file(last_finding_path(engine.origin.session), [last])


# ---- Answers to the person's own commands

ANSWER_WIDTH = 70  # What fits inside Claude Code's frame on a screen of 80 columns.
DEEDS = {
    "warn": "warned the agent",
    "ask": "asked you",
    "deny": "blocked a call",
    "halt": "ended the turn",
    "replace": "replaced an output",
}
REASONS = {
    "repeat": "The same call kept giving the same result, and nothing was changed in between.",
    "cycle": "The same calls went round and round, with the same results.",
    "same-error": "One failure kept coming back.",
    "similar": "Several calls were nearly the same, and so were their results.",
    "no-news": "Call after call showed only what the agent had already seen.",
    "thrash": "The agent read the same files after each compaction, and edited nothing.",
    "read": "The agent already had those lines, and the file had not changed.",
    "fetch": "The agent had just fetched that page, and would have got the cached copy.",
    "result": "The output was the same, byte for byte, as the one that the agent had.",
    "size": "The output was long. All of it is saved, and the agent was told where.",
    "calls": "The run reached the number of calls that budget_calls allows, or came near it.",
    "tokens": "The run reached the number of tokens that budget_tokens allows, or came near it.",
}


def wrapped(text: str, width: int, indent: str = "") -> list[str]:
    """Break a paragraph into printable lines. A long word, such as a path, stays whole."""
    import textwrap

    options: Json = {"subsequent_indent": indent, "break_long_words": False, "break_on_hyphens": False}
    return textwrap.wrap(printable(text), width, **options) or [""]


def launcher_path() -> str:
    """Return the command that `install` leaves behind."""
    return home("bin", "overloop.cmd" if os.name == "nt" else "overloop")


def own_command() -> str:
    """Return a way to run overloop that works as typed."""
    import shlex
    import shutil

    if shutil.which("overloop"):
        return "overloop"
    is_installed = os.path.exists(launcher_path())
    program = launcher_path() if is_installed else os.path.abspath(__file__)
    if not is_installed and sys.argv[0].endswith(".pyz"):
        program = os.path.abspath(sys.argv[0])
    if os.name == "nt":
        typed = f'"{program}"' if " " in program else program
    elif rest := below_home(program):
        typed = "~/" + shlex.quote(rest)
    else:
        typed = shlex.quote(program)
    python = "py" if os.name == "nt" else "python3"
    return typed if is_installed else f"{python} {typed}"


def last_finding(session: str) -> Json:
    """Return the last finding in the sessions whose id starts so, or nothing."""
    if session and (case := parse_row(read_file(last_finding_path(session)))):
        return case
    cases = (parse_row(read_file(home("findings", name))) for _, _, name in stored("findings"))
    return next((case for case in cases if case and field(case, "session").startswith(session)), {})


def explanation(case: Json, width: int) -> list[str]:
    """Explain a finding to the person, and say how to report it as wrong."""
    if not case:
        return ["overloop has not blocked, warned or trimmed anything here."]
    rule = field(case, "rule")
    deed = DEEDS.get(field(case, "action"), "acted")
    lines = wrapped(f"At {time_of_day(field(case, 'time', int))} overloop {deed}, by the rule `{rule}`.", width)
    is_addressed_to_model = field(case, "guard") in ("dedup", "trim")
    lines += ["", *wrapped("  " + field(case, "title" if is_addressed_to_model else "summary"), width, "  ")]
    lines += ["", *wrapped(REASONS.get(rule, ""), width), ""]
    lines += wrapped("If that was wrong, this writes a file to attach to a bug report. Read it first.", width)
    command = f"  {own_command()} incidents export {field(case, 'id')[:8]}"
    flags = "--expect none -o wrong.json"
    if len(command) + len(flags) < width or os.name == "nt":
        return [*lines, f"{command} {flags}"]
    return [*lines, f"{command} \\", f"    {flags}"]


def state_in_words(config: Config, session: str) -> str:
    """Say whether overloop is guarding a session."""
    if config.mode == "off":
        return "overloop is off (mode: off)."
    if end := paused_until(session):
        return f"overloop is paused until {time_of_day(end)}. /overloop resume ends the pause."
    return f"overloop {__version__} is guarding this session, in {config.mode} mode."


def session_report(config: Config, origin: Origin) -> list[str]:
    """Describe a session's state and counts."""
    sums = total(rows_of_session(origin.session[:200]))
    meter = State(origin, count_faults(origin.session)).run.meter
    lines = [
        *wrapped(state_in_words(config, origin.session), ANSWER_WIDTH),
        "",
        f"  Loops: {sums['loops']:,} ({counted(sums['loops_blocked'], 'block')}, "
        f"{counted(sums['loop_warnings'], 'warning')}, {sums['overruled']:,} overruled)",
        f"  Halts: {sums['halts']:,}",
        f"  Repeated reads skipped: {sums['reads_blocked']:,} ({sums['asked_again']:,} asked for again)",
        f"  Outputs trimmed: {sums['outputs_trimmed']:,}",
        f"  Kept out of the context: about {counted(sums['tokens_kept_out_estimate'], 'token')}",
    ]
    if config.budget_calls:
        lines.append(f"  Calls in this run: {meter.calls:,} of {config.budget_calls:,}")
    if config.budget_tokens:
        lines.append(f"  Tokens in this run: {meter.tokens:,} of {config.budget_tokens:,}")
    return [*lines, "", "Also: /overloop why, /overloop pause [2h], /overloop resume"]


def follow_instruction(words: list[str], config: Config, origin: Origin) -> list[str]:
    """Do what the person has typed into the host, and return the answer."""
    verb, *rest = [word for word in words if word.lower() not in ("--for", "for")] or ["status"]
    verb = verb.lower()
    if verb == "status":
        return session_report(config, origin)
    if verb == "why":
        return explanation(last_finding(origin.session), ANSWER_WIDTH)
    if verb == "pause":
        end = start_pause("".join(rest) or DEFAULT_PAUSE, origin.session)
        return [f"overloop is paused in this session until {time_of_day(end)}.", "/overloop resume ends the pause."]
    if verb == "resume":
        end_pauses(origin.session)
        return [state_in_words(config, origin.session)]
    raise OverloopError(f"{verb[:40]!r} is not known here; try /overloop, or /overloop why, pause or resume")


# ---- The hook


class AlreadyCounted(OverloopError):
    """A fault that came after the call had been counted against the budget."""


class LostLock(OverloopError):
    """Other hooks have begun a new history meanwhile, which this one must neither overwrite nor void."""


def report_to_job(decision: Decision, rows: list[Json], origin: Origin) -> None:
    """Tell `overloop run` what has been counted, and of a halt."""
    counts = {name: count for name, count in total(rows).items() if name in COUNTERS and count}
    row: Json = {"session": origin.session, "counts": counts}
    stop = decision.stop()
    if stop and stop.action == "halt" and "halts" in counts:
        row.update(halt=stop.title(), guard=stop.guard, subagent=bool(origin.agent))
    tell_job(row)


def in_session(
    world: Machine,
    work: Callable[[Engine], Decision],
    is_starting: bool = False,
    load: Callable[[Origin, int], State] = State,
) -> Decision:
    """Do some judging under the session's lock, and store all that follows from it before anyone is answered."""
    config = world.config
    origin = world.origin
    faults = count_faults(origin.session)
    with lock(session_file(origin.session, f"{faults}.lock")):
        state = load(origin, faults)
        if is_starting:
            state.part_from_owner()
        if config.budget_calls:
            state.count_missed_calls()
        engine = Engine(config, world.host, world, origin, state.run, state.history)
        decision = work(engine)
        if count_faults(origin.session) != faults:
            raise LostLock("another hook failed or gave up waiting for this one, which then let its call through")
        state.save(has_budget=bool(config.budget_calls or config.budget_tokens))
        try:
            save_findings(engine, decision)
            rows = rows_of(decision.tallies, world)
            needs_folding = bool(rows) and record(rows)
        except (OverloopError, OSError) as error:
            raise AlreadyCounted(str(error)) from None
    if rows:
        report_to_job(decision, rows, origin)
    if needs_folding:
        fold_ledger(world.now)
    return decision


def judge_once(engine: Engine, events: list[Event]) -> Decision:
    """Judge some events, or give the answer again if they are the twin of the last ones.

    A hook that is registered twice gets each event twice. But a provider may give every call one id. So a twin must be
    about the same call too, and nothing later must have been heard of that call or of its message.
    """
    event = events[-1]
    kind = type(event).__name__
    if isinstance(event, (CallStarting, CallFinished)):
        calls, subject = [event.call], f"{event.call.id} {event.call.fingerprint()}"
    else:
        calls, subject = [call for call, _ in event.calls] if isinstance(event, MessageDelivered) else [], ""
    name = dumps([kind, engine.origin.turn_id, getattr(event, "text", ""), [(c.id, c.fingerprint()) for c in calls]])
    if not all(call.id for call in calls) or not (calls or hasattr(event, "text")):
        engine.history.answers.pop(digest(""), None)
        return engine.judge(events)
    known = engine.history.answers.get(digest(subject))
    # No other event comes between two messages whose calls were all rejected.
    may_be_new = isinstance(event, MessageDelivered) and all(result.status == "rejected" for _, result in event.calls)
    if known and known.event == digest(name) and (engine.session.hears_twice or not may_be_new):
        engine.session.hears_twice = True
        return known
    decision = engine.judge(events)
    answers = engine.history.answers if subject else {}
    answers.pop(digest(""), None)
    again = Decision()
    again.event = digest(name)
    again.is_repeat = True
    again.findings, again.for_model, again.replacement = decision.findings, decision.for_model, decision.replacement
    newest(answers, digest(subject), again, HISTORY_STEPS)
    engine.history.answers = answers
    return decision


def answer_instruction(instruction: Instruction, config: Config, origin: Origin) -> Decision:
    """Answer one of the person's own commands. What goes wrong is told to them, and not sent on to the model."""
    decision = Decision()
    try:
        decision.instruction_output = "\n".join(follow_instruction(instruction.words, config, origin))
    except (OverloopError, OSError) as error:
        decision.instruction_output = "\n".join(wrapped(f"overloop: {error}", ANSWER_WIDTH))
    return decision


def handle(payload: Json, host: Host, load: Callable[[Origin, int], State] = State) -> Decision:
    """Take one payload through the guards. `load` lets a process that stays alive keep the state in memory."""
    origin = host.origin(payload)
    if host.is_settings_hook and is_locked(session_file(origin.session, "served")):
        return Decision()  # The plugin judges this session.
    events = host.read(payload)
    if not events:
        return Decision()
    config, problems = load_config()
    if isinstance(events[0], Instruction):
        return answer_instruction(events[0], config, origin)
    is_starting = any(isinstance(event, SessionStarted) for event in events)
    if is_starting:
        tell_job({"session": origin.session, "counts": {}})
    world = Machine(config, host, origin)
    world.is_paused = bool(paused_until(origin.session)) and not os.environ.get("OVERLOOP_JOB")
    for event in events:
        if isinstance(event, CallFinished) and event.result.saved_path:
            survey_of(event.result, world)  # It takes a while, so it is done before the lock is taken.

    def judge(engine: Engine) -> Decision:
        can_be_shown = not origin.agent and not isinstance(events[0], SessionEnded)
        if can_be_shown and problems and problems[0].endswith(UNREADABLE_CONFIG):
            engine.policy.tell_person_once(f"overloop: {one_line(problems[0], 400)}.")
        return judge_once(engine, events)

    decision = in_session(world, judge, is_starting, load)
    if is_starting or isinstance(events[0], Prompt):
        sweep(config)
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


def fail_open(raw: bytes, host: Host, error: BaseException) -> None:
    """Log a fault and void the session's histories, even if the payload cannot be parsed."""
    log_error(describe_fault(error))
    try:
        payload = parse_payload(raw)
        session = host.origin(payload).session
        events = host.read(payload)
        is_call = any(isinstance(event, CallStarting) for event in events)
        is_prompt = any(isinstance(event, Prompt) for event in events)
    except Exception:
        start = raw[:8192]
        session = b"".join(start.partition(b'"session_id"')[2].split(b'"')[1:2]).decode("utf-8", "replace")
        is_call = b'"PreToolUse"' in start
        is_prompt = b'"UserPromptSubmit"' in start
    if session and is_prompt:
        remove(session_file(session, "meter"))  # The new run must not inherit a spent budget.
    if session and is_call and not isinstance(error, AlreadyCounted):
        append_file(session_file(session, "missed"), b".")
    if session and not isinstance(error, LostLock):
        note_fault(session)


def respond(raw: bytes, host: Host, work: Callable[[Json, Host], Decision] = handle) -> Reply:
    """Answer one payload. Any fault lets the call through, and is logged."""
    try:
        payload = parse_payload(raw)
        return host.reply(payload, work(payload, host))
    except BaseException as error:
        fail_open(raw, host, error)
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


# ---- Printing


def screen_width(stream: Any = None) -> int:
    """Return the columns that output must fit. A pipe has no limit, unless COLUMNS gives one."""
    stream = stream or sys.stdout
    if os.environ.get("COLUMNS", "").isdecimal():
        return max(int(os.environ["COLUMNS"][:6]), 40)
    try:
        return max(os.get_terminal_size(stream.fileno()).columns or 80, 40)
    except (OSError, ValueError):
        return 10**6


def say(*lines: str) -> None:
    """Print lines that may hold anyone's text."""
    print(*(printable(line) for line in lines), sep="\n")


def tell(paragraph: str, indent: str = "") -> None:
    """Print a paragraph, broken to fit the screen."""
    say(*wrapped(paragraph, screen_width(), indent))


def warn(message: str) -> None:
    """Print a problem to stderr."""
    print(*wrapped(f"overloop: {message}", screen_width(sys.stderr), "  "), sep="\n", file=sys.stderr)


def say_check(check: Check) -> None:
    """Print a check and how to fix it."""
    state = "FAULT" if check.state == "fault" else check.state
    tell(f"{state:<6}{check.name}: {check.detail}", " " * 6)
    if check.fix:
        tell(f"      To fix it: {check.fix}", " " * 6)


def print_json(document: Json) -> None:
    """Print a report as versioned JSON, all in ASCII."""
    import json

    print(json.dumps({"version": FORMAT, **document}, indent=1 if sys.stdout.isatty() else None))


def fitted(text: str, room: int) -> str:
    """Shorten a cell. A path keeps its end, and anything else its start."""
    if len(text) <= room:
        return text
    return "…" + text[1 - room :] if os.path.isabs(text) and " -" not in text else text[: room - 1] + "…"


def print_table(rows: list[list[Any]]) -> None:
    """Print a header and rows. The last column gives way to fit the screen, and in a terminal the header is bold."""
    cells = [[f"{cell:,}" if isinstance(cell, int) else printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    room = max(screen_width() - sum(widths[:-1]) - 2 * len(widths[:-1]), 15)
    is_bold = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for row in cells:
        columns = zip([*row[:-1], fitted(row[-1], room)], widths, rows[-1])
        padded = [
            cell.rjust(width) if isinstance(sample, int) else cell.ljust(width) for cell, width, sample in columns
        ]
        line = "  ".join(padded).rstrip()
        print(f"\x1b[1m{line}\x1b[0m" if is_bold and row is cells[0] else line)


def clock(when: float) -> str:
    """Return a time as local date and minute."""
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(when))


# ---- Settings files


def refuse_repeated_keys(text: str, path: str) -> None:
    """Refuse JSON that would lose a value on being written back."""
    import json

    def unique(pairs: list[tuple[str, Any]]) -> Json:
        seen: Json = {}
        for name, value in pairs:
            if name in seen:
                raise OverloopError(f"{path}: the key {name!r} appears twice in one object; keep one")
            seen[name] = value
        return seen

    json.loads(text.strip() or "{}", object_pairs_hook=unique)


def read_settings(path: str, events: Iterable[str] = tuple(EVENTS)) -> tuple[Json, str]:
    """Return a settings file's content and text, refusing one that could not be written back whole."""
    text = read_text(path)
    settings = parse_object(text, path)
    refuse_repeated_keys(text, path)
    shapes: list[tuple[Json, str, type]] = [(settings, key, dict) for key in ("hooks", "env", "permissions")]
    shapes += [(field(settings, "permissions", dict), "allow", list)]
    shapes += [(field(settings, "hooks", dict), event, list) for event in events]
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


def backups_of(path: str) -> list[str]:
    """Return the intact backups of a settings file, newest first."""
    backups = [home("backup", name) for _, _, name in stored("backup") if name.startswith(digest(path))]
    return [backup for backup in backups if backup == backup_path(path, read_file(backup))]


def laid_out(settings: Json, like: str) -> str:
    """Return settings as JSON with the indentation and line ends of another text."""
    import json

    first_key = next((line for line in like.split("\n") if line.lstrip().startswith('"')), '  "')
    text = json.dumps(settings, indent=first_key.partition('"')[0], ensure_ascii=False, allow_nan=False)
    if like.endswith("\n") or not like:
        text += "\n"
    return text.replace("\n", "\r\n") if "\r\n" in like else text


def render_settings(settings: Json, old: str, path: str) -> bytes:
    """Return settings in the layout of the old text, or the very bytes of a backup that comes to the same."""
    try:
        text = laid_out(settings, old)
        for backup in backups_of(path):
            if laid_out(readable_settings(backup), read_text(backup)) == text:
                return read_file(backup)
    except ValueError:
        raise OverloopError(f"{path}: a number in it is too large, or is NaN") from None
    return encode(text)


def write_settings(path: str, content: bytes | None, backup: bool = True) -> None:
    """Back up a settings file, then replace it through any link and with its mode, or with None delete it."""
    real = os.path.realpath(path)
    mode = 0o600
    if os.path.exists(real):
        mode = os.stat(real).st_mode & 0o7777
        old = read_file(real)
        if backup:
            write_file(backup_path(path, old), [old], sync=True)
            say(f"Backup: {abbreviated(backup_path(path, old))}")
    if content is None:
        os.unlink(real)
    else:
        write_file(real, [content], mode, sync=True)


def abbreviated(path: str) -> str:
    """Write a path in the home folder with ~."""
    user = os.path.join(os.path.expanduser("~"), "")
    return os.path.join("~", path[len(user) :]) if path.startswith(user) and len(user) > 1 else path


# ---- Hook entries


def entries(settings: Json) -> Iterator[tuple[str, Json, Any]]:
    """Yield (event, group, entry) for every hook in the settings."""
    for event in list(field(settings, "hooks", dict)):
        for group in list(field(settings["hooks"], event, list)):
            for hook_entry in list(field(group, "hooks", list)):
                yield event, group, hook_entry


def own_entries(settings: Json, host: Host) -> list[tuple[str, Json, Any]]:
    """Return (event, group, entry) for each of overloop's entries."""
    return [(event, group, entry) for event, group, entry in entries(settings) if host.owns(entry)]


def model_entry(settings: Json) -> Json:
    """Return the entry of the embedding model's hook, or nothing."""
    return next((entry for _, _, entry in entries(settings) if module_of(entry) == "overloop_semantic"), {})


def remove_entry(settings: Json, event: str, group: Json, entry: Json) -> None:
    """Take an entry out, with its group if that held nothing else."""
    group["hooks"] = [other for other in group["hooks"] if other is not entry]
    if not group["hooks"]:
        settings["hooks"][event] = [other for other in settings["hooks"][event] if other is not group]


def put_entries(settings: Json, wanted: list[tuple[str, str, Json]], host: Host) -> None:
    """Make overloop's entries the wanted ones. Each takes the place of its earlier version, and doubles go."""
    missing = {(event, module_of(entry)): (matcher, entry) for event, matcher, entry in wanted}
    for event, group, old in own_entries(settings, host):
        matcher, new = missing.get((event, module_of(old)), ("", {}))
        is_alone = len(group["hooks"]) == 1
        if not new or not (is_alone or group.get("matcher", "") == matcher):
            remove_entry(settings, event, group, old)
            continue
        del missing[event, module_of(old)]
        group["hooks"] = [new if other is old else other for other in group["hooks"]]
        if matcher:
            group["matcher"] = matcher
        elif is_alone:
            group.pop("matcher", None)
    for (event, _), (matcher, new) in missing.items():
        group = {"matcher": matcher, "hooks": [new]} if matcher else {"hooks": [new]}
        settings.setdefault("hooks", {}).setdefault(event, []).append(group)


def without_empty_hooks(settings: Json) -> Json:
    """Return settings without their empty lists of hooks."""
    hooks = {event: groups for event, groups in field(settings, "hooks", dict).items() if groups != []}
    others = {key: value for key, value in settings.items() if key != "hooks"}
    return {**settings, "hooks": hooks} if hooks else others


def changes(old: Json, new: Json, host: Host) -> list[str]:
    """Describe how two versions of the settings differ."""

    def facts(settings: Json) -> dict[str, list[Any]]:
        found: dict[str, list[Any]] = {}
        for event, group, entry in own_entries(settings, host):
            name = f"hook {event} (model)" if module_of(entry) == "overloop_semantic" else f"hook {event}"
            found.setdefault(name, []).append((group.get("matcher"), entry))
        for rule in field(settings.get("permissions"), "allow", list):
            found[f"permission {rule}"] = []
        if length := field(settings, "env", dict).get(OUTPUT_VARIABLE):
            found[f"env {OUTPUT_VARIABLE}={length}"] = []
        return found

    before = facts(old)
    after = facts(new)
    lines = [f"  - {name}" for name in before if name not in after]
    lines += [f"  ~ {name}" for name in after if name in before and after[name] != before[name]]
    return lines + [f"  + {name}" for name in after if name not in before]


# ---- What Claude Code needs beside its entries

# What `install` had to create is listed in two of the entries, so `uninstall` needs no other file to undo it.
RECEIPT = "added: "
RECEIPT_EVENTS = ("SessionStart", "SubagentStop")
SLASH_COMMAND_MARK = "<!-- Written by `overloop install`, and removed by `overloop uninstall`. -->"
SLASH_COMMAND = f"""---
description: Show what overloop did in this session, explain its last block, or pause it
argument-hint: "[why | pause [2h] | resume]"
disable-model-invocation: true
---
{SLASH_COMMAND_MARK}
overloop's hook should have answered this command, and did not. Tell the user that the hook is not running here, and
that `overloop doctor` in a terminal will say why. Do nothing else.
"""


def spill_rule() -> str:
    """Return the permission rule that lets the agent read spills without a prompt."""
    place = abbreviated(spill_folder())
    drive, rest = os.path.splitdrive(place)
    if drive.endswith(":"):
        place = f"//{drive[0].lower()}{rest}"
    elif not drive and not place.startswith("~"):  # A share has its two slashes. One would mean the project's root.
        place = "/" + place
    escaped = "".join(f"\\{char}" if char in "*?[]" else char for char in place.replace(os.sep, "/"))
    return f"Read({escaped}/**)"


def containers(events: Iterable[str], set_length: bool) -> list[tuple[str, Any]]:
    """List the keys that `install` creates where they are missing, parents first."""
    hooks: list[tuple[str, Any]] = [("hooks", {}), *((f"hooks.{event}", []) for event in events)]
    env: list[tuple[str, Any]] = [("env", {}), (f"env.{OUTPUT_VARIABLE}", OUTPUT_LENGTH)] if set_length else []
    return [*hooks, *env, ("permissions", {}), ("permissions.allow", [])]


def holder_of(settings: Json, name: str) -> tuple[Json, str]:
    """Return the object and the key that a dotted name stands for."""
    parent, _, key = name.rpartition(".")
    return field(settings, parent, dict) if parent else settings, key


def presumed_receipt(settings: Json, path: str) -> list[str]:
    """Work out what `install` created when its receipt has been deleted: all that the last clean backup lacks."""
    backups = map(readable_settings, backups_of(path))
    original = next((backup for backup in backups if not own_entries(backup, ClaudeCode())), None)
    added = ["file"] if original is None else []
    for name, _ in containers(EVENTS, set_length=True):
        holder, key = holder_of(original or {}, name)
        if key not in holder:
            added.append(name)
    theirs = field((original or {}).get("permissions"), "allow", list)
    for rule in field(settings.get("permissions"), "allow", list):
        if rule not in theirs and (rule == spill_rule() or str(rule).endswith(".overloop/spill/**)")):
            added.append(rule)
    return added


def receipt(settings: Json, path: str) -> list[str]:
    """Return what earlier installs created in these settings, besides their hook entries."""
    own = own_entries(settings, ClaudeCode())
    lasts = [str(entry["args"][-1]) for _, _, entry in own]
    receipts = [last.removeprefix(RECEIPT) for last in lasts if last.startswith(RECEIPT)]
    if own and not receipts:
        return presumed_receipt(settings, path)
    return [name.replace("%7C", "|") for text in receipts for name in text.split("|") if name]


def remove_rules(settings: Json, names: Iterable[str]) -> None:
    """Take out those of some names that are permission rules."""
    allowed = field(settings.get("permissions"), "allow", list)
    for rule in set(names):
        if rule.startswith("Read(") and rule in allowed:
            allowed.remove(rule)


def add_extras(settings: Json, registration: Registration, set_length: bool) -> None:
    """Add the variable and the permission rule, and put a receipt for all that is new in the entries."""
    added = receipt(settings, registration.path)
    if not os.path.lexists(registration.path):
        added.append("file")
    foreign_rules = [name for name in added if name.startswith("Read(") and name != spill_rule()]
    remove_rules(settings, foreign_rules)
    for name, value in containers([event for event, _, _ in registration.entries], set_length):
        holder, key = holder_of(settings, name)
        if key not in holder:
            holder[key] = value
            added.append(name)
    if spill_rule() not in settings["permissions"]["allow"]:
        settings["permissions"]["allow"].append(spill_rule())
        added.append(spill_rule())
    names = dict.fromkeys(name.replace("|", "%7C") for name in added if name not in foreign_rules)
    for event, _, entry in registration.entries:
        if event in RECEIPT_EVENTS:
            entry["args"].append(RECEIPT + "|".join(names))


def remove_extras(settings: Json, added: list[str]) -> None:
    """Take out what `install` added and the user has not since made their own."""
    remove_rules(settings, added)
    for name in sorted(added, key=len, reverse=True):  # Children before their parents.
        holder, key = holder_of(settings, name)
        if name != "file" and holder.get(key) in ({}, [], OUTPUT_LENGTH):
            del holder[key]


def length_is_unchosen(project: str | None) -> bool:
    """Tell whether no other output length has been chosen in the shell or, for a project, in other settings."""
    blocks = [field(readable_settings(path), "env", dict) for path in settings_in_reach(project)] if project else []
    return all(env.get(OUTPUT_VARIABLE, OUTPUT_LENGTH) == OUTPUT_LENGTH for env in [os.environ, *blocks])


def slash_command_path(settings_file: str) -> str:
    """Return the file that makes /overloop a command."""
    return os.path.join(os.path.dirname(settings_file), "commands", "overloop.md")


def is_own_slash_command(path: str) -> bool:
    """Tell whether that file is the one that `install` wrote."""
    return os.path.isfile(path) and SLASH_COMMAND_MARK.encode() in read_file(path)


def add_slash_command(settings_file: str, is_dry_run: bool) -> None:
    """Write that file, unless the user has one of their own."""
    path = slash_command_path(settings_file)
    if os.path.lexists(path) and not is_own_slash_command(path):
        tell(f"Left your own {abbreviated(path)} alone, so /overloop stays yours.")
    elif read_file(path) != SLASH_COMMAND.encode():
        say(f"  + command /overloop, in {abbreviated(path)}")
        if not is_dry_run:
            write_file(os.path.realpath(path), [SLASH_COMMAND.encode()])


def remove_slash_command(settings_file: str) -> None:
    """Delete that file, and its folder if it is then empty."""
    path = slash_command_path(settings_file)
    if is_own_slash_command(path):
        os.unlink(path)
        say("  - command /overloop")
        remove_if_empty(os.path.dirname(path))


def remove_if_empty(folder: str) -> None:
    """Delete a folder that holds nothing."""
    if os.path.isdir(folder) and not os.path.islink(folder) and not os.listdir(folder):
        os.rmdir(folder)


# ---- Copying the program

OLDEST_PYTHON = (3, 9)
PACKAGE = "overloop_extras"
USUAL_PYTHONS = ("/opt/homebrew/bin/python3", "/usr/local/bin/python3", "/usr/bin/python3")
MAIN = """import os, sys
os.environ["OVERLOOP_HOME"] = os.environ.get("OVERLOOP_HOME") or os.path.dirname(os.path.dirname(__file__))
from overloop import main
sys.exit(main())
"""
# If the registered Python is gone, another one runs the commands that can mend the install.
POSIX_LAUNCHER = """#!/bin/sh
for python in {python} python3 /usr/bin/python3 python; do
  command -v "$python" >/dev/null 2>&1 && exec "$python" -I {lib} "$@"
done
echo "overloop: its Python is gone, and there is no other on PATH" >&2
exit 2
"""
WINDOWS_LAUNCHER = """@if not exist "{python}" goto other
@"{python}" -I "%~dp0..\\lib" %*
@exit /b %errorlevel%
:other
@py -3 -I "%~dp0..\\lib" %*
"""


def output_of_program(command: Sequence[str], folder: str | None = None) -> tuple[int, str]:
    """Run a short program, and return its exit code and its output. One that cannot be run has the code -1."""
    import subprocess

    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=30, cwd=folder)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return -1, ""
    return done.returncode, done.stdout.decode("utf-8", "replace")


def is_lasting_python(path: str) -> bool:
    """Tell whether an interpreter is recent enough, and outside any conda environment."""
    if sys.platform == "darwin" and path == "/usr/bin/python3" and not os.path.isdir("/Library/Developer"):
        return False  # It is only a stub, which would open a dialog.
    probe = f"import os, sys; sys.exit(sys.version_info < {OLDEST_PYTHON} or os.path.isdir(sys.prefix + '/conda-meta'))"
    return os.path.exists(path) and output_of_program([path, "-I", "-c", probe])[0] == 0


def stable_python() -> str:
    """Return an interpreter by the path that should last longest: outside any environment, with no version in it."""
    if "WindowsApps" in sys.base_prefix:  # The Store's Python cannot be run from its own folder.
        return str(getattr(sys, "_base_executable", sys.executable))
    if os.name != "nt" and os.path.isdir(os.path.join(sys.base_prefix, "conda-meta")):
        if outside := next(filter(is_lasting_python, USUAL_PYTHONS), ""):
            return outside
    base = os.path.join(sys.base_prefix, "python.exe" if os.name == "nt" else "bin/python3")
    exact = os.path.join(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info))
    real = next(filter(os.path.exists, (exact, base)), os.path.realpath(sys.executable))
    return next(
        (path for path in (*USUAL_PYTHONS, base) if os.path.exists(path) and os.path.samefile(path, real)), real
    )


def path_for_cmd(path: str) -> str:
    """Return a form of a path that a .cmd file can hold. Such a file is read in the console's code page."""
    if sys.platform == "win32" and not path.isascii():
        import ctypes

        short = ctypes.create_unicode_buffer(32768)
        ctypes.windll.kernel32.GetShortPathNameW(path, short, len(short))
        path = short.value
    return path.replace("%", "%%") if path.isascii() else ""


def launcher_script(python: str) -> bytes:
    """Return the content of the command that `install` leaves behind."""
    import shlex

    if os.name == "nt":
        return WINDOWS_LAUNCHER.format(python=path_for_cmd(python)).replace("\n", "\r\n").encode()
    return os.fsencode(POSIX_LAUNCHER.format(python=shlex.quote(python), lib=shlex.quote(home("lib"))))


def write_script(path: str, content: bytes) -> None:
    """Write an executable file, unless it is there already. Windows cannot replace one that is running."""
    if read_file(path) != content or not os.access(path, os.X_OK):
        write_file(path, [content], 0o700)


def source_folder() -> str:
    """Return the folder of this copy of overloop."""
    return os.path.dirname(os.path.abspath(__file__))


def has_package() -> bool:
    """Tell whether this copy is more than a lone overloop.py."""
    return os.path.isfile(os.path.join(source_folder(), PACKAGE, "__init__.py"))


def companion_files(folder: str) -> list[str]:
    """Name the source files that stand beside overloop.py in a folder, of any release, relative to that folder."""
    import glob

    found = (
        glob.glob(os.path.join(glob.escape(folder), name), recursive=True)
        for name in ("overloop_*.py", "overloop_*/**/*.py")
    )
    return sorted(os.path.relpath(path, folder) for paths in found for path in paths)


def delete_companions(keep: Sequence[str] = ()) -> None:
    """Delete the installed files that stand beside overloop.py, and all compiled code."""
    import shutil

    for name in set(companion_files(home("lib"))) - set(keep):
        os.unlink(home("lib", name))
    for folder, _, _ in os.walk(home("lib"), topdown=False):
        shutil.rmtree(os.path.join(folder, "__pycache__"), ignore_errors=True)  # The self-test compiles it again.
        remove_if_empty(folder)


def copy_program(python: str) -> None:
    """Put the code in the data folder, with a launcher, so that the download or environment can be deleted."""
    companions = companion_files(source_folder()) if has_package() else []
    for name in companions:
        write_file(home("lib", name), [read_file(os.path.join(source_folder(), name))])
    write_file(home("lib", "overloop.py"), [read_file(__file__)])
    write_file(home("lib", "__main__.py"), [MAIN.encode()])
    delete_companions(keep=companions)  # Those of another version would not fit this one.
    write_script(launcher_path(), launcher_script(python))


def import_companion(module: str) -> Any:
    """Import a module of the package."""
    if not has_package():
        raise OverloopError(f"this needs {PACKAGE} beside overloop.py; overloop.pyz has both")
    if source_folder() not in sys.path:
        sys.path.append(source_folder())
    return __import__(f"{PACKAGE}.{module}", fromlist=["*"])


# ---- Where overloop is installed

AGENTS = {"claude": "Claude Code", "codex": "Codex", "copilot": "Copilot CLI"}
PLUGIN = "overloop@overloop"


def host_named(name: str) -> Host:
    """Return an agent's adapter."""
    host: Host = ClaudeCode() if name == ClaudeCode.name else import_companion(f"agents.{name}.adapter").HOST
    return host


def other_hosts() -> list[Host]:
    """Return the adapters beside Claude Code's that this copy has."""
    return [host_named(name) for name in AGENTS if name != ClaudeCode.name and has_package()]


class Install:
    """One settings file that turns overloop on for an agent: the user's, or with a folder that project's."""

    def __init__(self, host: Host, project: str | None, path: str, route: Literal["settings", "plugin"]) -> None:
        self.host = host
        self.project = project
        self.path = path
        self.route = route

    def flags(self) -> str:
        """Return the flags with which a command means this install."""
        import shlex

        agent = "" if self.host.name == ClaudeCode.name else f" --agent {self.host.name}"
        return agent if self.project is None else f"{agent} --project {shlex.quote(self.project)}"

    def removal(self) -> str:
        """Return the command that takes it out."""
        return (
            "claude plugin uninstall overloop" if self.route == "plugin" else f"{own_command()} uninstall{self.flags()}"
        )


def known_projects() -> list[str]:
    """Return the folders for which `install --project` has been run, and that still exist."""
    folders = field(parse_row(read_file(home("projects.json"))), "projects", list)
    return [folder for folder in folders if isinstance(folder, str) and os.path.isdir(folder)]


def remember_project(folder: str) -> None:
    """Add to those."""
    projects = list(dict.fromkeys([*known_projects(), folder]))
    write_file(home("projects.json"), [json_line({"version": FORMAT, "projects": projects})])


def plugin_switch(project: str) -> str:
    """Return the settings file that turns the plugin on in a folder, or nothing."""
    deciding = ""
    for path in (*settings_in_reach(project), *managed_settings_paths()):
        switch = field(readable_settings(path), "enabledPlugins", dict).get(PLUGIN)
        if switch is not None:
            deciding = path if switch else ""
    return deciding


def plugin_folder(project: str) -> str:
    """Return where the plugin's files are for a folder, or nothing."""
    plugins = os.environ.get("CLAUDE_CODE_PLUGIN_CACHE_DIR") or os.path.join(
        os.path.dirname(settings_path(None)), "plugins"
    )
    listing = field(readable_settings(os.path.join(plugins, "installed_plugins.json")), "plugins", dict)
    for copy in field(listing, PLUGIN, list):
        is_in_reach = os.path.join(os.path.abspath(project), "").startswith(
            os.path.join(field(copy, "projectPath"), "")
        )
        if is_in_reach and os.path.isdir(field(copy, "installPath")):
            return str(copy["installPath"])
    for path in settings_in_reach(project):  # A marketplace in a folder is run from there, with no install.
        marketplaces = field(readable_settings(path), "extraKnownMarketplaces", dict)
        source = field(field(marketplaces, "overloop", dict), "source", dict)
        folder = os.path.join(repository_root(project), field(source, "path"))
        if field(source, "source") == "directory" and os.path.isdir(os.path.join(folder, ".claude-plugin")):
            return folder
    return ""


def installs_for(projects: Sequence[str]) -> list[Install]:
    """Return the user's installs and those of some projects, working or not."""
    found: dict[tuple[str, str], Install] = {}
    for host in (ClaudeCode(), *other_hosts()):
        for project in (None, *map(os.path.abspath, projects)):
            paths = [host.registration("", home("lib"), project).path]
            if host.name == ClaudeCode.name and project:
                paths += settings_in_reach(project)
            for path in paths:
                if own_entries(readable_settings(path), host):
                    found.setdefault((path, "settings"), Install(host, project, path, "settings"))
    for folder in projects or [os.path.expanduser("~")]:
        if path := plugin_switch(folder):
            owner = None if path == settings_path(None) else os.path.abspath(folder)
            found.setdefault((path, "plugin"), Install(ClaudeCode(), owner, path, "plugin"))
    return list(found.values())


# ---- Checks

OLDEST_CLAUDE = (2, 1, 139)  # The first with `args`. Some older ones ignore a whole file that names a new event.
OLDEST_FOR_PLUGIN = (2, 1, 337)  # The first whose plugins can hold a process open.
OFF_VARIABLES = ("CLAUDE_CODE_SIMPLE", "CLAUDE_CODE_SAFE_MODE")


def self_test(host: Host, registration: Registration) -> str:
    """Play a loop to an entry's very command, in a scratch data folder. Return what went wrong, if anything did."""
    import subprocess
    import tempfile

    command, payloads = host.self_test(registration)
    env = {name: value for name, value in os.environ.items() if not name.startswith("OVERLOOP_")}
    with tempfile.TemporaryDirectory() as scratch:
        options: Json = {"capture_output": True, "timeout": 30, "env": {**env, "OVERLOOP_HOME": scratch}}
        try:
            runs = [subprocess.run(command, input=encode(dumps(payload)), **options) for payload in payloads]
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"the hook could not be run: {error}"
        said = read_file(os.path.join(scratch, "errors.log")) + runs[-1].stderr
    blocked = [run for run in runs if b'"deny"' in run.stdout]
    if blocked == runs[-1:] and not any(run.returncode for run in runs):
        return ""
    return f"the hook did not block a test loop. {one_line(said.decode('utf-8', 'replace'), 200)}".strip()


def check_claude(oldest: tuple[int, int, int] = OLDEST_CLAUDE) -> Check:
    """Check the version of the `claude` on PATH."""
    import re
    import shutil

    needed = "overloop needs Claude Code {}.{}.{} or newer".format(*oldest)
    if not (claude := shutil.which("claude")):
        return Check("client", "note", f"there is no `claude` on PATH; {needed}")
    if not (version := re.search(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", output_of_program([claude, "--version"])[1])):
        return Check("client", "note", f"{claude} did not tell its version; {needed}")
    if tuple(map(int, version.groups())) >= oldest:
        return Check("client", "ok", f"Claude Code {version[0]}")
    risk = "an older one may silently ignore the whole settings file, permission rules included"
    if oldest == OLDEST_FOR_PLUGIN:
        risk = "an older one cannot run the plugin, and needs `overloop install` instead"
    return Check("client", "fault", f"{claude} is {version[0]}, and {needed}: {risk}", "run `claude update`")


def check_overlap(config: Config, settings: Json, path: str) -> Iterator[Check]:
    """Note other hooks whose rewrite of an output, such as a redaction, overloop's could undo."""
    replaceable = [*(name for name, tool in TOOLS.items() if tool.output_key), "mcp__server__tool"]
    tools = [tool for tool in replaceable if listed(tool, config.truncate_tools) and config.truncate_enabled]
    for event, group, other in entries(settings):
        if event != "PostToolUse" or module_of(other):
            continue
        words = words_of(field(group, "matcher"))
        if shared := [tool for tool in tools if not words or any(tool.lower().startswith(word[:5]) for word in words)]:
            command = one_line(field(other, "command") or field(other, "type"), 60)
            detail = (
                f"`{command}` in {path} also sees the output of {', '.join(shared)}; the last PostToolUse hook to "
                "rewrite an output wins, so a preview could undo a redaction"
            )
            yield Check("other hooks", "note", detail, "if it rewrites output, take those tools out of truncate_tools")


def is_well_formed(group: Any) -> bool:
    """Tell whether Claude Code accepts a group of hook entries."""
    if not isinstance(group, dict) or not isinstance(group.get("hooks"), list):
        return False
    kinds = [field(entry, "type") for entry in group["hooks"]]
    commands = [field(entry, "command") for entry in group["hooks"] if field(entry, "type") == "command"]
    return isinstance(group.get("matcher", ""), str) and all(kinds) and all(commands)


def check_neighbours(settings: Json, path: str) -> Iterator[Check]:
    """Find malformed entries of the user's, for which Claude Code skips overloop's too."""
    for event in dict.fromkeys(event for event, _, _ in own_entries(settings, ClaudeCode())):
        for place, group in enumerate(settings["hooks"][event], 1):
            if not is_well_formed(group):
                detail = f"entry {place} of hooks.{event} in {path} is malformed, so Claude Code runs no {event} hook"
                yield Check(
                    "settings", "fault", detail, 'give it the form {"hooks": [{"type": "command", "command": "..."}]}'
                )


def last_word_on(key: str, files: dict[str, Json], block: str = "") -> tuple[str, Any]:
    """Return the strongest settings file that has a key, at its top or in a block, and the value there."""
    for path, settings in reversed(files.items()):
        holder = field(settings, block, dict) if block else settings
        if key in holder:
            return path, holder[key]
    return "the environment", os.environ.get(key) if block == "env" else None


def check_switches(files: dict[str, Json], has_plugin: bool) -> Iterator[Check]:
    """Find what turns hooks off altogether. The files go from the weakest to the strongest."""
    path, is_disabled = last_word_on("disableAllHooks", files)
    if is_disabled:
        yield Check("settings", "fault", f"{path} sets disableAllHooks", "take that key out")
    for name in OFF_VARIABLES:
        path, value = last_word_on(name, files, "env")
        if str(value).lower() in YES:
            yield Check("settings", "fault", f"{path} sets {name}, which turns every hook off", "unset it")
    managed = {path: files[path] for path in managed_settings_paths()}
    path, is_managed_only = last_word_on("allowManagedHooksOnly", managed)
    if is_managed_only and not last_word_on(PLUGIN, managed, "enabledPlugins")[1]:
        yield Check(
            "settings", "fault", f"{path} sets allowManagedHooksOnly", "ask your administrator to allow overloop"
        )
    path, locked = last_word_on("strictPluginOnlyCustomization", managed)
    if (locked is True or (isinstance(locked, list) and "hooks" in locked)) and not has_plugin:
        yield Check("settings", "fault", f"{path} sets strictPluginOnlyCustomization", "use overloop's plugin instead")
    path, mode = last_word_on("OVERLOOP_MODE", files, "env")
    if str(mode).strip().lower() in NO and mode is not None and path in files:
        yield Check("pause", "note", f"{path} sets OVERLOOP_MODE to off", "take that variable out")


def files_in_force(project: str) -> dict[str, Json]:
    """Return Claude Code's settings for a folder, by file, from the weakest to the strongest."""
    return {path: readable_settings(path) for path in (*settings_in_reach(project), *managed_settings_paths())}


def has_extra(python: str) -> bool:
    """Tell whether an interpreter has the `semantic` extra."""
    probe = "import importlib.util as u; assert all(map(u.find_spec, ('onnxruntime', 'tokenizers', 'numpy')))"
    return output_of_program([python, "-I", "-c", probe])[0] == 0


def model_folder(config: Config) -> str:
    """Return where the embedding model is kept."""
    return os.path.expanduser(config.similarity_model) or home("model")


def check_tracking(paths: Sequence[str], project: str) -> Iterator[Check]:
    """Note a project's files that git would track."""
    for path in filter(os.path.exists, paths):
        if output_of_program(["git", "-c", "core.fsmonitor=", "check-ignore", "-q", path], project)[0] == 1:
            name = os.path.relpath(path, repository_root(project)).replace(os.sep, "/")
            detail = f"git would track {name}, which is only for this machine"
            yield Check("git", "note", detail, f"add the line {name} to .git/info/exclude or .gitignore")


# ---- The installer


def model_python(config: Config, settings: Json) -> str:
    """Return the interpreter for the model's hook: this one if it has the extra, else any that is registered."""
    if config.similarity != "model" or not has_package():
        return ""
    return sys.executable if has_extra(sys.executable) else str(field(model_entry(settings), "command"))


def merge(settings: Json, registration: Registration, host: Host, config: Config, project: str | None) -> None:
    """Put overloop into an agent's settings."""
    for key, value in registration.defaults.items():
        settings.setdefault(key, value)
    if host.name == ClaudeCode.name:
        add_extras(settings, registration, length_is_unchosen(project))
        if python := model_python(config, settings):
            registration.entries.append(("PostToolBatch", "", model_entry_for(python, home("lib"))))
    put_entries(settings, registration.entries, host)


def registration_for(host: Host, python: str, project: str | None) -> Registration:
    """Return what to register. If /overloop is a command of the user's own, the hook must not answer it."""
    registration = host.registration(python, home("lib"), project)
    command = slash_command_path(registration.path)
    if os.path.lexists(command) and not is_own_slash_command(command):
        registration.entries = [entry for entry in registration.entries if entry[0] != "UserPromptExpansion"]
    return registration


def write_scripts(registration: Registration, python: str) -> None:
    """Write the scripts that a registration's entries run, and bring those of other agents up to date."""
    scripts = dict(registration.files)
    for host in other_hosts():
        files = host.registration(python, home("lib"), None).files
        scripts.update({path: content for path, content in files.items() if os.path.exists(path)})
    for path, content in scripts.items():
        write_script(path, content)


def checks_after_install(host: Host, registration: Registration, config: Config, project: str | None) -> list[Check]:
    """Find what would keep a new install from working, or is worth knowing about it."""
    if host.name != ClaudeCode.name:
        return host.checks(registration)
    own_files = [registration.path, slash_command_path(registration.path)]
    checks = list(check_tracking(own_files, project)) if project else []
    files = files_in_force(project or ".")
    for path, settings in files.items():
        checks += [*check_overlap(config, settings, path), *check_neighbours(settings, path)]
    return [*checks, *check_switches(files, has_plugin=bool(plugin_switch(project or ".")))]


def say_next_steps(host: Host, project: str | None, has_faults: bool) -> None:
    """End an install with what to do next."""
    state = "You are NOT guarded until that is done." if has_faults else f"New {host.title} sessions are guarded."
    say("")
    tell(f"overloop {__version__} is installed, and its hook blocked a test loop. {state}")
    for step in host.next_steps:
        tell(step)
    command = own_command()
    flags = Install(host, os.path.abspath(project) if project else None, "", "settings").flags()
    say("", "To check the set-up:", f"  {command} doctor{flags}", "To see what it has done:", f"  {command} stats")
    if has_package():
        say("To see where the money went in your past sessions:", f"  {command} scan")
    if host.name != ClaudeCode.name:
        return
    tell("In Claude Code, /overloop shows its counts, and /overloop pause turns it off for a while.")
    guarded = [install.host.name for install in installs_for([project] if project else [])]
    for other in other_hosts():
        if other.is_present() and other.name not in guarded:
            say(f"{other.title} is on this machine too. To guard it:", f"  {command} install --agent {other.name}")


def install(args: Namespace, config: Config) -> int:
    """Register the hook."""
    host = host_named(args.agent)
    checks = [check_claude()] if host.name == ClaudeCode.name else []
    if checks and checks[0].state == "fault":
        raise OverloopError(f"{checks[0].detail}. Nothing was changed; {checks[0].fix}.")
    python = stable_python()
    registration = registration_for(host, python, args.project)
    path = registration.path
    events = [event for event, _, _ in registration.entries]
    old, text = read_settings(path, events)
    settings, _ = read_settings(path, events)
    merge(settings, registration, host, config, args.project)
    content = render_settings(settings, text, path)
    if args.dry_run:
        say(f"Would copy overloop {__version__} to {abbreviated(home('lib'))}")
    else:
        copy_program(python)
        write_scripts(registration, python)
        if problem := self_test(host, registration):
            raise OverloopError(f"{problem} {path} was not changed.")
        if settings != old:
            write_settings(path, content)
        if args.project:
            remember_project(repository_root(args.project))
    verb = "Would change" if args.dry_run else "Changed"
    say(f"{'Nothing to change in' if settings == old else verb} {abbreviated(path)}", *changes(old, settings, host))
    if host.name == ClaudeCode.name:
        add_slash_command(path, args.dry_run)
    checks += checks_after_install(host, registration, config, args.project)
    for check in checks:
        if check.state != "ok":
            say_check(check)
    if not args.dry_run:
        say_next_steps(host, args.project, has_faults=any(check.state == "fault" for check in checks))
    return 0


def purge() -> None:
    """Delete overloop's own files from the data folder, and nothing else that may be there."""
    folders = ("spill", "spill-info", "state", "findings", "incidents", "backup")
    delete_spills(name for _, _, name in stored("spill"))
    files = [home(folder, name) for folder in folders for _, _, name in stored(folder)]
    files += [path for host in other_hosts() for path in host.registration("", home("lib"), None).files]
    files += [home("lib", "overloop.py"), home("lib", "__main__.py"), launcher_path()]
    files += [home(name) for name in ("config.json", "errors.log", "pause.json", "projects.json", "swept")]
    files += [home(name) for name in ("ledger.jsonl", "ledger.lock", "fold.lock")]
    files += [home("model", name) for name in ("model.onnx", "tokenizer.json")]
    for path in files:
        remove(path)
    delete_companions()
    for folder in (*folders, "lib", "bin", "model"):
        remove_if_empty(home(folder))
    remove_if_empty(home())
    files.remove(launcher_path())  # On Windows, a launcher that is running may only go once it has ended.
    if left := list(filter(os.path.lexists, files)):
        raise OverloopError(f"could not delete {left[0]}; close the sessions that use overloop, and try again")


def take_out(settings: Json, registration: Registration, host: Host) -> Json | None:
    """Return settings without overloop, or None if `install` made the file and nothing else has come into it."""
    if host.name == ClaudeCode.name:
        added = receipt(settings, registration.path)
        put_entries(settings, [], host)
        remove_extras(settings, added)
        return None if "file" in added and not settings else settings
    put_entries(settings, [], host)
    settings = without_empty_hooks(settings)
    for backup in map(readable_settings, backups_of(registration.path)):
        if without_empty_hooks({**registration.defaults, **backup}) == settings:
            return backup
    return None if settings == registration.defaults else settings


def uninstall(args: Namespace, config: Config) -> int:
    """Take the hook out of the settings."""
    host = host_named(args.agent)
    registration = host.registration("", home("lib"), args.project)
    path = registration.path
    settings, text = read_settings(path)
    if own_entries(settings, host):
        left = take_out(read_settings(path)[0], registration, host)
        is_needless = left is None and not os.path.islink(path)
        write_settings(path, None if is_needless else render_settings(left or {}, text, path), backup=not args.purge)
        say(f"Changed {abbreviated(path)}", *changes(settings, left or {}, host))
        for line in host.after_uninstall:
            tell(line)
    else:
        say(f"overloop is not in {abbreviated(path)}")
    if host.name == ClaudeCode.name:
        remove_slash_command(path)
    if args.project and settings:
        remove_if_empty(os.path.dirname(path))
    remaining = installs_for([args.project or ".", *known_projects()])
    if args.purge:
        purge()
        say(f"Deleted overloop's files in {abbreviated(home())}")
    for other in remaining:
        is_idle = args.purge and other.route == "settings"
        tell(f"overloop is still in {other.path}{', where it now does nothing' if is_idle else ''}. To take it out:")
        say(f"  {other.removal()}")
    if not args.purge and os.path.isdir(home()):
        tell(f"Your data and the launcher stay in {abbreviated(home())}; `uninstall --purge` deletes them.")
    return 0


# ==== Part 4: Commands

# ---- The doctor

UNREADABLE_FIX = "correct that file"


def registered_python(install: Install, settings: Json) -> str:
    """Return the interpreter that Claude Code's entries name."""
    own = [entry for _, _, entry in own_entries(settings, install.host) if module_of(entry) == "overloop"]
    pythons = [str(field(entry, "command")) for entry in own] or [""]
    return next((python for python in pythons if not os.path.isfile(python)), pythons[0])


def as_registered(matcher: str, entry: Json) -> Json:
    """Return an entry without what may rightly differ from a new one, such as its receipt and its timeout."""
    kept = {key: entry.get(key) for key in ("command", "bash", "async", "if")}
    return {**kept, "args": field(entry, "args", list)[:7], "matcher": "" if matcher == "*" else matcher}


def check_entries(install: Install, settings: Json, registration: Registration, fix: str) -> Check:
    """Check that a settings file has each of overloop's entries, once."""
    own = [each for each in own_entries(settings, install.host) if module_of(each[2]) != "overloop_semantic"]
    found = [(event, as_registered(field(group, "matcher"), entry)) for event, group, entry in own]
    wanted = [(event, as_registered(matcher, entry)) for event, matcher, entry in registration.entries]
    if missing := [event for event, entry in wanted if (event, entry) not in found]:
        return Check("registration", "fault", f"{install.path} has no current entry for {', '.join(missing)}", fix)
    if len(found) > len(wanted):
        return Check("registration", "fault", f"{install.path} has some of overloop's entries twice", fix)
    is_claude = install.host.name == ClaudeCode.name
    if is_claude and spill_rule() not in field(settings.get("permissions"), "allow", list):
        detail = f"{install.path} lacks {spill_rule()}, so reading a spill needs permission"
        return Check("registration", "fault", detail, fix)
    return Check("registration", "ok", f"{install.host.title}, in {install.path}")


def check_program(install: Install, registration: Registration, python: str, fix: str, thorough: bool) -> Check:
    """Check that what the entries start is there and, if there is time, that it blocks a loop."""
    needed = [home("lib", "overloop.py"), *registration.files]
    if install.host.name != ClaudeCode.name:
        needed.append(home("lib", PACKAGE, "agents", install.host.name, "adapter.py"))
    if gone := [
        path for path in [python, *needed] if not os.path.isfile(path) or (path in needed and not size_of(path))
    ]:
        return Check("interpreter", "fault", f"{gone[0]} is gone, so the hook cannot run", fix)
    if not thorough:
        return Check("interpreter", "ok", python)
    if install.project and python != stable_python():  # A cloned repository could name any program here.
        return Check("interpreter", "note", f"{python} is not this Python, so it was not tested", fix)
    if problem := self_test(install.host, registration):
        return Check("interpreter", "fault", problem, fix)
    return Check("interpreter", "ok", "the hook blocked a test loop")


def check_model(install: Install, settings: Json, config: Config, fix: str) -> Check:
    """Check the optional embedding model."""
    python = field(model_entry(settings), "command")
    may_be_run = not install.project or python == sys.executable
    if not (has_extra(python) if may_be_run else os.path.isfile(python)):
        detail = "the `semantic` extra is missing, so the hook falls back to hashed vectors"
        return Check("model", "fault", detail, f'in a clone, `pip install ".[semantic]"`, then {fix} from there')
    if not os.path.isfile(os.path.join(model_folder(config), "tokenizer.json")):
        detail = f"there is no model in {model_folder(config)}, so the hook falls back to hashed vectors"
        return Check("model", "fault", detail, "run `overloop download-model`")
    return Check("model", "ok", model_folder(config))


def check_install(install: Install, config: Config, thorough: bool) -> Iterator[Check]:
    """Check overloop's entries in one settings file."""
    settings = readable_settings(install.path)
    is_claude = install.host.name == ClaudeCode.name
    if is_claude:
        python = registered_python(install, settings)
    else:
        python = stable_python() if thorough else sys.executable
    registration = registration_for(install.host, python, install.project)
    fix = f"run `{own_command()} install{install.flags()}`"
    program = check_program(install, registration, python, fix, thorough)
    if os.path.isfile(python):
        yield check_entries(install, settings, registration, fix)
    yield program
    if not is_claude:
        yield from install.host.checks(registration) if thorough else ()
        return
    if not os.path.exists(slash_command_path(install.path)):
        yield Check("command", "note", f"/overloop is not in {os.path.dirname(slash_command_path(install.path))}", fix)
    if config.similarity == "model" and thorough:
        yield check_model(install, settings, config, fix)


def check_plugin(install: Install, project: str, has_hooks: bool, config: Config) -> Iterator[Check]:
    """Check a plugin that the settings turn on."""
    import shutil

    broken: Literal["note", "fault"] = "note" if has_hooks else "fault"
    if not plugin_folder(project):
        fix = f"run `claude plugin install {PLUGIN}{' --scope project' if install.project else ''}`"
        yield Check("plugin", broken, f"{install.path} turns the plugin on, but it is not installed", fix)
    elif not any(map(shutil.which, ("python3", "python", "py"))):
        yield Check(
            "plugin", broken, "the plugin needs Python, and there is none on PATH", "install Python 3.9 or newer"
        )
    elif has_hooks:
        yield Check("plugin", "ok", "the plugin judges each call, and the hooks in the settings stand by")
    else:
        yield Check("plugin", "ok", f"turned on in {install.path}")
    if config.similarity == "model":
        yield Check("model", "note", "the embedding model does not run through the plugin")


def check_claude_settings(project: str, installs: list[Install], config: Config, thorough: bool) -> Iterator[Check]:
    """Check all that decides whether Claude Code runs overloop in a folder."""
    routes = {install.route for install in installs if install.host.name == ClaudeCode.name}
    files = files_in_force(project)
    for path in settings_in_reach(project):
        try:
            read_settings(path)
        except (OverloopError, OSError) as error:
            yield Check("settings", "fault", str(error), UNREADABLE_FIX)
    for path, settings in files.items():
        yield from check_neighbours(settings, path)
        yield from check_overlap(config, settings, path)
    yield from check_switches(files, has_plugin="plugin" in routes)
    if thorough:
        yield check_claude(OLDEST_FOR_PLUGIN if routes == {"plugin"} else OLDEST_CLAUDE)


def check_version() -> Iterator[Check]:
    """Check that the installed files are one set, and the same as this copy's."""
    names = ["overloop.py", *(companion_files(source_folder()) if has_package() else [])]
    sources = {name: read_file(os.path.join(source_folder(), name)) for name in names[1:]}
    sources["overloop.py"] = read_file(__file__)
    installed = {name: read_file(home("lib", name)) for name in names}
    fix = "run `install` from the newest overloop.pyz"
    if os.path.exists(home("lib", "overloop_replay.py")) and installed["overloop.py"] == sources["overloop.py"]:
        yield Check("version", "fault", f"{home('lib')} holds files of two versions", fix)
    elif any(code and code != sources[name] for name, code in installed.items()):
        yield Check("version", "note", "the installed code differs from this copy", fix)


def check_settings(project: str, agent: str | None, config: Config, thorough: bool) -> Iterator[Check]:
    """Check every install that applies in a folder, for one agent or for all."""
    installs = [install for install in installs_for([project]) if agent in (None, install.host.name)]
    has_hooks = any(install.route == "settings" and install.host.name == ClaudeCode.name for install in installs)
    for install in installs:
        if install.route == "plugin":
            yield from check_plugin(install, project, has_hooks, config)
        else:
            yield from check_install(install, config, thorough)
    agents = {install.host.name for install in installs} or {agent or ClaudeCode.name}
    checks = list(check_claude_settings(project, installs, config, thorough)) if ClaudeCode.name in agents else []
    yield from checks
    paths = [install.path for install in installs]
    for other in installs_for(known_projects()) if thorough else ():
        if other.path not in paths and agent in (None, other.host.name):
            yield Check("projects", "note", f"overloop is also in {other.path}; `doctor{other.flags()}` checks that")
    if not installs and not any(check.fix == UNREADABLE_FIX for check in checks):  # It may well be in that file.
        missing = Install(host_named(agent or ClaudeCode.name), None, "", "settings")
        detail = f"overloop is not installed for {missing.host.title}, either for you or in {os.path.abspath(project)}"
        yield Check("registration", "fault", detail, f"run `{own_command()} install{missing.flags()}`")


def check_pause(config: Config) -> Iterator[Check]:
    """Note that the person has turned overloop off."""
    if config.mode == "off":
        yield Check("pause", "note", "overloop is off (mode: off)", f"run `{own_command()} config unset mode`")
    for session, end in read_pauses().items():
        where = f" in session {session[:8]}" if session else ""
        detail = f"overloop is paused{where} until {time_of_day(end)}"
        yield Check("pause", "note", detail, f"run `{own_command()} resume`")


def check_data(config: Config) -> Iterator[Check]:
    """Check the configuration, the notification command and the error log."""
    import shutil

    problems = load_config()[1]
    for problem in problems:
        yield Check("config", "fault", problem, f"correct it in {home('config.json')} or in the environment")
    if not problems:
        yield Check("config", "ok", f"mode {config.mode}")
    if config.notify_command and not shutil.which(os.path.expanduser(config.notify_command[0])):
        yield Check(
            "notify", "fault", f"notify_command: {config.notify_command[0]} cannot be run", "give its full path"
        )
    if os.path.isdir(home()) and not os.access(home(), os.W_OK):
        yield Check("data", "fault", f"{home()} is read-only, so every call passes unguarded", "make it writable")
    yesterday = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time.time() - DAY))
    log = read_file(home("errors.log")).decode("utf-8", "replace").splitlines()
    if recent := [line for line in log if line[:19] >= yesterday]:
        detail = f"the hook logged {counted(len(recent), 'error')} in the last day; the latest: {recent[-1]}"
        yield Check("errors", "fault", detail, f"deal with the causes in {home('errors.log')}, then delete that file")
    else:
        yield Check("errors", "ok", "none in the last day")


def health(projects: Sequence[str], config: Config) -> Json:
    """Say whether overloop is at work in some folders, from all the checks that start no process."""
    checks = [check for project in projects for check in check_settings(project, None, config, thorough=False)]
    checks += [*check_pause(config), *check_data(config)]
    problems = [check.detail for check in checks if check.state == "fault" or check.name == "pause"]
    end = max(read_pauses().values(), default=0)
    return {"ok": not problems, "problems": list(dict.fromkeys(problems)), "paused_until": int(end)}


def doctor(args: Namespace, config: Config) -> int:
    """Check the whole set-up."""
    checks = list(check_settings(args.project or ".", args.agent, config, thorough=True))
    checks += [*check_version(), *check_pause(config), *check_data(config)]
    is_healthy = all(check.state != "fault" for check in checks)
    if args.json:
        print_json({"ok": is_healthy, "checks": [vars(check) for check in checks]})
    else:
        for check in checks:
            say_check(check)
    return 0 if is_healthy else 1


# ---- Filters


def midnight(days_back: int = 0) -> float:
    """Return the start of a local day."""
    year, month, day = time.localtime()[:3]
    return time.mktime((year, month, day - days_back, 0, 0, 0, 0, 0, -1))


def parse_since(text: str) -> float:
    """Return the time named by `today`, by a span such as 30m, 12h, 7d or 2w, or by a date."""
    from datetime import datetime

    text = text.strip().lower()
    if text in ("today", "yesterday"):
        return midnight(1 if text == "yesterday" else 0)
    if (span := parse_span(text)) is not None:
        return time.time() - span
    try:
        return datetime.fromisoformat(text.upper().replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise OverloopError(f"{text!r} is not a time; give 30m, 12h, 7d, today or 2026-01-31") from None


def selected(rows: list[Json], args: Namespace) -> list[Json]:
    """Return the rows that pass --since, --project and --session."""
    if args.since:
        since = int(parse_since(args.since))
        rows = [row for row in rows if row["time"] >= since]
    if args.project:
        paths = [*map(os.path.abspath, args.project), *map(os.path.realpath, args.project)]
        folders = tuple(os.path.normcase(os.path.join(path, "")) for path in paths)
        rows = [row for row in rows if os.path.normcase(row["project"] + os.sep).startswith(folders)]
    return [row for row in rows if row["session"].startswith(args.session or "")]


# ---- stats and alert

STATS_COLUMNS = {
    "loops": "loops",
    "blocks": "loops_blocked",
    "warnings": "loop_warnings",
    "halts": "halts",
    "reads": "reads_blocked",
    "trims": "outputs_trimmed",
    "~tokens": "tokens_kept_out_estimate",
}
STATS_ROWS = 10
STATUS_WAIT = 0.1  # Seconds to wait for what a status line sends on stdin.


def total_by(rows: list[Json], key: str) -> Json:
    """Sum ledger rows for each guard, project or agent, greatest saving first."""
    groups: dict[str, list[Json]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    sums = [(name, total(group)) for name, group in groups.items()]
    return dict(sorted(sums, key=lambda named: -named[1]["chars_saved"]))


def print_counts(title: str, groups: Json) -> None:
    """Print one table of counts."""
    rows = [[*(sums[name] for name in STATS_COLUMNS.values()), group] for group, sums in groups.items()]
    print_table([[*STATS_COLUMNS, title], *rows[:STATS_ROWS]])
    if len(rows) > STATS_ROWS:
        say(f"and {len(rows) - STATS_ROWS:,} more, which --json lists")
    say("")


def print_stats(report: Json, last_row: str) -> None:
    """Print the counts by period, guard, agent and project."""
    sums = report["totals"]
    print_counts("period", {"today": report["today"], "7 days": report["week"], last_row: sums})
    if report["guards"]:
        print_counts("guard", report["guards"])
    if report["agents"].keys() - {ClaudeCode.name}:
        print_counts("agent", {AGENTS.get(name, name): counts for name, counts in report["agents"].items()})
    if report["projects"]:
        print_counts("project", {name or "(others)": counts for name, counts in report["projects"].items()})
    say(
        f"The agent asked again after {sums['asked_again']:,} of {counted(sums['reads_blocked'], 'skipped read')}.",
        f"It overruled a block and was right {times(sums['overruled'])}.",
        f"overloop's own notices cost about {counted(sums['notice_chars'] // CHARS_PER_TOKEN, 'token')}.",
        f"~tokens estimates what was kept out of the context, at {CHARS_PER_TOKEN} characters each.",
    )


def print_prometheus(sums: Json) -> None:
    """Print the counters for node_exporter's textfile collector, which takes no CRLF."""
    lines = []
    for name in COUNTERS:
        is_gauge = name == "chars_saved"  # It can fall.
        metric = f"overloop_{name}" if is_gauge else f"overloop_{name}_total"
        lines.append(f"# HELP {metric} The {name} count of overloop stats.\n")
        lines.append(f"# TYPE {metric} {'gauge' if is_gauge else 'counter'}\n")
        lines.append(f"{metric} {sums[name]}\n")
    sys.stdout.buffer.write("".join(lines).encode())


def status_line_session() -> str:
    """Return the session whose status line is running this command, if one is."""
    import select

    try:
        if not sys.stdin.isatty() and select.select([sys.stdin], [], [], STATUS_WAIT)[0]:
            if session := field(parse_row(os.read(sys.stdin.fileno(), MAX_BYTES)), "session_id"):
                return str(session)
    except (OSError, ValueError, AttributeError):  # Windows cannot wait on a pipe, and there may be no stdin at all.
        pass
    return os.environ.get("CLAUDE_CODE_SESSION_ID", "")


def rows_of_today() -> list[Json]:
    """Return today's rows of the ledger, without parsing the others."""
    start = int(midnight())
    earliest = f'{{"time":{start:010}'.encode()
    rows = read_ledger(lambda line: line[18:19] != b"," or line >= earliest)[0]
    return [row for row in rows if row["time"] >= start]


def print_status_line(args: Namespace, config: Config) -> None:
    """Print one line on a session, or on today."""
    if not args.session and not args.since and not args.project:
        args.session = status_line_session()
    if args.session:
        rows = rows_of_session(args.session)
    else:
        rows = read_ledger()[0] if args.since else rows_of_today()
    sums = total(selected(rows, args))
    parts = [counted(sums["loops"], "loop"), counted(sums["reads_blocked"], "read")]
    parts += [counted(sums["outputs_trimmed"], "trim"), f"~{sums['tokens_kept_out_estimate']:,} tokens saved"]
    if config.mode == "off":
        parts.insert(0, "off")
    elif end := paused_until(args.session or ""):
        parts.insert(0, f"paused until {time_of_day(end)}")
    say(f"overloop: {', '.join(parts)}")


def can_run(install: Install, project: str) -> bool:
    """Tell whether an install's program is there."""
    if install.route == "plugin":
        return bool(plugin_folder(project))
    is_claude = install.host.name == ClaudeCode.name
    has_python = not is_claude or os.path.isfile(registered_python(install, readable_settings(install.path)))
    return has_python and os.path.exists(home("lib", "overloop.py"))


def set_up_document(projects: Sequence[str], config: Config) -> Json:
    """Describe where overloop is installed, and whether it works."""
    installs = installs_for(projects)
    rows = [
        {"agent": install.host.name, "route": install.route, "path": install.path, "project": install.project or ""}
        for install in installs
    ]
    return {
        "home": home(),
        "installed": any(can_run(install, project) for install in installs for project in projects),
        "installs": rows,
        "health": health(projects, config),
    }


def stats(args: Namespace, config: Config) -> int:
    """Report what overloop has done."""
    if args.line and not args.json and not args.prometheus:
        print_status_line(args, config)
        return 0
    everything, damaged = read_ledger()
    rows = selected(everything, args)
    day = midnight()
    week = midnight(6)
    report = {
        "totals": total(rows),
        "today": total([row for row in rows if row["time"] >= day]),
        "week": total([row for row in rows if row["time"] >= week]),
        "guards": total_by([row for row in rows if row["guard"] != "run"], "guard"),
        "agents": total_by(rows, "host"),
        "projects": total_by(rows, "project"),
    }
    if args.json:
        print_json({**report, **set_up_document(args.project or ["."], config), "damaged_lines": damaged})
    elif args.prometheus:
        print_prometheus(report["totals"])
    else:
        print_stats(report, f"since {args.since}" if args.since else "all time")
        if damaged:
            say(f"Skipped {counted(damaged, 'damaged line')} of the ledger.")
        for check in check_pause(config):
            tell(f"{check.detail}.")
    return 0


def alert(args: Namespace, config: Config) -> int:
    """Report the share of recent runs that hit the loop guard, and send word if it is over the threshold."""
    if not 0 <= args.threshold <= 100:
        raise OverloopError("--threshold is a percentage, from 0 to 100")
    sums = total(selected(read_ledger()[0], args))
    looped = sums["runs_looped"]
    runs = max(sums["runs"], looped)  # A run may have started before the window.
    percent = 100 * looped / runs if runs else 0.0
    is_firing = runs >= args.min_runs and percent > args.threshold
    summary = (
        f"{looped} of {runs} runs ({percent:.1f}%) hit the loop guard in {args.since}; the threshold is "
        f"{args.threshold:g}% of at least {args.min_runs} runs."
    )
    report = {"firing": is_firing, "runs": runs, "runs_looped": looped, "percent": percent}
    report.update(threshold=args.threshold, min_runs=args.min_runs, window=args.since, rule="alert", summary=summary)
    if args.json:
        print_json(report)
    else:
        tell(f"{'ALERT' if is_firing else 'ok'}: {summary}")
    if is_firing and config.notify_command:
        if problem := notify(config.notify_command, encode(dumps({"version": FORMAT, **report}))):
            log_error(problem)
            warn(problem)
    return 1 if is_firing else 0


# ---- spills and incidents


def filterable(info: Json) -> Json:
    """Return the names in a stored record, which may be damaged or from 0.1.0."""
    names = {key: field(info, key) for key in ("summary", "session", "project")}
    return {**names, "host": field(info, "host") or ClaudeCode.name}


def list_spills() -> list[Json]:
    """Describe the spills, newest first. One whose record is damaged is still listed."""
    rows = []
    for changed, size, name in stored("spill"):
        if name[16:] == ".txt":
            info = parse_row(read_file(home("spill-info", name[:16] + ".json")))
            row = {"id": name[:16], "path": home("spill", name), "time": int(changed), "tool": field(info, "tool")}
            rows.append({**row, **filterable(info), "chars": field(info, "chars", int) or size, "bytes": size})
    return rows


def list_cases(folder: str) -> list[Json]:
    """Describe the "incidents", or each session's last of the "findings", newest first."""
    rows = []
    for changed, _, name in stored(folder):
        if name[16:] == ".json":
            case = parse_row(read_file(home(folder, name)))
            when = field(case, "time", int)
            row: Json = {
                "id": name[:16],
                "path": home(folder, name),
                "time": when if 0 < when < 2**34 else int(changed),
            }
            row.update({key: field(case, key) for key in ("rule", "action", "tool", "target")})
            row.update(filterable(case), title=field(case, "title") or field(case, "summary"))
            blocked = [step for step in field(case, "steps", list) if field(step, "blocked") == "loop"]
            rows.append({**row, "blocks": field(case, "blocks", int) if "blocks" in case else len(blocked)})
    return sorted(rows, key=lambda row: -row["time"])


def row_with_id(start: str, rows: list[Json], kind: str) -> Json:
    """Return the spill or incident that an id, or the start of one, names."""
    matches = [row for row in rows if start and row["id"].startswith(start)]
    if not matches:
        raise OverloopError(f"none of the {kind} has the id {start!r}; `overloop {kind}` lists them")
    if len(matches) > 1:
        raise OverloopError(f"{len(matches)} {kind} have an id that starts {start!r}; `overloop {kind}` lists them")
    return matches[0]


def find_incident(start: str) -> Json:
    """Return an incident, or a finding that `why` has named."""
    return row_with_id(start, list_cases("incidents") + list_cases("findings"), "incidents")


def show_spill(spill: Json, as_json: bool) -> None:
    """Print a spill: byte for byte into a pipe, and made harmless in a terminal."""
    import shutil

    with open(spill["path"], "rb") as file:
        if as_json:
            print_json({**spill, "text": file.read().decode("utf-8", "replace")})
        elif not sys.stdout.isatty():
            shutil.copyfileobj(file, sys.stdout.buffer)
        else:
            for line in io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="\n"):
                sys.stdout.write(printable(line.replace("\r\n", "\n"), keep="\n\t"))


def print_spills(rows: list[Json], as_json: bool) -> None:
    """List spills."""
    if as_json:
        print_json({"spills": rows})
    elif rows:
        cells = [[row["id"], clock(row["time"])[5:], row["chars"], f"{row['tool']} {row['summary']}"] for row in rows]
        print_table([["id", "time", "chars", "call"], *cells])
    else:
        say("No spills.")


def remove_spills(rows: list[Json], missing: list[str], args: Namespace) -> None:
    """Delete spills, and report that."""
    if not args.dry_run:
        delete_spills(row["id"] + ".txt" for row in rows)
        if left := [row["path"] for row in rows if os.path.exists(row["path"])]:
            raise OverloopError(f"could not delete {left[0]}; it is read-only or in use")
    if args.json:
        print_json({"deleted": [row["id"] for row in rows], "missing": missing})
        return
    verb = "Would delete" if args.dry_run else "Deleted"
    say(f"{verb} {counted(len(rows), 'spill')}, {sum(row['bytes'] for row in rows):,} bytes.")
    if missing:
        tell(f"Already gone: {', '.join(missing)}")


def spills(args: Namespace, config: Config) -> int:
    """List, show, delete or prune the saved outputs."""
    if bool(args.names) != (args.action in ("show", "delete")):
        raise OverloopError(f"`spills {args.action}` {'takes no id' if args.names else 'needs an id'}")
    rows = list_spills()
    if args.action == "list":
        print_spills(selected(rows, args), args.json)
    elif args.action == "show":
        for spill in [row_with_id(name, rows, "spills") for name in args.names]:
            show_spill(spill, args.json)
    elif args.action == "delete":
        ids = {row["id"]: row for row in rows}
        whole_ids = [name for name in args.names if len(name) == 16 and not name.strip("0123456789abcdef")]
        missing = [name for name in whole_ids if name not in ids]
        present = [ids.get(name) or row_with_id(name, rows, "spills") for name in args.names if name not in missing]
        remove_spills(present, missing, args)
    else:
        old = set(expired("spill", config.spill_max_days, config.spill_max_mb))
        remove_spills([row for row in selected(rows, args) if args.all or row["id"] + ".txt" in old], [], args)
    return 0


def outcome_of(row: Json) -> str:
    """Say in a few words how an incident ended."""
    outcome = {"warn": "warned", "ask": "asked", "deny": "blocked", "halt": "halted"}.get(row["action"], row["action"])
    return f"{outcome} ({counted(row['blocks'], 'block')})" if row["blocks"] > 1 else str(outcome)


def incidents(args: Namespace, config: Config) -> int:
    """List, show or export the captured loops and spent budgets."""
    if args.action != "list":
        if len(args.names) != 1:
            raise OverloopError(f"`incidents {args.action}` takes one id")
        return int(getattr(import_companion("replay.incidents"), f"{args.action}_incident")(args, config))
    if args.names:
        raise OverloopError("`incidents list` takes no id")
    rows = selected(list_cases("incidents"), args)
    if args.json:
        print_json({"incidents": rows})
        return 0
    for row in rows:
        agent = AGENTS.get(row["host"], row["host"])
        say(f"{row['id']}  {clock(row['time'])[5:]}  {agent}  {row['rule']}, {outcome_of(row)}")
        tell(f"  {row['title']}", "  ")
    if not rows:
        say("No incidents.")
    return 0


# ---- pause, resume and why


def pause(args: Namespace, config: Config) -> int:
    """Turn the guards off for a while."""
    end = start_pause(args.span, args.session or "")
    if args.json:
        print_json({"paused_until": end, "session": args.session or ""})
    else:
        where = f"in session {args.session}" if args.session else "in every session"
        say(f"overloop is paused {where} until {time_of_day(end)}. To end the pause:", f"  {own_command()} resume")
    return 0


def resume(args: Namespace, config: Config) -> int:
    """End a pause."""
    was_paused = end_pauses(args.session or "")
    if args.json:
        print_json({"resumed": was_paused})
    elif config.mode == "off":
        say("overloop is not paused, but its mode is off. To turn it on:", f"  {own_command()} config unset mode")
    else:
        say("overloop is guarding again." if was_paused else "overloop was not paused.")
    return 0


def why(args: Namespace, config: Config) -> int:
    """Explain the last finding."""
    case = last_finding(args.session or os.environ.get("CLAUDE_CODE_SESSION_ID", ""))
    if args.json:
        keys = ("id", "time", "session", "project", "host", "guard", "rule", "action", "title", "summary")
        print_json({"finding": {key: case.get(key) for key in keys} if case else None})
    else:
        say(*explanation(case, min(screen_width(), 80)))
    return 0


# ---- The command line

FLAG: Json = {"action": "store_true"}


def companion(module: str, name: str) -> Callable[[Namespace, Config], int]:
    """Return a command that lives in another of overloop's files."""
    return lambda args, config: int(getattr(import_companion(module), name)(args, config))


def percentage(text: str) -> float:
    """Read 1 or 1%."""
    return float(text.rstrip("% "))


def add_command(commands: Any, name: str, run: Any, text: str, has_json: bool = True) -> ArgumentParser:
    """Define one command."""
    parser: ArgumentParser = commands.add_parser(name, help=text, description=text)
    parser.set_defaults(run=run, name=name)
    if has_json:
        parser.add_argument("--json", **FLAG, help="print JSON")
    return parser


def add_filters(parser: ArgumentParser, since: str = "--since", default: str | None = None) -> None:
    """Give a report its filters."""
    add = parser.add_argument
    add(since, dest="since", metavar="WHEN", default=default, help="30m, 12h, 7d, today or a date")
    add("--project", action="append", nargs="?", const=".", metavar="DIR", help="only at or below DIR (default: here)")
    add("--session", metavar="ID", help="only this session")


def add_set_up_commands(commands: Any) -> None:
    """Define the commands that install and check overloop."""
    project: Json = {"nargs": "?", "const": ".", "metavar": "DIR", "help": "for this project only (default: here)"}
    agent: Json = {"choices": tuple(AGENTS), "help": "the agent to guard"}
    add = add_command(commands, "install", install, "register the hook with an agent", has_json=False).add_argument
    add("--project", **project)
    add("--agent", **agent, default=ClaudeCode.name)
    add("--dry-run", **FLAG, help="only show what would change")
    add = add_command(commands, "uninstall", uninstall, "take out what install added", has_json=False).add_argument
    add("--project", **project)
    add("--agent", **agent, default=ClaudeCode.name)
    add("--purge", **FLAG, help="also delete overloop's data")
    add = add_command(commands, "doctor", doctor, "check the set-up; exit 1 on a fault").add_argument
    add("--project", **project)
    add("--agent", **agent)


def add_control_commands(commands: Any) -> None:
    """Define the commands with which the person steers overloop."""
    add = add_command(commands, "why", why, "explain the last block, warning or trim").add_argument
    add("--session", metavar="ID", help="in this session (default: the latest)")
    add = add_command(commands, "pause", pause, "turn the guards off for a while").add_argument
    add("--for", dest="span", default=DEFAULT_PAUSE, metavar="TIME", help=f"such as 2h (default: {DEFAULT_PAUSE})")
    add("--session", metavar="ID", help="only this session")
    add = add_command(commands, "resume", resume, "end a pause").add_argument
    add("--session", metavar="ID", help="only this session's")
    add = add_command(
        commands, "config", companion("control.config", "configure"), "show or change settings"
    ).add_argument
    add("action", nargs="?", default="show", choices=("show", "set", "unset"))
    add("names", nargs="*", metavar="KEY [VALUE]")
    run = add_command(commands, "run", companion("control.run", "run"), "guard one job; exit 3 on a halt", False)
    run.add_argument("command", nargs="...", metavar="-- COMMAND", help="such as: -- claude -p 'Fix the build.'")


def add_report_commands(commands: Any) -> None:
    """Define the commands that show what overloop has done."""
    add_filters(parser := add_command(commands, "stats", stats, "count what was blocked, trimmed and saved"))
    parser.add_argument("--line", **FLAG, help="one line on the session or on today, for a status line")
    parser.add_argument("--prometheus", **FLAG, help="counters for the textfile collector")
    add_filters(parser := add_command(commands, "spills", spills, "list, show, delete or prune saved outputs"))
    parser.add_argument("action", nargs="?", default="list", choices=("list", "show", "delete", "prune"))
    parser.add_argument("names", nargs="*", metavar="ID", help="an id, or its start")
    parser.add_argument("--all", **FLAG, help="prune every spill, not only the expired ones")
    parser.add_argument("--dry-run", **FLAG, help="only show what would be deleted")
    add_filters(parser := add_command(commands, "incidents", incidents, "list, show or export loops and spent budgets"))
    parser.add_argument("action", nargs="?", default="list", choices=("list", "show", "export"))
    parser.add_argument("names", nargs="*", metavar="ID", help="an id, or its start")
    parser.add_argument("--expect", choices=("catch", "none"), default="catch", help="a real loop, or a wrong block")
    parser.add_argument("-o", "--output", metavar="FILE", help="export to this file, not to stdout")
    parser.add_argument("--force", **FLAG, help="overwrite the file")
    parser = add_command(commands, "alert", alert, "exit 1 and notify if too many recent runs looped")
    add_filters(parser, "--window", "30m")
    parser.add_argument("--threshold", type=percentage, default=1.0, metavar="PERCENT", help="default: 1")
    parser.add_argument("--min-runs", type=int, default=20, metavar="N", help="stay quiet below N runs (default: 20)")


def add_replay_commands(commands: Any) -> None:
    """Define the commands that work on transcripts and cases."""
    scan = companion("reports.scan", "scan")
    add_filters(parser := add_command(commands, "scan", scan, "show where the money went in past sessions"))
    parser.add_argument(
        "names", nargs="*", metavar="PATH", help="files, folders or session ids (default: your history)"
    )
    parser.add_argument("--html", metavar="FILE", help="also write a report page with charts")
    parser.add_argument("--top", type=int, default=5, metavar="N", help="sessions and outputs to list (default: 5)")
    parser = add_command(commands, "plot", companion("reports.plot", "plot"), "draw a session's progress")
    parser.add_argument("transcript", metavar="TRANSCRIPT", help="a file, or a session's id")
    parser.add_argument("-o", "--output", required=True, metavar="FILE.svg")
    parser = add_command(commands, "eval", companion("replay.cases", "evaluate"), "replay case files")
    parser.add_argument("names", nargs="+", metavar="PATH", help="case files or folders")


def build_parser() -> ArgumentParser:
    """Define the commands."""
    import argparse

    parser = argparse.ArgumentParser("overloop", description="Stops an agent from paying for work it already did.")
    parser.add_argument("--version", action="version", version=f"overloop {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    add_set_up_commands(commands)
    add_control_commands(commands)
    add_report_commands(commands)
    add_replay_commands(commands)
    download = companion("semantic", "download")
    add_command(commands, "download-model", download, "fetch the embedding model", has_json=False)
    add_command(commands, "hook", None, "answer one hook event on stdin", has_json=False)
    add_command(commands, "serve", companion("serve", "serve"), "answer events for the plugin", has_json=False)
    return parser


def parse_arguments(parser: ArgumentParser, argv: list[str]) -> Namespace:
    """Parse a command line."""
    args, rest = parser.parse_known_args(argv)
    if rest and ("names" not in args or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {printable(' '.join(rest))}")
    args.names = getattr(args, "names", []) + rest  # argparse leaves out ids and paths that follow a flag.
    if "command" in args:
        args.command = argv[2:] if argv[1:2] == ["--"] else argv[1:]
    return args


def run_command(args: Namespace) -> int:
    """Load the configuration, and run a parsed command."""
    home()  # With no home folder, nothing else would work either.
    config, problems = load_config()
    for problem in problems if args.name not in ("doctor", "config", "run") else ():  # These tell them themselves.
        warn(problem)
    if args.name in ("install", "uninstall", "doctor") and not os.path.isdir(args.project or "."):
        raise OverloopError(f"{args.project} is not a folder")
    code = int(args.run(args, config))
    sys.stdout.flush()
    return code


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit code: 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    if sys.version_info[:2] < OLDEST_PYTHON:
        versions = (*OLDEST_PYTHON, *sys.version_info[:3])
        print("overloop needs Python {}.{} or newer; this is Python {}.{}.{}".format(*versions), file=sys.stderr)
        return 1  # Not 2, with which a hook would block every call.
    if argv[:1] == ["hook"] and argv[1:] not in (["-h"], ["--help"]):
        hook()  # Before argparse, whose usage errors exit 2.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = build_parser()
    args = parse_arguments(parser, argv)
    if "run" not in args:
        parser.print_help()
        return 0
    try:
        return run_command(args)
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
