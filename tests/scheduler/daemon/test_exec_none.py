"""With `--exec none` a job starts as it is allocated, and the core ends it when its time is up."""

import random

import pytest

from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.appends import entries_of

SHAPES = {"cores": 2, "gpus": 1}, {"cores": 7}, {"cores": 4, "gpus": 2}, {"nodes": 2}


def submit(rig, *jobspecs):
    return rig.run(rig.daemon.submit(rig.submission(*jobspecs)))


def log_of(rig, job):
    return [line["name"] for line in entries_of(rig.store.reader.eventlog(job))]


def test_a_start_is_stored_in_the_commit_of_its_allocation(in_process):
    rig = in_process(scripted=False, exec="none")
    before = sum(rig.daemon.counters.commits.counts)
    jobs = submit(rig, *[{"duration": 60}] * 3)
    rig.time.advance(30)

    assert sum(rig.daemon.counters.commits.counts) == before + 1
    assert all(log_of(rig, job)[-2:] == ["alloc", "start"] for job in jobs)


def test_a_cancel_leaves_the_jobs_that_would_have_ended_with_that_one(in_process):
    rig = in_process(scripted=False, exec="none")
    jobs = submit(rig, {"duration": 60}, {"duration": 60}, {"duration": 90}, {"duration": 120})
    rig.cancel(jobs[0])
    rig.cancel(jobs[2])

    rig.time.advance(59)
    assert rig.states(*jobs) == ["CANCELED", "RUN", "CANCELED", "RUN"]
    rig.time.advance(40)
    assert rig.states(*jobs) == ["CANCELED", "COMPLETED", "CANCELED", "RUN"]


def test_a_start_that_could_not_be_stored_lets_no_dependant_in(in_process):
    rig = in_process(scripted=False, exec="none")
    workflow = {"duration": 60}, *[{"duration": 60, "dependencies": ["afterstart:#0"]}] * 2
    rig.break_disk()
    with pytest.raises(StoreError):
        submit(rig, *workflow)
    rig.mend_disk()
    rig.time.advance(2)

    assert not rig.core.active and not rig.core.scheduler.resources.held
    assert rig.states(*submit(rig, *workflow)) == ["RUN"] * 3


@pytest.mark.parametrize("policy", ["fcfs", "easy", "conservative"])
def test_runs_of_equal_jobs_are_placed_and_logged_as_if_nodes_had_launched_each(in_process, policy):
    choose, jobspecs = random.Random(policy), []
    for _ in range(8):
        shape = choose.choice(SHAPES) | {"duration": choose.choice([100, 200, 300])}
        jobspecs += [shape] * choose.randint(1, 5)
    held = in_process(nodes=3, queue_policy=policy, scripted=False, exec="none")
    launched = in_process(nodes=3, queue_policy=policy)
    ours, theirs = submit(held, *jobspecs), submit(launched, *jobspecs)

    def grants(rig, jobs):
        return [(jobs.index(job), own) for job, own in rig.core.scheduler.resources.held.items()]

    while launched.core.active:
        assert grants(held, ours) == grants(launched, theirs)
        running = [job for job in launched.core.active.values() if job.allocation]
        for job in running:
            launched.nodes.start(job.id)
        held.time.advance(100)
        launched.time.advance(100)
        if due := [job.id for job in running if job.expiration <= launched.now + 1]:
            launched.nodes.end(*due)

    for one, other in zip(ours, theirs, strict=True):
        assert log_of(held, one) == log_of(launched, other)


def test_a_job_ends_on_time_across_a_restart_and_a_step_of_the_clock(in_process):
    rig = in_process(nodes=3, scripted=False, exec="none")
    wide, canceled = submit(rig, {"nodes": 2, "duration": 60}, {"nodes": 1, "duration": 60})
    rig.time.advance(20)
    rig.restart(kill=True)
    rig.time.step(3600)
    rig.cancel(canceled)

    rig.time.advance(39)
    assert rig.states(wide, canceled) == ["RUN", "CANCELED"]
    rig.time.advance(2)
    assert rig.states(wide) == ["COMPLETED"] and not rig.core.scheduler.resources.held
