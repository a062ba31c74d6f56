from dataclasses import replace

from skerry.scheduler.model.cluster import Pool
from skerry.scheduler.model.commands import Dismiss
from skerry.scheduler.model.events import (
    ClockTicked,
    GpuDrained,
    HardwareChanged,
    JobCanceled,
    JobsSubmitted,
    NodeCameUp,
    PartEnded,
    ScriptEnded,
    open_parts,
)
from tests.scheduler.core.bench import Bench, granted, lose, name
from tests.scheduler.match.build import GB, cluster, copies, gpu, machine, racks, with_gpus

ONE, GPU = "slot>core", "slot>(core,gpu)"


def test_an_owner_is_freed_only_after_every_job_below_it_at_any_depth():
    bench = Bench(machine(1))
    owners = [bench.submit(ONE, nested=True)]
    for _ in range(1100):  # deeper than Python recurses
        job = bench.job(ONE, nested=True, parent=owners[-1].id)
        bench.core.handle(JobsSubmitted([job]))
        bench.core.handle(ClockTicked(0))
        bench.core.outbox.clear()
        bench.core.next_tick()
        owners.append(job)
    waiting = bench.submit(ONE)

    bench.cancel(owners[0])
    bench.finish(*owners[:-1])
    assert {job.state for job in owners} == {"CLEANUP"} and waiting.state == "SCHED"
    bench.finish(owners[-1])

    assert {job.result for job in owners} == {"CANCELED"} and waiting.state == "RUN"


def test_a_script_that_ends_keeps_its_result_and_cancels_what_it_left():
    bench = Bench(machine(1))
    owner = bench.submit(ONE, nested=True)
    running, waiting = (bench.submit(ONE, parent=owner.id) for _ in range(2))

    bench.finish(owner)
    late = bench.submit(ONE, parent=owner.id)
    bench.let_stop()

    assert owner.result == "COMPLETED"
    assert {job.reason["instance"] for job in (running, waiting, late)} == {name(owner)}


def test_the_whole_of_a_shared_gpu_or_node_is_only_the_owners_part():
    bench = Bench(machine(8, 1))
    bench.submit(ONE)
    owner = bench.submit("slot>(core[2],memory[4GB],gpu-memory[10GB])", nested=True)

    grant = granted(bench, bench.submit("node[1]x>slot>(core,gpu)", parent=owner.id))

    assert (grant.cores, grant.memory, grant.exclusive) == (
        granted(bench, owner).cores,
        4 * GB,
        False,
    )
    assert (grant.gpus, grant.gpu_shares) == (0, ((0, 10 * GB),))


def test_an_instance_that_asked_for_no_memory_has_its_cores_part_of_the_one_around_it():
    bench = Bench(machine(8, memory=16))
    outer = bench.submit("slot>(core[4],memory[4GB])", nested=True)
    inner = bench.submit(ONE, nested=True, parent=outer.id)
    assert bench.table.nested[inner.id].scheduler.resources.state.free(0).memory == GB


def test_instances_that_asked_for_no_memory_divide_the_nodes_by_their_cores():
    bench = Bench(machine(8, memory=16))
    owners = [bench.submit(f"slot>core[{cores}]", nested=True) for cores in (2, 6)]

    inside = [bench.table.nested[owner.id].scheduler.resources for owner in owners]

    assert [each.state.free(0).memory for each in inside] == [4 * GB, 12 * GB]


def test_an_instance_has_its_owners_slices_and_pools_and_no_more():
    inventory = with_gpus(gpu(0, "1g.10gb", "1g.10gb", "2g.20gb"))
    bench = Bench(racks(inventory, 1, 1, pools=[Pool("licence", 9)]))
    owner = bench.submit("licence[2],slot>(core[4],mig-2g.20gb)", nested=True)
    inside = bench.table.nested[owner.id].explainer

    assert granted(bench, bench.submit("slot>(core,mig)", parent=owner.id)).slices == 0b100
    assert inside.why_refused(bench.job("licence[2],slot>core", parent=owner.id)) is None
    refusal = inside.why_refused(bench.job("licence[3],slot>core", parent=owner.id))
    assert refusal["message"].endswith(f"only what job {name(owner)} was granted")


def test_an_instance_outlives_a_node_that_its_script_is_not_on():
    bench = Bench(copies(machine(1), 3))
    bench.submit(ONE)
    owner = bench.submit("node[2]>slot>core", nested=True)
    bench.tell(PartEnded(open_parts(owner)[1], 0, None))
    near, far = (bench.submit(ONE, parent=owner.id) for _ in range(2))
    assert (near.open_ranks, far.open_ranks) == ({1}, {2})

    lose(bench, 2)
    later = bench.submit(ONE, parent=owner.id)
    assert (owner.state, far.reason["code"], later.state) == ("RUN", "node_lost", "SCHED")
    bench.tell(NodeCameUp(2))
    assert later.open_ranks == {2}
    lose(bench, 1)
    bench.let_stop()

    assert (owner.reason["code"], later.result) == ("node_lost", "CANCELED")


def test_a_failed_or_vanished_gpu_is_not_handed_out_inside_either():
    before = machine(4, 3)
    bench = Bench(before)
    owner = bench.submit("slot>(core[4],gpu[3])", nested=True)

    bench.tell(GpuDrained(0, "GPU-0", "it fell off the bus"))
    after = cluster(replace(before, gpus=before.gpus[:2]))
    bench.tell(HardwareChanged(after))
    first, second = (bench.submit(GPU, parent=owner.id) for _ in range(2))

    assert (granted(bench, first).gpus, second.state) == (0b010, "SCHED")


def test_a_refused_submission_neither_prolongs_nor_fails_the_wait_of_a_script():
    bench = Bench(machine(2))
    owner = bench.submit("slot>core[2]", nested=True, waits=True)
    last = bench.submit(ONE, parent=owner.id)
    (part,) = open_parts(owner)
    bench.tell(ScriptEnded(part, 0, 0))
    refused = [bench.job(ONE, parent=owner.id, after=[(s, last)]) for s in ("afterany", "afterok")]

    bench.handle(JobsSubmitted(refused))
    bench.handle(JobCanceled(refused[1].id, 0, 0, "root"))
    bench.handle(PartEnded(open_parts(last)[0], 0, 0))
    bench.core.retract(refused)

    assert Dismiss(part, "") in bench.tell()


def test_a_script_from_before_the_implied_wait_cancels_its_jobs_and_says_so():
    bench = Bench(machine(1))
    owner = bench.submit(ONE, nested=True)
    job = bench.submit(ONE, parent=owner.id, name="left")

    bench.finish(owner)  # Its shepherd tells of nothing but its end.
    bench.let_stop()

    assert (owner.result, job.result) == ("COMPLETED", "CANCELED")
    assert owner.notes[0].endswith(f"1 job was canceled: {name(job)} (left)")
