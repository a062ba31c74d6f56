"""Retries, preemption, lost nodes and the end of an allocation."""

import pytest

from skerry.jobspec.model import Retry
from skerry.scheduler.model.events import (
    ClockTicked,
    InstanceEnding,
    JobsSubmitted,
    PartEnded,
    PartFailed,
    open_parts,
)
from tests.scheduler.core.bench import Bench, lose, name
from tests.scheduler.match.build import cluster, copies, machine

ONE, GPU = "slot>core", "slot>(core,gpu)"
SWEEP = {"urgency": 8, "preemptible_after": 0}


def test_a_job_is_retried_so_often_and_its_dependants_see_only_the_last_attempt():
    bench = Bench(machine())
    flaky = bench.submit(ONE, retry=Retry(2, delay=0))
    rescue = bench.submit(ONE, after=[("afternotok", flaky)])

    for attempt in 1, 2, 3:
        assert (flaky.state, flaky.attempt, rescue.state) == ("RUN", attempt, "DEPEND")
        bench.finish(flaky, status=256)

    assert (flaky.result, rescue.state) == ("FAILED", "RUN")


def test_an_attempt_that_was_lost_before_its_start_was_heard_of_may_have_written_output():
    bench = Bench(machine())
    job = bench.job(ONE, retry=Retry(1))
    for event in JobsSubmitted([job]), ClockTicked(0):
        bench.handle(event)
    lose(bench, 0)
    assert (job.state, job.has_started, job.has_run) == ("SCHED", False, True)


def test_an_attempt_that_failed_to_launch_is_no_start():
    bench = Bench(machine())
    broken = bench.job(ONE, retry=Retry(1, delay=0))
    bench.handle(JobsSubmitted([broken]))
    early = bench.job(ONE, after=[("afterstart", broken)])
    late = bench.job(ONE, after=[("afterstart", broken)])

    for dependant in early, late:
        bench.handle(ClockTicked(0))
        bench.handle(JobsSubmitted([dependant]))
        assert dependant.state == "DEPEND"
        (part,) = open_parts(broken)
        bench.handle(PartFailed(part, 0, "exec", "no such program"))
        bench.handle(PartEnded(part, 0, None))

    assert (broken.attempt, broken.result) == (2, "FAILED")
    assert early.reason["message"].endswith("which failed before it started")
    assert late.reason == early.reason


@pytest.mark.parametrize(
    ("kind", "causes", "is_retried"),
    [
        ("timeout", ("failure", "node-loss"), False),
        ("timeout", ("timeout",), True),
        ("oom", ("failure",), True),
        ("oom", ("node-loss",), False),
        ("lost", ("node-loss",), True),
    ],
)
def test_only_the_named_causes_are_retried(kind, causes, is_retried):
    bench = Bench(machine())
    job = bench.submit(ONE, retry=Retry(1, causes, 0))

    bench.fail(job, kind)

    assert job.state == ("RUN" if is_retried else "INACTIVE")


def test_a_cancel_during_a_failed_attempts_clean_up_is_final():
    bench = Bench(machine())
    job = bench.submit(ONE, retry=Retry(5, delay=0))
    bench.tell(PartFailed(open_parts(job)[0], 0, "oom", "out of memory"))

    bench.cancel(job)
    bench.let_stop()

    assert (job.result, job.attempt) == ("CANCELED", 1)


def test_a_repeated_report_of_an_earlier_attempt_leaves_the_next_alone():
    bench = Bench(machine())
    job = bench.submit(ONE, retry=Retry(1, delay=0))
    ended = PartEnded(open_parts(job)[0], 0, 256)

    bench.tell(ended)
    bench.tell(ended)

    assert (job.state, job.attempt, job.status) == ("RUN", 2, None)


def test_a_lost_node_fails_its_jobs_by_name_and_a_retry_goes_elsewhere():
    bench = Bench(copies(machine(2), 2))
    wide, retried = bench.submit("node[2]>slot>core"), bench.submit(ONE, retry=Retry(1, delay=0))
    (rank,) = retried.open_ranks

    lose(bench, rank)
    assert (wide.state, retried.state) == ("CLEANUP", "RUN")
    bench.let_stop()

    assert (wide.result, wide.reason["node"]) == ("FAILED", f"node{rank}")
    assert retried.open_ranks == {1 - rank}


def test_only_as_many_sweeps_yield_as_it_takes_and_they_run_again():
    bench = Bench(machine(8, 4))
    sweeps = [bench.submit(GPU, **SWEEP) for _ in range(6)]
    idlers = [bench.submit(ONE, **SWEEP) for _ in range(2)]
    urgent = bench.submit("slot>(core[2],gpu[2])")
    bench.advance(1)
    assert [job for job in sweeps + idlers if job.state == "CLEANUP"] == sweeps[2:4]
    assert name(urgent) in sweeps[2].reason["message"]

    bench.let_stop()
    assert urgent.state == "RUN"
    assert bench.why(sweeps[2])["previous"] == "preempted"
    bench.finish(urgent)

    assert [job.attempt for job in sweeps] == [1, 1, 2, 2, 0, 0]
    assert [job.retried for job in sweeps] == [0] * 6


def test_a_sweep_keeps_its_resources_for_the_time_that_it_asked_for():
    bench = Bench(machine(1))
    sweep = bench.submit(ONE, urgency=8, preemptible_after=60)
    bench.submit(ONE)

    bench.advance(59)
    assert sweep.state == "RUN"
    bench.advance(60)
    assert sweep.state == "CLEANUP"


def test_nothing_yields_in_vain_or_to_an_equal():
    bench = Bench(machine(4))
    bench.submit(ONE)
    sweeps = [bench.submit(ONE, **SWEEP) for _ in range(3)]

    bench.submit("slot>core[4]")
    bench.submit(ONE)  # The room would be kept for the wide job.
    bench.submit(ONE, urgency=8)
    bench.advance(1000)

    assert bench.running[1:] == sweeps and not bench.stopping


def test_nothing_yields_to_a_job_whose_cap_is_kept_for_an_earlier_one():
    bench = Bench(copies(machine(2), 2), rules={"caps": {"ada": {"jobs": 1}}})
    bench.submit("slot>core[2]", 100, user="bob")
    sweeps = [bench.submit(ONE, user="bob", **SWEEP) for _ in range(2)]

    bench.submit("node[2]>slot>core", user="ada")
    bench.submit(ONE, user="ada")
    bench.advance(50)

    assert bench.running[1:] == sweeps and not bench.stopping


def test_a_job_that_cannot_use_the_room_made_for_it_asks_ever_more_seldom():
    bench = Bench(cluster(machine(2), machine(4)), rules={"caps": {"ada": {"cores": 2}}})
    bench.submit("slot>core[2]", user="bob")
    sweep = bench.submit("slot>core[4]", user="bob", **SWEEP)
    urgent = bench.submit("slot>node", user="ada")  # The large node would be over her cap.

    for moment in range(1, 100):
        bench.advance(moment)
        bench.let_stop()

    assert (urgent.state, sweep.state, sweep.attempt) == ("SCHED", "RUN", 5)


def test_several_urgent_jobs_are_served_at_once_and_no_sweep_slips_back_in():
    bench = Bench(machine(6))
    sweeps = [bench.submit(ONE, 10, **SWEEP) for _ in range(12)]
    urgent = bench.submit_all(*(bench.job("slot>core[2]") for _ in range(3)))
    bench.advance(1)
    assert len(bench.stopping) == 6

    bench.let_stop()

    assert bench.running == list(urgent)
    assert sum(job.attempt for job in sweeps) == 6


def test_an_allocations_end_caps_limits_and_cancels_everything():
    bench = Bench(machine(1), ends_at=100)
    running, waiting = bench.submit(ONE, 500), bench.submit(ONE)
    assert running.expiration == 100

    bench.tell(InstanceEnding(90, "the allocation is over"))
    bench.let_stop()

    assert (running.result, waiting.result) == ("CANCELED", "CANCELED")


def test_a_queue_that_carries_over_starts_nothing_too_long_and_keeps_what_it_interrupts():
    bench = Bench(machine(2), ends_at=100, carries_over=True)
    long, short = bench.submit(ONE, 500), bench.submit(ONE, 50)
    assert (bench.why(long)["code"], short.state) == ("no_time_left", "RUN")

    bench.tell(InstanceEnding(40, "the allocation is over"))
    bench.let_stop()

    assert bench.waiting == [long, short] and bench.core.next_tick() is None


def test_a_cpu_that_a_launch_finds_gone_counts_as_a_change_of_the_nodes():
    bench = Bench(machine())
    (part,) = open_parts(bench.submit(ONE))

    bench.tell(PartFailed(part, 0, "exec", "CPU 0 has gone", (0,)))

    assert bench.core.node_changes == 1
