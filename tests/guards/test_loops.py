"""The loop guard, through the whole hook. The field cases are in cases/."""

import pytest
from support import FAILURE, LONG, Agent, configure, report, totals

import overloop


def test_the_ladder(agent):
    assert agent.fail(times=6) == ["", "", "deny", "deny", "deny", "halt"]
    assert (totals()["loops_blocked"], totals()["halts"]) == (4, 1)
    agent.prompt()
    assert agent.fail(times=3) == ["", "warn", "deny"]


def test_the_message_has_the_evidence_and_a_way_out(agent):
    agent.fail(times=2)
    reason = agent.bash("make deploy", FAILURE).context
    assert reason.startswith("overloop: ")
    assert all(
        part in reason for part in ("`make deploy`", "2 times", "No rule to make target", "after a change", "again:")
    )


def test_blocks_in_one_message_are_one_strike(agent):
    agent.fail(times=2)
    results = agent.finish(*(agent.start_bash("make deploy", FAILURE) for _ in range(6)))
    assert [result.action for result in results] + agent.fail(times=3) == ["deny"] * 8 + ["halt"]


def test_blocks_do_not_put_off_a_warning(agent):
    agent.fail(times=5)
    assert [agent.fail(f"make deploy -j{n}")[0] for n in range(5)] == ["", "", "", "", "warn"]


def test_progress_clears_the_strikes(agent):
    for lap in range(3):
        assert "halt" not in agent.fail(times=5)
        agent.edit(new=str(lap))


@pytest.mark.parametrize(
    ("mode", "actions"),
    [
        ("ask", ["", "", "ask", "ask", "ask", "halt"]),
        ("warn", ["", "", "warn", "", "", ""]),
        ("halt", ["", "", "halt"]),
    ],
)
def test_modes(agent, mode, actions):
    configure(mode=mode)
    assert agent.fail(times=len(actions)) == actions


def test_warn_mode_never_stops_anything(agent):
    configure(mode="warn", budget_calls=3)
    actions = [agent.edit(rejected="String not found").action for _ in range(12)] + agent.fail(times=12)
    assert set(actions) == {"", "warn"}


def test_an_approved_ask_is_an_answer():
    configure(mode="ask")
    assert Agent(approves=True).fail(times=9) == ["", "", "ask"] * 3


def test_threshold_window_and_exclusions(monkeypatch):
    configure(loop_threshold=2)
    assert Agent("a").fail(times=2) == ["", "deny"]
    configure(loop_window=3)
    spread = Agent("b")
    for lap in range(3):
        assert spread.fail() == [""]
        spread.bash(f"ls a{lap}", "a")
        spread.bash(f"ls b{lap}", "b")
    monkeypatch.setenv("OVERLOOP_LOOP_EXCLUDE_TOOLS", "TodoWrite, B*")
    assert Agent("c").fail(times=8) == [""] * 8


def test_what_makes_two_calls_the_same(agent):
    def attempt(**tool_input):
        return agent.call("Bash", tool_input, FAILURE, failed=True).action

    assert [attempt(command="make", description=text) for text in "abc"] == ["", "", "deny"]
    long = "make " + "x" * 3000
    assert "deny" not in [attempt(command=f"{long}{n}{long}") for n in range(3)]
    for folder in "abc":
        agent.base["cwd"] = f"/{folder}"
        assert attempt(command="make") != "deny"


def test_histories_are_per_session_and_agent():
    agents = [Agent("one"), Agent("two"), Agent("one", "helper")]
    assert [each.bash("cat missing", "Exit code 1\nno").action for each in agents * 3] == [""] * 6 + ["deny"] * 3


def test_an_unreported_result_counts_only_for_bash_and_reads(agent):
    def thrice(tool, tool_input):
        return [agent.start(tool, tool_input, "", refused=True)[1].action for _ in range(3)][2]

    assert [thrice("Bash", {"command": "make"}), thrice("Grep", {"pattern": "a"})] == ["deny", "deny"]
    assert [thrice("Agent", {"prompt": "go"}), thrice("mcp__a__next", {})] == ["", ""]


def test_results_within_one_message_count(agent):
    presses = agent.finish(*(agent.start_bash("tmux send-keys Down") for _ in range(5)))
    pages = agent.finish(*(agent.start_bash("./next-page", f"{LONG}{n}") for n in range(5)))
    assert all(result.ran for result in presses + pages)


@pytest.mark.parametrize(
    "refusal", ["This command requires approval", "PreToolUse:Bash hook error: policy", "A wording of next year"]
)
def test_identical_refusals_warn_and_then_halt(agent, refusal):
    results = [agent.refused("Bash", {"command": "make"}, refusal) for _ in range(8)]
    assert [result.action for result in results] == ["", "", "warn", "", "", "", "", "halt"]
    assert f'has been refused 3 times: "{refusal}"' in results[2].context


@pytest.mark.parametrize(
    "refusal", ["<tool_use_error>Sibling tool call errored</tool_use_error>", "The user doesn't want to proceed"]
)
def test_the_persons_refusals_and_cancellations_do_not(agent, refusal):
    assert [agent.refused("Bash", {"command": "make"}, refusal).action for _ in range(25)] == [""] * 25


def test_an_edit_that_sounds_like_a_refusal_is_still_progress(agent):
    agent.fail(times=2)
    agent.edit("needs approval.txt")
    assert agent.fail() == [""]


def test_an_answer_is_progress(agent):
    agent.fail(times=2)
    agent.call("AskUserQuestion", {"questions": []}, "The user answered: try again")
    assert agent.fail() == [""]


def test_an_acknowledgement_gets_ten_and_twenty(agent):
    actions = [agent.bash("git reset --soft HEAD~1").action for _ in range(21)]
    assert (actions.index("warn"), actions.index("deny")) == (10, 20)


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


def test_key_presses_that_each_show_something_new_are_never_a_loop(agent):
    for page in range(30):
        assert agent.bash("tmux send-keys Down").action == ""
        agent.bash(f"cat screen{page}", f"page {page}")


def test_different_commands_that_fail_in_silence_are_not_one_failure(agent):
    assert [agent.bash(f"./has {name}", "Exit code 1").action for name in "abcde"] == [""] * 5
    assert [agent.bash(f"./has {name}", "Exit code 1").ran for name in "afaga"] == [True] * 5


def test_near_equal_calls_that_fail_in_different_ways_are_not_similar(agent):
    query = "how do I set the retry limit and timeout of this payment client library "
    errors = ["The server is over its quota", "No index has that name", "The query is too long"]
    results = [agent.call("WebSearch", {"query": f"{query}{n}"}, text, failed=True) for n, text in enumerate(errors)]
    assert [result.action for result in results] == [""] * 3


def test_a_no_op_is_told_to_end_the_turn(agent):
    assert "end your turn" in [agent.bash("true") for _ in range(3)][2].context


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


def test_every_event_twice_counts_once_and_gets_one_answer(project):
    agent = Agent(copies=2)
    (project / "a").write_text(LONG)
    agent.prompt()
    assert agent.fail(times=6) == ["", "", "deny", "deny", "deny", "halt"]
    assert [agent.bash("grep a b", LONG).action for _ in range(3)] == ["", "replace", ""]
    assert [agent.read(project / "a").action for _ in range(3)] == ["", "deny", ""]
    assert agent.bash("make", LONG * 20).action == "replace"
    assert [agent.edit(rejected="No").action for _ in range(3)] == ["", "", "warn"]
    counts = {"loops_blocked": 4, "loop_warnings": 1, "reads_blocked": 2, "outputs_trimmed": 1, "halts": 1, "runs": 1}
    assert {name: totals()[name] for name in counts} == counts


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("failed in 0.31s", "failed in 12.07s"),
        ("took 5 ms (1m3.5s)", "took 61 ms (2m0.1s)"),
        ("2026-01-02T10:00:01.5Z boom", "2026-01-02T10:07:44.1Z boom"),
        ("2026-01-02 10:00:01,123 boom", "2026-01-02 10:00:09,871 boom"),
        ("<Cart at 0x7f3a10>", "<Cart at 0x55d0ff>"),
        ("in /tmp/tmpab_cdefg/x.py", "in /tmp/tmpzzqx1234/x.py"),
        ("build -\b|\berror", "build -\b|\b/\berror"),
        ("after 0 ms: refused", "after 12 ms: refused"),
        ("10%\r55%\r100% 3.1 MB/s", "70%\r100% 8.0 MB/s"),
    ],
)
def test_masking_hides_what_always_changes(first, second):
    assert overloop.mask(first) == overloop.mask(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("3 failed", "2 failed"),
        ("got a 3x4 matrix", "got a 5x4 matrix"),
        ("coverage 71%", "coverage 74%"),
        ("a.py:10:14: error", "a.py:12:14: error"),
        ("expected 1000000 rows", "expected 1000001 rows"),
        ("test_case1 failed", "test_case2 failed"),
        ("/tmp/project/a.py", "/tmp/project/b.py"),
        ("needs version 1.2.3", "needs version 1.2.4"),
    ],
)
def test_masking_keeps_what_matters(first, second):
    assert overloop.mask(first) != overloop.mask(second)


@pytest.mark.parametrize(
    ("kind", "commands"),
    {
        "noop": ["true", "echo waiting", "sleep 5; echo ok", "# just a remark"],
        "read": [
            "ls -la",
            "cd src && grep -rn 'a|b; rm' . 2>/dev/null | head",
            "git -C x status",
            "sed -n 1,5p a",
            "find . -name '*.py'",
            "echo $HOME",
            "LC_ALL=C grep a b",
            "git branch --show-current; python --version",
            "find . | xargs grep a",
            "for f in *; do cat $f; done",
            "# it's a search\ngrep '>' a",
            "cat a 2>&1 || true",
        ],
        "act": [
            "make",
            "echo a > b",
            "cat a >> b",
            "sed -i s/a/b/ c",
            "sed -n 'w out' a",
            "sed -n 1p -i a",
            "cd ..",
            "find . -delete",
            "find . -exec rm {} ;",
            "sort -o a a",
            "sort -uo a a",
            "ls; rm a",
            "ls | xargs rm",
            "git diff --output=a",
            "echo $(rm a)",
            "echo `rm a`",
            "cat <<EOF\nEOF",
            "ls # don't\nrm a",
            "git stash",
            "git branch new",
            "A=1",
            "./cat a",
            "sed -n 1p a -i",
            "ls &> a",
            "ls & make",
            "(ls) > a",
            "cat <(make)",
        ],
    }.items(),
)
def test_shell_commands_are_classified(kind, commands):
    assert {
        command: overloop.call_of("Bash", {"command": command}, "/").effect for command in commands
    } == dict.fromkeys(commands, kind)
