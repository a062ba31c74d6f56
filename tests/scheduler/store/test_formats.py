"""format-N.db is a database of that format, and format-N.json what its daemon said of it.

Both stay as they are for ever. A new format adds a pair.
"""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from skerry.scheduler.model.eventlog import as_lines
from skerry.scheduler.model.submission import User
from skerry.scheduler.model.views.access import Role
from skerry.scheduler.store.database import open_database
from skerry.scheduler.store.migrations import migrate
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.tokens import Tokens
from tests.daemon import GPU_NODE, Daemon
from tests.scheduler.store.databases import FORMATS, HERE

START = {"timestamp": 0, "name": "start"}
FAILURE = {"timestamp": 0, "name": "exception", "context": {"note": 'no program "name":"start"'}}
AMOUNTS = "SELECT cores, gpus FROM jobs JOIN grants ON grants.id = grant ORDER BY jobs.id"


def stored(version, path):
    shutil.copy(HERE / f"format-{version}.db", path)
    return closing(sqlite3.connect(path, isolation_level=None))


def ask(database, sql):
    return database.execute(sql).fetchall()


@pytest.mark.parametrize("version", FORMATS)
def test_a_stored_database_opens_whole_and_its_queue_carries_on(version, tmp_path):
    expected = json.loads((HERE / f"format-{version}.json").read_text())
    daemon = Daemon(tmp_path, ["--topology", GPU_NODE, "--nodes", 2, "--exec", "none"])
    daemon.state.mkdir()
    shutil.copy(HERE / f"format-{version}.db", daemon.state / "skerry.db")

    with closing(daemon.start()):
        for job, then in zip(daemon.jobs(tree=True), expected["jobs"], strict=True):
            assert {field: job[field] for field in then} == then
        for path, reply in expected.get("replies", {}).items():
            assert daemon.get(path).json() == reply
        for job, log in expected.get("eventlogs", {}).items():
            assert daemon.get(f"/v1/jobs/{job}/eventlog").text == log
        names = [node["name"] for node in daemon.resources()["nodes"]]
        assert names == expected.get("nodes", ["node0", "node1"])
        assert daemon.resources()["nodes"][1]["reason"] == "a bad fan"
        reader = {"Authorization": f"Bearer {expected['token']}"}
        assert daemon.http.get("/v1/whoami", headers=reader).json()["role"] == "read-only"
        (running,), (waiting,) = daemon.jobs(name="running"), daemon.jobs(name="waiting")
        body = {"command": ["train"], "name": "waiting", "gpus": 1, "environment": {"SEED": "7"}}
        replay = daemon.http.post("/v1/jobs", json=body, headers={"Idempotency-Key": "once"})
        assert (replay.json()["id"] == waiting["id"]) == (replay.json()["user"] == waiting["user"])
        daemon.cancel(running)
        assert daemon.wait(waiting)["result"] == "COMPLETED"


def test_a_stored_job_runs_although_it_would_be_refused_today(serve):
    daemon = serve()
    job = daemon.submit({"command": ["echo", "still here"]}, urgency=0)["id"]
    document = daemon.get(f"/v1/jobs/{job}/jobspec").json()
    document["resources"][0]["with"][0]["id"] = "3"
    document["attributes"]["system"] |= {
        "enviroment": {},
        "gpu": {"model": "A100"},
        "retry-on": ["timeout"],
        "files": {"a": {"mode": 0o104755, "data": "text"}},
        "shell": {"options": {"cpu_affinity": "off", "pmi": "pmix", "output": {"stdot": {}}}},
    }
    assert daemon.http.post("/v1/jobs", json=document).status_code == 422
    daemon.stop()
    with closing(sqlite3.connect(daemon.state / "skerry.db", isolation_level=None)) as database:
        database.execute("UPDATE jobspecs SET document = ?", [json.dumps(document).encode()])

    daemon.start().http.post(f"/v1/jobs/{job}/release")

    assert (daemon.wait(job)["result"], daemon.stdout(job)) == ("COMPLETED", "still here\n")
    assert daemon.get(f"/v1/jobs/{job}/jobspec").json() == document


@pytest.mark.parametrize("version", FORMATS)
def test_a_stored_database_migrates_to_the_schema_of_a_new_one(version, tmp_path):
    schema = "SELECT name, sql FROM sqlite_master ORDER BY name"
    with stored(version, tmp_path / "old") as old, closing(sqlite3.connect(":memory:")) as new:
        migrate(old, tmp_path)
        migrate(new, tmp_path)

        assert ask(old, schema) == ask(new, schema)


@pytest.mark.parametrize(
    ("nodes", "amounts"),
    [
        (None, [(1, 0), (20, 4)]),
        ([("0-3,8,10-11", 1, 2), ("5", 0, 0), ("", 1, 0)], [(8, 4), (8, 4)]),
    ],
)
def test_the_migration_counts_what_the_jobs_of_format_1_held(nodes, amounts, tmp_path):
    with stored(1, tmp_path / "old") as database:
        if nodes:
            placement = [{"cores": ids, "gpus": [{}] * n, "mig": [{}] * m} for ids, n, m in nodes]
            database.execute(
                "UPDATE allocations SET placement = ?", [json.dumps(placement).encode()]
            )

        migrate(database, tmp_path)

        assert ask(database, AMOUNTS) == amounts


def test_the_migration_keeps_the_fractions_of_gpus_that_format_2_has(tmp_path):
    with stored(2, tmp_path / "old") as database:
        database.execute("UPDATE allocations SET gpus = 0.25")

        migrate(database, tmp_path)

        assert ask(database, "SELECT DISTINCT gpus FROM grants") == [(0.25,)]


@pytest.mark.parametrize("version", FORMATS[:-1])
def test_a_migration_that_fails_anywhere_leaves_the_database_as_it_was(version, tmp_path):
    with stored(version, tmp_path / "old") as database:
        before, failures = list(database.iterdump()), 0

        def refuse(action, *_):
            allowed.append(action)
            is_due = len(allowed) > 97 * failures + 20 and database.in_transaction
            return sqlite3.SQLITE_DENY if is_due and action == sqlite3.SQLITE_INSERT else 0

        while True:
            allowed = []
            database.set_authorizer(refuse)
            try:
                migrate(database, tmp_path)
                break
            except sqlite3.DatabaseError:
                failures += 1
            database.set_authorizer(None)
            assert ask(database, "PRAGMA user_version") == [(version,)]
            assert list(database.iterdump()) == before

        assert failures > 5


@pytest.mark.parametrize("t_run", [None, 1.0], ids=["queued again", "allocated again"])
@pytest.mark.parametrize("first_attempt", [[FAILURE], [START, FAILURE]], ids=["unlaunched", "ran"])
def test_a_retried_job_has_started_only_if_an_attempt_did(first_attempt, t_run, tmp_path):
    with stored(2, tmp_path / "old") as database:
        database.execute(
            "INSERT INTO jobs"
            " (id, jobspec, kind, duration, name, user, uid, urgency, t_submit, attempt, t_run)"
            " VALUES (1, 1, 1, 0, 'job', 'root', 0, 16, 0, ?, ?)",
            (2 if t_run else 1, t_run),
        )
        database.execute("INSERT INTO events (job, lines) VALUES (1, ?)", [as_lines(first_attempt)])

        migrate(database, tmp_path)

        database.row_factory = sqlite3.Row
        active, *_ = Reader(database).active_jobs()
        database.execute("UPDATE jobs SET state = 'INACTIVE', result = 'FAILED'")
        ended = Reader(database).outcomes([1])[1]

    assert active["has_started"] == ended.has_started == (START in first_attempt)


def test_a_job_whose_token_was_not_recorded_lapses_with_any_token_of_its_user(tmp_path):
    shutil.copy(HERE / "format-2.db", tmp_path / "skerry.db")
    with closing(open_database(tmp_path / "skerry.db")) as database:
        tokens, job = Tokens(database), Reader(database).active_jobs().fetchall()[0]

        for user, lapses in ("another", False), (job["user"], True):
            tokens.revoke(tokens.create(User(user, 0), Role.USER, None, None)[0].id)
            assert tokens.has_lapsed(Reader(database).token_of(job["id"]), job["user"]) == lapses
