"""A restart after any event changes nothing: it goes through the real store and its recovery."""

import random
from contextlib import closing

import pytest
from msgspec.structs import replace

from skerry.scheduler.model.events import (
    ClockTicked,
    JobChanged,
    JobsSubmitted,
    LimitChanged,
    PartEnded,
    open_parts,
)
from skerry.scheduler.queue import preemption
from tests.scheduler.core.bench import Bench
from tests.scheduler.core.store import Store
from tests.scheduler.history import History, for_each_seed
from tests.scheduler.match.build import copies, machine

SEEDS, STEPS = 15, 30


@pytest.fixture(autouse=True)
def preemption_never_rests(monkeypatch):
    """Its rests only spare the CPU, and are over long before any real restart is."""
    monkeypatch.setattr(preemption, "_REST_SECONDS", 0)


def run(seed, chance):
    """Restart after each event with that chance."""
    rng, latest = random.Random(seed), [None]

    def after_event(history):
        bench = history.bench
        store.commit(history.commands)
        # A new core always wants a pass, so a restart after each idle one would never end.
        is_idle = isinstance(latest[0], ClockTicked) and not history.commands
        if not is_idle and rng.random() < chance:
            store.restart(bench, [replace(end, at=bench.now) for end in history.script_ends])

    def before_event(event):
        latest[0] = event
        if isinstance(event, JobsSubmitted):
            store.add(event.jobs)

    with closing(Store()) as store:
        starts, _ = History(seed, after_event, before_event).run(STEPS)
        return starts, store.contents()


def compare(seed):
    # Each restart may undo the harm of the one before, so most histories have only a few.
    assert run(seed, chance=1 if seed % 7 == 0 else 0.15) == run(seed, chance=0)


def test_a_history_goes_the_same_way_whenever_the_daemon_restarts():
    for_each_seed(range(SEEDS), compare)


@pytest.fixture
def store():
    with closing(Store()) as store:
        yield store


def submit(bench, store, *asked, **options):
    store.add([job := bench.job(*asked, **options)])
    store.commit(bench.tell(JobsSubmitted([job])))
    return job


@pytest.mark.parametrize("restarts", [False, True])
def test_jobs_yield_ever_more_slowly_to_one_that_does_not_take_the_room(store, restarts):
    bench = Bench(machine(1))
    victim = submit(bench, store, "slot>core", preemptible_after=0, urgency=4).id
    urgent = submit(bench, store, "slot>core").id
    for _ in range(2):
        held, ended = JobChanged(urgent, 0, 0, 0), PartEnded(bench.stopping.pop(), 0, 15)
        store.commit(bench.tell(held, ended) + bench.tell(JobChanged(urgent, 0, 0, 16)))
    if restarts:
        store.restart(bench)

    bench.advance(9)
    assert (bench.core.active[victim].attempt, bench.stopping) == (3, [])
    bench.advance(10)
    assert [part.job for part in bench.stopping] == [victim]


def test_an_exit_timeout_does_not_begin_again(store):
    bench = Bench(copies(machine(1), 2))
    job = submit(bench, store, "node[2]>slot>core")
    store.commit(bench.tell(PartEnded(open_parts(job)[0], 0, 256)))
    bench.now = 20

    store.restart(bench)
    bench.advance(30)

    assert bench.core.active[job.id].reason["code"] == "exit_timeout"


def test_a_crash_loses_none_of_a_users_recent_use(store):
    bench = Bench(machine(1), rules={"fairness": {"half-life": "1h"}})
    earlier = submit(bench, store, "slot>core", user="ada")
    bench.now = 20
    store.commit(bench.tell(PartEnded(open_parts(earlier)[0], 20, 0)))

    store.restart(bench)
    adas, bobs = bench.submit_all(*(bench.job("slot>core", user=user) for user in ("ada", "bob")))

    assert (adas.state, bobs.state) == ("SCHED", "RUN")


def test_a_plan_that_takes_several_passes_is_finished_although_a_job_has_overrun():
    bench = Bench(machine(2), "conservative")
    bench.submit("slot>core[2]", 10)
    bench.now = 20
    bench.handle(JobsSubmitted([bench.job("slot>core[2]", 10) for _ in range(100)]))

    for _ in range(20):
        bench.now += 0.02
        bench.handle(ClockTicked(bench.now))

    assert bench.core.next_tick() is None


@pytest.mark.parametrize("users", [1, 5])
def test_jobs_that_a_reservations_place_cannot_concern_do_not_have_it_made_again(users):
    bench = Bench(copies(machine(8), 2), rules={"fairness": {"half-life": "1h"}})
    bench.submit("slot>core[4]", 100, user="early")
    wide = bench.submit("slot[16]>core", 10, user="wide")
    bench.submit("slot>core", 50, user="late")
    reservation = bench.scheduler.view.reserved[wide]

    for number in range(10):
        limit = 500 if number % 2 else 50
        job = bench.submit("slot>core", limit, user=f"user{number % users}")
        assert job.state == ("SCHED" if number % 2 else "RUN")

    assert bench.scheduler.view.reserved[wide] is reservation


def test_the_jobs_that_an_instances_new_end_had_not_reached_get_it_after_a_restart():
    with closing(Store()) as store:
        bench = Bench(machine(300))
        owner = bench.job("slot>core[300]", 100, nested=True)
        inner = [bench.job("slot>core", parent=owner.id) for _ in range(300)]
        for jobs in [owner], inner:
            store.add(jobs)
            store.commit(bench.tell(JobsSubmitted(jobs)))
        store.commit(bench.handle(LimitChanged(owner.id, 0, 200)))
        assert {job.deadline for job in inner} == {100, 200}

        store.restart(bench)

        assert {bench.core.active[job.id].deadline for job in inner} == {200}
