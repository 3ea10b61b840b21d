"""Writes Claude Code transcripts that record their usage."""

import itertools
import time

from support import write_rows

MODEL = "claude-opus-4-6"  # For a million tokens: $5 input, $25 output, $0.50 read, $6.25 or $10 written.
START = 1780000000  # Thursday 2026-05-28, 20:26 UTC.
NUMBERS = itertools.count()


def usage(read=0, write=0, hour=0, output=0, input=0, **more):
    return {
        "input_tokens": input,
        "output_tokens": output,
        "cache_read_input_tokens": read,
        "cache_creation_input_tokens": write + hour,
        "cache_creation": {"ephemeral_5m_input_tokens": write, "ephemeral_1h_input_tokens": hour},
        **more,
    }


class Session:
    """The rows of one context. Each request reads what the last one sent, unless it is given its own usage."""

    def __init__(self, context=0, cwd="/project", start=START, model=MODEL):
        self.rows, self.context, self.cwd, self.now, self.model = [], context, cwd, start, model

    def add(self, kind, **fields):
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(self.now))
        self.rows.append({"type": kind, "cwd": self.cwd, "timestamp": stamp, **fields})
        return self

    def prompt(self, text):
        return self.add("user", message={"content": text})

    def compact(self):
        self.context = 0
        return self.add("system", subtype="compact_boundary")

    def request(self, *calls, grows=1000, after=1, tokens=None):
        """Add a request that makes (tool, input, result) calls, or only speaks."""
        self.now += after
        tokens = tokens or usage(read=self.context, write=grows)
        self.context = sum(tokens[kind + "_tokens"] for kind in ("input", "cache_read_input", "cache_creation_input"))
        message = {"id": f"msg_{next(NUMBERS):024}", "model": self.model, "usage": tokens}
        names = [f"toolu_{next(NUMBERS)}" for _ in calls]
        self.add("assistant", message={**message, "content": [{"type": "text", "text": "Next."}]})
        for name, (tool, tool_input, _) in zip(names, calls):
            use = {"type": "tool_use", "id": name, "name": tool, "input": tool_input}
            self.add("assistant", message={**message, "content": [use]})
        for name, (_, _, text) in zip(names, calls):
            failed = text.startswith(("Exit code", "<tool_use_error>", "PreToolUse:"))
            result = {"type": "tool_result", "tool_use_id": name, "content": text, "is_error": failed}
            self.add("user", message={"content": [result]})
        return self

    def requests(self, count, **options):
        for _ in range(count):
            self.request(**options)
        return self

    def save(self, path):
        return write_rows(path, self.rows)
