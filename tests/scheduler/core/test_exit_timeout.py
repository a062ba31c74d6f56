"""Across nodes, exit-timeout is judged only on what could be heard."""

from skerry.scheduler.core.core import StoredState
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.events import (
    NodeCameUp,
    NodeWentDown,
    PartAtBarrier,
    PartEnded,
    PartExited,
    open_parts,
)
from tests.scheduler.core.bench import Bench
from tests.scheduler.match.build import copies, machine


def half_ended(now=0):
    """Its first part ended at 0, and the core hears of that `now`."""
    bench = Bench(copies(machine(1), 2))
    job = bench.submit("node[2]>slot>core")
    job.exit_timeout, bench.now = 30, now
    bench.tell(PartEnded(open_parts(job)[0], 0, 0))
    return bench, job


def test_it_waits_for_a_node_that_is_down_and_applies_once_that_is_back():
    bench, job = half_ended()

    bench.tell(NodeWentDown(1, "silent"))
    bench.advance(100)
    assert job.state == "RUN"
    bench.tell(NodeCameUp(1))
    bench.advance(131)

    assert job.reason["code"] == "exit_timeout"


def test_it_spares_a_part_that_only_copies_its_files():
    bench, job = half_ended()

    bench.tell(PartExited(open_parts(job)[0]))
    bench.advance(31)
    bench.finish(job)

    assert job.result == "COMPLETED"


def test_an_old_report_leaves_time_for_the_others_to_arrive():
    bench, job = half_ended(now=500)

    bench.advance(505)
    bench.finish(job)

    assert job.result == "COMPLETED"
    assert bench.core.next_tick() is None


def test_it_still_applies_after_a_restart():
    before, job = half_ended()
    job.exit_due = None  # as in format 2
    job.record = to_record(job.allocation, before.resources.cluster)
    bench = Bench(copies(machine(1), 2))

    bench.core.restore(StoredState([job], {}, {}, [], {}), 0)
    bench.advance(30)

    assert job.reason["code"] == "exit_timeout"


def on_three_nodes():
    bench = Bench(copies(machine(1), 3))
    job = bench.submit("node[3]>slot>core")
    return bench, job, open_parts(job)


def test_unless_it_is_set_it_runs_from_the_first_failure():
    bench, job, parts = on_three_nodes()

    bench.tell(PartEnded(parts[0], 0, 0))
    bench.advance(1000)
    bench.tell(PartEnded(parts[1], 1000, 256))
    bench.advance(1029)
    assert job.state == "RUN"
    bench.advance(1030)

    assert job.reason["code"] == "exit_timeout"


def test_with_mpi_it_runs_from_a_success_in_whichever_order_that_is_heard():
    for order in list, reversed:
        bench, job, parts = on_three_nodes()

        bench.tell(*order([PartAtBarrier(parts[1], 0, {}, 3), PartEnded(parts[0], 0, 0)]))
        bench.advance(30)

        assert job.reason["code"] == "exit_timeout"


def test_exit_on_error_heeds_a_failure_that_follows_a_success():
    bench, job, parts = on_three_nodes()
    job.exit_on_error = True

    bench.tell(PartEnded(parts[0], 0, 0), PartEnded(parts[1], 0, 256))

    assert job.reason["code"] == "exit_on_error"
