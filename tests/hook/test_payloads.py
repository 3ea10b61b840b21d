"""Every event that was captured from Claude Code is answered, with no fault in the log."""

import json
import sys
from pathlib import Path

import pytest
from support import ROOT, run

PAYLOADS = sorted((Path(__file__).parents[1] / "payloads" / "claude").glob("*.json"))


def test_the_payloads_are_there():
    assert {"PreToolUse", "PostToolUse", "PostToolBatch"} <= {path.name.split(".")[0] for path in PAYLOADS}


@pytest.mark.parametrize("path", PAYLOADS, ids=lambda path: path.stem)
def test_an_event_is_answered(path, home, data):
    raw = path.read_text("utf-8").replace("/home/user", json.dumps(str(home))[1:-1])
    response = json.loads(raw).get("tool_response")
    if isinstance(response, dict) and "persistedOutputPath" in response:
        saved = Path(response["persistedOutputPath"])
        saved.parent.mkdir(parents=True)
        saved.write_bytes(response["stdout"].encode().ljust(response["persistedOutputSize"]))
    start = "import sys; sys.path.insert(0, sys.argv[1]); import overloop; overloop.main(['hook'])"
    done = run(sys.executable, "-I", "-S", "-c", start, ROOT, stdin=raw.encode())
    assert (done.returncode, done.stderr) == (0, b"")
    reply = json.loads(done.stdout or "{}")
    assert "continue" not in reply
    assert "decision" not in reply
    assert "permissionDecision" not in reply.get("hookSpecificOutput", {})
    assert not (data / "errors.log").exists()
