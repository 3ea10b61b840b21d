"""Whether the tests notice a missing condition: `.tools/test-3.11/bin/python tests/benchmarks/mutations.py --seed 1`.

A mutation takes one condition out of the deciding part of overloop.py: an operand of `and` or `or`, a filter, or the
test of an `if`, whose branch is then never taken. A first run of the tests notes in which of them each condition
matters. Each mutation is then tried on those tests, in a fork. Only the hook that runs inside the tests' own process is
mutated, so the score errs on the low side. It needs Linux.
"""

import argparse
import ast
import os
import random
import signal
import sys
import time
import types
from collections import defaultdict
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).resolve().parents[2]
TESTS = ["tests/guards", "tests/hook", "tests/agents", "tests/install/test_released.py"]
HUNG_SECONDS = 120


class Conditions(ast.NodeTransformer):
    """Wraps each condition of the deciding part in a call, which is given the value that stands for its absence."""

    def __init__(self, source):
        self.source = source
        self.lines = range(*(source.partition(f"# ==== Part {part}")[0].count("\n") for part in (1, 2)))
        self.found = []

    def wrap(self, node, absent):
        if node.lineno not in self.lines or ast.unparse(node) == "TYPE_CHECKING":
            return node
        self.found.append(f"line {node.lineno}: {absent} for `{ast.get_source_segment(self.source, node)}`")
        arguments = [ast.Constant(len(self.found) - 1), ast.Constant(absent), node]
        return ast.copy_location(ast.Call(ast.Name("condition", ast.Load()), arguments, []), node)

    def visit_BoolOp(self, node):
        self.generic_visit(node)
        node.values = [self.wrap(value, isinstance(node.op, ast.And)) for value in node.values]
        return node

    def whole(self, test, absent):
        return test if isinstance(test, ast.BoolOp) else self.wrap(test, absent)

    def visit_If(self, node):
        self.generic_visit(node)
        node.test = self.whole(node.test, False)
        return node

    visit_IfExp = visit_If

    def visit_comprehension(self, node):
        self.generic_visit(node)
        node.ifs = [self.whole(test, True) for test in node.ifs]
        return node


class Mutations:
    """A pytest plugin that runs the collected tests once as they are, and then against each mutation."""

    def __init__(self, options):
        self.options = options
        self.mutated = None
        self.mattered = set()
        source = (ROOT / "overloop.py").read_text("utf-8")
        conditions = Conditions(source)
        tree = ast.fix_missing_locations(conditions.visit(ast.parse(source)))
        self.names = conditions.found
        module = sys.modules["overloop"] = types.ModuleType("overloop")
        vars(module).update(__file__=str(ROOT / "overloop.py"), condition=self.condition)
        exec(compile(tree, module.__file__, "exec"), vars(module))

    def condition(self, number, absent, value):
        if bool(value) == absent:
            return value
        self.mattered.add(number)
        return absent if number == self.mutated else value

    def passes(self, test):
        return not any(report.failed for report in runtestprotocol(test, log=False))

    def survey(self, tests):
        """Return for each condition the tests in which it matters, with their durations."""
        witnesses = defaultdict(list)
        for test in tests:
            self.mattered, start = set(), time.perf_counter()
            assert self.passes(test), f"{test.nodeid} fails with no mutation"
            for number in self.mattered:
                witnesses[number].append((time.perf_counter() - start, test))
        return witnesses

    def start_trial(self, number, witnesses):
        """Fork a process that exits 0 if the mutation survives."""
        if pid := os.fork():
            return pid
        self.mutated, end = number, time.monotonic() + self.options.seconds
        for _, test in sorted(witnesses, key=lambda witness: witness[0]):
            signal.alarm(HUNG_SECONDS)
            if time.monotonic() < end and not self.passes(test):
                os._exit(1)
        os._exit(0)

    def pytest_runtestloop(self, session):
        witnesses = self.survey(session.items)
        numbers = range(len(self.names))
        waiting = random.Random(self.options.seed).sample(numbers, min(self.options.count, len(numbers)))
        tried, running, survivors = len(waiting), {}, 0
        while waiting or running:
            if waiting and len(running) < os.cpu_count():
                number = waiting.pop()
                running[self.start_trial(number, witnesses[number])] = number
                continue
            pid, status = os.wait()
            if (number := running.pop(pid, None)) is not None and status == 0:
                survivors += 1
                print(f"survived {len(witnesses[number])} tests, {self.names[number]}", flush=True)
        print(f"The tests catch {tried - survivors} of {tried} mutations. There are {len(numbers)} conditions.")
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--count", type=int, default=50)
    parser.add_argument("--seconds", type=float, default=float("inf"), help="give up on each mutation after so long")
    os.chdir(ROOT)
    sys.exit(pytest.main(["-q", "-m", "not system", *TESTS], plugins=[Mutations(parser.parse_args())]))
