"""`overloop run`, with a stand-in for Claude Code."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    ROOT,
    cli,
    configure,
    flowing,
    install,
    need,
    posix_only,
    run,
    transcript_rows,
    write_json,
    write_rows,
)
from wine import PYTHON_FOLDER, Wine, windows_path

import overloop
from overloop_extras.control.command_line import CommandLine

if sys.platform == "linux":
    import client

RUN = [sys.executable, ROOT / "overloop.py", "run", "--"]
MANUAL = (ROOT / "docs" / "unattended.md").read_text("utf-8")

# The stand-in runs Python code. `hook` sends an event to the entries in its --settings, as Claude Code would.
STAND_IN = """
import json, os, signal, subprocess, sys, time
path = sys.argv[sys.argv.index("--settings") + 1]
settings = json.load(open(path))

def hook(name, raw=None, **fields):
    event = raw or json.dumps({"session_id": "job", "cwd": os.getcwd(), "hook_event_name": name, **fields})
    entry = settings["hooks"][name][-1]["hooks"][0]
    subprocess.run([entry["command"], *entry["args"]], input=event.encode(), capture_output=True, check=True)

def calls(number, **fields):
    for n in range(number):
        hook("PreToolUse", tool_name="Bash", tool_input={"command": f"touch {n}"}, tool_use_id=str(n), **fields)

open("started", "w").close()
exec(sys.argv[1])
"""
STARTS = "hook('SessionStart', source='startup')\n"


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    """The folder for temporary files."""
    folder = tmp_path / "temp"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def claude(tmp_path):
    (tmp_path / "claude.py").write_text(STAND_IN)
    return [sys.executable, tmp_path / "claude.py"]


@pytest.fixture
def job(claude):
    return lambda code="", *words, **options: run(*RUN, *claude, STARTS + code, *words, **options)


@pytest.fixture
def refusal(job, project):
    def refused(*words):
        done = job("", *words)
        assert (done.returncode, done.stdout) == (2, b"")
        assert not (project / "started").exists()
        assert flowing(done.stderr).endswith("the job was not started.")
        return flowing(done.stderr)

    return refused


def settings_given(job, *words):
    return json.loads(job("print(json.dumps(settings))", *words).stdout)


# ---- The process


def test_streams_and_the_exit_code_pass_through(job, temp):
    done = job("os.write(1, sys.stdin.buffer.read()); os.write(2, b'mine'); sys.exit(7)", stdin=b"\xff\x00in")
    assert (done.returncode, done.stdout) == (7, b"\xff\x00in")
    assert flowing(done.stderr).startswith("mineoverloop: guarded with no budget; no loop found and nothing trimmed.")
    assert list(temp.iterdir()) == []


def test_words_reach_the_command_as_they_were_typed(job):
    words = ["-p", "$HOME; `x` é", "", "--json", "--help"]
    assert json.loads(job("print(json.dumps(sys.argv[2:-2]))", *words).stdout) == words


def test_what_follows_the_commands_own_dashes_is_its_prompt(job):
    seen = json.loads(job("print(json.dumps(sys.argv[2:]))", "-p", "--", "--bare").stdout)
    assert seen[:2] + seen[3:] == ["-p", "--settings", "--", "--bare"]


def test_a_launchers_dashes_are_not_claude_codes():
    command = CommandLine(["npx", "--", "@anthropic-ai/claude-code", "--bare"])
    assert command.has("--bare")
    assert command.with_settings("file")[-2:] == ["--settings", "file"]


@posix_only
def test_other_open_files_pass_through(job):
    reading, writing = os.pipe()
    job(f"os.write({writing}, b'seen')", pass_fds=[writing])
    os.close(writing)
    with open(reading, "rb") as pipe:
        assert pipe.read() == b"seen"


@posix_only
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP"])
def test_a_signal_reaches_the_command_which_may_finish_its_work(claude, temp, name):
    code = f"signal.signal(signal.{name}, lambda *_: sys.exit(9)); print(flush=True)\n"
    code += "for _ in range(1200): time.sleep(0.1)"  # Python holds back a signal that comes just as a sleep begins.
    number = getattr(signal, name)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    heed = {"preexec_fn": lambda: signal.signal(number, signal.SIG_DFL)}  # The tests may run under nohup.
    with subprocess.Popen([*RUN, *claude, STARTS + code], **pipes, **heed) as process:
        process.stdout.readline()
        process.send_signal(number)
        assert b"overloop: guarded" in process.stderr.read()
    assert process.returncode == 9
    assert list(temp.iterdir()) == []


@posix_only
def test_nohup_still_holds(claude):
    done = run("nohup", *RUN, *claude, "print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)")
    assert done.stdout == b"True\n"


@posix_only
def test_a_killed_command_exits_as_in_a_shell(job):
    assert job("os.kill(os.getpid(), signal.SIGKILL)").returncode == 137


@posix_only
def test_a_halt_exits_3_even_if_no_one_reads_the_summary(claude):
    configure(budget_calls=1)
    with subprocess.Popen([*RUN, *claude, STARTS + "calls(2)"], stderr=subprocess.PIPE) as process:
        process.stderr.close()
    assert process.returncode == 3


@pytest.mark.parametrize(("words", "cause"), [([], "needs a command"), (["no-such-claude"], "there is no program")])
def test_a_missing_command(words, cause, temp):
    done = run(*RUN, *words)
    assert done.returncode == 2
    assert cause in flowing(done.stderr)
    assert list(temp.iterdir()) == []


# ---- The summary


@pytest.mark.parametrize("who", ["", ", agent_id='helper'"])
def test_a_spent_budget_exits_3(job, who):
    configure(budget_calls=2)
    done = job(f"calls(3{who})")
    assert done.returncode == 3
    assert "guarded with a budget of 2 calls" in flowing(done.stderr)
    assert "HALTED the job" in flowing(done.stderr)


def test_the_manual_shows_a_real_summary(job, monkeypatch):
    monkeypatch.setenv("OVERLOOP_BUDGET_CALLS", "300")
    usage = {"input_tokens": 20000, "output_tokens": 100}
    rows = transcript_rows([("Bash", {"command": "make deploy"}, "Exit code 2")] * 6, start=2 * 10**9, usage=usage)
    for row in rows:
        row["message"]["model"] = "claude-sonnet-4-6"
    write_rows(Path("job.jsonl"), rows)
    fails = """hook("UserPromptSubmit", prompt="Go.", transcript_path="job.jsonl")\nfor n in "123456":
        use = {"tool_name": "Bash", "tool_input": {"command": "make deploy"}, "tool_use_id": n}
        hook("PreToolUse", **use)
        if n in "12":
            hook("PostToolUseFailure", **use, error="Exit code 2\\nmake: no rule")
        hook("PostToolBatch", tool_calls=[{**use, "tool_response": "Exit code 2\\nmake: no rule"}])"""
    shown = flowing(re.search(r"```text\n(.*?)overloop why", MANUAL, re.DOTALL)[1])
    assert flowing(job(fails).stderr).startswith(shown)


def test_a_pause_does_not_reach_a_job(job):
    configure(budget_calls=1)
    assert cli("pause").code == 0
    assert job("calls(2)").returncode == 3


def test_it_says_when_the_hook_never_ran(claude):
    done = run(*RUN, *claude, "pass")
    assert done.returncode == 0
    assert "NOT GUARDED and had no budget" in flowing(done.stderr)
    assert b"guarded with" not in done.stderr


def test_it_says_at_once_when_the_command_may_not_be_claude_code():
    assert "guarded only if" in flowing(run(*RUN, sys.executable, "-c", "'claude -p hello'").stderr)


def test_it_says_so_without_waiting_for_the_end(claude):
    impatient = "import overloop, overloop_extras.control.job as job; job.SILENT_SECONDS = 0.01; overloop.main()"
    command = [sys.executable, "-c", impatient, "run", "--", *claude, "sys.stdin.read()"]
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=env) as process:
        assert b"no hook has run" in process.stderr.readline()
        assert process.poll() is None


@pytest.mark.logs_errors
def test_it_says_when_the_hook_logged_a_fault(job):
    said = flowing(job("hook('PreToolUse', raw='{')").stderr)
    assert "WARNING: the hook logged 1 fault" in said
    assert "unreadable event" in said


def test_it_says_when_the_job_deleted_its_files(job):
    said = flowing(job("import shutil; shutil.rmtree(os.path.dirname(path))").stderr)
    assert "may NOT have been GUARDED" in said
    assert "guarded with" not in said


def test_a_halt_is_not_lost_with_the_files(job):
    configure(budget_calls=1)
    assert job("calls(2); import shutil; shutil.rmtree(os.path.dirname(path), True)").returncode == 3


def test_it_says_that_a_budget_does_not_hold_in_warn_mode(job):
    configure(mode="warn", budget_calls=1)
    done = job("calls(3)")
    assert done.returncode == 0
    assert "not even a budget" in flowing(done.stderr)
    assert b"with no budget" in done.stderr


def test_it_says_when_a_project_takes_the_budget_away(job, project):
    configure(budget_calls=1)
    write_json(project / ".claude" / "settings.json", {"env": {"OVERLOOP_BUDGET_CALLS": "0"}})
    assert "budget_calls is 0, from OVERLOOP_BUDGET_CALLS in" in flowing(job().stderr)


def test_a_scripts_own_variable_is_only_noted(job, monkeypatch):
    monkeypatch.setenv("OVERLOOP_PYZ_URL", "https://example.com/overloop.pyz")
    done = job()
    assert done.returncode == 0
    assert "OVERLOOP_PYZ_URL, which is ignored" in flowing(done.stderr)


# ---- Refusals


@pytest.mark.parametrize("option", ["--bare", "--safe-mode", "--bg", "--cloud=task"])
def test_options_that_escape_the_hook(refusal, option):
    assert option.partition("=")[0] in refusal("-p", option)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("CLAUDE_CODE_SIMPLE", "1", "turns Claude Code's hooks off"),
        ("CLAUDE_CODE_SAFE_MODE", "true", "turns Claude Code's hooks off"),
        ("OVERLOOP_MODE", "off", "mode is off, from OVERLOOP_MODE"),
        ("OVERLOOP_BUDGET_CALLS", "lots", "must be a whole number"),
        ("OVERLOOP_BUDGET_CALL", "5", "the nearest is OVERLOOP_BUDGET_CALLS"),
        ("OVERLOOP_TOKEN_BUDGET", "5", "the nearest is OVERLOOP_BUDGET_TOKENS"),
        ("OVERLOOP_MAX_CALLS", "5", "the nearest is OVERLOOP_BUDGET_CALLS"),
    ],
)
def test_variables_that_would_leave_it_unguarded(refusal, settings_file, monkeypatch, name, value, cause):
    write_json(settings_file, {"env": {name: value}})
    assert cause in refusal()
    assert "settings.json" in refusal()
    settings_file.unlink()
    monkeypatch.setenv(name, value)
    assert refusal().count(cause) == 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"budget_calls": 5,}', "trailing comma"),
        ('{"budget_call": 5}', "the nearest is 'budget_calls'"),
        ('{"budget_calls": -1}', "budget_calls must be"),
        ('{"mode": "off"}', "mode is off"),
    ],
)
def test_a_bad_config(refusal, text, cause):
    overloop.write_file(overloop.home("config.json"), [text.encode()])
    said = refusal()
    assert cause in said
    assert "using" not in said
    assert "only warns" not in said


def test_a_token_budget_needs_a_transcript(refusal, job, monkeypatch):
    configure(budget_tokens="1M")
    assert "leaves no transcript" in refusal("--no-session-persistence")
    monkeypatch.setenv("CLAUDE_CODE_SKIP_PROMPT_HISTORY", "1")
    assert "leaves no transcript" in refusal()
    configure(budget_calls=5)
    assert job("", "--no-session-persistence").returncode == 0


def test_a_budget_in_dollars_needs_a_price_for_each_model_that_is_named(refusal, job, monkeypatch):
    configure(budget_usd=5)
    assert "budget_usd cannot count my-model, which has no price" in refusal("--model", "my-model")
    monkeypatch.setenv("ANTHROPIC_MODEL", "my-model")
    name, value = shlex.split(refusal().partition("as in ")[2].partition(". overloop:")[0])[0].split("=")
    assert "a budget of $5.00" in flowing(job("", "--model", "sonnet").stderr)
    monkeypatch.setenv(name, value)
    assert job().returncode == 0


def test_the_summary_names_a_model_that_turned_out_to_have_no_price(job):
    configure(budget_usd=5)
    rows = transcript_rows([("Bash", {"command": "ls"}, "a")], start=2 * 10**9, usage={"input_tokens": 900})
    rows[0]["message"]["model"] = "my-model"
    write_rows(Path("job.jsonl"), rows)
    said = flowing(job("hook('UserPromptSubmit', prompt='Go.', transcript_path='job.jsonl')").stderr)
    assert "used 1 call, 900 tokens and $0.00" in said
    assert "neither that figure nor budget_usd counts my-model" in said


def test_disable_all_hooks_counts_only_where_it_is_in_force(refusal, job, project):
    assert "disableAllHooks in the --settings option" in refusal("--settings", '{"disableAllHooks": true}')
    write_json(project / ".claude" / "settings.json", {"disableAllHooks": True})
    assert "disableAllHooks" in refusal()
    assert "disableAllHooks" in refusal("--setting-sources=user,project")
    assert job("", "--setting-sources", "user").returncode == 0
    assert job("", "--settings", '{"disableAllHooks": false}').returncode == 0


@pytest.mark.parametrize(
    "policy", [{"allowManagedHooksOnly": True}, {"strictPluginOnlyCustomization": ["hooks"]}, {"disableAllHooks": True}]
)
def test_managed_settings_that_keep_hooks_out(refusal, policy, claude, tmp_path):
    assert next(iter(policy)) in refusal("--managed-settings", json.dumps(policy))
    (tmp_path / "managed").mkdir()
    write_json(tmp_path / "managed" / "managed-settings.json", policy)
    assert next(iter(policy)) in cli("run", "--", *claude, "").err


def test_managed_settings_that_let_hooks_in(job):
    assert job("", "--managed-settings", '{"strictPluginOnlyCustomization": ["skills"]}').returncode == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--settings", "missing.json"], "there is no file missing.json"),
        (["--settings", '{"a": 1,}'], "trailing comma"),
        (["--settings", '{"hooks": []}'], "'hooks' must be an object"),
        (["--settings", "."], "--settings"),
        (["--settings"], "needs a value"),
    ],
)
def test_settings_that_cannot_be_kept(refusal, words, cause):
    assert cause in refusal(*words)


def test_a_data_folder_that_cannot_be_written(refusal, data):
    data.write_text("a file")
    assert "set OVERLOOP_HOME" in refusal()


def test_another_release_that_is_installed(job, data):
    install()
    (data / "lib" / "overloop.py").write_text('__version__ = "0.0.1"')
    configure(budget_calls=1)
    halted = job("calls(2)")
    assert halted.returncode == 3
    assert "overloop.py" in flowing(halted.stderr).partition("to see why")[2]


# ---- The settings


def test_the_users_settings_are_kept_whole(job, project):
    mine = {"model": "m", "env": {"A": "é"}, "permissions": {"allow": ["Bash"]}, "hooks": {"PreToolUse": [{"x": 1}]}}
    (project / "mine.json").write_bytes(json.dumps(mine, ensure_ascii=False).encode("utf-16"))
    merged = settings_given(job, "--settings", '{"model": "dropped"}', "--settings=mine.json")
    assert (merged["model"], merged["env"]["A"], merged["hooks"]["PreToolUse"][0]) == ("m", "é", {"x": 1})
    assert merged["permissions"]["allow"] == ["Bash", overloop.spill_rule()]


@posix_only
def test_the_settings_are_private_and_not_on_the_command_line(job):
    code = "print(oct(os.stat(path).st_mode & 0o777), *sys.argv[2:])"
    seen = job(code, "--settings", '{"env": {"TOKEN": "hunter2"}}').stdout
    assert seen.startswith(b"0o600 --settings /")
    assert b"hunter2" not in seen


@posix_only
def test_paths_that_start_at_the_settings_file_still_do(job, project):
    mine = {
        "permissions": {"deny": ["Edit(/a/**)", "Read(//etc/b)", "Read(./c)", "Bash(/bin/rm *)"]},
        "sandbox": {"filesystem": {"denyRead": ["./d", "/e", "~/f"]}, "credentials": {"files": [{"path": "g"}]}},
    }
    merged = settings_given(job, "--settings", write_json(project / "c[i]" / "mine.json", mine))
    assert merged["permissions"]["deny"] == [rf"Edit(/{project}/c\[i\]/a/**)", *mine["permissions"]["deny"][1:]]
    assert merged["sandbox"]["filesystem"]["denyRead"] == [f"{project}/c[i]/d", "/e", "~/f"]
    assert merged["sandbox"]["credentials"]["files"] == [{"path": f"{project}/c[i]/g"}]


def test_the_users_output_length_is_kept(job, settings_file):
    assert settings_given(job)["env"][overloop.OUTPUT_VARIABLE] == overloop.OUTPUT_LENGTH
    write_json(settings_file, {"env": {overloop.OUTPUT_VARIABLE: "9000"}})
    assert settings_given(job)["env"][overloop.OUTPUT_VARIABLE] == "9000"


def test_an_installed_hook_is_used_again_so_that_it_starts_once(job):
    installed = install()
    entry = settings_given(job)["hooks"]["PreToolUse"][0]["hooks"][0]
    assert [entry["command"], *entry["args"]] == installed


# ---- Windows Python, under Wine


@pytest.mark.system
def test_config_and_run_on_windows(claude, home, project, pyz, tmp_path, temp):
    need(shutil.which("wine") and PYTHON_FOLDER.is_dir(), "Wine or Windows Python is missing; .ci/run installs them")
    python = windows_path(PYTHON_FOLDER / "python.exe")
    here = {"cwd": windows_path(project), "env": {"USERPROFILE": windows_path(home), "TEMP": windows_path(temp)}}
    write_json(project / "mine.json", {"permissions": {"deny": ["Read(/a)"]}})
    code = STARTS + "calls(2); print(settings['permissions']['deny'][0])"
    (tmp_path / "wine").mkdir()
    with Wine(tmp_path / "wine", client.unshare()) as wine:
        assert wine.run(python, windows_path(pyz), "config", "set", "budget_calls", "1", **here).returncode == 0
        words = [python, windows_path(claude[1]), code, "--settings", "mine.json"]
        done = wine.run(python, windows_path(pyz), "run", "--", *words, **here)
    assert (done.returncode, flowing(done.stdout)) == (3, f"Read(//z{project}/a)"), done.stderr
    assert list(temp.iterdir()) == []
