"""A retry pauses, and prefers nodes on which the job has not failed."""

import pytest

from skerry.jobspec import constraint
from skerry.jobspec.model import Retry
from skerry.scheduler.model.events import NodeDrained, PartEnded, open_parts
from tests.scheduler.core.bench import Bench
from tests.scheduler.match.build import cluster, copies, machine

ONE = "slot>core"


def fail_and_wait(bench, job):
    """How long it takes to run again."""
    failed_at = bench.now
    bench.finish(job, status=256)
    while job.state != "RUN":
        bench.advance(bench.core.next_tick())
    return bench.now - failed_at


@pytest.mark.parametrize(
    ("retry", "pauses"),
    [
        (Retry(12), [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]),
        (Retry(6, delay=600), [600, 1200, 2400, 4800, 9600, 9600]),
        (Retry(2, delay=0), [0, 0]),
    ],
)
def test_pauses_grow_up_to_a_cap(retry, pauses):
    bench = Bench(machine())
    job = bench.submit(ONE, retry=retry)

    assert [fail_and_wait(bench, job) for _ in pauses] == pauses


@pytest.mark.parametrize("policy", ["easy", "fcfs"])
def test_a_paused_job_says_until_when_blocks_nobody_and_then_has_its_old_turn(policy):
    bench = Bench(machine(1), policy)
    job = bench.submit(ONE, retry=Retry(3, delay=90))
    second, third = bench.submit(ONE), bench.submit(ONE)

    bench.finish(job, status=256)
    reason = bench.why(job)
    assert (reason["code"], reason["until"], second.state) == ("retry_delay", 90, "RUN")
    assert reason["message"].startswith(
        "it waits until 1970-01-01 00:01:30 UTC, which is in 1m 30s, before retry 1 of 3"
    )
    bench.advance(90)
    bench.finish(second)

    assert (job.state, third.state) == ("RUN", "SCHED")


def test_a_hold_neither_ends_a_pause_nor_is_ended_by_it_and_a_cancel_leaves_no_alarm():
    bench = Bench(machine())
    released, held, canceled = jobs = [bench.submit(ONE, retry=Retry(1, delay=9)) for _ in "abc"]
    bench.finish(*jobs, status=256)

    for job, urgency in (released, 0), (released, 16), (held, 0):
        bench.change(job, urgency=urgency)
    bench.cancel(canceled)
    assert [bench.why(job)["code"] for job in bench.waiting] == ["retry_delay", "held"]
    bench.advance(9)
    assert bench.running == [released] and bench.core.next_tick() is None
    bench.change(held, urgency=16)

    assert held.state == "RUN"


@pytest.mark.parametrize("is_nested", [False, True])
def test_retries_go_round_the_nodes(is_nested):
    bench = Bench(copies(machine(2), 4))
    bench.submit("slot>core[2]")
    parent = bench.submit("node[3]>slot>core", nested=True).id if is_nested else 0
    job = bench.submit(ONE, retry=Retry(6), parent=parent)

    visited = []
    for _ in range(6):
        visited += job.open_ranks
        fail_and_wait(bench, job)

    assert visited[:4] == [1, 2, 3, 1]
    assert all(visited[turn] != visited[turn + 1] for turn in range(5))


def test_a_wide_job_avoids_only_the_node_that_failed_first():
    bench = Bench(copies(machine(1), 3))
    job = bench.submit("node[2]>slot>core", retry=Retry(1, delay=0))
    first, second = open_parts(job)

    bench.tell(PartEnded(second, 0, 256), PartEnded(first, 0, 15))

    assert job.open_ranks == {0, 2}


@pytest.mark.parametrize(("is_freed", "rank", "start"), [(True, 1, 20), (False, 0, 40)])
def test_it_waits_a_while_for_a_busy_node_and_keeps_nobody_off_the_other(is_freed, rank, start):
    bench = Bench(copies(machine(1), 2))
    job, holder = bench.submit(ONE, retry=Retry(1, delay=10)), bench.submit(ONE)
    bench.finish(job, status=256)
    bench.advance(20)
    reason = bench.why(job)
    assert (reason["code"], reason["until"]) == ("retry_elsewhere", 40)
    assert "for a node other than node0" in reason["message"]

    twin = bench.job(job.request)
    twin.attributes = job.attributes
    bench.submit_all(twin)
    assert twin.open_ranks == {0}
    bench.finish(twin, *[holder] * is_freed)
    bench.advance(100)

    assert (job.open_ranks, job.t_run) == ({rank}, start)


def test_it_does_not_wait_for_a_node_that_it_could_not_have():
    bench = Bench(copies(machine(1), 3))
    bench.tell(NodeDrained(1, "repairs"))
    not_the_last = constraint.parse({"hostlist": ["node[0-1]"]})
    job = bench.submit(ONE, retry=Retry(1), constraint=not_the_last)

    assert fail_and_wait(bench, job) == 1


def test_it_is_not_steered_over_its_cap():
    bench = Bench(cluster(machine(2), machine(4)), rules={"caps": {"*": {"cores": 2}}})
    job = bench.submit("slot>node", user="ada", retry=Retry(1))

    fail_and_wait(bench, job)

    assert job.open_ranks == {0}


def test_it_is_not_steered_into_a_reservation():
    bench = Bench(copies(machine(2), 3))
    on_second = {"constraint": constraint.parse({"hostlist": ["node1"]})}
    job = bench.submit(ONE, retry=Retry(1))
    bench.submit(ONE, 100, **on_second)
    bench.submit("slot>core[2]", urgency=20, **on_second)

    fail_and_wait(bench, job)

    assert job.open_ranks == {2}
