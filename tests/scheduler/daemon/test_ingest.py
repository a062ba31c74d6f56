"""A submission that is stored in pieces is still all or nothing."""

import asyncio
import sys
from itertools import pairwise

import pytest

from skerry.scheduler.daemon import ingest
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.model.events import JobCanceled
from skerry.scheduler.model.submission import Idempotency, InstanceGoneError, QueueFullError
from skerry.scheduler.store import ended
from skerry.scheduler.store.search import JobQuery
from tests.scheduler.daemon.rig import USER

TABLES = "jobspecs", "templates", "dependencies", "jobs", "submissions", "tags"
COUNT = 30


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(ingest, "_MOST_WEIGHT", 8)


def sweep(rig, *dependencies, **how):
    """Each job has its own name, and waits for the one before."""
    after = [list(dependencies)] + [[f"afterok:#{n}"] for n in range(COUNT - 1)]
    jobspecs = ({"name": f"n{n}", "dependencies": each} for n, each in enumerate(after))
    return rig.submission(*jobspecs, tags=["sweep"], **how)


def rows(rig):
    count = rig.store.database.execute
    return {table: count(f"SELECT count(*) FROM {table}").fetchone()[0] for table in TABLES}


def half_staged(rig, submission, meanwhile):
    """Return the outcome of the submission, and of what is done once some of it is stored."""

    async def both():
        before, task = rows(rig)["templates"], asyncio.create_task(rig.daemon.submit(submission))
        while rows(rig)["templates"] < before + 8:
            await asyncio.sleep(0)
        other = await meanwhile()
        return (await asyncio.gather(task, return_exceptions=True))[0], other

    return rig.run(both())


def test_nobody_sees_the_pieces_and_a_small_submission_goes_first(in_process):
    rig = in_process()

    async def look_and_submit():
        ids = await rig.daemon.submit(rig.submission({"name": "small"}))
        assert 1 < rows(rig)["templates"] <= COUNT
        assert rig.store.reader.jobs(JobQuery(9, name="n0")) == []
        assert [job.id for job in rig.store.reader.jobs(JobQuery(9))] == ids
        return ids

    ids, (small,) = half_staged(rig, sweep(rig), look_and_submit)

    assert small < ids[0] < ids[-1] < rig.submit()
    rig.restart(kill=True)
    jobs = list(map(rig.store.reader.job, ids))
    assert [job.public["name"] for job in jobs] == [f"n{n}" for n in range(COUNT)]
    assert jobs[0].public["t_submit"] >= rig.store.reader.job(small).public["t_submit"]
    for job in ids:
        rig.nodes.end(job)
    assert rig.states(*ids) == ["COMPLETED"] * COUNT


def test_a_crash_between_pieces_leaves_no_row_and_the_retry_works(in_process):
    rig = in_process()
    rig.submit()
    before, key = rows(rig), Idempotency("key", b"")

    async def break_disk():
        rig.break_disk()

    error, _ = half_staged(rig, sweep(rig, idempotency=key), break_disk)
    assert isinstance(error, StoreError)
    assert rows(rig) != before
    rig.restart(kill=True)

    assert rows(rig) == before
    assert len(rig.run(rig.daemon.submit(sweep(rig, idempotency=key)))) == COUNT


def test_the_commit_that_accepts_the_jobs_is_flushed_although_pieces_are_not(
    in_process, monkeypatch
):
    def is_flushed():
        return rig.store.database.execute("PRAGMA synchronous").fetchone()[0] == 2

    async def break_disk():
        rig.break_disk()

    rig, flushes = in_process(), []
    add_jobs = rig.store.writer.add_jobs
    monkeypatch.setattr(
        rig.store.writer, "add_jobs", lambda batch: flushes.append(is_flushed()) or add_jobs(batch)
    )
    half_staged(rig, sweep(rig), break_disk)
    assert is_flushed()

    rig.mend_disk()
    rig.run(rig.daemon.submit(sweep(rig)))
    assert flushes == [True]


def test_what_a_failing_disk_kept_is_deleted_by_the_next_large_submission(in_process):
    rig = in_process()

    async def break_disk():
        rig.break_disk()

    half_staged(rig, sweep(rig), break_disk)
    rig.mend_disk()
    rig.submit()
    rig.run(rig.daemon.submit(sweep(rig)))

    assert rows(rig)["jobspecs"] == rows(rig)["templates"] == rows(rig)["jobs"] == COUNT + 1


def test_a_failure_of_the_last_commit_refuses_every_job(in_process, monkeypatch):
    rig = in_process()
    before = rows(rig)
    monkeypatch.setattr(
        rig.store.writer, "add_jobs", lambda _: rig.store.database.execute("SELECT nothing")
    )

    with pytest.raises(StoreError):
        rig.run(rig.daemon.submit(sweep(rig)))

    assert rows(rig) == before
    assert not rig.core.active


def test_a_retry_meanwhile_gets_the_same_jobs_and_they_count_towards_the_limit(in_process):
    rig = in_process(max_jobs=COUNT)
    submission = sweep(rig, idempotency=Idempotency("key", b""))

    async def retry():
        with pytest.raises(QueueFullError):
            await rig.daemon.submit(rig.submission({}))
        return await rig.daemon.submit(submission)

    ids, again = half_staged(rig, submission, retry)

    assert ids == again
    assert rows(rig)["jobs"] == COUNT


@pytest.mark.parametrize("ends_first", [True, False])
def test_the_end_of_an_awaited_job_counts_whenever_it_comes(in_process, ends_first):
    rig = in_process()
    awaited = rig.submit(dependencies=["begin-time:4e9"])
    if ends_first:
        rig.cancel(awaited)

    def cancel():
        return rig.daemon.apply(JobCanceled(awaited, rig.now, USER.uid, USER.name))

    ids, _ = half_staged(rig, sweep(rig, f"afterok:{awaited}"), cancel)

    assert "COMPLETED" not in rig.states(*ids)
    assert not rig.core.active
    assert rig.nodes.jobs("launch") == []


def test_an_instance_that_ends_meanwhile_takes_none_of_the_jobs(in_process):
    rig = in_process()
    owner = rig.submit(nested=True, cores=4)
    before = rows(rig)

    def cancel():
        return rig.daemon.apply(JobCanceled(owner, rig.now, USER.uid, USER.name))

    error, _ = half_staged(rig, sweep(rig, parent=owner), cancel)

    assert isinstance(error, InstanceGoneError)
    assert rows(rig) == before


def test_submissions_that_come_at_once_share_commits_only_up_to_a_bound(in_process):
    rig, sizes = in_process(), []
    submissions = [rig.submission(*[{}] * count) for count in (5, 5, 1, 20, 20, 5)]
    rig.daemon.on_commit.append(lambda: sizes.append(len(rig.core.active)))

    async def at_once():
        return await asyncio.gather(*map(rig.daemon.submit, submissions))

    ids = [job for each in rig.run(at_once()) for job in each]

    assert sorted(ids) == list(rig.core.active)
    assert all(b - a in (0, 1, 5, 6, 20, 21, 25, 26) for a, b in pairwise([0, *sizes]))
    assert sizes[-1] == rows(rig)["jobs"] == 56


@pytest.mark.parametrize(("scheme", "state"), [("afterok", "FAILED"), ("afterany", "RUN")])
def test_a_failed_job_that_is_deleted_meanwhile_is_not_taken_to_have_completed(
    in_process, scheme, state
):
    rig = in_process()
    rig.nodes.end(failed := rig.submit(), exit_code=1)
    others = [{"name": f"n{n}"} for n in range(COUNT)]
    last = {"dependencies": [f"{scheme}:{failed}"]}

    async def delete():
        database = rig.store.database
        list(ended.remove(database, ended.after(database, 0).jobs))

    ids, _ = half_staged(rig, rig.submission(*others, last), delete)

    assert rig.states(ids[-1]) == [state]


def test_the_tables_shrink_after_a_sweep_and_keep_what_is_left_in_order(in_process):
    rig = in_process()
    ids = rig.run(rig.daemon.submit(rig.submission(*({"name": f"n{n}"} for n in range(COUNT)))))
    rig.nodes.end(*ids[1:-1])
    table = rig.core.table
    active, before = table.active, sys.getsizeof(table.active)

    table.shrink()

    assert table.active is active and list(active) == [ids[0], ids[-1]]
    assert sys.getsizeof(active) < before / 2
    later = rig.submit(name="n0", dependencies=["singleton"])
    assert rig.states(later) == ["DEPEND"]
