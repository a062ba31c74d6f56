"""A real NVIDIA GPU that a real agent discovers, watches and shares out."""

import json

import pytest

from skerry.jobspec import idset
from tests import mps, needs
from tests.daemon import eventually
from tests.gpu.jobs import (
    WITHIN,
    assert_capped,
    holding,
    kernel_job,
    report_of,
)
from tests.scheduler.fleet.rig import fleet_in

pytestmark = [pytest.mark.gpu, pytest.mark.slow]


def test_a_gpu_job_runs_through_an_agent_and_outlives_it(first_gpu, tmp_path):
    with fleet_in(tmp_path, "--head") as fleet:
        (agent,) = fleet.join(["worker"], env={"CUDA_VISIBLE_DEVICES": first_gpu})
        daemon, release = fleet.daemon, tmp_path / "release"
        first = daemon.submit(kernel_job(release, gpus=1))
        report = report_of(daemon, first)
        (place,) = first["placement"]
        assert report["result"] == [0, 2, 4, 6, 8, 10, 12, 14]
        assert report["gpus"] == [place["gpus"][0]["uuid"]] == [first_gpu]
        assert report["cpus"] == idset.decode(place["cpus"])
        assert json.loads(daemon.run(kernel_job()))["gpus"] == []

        second = daemon.submit(kernel_job(gpus=1))
        assert second["reason"]["held_by"] == [first["id"]]
        agent.stop()
        agent.until("down")
        assert agent.start().until("up")["gpus"][0]["state"] == "allocated"
        live = daemon.get(f"/v1/jobs/{first['id']}/processes").json()
        release.touch()
        assert [daemon.wait(job)["result"] for job in (first, second)] == ["COMPLETED"] * 2
        print(daemon.cli("resources").stdout, live, daemon.job(first)["usage"], sep="\n")


def test_an_agent_caps_shares_with_mps(first_gpu, tmp_path):
    needs.program(mps.PROGRAM)
    with fleet_in(tmp_path, "--head") as fleet:
        fleet.join(["worker"], "--mps", env={"CUDA_VISIBLE_DEVICES": first_gpu})
        fleet.daemon.run(holding(WITHIN))
        assert_capped(fleet.daemon)
        assert fleet.daemon.resources()["enforcement"]["shares"]["enforced"]
        eventually(
            lambda: not json.loads((fleet.agents[0].state / "mps.json").read_text())["daemons"]
        )
