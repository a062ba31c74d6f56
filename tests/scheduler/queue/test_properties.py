"""Random clusters and histories through the core. The bench checks the books after every event."""

import random
from math import inf

import pytest

from skerry.scheduler.model.events import NodeDrained, NodeUndrained
from tests.scheduler.core.bench import Bench
from tests.scheduler.match.build import copies, machine
from tests.scheduler.match.chance import any_cluster, any_request

# On so short a queue, hybrid is conservative.
RUNS = [(policy, seed) for seed, policy in enumerate(["fcfs", "easy", "easy", "conservative"] * 6)]


def requests_that_fit(bench, rng):
    drawn = (any_request(rng)[1] for _ in range(30))
    return [each for each in drawn if bench.explainer.why_never(each) is None][:6]


@pytest.mark.parametrize(("policy", "seed"), RUNS)
def test_every_waiting_job_has_a_true_reason_and_in_the_end_all_run_and_nothing_leaks(policy, seed):
    rng = random.Random(seed)
    bench = Bench(any_cluster(rng), policy)
    ranks = range(len(bench.resources.cluster.nodes))
    unused = [bench.resources.state.free(rank) for rank in ranks]
    wanted, jobs = requests_that_fit(bench, rng), []
    for _ in range(40):
        bench.run_until(bench.now + rng.choice([0, 1, 5]))
        chance = rng.random()
        if chance < 0.1:
            rank = rng.choice(ranks)
            bench.tell(rng.choice([NodeDrained(rank, "repairs"), NodeUndrained(rank)]))
        elif chance < 0.2 and bench.waiting:
            bench.cancel(rng.choice(bench.waiting))
        else:
            duration, urgency = rng.choice([0, 5, 20, 40]), rng.choice([16, 16, 8, 20])
            runs_for = rng.randint(1, 30)  # sometimes past its limit, as if it ignored SIGTERM
            jobs.append(
                bench.submit(rng.choice(wanted), duration, runs_for=runs_for, urgency=urgency)
            )
        for job in bench.waiting[-3:]:
            reason = bench.why(job)
            assert reason["code"] not in ("starting", "unsatisfiable"), reason
            fits = bench.resources.matcher.fits(job.request, bench.resources.state)
            assert fits == (reason["code"] in ("reserved", "queued")), reason

    bench.tell(*map(NodeUndrained, ranks))
    bench.run_until(inf)
    assert {job.result for job in jobs} <= {"COMPLETED", "CANCELED"}
    assert [bench.resources.state.free(rank) for rank in ranks] == unused


def starts_and_promises(policy, seed, is_watched):
    rng = random.Random(seed)
    bench = Bench(any_cluster(rng), policy)
    wanted, jobs, promised = requests_that_fit(bench, rng), [], {}
    for _ in range(40):
        bench.run_until(bench.now + rng.choice([0, 1, 5]))
        duration = rng.randint(1, 40)
        asked = rng.choice(wanted), duration
        jobs.append(bench.submit(*asked, runs_for=rng.choice([duration, duration / 2])))
        reservations = bench.scheduler.view.reservations(bench.now) if is_watched else {}
        for job, reservation in list(reservations.items())[:1]:
            promised[job.id] = min(reservation.start, promised.get(job.id, inf))
    bench.run_until(inf)
    return {job.id: job.t_run for job in jobs}, promised


@pytest.mark.parametrize(("policy", "seed"), RUNS)
def test_backfill_never_delays_the_first_reservation_whether_or_not_anyone_looks(policy, seed):
    watched, promised = starts_and_promises(policy, seed, is_watched=True)
    unwatched, _ = starts_and_promises(policy, seed, is_watched=False)

    assert promised
    for starts in watched, unwatched:
        assert [job for job, start in promised.items() if starts[job] > start] == []


@pytest.mark.parametrize("seed", [29, 52, 76, 145])
def test_a_backfilled_job_delays_none_of_many_reservations(seed):
    rng, bench = random.Random(seed), Bench(copies(machine(6, 2), 3), "hybrid")
    requests = [*(f"slot>core[{cores}]" for cores in (1, 2, 3, 5)), "slot>(core,gpu)"]
    requests += "slot>(core[2],gpu[2])", "node[2]>slot>core", "node[2]>slot>core[4]"
    requests += "slot>node", "slot[4]>core[2]"
    submit_and_delay_none(bench, requests, rng)


def test_reservations_are_kept_after_a_backfilled_start_if_new_ones_would_be_later():
    rng = random.Random(82)  # one history in a hundred or so
    bench = Bench(any_cluster(rng), "hybrid")
    submit_and_delay_none(bench, requests_that_fit(bench, rng), rng)


def submit_and_delay_none(bench, requests, rng):
    for _ in range(25):
        bench.run_until(bench.now + rng.choice([0, 0, 1, 3]))
        before = dict(bench.scheduler.view.reservations(bench.now))

        bench.submit(rng.choice(requests), rng.choice(range(5, 60, 5)))

        after = bench.scheduler.view.reservations(bench.now)
        assert [job.id for job in before if after[job].start > before[job].start] == []
