"""The `cycle` rule: several calls that come round with the same results."""

import pytest
from guarding import TEST_FAILS, actions, mcp
from support import LONG, configure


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


def laps_until_blocked(lap):
    return next(number for number in range(1, 30) if "deny" in actions(lap()))


def test_edits_that_undo_each_other_with_no_test_between_are_doubtful(agent):
    assert laps_until_blocked(lambda: [agent.edit(old=old, new=new) for old, new in ("xy", "yx")]) == 6


def test_reads_within_a_lap_do_not_make_a_cycle_patient(agent):
    def lap():
        return [agent.edit(), *(agent.bash(f"ls {name}", name) for name in "abcd"), agent.bash("pytest", TEST_FAILS)]

    assert laps_until_blocked(lap) == 3


def test_a_cycles_message_counts_the_laps_and_quotes_no_failed_look(agent):
    for _ in range(3):
        results = [agent.edit(old="x", new="y"), agent.bash("ls gone", "Exit code 2\nno gone"), agent.edit(old="y")]
    assert "the same 2 calls have gone round 3 times" in results[0].context
    assert "Try a change that you have not tried yet" in results[0].context
    assert "fails" not in results[0].context


def test_at_the_lowest_threshold_one_lap_is_still_no_cycle(agent):
    configure(loop_threshold=2, dedup_enabled=False)
    results = [result for _ in range(3) for result in (agent.bash("curl localhost", LONG[:300]), agent.edit())]
    assert actions(results)[:5] == ["", "", "", "", "warn"]


def test_one_blocked_call_of_a_cycle_does_not_lift_the_block_on_another(agent):
    results = [agent.bash(name, f"Exit code 1\nerror: no {name}") for _ in range(5) for name in ("make", "tox")]
    assert [result.ran for result in results[6:]] == [False] * 4


def test_a_failure_in_the_words_of_another_calls_success_is_work(agent):
    for _ in range(3):
        success = mcp(agent, LONG[:300])
        mcp(agent, LONG[:300], tool="mcp__jobs__cancel", failed=True)
    assert "the same 2 calls have gone round" in success.context
