"""Results and small moves that the tests of several guards share."""

import time

import overloop

REFUSED = "Exit code 7\ncurl: (7) Failed to connect to localhost port 8000: Connection refused"
TEST_FAILS = "Exit code 1\nFAILED tests/test_cart.py::test_total - assert 41 == 42\n1 failed in 0.31s"
BIG = "".join(f"line {n:04} of a file that is rather long\n" for n in range(400))


def actions(results):
    return [result.action for result in results]


def all_ran(results):
    return all(result.ran for result in results)


def start_task(agent, command, name="b1", **more):
    return agent.bash(command, "", backgroundTaskId=name, **more)


def mcp(agent, text, tool="mcp__jobs__get", failed=False, **tool_input):
    return agent.call(tool, tool_input, text, failed=failed)


def look_around(agent, calls, name="src"):
    for number in range(calls):
        agent.bash(f"ls {name}{number}", f"{name}{number}.py")


def first_told(words, results):
    """Return the place, from 1, of the first call at which the model is told some words."""
    return next((place for place, result in enumerate(results, 1) if words in result.context), None)


def save_in_editor(path):
    time.sleep(0.02)  # A file's time comes from a coarse clock.
    path.write_text(f"mended at {time.time()}\n")


def stored_state(session="session"):
    return overloop.State(overloop.Origin(session=session), faults=0)


def stored_calls(session="session"):
    """Return the main agent's steps, less its marks."""
    return [step for step in stored_state(session).history.timeline.steps if not step.mark]
