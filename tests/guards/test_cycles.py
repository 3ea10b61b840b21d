"""The `cycle` rule: several calls that come round with the same results."""

import pytest
from guarding import TEST_FAILS, actions


def test_edit_test_undo_test_with_blocks_ignored(agent):
    laps = 0
    results = []
    while "halt" not in results and laps < 10:
        laps += 1
        for old, new in ("xy", "yx"):
            results += [agent.edit(old=old, new=new).action, agent.bash("pytest", TEST_FAILS).action]
    assert "halt" in results
    assert laps <= 6


def test_two_commands_fail_in_turn(agent):
    errors = {"pytest": "error: no module named cart", "alembic upgrade": "error: no such revision"}
    results = [agent.bash(command, f"Exit code 1\n{error}") for _ in range(6) for command, error in errors.items()]
    assert "halt" in actions(results)
    blocked = [result.context for result in results if result.action == "deny"]
    assert {text.split("`")[1] for text in blocked} == set(errors)
    assert all(errors[text.split("`")[1]] in text for text in blocked)


@pytest.mark.usefixtures("clock")
def test_a_cycles_message_quotes_its_last_failure_with_the_call_that_met_it(agent):
    for _ in range(2):
        agent.edit(old="x", new="y")
        agent.bash("pytest", "Exit code 1\nKeyError: 'y'")
        agent.edit(old="y", new="x")
        agent.bash("mypy", "Exit code 1\nerror: x is not defined")
    result = agent.edit(old="x", new="y")
    assert result.action == "deny"
    assert 'In each, Bash `mypy` fails: "error: x is not defined"' in result.context
