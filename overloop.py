#!/usr/bin/env python3
"""overloop: a Claude Code hook that stops an agent from paying for work it already did.

    event -> step (fingerprints) -> guards (verdicts) -> store, record, answer

    guard   rule        evidence                                              response
    ------  ----------  ----------------------------------------------------  -------------------
    loop    repeat      third attempt, same result, no progress between       block
            cycle       a third lap of the same calls with the same results   block
            same-error  one failure over differing attempts                   warn
                        the eighth identical rejection of an edit             halt
            similar     calls near-equal in both action and result            warn
            thrash      the same reads after each of three compactions        tell the person
    dedup   read        these lines were delivered and the file is unchanged  block once
            fetch       the same WebFetch within the client's cache time      block once
            result      a command ran and gave the output the agent has       replace by a note
    trim    size        output over the limit, saved whole first              replace by a preview
    budget  calls       the run has spent 80%, then all, of its allowance     warn, then halt
            tokens

Three ignored blocks end the turn. Waiting and bare acknowledgements get patience. Any fault lets the call through.

Each section uses only those above it. All that can run during a session ends with "The hook"; what follows runs only
when you type a command. To see what the hook may write or start, read "The world", "Storage" and "Notification".

Start-up is most of what a hook costs, so modules that an ordinary call does not need (`re` and `json` among them) are
imported where they are used.
"""

from __future__ import annotations

import codecs
import io
import marshal
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from typing import Any, BinaryIO

    Json = dict[str, Any]
    Config = Json
    Step = Json
    Verdict = Json
    Check = tuple[str, str, str, str]  # name, "ok" | "note" | "fault", what was found, how to mend it

__version__ = "0.1.0"

# The version of every stored format and of every JSON document that a command prints.
FORMAT = 1

# Far above real use: the client's largest events are a few megabytes and a dozen levels deep.
MAX_BYTES, MAX_DEPTH = 32 << 20, 200

MINUTE, HOUR, DAY = 60, 3600, 86400
CHARS_PER_TOKEN = 4


class OverloopError(Exception):
    """Bad input or a bad set-up. The message names the cause."""


# ---- JSON and text

# `json` and `hashlib` cost more to import than the rest of a hook takes to run. These are the C parts behind them.
try:
    from _blake2 import blake2b
    from _json import encode_basestring, make_encoder, make_scanner
except ImportError:
    from hashlib import blake2b  # `loads` and `dumps` then meet a NameError, and turn to `json`.


class JsonDefaults:
    """The options that the C scanner reads from a JSONDecoder."""

    strict, object_hook, object_pairs_hook = True, None, None
    parse_float, parse_int, parse_constant = float, int, float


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
    try:
        level = [value := loads(text)]
        for _ in range(MAX_DEPTH + 1):
            nested = [item for item in level if isinstance(item, (dict, list))]
            if not nested:
                return value
            level = [child for item in nested for child in (item.values() if isinstance(item, dict) else item)]
    except RecursionError:
        pass
    raise OverloopError(f"nested deeper than the limit of {MAX_DEPTH} levels")


def encode(text: str) -> bytes:
    """Return UTF-8. A lone surrogate becomes its backslash escape, which JSON reads back."""
    return text.encode("utf-8", "backslashreplace")


def digest(data: str | bytes) -> str:
    """Return a 64-bit fingerprint. It is also the only way that an outside id becomes a file name."""
    return blake2b(data.encode("utf-8", "surrogatepass") if isinstance(data, str) else data, digest_size=8).hexdigest()


def field(record: Any, key: str, kind: type = str) -> Any:
    """Return record[key] if it is of that type, and the type's empty value for anything else."""
    value = record.get(key) if isinstance(record, dict) else None
    return value if isinstance(value, kind) else kind()


def printable(text: str, keep: str = "") -> str:
    """Escape whatever could steer a terminal."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def one_line(text: str, width: int) -> str:
    """Return the text as one printable line of at most `width` characters."""
    line = printable(" ".join(text[: width * 4].split()))
    return line if len(line) <= width else line[: width - 1] + "…"


def counted(number: int, noun: str) -> str:
    """Return "1 call" or "2,000 calls"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def newest(mapping: Json, key: str, value: Any, limit: int) -> None:
    """Store an entry in a mapping that keeps only its `limit` most recent ones."""
    mapping.pop(key, None)
    mapping[key] = value
    while len(mapping) > limit:
        del mapping[next(iter(mapping))]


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
    "spill_max_days": (7.0, (0, 10**6)),
    "spill_max_mb": (500.0, (0, 10**9)),
}
SHORT_VARIABLES = {"OVERLOOP_DEDUP": "dedup_enabled", "OVERLOOP_TRUNCATE": "truncate_enabled"}
YES, NO = ("1", "true", "yes", "on"), ("0", "false", "no", "off", "none")


def parse_option(key: str, value: Any) -> Any:
    """Return an option's value from JSON or from text, or raise ValueError with what it must be."""
    default, allowed = OPTIONS[key]
    word = str(value).strip().lower()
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
    return config, problems


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return the choice that shares the most letter pairs with a misspelt word."""

    def pairs(text: str) -> set[tuple[str, str]]:
        return set(zip("^" + text[:60].lower(), text[:60].lower() + "$"))

    return max(choices, key=lambda choice: len(pairs(word) & pairs(choice)) / len(pairs(word) | pairs(choice)))


def listed(tool: str, patterns: list[str]) -> bool:
    """Tell whether a tool is in a list of names and globs."""
    if any(sign in pattern.rstrip("*") for pattern in patterns for sign in "*?["):
        from fnmatch import fnmatchcase

        return any(fnmatchcase(tool, pattern) for pattern in patterns)
    return any(tool.startswith(p.rstrip("*")) if p.endswith("*") else tool == p for p in patterns)


# ---- Calls: what a step does

EDIT_TOOLS = {"Edit", "MultiEdit", "Write", "NotebookEdit"}
READ_TOOLS = {"Read", "Grep", "Glob", "LS", "LSP", "WebFetch", "WebSearch", "ToolSearch", "TodoWrite"}
POLL_TOOLS = {"TaskOutput", "BashOutput", "TaskList", "TaskGet", "ListAgents", "CronList", "Monitor", "ScheduleWakeup"}
ANSWER_TOOLS = {"AskUserQuestion", "ExitPlanMode"}
DESCRIBED_TOOLS = {"Bash", "PowerShell", "Agent", "Task", "Monitor"}  # Their `description` is only a caption.
WAIT_WORDS = {"sleep", "wait", "watch", "poll", "start-sleep"}

# Taking an action for a read would hide progress and could cause a wrong block, so anything not here is an action.
NO_OPS = {"true", "false", ":", "echo", "printf", "sleep", "wait"}
VIEWERS = {"cat", "head", "tail", "nl", "sed", "diff", "jq", "git diff", "git show", "git blame"}
READERS = NO_OPS | VIEWERS | {
    "cd", "pwd", "ls", "find", "grep", "egrep", "rg", "wc", "sort", "cut", "tr", "stat", "file", "which",
    "du", "df", "ps", "date", "test", "[", "git status", "git log", "git grep", "git ls-files", "git rev-parse",
}
WRITING_FLAGS = {"find": ("-delete", "-exec", "-ok", "-fprint", "-fls"), "git": ("--output",), "rg": ("--pre",)}
SHELL_CHARS = 4000  # A longer command is a script, and is not looked into.
PUNCTUATION = str.maketrans(dict.fromkeys("!\"#$%&'()*+,./:;<=>?@[\\]^_`{|}~", " "))
INPUT_CHARS = 400
SEAL = "[…"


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


def shell_kind(command: str) -> str:
    """Classify a shell command as "noop", "read" or "act"."""
    if len(command) > SHELL_CHARS or any(sign in command for sign in ("$(", "`", "<<")):
        return "act"
    commands = split_shell(command)
    names = {program(words) for words in commands}
    if names == {"cd"} or not all(map(only_reads, commands)):
        return "act"
    return "noop" if names <= NO_OPS and "$" not in command and "*" not in command else "read"


def kind_of(tool: str, tool_input: Json) -> str:
    """Classify a call as "edit", "act", "read" or "noop". Edits and actions can be progress."""
    if tool == "Bash":
        return shell_kind(field(tool_input, "command"))
    return "edit" if tool in EDIT_TOOLS else "read" if tool in READ_TOOLS | POLL_TOOLS else "act"


def words_of(text: str) -> list[str]:
    """Split text into lower-case words."""
    return text.lower().translate(PUNCTUATION).split()


def is_waiting(tool: str, tool_input: Json) -> bool:
    """Tell whether a call sleeps, polls or looks at a background task's output."""
    target = (field(tool_input, "command") or field(tool_input, "file_path"))[:SHELL_CHARS].replace("\\", "/")
    if tool in POLL_TOOLS or ("/tasks/" in target and ".output" in target):
        return True
    if tool.startswith("mcp__"):
        words = words_of(f"{tool.rpartition('__')[2].replace('-', ' ')} {field(tool_input, 'action')}")
        return not (WAIT_WORDS | {"status"}).isdisjoint(words)
    return "command" in tool_input and any(word.lstrip("-") in WAIT_WORDS for word in words_of(target))


def seal(fingerprint: str) -> str:
    """Mark a cut, so that shortened texts are equal only where the whole ones were. Letters survive masking."""
    return f"{SEAL}{fingerprint.translate(str.maketrans('0123456789', 'ghijkmnpqr'))}…]"


def shorten(value: Any) -> Any:
    """Return a bounded copy of a value from a call's input, to quote and to keep. Fingerprints use the original."""
    text = value if isinstance(value, str) else dumps(value, sort=True)
    return value if len(text) <= INPUT_CHARS else f"{text[: INPUT_CHARS - 120]} {seal(digest(text))} {text[-80:]}"


def new_step(call: Json, cwd: str, now: float) -> Step:
    """Turn a call into a step. Its `status` stays empty until the result is known."""
    tool, tool_input = field(call, "tool_name")[:200], dict(field(call, "tool_input", dict))
    if tool in DESCRIBED_TOOLS:
        tool_input.pop("description", None)
    path = field(tool_input, "file_path") or field(tool_input, "notebook_path")
    if path and "file_path" in tool_input:
        path = tool_input["file_path"] = os.path.normpath(os.path.join(cwd, path))
    kept = {key[:40]: shorten(value) for key, value in list(tool_input.items())[:12]}
    return {
        "id": digest(field(call, "tool_use_id") or str(now)),
        "call": digest(dumps([tool, cwd, tool_input], sort=True)),
        "tool": tool,
        "input": kept if len(kept) == len(tool_input) else {"input": shorten(tool_input)},
        "cwd": shorten(cwd),
        "path": shorten(path),
        "kind": kind_of(tool, tool_input),
        "waits": is_waiting(tool, tool_input),
        "time": round(now, 2),
        "status": "",
    }


def caption(tool_input: Json) -> str:
    """Return the part of an input by which a person would know the call."""
    for key in ("command", "pattern", "file_path", "url", "query"):
        if field(tool_input, key):
            return one_line(tool_input[key], 120)
    return one_line(dumps(tool_input), 120)


def describe(step: Step) -> str:
    """Name a call for a message."""
    return f"{one_line(step['tool'], 60)} `{caption(step['input'])}`"


# ---- Results: what a step got

# Most telling first. Lines with these, in any case, are the ones that a preview keeps and a message quotes.
ERROR_MARKS = ("error:", "fatal", "panic", "exception", "failed", "error", "fail", "not found", "no such", "denied")
EXCERPT_CHARS = 800
REJECTION = "<tool_use_error>"  # How the client begins the result of a call that it found invalid.

# How the client begins the result of a call that never ran. Tried only on a call that reported no result of its own.
BY_THE_PERSON = ("The user doesn't want to", "[Request interrupted by user")
REFUSALS = (*BY_THE_PERSON, "overloop:", "PreToolUse:", "Claude requested permissions", "Permission to use",
            "Permission for this", REJECTION + "Sibling tool call", REJECTION + "Cancelled")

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
    """Mask a failure. The client shows about 10,000 characters of one; past twice that, the middle stays as it is."""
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


def is_rejected(step: Step) -> bool:
    """Tell whether a call was turned down as it stood, and so did nothing. An edit is all or nothing."""
    return bool(step["status"] == "rejected" or (step["status"] == "failed" and step["kind"] == "edit"))


def key_line(step: Step) -> str:
    """Return the line of a result that says the most."""
    text = step["text"].replace(REJECTION, "").replace("</tool_use_error>", "").strip()
    lines = text.splitlines()[:1] if is_rejected(step) else error_lines(text) or text.splitlines()
    return one_line(lines[-1], 160) if lines else ""


def text_of(response: Any) -> str:
    """Return what a model sees of a string or a list of blocks, with a fingerprint for each image or the like."""
    if not isinstance(response, list):
        return response if isinstance(response, str) else dumps(response, sort=True)
    return "\n".join(
        field(block, "text") if field(block, "type") == "text" else seal(digest(dumps(block, sort=True)))
        for block in response
    )


def outcome(text: str, failed: bool = False) -> Json:
    """Return what a step keeps of its result: a fingerprint, and an excerpt that is enough to replay it."""
    compared = mask(text) if failed else text
    result, excerpt = digest(compared), text
    if len(text) > EXCERPT_CHARS:
        excerpt = "\n".join([compared[:160], seal(result), *error_lines(compared), "…", compared[-300:]])
    return {"status": "failed" if failed else "ok", "result": result, "size": len(text), "text": excerpt}


def batch_outcome(tool: str, text: str) -> Json:
    """Return the outcome of a call that only PostToolBatch reports. That event has no error flag."""
    unapproved = tool == "Bash" and " approval" in text and not text.startswith("Exit code ")  # Worded in many ways.
    if unapproved or text.startswith(REFUSALS):
        return {**outcome(text), "status": "refused"}
    if text.startswith(REJECTION):
        return {**outcome(text, failed=True), "status": "rejected"}
    return outcome(text, failed=text.startswith("Exit code "))


# ---- Verdicts

LEADS = {"deny": "blocked. ", "halt": "the turn was ended. "}


def entry(guard: str, rule: str, **more: Any) -> Verdict:
    """Build a verdict that decides nothing: it only passes on a message or corrects the counts."""
    return {"guard": guard, "rule": rule, "action": "", "message": "", **more}


def worded(found: Verdict, action: str) -> Verdict:
    """Return a verdict with an action and the message that goes with it. A replacement is its own message."""
    advice = "" if (found["guard"], action) == ("dedup", "warn") else found["advice"]
    message = f"overloop: {LEADS.get(action, '')}{found['summary']} {advice}".rstrip()
    return {**found, "action": action, "message": found["message"] if action == "replace" else message}


def verdict(guard: str, rule: str, action: str, summary: str, advice: str = "", **more: Any) -> Verdict:
    """Build a guard's finding. `avoided` is what the client would have shown but for it."""
    return worded(entry(guard, rule, summary=summary, advice=advice, **more), action)


# ---- Histories: what steps prove

# An agent's history is a list of steps, each a dict. Beside what `new_step` and `outcome` put there:
#
#   status          "" while it runs; "ok", "failed", "rejected" (by the client, as invalid) or "refused" (never ran)
#   number, turn    its place among the agent's calls, and among its messages
#   stamp, news     for a Read: the file's state, and whether that has changed unseen
#   streak, since   how many unchanged attempts came before it, and when they began
#   error, fresh    a fingerprint of its failure; whether its result is new for this call
#   blocked         the guard that stopped it; with `invites`, its message said to ask again
#   said            the verdicts given for each of its events
#
# Among the steps stand marks, which have no call: a "prompt", an "answer", a "notification", a "compact", or a
# "change" by another agent.
HISTORY_STEPS = 40

ACKNOWLEDGEMENT_CHARS = 200
# Tools that drive a browser or a desktop wrap their "ok" in the page's title, its address and the like.
GESTURES, GESTURE_CHARS = {"click", "press", "type", "scroll", "swipe", "tap", "computer"}, EXCERPT_CHARS


def calls_since(steps: list[Step], ends: Callable[[Step], Any]) -> list[Step]:
    """Return the calls after the last step for which `ends` holds, without refusals: those are not evidence."""
    calls = []
    for step in reversed(steps):
        if step["status"] == "refused" and step.get("blocked"):
            continue
        if ends(step):
            break
        if step["call"] and step["status"] != "refused":
            calls.append(step)
    return calls[::-1]


def messages(steps: list[Step]) -> int:
    """Count the model messages that made these calls. Within one, the model could not learn from a result."""
    return len({step["turn"] for step in steps})


def is_change(step: Step) -> bool:
    """Tell whether a step may have changed something, or found a file changed. It counts from its start."""
    return bool(not step["call"] or step.get("news") or (step["kind"] in ("act", "edit") and not is_rejected(step)))


def is_acknowledgement(step: Step) -> bool:
    """Tell whether an action succeeded while saying next to nothing about its effect."""
    if step["status"] != "ok" or step["kind"] not in ("act", "edit"):
        return False
    limit = ACKNOWLEDGEMENT_CHARS if GESTURES.isdisjoint(words_of(step["tool"])) else GESTURE_CHARS
    return bool(step["size"] <= limit and SEAL not in step["text"])  # A seal in a short result stands for an image.


def is_silent(step: Step) -> bool:
    """Tell whether a command failed with nothing to show but its exit code, as a search with no match may."""
    return bool(step["text"].startswith("Exit code ") and "\n" not in step["text"].strip())


def is_progress(earlier: Step, step: Step) -> bool:
    """Tell whether an earlier step may have changed what this call gives."""
    if step["kind"] == "noop" and earlier["kind"] == "change":
        return False  # Others' work cannot change what `true` does, and is what it usually waits for.
    if earlier["call"] == step["call"]:
        return False
    return is_change(earlier) or (step["waits"] and earlier.get("fresh", False))


# ---- The loop guard: exact evidence, which blocks

LONGEST_CYCLE = 8
VARIANTS = 4  # Model messages that must have got one result before a cycle of no fixed order counts.
PATIENT_WARN, PATIENT_BLOCK = 10, 20  # Unchanged results that waiting, or a bare acknowledgement, is allowed.
PAUSE = 20  # Seconds from one call to the next that show the agent, or the command, to be waiting.
IGNORED_BLOCKS = 3
EDITORS = {"sed", "perl", "patch", "cp", "git apply"}

ADVICE = {
    "failed": "Change the code, the input or the approach first; after a change this call runs again. "
    "If you are waiting for something, put a `sleep` before it. If you are stuck, tell the user.",
    "ok": "Use the result that you have, or make a different call. If you are waiting, put a `sleep` before it.",
    "noop": "This call does nothing. If you are waiting for background work, end your turn: you will be notified.",
    "waits": "If nothing is going to change, try something else, or end your turn and tell the user.",
    "cycle": "Another lap will end the same way. Try a change that you have not tried yet, or tell the user.",
    "error": "These attempts are not reaching its cause. Find out why it happens, or tell the user what is missing.",
    "rejected": "Read the error and the file again, and send a different, complete call.",
}


def repeated(config: Config, steps: list[Step], step: Step) -> tuple[list[Step], list[Step]]:
    """Return this call's earlier attempts with one result and no progress since, and all calls from the first on."""
    calls = calls_since(steps, lambda earlier: is_progress(earlier, step))
    attempts: list[Step] = []
    start, results = len(calls), set()
    for index in reversed(range(len(calls))):
        earlier = calls[index]
        if earlier["call"] == step["call"]:
            if earlier["status"] == "rejected":
                break  # The client has let this attempt get further, so what it objected to is mended.
            if earlier["status"]:
                results.add(earlier["result"])
            elif step["tool"] != "Bash" and step["kind"] != "read":
                break  # Three equal Agent or MCP calls in one message may each give something else.
            watched = is_acknowledgement(earlier) and any(call.get("fresh") for call in calls[index + 1 : start])
            if len(results) > 1 or watched or earlier.get("stamp") != step.get("stamp"):
                break
            if start - index > config["loop_window"]:
                break
            attempts.insert(0, earlier)
            start = index
    return attempts, calls[start:]


def breaks_cycle(step: Step) -> bool:
    """Tell whether a step is a mark, or a call that someone else refused."""
    return bool(not step["call"] or step["status"] == "refused")


def cycled(config: Config, steps: list[Step], step: Step) -> tuple[list[Step], list[Step]]:
    """Return this call's attempts in the equal laps that it would continue, and those laps."""
    calls = calls_since(steps, breaks_cycle)
    laps = max(2, config["loop_threshold"] - 1)
    for period in range(2, min(LONGEST_CYCLE, len(calls) // laps) + 1):
        span = calls[-period * laps :]
        trail = [(earlier["call"], earlier.get("result")) for earlier in span]
        if (
            span[0]["call"] == step["call"]
            and span[0]["status"] != "rejected"
            and span[-period].get("stamp") == step.get("stamp")
            and trail[period:] == trail[:-period]
            and all(earlier["status"] for earlier in span)
            and len(set(trail)) > 1
        ):
            return span[::period], span
    return [], []


def circled(config: Config, steps: list[Step], step: Step) -> tuple[list[Step], list[Step]]:
    """Return this call's attempts in a cycle of no fixed order: among variants that all gave one telling result."""
    calls = calls_since(steps, breaks_cycle)[-config["loop_window"] :]
    last = next((earlier for earlier in reversed(calls) if earlier["call"] == step["call"]), step)
    if step["kind"] != "act" or not last["status"] or is_acknowledgement(last) or is_silent(last):
        return [], []

    def is_variant(earlier: Step) -> bool:
        return bool(earlier["tool"] == step["tool"] and earlier.get("result") == last["result"])

    span = calls_since(calls, lambda earlier: is_change(earlier) and not is_variant(earlier))
    attempts = [earlier for earlier in span if earlier["call"] == step["call"]]
    enough = len(attempts) >= max(2, config["loop_threshold"] - 1)
    return (attempts, span) if enough and messages(list(filter(is_variant, span))) >= VARIANTS else ([], [])


def waited(span: list[Step]) -> bool:
    """Tell whether the last of these calls waits itself, or is spaced out by sleeps or in time."""
    slept = any(step["waits"] and (step is span[-1] or step["tool"] not in READ_TOOLS | POLL_TOOLS) for step in span)
    return slept or any(b["time"] - a["time"] >= PAUSE for a, b in zip(span, span[1:]))


def loop_evidence(config: Config, steps: list[Step], step: Step) -> Json:
    """Find what a call repeats. `streak` and `since` go on from step to step, to outlast the bounded history."""
    rule, (attempts, span) = "repeat", repeated(config, steps, step)
    for find in (cycled, circled):
        if len(attempts) < config["loop_threshold"] - 1 and (cycle := find(config, steps, step))[0]:
            rule, (attempts, span) = "cycle", cycle
    streak, since = len(attempts), (attempts or [step])[0]["time"]
    if streak > 1:
        streak, since = max(streak, attempts[-1].get("streak", 0) + 1), attempts[-1].get("since") or since
    return {"rule": rule, "attempts": attempts, "span": span, "streak": streak, "since": since}


def proves_nothing(lap: list[Step]) -> bool:
    """Tell whether calls rest on an acknowledgement. Shell edits that undo each other count as the edits they are."""
    quiet = {step["call"]: split_shell(field(step["input"], "command")) for step in lap if is_acknowledgement(step)}
    edits = [any(words[0] == ">" or program(words) in EDITORS for words in commands) for commands in quiet.values()]
    return bool(quiet) and not (len(edits) > 1 and all(edits) and any(step["status"] == "failed" for step in lap))


def loop_action(config: Config, step: Step, evidence: Json) -> str:
    """Return "deny", "warn" or nothing for a call with that evidence against it."""
    attempts, span, needed = evidence["attempts"], evidence["span"], config["loop_threshold"] - 1
    if evidence["streak"] < needed:
        return ""
    waiting = waited([*span, step])
    lap = attempts if evidence["rule"] == "repeat" else [earlier for earlier in span if earlier["kind"] != "edit"]
    if not waiting and not proves_nothing(lap):
        recent = [earlier for earlier in span[-max(config["loop_window"], needed) :] if earlier["call"] == step["call"]]
        return "deny" if evidence["rule"] == "cycle" or len(recent) >= needed else ""
    may_yet_end = waiting and attempts[-1]["status"] != "failed" and step["time"] - evidence["since"] < HOUR
    if evidence["streak"] >= PATIENT_BLOCK and not may_yet_end:
        return "deny"
    return "warn" if evidence["streak"] >= PATIENT_WARN else ""


def guard_loop(config: Config, step: Step, evidence: Json) -> Verdict | None:
    """The `repeat` and `cycle` rules, before a call runs."""
    if not (action := loop_action(config, step, evidence)):
        return None
    rule, last, span, count = evidence["rule"], evidence["attempts"][-1], evidence["span"], evidence["streak"]
    failed, times = last["status"] == "failed", "once" if count == 1 else f"{count} times"
    if rule == "cycle":
        summary = (f"{describe(step)} starts another lap: the same {len({earlier['call'] for earlier in span})} calls "
                   f"have gone round {times} with unchanged results.")
        last = next((earlier for earlier in reversed(span) if earlier["status"] == "failed"), last)
    else:
        result = "failed the same way" if failed else "given the same result" if last["status"] else "been called"
        summary = f"{describe(step)} has already {result} {times}, with nothing changed in between."
    if last["status"] == "failed":
        summary += f' The error: "{key_line(last)}"'
    situations = {"noop": step["kind"] == "noop", "waits": waited([*span, step]), "cycle": rule == "cycle",
                  "failed": failed, "ok": True}
    advice = ADVICE[next(name for name, holds in situations.items() if holds)]
    avoided = evidence["attempts"][-1].get("shown", 0)
    return verdict("loop", rule, action, summary, advice, first=span[0]["number"], avoided=avoided)


def ignored_blocks(steps: list[Step], step: Step) -> int:
    """Count the model messages in which this call was blocked since the agent last did something new."""
    blocked = []
    for earlier in reversed(steps):
        if earlier["status"] == "refused":
            if earlier["call"] == step["call"] and earlier.get("blocked") == "loop":
                blocked.append(earlier)
        elif is_progress(earlier, step) and earlier.get("fresh", True):
            break
    return messages([*blocked, step]) - 1


# ---- The loop guard: looser evidence, which warns

SAME_ERRORS, SAME_ERROR_WINDOW = 4, 24  # Model messages that met one failure, among this many calls.
REJECTIONS_WARN, REJECTIONS_HALT = 3, 8  # Identical ones: exact evidence, which no hook gets the chance to block.
VARIED_REJECTIONS = 5
SHORT_RUN = 6  # The first few calls of a run explore, and often look alike.
THRASH_COMPACTIONS = 3


def error_of(step: Step) -> str:
    """Return a fingerprint of a step's failure that holds over differing attempts, or nothing if it did not fail."""
    if is_rejected(step):
        return digest(f"{step['tool']} {step['path'] or step['text']}")
    # A pipe into `tail` hides the exit code, but not a traceback.
    crashed = step["kind"] == "act" and "Traceback (most recent call last)" in step["text"]
    if step["status"] != "failed" and not crashed:
        return ""
    if is_silent(step):
        return str(step["call"])
    # The last lines tell where it failed, and one error in ever new places is progress. Edits shift line numbers.
    ending = step["text"].strip().rpartition("\n…\n")[2].splitlines()[-4:]
    words = mask("\n".join([*error_lines(step["text"]), *ending])).split()
    return digest(" ".join(word if word.rstrip("%,").isdigit() and before != "line" else word.translate(NO_DIGITS)
                           for before, word in zip(["", *words], words)))


def guard_rejections(steps: list[Step]) -> Verdict | None:
    """The `same-error` rule for calls that the client rejects before any hook could block them."""
    step = steps[-1]
    calls = calls_since(steps, lambda earlier: is_change(earlier) and earlier["kind"] != "prompt")
    rejected = [earlier for earlier in calls if earlier.get("error") == step["error"]]
    identical = [earlier for earlier in rejected if earlier["result"] == step["result"]]
    if messages(identical) < REJECTIONS_WARN and messages(rejected) < VARIED_REJECTIONS:
        return None
    unprompted = [earlier for earlier in calls_since(steps, is_change) if earlier in identical]
    action = "halt" if messages(unprompted) >= REJECTIONS_HALT else "warn"
    summary = f'{describe(step)} has been rejected {len(rejected)} times: "{key_line(step)}"'
    return verdict("loop", "same-error", action, summary, ADVICE["rejected"], first=rejected[0]["number"])


def guard_same_error(steps: list[Step]) -> Verdict | None:
    """The `same-error` rule: the last step's failure keeps coming back, and no attempt gets past it."""
    step = steps[-1]
    if not step.get("error"):
        return None
    if is_rejected(step):
        return guard_rejections(steps)
    calls = calls_since(steps, lambda earlier: earlier["kind"] == "answer")[-SAME_ERROR_WINDOW:]
    failing = {earlier["call"] for earlier in calls if earlier.get("error") == step["error"]}
    calls = calls_since(calls, lambda earlier: earlier["call"] in failing and not earlier.get("error"))
    same = [earlier for earlier in calls if earlier.get("error") == step["error"]]
    retried = len(failing) > 1 or any(is_progress(earlier, step) for earlier in calls[calls.index(same[0]) :])
    if messages(same) < (SAME_ERRORS if retried and not step["waits"] else PATIENT_WARN):  # Else it may be polling.
        return None
    summary = f'The same failure has come back {len(same)} times, last from {describe(step)}: "{key_line(step)}"'
    return verdict("loop", "same-error", "warn", summary, ADVICE["error"], first=same[0]["number"])


def word_vector(text: str) -> int:
    """Hash a text's words into a vector of 4,093 bits."""
    vector = 0
    for word in words_of(text):
        vector |= 1 << int.from_bytes(encode(word), "little") % 4093
    return vector


def hashed_likeness(first: str, second: str) -> float:
    """Return the cosine of two texts' hashed word vectors."""
    a, b = word_vector(first), word_vector(second)
    shared, in_a, in_b = (bin(vector).count("1") for vector in (a & b, a, b))
    return float(shared / (in_a * in_b) ** 0.5 if a and b else a == b)


def action_text(step: Step) -> str:
    """Return a call as text to compare. How long it sleeps makes no difference to what it does."""
    words = " ".join(value if isinstance(value, str) else dumps(value) for value in step["input"].values()).split()
    return " ".join(word for before, word in zip(["", *words], words) if before != "sleep")


def similar_span(config: Config, steps: list[Step]) -> list[Step]:
    """Return the recent calls of the last step's tool, if there are enough of them and no new work lies between."""
    last, count = steps[-1], config["similarity_steps"]
    if last["waits"] or is_acknowledgement(last):
        count = max(count, PATIENT_WARN)

    def is_work(step: Step) -> bool:
        worked = is_change(step) and step["tool"] != last["tool"] and step["tool"] in (*EDIT_TOOLS, "Bash")
        return worked or not step["status"]

    calls = calls_since(steps, lambda step: step["kind"] in ("prompt", "answer", "compact"))
    recent = calls_since(calls, is_work)[-max(config["loop_window"], count + 1) :]
    span = [step for step in recent if step["tool"] == last["tool"]]
    if len({step["call"] for step in span[-count:]}) == 1:
        # Equal calls are for `repeat`, or are checks of the work between. Only a file read to no purpose is left.
        between = recent[recent.index(span[-count:][0]) :]
        if last["tool"] != "Read" or not any(is_progress(step, last) for step in between):
            return []
        count += 1
    return span[-count:] if len(calls) >= SHORT_RUN and messages(span[-count:]) == count else []


def guard_similar(config: Config, steps: list[Step], likeness: Callable[[str, str], float]) -> Verdict | None:
    """The `similar` rule: calls of one tool are each near-equal to the one before, in action and in result."""
    last = steps[-1]
    if config["similarity"] == "off" or last.get("invited") or (last["kind"], last["status"]) == ("edit", "ok"):
        return None
    span = similar_span(config, steps)
    # Changing output is never a loop, so successes must have given the very same result.
    if len({(step["status"], step["path"], step["status"] == "ok" and step["result"]) for step in span}) != 1:
        return None
    for text in (action_text, lambda step: step["text"]):
        if any(likeness(text(a), text(b)) < config["similarity_threshold"] for a, b in zip(span, span[1:])):
            return None
    summary = f"{len(span)} recent calls were nearly the same, and so were their results. The last: {describe(last)}."
    advice = ADVICE["noop" if last["kind"] == "noop" else "waits"]
    return verdict("loop", "similar", "warn", summary, advice, first=span[0]["number"])


def guard_thrash(before: Json, now: Json, path: str) -> Verdict | None:
    """The `thrash` rule. Each mapping gives, for the files read in one context, how many contexts in a row read it."""
    again = [name for name, contexts in now.items() if contexts == THRASH_COMPACTIONS + 1]
    if path not in again or len(again) != min(3, (len(before) + 1) // 2):  # One plan file, read each time, is fine.
        return None
    summary = (f"The agent has read the same files after each of {THRASH_COMPACTIONS} compactions and edited nothing: "
               f"{one_line(', '.join(map(os.path.basename, again)), 120)}.")
    return verdict("loop", "thrash", "warn", summary, "The task may not fit its context; try splitting it.",
                   files=list(before), person=True)


# ---- The redundant-read guard

CLOSER_LOOK_CHARS = 3000  # Looking again at a small part of a file is ordinary work, and a retry costs a model turn.
FETCH_CACHE = 15 * MINUTE
REMEMBERED = 100  # Files, and outputs, for each agent.
SAME_OUTPUT = ("overloop: this call ran, and its output is identical to the one you got from it earlier, "
               "so it is not shown again. If you no longer have it, repeat the call for the full text.")
ASK_AGAIN = "If you no longer have it, repeat this call and it will go through."


def dedupes(config: Config, step: Step) -> bool:
    """Tell whether the redundant-read guard covers a call."""
    return bool(config["dedup_enabled"]) and listed(step["tool"], config["dedup_tools"])


def wanted_lines(tool_input: Json, total: int) -> list[int]:
    """Return the first and last line that a Read asks for, or nothing if it asks in a way that is not known here."""
    offset, limit = tool_input.get("offset", 1), tool_input.get("limit", total)
    if tool_input.keys() - {"file_path", "offset", "limit"} or type(offset) is not int or type(limit) is not int:
        return []
    first, last = max(offset, 1), min(max(offset, 1) + limit - 1, total)
    return [first, last] if offset >= 0 and first <= last else []


def delivered_count(text: str) -> int:
    """Count the numbered lines that a Read's result showed to the model."""
    lines = text.partition("\n<system-reminder>")[0].split("\n")
    while lines and not lines[-1][:12].replace("→", "\t").partition("\t")[0].strip().isdigit():
        lines.pop()
    return len(lines) if text.lstrip()[:1].isdigit() else 0


def guard_read(step: Step, view: Json, known: Json) -> Verdict | None:
    """Block a Read of lines that this agent was given, from a file that is the same right now."""
    if not view["lines"] or known.get("stamp") != view["stamp"] or step["waits"]:
        return None
    first, last = view["lines"]
    reached = first
    for start, end in sorted(known["ranges"]):
        if start <= reached:
            reached = max(reached, end + 1)
    if reached <= last or (view["lines"] not in known["ranges"] and view["chars"] < CLOSER_LOOK_CHARS):
        return None
    summary = f"You already have lines {first}-{last} of {caption(step['input'])}, and the file has not changed."
    found = verdict("dedup", "read", "deny", summary, ASK_AGAIN, avoided=view["chars"])
    return found if len(found["message"]) < view["chars"] else None


def guard_fetch(step: Step, known: Json) -> Verdict | None:
    """Block a WebFetch that the client would answer from its own cache."""
    if not known or step["time"] - known["time"] >= FETCH_CACHE:
        return None
    summary = f"You fetched {caption(step['input'])} with this prompt in the last 15 minutes, and the page is cached."
    found = verdict("dedup", "fetch", "deny", summary, ASK_AGAIN, avoided=known["shown"])
    return found if len(found["message"]) < known["shown"] else None


def guard_same_output(step: Step, known: Json, shown: int) -> Verdict | None:
    """Replace an output by a note if it is, byte for byte, the one that this agent has from the same call."""
    if known.get("result") != step["result"] or shown <= len(SAME_OUTPUT) or step["tool"] in ("Read", "WebFetch"):
        return None
    return verdict("dedup", "result", "replace", describe(step), message=SAME_OUTPUT, avoided=shown)


def invitation(steps: list[Step], step: Step) -> Step | None:
    """Return the step after which overloop or the client asked for this call to be made again."""
    for key in ("call", "path") if step["tool"] == "Read" else ("call",):
        last = next((earlier for earlier in reversed(steps) if earlier.get(key) == step[key]), None)
        if last and (last.get("invites") or (step["tool"] == "Read" and last["kind"] == "edit" and last.get("error"))):
            return last
    return None


# ---- The oversized-output guard

PREVIEW_CHARS = 4000
# Above these sizes the client itself saves an output and shows its first 2 KB.
CLIENT_LIMITS, CLIENT_LIMIT = {"Grep": 20000, "Bash": 30000, "Read": MAX_BYTES}, 50000
CLIENT_PREVIEW, CLIENT_SHOWS = 2000, 2200  # Without and with its wrapper.
CHUNK = 1 << 20
CONTINUATIONS = bytes(range(0x80, 0xC0))  # In UTF-8, the bytes of a character after its first.
ERROR_LINE_BYTES, LINES_PER_MARK, HITS_PER_MARK = 200, 12, 20000
GOOD_NEWS = (b"passed\n", b"passed [", b" ok\n", b" 0 error", b" 0 fail", b" no error")


def client_cuts(tool: str, chars: int) -> bool:
    """Tell whether the client would itself cut an output of this size."""
    return chars > CLIENT_LIMITS.get(tool, CLIENT_LIMIT)


def output_of(tool: str, response: Any) -> str | None:
    """Return the text in a tool's structured output, or None for a shape that is not known here."""
    if tool.startswith("mcp__") and isinstance(response, (str, list)):
        return text_of(response)
    holder = field(response, "file", dict) if tool == "Read" else response
    key = {"Bash": "stdout", "Read": "content", "Grep": "content", "WebFetch": "result"}.get(tool, "")
    if not isinstance(holder, dict) or holder.get("isImage"):
        return None
    if isinstance(holder.get(key), str):
        return str(holder[key])
    return "\n".join(map(str, field(holder, "filenames", list))) if tool in ("Grep", "Glob") else None


def with_output(tool: str, response: Any, text: str) -> Any:
    """Return a tool's output with other text in it. The client ignores a replacement of any other shape."""
    if isinstance(response, str):
        return text
    if isinstance(response, list):
        return [{"type": "text", "text": text}, *(block for block in response if field(block, "type") != "text")]
    if tool == "Read":
        return {**response, "file": {**response["file"], "content": text, "numLines": text.count("\n") + 1}}
    # While the persisted path is there, the client wraps the replacement and cuts it again.
    response = {key: value for key, value in response.items() if not key.startswith("persistedOutput")}
    key = next((key for key in ("stdout", "content", "result") if isinstance(response.get(key), str)), "filenames")
    return {**response, key: text.split("\n") if key == "filenames" else text}


def mentions_spill(tool_input: Json) -> bool:
    """Tell whether a call looks into the spill folder."""
    target = " ".join(field(tool_input, key) for key in ("command", "file_path", "path")).replace("\\", "/")
    return any(f"{folder}/spill" in target for folder in (os.path.basename(home()), "OVERLOOP_HOME"))


def was_asked_for(tool: str, tool_input: Json) -> bool:
    """Tell whether a call asks for particular content, so that trimming it would only buy a second call."""
    if mentions_spill(tool_input) or (tool == "Read" and ("offset" in tool_input or "limit" in tool_input)):
        return True
    commands = split_shell(field(tool_input, "command")[:SHELL_CHARS].partition("<<")[0]) if tool == "Bash" else []
    viewing = False  # Whether what flows down the pipe so far is content that a viewer was told to show.
    for words, after in zip(commands, [*commands[1:], [";"]]):
        viewing = program(words) in VIEWERS and (len(words) > 2 or (viewing and words[0] == "|"))
        if viewing and after[0] not in "|>":
            return True
    return False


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


def survey(stream: BinaryIO) -> Json:
    """Read an output of any size once, and return its fingerprint, its measures, its ends and its error lines."""
    hasher, size, chars, newlines, head, tail = blake2b(digest_size=8), 0, 0, 0, b"", b""
    found: dict[str, Json] = {mark: {"hits": 0, "lines": {}} for mark in ERROR_MARKS}
    while chunk := stream.read(CHUNK) + stream.readline(CHUNK):
        hasher.update(chunk)
        find_errors(chunk, size, newlines + 1, found)
        head, tail = (head + chunk[:PREVIEW_CHARS])[:PREVIEW_CHARS], (tail + chunk[-PREVIEW_CHARS:])[-PREVIEW_CHARS:]
        size, newlines = size + len(chunk), newlines + chunk.count(b"\n")
        chars += len(chunk if chunk.isascii() else chunk.translate(None, CONTINUATIONS))
    # Telling marks come first, but a flood of one mark does not crowd out the first line with another.
    ranked = [(rank + place, line) for rank, seen in enumerate(found.values())
              for place, line in enumerate(seen["lines"].values())]
    errors = [line for _, line in sorted(ranked)]
    return {"result": hasher.hexdigest(), "bytes": size, "chars": chars, "head": head, "tail": tail, "errors": errors,
            "lines": newlines + (not tail.endswith(b"\n"))}


def decode_piece(piece: bytes) -> str:
    """Decode part of an output, leaving out a character that is cut in two at either end."""
    return codecs.utf_8_decode(piece.lstrip(CONTINUATIONS), "replace", False)[0]


def middle_errors(facts: Json, start: int, end: int, room: int) -> list[str]:
    """Return the most telling error lines between two offsets that fit the room, numbered and in order."""
    chosen: dict[int, str] = {}
    for number, at, text, whole in facts["errors"]:
        line = f"[line {number}{'' if whole else ', in part'}] {decode_piece(text)}"
        if start <= at < end and number not in chosen and len(line) < room:
            chosen[number], room = line, room - len(line) - 1
    return [chosen[number] for number in sorted(chosen)]


def preview(facts: Json, path: str, room: int) -> str:
    """Return a verbatim head, error lines and tail in `room` characters, with each cut marked."""
    title = (f"overloop: output trimmed. All {facts['chars']:,} characters ({facts['lines']:,} lines) "
             f"are in {path} (search it, or Read a range).")
    room = max(room - len(title) - 120, 120)  # The marks at the cuts take up to 120.
    head = facts["head"][: room // 4]
    head = head[: head.rfind(b"\n") + 1] or head
    errors = middle_errors(facts, len(head), facts["bytes"] - room * 2 // 5, room // 3)
    tail = facts["tail"][-(room * 2 // 5) :]
    whole_tail = tail.rstrip().partition(b"\n")[2]
    tail = tail.partition(b"\n")[2] if whole_tail else tail
    resume = facts["lines"] - tail.count(b"\n", 0, len(tail) - 1)
    return "\n".join([
        title,
        decode_piece(head).removesuffix("\n"),
        "[… cut" + ("" if head.endswith(b"\n") else " in mid-line") + ("; error lines follow …]" if errors else " …]"),
        *errors,
        f"[… resumes {'at' if whole_tail else 'in the middle of'} line {resume} …]",
        decode_piece(tail),
    ])


def trimmed_read(text: str, first: int, path: str, room: int) -> tuple[str, str]:
    """Return a Read's verbatim head and the notice that goes beside it. A notice inside could be written back."""
    head = text[: room * 3 // 4].rpartition("\n")[0] or text  # A Read cannot resume in mid-line, so none is cut.
    last = first + head.count("\n")
    return head, (f"overloop: you were shown only lines {first}-{last} of this file. Do not Write the file from this "
                  f"view: the rest would be lost. Read on with offset={last + 1}; a copy is in {path}")


def trim(event: Json, text: str, facts: Json, room: int) -> tuple[str, Verdict]:
    """Return a spill's name and the verdict that points to it. The same output gets the same of both."""
    tool, what = event["tool_name"], caption(field(event, "tool_input", dict))
    name = digest(dumps([field(event, "session_id"), tool, what, facts["result"]]))
    path = home("spill", name + ".txt")
    if tool == "Read":
        message, notice = trimmed_read(text, field(event["tool_response"]["file"], "startLine", int) or 1, path, room)
    else:
        message, notice = preview(facts, path, room), ""
    return name, verdict("trim", "size", "replace", f"{tool} `{what}`", message=message, notice=notice)


def guard_size(config: Config, event: Json, world: World) -> Json:
    """Return an output's outcome and the size that the client would show, with a `trim` verdict if one is due."""
    tool, tool_input, response = field(event, "tool_name"), field(event, "tool_input", dict), event.get("tool_response")
    if (text := output_of(tool, response)) is None:
        return {}
    saved = field(response, "persistedOutputPath") if tool == "Bash" else ""
    cut = bool(saved) or client_cuts(tool, len(text))
    seen = {**outcome(text + field(response, "stderr")), "shown": CLIENT_SHOWS if cut else len(text)}
    due = (config["truncate_enabled"] and listed(tool, config["truncate_tools"])
           and max(len(text), field(response, "persistedOutputSize", int)) > config["truncate_max_chars"]
           and (cut or not was_asked_for(tool, tool_input)))
    if not due and not saved:
        return seen
    with world.open_saved(saved, text) if saved else io.BytesIO(text.encode("utf-8", "surrogatepass")) as stream:
        facts = survey(stream)
        if saved:  # The event holds only the start, and two outputs may differ after it.
            seen.update(result=facts["result"], text=f"{seen['text'][:700]}\n{seal(facts['result'])}")
        if not due:
            return seen
        room = min(CLIENT_PREVIEW if cut else PREVIEW_CHARS, config["truncate_max_chars"])
        name, found = trim(event, text, facts, room)
        if len(found["message"] + found["notice"]) < seen["shown"]:
            world.spill(config, name, stream, {"tool": tool, "summary": caption(tool_input), "chars": facts["chars"]})
            seen["trim"] = {**found, "avoided": seen["shown"]}
    return seen


# ---- Budgets


def guard_budget(config: Config, run: Json) -> Verdict | None:
    """Halt a run that has spent a budget, and warn it once at 80%. The run's calls include the one at hand."""
    used = {unit: (run[unit], config["budget_" + unit]) for unit in ("calls", "tokens") if config["budget_" + unit]}
    for unit, (spent, budget) in used.items():
        if spent - (unit == "calls") >= budget:
            summary = f"This run has spent its budget of {budget:,} {unit} (budget_{unit})."
            return verdict("budget", unit, "halt", summary, "A new prompt starts a new run.", spent=True)
    for unit, (spent, budget) in used.items():
        if spent * 5 >= budget * 4 and f"{unit} warn" not in run["told"]:
            summary = f"This run has used {spent:,} of its {budget:,} {unit}."
            return verdict("budget", unit, "warn", summary, "Finish what matters most and report where you stand.")
    return None


def add_usage(run: Json, row: Json) -> None:
    """Add a transcript row's tokens to a run. Each block of a message repeats its usage, which counts once."""
    if field(row, "type") == "assistant" and field(row, "timestamp") >= run["forked"]:
        message, kinds = field(row, "message", dict), ("input", "cache_creation_input", "cache_read_input", "output")
        tokens = sum(field(message.get("usage"), kind + "_tokens", int) for kind in kinds)
        key = digest(field(message, "id") or field(row, "uuid"))
        known = run["usage"].get(key, 0)
        run["tokens"] += max(tokens - known, 0)
        newest(run["usage"], key, max(tokens, known), REMEMBERED)


# ---- Judging: events in, verdicts out

WARNING_GAP = 5  # Steps until a second warning about one loop. Each later gap is twice as long.
SEVERITY = {"": 0, "warn": 1, "ask": 2, "deny": 2, "halt": 3}


def new_run(number: int = 0) -> Json:
    """Return what all agents of a session share, for the work that follows one prompt."""
    return {"number": number, "prompt": "", "prompt_id": "", "changes": 0, "contexts": 0, "calls": 0, "tokens": 0,
            "offsets": None, "usage": {}, "forked": "", "told": [], "notes": [], "halted": ""}


def new_history() -> Json:
    """Return what is known of one agent: its recent steps, and the files and outputs that it has been given."""
    return {"run": -1, "changes": 0, "contexts": 0, "count": 0, "turn": 0, "steps": [], "files": {}, "outputs": {},
            "episode": {}, "thrash": [{}, {}]}


class Judge:
    """Applies the guards to one event and updates the run and the agent's history. All else goes through `world`."""

    def __init__(self, config: Config, run: Json, history: Json, event: Json, world: World) -> None:
        self.config, self.run, self.history, self.event, self.world = config, run, history, event, world
        self.name, self.agent = field(event, "hook_event_name"), field(event, "agent_id")
        self.steps: list[Step] = history["steps"]
        if history["run"] != run["number"]:
            history.update(run=run["number"], changes=run["changes"], files={}, outputs={}, episode={})
            self.mark("prompt")
        if history["changes"] != run["changes"]:
            history.update(changes=run["changes"])
            self.mark("change")
        if history["contexts"] != run["contexts"]:
            history.update(contexts=run["contexts"], files={}, outputs={})

    def verdicts(self, output: Json) -> list[Verdict]:
        """Judge the event. `output` is what `guard_size` made of a PostToolUse."""
        of_session = {"UserPromptSubmit": self.at_prompt, "SessionStart": self.at_start, "SessionEnd": self.at_end}
        if self.name in of_session:
            return of_session[self.name]()
        batch = [call for call in field(self.event, "tool_calls", list) if isinstance(call, dict)]
        calls = batch if self.name == "PostToolBatch" else [self.event]
        of_call: dict[str, Callable[[Step], list[Verdict]]] = {
            "PreToolUse": self.before_call,
            "PostToolUse": lambda step: self.after_call(step, output),
            "PostToolUseFailure": self.after_failure,
            "PostToolBatch": lambda step: self.after_batch(step, calls),
        }
        if self.name not in of_call or not calls:
            return []
        step = self.step_for(calls[0])
        if self.name in step["said"]:  # Registered twice: the same answer, counted once.
            return [{**output.get("trim", {}), **said, "counted": True} for said in step["said"][self.name]]
        found = of_call[self.name](step)
        step["said"][self.name] = [{} if said["rule"] == "size" else said for said in found]  # `output` has a preview.
        needed = max(self.config["loop_window"], self.config["loop_threshold"]) + 10
        del self.steps[: -max(HISTORY_STEPS, needed, len(calls))]
        return found

    def mark(self, kind: str) -> None:
        """Note something that happened outside the agent's own calls."""
        if self.steps and self.steps[-1]["kind"] != kind:
            self.steps.append({"kind": kind, "call": "", "status": "mark", "time": round(self.world.now, 2)})

    def step_for(self, call: Json) -> Step:
        """Return a call's step, adding it if this is the first event that shows it."""
        known = digest(field(call, "tool_use_id"))
        step = next((step for step in self.steps if step.get("id") == known), None)
        if step is None:
            step = new_step(call, field(self.event, "cwd"), self.world.now)
            self.history["count"] += 1
            rejected = field(call, "tool_response").startswith(REJECTION)
            self.run["calls"] += self.name == "PreToolUse" or rejected  # Any other has been counted, and forgotten.
            step.update(number=self.history["count"], turn=self.history["turn"], said={})
            self.steps.append(step)
        return step

    def before(self, step: Step) -> list[Step]:
        """Return the history up to a step."""
        return self.steps[: next(index for index, other in enumerate(self.steps) if other is step)]

    def announce(self, step: Step) -> None:
        """Tell the other agents of a possible change, both as it starts and as it ends. A mere repeat is none."""
        if is_change(step) and (step["kind"] == "edit" or step.get("streak", 0) < 2):
            self.tell_others()

    def tell_others(self) -> None:
        """Put a "change" mark in every other agent's history, at its next event."""
        self.run["changes"] = self.history["changes"] = self.run["changes"] + 1

    def watches(self, step: Step) -> bool:
        """Tell whether the loop guard covers a call."""
        return step["tool"] not in ANSWER_TOOLS and not listed(step["tool"], self.config["loop_exclude_tools"])

    def decide(self, found: Verdict | None, step: Step) -> list[Verdict]:
        """Pass a guard's finding through the mode, the ladder and the rate limit."""
        if not found:
            return []
        mode, action = self.config["mode"], found["action"]
        if action == "deny" and found["guard"] == "loop":
            if mode == "halt":
                action = "halt"
            elif (ignored := ignored_blocks(self.before(step), step)) >= IGNORED_BLOCKS:
                action, found = "halt", {**found, "summary": f"{found['summary']} {ignored} blocks were ignored."}
        if action != "replace" and (mode == "warn" or (mode == "ask" and action == "deny")):
            action = mode
        found = {**worded(found, action), "step": step["id"]}
        if found["guard"] == "loop" and not self.in_episode(found, step):
            return []
        if found["guard"] == "budget" and not self.first_time(found):
            return [{**found, "counted": True}] if action == "halt" else []
        if found["guard"] == "loop" and "looped" not in self.run["told"]:
            self.run["told"].append("looped")
            found["counts"] = {"runs_looped": 1}
        return [found]

    def in_episode(self, found: Verdict, step: Step) -> bool:
        """Join a loop finding to the episode whose evidence it shares, and tell whether it is worth saying."""
        episode = self.history["episode"]
        if not episode or found.get("first", step["number"]) > episode["last"]:
            episode.update(id=digest(f"{step['id']}{step['time']}"), action="", gap=WARNING_GAP)
        episode["last"] = step["number"]
        if SEVERITY[found["action"]] > SEVERITY[episode["action"]]:
            found.update(incident=episode["id"], opens=not episode["action"])
            episode["action"] = found["action"]
        elif found["action"] == "warn" and step["number"] < episode["quiet"]:
            return False
        episode["quiet"] = step["number"] + episode["gap"]
        episode["gap"] *= 2 if found["action"] == "warn" else 1
        return True

    def first_time(self, found: Verdict) -> bool:
        """Tell whether a budget finding is new to this run. A spent budget is an incident."""
        spent = found.get("spent", False)
        if (told := f"{found['rule']} {'halt' if spent else 'warn'}") in self.run["told"]:
            return False
        self.run["told"] += [told, f"{found['rule']} warn"]
        if spent:
            found.update(incident=digest(f"{found['step']}{self.world.now}"), opens=True)
        return True

    def halting(self, found: list[Verdict]) -> list[Verdict]:
        """Keep the reason for a halt: the client tells neither a subagent's parent nor the reader of `claude -p`."""
        for halt in (said for said in found if said["action"] == "halt"):
            self.run["halted"] = halt["message"]
            if self.agent:
                name = one_line(self.agent, 40)
                self.run["halted"] = f"overloop: subagent {name} was stopped before it finished. {halt['summary']}"
                self.run["notes"] = [*self.run["notes"][-9:], [self.agent[:200], self.run["halted"]]]
        return found

    def relay(self, results: str = "") -> list[Verdict]:
        """Tell the main agent, or the agent whose results name the subagent, why a subagent was stopped."""
        due = [note for note in self.run["notes"] if not self.agent or (note[0] != self.agent and note[0] in results)]
        self.run["notes"] = [note for note in self.run["notes"] if note not in due]
        return [entry("loop", "relay", message=text) for text in dict.fromkeys(text for _, text in due)]

    def spend(self, step: Step) -> list[Verdict]:
        """Apply the budgets."""
        if self.config["budget_tokens"]:
            self.world.count_tokens(self.run, field(self.event, "transcript_path"))
        return self.decide(guard_budget(self.config, self.run), step)

    def before_call(self, step: Step) -> list[Verdict]:
        """PreToolUse: block a spent budget, a loop or a redundant read."""
        found = self.spend(step)
        if not any(said["action"] == "halt" for said in found):
            found += self.check_call(step)
        block = max(found, key=lambda said: SEVERITY[said["action"]], default=None)
        if block and SEVERITY[block["action"]] > 1:
            step.update(blocked=block["guard"], status="" if block["action"] == "ask" else "refused")
            if block["guard"] == "dedup":
                step.update(invites=True, refund=block["avoided"] * (block["action"] == "deny"))
        if step["status"] != "refused":
            self.announce(step)
        return self.halting(found)

    def check_call(self, step: Step) -> list[Verdict]:
        """Apply the loop and redundant-read guards to a call that has yet to run."""
        steps, view = self.before(step), None
        if step["tool"] == "Read":
            view = self.world.look(step)
            step.update(stamp=view["stamp"], lines=view["lines"])
            last = next((earlier for earlier in steps[::-1] if earlier.get("path") == step["path"]), step)
            step["news"] = last.get("stamp", step["stamp"]) != step["stamp"] and not step["waits"]
        evidence = loop_evidence(self.config, steps, step)
        step.update(streak=evidence["streak"], since=evidence["since"])
        if invited := invitation(steps, step):
            step["invited"], refund = True, invited.pop("refund", 0)
            needless = invited in calls_since(steps, is_change) or invited.get("blocked")
            return [entry("dedup", "retry", avoided=-refund)] if refund and needless else []
        if self.watches(step) and (found := guard_loop(self.config, step, evidence)):
            return self.decide(found, step)
        if view and dedupes(self.config, step):
            return self.decide(guard_read(step, view, self.history["files"].get(digest(step["path"]), {})), step)
        if step["tool"] == "WebFetch" and dedupes(self.config, step):
            return self.decide(guard_fetch(step, self.history["outputs"].get(step["call"], {})), step)
        return []

    def settle(self, step: Step, result: Json) -> None:
        """Record a call's result from the first event that has it, which is before any replacement."""
        if step["status"]:
            return
        step.update(result)
        if step["status"] == "refused":
            if not step.get("blocked") and step["text"].startswith(BY_THE_PERSON):
                self.mark("answer")
            return
        step["error"] = error_of(step)
        step["fresh"] = not any(other is not step and (other["call"], other.get("result")) == (
            step["call"], step["result"]) for other in self.steps)
        if step.pop("blocked", None) or step["tool"] in ANSWER_TOOLS:  # An `ask` that ran was approved.
            self.mark("answer")
        if step["kind"] == "edit" and step["status"] == "ok":
            self.history["thrash"] = [{}, {}]
        self.announce(step)

    def after_call(self, step: Step, output: Json) -> list[Verdict]:
        """PostToolUse: replace an output that the agent already has, or one that is too large."""
        if not output:
            return []
        steps = self.before(step)
        self.settle(step, {key: value for key, value in output.items() if key != "trim"})
        if dedupes(self.config, step) and step["status"] == "ok" and not invitation(steps, step):
            known = self.history["outputs"].get(step["call"], {})
            if note := guard_same_output(step, known, output["shown"]):
                full = len(output["trim"]["message"]) if "trim" in output else output["shown"]
                step.update(invites=True, refund=full)
                return self.decide(note, step)
        return self.decide(output.get("trim"), step)

    def after_failure(self, step: Step) -> list[Verdict]:
        """PostToolUseFailure: only this event says that an MCP call or a Read failed."""
        result = outcome(field(self.event, "error"), failed=True)
        self.settle(step, {**result, "status": "refused"} if self.event.get("is_interrupt") else result)
        return []

    def after_batch(self, first: Step, calls: list[Json]) -> list[Verdict]:
        """PostToolBatch: record what the model was shown, then warn or halt."""
        steps = [first, *map(self.step_for, calls[1:])]
        texts, found = [text_of(call.get("tool_response")) for call in calls], []
        for step, text in zip(steps, texts):
            if not step["status"]:
                self.settle(step, batch_outcome(step["tool"], text))
            found += self.deliver(step, text)
        self.history["turn"] += 1
        for step in reversed(steps):
            if step["status"] != "refused" and self.watches(step):
                so_far = [*self.before(step), step]
                loop = guard_same_error(so_far) or guard_similar(self.config, so_far, self.world.likeness)
                if loop:
                    found += self.decide(loop, step)
                    break
        if any(step["status"] == "rejected" for step in steps):  # These had no PreToolUse.
            found += self.spend(steps[-1])
        return self.halting(found) + self.relay("\n".join(texts) if self.run["notes"] else "")

    def deliver(self, step: Step, text: str) -> list[Verdict]:
        """Remember what has now reached the model, and charge what it reads back from a spill."""
        if step["status"] == "refused":
            return []
        step["shown"] = max(step.get("shown", 0), len(text))
        found = [entry("trim", "read-back", avoided=-len(text))] if mentions_spill(step["input"]) else []
        if step["status"] != "ok":
            self.history["outputs"].pop(step["call"], None)
            if step["kind"] == "edit":
                self.history["files"].pop(digest(step["path"]), None)
        elif step["tool"] == "Read":
            found += self.deliver_read(step, text)
        elif dedupes(self.config, step):
            first = self.history["outputs"].get(step["call"], step)["time"]  # A hit does not renew the client's cache.
            fetched = first if step["time"] - first < FETCH_CACHE else step["time"]
            known = {"result": step["result"], "shown": step["shown"], "time": fetched}
            newest(self.history["outputs"], step["call"], known, REMEMBERED)
        return found

    def deliver_read(self, step: Step, text: str) -> list[Verdict]:
        """Remember the lines of a Read, provided that the file held still while it ran."""
        key, count = digest(step["path"]), delivered_count(text)
        known = self.history["files"].pop(key, {})
        if step.get("lines") and count and self.world.look(step)["stamp"] == step["stamp"]:
            first, last = step["lines"]
            ranges = known["ranges"][-7:] if known.get("stamp") == step["stamp"] else []
            known = {"stamp": step["stamp"], "ranges": [*ranges, [first, min(last, first + count - 1)]]}
            newest(self.history["files"], key, known, REMEMBERED)
        before, now = self.history["thrash"]
        if step["path"] in now or step["waits"] or not self.watches(step):
            return []
        newest(now, step["path"], before.get(step["path"], 0) + 1, HISTORY_STEPS)
        return self.decide(guard_thrash(before, now, step["path"]), step)

    def at_prompt(self) -> list[Verdict]:
        """UserPromptSubmit: start a run, unless this is only the client reporting on a background task."""
        prompt, prompt_id = field(self.event, "prompt"), digest(field(self.event, "prompt_id"))
        if prompt.lstrip().startswith("<task-notification>"):
            self.mark("notification")
            self.tell_others()
            if prompt_id != self.run["prompt_id"]:  # A new turn, so there may have been a rewind, which fires nothing.
                self.run.update(prompt_id=prompt_id, contexts=self.run["contexts"] + 1)
            return self.relay()
        if self.run["prompt"] == digest(prompt_id + prompt) and not self.run["calls"]:
            return []  # The same event again.
        notes = self.relay()
        self.start_run(prompt=digest(prompt_id + prompt), prompt_id=prompt_id)
        return [entry("run", "prompt", counts={"runs": 1}), *notes]

    def start_run(self, **facts: str) -> None:
        """Begin a new run. Each agent's history learns of it at its next event."""
        self.run.update({**new_run(self.run["number"] + 1), "forked": self.run["forked"], **facts})
        if self.config["budget_tokens"]:
            self.world.count_tokens(self.run, field(self.event, "transcript_path"))

    def at_start(self) -> list[Verdict]:
        """SessionStart: forget what may have left the context."""
        source = field(self.event, "source")
        if source == "fork":  # The new transcript will begin with a copy of the old one, usage and all.
            self.start_run(forked=time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(self.world.now)))
        elif source != "compact":
            self.start_run()
        else:
            self.mark("compact")
            self.history.update(files={}, outputs={})
            if self.history["thrash"][1]:
                self.history["thrash"] = [self.history["thrash"][1], {}]
        return []

    def at_end(self) -> list[Verdict]:
        """SessionEnd: give the reason once more if the last run was halted."""
        reason, self.run["halted"] = self.run["halted"], ""
        return [entry("run", "farewell", message=reason, counted=True)] if reason else []


# ---- The world: time, files and spills

STAMP_BYTES = 1 << 20  # Four times what the client reads whole. A larger file is known by its times and size alone.


class World:
    """All that the guards may ask of the machine. `scan` and `eval` put a recorded world in its place."""

    def __init__(self, session: str = "", project: str = "") -> None:
        self.now, self.session, self.project = time.time(), session[:200], project[:1000]

    def look(self, step: Step) -> Json:
        """Return a file's stamp, which changes when it does, and the lines and size that this Read would give."""
        view: Json = {"stamp": "missing", "lines": [], "chars": 0}
        try:
            status = os.stat(step["path"])
            view["stamp"] = f"{status.st_mtime_ns} {status.st_ctime_ns} {status.st_size}"
            if status.st_size > STAMP_BYTES or os.path.isdir(step["path"]):
                return view
            if not os.path.isfile(step["path"]):  # A device or a pipe: reading could block, and is never the same.
                return {**view, "stamp": step["id"]}
            with open(step["path"], "rb") as file:
                content = file.read(STAMP_BYTES)
        except (OSError, ValueError):
            return view
        view["stamp"] = digest(view["stamp"].encode() + content)
        lines = content.removesuffix(b"\n").split(b"\n")
        if wanted := wanted_lines(step["input"], len(lines)):
            text = b"\n".join(lines[wanted[0] - 1 : wanted[1]]).decode("utf-8", "replace")
            view.update(lines=wanted, chars=len(text) + sum(len(str(n)) + 1 for n in range(wanted[0], wanted[1] + 1)))
        return view

    def likeness(self, first: str, second: str) -> float:
        """Return how alike two texts are, from 0 to 1."""
        return hashed_likeness(first, second)

    def open_saved(self, path: str, start: str) -> BinaryIO:
        """Open the file in which the client saved the output that begins with `start`."""
        if not os.path.isfile(path):
            raise OverloopError(f"the client's saved output {path} is missing, so it was not trimmed")
        return open(path, "rb")

    def spill(self, config: Config, name: str, stream: BinaryIO, facts: Json) -> None:
        """Save an output whole. If that fails this raises, and nothing is cut."""
        stream.seek(0)
        write_file(home("spill", name + ".txt"), iter(lambda: stream.read(CHUNK), b""))
        info = {"version": FORMAT, **facts, "session": self.session, "project": self.project}
        write_file(home("spill-info", name + ".json"), [encode(dumps(info))])
        delete_spills(expired("spill", config["spill_max_days"], config["spill_max_mb"]))

    def count_tokens(self, run: Json, transcript: str) -> None:
        """Add to a run the usage that its transcripts have gained. A run's first call only notes where they end."""
        starting, run["offsets"] = run["offsets"] is None, run["offsets"] or {}
        subagents = os.path.join(transcript.removesuffix(".jsonl"), "subagents")
        walk = os.walk(subagents) if os.path.isdir(subagents) else ()
        paths = [os.path.join(folder, name) for folder, _, names in walk for name in names]
        for path in (path for path in [transcript, *paths] if path.endswith(".jsonl") and os.path.isfile(path)):
            size, key = os.path.getsize(path), digest(path)
            if run["offsets"].setdefault(key, size if starting else 0) < size:
                with open(path, "rb") as file:
                    file.seek(run["offsets"][key])
                    for line in (line for line in file if line.endswith(b"\n")):  # The last may be half written.
                        run["offsets"][key] += len(line)
                        if b'"usage"' in line:
                            add_usage(run, parse_row(line))


def parse_row(line: bytes) -> Json:
    """Parse one line of a file of JSON objects. Anything unreadable is empty."""
    try:
        row = loads(line.decode("utf-8-sig" if line.startswith(b"\xef") else "utf-8", "replace").strip())
    except (ValueError, RecursionError):
        return {}
    return row if isinstance(row, dict) else {}


def delete_spills(names: Iterable[str]) -> None:
    """Delete spill files and what is recorded about them."""
    for name in names:
        remove(home("spill", name))
        if name.endswith(".txt"):
            remove(home("spill-info", name[:16] + ".json"))


# ---- Storage: state, ledger and incidents

STATE_BYTES = 240 << 10
# folder: (days, megabytes). Spills have their limits in the configuration.
RETENTION = {"state": (7, 50), "incidents": (90, 50)}
COUNTERS = ("loops_blocked", "loop_warnings", "reads_blocked", "outputs_trimmed", "halts", "chars_saved", "runs",
            "runs_looped")
# Ledger rows are summed ever more coarsely as they age: (up to this age, by this period). Older ones go by day.
LEDGER_PERIODS = ((2 * HOUR, MINUTE), (2 * DAY, 15 * MINUTE))
LEDGER_SLACK, LEDGER_SESSIONS = 128 << 10, 2000


def state_path(session: str) -> str:
    """Return the file that holds a session's run and histories."""
    return home("state", digest(session) + ".state")


def state_header(body: bytes) -> bytes:
    """Return the first line of a state file. Whatever does not match it, torn or from another version, is dropped."""
    return f"overloop state {FORMAT} {__version__} {marshal.version} {digest(body)}".encode()


def load_state(session: str, agent: str) -> tuple[Json, Json, dict[str, bytes]]:
    """Return a session's run, one agent's history, and the other agents' histories still packed."""
    header, _, body = read_file(state_path(session)).partition(b"\n")
    if header != state_header(body):
        return new_run(), new_history(), {}
    run, packed = marshal.loads(body)
    return run, marshal.loads(packed.pop(digest(agent))) if digest(agent) in packed else new_history(), packed


def save_state(session: str, agent: str, run: Json, history: Json, packed: dict[str, bytes]) -> None:
    """Write a session's state. To stay in bounds it drops the agents idle the longest, then old steps."""
    packed[digest(agent)] = marshal.dumps(history)
    while len(body := marshal.dumps((run, packed))) > STATE_BYTES and (len(packed) > 1 or history["steps"]):
        if len(packed) > 1:
            del packed[next(iter(packed))]
        else:
            del history["steps"][: len(history["steps"]) // 4 + 1]
            packed[digest(agent)] = marshal.dumps(history)
    # Not write_file: a rename over a file makes ext4 flush it, and a history that lacks an event is best lost.
    remove(state_path(session))
    with open_private(state_path(session), "wb") as file:
        file.write(state_header(body) + b"\n" + body)


def chars_saved(found: Verdict) -> int:
    """Return what a verdict kept out of the model's context, less its own words."""
    if found["action"] == "ask" or found.get("person"):
        return 0
    avoided = found.get("avoided", 0) if found["action"] != "warn" else 0
    return int(avoided - len(found["message"] + found.get("notice", "")))


def counts_of(found: Verdict) -> Json:
    """Return what a verdict adds to the counters."""
    guard, action = found["guard"], found["action"]
    stopped = action not in ("", "warn")
    counts = {
        "loops_blocked": guard == "loop" and stopped and found["rule"] != "same-error",
        "loop_warnings": guard == "loop" and action == "warn",
        "reads_blocked": guard == "dedup" and stopped,
        "outputs_trimmed": guard == "trim" and stopped,
        "halts": action == "halt" and "incident" in found,  # Once, however many calls it stops.
        "chars_saved": chars_saved(found),
        **found.get("counts", {}),
    }
    return {name: int(count) for name, count in counts.items() if count}


def read_ledger() -> tuple[list[Json], int]:
    """Return the ledger's rows, and how many of its lines are damaged."""
    rows, damaged = [], 0
    if os.path.exists(home("ledger.jsonl")):
        with open(home("ledger.jsonl"), "rb") as file:
            for line in filter(bytes.strip, file):
                row = parse_row(line)
                if 0 < field(row, "time", int) < 2**34:
                    names = {key: field(row, key) for key in ("project", "session", "guard")}
                    rows.append({"time": row["time"], **names, **{k: row[k] for k in COUNTERS if field(row, k, int)}})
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


def record(rows: list[Json], now: float) -> None:
    """Append rows to the ledger, and fold it each time it has doubled."""
    with lock(home("ledger.lock")):
        with open_private(home("ledger.jsonl"), "a+b") as ledger:
            ledger.seek(0)
            header = ledger.readline(100)
            ledger.seek(-1 if header else 0, os.SEEK_END)
            start = dumps({"version": FORMAT}) + "\n" if not header else "" if ledger.read() == b"\n" else "\n"
            ledger.write(encode(start + "".join(dumps(row) + "\n" for row in rows)))
            size = ledger.tell()
        if size > 2 * min(field(parse_row(header), "folded", int), size) + LEDGER_SLACK:
            fold_ledger(now)


def sweep(config: Config) -> None:
    """Delete what has expired, at most once an hour."""
    if os.path.exists(home("swept")) and 0 <= time.time() - os.path.getmtime(home("swept")) < HOUR:
        return
    write_file(home("swept"), [])
    delete_spills(expired("spill", config["spill_max_days"], config["spill_max_mb"]))
    for folder, limits in RETENTION.items():
        for name in expired(folder, *limits):
            remove(home(folder, name))
    for name in expired("spill-info", 1, 0):
        if not os.path.exists(home("spill", name[:16] + ".txt")):
            remove(home("spill-info", name))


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


def case_steps(steps: list[Step], found: Verdict) -> list[Json]:
    """Return a history as the steps of a case file."""
    if found["rule"] == "thrash":  # The evidence outlives the history, so it is set out afresh.
        lap = [{"tool": "Read", "input": {"file_path": path}} for path in found["files"]]
        return lap + [{"event": "compact"}, *lap] * THRASH_COMPACTIONS
    case, turn, recent = [], None, steps[-HISTORY_STEPS:]
    for step in recent:
        at = round(step["time"] - recent[0]["time"], 2)
        if not step["call"]:
            case.append({"event": step["kind"], "time": at})
            continue
        facts = {"result": step.get("text"), "file": step.get("stamp"), "parallel": step["turn"] == turn or None,
                 "error": step["status"] in ("failed", "rejected") or None, "blocked": step.get("blocked")}
        case.append({"tool": step["tool"], "input": step["input"], "cwd": step["cwd"], "time": at,
                     **{key: value for key, value in facts.items() if value is not None}})
        turn = step["turn"]
    return case


def save_incident(judge: Judge, found: Verdict) -> None:
    """Write an episode's case file, anew each time it escalates, and send word when it opens."""
    steps, path = case_steps(judge.steps, found), home("incidents", found["incident"] + ".json")
    calls = sum("tool" in step for step in steps)
    case = {
        "version": FORMAT, "id": found["incident"], "time": int(judge.world.now), "overloop": __version__,
        "session": judge.world.session, "agent": judge.agent[:200], "project": judge.world.project,
        **{key: found[key] for key in ("guard", "rule", "action", "summary", "message")},
        "evidence": {"last_calls": min(calls, judge.history["count"] - found.get("first", 1) + 1)},
        "settings": {key: value for key, value in judge.config.items() if key != "notify_command"},
        "spent": {"calls": max(judge.run["calls"] - calls, 0), "tokens": judge.run["tokens"]},
        "steps": steps, "expect": {"guard": found["guard"], "catch": {"warn": calls}},
    }
    write_file(path, [encode(dumps(mask_secrets(case, {})) + "\n")])
    for name in expired("incidents", *RETENTION["incidents"]):
        remove(home("incidents", name))
    if found["opens"] and judge.config["notify_command"]:
        notify_detached(path)


# ---- Notification

NOTIFY_SECONDS = 30


def notify(command: list[str], document: bytes) -> str:
    """Run the user's command, with no shell, on a JSON document. Return what went wrong, if anything did."""
    import subprocess
    import tempfile

    with tempfile.TemporaryFile() as output:  # Not a pipe, which a child left behind would hold open.
        try:
            code = subprocess.run([os.path.expanduser(command[0]), *command[1:]], input=document, stdout=output,
                                  stderr=output, timeout=NOTIFY_SECONDS, check=False).returncode
        except subprocess.TimeoutExpired:
            return f"notify_command was stopped after {NOTIFY_SECONDS} s"
        except (OSError, ValueError) as error:
            return f"notify_command could not start: {error}"
        output.seek(0)
        return f"notify_command exited with {code}: {output.read(200).decode('utf-8', 'replace')}" if code else ""


def notify_from_stdin() -> None:
    """Be the detached process that waits for the user's command and logs its failure."""
    if problem := notify(load_config()[0]["notify_command"], sys.stdin.buffer.read()):
        log_error(problem)


def notify_detached(path: str) -> None:
    """Hand an incident to a process of its own, which outlives the hook and the client."""
    import subprocess

    code = "import sys; sys.path.insert(0, sys.argv[1]); import overloop; overloop.notify_from_stdin()"
    try:
        with open(path, "rb") as incident:
            subprocess.Popen(
                [sys.executable, "-I", "-S", "-c", code, os.path.dirname(os.path.abspath(__file__))],
                stdin=incident, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd=home(),
                env={**os.environ, "OVERLOOP_HOME": home()}, start_new_session=True,
                creationflags=0x08000200 if os.name == "nt" else 0,  # CREATE_NO_WINDOW | CREATE_NEW_PROCESS_GROUP
            )
    except OSError as error:
        log_error(f"notify_command could not start: {error}")


# ---- The hook


def answer(event: Json, verdicts: list[Verdict]) -> Json:
    """Put verdicts in the client's terms. There is no way to say `allow`, which would skip its permission check."""
    name, reply, specific, context, person = event.get("hook_event_name"), {}, {}, [], []
    for found in verdicts:
        action, message = found["action"], found["message"]
        if action == "replace":
            specific["updatedToolOutput"] = with_output(event["tool_name"], event["tool_response"], message)
            context.append(found.get("notice"))
        elif action in ("deny", "ask", "halt") and name == "PreToolUse":
            specific.update(permissionDecision="ask" if action == "ask" else "deny", permissionDecisionReason=message)
        elif action != "halt" and not found.get("person"):
            context.append(message)
        if action == "halt":
            reply.update({"continue": False, "stopReason": message})
        if action == "halt" or found.get("person") or found["rule"] == "relay":
            person.append(message)
    if any(context):
        specific["additionalContext"] = "\n".join(filter(None, context))
    if person:
        reply["systemMessage"] = "\n".join(person)
    return {**reply, "hookSpecificOutput": {"hookEventName": name, **specific}} if specific else reply


def in_session(config: Config, event: Json, world: World, work: Callable[[Judge], list[Verdict]]) -> list[Verdict]:
    """Do some judging under the session's lock, and store all that follows from it before anyone is answered."""
    session, agent = field(event, "session_id"), field(event, "agent_id")
    with lock(state_path(session).removesuffix(".state") + ".lock"):
        run, history, others = load_state(session, agent)
        judge = Judge(config, run, history, event, world)
        verdicts = work(judge)
        save_state(session, agent, run, history, others if history["run"] == run["number"] else {})
        new = [found for found in verdicts if not found.get("counted")]
        for found in new:
            if "incident" in found:
                save_incident(judge, found)
        if new:
            where = {"time": int(world.now), "project": world.project, "session": world.session}
            record([{**where, "guard": found["guard"], **counts_of(found)} for found in new], world.now)
    return verdicts


def read_event(raw: bytes) -> Json:
    """Parse what the client sent. It is UTF-8, whatever the console's code page."""
    try:
        if len(raw) > MAX_BYTES:
            raise OverloopError(f"larger than the limit of {MAX_BYTES >> 20} MB")
        event = loads_bounded(raw.decode("utf-8", "replace").removeprefix("\ufeff"))
    except (OverloopError, ValueError) as error:
        raise OverloopError(f"unreadable event: {error}") from None
    if not field(event, "hook_event_name") or not field(event, "session_id"):
        raise OverloopError("unreadable event: it needs a hook_event_name and a session_id")
    return dict(event)


def project_of(event: Json) -> str:
    """Return the folder under which an event is counted."""
    return os.environ.get("CLAUDE_PROJECT_DIR") or str(field(event, "cwd"))


def handle(event: Json) -> list[Verdict]:
    """Take one event through the guards."""
    config, world = load_config()[0], World(event["session_id"], project_of(event))
    # A large output takes a while, and needs no history, so it is dealt with before the lock is taken.
    output = guard_size(config, event, world) if event["hook_event_name"] == "PostToolUse" else {}
    verdicts = in_session(config, event, world, lambda judge: judge.verdicts(output))
    if event["hook_event_name"] in ("SessionStart", "UserPromptSubmit"):
        sweep(config)
    return verdicts


def fail_open(raw: bytes, error: BaseException) -> None:
    """Log a fault, and drop the session's history: with an event missing from it, it could justify a wrong block."""
    session = raw[:4096].partition(b'"session_id"')[2].split(b'"')[1:2]
    try:
        name = field(read_event(raw), "session_id")
    except Exception:
        name = b"".join(session).decode("utf-8", "replace")
    remove(state_path(name))
    line, trace = 0, error.__traceback__
    while trace and trace.tb_frame.f_globals is globals():
        line, trace = trace.tb_lineno, trace.tb_next
    known = isinstance(error, (OverloopError, OSError))
    log_error(str(error) if known else f"bug: {error!r} at line {line} of overloop.py {__version__}")


def hook(lib: str = "", work: Callable[[Json], list[Verdict]] = handle) -> None:
    """Answer one event from stdin and exit. `lib` is where `install` put this file."""
    raw, code = b"", 0
    try:
        if lib and not os.environ.get("OVERLOOP_HOME"):
            os.environ["OVERLOOP_HOME"] = os.path.dirname(lib)
        raw = sys.stdin.buffer.read(MAX_BYTES + 1)
        while len(raw) > MAX_BYTES and sys.stdin.buffer.read(CHUNK):
            pass  # Too large to judge, but the client must not find its pipe broken.
        event = read_event(raw)
        verdicts = work(event)
        if event["hook_event_name"] == "SessionEnd":
            # Plain `claude -p` prints nothing for a halted turn. The stderr of a failed SessionEnd hook it does print.
            if verdicts and os.environ.get("CLAUDE_CODE_ENTRYPOINT", "").startswith("sdk"):
                code = 1
                os.write(2, encode("\n" + verdicts[0]["message"]))
        elif reply := answer(event, verdicts):
            sys.stdout.buffer.write(encode(dumps(reply)))
            sys.stdout.buffer.flush()
    except BaseException as error:
        fail_open(raw, error)
    finally:
        os._exit(code)  # All is written and closed; the interpreter's own shutdown would add a tenth to the cost.


# ---- The installer

OLDEST_CLIENT = (2, 1, 139)  # The first with `args`. Some older ones ignore a whole file that names a new event.
# What may stand beside overloop.py. overloop_replay.py is what 0.1.0 had in place of the package.
COMPANIONS = ("overloop_replay", "overloop_replay.py", "overloop_hosts", "overloop_control.py", "overloop_semantic.py")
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
HOOK_BOOT, MODEL_BOOT = BOOT.format("overloop"), BOOT.format("overloop_semantic")
# Without this the client drops the end of a failing log past 30,000 characters. The model is shown no more with it.
OUTPUT_VARIABLE, OUTPUT_LENGTH = "BASH_MAX_OUTPUT_LENGTH", "150000"
# What `install` had to create is listed in the SessionStart entry, so `uninstall` needs no other file to undo it.
RECEIPT = "added:"
MAIN = """import os, sys
os.environ["OVERLOOP_HOME"] = os.environ.get("OVERLOOP_HOME") or os.path.dirname(os.path.dirname(__file__))
from overloop import main
sys.exit(main())
"""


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


def boot_of(hook_entry: Any) -> str:
    """Return which of overloop's two start-up scripts an entry runs. For the user's own entries that is neither."""
    return next((boot for boot in (HOOK_BOOT, MODEL_BOOT) if boot in field(hook_entry, "args", list)[:-1]), "")


def own_entries(settings: Json, boot: str = HOOK_BOOT) -> dict[str, Json]:
    """Return overloop's entries by event."""
    return {event: hook_entry for event, _, hook_entry in entries(settings) if boot_of(hook_entry) == boot}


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


def hook_entry_for(python: str, boot: str = HOOK_BOOT) -> Json:
    """Return the entry that starts a hook: no shell, no site packages, cached bytecode."""
    if boot == MODEL_BOOT:
        return {"type": "command", "command": python, "args": ["-I", "-c", boot, home("lib")], "async": True}
    return {"type": "command", "command": python, "args": ["-I", "-S", "-c", boot, home("lib")], "timeout": 30}


def remove_entries(settings: Json, boots: Sequence[str]) -> None:
    """Take overloop's entries out, with the groups that held nothing else."""
    for event, group, hook_entry in entries(settings):
        if boot_of(hook_entry) in boots:
            group["hooks"].remove(hook_entry)
            if not group["hooks"]:
                settings["hooks"][event] = [other for other in settings["hooks"][event] if other is not group]


def put_entry(settings: Json, event: str, new: Json, matcher: str = "") -> None:
    """Register an entry, in the place of its earlier version if there is one."""
    for other_event, group, old in entries(settings):
        if other_event == event and boot_of(old) == boot_of(new):
            group["hooks"][group["hooks"].index(old)] = new
            if matcher and len(group["hooks"]) == 1:
                group["matcher"] = matcher
            return
    settings["hooks"][event].append({**({"matcher": matcher} if matcher else {}), "hooks": [new]})


def add_overloop(settings: Json, python: str, model_python: str, new_file: bool, set_length: bool) -> None:
    """Merge overloop into settings, and list in them what had to be created."""
    added = receipt(settings) + ["file"] * new_file
    wanted = [("hooks", {}), *((f"hooks.{event}", []) for event in EVENTS),
              *([("env", {}), (f"env.{OUTPUT_VARIABLE}", OUTPUT_LENGTH)] if set_length else []),
              ("permissions", {}), ("permissions.allow", [])]
    for name, value in wanted:
        parent, _, key = name.rpartition(".")
        if key not in (holder := settings[parent] if parent else settings):
            holder[key] = value
            added.append(name)
    if spill_rule() not in settings["permissions"]["allow"]:
        settings["permissions"]["allow"].append(spill_rule())
        added.append(spill_rule().replace("|", "%7C"))
    for event, matcher in EVENTS.items():
        new = hook_entry_for(python)
        if event == "SessionStart":
            new["args"].append(f"{RECEIPT} {'|'.join(dict.fromkeys(added))}")
        put_entry(settings, event, new, matcher)
    if model_python:
        put_entry(settings, "PostToolBatch", hook_entry_for(model_python, MODEL_BOOT))
    else:
        remove_entries(settings, [MODEL_BOOT])


def remove_overloop(settings: Json) -> bool:
    """Take out what `install` added and the user has not since made their own. Tell whether it made the file."""
    added = receipt(settings)
    remove_entries(settings, [HOOK_BOOT, MODEL_BOOT])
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
        hooks = {f"hook {event}{' (model)' * (boot_of(hook_entry) == MODEL_BOOT)}": [group.get("matcher"), hook_entry]
                 for event, group, hook_entry in entries(settings) if boot_of(hook_entry)}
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

    call = {"session_id": "self-test", "hook_event_name": "PreToolUse", "tool_name": "Bash",
            "tool_input": {"command": "make"}}
    with tempfile.TemporaryDirectory() as scratch:
        env = {name: value for name, value in os.environ.items() if not name.startswith("OVERLOOP_")}
        try:
            runs = [subprocess.run([hook_entry["command"], *hook_entry["args"]], capture_output=True, timeout=30,
                                   input=encode(dumps({**call, "tool_use_id": attempt})), check=False,
                                   env={**env, "OVERLOOP_HOME": scratch}) for attempt in "123"]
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
        said = subprocess.run([client, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=30,
                              check=False).stdout.decode("utf-8", "replace")
    except (OSError, subprocess.TimeoutExpired):
        said = ""
    if not (version := re.search(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})", said)):
        return "client", "note", f"{client} did not tell its version; {needed}", ""
    if tuple(map(int, version.groups())) < OLDEST_CLIENT:
        return ("client", "fault", f"{client} is {version[0]}, and {needed}: an older one may silently ignore the "
                "whole settings file, permission rules included", "run `claude update`")
    return "client", "ok", f"Claude Code {version[0]}", ""


def check_overlap(config: Config, settings: Json, path: str) -> Iterator[Check]:
    """Note other hooks whose rewrite of an output, such as a redaction, overloop's could undo."""
    import re

    tools = [tool for tool in ("Bash", "Read", "Grep", "Glob", "WebFetch", "mcp__server__tool")
             if listed(tool, config["truncate_tools"]) and config["truncate_enabled"]]
    for event, group, other in entries(settings):
        if event == "PostToolUse" and not boot_of(other):
            words = set(re.findall(r"\w+", field(group, "matcher")))
            if shared := [tool for tool in tools if not words or any(tool.startswith(word[:5]) for word in words)]:
                command = one_line(field(other, "command") or field(other, "type"), 60)
                yield ("other hooks", "note", f"`{command}` in {path} also sees the output of {', '.join(shared)}; the "
                       "last PostToolUse hook to rewrite an output wins, so a preview could undo a redaction",
                       "if that hook rewrites output, take those tools out of truncate_tools")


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
                yield ("settings", "fault", f"entry {place} of hooks.{event} in {path} is malformed, so the client "
                       f"runs no {event} hook", 'give it the form {"hooks": [{"type": "command", "command": "..."}]}')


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
    return os.path.expanduser(config["similarity_model"]) or home("model")


def say(*lines: str) -> None:
    """Print lines that may hold anyone's text."""
    print(*(printable(line) for line in lines), sep="\n")


def say_check(check: Check) -> None:
    """Print a check and how to mend it."""
    name, state, detail, fix = check
    say(f"{'FAULT' if state == 'fault' else state:<6}{name}: {detail}", *([f"      To mend it: {fix}"] if fix else []))


def model_python(config: Config, settings: Json) -> str:
    """Return the interpreter for the model's hook: this one if it has the extra, else any that is registered."""
    if config["similarity"] != "model":
        return ""
    earlier = field(own_entries(settings, MODEL_BOOT).get("PostToolBatch"), "command")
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
        if problem := self_test(hook_entry_for(python)):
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
        say(f"overloop {__version__} is installed, and its hook blocked a test loop. {state}",
            f"Launcher: {launcher_path()}")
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


# ---- The doctor


def check_registration(config: Config, settings: Json, path: str) -> Iterator[Check]:
    """Check overloop's entries in one settings file."""
    own, users = own_entries(settings), path == settings_path(None)
    fix = "run `overloop install{}`".format("" if users else " --project")
    first = own.get("PreToolUse") or next(iter(own.values()))
    python, expected = field(first, "command"), hook_entry_for("")["args"]
    if missing := [event for event in EVENTS if own.get(event, {}).get("args", [])[:5] != expected]:
        yield "registration", "fault", f"{path} has no entry for {', '.join(missing)} that starts {home('lib')}", fix
    elif spill_rule() not in field(settings.get("permissions"), "allow", list):
        yield "registration", "fault", f"{path} lacks {spill_rule()}, so reading a spill needs permission", fix
    else:
        yield "registration", "ok", path, ""
    if not os.path.isfile(python):
        yield "interpreter", "fault", f"{python} is gone", fix + " with a Python that exists"
    elif not users and python != stable_python():  # A cloned repository could name any program here.
        yield "interpreter", "note", f"{python} is not this Python, so it was not tested", fix
    elif problem := self_test(hook_entry_for(python)):
        yield "interpreter", "fault", problem, fix
    else:
        yield "interpreter", "ok", f"{python} blocked a test loop", ""
    if config["similarity"] == "model":
        python = field(own_entries(settings, MODEL_BOOT).get("PostToolBatch"), "command")
        if not (has_extra(python) if users or python == sys.executable else os.path.isfile(python)):
            yield ("model", "fault", "the `semantic` extra is missing, so the hook falls back to hashed vectors",
                   f'in a clone, `pip install ".[semantic]"`, then {fix} from that environment')
        elif not os.path.isfile(os.path.join(model_folder(config), "tokenizer.json")):
            yield ("model", "fault", f"there is no model in {model_folder(config)}, so the hook falls back to hashed "
                   "vectors", "run `overloop download-model`")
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
        yield "config", "ok", f"mode {config['mode']}", ""
    if config["notify_command"] and not shutil.which(os.path.expanduser(config["notify_command"][0])):
        yield "notify", "fault", f"notify_command: {config['notify_command'][0]} cannot be run", "give its full path"
    if os.path.isdir(home()) and not os.access(home(), os.W_OK):
        yield "data", "fault", f"{home()} is read-only, so every call passes unguarded", "make it writable"
    yesterday = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(time.time() - DAY))
    log = read_file(home("errors.log")).decode("utf-8", "replace").splitlines()
    if recent := [line for line in log if line[:19] >= yesterday]:
        yield ("errors", "fault", f"{len(recent)} in the last day; the latest: {recent[-1]}",
               f"deal with the causes in {home('errors.log')}, then delete that file")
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
        line = "  ".join(cell.rjust(width) if isinstance(sample, int) else cell.ljust(width)
                         for cell, width, sample in zip(row, widths, rows[-1])).rstrip()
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
    folders = tuple(os.path.normcase(os.path.join(resolve(folder), "")) for folder in args.project or []
                    for resolve in (os.path.abspath, os.path.realpath))
    inside = {name: os.path.normcase(name + os.sep).startswith(folders) for name in {row["project"] for row in rows}}
    return [row for row in rows if row["time"] >= since and (not folders or inside[row["project"]])
            and row["session"].startswith(args.session or "")]


def total(rows: list[Json]) -> Json:
    """Sum ledger rows."""
    sums = {name: sum(row.get(name, 0) for row in rows) for name in COUNTERS}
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
        rows = [[*(sums[name] for name in COUNTERS[:5]), sums["tokens_saved_estimate"], name]
                for name, sums in groups.items()]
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
        say(f"overloop: {counted(sums['loops_blocked'], 'loop')}, {counted(sums['reads_blocked'], 'read')}, "
            f"{counted(sums['outputs_trimmed'], 'trim')}, ~{sums['tokens_saved_estimate']:,} tokens saved")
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
    summary = (f"{looped} of {runs} runs ({percent:.1f}%) hit the loop guard in {args.since}; the line is "
               f"{args.threshold:g}% of at least {args.min_runs} runs.")
    report = {"firing": firing, "runs": runs, "runs_looped": looped, "percent": percent, "threshold": args.threshold,
              "min_runs": args.min_runs, "window": args.since, "rule": "alert", "summary": summary}
    if args.json:
        print_json(report)
    else:
        say(f"{'ALERT' if firing else 'ok'}: {summary}")
    if firing and config["notify_command"]:
        if problem := notify(config["notify_command"], encode(dumps({"version": FORMAT, **report}))):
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
            row = {"id": name[:16], "path": home(folder, name), "time": int(changed),
                   **{key: field(info, key) for key in (*keys, "summary", "session", "project")}}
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
        old = set(expired("spill", config["spill_max_days"], config["spill_max_mb"]))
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


def warn(message: str) -> None:
    """Print a problem to stderr."""
    print(f"overloop: {printable(message)}", file=sys.stderr)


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
            sub.add_argument(since, dest="since", metavar="WHEN", default="30m" if since == "--window" else None,
                             help="30m, 12h, 7d, today or a date")
            sub.add_argument("--project", action="append", nargs="?", const=".", metavar="DIR",
                             help="only at or below this folder (default: here); may be repeated")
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
    add = command("scan", companion("overloop_replay.scan", "scan"), "replay transcripts to see what would stop")
    add("names", nargs="*", metavar="PATH", help="files or folders (default: your own history)")
    add("--top", type=int, default=10, metavar="N", help="how many transcripts to list (default: 10)")
    add = command("eval", companion("overloop_replay.cases", "evaluate"), "replay case files; exit 1 if one fails")
    add("names", nargs="+", metavar="PATH", help="case files or folders")
    add = command("plot", companion("overloop_replay.plot", "plot"), "draw a transcript's progress against its tokens")
    add("transcript", metavar="TRANSCRIPT")
    add("-o", "--output", required=True, metavar="FILE.svg")
    command("download-model", companion("overloop_semantic", "download"), "fetch the embedding model", json=False)
    command("hook", None, "answer one hook event on stdin", json=False)
    return parser


def main(argv: list[str] | None = None) -> int:
    """Run a command, and return its exit code: 2 for bad input."""
    argv = sys.argv[1:] if argv is None else argv
    if argv[:1] == ["hook"] and argv[1:] not in (["-h"], ["--help"]):
        hook()  # Before argparse, whose usage errors exit 2.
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
