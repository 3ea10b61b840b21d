"""Two releases in one session of the real Claude Code."""

import sys

import pytest
from releases import COMMITS, install_release, released_tree
from support import ROOT, flowing, install, need, totals

client, plugin_route = pytest.importorskip("client"), pytest.importorskip("plugin_route")
pytestmark = pytest.mark.system
FAILS, attempts = plugin_route.FAILS, plugin_route.attempts
RUN = [sys.executable, ROOT / "overloop.py", "run", "--"]


@pytest.fixture
def play(home, project):
    need(sys.platform == "linux" and not client.why_not(), client.why_not())
    return lambda *script, **options: client.play(list(script), home, project, **options)


@pytest.fixture
def old_plugin(play, home, project, tmp_path):
    tree = released_tree("0.2.0", tmp_path / "old")
    plugin_route.claude(home, project, "plugin", "install", "overloop", "--marketplace", tree)


def says_to_upgrade(played, version):
    return f"runs overloop {version}" in flowing(f"{played['events']} {played['stderr']}")


@pytest.mark.parametrize("version", COMMITS)
def test_old_hooks_and_this_plugin(play, home, project, tmp_path, version):
    install_release(version, tmp_path / "old")
    plugin_route.plugin(home, project)
    assert says_to_upgrade(play(*[FAILS] * 4), version)
    assert attempts(project) == 2
    assert not says_to_upgrade(play(), version)


def test_the_old_plugin_and_these_hooks(play, old_plugin, project):
    install()
    assert says_to_upgrade(play(*[FAILS] * 4), "0.2.0")
    assert attempts(project) == 2
    assert totals()["loops_blocked"] == 2
    assert not says_to_upgrade(play(), "0.2.0")


@pytest.mark.parametrize("version", COMMITS)
def test_old_hooks_and_this_run(play, project, tmp_path, version):
    install_release(version, tmp_path / "old")
    played = play(*[FAILS] * 9, wrapper=RUN, plain=True)
    assert attempts(project) == 2
    assert played["code"] == 3
    assert says_to_upgrade(played, version)


def test_the_old_plugin_and_this_run_with_a_budget_that_it_does_not_know(play, old_plugin, home, project):
    dear = client.costing(100_000, [client.bash(f"touch made-{n}") for n in range(9)], home)
    options = {"env": {"OVERLOOP_BUDGET_USD": "1"}, "args": ["--model", "claude-sonnet-4-6"]}
    played = play(*[FAILS] * 3, *dear, wrapper=RUN, plain=True, **options)
    assert attempts(project) == 2
    assert played["code"] == 3
    assert len(list(project.glob("made-*"))) <= 4
    assert says_to_upgrade(played, "0.2.0")
