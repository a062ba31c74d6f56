"""Which job goes next, under each policy."""

import pytest

from skerry.scheduler.match.matcher import Matcher
from skerry.scheduler.model.events import (
    ClockTicked,
    JobsSubmitted,
    NodeDrained,
    NodeUndrained,
    PartEnded,
    PartStarted,
    open_parts,
)
from skerry.scheduler.queue.backfill import POLICIES
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.match.build import copies, machine, request

BACKFILLING = ["easy", "hybrid", "conservative"]


def nodes(count):
    return f"slot[{count}]>node"


def behind_a_wide_job(policy):
    bench = Bench(copies(machine(), 4), policy)
    bench.submit(nodes(2), 100)
    jobs = []
    for moment, (width, duration) in enumerate([(4, 50), (2, 60), (2, 200)], 1):
        bench.run_until(moment)
        jobs.append(bench.submit(nodes(width), duration))
    return bench, *jobs


@pytest.mark.parametrize("policy", BACKFILLING)
def test_a_short_job_fills_the_gap_and_a_stream_of_small_ones_does_not_delay_a_wide_one(policy):
    bench, wide, short, long = behind_a_wide_job(policy)
    for moment in range(4, 200, 5):
        bench.run_until(moment)
        bench.submit(nodes(1), 30)

    assert (short.t_run, wide.t_run, long.t_run) == (2, 100, 150)


def test_first_come_first_served_lets_nothing_pass_and_says_so():
    bench, wide, short, _ = behind_a_wide_job("fcfs")

    assert bench.why(wide)["estimated_start"] == 100
    assert (bench.why(short)["code"], bench.why(short)["behind"]) == ("queued", name(wide))
    bench.run_until(200)
    assert (wide.t_run, short.t_run) == (100, 150)


@pytest.mark.parametrize(
    ("policy", "moved_to"), [("easy", None), ("hybrid", 130), ("conservative", 130)]
)
def test_an_estimate_moves_or_goes_when_a_more_urgent_job_arrives(policy, moved_to):
    bench, wide, *_ = behind_a_wide_job(policy)
    bench.run_until(50)
    assert bench.why(wide)["estimated_start"] == 100

    urgent = bench.submit(nodes(4), 30, urgency=20)

    assert bench.why(urgent)["estimated_start"] == 100
    assert bench.why(wide)["estimated_start"] == moved_to
    bench.run_until(200)
    assert (urgent.t_run, wide.t_run) == (100, 130)


def test_an_estimate_follows_a_job_that_ends_early_and_is_never_in_the_past():
    bench = Bench(machine(4))
    late, early = bench.submit("slot>core[2]", 50, runs_for=90), bench.submit("slot>core[2]", 100)
    wide = bench.submit("slot>core[4]")
    assert bench.why(wide)["estimated_start"] == 100

    bench.cancel(early)
    bench.finish(early)
    assert bench.why(wide)["estimated_start"] == 50
    bench.run_until(60)
    assert (bench.running, bench.why(wide)["estimated_start"]) == ([late], 60)


@pytest.mark.parametrize(("policy", "second_starts"), [("easy", 302), ("conservative", 200)])
def test_only_a_deeper_policy_protects_the_second_waiting_job(policy, second_starts):
    bench = Bench(copies(machine(), 4), policy)
    bench.submit(nodes(3), 100)
    bench.submit(nodes(2), 100)
    second = bench.submit(nodes(4), 100)
    bench.run_until(2)
    bench.submit(nodes(1), 300)

    bench.run_until(1000)
    assert second.t_run == second_starts


@pytest.mark.parametrize("policy", BACKFILLING)
@pytest.mark.parametrize("duration", [0, 100])
def test_waiting_gpu_jobs_idle_no_core_that_they_could_not_use(policy, duration):
    bench = Bench(machine(8, 2), policy)
    for _ in range(20):
        bench.submit("slot>(core,gpu)", duration)

    cpu_jobs = [bench.submit("slot>core") for _ in range(7)]

    assert [job.t_run for job in cpu_jobs] == [0] * 6 + [None]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_wide_job_starts_though_nobody_sets_a_duration(policy):
    bench = Bench(copies(machine(4), 2), policy)
    for seconds in range(10, 18):
        bench.submit("slot>core", runs_for=seconds)
    wide = bench.submit("node[2]>slot>core[3]", runs_for=5)

    for moment in range(1, 40):
        bench.run_until(moment)
        bench.submit("slot>core", runs_for=10)

    assert wide.t_run <= 17


@pytest.mark.parametrize("policy", POLICIES)
def test_a_job_blocked_by_a_drained_node_blocks_nobody_and_is_first_again_afterwards(policy):
    bench = Bench(copies(machine(), 2), policy)
    bench.tell(NodeDrained(1, "a bad fan"))
    wide, small = bench.submit(nodes(2), 10), bench.submit(nodes(1), 10)
    later = bench.submit(nodes(1), 100)
    assert bench.running == [small]

    bench.tell(NodeUndrained(1))
    bench.run_until(200)
    assert (wide.t_run, later.t_run) == (10, 20)


@pytest.mark.parametrize("policy", POLICIES)
def test_urgency_goes_first_then_age_and_urgency_zero_holds(policy):
    bench = Bench(machine(1), policy)
    bench.submit("slot>core", 1)
    jobs = [bench.submit("slot>core", 1, urgency=each) for each in (16, 0, 3, 31, 16, 20)]

    bench.run_until(10)

    assert [job.t_run for job in jobs] == [3, None, 5, 1, 4, 2]
    assert bench.why(jobs[1])["code"] == "held"


def test_cancelling_a_reserved_job_lets_those_behind_it_start():
    bench, wide, _, long = behind_a_wide_job("easy")
    bench.run_until(70)

    bench.cancel(wide)

    assert (wide.result, long.t_run) == ("CANCELED", 70)


@pytest.mark.parametrize(
    "waiting",
    [
        lambda _: (request("slot>(core,gpu)"), 10),
        lambda number: (request("slot>(core,gpu)"), 10 + number),
        lambda number: (request(f"slot>(core,memory[{number + 1}MB])"), 10),
    ],
    ids=["equal", "other durations", "other requests"],
)
def test_an_exit_costs_a_few_matches_however_many_jobs_wait(waiting, monkeypatch):
    bench = Bench(machine(2, 1))
    bench.tell(JobsSubmitted([bench.job(*waiting(number)) for number in range(2000)]))
    tried, match = [], Matcher.match
    monkeypatch.setattr(Matcher, "match", lambda *args: tried.append(args) or match(*args))
    before = len(bench.waiting)

    bench.finish(bench.running[0])

    assert len(bench.waiting) == before - 1
    assert len(tried) < 10


@pytest.mark.parametrize("policy", BACKFILLING)
def test_a_stream_of_limited_jobs_delays_a_wide_one_by_one_limit_at_most(policy):
    bench = Bench(machine(4), policy)
    bench.submit("slot>core", runs_for=50)
    wide = bench.submit("slot>core[4]", runs_for=5)

    for moment in range(1, 120, 7):
        bench.run_until(moment)
        bench.submit("slot>core", 20)

    assert 50 < wide.t_run <= 50 + 20


def test_a_slow_launch_moves_the_estimates_behind_it():
    bench = Bench(machine(4))
    slow, waiting = bench.job("slot>core[4]", 3), bench.job("slot>core[4]", 3)
    bench.handle(JobsSubmitted([slow, waiting]))
    bench.handle(ClockTicked(0))
    assert bench.why(waiting)["estimated_start"] == 3

    bench.now = 5
    bench.tell(PartStarted(open_parts(slow)[0], 5))

    assert bench.why(waiting)["estimated_start"] == slow.expiration == 8


def test_only_reservations_that_could_matter_are_made_if_nobody_wants_estimates():
    bench = Bench(machine(4), "conservative")
    bench.scheduler.keeps_estimates = False
    bench.submit("slot>core[2]", 100)
    wide = [bench.submit("slot>core[4]", 100) for _ in range(50)]
    assert not bench.scheduler.view.reserved

    long = bench.submit("slot>core", 500)
    assert (long.t_run, list(bench.scheduler.view.reserved)) == (None, wide[:1])

    bench.cancel(wide[7])
    assert bench.submit("slot>core", 50).t_run == 0
    assert list(bench.scheduler.view.reserved) == [*wide[:7], *wide[8:], long]


@pytest.mark.parametrize(("policy", "ahead"), [("easy", 400), ("hybrid", 64)])
def test_exits_between_all_passes_do_not_hide_a_job_far_down_the_line(policy, ahead):
    bench = Bench(machine(8, 2), policy)
    bench.submit("slot>(core,gpu)", 1000)
    quick = [bench.job("slot>(core,gpu)", 1, urgency=20) for _ in range(60)]
    bench.tell(JobsSubmitted(quick[:1]))
    blocked = [bench.job(f"slot>(gpu[2],memory[{size + 1}MB])", 10) for size in range(ahead)]
    last = bench.job("slot>core", 100)
    bench.handle(JobsSubmitted([*quick[1:], *blocked, last]))

    for job in quick[:50]:
        bench.handle(PartEnded(open_parts(job)[0], 0, 0))
        bench.handle(ClockTicked(0))

    assert last.t_run == 0
