"""Replays a history's usage under other settings of Claude Code, and advises those that would have saved money."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Union

import overloop
from overloop import OverloopError, field
from overloop_replay.transcripts import config_folder

if TYPE_CHECKING:
    from overloop import Json
    from overloop_replay.cost import Turn

Setting = tuple[str, Union[int, str]]  # A key of Claude Code's settings.json, and a value.

WORTH_ADVISING = 0.05  # Of the bill.

WINDOW = "autoCompactWindow"
WINDOWS = (200_000, 300_000, 400_000)  # None is under the window that Claude Code had for years.
COMPACTS_BELOW_WINDOW = 33_000
# A cautious compaction. Real ones restarted 12,000 tokens above the first request, and read 11,000 more again.
RESTARTS_ABOVE_FIRST = 30_000
SUMMARY_TOKENS = 6_000
REQUESTS_TO_RECOVER = 5
STAYS_CACHED = 24_000  # The system prompt and the tools: 43 real ones found a mean of 24,800 still cached.

TTL = "promptCacheTtl"
SHORT_TTL, LONG_TTL = 5 * 60, 60 * 60


@dataclass
class Saving:
    """What a setting would have saved, which may be less than nothing."""

    usd: float = 0.0
    compactions: int = 0

    def add(self, other: Saving) -> None:
        """Add another saving to this."""
        self.usd += other.usd
        self.compactions += other.compactions


@dataclass
class Advice:
    """A setting that is worth trying."""

    setting: str
    value: int | str
    usd: float
    share: float
    extra_compactions: int
    already_set: bool = False


def compaction_usd(turn: Turn, size: int, restart: int) -> float:
    """Price a compaction just before a request: the summary, the new context, and finding the place again."""
    summary = size * turn.old_rate + SUMMARY_TOKENS * turn.rates.output
    kept = min(STAYS_CACHED, restart - RESTARTS_ABOVE_FIRST)
    written_not_read = (restart - kept) * max(turn.new_rate - turn.old_rate, 0)
    recovery = REQUESTS_TO_RECOVER * restart * turn.rates.cache_read
    return summary + written_not_read + recovery


def with_window(turns: list[Turn], window: int) -> Saving:
    """Replay one context as if it had been compacted on nearing the window."""
    saving = Saving()
    restart = turns[0].size + RESTARTS_ABOVE_FIRST
    dropped = 0
    for turn in turns:
        if turn.starts_afresh:
            dropped = 0
        size = turn.size - dropped
        if size > max(window - COMPACTS_BELOW_WINDOW, restart):
            dropped = turn.size - restart
            saving.usd -= compaction_usd(turn, size, restart)
            if turn.counted:
                saving.compactions += 1
        saving.usd += min(dropped, turn.size) * turn.old_rate
    return saving


def with_long_cache(turns: list[Turn]) -> Saving:
    """Replay one context as if what it cached for five minutes had been cached for an hour, at the higher rate."""
    saving = Saving()
    time_before = 0.0
    for turn in turns:
        written, rates = turn.request.tokens.cache_write, turn.rates
        paused = SHORT_TTL < turn.request.time - time_before <= LONG_TTL
        kept = min(turn.resent, written) if paused else 0
        saving.usd += kept * (rates.cache_write - rates.cache_read)
        saving.usd -= (written - kept) * (rates.cache_write_1h - rates.cache_write)
        time_before = turn.request.time
    return saving


def with_short_cache(turns: list[Turn]) -> Saving:
    """Replay one context as if what it cached for an hour had been cached for five minutes, at the lower rate."""
    saving = Saving()
    time_before = 0.0
    for turn in turns:
        tokens, rates = turn.request.tokens, turn.rates
        saving.usd += tokens.cache_write_1h * (rates.cache_write_1h - rates.cache_write)
        if not turn.request.time or turn.request.time - time_before > SHORT_TTL:
            saving.usd -= tokens.cache_read * (rates.cache_write - rates.cache_read)
        time_before = turn.request.time
    return saving


def what_if(turns: list[Turn]) -> dict[Setting, Saving]:
    """Return what each setting would have saved in one context."""
    largest = max(turn.size for turn in turns)
    savings: dict[Setting, Saving] = {
        (WINDOW, window): with_window(turns, window) for window in WINDOWS if largest > window - COMPACTS_BELOW_WINDOW
    }
    savings[TTL, "1h"] = with_long_cache(turns)
    savings[TTL, "5m"] = with_short_cache(turns)
    return savings


def advise(savings: dict[Setting, Saving], bill_usd: float) -> list[Advice]:
    """Return the best value of each setting that saves enough, the greatest saving first."""
    best: dict[str, Advice] = {}
    for (setting, value), saving in sorted(savings.items(), key=lambda item: -item[1].usd):
        if bill_usd and saving.usd >= WORTH_ADVISING * bill_usd:
            best.setdefault(setting, Advice(setting, value, saving.usd, saving.usd / bill_usd, saving.compactions))
    return list(best.values())


def own_settings() -> Json:
    """Return the person's settings of Claude Code, or none if they cannot be read."""
    path = os.path.join(config_folder(), "settings.json")
    try:
        return overloop.parse_object(overloop.read_text(path), path)
    except (OverloopError, OSError):
        return {}


def is_set(advice: Advice, settings: Json) -> bool:
    """Tell whether the advice has been taken. `/autocompact` keeps its value under the model in use."""
    if isinstance(advice.value, str):
        return bool(settings.get(advice.setting) == advice.value)
    holders = [settings, *field(settings, "modelSettings", dict).values()]
    return any(0 < field(holder, advice.setting, int) <= advice.value for holder in holders)
