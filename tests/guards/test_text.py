"""How a call is named, what is kept of it, and what a failure is taken to say."""

import pytest
from support import FAILURE, build_log, report

import overloop


@pytest.mark.parametrize(
    ("tool", "label", "cwd", "subject"),
    [
        ("Bash", "cd web && make", "/app", "make"),
        ("Bash", "cd nowhere", "/app", "cd nowhere"),
        ("Bash", "make && make test", "/app", "make && make test"),
        ("Read", "/app/src/a.py", "/app", "Read src/a.py"),
        ("Read", "/apple/a.py", "/app", "Read /apple/a.py"),
        ("Read", "/etc/hosts", "", "Read /etc/hosts"),
    ],
)
def test_the_person_is_told_a_call_without_its_folder(tool, label, cwd, subject):
    assert overloop.Step(tool=tool, role=overloop.tool_named(tool).role, label=label, cwd=cwd).subject() == subject


def test_only_what_could_steer_a_terminal_is_escaped():
    assert overloop.printable("é\x1b\n\r", keep="\n") == "é\\x1b\n\\r"


def test_one_time_is_once():
    assert [overloop.times(number) for number in (1, 2)] == ["once", "2 times"]


def test_less_than_a_cent_is_not_shown_as_nothing():
    assert [overloop.amount(dollars, "usd") for dollars in (0.004, 1234.5)] == ["$0.004", "$1,234.50"]


@pytest.mark.parametrize(("first", "second", "likeness"), [("", "", 1), ("a", "", 0), ("", "a", 0), ("a", "A!", 1)])
def test_an_empty_text_is_like_no_other(first, second, likeness):
    assert overloop.hashed_likeness(first, second) == likeness


@pytest.mark.parametrize(("glob", "fits"), [("B*h", True), ("[BD]ash", True), ("Ba*", True), ("Ba", False)])
def test_globs(glob, fits):
    assert overloop.listed("Bash", [glob]) is fits


def first_kept_step():
    return report("incidents", "show", report("incidents")["incidents"][0]["id"])["steps"][0]


def kept_input(agent, tool_input):
    for _ in range(3):
        agent.call("Skill", tool_input, FAILURE, failed=True)
    return first_kept_step()["input"]


def test_a_small_input_is_kept_as_it_is(agent):
    assert kept_input(agent, {"name": "a", "lines": [1, 2]}) == {"name": "a", "lines": [1, 2]}


def test_an_input_with_many_keys_is_kept_as_one(agent):
    assert list(kept_input(agent, {f"key{n}": n for n in range(13)})) == ["input"]


@pytest.mark.parametrize(
    "text", ["a " * 300 + "the end", "password=" + "a" * 2995 + " b the end"], ids=["long", "masked"]
)
def test_a_long_value_keeps_its_two_ends(agent, text):
    kept = kept_input(agent, {"text": text})["text"]
    assert len(kept) <= 400
    assert kept.endswith("the end")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("error: a\nexpected 1", "error: a\nexpected 1"),
        ("error: a\n✓ b passes\nin c", "error: a\nin c"),
        ("error: a\n-------\nin c", "error: a\nin c"),
    ],
)
def test_what_is_quoted_of_a_failure(text, cause):
    assert overloop.Failure(text).cause() == cause


def test_a_report_ends_at_a_passing_test():
    assert overloop.Failure("FAIL a\n  got 1\n  ✓ b\n  more").reports == "FAIL a\n  got 1"


def test_a_failures_places_are_those_with_a_line():
    assert overloop.Failure("error: in a.py:3, see report.html").places == [("a.py", "3")]


def test_the_lines_below_a_cause_tell_two_failures_apart():
    first, second = (overloop.Failure(f"error: no match\n  in {name}") for name in ("cart", "total"))
    assert first.words != second.words


def test_a_passing_test_that_is_named_after_an_error_is_no_failure():
    assert not overloop.ends_in_failure("✓ reports an error")


def test_a_long_failure_is_kept_by_its_first_line_and_its_cause(agent):
    for _ in range(3):
        agent.bash("make", f"Exit code 2\n{build_log(5000)}")
    kept = first_kept_step()["result"].split("\n")
    assert len(kept) == 4
    assert kept[0] == "Exit code 2"
    assert kept[3].startswith("src/parse.c:88: error")
