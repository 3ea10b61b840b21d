"""The `thrash` rule: the same files, read again after each compaction."""

from guarding import look_around
from support import LONG, Agent, configure


def test_thrash_tells_only_the_person(agent, project):
    said = []
    for _ in range(6):
        for name in "abcde":
            (project / name).exists() or (project / name).write_text(LONG)
            result = agent.read(project / name)
            assert result.ran
            assert not result.context
            said += [result.person] * bool(result.person)
        agent.compact()
    assert len(said) == 1
    assert "after each of 3 compactions" in said[0]


def thrashes(agent, project, between=lambda: None, folder=""):
    """Read five files in one message after each of three compactions, and tell whether the person hears of it."""
    paths = [project / folder / f"{name}.output" for name in "abcde"]
    paths[0].parent.mkdir(exist_ok=True)
    for path in paths:
        path.write_text(LONG)
    for _ in range(4):
        said = agent.finish(*map(agent.start_read, paths))[0].person
        between()
        agent.compact()
    return "after each of 3 compactions" in said


def test_thrash_outlasts_a_rejected_edit_a_prompt_and_an_empty_context(agent, project):
    assert thrashes(agent, project, lambda: [agent.edit(rejected="No"), agent.prompt(), agent.compact()])


def test_an_edit_ends_thrash(agent, project):
    assert not thrashes(agent, project, agent.edit)


def test_the_output_of_tasks_is_no_thrash(agent, project):
    assert not thrashes(agent, project, folder="tasks")


def test_excluded_reads_are_no_thrash(agent, project):
    configure(loop_exclude_tools=["Read"])
    assert not thrashes(agent, project)


def test_thrash_is_told_once_though_a_file_is_read_twice(agent, project):
    configure(dedup_enabled=False)
    for name in "abc":
        (project / name).write_text(LONG)
    for _ in range(4):
        agent.compact()
        results = [agent.read(project / name) for name in "abcc"]
        results += [agent.bash(f"ls {n}", str(n)) for n in range(6)] + [agent.read(project / "a")]
    assert len([result for result in results if result.person]) == 1


def is_told(agent, project, names, last=list, between=Agent.compact):
    """Read some files and make a last move in each of four contexts. Tell for each call if the person hears of it."""
    for name in names:
        (project / name).write_text(LONG)
    results = []
    for _ in range(4):
        between(agent)
        results += [*(agent.read(project / name) for name in names), *last()]
    return [bool(result.person) for result in results]


def test_a_file_that_is_missing_is_not_one_of_the_three(agent, project):
    assert not any(is_told(agent, project, "ab", lambda: [agent.read(project / "gone")]))


def test_a_command_is_not_one_of_the_three(agent, project):
    assert not any(is_told(agent, project, "ab", lambda: [agent.bash("ls", "a b")]))


def test_a_prompt_is_no_compaction(agent, project):
    assert not any(is_told(agent, project, "abc", between=Agent.prompt))


def test_a_new_file_after_the_notice_does_not_bring_it_again(agent, project):
    assert is_told(agent, project, "abc")[-1]
    look_around(agent, 6)
    (project / "new").write_text(LONG)
    assert agent.read(project / "new").person == ""
