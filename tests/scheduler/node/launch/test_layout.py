"""Where tasks go, on machines that we lack: read from the plans that a shepherd would get."""

from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from skerry.jobspec.model import Affinity
from skerry.scheduler.model.allocation import Grant, Slot
from skerry.scheduler.model.inventory import Gpu, MigSlice
from skerry.scheduler.node.launch.layout import LayoutError, task_counts
from skerry.scheduler.node.launch.plan import PlanSettings
from tests.scheduler.node.rig import grant, job, machine, nvidia, plans_for, task, vertex

PER_TASK = {"cpu_affinity": Affinity("per-task"), "gpu_affinity": Affinity("per-task")}
FOUR_GPUS = machine(gpus=map(nvidia, range(4)))
TWO_NODES = [grant(1, 2), grant(1, 2, rank=1)]


def counts(launch):
    return list(task_counts(launch.jobspec, launch.allocation, launch.hosts))


def plans(launch):
    return plans_for(launch, PlanSettings(Path("/state"), pinned=True, grace=5, kept_limit=1))


def bindings(launch):
    tasks = plans(launch)[0]["tasks"]
    return [(sorted(one["cpus"]), one["variables"]["CUDA_VISIBLE_DEVICES"]) for one in tasks]


def ranks(taskmap):
    launch = job("true", grants=TWO_NODES, on=FOUR_GPUS, taskmap=taskmap)
    return [[one["rank"] for one in plan["tasks"]] for plan in plans(launch)]


@given(st.lists(st.integers(1, 5), min_size=1, max_size=5), st.integers(1, 60))
def test_a_total_is_dealt_one_task_at_a_time(slots, total):
    expected, room = [0] * len(slots), [0] * len(slots)
    while sum(expected) < total:
        room = room if any(room) else list(slots)
        for node in sorted(range(len(slots)), key=lambda node: -slots[node]):
            if room[node] and sum(expected) < total:
                room[node] -= 1
                expected[node] += 1
    grants = [grant(*(1 << n for n in range(k)), rank=rank) for rank, k in enumerate(slots)]
    assert counts(job(task("true", "total", total), grants=grants)) == expected


def test_a_huge_total_is_counted_without_being_laid_out():
    assert counts(job(task("true", "total", 10**12), grants=TWO_NODES)) == [10**12 // 2] * 2


def test_each_entry_runs_in_its_own_slots():
    grants = [grant(Slot("sim", 0b0110, 0b1000), Slot("io", 0b0001))]
    launch = job(task(["a"], slot="io"), task(["b"], slot="sim"), grants=grants, on=FOUR_GPUS)
    assert bindings(launch) == [([0, 1, 2, 4, 5, 6], "3")] * 2
    apart = job(*launch.jobspec.tasks, grants=grants, on=FOUR_GPUS, **PER_TASK)
    assert bindings(apart) == [([0, 4], "-1"), ([1, 2, 5, 6], "3")]
    assert [one["argv"] for one in plans(apart)[0]["tasks"]] == [["a"], ["b"]]


@pytest.mark.parametrize(
    ("entry", "held", "expected"),
    [
        (task("x"), grant((1, 4), (2, 1)), [([0, 4], "2"), ([1, 5], "0")]),
        (task("x", count=2), grant((3, 1)), [([0, 4], "0"), ([1, 5], "0")]),
        (task("x", count=2), grant((1, 7)), [([0, 4], "0"), ([0, 4], "1,2")]),
        (task("x"), grant((0, 1), (0, 2), cores=3), [([0, 4], "0"), ([1, 5], "1")]),
        (
            task("x"),
            grant(1, 2, cores=15, gpus=15, exclusive=True),
            [([0, 1, 4, 5], "0,1"), ([2, 3, 6, 7], "2,3")],
        ),
    ],
    ids=["own slot", "split cores", "split GPUs", "slots without cores", "exclusive node"],
)
def test_per_task_affinity_gives_whole_cores_and_its_own_gpus(entry, held, expected):
    assert bindings(job(entry, grants=[held], on=FOUR_GPUS, **PER_TASK)) == expected


def test_an_even_split_pairs_cores_with_the_gpus_near_them():
    crossed = machine(2, [nvidia(0, near_cores=(1,)), nvidia(1, near_cores=(0,))])
    launch = job("x", grants=[grant((3, 3))], on=crossed, per_resource=("node", 2), **PER_TASK)
    assert bindings(launch) == [([0, 2], "1"), ([1, 3], "0")]


def test_tasks_on_isolated_cores_get_one_each_without_asking():
    isolated = replace(machine(), cores=tuple(replace(c, isolated=True) for c in machine().cores))
    assert bindings(job("x", grants=[grant(4, 8)], on=isolated)) == [([2, 6], "-1"), ([3, 7], "-1")]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [("core", 8), ("gpu", 6), ("socket", 6), ("numanode", 6), ("node", 2), ("ssd", 12)],
)
def test_tasks_are_counted_by_the_resources_in_their_slots(kind, expected):
    request = vertex("slot", 2, vertex("core"), vertex("ssd", 3), label="task")
    entry = task("x", "per_resource", 2, resource=kind)
    launch = job(entry, grants=[grant((7, 1), (8, 6))], on=FOUR_GPUS, resources=request)
    assert counts(launch) == [expected] == [len(bindings(launch))]


def test_a_slot_that_spans_nodes_has_tasks_on_each():
    request = vertex("slot", 1, vertex("node", 2, vertex("core", 2)), label="task")
    for entry in task("x", "per_resource", resource="node"), task("x", "total", 2):
        assert counts(job(entry, grants=[grant(3), Grant(1, 3)], resources=request)) == [1, 1]


def test_the_per_resource_option_replaces_the_count():
    grants = [grant(7), grant(1, rank=1)]
    assert counts(job("x", grants=grants, per_resource=("core", 2))) == [6, 2]
    assert counts(job("x", grants=grants, per_resource=("node", 3))) == [3, 3]


def test_task_maps_number_the_tasks():
    assert ranks(None) == ranks(("cyclic", "2")) == [[0, 1], [2, 3]]
    assert ranks(("cyclic", "")) == [[0, 2], [1, 3]]
    assert ranks(("manual", "0,3;1-2")) == [[0, 3], [1, 2]]


def test_maps_are_reused_in_turn():
    maps = {
        "cpu_affinity": Affinity("map", ((5,), (0, 4))),
        "gpu_affinity": Affinity("map", ((3, 2),)),
    }
    launch = job(task("x", count=3), grants=[grant((3, 12))], on=FOUR_GPUS, **maps)
    assert bindings(launch) == [([5], "3,2"), ([0, 4], "3,2"), ([5], "3,2")]


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"taskmap": ("manual", "0-2;3")}, "puts 3 tasks on node0, which runs 2"),
        ({"taskmap": ("manual", "0;1;2-3")}, "names node 2, but the job has 2"),
        ({"cpu_affinity": Affinity("map", ((2,),))}, "CPUs 2, but on node0 the job has 0-1,4-5"),
        ({"gpu_affinity": Affinity("map", ((1,),))}, "GPUs 1, but on node0 the job has none"),
        ({"grants": [grant((0, 1))]}, "no core on node0"),
        ({"per_resource": ("node", 5000)}, "over the limit of 4096"),
    ],
)
def test_a_layout_that_cannot_work_is_counted_and_then_explained(options, said):
    launch = job("x", on=FOUR_GPUS, **{"grants": TWO_NODES} | options)
    assert sum(counts(launch)) > 0
    with pytest.raises(LayoutError, match=said):
        plans(launch)


AMD = [Gpu(0, "amd", 1), Gpu(1, "amd", 0), Gpu(2, "amd", 2)]
MIG = [
    nvidia(0),
    nvidia(1, mig_mode=True, slices=(MigSlice("MIG-a", "1g"), MigSlice("MIG-b", "1g"))),
]
MIXED = [nvidia(0), Gpu(1, "amd", 0)]
SHARE = grant((1, 2), gpus=0, gpu_shares=((1, 1 << 30),))


@pytest.mark.parametrize(
    ("gpus", "held", "options", "expected"),
    [
        ([nvidia(1), nvidia(3)], grant((1, 8)), {}, {"CUDA": "3", "UUIDS": "GPU-3a"}),
        ([nvidia(1)], SHARE, {}, {"CUDA": "1", "UUIDS": "GPU-1a"}),
        ([nvidia(1)], SHARE, {"gpu_uuids": True}, {"CUDA": "GPU-1a", "UUIDS": "GPU-1a"}),
        ([nvidia(0)], grant(1), {"gpu_affinity": Affinity("off")}, {"CUDA": "-1"}),
        (MIG, grant((1, 0, 2)), {}, {"CUDA": "MIG-b", "UUIDS": "MIG-b"}),
        (MIG, grant((1, 1)), {}, {"CUDA": "GPU-0a", "UUIDS": "GPU-0a"}),
        (AMD, grant((1, 5)), {}, {"ROCR": "1,2", "CUDA": "0,1"}),
        (AMD, grant(1), {}, {"ROCR": "-1", "CUDA": "-1"}),
        (MIXED, grant((1, 2)), {}, {"ROCR": "0", "HIP": "0", "CUDA": "-1"}),
        (MIXED, grant((1, 1)), {}, {"ROCR": "-1", "HIP": "-1", "CUDA": "0", "UUIDS": "GPU-0a"}),
    ],
)
def test_gpu_variables_suit_the_nodes_vendors(gpus, held, options, expected):
    stale = {"CUDA_VISIBLE_DEVICES": "7"}
    if any(gpu.vendor == "amd" for gpu in gpus):
        stale["HIP_VISIBLE_DEVICES"] = "7"
    (plan,) = plans(job("x", grants=[held], on=machine(gpus=gpus), environment=stale, **options))
    seen = plan["environments"][0] | plan["tasks"][0]["variables"]
    visible = {name.split("_")[0]: seen[name] for name in seen if name.endswith("VISIBLE_DEVICES")}
    assert visible | {"UUIDS": seen["SKERRY_GPU_UUIDS"]} == {"UUIDS": ""} | expected


def test_jobs_that_land_on_the_same_slot_keep_their_own_options_and_machines():
    held = [grant((1, 1))]
    assert bindings(job("x", grants=held, on=FOUR_GPUS)) == [([0, 4], "0")]
    assert bindings(job("x", grants=held, on=FOUR_GPUS, gpu_uuids=True)) == [([0, 4], "GPU-0a")]
    assert bindings(job("x", grants=held, on=machine(2, [nvidia(0)]))) == [([0, 2], "0")]
    assert len(bindings(job(task("x", count=2), grants=held, on=FOUR_GPUS))) == 2


@pytest.mark.parametrize(
    ("driver", "seen"), [("565.57.01", ["MIG-a", "MIG-b"]), ("570.86.15", ["MIG-a,MIG-b"] * 2)]
)
def test_tasks_get_their_own_slice_where_the_driver_would_show_them_only_the_first(driver, seen):
    node = replace(machine(gpus=MIG), nvidia_driver=driver)
    launch = job("x", grants=[grant((1, 0, 1), (2, 0, 2))], on=node)

    assert [devices for _, devices in bindings(launch)] == seen


@pytest.mark.parametrize(
    ("entry", "slots", "affinity", "expected"),
    [
        (task("x"), (3, 12), Affinity(), ["2", "2"]),
        (task("x", count=2), (7,), Affinity("per-task"), ["1", "2"]),
        (task("x", count=3), (1,), Affinity(), ["1", "1", "1"]),
        (task("x"), (3, 12), Affinity("map", ((0, 4, 1, 2), (3, 7))), ["3", "1"]),
        (task("x"), (3, 12), Affinity("map", ((0, 1, 2, 3),)), ["2", "2"]),
        (task("x"), (7,), Affinity("off"), ["3"]),
        (task("x"), (7,), Affinity(), [None]),
    ],
)
def test_a_tasks_threads_are_its_share_of_the_cores(entry, slots, affinity, expected):
    copied = {"OMP_NUM_THREADS": "9", "SKERRY_DEFAULTS": "OMP_NUM_THREADS=9"}
    held = [grant(*slots)]
    (plan,) = plans(
        job(entry, grants=held, on=machine(), cpu_affinity=affinity, environment=copied)
    )
    seen = [plan["environments"][0] | one["variables"] for one in plan["tasks"]]
    assert [one.get("OMP_NUM_THREADS") for one in seen] == expected
