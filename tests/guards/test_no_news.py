"""The rule for a stretch of calls that show the agent nothing new."""

from functools import partial

import pytest
from guarding import BIG, first_told
from support import Agent, configure

first_no_news = partial(first_told, "nothing new")


def test_numbered_echoes(agent):
    assert first_no_news([agent.bash(f"echo s{n}", f"s{n}") for n in range(30)]) == 9


def test_many_ways_to_ask_git_what_changed(agent):
    ways = ["status -s", "status --porcelain", "diff --name-status", "diff HEAD --name-status", "ls-files -m"]
    commands = [f"git {way} {extra}" for extra in ("", ".", "-- .", "src") for way in ways]
    assert first_no_news([agent.bash(command, "M src/a.py") for command in commands]) == 10


def test_views_of_lines_already_shown(agent, project):
    (project / "a").write_text(BIG)
    agent.read(project / "a")
    views = [agent.bash(f"sed -n {n},{n + 8}p a", "\n".join(BIG.split("\n")[n : n + 9])) for n in range(1, 120, 10)]
    assert first_no_news(views) == 9


def test_numbered_hits_on_lines_already_shown(agent):
    agent.bash("cat a", BIG)
    assert first_no_news([agent.bash(f"grep -n {n} a", f"{n}:{BIG.splitlines()[n]}") for n in range(12)]) == 9


def test_nine_empty_searches_in_twelve_calls(agent):
    results = [agent.bash(f"grep -r name{n} src", "" if n % 4 else f"src/{n}.py: name{n}") for n in range(12)]
    assert first_no_news(results) == 12


@pytest.mark.parametrize(
    "between", [lambda agent: agent.edit(), lambda agent: agent.bash("sed -i s/a/b/ c"), lambda agent: agent.prompt()]
)
def test_an_edit_or_a_prompt_starts_that_count_again(agent, between):
    results = []
    for lap in range(3):
        results += [agent.bash(f"grep -r name{lap}{n} src") for n in range(8)]
        between(agent)
    assert first_no_news(results) is None


def test_terse_actions_and_one_wide_search_are_not_a_lack_of_news(agent):
    results = [agent.bash(f"mkdir folder{n}") for n in range(15)]
    results += agent.finish(*(agent.start_bash(f"grep -r name{n} src") for n in range(15)))
    assert first_no_news(results) is None


def test_a_passing_test_that_differs_only_in_its_duration(agent):
    assert first_no_news([agent.bash("pytest -q", f"12 passed in 0.{n + 10}s") for n in range(25)]) == 13


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize(("later_lines", "action"), [(3999, "warn"), (4000, "")])
def test_the_last_4000_lines_are_no_news(agent, later_lines, action):
    configure(similarity="off")
    agent.bash("cat a", "the oldest line")
    agent.bash("cat b", "\n".join(f"b{n}" for n in range(later_lines)))
    assert [agent.bash(f"head -{n} a", "the oldest line").action for n in range(1, 10)] == [""] * 8 + [action]


def test_echoes_are_told_that_they_do_nothing(agent):
    assert "This call does nothing" in [agent.bash(f"echo s{n}", f"s{n}") for n in range(9)][8].context


def test_a_rejected_edit_does_not_start_the_count_again(agent):
    results = [agent.bash(f"grep -r first{n} src") for n in range(5)]
    agent.edit(rejected="Not found")
    assert first_no_news([*results, *(agent.bash(f"grep -r second{n} src") for n in range(4))]) == 9


def test_searches_that_each_find_something_are_news(agent):
    assert first_no_news([agent.bash(f"grep -r name{n} src", f"src/{n}.py") for n in range(12)]) is None


@pytest.mark.parametrize("loss", [lambda agent: agent.compact(), lambda agent: agent.prompt()])
def test_lines_are_news_again_after_a_compaction_or_a_prompt(agent, loss):
    agent.bash("cat a", BIG)
    loss(agent)
    assert first_no_news([agent.bash(f"sed -n {n}p a", BIG.splitlines()[n]) for n in range(12)]) is None


def test_only_calls_that_ran_are_counted(agent):
    for n in range(8):
        agent.bash(f"grep -r name{n} src")
    agent.refused("Bash", {"command": "ls /root"}, "This command requires approval")
    Agent(agent="helper").edit()
    assert "9 of the last 9 calls" in agent.bash("grep -r other src").context


def test_rejected_edits_are_no_lack_of_news(agent):
    assert first_no_news([agent.edit(f"{n}.py", rejected="Read it first") for n in range(12)]) is None


def test_a_call_that_brings_news_is_not_warned_of_for_those_before_it(agent):
    for n in range(13):
        agent.bash(f"grep -r name{n} src")
    assert agent.bash("grep -r found src", "src/a.py").context == ""
