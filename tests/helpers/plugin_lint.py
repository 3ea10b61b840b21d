"""Checks the plugin: `python3 tests/helpers/plugin_lint.py`. It needs .tools/client and the extension's node_modules.

Claude Code writes its own types, when a model loads its skill `plugin-authoring`. They stay in plugin/, for editors.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import client
from plugin_route import ROOT, claude

PLUGIN, PROGRAMS = ROOT / "plugin", ROOT / "vscode-extension" / "node_modules" / ".bin"


def main():
    if why_not := client.why_not():
        return f"plugin_lint.py: {why_not}"
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder, "home")
        home.mkdir()
        client.play([client.call("Skill", skill="plugin-authoring")], home, home)
        shutil.copy(next(Path(folder).rglob("claude-code.d.ts")), PLUGIN)
        print(claude(home, home, "plugin", "validate", "--strict", ROOT).strip().splitlines()[-1])
    sources = [path.name for path in PLUGIN.glob("*.ts") if not path.name.endswith(".d.ts")]
    checks = [[PROGRAMS / "tsc", "-p", "."], [PROGRAMS / "eslint", "--max-warnings", "0", *sources]]
    return max(subprocess.run(check, cwd=PLUGIN).returncode for check in checks)


if __name__ == "__main__":
    sys.exit(main())
