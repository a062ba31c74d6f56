"""Choosing GPUs and MIG slices through a real daemon, which discovers a stand-in driver."""

import json
import os
import re
from pathlib import Path

import pynvml
import pytest

from tests.daemon import EXAMPLES, GPU_NODE
from tests.scheduler.discovery.fake_nvml import MIB, SWITCH, gpu, mig_slice, recorded
from tests.scheduler.node.gpu.node import running
from tests.shapes import PRINT_GPUS, on_one_node, shell

pytestmark = pytest.mark.slow

DENIED = {"MemoryInfo": pynvml.NVML_ERROR_NO_PERMISSION}
SLICES = [
    mig_slice("3g.40gb", 1, memory=40448 * MIB),
    None,
    mig_slice("2g.20gb", 5, memory=20096 * MIB),
    mig_slice("1g.10gb", 13),
]
WHOLE_SLICED_AND_EMPTY = [
    gpu(0),
    gpu(1, slices=SLICES, errors=DENIED),
    gpu(2, slices=[], errors=DENIED),
]


@pytest.fixture(scope="module")
def shared_node(tmp_path_factory):
    with running(tmp_path_factory.mktemp("node"), []) as node:
        yield node


@pytest.fixture
def node_with(shared_node):
    def node_with(gpus, **driver):
        shared_node.set(gpus, **driver)
        shared_node.order("rescan")
        return shared_node

    yield node_with
    for job in shared_node.jobs(state="active"):
        shared_node.end(job)


def asking_for(*resources, **system):
    jobspec = on_one_node(1, command=["sh", "-c", PRINT_GPUS], **system)
    slot = jobspec["resources"][0]["with"][0]
    slot["with"] += [{"type": kind, "count": count} for kind, count in resources]
    return jobspec


@pytest.mark.parametrize(
    ("inherited", "owned"),
    [("3,1", [1, 3]), ("", []), (gpu(2).uuid, [2])],
    ids=["indices", "empty", "uuid"],
)
def test_a_daemon_owns_only_the_gpus_it_inherits_under_their_own_numbers(
    tmp_path, inherited, owned
):
    with running(tmp_path, map(gpu, range(4)), env={"CUDA_VISIBLE_DEVICES": inherited}) as node:
        assert [each["uuid"] for each in node.entry["gpus"]] == [gpu(n).uuid for n in owned]
        assert (
            node.run(shell(PRINT_GPUS, gpus=len(owned))) == f"{','.join(map(str, owned)) or -1}\n"
        )
        assert "hidden by CUDA_VISIBLE_DEVICES" in node.refusal(shell("true", gpus=len(owned) + 1))


def test_whole_gpus_and_slices_on_one_node_are_passed_by_uuid(node_with):
    node = node_with(WHOLE_SLICED_AND_EMPTY)
    large, _, middle, small = SLICES

    totals = node.resources()["totals"]
    assert (totals["gpus"]["total"], totals["gpus"]["excluded"], totals["mig"]["total"]) == (
        1,
        1,
        3,
    )
    assert node.run(shell(PRINT_GPUS, gpus=1)) == f"{gpu(0).uuid}\n"
    assert node.run(shell(PRINT_GPUS, mig="3g.40gb")) == f"{large.uuid}\n"
    held = node.hold(mig="any")
    assert held["placement"][0]["mig"] == [{"uuid": small.uuid, "profile": "1g.10gb", "gpu": 1}]
    assert held["placement"][0]["gpus"] == []
    assert node.run(shell(PRINT_GPUS, mig="any")) == f"{middle.uuid}\n"

    refusal = node.refusal(shell("true", gpus=2))
    assert "on offer are mig-3g.40gb, mig-2g.20gb and mig-1g.10gb" in refusal
    assert "--mig-as-gpu" in refusal
    assert "in MIG mode with no slices" in refusal
    assert "on offer are" in node.refusal(shell("true", mig="7g.80gb"))
    vertices = node.get("/v1/resources", format="jgf").json()["graph"]["nodes"]
    paths = [
        v["metadata"]["paths"]["containment"] for v in vertices if v["metadata"]["type"] == "mig"
    ]
    assert len(paths) == 3
    assert all("/gpu1/" in path for path in paths)


def test_mig_as_gpu_runs_an_unchanged_flux_jobspec_on_a_slice(tmp_path):
    with running(tmp_path, WHOLE_SLICED_AND_EMPTY, "--mig-as-gpu") as node:
        assert node.hold(gpus=1)["placement"][0]["gpus"][0]["uuid"] == gpu(0).uuid
        assert node.run(asking_for(("gpu", 1))) == f"{SLICES[3].uuid}\n"
        assert "needs 2 GPUs" in node.refusal(asking_for(("gpu", 2)))


def test_a_task_gets_only_as_many_slices_as_its_driver_would_show_it(node_with):
    apart = [mig_slice("1g.10gb", 7), mig_slice("1g.10gb", 8)]
    together = [mig_slice("1c.3g.40gb", 1, instance, widths=(3, 1)) for instance in (0, 1)]
    two = asking_for(("mig", 2))

    assert node_with([gpu(0, slices=apart)]).run(two) == f"{apart[0].uuid},{apart[1].uuid}\n"
    assert node_with([gpu(0, slices=apart)], version="535.104.05").refusal(two)
    node = node_with([gpu(0, slices=together)])
    assert node.refusal(two)
    node.hold(mig="1c.3g.40gb")
    assert node.run(shell(PRINT_GPUS, mig="1c.3g.40gb")) == f"{together[1].uuid}\n"


def test_an_old_driver_gets_slices_under_their_old_names(node_with):
    (card,) = recorded("a100_40gb_mig_mixed_old_uuids.L.txt")
    node = node_with([card], version="450.80.02")
    assert re.fullmatch(rf"MIG-{card.uuid}/\d+/0\n", node.run(shell(PRINT_GPUS, mig="2g.10gb")))


def test_model_and_memory_choose_the_card_however_the_driver_numbers_it(node_with):
    cpus = sorted(os.sched_getaffinity(0))
    a100 = gpu(2, name="NVIDIA A100-SXM4-40GB", memory=40960 * MIB, minor=1, cpus=cpus[-1:])
    a10 = gpu(0, name="NVIDIA A10", memory=23028 * MIB, minor=2, cpus=cpus[:1])
    h100 = gpu(1, minor=0, cpus=cpus[:1])
    node = node_with([a100, a10, h100])
    report = ["sh", "-c", "echo $CUDA_DEVICE_ORDER $CUDA_VISIBLE_DEVICES $SKERRY_GPU_UUIDS"]

    job = node.wait(node.submit(on_one_node(1, 1, report, gpu={"model": "A100"})))
    by_uuid = {"gpu": {"model": "A100"}, "shell": {"options": {"gpu-ids": "uuid"}}}

    assert node.stdout(job) == f"PCI_BUS_ID 2 {a100.uuid}\n"
    assert str(cpus[-1]) in re.split("[-,]", job["placement"][0]["cpus"])
    assert node.run(asking_for(("gpu", 1), **by_uuid)) == f"{a100.uuid}\n"
    assert node.run(asking_for(("gpu", 1), gpu={"model": "A10"})) == "0\n"
    assert node.run(asking_for(("gpu", 1), gpu={"min_memory": "80GB"})) == "1\n"
    assert node.run(asking_for(("gpu", 2), gpu={"min_memory": "40GB"})) == "1,2\n"
    assert "the GPUs here are NVIDIA A10 " in node.refusal(
        asking_for(("gpu", 1), gpu={"model": "V100"})
    )


def test_a_prohibited_gpu_is_never_given_and_an_exclusive_one_is_not_shared(node_with):
    node = node_with([gpu(0, compute_mode=2), gpu(1, compute_mode=3)])

    assert node.run(shell(PRINT_GPUS, gpus=1)) == "1\n"
    assert "prohibited compute mode" in node.refusal(shell("true", gpus=2))
    assert "has none" in node.refusal(shell("true", gpu_memory="1GB"))
    assert "free, exclusive-process" in node.get("/v1/resources", format="text").text


def test_missing_device_files_are_a_warning_and_jobs_still_run(tmp_path):
    if Path("/dev/nvidia200").exists():
        pytest.skip("needs a machine without /dev/nvidia200")
    modprobe = tmp_path / "nvidia-modprobe"
    modprobe.write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/asked\n')
    modprobe.chmod(0o755)
    with running(tmp_path, [gpu(0, minor=200)], env={"PATH": f"{tmp_path}:{os.defpath}"}) as node:
        assert "-c 200\n" in (tmp_path / "asked").read_text()
        assert re.search("warning: missing device files: .*/dev/nvidia200", node.log)
        assert node.run(shell(PRINT_GPUS, gpus=1)) == "0\n"


def matrix(text):
    rows = re.findall(r"^ +GPU \d+ +((?:(?:\d+|\.|PCIe) *)+)$", text, re.MULTILINE)
    return [row.split() for row in rows]


def test_the_peer_matrix_has_every_pair_in_both_directions(node_with):
    first = gpu(0, links=[gpu(1).bus_id] * 2 + [gpu(2).bus_id])
    node = node_with([first, gpu(1), gpu(2, links=[SWITCH] * 4), gpu(3, links=[SWITCH] * 6)])

    assert matrix(node.cli("resources").stdout) == [
        [".", "50", "25", "PCIe"],
        ["50", ".", "PCIe", "PCIe"],
        ["25", "PCIe", ".", "100"],
        ["PCIe", "PCIe", "100", "."],
    ]


def test_the_listing_says_what_is_enforced(node_with):
    text = node_with([gpu(0)]).get("/v1/resources", format="text").text

    assert re.search(r"\n  GPUs +not enforced +containment is off\n", text)
    assert re.search(r"\n  GPU shares +enforced +a job that takes more than its share", text)
    assert "peer links" not in text


def test_discover_reads_the_config_file_under_its_own_options(shared_node, tmp_path):
    def listing(*options):
        return json.loads(shared_node.cli("discover", "--json", *options).stdout)

    config = tmp_path / "skerry.toml"
    config.write_text(f'listen = "127.0.0.1:0"\ntopology = "{GPU_NODE}"\nnodes = 3\n')

    assert listing("--config", config)["totals"]["gpus"]["total"] == 12
    assert listing("--config", config, "--nodes", 2)["totals"]["gpus"]["total"] == 8
    assert listing("--config", EXAMPLES / "clusters" / "mixed.toml")["totals"]["nodes"] == 8
