"""Health and the dollar budget, as they follow from the transcripts of the real Codex and Copilot CLI."""

import json

import pytest
from support import cli, configure, flowing, need, report, run, unguarded

other_agents = pytest.importorskip("other_agents")
CODEX, COPILOT, say = other_agents.CODEX, other_agents.COPILOT, other_agents.say
pytestmark = [pytest.mark.system, pytest.mark.parametrize("agent", [CODEX, COPILOT], ids=lambda agent: agent.name)]


@pytest.fixture
def play(agent, home, project):
    need(not other_agents.why_not(agent), other_agents.why_not(agent))
    assert run("git", "init", "-q").returncode == 0
    return lambda *script, **options: other_agents.play(agent, list(script), home, project, **options)


def test_a_session_without_trust_raises_the_alarm_and_a_guarded_one_clears_it(agent, play, home, project):
    assert cli("install", "--agent", agent.name, *["--project"] * (agent is COPILOT)).code == 0
    untrusted = {"args": []} if agent is CODEX else {}
    play(say("No tool is needed."), **untrusted)
    assert unguarded() == []
    play(agent.shell("ls"), **untrusted)
    [alarm] = unguarded()
    assert f"in {project}, and the hook did not run" in alarm
    assert "you have not trusted" in alarm
    assert alarm in flowing(cli("doctor").out)
    assert "NOT RUNNING" in cli("stats", "--line").out

    if agent is COPILOT:
        (home / ".copilot" / "config.json").write_text(json.dumps({"trustedFolders": [str(project)]}))
    played = play(*agent.subagent(agent.shell("ls"), say("Done.")))
    assert "sub1" in [made["agent"] for made in played["calls"]]
    assert unguarded() == []
    assert "NOT RUNNING" not in cli("stats", "--line").out


def test_a_budget_of_dollars(agent, play, home, project):
    assert cli("install", "--agent", agent.name).code == 0
    configure(budget_usd=0.05)
    is_written = f"grep -rqE --include='*.jsonl' 'okens.:60000' '{home}'"
    wait = f"for n in $(seq 600); do {is_written} && exit; sleep 0.1; done"
    dear = {**agent.shell("touch second"), "tokens": 60_000}
    play(agent.shell("touch first"), dear, {**agent.shell("touch late"), "outside": wait})
    assert (project / "first").exists()
    assert not (project / "late").exists()
    assert "usd" in [incident["rule"] for incident in report("incidents")["incidents"]]
