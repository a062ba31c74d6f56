"""The main job on a real NVIDIA GPU, which the daemon discovers by itself."""

import json

import pytest

from skerry.jobspec import idset
from tests.daemon import eventually
from tests.gpu.jobs import (
    kernel_job,
)

pytestmark = pytest.mark.gpu


def test_one_gpu_runs_one_job_at_a_time_and_a_cpu_job_beside_it_sees_none(
    serve, first_gpu, tmp_path
):
    daemon = serve(env={"CUDA_VISIBLE_DEVICES": first_gpu})
    release = tmp_path / "release"

    first = daemon.submit(kernel_job(release, gpus=1))
    report = json.loads(eventually(lambda: daemon.stdout(first), timeout=90))
    beside = json.loads(daemon.run(kernel_job()))
    second = daemon.submit(kernel_job(gpus=1))

    (place,) = first["placement"]
    assert report["result"] == [0, 2, 4, 6, 8, 10, 12, 14]
    assert report["gpus"] == [place["gpus"][0]["uuid"]] == [first_gpu]
    assert report["cpus"] == idset.decode(place["cpus"])
    assert beside["gpus"] == []
    assert not set(beside["cpus"]) & set(report["cpus"])
    reason = second["reason"]
    assert (reason["resource"], reason["available"], reason["held_by"]) == ("gpu", 0, [first["id"]])

    release.touch()
    assert daemon.wait(second)["result"] == "COMPLETED"
    assert json.loads(daemon.stdout(second))["gpus"] == [first_gpu]
    print(daemon.log, report, reason["message"], sep="\n")
