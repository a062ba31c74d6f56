"""Warnings, time limits and grace on agents."""

import pytest

from tests.daemon import eventually
from tests.scheduler.fleet.rig import REHEARSE, fleet_in, is_alive, script, start_sleepers

pytestmark = pytest.mark.slow

LOOP = "while :; do sleep 0.05; done"


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with fleet_in(tmp_path_factory.mktemp("fleet"), *REHEARSE) as fleet:
        yield fleet


def test_a_job_in_an_instance_is_warned_and_timed_out_on_every_node(fleet):
    daemon, hosts = fleet.daemon, ["node0", "node1"]
    fleet.join(hosts[1:], *REHEARSE)
    owner = script(hosts, "sleep 600", nested=True, grace=0, shell={"signal": {"timeleft": 1}})
    owner["attributes"]["system"]["duration"] = 4
    owner = daemon.submit(owner)
    eventually(lambda: daemon.job(owner)["t_run"])
    traps = "trap 'echo warned' USR1; trap 'sleep 0.5; echo saved; exit' ALRM"

    job = daemon.submit(script(hosts, f"{traps}; {LOOP}", grace=30), instance=owner["id"])

    assert daemon.wait(job)["result"] == "TIMEOUT"
    assert daemon.stdout(job).split() == ["warned", "warned", "saved", "saved"]


def test_an_agent_that_goes_leaves_no_job_behind_however_long_its_grace(fleet):
    (visitor,) = fleet.join(["visitor"], *REHEARSE, "--leave")
    job, pids = start_sleepers(fleet.daemon, ["visitor"], f"trap '' TERM; {LOOP}", grace=600)
    fleet.agents.remove(visitor)

    assert visitor.stop() == 0

    assert not is_alive(pids["visitor"])
    assert fleet.daemon.wait(job)["reason"]["code"] == "node_lost"
