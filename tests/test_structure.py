"""The shape of overloop.py: four parts, sections that use only those above them, and a core that knows no agent."""

import ast
import re

import pytest
from support import ROOT

import overloop

SOURCE = (ROOT / "overloop.py").read_text("utf-8")
PARTS = re.split(r"^# ==== Part \d: \w+\n", SOURCE, flags=re.MULTILINE)[1:]
DOES_IO = {"open", "print", "input", "os", "sys", "io", "time", "marshal", "subprocess", "exec", "eval", "__import__"}
MAY_IMPORT = {"json", "re", "fnmatch", "codecs"}
AGENT_WORDS = re.compile(
    r"(?i:claude|anthropic|codex|copilot|gemini|\bmcp|\bclient\b)|tool_use|tool_input|tool_name|hook_event|file_path"
    r"|Exit code|task-notification|persisted|system-reminder|ToolUse|ToolBatch|UserPrompt|SessionStart\b|`description`"
)


def agent_words_in(source):
    """Find an agent's names anywhere, and its tools' names in what the code compares or says."""
    tree = ast.parse(source)
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = [node for node in ast.walk(tree) if isinstance(node, ast.Constant) and node not in docstrings]
    texts = "\n".join(node.value for node in constants if isinstance(node.value, str))
    return AGENT_WORDS.findall(source) + re.findall(r"\b(?:{})\b".format("|".join(overloop.TOOLS)), texts)


def io_in(source):
    nodes = list(ast.walk(ast.parse(source)))
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    imported = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    return (used & DOES_IO) | (imported - MAY_IMPORT)


def defined_in(statements):
    names = set()
    for node in statements:
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            names.add(node.name)
        elif isinstance(node, ast.If):
            names |= defined_in(node.body)
        else:
            names |= {
                name.id
                for name in ast.walk(node)
                if isinstance(getattr(name, "ctx", None), ast.Store)
                and isinstance(name, ast.Name)
                and isinstance(node, (ast.Assign, ast.AnnAssign))
            }
    return names


def free_names(node):
    """The names that a definition uses, less its own parameters and variables."""
    nodes = list(ast.walk(node))
    local = {name.arg for name in nodes if isinstance(name, ast.arg)}
    local |= {name.id for name in nodes if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)}
    local |= {name.name for name in nodes if isinstance(name, ast.FunctionDef) and isinstance(node, ast.FunctionDef)}
    return {name.id for name in nodes if isinstance(name, ast.Name)} - local


def uses_from_below(source):
    sections = [ast.parse(text).body for text in re.split(r"^# ---- .*\n", source, flags=re.MULTILINE)]
    uses = set()
    for index, section in enumerate(sections):
        below = defined_in(node for later in sections[index + 1 :] for node in later)
        uses |= {name for node in section for name in free_names(node) & below}
    return uses


def test_the_first_part_does_no_io():
    assert io_in(PARTS[0]) == set()


def test_the_first_part_knows_no_agent():
    assert agent_words_in(PARTS[0]) == []


def test_each_section_uses_only_those_above_it():
    assert uses_from_below(SOURCE) == set()


@pytest.mark.parametrize(
    ("check", "source"),
    [
        (io_in, "def f():\n    return open('a')"),
        (io_in, "def f():\n    import shutil"),
        (agent_words_in, "x = tool == 'Bash'"),
        (agent_words_in, "x = 1  # As Claude Code does."),
        (uses_from_below, "def f():\n    return LATER\n# ---- Next\nLATER = 1"),
    ],
)
def test_these_checks_can_fail(check, source):
    assert check(source)


def test_every_setting_has_a_type_and_a_default():
    assert list(overloop.Config.__annotations__) == list(overloop.OPTIONS)
