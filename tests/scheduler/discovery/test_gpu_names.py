"""From discovery to a task's variables: the vendor's runtime must find the GPU that was meant."""

from xml.etree import ElementTree

import pynvml
import pytest

from skerry.scheduler.discovery.machine import read_topology
from skerry.scheduler.discovery.recording import describe, inventory_from
from skerry.scheduler.node.launch.binding import Device, gpu_variables
from tests.scheduler.discovery.fake_machine import hwloc_xml, plain
from tests.scheduler.discovery.fake_nvml import gpu, mig_slice

AMD = "0380 [1002:66a1]"


def shown(inventory, variable, *, uuids=False):
    return [gpu_variables([Device(each)], inventory, uuids)[variable] for each in inventory.gpus]


def amd_cards(machine, names, uuids=()):
    """Card N is on bus N."""
    cards = [(f"0000:0{bus}:00.0", AMD, each) for bus, each in enumerate(names)]
    topology = ElementTree.fromstring(hwloc_xml(plain(4), cards))
    for device, uuid in zip(topology.iterfind(".//*[@type='OSDev']"), uuids, strict=False):
        ElementTree.SubElement(device, "info", name="AMDUUID", value=uuid)
    xml = machine.write("topology.xml", ElementTree.tostring(topology, "unicode"))
    machine.program("lstopo", f"cat {xml}")


def kfd_nodes(machine, locations):
    """After eight CPU nodes, so that their numbers pass from one digit to two."""
    for number, location in enumerate([None] * 8 + locations):
        facts = "simd_count 0\nlocation_id 0"
        if location is not None:
            facts = f"simd_count 240\nlocation_id {location}\ndrm_render_minor {120 + number}"
            machine.write(f"dev/dri/renderD{120 + number}", "")
        machine.write(f"sys/class/kfd/kfd/topology/nodes/{number}/properties", facts)


def test_amd_indices_follow_the_kernels_driver_and_not_rsmi(machine, discover_with):
    amd_cards(machine, [[f"rsmi{n}"] for n in range(4)])
    kfd_nodes(machine, [0x300, 0x200, 0x000, 0x100])

    assert shown(discover_with([]), "ROCR_VISIBLE_DEVICES") == ["2", "3", "1", "0"]
    (granted,) = discover_with([], ROCR_VISIBLE_DEVICES="0").gpus
    assert granted.pci_bus_id == "0000:03:00.0"


def test_an_amd_gpu_that_cannot_be_opened_is_neither_offered_nor_counted(machine, discover_with):
    amd_cards(machine, [[f"rsmi{n}"] for n in range(3)])
    kfd_nodes(machine, [0x200, 0x100, 0x000])
    (machine.root / "dev/dri/renderD129").unlink()

    inventory = discover_with([])

    assert [(each.id, each.index) for each in inventory.gpus] == [(0, 1), (2, 0)]
    (left_out,) = inventory.excluded
    assert (left_out.why, left_out.devices) == ("not open to this process", ("0000:01:00.0",))


def test_each_partition_of_an_amd_card_has_its_index(machine, discover_with):
    amd_cards(machine, [["rsmi0", "rsmi1"], ["rsmi2", "rsmi3"]])
    kfd_nodes(machine, [0x100, 0x101, 0x000, 0x001])
    assert shown(discover_with([]), "ROCR_VISIBLE_DEVICES") == ["2", "3", "0", "1"]


def test_in_a_file_opencl_has_the_runtimes_order():
    cards = [(f"0000:0{n}:00.0", AMD, [f"rsmi{n}", f"opencl0d{1 - n}"]) for n in range(2)]
    assert shown(read_topology(hwloc_xml(plain(2), cards)), "ROCR_VISIBLE_DEVICES") == ["1", "0"]


def test_amd_uuids_are_spelt_as_rocr_takes_them_or_not_used(machine, discover_with):
    uuids = ["aa0304172df8896", "5cff74a1-0000-1000-80e8-50aef0615db9"]
    amd_cards(machine, [["rsmi0"], ["rsmi1"]], uuids)
    padded = "GPU-0aa0304172df8896"

    assert shown(discover_with([]), "ROCR_VISIBLE_DEVICES", uuids=True) == [padded, "1"]
    assert [each.id for each in discover_with([], ROCR_VISIBLE_DEVICES=padded).gpus] == [0]


@pytest.mark.parametrize(
    ("first", "environ"),
    [
        (gpu(0, slices=[mig_slice("1g.10gb", 7)]), {"CUDA_VISIBLE_DEVICES": gpu(1).uuid}),
        (gpu(0, slices=[]), {}),
        (gpu(0, errors={"MigMode": pynvml.NVML_ERROR_UNKNOWN}), {}),
    ],
)
def test_beside_an_excluded_gpu_that_cuda_may_not_count_a_gpu_goes_by_uuid(
    discover_with, first, environ
):
    inventory = inventory_from(describe(discover_with([first, gpu(1)], **environ)))
    assert shown(inventory, "CUDA_VISIBLE_DEVICES") == [gpu(1).uuid]
