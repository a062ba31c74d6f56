"""A grace is time for which a job may hold its resources, so plans count it."""

from skerry.scheduler.model.events import ClockTicked, InstanceEnding, JobsSubmitted
from tests.scheduler.core.bench import Bench
from tests.scheduler.match.build import machine

ONE, BOTH = "slot>core", "slot>core[2]"


def test_a_job_is_backfilled_only_if_its_grace_fits_too():
    bench = Bench(machine(2))
    bench.submit(ONE, 100, grace=20)
    wide = bench.submit(BOTH, 10)
    long = bench.submit(ONE, 100, grace=30)

    assert bench.why(wide)["estimated_start"] == 120
    assert bench.why(long)["would_start_with"] == {"resource": "duration", "count": 90}
    assert bench.submit(ONE, 90, grace=30).state == "RUN"


def test_an_instance_is_expected_to_stay_for_the_grace_of_a_job_deep_inside():
    bench = Bench(machine(2))
    outer = bench.submit(BOTH, 100, nested=True)
    inner = bench.submit(BOTH, nested=True, parent=outer.id)
    waiting = bench.submit(BOTH, 10)
    bench.submit(ONE, 10, parent=inner.id, grace=60)
    assert bench.scheduler.view.end_of(outer.id) == 100

    bench.submit(ONE, parent=inner.id, grace=60)

    assert bench.why(waiting)["estimated_start"] == 160


def test_an_urgent_job_is_told_how_long_a_yielding_one_may_take():
    bench = Bench(machine(1))
    bench.submit(ONE, preemptible_after=0, grace=60)
    bench.advance(10)

    assert bench.why(bench.submit(ONE, urgency=20))["estimated_start"] == 70


def test_a_long_grace_begins_early_enough_to_end_within_the_allocation():
    bench = Bench(machine(2), ends_at=3600, length=3600, carries_over=True)
    patient, usual = bench.submit(ONE, grace=120), bench.submit(ONE)
    assert (bench.table.stopped_at(patient), bench.table.stopped_at(usual)) == (3470, 3585)

    bench.advance(3469)
    assert patient.state == "RUN"
    bench.advance(3470)
    bench.let_stop()

    assert (patient.state, patient.reason["code"], usual.state) == ("SCHED", "interrupted", "RUN")
    bench.tell(InstanceEnding(3585, "its time is up"))
    assert usual.state == "CLEANUP"


def test_a_job_that_could_not_be_stored_does_not_end_the_allocation_early():
    bench = Bench(machine(1), ends_at=1000, length=1000)
    job = bench.job("slot>core", grace=300)
    bench.core.handle(JobsSubmitted([job]))
    bench.core.handle(ClockTicked(0))

    bench.core.retract([job])
    bench.advance(900)

    assert bench.submit("slot>core").state == "RUN"
