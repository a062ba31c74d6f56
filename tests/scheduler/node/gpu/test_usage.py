import json
import os
import re

import pytest

from skerry.jobspec import idset
from skerry.scheduler.model.events import PartKey
from skerry.scheduler.model.parts import HeldGpus
from skerry.scheduler.node.gpu.accounting import GpuProcessOwners, UsageMeter
from skerry.scheduler.node.gpu.snapshot import DeviceState, GpuProcess
from tests.daemon import eventually
from tests.scheduler.discovery.fake_nvml import MIB, FakeProcess, gpu, mig_slice
from tests.scheduler.node.gpu.node import ELSEWHERE, needs_the_drivers_pids
from tests.shapes import shell

pytestmark = pytest.mark.slow

GPUS = [gpu(0), gpu(1), gpu(2, slices=[mig_slice("1g.10gb", 7)])]


def test_a_job_records_its_gpus_mean_utilisation_and_peak_memory_across_a_restart(node):
    node.change(0, utilisation=90)
    node.change(1, utilisation=30)
    job = node.hold(gpus=2)
    for size in 3000, 1000:
        node.change(0, processes=[FakeProcess(job["pid"], size * MIB)])
        node.change(1, processes=[FakeProcess(job["pid"], 500 * MIB)])
        so_far = node.live(job)["usage"]
    node.restart()
    usage = node.end(job)["usage"]

    assert (so_far["gpu_utilisation"], so_far["peak_gpu_memory"]) == (60, 3500 * MIB)
    assert so_far["peak_memory"] > 0
    assert (usage["gpu_utilisation"], usage["peak_gpu_memory"]) == (60, 3500 * MIB)
    assert usage["cpu_seconds"] is not None
    shown = node.cli("show", job["id"]).stdout
    assert re.search(r"GPU utilisation +60%\npeak GPU memory +3.4 GB\n", shown)


def test_shares_of_one_gpu_are_measured_apart(node):
    first, second = node.hold(gpu_memory="10GB"), node.hold(gpu_memory="20GB")
    own = [
        FakeProcess(first["pid"], 100 * MIB, "C", 0),
        FakeProcess(second["pid"], 200 * MIB, "C", 80),
    ]
    node.change(0, processes=own, utilisation=80)
    node.live(first)

    assert re.search(r"shared, 49.6 GB free", node.get("/v1/resources", format="text").text)
    idle, working = node.end(first)["usage"], node.end(second)["usage"]
    assert (idle["peak_gpu_memory"], working["peak_gpu_memory"]) == (100 * MIB, 200 * MIB)
    assert idle["gpu_utilisation"] == 0 < working["gpu_utilisation"] <= 80


def test_a_slice_has_memory_but_no_utilisation_and_a_cpu_job_has_neither(node):
    job, plain = node.hold(mig="any"), node.hold()
    piece = mig_slice("1g.10gb", 7, processes=[FakeProcess(job["pid"])])
    node.change(2, slices=[piece])

    (process,) = node.live(job)["processes"]

    assert process["gpus"] == [{"id": 2, "uuid": piece.uuid, "memory": 500 * MIB}]
    assert node.live(plain)["processes"][0]["gpus"] == []
    usages = [node.end(each)["usage"] for each in (job, plain)]
    assert [(u["gpu_utilisation"], u["peak_gpu_memory"]) for u in usages] == [
        (None, 500 * MIB),
        (None, None),
    ]


def test_show_says_where_a_process_really_is(node):
    needs_the_drivers_pids()
    job = node.hold(gpus=1)
    (place,) = job["placement"]
    node.change(0, processes=[FakeProcess(job["pid"])])
    where = f"sleep (pid {job['pid']}): CPUs {place['cpus']}, 500 MB on GPU 0 ({GPUS[0].uuid})\n"
    assert where in node.cli("show", job["id"]).stdout

    everywhere = os.sched_getaffinity(0)
    os.sched_setaffinity(job["pid"], everywhere)
    node.set([GPUS[0], gpu(1, processes=[FakeProcess(job["pid"])]), GPUS[2]])
    shown = node.cli("show", job["id"]).stdout
    live = json.loads(node.cli("show", job["id"], "--processes").stdout)

    beyond = idset.encode(everywhere - set(idset.decode(place["cpus"])))
    assert f"CPUs {idset.encode(everywhere)} ({beyond} not assigned)" in shown
    assert f"on GPU 1 ({GPUS[1].uuid}, not assigned)" in shown
    assert live["placement"] == [place]
    assert live["processes"][0]["gpus"][0]["id"] == 1
    eventually(lambda: node.states() == ["allocated", "busy", "mig"])


def test_only_a_running_job_has_processes_and_only_its_owner_sees_them(node):
    job = node.wait(node.submit(shell("true")))
    token = node.http.post("/v1/tokens", json={"user": "nobody"}).json()["token"]
    stranger = {"Authorization": f"Bearer {token}"}

    nothing_live = {"placement": job["placement"], "processes": [], "usage": job["usage"]}
    assert node.live(job) == nothing_live | {"rehearsal": False}
    assert node.http.get("/v1/jobs/f9999/processes").status_code == 404
    assert node.http.get(f"/v1/jobs/{job['id']}/processes", headers=stranger).status_code == 403
    assert (
        node.http.post(f"/v1/nodes/{node.entry['name']}/rescan", headers=stranger).status_code
        == 403
    )


@pytest.mark.parametrize(
    ("looks", "expected"),
    [
        ([], (None, None)),
        ([(1, 0, ())], (0, 0)),
        ([(3, 100, (4,)), (3.1, 0, (2,)), (4, 0, ())], (75, 4)),
        ([(1, 100, ())], (100, None)),  # the driver hides its processes
        ([(1, 50, None)], (50, None)),
        ([(1, 50, (None,))], (50, None)),
    ],
)
def test_looks_count_by_their_time_and_the_unknown_is_not_zero(looks, expected):
    owners, meter = (
        GpuProcessOwners(lambda _: ()),
        UsageMeter(PartKey(1, 1, 0), HeldGpus(["gpu"], {}), now=0),
    )
    owners.add_job(1, ["gpu"])
    for at, utilisation, sizes in looks:
        processes = sizes and tuple(GpuProcess(ELSEWHERE, size, True, False) for size in sizes)
        snapshot = {"gpu": DeviceState("gpu", processes, utilisation)}
        owners.update(snapshot, at)
        meter.add(snapshot, owners, at)
    assert meter.reading() == expected
