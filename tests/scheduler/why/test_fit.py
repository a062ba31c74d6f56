"""`fit` says what a submission then does, and changes nothing."""

import gc
import json
import random
from collections import Counter
from dataclasses import replace
from weakref import ref

from skerry.scheduler.core.fit import FIRST_ID, DryRun
from skerry.scheduler.model.events import (
    JobChanged,
    JobsSubmitted,
    NodeCameUp,
    PartEnded,
    open_parts,
)
from skerry.scheduler.model.job import Dependency
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.core.untidy import History
from tests.scheduler.history import for_each_seed
from tests.scheduler.match.build import machine

SEEDS, STEPS = 25, 25
SCHEMES = ("afterok", "afternotok", "afterany", "afterstart")


def tried(bench, jobs, **ties):
    return bench.fit(on_trial(jobs, ties))


def on_trial(jobs, ties):
    """With the ids that the daemon gives to jobs that are only tried."""
    ids = {job.id: id for id, job in enumerate(jobs, FIRST_ID)}
    ties = ties and ties | {"submission_id": FIRST_ID}
    twins = [
        replace(job, id=ids[job.id], attributes=job.attributes._replace(**ties)) for job in jobs
    ]
    for twin in twins:
        twin.dependencies = [Dependency(s, ids.get(on, on)) for s, on in twin.dependencies]
    return twins


def complicate(history, jobs, ties):
    rng, bench = history.rng, history.bench
    urgency = rng.choice([jobs[0].urgency] * 6 + [0, 31])
    for position, job in enumerate(jobs):
        job.urgency = urgency
        may_yield = "together" not in ties and not job.attributes.nested and rng.random() < 0.2
        job.name = rng.choice("abc")
        job.attributes = job.attributes._replace(preemptible_after=0.0 if may_yield else None)
        others = [*bench.core.active, *bench.outcomes]
        choices = [("begin-time", bench.now + rng.choice([-5, 20]))]
        choices += [(rng.choice(SCHEMES), rng.choice(others))] * 2 if others else []
        if "together" not in ties:
            choices += [("singleton", 0), *((rng.choice(SCHEMES), j.id) for j in jobs[:position])]
        if rng.random() < 0.3:
            job.dependencies = [Dependency(*rng.choice(choices))]


def schedule(bench):
    return [(job.id, job.state, job.allocation, job.urgency) for job in bench.core.active.values()]


def live(seed, seen):
    history, unasked = History(seed), History(seed)
    bench = history.bench
    for _ in range(STEPS):
        for each in unasked, history:
            each.drift()
            each.bench.advance(each.bench.now + 1)  # Preemption rests for a moment after a look.
            jobs, ties = each.jobs()
            complicate(each, jobs, ties)
            trials = tried(bench, jobs, **ties) if each is history else []
            if not (refusals := each.refusals(jobs, ties)):
                each.bench.submit_all(*jobs, **ties)
        assert schedule(bench) == schedule(unasked.bench)
        if refusals:
            assert all(why in [trial.reason for trial in trials] for _, why in refusals)
            continue
        for job, trial in zip(jobs, trials, strict=True):
            assert trial.allocation == job.allocation, (trial, job)
            if not job.allocation:
                has_failed = job.state == "INACTIVE"
                assert trial.status == ("unsatisfiable" if has_failed else "busy")
                truth = json.dumps(job.reason if has_failed else bench.why(job))
                for number, other in enumerate(jobs, 1):
                    truth = truth.replace(name(other), f"jobspec {number} ({other.name})")
                assert trial.reason == json.loads(truth)
            seen[trial.reason["code"] if trial.reason else "fits", trial.status] += 1


def test_it_foretells_every_placement_and_every_reason():
    seen = Counter()

    for_each_seed(range(SEEDS), lambda seed: live(seed, seen))

    waits = "resources_busy resources_unavailable reserved queued cap held dependency group"
    expected = [("fits", "fits"), ("dependency", "unsatisfiable")]
    assert not {*expected, *((code, "busy") for code in waits.split())} - seen.keys()


def disturb(history, rng):
    """Move the real queue on, and change or cancel some of its jobs."""
    bench = history.bench
    for job in bench.waiting:
        urgency, duration = rng.choice([None, 3, 31]), rng.choice([None, 1, 5000])
        bench.handle(JobChanged(job.id, bench.now, 0, urgency, duration))
    history.drift()
    if bench.running and rng.random() < 0.3:
        bench.cancel(rng.choice(bench.running))


def live_on(seed):
    history, rng = History(seed), random.Random(seed)
    bench = history.bench
    for _ in range(4):
        for _ in range(6):
            jobs, ties = history.jobs()
            complicate(history, jobs, ties)
            if not history.refusals(jobs, ties):
                bench.submit_all(*jobs, **ties)
        ending = [part for job in bench.running[::2] for part in open_parts(job)]
        bench.handle(*(PartEnded(part, bench.now, 0) for part in ending))  # with no pass yet
        jobs, ties = history.jobs()
        expected = tried(bench, jobs, **ties)
        submitted = JobsSubmitted(on_trial(jobs, ties), bench.outcomes.copy())
        trials = []
        for number, step in enumerate(DryRun(bench.table, submitted, bench.now).steps()):
            trials += filter(None, [step])
            if number % 8 == 0:
                disturb(history, rng)
        assert trials == expected


def test_its_answer_is_of_the_moment_it_began_whatever_happens_between_its_steps():
    for_each_seed(range(8), live_on)


def test_a_job_that_is_held_meanwhile_still_goes_first_in_it():
    bench = Bench(machine(4))
    bench.handle(JobsSubmitted([ahead := bench.job("slot>core[4]", 100)]))  # with no pass yet
    dry_run = DryRun(bench.table, JobsSubmitted(on_trial([bench.job("slot>core")], {})), 0)

    bench.change(ahead, urgency=0, duration=5)

    *_, trial = dry_run.steps()
    assert (trial.reason["held_by"], trial.reason["estimated_start"]) == ([name(ahead)], 100)


def test_its_copy_of_the_queue_is_freed_with_no_garbage_collection():
    bench = Bench(machine(4), "hybrid", rules={"caps": {"*": {"jobs": 5}}})
    bench.submit_all(*(bench.job(f"slot>core[{cores}]", 10) for cores in (2, 4, 3)))
    jobs = on_trial([bench.job("slot>core", 50), bench.job("slot>core", 5)], {})
    gc.disable()
    try:
        dry_run = DryRun(bench.table, JobsSubmitted(jobs), bench.now)
        list(dry_run.steps())
        copied = ref(dry_run._table.top.scheduler.resources.state)
        del dry_run

        assert copied() is None
    finally:
        gc.enable()


def test_a_job_that_would_outlast_the_allocation_does_not_fit():
    bench = Bench(machine(), ends_at=100, carries_over=True)

    long, short = tried(bench, [bench.job("slot>core", 200), bench.job("slot>core", 50)])

    assert (long.reason["code"], short.status) == ("no_time_left", "fits")


def test_a_refused_job_holds_up_only_its_dependants_and_its_group():
    bench = Bench(machine(4))
    huge = bench.job("slot>core[5]", name="huge")
    others = [bench.job("slot>core", after=[("afterok", huge)]), bench.job("slot>core")]

    apart = tried(bench, [huge, *others])
    _, partner = tried(bench, [huge, others[1]], together="anywhere")

    assert [trial.status for trial in apart] == ["unsatisfiable", "busy", "fits"]
    assert apart[1].reason["message"] == "it waits for jobspec 1 (huge) to complete (afterok)"
    assert partner.reason["message"] == "it starts with jobspec 1 (huge), which can never run here"


def test_a_job_that_is_only_tried_leaves_no_claim_behind():
    bench = Bench(machine(8, 1), "conservative")
    bench.submit("slot>(core[2],gpu)")
    bench.submit("slot>gpu")

    (wide,) = tried(bench, [bench.job("slot>core[7]")])

    assert (wide.status, bench.submit("slot>core[6]").state) == ("busy", "RUN")


def test_every_job_of_a_long_queue_counts():
    bench = Bench(machine(4))
    queue = [bench.job("slot>core[4]", urgency=8) for _ in range(1000)]
    bench.handle(JobsSubmitted([*queue, bench.job("slot>core[4]")], {}))  # with no pass yet

    (trial,) = tried(bench, [bench.job("slot>core")])

    assert (trial.status, bench.submit("slot>core").state) == ("busy", "SCHED")


def test_it_first_plans_the_jobs_ahead_in_as_many_steps_as_that_takes():
    bench = Bench(machine(64), "conservative")
    bench.submit("slot>core[4]", 100)
    bench.submit_all(*(bench.job("slot>core[64]", 100) for _ in range(50)))
    bench.handle(NodeCameUp(0))  # Like an exit, this drops the reservations.
    jobs = on_trial([bench.job("slot>core", seconds) for seconds in (10, 500)], {})

    *steps, short, long = DryRun(bench.table, JobsSubmitted(jobs), bench.now).steps()

    assert (short.status, long.reason["code"]) == ("fits", "reserved")
    assert len(steps) >= 50
