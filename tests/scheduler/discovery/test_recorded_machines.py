import codecs
import json
import os
import re
import subprocess
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skerry.jobspec.errors import SkerryError
from skerry.jobspec.idset import encode
from skerry.scheduler.discovery.machine import read_topology
from skerry.scheduler.discovery.recording import describe, explain, inventory_from
from skerry.scheduler.model.inventory import Exclusion
from tests import needs
from tests.scheduler.discovery.fake_machine import GIB, hwloc_xml, plain

EXAMPLE = needs.ROOT / "examples/topologies/gpu-node.xml"
NVIDIA, AMD = "0302 [10de:2330]", "1200 [1002:74a0]"


def recorded(prefix):
    (path,) = needs.shared("topologies").glob(f"{prefix}*.xml")
    return read_topology(path.read_bytes())


def clauses(inventory):
    return [explain(exclusion, inventory) for exclusion in inventory.excluded]


def link_matrix(inventory):
    return {(gpu.id, peer): speed for gpu in inventory.gpus for peer, speed in gpu.links}


@pytest.mark.parametrize("path", needs.each_shared("topologies/*.xml"))
def test_a_real_machine_is_read_as_hwloc_reads_it(path):
    expected = json.loads((path.parent / "expected.json").read_text())[path.name]
    inventory = read_topology(path.read_bytes())
    cores, excluded = inventory.cores, inventory.excluded

    assert len(cores) == (expected["cores"] or expected["pus"])
    assert describe(inventory)["cpus"] == expected["usable_pus"]
    assert len({core.socket for core in cores}) == (expected["packages"] or 1)
    for name, cpus in expected["core_pus"].items():
        assert list(cores[{"first": 0, "second": 1, "last": -1}[name]].cpus) == cpus
    assert sum(e.count for e in excluded if e.resource == "core") == expected["cores_disallowed"]
    assert sum(e.count for e in excluded if "offline" in e.why) == expected["pus_absent"]
    assert [device for e in excluded for device in e.devices] == expected["pci_only_gpus"]
    assert [gpu.id for gpu in inventory.gpus] == list(range(expected["gpus"]))
    for gpu, known in zip(inventory.gpus, expected["gpus_list"], strict=True):
        near = encode(cpu for core in gpu.near_cores for cpu in cores[core].cpus)
        assert (gpu.pci_bus_id, gpu.vendor) == (known["pci_bus_id"], known["vendor"])
        assert near == known["near_pus"]
        assert f"rsmi{gpu.index}" in known["os_devices"] or "rsmi" not in str(known["os_devices"])
    assert inventory_from(json.loads(json.dumps(describe(inventory)))) == inventory


def test_cores_outside_the_cpuset_are_counted():
    sierra = recorded("sierra*DERIVED")
    (exclusion,) = sierra.excluded
    assert (exclusion.resource, exclusion.count, exclusion.why) == ("core", 4, "outside the cpuset")
    assert clauses(sierra) == ["4 of its 44 cores are excluded by the cpuset (CPUs 0-7,88-95)"]


def test_cpus_that_a_file_lacks_are_not_counted_as_cores():
    lassen = recorded("lassen*.v1")
    assert [exclusion.resource for exclusion in lassen.excluded] == ["cpu"]
    assert clauses(lassen) == ["CPUs 0-7,88-95 are excluded (outside the cpuset, or offline)"]


def test_gpus_that_no_driver_reports_come_with_what_to_check():
    (clause,) = clauses(recorded("butte"))
    assert clause.startswith("4 GPUs are on the PCI bus but were not discovered (0004:04:00.0, ")
    assert "nvidia-smi" in clause


def test_gpu_memory_is_not_the_jobs_memory():
    assert recorded("sierra*gpu_numa").numa_memory == (137132310528, 137166979072)
    assert recorded("chimera").numa_memory == (67522445312, 67591958528, 0, 0)


def test_scrubbed_uuids_are_not_passed_off_as_identities():
    assert {gpu.uuid for gpu in recorded("xe8640").gpus + recorded("tuolumne*cpx").gpus} == {None}
    assert len({gpu.uuid for gpu in recorded("dgx2").gpus} - {None}) == 16
    assert recorded("tioga").gpus[4].uuid == "GPU-e850aef0615db971"


def test_a_gpus_model_and_memory_are_read_in_each_version():
    read = [recorded(name).gpus[0] for name in ("sierra*gpu_numa", "xe8640", "power8")]
    assert [(gpu.model, gpu.memory // 1024) for gpu in read] == [
        ("Tesla V100-SXM2-16GB", 16515072),
        ("NVIDIA H100 80GB HBM3", 83026944),
        ("Tesla P100-SXM2-16GB", 16671616),
    ]
    assert {gpu.model for gpu in recorded("tuolumne*cpx").gpus} == {
        "Aqua Vanjaram [Instinct MI300A]"
    }


@pytest.mark.parametrize(
    ("name", "pairs", "bandwidth"),
    [
        ("dgx2", permutations(range(16), 2), 150_000),
        ("xe8640", permutations(range(4), 2), 150_000),
        ("tioga", permutations(range(8), 2), 100_000),
        ("power8", [(0, 1), (1, 0), (2, 3), (3, 2)], 40_000),
        ("corona_8", [], 0),
    ],
)
def test_links_are_right_for_every_pair_in_both_directions(name, pairs, bandwidth):
    assert link_matrix(recorded(name)) == dict.fromkeys(pairs, bandwidth)


def test_a_gpu_seen_by_three_backends_counts_once():
    cards = [(f"0000:0{n}:00.0", NVIDIA, [f"cuda{n}", f"nvml{n}", f"opencl0d{n}"]) for n in (1, 0)]
    gpus = read_topology(hwloc_xml(plain(2), cards)).gpus
    assert [(gpu.index, gpu.pci_bus_id) for gpu in gpus] == [
        (0, "0000:00:00.0"),
        (1, "0000:01:00.0"),
    ]


def test_partitions_of_one_card_count_each():
    names = ["rsmi0", "rsmi1", "rsmi2", "opencl0d0", "opencl0d1", "opencl0d2"]
    gpus = read_topology(hwloc_xml(plain(2), [("0000:02:00.0", AMD, names)])).gpus
    assert [(gpu.vendor, gpu.index) for gpu in gpus] == [("amd", 0), ("amd", 1), ("amd", 2)]


def test_console_graphics_go_unmentioned_and_other_vendors_gpus_do_not():
    cards = [
        ("0000:01:00.0", "0300 [1002:515e]", ["card0"]),
        ("0000:02:00.0", "0300 [1a03:2000]", ["card1", "renderD128"]),
        ("0000:03:00.0", "0680 [10de:1ac2]", []),
        ("0000:04:00.0", "0380 [8086:0bd5]", ["ze0", "opencl0d0"]),
    ]
    inventory = read_topology(hwloc_xml(plain(2), cards))
    assert inventory.gpus == ()
    assert inventory.excluded == (
        Exclusion("gpu", 1, "not made by NVIDIA or AMD", (), ("0000:04:00.0",)),
    )


def test_a_recording_ignores_this_process(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    inventory = read_topology(EXAMPLE.read_bytes())
    assert (len(inventory.cores), len(inventory.gpus)) == (40, 4)


def test_the_example_is_a_gpu_node_with_excluded_cores():
    inventory = read_topology(EXAMPLE.read_bytes())
    assert clauses(inventory) == ["4 of its 44 cores are excluded by the cpuset (CPUs 0-1,22-23)"]
    assert set(link_matrix(inventory)) == {(0, 1), (1, 0), (2, 3), (3, 2)}
    assert [gpu.near_cores[0] for gpu in inventory.gpus] == [0, 0, 20, 20]
    assert inventory.numa_memory == (128 * GIB, 128 * GIB)


def test_lstopo_reads_the_example_as_we_do():
    command = [needs.program("lstopo-no-graphics"), "-i", EXAMPLE, "--disallowed", "--of", "xml"]
    done = subprocess.run(command, capture_output=True, check=True, env={"PATH": os.defpath})
    assert done.stderr == b""
    assert read_topology(done.stdout) == read_topology(EXAMPLE.read_bytes())


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"\n  {text}".encode(),
        lambda text: text.replace("UTF-8", "UTF-16").encode("utf-16"),
    ],
)
def test_a_file_saved_by_an_editor_reads_the_same(save):
    assert read_topology(save(EXAMPLE.read_text())) == read_topology(EXAMPLE.read_bytes())


def test_an_infinite_bitmap_allows_everything():
    xml = hwloc_xml(plain(2)).replace(
        b'"Machine"', b'"Machine" allowed_cpuset="0xf...f,0xfffffffe"'
    )
    assert [core.cpus for core in read_topology(xml).cores] == [(1,)]


SMALL = hwloc_xml(plain(2), [("0000:02:00.0", NVIDIA, ["cuda0"])])
BAD_FILES = {
    "broken or truncated XML": SMALL[:-40],
    "not hwloc's": b"<html><body/></html>",
    "declares XML entities": b'<!DOCTYPE t [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><t>&b;</t>',
    "version '4.0'": SMALL.replace(b'"2.0"', b'"4.0"'),
    "no PU": b'<topology><object type="Machine"/></topology>',
    "CPU 0 is listed twice": SMALL.replace(b'"PU" os_index="1"', b'"PU" os_index="0"'),
    "has no os_index": SMALL.replace(b'"PU" os_index="1"', b'"PU"'),
    "not between 0 and": SMALL.replace(b'os_index="1"', b'os_index="99999999999"'),
    "'0xzz": SMALL.replace(b"0x00", b"0xzz"),
    "not a PCI address": SMALL.replace(b"0000:02:00.0", b"slot 2"),
    "nested more than": b"<topology>" + b"<object>" * 5000 + b"</object>" * 5000 + b"</topology>",
    "larger than the limit": b"<" * (17 << 20),
    "expected hwloc XML": b"Machine (16GB total)\n  Package L#0\n",
    "skerry discover --json": b"",
}


@pytest.mark.parametrize("complaint", BAD_FILES)
def test_a_bad_file_is_refused_with_its_fault(complaint):
    with pytest.raises(SkerryError, match=complaint):
        read_topology(BAD_FILES[complaint])


ATTRIBUTE = re.compile(rb'(\w+)="([^"]*)"')


@settings(max_examples=150)
@given(st.data(), st.sampled_from([b"", b"0", b"-1", b"9" * 30, b"0xf...f", b"a,&#10;", b"PU"]))
def test_a_damaged_file_is_refused_or_gives_a_sound_inventory(data, value):
    xml = EXAMPLE.read_bytes()
    attributes = list(ATTRIBUTE.finditer(xml))
    name = data.draw(st.sampled_from(sorted({each[1] for each in attributes})))
    victim = data.draw(st.sampled_from([each for each in attributes if each[1] == name]))
    try:
        inventory = read_topology(xml[: victim.start(2)] + value + xml[victim.end(2) :])
    except SkerryError as error:
        assert "the topology" in str(error) or "no core left" in str(error)
    else:
        assert inventory_from(describe(inventory)) == inventory
