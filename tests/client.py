"""Plays a scripted model against the real Claude Code, in a network namespace that has only loopback.

A script is a list of steps: a call, a list of calls for one message, `prompt(...)` or `rewind(...)`. The client gets
an emptied environment and a dummy key, and can reach nothing but the mock below.
"""

import fcntl
import json
import os
import re
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

PACKAGES = Path(__file__).resolve().parent.parent / ".tools" / "client" / "node_modules" / "@anthropic-ai"


def call(tool, **tool_input):
    return {"tool": tool, "input": tool_input}


def bash(command, **more):
    return call("Bash", command=command, **more)


def subagent(*script, background=False):
    task = call("Agent", description="task", subagent_type="general-purpose", run_in_background=background)
    return {**task, "script": script}


def prompt(text):
    return {"prompt": text}


def rewind(to_prompt):
    return {"rewind": to_prompt}


def binary():
    found = sorted(PACKAGES.glob("claude-code-linux-*/claude"), key=lambda path: len(str(path)))
    return str(found[0]) if found else None


def unshare():
    return ["unshare", "-n" if os.geteuid() == 0 else "-rn"]


def why_not():
    """Say why the client cannot run here, or nothing if it can."""
    if not binary():
        return "Claude Code is not in .tools/client; `python3 build.py test` installs it with npm"
    try:
        return "unshare is refused" if subprocess.run([*unshare(), "true"], capture_output=True).returncode else ""
    except OSError:
        return "there is no unshare"


def play(script, home, project, allowed=None, args=(), env=None, plain=False):
    """Return what happened. `calls` has each call with the `text` and `context` that the model was shown."""
    tools = set(re.findall(r'"tool": "([^"]+)"', json.dumps(script))) if allowed is None else allowed
    streams = ["Start."] if plain else ["--verbose", "--input-format", "stream-json", "--output-format", "stream-json"]
    argv = [binary(), "-p", *streams, "--permission-mode", "default", *args]
    spec = {
        "script": script,
        "home": str(home),
        "project": str(project),
        "plain": plain,
        "argv": argv + (["--allowedTools", *sorted(tools)] if tools else []),
        "env": {"PATH": os.environ["PATH"], **(env or {})},
        "outside": os.readlink("/proc/self/ns/net"),
    }
    done = subprocess.run(
        [*unshare(), "env", "-i", sys.executable, "-I", __file__],
        input=json.dumps(spec),
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    return {**json.loads(done.stdout), "stderr": done.stderr}


def blocks_of(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content or []


def text_of(content):
    return "\n".join(block.get("text") or text_of(block.get("content")) for block in blocks_of(content))


class Model(BaseHTTPRequestHandler):
    """The Messages API, answering from the script."""

    scripts, calls, last, lock = {"main": []}, [], {}, threading.Lock()

    def do_POST(self):
        raw = self.rfile.read(int(self.headers["Content-Length"]))
        body, kind = json.loads(raw), "application/json"
        if "count_tokens" in self.path:
            text = json.dumps({"input_tokens": len(raw) // 4})
        else:
            with self.lock:
                content, usage = self.answer(body)
            message = {
                "id": f"msg_{uuid.uuid4().hex}",
                "type": "message",
                "role": "assistant",
                "content": content,
                "model": body["model"],
                "usage": {"input_tokens": len(raw) // 4, "output_tokens": 20, **usage},
                "stop_reason": "tool_use" if content[0]["type"] == "tool_use" else "end_turn",
            }
            text, kind = (stream(message), "text/event-stream") if body.get("stream") else (json.dumps(message), kind)
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def answer(self, body):
        messages = body["messages"]
        spoke = max((index for index, m in enumerate(messages) if m["role"] == "assistant"), default=-1)
        news = [block for message in messages[spoke + 1 :] for block in blocks_of(message["content"])]
        who = (re.findall(r"\[script (sub\d+)\]", text_of(messages[0]["content"])) or ["main"])[0]
        if "create a detailed summary of" in text_of(news).lower():
            return [{"type": "text", "text": f"<summary>So far. [script {who}]</summary>"}], {}
        if not body.get("tools"):
            return [{"type": "text", "text": "ok"}], {}
        for made in self.last.get(who, []):
            made["context"] += text_of([block for block in news if block["type"] == "text"])
            made["text"] = next((text_of([b]) for b in news if b.get("tool_use_id") == made["id"]), made["text"])
        if not self.scripts[who]:
            return [{"type": "text", "text": "done"}], {}
        step = self.scripts[who].pop(0)
        step = step if isinstance(step, list) else [step]
        self.last[who] = [self.make(item, who, messages) for item in step]
        self.calls += self.last[who]
        uses = [{"type": "tool_use", "id": c["id"], "name": c["tool"], "input": c["input"]} for c in self.last[who]]
        return uses, step[0].get("usage", {})

    def make(self, item, who, messages):
        """Make a call. `outside` runs unseen by the client, and {{PATTERN}} becomes its last match so far."""
        if "outside" in item:
            subprocess.run(item["outside"], shell=True, check=True, cwd=self.server.project)

        def seen(match):
            return re.findall(match[1], "\n".join(text_of(message["content"]) for message in messages))[-1]

        tool_input = {
            k: re.sub(r"\{\{(.+?)\}\}", seen, v) if isinstance(v, str) else v for k, v in item["input"].items()
        }
        if "script" in item:
            tool_input["prompt"] = f"[script sub{len(self.scripts)}]"
            self.scripts[f"sub{len(self.scripts)}"] = list(item["script"])
        return {
            "id": f"toolu_{uuid.uuid4().hex[:24]}",
            "agent": who,
            "tool": item["tool"],
            "input": tool_input,
            "text": None,
            "context": "",
            "time": time.monotonic(),
        }

    def log_message(self, *_):
        pass


def stream(message):
    events = [("message_start", {"message": {**message, "content": [], "stop_reason": None}})]
    for index, block in enumerate(message["content"]):
        if block["type"] == "text":
            start, delta = {**block, "text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            start, delta = (
                {**block, "input": {}},
                {"type": "input_json_delta", "partial_json": json.dumps(block["input"])},
            )
        events += [
            ("content_block_start", {"index": index, "content_block": start}),
            ("content_block_delta", {"index": index, "delta": delta}),
            ("content_block_stop", {"index": index}),
        ]
    events += [
        ("message_delta", {"delta": {"stop_reason": message["stop_reason"]}, "usage": message["usage"]}),
        ("message_stop", {}),
    ]
    return "".join(f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n" for name, fields in events)


def converse(client, script, plain):
    """Give the client each prompt in turn, and return its events."""
    turns, prompts, events = [(prompt("Start."), [])], [], []
    for step in script:
        if "prompt" in step or "rewind" in step:
            turns.append((step, []))
        else:
            turns[-1][1].append(step)
    for opening, Model.scripts["main"] in turns:
        if plain:
            break
        if "rewind" in opening:
            request = {"subtype": "rewind_conversation", "target_message_uuid": prompts[opening["rewind"]]}
            line = {"type": "control_request", "request_id": str(uuid.uuid4()), "request": request}
        else:
            prompts.append(str(uuid.uuid4()))
            line = {"type": "user", "uuid": prompts[-1], "message": {"role": "user", "content": opening["prompt"]}}
        print(json.dumps(line), file=client.stdin, flush=True)
        for event in map(json.loads, iter(client.stdout.readline, "")):
            events.append(event)
            if event["type"] in ("result", "control_response"):
                break
    client.stdin.close()
    return events + [line if plain else json.loads(line) for line in client.stdout]


def inside(spec):
    assert os.readlink("/proc/self/ns/net") != spec["outside"], "not in a new network namespace"
    with socket.socket() as sock:
        fcntl.ioctl(sock, 0x8914, struct.pack("16sH22x", b"lo", 0x49))  # SIOCSIFFLAGS: up, loopback, running
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    server.project, temp = spec["project"], os.path.join(os.path.dirname(spec["home"]), "client-temp")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.makedirs(temp, exist_ok=True)
    env = {
        **spec["env"],
        "HOME": spec["home"],
        "LANG": "C.UTF-8",
        "SHELL": "/bin/bash",
        "TMPDIR": temp,
        "CLAUDE_CODE_TMPDIR": temp,
        "CLAUDE_CONFIG_DIR": os.path.join(spec["home"], ".claude"),
        "ANTHROPIC_API_KEY": "dummy",
        "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{server.server_port}",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    client = subprocess.Popen(
        spec["argv"],
        cwd=spec["project"],
        env=env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        start_new_session=True,
    )
    watchdog = threading.Timer(360, os.killpg, (client.pid, signal.SIGKILL))
    watchdog.daemon = True
    watchdog.start()
    try:
        events = converse(client, spec["script"], spec["plain"])
        return {"calls": Model.calls, "events": events, "code": client.wait(), "unplayed": len(Model.scripts["main"])}
    finally:
        if client.poll() is None:
            os.killpg(client.pid, signal.SIGKILL)


if __name__ == "__main__":
    json.dump(inside(json.load(sys.stdin)), sys.stdout)
