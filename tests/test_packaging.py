"""Every way of getting overloop does the main job, and goes on doing it once the source is deleted."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from support import CASES, ROOT, TOOLS, Agent, need, posix_only, run

import overloop

SOURCES = ("overloop.py", *overloop.companion_files(ROOT), "build.py", "pyproject.toml", "README.md", "LICENSE")


@pytest.fixture
def clone(tmp_path):
    (tmp_path / "clone").mkdir()
    for name in SOURCES:
        (tmp_path / "clone" / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(ROOT / name, tmp_path / "clone" / name)
    return tmp_path / "clone"


def succeed(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout


def check_main_job():
    entry = json.loads(Path(overloop.settings_path(None)).read_bytes())["hooks"]["PreToolUse"][0]["hooks"][0]
    assert Agent(command=[entry["command"], *entry["args"]]).fail(times=3) == ["", "", "deny"]
    launcher = overloop.launcher_path()
    assert json.loads(succeed(launcher, "stats", "--json"))["totals"]["loops_blocked"] == 1
    for command in (["doctor"], ["eval", CASES / "provoked"], ["scan"], ["install"], ["uninstall", "--purge"]):
        succeed(launcher, *command)


def test_the_pyz(pyz, home):
    shutil.copy(pyz, "overloop.pyz")
    assert succeed(sys.executable, "overloop.pyz", "--version").split() == [b"overloop", overloop.__version__.encode()]
    succeed(sys.executable, "overloop.pyz", "install")
    os.remove("overloop.pyz")
    shutil.rmtree(home / ".shiv")
    check_main_job()


@posix_only
def test_the_build_is_reproducible(pyz, clone):
    need(TOOLS.is_dir(), "there is no .tools; use `python3 build.py test`")
    (clone / ".tools").symlink_to(TOOLS)
    os.utime(clone / "overloop.py", (1, 1))
    succeed(sys.executable, clone / "build.py", umask=0o077, env={**os.environ, "TZ": "Asia/Tokyo"})
    assert (clone / "dist" / "overloop.pyz").read_bytes() == pyz.read_bytes()


@posix_only
@pytest.mark.system
@pytest.mark.parametrize("route", ["wheel", "git"])
def test_pip(clone, tmp_path, index_env, route):
    succeed(sys.executable, "-m", "venv", tmp_path / "env")
    pip = [tmp_path / "env" / "bin" / "python", "-m", "pip"]
    if route == "wheel":
        succeed(*pip, "wheel", "--no-deps", "-w", clone / "dist", clone, env=index_env)
        succeed(*pip, "install", "--no-index", *clone.glob("dist/*.whl"), env=index_env)
    else:
        for command in (
            ["init"],
            ["add", "."],
            ["-c", "user.name=t", "-c", "user.email=t@example.com", "commit", "-mt"],
        ):
            succeed("git", *command, cwd=clone)
        succeed(*pip, "install", f"git+{clone.as_uri()}", env=index_env)
    shutil.rmtree(clone)
    succeed(tmp_path / "env" / "bin" / "overloop", "install")
    shutil.rmtree(tmp_path / "env")
    check_main_job()


def test_the_extension_has_the_same_version():
    assert json.loads((ROOT / "vscode-extension" / "package.json").read_bytes())["version"] == overloop.__version__
