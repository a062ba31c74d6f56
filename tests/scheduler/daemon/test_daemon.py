"""The daemon's turn, in this process: commit before acting, failed commits, timers and restarts."""

import asyncio
import time

import pytest

from skerry.scheduler.daemon import daemon, placement
from skerry.scheduler.match.record import to_record
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.events import PartEnded, PartFailed, PartStarted
from skerry.scheduler.model.submission import Idempotency, QueueFullError
from skerry.scheduler.store.codec import decode_jobs
from tests.scheduler.daemon.rig import Call
from tests.virtual_time import START


@pytest.fixture
def rig(in_process):
    return in_process()


def commits(rig):
    return sum(rig.daemon.counters.commits.counts)


def test_nodes_are_told_only_what_is_already_on_disk(rig):
    job = rig.submit()
    rig.cancel(job)
    rig.nodes.end(job, signal=15)

    assert rig.nodes.calls == [
        Call("launch", job, "RUN"),
        Call("stop", job, "CLEANUP"),
        Call("forget", job, "INACTIVE"),
    ]


def test_a_submission_that_cannot_be_stored_leaves_no_trace(rig):
    rig.break_disk()
    with pytest.raises(StoreError, match="cannot write to the state directory"):
        rig.submit(cores=40)
    assert (rig.nodes.calls, dict(rig.core.active)) == ([], {})

    rig.mend_disk()
    job = rig.submit(cores=40)
    assert rig.nodes.calls == [Call("launch", job, "RUN")]


def test_an_end_that_cannot_be_stored_is_not_confirmed_and_starts_nothing_until_it_is(rig):
    first, second = rig.submit(cores=40), rig.submit(cores=40)
    waiting = rig.time.start(rig.daemon.wait(first, 600))
    rig.break_disk()
    rig.nodes.end(first)
    rig.time.advance(30)

    assert rig.nodes.calls == [Call("launch", first, "RUN")]
    assert not waiting.done() and "cannot write" in rig.store.health.trouble

    rig.mend_disk()
    rig.time.advance(1)
    assert rig.states(first, second) == ["COMPLETED", "RUN"]
    assert (rig.nodes.jobs("forget"), rig.nodes.jobs("launch")) == ([first], [first, second])
    assert waiting.done() and rig.store.health.trouble is None


def test_a_cancel_is_carried_out_even_if_it_cannot_be_stored(rig):
    job = rig.submit()
    rig.break_disk()
    with pytest.raises(StoreError, match="acts on this, but forgets it"):
        rig.cancel(job)
    assert Call("stop", job, "RUN") in rig.nodes.calls

    rig.nodes.end(job, signal=15)
    rig.mend_disk()
    rig.time.advance(1)
    assert rig.states(job) == ["CANCELED"]


def test_no_other_stop_is_carried_out_before_it_is_stored(in_process):
    rig = in_process(nodes=2)
    job = rig.submit(nodes=2)
    rig.break_disk()
    rig.nodes.report(PartFailed(rig.nodes.parts_of(job)[0], rig.now, "oom", "ran out of memory"))
    rig.time.advance(200)
    assert not rig.nodes.jobs("stop")

    rig.mend_disk()
    rig.time.advance(1)
    assert rig.nodes.calls[-1] == Call("stop", job, "CLEANUP")


def test_a_fault_in_a_turn_stops_the_daemon_and_a_restart_goes_by_the_disk(rig, monkeypatch):
    def fault(*arguments):
        update_jobs(*arguments)
        raise RuntimeError("a bug")

    update_jobs = rig.store.writer.update_jobs
    first, second = rig.submit(cores=40), rig.submit(cores=40)
    monkeypatch.setattr(rig.store.writer, "update_jobs", fault)
    rig.nodes.end(first)
    rig.time.advance(5)
    assert rig.states(first, second) == ["RUN", "SCHED"]
    assert rig.nodes.calls == [Call("launch", first, "RUN")]

    with pytest.raises(RuntimeError, match="a bug"):
        rig.stop()
    rig.start()
    assert rig.states(first, second) == ["COMPLETED", "RUN"]


def test_nothing_starts_until_a_deleted_database_has_been_written_again(rig):
    first, second = rig.submit(cores=40), rig.submit(cores=40)
    (rig.state / "skerry.db").unlink()
    rig.nodes.end(first)
    rig.time.advance(2)
    assert rig.nodes.calls == [Call("launch", first, "RUN")]

    rig.time.advance(3)
    rig.restart(kill=True)
    assert rig.states(first, second) == ["COMPLETED", "RUN"]
    assert rig.nodes.jobs("launch") == [first, second]


def test_whatever_arrives_together_shares_one_commit(rig):
    running = rig.submit(cores=40)
    (part,) = rig.nodes.parts_of(running)
    before = commits(rig)

    async def all_at_once():
        submitting = asyncio.gather(*(rig.daemon.submit(rig.submission({})) for _ in range(20)))
        rig.daemon.post(PartEnded(part, rig.now, 0))
        return await submitting

    jobs = [job for (job,) in rig.run(all_at_once())]
    assert commits(rig) == before + 1
    assert jobs == sorted(set(jobs)) == rig.nodes.jobs("launch")[1:]


@pytest.mark.parametrize("steps", [1, 3, 12])
def test_a_rush_shares_a_commit_however_many_steps_a_request_takes(rig, monkeypatch, steps):
    async def request(steps):
        for _ in range(steps):
            time.sleep(0.0001)  # as a framework works
            await asyncio.sleep(0)
        return await rig.daemon.submit(rig.submission({}))

    async def rush():
        return await asyncio.gather(request(0), request(0), request(steps))

    monkeypatch.setattr(daemon, "_GATHERING_SECONDS", 60)
    before = commits(rig)
    rig.run(rush())
    assert commits(rig) == before + 1


def test_a_loop_that_is_never_idle_does_not_put_a_commit_off_for_ever(rig):
    async def rush():
        submitting = asyncio.gather(*(rig.daemon.submit(rig.submission({})) for _ in range(2)))
        while not submitting.done():
            time.sleep(0.0001)
            await asyncio.sleep(0)

    rig.run(rush())
    assert len(rig.nodes.jobs("launch")) == 2


def test_a_start_waits_briefly_to_share_a_commit(rig):
    first, second = rig.submit(), rig.submit()
    before = commits(rig)
    rig.nodes.start(first)
    rig.nodes.start(second)
    assert commits(rig) == before

    rig.time.advance(0.011)
    assert commits(rig) == before + 1
    assert rig.stored(first)["started"] and rig.stored(second)["started"]


def test_an_idle_daemon_commits_nothing(rig):
    rig.submit(cores=40), rig.submit(cores=40)
    before = commits(rig)
    rig.time.advance(600)
    assert commits(rig) == before


def test_retries_of_one_submission_make_one_job_before_and_after_its_commit(rig):
    submission = rig.submission({}, idempotency=Idempotency("key", b"digest"))

    async def twice():
        return await asyncio.gather(rig.daemon.submit(submission), rig.daemon.submit(submission))

    first, again = rig.run(twice())
    rig.restart(kill=True)
    assert first == again == rig.run(rig.daemon.submit(submission)) == rig.nodes.jobs("launch")


def test_jobs_that_await_their_commit_count_towards_the_most_that_may_be_active(in_process):
    rig = in_process(max_jobs=2)

    async def three():
        submitting = (rig.daemon.submit(rig.submission({})) for _ in range(3))
        return await asyncio.gather(*submitting, return_exceptions=True)

    assert [type(answer) for answer in rig.run(three())] == [list, list, QueueFullError]


def test_a_wait_ends_with_its_time_or_its_job(rig):
    job = rig.submit()
    brief, patient = (rig.time.start(rig.daemon.wait(job, seconds)) for seconds in (10, 600))
    rig.time.advance(11)
    assert (brief.done(), patient.done()) == (True, False)
    rig.nodes.end(job)
    assert patient.done()


def test_a_job_is_stopped_in_time_for_its_grace_with_no_event_to_prompt_it(in_process):
    rig = in_process(ends_at=START + 1000)
    job = rig.submit(grace=100)
    rig.time.advance(850)
    assert not rig.nodes.jobs("stop")
    rig.time.advance(50)
    assert rig.nodes.jobs("stop") == [job]


def test_a_time_limit_runs_from_the_real_start_however_long_the_launch_takes(rig):
    job = rig.submit(duration=3)
    rig.time.advance(5)
    rig.nodes.start(job)
    rig.time.advance(1)

    assert rig.nodes.launches[job].jobspec.duration == 3  # The node counts it from its own start.
    assert (rig.stored(job)["t_run"], rig.core.active[job].expiration) == (START + 5, START + 8)
    rig.nodes.end(job)
    assert rig.states(job) == ["COMPLETED"] and not rig.nodes.jobs("stop")


def test_a_job_that_its_node_times_out_ends_as_that_although_it_has_retries(rig):
    job = rig.submit(duration=3, retries=1)
    (part,) = rig.nodes.parts_of(job)
    rig.nodes.start(job)
    rig.time.advance(3)
    rig.nodes.report(PartFailed(part, rig.now, "timeout", "reached its time limit"))
    rig.nodes.end(job, signal=15)
    assert rig.states(job) == ["TIMEOUT"]


def test_a_retry_waits_for_its_delay_through_a_restart(rig):
    job = rig.submit(retries=1, retry_delay=100)
    rig.nodes.start(job)
    rig.nodes.end(job, exit_code=1)
    rig.time.advance(50)
    rig.restart(kill=True)
    rig.time.advance(49)
    assert rig.states(job) == ["SCHED"]

    rig.time.advance(2)
    assert rig.nodes.launches[job].key.attempt == 2


def test_repeated_reports_free_nothing_twice(rig):
    first, second, third = (rig.submit(cores=40) for _ in range(3))
    (part,) = rig.nodes.parts_of(first)
    rig.nodes.end(first, exit_code=3)
    rig.nodes.report(PartStarted(part, rig.now), PartEnded(part, rig.now, 0))

    assert rig.states(first, second, third) == ["FAILED", "RUN", "SCHED"]
    assert rig.nodes.jobs("forget") == [first, first]  # The node has not heard the first.


@pytest.mark.parametrize("kill", [False, True], ids=["stopped", "killed"])
def test_a_restart_adopts_what_runs_and_hears_what_ended_meanwhile(rig, kill):
    ends, runs_on, waits = (rig.submit(cores=20) for _ in range(3))
    rig.stop(kill=kill)
    rig.nodes.end(ends, exit_code=7)
    rig.start()

    assert rig.states(ends, runs_on, waits) == ["FAILED", "RUN", "RUN"]
    assert rig.nodes.jobs("adopt") == [ends, runs_on]
    assert rig.nodes.jobs("launch") == [ends, runs_on, waits]


def test_an_end_that_a_killed_daemon_could_not_store_is_heard_again(rig):
    job = rig.submit()
    rig.break_disk()
    rig.nodes.end(job, exit_code=7)
    rig.restart(kill=True)

    assert (rig.states(job), rig.stored(job)["status"]) == (["FAILED"], 7 << 8)
    assert not rig.nodes.unconfirmed_ends


def test_a_restart_stops_again_a_job_that_was_canceled(rig):
    job = rig.submit(retries=3)
    rig.cancel(job)
    rig.restart(kill=True)
    assert rig.nodes.jobs("stop") == [job, job]
    rig.nodes.end(job, signal=15)
    assert rig.states(job) == ["CANCELED"]


def test_copies_with_equal_grants_are_each_stored_on_their_own_node(in_process):
    rig = in_process(nodes=3)
    one = rig.submission({"cores": 40, "gpus": 4})
    copies = rig.run(rig.daemon.submit(one._replace(jobspecs=one.jobspecs * 3, copies=range(3))))

    reader = rig.store.reader
    stored = decode_jobs(reader.active_jobs(), rig.store.jobspecs.get, reader.numbering())
    records = {job.id: job.record for job, _ in stored}

    assert list(records) == copies
    for job, record in records.items():
        allocation, cluster = rig.core.active[job].allocation, rig.core.table.cluster
        assert record == to_record(allocation, cluster)
        shown = reader.job(job).public["placement"]
        assert shown == placement.describe(one.jobspecs[0], allocation, cluster)
    assert rig.store.database.execute("SELECT count(*) FROM grants").fetchone()[0] == 1


def test_the_stored_use_of_a_user_is_never_a_second_behind_even_after_a_failed_commit(rig):
    def lag():
        stored, known = rig.store.reader.recent_use(), rig.core.scheduler.view.recent_use("ann")
        return known[0] - stored["ann"][0]

    for _ in range(8):
        job = rig.submit(cores=40)
        rig.time.advance(0.3)
        rig.nodes.end(job)
        assert lag() < 1

    job = rig.submit(cores=40)
    rig.time.advance(100)
    rig.break_disk()
    rig.nodes.end(job)
    rig.mend_disk()
    rig.time.advance(2)
    assert lag() == 0


def test_a_wait_that_runs_out_leaves_others_waiting_for_the_same_job(rig):
    job = rig.submit()
    brief, long = (rig.time.loop.create_task(rig.daemon.wait(job, limit)) for limit in (1, 100))

    rig.time.advance(2)
    assert (brief.done(), long.done()) == (True, False)

    rig.nodes.end(job)
    assert long.done()
