"""Booking, outages, refusals and stored allocations."""

from dataclasses import replace

import pytest

from skerry.jobspec.constraint import Constraint
from skerry.jobspec.errors import FormatError
from skerry.scheduler.match.free import BookingError
from skerry.scheduler.match.record import from_record, to_record
from skerry.scheduler.match.state import State
from skerry.scheduler.model.allocation import Allocation
from skerry.scheduler.model.cluster import Cluster
from skerry.scheduler.model.inventory import Core
from tests.scheduler.match.build import GB, Scene, cluster, copies, gpu, machine, with_gpus


def test_a_double_booking_raises_and_books_nothing():
    scene = Scene(copies(machine(2), 2))
    both = scene.match("node[2]>slot>core")
    scene.state.take(Allocation(both.grants[1:]))
    with pytest.raises(BookingError):
        scene.state.take(both)
    with pytest.raises(BookingError):
        scene.state.release(both)
    assert [scene.state.free(rank).cores for rank in (0, 1)] == [0b11, 0b10]


def test_a_wide_job_leaves_a_node_that_was_drained_under_it_drained():
    scene = Scene(copies(machine(4), 4))
    wide = scene.start("node[4]>slot>core[4]")
    scene.state.set_available(2, False)
    scene.state.release(wide)
    assert [grant.rank for grant in scene.start("node[1-]>slot>core[4]").grants] == [0, 1, 3]


def test_memory_cannot_be_booked_twice_either():
    scene = Scene(machine(2, memory=4))
    (grant,) = scene.start("slot>(core,memory[3])").grants
    with pytest.raises(BookingError):
        scene.state.take(Allocation((grant._replace(cores=0b10),)))


def test_a_copy_goes_its_own_way():
    scene = Scene(machine(2))
    copy = scene.state.copy()
    scene.start("slot>core")
    scene.state.set_available(0, False)
    assert (copy.totals().cores, scene.state.totals().cores) == (2, 0)


@pytest.mark.parametrize("text", ["slot>(core,gpu)", "slot>node", "slot>gpu-memory[1]"])
def test_a_gpu_withdrawn_while_held_stays_out_until_it_is_restored(text):
    scene = Scene(machine(2, 1))
    holder = scene.start(text)
    scene.state.withdraw(0, gpus=1)
    assert scene.match("slot>gpu-memory[1]") is None
    scene.state.release(holder)
    assert scene.why("slot>gpu").cause == "withdrawn"
    whole = scene.start("slot>node")
    scene.state.restore(0, gpus=1)
    assert (whole.grants[0].gpus, scene.state.free(0).gpus) == (0, 0)
    scene.state.release(whole)
    assert scene.grant("slot>gpu").gpus == 1


@pytest.mark.parametrize("whole", ["slot>node", "slot>socket"])
def test_withdrawn_memory_is_not_offered_and_its_holder_keeps_it(whole):
    scene = Scene(machine(4, memory=16))
    holder = scene.start("slot>(core,memory[12])")
    scene.state.withdraw_memory(0, 10 * GB)
    assert (scene.match("slot>(core,memory[1])"), bool(scene.match("slot>core"))) == (None, True)
    scene.state.emptied().take(holder)  # as plans of the future do
    scene.state.release(holder)
    refusal = scene.why("slot>(core,memory[7])")
    assert (refusal.never, refusal.cause, refusal.available) == (False, "withdrawn", 6 * GB)

    everything = scene.start(whole)
    assert everything.grants[0].memory == 6 * GB
    scene.state.withdraw_memory(0, 4 * GB)
    scene.state.release(everything)
    assert (scene.state.free(0).memory, scene.state.totals().nodes) == (12 * GB, 1)


def test_a_job_that_needs_a_drained_node_waits_and_one_that_needs_more_is_refused():
    scene = Scene(copies(machine(8, 4), 2))
    scene.state.set_available(1, False)
    waits = scene.why("node[2]>slot>core")
    assert (waits.never, waits.cause, waits.ranks) == (False, "drained", {"drained": 0b10})
    assert (waits.nodes_needed, waits.nodes_fitting) == (2, 1)
    never = scene.why("slot>gpu[5]")
    assert (never.never, never.resource, never.wanted, never.available) == (True, "gpu", 5, 4)


def test_each_node_is_counted_under_its_first_cause():
    scene = Scene(cluster(machine(2), *[machine(8)] * 6))

    def on(rank):
        return {"constraint": Constraint("ranks", (), (str(rank),))}

    scene.state.set_available(1, False)
    scene.start("slot>node", **on(2))
    scene.start("slot>core[7]", **on(3))
    scene.start("slot>core[5]", **on(4))
    refusal = scene.why("node[2]>slot>core[4]", **on("0-5"))
    causes = {"constraint": 1, "too_small": 1, "drained": 1, "exclusive": 1, "busy": 2}
    assert (refusal.nodes, refusal.nodes_needed, refusal.nodes_fitting) == (causes, 2, 1)
    assert refusal.nearest == (4, "busy", ("core", 4, 3, "node"))


def test_slots_that_may_go_anywhere_are_short_in_all_or_else_scattered():
    scene = Scene(copies(machine(4), 2))
    scene.start("node[2]>slot>core")
    short, scattered = scene.why("slot[7]>core"), scene.why("slot[3]>core[2]")
    assert (short.resource, short.wanted, short.available, short.per) == ("core", 7, 6, "cluster")
    assert (scattered.resource, scattered.wanted, scattered.available) == ("slot", 3, 2)


def test_a_type_that_the_graph_lacks_is_named():
    refusal = Scene(machine()).why("node>slot>(core,fpga)")
    assert (refusal.cause, refusal.resource, refusal.per) == ("unknown_type", "fpga", "node")


def test_a_stored_job_keeps_its_own_hardware_when_everything_is_renumbered():
    before = with_gpus(gpu(0), gpu(1), gpu(2, "1g.5gb", "2g.10gb"), cores=4)
    scene = Scene(before, "high")
    record = to_record(scene.start("slot>(core[3],gpu[2],mig-2g.10gb)"), scene.cluster)
    survivors = gpu(0, uuid="GPU-1"), replace(before.gpus[2], slices=before.gpus[2].slices[1:])
    after = replace(before, cores=(Core(0, (2,), 0, 0), Core(1, (9,), 0, 0)), gpus=survivors)
    changed = Cluster.of([("new", before), ("node0", after)])
    (grant,) = from_record(record, changed).grants
    assert (grant.rank, grant.cores, grant.gpus, grant.slices) == (1, 0b1, 0b1, 0b1)
    assert from_record(record, Cluster.of([("other", before)])).grants == ()


def test_stored_jobs_are_taken_back_though_the_memory_has_shrunk():
    scene = Scene(machine(4, memory=16))
    records = [to_record(scene.start("slot>(core,memory[8])"), scene.cluster) for _ in range(2)]
    smaller = cluster(machine(4, memory=12))
    state, restored = State(smaller), [from_record(record, smaller) for record in records]
    for allocation in restored:
        state.take(allocation)
    assert state.free(0).memory == 0
    state.release(restored[0])
    assert state.free(0).memory == 4 * GB


def test_a_record_from_a_newer_release_is_refused():
    with pytest.raises(FormatError, match="format 2"):
        from_record({"version": 2}, cluster())


def test_parts_that_fit_only_one_at_a_time_are_refused_together():
    text = "slot:a[{}]>core[3],slot:b[{}]>core[2]"
    assert Scene(copies(machine(4), 2)).why(text.format(2, 1) + ",slot:c>memory").resource == "core"
    assert Scene(copies(machine(4), 3)).why(text.format(3, 1)).cause == "together"
    assert Scene(copies(machine(4), 900)).why(text.format(800, 300)).cause == "search_limit"
