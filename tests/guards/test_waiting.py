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
