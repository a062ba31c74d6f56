import subprocess
import sys

from tests import needs

UNDER_SIGNALS = """
import os, signal
from skerry.scheduler.node.shepherd.cgroups import load_device_filter
signal.signal(signal.SIGALRM, lambda *_: None)
signal.setitimer(signal.ITIMER_REAL, 0.0005, 0.0005)
for _ in range(100):
    os.close(load_device_filter((195, minor) for minor in range(32)))
signal.setitimer(signal.ITIMER_REAL, 0)
print("loaded")
"""


def test_a_signal_such_as_another_jobs_exit_does_not_fail_the_loading_of_a_filter():
    """Linux 6.18 interrupts about half of these loads; 7.3 interrupts none."""
    needs.root()

    assert subprocess.check_output([sys.executable, "-c", UNDER_SIGNALS]) == b"loaded\n"
