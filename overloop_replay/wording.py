"""The words and numbers that the screen and the page share."""

from __future__ import annotations

import re
import time
from typing import TYPE_CHECKING

import overloop
from overloop import counted
from overloop_replay.advice import COMPACTS_BELOW_WINDOW, WINDOW, WORTH_ADVISING

if TYPE_CHECKING:
    from overloop import Json
    from overloop_replay.advice import Advice
    from overloop_replay.outputs import OutputSource
    from overloop_replay.report import Report
    from overloop_replay.summary import Summary

# The fields of a Spend.
CAUSES = {
    "context_reads": "Reading the context again",
    "new_context": "Adding to the context",
    "cache_rewrites": "Resending after a cache miss",
    "output": "The model's output",
}
LIST_PRICES = "Dollars are API list prices. On a subscription, read them as a guide to what uses up your limits."
NAMED_MODELS = 5
ID_CHARS = 8


def concealed(text: str) -> str:
    """Return text from a transcript, with its secrets masked."""
    return overloop.number_secrets(overloop.conceal(text))


def plain(text: str, width: int = 200) -> str:
    """Return text from a transcript as one line that is safe to show."""
    return overloop.one_line(concealed(text), width)


def dollars(usd: float, places: int = 2) -> str:
    """Return $1,234.50 or -$0.20."""
    sign = "-" if round(usd, places) < 0 else ""
    return f"{sign}${abs(usd):,.{places}f}"


def percent(part: float, whole: float) -> str:
    """Return 22%, 0.4% or <0.1%."""
    share = part / whole if whole else 0.0
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.01 else f"{share:.0%}"


def short(number: float) -> str:
    """Return 1,543,000 as 1.54M."""
    rounded = float(f"{number:.3g}")
    for size, unit in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if rounded >= size:
            return f"{rounded / size:g}{unit}"
    return f"{rounded:g}"


def day_of(when: float) -> str:
    """Return a time's local date, or nothing for no time."""
    return time.strftime("%Y-%m-%d", time.localtime(when)) if when else ""


def last_name(path: str) -> str:
    """Return the last part of a path from any system."""
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def title_of(summary: Summary) -> str:
    """Name a session."""
    return plain(summary.title or summary.session.id)


def short_id(summary: Summary) -> str:
    """Return enough of a session's id to give to `scan` or `plot`."""
    return overloop.printable(summary.session.id[:ID_CHARS])


def source_name(source: OutputSource, report: Report, width: int = 200) -> str:
    """Name a command or a file. A file is named from its project's folder on, and a long path loses its start."""
    tool, name = source
    if tool == "Read":
        projects = [one.project for one in report.sessions if name.startswith((one.project + "/", one.project + "\\"))]
        if project := max(projects, key=len, default=""):
            name = last_name(project) + name.removeprefix(project)
        name = plain(name, 1000)
        room = max(width - len("Read "), 10)
        if len(name) > room:
            name = "..." + name[len("...") - room :]
    return plain(f"{tool} {name}")


def period(report: Report) -> str:
    """Say how many sessions there were, and when."""
    days = dict.fromkeys(day_of(when) for when in (report.first, report.last) if when)
    sessions = counted(len(report.sessions), "session")
    return f"{sessions}, {' to '.join(days)}" if days else sessions


def volume(report: Report) -> str:
    """Say how much work there was."""
    calls = counted(report.calls, "tool call")
    if not report.bill.requests:
        return f"{calls}; no message records its tokens"
    return f"{short(report.bill.tokens.total)} tokens in {counted(report.bill.requests, 'request')}, with {calls}"


def gaps(report: Report) -> list[str]:
    """Say what the figures leave out."""
    notes = []
    if unpriced := report.sums.unpriced:
        models = [
            f"{plain(model, 50) or 'an unnamed model'} ({short(tokens)} tokens)"
            for model, tokens in unpriced.most_common(NAMED_MODELS)
        ]
        if len(unpriced) > NAMED_MODELS:
            models.append(f"{len(unpriced) - NAMED_MODELS:,} more")
        notes.append(
            f"No price is known for {', '.join(models)}, so no dollars are counted for that. "
            'You can add one under "prices" in overloop\'s config.'
        )
    unlisted = report.sums.unlisted
    if unlisted.tokens.total:
        price = f" ({dollars(unlisted.usd)})" if unlisted.usd else ""
        notes.append(
            f"The totals at the end of stream-json logs have {short(unlisted.tokens.total)} more tokens{price} "
            "than their messages show. The figures here leave those out."
        )
    if report.unreadable_lines:
        notes.append(f"{counted(report.unreadable_lines, 'line')} could not be read.")
    return notes


def guards(report: Report) -> list[str]:
    """Say what the guards would have done, and what that is worth."""
    totals = report.totals
    deeds = [
        f"{verb} {counted(totals[counter], noun)}"
        for counter, verb, noun in (
            ("loops_blocked", "blocked", "looping call"),
            ("loop_warnings", "given", "warning"),
            ("reads_blocked", "saved", "repeated read"),
            ("outputs_trimmed", "trimmed", "output"),
            ("halts", "halted", "turn"),
        )
        if totals[counter]
    ]
    if not deeds:
        return ["They would have stopped nothing. They are insurance against a runaway."]
    listed = " and ".join(filter(None, [", ".join(deeds[:-1]), deeds[-1]]))
    acted = counted(sum(1 for summary in report.sessions if summary.findings), "session")
    if report.bill.usd:
        share = percent(abs(report.guards_usd), report.bill.usd)
        worth = f"{dollars(abs(report.guards_usd))}, or {share} of the total"
    else:
        worth = f"about {abs(totals['chars_saved']) // overloop.CHARS_PER_TOKEN:,} tokens of output"
    saved = report.guards_usd if report.bill.usd else totals["chars_saved"]
    return [
        f"In {acted} they would have {listed}.",
        f"Net of notices and retries, that {'costs' if saved < 0 else 'saves'} {worth}.",
    ]


def loop(finding: Json) -> str:
    """Describe a finding."""
    return f"call {finding['call']}, {finding['rule']}: {plain(finding['summary'])}"


def guarded(report: Report) -> list[str]:
    """Say what a live overloop did, and what came of it."""
    done = report.sums.guarded
    lines = [f"overloop acted in {counted(done.sessions, 'session')}."]
    if done.blocks:
        lines.append(
            f"It blocked {counted(done.blocks, 'call')}. The agent retried {done.retries:,}, "
            f"and overruled {done.overruled:,} by getting a new result."
        )
    if done.trims:
        lines.append(
            f"It trimmed {counted(done.trims, 'output')}, "
            f"and the agent read one back {counted(done.read_backs, 'time')}."
        )
    if done.usd_lost:
        lines.append(f"Retries and read-backs cost {dollars(done.usd_lost)}, which the net figure above includes.")
    return lines


def no_advice(report: Report) -> str:
    """Say why there is no advice."""
    if not report.sums.savings:
        return "The advice is about Claude Code's settings, and none of these sessions is Claude Code's."
    return (
        "Nothing is worth changing. Neither compacting earlier nor another cache lifetime "
        f"would have saved {WORTH_ADVISING:.0%}."
    )


def advice_claim(advice: Advice) -> str:
    """Say what to do, and what it would have saved."""
    if advice.setting == WINDOW:
        deed = f"Compacting at {int(advice.value) - COMPACTS_BELOW_WINDOW:,} tokens"
    else:
        deed = f"Keeping the cache for {'an hour' if advice.value == '1h' else 'five minutes'}"
    return f"{deed} would have saved {dollars(advice.usd)}, or {advice.share:.0%}."


def advice_price(advice: Advice) -> str:
    """Say what taking the advice costs."""
    if advice.setting == WINDOW:
        return f"The price: {counted(advice.extra_compactions, 'more compaction')}, each of which loses detail."
    if advice.value == "1h":
        return "The price, already counted: each token costs 60% more to cache."
    return "The price, already counted: after a longer pause, all is sent again."


def advice_step(advice: Advice) -> tuple[str, str]:
    """Say where to type what."""
    if advice.already_set:
        return "Your settings now have it. To see its effect:", f"{overloop.own_command()} scan --since 7d"
    if advice.setting == WINDOW:
        return "In Claude Code, type:", f"/autocompact {advice.value}"
    return "In Claude Code's settings.json, add:", f'"{advice.setting}": "{advice.value}"'
