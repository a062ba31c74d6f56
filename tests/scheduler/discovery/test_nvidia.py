import subprocess
from itertools import permutations
from pathlib import Path

import pytest
from pynvml import NVML_ERROR_DRIVER_NOT_LOADED as DRIVER_NOT_LOADED
from pynvml import NVML_ERROR_FUNCTION_NOT_FOUND as FUNCTION_NOT_FOUND
from pynvml import NVML_ERROR_GPU_IS_LOST as GPU_IS_LOST
from pynvml import NVML_ERROR_LIB_RM_VERSION_MISMATCH as VERSION_MISMATCH
from pynvml import NVML_ERROR_NO_PERMISSION as NO_PERMISSION
from pynvml import NVML_ERROR_NOT_SUPPORTED as NOT_SUPPORTED

from skerry.scheduler.discovery.machine import discover
from skerry.scheduler.discovery.recording import describe, explain, inventory_from
from tests import needs
from tests.scheduler.discovery.fake_nvml import CRASH, HANG, MIB, SWITCH, gpu, mig_slice, recorded


def left_out(inventory):
    return [(each.resource, each.count, each.why) for each in inventory.excluded]


def numbering(inventory):
    return [(each.id, each.index) for each in inventory.gpus]


def link_matrix(inventory):
    return {(each.id, peer): speed for each in inventory.gpus for peer, speed in each.links}


def test_a_recorded_h100_is_found_without_any_pci_information(discover_with):
    inventory = discover_with(recorded("h100_vm.nvml.json"))
    (found,) = inventory.gpus
    assert (found.model, found.memory) == ("NVIDIA H100 80GB HBM3", 85520809984)
    assert (found.pci_bus_id, found.near_cores) == ("0000:00:06.0", (0, 1, 2, 3))
    assert (inventory.excluded, inventory.warnings) == ((), ())


def test_eight_recorded_gpus_are_joined_to_their_cards(machine, discover_with):
    gpus = recorded("h100_8gpus_no_mig.q.xml")
    for position, each in enumerate(gpus):
        machine.card(each.bus_id[4:].lower(), near=[0, 1] if position < 4 else [2, 3])
    inventory = discover_with(gpus)
    assert [each.near_cores for each in inventory.gpus] == [(0, 1)] * 4 + [(2, 3)] * 4
    assert inventory.gpus[5].pci_bridges == ("0000:a8",)
    assert inventory.excluded == ()


def test_the_environment_alone_shows_gpus_and_no_driver_is_loaded_here(driver, monkeypatch):
    driver.set([gpu(0), gpu(1)])
    for name, value in (driver.environ | {"CUDA_VISIBLE_DEVICES": "0,1"}).items():
        monkeypatch.setenv(name, value)
    assert [each.uuid for each in discover().gpus] == [gpu(0).uuid, gpu(1).uuid]
    assert driver.environ["LD_LIBRARY_PATH"] not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("name", "profiles"),
    [
        ("h100_mig_mixed.L.txt", ["3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb"]),
        ("h100_mig_7x1g.10gb.L.txt", ["1g.10gb"] * 7),
        ("a100_40gb_mig_mixed_old_uuids.L.txt", ["3g.20gb", "2g.10gb", "1g.5gb"]),
    ],
)
def test_recorded_slices_keep_their_profiles_and_uuids(discover_with, name, profiles):
    gpus = recorded(name)
    (found,) = discover_with(gpus).gpus
    assert [each.profile for each in found.slices] == profiles
    assert [each.uuid for each in found.slices] == [each.uuid for each in gpus[0].slices]


def test_slices_without_a_name_or_uuid_get_them_from_their_instances(discover_with):
    inventory = discover_with(recorded("a100_80gb_mig_4x1g.20gb.q.xml"), version="535.54.03")
    (found,) = inventory.gpus
    assert [(each.uuid, each.profile, each.memory) for each in found.slices] == [
        (f"MIG-{found.uuid}/{instance}/0", "1g.20gb", 19968 * MIB) for instance in (3, 4, 5, 6)
    ]
    assert inventory.one_slice_per_process


@pytest.mark.parametrize(("widths", "profile"), [((7, 7), "7g.80gb"), ((7, 2), "2c.7g.80gb")])
def test_a_profile_is_named_after_the_advertised_memory(discover_with, widths, profile):
    nameless = mig_slice("", 0, widths=widths, memory=80384 * MIB)
    assert discover_with([gpu(0, slices=[nameless])]).gpus[0].slices[0].profile == profile


def test_whole_gpus_slices_and_an_empty_mig_gpu_on_one_node(discover_with):
    denied = {"MemoryInfo": NO_PERMISSION}
    slices = [
        mig_slice("3g.40gb", 1),
        None,
        mig_slice("1g.10gb+me", 9),
        None,
        mig_slice("1g.10gb", 10),
    ]
    inventory = discover_with(
        [gpu(0), gpu(1, slices=slices, errors=denied), gpu(2, slices=[], errors=denied)]
    )
    whole, sliced = inventory.gpus
    assert (whole.mig_mode, sliced.mig_mode, sliced.memory) == (False, True, None)
    assert [each.profile for each in sliced.slices] == ["3g.40gb", "1g.10gb+me", "1g.10gb"]
    assert left_out(inventory) == [("gpu", 1, "in MIG mode with no slices")]
    assert not inventory.one_slice_per_process
    assert inventory_from(describe(inventory)) == inventory


def test_compute_instances_say_which_gpu_instance_they_share(discover_with):
    slices = [mig_slice("1c.3g.40gb", 2, instance) for instance in range(3)]
    (found,) = discover_with([gpu(0, slices=slices)]).gpus
    assert [(each.profile, each.gpu_instance, each.compute_instance) for each in found.slices] == [
        ("1c.3g.40gb", 2, instance) for instance in range(3)
    ]


def test_a_slice_that_is_denied_is_listed(discover_with):
    denied = mig_slice("1g.10gb", 7, errors={"MigDeviceHandleByIndex": NO_PERMISSION})
    inventory = discover_with([gpu(0, slices=[denied, mig_slice("1g.10gb", 8)])])
    assert [each.gpu_instance for each in inventory.gpus[0].slices] == [8]
    assert left_out(inventory) == [("mig", 1, "not open to this process")]


def test_only_a_gpu_known_to_be_out_of_mig_mode_is_whole(discover_with):
    statuses = (NOT_SUPPORTED, FUNCTION_NOT_FOUND, NO_PERMISSION)
    gpus = [gpu(n, errors={"MigMode": status}) for n, status in enumerate(statuses)]
    inventory = discover_with([*gpus, gpu(3, mig_pending=True)])
    assert [(each.id, each.mig_mode) for each in inventory.gpus] == [
        (0, False),
        (1, False),
        (3, False),
    ]


def test_index_minor_and_nvml_order_may_all_differ(machine, discover_with):
    a100 = gpu(0, bus_id="0001:03:00.0", minor=1, name="NVIDIA A100-SXM4-40GB")
    others = [gpu(1, bus_id="0000:af:00.0", minor=2), gpu(2, bus_id="0000:3b:00.0", minor=0)]
    machine.card(a100.bus_id, near=[2, 3])
    found = discover_with([a100, *others]).gpus
    assert [each.uuid for each in found] == [others[1].uuid, others[0].uuid, a100.uuid]
    assert (found[2].index, found[2].minor, found[2].near_cores) == (2, 1, (2, 3))


def test_cuda_counts_a_prohibited_gpu_but_not_one_that_it_cannot_open(machine, discover_with):
    gpus = [
        gpu(0, errors={"HandleByIndex": NO_PERMISSION}),
        gpu(1, compute_mode=2),
        gpu(2, compute_mode=3),
        gpu(3, errors={"Name": GPU_IS_LOST}),
        gpu(4, name="NVIDIA DGX Display"),
        gpu(5),
    ]
    for each in gpus:
        machine.card(each.bus_id)
    inventory = discover_with(gpus)
    assert numbering(inventory) == [(2, 1), (5, 3)]
    assert [each.exclusive_process for each in inventory.gpus] == [True, False]
    assert [explain(each, inventory) for each in inventory.excluded] == [
        "1 GPU is excluded: not open to this process (0000:1a:00.0)",
        "1 GPU is excluded: in the prohibited compute mode (0000:1b:00.0)",
        "1 GPU is excluded: lost by the driver (0000:1d:00.0)",
        "1 GPU is excluded: meant for the display (0000:1e:00.0)",
    ]


def test_losing_a_gpu_changes_no_other_gpus_id(discover_with):
    inventory = discover_with([gpu(0), gpu(1, errors={"HandleByIndex": GPU_IS_LOST}), gpu(2)])
    assert numbering(inventory) == [(0, 0), (2, 1)]
    assert "gpu-ids=uuid" in inventory.warnings[0]


def test_direct_links_add_up_and_count_at_both_ends(discover_with):
    a, b, c = (gpu(n).bus_id for n in range(3))
    to_the_cpu = "0006:00:00.1"
    inventory = discover_with(
        [gpu(2, links=(a, None)), gpu(0, links=(b, None, b, c, to_the_cpu)), gpu(1), gpu(3)]
    )
    assert link_matrix(inventory) == {
        (0, 1): 50_000,
        (1, 0): 50_000,
        (0, 2): 25_000,
        (2, 0): 25_000,
    }


@pytest.mark.parametrize("errors", [{}, {"NvLinkRemoteDeviceType": FUNCTION_NOT_FOUND}])
def test_switches_link_every_pair_of_usable_gpus(discover_with, errors):
    gpus = [gpu(n, links=(SWITCH,) * 18, errors=errors) for n in range(5)]
    gpus[4].slices = [mig_slice("7g.80gb", 0)]
    inventory = discover_with(gpus, CUDA_VISIBLE_DEVICES="0,2,3,4")
    assert link_matrix(inventory) == dict.fromkeys(permutations([0, 2, 3], 2), 450_000)


@pytest.mark.parametrize(
    ("status", "failure"),
    [
        (HANG, "NVML did not answer within 2 s"),
        (CRASH, "NVML crashed"),
        (VERSION_MISMATCH, "version mismatch"),
        (DRIVER_NOT_LOADED, "Driver Not Loaded"),
    ],
)
def test_a_sick_driver_costs_the_gpus_and_says_why(machine, discover_with, status, failure):
    machine.card(gpu(0).bus_id)
    timeout = "2" if status == HANG else "60"
    inventory = discover_with([gpu(0)], start_status=status, SKERRY_DISCOVERY_TIMEOUT=timeout)
    assert (len(inventory.cores), inventory.gpus) == (4, ())
    assert failure in inventory.warnings[0]
    clause = explain(inventory.excluded[0], inventory)
    assert clause.startswith("1 GPU is on the PCI bus but was not discovered")
    assert failure in clause


@pytest.mark.parametrize("status", [HANG, CRASH])
def test_one_gpu_that_hangs_or_crashes_nvml_costs_only_itself(discover_with, status):
    gpus = [gpu(0), gpu(1, errors={"MemoryInfo": status}), gpu(2)]
    inventory = discover_with(gpus, SKERRY_DISCOVERY_TIMEOUT="6")
    assert numbering(inventory) == [(0, 0), (2, 2)]
    assert inventory.excluded[0].why.startswith("failing (NVML ")


def test_a_machine_without_gpus_hears_nothing_of_nvml(machine, discover_with):
    machine.card("0000:02:00.0", ids=(0x030000, 0x1A03, 0x2000))
    inventory = discover_with([], start_status=DRIVER_NOT_LOADED)
    assert (inventory.excluded, inventory.warnings) == ((), ())


def test_missing_device_files_are_a_warning_until_nvidia_modprobe_mends_them(
    machine, discover_with
):
    gpus = [gpu(0, minor=9, slices=[mig_slice("7g.80gb", 0)])]
    (machine.root / "dev/nvidia-uvm").unlink()
    machine.write("proc/driver/nvidia-caps/mig-minors", "config 1\ngpu9/gi0/access 1218")
    inventory = discover_with(gpus)
    assert len(inventory.gpus) == 1
    assert "/dev/nvidia-uvm, /dev/nvidia9, /dev/nvidia-caps/nvidia-cap1218" in inventory.warnings[0]

    script = f"""cd {machine.root}/dev; case "$*" in
        "-u -c 0") touch nvidia-uvm;;
        "-c 9") touch nvidia9;;
        "-f "*/gpu9/mig/gi0/access) mkdir nvidia-caps; touch nvidia-caps/nvidia-cap1218;;
    esac"""
    machine.program("nvidia-modprobe", script)
    assert discover_with(gpus).warnings == ()


@pytest.mark.gpu
def test_real_gpus_are_the_ones_that_nvidia_smi_lists(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    query = [needs.program("nvidia-smi"), "--query-gpu=uuid,memory.total", "--format=csv,noheader"]
    listed = subprocess.check_output(query, text=True).splitlines()
    assert [f"{each.uuid}, {each.memory // MIB} MiB" for each in discover().gpus] == listed
