"""Where jobs go when a real systemd has not delegated the daemon's cgroup."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.api.start.systemd import Systemd
from tests.netns import Network

SKERRY = Path(sys.executable).parent / "skerry"
# It prints its job's unit and what that is like, and then what is enforced.
SCRIPT = f"""
unit=$({SKERRY} run grep -o '[^/]*[.]scope' /proc/self/cgroup)
echo $unit $(systemctl show --property=Delegate,Slice $unit | sort)
{SKERRY} resources --json
"""


@pytest.fixture(scope="module")
def systemd(tmp_path_factory):
    with Network() as network:
        yield Systemd(network, network.host("head"), tmp_path_factory.mktemp("systemd"), {})


def start_in(systemd, unit, *options):
    scope = ["systemd-run", "--scope", "--quiet", f"--unit={unit}", "--slice=desk.slice", *options]
    said, _, listing = systemd.run(*scope, SKERRY, "start", "--", "sh", "-c", SCRIPT).partition(
        "\n"
    )
    return said, json.loads(listing)["enforcement"]


def test_jobs_leave_a_terminals_scope_for_a_delegated_one(systemd):
    said, _ = start_in(systemd, "terminal.scope")
    assert re.match(r"skerry-jobs-\w+.scope Delegate=yes Slice=desk.slice$", said)


def test_jobs_stay_in_a_unit_that_has_limits_and_get_no_memory_limit_there(systemd):
    said, enforcement = start_in(systemd, "limited.scope", "--property=DevicePolicy=closed")
    assert said.startswith("limited.scope Delegate=no")
    assert not enforcement["memory"]["enforced"]
    assert re.match("limited.scope needs Delegate=yes.*DevicePolicy", enforcement["memory"]["how"])
