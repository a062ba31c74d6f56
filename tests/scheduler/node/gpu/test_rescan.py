import os
import subprocess
from pathlib import Path

import pynvml
import pytest

from tests import needs
from tests.daemon import GPU_NODE, eventually
from tests.scheduler.discovery.fake_nvml import HANG, gpu, mig_slice
from tests.scheduler.node.gpu.node import command_of, running
from tests.shapes import PRINT_GPUS, shell

pytestmark = pytest.mark.slow

SMALL, OTHER_SMALL, LARGE = (
    mig_slice("1g.10gb", 7),
    mig_slice("1g.10gb", 8),
    mig_slice("3g.40gb", 1),
)
GPUS = [gpu(0), gpu(1, slices=[LARGE, SMALL])]


def slices(node):
    return {piece["uuid"]: piece["state"] for piece in node.entry["mig"]}


def test_a_repartition_is_picked_up_and_running_jobs_keep_their_slices(node):
    job = node.hold(mig="1g.10gb")
    waiting = node.submit(shell(PRINT_GPUS, mig="1g.10gb"))
    assert waiting["state"] == "SCHED"

    node.change(1, slices=[SMALL, None, OTHER_SMALL])

    node.wait(waiting)
    assert node.stdout(waiting) == f"{OTHER_SMALL.uuid}\n"
    assert slices(node) == {SMALL.uuid: "allocated", OTHER_SMALL.uuid: "free"}
    assert node.live(job)["processes"][0]["pid"] == job["pid"]
    assert "on offer are mig-1g.10gb" in node.refusal(shell("true", mig="3g.40gb"))
    node.end(job)
    assert set(slices(node).values()) == {"free"}


def test_mig_mode_switched_on_a_drained_node_is_seen_before_any_job_starts(node):
    node.order("drain")
    waiting = node.submit(shell(PRINT_GPUS, gpus=1))
    node.change(0, slices=[])

    entry = node.order("undrain")

    assert [each["id"] for each in entry["gpus"]] == [1]
    assert node.job(waiting)["state"] == "SCHED"
    assert "in MIG mode with no slices" in node.job(waiting)["reason"]["message"]
    node.change(0, slices=None)
    assert node.wait(waiting)["result"] == "COMPLETED"


def test_a_gpu_that_is_prohibited_later_is_excluded(node):
    node.change(0, compute_mode=2)
    eventually(lambda: node.resources()["totals"]["gpus"] == {"total": 0, "free": 0, "excluded": 1})


def test_gpus_that_a_rescan_misses_come_back_with_the_driver_and_stay_booked(node):
    job = node.hold(gpus=1)
    node.set(GPUS, start_status=pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    entry = node.order("rescan")

    assert entry["gpus"] == []
    assert "no NVIDIA GPU can be used" in entry["warnings"][0]
    node.set(GPUS)
    node.await_states("allocated", "mig")
    node.end(job)
    assert node.states() == ["free", "mig"]


def test_rescan_finds_cpus_that_came_back_and_a_driver_that_was_loaded_late(tmp_path):
    cpus = os.sched_getaffinity(0)
    unloaded = pynvml.NVML_ERROR_DRIVER_NOT_LOADED
    with running(tmp_path, [], start_status=unloaded) as node:
        os.sched_setaffinity(node.process.pid, {max(cpus)})  # as if the others had gone offline
        node.order("rescan")
        if not node.entry["cores"]["excluded"]:
            pytest.skip("needs two cores")
        job = node.hold()
        waiting = node.submit(shell("grep Cpus_allowed_list /proc/self/status"))
        os.sched_setaffinity(node.process.pid, cpus)
        node.set([gpu(0)])

        shown = node.cli("rescan")

        assert gpu(0).uuid in shown.stdout
        node.wait(waiting)
        assert node.stdout(waiting).split()[1] != job["placement"][0]["cpus"]
        assert node.live(job)["processes"][0]["cpus"] == str(max(cpus))
        node.driver.xid(0, 79)
        node.await_states("drained")

        node.end(job)
        stop_during_a_hung_rescan(node)


def test_a_rescan_stays_within_the_mask_that_the_daemon_was_started_with(tmp_path):
    cpus = os.sched_getaffinity(0)
    with running(tmp_path, [], prefix=[needs.program("taskset"), "-c", str(max(cpus))]) as node:
        before = node.entry
        if not before["cores"]["excluded"]:
            pytest.skip("needs two cores")
        os.sched_setaffinity(node.process.pid, cpus)  # as turning on cpusets does on older kernels

        after = node.order("rescan")

        assert (after["cpus"], after["excluded"]) == (str(max(cpus)), before["excluded"])


def stop_during_a_hung_rescan(node):
    def probes():
        found = Path(f"/proc/{node.process.pid}/task").glob("*/children")
        pids = [pid for children in found for pid in children.read_text().split()]
        return [pid for pid in pids if "nvml_probe" in command_of(pid)]

    node.set(node.gpus, start_status=HANG)
    with subprocess.Popen([*node.command, "rescan"], env=node.env, stderr=subprocess.DEVNULL):
        (probe,) = eventually(probes)
        node.process.terminate()
        assert node.process.wait(15) == 0
    assert "Traceback" not in node.log
    eventually(lambda: not command_of(probe))
    node.http.close()
    node.http = None  # nothing is left to end, so it need not be started again


def test_a_rehearsal_and_an_unknown_node_cannot_be_rescanned(serve):
    daemon = serve("--topology", GPU_NODE)
    assert daemon.http.post("/v1/nodes/node1/rescan").status_code == 404
    refused = daemon.http.post("/v1/nodes/node0/rescan")
    assert refused.status_code == 409
    assert "a rehearsal has no hardware" in refused.json()["detail"]
