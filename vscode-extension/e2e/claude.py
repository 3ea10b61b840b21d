"""Have the real Claude Code run shell commands in one session:  claude.py HOME PROJECT ENV_AS_JSON COMMAND...

It prints, as JSON, what the model was shown for each. The model is the mock of tests/helpers/client.py.
"""

import importlib
import json
import sys
from pathlib import Path


def main(home: str, project: str, env: str, *commands: str) -> None:
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests" / "helpers"))
    client = importlib.import_module("client")
    if reason := client.why_not():
        sys.exit(reason)
    played = client.play([client.bash(command) for command in commands], home, project, env=json.loads(env))
    json.dump([call["text"] for call in played["calls"]], sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
