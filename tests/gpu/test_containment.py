"""Containment on a real NVIDIA GPU."""

import json

import pytest

from tests import needs
from tests.gpu.jobs import (
    KERNEL,
    kernel_job,
)
from tests.scheduler.node.rig import require
from tests.scheduler.node.trial import WIDEN, filling

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("first_gpu")]

CHEAT = ["env", "-u", "CUDA_VISIBLE_DEVICES", *KERNEL]


@pytest.fixture
def daemon(serve):
    needs.root()
    daemon = serve()
    require(daemon.resources()["enforcement"], "gpus", "memory")
    return daemon


def test_a_job_that_unsets_the_variable_finds_only_its_own_gpus(daemon):
    print(daemon.resources()["enforcement"])
    assert json.loads(daemon.run(kernel_job(command=CHEAT)))["gpus"] == []
    listing = daemon.wait(daemon.submit(kernel_job(command=[needs.program("nvidia-smi"), "-L"])))
    assert "GPU-" not in daemon.stdout(listing)

    for command in (KERNEL, CHEAT):
        job = daemon.wait(daemon.submit(kernel_job(command=command, gpus=1, memory="2GB")))
        report = json.loads(daemon.stdout(job))
        assert report["gpus"] == [job["placement"][0]["gpus"][0]["uuid"]]
        assert report["result"] == [0, 2, 4, 6, 8, 10, 12, 14]

    daemon.restart("--containment", "off")
    assert json.loads(daemon.run(kernel_job(command=CHEAT)))["gpus"] != []


def test_a_gpu_job_is_held_to_its_memory(daemon):
    job = {"command": ["sh", "-c", filling(600)], "gpus": 1, "memory": "512MB"}
    ended = daemon.wait(daemon.submit(job))
    print(ended["reason"], ended["usage"])
    assert (ended["result"], ended["reason"]["code"]) == ("FAILED", "oom")


def test_a_gpu_job_is_held_to_its_cores(daemon):
    require(daemon.resources()["enforcement"], "cpus")
    ended = daemon.wait(daemon.submit({"command": ["sh", "-c", WIDEN], "cores": 2, "gpus": 1}))
    assert daemon.stdout(ended).strip() == ended["placement"][0]["cpus"]
