"""Shares through a real daemon, over stand-ins for NVIDIA's driver and its MPS control daemon."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pynvml
import pytest

from tests import mps
from tests.daemon import SKERRY, eventually
from tests.scheduler.discovery.fake_nvml import FakeDriver, gpu
from tests.shapes import SLEEP, shell

PRINT_ENVIRONMENT = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
PIPE = "CUDA_MPS_PIPE_DIRECTORY"
MEMORY_CAP = "CUDA_MPS_PINNED_DEVICE_MEM_LIMIT"
THREAD_CAP = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"
EXCLUSIVE_PROCESS = 3

two_jobs_at_once = pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs 2 cores")


@pytest.fixture
def driver(tmp_path):
    driver = FakeDriver(tmp_path)
    driver.set([gpu(0)])
    source = Path(__file__).with_name("fake_mps_control.py").read_text()
    (tmp_path / mps.PROGRAM).write_text(f"#!{sys.executable} -IS\n{source}")
    (tmp_path / mps.PROGRAM).chmod(0o755)
    (tmp_path / "nvidia-smi").write_text(
        "#!/bin/sh\ntest -e ${0%/*}/pascal && echo 6.0 || echo 9.0\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    driver.environ["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    return driver


def environment_of(daemon, **fields):
    return json.loads(daemon.run({"command": PRINT_ENVIRONMENT, **fields}))


def running_share(daemon):
    job = daemon.submit(shell("echo up; exec sleep 600", gpu_memory="8GB"))
    eventually(lambda: daemon.stdout(job))
    return job


def test_by_default_a_share_is_capped_by_a_server_of_its_own_and_other_jobs_reach_none(
    serve, driver
):
    daemon = serve(env=driver.environ)

    plain = environment_of(daemon)
    share = environment_of(daemon, gpu_memory="8GB", environment=plain)
    whole = environment_of(daemon, gpus=1, environment=share)
    own_choice = environment_of(daemon, gpu_memory="8GB", environment={PIPE: "/run/mine"})
    opted_out = environment_of(daemon, gpu_memory="8GB", environment=share | {PIPE: "/dev/null"})

    assert (opted_out[PIPE], opted_out.get(MEMORY_CAP)) == ("/dev/null", None)
    assert (share["SKERRY_GPU_MEMORY"], share[MEMORY_CAP]) == (str(8 << 30), "0=8064M")
    assert Path(share[PIPE]).parent == Path(share["SKERRY_JOB_TMPDIR"])
    assert (share["CUDA_VISIBLE_DEVICES"], share.get(THREAD_CAP)) == ("0", None)
    assert (plain[PIPE], whole[PIPE], own_choice[PIPE]) == ("/dev/null", "/dev/null", "/run/mine")
    assert not {MEMORY_CAP, "SKERRY_GPU_MEMORY"} & whole.keys()
    assert "MPS caps each process" in daemon.cli("resources").stdout


def test_a_jobs_own_server_outlives_the_daemon_and_the_tasks_but_not_the_job(serve, driver):
    driver.set([gpu(0), gpu(1, memory=160 << 30)])
    daemon = serve("--containment", "off", env=driver.environ)
    save = f"sleep 0.3; echo ping | {mps.PROGRAM}; exit"
    script = f"trap '{save}' TERM; echo $CUDA_VISIBLE_DEVICES; sleep 600 & wait"
    environment = {"PATH": driver.environ["PATH"]}
    job = daemon.submit(shell(script, gpu_memory="100GB", environment=environment, grace=600))
    eventually(lambda: daemon.stdout(job))
    daemon.restart(kill=True)
    listed = daemon.get(f"/v1/jobs/{job['id']}/processes").json()["processes"]
    servers = [one["pid"] for one in listed if one["command"] == "nvidia-cuda-mps"]

    daemon.cancel(job)

    assert daemon.wait(job)["warnings"] == []
    assert daemon.stdout(job).split() == [gpu(1).uuid, "100.0"]
    assert len(servers) == 2 and not any(Path(f"/proc/{pid}").exists() for pid in servers)


def test_where_mps_does_not_work_a_share_runs_without_it_and_says_so(serve, driver, tmp_path):
    daemon = serve(env=driver.environ)
    causes = {"broken": "control daemon did not", "serverless": "server did not", "pascal": "Volta"}
    for flaw, cause in causes.items():
        (tmp_path / flaw).touch()
        ask = f"! echo ping | {tmp_path / mps.PROGRAM}"

        job = daemon.wait(daemon.submit(shell(ask, gpu_memory="1GB")))

        assert job["result"] == "COMPLETED"
        assert "not capped" in job["warnings"][0] and cause in job["warnings"][0]
        (tmp_path / flaw).unlink()


def test_a_share_that_fails_is_told_its_size(serve, driver):
    daemon = serve(env=driver.environ)

    reason = daemon.wait(daemon.submit(shell("exit 1", gpu_memory="5GB")))["reason"]

    assert reason["message"].endswith("it may not take more GPU memory than its share of 5 GB")


def test_frameworks_are_told_their_share_unless_the_user_has_said(serve, driver):
    daemon = serve(env=driver.environ)
    fraction, megabytes = "XLA_PYTHON_CLIENT_MEM_FRACTION", "TF_PER_DEVICE_MEMORY_LIMIT_MB"

    share = environment_of(daemon, gpu_memory="9GB")
    smaller = environment_of(daemon, gpu_memory="1GB", environment=share)
    whole = environment_of(daemon, gpus=1, environment=share)
    said = {"XLA_CLIENT_MEM_FRACTION": ".5", "TF_FORCE_GPU_ALLOW_GROWTH": "false"}
    own = environment_of(daemon, gpu_memory="9GB", environment=said)

    assert share[megabytes] == "8192"
    assert float(share[fraction]) * gpu(0).memory == pytest.approx(8 << 30, rel=1e-4)
    assert share["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
    assert share["TF_FORCE_GPU_ALLOW_GROWTH"] == "true"
    assert smaller[megabytes] == "512"
    assert not [name for name in whole if name.startswith(("XLA_", "TF_"))]
    assert said.items() <= own.items() and fraction not in own


def test_a_share_is_capped_by_a_private_daemon_that_goes_when_it_is_idle(serve, driver):
    daemon = serve("--mps", env=driver.environ)
    assert mps.is_gone(daemon)
    given = {"n": "kept", "BASH_FUNC_module%%": "() { :; }", MEMORY_CAP: "0=80G", PIPE: "/run/mine"}

    share = environment_of(daemon, gpu_memory="20GB", environment=given)
    mode = daemon.run(shell(f"test -S ${PIPE}/control && stat -c %a ${PIPE}", gpu_memory="1GB"))

    assert (share[MEMORY_CAP], share[THREAD_CAP]) == ("0=20480M", "25")
    assert share["CUDA_VISIBLE_DEVICES"] == gpu(0).uuid
    assert Path(share[PIPE]).is_relative_to(daemon.runtime)
    assert mode == "700\n"
    assert (share["n"], share["BASH_FUNC_module%%"]) == ("kept", "() { :; }")
    assert daemon.resources()["enforcement"]["shares"]["enforced"] is True
    eventually(lambda: mps.is_gone(daemon))


@two_jobs_at_once
def test_tasks_divide_the_share_that_they_all_see(serve, driver):
    daemon = serve("--mps", env=driver.environ)

    caps = daemon.run(shell(f"echo ${MEMORY_CAP}", gpu_memory="4GB", tasks=2))

    assert caps.split() == ["0=4096M", "0=4096M"]
    daemon.stop()
    assert mps.is_gone(daemon)


@two_jobs_at_once
def test_the_control_daemon_outlives_restarts_while_a_share_runs(serve, driver):
    daemon = serve("--mps", env=driver.environ)
    job = running_share(daemon)
    before = mps.processes(daemon)

    daemon.restart(kill=True)
    assert MEMORY_CAP in environment_of(daemon, gpu_memory="1GB")
    eventually(lambda: mps.processes(daemon) == before)  # A question to it is a process too.
    assert daemon.job(job)["state"] == "RUN"

    daemon.options = []  # even a daemon without --mps clears up
    daemon.restart()
    eventually(lambda: mps.processes(daemon) == before)
    daemon.cancel(job)
    eventually(lambda: mps.is_gone(daemon))


@two_jobs_at_once
def test_a_stuck_control_daemon_delays_only_shares_and_is_replaced(serve, driver):
    driver.set([gpu(0), gpu(1)])
    daemon = serve("--mps", env=driver.environ)
    job = running_share(daemon)
    stuck = mps.control_pid(daemon)
    os.kill(stuck, signal.SIGSTOP)

    assert environment_of(daemon, gpus=1)[PIPE] == "/dev/null"
    assert mps.control_pid(daemon) == stuck

    while mps.control_pid(daemon) == stuck:  # an answer is trusted for a second
        assert MEMORY_CAP in environment_of(daemon, gpu_memory="1GB")
    assert stuck in mps.processes(daemon)  # its shares would fail without it
    daemon.cancel(job)
    eventually(lambda: mps.is_gone(daemon))


def test_a_share_in_a_container_has_its_caps_and_pipes_inside(serve, driver, tmp_path):
    (tmp_path / "podman").write_text(f'#!/bin/sh\ntest -S ${PIPE}/control && echo ${PIPE} "$@"\n')
    (tmp_path / "podman").chmod(0o755)
    daemon = serve("--mps", env=driver.environ)

    jobspec = {"command": ["train"], "gpu_memory": "1GB", "container": {"image": "ubuntu"}}
    pipe, *words = daemon.run(jobspec).split()

    assert f'--mount=type=bind,"source={pipe}","destination={pipe}"' in words
    assert {f"--env={name}" for name in (PIPE, MEMORY_CAP, THREAD_CAP)} <= set(words)
    assert words[-3:] == ["--", "ubuntu", "train"]


def rehearsal(serve, tmp_path, *options, **gpu_fields):
    node = {"cpus": "0-63", "memory": 100 << 30, "gpus": [{"id": 0, **gpu_fields}]}
    (tmp_path / "node.json").write_text(json.dumps(node))
    return serve("--topology", str(tmp_path / "node.json"), *options)


def test_a_share_waits_for_a_place_at_the_mps_server(serve, tmp_path):
    daemon = rehearsal(serve, tmp_path, "--mps", memory=80 << 30)
    many = daemon.submit({"command": SLEEP, "gpu_memory": "1GB", "tasks": 47})
    last = daemon.submit({"command": SLEEP, "gpu_memory": "1GB"})
    daemon.restart()

    waiting = daemon.submit(shell("true", gpu_memory="1GB"))

    reason = waiting["reason"]
    assert (reason["code"], reason["resource"]) == ("resources_busy", "mps-client")
    assert reason["held_by"] == [many["id"], last["id"]]
    assert "each share is a client of MPS, which takes 48 on one GPU" in reason["message"]
    daemon.cancel(last)
    assert daemon.wait(waiting)["result"] == "COMPLETED"


@pytest.mark.parametrize("mode", ["--mps", "--no-mps"])
def test_tasks_beyond_what_one_mps_server_takes_get_another(serve, driver, mode):
    daemon = serve(mode, env=driver.environ)
    share = {"type": "gpu-memory", "count": 50, "unit": "GB"}
    jobspec = {
        "version": 1,
        "resources": [{"type": "slot", "count": 1, "label": "task", "with": [share]}],
        "tasks": [{"command": ["printenv", PIPE], "slot": "task", "count": {"per_slot": 50}}],
        "attributes": {"system": {"duration": 0}},
    }

    assert sorted(Counter(daemon.run(jobspec).split()).values()) == [2, 48]
    eventually(lambda: mps.is_gone(daemon))


@two_jobs_at_once
def test_shares_of_a_gpu_with_unified_memory_come_out_of_the_nodes(serve, driver):
    driver.set([gpu(0, name="NVIDIA GB10", errors={"MemoryInfo": pynvml.NVML_ERROR_NOT_SUPPORTED})])
    daemon = serve(env=driver.environ)
    (node,) = daemon.resources()["nodes"]
    most = f"{node['memory'] * 2 // 3 >> 20}MB"
    assert (node["gpus"][0]["memory"], node["gpus"][0]["unified_memory"]) == (node["memory"], True)

    for asked in {"gpu_memory": most}, {"gpus": 1, "gpu_memory": most}:
        holder = daemon.submit({"command": SLEEP, **asked})
        waiting = daemon.submit(shell("true", memory=most))
        assert waiting["reason"]["held_by"] == [holder["id"]]
        assert "GPU memory counts as the node's" in waiting["reason"]["message"]
        assert "memory" not in holder["placement"][0]  # which would bound its processes
        daemon.cancel(holder)
        assert daemon.wait(waiting)["result"] == "COMPLETED"


def test_a_share_fails_rather_than_run_uncapped(serve, driver, tmp_path):
    daemon = serve("--mps", env=driver.environ)
    (tmp_path / "broken").touch()

    job = daemon.wait(daemon.submit({"command": SLEEP, "gpu_memory": "1GB"}))

    assert (job["result"], job["exit_code"]) == ("FAILED", 126)
    assert "no GPU answers" in daemon.get(f"/v1/jobs/{job['id']}/stderr").text
    (tmp_path / "broken").unlink()
    assert MEMORY_CAP in environment_of(daemon, gpu_memory="1GB")


def test_a_gpu_in_exclusive_mode_is_rid_of_mps_before_it_is_used_whole(serve, driver):
    driver.set([gpu(0, compute_mode=EXCLUSIVE_PROCESS)])
    daemon = serve("--mps", env=driver.environ)
    share = running_share(daemon)
    server = max(mps.processes(daemon))
    if os.geteuid() == 0 and len(os.sched_getaffinity(0)) > 1:
        token = daemon.http.post("/v1/tokens", json={"user": "nobody"}).json()["token"]
        as_nobody = {"Authorization": f"Bearer {token}"}
        theirs = daemon.http.post(
            "/v1/jobs", json=shell("true", gpu_memory="1GB"), headers=as_nobody
        )
        assert "for the shares of another user" in daemon.wait(theirs.json())["reason"]["message"]
    whole = daemon.submit(shell(f"! grep -qs nvidia /proc/{server}/cmdline", gpus=1))

    daemon.cancel(share)

    assert daemon.wait(whole)["result"] == "COMPLETED"


@pytest.mark.parametrize(
    ("gpus", "why"), [([], "needs an NVIDIA GPU"), ([gpu(0)], "no GPU answers")]
)
def test_the_daemon_refuses_to_start_if_mps_cannot_work(driver, tmp_path, gpus, why):
    driver.set(gpus)
    (tmp_path / "broken").touch()
    command = [*SKERRY, "serve", "--mps", "--state", tmp_path / "state", "--listen", "127.0.0.1:0"]
    environment = os.environ | driver.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}

    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)

    assert done.returncode == 1
    assert why in done.stderr
    assert "Traceback" not in done.stderr
