"""The watch on a real NVIDIA GPU that nothing else uses, against nvidia-smi."""

import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import pytest

from tests import needs
from tests.daemon import eventually
from tests.gpu.jobs import (
    ENVIRONMENT,
    kernel_job,
)

pytestmark = pytest.mark.gpu

LOAD = [sys.executable, str(Path(__file__).with_name("cuda_load.py"))]


@pytest.fixture
def daemon(serve, first_gpu):
    return serve(env={"CUDA_VISIBLE_DEVICES": first_gpu})


def load(megabytes, part, **fields):
    return {"command": [*LOAD, str(megabytes), str(part)], "environment": ENVIRONMENT, **fields}


def smi(gpu, query):
    command = ["nvidia-smi", f"--id={gpu}", query, "--format=csv,noheader,nounits"]
    lines = subprocess.check_output(command, text=True).splitlines()
    return [[int(field) for field in line.split(",")] for line in lines]


def memory_by_pid(gpu):
    return {pid: size << 20 for pid, size in smi(gpu, "--query-compute-apps=pid,used_memory")}


def the_gpu(daemon):
    return daemon.resources()["nodes"][0]["gpus"][0]


def states_during(daemon, seconds):
    states, deadline = set(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        states.add(the_gpu(daemon)["state"])
        time.sleep(0.05)
    return states


def usage_at_end(daemon, job):
    daemon.cancel(job)
    return daemon.wait(job)["usage"]


def test_another_program_keeps_the_gpu_from_jobs_until_it_ends(daemon, first_gpu):
    environment = ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": first_gpu}
    with subprocess.Popen([*LOAD, "100", "0"], env=environment) as other:
        try:
            why = eventually(lambda: the_gpu(daemon)["reason"])
            job = daemon.submit(kernel_job(gpus=1))
        finally:
            other.kill()

    print(why, job["reason"]["message"], daemon.log, sep="\n")
    assert f"process {other.pid}" in why
    assert why in job["reason"]["message"]
    assert daemon.wait(job)["result"] == "COMPLETED"

    for _ in range(6):
        daemon.submit(kernel_job(gpus=1))
    while daemon.jobs(state="active"):
        assert the_gpu(daemon)["state"] != "busy"
    assert states_during(daemon, 3) == {"free"}


def test_usage_agrees_with_nvidia_smi_and_show_names_the_gpu(daemon, first_gpu):
    job = daemon.submit(load(2048, 0.6, gpus=1))
    rates, deadline = [], time.monotonic() + 15
    while time.monotonic() < deadline:
        rates += smi(first_gpu, "--query-gpu=utilization.gpu")[0]
        time.sleep(0.1)
    pid, shown = int(daemon.stdout(job)), daemon.cli("show", job["id"]).stdout
    memory = memory_by_pid(first_gpu)[pid]
    usage = usage_at_end(daemon, job)

    print(shown, usage, f"nvidia-smi: {fmean(rates):.1f}%, {memory} bytes", sep="\n")
    assert usage["gpu_utilisation"] == pytest.approx(fmean(rates), abs=8)
    assert usage["peak_gpu_memory"] == pytest.approx(memory, abs=1 << 20)
    (line,) = (line for line in shown.splitlines() if f"(pid {pid})" in line)
    assert f"CPUs {job['placement'][0]['cpus']}," in line
    assert line.endswith(f"({first_gpu})")


@pytest.mark.parametrize("mps", [False, True], ids=["own servers", "one server"])
def test_shares_are_measured_apart_and_our_mps_server_is_no_intruder(serve, first_gpu, mps):
    if mps:
        needs.program("nvidia-cuda-mps-control")
    daemon = serve("--mps" if mps else "--no-mps", env={"CUDA_VISIBLE_DEVICES": first_gpu})
    jobs = [daemon.submit(load(*how, gpu_memory="8GB")) for how in ((1024, 0), (3072, 1))]
    pids = [int(eventually(lambda job=job: daemon.stdout(job))) for job in jobs]

    states = states_during(daemon, 5)
    memory = memory_by_pid(first_gpu)
    idle, working = (usage_at_end(daemon, job) for job in jobs)

    print(pids, memory, idle, working, sep="\n")
    assert states | states_during(daemon, 3) == {"shared", "free"}
    peaks = [idle["peak_gpu_memory"], working["peak_gpu_memory"]]
    own_server = 0 if mps else min(memory.values())
    assert peaks == pytest.approx([memory[pid] + own_server for pid in pids], abs=1 << 20)
    if mps:
        assert idle["gpu_utilisation"] is working["gpu_utilisation"] is None
    else:
        assert idle["gpu_utilisation"] < 5 and working["gpu_utilisation"] > 40


def test_a_programs_own_fault_is_heard_and_drains_nothing(daemon):
    job = daemon.wait(daemon.submit(load(1, "fault", gpus=1)))
    assert job["result"] == "FAILED"

    eventually(lambda: "reported Xid" in daemon.log, timeout=8)

    print(daemon.log)
    assert states_during(daemon, 2) == {"free"}
