"""The check of the error log is only sound if nothing that a test has started is still running."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from processes import all_ended
from support import need


@pytest.fixture(autouse=True)
def linux():
    need(sys.platform == "linux", "only Linux hands orphans to the tests")


def orphan(script):
    """Start a script whose parent ends at once, and return its id."""
    return int(subprocess.check_output(["sh", "-c", 'sh -c "$0" >/dev/null 2>&1 & echo $!', script]))


def test_a_process_whose_parent_has_gone_is_waited_for():
    with all_ended():
        orphan("sleep 0.3; (sleep 0.3; touch late) &")
    assert Path("late").exists()


def test_a_process_that_does_not_end_is_killed_and_fails_the_test():
    with pytest.raises(AssertionError, match="still running after 0 s"), all_ended(seconds=0):
        pid = orphan("exec sleep 600")
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_process_that_was_there_before_is_left_alone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as earlier:
        with all_ended(seconds=0):
            pass
        assert earlier.poll() is None
