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


@pytest.mark.parametrize(
    ("command", "fact", "value"),
    [
        ("git --no-pager diff", "effect", "read"),
        ("echo *", "effect", "read"),
        ("echo a > ls", "effect", "act"),
        ("sed -n", "effect", "act"),
        ("sed 'w out' 1 -n", "effect", "act"),
        ('echo "$(rm a)"', "effect", "act"),
        pytest.param(f"ls {'a' * 4000}; rm b", "effect", "act", id="a script"),
        ("grep '# a' b; rm c", "effect", "act"),
        ("ls a#b; rm c", "effect", "act"),
        (r"grep a\;b c", "effect", "read"),
        (r'grep "a\"; rm" b', "effect", "read"),
        (r"grep 'a\' b; rm c", "effect", "act"),
        ('grep "it\'s" a; rm b', "effect", "act"),
        ("tool wait job", "waits", True),
        ("sh -c 'sleep 5; make'", "waits", True),
        ("cat wait", "waits", False),
        ("make unwatch", "waits", False),
        ("make > wait.log", "waits", False),
        ("curl localhost", "depends_on_outside", True),
        ("docker compose up --detach", "leaves_a_process", True),
        ("make & ls", "leaves_a_process", True),
        ("(make &)", "leaves_a_process", True),
        pytest.param(f"python -c '{'a' * 4000}' &", "leaves_a_process", True, id="a script that is left running"),
        ("pytest -n 4", "builds", True),
        ("go test -gcflags -m", "builds", True),
        ("npm --silent --offline --prefix=web run test", "builds", True),
        ("yarn", "builds", True),
        ("yarn start", "builds", False),
        ("npm", "builds", False),
        ("build-report", "builds", False),
        ("make > log.txt", "prints_a_log", True),
        ("A=1; make", "prints_a_log", True),
        ("make; cat", "prints_a_log", False),
        ("cat a | head", "asks_for_content", True),
        ("make | head", "asks_for_content", False),
        ("make | tee log", "hides_exit_code", True),
        ("echo a > b", "writes_a_file", True),
        ("cd web && make test", "program", "make test"),
        ("A=1 make", "target", "make"),
        ("cd web && make", "target", "cd web && make"),
        ("rm a; A=1 make", "target", "rm a; A=1 make"),
        ("A=1 'make'", "target", "A=1 'make'"),
    ],
)
def test_what_a_line_tells_of_its_call(command, fact, value):
    assert getattr(overloop.call_of("Bash", {"command": command}, "/"), fact) == value
