"""What 0.1.0 wrote and promised still works. These tests use only the command line and the hook's stdin."""

import itertools
import json
import os
import re
import sys
from pathlib import Path

import pytest
from support import ROOT, run

RELEASED = Path(__file__).parent / "released" / "0.1.0"
SETTINGS = ["merged", "with-model", "created"]
REPORTS = sorted(path.stem for path in (RELEASED / "reports").iterdir())
# Fields whose keys are data, such as a project's path, and a call's own arguments.
OPEN_MAPS = ("projects", "input")
CALL_IDS = itertools.count()


def released(name):
    """Return the text of a released file, with this test's paths in it."""
    text = (RELEASED / name).read_text("utf-8")
    for neutral in ("/opt/python/bin/python3", "/opt/semantic/bin/python"):
        text = text.replace(neutral, json.dumps(sys.executable)[1:-1])

    def at_home(match):
        return json.dumps(str(Path.home().joinpath(*match[1].split("/"))))[1:-1]

    return re.sub(r"/home/user([\w./-]*)", at_home, text)


def restore(name, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(released(name).encode())


def printed_then(name):
    return json.loads(released(f"reports/{name}.json"))["output"]


def python(code, *arguments, **options):
    """Run code that can import the source tree."""
    return run(sys.executable, "-c", code, *arguments, env={**os.environ, "PYTHONPATH": str(ROOT)}, **options)


def overloop(*arguments):
    return python("import sys, overloop; sys.exit(overloop.main())", *arguments)


def succeed(*arguments):
    done = overloop(*arguments)
    assert (done.returncode, done.stderr.decode()) == (0, ""), done.stdout.decode()
    return done.stdout.decode()


def document(*arguments):
    return json.loads(succeed(*arguments, "--json"))


@pytest.fixture
def stored(data, project):
    """The data folder and the project, as 0.1.0 left them."""
    for source, target in (("data", data), ("project", project)):
        for path in (RELEASED / source).rglob("*.*"):
            restore(path.relative_to(RELEASED), target / path.relative_to(RELEASED / source))
    for row in printed_then("spills")["spills"] + printed_then("incidents")["incidents"]:
        os.utime(row["path"], (row["time"], row["time"]))


def entries(settings, event, tool=""):
    """Return overloop's entries that Claude Code would run for an event."""
    groups = [
        group for group in settings["hooks"].get(event, []) if not tool or re.search(group.get("matcher", ""), tool)
    ]
    return [entry for group in groups for entry in group["hooks"] if entry["command"] != "my-own-hook"]


class Session:
    """Sends events to the entries in a settings file, as Claude Code would."""

    def __init__(self, settings_file):
        self.settings = json.loads(settings_file.read_bytes())
        self.send("SessionStart", source="startup")
        self.send("UserPromptSubmit", prompt="Start.")

    def send(self, event, **fields):
        payload = {"session_id": "s", "prompt_id": "p", "cwd": os.getcwd(), "hook_event_name": event, **fields}
        answer = {}
        for entry in entries(self.settings, event, fields.get("tool_name", "")):
            done = run(entry["command"], *entry["args"], stdin=json.dumps(payload).encode())
            assert (done.returncode, done.stderr) == (0, b"")
            answer.update(json.loads(done.stdout or "{}").get("hookSpecificOutput", {}))
        return answer

    def call(self, tool, tool_input, shown, response=None):
        """Play a call, which fails if it has no response. Return "deny", a replaced response, or None."""
        call = {"tool_name": tool, "tool_input": tool_input, "tool_use_id": f"id{next(CALL_IDS)}"}
        before, outcome = self.send("PreToolUse", **call), None
        if before.get("permissionDecision") == "deny":
            shown, outcome = f"PreToolUse:{tool} hook error: {before['permissionDecisionReason']}", "deny"
        elif response is None:
            self.send("PostToolUseFailure", error=shown, **call)
        else:
            outcome = self.send("PostToolUse", tool_response=response, **call).get("updatedToolOutput")
        self.send("PostToolBatch", tool_calls=[{**call, "tool_response": shown}])
        return outcome

    def fail(self, times):
        return [self.call("Bash", {"command": "make deploy"}, "Exit code 2\nNo rule") for _ in range(times)]

    def succeed(self, command, text):
        return self.call("Bash", {"command": command}, text, {"stdout": text, "stderr": "", "interrupted": False})

    def edit(self, number):
        edit = {"file_path": os.path.abspath("Makefile"), "old_string": f"v{number}", "new_string": f"v{number + 1}"}
        return self.call("Edit", edit, "The file has been updated.", {"filePath": edit["file_path"]})


def build_log():
    return released("data/spill/" + printed_then("spills")["spills"][0]["id"] + ".txt")


@pytest.mark.parametrize("name", SETTINGS)
def test_an_upgrade_leaves_one_entry_for_each_event(name, settings_file):
    restore(f"settings/{name}.json", settings_file)
    events = set(json.loads(settings_file.read_bytes())["hooks"])
    succeed("install")
    settings = json.loads(settings_file.read_bytes())
    assert events <= set(settings["hooks"])
    assert {len(entries(settings, event)) for event in settings["hooks"]} == {1}
    assert settings["permissions"]["allow"].count("Read(~/.overloop/spill/**)") == 1
    assert ("my-own-hook" in settings_file.read_text()) is (name != "created")
    assert Session(settings_file).fail(3) == [None, None, "deny"]
    assert document("doctor")["ok"]


@pytest.mark.parametrize("upgraded", [False, True])
@pytest.mark.parametrize("name", SETTINGS)
def test_uninstall_takes_out_all_that_was_added(name, upgraded, settings_file):
    restore(f"settings/{name}.json", settings_file)
    if upgraded:
        succeed("install")
    succeed("uninstall")
    if name == "created":
        assert not settings_file.exists()
    else:
        assert json.loads(settings_file.read_bytes()) == json.loads(released("settings/before.json"))


@pytest.mark.parametrize("name", ["merged", "with-model"])
def test_new_code_runs_behind_the_released_entries(name, settings_file):
    """An upgrade in one place replaces the code behind the entries in every other place."""
    succeed("install")
    restore(f"settings/{name}.json", settings_file)
    session = Session(settings_file)
    for number in range(9):
        assert (session.fail(1), session.edit(number)) == ([None], None)
    assert session.fail(3) == [None, None, "deny"]
    assert "overloop:" in session.succeed("make", build_log())["stdout"]
    stats = document("stats")
    assert stats["installed"]
    assert [stats["totals"][count] for count in ("loops_blocked", "halts", "outputs_trimmed")] == [1, 0, 1]


def counts_kept(then, now):
    """Compare the counts. What counts as saved may be reckoned anew, but for the trim that is stored here."""
    exact = {name: count for name, count in then.items() if "saved" not in name}
    return {name: now[name] for name in exact} == exact


@pytest.mark.parametrize("ledger", ["data/ledger.jsonl", "ledger-folded.jsonl"])
def test_the_ledger_keeps_every_count(ledger, data, settings_file):
    restore(ledger, data / "ledger.jsonl")
    then, now = printed_then("stats"), document("stats")
    assert counts_kept(then["totals"], now["totals"]) and now["damaged_lines"] == 0
    for table in ("guards", "projects"):
        assert set(now[table]) == set(then[table])
        assert all(counts_kept(then[table][name], now[table][name]) for name in then[table])
    assert now["guards"]["trim"]["chars_saved"] == then["guards"]["trim"]["chars_saved"]
    assert document("stats", "--session", "session-loop")["totals"]["loops_blocked"] == 4
    succeed("install")
    Session(settings_file).fail(3)
    assert document("stats")["totals"]["loops_blocked"] == then["totals"]["loops_blocked"] + 1


@pytest.mark.parametrize("kind", ["spills", "incidents"])
def test_stored_records_are_listed_as_they_were(stored, kind):
    then, now = printed_then(kind)[kind], document(kind)[kind]
    assert [{key: row[key] for key in then[0]} for row in now] == then


def test_a_spill_comes_back_whole(stored):
    spill = printed_then("spills-show")
    assert succeed("spills", "show", spill["id"]) == spill["text"] == document("spills", "show", spill["id"])["text"]


@pytest.mark.parametrize("name", ["incidents-show", "incidents-show-budget"])
def test_an_incident_opens_whole(stored, name):
    then = printed_then(name)
    now = document("incidents", "show", then["id"])
    assert {key: now[key] for key in then} == then
    assert then["steps"][-1]["input"]["command"] in succeed("incidents", "show", then["id"])
    succeed("incidents", "export", then["id"], "-o", "again.json")
    succeed("eval", "again.json")


def test_an_incident_with_a_negative_time_opens(stored):
    (row,) = [row for row in printed_then("incidents")["incidents"] if row["session"] == "session-clock"]
    assert "make release" in succeed("incidents", "show", row["id"])
    succeed("incidents", "export", row["id"], "-o", "again.json")
    succeed("eval", "again.json")


def test_exported_cases_keep_their_results(stored):
    done = overloop("eval", "case.json", "budget-case.json", "wrong-block.json", "--json")
    assert [case["result"] for case in json.loads(done.stdout)["cases"]] == ["pass", "pass", "fail"]


def fields(value, path=""):
    """Return each place in a JSON document, with the kind of value that is there."""
    kind = "number" if type(value) in (int, float) else type(value).__name__
    found = {(path, kind)}
    if isinstance(value, dict):
        for key, item in value.items():
            found |= fields(item, f"{path}.{'*' if path.endswith(OPEN_MAPS) else key}")
    elif isinstance(value, list):
        for item in value:
            found |= fields(item, f"{path}[]")
    return found


@pytest.mark.parametrize("name", REPORTS)
def test_a_report_keeps_every_field(stored, name):
    then = json.loads(released(f"reports/{name}.json"))
    if name == "doctor":
        succeed("install")
    done = overloop(*then["arguments"])
    assert done.returncode == then["exit_code"], done.stderr.decode()
    now = json.loads(done.stdout)
    assert now["version"] == 1
    assert fields(then["output"]) - fields(now) == set()


def test_every_metric_keeps_its_name_and_type(stored):
    then = [line for line in released("stats.prom").splitlines() if "HELP" not in line]
    kept = {line for line in then if line.startswith("# TYPE") or "_total " in line}
    now = succeed("stats", "--prometheus")
    assert len(kept) == 15 and kept <= set(now.splitlines())
    assert re.search(r"^overloop_chars_saved -?\d+$", now, re.MULTILINE)


FILTERS = "--since 2000-01-01 --project . --project --session session-"


@pytest.mark.parametrize(
    "line",
    [
        "--version",
        "install --dry-run",
        "install --project --dry-run",
        "install --project .",
        "uninstall --project . --purge",
        f"stats {FILTERS}",
        "stats --line --since today",
        "stats --prometheus --since 7d",
        f"spills list {FILTERS}",
        "spills prune --all --dry-run --since 12h",
        f"incidents list {FILTERS}",
        "incidents export 7e46 --expect none -o case.json --force",
        "incidents export 7e46 --expect catch --output new.json",
        "alert --window 30m --threshold 1 --min-runs 20 --project . --session s",
        "scan transcript.jsonl --top 3",
        "plot transcript.jsonl --output plot.svg",
        "download-model --help",
        "hook --help",
    ],
)
def test_released_flags_are_taken(stored, line):
    done = overloop(*line.split())
    assert done.returncode == 0, done.stderr.decode()


@pytest.mark.parametrize("place", ["file", "variables"])
def test_released_config_keys_are_taken(place, data, settings_file, monkeypatch):
    if place == "file":
        restore("config.json", data / "config.json")
    else:
        for key, value in json.loads(released("config.json")).items():
            if key != "version":
                monkeypatch.setenv(f"OVERLOOP_{key.upper()}", value if isinstance(value, str) else json.dumps(value))
    succeed("install")
    assert document("doctor")["ok"]
    session = Session(settings_file)
    assert session.fail(4) == [None, None, None, "deny"]
    assert len(session.succeed("sh report.sh", build_log()[:5000])["stdout"]) <= 3000


def test_released_short_variables_are_taken(settings_file, monkeypatch):
    succeed("install")
    monkeypatch.setenv("OVERLOOP_DEDUP", "0")
    monkeypatch.setenv("OVERLOOP_TRUNCATE", "0")
    session = Session(settings_file)
    assert session.succeed("make", build_log()) is None
    assert [session.succeed("grep -r unit .", build_log()[:5000]) for _ in range(2)] == [None, None]


@pytest.mark.parametrize("start", ["overloop.hook()", "overloop.main(['hook'])"])
def test_released_python_names_answer_events(start):
    event = {"session_id": "s", "cwd": os.getcwd(), "hook_event_name": "UserPromptSubmit", "prompt": "Start."}
    assert python(f"import overloop; {start}", stdin=json.dumps(event).encode()).returncode == 0
    assert document("stats")["totals"]["runs"] == 1


def test_released_python_names_are_there():
    done = python("import overloop, overloop_semantic; print(overloop.__version__, callable(overloop_semantic.hook))")
    assert re.fullmatch(r"\d+\.\d+\.\d+ True", done.stdout.decode().strip())
