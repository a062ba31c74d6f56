"""Nodes that share a machine never hand out the same core or GPU."""

import os
import signal

import pytest

from tests.daemon import eventually
from tests.scheduler.discovery.fake_nvml import FakeDriver, gpu
from tests.scheduler.fleet.rig import fleet_in
from tests.shapes import SLEEP

pytestmark = pytest.mark.slow

UNCONTAINED = "--containment", "off"
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}  # A node that offered its neighbour's would be down.


def cpus_in_use(daemon):
    return sorted(job["placement"][0]["cpus"] for job in daemon.jobs(state="RUN"))


def test_they_divide_its_cores_and_one_changes_hands_only_when_it_is_free(tmp_path):
    with fleet_in(tmp_path, *UNCONTAINED, env=NO_GPUS) as fleet:
        daemon = fleet.daemon
        cores = daemon.resources()["totals"]["cores"]["total"]
        if cores < 2:
            pytest.skip("needs two cores")
        first = [daemon.submit({"command": SLEEP}) for _ in range(cores)]
        everything = cpus_in_use(daemon)
        (agent,) = fleet.join(["n1"], *UNCONTAINED)
        assert agent.node()["cores"]["total"] == 0
        assert "so they divide them" in daemon.resources()["warnings"][-1]

        for job in first:
            daemon.submit({"command": SLEEP})
            daemon.cancel(job)
        eventually(lambda: not daemon.jobs(state="SCHED"))
        assert cpus_in_use(daemon) == everything
        assert agent.node()["cores"] == {
            "total": cores // 2,
            "free": 0,
            "excluded": cores - cores // 2,
        }

        agent.stop(signal.SIGKILL)
        waiting = daemon.submit({"command": SLEEP})
        daemon.restart()
        assert (daemon.job(waiting)["state"], cpus_in_use(daemon)) == ("SCHED", everything)
        agent.start().until("up")


def test_a_node_that_is_left_nothing_of_its_own_is_down_until_its_neighbour_goes(tmp_path):
    driver = FakeDriver(tmp_path)
    driver.set([gpu(0)])
    one_core = "taskset", "-c", str(min(os.sched_getaffinity(0)))
    with fleet_in(tmp_path, "--head") as fleet:
        fleet.daemon.env.pop("CUDA_VISIBLE_DEVICES", None)
        (first,) = fleet.join(["first"], *UNCONTAINED, prefix=one_core, env=driver.environ)
        second = fleet.add("second", *UNCONTAINED, env=driver.environ)
        third = fleet.add("third", *UNCONTAINED, prefix=one_core, env={"CUDA_VISIBLE_DEVICES": ""})
        eventually(lambda: "also offers GPU-" in (second.node().get("reason") or ""), 60)
        eventually(lambda: "no core is left" in (third.node().get("reason") or ""), 60)
        first.stop()
        second.until("up")
