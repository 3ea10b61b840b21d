"""Whether the tests notice a missing condition: `.tools/test-3.11/bin/python tests/benchmarks/mutations.py`.

A mutation takes one condition out of the deciding part of overloop.py: an operand of `and` or `or`, a filter, or the
test of an `if`, whose branch is then never taken. A first run of the tests notes in which of them each condition
matters. Each mutation is then tried on those tests, in a fork. Only the hook that runs inside the tests' own process is
mutated, so the score errs on the low side. The test that catches a mutation is remembered and tried first the next
time, which makes a second run much quicker. It needs Linux.
"""

import argparse
import ast
import json
import os
import random
import signal
import sys
import tempfile
import time
import types
from collections import defaultdict
from pathlib import Path

import pytest
from _pytest.runner import runtestprotocol

ROOT = Path(__file__).resolve().parents[2]
TESTS = ["tests/guards", "tests/hook", "tests/agents", "tests/install/test_released.py"]
CATCHERS = ROOT / ".tools" / "mutations.json"
HUNG_SECONDS = 120
NEAR_LINES = 12


class Conditions(ast.NodeTransformer):
    """Wraps each condition of the deciding part in a call, which is given the value that stands for its absence."""

    def __init__(self, source):
        self.source = source
        self.lines = range(*(source.partition(f"# ==== Part {part}")[0].count("\n") for part in (1, 2)))
        self.found = []

    def wrap(self, node, absent):
        if node.lineno not in self.lines or ast.unparse(node) == "TYPE_CHECKING":
            return node
        self.found.append((node.lineno, f"{absent} for `{ast.get_source_segment(self.source, node)}`"))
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

    def __init__(self, options, scratch):
        self.options = options
        self.scratch = scratch
        self.catchers = json.loads(CATCHERS.read_text("utf-8")) if CATCHERS.exists() else {}
        self.mutated = None
        self.mattered = set()
        source = (ROOT / "overloop.py").read_text("utf-8")
        conditions = Conditions(source)
        tree = ast.fix_missing_locations(conditions.visit(ast.parse(source)))
        self.conditions = conditions.found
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
        """Return for each condition the tests in which it matters. Those that reach rare ones near it come first."""
        mattered, witnesses = {}, defaultdict(list)
        for test in tests:
            mattered[test] = self.mattered = set()
            assert self.passes(test), f"{test.nodeid} fails with no mutation"
            for number in self.mattered:
                witnesses[number].append(test)
        for number in list(witnesses):
            line = self.conditions[number][0]
            near = {other for other, (place, _) in enumerate(self.conditions) if abs(place - line) < NEAR_LINES}
            rarity = {test: sum(1 / len(witnesses[other]) for other in near & mattered[test]) for test in tests}
            witnesses[number] = sorted(witnesses[number], key=rarity.get, reverse=True)
        return witnesses

    def start_trial(self, number, tests):
        """Fork a process that exits 0 if the mutation survives. It writes down each test before it starts it."""
        if pid := os.fork():
            return pid
        self.mutated, end = number, time.monotonic() + self.options.seconds
        for test in tests:
            if time.monotonic() > end:
                break
            signal.alarm(HUNG_SECONDS)
            (self.scratch / str(number)).write_text(test.nodeid, "utf-8")
            if not self.passes(test):
                self.mutated = None
                if self.passes(test):  # Otherwise it is not the mutation that makes it fail.
                    os._exit(1)
                print(f"\n{test.nodeid} also fails with no mutation.", flush=True)
                self.mutated = number
        os._exit(0)

    def survivors(self, numbers, witnesses):
        waiting, running, survivors = list(numbers), {}, []
        while waiting or running:
            if waiting and len(running) < os.cpu_count():
                number = waiting.pop()
                running[self.start_trial(number, witnesses[number])] = number
                continue
            pid, status = os.wait()
            if (number := running.pop(pid, None)) is not None and status == 0:
                survivors.append(number)
            elif number is not None:
                name, test = self.conditions[number][1], (self.scratch / str(number)).read_text("utf-8")
                self.catchers[name] = sorted({*self.catchers.get(name, []), test})
        CATCHERS.write_text(json.dumps(self.catchers), "utf-8")
        return sorted(survivors)

    def pytest_runtestloop(self, session):
        everything = range(len(self.conditions))
        numbers = random.Random(self.options.seed).sample(everything, min(self.options.count, len(everything)))
        known = {name for number in numbers for name in self.catchers.get(self.conditions[number][1], [])}
        witnesses = self.survey([test for test in session.items if test.nodeid in known])
        for number, tests in witnesses.items():
            tests[:] = [test for test in tests if test.nodeid in self.catchers.get(self.conditions[number][1], [])]
        if left := self.survivors(numbers, witnesses):
            print(f"\n{len(left)} mutations are not caught by a test that caught them before.", flush=True)
            witnesses = self.survey([test for test in session.items if self.options.among in test.nodeid])
            left = self.survivors(left, witnesses)
        for number in left:
            print("survived {} tests, line {}: {}".format(len(witnesses[number]), *self.conditions[number]))
        caught = len(numbers) - len(left)
        print(f"The tests catch {caught} of {len(numbers)} mutations. There are {len(everything)} conditions.")
        return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=sys.maxsize, help="try so many, picked at random (default: all)")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="give up on each mutation after so long")
    parser.add_argument("--among", default="", help="look for new catchers only among tests with this in their names")
    os.chdir(ROOT)
    with tempfile.TemporaryDirectory() as scratch:
        plugin = Mutations(parser.parse_args(), Path(scratch))
        options = ["-q", "-m", "not system", f"--basetemp={scratch}/tests", "-o", "tmp_path_retention_policy=failed"]
        sys.exit(pytest.main([*options, *TESTS], plugins=[plugin]))
