"""What the default policy promises, on recorded machines."""

from itertools import combinations

import pytest

from skerry.jobspec.idset import mask_ids
from skerry.scheduler.model.allocation import Allocation, Grant
from tests.scheduler.match.build import (
    Scene,
    cluster,
    copies,
    cores_by_rank,
    gpu,
    machine,
    recorded,
    with_gpus,
)

SIERRA = "sierra_power9_4v100_44cores_gpu_numa.v1.xml"
LASSEN = "lassen_power9_4v100_isolated.v1.xml"
TIOGA = "tioga_8mi250x_gcd.v2.xml"
XE8640 = "xe8640_4h100_cuda_nvml_opencl.v2.xml"
POWER8 = "power8_4p100_nvlink.v3.xml"
DGX2 = "dgx2_16v100_nvswitch.v3.xml"
CREATESIM = "node[1]>slot[1]>core[24]"
DDCMD = "node[1]>slot[1]>(core[20],gpu[4])"


def gpus_of(holder, inventory):
    return [gpu for gpu in inventory.gpus if holder.gpus >> gpu.id & 1]


def is_local(slot, inventory):
    gpus = gpus_of(slot, inventory)
    return gpus and all(set(mask_ids(slot.cores)) <= set(gpu.near_cores) for gpu in gpus)


def sockets_of(holder, inventory):
    return {inventory.cores[core].socket for core in mask_ids(holder.cores)}


@pytest.mark.parametrize("jobs", [(CREATESIM, DDCMD), (DDCMD, CREATESIM)])
def test_a_simulation_and_its_gpu_partner_share_one_sierra_node(jobs):
    scene = Scene(copies(recorded(SIERRA), 2))
    grants = {text: scene.grant(text) for text in jobs}
    assert {grant.rank for grant in grants.values()} == {0}
    assert (grants[DDCMD].gpus, grants[CREATESIM].gpus) == (0b1111, 0)
    assert scene.state.free(0).cores == 0


def test_on_lassen_the_partner_waits_for_four_more_cores():
    scene = Scene(recorded(LASSEN))
    scene.start(CREATESIM)
    refusal = scene.why("node[1]>slot[1]>core[20]")
    assert (refusal.never, refusal.cause) == (False, "busy")
    assert (refusal.resource, refusal.wanted, refusal.available) == ("core", 20, 16)


@pytest.mark.parametrize("required", [False, True])
def test_each_task_on_tioga_shares_a_numa_node_with_its_gpus(required):
    tioga = recorded(TIOGA)
    together = Scene(tioga).grant("slot[4]>(core[1],gpu[2])", locality_required=required).slots
    scene = Scene(tioga)
    apart = [scene.grant("slot[1]>(core[1],gpu[2])").slots[0] for _ in range(4)]
    for slots in together, apart:
        assert sorted(slot.gpus for slot in slots) == [0b11, 0b1100, 0b110000, 0b11000000]
        for slot in slots:
            near = [core for gpu in gpus_of(slot, tioga) for core in gpu.near_cores]
            assert len({tioga.cores[core].numa for core in near + mask_ids(slot.cores)}) == 1


@pytest.mark.parametrize("name", [SIERRA, TIOGA, XE8640, POWER8])
def test_one_gpu_jobs_get_the_cores_beside_their_gpu(name):
    inventory = recorded(name)
    scene = Scene(inventory)
    for _ in inventory.gpus:
        assert is_local(scene.grant("slot[1]>(core[1],gpu[1])"), inventory)
    assert scene.match("slot[1]>(core[1],gpu[1])") is None


def test_a_gpu_whose_own_cores_are_taken_goes_last():
    inventory = machine(8, 2, sockets=2)
    scene = Scene(inventory)
    scene.state.withdraw(0, cores=0b1111)
    assert scene.grant("slot>(core[2],gpu)").gpus == 0b10
    assert scene.grant("slot>(core[2],gpu)").gpus == 0b01


def test_a_pair_on_power8_is_joined_by_nvlink_after_a_single_gpu_has_gone():
    power8 = recorded(POWER8)
    scene = Scene(power8)
    scene.start("slot>(core,gpu)")
    first, second = gpus_of(scene.grant("slot>(core,gpu[2])"), power8)
    assert second.id in dict(first.links)


def test_single_gpus_break_up_as_few_linked_pairs_as_they_can():
    power8 = recorded(POWER8)
    scene = Scene(power8)
    first, second = (gpus_of(scene.grant("slot>(core,gpu)"), power8)[0] for _ in range(2))
    assert second.id in dict(first.links)


def test_amd_gpus_with_equal_xgmi_links_are_chosen_from_one_package():
    scene = Scene(recorded(TIOGA))
    assert scene.grant("slot>(core,gpu)").gpus == 0b1
    assert scene.grant("slot>(core,gpu[2])").gpus in (0b1100, 0b110000, 0b11000000)


def test_links_count_for_more_than_pcie_distance():
    def linked(number, bridge, *links):
        return gpu(number, pci_bridges=("host", bridge), links=links)

    inventory = with_gpus(
        linked(0, "a", (1, 25), (2, 50)), linked(1, "a", (0, 25)), linked(2, "b", (0, 50))
    )
    assert Scene(inventory).grant("slot>(core,gpu[2])").gpus == 0b101


@pytest.mark.parametrize("count", [2, 4, 8])
def test_behind_an_nvswitch_the_closest_gpus_on_pcie_are_chosen(count):
    dgx = recorded(DGX2)

    def shared_bridges(gpus):
        paths = zip(*(gpu.pci_bridges for gpu in gpus), strict=False)
        return len({gpu.near_cores for gpu in gpus}) == 1, sum(len(set(p)) == 1 for p in paths)

    scene = Scene(dgx)
    scene.start("slot>(core,gpu)")
    free = gpus_of(scene.state.free(0), dgx)
    chosen = gpus_of(scene.grant(f"slot>(core,gpu[{count}])"), dgx)
    assert shared_bridges(chosen) == max(map(shared_bridges, combinations(free, count)))


def test_a_slot_stays_in_one_socket_when_it_can_and_spans_when_it_must():
    inventory = machine(16, sockets=2)
    scene = Scene(inventory)
    spans = [sockets_of(scene.grant(f"slot>core[{n}]"), inventory) for n in (5, 5, 6)]
    assert spans == [{0}, {1}, {0, 1}]


def test_a_slot_stays_in_one_numa_node_of_its_socket_when_it_can():
    inventory = recorded(XE8640)
    scene = Scene(inventory)
    for cores, numa_nodes in (10, 1), (10, 1), (14, 1), (20, 2), (10, 1):
        grant = scene.grant(f"slot>core[{cores}]")
        assert len({inventory.cores[core].numa for core in mask_ids(grant.cores)}) == numa_nodes
        assert len(sockets_of(grant, inventory)) == 1


@pytest.mark.parametrize(
    ("text", "held"),
    [
        ("slot>core[2]", Grant(0, 0b0111_0111)),
        ("slot[2]>core[2]", Grant(0, 0b0001_0111)),
        ("slot>(core,gpu)", Grant(0, 0b0000_1111, gpus=0b1100)),
        ("slot>(core,gpu[2])", Grant(0, 0b0001_0001, gpus=0b0101)),
    ],
)
def test_another_partly_used_node_is_taken_if_the_slots_are_local_there(text, held):
    scene = Scene(copies(machine(8, 4, sockets=2), 3))
    scene.state.take(Allocation((held,)))
    assert list(cores_by_rank(scene.match(text))) == [0]  # rather than open an empty node
    scene.state.take(Allocation((Grant(1, 0b1),)))
    assert list(cores_by_rank(scene.match(text))) == [1]


def test_a_wide_job_takes_the_nodes_where_it_is_local_first_and_then_the_other_used_ones():
    scene = Scene(copies(machine(8, sockets=2), 12))
    scattered = [Grant(rank, 0b0111_0111) for rank in (0, 1, 2, 4, 5, 6, 7)]
    scene.state.take(Allocation(tuple(sorted([*scattered, Grant(3, 0b0011_1111)]))))
    for count, ranks in (1, [3]), (3, [0, 1, 3]), (9, list(range(9))):
        assert list(cores_by_rank(scene.match(f"node[{count}]>slot>core[2]"))) == ranks


def test_cpu_jobs_fill_nodes_without_gpus_first():
    scene = Scene(cluster(machine(4, 1), machine(4), machine(4)))
    scene.start("slot>(core,gpu)")
    assert [scene.grant("slot>core[2]").rank for _ in range(5)] == [1, 1, 2, 2, 0]


def test_cpu_jobs_take_the_cores_beside_an_idle_gpu_last():
    sierra = recorded(SIERRA)
    scene = Scene(sierra)
    (busy,) = sockets_of(scene.grant("slot>(core[2],gpu[2])"), sierra)
    assert [sockets_of(scene.grant("slot>core[10]"), sierra) for _ in range(3)] == [
        {busy},
        {busy},
        {1 - busy},
    ]


def test_cpu_jobs_leave_each_idle_gpu_a_core_while_they_can():
    inventory = machine(8, 2, sockets=2)
    scene = Scene(inventory)
    for _ in range(6):
        scene.start("slot>core")
    assert all(is_local(slot, inventory) for slot in scene.grant("slot[2]>(core,gpu)").slots)


def test_partly_used_nodes_fill_before_empty_ones_open():
    scene = Scene(copies(machine(4), 3))
    first = scene.start("slot>core[3]")
    assert scene.grant("slot>core[2]").rank == 1
    scene.state.release(first)
    assert [scene.grant("slot>core").rank for _ in range(3)] == [1, 1, 0]


def test_a_jobs_slots_stay_together_on_a_partly_used_node_that_has_room():
    scene = Scene(copies(machine(8), 3))
    scene.start("slot>core[7]")
    scene.start("slot>core[4]")
    assert cores_by_rank(scene.start("slot[3]>core")) == {1: "4-6"}


def test_required_locality_waits_where_preferred_locality_would_stray():
    scene = Scene(machine(8, 2, sockets=2))
    holder = scene.start("slot[2]>core[3]")
    text = "slot>(core[2],gpu)"
    assert scene.match(text) is not None
    refusal = scene.why(text, locality_required=True)
    assert (refusal.never, refusal.cause, refusal.per) == (False, "locality", "neighbourhood")
    assert (refusal.resource, refusal.wanted, refusal.available) == ("core", 2, 1)
    scene.state.release(holder)
    assert is_local(scene.grant(text, locality_required=True), scene.cluster.nodes[0].inventory)


@pytest.mark.parametrize("policy", ["pack", "low", "high"])
def test_required_locality_holds_under_any_policy(policy):
    tioga = recorded(TIOGA)
    grant = Scene(tioga, policy).grant("slot[8]>(core[8],gpu)", locality_required=True)
    assert [is_local(slot, tioga) for slot in grant.slots] == [True] * 8


def test_a_slot_larger_than_a_socket_can_never_be_local():
    scene = Scene(recorded(SIERRA))
    assert scene.ever("slot>core[22]", locality_required=True)
    refusal = scene.why(CREATESIM, locality_required=True)
    assert (refusal.never, refusal.cause, refusal.available) == (True, "locality", 22)
