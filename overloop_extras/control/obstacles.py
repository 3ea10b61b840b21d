"""What would leave a job unguarded, or less bounded than it seems."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import overloop
from overloop_extras.control.command_line import (
    NO_HOOKS,
    NO_TRANSCRIPT_OPTION,
    NO_TRANSCRIPT_VARIABLE,
    REFUSED_OPTIONS,
    CommandLine,
)
from overloop_extras.control.config import readable
from overloop_extras.control.view import (
    HOME_VARIABLE,
    JOB_VARIABLE,
    KNOWN_VARIABLES,
    Layer,
    View,
    environment_layer,
    installed_libs,
    managed_layers,
    own_layers,
)

if TYPE_CHECKING:
    pass


BUDGETS = {"budget_calls": "call", "budget_tokens": "token"}
# What makes a job bounded. These are fixed when it starts, so that it cannot edit its way out.
PINNED_KEYS = ("mode", *BUDGETS)


def view_for_job(command: CommandLine, given: Layer) -> View:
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


def hooks_turned_off(command: CommandLine, view: View) -> Iterator[str]:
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


def guards_turned_off(command: CommandLine, view: View) -> Iterator[str]:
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


def cautions(command: CommandLine, view: View) -> Iterator[str]:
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
