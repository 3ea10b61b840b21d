"""The `scan` command."""

from __future__ import annotations

import os
import sys
from collections import Counter
from typing import TYPE_CHECKING

import overloop
from overloop import counted, say
from overloop_replay.files import find_files
from overloop_replay.transcripts import Transcript, subagent_files

if TYPE_CHECKING:
    from argparse import Namespace

    from overloop import Config, Json


def sessions_in(paths: list[str]) -> list[str]:
    """Return the transcripts at these paths, less the subagent files that will be replayed with their session."""
    files = find_files(paths, (".jsonl", ".jsonl.gz"))
    joined = {name for path in files for name in subagent_files(path)}
    return [path for path in files if path not in joined]


def totals_of(counts: Counter[str]) -> Json:
    """Return counts in the shape of `stats`."""
    return overloop.total([dict(counts)])


def print_scan(reports: list[Json], totals: Json, top: int) -> None:
    """Print the worst transcripts and the sums."""
    flagged = [report for report in reports if report["findings"]]
    if flagged and top > 0:
        rows = [
            [
                report["calls"],
                *(report["totals"][name] for name in overloop.COUNTERS[:5]),
                report["totals"]["tokens_saved_estimate"],
                os.path.basename(report["path"]),
            ]
            for report in flagged[:top]
        ]
        overloop.print_table([["calls", "loops", "warned", "reads", "trims", "halts", "~tokens", "transcript"], *rows])
        for report in flagged[: min(top, 3)]:
            if loop := next((found for found in report["findings"] if found["guard"] == "loop"), None):
                say("", report["path"], f"  call {loop['call']}, {loop['rule']}: {loop['summary']}")
        say("")
    say(
        f"{counted(len(reports), 'transcript')}, {counted(sum(report['calls'] for report in reports), 'call')}. "
        f"overloop would have acted in {len(flagged):,}.",
        "  " + ", ".join(f"{label}: {totals[name]:,}" for label, name in zip(overloop.LABELS, overloop.COUNTERS)),
        "  {chars_saved:,} characters saved, an estimated {tokens_saved_estimate:,} tokens".format(**totals),
        "A replay cannot show how the model would have reacted to a block.",
    )
    if unreadable := sum(report["unreadable_lines"] for report in reports):
        say(f"{counted(unreadable, 'line')} could not be read.")


def scan(args: Namespace, config: Config) -> int:
    """Report what overloop would have done in past sessions."""
    history = os.path.join(os.path.dirname(overloop.settings_path(None)), "projects")
    files = sessions_in(args.names or [history] * os.path.isdir(history))
    if not files:
        overloop.warn(f"there are no .jsonl or .jsonl.gz transcripts in {', '.join(args.names or [history])}")
    reports: list[Json] = []
    totals = Counter[str]()
    for index, path in enumerate(files):
        if sys.stderr.isatty():
            print(f"\rScanning {index + 1:,} of {len(files):,}", end="", file=sys.stderr, flush=True)
        done = Transcript(path, config)
        if done.problem or (done.unreadable and not done.rows):
            overloop.warn(f"{path}: {done.problem or 'this is not a transcript, with one JSON object a line'}")
        totals.update(done.replay.totals)
        reports.append(
            {
                "path": path,
                "calls": done.replay.calls,
                "findings": done.replay.findings,
                "totals": totals_of(done.replay.totals),
                "unreadable_lines": done.unreadable,
                "subagent_files": done.subagents,
            }
        )
    if sys.stderr.isatty():
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
    reports.sort(key=lambda report: [-report["totals"][name] for name in ("halts", "loops_blocked", "chars_saved")])
    if args.json:
        unreadable = sum(report["unreadable_lines"] for report in reports)
        overloop.print_json({"transcripts": reports, "totals": totals_of(totals), "unreadable_lines": unreadable})
    else:
        print_scan(reports, totals_of(totals), args.top)
    return 0
