"""The `similar` rule: reworded calls that get nowhere."""

from functools import partial

from guarding import first_told, look_around
from support import LONG, Agent, report

import overloop


def test_near_equal_calls_that_fail_in_different_ways_are_not_similar(agent):
    query = "how do I set the retry limit and timeout of this payment client library "
    errors = ["The server is over its quota", "No index has that name", "The query is too long"]
    results = [agent.call("WebSearch", {"query": f"{query}{n}"}, text, failed=True) for n, text in enumerate(errors)]
    assert [result.action for result in results] == [""] * 3


def test_similar_is_configurable(monkeypatch):
    def searches(session, count):
        agent, query = Agent(session), "how do I set the retry limit and timeout of this payment client library "
        return [agent.call("WebSearch", {"query": f"{query}{n}"}, "No results").action for n in range(count)]

    assert searches("a", 3) == ["", "", "warn"]
    assert report("incidents")["incidents"][0]["rule"] == "similar"
    for key, value in (("SIMILARITY", "off"), ("SIMILARITY_THRESHOLD", "0.99"), ("SIMILARITY_STEPS", "9")):
        with monkeypatch.context() as scoped:
            scoped.setenv("OVERLOOP_" + key, value)
            assert searches(key, 8) == [""] * 8


WORDS = "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen"
first_warning = partial(first_told, "nearly the same")


def test_near_equal_edits_that_work_are_not_similar(agent):
    assert first_warning(agent.edit(new=f"{WORDS} {n}") for n in range(5)) is None


def test_near_equal_edits_that_are_rejected_are(agent):
    assert first_warning(agent.edit(old=f"{WORDS} {n}", rejected=f"No {WORDS} {n}") for n in range(3)) == 3


def test_near_equal_acknowledgements_get_ten(agent):
    assert first_warning(agent.bash(f"./set {WORDS} {n}", "ok") for n in range(12)) == 10


def test_waits_of_differing_lengths_get_ten(agent):
    assert first_warning(agent.bash(f"sleep {n}; cat status", "starting") for n in range(12)) == 10


def test_another_tool_in_between_hides_nothing(agent):
    def search(n):
        agent.call("Grep", {"pattern": f"name{n}"}, f"{n}.py")
        return agent.call("WebSearch", {"query": f"{WORDS} {n}"}, "No results")

    assert first_warning(map(search, range(3))) == 3


def test_missing_files_with_near_equal_paths_are_not_similar(agent, project):
    assert first_warning(agent.read(project / f"{WORDS} {n}") for n in range(5)) is None


def test_near_equal_no_ops_are_told_that_they_do_nothing(agent):
    assert "This call does nothing" in [agent.bash(f": {WORDS} {n}") for n in range(3)][2].context


def test_a_repeat_that_a_note_has_invited_is_not_one_of_the_similar(agent):
    def search(n):
        return agent.bash(f"grep -r '{WORDS} {n}' src", LONG)

    assert [search(0).action, search(0).action] == ["", "replace"]
    agent.bash("ls", "a.py")
    assert first_warning(map(search, [1, 2, 0])) is None


def test_a_call_that_never_ran_brings_no_warning_about_those_before_it(agent):
    for n in range(3):
        agent.call("WebSearch", {"query": f"{WORDS} {n}"}, "No results")
    look_around(agent, 5)
    assert agent.refused("WebSearch", {"query": "other"}, "The user doesn't want to proceed").context == ""


def test_near_equal_reads_that_say_pending_get_no_more_than_other_reads(agent):
    assert first_warning(agent.bash(f"cat {WORDS} {n}", "pending") for n in range(4)) == 3


def test_steps_whose_details_were_given_up_for_room_are_like_none():
    def warning(**details):
        same = {"tool": "Bash", "status": "ok", "result_print": "same", **details}
        steps = [overloop.Step(call_print=str(n), message=n, **same) for n in range(3)]
        return overloop.find_similar(overloop.Config(), steps, overloop.hashed_likeness)

    assert warning(input={"command": "ls"}).rule == "similar"
    assert warning() is None
