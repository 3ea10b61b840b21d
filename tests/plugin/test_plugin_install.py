"""The plugin's manifests, and each recipe in docs/plugin.md."""

import json
import os
import shlex
import sys

import pytest
from support import ROOT, cli, need, run

import overloop

client = pytest.importorskip("client", reason="the real client is driven on Linux only")
git_server, plugin_route = pytest.importorskip("git_server"), pytest.importorskip("plugin_route")
screen = pytest.importorskip("screen")
prompt, say = client.prompt, client.say
FAILS, attempts, answer_to_command = plugin_route.FAILS, plugin_route.attempts, plugin_route.answer_to_command

system = pytest.mark.system


def manifest(name):
    return json.loads((ROOT / name).read_text("utf-8"))


def test_the_manifests_name_this_version_and_files_that_exist():
    plugin, (entry,) = manifest(".claude-plugin/plugin.json"), manifest(".claude-plugin/marketplace.json")["plugins"]
    assert plugin["version"] == overloop.__version__
    assert entry == {"name": "overloop", "source": "./"}  # It has no version of its own to go stale.
    assert all((ROOT / "plugin" / name).is_file() for name in manifest(plugin["hooks"])["modules"])


def test_the_root_has_no_folder_that_a_plugin_gives_a_meaning():
    meaningful = {"bin", "commands", "agents", "skills", "hooks", ".mcp.json", "settings.json", "package.json"}
    assert meaningful.isdisjoint(os.listdir(ROOT))


@pytest.fixture
def bare_home():
    need(sys.platform == "linux" and not client.why_not(), client.why_not())


def commit_team_settings(home, project, source):
    """Give a project the settings that docs/plugin.md shows, and let the person trust its folder."""
    settings = {
        "extraKnownMarketplaces": {"overloop": {"source": source}},
        "enabledPlugins": {"overloop@overloop": True},
    }
    (project / ".claude").mkdir(exist_ok=True)
    (project / ".claude" / "settings.json").write_text(json.dumps(settings))
    screen.skip_first_run_questions(home, project)


@system
def test_a_team_that_commits_a_copy_is_guarded_from_the_first_session(bare_home, home, project):
    commit_team_settings(home, project, {"source": "directory", "path": "./.claude/overloop"})
    plugin_route.marketplace(project / ".claude" / "overloop")
    with screen.Screen(home, project, allowed=["Bash"]) as claude:
        claude.turn("Deploy.", *[FAILS] * 3, say("Stuck."), until="Stuck.")
    assert attempts(project) == 2
    assert cli("doctor").code == 0


@system
@pytest.mark.parametrize("who", ["person", "job"])
def test_a_team_that_names_the_repository(bare_home, home, project, tmp_path, who):
    source, url = plugin_route.marketplace(tmp_path / "overloop.git"), f"{git_server.URL}/overloop.git"
    for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
        assert run("git", *command, cwd=source).returncode == 0
    commit_team_settings(home, project, {"source": "git", "url": url})
    served = [sys.executable, git_server.__file__, tmp_path]
    if who == "person":
        install = ["plugin", "install", "overloop", "--marketplace", url, "--scope", "project"]
        client.play([], home, project, plain=True, wrapper=[*served, "sh", "-c", f'"$0" {shlex.join(install)}'])
        client.play([FAILS] * 3, home, project)
    else:
        client.play([FAILS] * 3, home, project, wrapper=served, env={"CLAUDE_CODE_SYNC_PLUGIN_INSTALL": "1"})
    assert attempts(project) == 2
