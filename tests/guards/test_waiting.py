"""Polls, waits and scheduled prompts, which repeat on purpose."""

import pytest
from guarding import actions, all_ran, mcp
from support import configure, totals


def test_successful_waiting_also_gets_an_hour(agent, clock):
    actions = []
    for _ in range(125):
        actions.append(agent.bash("gh run view", "in progress").action)
        clock[0] += 30
    assert (actions.index("warn"), actions.index("deny")) == (10, 120)
    assert actions.count("warn") <= 5


def test_a_sleep_between_attempts_is_the_way_out(agent):
    agent.fail("curl localhost", times=3)
    for _ in range(5):
        agent.bash("sleep 2")
        assert agent.fail("curl localhost") == [""]


def test_an_mcp_job_that_says_it_is_running(agent):
    results = [mcp(agent, "status: running, call again. " + "detail " * 60, id=7) for _ in range(21)]
    assert (actions(results).index("warn"), actions(results).index("deny")) == (10, 20)


@pytest.mark.parametrize("command", ["sleep 30; gh pr checks 12", "gh pr checks 12"])
def test_a_paced_wait_for_ci_whatever_its_exit_code(agent, clock, command):
    results = []
    for _ in range(121):
        results.append(agent.bash(command, "Exit code 8\nbuild\tpending\t0\thttps://ci/1"))
        clock[0] += 30
    assert all_ran(results[:120])
    assert not results[120].ran


@pytest.mark.parametrize(
    "command",
    ["pytest tests/test_wait.py", "python watch.py", "pytest -k wait", "cat poll.log", "git commit -m 'no sleep now'"],
)
def test_a_files_name_does_not_make_a_wait(agent, command):
    assert agent.fail(command, times=3) == ["", "", "deny"]


@pytest.mark.parametrize(
    "command",
    [
        "./wait-for-it.sh db",
        "make && sleep 1",
        "tool wait job",
        "tool --wait",
        "python -c 'time.sleep(1)'",
        "Start-Sleep 1",
    ],
)
def test_a_program_that_waits_makes_a_wait(agent, command):
    assert agent.fail(command, times=9) == [""] * 9


@pytest.mark.parametrize("fields", [{}, {"source": "loop_wakeup"}], ids=["seen scheduled", "by source"])
def test_a_scheduled_prompt_whose_check_never_changes(agent, fields):
    configure(budget_calls=20)
    agent.prompt("Watch the deploy.")
    agent.call("CronCreate", {"prompt": "Other." if fields else "Check the deploy."}, "Scheduled")
    told, results = [], []
    for n in range(25):
        reply = agent.send("UserPromptSubmit", prompt="Check the deploy.", prompt_id=str(n), **fields)
        told += [(n, reply["systemMessage"])] if "systemMessage" in reply else []
        results.append(agent.bash("cat status", "deployed: 3 of 5"))
    assert [(n, "woken 10 times" in line) for n, line in told] == [(11, True)]
    assert actions(results).index("halt") == 19
    assert totals()["runs"] == 1


def test_wake_ups_that_bring_news_and_the_person_typing_the_same_words(agent):
    agent.call("CronCreate", {"prompt": "Check."}, "Scheduled")
    for n in range(15):
        assert "systemMessage" not in agent.prompt("Check.")
        agent.bash("cat status", f"deployed: {n}")
    agent.send("UserPromptSubmit", prompt="Check.", source="user")
    assert totals()["runs"] == 1


def test_a_sleep_lifts_a_block(agent):
    assert agent.fail(times=3)[2] == "deny"
    agent.bash("sleep 2")
    assert agent.fail() == [""]


def test_a_long_wait_is_not_advised_to_sleep(agent):
    warning = [agent.bash("sleep 1; cat status", "starting") for _ in range(11)][10]
    assert "Try something else, or end your turn" in warning.context


PADDING = "and so on\n" * 90


@pytest.mark.parametrize(
    ("tool", "tool_input", "text", "is_wait"),
    [
        ("Bash", {"command": "cat status"}, "pending", True),
        ("Bash", {"command": "./status"}, f"pending\n{PADDING}", True),
        ("Bash", {"command": "./status"}, "Exit code 1\npending", True),
        ("Bash", {"command": "curl localhost"}, f"Exit code 1\npending\n{PADDING[:300]}", True),
        ("ReadMcpResourceTool", {"uri": "job"}, f"pending\n{PADDING}", True),
        ("Bash", {"command": "./status"}, f"Exit code 1\npending\n{PADDING[:300]}", False),
        ("Bash", {"command": "cat job.py"}, f"pending\n{PADDING}", False),
        ("Bash", {"command": "grep pending job.py"}, "pending", False),
        ("Grep", {"pattern": "pending"}, "pending", False),
        ("Bash", {"command": "echo pending"}, "pending", False),
    ],
    ids=lambda value: str(value)[:25],
)
def test_pending_makes_a_wait_unless_it_is_merely_quoted(agent, tool, tool_input, text, is_wait):
    configure(dedup_enabled=False)
    results = [agent.call(tool, tool_input, text, failed=text.startswith("Exit code")) for _ in range(7)]
    assert all_ran(results) is is_wait


def test_differing_polls_that_fail_as_pending_are_no_one_error(agent):
    assert actions(agent.bash(f"./status {n}", "Exit code 1\npending") for n in range(6)) == [""] * 6


@pytest.mark.parametrize(
    "check",
    [
        lambda agent, n: agent.call("ScheduleWakeup", {"prompt": "Check.", "delay": n}, f"Wakes in {n} s"),
        lambda agent, n: agent.bash(f"grep -r name{n} src"),
        lambda agent, n: agent.bash("./poke"),
    ],
    ids=["the next alarm", "an empty search", "the same ok"],
)
def test_a_wake_up_is_idle_if_it_brings_only(agent, check):
    told = []
    for n in range(13):
        told.append(agent.send("UserPromptSubmit", prompt="Check.", source="loop_wakeup").get("systemMessage", ""))
        check(agent, n)
        agent.stop()
    assert "woken 10 times" in "".join(told)
