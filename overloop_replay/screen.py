"""Prints the report in a terminal."""

from __future__ import annotations

import os
import sys
import textwrap
import unicodedata
from typing import TYPE_CHECKING

import overloop
from overloop_replay import wording
from overloop_replay.wording import dollars, percent, short

if TYPE_CHECKING:
    from collections.abc import Iterable

    from overloop_replay.report import Report

WIDEST = 80
INDENT = GAP = "  "
WEEKS_SHOWN = 6
LOOPS_SHOWN = 3
PROJECT_COLUMNS = 14


def columns_of(text: str) -> int:
    """Count the columns that a terminal gives a text."""
    wide = sum(1 for char in text if unicodedata.east_asian_width(char) in "WF")
    return len(text) + wide - sum(1 for char in text if unicodedata.combining(char))


def can_print(text: str) -> bool:
    """Tell whether the output's encoding has these characters."""
    try:
        text.encode(sys.stdout.encoding or "ascii")
    except UnicodeError:
        return False
    return True


def cut_to_columns(text: str, columns: int) -> str:
    """Cut a text to a width, as it will be printed."""
    if not can_print(text):
        encoding = sys.stdout.encoding or "ascii"
        text = text.encode(encoding, "replace").decode(encoding)
    if columns_of(text) <= columns:
        return text
    mark = "…" if can_print("…") else "~"
    text = text[:columns]
    while text and columns_of(text) >= columns:
        text = text[:-1]
    return text + mark


class Screen:
    """Prints headings, sentences and tables within one width."""

    def __init__(self) -> None:
        self.width = min(overloop.screen_width(), WIDEST)
        self.bold = sys.stdout.isatty() and not os.environ.get("NO_COLOR")

    def emphasised(self, text: str) -> None:
        """Print overloop's own words, in bold where that shows."""
        for line in textwrap.wrap(text, self.width):
            print(f"\x1b[1m{line}\x1b[0m" if self.bold else line)

    def heading(self, text: str) -> None:
        """Begin a section."""
        print()
        self.emphasised(text)

    def line(self, text: str) -> None:
        """Print one line, cut to fit."""
        print(cut_to_columns(overloop.printable(text), self.width).rstrip())

    def sentences(self, texts: Iterable[str], indent: str = INDENT) -> None:
        """Print each text on as many lines as it needs."""
        for text in texts:
            for line in textwrap.wrap(text, self.width - len(indent), break_on_hyphens=False):
                self.line(indent + line)

    def step(self, where: str, what: str) -> None:
        """Print what to type, which is never cut or broken."""
        line = f"{INDENT * 2}{where} {what}"
        if columns_of(line) > self.width:
            self.sentences([where], indent=INDENT * 2)
            line = INDENT * 3 + what
        overloop.say(line)

    def room_after(self, rows: list[list[str]]) -> int:
        """Count the columns that are left for one more cell in each row."""
        return self.width - len(INDENT) - sum(max(map(columns_of, column)) + len(GAP) for column in zip(*rows))

    def table(self, alignments: str, rows: list[list[str]]) -> None:
        """Print rows, with each column to the left (<) or the right (>). The last gives way to fit."""
        widths = [max(map(columns_of, column)) for column in zip(*rows)]
        for row in rows:
            cells = []
            for cell, width, alignment in zip(row, widths, alignments):
                padding = " " * (width - columns_of(cell))
                cells.append(cell + padding if alignment == "<" else padding + cell)
            self.line((INDENT + GAP.join(cells)).rstrip())

    def bars(self, alignments: str, rows: list[list[str]], values: list[float]) -> None:
        """Print rows, each with a bar for its value in the room that is left."""
        block = "█" if can_print("█") else "#"
        scale = self.room_after(rows) / max(values)
        self.table(alignments + "<", [[*row, block * round(value * scale)] for row, value in zip(rows, values)])


def print_total(screen: Screen, report: Report) -> None:
    """Print the period and what it cost."""
    total = f": {dollars(report.bill.usd)}" if report.bill.usd else ""
    screen.emphasised(wording.period(report) + total)
    screen.sentences([wording.volume(report) + "."], indent="")
    if report.bill.usd:
        screen.sentences([wording.LIST_PRICES], indent="")
    screen.sentences(wording.gaps(report), indent="")


def print_causes(screen: Screen, report: Report) -> None:
    """Print where the money went."""
    screen.heading("Where it went")
    spend = vars(report.bill.spend)
    rows = [[wording.CAUSES[cause], dollars(usd), percent(usd, report.bill.usd)] for cause, usd in spend.items()]
    screen.bars("<>>", rows, list(spend.values()))


def print_guards(screen: Screen, report: Report) -> None:
    """Print what the guards would have done and, where they ran, what they did."""
    screen.heading("What overloop's guards would have done (modelled)")
    screen.sentences(wording.guards(report))
    for summary, finding in report.loops()[:LOOPS_SHOWN]:
        screen.line(f"{INDENT}{wording.short_id(summary)}, {wording.loop(finding)}")
    if report.sums.guarded.sessions:
        screen.heading("What they really did")
        screen.sentences(wording.guarded(report))


def print_sessions(screen: Screen, report: Report) -> None:
    """Print the dearest sessions."""
    rows = [
        [
            dollars(summary.bill.usd) if summary.bill.usd else short(summary.bill.tokens.total),
            wording.day_of(summary.last),
            wording.short_id(summary),
            cut_to_columns(wording.plain(wording.last_name(summary.project)), PROJECT_COLUMNS),
            wording.title_of(summary),
        ]
        for summary in report.dearest_sessions()
    ]
    if rows:
        screen.heading("Dearest sessions" if report.bill.usd else "Largest sessions, in tokens")
        screen.table("><<<<", rows)


def print_flagged(screen: Screen, report: Report) -> None:
    """Print the transcripts in which the guards find most. This stands in where there is no usage to rank them by."""
    flagged = [summary for summary in report.sessions if summary.findings][: report.top]
    rows = [
        [f"{summary.calls:,}", f"{len(summary.findings):,}", os.path.basename(summary.session.path)]
        for summary in flagged
    ]
    if rows:
        screen.heading("Worst sessions")
        screen.table(">><", [["calls", "findings", "transcript"], *rows])


def print_outputs(screen: Screen, report: Report) -> None:
    """Print the commands and files that cost most to carry."""
    rows = [
        [dollars(carried.usd), f"{short(carried.tokens)} tokens", overloop.counted(carried.calls, "call")]
        for carried in report.outputs.values()
    ]
    room = screen.room_after(rows)
    for row, source in zip(rows, report.outputs):
        row.append(wording.source_name(source, report, room))
    if rows:
        screen.heading("Output that cost most to carry in the context (estimated)")
        screen.table(">>><", rows)


def print_weeks(screen: Screen, report: Report) -> None:
    """Print the cost of a request in each of the last weeks."""
    weeks = [(monday, bill) for monday, bill in report.weeks().items() if bill.usd][-WEEKS_SHOWN:]
    if len(weeks) < 2:
        return
    rows = [
        [
            monday.isoformat(),
            overloop.counted(bill.requests, "request"),
            f"{short(bill.mean_context)} context",
            dollars(bill.usd_per_request, 3),
        ]
        for monday, bill in weeks
    ]
    screen.heading("Cost of a request, by week")
    screen.bars("<>>>", rows, [bill.usd_per_request for _, bill in weeks])


def print_advice(screen: Screen, report: Report) -> None:
    """Print the settings that are worth trying."""
    screen.heading("What would cut it (modelled)")
    if not report.advice:
        screen.sentences([wording.no_advice(report)])
    for advice in report.advice:
        screen.sentences([wording.advice_claim(advice)])
        screen.sentences([wording.advice_price(advice)], indent=INDENT * 2)
        screen.step(*wording.advice_step(advice))


def print_screen(report: Report) -> None:
    """Print the whole report. The advice comes last, where the eye is when the command ends."""
    screen = Screen()
    print_total(screen, report)
    if report.bill.usd:
        print_causes(screen, report)
    print_guards(screen, report)
    if report.bill.requests:
        print_sessions(screen, report)
    else:
        print_flagged(screen, report)
    if report.bill.usd:
        print_outputs(screen, report)
        print_weeks(screen, report)
        print_advice(screen, report)
