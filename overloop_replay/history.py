"""Finds the sessions that a command was given, by path or by id."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from overloop import OverloopError
from overloop_replay.files import find_files
from overloop_replay.lines import Lines
from overloop_replay.readers import READERS, reader_for
from overloop_replay.records import Opening
from overloop_replay.transcripts import ENDINGS

if TYPE_CHECKING:
    from collections.abc import Iterator

    from overloop_replay.records import Fact, Reader


@dataclass
class SessionFiles:
    """The files of one session."""

    path: str
    agent: str  # The name of its reader.
    id: str
    subagent_files: list[str]

    @property
    def reader(self) -> Reader:
        """Return the reader of the session's agent."""
        return next(reader for reader in READERS if reader.name == self.agent)

    def records(self, lines: Lines) -> Iterator[Fact]:
        """Read the session."""
        return self.reader.read(self.path, self.subagent_files, lines)

    def statuses(self) -> Iterator[os.stat_result]:
        """Yield the status of each file that is still there."""
        for path in (self.path, *self.subagent_files, *self.reader.side_files(self.path)):
            try:
                yield os.stat(path)
            except OSError:
                continue

    def was_written_since(self, when: float) -> bool:
        """Tell, without reading the session, whether it can hold anything from that time on."""
        return any(status.st_mtime >= when for status in self.statuses())

    def ran_in(self, folders: list[str]) -> bool:
        """Tell whether the session began at or below one of the folders."""
        cwd = next((record.cwd for record in self.records(Lines()) if isinstance(record, Opening)), "")
        spellings = [resolve(folder) for folder in folders for resolve in (os.path.abspath, os.path.realpath)]
        starts = tuple(os.path.normcase(os.path.join(folder, "")) for folder in spellings)
        return bool(cwd) and os.path.normcase(os.path.join(cwd, "")).startswith(starts)


def history_folders() -> list[str]:
    """Return the folders in which the agents keep their sessions."""
    return [folder for reader in READERS for folder in reader.folders()]


def sessions_at(paths: list[str]) -> list[SessionFiles]:
    """Return the sessions in files and folders. A subagent's file goes with its session, if that is there too."""
    sessions = []
    joined: set[str] = set()
    for path in find_files(paths, ENDINGS):
        if path not in joined:
            reader = reader_for(path)
            subagent_files = reader.subagent_files(path)
            joined.update(map(os.path.normpath, subagent_files))
            sessions.append(SessionFiles(path, reader.name, reader.session_id(path), subagent_files))
    return [session for session in sessions if session.path not in joined]


def own_sessions() -> list[SessionFiles]:
    """Return the person's whole history."""
    return sessions_at([folder for folder in history_folders() if os.path.isdir(folder)])


def path_of(name: str) -> str:
    """Return a path as it is, and the path of the person's session for an id or the start of one."""
    if os.path.exists(name):
        return name
    paths = [
        path
        for reader in READERS
        for path in find_files([folder for folder in reader.folders() if os.path.isdir(folder)], ENDINGS)
        if name and reader.session_id(path).startswith(name)
    ]
    if not paths:
        raise OverloopError(f"{name}: no such file or folder, and no session's id starts with that")
    if len(paths) > 1:
        raise OverloopError(f"{name}: {len(paths):,} sessions have such an id, among them {paths[0]} and {paths[1]}")
    return paths[0]
