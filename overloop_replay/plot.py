"""The `plot` command."""

from __future__ import annotations

import html
import math
import os
from typing import TYPE_CHECKING

import overloop
from overloop import OverloopError, counted, one_line, say
from overloop_replay.replay import Recorded
from overloop_replay.transcripts import Transcript

if TYPE_CHECKING:
    from argparse import Namespace

    from overloop import Config, Json


WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 760, 380, 64, 730, 84, 326
# name: (colour, the path of a marker around its point)
MARKERS = {
    "warning": ("#b7791f", "m0 -6l6 11h-12z"),
    "block": ("#d1242f", "m-5 -5l10 10m0 -10l-10 10"),
    "halt": ("#6e0a12", "m-5 -5h10v10h-10z"),
    "read saved": ("#1a7f37", "m0 -5l5 5l-5 5l-5 -5z"),
    "trim": ("#8250df", "m0 6l6 -11h-12z"),
}


def ticks(limit: float) -> list[int]:
    """Return round values from 0 to at least `limit`."""
    rough = max(limit / 5, 1)
    gap = next(gap for step in (1, 2, 5, 10) if (gap := step * 10 ** int(math.log10(rough))) >= rough)
    return list(range(0, max(math.ceil(limit / gap), 1) * gap + 1, gap))


def short_number(value: int) -> str:
    """Return 1500000 as 1.5M."""
    return next((f"{value / size:g}{unit}" for size, unit in ((1e6, "M"), (1e3, "k")) if value >= size), str(value))


def marker(name: str, x: float, y: float, title: str = "") -> str:
    """Draw one marker."""
    colour, shape = MARKERS[name]
    return (
        f'<path d="M{x:.1f} {y:.1f}{shape}" fill="{colour}" stroke="{colour}" stroke-width="2">'
        f"<title>{html.escape(overloop.printable(title or name))}</title></path>"
    )


def draw(points: list[tuple[int, int]], findings: list[Json], title: str, estimated: bool) -> str:
    """Return the SVG of (tokens, progress) for each call, with the findings marked."""
    across, up = ticks(max(x for x, _ in points)), ticks(points[-1][1])

    def place(x: float, y: float) -> tuple[float, float]:
        return round(LEFT + (RIGHT - LEFT) * x / across[-1], 1), round(BOTTOM - (BOTTOM - TOP) * y / up[-1], 1)

    def text(x: float, y: float, words: str, style: str = 'text-anchor="middle"') -> str:
        return f'<text x="{x}" y="{y}" {style}>{html.escape(one_line(words, 90))}</text>'

    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="#fff"/>',
        text(LEFT, 30, title, 'font-size="16" font-weight="bold" fill="#1f2328"'),
    ]
    for value in up:
        parts += [
            f'<path d="M{LEFT} {place(0, value)[1]}H{RIGHT}" stroke="{"#e5e8eb" if value else "#8c959f"}"/>',
            text(LEFT - 8, place(0, value)[1] + 4, short_number(value), 'text-anchor="end"'),
        ]
    parts += [text(place(value, 0)[0], BOTTOM + 18, short_number(value)) for value in across]
    label = "cumulative tokens" + " (estimated from the length of the text)" * estimated
    parts.append(text((LEFT + RIGHT) / 2, HEIGHT - 14, label))
    parts.append(
        text(
            -(TOP + BOTTOM) / 2,
            20,
            "progress: calls that gave something new",
            'text-anchor="middle" transform="rotate(-90)"',
        )
    )
    line = " ".join("{},{}".format(*place(x, y)) for x, y in [(0, 0), *points])
    parts.append(f'<polyline points="{line}" fill="none" stroke="#0969da" stroke-width="2" stroke-linejoin="round"/>')
    names = [
        {"dedup": "read saved", "trim": "trim"}.get(found["guard"])
        or {"warn": "warning", "halt": "halt"}.get(found["action"], "block")
        for found in findings
    ]
    for name, found in zip(names, findings):
        parts.append(marker(name, *place(*points[found["call"] - 1]), f"call {found['call']}: {found['summary']}"))
    for index, name in enumerate(name for name in MARKERS if name in names):
        parts += [marker(name, LEFT + 6 + index * 105, 56), text(LEFT + 20 + index * 105, 60, name, "")]
    start = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}" font-family="sans-serif" '
        f'viewBox="0 0 {WIDTH} {HEIGHT}" role="img" font-size="12" fill="#57606a">'
    )
    return "\n".join([start, *parts, "</svg>\n"])


def plot(args: Namespace, config: Config) -> int:
    """Draw a transcript's progress against its tokens."""
    if not os.path.isfile(args.transcript):
        raise OverloopError(f"{args.transcript}: no such file")
    if os.path.realpath(args.output) == os.path.realpath(args.transcript):
        raise OverloopError("the output would overwrite the transcript")
    seen: set[str] = set()
    points: list[tuple[int, int]] = []

    def watch(call: Recorded) -> None:
        """Count a call if its result is new. For a failure that is a new error, whatever the call was."""
        if call.failed:
            seen.add(overloop.digest(overloop.mask(call.text)))
        elif call.result is not None:
            seen.add(overloop.call_of(call.tool, call.input, call.cwd).fingerprint() + overloop.digest(call.text))
        points.append((max(call.tokens, points[-1][0] if points else 0), len(seen)))

    done = Transcript(args.transcript, config, watch)
    if not points:
        raise OverloopError(f"{args.transcript}: {done.problem or 'no tool calls were found in it'}")
    estimated, findings = not done.usage.tokens, done.replay.findings
    title = f"{os.path.basename(args.transcript).split('.jsonl')[0]}: {len(points):,} calls"
    with open(args.output, "w", encoding="utf-8") as file:
        file.write(draw(points, findings, title, estimated))
    if args.json:
        overloop.print_json({"path": args.output, "estimated": estimated, "points": points, "findings": findings})
    else:
        say(f"Wrote {args.output}: {counted(len(points), 'call')}, {counted(len(findings), 'finding')}.")
    return 0
