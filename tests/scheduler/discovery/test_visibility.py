import pytest

from tests.scheduler.discovery.fake_machine import hwloc_xml
from tests.scheduler.discovery.fake_nvml import gpu, mig_slice

UUIDS = [gpu(n).uuid for n in range(4)]
SLICES = [mig_slice("1g.10gb", instance) for instance in (1, 10, 11)]


@pytest.mark.parametrize(
    ("value", "visible", "warning"),
    [
        ("3,1", [1, 3], None),
        (" 00, 2,", [0, 2], None),
        ("", [], None),
        ("-1", [], None),
        ("NoDevFiles", [], None),
        ("0,2,-1,1", [0, 2], None),
        (UUIDS[2], [2], None),
        (f"{UUIDS[3].upper()},{UUIDS[0][:6]}", [0, 3], None),
        ("GPU-a", [], "names no single GPU"),
        (UUIDS[0].removeprefix("GPU-"), [], "names no single GPU"),
        ("all", [], "ends at 'all'"),
        ("1,7,2", [1], "ends at '7'"),
        ("1,0,1", [], "names a GPU twice"),
        (f"0,{UUIDS[1]}", [0], "changes between indices and UUIDs"),
        ("1-3", [1], "has a range"),
    ],
)
def test_an_inherited_list_is_read_as_cuda_reads_it(discover_with, value, visible, warning):
    inventory = discover_with([gpu(n) for n in range(4)], CUDA_VISIBLE_DEVICES=value)
    assert [(each.id, each.index) for each in inventory.gpus] == [(n, n) for n in visible]
    (hidden,) = inventory.excluded
    assert (hidden.count, hidden.why) == (4 - len(visible), "hidden by CUDA_VISIBLE_DEVICES")
    assert [warning in each for each in inventory.warnings] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("value", "visible", "hidden"),
    [
        (SLICES[1].uuid, {1: [10]}, {"gpu": 1, "mig": 2}),
        (f"MIG-{UUIDS[1]}/1/0", {1: [1]}, {"gpu": 1, "mig": 2}),
        (f"{UUIDS[0]},{SLICES[0].uuid[:8]},{SLICES[2].uuid}", {0: [], 1: [1, 11]}, {"mig": 1}),
        ("1", {1: [1, 10, 11]}, {"gpu": 1}),
        ("0", {0: []}, {"gpu": 1}),
    ],
)
def test_slices_are_named_in_either_form_or_by_their_gpu(discover_with, value, visible, hidden):
    inventory = discover_with([gpu(0), gpu(1, slices=SLICES)], CUDA_VISIBLE_DEVICES=value)
    assert {g.id: [each.gpu_instance for each in g.slices] for g in inventory.gpus} == visible
    assert {each.resource: each.count for each in inventory.excluded} == hidden


def test_indices_among_unlike_gpus_are_ambiguous_unless_in_pci_order(discover_with):
    gpus = [gpu(0, name="Tesla T4"), gpu(1)]
    assert "ambiguous" in discover_with(gpus, CUDA_VISIBLE_DEVICES="0").warnings[0]
    assert not discover_with(
        gpus, CUDA_VISIBLE_DEVICES="0", CUDA_DEVICE_ORDER="PCI_BUS_ID"
    ).warnings
    assert not discover_with(gpus, CUDA_VISIBLE_DEVICES=UUIDS[0]).warnings


@pytest.fixture
def amd_machine(machine):
    """Three GPUs, which ROCm numbers against PCI order. Its lstopo fails if they are filtered."""
    cards = [(f"0000:0{n}:00.0", "0380 [1002:66a1]", [f"rsmi{2 - n}"]) for n in range(3)]
    xml = machine.write("topology.xml", hwloc_xml([[(0,), (1,)], [(2,), (3,)]], cards).decode())
    machine.program("lstopo", f"! env | grep -q VISIBLE_DEVICES && cat {xml}")
    return machine


@pytest.mark.parametrize(
    ("environ", "visible"),
    [
        ({}, [(0, 2), (1, 1), (2, 0)]),
        ({"ROCR_VISIBLE_DEVICES": "2"}, [(0, 2)]),
        ({"ROCR_VISIBLE_DEVICES": "1,2", "CUDA_VISIBLE_DEVICES": "1,2"}, [(0, 2), (1, 1)]),
        ({"ROCR_VISIBLE_DEVICES": ""}, []),
        ({"HIP_VISIBLE_DEVICES": "0"}, [(2, 0)]),
        ({"CUDA_VISIBLE_DEVICES": "1"}, [(1, 1)]),
    ],
)
def test_amd_gpus_are_filtered_once(amd_machine, discover_with, environ, visible):
    assert [(each.id, each.index) for each in discover_with([], **environ).gpus] == visible


def test_with_both_vendors_each_has_its_own_variable(amd_machine, discover_with):
    inventory = discover_with([gpu(0), gpu(1)], CUDA_VISIBLE_DEVICES="1", ROCR_VISIBLE_DEVICES="0")
    assert [(each.id, each.vendor, each.index) for each in inventory.gpus] == [
        (2, "amd", 0),
        (4, "nvidia", 1),
    ]
