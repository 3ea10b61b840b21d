"""What a shell command is taken to do, in Bash and PowerShell."""

import pytest
from guarding import actions
from support import FAILURE, LONG

import overloop


@pytest.mark.parametrize(
    ("kind", "commands"),
    {
        "noop": ["true", "echo waiting", "sleep 5; echo ok", "# just a remark"],
        "read": [
            "ls -la",
            "cd src && grep -rn 'a|b; rm' . 2>/dev/null | head",
            "git -C x status",
            "sed -n 1,5p a",
            "find . -name '*.py'",
            "echo $HOME",
            "LC_ALL=C grep a b",
            "git branch --show-current; python --version",
            "find . | xargs grep a",
            "for f in *; do cat $f; done",
            "# it's a search\ngrep '>' a",
            "cat a 2>&1 || true",
        ],
        "act": [
            "make",
            "echo a > b",
            "cat a >> b",
            "sed -i s/a/b/ c",
            "sed -n 'w out' a",
            "sed -n 1p -i a",
            "cd ..",
            "find . -delete",
            "find . -exec rm {} ;",
            "sort -o a a",
            "sort -uo a a",
            "ls; rm a",
            "ls | xargs rm",
            "git diff --output=a",
            "echo $(rm a)",
            "echo `rm a`",
            "cat <<EOF\nEOF",
            "ls # don't\nrm a",
            "git stash",
            "git branch new",
            "A=1",
            "./cat a",
            "sed -n 1p a -i",
            "ls &> a",
            "ls & make",
            "(ls) > a",
            "cat <(make)",
        ],
    }.items(),
)
def test_shell_commands_are_classified(kind, commands):
    assert {
        command: overloop.call_of("Bash", {"command": command}, "/").effect for command in commands
    } == dict.fromkeys(commands, kind)


def test_powershell_looks_changes_and_logs_are_told_apart(agent):
    def shell(command, text):
        return agent.bash(command, text, tool="PowerShell")

    looks = {"Get-ChildItem C:\\src\\ | Where-Object { $_.Length -gt 1 }": "a.cs", "git status 2>$null": "clean"}
    assert actions(shell(*call) for look in looks.items() for call in (("dotnet build", FAILURE), look)) == [""] * 4
    assert shell("dotnet build", FAILURE).action == "deny"
    shell("Get-ChildItem C:\\src\\; Remove-Item obj", "")
    assert shell("dotnet build", FAILURE).action == ""
    assert shell("dotnet test", LONG * 20).action == "replace"
