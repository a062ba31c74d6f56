"""Taking turns at a file. The locks are the same on a local disk."""

import fcntl
import subprocess
import sys

import pytest

_APPEND = """
import os, sys
from skerry.scheduler.node.shepherd import mounts
assert mounts._LOCK_SECONDS
mounts._LOCK_SECONDS = float(sys.argv[1])
print("ready", file=sys.stderr, flush=True)
print(mounts.append_locked(1, b"second\\n"), file=sys.stderr)
"""


def appending(file, patience):
    command = [sys.executable, "-c", _APPEND, str(patience)]
    return subprocess.Popen(command, stdout=file, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def locked(tmp_path):
    with (tmp_path / "out").open("ab", buffering=0) as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        yield file


def test_a_writer_waits_for_the_one_that_holds_the_lock(locked, tmp_path):
    with appending(locked, 60) as writer:
        writer.stderr.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            writer.wait(0.2)
        locked.write(b"first\n")
        fcntl.lockf(locked, fcntl.LOCK_UN)
        assert writer.stderr.read() == "True\n"
    assert (tmp_path / "out").read_text() == "first\nsecond\n"


def test_a_lock_that_is_never_given_back_costs_no_output(locked, tmp_path):
    with appending(locked, 0.05) as writer:
        assert writer.stderr.read() == "ready\nFalse\n"
    assert (tmp_path / "out").read_text() == "second\n"
