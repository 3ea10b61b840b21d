"""Plays one session's records through the guards, and keeps its requests for pricing."""

from __future__ import annotations

import re
from collections import Counter
from typing import TYPE_CHECKING

import overloop
from overloop_replay.cost import Turn
from overloop_replay.outcomes import Outcomes, Received
from overloop_replay.outputs import Outputs
from overloop_replay.records import (
    Compaction,
    ModelRequest,
    Opening,
    Restart,
    Subtotal,
    Title,
    Tokens,
    ToolCall,
    ToolResult,
    UserText,
)
from overloop_replay.replay import Recorded, Replay

if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable

    from overloop import Config, Json
    from overloop_replay.records import Fact, Reader

REMEMBERED_CALLS = 1000  # A row that is written twice is written again within this many calls.
TITLE_CHARS = 200
SLASH_COMMAND = re.compile(r"<command-name>([^<]{1,99})</command-name>.{0,200}<command-args>([^<]{20,})", re.DOTALL)


def claim_of(request: ModelRequest) -> int:
    """Return a number that is the same for a request and its copies, or 0 if copies cannot be told."""
    return int(overloop.digest(request.shared_as), 16) if request.shared_as else 0


def as_typed(text: str) -> str:
    """Return the start of what the person typed, or nothing if a prompt is no task of theirs."""
    text = text[: 10 * TITLE_CHARS].strip()
    if command := SLASH_COMMAND.search(text):
        return f"{command[1]} {command[2]}"[:TITLE_CHARS]
    return "" if text.startswith(("<", "[Request interrupted")) else text[:TITLE_CHARS]


class Message:
    """The calls that one request made, until they are replayed."""

    def __init__(self, turn: Turn) -> None:
        self.turn = turn
        self.calls: dict[str, Recorded] = {}

    @property
    def is_answered(self) -> bool:
        """Tell whether every call has its result."""
        return all(call.result is not None for call in self.calls.values())


class Playback:
    """One session, less its requests before `since` and those whose claims are `elsewhere`."""

    def __init__(
        self,
        config: Config,
        reader: Reader,
        since: float = 0.0,
        elsewhere: Container[int] = (),
        watch: Callable[[Recorded], None] | None = None,
    ) -> None:
        self.config = config
        self.reader = reader
        self.since = since
        self.elsewhere = elsewhere
        self.watch = watch
        self.replay = Replay(config, reader)
        self.calls = 0
        self.findings: list[Json] = []
        self.finding_turns: list[Turn] = []  # The request behind each finding.
        self.totals: Counter[str] = Counter()
        self.too_deep = 0  # Messages that were nested too deeply to judge.
        self.outcomes = Outcomes()
        self.outputs = Outputs()
        self.opening: Opening | None = None
        self.title = Title("")
        self.first_prompt = ""
        self.tallies: list[Tokens] = []
        self.contexts: list[list[Turn]] = []  # Each agent's requests.
        self.live: dict[str, list[Turn]] = {}  # The contexts that can still grow, by agent.
        self.turns: dict[str, Turn] = {}
        self.compacted: set[str] = set()
        self.open: dict[str, Message] = {}  # By agent, in the order of their latest results.
        self.seen: Json = {}
        self.is_skipping = bool(since or elsewhere)  # Until the first request that counts.
        self.last_skipped_prompt: UserText | None = None

    def play(self, records: Iterable[Fact]) -> None:
        """Take in all the records."""
        for record in records:
            if isinstance(record, ModelRequest):
                self.take_request(record)
            elif isinstance(record, ToolCall):
                self.take_call(record)
            elif isinstance(record, ToolResult):
                self.take_result(record)
            elif isinstance(record, UserText):
                self.take_prompt(record)
            elif isinstance(record, Compaction):
                self.take_compaction(record)
            elif isinstance(record, Restart):
                self.take_restart(record)
            elif isinstance(record, Subtotal):
                self.tallies.append(record.tokens)
            elif isinstance(record, Opening):
                self.opening = self.opening or record
            elif record.text and (record.chosen or not self.title.chosen):
                self.title = record
        self.end_run()

    def take_request(self, request: ModelRequest) -> Turn:
        """Add a request to its agent's context, or its later usage to the request."""
        turn = self.turns.get(request.id)
        if turn is None:
            self.judge_answered()
            turn = self.turns[request.id] = self.new_turn(request)
            if turn.counted and self.is_skipping:
                self.is_skipping = False
                if self.last_skipped_prompt:
                    self.take_prompt(self.last_skipped_prompt)
        elif request.tokens.total > turn.request.tokens.total:
            request.shared_as = turn.request.shared_as
            request.time = turn.request.time
            turn.request = request
        if turn.counted:
            self.replay.spend(request.id, turn.request.tokens.total)
        return turn

    def new_turn(self, request: ModelRequest) -> Turn:
        """Put a request at the end of its agent's context."""
        too_early = 0 < request.time < self.since
        copied = bool(self.elsewhere) and claim_of(request) in self.elsewhere
        turn = Turn(request, counted=not (too_early or copied), starts_afresh=request.agent in self.compacted)
        self.compacted.discard(request.agent)
        if request.agent not in self.live:
            self.contexts.append(self.live.setdefault(request.agent, []))
        self.live[request.agent].append(turn)
        return turn

    def take_call(self, call: ToolCall) -> None:
        """Add a call to its message."""
        turn = self.turns.get(call.request)
        if turn is None:
            turn = self.take_request(ModelRequest(call.request, call.agent, call.time, "", Tokens()))
        if not turn.counted or call.id in self.seen:
            return
        overloop.newest(self.seen, call.id, True, REMEMBERED_CALLS)
        if call.agent in self.open and self.open[call.agent].turn is not turn:
            self.judge(call.agent)
        if call.agent not in self.open:
            self.open[call.agent] = Message(turn)
        recorded = Recorded(call.id, call.tool, call.input, call.cwd, call.time, version=call.version)
        self.open[call.agent].calls[call.id] = recorded

    def take_result(self, result: ToolResult) -> None:
        """Join a result to its call."""
        message = self.open.pop(result.agent, None)
        if message is None:
            return
        self.open[result.agent] = message
        if call := message.calls.get(result.id):
            call.result = result.content
            call.failed = result.failed
            call.output = result.output

    def take_prompt(self, prompt: UserText) -> None:
        """Replay a prompt. The first in the person's own words names a session that has no title."""
        self.first_prompt = self.first_prompt or as_typed(prompt.text)
        if self.is_skipping:
            self.last_skipped_prompt = prompt
            return
        self.judge_answered()
        self.judge("")
        self.replay.prompt(prompt.text)

    def take_compaction(self, compaction: Compaction) -> None:
        """Replay a compaction."""
        self.judge(compaction.agent)
        self.replay.happen("compact", compaction.agent)
        self.compacted.add(compaction.agent)

    def take_restart(self, restart: Restart) -> None:
        """Begin another run, with guards that know nothing of the last."""
        self.end_run()
        self.replay = Replay(self.config, self.reader)
        self.seen = {}
        if not restart.resumed:
            self.live = {}

    def end_run(self) -> None:
        """Replay all that is still open, and keep the run's counts."""
        for agent in list(self.open):
            self.judge(agent)
        self.totals.update(self.replay.totals)

    def judge_answered(self) -> None:
        """Replay the messages that have all their results, in the order in which they got them."""
        for agent in [agent for agent, message in self.open.items() if message.is_answered]:
            self.judge(agent)

    def judge(self, agent: str) -> None:
        """Replay an agent's open message, if it has one."""
        message = self.open.pop(agent, None)
        if message is None:
            return
        calls = list(message.calls.values())
        for call in calls:
            call.context_tokens = message.turn.request.tokens.context
        known = len(self.replay.findings)
        earlier_runs = self.calls - self.replay.calls
        try:
            shown = [Received(call) for call in calls]
            self.replay.message(calls, agent)
        except RecursionError:
            self.too_deep += 1
            return
        self.calls += len(calls)
        findings = [
            {**finding, "call": earlier_runs + finding["call"], "summary": overloop.conceal(finding["summary"])}
            for finding in self.replay.findings[known:]
        ]
        self.findings += findings
        self.finding_turns += [message.turn] * len(findings)
        self.outcomes.message(agent, message.turn, shown, findings)
        self.outputs.message(message.turn, shown)
        if self.watch:
            for call in calls:
                self.watch(call)
