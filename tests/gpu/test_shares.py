"""Shares of a real NVIDIA GPU, with and without MPS."""

import asyncio
import json
import os
import shlex
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from skerry.scheduler.node.launch.hooks.mps import PIPE_VARIABLE, ControlDaemon
from tests import mps, needs
from tests.daemon import eventually
from tests.gpu.jobs import (
    BEYOND,
    DOUBLED,
    ENVIRONMENT,
    OUT_OF_MEMORY,
    PROGRAM,
    WITHIN,
    assert_capped,
    holding,
    report_of,
    stderr,
)
from tests.shapes import shell

pytestmark = pytest.mark.gpu


@pytest.fixture
def on_gpu(serve, first_gpu):
    def start(*options):
        if "--mps" in options:
            needs.program(mps.PROGRAM)
        return serve(*options, env={"CUDA_VISIBLE_DEVICES": first_gpu})

    return start


@pytest.fixture
def own_mps(first_gpu):
    """The environment for clients of an MPS daemon that Skerry's daemon knows nothing of."""
    needs.program(mps.PROGRAM)
    control = ControlDaemon(os.geteuid(), (first_gpu,), Path(tempfile.mkdtemp(dir="/tmp")), [])
    try:
        asyncio.run(control.ensure(lambda: asyncio.sleep(0)))
        yield ENVIRONMENT | {PIPE_VARIABLE: str(control.pipe)}
    finally:
        asyncio.run(control.stop())


def await_reports(daemon, job, count):
    eventually(lambda: daemon.stdout(job).count("\n") == count or stderr(daemon, job), timeout=50)
    assert daemon.stdout(job).count("\n") == count, stderr(daemon, job)


def test_the_share_that_takes_the_gpu_fails_and_its_neighbours_live(on_gpu, tmp_path):
    needs.program(mps.PROGRAM)
    daemon, release = on_gpu(), tmp_path / "release"
    memory = daemon.resources()["nodes"][0]["gpus"][0]["memory"] >> 20
    before = daemon.submit(holding(WITHIN, release))
    assert report_of(daemon, before)["result"] == DOUBLED

    greedy = daemon.submit(holding(memory * 9 // 10, release))
    beside = daemon.submit(holding(memory * 4 // 10, release, gpu_memory=f"{memory // 2}MB"))

    ended = daemon.wait(greedy)
    print(ended["reason"], stderr(daemon, greedy))
    assert ended["result"] == "FAILED"
    assert "its share of 2 GB" in ended["reason"]["message"]
    assert OUT_OF_MEMORY in stderr(daemon, greedy)
    assert report_of(daemon, beside)["result"] == DOUBLED
    release.touch()
    assert [daemon.wait(job)["result"] for job in (before, beside)] == ["COMPLETED", "COMPLETED"]


@pytest.mark.parametrize("how", ["two processes", "without MPS"])
def test_a_share_that_gets_round_its_cap_is_killed(on_gpu, tmp_path, how):
    daemon, never = on_gpu(), tmp_path / "never"
    hold = shlex.join([*PROGRAM, str(WITHIN if how == "two processes" else BEYOND), str(never)])
    script = f"{hold} & {hold}" if how == "two processes" else f"{PIPE_VARIABLE}=/dev/null {hold}"

    job = daemon.wait(daemon.submit(shell(script, gpu_memory="2GB", environment=ENVIRONMENT)))

    print(job["reason"]["message"])
    assert job["reason"]["code"] == "gpu_oom"


def test_a_canceled_share_can_still_use_its_gpu(on_gpu, tmp_path):
    daemon, release = on_gpu(), tmp_path / "release"
    hold = shlex.join([*PROGRAM, str(WITHIN), str(release)])
    script = f"trap '' TERM; {hold} && echo saved"
    job = daemon.submit(shell(script, gpu_memory="2GB", environment=ENVIRONMENT))
    report_of(daemon, job)
    daemon.restart(kill=True)

    daemon.cancel(job)
    time.sleep(1)  # for which a server that had been signalled might go on serving
    release.touch()

    assert daemon.wait(job)["warnings"] == []
    assert daemon.stdout(job).endswith("saved\n"), stderr(daemon, job)


def test_jax_stays_within_its_share(on_gpu):
    python = os.environ.get("JAX_PYTHON") or pytest.skip("needs JAX_PYTHON, a Python with JAX")
    daemon = on_gpu()
    work = "import time, jax.numpy as j; x = j.ones({}); print((x @ x.T).sum()); time.sleep(1.5)"
    share = {"gpu_memory": "5GB", "environment": ENVIRONMENT}

    small, large = (
        daemon.submit({"command": [python, "-c", work.format(shape)], **share})
        for shape in ((8192, 8192), (8192, 200_000))
    )

    print(daemon.wait(small)["usage"])
    assert daemon.job(small)["result"] == "COMPLETED", stderr(daemon, small)
    assert daemon.wait(large)["reason"]["code"] == "exit"
    assert "RESOURCE_EXHAUSTED" in stderr(daemon, large)


def test_under_mps_a_share_that_exceeds_its_cap_fails_alone(on_gpu, tmp_path):
    daemon, release = on_gpu("--mps"), tmp_path / "release"
    jobs = [daemon.submit(holding(WITHIN, release, gpu_memory=size)) for size in ("2GB", "40GB")]
    small, large = (report_of(daemon, job) for job in jobs)

    assert_capped(daemon)

    assert len(mps.processes(daemon)) == 2  # a control daemon and its server
    release.touch()
    assert [daemon.wait(job)["result"] for job in jobs] == ["COMPLETED", "COMPLETED"]
    whole = report_of(daemon, daemon.submit(holding(BEYOND, gpus=1)))
    print("multiprocessors:", small["processors"], large["processors"], whole["processors"])
    assert small["processors"] < large["processors"] < whole["processors"]
    eventually(lambda: mps.is_gone(daemon))


def test_a_share_outlives_the_daemon_and_a_stuck_control_daemon(on_gpu, tmp_path):
    daemon, release = on_gpu("--mps"), tmp_path / "release"
    job = daemon.submit(holding(WITHIN, release))
    report_of(daemon, job)
    before = mps.processes(daemon)

    daemon.restart(kill=True)
    assert_capped(daemon)
    assert mps.processes(daemon) == before

    stuck = mps.control_pid(daemon)
    os.kill(stuck, signal.SIGSTOP)
    time.sleep(1)  # for which its last answer is trusted
    assert_capped(daemon)
    assert mps.control_pid(daemon) != stuck

    release.touch()
    assert daemon.wait(job)["result"] == "COMPLETED", stderr(daemon, job)
    eventually(lambda: mps.is_gone(daemon))


def test_after_the_control_daemon_dies_new_shares_are_still_capped(on_gpu, tmp_path):
    daemon, release = on_gpu("--mps"), tmp_path / "release"
    job = daemon.submit(holding(WITHIN, release))
    report_of(daemon, job)
    dead = mps.control_pid(daemon)

    os.kill(dead, signal.SIGKILL)
    eventually(lambda: mps.control_pid(daemon) != dead)

    assert_capped(daemon)
    release.touch()
    print("the share that was running:", daemon.wait(job)["result"], stderr(daemon, job))
    eventually(lambda: mps.is_gone(daemon))


def test_a_real_mps_server_takes_48_shares_and_the_49th_waits_its_turn(serve, own_mps, tmp_path):
    # Each share takes a core, so the machine is rehearsed; the GPU and the server are real.
    node = {"cpus": "0-63", "gpus": [{"id": 0, "memory": 80 << 30}]}
    (tmp_path / "node.json").write_text(json.dumps(node))
    daemon = serve("--mps", "--topology", str(tmp_path / "node.json"))
    share = {"gpu_memory": "1GB", "environment": own_mps}
    many = daemon.submit(holding(1, tmp_path / "many", tasks=47, **share))
    last = daemon.submit(holding(1, tmp_path / "last", **share))
    await_reports(daemon, many, 47)
    report_of(daemon, last)

    waiting = daemon.submit(holding(1, **share))

    print(waiting["reason"]["message"])
    assert waiting["reason"]["resource"] == "mps-client"
    (tmp_path / "last").touch()
    assert daemon.wait(waiting)["result"] == "COMPLETED", stderr(daemon, waiting)
    (tmp_path / "many").touch()
    assert daemon.wait(many)["result"] == "COMPLETED"


def test_more_tasks_in_a_share_than_one_mps_server_takes_all_get_a_context(on_gpu, tmp_path):
    daemon, release = on_gpu("--mps"), tmp_path / "release"
    (node,) = daemon.resources()["nodes"]
    inside = [
        {"type": "core", "count": node["cores"]["total"]},
        {"type": "gpu-memory", "count": node["gpus"][0]["memory"] >> 30, "unit": "GB"},
    ]
    task = {"command": [*PROGRAM, "1", str(release)], "slot": "task", "count": {"per_slot": 50}}
    job = daemon.submit(
        {
            "version": 1,
            "resources": [{"type": "slot", "count": 1, "label": "task", "with": inside}],
            "tasks": [task],
            "attributes": {"system": {"duration": 0, "environment": ENVIRONMENT}},
        }
    )

    await_reports(daemon, job, 50)

    release.touch()
    assert daemon.wait(job)["result"] == "COMPLETED", stderr(daemon, job)
    eventually(lambda: mps.is_gone(daemon))


def test_a_users_own_idle_mps_server_keeps_no_job_waiting(on_gpu, own_mps):
    daemon = on_gpu()
    through_it = holding(WITHIN, gpus=1, environment=own_mps)
    assert report_of(daemon, daemon.submit(through_it))["result"] == DOUBLED

    time.sleep(5)  # for which the server, started under that job, might pass for the job's

    query = ["nvidia-smi", "--query-compute-apps=pid,name,used_memory", "--format=csv"]
    listed = subprocess.check_output(query, text=True)
    print(listed)
    assert "nvidia-cuda-mps-server" in listed
    (gpu,) = daemon.resources()["nodes"][0]["gpus"]
    assert (gpu["state"], gpu["reason"]) == ("free", None)
    for jobspec in through_it, holding(WITHIN, gpus=1):
        assert daemon.wait(daemon.submit(jobspec))["result"] == "COMPLETED"
