"""Work that one pass cannot finish is spread over several, and comes to the same."""

import pytest

from skerry.jobspec import constraint
from skerry.jobspec.constraint import Constraint
from skerry.jobspec.model import Retry
from skerry.scheduler.match.search import tally
from skerry.scheduler.model.events import (
    ClockStepped,
    ClockTicked,
    JobCanceled,
    JobsSubmitted,
    NodeDrained,
    PartEnded,
    open_parts,
)
from skerry.scheduler.queue import backfill, preemption
from skerry.scheduler.queue import state as queue_state
from skerry.scheduler.queue.state import Policy
from tests.scheduler.core.bench import Bench
from tests.scheduler.history import for_each_seed
from tests.scheduler.match.build import GB, cluster, copies, gpu, machine, with_gpus
from tests.scheduler.queue.crowd import Crowd


def tick(bench, *events):
    bench.handle(*events, ClockTicked(bench.now))


def scouting():
    """Returns a queue that exits have kept from its last job, until a scout has set out."""
    bench = Bench(copies(machine(64, 2), 2), "conservative")
    others = bench.submit_all(*(bench.job("slot>core", 1000) for _ in range(60)))
    bench.submit("slot[4]>(core,gpu)", 1000)
    blocked = [bench.job("slot>(core,gpu)", 10) for _ in range(500)]
    last = bench.job("slot>core", 5000)
    bench.handle(JobsSubmitted([*blocked, last]))
    exits = (PartEnded(open_parts(job)[0], 0, 0) for job in others)
    while not bench.scheduler._scout:
        tick(bench, next(exits))
    return bench, last, exits


def test_exits_between_all_passes_do_not_hide_a_job_behind_hundreds_of_reservations():
    bench, last, exits = scouting()

    while last.state == "SCHED":
        before = bench.scheduler._scout.view.revision  # which counts its reservations
        scout = bench.scheduler._scout
        tick(bench, next(exits))
        assert scout.view.revision - before < 300

    bench.tell()
    assert not bench.scheduler.has_work


def test_a_scout_starts_a_job_that_arrives_while_it_walks():
    bench, _, exits = scouting()
    scout, new = bench.scheduler._scout, bench.job("slot>core", 5000)

    tick(bench, JobsSubmitted([new]))
    while bench.scheduler._scout is scout:
        tick(bench, next(exits))

    assert new.state == "RUN"


def test_walks_in_vain_take_no_longer_than_the_last_scout_did_however_seldom_jobs_exit():
    bench, _, exits = scouting()
    passes = 0
    while bench.scheduler._scout:
        tick(bench)
        passes += 1
    bench.handle(JobsSubmitted([bench.job("slot>core", 5000)]))

    for number in range(passes + 1):
        tick(bench, *([] if number % 2 else [next(exits)]))

    assert bench.scheduler.is_scouting


def test_a_scout_starts_no_job_that_has_been_canceled():
    bench, last, _ = scouting()

    bench.tell(JobCanceled(last.id, 0, 0, "root"))

    assert (last.result, last.attempt) == ("CANCELED", 0)


def test_a_scout_starts_nothing_on_a_node_that_has_been_drained():
    bench, last, _ = scouting()

    bench.tell(NodeDrained(0, "repairs"), NodeDrained(1, "repairs"))

    assert last.state == "SCHED"


def test_a_scout_does_not_pass_a_more_urgent_job():
    bench, last, _ = scouting()
    free = bench.resources.state.totals().cores

    urgent = bench.submit(f"slot[{free}]>core", 5000, urgency=20)

    assert (urgent.state, last.state) == ("RUN", "SCHED")


def test_a_job_starts_before_all_reservations_are_made_only_where_they_would_let_it(monkeypatch):
    monkeypatch.setattr(queue_state, "_MOST_AWAITED", 0)
    start, early = backfill.BackfillScheduler._start, []

    def checked(scheduler, job, allocation, now):
        if scheduler._state.reservations.deferred:
            front = scheduler._state.reservations.copy(scheduler.resources.copy())
            early.append(job)
            while front.deferred:
                late = front.deferred[0]
                front.make_next(now)
                assert front.made[late].start > now + job.span
        return start(scheduler, job, allocation, now)

    def live(seed):
        crowd = Crowd(seed)
        crowd.state.policy = Policy("conservative", 20)
        crowd.bench.scheduler.keeps_estimates = False
        for number in range(25):
            crowd.step(submits=number < 8)
            crowd.bench.submit("slot>core", 0.5)

    monkeypatch.setattr(backfill.BackfillScheduler, "_start", checked)
    for_each_seed(range(3), live)
    assert early


def test_a_pass_counts_what_its_matches_cost():
    def started_by_one_pass(request_of):
        bench = Bench(copies(machine(64, memory=1000), 8))
        tick(bench, JobsSubmitted([bench.job(request_of(number)) for number in range(300)]))
        return len(bench.running)

    equal = started_by_one_pass(lambda _: "slot>(core,memory[1MB])")
    different = started_by_one_pass(lambda number: f"slot>(core,memory[{number + 1}MB])")

    assert 0 < different < equal * 0.7


def test_a_match_that_searches_on_many_nodes_is_spread_over_passes():
    # The GPUs differ a little, or the search would try only one of them.
    eight = with_gpus(*(gpu(number, memory=80 * GB + number) for number in range(8)), cores=32)
    bench = Bench(cluster(*[eight] * 6, with_gpus(*eight.gpus, gpu(8, memory=80 * GB), cores=32)))
    for rank in range(7):
        bench.submit(f"slot>core[{rank + 1}]", constraint=Constraint("ranks", (), (str(rank),)))
    job = bench.job("node>(slot:a[5]>(core,gpu-memory[45]),slot:b[7]>(core,gpu-memory[40]))")
    bench.handle(JobsSubmitted([job]))
    choices = []

    while job.state == "SCHED":
        before = tally.choices
        tick(bench)
        choices.append(tally.choices - before)

    assert [grant.rank for grant in job.allocation.grants] == [6]
    assert max(choices) < sum(choices) / 4


def preempting():
    bench = Bench(copies(machine(8), 4))
    cheap = [bench.submit("slot>core", urgency=8, preemptible_after=0) for _ in range(32)]
    bench.now = 10
    urgent = [bench.job(f"node>slot>core[{cores}]") for cores in (8, 3, 8)]
    tick(bench, JobsSubmitted(urgent))
    return bench, cheap, urgent


def yielding(bench):
    bench.tell()
    return {job.id: job.reason["job"] for job in bench.running if job.reason}


@pytest.mark.parametrize("work", [0, 10, 40])
def test_a_look_in_slices_chooses_as_one_in_one_go_does(work, monkeypatch):
    at_once = yielding(preempting()[0])
    monkeypatch.setattr(preemption, "_SLICE", work)
    monkeypatch.setattr(preemption, "_MOST_SLICES", 1000)

    assert yielding(preempting()[0]) == at_once
    assert len(at_once) == 19


@pytest.mark.parametrize("work", [1, 1500])
def test_no_room_is_made_on_the_reservation_of_a_job_ahead_however_dear_it_is(work, monkeypatch):
    monkeypatch.setattr(preemption, "_SLICE", work)
    monkeypatch.setattr(preemption, "_MOST_SLICES", 1000)
    bench = Bench(copies(machine(2), 3))
    bench.submit("slot>core", 10)
    cheap = [bench.submit("slot>core", 10, urgency=8, preemptible_after=0) for _ in range(5)]
    first_two = {"constraint": constraint.parse({"ranks": ["0-1"]})}
    elsewhere, wide = cheap[-2:], bench.job("node[2]>slot>core[2]", 100, **first_two)
    for job in elsewhere:
        job.t_run = -1  # The youngest would go first.
    bench.now = 1

    bench.submit_all(wide, bench.job("slot>core[2]", 100))

    assert yielding(bench).keys() == {job.id for job in elsewhere}


def test_nothing_yields_to_a_job_that_is_canceled_during_the_look(monkeypatch):
    monkeypatch.setattr(preemption, "_SLICE", 10)
    bench, cheap, urgent = preempting()

    bench.handle(*(JobCanceled(job.id, bench.now, 0, "root") for job in urgent))
    bench.finish(cheap[-1])

    assert yielding(bench) == {}


def test_many_pauses_end_over_several_passes_and_the_jobs_keep_their_order(monkeypatch):
    monkeypatch.setattr(backfill, "_PASS_BUDGET", 3)
    bench = Bench(machine(8))
    jobs = [bench.submit("slot>core", retry=Retry(1, delay=20 - n)) for n in range(8)]
    bench.finish(*jobs, status=256)
    bench.submit("slot>core[7]")

    bench.now = 1030
    bench.tell(ClockStepped(1000))

    assert [job.state for job in jobs] == ["RUN", *["SCHED"] * 7]


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 12))]
)
def test_events_between_very_short_passes_break_no_book_and_leave_no_job_behind(seed, monkeypatch):
    monkeypatch.setattr(backfill.BackfillScheduler.schedule, "__defaults__", (20,))
    monkeypatch.setattr(backfill, "_REACH", 0)
    monkeypatch.setattr(backfill, "_MOST_CHOICES", 0)
    monkeypatch.setattr(preemption, "_SLICE", 5)
    history = Crowd(seed)
    bench = history.bench
    with monkeypatch.context() as patch:
        patch.setattr(bench.core, "next_tick", lambda: None)  # So each event gets one pass.
        for step in range(150 if history.wishes else 0):
            history.step(submits=step < 10)

    bench.tell()

    state = history.state
    for job in bench.waiting:
        if job in state.pending and not (job.setback or job.attributes.together):
            may_start = state.policy.backfills and not state.quotas.covers(job)
            if may_start and not state.why_withheld(job, bench.now):
                assert not bench.scheduler.view.match(job.request, bench.now, job.span)


@pytest.mark.parametrize(
    ("seed", "budget"),
    [(71, 70), (93, 1), (118, 25)]
    + [pytest.param(n, 1, marks=pytest.mark.slow) for n in (42, 80, 120, 222, 252, 291, 319)],
)
def test_short_passes_start_what_one_long_pass_does_under_fair_order(seed, budget, monkeypatch):
    def starts(budget):
        monkeypatch.setattr(backfill.BackfillScheduler.schedule, "__defaults__", (budget,))
        history = Crowd(seed)
        assert history.state.rules.half_life and len(history.users) > 1
        return history.starts(50)

    assert starts(budget) == starts(10**9)


def test_jobs_yield_although_the_passes_never_end(monkeypatch):
    bench = Bench(machine(2))
    cheap = bench.submit("slot>core", urgency=8, preemptible_after=0)
    monkeypatch.setattr(backfill.BackfillScheduler, "has_work", True)
    bench.now = 1
    tick(bench, JobsSubmitted([bench.job("slot>core[2]")]))
    assert cheap.state == "RUN"

    bench.now = 2
    tick(bench)

    assert cheap.state == "CLEANUP"


def test_the_match_by_which_others_are_parked_is_spread_over_passes_too(monkeypatch):
    monkeypatch.setattr(backfill, "_MOST_PLACEMENTS", 10)
    bench = Bench(cluster(*(machine(8, sockets=2, memory=16 + n) for n in range(60))))
    bench.submit("node[60]>socket[2]>slot>core[2]")
    bench.submit("slot>node")
    context, placed = bench.resources.matcher._context, []
    bench.handle(JobsSubmitted([bench.job("socket>slot>(core[3],memory[1])")]))

    while bench.scheduler.has_work:
        before = context.placed
        tick(bench)
        placed.append(context.placed - before)

    assert sum(placed) >= 120 and max(placed) < 30
