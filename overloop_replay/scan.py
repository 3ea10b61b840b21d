"""The `scan` command."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import overloop
from overloop import OverloopError
from overloop_replay import history
from overloop_replay.advice import is_set, own_settings
from overloop_replay.report import Report
from overloop_replay.screen import print_screen
from overloop_replay.survey import Assignment, survey
from overloop_replay.transcripts import ENDINGS

if TYPE_CHECKING:
    from argparse import Namespace
    from collections.abc import Iterator

    from overloop import Config
    from overloop_replay.history import SessionFiles
    from overloop_replay.summary import Summary, Sums


def sessions_named(names: list[str]) -> list[SessionFiles]:
    """Return the sessions at these paths or with these ids, or else the person's whole history."""
    if names:
        return history.sessions_at([history.path_of(name) for name in names])
    return history.own_sessions()


def is_wanted(session: SessionFiles, args: Namespace, since: float) -> bool:
    """Tell whether a session passes --session, --since and --project."""
    if not session.id.startswith(args.session or ""):
        return False
    if since and not session.was_written_since(since):
        return False
    return not args.project or session.ran_in(args.project)


def check_output(path: str, sessions: list[SessionFiles]) -> None:
    """Refuse, before the long work, a page that cannot be written or would replace a transcript."""
    if not os.path.isdir(os.path.dirname(os.path.abspath(path))):
        raise OverloopError(f"{path}: its folder does not exist")
    if os.path.isdir(path):
        raise OverloopError(f"{path} is a folder; --html needs a file's name")
    is_read = os.path.exists(path) and any(os.path.realpath(one.path) == os.path.realpath(path) for one in sessions)
    if is_read or path.lower().endswith(ENDINGS):
        raise OverloopError(f"{path}: the page would overwrite a transcript; give --html a name such as report.html")


def readings(jobs: list[Assignment], since: float) -> Iterator[tuple[Summary, Sums]]:
    """Yield what was read of each session that was active in the period, and warn of what could not be."""
    for summary, sums in survey(jobs):
        if summary.problem:
            overloop.warn(f"{summary.session.path}: {summary.problem}")
        if summary.calls or summary.bill.requests or not since:
            yield summary, sums


def scan(args: Namespace, config: Config) -> int:
    """Report where past sessions' money went, what overloop would have done in them, and what would cut the bill."""
    since = overloop.parse_since(args.since) if args.since else 0.0
    sessions = sessions_named(args.names)
    if args.html:
        check_output(args.html, sessions)
    jobs = [Assignment(session, config, since) for session in sessions if is_wanted(session, args, since)]
    report = Report(readings(jobs, since), args.top)
    if not sessions:
        places = ", ".join(args.names or history.history_folders())
        overloop.warn(f"there are no .jsonl or .jsonl.gz transcripts in {places}")
    elif not report.sessions:
        overloop.warn(f"of {overloop.counted(len(sessions), 'session')}, none passes --since, --project and --session")
    if not args.names:
        for advice in report.advice:
            advice.already_set = is_set(advice, own_settings())
    if args.html:
        from overloop_replay.page import write_page

        write_page(args.html, report, jobs)
    if args.json:
        overloop.print_json(report.document())
    elif args.html:
        overloop.tell(f"Wrote {args.html}. It quotes titles, paths and commands, so read it before you share it.")
    elif report.sessions:
        print_screen(report)
    return 0
