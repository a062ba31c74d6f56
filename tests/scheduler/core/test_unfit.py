"""A job that a node was unfit to start goes back to the queue, and is charged nothing."""

import pytest

from skerry.jobspec.model import Retry
from skerry.scheduler.model.commands import RecordAttempt
from skerry.scheduler.model.events import (
    ClockTicked,
    JobsSubmitted,
    NodeCameUp,
    NodeWentDown,
    PartEnded,
    PartFailed,
    open_parts,
)
from tests.scheduler.core.bench import Bench, lose, name
from tests.scheduler.core.mixed import History
from tests.scheduler.match.build import copies, machine

ONE, WIDE = "slot>core", "node[2]>slot>core"


def allocated(bench, *jobs):
    """No part has started yet."""
    bench.handle(JobsSubmitted(jobs))
    bench.handle(ClockTicked(bench.now))
    return jobs


def sicken(bench, job, position=0):
    part = open_parts(job)[position]
    down = NodeWentDown(part.rank, "its disk is full")
    failed = PartFailed(part, bench.now, "node-unfit", "its disk is full")
    commands = bench.tell(down, failed)
    bench.stopping = [each for each in bench.stopping if each != part]
    return commands + bench.tell(PartEnded(part, bench.now, None))


def pair(bench):
    return allocated(
        bench, *(bench.job(ONE, submission_id=1, together="anywhere") for _ in range(2))
    )


def test_it_keeps_its_turn_its_retries_and_its_dependants_and_says_why():
    bench = Bench(machine(1))
    (job,) = allocated(bench, bench.job(ONE, retry=Retry(1)))
    later = bench.submit(ONE)
    dependants = [bench.submit(ONE, after=[(on, job)]) for on in ("afterany", "afterstart")]

    sicken(bench, job)

    assert [each.state for each in dependants] == ["DEPEND", "DEPEND"]
    assert (job.reason["code"], job.reason["node"], job.retried) == ("node_unfit", "node0", 0)
    assert bench.why(job)["message"].endswith(
        "attempt 1 could not start on node0, and it is queued again (its disk is full)"
    )
    bench.tell(NodeCameUp(0))
    assert (job.state, job.has_run, later.state) == ("RUN", False, "SCHED")


def test_it_avoids_a_node_that_refused_it_and_stays_up():
    bench = Bench(copies(machine(1), 2))
    job, other = allocated(bench, bench.job(ONE), bench.job(ONE))
    (part,) = open_parts(job)

    bench.tell(
        PartFailed(part, bench.now, "node-unfit", "no engine"), PartEnded(part, bench.now, None)
    )

    bench.stopping.clear()
    assert bench.why(job)["code"] == "retry_delay"
    bench.now += 1
    bench.tell(ClockTicked(bench.now))
    assert bench.why(job)["code"] == "retry_elsewhere"
    bench.tell(PartEnded(freed := open_parts(other)[0], bench.now, 0))
    assert (job.open_ranks, job.retried) == ({freed.rank}, 0)


def test_its_other_parts_are_gone_before_it_starts_again_and_the_time_is_not_charged():
    bench = Bench(copies(machine(1), 3), rules={"fairness": {"half-life": "1h"}})
    job = bench.submit(WIDE, user="ada")
    bench.now = 30

    sicken(bench, job, 1)
    assert (job.state, job.attempt) == ("CLEANUP", 1)
    commands = bench.tell(PartEnded(bench.stopping.pop(), 30, 15))

    (attempt,) = (each for each in commands if isinstance(each, RecordAttempt))
    assert attempt.t_run == attempt.t_end == 30
    assert (job.open_ranks, job.has_run) == ({0, 2}, False)
    assert bench.scheduler.view.recent_use("ada") == (30, pytest.approx(0, abs=1e-6))


@pytest.mark.parametrize(("kind", "state"), [("exit-timeout", "RUN"), ("exec", "INACTIVE")])
def test_a_failure_that_the_missing_part_may_have_caused_is_not_held_against_it(kind, state):
    bench = Bench(copies(machine(1), 3))
    job = bench.submit(WIDE)
    bench.tell(PartFailed(open_parts(job)[0], 0, kind, "it was made to fail"))

    sicken(bench, job, 1)
    bench.let_stop()

    assert job.state == state


@pytest.mark.parametrize("is_first", [True, False])
def test_a_cancel_is_final_whether_it_comes_before_or_after(is_first):
    bench = Bench(copies(machine(1), 3))
    job = bench.submit(WIDE)

    if is_first:
        bench.cancel(job)
    sicken(bench, job, 1)
    if not is_first:
        bench.cancel(job)
    bench.let_stop()

    assert (job.state, job.reason["code"]) == ("INACTIVE", "cancel")


def test_a_group_goes_back_and_starts_again_as_one():
    bench = Bench(copies(machine(1), 3))
    first, second = pair(bench)

    sicken(bench, first)
    assert f"it starts with {name(second)}, which has not stopped" in bench.why(first)["message"]
    assert (second.reason["node"], second.reason["job"]) == ("node0", name(first))
    bench.now = 5
    bench.let_stop()

    assert (first.t_run, second.t_run, second.attempt) == (5, 5, 2)


@pytest.mark.parametrize("canceled", [0, 1])
@pytest.mark.parametrize("has_stopped", [False, True])
def test_a_cancel_of_any_member_on_the_way_back_ends_the_group(canceled, has_stopped):
    bench = Bench(copies(machine(1), 2))
    group = bench.submit_all(bench.job(ONE), bench.job(ONE), together="anywhere")
    sicken(bench, group[0])
    if has_stopped:
        bench.let_stop()

    bench.cancel(group[canceled])
    bench.let_stop()

    assert [job.reason["code"] for job in group] == ["cancel", "cancel"]
    assert not bench.core.active


def test_a_nested_job_goes_back_within_its_instance():
    bench = Bench(copies(machine(1), 2))
    owner = bench.submit(WIDE, nested=True)
    bench.submit(ONE, parent=owner.id)
    (job,) = allocated(bench, bench.job(ONE, parent=owner.id))

    sicken(bench, job)
    assert (job.state, job.reason["node"], owner.state) == ("SCHED", "node1", "RUN")
    bench.tell(NodeCameUp(1))

    assert (job.state, job.attempt) == ("RUN", 2)


def test_an_owner_goes_back_and_gets_a_new_instance():
    bench = Bench(copies(machine(1), 2))
    (owner,) = allocated(bench, bench.job(ONE, nested=True))

    sicken(bench, owner)
    job = bench.submit(ONE, parent=owner.id)

    assert (owner.attempt, owner.open_ranks, job.open_ranks) == (2, {1}, {1})


@pytest.mark.parametrize("seed", range(8))
def test_unfit_nodes_fail_no_job_of_a_random_history(seed):
    history = History(seed)
    bench, rng = history.bench, history.rng
    for _ in range(120):
        history.step()
        if running := [job for job in bench.running if job.state == "RUN" and job.open_ranks]:
            job = rng.choice(running)
            group = [
                each
                for each in history.jobs
                if each.attributes.submission_id == job.attributes.submission_id
            ]
            is_whole = not job.attributes.together or all(each.state == "RUN" for each in group)
            if is_whole and rng.random() < 0.3:
                rank, retried = min(job.open_ranks), job.retried
                sicken(bench, job)
                bench.tell(NodeCameUp(rank))
                assert job.state != "INACTIVE" and job.retried == retried
        history.check()

    for job in list(bench.core.active.values()):
        bench.cancel(job)
    bench.let_stop()
    assert not (bench.core.active or bench.table.nested or bench.resources.held)


def test_a_member_that_was_sent_back_runs_on_when_it_would_stop_shunning_that_node():
    bench = Bench(copies(machine(1), 3))
    first, second = allocated(
        bench, *(bench.job(ONE, submission_id=1, together="anywhere") for _ in range(2))
    )
    bench.tell(PartFailed(open_parts(first)[0], 0, "node-unfit", "it has no container engine"))
    bench.let_stop()

    bench.advance(100)

    assert [(job.state, job.attempt) for job in (first, second)] == [("RUN", 2)] * 2


def test_a_group_that_was_sent_back_does_not_start_without_a_member_that_is_then_lost():
    bench = Bench(copies(machine(1), 3))
    first, second = pair(bench)
    sicken(bench, first)

    lose(bench, min(second.open_ranks))
    bench.advance(100)

    assert [job.reason["code"] for job in (first, second)] == ["group", "node_lost"]
    assert not bench.core.active
