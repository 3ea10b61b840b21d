"""The commands `config` and `run`. Each section uses only those above it."""

from __future__ import annotations

import codecs
import difflib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from argparse import Namespace
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, BinaryIO

import overloop
from overloop import OPTIONS, Config, OverloopError, abbreviated, counted, field, printable, tell

if TYPE_CHECKING:
    from overloop import Json

# ---- Text


def warn(text: str) -> None:
    """Print a paragraph to stderr. A reader who has gone must not change the exit code."""
    try:
        if sys.stderr:  # With none, `print` would turn to stdout, which is the job's.
            overloop.warn(text)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def as_json(value: Any) -> str:
    """Return a setting's value as config.json would hold it."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return json.dumps(value, ensure_ascii=False)


def as_text(value: Any) -> str:
    """Return a value as a variable would hold it."""
    return value if isinstance(value, str) else as_json(value)


# ---- What the hook will see

PREFIX = "OVERLOOP_"
HOME_VARIABLE, JOB_VARIABLE = "OVERLOOP_HOME", "OVERLOOP_JOB"
# As in `load_config`, a later name wins over an earlier one.
KEY_OF = {**overloop.SHORT_VARIABLES, **{PREFIX + key.upper(): key for key in OPTIONS}}
KNOWN_VARIABLES = [*KEY_OF, HOME_VARIABLE, JOB_VARIABLE]
# How alike two names must be for one to count as a slip: after the prefix, and in whole where the prefix is wrong.
ALIKE_AFTER_PREFIX, ALIKE_IN_WHOLE = 0.6, 0.9
# A name with one of these words is taken for an attempt to set a budget, however unlike the real name it is.
BUDGET_WORDS = {"BUDGET", "CALLS", "TOKENS", "LIMIT", "MAX"}
BUDGET_VARIABLES = ("OVERLOOP_BUDGET_CALLS", "OVERLOOP_BUDGET_TOKENS")
SETTING_SOURCES = ("user", "project", "local")


@dataclass
class Layer:
    """A place that can give the hook variables: the environment, or some of Claude Code's settings."""

    name: str
    path: str
    settings: Json

    def variables(self) -> dict[str, str]:
        return {name: as_text(value) for name, value in field(self.settings, "env", dict).items() if value is not None}

    def place(self) -> str:
        return abbreviated(self.path) or f"the {self.name}"


@dataclass
class Source:
    """Where a value comes from."""

    name: str
    path: str = ""
    variable: str = ""

    def describe(self) -> str:
        if self.variable and self.path:
            return f"{self.variable} in {abbreviated(self.path)}"
        if self.variable:
            return f"{self.variable} in the {self.name}"
        return abbreviated(self.path) or "the default"


def environment_layer(variables: Mapping[str, str]) -> Layer:
    """Return variables as a layer."""
    return Layer("environment", "", {"env": dict(variables)})


def file_layers(name: str, paths: Iterable[str]) -> list[Layer]:
    """Return settings files as layers. As in Claude Code, one that cannot be parsed holds nothing."""
    return [Layer(name, path, overloop.readable_settings(path)) for path in dict.fromkeys(paths)]


def own_layers(sources: Iterable[str] = SETTING_SOURCES) -> list[Layer]:
    """Return the user's and the project's settings that apply in this folder, weakest first."""
    users = overloop.settings_path(None)
    here = os.path.abspath(".claude")
    paths = {
        "user": [users],
        "project": [os.path.join(here, "settings.json")],
        "local": [os.path.join(here, "settings.local.json"), overloop.settings_path(".")],
    }
    state = os.path.join(os.path.expanduser(os.environ.get("CLAUDE_CONFIG_DIR") or "~"), ".claude.json")
    layers = [Layer("global config", state, {"env": overloop.readable_settings(state).get("env")})]
    for source in SETTING_SOURCES:
        if source in sources:
            unread = [path for path in paths[source] if path not in [layer.path for layer in layers]]
            layers += file_layers(f"{source} settings", unread)
    return layers


def managed_layers() -> list[Layer]:
    """Return the settings files that an administrator keeps. They win over all others."""
    return file_layers("managed settings", overloop.managed_settings_paths())


def installed_libs(layers: list[Layer]) -> dict[str, Layer]:
    """Return the folders from which the settings already start overloop, each with the settings that do."""
    libs = {}
    for layer in layers:
        for event, _, entry in overloop.own_entries(layer.settings, overloop.ClaudeCode()):
            if event == "PreToolUse":
                libs[str(entry["args"][-1])] = layer
    return libs


@contextmanager
def own_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Give this process just these of overloop's variables for a while."""

    def replace(wanted: Mapping[str, str]) -> None:
        for name in KNOWN_VARIABLES:
            os.environ.pop(name, None)
            if name in wanted:
                try:
                    os.environ[name] = wanted[name]
                except ValueError:  # JSON can hold characters that a variable cannot.
                    os.environ[name] = printable(wanted[name])

    before = dict(os.environ)
    try:
        replace(variables)
        yield
    finally:
        replace({})
        os.environ.update(before)


def meant_variable(name: str) -> str:
    """Return the variable of overloop's that an unknown name is a slip for, if it is one."""
    if not name.upper().startswith(PREFIX):
        return "".join(difflib.get_close_matches(name.upper(), KNOWN_VARIABLES, 1, ALIKE_IN_WHOLE))
    endings = [known.removeprefix(PREFIX) for known in KNOWN_VARIABLES]
    ending = name.upper().removeprefix(PREFIX)
    if alike := difflib.get_close_matches(ending, endings, 1, ALIKE_AFTER_PREFIX):
        return PREFIX + alike[0]
    return overloop.nearest(name, BUDGET_VARIABLES) if BUDGET_WORDS.intersection(ending.split("_")) else ""


class View:
    """The configuration as a hook sees it under some layers, which are given weakest first."""

    def __init__(self, layers: list[Layer]) -> None:
        self.layers = layers
        self.variables = {name: value for layer in layers for name, value in layer.variables().items()}
        self.givers = {name: layer for layer in layers for name in layer.variables()}
        for lib in installed_libs(layers):  # An installed hook remembers its data folder.
            self.variables[HOME_VARIABLE] = self.variables.get(HOME_VARIABLE) or os.path.dirname(lib)
        with own_variables(self.variables):
            self.home = overloop.home()
            self.file = overloop.home("config.json")
            self.config, problems = overloop.load_config()
            self.stored: Json | None = None  # None if the file cannot be parsed.
            with suppress(OverloopError, OSError):
                self.stored = overloop.read_config_file()
        self.problems = [self.with_place(problem) for problem in problems]
        self.notes: list[str] = []
        for name, layer in self.givers.items():
            if name not in KNOWN_VARIABLES and self.variables[name]:
                self.check_name(name, layer)

    def with_place(self, problem: str) -> str:
        """Say where the value that a problem is about was given."""
        name = problem.partition(" ")[0]
        if name in self.givers:
            return f"in {self.givers[name].place()}, {problem}"
        return f"in config.json, {problem}" if name in OPTIONS else problem

    def check_name(self, name: str, layer: Layer) -> None:
        """Report a variable that looks like overloop's and is not. One far from all of them may be a script's own."""
        unknown = f"{layer.place()} has the unknown variable {name[:60]}"
        if meant := meant_variable(name):
            self.problems.append(f"{unknown}; the nearest is {meant}")
        elif name.upper().startswith(PREFIX):
            self.notes.append(f"{unknown}, which is ignored; the nearest is {overloop.nearest(name, KEY_OF)}")

    def value(self, key: str) -> Any:
        return getattr(self.config, key)

    def variable_for(self, key: str) -> str:
        """Name the variable that decides a key, if one does."""
        names = [name for name in KEY_OF if KEY_OF[name] == key and self.variables.get(name)]
        return names[-1] if names else ""

    def source(self, key: str) -> Source:
        """Tell where the value in force comes from."""
        if name := self.variable_for(key):
            given, source = self.variables[name], Source(self.givers[name].name, self.givers[name].path, name)
        elif self.stored is None:
            return Source("fallback" if self.value(key) != OPTIONS[key][0] else "default")
        elif self.stored.get(key) is None:
            return Source("default")
        else:
            given, source = self.stored[key], Source("config.json", self.file)
        try:
            overloop.parse_option(key, given)
        except ValueError:
            return Source("default")
        return source


def view_from_here() -> View:
    """Return what the hook sees when Claude Code is started from this shell, in this folder."""
    return View([environment_layer(os.environ), *own_layers(), *managed_layers()])


# ---- config: editing the file's text

# A string, a sign, or a bare word. That also takes the bare `off` and `False` that config.json may hold.
TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\[\],:]|[^\s{}\[\],:"]+')
ENCODING_AFTER = {codecs.BOM_UTF8: "utf-8", codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}


@dataclass
class Member:
    """Where a key and its value stand in the text of a JSON object."""

    key: str
    start: int
    key_end: int
    value_start: int
    end: int


def members_of(text: str) -> list[Member]:
    """Find the outermost keys in a text that is known to parse."""
    members: list[Member] = []
    tokens: list[re.Match[str]] = []
    depth = 0
    for token in list(TOKEN.finditer(text))[1:]:
        if depth == 0 and token[0] in (",", "}") and tokens:
            key, _, value = tokens[:3]
            members.append(Member(json.loads(key[0]), key.start(), key.end(), value.start(), tokens[-1].end()))
            tokens = []
            continue
        tokens.append(token)
        if token[0] in ("{", "["):
            depth += 1
        elif token[0] in ("}", "]"):
            depth -= 1
    return members


def space_before(text: str, place: int) -> str:
    """Return the white space that ends at a place."""
    return text[len(text[:place].rstrip()) : place]


def with_key(text: str, key: str, value: str) -> str:
    """Return the text with a key set. A new key goes last, laid out like the one before it."""
    members = members_of(text)
    if not members:
        line_end = "\r\n" if "\r\n" in text else "\n"
        return line_end.join(["{", f'  "{key}": {value}', "}", ""])
    if same := [member for member in members if member.key == key]:
        for member in reversed(same):
            text = text[: member.value_start] + value + text[member.end :]
        return text
    last = members[-1]
    colon = text[last.key_end : last.value_start]
    space = space_before(text, last.start) or colon.partition(":")[2]
    return f'{text[: last.end]},{space}"{key}"{colon}{value}{text[last.end :]}'


def without_key(text: str, key: str) -> str:
    """Return the text without a key, however often it appears."""
    while key in (keys := [member.key for member in members_of(text)]):
        members, index = members_of(text), keys.index(key)
        if index > 0:
            start, end = members[index - 1].end, members[index].end
        elif len(members) > 1:
            start, end = members[0].start, members[1].start
        else:
            start, end = text.index("{") + 1, text.rindex("}")
        text = text[:start] + text[end:]
    return text


def encoded_like(text: str, old: bytes) -> bytes:
    """Return text in the encoding of a file's old bytes, with its byte order mark if it had one."""
    for mark, encoding in ENCODING_AFTER.items():
        if old.startswith(mark):
            return mark + text.encode(encoding, "backslashreplace")
    return text.encode(overloop.encoding_of(old).removesuffix("-sig"), "backslashreplace")


def edit_file(key: str, value: str | None) -> bool:
    """Set a key in config.json to a JSON text, or with None take it out. Tell whether the file changed."""
    path = overloop.home("config.json")
    with overloop.lock(overloop.home("state", overloop.digest(path) + ".lock")):
        try:
            overloop.read_config_file()
        except OverloopError as error:
            raise OverloopError(f"{error}. Nothing was changed; correct the file first.") from None
        old = overloop.read_text(path)
        new = without_key(old, key) if value is None else with_key(old, key, value)
        if new == old:
            return False
        real, mode = os.path.realpath(path), 0o600
        if os.path.exists(real):
            if not os.access(real, os.W_OK):
                raise OverloopError(f"{real} is read-only. Nothing was changed.")
            mode = os.stat(real).st_mode & 0o7777
        overloop.write_file(real, [encoded_like(new, overloop.read_file(real))], mode, sync=True)
    return True


# ---- config: the command

VALUE_WIDTH = 34


def known_key(word: str) -> str:
    """Return the key that a word names, also as `budget-calls` or as its variable."""
    key = KEY_OF.get(word.upper(), word.lower().replace("-", "_"))
    if key not in OPTIONS:
        raise OverloopError(f"there is no key {word[:60]!r}; the nearest is {overloop.nearest(word, OPTIONS)!r}")
    return key


def readable(value: Any) -> str:
    """Return a value for a person to read, in a form that `config set` takes."""
    return as_text(value) or '""'


def print_values(view: View, keys: list[str]) -> None:
    """Print a table of keys. A long value goes on in the lines below."""
    rows = [("key", "value", "from")]
    for key in keys:
        source = view.source(key)
        rows.append((key, readable(view.value(key)), source.name))
    key_width = max(len(row[0]) for row in rows)
    for key, value, origin in rows:
        first, *rest = textwrap.wrap(printable(value), VALUE_WIDTH, break_on_hyphens=False) or [""]
        print(f"{key:<{key_width}}  {first:<{VALUE_WIDTH}}  {origin}")
        for line in rest:
            print(f"{'':<{key_width}}  {line}")


def print_places(view: View, keys: list[str]) -> None:
    """Print the files and variables behind the table's last column."""
    missing = "" if os.path.exists(view.file) else " (not made yet)"
    tell(f"config.json: {abbreviated(view.file)}{missing}", "  ")
    sources = [source for source in map(view.source, keys) if source.variable]
    for layer in view.layers:
        names = ", ".join(source.variable for source in sources if view.givers[source.variable] is layer)
        if names:
            text = f"{names} in {layer.place()}" if layer.path else names
            tell(f"{layer.name}: {text}", "  ")


def describe_setting(view: View, key: str) -> Json:
    """Return one key's part of the JSON report."""
    source = view.source(key)
    return {
        "value": view.value(key),
        "default": OPTIONS[key][0],
        "source": source.name,
        "path": source.path or None,
        "variable": source.variable or None,
    }


def print_report(view: View, keys: list[str]) -> None:
    """Print the values in force as JSON."""
    settings = {key: describe_setting(view, key) for key in keys}
    overloop.print_json({"file": view.file, "settings": settings, "problems": view.problems + view.notes})


def show(names: list[str], in_json: bool) -> None:
    """Print every value in force, or those of some keys."""
    keys = [known_key(name) for name in names] or list(OPTIONS)
    view = view_from_here()
    if in_json:
        print_report(view, keys)
        return
    print_values(view, keys)
    print()
    print_places(view, keys)
    for problem in view.problems + view.notes:
        print()
        tell(f"Problem: {problem}.", "  ")


def parse_value(key: str, words: list[str]) -> Any:
    """Return the value that was typed for a key. A list may be given as several words."""
    if len(words) > 1 and not isinstance(OPTIONS[key][0], list):
        raise OverloopError(f"{key} takes one value; put it in quotes if it has spaces")
    given = words if len(words) > 1 else words[0]
    try:
        return overloop.parse_option(key, given)
    except ValueError as error:
        raise OverloopError(f"{key} must be {error}, not {as_json(given)[:60]}. Nothing was changed.") from None


def set_key(names: list[str]) -> tuple[str, str]:
    """Store a value. Return its key, and what was done."""
    if len(names) == 1:
        names = names[0].split("=", 1)
    if len(names) < 2:
        raise OverloopError("`config set` needs a key and a value, as in `config set mode warn`")
    key = known_key(names[0])
    value = as_json(parse_value(key, names[1:]))
    path = abbreviated(overloop.home("config.json"))
    return key, f"Set {key} to {value} in {path}." if edit_file(key, value) else f"{key} is already {value} in {path}."


def unset_key(names: list[str]) -> tuple[str, str]:
    """Take a key out, even a misspelt one. Return the key, and what was done."""
    if len(names) != 1:
        raise OverloopError("`config unset` takes one key, as in `config unset mode`")
    path = abbreviated(overloop.home("config.json"))
    if edit_file(names[0], None):
        return names[0], f"Took {names[0]} out of {path}."
    key = known_key(names[0])
    return key, f"Took {key} out of {path}." if edit_file(key, None) else f"{key} is not in {path}."


def overrides(view: View, key: str) -> Iterator[str]:
    """Say what keeps the file that was just edited from deciding a key here."""
    if os.path.realpath(view.file) != os.path.realpath(overloop.home("config.json")):
        yield f"the hook reads {view.file} here. To edit that file, set {HOME_VARIABLE} to its folder."
    if name := view.variable_for(key):
        place = view.givers[name].place()
        yield f"{name} in {place} overrides the file, so {key} is {readable(view.value(key))} here."


def configure(args: Namespace, config: Config) -> int:
    """Show, set or unset the settings."""
    if args.action == "show":
        show(args.names, args.json)
        return 0
    key, done = set_key(args.names) if args.action == "set" else unset_key(args.names)
    view = view_from_here()
    if args.json:
        print_report(view, [key] if key in OPTIONS else [])
    else:
        tell(done)
    for problem in [*overrides(view, key), *view.problems, *view.notes]:
        warn(problem)
    return 0


# ---- run: Claude Code's command line

NO_HOOKS = "turns Claude Code's hooks off"
ELSEWHERE = "hands the job to another process, which `run` cannot watch"
REFUSED_OPTIONS = {
    **dict.fromkeys(["--bare", "--safe-mode"], NO_HOOKS),
    **dict.fromkeys(["--bg", "--background", "--cloud", "--remote", "--environment", "--desktop"], ELSEWHERE),
}
NO_TRANSCRIPT_OPTION, NO_TRANSCRIPT_VARIABLE = "--no-session-persistence", "CLAUDE_CODE_SKIP_PROMPT_HISTORY"
NAME_OF_CLAUDE = re.compile(r"claude\S*", re.IGNORECASE)
# In these rules one leading slash stands for the folder of the settings file.
RULE_FROM_FILE = re.compile(r"^(Read|Edit|Write|MultiEdit|NotebookEdit|NotebookRead|Glob|Grep)\(/(?!/)")


class Command:
    """A command line that starts Claude Code, perhaps through a program such as `npx` or `timeout`."""

    def __init__(self, words: list[str]) -> None:
        named = [index for index, word in enumerate(words) if NAME_OF_CLAUDE.fullmatch(os.path.basename(word))]
        ends = [index for index, word in enumerate(words) if word == "--" and index > min(named, default=0)]
        end = min(ends, default=len(words))
        self.names_claude = bool(named)
        self.words = words[:end]
        self.rest = words[end:]  # After its own `--`, Claude Code reads no option.

    def has(self, option: str) -> bool:
        return any(word.partition("=")[0] == option for word in self.words)

    def split_off(self, option: str) -> tuple[str | None, list[str]]:
        """Return the last value of an option, and the words without that option."""
        value, others = None, []
        words = iter(self.words)
        for word in words:
            if word.startswith(option + "="):
                value = word.partition("=")[2]
            elif word != option:
                others.append(word)
            elif (value := next(words, None)) is None:
                raise OverloopError(f"{option} needs a value")
        return value, others

    def value_of(self, option: str) -> str | None:
        return self.split_off(option)[0]

    def with_settings(self, path: str) -> list[str]:
        """Return the whole command with other settings. Claude Code takes only one --settings."""
        return [*self.split_off("--settings")[1], "--settings", path, *self.rest]

    def sources(self) -> Iterable[str]:
        """Name the settings files that Claude Code will load."""
        if self.has("--restricted"):
            return []
        chosen = self.value_of("--setting-sources")
        return SETTING_SOURCES if chosen is None else chosen.replace(",", " ").split()

    def settings_in(self, option: str) -> Layer:
        """Return the settings that an option gives, as JSON or as a file."""
        given = self.value_of(option) or "{}"
        if given.lstrip().startswith("{"):
            return Layer(f"{option} option", "", overloop.parse_object(given, option))
        if not os.path.exists(given) or os.path.isdir(given):
            raise OverloopError(f"{option}: there is no file {given}")
        return Layer(f"{option} option", given, overloop.parse_object(overloop.read_text(given), given))


def anchor_rules(settings: Json, folder: str) -> None:
    """Rewrite the permission rules that start from a settings file's folder, so that they hold in another file."""
    drive, rest = os.path.splitdrive(folder)
    root = re.sub(r"[*?\[\]]", r"\\\g<0>", rest.replace(os.sep, "/").rstrip("/"))
    root = f"/{drive[0].lower()}{root}" if drive.endswith(":") else drive.replace(os.sep, "/")[1:] + root
    for kind in ("allow", "ask", "deny"):
        rules = field(settings.get("permissions"), kind, list)
        for index, rule in enumerate(rules):
            if isinstance(rule, str):
                rules[index] = RULE_FROM_FILE.sub(lambda start: f"{start[1]}(/{root}/", rule)


def anchor_sandbox(settings: Json, folder: str) -> None:
    """Do the same for the sandbox's relative paths."""

    def anchored(item: Any) -> Any:
        if isinstance(item, list):
            return [anchored(each) for each in item]
        if isinstance(item, dict) and "path" in item:
            return {**item, "path": anchored(item["path"])}
        if isinstance(item, str) and item and not item.startswith("~"):
            return os.path.join(folder, item.removeprefix("./"))
        return item

    filesystem = field(settings.get("sandbox"), "filesystem", dict)
    credentials = field(settings.get("sandbox"), "credentials", dict)
    for paths in [*filesystem.values(), credentials.get("files")]:
        if isinstance(paths, list):
            paths[:] = anchored(paths)


# ---- run: what would leave a job unguarded

BUDGETS = {"budget_calls": "call", "budget_tokens": "token"}
# What makes a job bounded. These are fixed when it starts, so that it cannot edit its way out.
PINNED_KEYS = ("mode", *BUDGETS)


def view_for_job(command: Command, given: Layer) -> View:
    """Return what the job's hook will see. A variable that `run` is given wins over the settings files."""
    own = {name: value for name, value in os.environ.items() if name in KNOWN_VARIABLES and value}
    managed = command.settings_in("--managed-settings")
    managed.name = "managed settings"
    files = own_layers(command.sources())
    return View([environment_layer(os.environ), *files, environment_layer(own), given, managed, *managed_layers()])


def is_on(view: View, variable: str) -> bool:
    """Tell whether one of Claude Code's variables is set to yes."""
    return view.variables.get(variable, "").strip().lower() in overloop.YES


def last_to_set(layers: list[Layer], key: str) -> tuple[Any, str]:
    """Return the value of one of Claude Code's settings, and where it is given."""
    values = [(layer.settings[key], layer.place()) for layer in layers if key in layer.settings]
    return values[-1] if values else (None, "")


def hooks_turned_off(command: Command, view: View) -> Iterator[str]:
    """Find the options, variables and settings under which Claude Code would not run the job's hooks."""
    for option, effect in REFUSED_OPTIONS.items():
        if command.has(option):
            yield f"{option} {effect}; leave it out"
    for name in overloop.OFF_VARIABLES:
        if is_on(view, name):
            yield f"{name} in {view.givers[name].place()} {NO_HOOKS}; unset it"
    disabled, place = last_to_set(view.layers, "disableAllHooks")
    if disabled:
        yield f"disableAllHooks in {place} {NO_HOOKS}; take that key out"
    managed = [layer for layer in view.layers if layer.name == "managed settings"]
    for key in ("allowManagedHooksOnly", "strictPluginOnlyCustomization"):
        locked, place = last_to_set(managed, key)
        covers_hooks = "hooks" in locked if isinstance(locked, list) else bool(locked)
        if covers_hooks and not installed_libs(managed):
            yield f"{key} in {place} keeps Claude Code from running the job's hooks; ask your administrator"


def guards_turned_off(command: Command, view: View) -> Iterator[str]:
    """Find what in overloop's own settings would leave the job without a guard or a budget."""
    for problem in view.problems:  # Less what the hook would do about it, since no hook will run.
        yield problem.removesuffix(f"; {overloop.UNREADABLE_CONFIG}").partition("; using ")[0]
    if view.value("mode") == "off":
        yield f"mode is off, from {view.source('mode').describe()}; set OVERLOOP_MODE=deny for this job"
    if view.config.budget_tokens:
        uncounted = "leaves no transcript, from which budget_tokens is counted; drop it, or use budget_calls"
        if command.has(NO_TRANSCRIPT_OPTION):
            yield f"{NO_TRANSCRIPT_OPTION} {uncounted}"
        if is_on(view, NO_TRANSCRIPT_VARIABLE):
            yield f"{NO_TRANSCRIPT_VARIABLE} {uncounted}"


def own_code() -> bytes:
    """Return the source of the hook."""
    return overloop.read_file(overloop.__file__)


def clashing_installs(view: View) -> Iterator[str]:
    """Find an installed overloop of another release. Two releases would undo each other's record of the session."""
    this_release = f'__version__ = "{overloop.__version__}"'.encode()
    for lib, layer in installed_libs(view.layers).items():
        code = overloop.read_file(os.path.join(lib, "overloop.py"))
        if code and (this_release not in code or JOB_VARIABLE.encode() not in code):
            yield (
                f"{layer.place()} starts another release of overloop, and the two would undo each other's counts; "
                "run `install` from this copy, or leave that file out with --setting-sources"
            )


def unwritable_data(view: View) -> Iterator[str]:
    """Find out whether the hook can keep its counts."""
    try:
        overloop.make_folder(os.path.join(view.home, "state"))
        for folder in (view.home, os.path.join(view.home, "state")):
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        yield f"the hook cannot write to {view.home} ({error.strerror}); set {HOME_VARIABLE} to a folder that it can"


def cautions(command: Command, view: View) -> Iterator[str]:
    """Say what makes the job less bounded than it may seem."""
    if not command.names_claude:
        yield f"the job is guarded only if {command.words[0]} passes the added --settings option on to Claude Code"
    yield from view.notes
    for key in PINNED_KEYS:
        source = view.source(key)
        if source.variable and source.name != "environment":
            yield f"{key} is {readable(view.value(key))}, from {source.describe()}"
    if view.config.mode == "warn":
        yield "mode is warn, so nothing will stop this job, not even a budget"


# ---- run: the job's files


def hook_folder(view: View, folder: str) -> str:
    """Return a folder with this very code: the installed one, so that Claude Code starts one hook, or a copy."""
    for lib in installed_libs(view.layers):
        if lib == os.path.join(view.home, "lib") and overloop.read_file(os.path.join(lib, "overloop.py")) == own_code():
            return lib
    overloop.write_file(os.path.join(folder, "lib", "overloop.py"), [own_code()])
    return os.path.join(folder, "lib")


def job_variables(view: View, log: str) -> dict[str, str]:
    """Return the variables that hold the job's hook to this view."""
    variables = {name: view.variables[name] for name in KEY_OF if view.variables.get(name)}
    variables |= {PREFIX + key.upper(): as_text(view.value(key)) for key in PINNED_KEYS}
    variables[overloop.OUTPUT_VARIABLE] = view.variables.get(overloop.OUTPUT_VARIABLE) or overloop.OUTPUT_LENGTH
    return {**variables, HOME_VARIABLE: view.home, JOB_VARIABLE: log}


def part_of(holder: Json, key: str, kind: type) -> Any:
    """Return an object or a list in the settings, which is made if it is not there."""
    if not isinstance(holder.setdefault(key, kind()), kind):
        raise OverloopError(f"--settings: {key!r} must be {'an object' if kind is dict else 'a list'}")
    return holder[key]


class Job:
    """The temporary files through which one command is guarded, and through which its hook reports."""

    def __init__(self, view: View, folder: str, log: BinaryIO) -> None:
        self.log = log  # It is held open, so that it can be read even if the job deletes it.
        self.settings_file = os.path.join(folder, "settings.json")
        self.lib = hook_folder(view, folder)
        self.variables = job_variables(view, log.name)
        self.registration = overloop.ClaudeCode().registration(overloop.stable_python(), self.lib, None)

    def write_settings(self, given: Layer) -> None:
        """Write the user's own settings with overloop added."""
        settings = json.loads(json.dumps(given.settings))
        if given.path:
            folder = os.path.dirname(os.path.realpath(given.path))
            anchor_rules(settings, folder)
            anchor_sandbox(settings, folder)
        for event, matcher, entry in self.registration.entries:
            group = {"matcher": matcher, "hooks": [entry]} if matcher else {"hooks": [entry]}
            part_of(part_of(settings, "hooks", dict), event, list).append(group)
        with own_variables(self.variables):
            part_of(part_of(settings, "permissions", dict), "allow", list).append(overloop.spill_rule())
        part_of(settings, "env", dict).update(self.variables)
        settings["disableAllHooks"] = False  # So that the job cannot set it in a file of the project.
        overloop.write_file(self.settings_file, [json.dumps(settings).encode()])

    def test_hook(self) -> None:
        """Refuse to go on unless the hook's very command blocks a loop."""
        if problem := overloop.self_test(overloop.ClaudeCode(), self.registration):
            raise OverloopError(problem)

    def rows(self) -> list[Json]:
        """Return what the hook has reported so far."""
        self.log.seek(0)
        return [row for row in map(overloop.parse_row, self.log) if row]

    def is_intact(self) -> bool:
        return all(map(os.path.exists, [self.log.name, self.settings_file, os.path.join(self.lib, "overloop.py")]))


@contextmanager
def new_job(view: View) -> Iterator[Job]:
    """Make a job's files in a private folder, and delete them afterwards."""
    folder = tempfile.mkdtemp(prefix="overloop-job-")
    try:
        with open(os.path.join(folder, "report.jsonl"), "x+b") as log:
            yield Job(view, folder, log)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


# ---- run: the process

# Claude Code starts its first hook within a second or two. This allows for a loaded machine.
SILENT_SECONDS = 30.0
PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")


class Relay:
    """Passes this process's signals on to a child, also those that come while it is being started."""

    def __init__(self) -> None:
        self.child: subprocess.Popen[bytes] | None = None
        self.early: list[int] = []
        numbers = [getattr(signal, name) for name in PASSED_ON if hasattr(signal, name)]
        heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # `nohup` must hold.
        self.old_handlers = {number: signal.signal(number, self.receive) for number in heeded}

    def receive(self, number: int, frame: object = None) -> None:
        if not self.child:
            self.early.append(number)
        elif os.name != "nt":  # There the console gives Ctrl+C to the child as well.
            self.child.send_signal(number)

    def attach(self, child: subprocess.Popen[bytes]) -> None:
        self.child = child
        for number in self.early:
            self.receive(number)

    def close(self) -> None:
        for number, handler in self.old_handlers.items():
            signal.signal(number, handler)


def start(words: list[str], job: Job) -> subprocess.Popen[bytes]:
    """Start the command with this process's own streams, and any other files that the shell opened for it."""
    program = shutil.which(words[0]) if os.name == "nt" else None  # Only this finds npm's claude.cmd.
    try:
        return subprocess.Popen([program or words[0], *words[1:]], env={**os.environ, **job.variables}, close_fds=False)
    except FileNotFoundError:
        raise OverloopError(f"there is no program {words[0]!r}; install it, or give its full path") from None
    except OSError as error:
        raise OverloopError(f"{words[0]!r} cannot be run: {error.strerror}") from None


def wait_for(child: subprocess.Popen[bytes], job: Job) -> int:
    """Wait for the command, and return its exit code as a shell would. Speak up early if its hook is silent."""
    try:
        child.wait(SILENT_SECONDS)
    except subprocess.TimeoutExpired:
        if not job.rows():
            warn(f"WARNING: no hook has run in {SILENT_SECONDS:g} s, so this job is NOT GUARDED so far.")
    code = child.wait()
    return code if code >= 0 else 128 - code


# ---- run: the command

HALTED, REFUSED = 3, 2
COUNTED = {
    "loops": ("loop", "found"),
    "loops_blocked": ("call", "blocked"),
    "loop_warnings": ("warning", "given"),
    "reads_blocked": ("re-read", "blocked"),
    "outputs_trimmed": ("output", "trimmed"),
}
NEVER_RAN = (
    "WARNING: the hook never ran, so this job was NOT GUARDED and had no budget. Claude Code started no session, was "
    "not passed the added --settings option, or dropped those settings, as it does if one of yours is invalid."
)


def ends_the_job(halt: Json) -> bool:
    """Tell a halt of the job from that of a looping subagent, after which the job goes on."""
    return not halt.get("subagent") or halt.get("guard") == "budget"


def describe_counts(rows: list[Json]) -> str:
    """Say what the guards did."""
    sums: Counter[str] = Counter()
    for row in rows:
        sums.update({name: field(row.get("counts"), name, int) for name in COUNTED})
    parts = [f"{counted(sums[name], noun)} {verb}" for name, (noun, verb) in COUNTED.items() if sums[name] > 0]
    return ", ".join(parts) or "no loop found and nothing trimmed"


def describe_budgets(view: View) -> str:
    """Say which budgets held."""
    limits = [counted(view.value(key), unit) for key, unit in BUDGETS.items() if view.value(key)]
    if not limits or view.config.mode == "warn":
        return "no budget"
    return "a budget of " + " and ".join(limits)


def this_copy() -> str:
    """Return a command that runs this code. The launcher will not do if it belongs to another release."""
    if overloop.read_file(overloop.home("lib", "overloop.py")) in (b"", own_code()):
        return overloop.own_command()
    return shlex.join([sys.executable, os.path.abspath(sys.argv[0])])


def summary(job: Job, view: View) -> Iterator[str]:
    """Say how the job went."""
    rows = job.rows()
    if not job.is_intact():
        yield "WARNING: overloop's files were deleted while the job ran, so it may NOT have been GUARDED to its end."
    elif any("session" in row for row in rows):
        yield f"guarded with {describe_budgets(view)}; {describe_counts(rows)}."
    elif not rows:
        yield NEVER_RAN
    if faults := [field(row, "fault") for row in rows if "fault" in row]:
        log = abbreviated(os.path.join(view.home, "errors.log"))
        yield (
            f"WARNING: the hook logged {counted(len(faults), 'fault')} in {log}, and a call that meets one is NOT "
            f"GUARDED. The last was: {faults[-1]}"
        )
    halts = [row for row in rows if "halt" in row]
    if of_subagents := [halt for halt in halts if not ends_the_job(halt)]:
        yield f"halted {counted(len(of_subagents), 'subagent')}: {of_subagents[-1]['halt']}"
    if of_job := [halt for halt in halts if ends_the_job(halt)]:
        yield f"HALTED the job: {of_job[-1]['halt']}"
    if halts:
        yield f"to see why, run: {this_copy()} why --session {shlex.quote(halts[-1]['session'])}"


def guard(command: Command, given: Layer, view: View) -> int:
    """Run a command under the hook, and report on it."""
    with closing(Relay()) as relay, new_job(view) as job:
        job.write_settings(given)
        job.test_hook()
        for caution in cautions(command, view):
            warn(caution + ".")
        child = start(command.with_settings(job.settings_file), job)
        relay.attach(child)
        code = wait_for(child, job)
        for paragraph in summary(job, view):
            warn(paragraph)
        was_halted = any("halt" in row and ends_the_job(row) for row in job.rows())
    return HALTED if was_halted else code


def run(args: Namespace, config: Config) -> int:
    """Guard one job, with no install. Exit 3 if it was halted, 2 if it was not started, and otherwise as it did."""
    if not args.command:
        raise OverloopError('`run` needs a command, as in: run -- claude -p "Fix the build."')
    try:
        command = Command(args.command)
        given = command.settings_in("--settings")
        view = view_for_job(command, given)
        obstacles = [
            *hooks_turned_off(command, view),
            *guards_turned_off(command, view),
            *clashing_installs(view),
            *unwritable_data(view),
        ]
        if not obstacles:
            return guard(command, given, view)
    except OverloopError as error:
        obstacles = [str(error)]
    for obstacle in obstacles:
        warn(obstacle.removesuffix(".") + ".")
    warn("the job was not started.")
    return REFUSED
