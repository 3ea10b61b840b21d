"""The oldest and the newest Python that overloop supports, and one that is too old."""

import json
import os
import re

import pytest
from support import ROOT, TOOLS, Agent, install, need, run

pytestmark = pytest.mark.system
OLDEST, NEWEST, TOO_OLD = "3.9", "3.15", "3.8"


def python(version):
    path = TOOLS / f"python-{version}" / "bin" / "python"
    need(path.exists(), f"Python {version} is not in .tools; .ci/run installs it")
    return path


@pytest.mark.parametrize("versions", [(OLDEST, NEWEST), (NEWEST, OLDEST)], ids="-then-".join)
def test_two_pythons_share_a_session(versions):
    _, *arguments = install()
    first, second = (Agent(command=[python(version), *arguments]) for version in versions)
    assert first.fail() + second.fail() + first.fail() + second.fail() == ["", "", "deny", "deny"]


@pytest.mark.parametrize("version", [OLDEST, NEWEST])
def test_an_ordinary_call_does_not_import_json(version):
    """The json package, with the `re` that it needs, takes about as long to import as Python takes to start."""
    _, *arguments = install()
    Agent(command=[python(version), *arguments]).prompt()
    call = {"tool_name": "Bash", "tool_input": {"command": "echo é"}, "tool_use_id": "1"}
    for fields in (
        {"hook_event_name": "UserPromptSubmit", "prompt": "Start."},
        {"hook_event_name": "PreToolUse", **call},
        {"hook_event_name": "PostToolUse", **call, "tool_response": {"stdout": "é", "interrupted": False}},
        {"hook_event_name": "PostToolBatch", "tool_calls": [{**call, "tool_response": "é"}]},
    ):
        event = json.dumps({"session_id": "session", "cwd": os.getcwd(), **fields}).encode()
        timings = run(python(version), "-X", "importtime", *arguments, stdin=event).stderr.decode()
        imported = re.findall(r"\| +(\S+)$", timings, re.MULTILINE)
        assert "overloop" in imported
        assert "json" not in imported


@pytest.mark.parametrize("arguments", [["install"], ["hook"]], ids=" ".join)
@pytest.mark.parametrize("program", ["overloop.py", "dist/overloop.pyz"])
def test_a_python_that_is_too_old_is_told_which_is_needed(program, arguments, pyz, home):
    done = run(python(TOO_OLD), ROOT / program, *arguments)
    (line,) = done.stderr.decode().splitlines()
    assert f"Python {OLDEST}" in line
    assert TOO_OLD in line
    assert done.returncode != 0
    assert os.listdir(home) == []
    assert (arguments, done.returncode) != (["hook"], 2), "Claude Code would block every call"
