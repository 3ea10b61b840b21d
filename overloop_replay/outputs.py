"""Works out which commands and files cost most to carry in the context."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from overloop import CHARS_PER_TOKEN, field

if TYPE_CHECKING:
    from overloop_replay.cost import Turn
    from overloop_replay.outcomes import Received
    from overloop_replay.replay import Recorded

OutputSource = tuple[str, str]  # A tool, and the file or the kind of command.

# What comes before the command that matters: a comment, a change of folder, a heading, a variable.
PREAMBLE = re.compile(r"""(?:\s*(?:#[^\n]*\n|(?:cd|echo|export|sleep) [^\n;&|]*(?:&&|;|\n)|\w+=[^\s"'(]*\s))*\s*""")
# A program and up to two plain words, such as `git diff`, `npm run test` or `cat src/main.c`.
COMMAND = re.compile(r"[^\s;&|<>]+(?: [\w./~][\w./~:-]*(?=[\s;]|$)){0,2}")
LOOKED_AT_CHARS = 500
IMAGE_TOKENS = 1500  # About what the API counts for a screenshot.


@dataclass
class Carried:
    """The output of one source, and all that later requests paid for it."""

    calls: int = 0
    tokens: int = 0
    usd: float = 0.0

    def add(self, other: Carried) -> None:
        """Add more output to this."""
        self.calls += other.calls
        self.tokens += other.tokens
        self.usd += other.usd


def source_of(call: Recorded) -> OutputSource:
    """Return what a call's output is counted under."""
    if command := field(call.input, "command")[:LOOKED_AT_CHARS]:
        words = COMMAND.match(PREAMBLE.sub("", command, count=1)) or COMMAND.match(command.strip())
        return call.tool, words[0] if words else ""
    if call.tool == "Read":
        return call.tool, field(call.input, "file_path")[:LOOKED_AT_CHARS]
    return call.tool, ""


def dearest(carried: dict[OutputSource, Carried], count: int) -> dict[OutputSource, Carried]:
    """Return the sources that cost most, in order."""
    return dict(sorted(carried.items(), key=lambda item: (-item[1].usd, -item[1].tokens))[: max(count, 0)])


class Outputs:
    """Notes the size of each of a session's results."""

    def __init__(self) -> None:
        self.results: dict[OutputSource, list[tuple[Turn, int]]] = {}

    def message(self, turn: Turn, calls: list[Received]) -> None:
        """Take a message's calls."""
        for shown in calls:
            call = shown.call
            tokens = len(shown.text) // CHARS_PER_TOKEN
            if isinstance(call.result, list):
                tokens += IMAGE_TOKENS * sum(1 for block in call.result if field(block, "type") == "image")
            self.results.setdefault(source_of(call), []).append((turn, tokens))

    def carried(self) -> dict[OutputSource, Carried]:
        """Return what each source cost, once the session's requests are priced."""
        return {
            source: Carried(
                calls=len(results),
                tokens=sum(tokens for _, tokens in results),
                usd=sum(tokens * turn.carry for turn, tokens in results),
            )
            for source, results in self.results.items()
        }
