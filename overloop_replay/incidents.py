"""Shows and exports incidents."""

from __future__ import annotations

import json
import os
import sys
from typing import TYPE_CHECKING

import overloop
from overloop import OverloopError, field, one_line, say
from overloop_replay.cases import read_case

if TYPE_CHECKING:
    from argparse import Namespace

    from overloop import Config, Json


def timeline_row(step: Json) -> list[str]:
    """Describe one step of a case: when, what came of it, and what it was."""
    when = "{}:{:02}".format(*divmod(int(step["time"]), 60)) if "time" in step else ""
    if "event" in step:
        return [when, "", f"({'a change by another agent' if step['event'] == 'change' else step['event']})"]
    played = overloop.step_of(overloop.call_of(step["tool"], step.get("input", {}), ""))
    overloop.record_result(played, overloop.result_as_delivered(step["tool"], step.get("result", "")))
    outcome = "failed" if step["error"] else "ok"
    said = one_line(overloop.key_line_of(played), 80)
    what = f"{played.describe()} -> {said}" if said else played.describe()
    return [when, "BLOCKED" if step.get("blocked") else outcome, what]


def show_incident(args: Namespace, config: Config) -> int:
    """Print an incident as a timeline."""
    row = overloop.find_stored("incidents", args.names)[0]
    case = read_case(row["path"])
    if args.json:
        overloop.print_json(overloop.parse_object(overloop.read_text(row["path"]), row["path"]))
        return 0
    say(
        f"Incident {row['id']}: {row['rule']}, {row['action']}, {overloop.clock(row['time'])}",
        f"Project  {row['project']}",
        f"Session  {row['session']} {field(case, 'agent')}".rstrip(),
        "",
    )
    overloop.print_table([["time", "outcome", "step"], *map(timeline_row, case["steps"])])
    say(
        "",
        field(case, "message"),
        "",
        f"If this was wrong: overloop incidents export {row['id']} --expect none -o wrong-block.json",
    )
    return 0


def export_incident(args: Namespace, config: Config) -> int:
    """Write an incident as a regression case, without the session and project that it came from."""
    path = overloop.find_stored("incidents", args.names)[0]["path"]
    read_case(path)
    case = overloop.parse_object(overloop.read_text(path), path)
    case = {key: value for key, value in case.items() if key not in ("session", "agent", "project")}
    if args.expect == "none":
        case["expect"] = {"guard": case.get("guard", "loop"), "at_most": "none"}
    text = json.dumps(case, indent=1) + "\n"
    if not args.output:
        sys.stdout.write(text)
    elif os.path.lexists(args.output) and not args.force:
        raise OverloopError(f"{args.output} exists; --force overwrites it")
    else:
        overloop.write_file(os.path.realpath(args.output), [text.encode()])
        if args.json:
            overloop.print_json({"path": args.output})
        else:
            say(f"Wrote {args.output}. It quotes commands and output, so read it before you share it.")
    return 0
