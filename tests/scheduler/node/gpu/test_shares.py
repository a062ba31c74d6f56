"""A job that takes more than its share of a GPU, as a stand-in driver tells of it."""

import os
import signal
import subprocess

import pytest

from tests.daemon import eventually
from tests.scheduler.discovery.fake_nvml import MIB, FakeProcess, gpu
from tests.scheduler.node.gpu.node import ELSEWHERE, running
from tests.shapes import shell

pytestmark = pytest.mark.slow

GPUS = [gpu(0)]
GIB = 1024 * MIB


def test_the_share_that_takes_too_much_fails_with_the_numbers_and_its_neighbour_lives(node):
    honest, greedy = node.hold(gpu_memory="40GB"), node.hold(gpu_memory="5GB")
    within = FakeProcess(honest["pid"], 4 * GIB)

    node.change(0, processes=[within, FakeProcess(greedy["pid"], 72 * GIB)])

    ended = node.wait(greedy)
    assert (ended["result"], ended["exit_code"]) == ("FAILED", 128 + signal.SIGKILL)
    assert ended["reason"] == {
        "code": "gpu_oom",
        "message": "took 72 GB of the memory of GPU 0, which is 67 GB more than its share of 5 GB",
    }
    assert ended["usage"]["peak_gpu_memory"] == 72 * GIB
    node.change(0, processes=[FakeProcess(honest["pid"], 40 * GIB)])
    node.live(honest)
    assert node.end(honest)["result"] == "CANCELED"


def test_a_process_that_an_engine_runs_for_the_job_counts(tmp_path):
    (tmp_path / "docker").write_text(
        '#!/bin/sh\ncase " $* " in *" run "*) echo $SKERRY_JOB_TMPDIR; exec sleep 600; esac\n'
    )
    (tmp_path / "docker").chmod(0o755)
    with running(tmp_path, GPUS, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}) as node:
        container = {"image": "ubuntu", "runtime": "docker"}
        job = node.submit({"command": ["train"], "gpu_memory": "5GB", "container": container})
        mark = {"SKERRY_JOB_TMPDIR": eventually(lambda: node.stdout(job)).strip()}
        with subprocess.Popen(["/bin/cat"], stdin=subprocess.PIPE, env=mark) as contained:
            node.change(0, processes=[FakeProcess(contained.pid, 6 * GIB)])

            assert node.wait(job)["reason"]["code"] == "gpu_oom"


def test_a_shares_processes_count_together_also_after_a_restart(node):
    job = node.submit(shell("trap '' TERM; sleep 600 & echo $! $$; wait", gpu_memory="5GB"))
    pids = eventually(lambda: node.stdout(job)).split()
    node.stop()

    node.change(0, processes=[FakeProcess(int(pid), 3 * GIB) for pid in pids])
    node.start()

    assert node.wait(job)["reason"]["message"].startswith("took 6 GB ")


def test_a_retry_is_not_killed_for_what_the_driver_still_lists_of_the_last_attempt(node):
    job = node.hold(gpu_memory="5GB", retries=1, retry_delay=0)

    node.change(0, processes=[FakeProcess(job["pid"], 72 * GIB)])
    eventually(lambda: node.job(job)["attempt"] == 2)
    for _ in range(3):
        node.live(job)

    assert node.end(job)["result"] == "CANCELED"


def test_no_job_is_killed_for_a_process_that_may_be_someone_elses(node):
    job = node.hold(gpu_memory="5GB")

    node.change(0, processes=[FakeProcess(ELSEWHERE, 72 * GIB)])
    for _ in range(3):
        node.live(job)

    assert node.end(job)["result"] == "CANCELED"


def test_a_job_in_a_nested_instance_is_held_to_its_own_share_and_the_instance_goes_on(node):
    script = "skerry run --gpu-mem 2GB sh -c 'echo $$; exec sleep 600'; echo gave $?"
    parent = {"id": node.cli("batch", "--gpu-mem", "20GB", "--wrap", script).stdout.strip()}
    pid = int(eventually(lambda: node.stdout(parent)))

    node.change(0, processes=[FakeProcess(pid, 3 * GIB)])

    node.wait(parent)
    assert node.stdout(parent).endswith("gave 137\n")
    assert "more than its share of 2 GB" in node.get(f"/v1/jobs/{parent['id']}/stderr").text
