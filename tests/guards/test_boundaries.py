"""Both sides of the guards' limits, and details of their wording, where a small slip would otherwise go unseen."""

import json

import pytest
from support import FAILURE, LONG, Agent, configure, report, totals

import overloop
from overloop_extras.agents.codex.adapter import HOST as CODEX

pytestmark = pytest.mark.usefixtures("clock")


def look_around(agent, calls, name="src"):
    for number in range(calls):
        agent.bash(f"ls {name}{number}", f"{name}{number}.py")


# Loops


def test_a_cycles_message_quotes_its_last_failure_with_the_call_that_met_it(agent):
    for _ in range(2):
        agent.edit(old="x", new="y")
        agent.bash("pytest", "Exit code 1\nKeyError: 'y'")
        agent.edit(old="y", new="x")
        agent.bash("mypy", "Exit code 1\nerror: x is not defined")
    result = agent.edit(old="x", new="y")
    assert result.action == "deny"
    assert 'In each, Bash `mypy` fails: "error: x is not defined"' in result.context


@pytest.mark.parametrize(("between", "action"), [(20, "warn"), (21, "")])
def test_one_failure_is_counted_over_the_last_24_calls(agent, between, action):
    agent.fail("make -j1")
    look_around(agent, between)
    assert [agent.fail(f"make -j{n}")[0] for n in (2, 3, 4)] == ["", "", action]


def test_why_names_the_latest_of_the_attempts_that_met_one_failure(agent):
    assert [agent.fail(f"make -j{n}")[0] for n in range(4)] == ["", "", "", "warn"]
    assert report("why")["finding"]["title"] == "`make -j3` met a failure that has come back 4 times."


def test_a_rejection_is_quoted_by_its_first_line(agent):
    results = [agent.edit(rejected="String to replace not found.\nString: x") for _ in range(3)]
    assert 'has been rejected 3 times: "String to replace not found."' in results[2].context


def test_a_block_after_one_attempt_can_be_overruled(agent):
    configure(loop_threshold=2)
    assert agent.fail(times=2) == ["", "deny"]
    assert agent.bash("make deploy", "Deployed.", description="again: the target exists now").ran
    assert totals()["overruled"] == 1


def test_a_count_of_no_errors_leaves_an_acknowledgement_patient(agent):
    assert [agent.bash("./import-next", "Done: 0 errors").action for _ in range(8)] == [""] * 8


@pytest.mark.parametrize(("later_lines", "action"), [(3999, "warn"), (4000, "")])
def test_the_last_4000_lines_are_no_news(agent, later_lines, action):
    configure(similarity="off")
    agent.bash("cat a", "the oldest line")
    agent.bash("cat b", "\n".join(f"b{n}" for n in range(later_lines)))
    assert [agent.bash(f"head -{n} a", "the oldest line").action for n in range(1, 10)] == [""] * 8 + [action]


def test_the_name_of_an_argument_is_quoted_up_to_40_characters(agent):
    results = [agent.call("mcp__db__put", {"k" * 5000: 1}, "No such column", failed=True) for _ in range(3)]
    assert f'`{{"{"k" * 40}":1}}`' in results[2].context


def test_the_parent_learns_of_a_subagent_that_was_halted_for_rejected_calls(agent):
    helper = Agent(agent="helper")
    assert [helper.edit(rejected="String not found").action for _ in range(8)][-1] == "halt"
    result = agent.bash("ls", "a.py")
    assert "was stopped before it finished" in result.context
    assert "rejected 8 times" in result.person


def test_where_no_hook_can_halt_the_person_is_told_once_that_a_budget_is_spent(project):
    configure(budget_calls=1)

    def start(number):
        call = {"tool_name": "Bash", "tool_input": {"command": f"ls {number}"}, "tool_use_id": f"id{number}"}
        payload = {"session_id": "session", "cwd": str(project), "hook_event_name": "PreToolUse", **call}
        return json.loads(overloop.respond(json.dumps(payload).encode(), CODEX).stdout)

    _, second, third = map(start, range(3))
    assert "is spent. Codex cannot be stopped by a hook, so interrupt it." in second["systemMessage"]
    assert third["hookSpecificOutput"]["permissionDecision"] == "deny"
    assert "systemMessage" not in third


def test_a_history_that_must_shrink_gives_up_its_oldest_third_until_nothing_is_left():
    history = overloop.History()
    for number in range(7):
        step = overloop.Step()
        step.number = number
        step.input = {"command": "make"}
        history.steps.append(step)
    kept = []
    for _ in range(5):
        history.shrink()
        kept.append([step.number for step in history.steps])
    assert kept == [[0, 1, 2, 3, 4, 5, 6], [3, 4, 5, 6], [5, 6], [6], []]


# Reads and output


@pytest.mark.parametrize(("context", "action"), [(79999, "deny"), (80000, "")])
def test_an_old_fetch_is_blocked_only_if_it_is_over_a_fortieth_of_the_context(agent, project, context, action):
    row = {"type": "assistant", "message": {"usage": {"cache_read_input_tokens": context}}}
    (project / "session.jsonl").write_text(json.dumps(row) + "\n")
    agent.base["transcript_path"] = str(project / "session.jsonl")
    page_of_2000_tokens = "word" * 2000
    agent.call("WebFetch", {"url": "https://example.com"}, page_of_2000_tokens)
    look_around(agent, 5)
    assert agent.call("WebFetch", {"url": "https://example.com"}, page_of_2000_tokens).action == action


def test_an_output_is_shown_again_when_the_call_has_failed_in_between(agent):
    assert [agent.bash("./report", text).shown for text in (LONG, FAILURE, LONG)] == [LONG, FAILURE, LONG]


def test_a_note_replaces_only_an_output_that_is_longer(agent):
    def second_showing(size):
        return [agent.bash(f"head -c {size} a", "x" * size).shown for _ in range(2)][1]

    note = second_showing(1000)
    assert note.startswith("overloop: ")
    assert [second_showing(len(note)), second_showing(len(note) + 1)] == ["x" * len(note), note]
