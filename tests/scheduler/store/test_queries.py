"""How much a query or a commit touches, in steps of SQLite's machine and in rows."""

from contextlib import closing, contextmanager

import pytest

from skerry.jobspec.parser import parse
from skerry.scheduler.daemon.ingest import make_jobs
from skerry.scheduler.model.events import NodeLost
from skerry.scheduler.model.submission import Submission, User
from skerry.scheduler.store import search, usage
from skerry.scheduler.store.database import open_database
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.search import STATE_FILTERS, JobQuery
from skerry.scheduler.store.writer import Writer

JOBS = 3000
FEW_MATCH = [
    *({"states": [name]} for name in STATE_FILTERS if name not in ("inactive", "completed")),
    {"states": ["sched", "run"]},
    {"states": ["failed", "timeout"]},
    {"states": ["failed", "run"]},
    {"name": "job1"},
    {"tag": "rare"},
    {"queue": "rare"},
    {"parent": 1},
    {"parent": 1, "tree": True},
    {"ids": [1, 2]},
]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Each job is a submission. The even ones are root's, and the odd ones have the tag `odd`."""
    with closing(open_database(tmp_path_factory.mktemp("store") / "skerry.db")) as database:
        jobspec, writer, batch = parse({"command": ["true"]}), Writer(database), []
        summary = b'{"command":["true"],"redirected":false,"warnings":[]}'
        for id in range(1, JOBS + 1):
            user, tags = (User("ann", 1), ["odd"]) if id % 2 else (User("root", 0), [])
            submission = Submission([jobspec._replace(name=f"job{id}")], user, tags=tags)
            batch.append((submission, list(make_jobs(submission, id, 0))))
        firsts = [(job, 1, job.id) for _, (job,) in batch]
        database.transact(lambda: writer.add_templates(firsts, lambda job: 0))
        database.transact(lambda: writer.add_jobs(batch))
        database.transact(lambda: writer.add_jobspecs((id, summary, b"") for id in range(JOBS + 1)))
        yield database


@contextmanager
def counting_steps(database):
    steps = []
    database.set_progress_handler(lambda: steps.append(100), 100)
    yield steps
    database.set_progress_handler(None, 0)


@pytest.mark.parametrize(
    ("all_are", "filters"),
    [("INACTIVE", filters | user) for filters in FEW_MATCH for user in ({}, {"user": "root"})]
    + [("SCHED", {"states": [name]}) for name in ("inactive", "running")],
)
def test_a_filter_takes_fewer_steps_than_there_are_jobs(database, all_are, filters):
    database.execute("UPDATE jobs SET state = ?, result = 'COMPLETED'", (all_are,))

    with counting_steps(database) as steps:
        Reader(database).jobs(JobQuery(100, **filters))

    assert sum(steps) < JOBS


def test_filters_that_each_pass_many_jobs_are_checked_a_few_at_a_time(database, monkeypatch):
    monkeypatch.setattr(search, "_MOST_CANDIDATES", 10)

    with counting_steps(database) as steps:
        for rows in search.matches(database, JobQuery(100, user="root", tag="odd"), "1", ""):
            assert not rows and sum(steps) < JOBS
            steps.clear()


def test_a_slice_of_a_tag_takes_no_steps_for_the_jobs_around_it(database):
    with counting_steps(database) as steps:
        found = Reader(database).statuses_of_tag("odd", JOBS // 2, 10)

    assert len(found) == 10 and sum(steps) < JOBS // 2


def test_copies_cost_no_rows_until_they_change(in_process):
    rig = in_process()
    database, one = rig.store.database, rig.submission({"cores": 20})
    many = one._replace(jobspecs=one.jobspecs * JOBS, copies=range(JOBS), tags=["a", "b"])
    before = database.total_changes

    jobs = rig.run(rig.daemon.submit(many))
    rig.cancel(jobs[100])

    assert database.total_changes - before < 30
    assert rig.states(*jobs[1:3], *jobs[99:102]) == ["RUN", "SCHED", "SCHED", "CANCELED", "SCHED"]


def test_a_job_that_lost_its_node_before_its_grant_was_stored_is_not_drawn(in_process):
    rig = in_process()
    first, second = rig.submit(nodes=1), rig.submit(nodes=1)
    rig.time.advance(1)
    rig.break_disk()
    rig.nodes.end(first)
    rig.time.call(lambda: rig.daemon.post(NodeLost(0, rig.now, "it has gone")))
    rig.mend_disk()
    rig.time.advance(2)

    bars, _ = usage.ended_since(rig.store.database, 0, 0, 10, named=True)

    assert rig.stored(second)["t_run"] and rig.states(second) == ["FAILED"]
    assert [bar.cores for bar in bars] == [40]
