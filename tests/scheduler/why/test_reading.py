"""Reading changes nothing: the same jobs start at the same times and places, whoever looks."""

import random
from collections import Counter
from itertools import count
from unittest.mock import patch

import pytest

from skerry.scheduler.core.fit import FIRST_ID
from skerry.scheduler.core.waiting import why_waiting
from skerry.scheduler.queue.fairshare import FairShare
from tests.scheduler.core.bench import Bench
from tests.scheduler.history import History, for_each_seed
from tests.scheduler.match.build import machine

SEEDS, STEPS = 20, 30


def read_everything(history, rng, seen):
    bench, table = history.bench, history.bench.table
    now = bench.now + rng.choice([0, 0, 0.5])  # A reader has the clock, and the core only ticks.
    for instance in table.top, *table.nested.values():
        queue = instance.scheduler.view
        queue.reservations(now)
        queue.recent_use("a")
    for job in rng.sample(bench.waiting, min(len(bench.waiting), 3)):
        seen[why_waiting(job, table, now)["code"]] += 1
    if rng.random() < 0.2:
        with patch.object(bench, "_ids", count(FIRST_ID)):
            jobs, ties = history.new_jobs(rng)
        for job in jobs if ties else ():
            job.attributes = job.attributes._replace(submission_id=FIRST_ID, **ties)
        trials = bench.fit(jobs, now)
        seen.update(trial.status for trial in trials)


def course(history):
    """The revisions show a change to the books, even one that happens to move no job."""
    revisions = []
    return history.run(
        STEPS, lambda _: revisions.append(history.bench.scheduler.view.revision)
    ), revisions


def compare(seed, seen):
    rng = random.Random(seed)
    watched = History(seed, lambda history: read_everything(history, rng, seen))

    assert course(watched) == course(History(seed))


def test_a_history_goes_the_same_way_with_every_kind_of_read_after_every_event():
    seen = Counter()

    for_each_seed(range(SEEDS), lambda seed: compare(seed, seen))

    expected = "resources_busy resources_unavailable reserved queued cap group preempting fits busy"
    assert [each for each in expected.split() if not seen[each]] == []


def starts_among_overruns(seed, is_asked):
    rng, bench, jobs = random.Random(seed), Bench(machine(8)), []
    for _ in range(25):
        bench.run_until(bench.now + rng.choice([0, 1, 5]))
        cores, limit = rng.choice([1, 1, 2, 6]), rng.randint(1, 10)
        jobs.append(
            bench.submit(f"slot>core[{cores}]", limit, runs_for=limit + rng.choice([0, 30]))
        )
        for job in bench.waiting[:2] if is_asked else ():
            bench.why(job)
    return [(job.t_run, job.allocation) for job in jobs]


def test_asking_why_moves_no_job_where_half_of_them_overrun():
    for seed in range(100):
        assert starts_among_overruns(seed, True) == starts_among_overruns(seed, False), seed


@pytest.mark.parametrize("is_asked", [False, True])
def test_asking_why_does_not_pin_a_reservation_that_an_overrun_then_outdates(is_asked):
    bench = Bench(machine(4))
    bench.submit("slot>core[2]", 10)
    bench.submit("slot>core", 20)
    wide = bench.submit("slot>core[3]", 10)
    if is_asked:
        assert bench.why(wide)["estimated_start"] == 10
    bench.now = 25  # Both have overrun, so the wide job can count on their three cores.

    assert bench.submit("slot>core", 100).t_run == 25


def test_reading_recent_use_does_not_charge_a_user_for_a_late_report():
    read, unread = FairShare(60), FairShare(60)
    for fairshare in read, unread:
        fairshare.change("ada", 1, 0)
        fairshare.tick(50)
    read.usage("ada")
    read.account_of("ada")

    for fairshare in read, unread:
        fairshare.change("ada", -1, 10)

    assert read.usage("ada") == unread.usage("ada")
