"""Writes rows as Codex writes them into a transcript."""

import json
import time

from support import IDS


class Rollout:
    def __init__(self, path, thread="root", cwd="/project", **opening):
        self.path, self.cwd, self.rows = path, cwd, 0
        path.parent.mkdir(parents=True, exist_ok=True)
        self.add("session_meta", id=thread, session_id=opening.pop("session_id", thread), cwd=cwd, **opening)

    def add(self, kind, **payload):
        stamp = time.strftime("%Y-%m-%dT%H:%M:%S.999Z", time.gmtime())
        row = {"timestamp": stamp, "ordinal": self.rows, "type": kind, "payload": payload}
        self.rows += 1
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(row, separators=(",", ":")) + "\n")

    def item(self, **item):
        self.add("event_msg", type="item_completed", item=item)

    def prompt(self, text="Go on."):
        self.add("event_msg", type="task_started")
        self.item(type="UserMessage", content=[{"type": "text", "text": text}])

    def usage(self, tokens=1000, cached=0):
        usage = {"input_tokens": tokens, "cached_input_tokens": cached, "output_tokens": 20}
        self.add("token_usage_record", response_id=f"resp_{next(IDS)}", model="gpt-6", usage=usage)

    def script(self, source, tokens=1000):
        """Begin a message of one script, and return its id."""
        call_id = f"call_{next(IDS)}"
        self.add("response_item", type="custom_tool_call", call_id=call_id, name="exec", input=source)
        self.usage(tokens)
        return call_id

    def command(self, use_id, command, output, exit_code, process="1"):
        fields = {"command": ["/bin/bash", "-lc", command], "cwd": f"file://{self.cwd}", "process_id": process}
        self.item(type="CommandExecution", id=use_id, **fields, aggregated_output=output, exit_code=exit_code)

    def output(self, call_id, text="", error=""):
        start = f"Script {'failed' if error else 'completed'}\nWall time 0.{next(IDS)} seconds\nOutput:\n"
        parts = [{"type": "input_text", "text": part} for part in (start, f"Script error:\n{error}" if error else text)]
        self.add("response_item", type="custom_tool_call_output", call_id=call_id, output=parts)

    def run(self, command, output="", exit_code=0, source=None):
        """Write a whole message that runs one command."""
        call_id = self.script(source or running(command))
        self.command(f"exec-{next(IDS)}", command, output, exit_code)
        self.output(call_id, output)


def running(command, **options):
    return f"text(await tools.exec_command({json.dumps({'cmd': command, **options})}));"


def patching(patch):
    return f"text(await tools.apply_patch({json.dumps(patch)}));"


def polling(process, chars=""):
    return f"text(await tools.write_stdin({{session_id: {process}, chars: {json.dumps(chars)}}}));"
