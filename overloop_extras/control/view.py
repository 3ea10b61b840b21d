"""The configuration as a hook will see it, and where each value comes from."""

from __future__ import annotations

import difflib
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import overloop
from overloop import OPTIONS, OverloopError, abbreviated, field, printable

if TYPE_CHECKING:
    from overloop import Json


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
