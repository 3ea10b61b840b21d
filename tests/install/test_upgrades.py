"""Upgrades from the earlier releases' own code."""

import json
import re
import sys

import pytest
from releases import COMMITS, install_release
from support import Agent, configure, install, posix_only, report, run, transcript_rows, write_rows

import overloop

every_release = pytest.mark.parametrize("version", COMMITS)


def registered(settings_file):
    entry = json.loads(settings_file.read_bytes())["hooks"]["PreToolUse"][-1]["hooks"][0]
    return [entry["command"], *entry["args"]]


def touch(agent, numbers):
    return [agent.bash(f"touch {number}").ran for number in numbers]


@every_release
@pytest.mark.parametrize("replaces_entries", [True, False], ids=["new entries", "old entries"])
def test_a_budget_of_calls_survives_an_upgrade_in_mid_run(version, replaces_entries, settings_file, tmp_path):
    install_release(version, tmp_path / "old")
    configure(budget_calls=3)
    agent = Agent(command=registered(settings_file))
    agent.prompt()
    assert touch(agent, "ab") == [True, True]
    command = install()
    agent.command = command if replaces_entries else agent.command
    assert touch(agent, "cd") == [True, False]
    agent.prompt()
    assert touch(agent, "e") == [True]


@every_release
def test_a_budget_of_tokens_survives_it_too(version, settings_file, tmp_path):
    install_release(version, tmp_path / "old")
    configure(budget_tokens=1000)
    agent = Agent(command=registered(settings_file))
    agent.base["transcript_path"] = str(transcript := write_rows(tmp_path / "session.jsonl", []))
    agent.prompt()

    def runs_after(requests):
        calls = [("Bash", {"command": "ls"}, "")] * requests
        write_rows(transcript, transcript_rows(calls, start=2 * 10**9, usage={"input_tokens": 300}))
        return touch(agent, [requests]) == [True]

    assert runs_after(2)
    agent.command = install()
    assert runs_after(3)
    assert not runs_after(4)


@posix_only
@pytest.mark.parametrize(("version", "options"), [("0.1.0", []), ("0.2.0", ["--project"])])
def test_every_fix_that_doctor_names_upgrades(version, options, data, tmp_path, pyz):
    install_release(version, tmp_path / "old", *options)

    def fixes():
        checks = json.loads(run(sys.executable, pyz, "doctor", "--json").stdout)["checks"]
        return {each["fix"] for each in checks if each["fix"].startswith("run `")}

    commands = {re.search("`(.+?)`", fix)[1] for fix in fixes()}
    assert commands
    for command in commands:
        typed = f"python3 {pyz} {command}" if command.startswith("install") else command
        assert run("sh", "-c", typed).returncode == 0
        assert run(data / "bin" / "overloop", "--version").stdout == run(sys.executable, pyz, "--version").stdout
        assert fixes() == set()


def test_doctor_knows_a_newer_release_by_its_numbers(data):
    install()
    code = data / "lib" / "overloop.py"
    code.write_bytes(code.read_bytes().replace(f'"{overloop.__version__}"'.encode(), b'"0.100.0"'))
    (note,) = [check for check in report("doctor")["checks"] if check["name"] == "version"]
    assert note["fix"].startswith("upgrade this copy")


@posix_only
def test_a_plain_install_keeps_the_other_agents_entries_working(home, tmp_path):
    for name in ("codex", "copilot"):
        install_release("0.2.0", tmp_path / "old", "--agent", name)
    install()
    for name in ("codex", "copilot"):
        checks = report("doctor", "--agent", name)["checks"]
        assert [each["name"] for each in checks if each["state"] != "ok"] == ["trust"] * (name == "codex")
        assert "the hook blocked a test loop" in [each["detail"] for each in checks]
