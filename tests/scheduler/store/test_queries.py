"""A page of the job list never walks through jobs that it will not show."""

from contextlib import closing

import pytest

from skerry.scheduler.store.database import open_database
from skerry.scheduler.store.reader import STATE_FILTERS, JobQuery, Reader

JOBS = 3000
FEW_MATCH = [
    *({"states": [name]} for name in STATE_FILTERS if name not in ("inactive", "completed")),
    {"states": ["sched", "run"]},
    {"states": ["failed", "timeout"]},
    {"name": "job1"},
    {"tag": "rare"},
    {"ids": [1, 2]},
]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    with closing(open_database(tmp_path_factory.mktemp("store") / "skerry.db")) as database:
        summary = '{"command": ["true"], "redirected": false, "warnings": []}'
        database.execute("INSERT INTO jobspecs VALUES (1, ?, '{}')", (summary,))
        database.execute(
            "WITH RECURSIVE n(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM n WHERE id < ?)"
            " INSERT INTO jobs (id, jobspec, kind, duration, name, user, uid, urgency, t_submit)"
            " SELECT id, 1, 1, 0, 'job' || id, 'root', 0, 16, 0 FROM n",
            (JOBS,),
        )
        yield database


@pytest.mark.parametrize(
    ("all_are", "filters"),
    [("INACTIVE", filters | user) for filters in FEW_MATCH for user in ({}, {"user": "root"})]
    + [("SCHED", {"states": [name]}) for name in ("inactive", "running")],
)
def test_a_filter_takes_fewer_steps_than_there_are_jobs(database, all_are, filters):
    database.execute("UPDATE jobs SET state = ?", (all_are,))
    steps = []
    database.set_progress_handler(lambda: steps.append(100), 100)

    Reader(database).jobs(JobQuery(100, **filters))

    database.set_progress_handler(None, 0)
    assert sum(steps) < JOBS
