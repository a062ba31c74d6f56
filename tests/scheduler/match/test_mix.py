"""How `pack` uses the mix of running GPU jobs."""

import random

import pytest

from benchmarks import alibaba, packing, packing_locality
from benchmarks.packing_mixes import STREAMS
from skerry.scheduler.match.mix import Demand
from skerry.scheduler.match.request import CORE, GPU
from skerry.scheduler.match.state import State
from skerry.scheduler.model.allocation import Allocation, Grant
from tests.needs import shared
from tests.scheduler.core.bench import Bench
from tests.scheduler.match.build import GB, Scene, cluster, copies, machine, request

ELSEWHERE = machine(64, 8, memory=512)  # the last node, on which the mix runs


def scene_with(nodes, *running):
    """Start those jobs on one more node, and then drain it."""
    scene = Scene(cluster(*nodes, ELSEWHERE))
    for text in running:
        scene.state.take(scene.matcher.match(request(text), scene.state, 1 << len(nodes)))
    scene.state.set_available(len(nodes), False)
    return scene


def hold(scene, *grants):
    for grant in grants:
        scene.state.take(Allocation((grant,)))


def any_job(rng):
    device = rng.choice(["", ",gpu", ",gpu", ",gpu[2]", f",gpu-memory[{rng.randint(1, 39)}]"])
    outer = rng.choice(["slot", "slot", "slot[2]", "node[2]>slot"])
    return f"{outer}>(core[{rng.randint(1, 6)}],memory[{rng.randint(1, 12)}]{device})"


@pytest.mark.parametrize(("running", "rank"), [((), 0), (["slot>(core[4],gpu)"], 1)])
def test_a_cpu_job_leaves_a_gpu_the_cores_that_gpu_jobs_have_needed(running, rank):
    scene = scene_with([machine(5, 1), machine(16, 1)], *running)
    hold(scene, Grant(0, 0b1), Grant(1, 0b1))
    assert scene.grant("slot>core[2]").rank == rank


@pytest.mark.parametrize(("gigabytes", "rank"), [(1, 0), (30, 1)])
def test_it_leaves_their_memory_too(gigabytes, rank):
    nodes = [machine(8, 1, memory=32), machine(9, 1, memory=64)]
    scene = scene_with(nodes, f"slot>(core,gpu,memory[{gigabytes}])")
    assert scene.grant("slot>(core,memory[16])").rank == rank


def test_a_light_job_takes_the_gpu_that_a_heavy_one_could_not_feed():
    scene = scene_with([machine(16, 1), machine(4, 2)], "slot>(core[12],gpu)", "slot>(core,gpu)")
    assert scene.grant("slot>(core,gpu)").rank == 1
    assert scene.grant("slot>(core[12],gpu)").rank == 0


def test_a_share_leaves_a_gap_that_other_shares_fill_rather_than_the_smallest():
    scene = scene_with([machine(8, 1)] * 2, "slot>gpu-memory[15]", "slot>(core,gpu)")
    hold(
        scene, Grant(0, 0b1, gpu_shares=((0, 20 * GB),)), Grant(1, 0b11, gpu_shares=((0, 15 * GB),))
    )
    assert scene.grant("slot>gpu-memory[10]").rank == 1  # It leaves 15 there, and not 10.


@pytest.mark.parametrize(("other", "rank"), [("core[2]", 1), ("core[40]", 0), ("(core,gpu[4])", 0)])
def test_the_fullest_node_is_taken_while_cores_are_scarcer_or_most_gpus_go_together(other, rank):
    scene = scene_with([machine(5, 1), machine(16, 1)], "slot>(core[4],gpu)", f"slot>{other}")
    hold(scene, Grant(0, 0b1), Grant(1, 0b1))
    assert scene.grant("slot>core[2]").rank == rank


@pytest.mark.parametrize(("gpus", "empty", "rank"), [(2, 0, 0), (2, 20, 1), (1, 0, 1)])
def test_emptier_nodes_are_left_to_empty_while_jobs_of_several_gpus_lack_any(gpus, empty, rank):
    nodes = [machine(5, 1), machine(16, 2), *[machine(64, 8)] * empty]
    scene = scene_with(nodes, *["slot>(core[4],gpu)"] * 4, f"slot>(core,gpu[{gpus}])")
    hold(scene, Grant(0, 0b1), Grant(1, 0b1))
    assert scene.grant("slot>core[2]").rank == rank


def test_what_has_ended_is_forgotten():
    scene = Scene(cluster(machine(5, 1), machine(16, 1)))
    heavy = scene.start("slot>(core[4],gpu)")
    scene.state.release(heavy)
    assert scene.grant("slot>core[2]").rank == 0


def test_equal_jobs_fill_one_node_after_another():
    scene = Scene(copies(machine(44, 4), 3))
    assert [scene.grant("slot>(core[12],gpu)").rank for _ in range(9)] == [0] * 3 + [1] * 3 + [
        2
    ] * 3


def test_a_few_gpu_jobs_do_not_spread_cpu_jobs_over_a_large_cluster():
    scene = Scene(copies(machine(16, 4), 1000))
    scene.start("slot>(core[4],gpu)")
    assert {scene.grant("slot>core[4]").rank for _ in range(39)} == set(range(10))


def test_the_last_empty_nodes_are_kept_for_jobs_of_several_gpus():
    def opens_a_node(empty):
        running = ["slot>(core[4],gpu)"] * 4 + ["slot>(core[4],gpu[4])"]
        scene = scene_with([machine(17, 4)] * 8 + [machine(40, 4)] * empty, *running)
        hold(scene, *(Grant(rank, 0b1, gpus=0b1) for rank in range(8)))
        return scene.grant("slot>(core[16],gpu)").rank >= 8

    assert opens_a_node(empty=40) and not opens_a_node(empty=1)


def test_a_node_that_loses_less_is_passed_over_if_the_slot_would_be_scattered_there():
    scene = scene_with([machine(8, 2, sockets=2)] * 2, "slot>(core[4],gpu)")
    hold(scene, Grant(0, 0b0111_0111), Grant(1, 0b1111_0000))
    assert scene.grant("slot>core[2]").rank == 1


def test_a_cpu_job_is_not_sent_to_strand_a_gpu_for_the_sake_of_its_own_locality():
    scene = scene_with([machine(8, 2, sockets=2)] * 7, "slot>(core[4],gpu)")
    hold(scene, *(Grant(rank, 0b0111_0111, gpus=0b11) for rank in range(6)), Grant(6, 0b1111, 0b1))
    assert scene.grant("slot>core[2]").rank == 0


def test_a_share_is_not_moved_to_a_node_where_its_cores_would_be_distant():
    scene = scene_with([machine(8, 2, sockets=2)] * 2, "slot>gpu-memory[15]", "slot>(core,gpu)")
    hold(
        scene,
        Grant(0, 0b1111_0001, gpu_shares=((0, 20 * GB),)),
        Grant(1, 0b0000_1111, gpu_shares=((0, 15 * GB),)),
    )
    assert scene.grant("slot>gpu-memory[10]").rank == 0


def test_the_mix_decides_where_a_job_goes_and_never_whether():
    rng, scene = random.Random(1), Scene(copies(machine(16, 4, sockets=2, memory=48), 12))
    running, moved = [], 0
    for _ in range(1000):
        text = any_job(rng)
        found, plain = scene.match(text), scene.matcher.match(request(text), scene.state)
        assert (found is None) == (plain is None), text
        moved += found != plain
        if found:
            scene.state.take(found)
            running.append(found)
        if not found or rng.random() < 0.3:
            scene.state.release(running.pop(rng.randrange(len(running))))
    assert moved > 20


def test_the_weights_follow_from_what_runs_whatever_came_before():
    rng, scene = random.Random(2), Scene(copies(machine(16, 4, memory=48), 40))
    running, demand, most = [], Demand.of({CORE: 3, GPU: 1}), 0
    for step in range(600):
        if found := scene.match(any_job(rng)):
            scene.state.take(found)
            running.append(found)
        if running and rng.random() < (0.2 if step < 300 else 0.9):
            scene.state.release(running.pop(rng.randrange(len(running))))
        most = max(most, len(scene.state.mix.counts))
        if step % 10 == 0:
            fresh = State(scene.cluster)
            for allocation in rng.sample(running, len(running)):
                fresh.take(allocation)
            ours, theirs = scene.state.mix.worth(), fresh.mix.worth()
            assert ours.weights == theirs.weights
            assert scene.state.mix.stands_aside == fresh.mix.stands_aside
            assert all(ours.loss(demand, a) == theirs.loss(demand, a) for a in fresh.index.free)
    assert most > 64, "some kinds must have been left out"


def test_neither_a_restart_nor_asking_why_changes_a_placement():
    rng, running = random.Random(3), []
    scene = Scene(copies(machine(16, 4, sockets=2, memory=48), 12))
    for step in range(300):
        text = any_job(rng)
        scene.why(any_job(rng))
        if step % 20 == 0:
            scene.state.set_available(rng.randrange(12), rng.random() < 0.5)
            scene.state.withdraw(rng.randrange(12), gpus=1 << rng.randrange(4))
        restarted = Scene(scene.cluster)
        restarted.state.adopt(scene.state.outages)
        for allocation in rng.sample(running, len(running)):
            restarted.state.take(allocation)
        found = scene.match(text)
        assert found == restarted.match(text), text
        if found:
            scene.state.take(found)
            running.append(found)
        if not found or rng.random() < 0.3:
            scene.state.release(running.pop(rng.randrange(len(running))))


def test_a_copy_learns_apart_from_its_original():
    scene = Scene(copies(machine(8, 2), 2))
    twin = scene.state.copy()
    twin.take(scene.match("slot>(core,gpu)"))
    assert twin.mix.worth().weights and not scene.state.mix.worth().weights


def test_a_job_that_runs_into_a_reservation_is_placed_by_the_mix_too():
    bench = Bench(cluster(*[machine(5, 1)] * 30, machine(16, 1), machine(64, 8)))
    for _ in range(3):
        bench.submit("slot>(core[4],gpu)", 100)
    bench.submit("slot>(core[20],gpu[4])", 100)
    bench.submit("slot>(core[64],gpu[8])", 100)
    bench.submit("slot>core", 1000)  # beside a job that has its node's one GPU

    job = bench.submit("slot>core[2]", 1000)

    assert [grant.rank for grant in job.allocation.grants] == [30]


@pytest.fixture
def trace(monkeypatch):
    monkeypatch.setattr(alibaba, "FOLDER", shared("traces/openb_pod_list_default.csv").parent)


@pytest.mark.parametrize(
    ("mix", "least"),
    [
        ("default", 95.0),
        pytest.param("memory", 93.0, marks=pytest.mark.slow),
        pytest.param("multigpu50-churn110", 93.5, marks=pytest.mark.slow),
    ],
)
def test_on_alibabas_trace_this_percentage_of_the_gpus_is_allocated(trace, mix, least):
    assert packing.allocated(STREAMS[mix](42), packing.Matched()) >= least


@pytest.mark.slow
def test_the_mix_leaves_no_more_jobs_with_distant_cores_than_the_order_alone(trace):
    tasks = STREAMS["default"](42).tasks
    ours, plain = (packing_locality.at_loads(tasks, by_mix=each) for each in (True, False))
    assert all(own[0] <= other[0] for own, other in zip(ours, plain, strict=True))
