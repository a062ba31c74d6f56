"""MIG slices, shares, and choosing GPUs by model and memory."""

from dataclasses import replace

import pytest

from skerry.jobspec.idset import mask_ids
from skerry.jobspec.model import GpuFilter
from tests.scheduler.match.build import GB, Scene, cluster, copies, gpu, with_gpus

MB = 2**20
MIXED = with_gpus(gpu(0), gpu(1, "3g.20gb", "1g.5gb", "2g.10gb"), gpu(2, mig_mode=True))
SPLIT = with_gpus(gpu(0, *(f"1c.2g.10gb@{number // 2}" for number in range(6))))


def test_a_gpu_in_mig_mode_is_never_given_whole():
    scene = Scene(MIXED)
    refusal = scene.why("slot>(core,gpu[2])")
    assert (refusal.never, refusal.resource, refusal.available) == (True, "gpu", 1)
    grant = scene.grant("slot>node")
    assert (grant.gpus, grant.slices) == (0b1, 0b111)


def test_any_slice_is_the_smallest_that_is_free_on_any_node():
    scene = Scene(copies(MIXED, 2))
    grants = [scene.grant("slot>(core,mig)") for _ in range(6)]
    assert [grant.slices for grant in grants] == [0b010, 0b010, 0b100, 0b100, 0b001, 0b001]
    assert scene.why("slot>(core,mig)").resource == "mig"


def test_any_slice_leaves_the_profile_that_the_same_job_names():
    grant = Scene(MIXED).grant("node>(slot:any>mig,slot:small>mig-1g.5gb)")
    assert {slot.label: slot.slices for slot in grant.slots} == {"any": 0b100, "small": 0b010}


def test_compute_instances_are_slices_and_jobs_get_different_gpu_instances_first():
    scene = Scene(SPLIT)
    assert [scene.grant("slot>mig-1c.2g.10gb").slices for _ in range(6)] == [1, 4, 16, 2, 8, 32]


def test_a_slot_gets_one_compute_instance_of_each_gpu_instance_at_most():
    scene = Scene(SPLIT)
    refusal = scene.why("slot>mig[4]")
    assert (refusal.never, refusal.available, refusal.per) == (True, 3, "process")
    for slot in scene.grant("slot[3]>mig[2]").slots:
        assert len({number // 2 for number in mask_ids(slot.slices)}) == 2


@pytest.mark.parametrize("devices", ["mig[2]", "mig,mig-1g.5gb", "gpu,mig", "gpu-memory,mig"])
def test_before_driver_570_a_slice_is_its_slots_only_device(devices):
    old, new = (replace(MIXED, nvidia_driver=version) for version in ("565.57.01", "570.86.15"))
    refusal = Scene(old).why(f"slot>({devices})")
    assert (refusal.never, refusal.per) == (True, "process")
    assert Scene(cluster(old, new)).grant(f"slot>({devices})").rank == 1
    assert Scene(old).grant("node>(slot:a[3]>mig,slot:b>gpu)").slices == 0b111


def test_a_process_is_shown_64_slices_at_most():
    scene = Scene(with_gpus(*(gpu(n, *["1g.5gb"] * 7) for n in range(10))))
    assert scene.ever("slot>mig[64]")
    assert scene.why("slot>mig[65]").available == 64


def test_mig_as_gpu_gives_slices_to_slots_of_one_gpu():
    scene = Scene(MIXED, mig_as_gpu=True)
    assert not scene.ever("slot>(core,gpu[2])")
    slots = scene.grant("slot[4]>(core,gpu)").slots
    assert [(s.gpus, s.slices) for s in slots] == [(1, 0), (0, 0b010), (0, 0b100), (0, 0b001)]
    assert scene.why("slot>(core,gpu)").resource == "gpu"


def test_shares_are_packed_onto_few_gpus_and_a_shared_gpu_is_not_given_whole():
    scene = Scene(copies(with_gpus(gpu(0), gpu(1)), 2))
    shares = [scene.start(f"slot>(core,gpu-memory[{size}])") for size in (30, 20, 10, 20)]
    assert [(a.grants[0].rank, a.grants[0].slots[0].gpus) for a in shares] == [
        (0, 0b01),
        (0, 0b10),
        (0, 0b01),
        (0, 0b10),
    ]
    scene.state.release(shares[0])
    assert scene.state.free(0).shares == ((0, 30 * GB), (1, 0))
    assert scene.match("slot[3]>(core,gpu)") is None
    scene.state.release(shares[2])
    assert scene.match("slot[3]>(core,gpu)") is not None


def test_the_shares_of_one_job_fill_one_gpu_before_the_next():
    grant = Scene(with_gpus(gpu(0), gpu(1), gpu(2))).grant("slot[5]>gpu-memory[10]")
    assert sorted(size for _, size in grant.gpu_shares) == [10 * GB, 40 * GB]


def test_a_share_joins_a_shared_gpu_though_another_node_is_fuller():
    scene = Scene(copies(with_gpus(gpu(0), gpu(1)), 2))
    scene.start("slot>(core[7],gpu)")
    assert [scene.grant(f"slot>(core[{n}],gpu-memory[5])").rank for n in (2, 1)] == [1, 1]


def test_a_share_lies_on_one_gpu():
    refusal = Scene(with_gpus(gpu(0), gpu(1))).why("slot>gpu-memory[41]")
    assert (refusal.resource, refusal.wanted, refusal.available) == ("gpu-memory", 41 * GB, 40 * GB)


def test_an_exclusive_process_gpu_is_shared_through_mps():
    scene = Scene(with_gpus(gpu(0, exclusive_process=True)), mps=True)
    assert [scene.grant("slot>gpu-memory[20]").gpu_shares for _ in "ab"] == [((0, 20 * GB),)] * 2


def test_an_exclusive_process_gpu_is_not_shared_otherwise():
    scene = Scene(with_gpus(gpu(0, exclusive_process=True), gpu(1)))
    assert scene.grant("slot>gpu-memory[40]").gpu_shares == ((1, 40 * GB),)
    assert scene.match("slot>gpu-memory[1]") is None
    assert scene.grant("slot>gpu").gpus == 0b01


@pytest.mark.parametrize(
    ("asked", "name", "fits"),
    [
        ("a100", "NVIDIA A100-SXM4-40GB", True),
        ("A100 SXM4", "NVIDIA A100-SXM4-40GB", True),
        ("MI250", "AMD Instinct MI250X", True),
        ("A10", "NVIDIA A100-SXM4-40GB", False),
        ("H200", "NVIDIA GH200 480GB", False),
        ("A100", None, False),
    ],
)
def test_a_model_is_any_part_of_the_name(asked, name, fits):
    assert Scene(with_gpus(gpu(0, model=name))).ever("slot>gpu", gpu=GpuFilter(asked)) == fits


@pytest.mark.parametrize(
    ("name", "reported", "advertised"),
    [
        ("NVIDIA H100 80GB HBM3", 81559, 80),
        ("NVIDIA H100 PCIe", 81559, 80),
        ("NVIDIA H200", 143771, 141),
        ("NVIDIA A10", 23028, 24),
        ("Tesla T4", 15109, 16),
        ("NVIDIA GeForce RTX 4090", 24564, 24),
        ("NVIDIA GH200 480GB", 97871, 96),
    ],
)
def test_a_gpu_meets_its_advertised_size_and_no_more(name, reported, advertised):
    scene = Scene(with_gpus(gpu(0, model=name, memory=reported * MB)))
    assert scene.ever("slot>gpu", gpu=GpuFilter(min_memory=advertised * GB))
    assert not scene.ever("slot>gpu", gpu=GpuFilter(min_memory=(advertised + 1) * GB))


def test_a_job_with_no_filter_leaves_the_largest_gpu_for_one_that_needs_it():
    scene = Scene(with_gpus(gpu(0, memory=80 * GB), gpu(1)))
    assert scene.grant("slot>gpu").gpus == 0b10
    assert scene.grant("slot>gpu-memory[1]", gpu=GpuFilter(min_memory=80 * GB)).gpu_shares


def test_the_filter_chooses_among_the_gpus_and_slices_of_one_node():
    scene = Scene(cluster(with_gpus(gpu(0, model="T4"), gpu(1), gpu(2, "1g.5gb", "3g.20gb"))))
    assert scene.grant("slot>gpu", gpu=GpuFilter("A100")).gpus == 0b10
    assert scene.grant("slot>mig", gpu=GpuFilter(min_memory=20 * GB)).slices == 0b10
    assert scene.why("slot>gpu", gpu=GpuFilter("H100")).cause == "gpu_filter"


def test_under_mps_a_gpu_with_48_shares_is_full_and_the_next_takes_over():
    scene = Scene(with_gpus(gpu(0), gpu(1), cores=128), mps=True)
    first = scene.grant("slot[50]>gpu-memory[100MB]")
    assert sorted(size // (100 << 20) for _, size in first.gpu_shares) == [2, 48]

    refusal = scene.why("slot[47]>gpu-memory[100MB]")

    assert (refusal.resource, refusal.wanted, refusal.available) == ("mps-client", 47, 46)
    assert Scene(with_gpus(gpu(0), cores=128)).match("slot[100]>gpu-memory[100MB]")


def test_unified_memory_is_booked_once_whoever_asks_for_it():
    scene = Scene(with_gpus(gpu(0, unified_memory=True, memory=64 * GB)))
    scene.start("slot>(core,memory[30])")
    share = scene.start("slot>(memory[4],gpu-memory[20])")
    assert scene.state.free(0).shares == ((0, 10 * GB),)

    refusal = scene.why("slot>(memory[6],gpu-memory[6])")

    assert (refusal.resource, refusal.wanted, refusal.available) == ("memory", 12 * GB, 10 * GB)
    scene.state.release(share)
    assert scene.match("slot>gpu", gpu=GpuFilter(min_memory=35 * GB)) is None
    scene.start("slot>gpu", gpu=GpuFilter(min_memory=34 * GB))
    assert scene.state.free(0).memory == 0
