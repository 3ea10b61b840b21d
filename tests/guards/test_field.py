"""Patterns from real sessions and public reports that 0.1.0 got wrong, each with its right verdict."""

import hashlib
import json

import pytest
from support import FAILURE, LONG, Agent, configure, report, totals

REFUSED = "Exit code 7\ncurl: (7) Failed to connect to localhost port 8000: Connection refused"
TEST_FAILS = "Exit code 1\nFAILED tests/test_cart.py::test_total - assert 41 == 42\n1 failed in 0.31s"
BIG = "".join(f"line {n:04} of a file that is rather long\n" for n in range(400))
AGAIN = "again: the state has moved on"


def actions(results):
    return [result.action for result in results]


def all_ran(results):
    return all(result.ran for result in results)


def start_task(agent, command, name="b1", **more):
    return agent.bash(command, "", backgroundTaskId=name, **more)


def notify(agent, task):
    return agent.prompt(f"<task-notification>\n<task-id>{task}</task-id>\n<status>completed</status>")


def mcp(agent, text, tool="mcp__jobs__get", failed=False, **tool_input):
    return agent.call(tool, tool_input, text, failed=failed)


def delegate(agent, name, task="Fix the build.", status="completed"):
    tool_input = {"description": "fix the build", "prompt": task}
    return agent.start("Agent", tool_input, f"agentId: {name}", {"agentId": name, "status": status})


# Ordinary work that was blocked


@pytest.mark.parametrize("attempts", [3, 6], ids=["blocked", "halted"])
def test_the_person_mends_it_with_a_command_of_their_own(agent, attempts):
    agent.prompt(prompt_id="first")
    agent.base["prompt_id"] = "first"
    assert agent.fail(times=attempts)[2] == "deny"
    agent.base["prompt_id"] = "second"
    assert [agent.bash("make deploy", FAILURE).ran for _ in range(4)] == [True, True, False, False]
    assert totals()["runs"] == 1


def test_a_read_after_a_rewind_and_the_persons_command(agent, project):
    (project / "a").write_text(BIG)
    agent.base["prompt_id"] = "first"
    agent.read(project / "a")
    agent.base["prompt_id"] = "second"
    assert actions([agent.read(project / "a"), agent.read(project / "a")]) == ["", "deny"]


def test_a_server_comes_up(agent):
    start_task(agent, "python -m http.server")
    results = []
    for log in ("", "Serving HTTP"):
        results += [agent.bash("curl localhost:8000", REFUSED), agent.bash("cat server.log", log)]
    assert actions([*results, agent.bash("curl localhost:8000", "hello")]) == [""] * 5


def test_a_repeated_read_that_shows_something_new_is_progress(agent):
    for log in ("starting", "ready"):
        agent.fail()
        agent.bash("cat log", log)
    assert [agent.bash("make deploy", FAILURE).ran for _ in range(3)] == [True, True, False]


@pytest.mark.parametrize(
    "start",
    [
        lambda agent: start_task(agent, "npm run build"),
        lambda agent: agent.bash("npm run build > log &"),
        lambda agent: agent.bash("docker compose up -d"),
        lambda agent: agent.bash("Start-Job { npm run build }", tool="PowerShell"),
    ],
)
def test_a_background_build_fills_a_folder(agent, start):
    start(agent)
    results = [result for n in range(2) for result in (agent.bash("ls dist"), agent.bash(f"cat {n}", f"file {n}"))]
    assert actions([*results, agent.bash("ls dist", "app.js")]) == [""] * 5


@pytest.mark.parametrize(
    "end",
    [
        lambda agent, clock: notify(agent, "b1"),
        lambda agent, clock: clock.__setitem__(0, clock[0] + 3601),
    ],
    ids=["notification", "an hour"],
)
def test_once_the_background_task_is_over_the_third_is_blocked_again(agent, clock, end):
    start_task(agent, "npm run build")
    agent.stop(background_tasks=[{"id": "b1", "status": "running"}])
    agent.prompt()
    assert agent.fail("make a", times=3) == ["", "", "warn"]
    end(agent, clock)
    assert agent.fail("make b", times=3) == ["", "", "deny"]


@pytest.mark.parametrize(
    ("command", "text"),
    [
        ("git push", "Exit code 128\nfatal: unable to access: The requested URL returned error: 503"),
        ("git push", "Exit code 1\nerror: failed to push some refs"),
        ("python sync.py", "Exit code 1\nHTTPError: 429 Too Many Requests"),
        ("./deploy", "Exit code 1\nerror: the database is locked, try again"),
        ("curl -s localhost/api", '{"remaining": "some", "padding": "' + "x" * 300 + '"}'),
        ("kubectl get pods", "NAME   READY   STATUS\n" + "web-1  0/1     Init:0/1\n" * 12),
        ("pytest", "collected 12 items\n" + "tests/test_a.py ....\n" * 12 + "12 passed"),
        ("ps aux | grep server", "dev 411 server"),
        ("sudo -u postgres psql", FAILURE),
        ("bash -c 'curl localhost'", FAILURE),
        ('test "$(curl -s localhost)" = ok', "Exit code 1"),
        ("mvn verify", "Exit code 1\n[ERROR] java.net.ConnectException: Connection refused" + "\n[ERROR] See help" * 7),
    ],
)
def test_the_doubtful_tier_warns_at_the_third_and_blocks_the_sixth(agent, command, text):
    configure(dedup_enabled=False)
    expected = ["", "", "warn", "", "", "deny", "deny", "deny", "halt"]
    assert actions(agent.bash(command, text) for _ in range(9)) == expected


def test_a_third_attempt_that_differs_gets_no_warning(agent):
    assert actions(agent.bash("git push", text) for text in (REFUSED, REFUSED, "Everything up-to-date")) == [""] * 3


def test_equal_requests_in_one_message_are_meant_even_after_a_trial(agent):
    agent.bash("curl localhost", LONG[:300])
    assert (
        actions(agent.finish(*(agent.start_bash("curl localhost", LONG[:300]) for _ in range(12)))).count("deny") == 0
    )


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


@pytest.mark.parametrize("seed", ["Randomized with seed {}", "Using --randomly-seed={}", "request {}abcdef0"])
def test_a_test_that_fails_alike_under_different_seeds_needs_again(agent, seed):
    texts = [f"Exit code 1\n{seed.format(n * 37)}\n1 failure" for n in range(1, 6)]
    assert actions(agent.bash("rspec", text) for text in texts[:3]) == ["", "", "deny"]
    assert all_ran([agent.bash("rspec", text, description=AGAIN) for text in texts[2:]])


def test_a_failure_that_differs_only_in_its_clock_is_sure(agent):
    texts = [f"Exit code 1\n10:00:0{n} error at 0x7f{n}0 in /tmp/tmpab{n}/x\n1 failed in 0.{n}s" for n in range(3)]
    assert actions(agent.bash("pytest", text) for text in texts) == ["", "", "deny"]


def test_the_agent_overrules_a_block_and_is_right(agent):
    command = "git checkout -q HEAD~1 && make test"
    assert actions(agent.bash(command, TEST_FAILS) for _ in range(4)) == ["", "", "deny", "deny"]
    assert agent.bash(command, TEST_FAILS, description=AGAIN).ran
    assert totals()["overruled"] == 0
    assert agent.bash(command, "12 passed", description="Again: one more").ran
    assert totals()["overruled"] == 1
    assert agent.bash(command, "11 passed", description=AGAIN).ran
    assert totals()["overruled"] == 1


def test_saying_again_every_time_still_ends(agent):
    results = [agent.bash("make", FAILURE) for _ in range(5)]
    results += [agent.bash("make", FAILURE, description=AGAIN) for _ in range(4)]
    assert [result.ran for result in results[5:]] == [True, True, True, False]
    assert results[-1].action == "halt"
    assert "again:" in results[2].context
    assert totals()["overruled"] == 0


def test_a_mock_up_beside_each_screenshot(agent, project):
    (project / "mock.png").write_bytes(b"png")
    image = {"type": "image", "file": {"base64": "cG5n"}}
    results = []
    for n in range(3):
        results.append(agent.call("Read", {"file_path": "mock.png"}, [{"type": "image"}], image))
        results.append(agent.bash(f"cat shot{n}.txt", f"shot {n}"))
    assert all_ran(results)


def test_many_key_presses_in_one_message(agent):
    assert actions(agent.finish(*(agent.start_bash("tmux send-keys Down") for _ in range(25)))) == [""] * 25


def test_a_call_that_never_ran_is_no_evidence(agent):
    for _ in range(2):
        agent.refused("Bash", {"command": "make"}, "Auto mode is unavailable. Wait briefly and try this again.")
    assert agent.fail("make", times=3) == ["", "", "deny"]


def test_a_rejected_call_that_has_become_valid(agent):
    for _ in range(4):
        mcp(agent, "<tool_use_error>No such tool available</tool_use_error>")
    agent.call("ToolSearch", {"query": "select:mcp__jobs__get"}, "loaded")
    assert mcp(agent, "the job").action == ""


def test_a_setter_with_one_long_reply(agent):
    assert all_ran([mcp(agent, LONG, "mcp__ui__set", theme=value) for value in "abacadaeafag"])


def test_a_fetch_that_met_a_503(agent):
    def fetch(code):
        return agent.call("WebFetch", {"url": "https://example.com"}, LONG, {"code": code, "result": LONG})

    assert actions([fetch(503), fetch(503), fetch(200), fetch(200)]) == ["", "", "", "deny"]


def test_45_blocked_reads_are_asked_for_again(agent, project):
    usage = {"type": "assistant", "message": {"id": "m", "usage": {"input_tokens": 20000}}}
    (project / "session.jsonl").write_text(json.dumps(usage) + "\n")
    agent.base["transcript_path"] = str(project / "session.jsonl")
    for n in range(45):
        (project / str(n)).write_text(f"{n}{BIG}")
    laps = [agent.finish(*(agent.start_read(project / str(n)) for n in range(45))) for _ in range(3)]
    assert [{result.ran for result in lap} for lap in laps] == [{True}, {False}, {True}]


def test_two_clients_on_one_session(project, monkeypatch):
    def client(pid):
        monkeypatch.setenv("CLAUDE_PID", pid)
        return Agent()

    (project / "a").write_text(BIG)
    client("1").send("SessionStart", source="startup")
    client("2").send("SessionStart", source="resume")
    assert [client(pid).read(project / "a").action for pid in "1212"] == ["", "", "deny", "deny"]
    assert [client(pid).fail()[0] for pid in "121212"] == [""] * 4 + ["deny"] * 2


def test_a_parent_process_that_changes_with_every_event_splits_nothing(agent, monkeypatch):
    pids = iter(range(100, 200))
    monkeypatch.setattr("os.getppid", lambda: next(pids))
    agent.send("SessionStart", source="startup")
    agent.send("SessionStart", source="resume")
    assert agent.fail(times=3) == ["", "", "deny"]


@pytest.mark.skipif("os.name == 'nt'", reason="Windows has shorter paths")
def test_a_changed_file_with_a_very_long_path(agent, project):
    (folder := project.joinpath(*["f" * 100] * 5)).mkdir(parents=True)
    results = []
    for n in range(4):
        (folder / "a").write_text(f"{n}{BIG}")
        results.append(agent.read(folder / "a"))
    assert actions([*results, agent.read(folder / "a")]) == [""] * 4 + ["deny"]


def test_different_missing_files(agent, project):
    assert actions(agent.read(project / name) for name in "abcdef") == [""] * 6


def test_a_failure_that_the_person_asks_to_retry(agent):
    for n in range(12):
        agent.prompt("Try again.")
        assert all_ran([agent.bash("git fetch"), agent.bash(f"make deploy -j{n % 2}", FAILURE)])


def test_but_fix_after_fix_that_meets_one_failure_is_warned_of_across_prompts(agent):
    results = []
    for n in range(4):
        agent.prompt("Still broken.")
        agent.edit(new=str(n))
        results.append(agent.bash("pytest", TEST_FAILS))
    assert actions(results) == ["", "", "", "warn"]


def test_passes_between_the_failures(agent):
    for n in range(6):
        assert agent.bash(f"pytest tests/test_{n}.py", TEST_FAILS).action == ""
        agent.edit(new=str(n))
        assert agent.bash(f"pytest -q tests/test_{n}.py", f"{n} passed").action == ""


@pytest.mark.parametrize("names", ["p", "pn"])
def test_a_plan_that_is_read_after_each_compaction(agent, project, names):
    for name in names:
        (project / name).write_text(name + LONG)
    for _ in range(8):
        assert [agent.read(project / name).person for name in names] == [""] * len(names)
        agent.compact()


def test_after_another_hook_sent_the_agent_back(agent):
    agent.fail(times=2)
    agent.stop()
    assert agent.fail(times=4) == ["warn", "", "", "deny"]
    agent.prompt()
    assert agent.fail(times=3)[2] == "deny"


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
def test_a_program_does(agent, command):
    assert agent.fail(command, times=9) == [""] * 9


# Loops that went on


@pytest.mark.parametrize(
    ("command", "seconds", "pause", "first_block"),
    [("make", 45, 2, 3), ("make", 2, 45, 3), ("./deploy", 45, 2, 3), ("./deploy", 2, 19, 3), ("./deploy", 2, 20, 6)],
)
def test_only_a_pause_between_attempts_casts_doubt_and_never_on_a_build(
    agent, clock, command, seconds, pause, first_block
):
    call = {"tool_name": "Bash", "tool_input": {"command": command}}
    clock[0] = float(round(clock[0]))
    for attempt in range(1, 9):
        if "deny" in str(agent.send("PreToolUse", tool_use_id=str(attempt), **call)):
            break
        clock[0] += seconds
        agent.send("PostToolUseFailure", tool_use_id=str(attempt), error=FAILURE, **call)
        agent.send("PostToolBatch", tool_calls=[{**call, "tool_use_id": str(attempt), "tool_response": FAILURE}])
        clock[0] += pause
    assert attempt == first_block


def test_a_block_stands_however_late_the_next_attempt_comes(agent, clock):
    assert agent.fail("./deploy", times=3)[2] == "deny"
    clock[0] += 600
    assert agent.fail("./deploy") == ["deny"]


@pytest.mark.parametrize("gap", [1, 7, 15, 19, 25, 400])
@pytest.mark.parametrize("text", [FAILURE, REFUSED, LONG])
@pytest.mark.parametrize("noise", ["", "cat notes{}"])
def test_every_stubborn_loop_ends_within_ten_attempts(agent, clock, gap, text, noise):
    results = []
    while len(results) < 10 and "halt" not in actions(results):
        results.append(agent.bash("make", text))
        if noise:
            agent.bash(noise.format(len(results)), f"note {len(results)}")
        clock[0] += gap
    assert results[-1].action == "halt"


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


def test_a_rejected_todo_list(agent):
    results = [agent.call("TodoWrite", {"todos": "x"}, "<tool_use_error>Not a list</tool_use_error>") for _ in range(8)]
    assert (actions(results).index("warn"), actions(results).index("halt")) == (2, 7)


def test_differing_commands_that_are_refused_alike_are_only_warned_of(agent):
    results = [agent.refused("Bash", {"command": f"tool{n}"}, "This command requires approval") for n in range(14)]
    assert actions(results).index("warn") == 4
    assert "halt" not in actions(results)


def test_a_prompt_lifts_a_refusal_and_puts_off_the_halt_for_a_rejection(agent):
    for _ in range(10):
        agent.prompt()
        assert agent.refused("Bash", {"command": "make"}, "Permission to use Bash has been denied").action == ""
    rejected = [(agent.prompt(), agent.edit(rejected="No").action)[1] for _ in range(10)]
    assert rejected[2] == "warn"
    assert "halt" not in rejected


def first_no_news(results):
    return next((place for place, result in enumerate(results, 1) if "nothing new" in result.context), None)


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


def test_a_command_that_hangs_again_and_again(agent):
    results = [start_task(agent, "npm test", f"b{n}", timedOutAfterMs=120000) for n in range(5)]
    assert actions(results) == ["", "", "warn", "", ""]


def test_a_subagents_messages_do_not_reset_the_budget(agent):
    configure(budget_calls=6)
    agent.prompt()
    results = []
    for n in range(8):
        results.append(Agent(agent="helper").bash(f"make {n}", FAILURE))
        agent.prompt(f'<agent-message from="helper">Failed {n} times</agent-message>')
    assert [result.ran for result in results] == [True] * 6 + [False] * 2
    assert totals()["runs"] == 1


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


def test_one_task_is_handed_down_and_down(agent):
    agents = [agent, *(Agent(agent=f"sub{n}") for n in range(38))]
    told = [delegate(each, f"sub{n}", status="async_launched")[1].person for n, each in enumerate(agents)]
    assert [n for n, line in enumerate(told) if line] == [9]
    assert '10 subagents: "fix the build"' in told[9]
    assert not any(delegate(agent, f"other{n}", f"Review file {n}.")[1].person for n in range(12))


@pytest.mark.parametrize("status", ["completed", "async_launched"])
def test_the_parent_starts_the_same_looping_subagent(agent, status):
    results = []
    for n in range(3):
        if status == "completed":
            assert "halt" in Agent(agent=f"sub{n}").fail(times=6)
        results += agent.finish(delegate(agent, f"sub{n}", status=status))
        if status != "completed":
            assert "halt" in Agent(agent=f"sub{n}").fail(times=6)
    assert "subagents have been stopped 2 times" in results[2].context
    assert 'subagent "fix the build" was stopped' in results[1].person
    assert "No rule to make" in results[1].context


def test_powershell(agent):
    def shell(command, text):
        return agent.bash(command, text, tool="PowerShell")

    looks = {"Get-ChildItem C:\\src\\ | Where-Object { $_.Length -gt 1 }": "a.cs", "git status 2>$null": "clean"}
    assert actions(shell(*call) for look in looks.items() for call in (("dotnet build", FAILURE), look)) == [""] * 4
    assert shell("dotnet build", FAILURE).action == "deny"
    shell("Get-ChildItem C:\\src\\; Remove-Item obj", "")
    assert shell("dotnet build", FAILURE).action == ""
    assert shell("dotnet test", LONG * 20).action == "replace"


def test_one_subagent_of_100_loops(data, clock):
    agents = [Agent(agent=f"sub{n}") for n in range(100)]
    results = []
    for lap in range(6):
        for n, each in enumerate(agents[1:]):
            noise = hashlib.sha256(f"{lap} {n}".encode()).hexdigest()
            each.bash(f"grep -rn {noise * 4} src", "\n".join(f"{noise} {line}" for line in range(60)))
        results += agents[0].fail()
        assert sum(path.stat().st_size for path in data.glob("state/*")) < 256 << 10
    assert results == ["", "", "deny", "deny", "deny", "halt"]


@pytest.mark.parametrize("counter", ["\n[rerun: b{}]", "\n\n[result-id: r{}]"])
@pytest.mark.parametrize("text", [FAILURE, "src/a.py"])
def test_a_counter_after_each_result(agent, counter, text):
    assert actions(agent.bash("grep -l a src", text + counter.format(n)) for n in range(3)) == ["", "", "deny"]


def test_heeded_blocks_never_add_up_to_a_halt(agent):
    for n in range(8):
        assert agent.fail(f"make {n}", times=3)[2] == "deny"
    assert totals()["halts"] == 0
    assert len(report("incidents")["incidents"]) >= 1


@pytest.mark.parametrize("sibling", [lambda n: "make other", lambda n: f"pytest test_{n}.py"], ids=["loops", "works"])
def test_a_loop_beside_a_busy_sibling_is_doubtful_and_still_ends(clock, sibling):
    results = []
    for n in range(9):
        Agent(agent="sibling").bash(sibling(n), "Exit code 1\nno")
        results += Agent(agent="looper").fail()
        clock[0] += 1
    assert all(action in ("", "warn") for action in results[:5])
    assert results[-1] == "halt"


def test_a_piped_failure_that_prints_its_duration(agent):
    texts = [f"FAILED t.py::a - KeyError: 'x'\n{LONG[:300]}\n1 failed in 0.{n + 10}s" for n in range(6)]
    results = [agent.bash("pytest -q 2>&1 | tail", text) for text in texts]
    assert actions(results) == ["", "", "deny", "deny", "deny", "halt"]


def test_different_errors_behind_one_closing_line(agent):
    for name in ("cart", "total", "price", "tax", "order"):
        error = f"error[E0425]: cannot find `{name}`\n --> src/{name}.rs:4:1\n{LONG}error: could not compile `app`"
        assert agent.bash("cargo build", f"Exit code 101\n{error}").action == ""
        agent.edit(new=name)


@pytest.mark.parametrize(
    "between",
    [
        lambda agent, n: agent.call("TaskUpdate", {"taskId": str(n)}, f"Updated task {n}"),
        lambda agent, n: agent.bash("git branch --show-current", "main"),
        lambda agent, n: [agent.bash(f"cat {n}{name}", f"{n}{name}") for name in "abcdef"],
    ],
    ids=["a to-do", "the branch", "six reads"],
)
def test_what_only_looks_busy_does_not_hide_a_loop(agent, between):
    assert "halt" in [action for n in range(10) for action in (agent.fail()[0], between(agent, n))]


def test_a_slow_read_loop_ends_though_blocks_invite_it_again(agent, project, clock):
    (project / "a").write_text(BIG)
    results = []
    for _ in range(10):
        results.append(agent.read(project / "a").action)
        clock[0] += 25
    assert results[-1] == "halt"


def test_a_prompt_clears_a_tasks_record(agent):
    for n in range(2):
        Agent(agent=f"sub{n}").fail(times=6)
        agent.finish(delegate(agent, f"sub{n}"))
    agent.prompt("I fixed the Makefile.")
    assert agent.finish(delegate(agent, "sub2"))[0].action == ""


def test_changing_output_that_merely_mentions_an_error_is_no_loop(agent):
    texts = [f"12:00:{n + 10} ERROR retry\n{LONG[:300]}" for n in range(8)]
    assert actions(agent.bash("docker logs app | tail", text) for text in texts) == [""] * 8


def test_a_plan_that_is_looked_at_between_stretches_of_reading(agent):
    for n in range(9):
        assert agent.bash("cat plan.md", "- read the code").action == ""
        assert all_ran([agent.bash(f"cat {n}{name}", f"{n}{name}") for name in "abcdef"])


def test_a_failure_that_only_says_what_it_was_starting_is_sure(agent):
    assert actions(agent.bash("./etl", "Exit code 137\nProcessing users.csv\nKilled") for _ in range(3))[2] == "deny"


def test_what_another_agent_did_before_the_first_attempt_casts_no_doubt(agent):
    agent.bash("ls", "a")
    Agent(agent="helper").bash("pip install a", "done")
    assert agent.fail(times=3) == ["", "", "deny"]
