"""Sums up one session, and many."""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from overloop_replay.advice import Saving, what_if
from overloop_replay.cost import NO_RATES, Bill, PriceList, price_context
from overloop_replay.lines import Lines
from overloop_replay.outcomes import Guarded
from overloop_replay.outputs import Carried, dearest
from overloop_replay.playback import Playback
from overloop_replay.records import ModelRequest, Tokens

if TYPE_CHECKING:
    from collections.abc import Container

    from overloop import Config, Json
    from overloop_replay.advice import Setting
    from overloop_replay.cost import Turn
    from overloop_replay.history import SessionFiles
    from overloop_replay.outputs import OutputSource

KEPT_SOURCES = 5000  # Past twice this many commands and files, the cheapest are forgotten.


@dataclass
class Summary:
    """What is listed of one session."""

    session: SessionFiles
    title: str
    project: str
    first: float  # The times of its first and last requests, or 0.
    last: float
    calls: int
    findings: list[Json]
    totals: Counter[str]
    bill: Bill
    largest_context: int
    guards_usd: float
    unreadable_lines: int
    problem: str


class Sums:
    """What is only added up over sessions."""

    def __init__(self) -> None:
        self.days: dict[str, Bill] = defaultdict(Bill)  # By local date; "" for requests with no time.
        self.unpriced: Counter[str] = Counter()  # Tokens, by model.
        self.savings: dict[Setting, Saving] = defaultdict(Saving)
        self.carried: dict[OutputSource, Carried] = {}
        self.guarded = Guarded()
        self.unlisted = Bill()  # What a log's own tallies have beyond its requests.

    def add(self, other: Sums) -> None:
        """Add another session's sums."""
        for day, bill in other.days.items():
            self.days[day].add(bill)
        self.unpriced.update(other.unpriced)
        for setting, saving in other.savings.items():
            self.savings[setting].add(saving)
        for source, carried in other.carried.items():
            self.carried.setdefault(source, Carried()).add(carried)
        if len(self.carried) > 2 * KEPT_SOURCES:
            self.carried = dearest(self.carried, KEPT_SOURCES)
        self.guarded.add(other.guarded)
        self.unlisted.add(other.unlisted)

    def add_turn(self, turn: Turn) -> None:
        """Add one request."""
        request = turn.request
        day = time.strftime("%Y-%m-%d", time.localtime(request.time)) if request.time else ""
        self.days[day].add_turn(turn)
        if turn.rates is NO_RATES:
            self.unpriced[request.model] += request.tokens.total


class PricedSession:
    """A session that has been read, replayed and priced."""

    def __init__(self, session: SessionFiles, config: Config, since: float, elsewhere: Container[int] = ()) -> None:
        self.session = session
        self.lines = Lines()
        self.playback = Playback(config, session.reader, since, elsewhere)
        self.playback.play(session.records(self.lines))
        self.price_list = PriceList(config)
        self.turns = [turn for context in self.playback.contexts for turn in context]
        priced = (price_context(context, self.price_list) for context in self.playback.contexts)
        self.contexts = [context for context in priced if context]  # Only the requests that record tokens.

    def sums(self) -> Sums:
        """Return what the session adds to the sums over all."""
        sums = Sums()
        for context in self.contexts:
            for turn in context:
                if turn.counted:
                    sums.add_turn(turn)
            if self.session.agent == "claude":
                for setting, saving in what_if(context).items():
                    sums.savings[setting].add(saving)
        sums.carried = self.playback.outputs.carried()
        sums.guarded = self.playback.outcomes.really()
        self.add_unlisted(sums)
        return sums

    def add_unlisted(self, sums: Sums) -> None:
        """Add the tokens that a log's tallies have and its requests do not, at the rates of its usual model."""
        main = [turn for turn in self.turns if not (turn.request.agent or turn.request.is_aside)]
        if not self.playback.tallies or not main or not all(turn.counted for turn in main):
            return
        missing = Tokens()
        for kind in vars(missing):
            tallied = sum(getattr(tally, kind) for tally in self.playback.tallies)
            setattr(missing, kind, max(tallied - sum(getattr(turn.request.tokens, kind) for turn in main), 0))
        model = Counter(turn.request.model for turn in main).most_common(1)[0][0]
        rates = self.price_list.rates(ModelRequest("", "", 0.0, model, Tokens()))
        sums.unlisted.tokens = missing
        sums.unlisted.spend.output = rates.of(missing)
        if rates is NO_RATES and missing.total:
            sums.unpriced[model] += missing.total

    def problem(self) -> str:
        """Say what kept the session from being read whole."""
        if self.lines.unreadable and not self.lines.read:
            return self.lines.problem or "this is not a transcript, with one JSON object a line"
        return self.lines.problem

    def summary(self, sums: Sums) -> Summary:
        """Return what is listed of the session."""
        playback = self.playback
        bill = Bill()
        for day in sums.days.values():
            bill.add(day)
        counted = [turn for turn in self.turns if turn.counted]
        times = [turn.request.time for turn in counted if turn.request.time]
        return Summary(
            session=self.session,
            title=playback.naming.name(),
            project=playback.opening.cwd if playback.opening else "",
            first=min(times, default=0.0),
            last=max(times, default=0.0),
            calls=playback.calls,
            findings=playback.findings,
            totals=playback.totals,
            bill=bill,
            largest_context=max((turn.size for turn in counted), default=0),
            guards_usd=playback.outcomes.net_usd(),
            unreadable_lines=self.lines.unreadable + playback.too_deep,
            problem=self.problem(),
        )
