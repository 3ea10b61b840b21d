"""What `install` and `doctor` need to know of Copilot CLI."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import overloop
from overloop import Check, OverloopError, Registration, field
from overloop_extras.agents import entries
from overloop_extras.agents.copilot.adapter import EVENTS, FROM_PROJECT, HOST, copilot_home, users_hooks

if TYPE_CHECKING:
    from collections.abc import Iterator

    from overloop import Json

OFF_SWITCH = "disableAllHooks"
CLAUDE_SETTINGS = (".claude/settings.json", ".claude/settings.local.json")
# Copilot reads all of these in a project that the person has trusted.
PROJECT_SETTINGS = (".github/copilot/settings.json", ".github/copilot/settings.local.json", *CLAUDE_SETTINGS)


def registration(python: str, lib: str, project: str | None) -> Registration:
    """Describe the entries that start the hook. They get a file of their own."""
    path, arguments = users_hooks(), []
    if project is not None:
        path = os.path.join(overloop.repository_root(project), ".github", "hooks", "overloop.json")
        arguments = [FROM_PROJECT]
    stem = entries.script_stem(HOST.name, lib)
    entry = {
        "type": "command",
        "bash": entries.for_sh(stem, *arguments),
        "powershell": entries.for_powershell(stem, *arguments),
        "timeoutSec": entries.SECONDS,
    }
    wanted = Registration(path)
    wanted.entries = [(event, "", dict(entry)) for event in EVENTS]
    wanted.defaults = {"version": 1}
    wanted.files = entries.scripts(HOST.name, python, lib)
    return wanted


def self_test(wanted: Registration) -> tuple[list[str], list[Json]]:
    """Return the command that runs the user's entry as Copilot would, and a loop to play to it.

    A project's entry differs only in that it stands down where the user has one too.
    """
    listing = {"result_type": "success", "text_result_for_llm": "a.txt\n<shellId: 0 completed with exit code 0>"}
    loop = entries.small_loop({"tool_result": listing})
    stem = next(iter(wanted.files)).removesuffix(".cmd")
    if os.name == "nt":
        return ["cmd", "/d", "/c", "call", stem + ".cmd"], loop
    return ["/bin/sh", "-c", entries.for_sh(stem)], loop


def settings_in(path: str) -> Json:
    """Return what can be read of a settings file. Copilot puts lines of comment in its own."""
    try:
        lines = [line for line in overloop.read_text(path).split("\n") if not line.lstrip().startswith("//")]
        return overloop.parse_object("\n".join(lines), path)
    except (OverloopError, OSError):
        return {}


def is_trusted(folder: str) -> bool:
    """Tell whether the person has trusted a folder, or one above it."""
    trusted = field(settings_in(os.path.join(copilot_home(), "config.json")), "trustedFolders", list)

    def spelt(path: str) -> str:
        return os.path.normcase(os.path.join(os.path.realpath(path), ""))

    return any(spelt(folder).startswith(spelt(other)) for other in trusted if isinstance(other, str))


def check_switches(own_file: str, repository: str) -> Iterator[Check]:
    """Find the settings that turn hooks off."""
    in_project = [os.path.join(repository, name) for name in PROJECT_SETTINGS] if is_trusted(repository) else []
    for path in (own_file, *in_project):
        if settings_in(path).get(OFF_SWITCH) is True:
            yield Check("switch", "fault", f"{path} turns the hooks off", f"take {OFF_SWITCH} out of it")
    users = os.path.join(copilot_home(), "settings.json")
    if settings_in(users).get(OFF_SWITCH) is True:  # Copilot 1.0.102 runs the user's hooks all the same.
        yield Check("switch", "note", f"{users} asks Copilot CLI to run no hooks", f"take {OFF_SWITCH} out of it")


def check_claude_entries(repository: str) -> Iterator[Check]:
    """Find entries for Claude Code that Copilot would run without their arguments, and deny calls when they fail."""
    for path in (os.path.join(repository, name) for name in CLAUDE_SETTINGS):
        own = overloop.own_entries(settings_in(path), overloop.ClaudeCode())
        if any("bash" not in entry for _, _, entry in own):
            detail = f"the entries that an earlier overloop put in {path} make Copilot CLI deny some calls"
            yield Check("project", "fault", detail, f"run `{overloop.own_command()} install --project` there")


def checks(wanted: Registration) -> list[Check]:
    """Check that Copilot would run the hook."""
    found = []
    repository = overloop.repository_root(os.getcwd())
    if wanted.path != users_hooks():
        repository = os.path.dirname(os.path.dirname(os.path.dirname(wanted.path)))
        if is_trusted(repository):
            found.append(Check("trust", "ok", f"Copilot CLI trusts {repository}"))
        else:
            detail = f"Copilot CLI skips the hooks of {repository}, as you have not trusted that folder"
            found.append(Check("trust", "fault", detail, "start `copilot` there, and trust the folder for good"))
    return [*found, *check_switches(wanted.path, repository), *check_claude_entries(repository)]
