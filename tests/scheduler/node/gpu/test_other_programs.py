import os
import signal
import subprocess
import time
from dataclasses import replace

import pynvml
import pytest

from skerry.scheduler.node.gpu import accounting
from skerry.scheduler.node.gpu.accounting import LINGER, GpuProcessOwners
from skerry.scheduler.node.gpu.snapshot import DeviceState, GpuProcess
from tests.daemon import eventually
from tests.scheduler.discovery.fake_nvml import MIB, FakeProcess, gpu, mig_slice
from tests.scheduler.node.gpu.node import ELSEWHERE, needs_the_drivers_pids, running
from tests.shapes import PRINT_GPUS, SLEEP, shell

pytestmark = pytest.mark.slow

GPUS = [gpu(0), gpu(1)]


@pytest.fixture
def outsider():
    with subprocess.Popen(SLEEP, start_new_session=True) as process:
        yield process.pid
        process.kill()


def test_a_gpu_that_is_busy_at_start_up_waits_until_the_program_ends(node):
    held = node.hold(cores=node.entry["cores"]["total"])
    waiting = node.submit(shell(PRINT_GPUS, gpus=2))
    node.stop()
    os.kill(held["pid"], signal.SIGKILL)
    node.change(0, processes=[FakeProcess(ELSEWHERE)])
    node.start()

    why = f"used without a grant by process {ELSEWHERE}"
    node.wait(held)
    assert node.await_states("busy", "free") == [why, None]
    assert why in node.log
    assert why in node.job(waiting)["reason"]["message"]
    assert node.resources()["totals"]["gpus"]["free"] == 1
    assert node.run(shell(PRINT_GPUS, gpus=1)) == "1\n"

    node.change(0, processes=[])
    assert node.wait(waiting)["result"] == "COMPLETED"


def test_display_programs_do_not_count(node, tmp_path):
    needs_the_drivers_pids()
    (tmp_path / "Xorg").symlink_to("/bin/cat")
    with subprocess.Popen([tmp_path / "Xorg"], stdin=subprocess.PIPE) as xorg:
        desktop = [FakeProcess(ELSEWHERE, 4000 * MIB, "G"), FakeProcess(ELSEWHERE + 1, kind="C+G")]
        node.change(0, processes=[*desktop, FakeProcess(xorg.pid)])
        node.change(1, processes=[FakeProcess(ELSEWHERE + 2, 4000 * MIB, "C+G")])
        node.await_states("free", "busy")


def test_an_idle_mps_server_counts_only_where_it_shuts_jobs_out(node, tmp_path):
    needs_the_drivers_pids()
    program = tmp_path / "nvidia-cuda-mps-server"
    program.symlink_to("/bin/cat")
    with subprocess.Popen([program], stdin=subprocess.PIPE) as process:
        server = FakeProcess(process.pid, 30 * MIB)
        node.change(0, processes=[server])
        node.change(1, processes=[server, FakeProcess(ELSEWHERE)])
        reasons = node.await_states("free", "busy")
        assert reasons[1] == f"used without a grant by process {ELSEWHERE}"
        assert node.run(shell(PRINT_GPUS, gpus=1)) == "0\n"

        node.change(0, compute_mode=pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS)
        assert "(nvidia-cuda-mps)" in node.await_states("busy", "busy")[0]


def test_processes_are_read_rightly_from_the_drivers_whose_newer_call_is_broken(tmp_path):
    with running(tmp_path, [gpu(0)]) as node:
        processes = [FakeProcess(ELSEWHERE + n) for n in range(3)]
        node.set([gpu(0, processes=processes)], version="535.54.03")
        node.order("rescan")

        why = f"used without a grant by process {ELSEWHERE} and 2 more"
        assert node.await_states("busy") == [why]


def test_a_program_that_joins_our_job_is_noticed_and_not_booked_to_it(node, outsider):
    needs_the_drivers_pids()
    job = node.hold(gpus=1)
    node.change(0, processes=[FakeProcess(job["pid"], 100 * MIB), FakeProcess(outsider)])

    reasons = node.await_states("busy", "free")

    assert reasons[0] == f"used without a grant by process {outsider} (sleep)"
    assert node.end(job)["usage"]["peak_gpu_memory"] == 100 * MIB


def test_a_pid_from_another_namespace_is_ours_until_it_outlives_the_job(node):
    job = node.hold(gpus=1)
    node.change(0, processes=[FakeProcess(ELSEWHERE, 700 * MIB)])
    for _ in range(3):
        own, unmatched = node.live(job)["processes"]

    assert node.states() == ["allocated", "free"]
    assert (own["pid"], own["gpus"]) == (job["pid"], None)
    assert unmatched["pid"] is None
    assert unmatched["gpus"] == [{"id": 0, "uuid": GPUS[0].uuid, "memory": 700 * MIB}]
    assert node.end(job)["usage"]["peak_gpu_memory"] == 700 * MIB
    node.await_states("busy", "free")


def test_short_jobs_never_make_a_gpu_look_foreign(node):
    bystander = node.hold()
    for _ in range(10):
        job = node.wait(node.submit(shell("echo $$", gpus=2)))
        # The driver lists a process only once it has ended.
        node.change(0, processes=[FakeProcess(int(node.stdout(job)))])
        node.live(bystander)
        assert node.states() == ["free", "free"] or time.time() > job["t_inactive"] + LINGER
        node.change(0, processes=[])


def test_busy_gpus_can_be_used_and_other_peoples_slices_do_not_count(tmp_path):
    ours, theirs = mig_slice("1g.10gb", 7), mig_slice("1g.10gb", 8)
    intruder = [FakeProcess(ELSEWHERE)]
    denied = {"ComputeRunningProcesses": pynvml.NVML_ERROR_NO_PERMISSION}
    closed = mig_slice("1g.10gb", 9, errors=denied)
    gpus = [gpu(0, slices=[ours, replace(theirs, processes=intruder), closed])]
    with running(tmp_path, gpus, env={"CUDA_VISIBLE_DEVICES": ours.uuid}) as node:
        assert [(piece["uuid"], piece["state"]) for piece in node.entry["mig"]] == [
            (ours.uuid, "free")
        ]
        node.change(0, slices=[replace(ours, processes=intruder), theirs, closed])
        eventually(lambda: node.entry["mig"][0]["state"] == "busy")
        waiting = node.submit(shell(PRINT_GPUS, mig="any"))
        assert "used without a grant" in waiting["reason"]["message"]

        node.restart(*node.options, "--use-busy-gpus")

        assert node.wait(waiting)["result"] == "COMPLETED"
        assert "GPU 0: used without a grant" in node.get("/v1/resources", format="text").text


def on_gpu(*processes):
    listed = tuple(GpuProcess(pid, memory * MIB, True, False) for pid, memory in processes)
    return {"gpu": DeviceState("gpu", listed, 0)}


def test_an_unbroken_run_of_jobs_does_not_hide_an_intruder():
    owners = GpuProcessOwners(lambda _: ())
    verdicts = []
    for second in range(6):
        owners.add_job(second, ["gpu"])
        owners.update(on_gpu((ELSEWHERE, 500), (ELSEWHERE + 1 + second, 500)), second)
        verdicts.append(owners.why_busy(["gpu"], second))
        owners.remove_job(second, ["gpu"], second + 0.5)
    assert verdicts == [None] * 3 + [f"used without a grant by process {ELSEWHERE}"] * 3


def test_in_a_container_a_pid_off_its_grant_is_a_jobs_only_if_it_has_the_driver_open(
    monkeypatch, tmp_path
):
    monkeypatch.setattr(accounting, "_INITIAL_PID_NAMESPACE", "another")
    owners, pid = GpuProcessOwners(lambda _: ()), os.getpid()
    owners.update(on_gpu((pid, 500)), 0)

    owners.identify({7: [pid]})
    assert owners.processes["gpu"][pid].job is None
    with (tmp_path / "nvidiactl").open("w"):
        owners.identify({7: [pid]})
    assert owners.processes["gpu"][pid].job == 7
    assert owners.why_busy(["gpu"], 0) == f"used without a grant by process {pid}"


def test_our_mps_server_does_not_count_but_anothers_does(outsider):
    needs_the_drivers_pids()
    sessions = [os.getsid(outsider)]
    owners = GpuProcessOwners(lambda _: sessions)

    def busy(now, *processes):
        owners.update(on_gpu(*processes), now)
        return bool(owners.why_busy(["gpu"], now))

    assert not busy(0, (outsider, 30))
    assert busy(0, (os.getpid(), 30))
    assert busy(0, (ELSEWHERE + 1, 500))
    assert not busy(0, (ELSEWHERE, 30))
    sessions.clear()
    assert not busy(LINGER, (ELSEWHERE, 30))
    assert busy(2 * LINGER, (ELSEWHERE, 30))
