"""What the store tells a job's dependants of it."""

from contextlib import closing

import pytest

from skerry.scheduler.model.eventlog import as_lines
from skerry.scheduler.store.database import open_database
from skerry.scheduler.store.reader import Reader

START = {"timestamp": 0, "name": "start"}
FAILURE = {"timestamp": 0, "name": "exception", "context": {"note": 'no program "name":"start"'}}


@pytest.mark.parametrize("t_run", [None, 1.0], ids=["queued again", "allocated again"])
@pytest.mark.parametrize("first_attempt", [[FAILURE], [START, FAILURE]], ids=["unlaunched", "ran"])
def test_a_retried_job_has_started_only_if_an_attempt_did(first_attempt, t_run, tmp_path):
    with closing(open_database(tmp_path / "skerry.db")) as database:
        database.execute(
            "INSERT INTO jobs"
            " (id, jobspec, kind, duration, name, user, uid, urgency, t_submit, attempt, t_run)"
            " VALUES (1, 1, 1, 0, 'job', 'root', 0, 16, 0, ?, ?)",
            (2 if t_run else 1, t_run),
        )
        database.execute("INSERT INTO events (job, lines) VALUES (1, ?)", [as_lines(first_attempt)])
        (active,) = Reader(database).active_jobs()
        database.execute("UPDATE jobs SET state = 'INACTIVE', result = 'FAILED'")
        ended = Reader(database).outcomes([1])[1]

    assert active["has_started"] == ended.has_started == (START in first_attempt)
