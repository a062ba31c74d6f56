"""Passing over jobs in sets changes no start, and an exit costs little however many wait."""

from math import inf

import pytest

from skerry.jobspec.constraint import Constraint
from skerry.scheduler.model.events import (
    JobsSubmitted,
    NodeDrained,
    PartEnded,
    open_parts,
)
from skerry.scheduler.model.job import Setback
from skerry.scheduler.queue import backfill, pending
from tests.scheduler.core.bench import Bench, name
from tests.scheduler.match.build import GB, cluster, gpu, machine, with_gpus
from tests.scheduler.queue.crowd import Crowd
from tests.scheduler.queue.one_by_one import OneByOne


def starts_of(seed, *, is_naive):
    """Returns every start in turn, with its time and place."""
    history = Crowd(seed)
    if is_naive:
        state = history.state
        state.parking = OneByOne(state.resources, state.pending, state.quotas, state.sizes)
    return history.starts(60)


@pytest.fixture
def small_segments(monkeypatch):
    monkeypatch.setattr(pending, "_SEGMENT", 16)
    monkeypatch.setattr(pending, "_BATCH", 4)
    monkeypatch.setattr(pending, "_SPARE_SEGMENTS", 0)
    # Else the oracle's greater work would decide whether reservations are made again.
    monkeypatch.setattr(backfill, "_MOST_REDONE", inf)
    monkeypatch.setattr(backfill.BackfillScheduler.schedule, "__defaults__", (10**9,))


@pytest.mark.usefixtures("small_segments")
@pytest.mark.parametrize(
    "seed", [0, 1, 3, 4, 5, 41, *(pytest.param(n, marks=pytest.mark.slow) for n in range(6, 30))]
)
def test_jobs_start_as_if_each_were_tried_for_itself(seed):
    assert starts_of(seed, is_naive=False) == starts_of(seed, is_naive=True)


def sized(text):
    """Returns requests that ask for ever less memory, so that none covers an earlier one."""
    return lambda number: {"wanted": text.replace("?", f"[{4000 - number}MB]")}


GPU_JOBS = sized("slot>(core,gpu,memory?)")
MIXED = [GPU_JOBS, sized("slot>(core[8],memory?)"), lambda n: {"wanted": f"slot>memory[{n + 600}]"}]
FAIR = {"fairness": {"half-life": "1h"}}
# What the nodes have, the rules, and the waiting job of each number.
LONG_QUEUES = {
    "memory": (machine(8, 2), None, GPU_JOBS),
    "durations": (machine(8, 2), None, lambda n: GPU_JOBS(0) | {"duration": 9000 - n}),
    "different lacks": (machine(8, 2, memory=1000), None, lambda n: MIXED[n % 3](n)),
    "shares": (with_gpus(gpu(0, memory=8 * GB)), None, sized("slot>(core,gpu-memory?)")),
    "slices": (with_gpus(gpu(0, "1g.5gb", "1g.5gb")), None, sized("slot>(core,mig,memory?)")),
    "sockets": (machine(8, sockets=2), None, sized("socket>slot>(core[3],memory?)")),
    "users": (machine(8, 2), FAIR, lambda n: GPU_JOBS(n) | {"user": f"user{n % 50}"}),
    "a cap": (machine(8, 4), {"caps": {"*": {"gpus": 2}}}, GPU_JOBS),
    "users' caps": (
        machine(64, 32, memory=1000),
        FAIR | {"caps": {"*": {"gpus": 1}}},
        lambda n: GPU_JOBS(n) | {"user": f"user{n % 30}"},
    ),
    "a queue's cap": (
        machine(8, 4),
        FAIR | {"queues": {"main": {"caps": {"gpus": 2}}}},
        lambda n: GPU_JOBS(n) | {"user": f"user{n % 50}", "queue": "main"},
    ),
    "constraints": (
        machine(8, 2),
        None,
        lambda n: GPU_JOBS(n) | {"constraint": Constraint("hostlist", (), ("node0", f"x{n}"))},
    ),
}


def tries_during(bench, monkeypatch, *events):
    tried, attempt = [], backfill.BackfillScheduler._try
    with monkeypatch.context() as patch:
        patch.setattr(
            backfill.BackfillScheduler, "_try", lambda *args: tried.append(args) or attempt(*args)
        )
        bench.tell(*events)
    return len(tried)


def end_of(job):
    return PartEnded(open_parts(job)[0], 0, 0)


@pytest.mark.parametrize(("node", "rules", "job_of"), LONG_QUEUES.values(), ids=LONG_QUEUES)
def test_a_job_that_fits_is_reached_in_a_few_tries_after_an_exit(node, rules, job_of, monkeypatch):
    bench = Bench(node, rules=rules)
    bench.submit_all(*(bench.job(**{"duration": 100} | job_of(n)) for n in range(400)))
    small = bench.job("slot>core", 1, urgency=8, user="last")

    tries = tries_during(bench, monkeypatch, end_of(bench.running[0]), JobsSubmitted([small]))

    assert small.state == "RUN"
    assert tries < 12


def test_jobs_that_would_delay_a_reservation_are_passed_over_at_once(monkeypatch):
    bench = Bench(machine(8))
    _, brief = bench.submit("slot>core", 100), bench.submit("slot>core", 50)
    bench.submit("slot>core[8]", 100)
    long = sized("slot>(core,memory?)")
    bench.submit_all(*(bench.job(**long(n), duration=1000 - n) for n in range(400)))
    short = bench.job("slot>core", 100)

    tries = tries_during(bench, monkeypatch, end_of(brief), JobsSubmitted([short]))

    assert (short.state, len(bench.running)) == ("RUN", 2)
    assert tries < 12


def test_jobs_that_wait_for_a_drained_node_are_passed_over_at_once(monkeypatch):
    bench = Bench(cluster(machine(8), machine(8, 2)))
    bench.tell(NodeDrained(1, "repairs"))
    first = bench.submit("slot>core[8]")
    bench.submit_all(*(bench.job(**GPU_JOBS(n)) for n in range(400)))
    last = bench.submit("slot>core[8]")

    assert tries_during(bench, monkeypatch, end_of(first)) < 12
    assert last.state == "RUN"


def test_a_job_that_was_passed_over_for_room_still_holds_up_later_ones_at_a_cap():
    bench = Bench(
        machine(16, 1), rules={"caps": {"ada": {"cores": 5}}, "fairness": {"half-life": "off"}}
    )
    bench.submit_all(*(bench.job("slot>(core,gpu)", user="bob") for _ in range(3)))
    large = bench.submit("slot>(core[4],gpu)", user="ada")

    small = [bench.submit("slot>core", 10, user="ada") for _ in range(3)]

    assert [job.state for job in small] == ["RUN", "RUN", "SCHED"]
    assert bench.why(small[2])["behind"] == name(large)


def test_a_job_that_would_get_too_large_a_node_does_not_stand_for_one_that_fits_a_gap():
    small = Constraint("ranks", (), ("0", "1"))
    rules = {"caps": {"ada": {"cores": 4}}, "fairness": {"half-life": "off"}}
    bench = Bench(cluster(machine(2), machine(2), machine(8)), rules=rules)
    bench.submit("slot>node", 100, user="bob", constraint=small)
    bench.submit("slot[2]>node", 100, user="bob", constraint=small)

    long, short = bench.submit_all(*(bench.job("slot>node", n, user="ada") for n in (500, 50)))

    assert (long.state, short.state) == ("SCHED", "RUN")


def test_a_retry_that_its_cap_keeps_off_other_nodes_does_not_stand_for_another_users():
    bench = Bench(cluster(machine(2), machine(8)), rules={"caps": {"ada": {"cores": 4}}})
    jobs = [bench.job("slot>node", user=user) for user in ("ada", "bob")]
    for job in jobs:
        job.setback = Setback(("node0",), wary_until=100)

    bench.submit_all(*jobs)

    assert [job.state for job in jobs] == ["SCHED", "RUN"]
