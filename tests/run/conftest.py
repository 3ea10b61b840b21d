"""Jobs under `overloop run`, with a stand-in for Claude Code."""

import sys

import pytest
from jobs import RUN, STAND_IN, STARTS
from support import (
    run,
)


@pytest.fixture(autouse=True)
def temp(tmp_path, monkeypatch):
    """The folder for temporary files."""
    folder = tmp_path / "temp"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.fixture
def claude(tmp_path):
    (tmp_path / "claude.py").write_text(STAND_IN)
    return [sys.executable, tmp_path / "claude.py"]


@pytest.fixture
def job(claude):
    return lambda code="", *words, **options: run(*RUN, *claude, STARTS + code, *words, **options)
