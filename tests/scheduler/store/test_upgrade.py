"""Stores that the real code of formats 1 and 2 has written, and migrations that are cut short."""

import json
import shutil
import signal
import sqlite3
import subprocess
from contextlib import closing

import pytest

from skerry.jobspec.builder import build
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.database import open_database
from skerry.scheduler.store.migrations import format3
from tests import disks
from tests.daemon import GPU_NODE, SKERRY, Daemon, eventually
from tests.overrides import override, skerry_with
from tests.releases import released
from tests.scheduler.store.databases import HERE
from tests.shapes import SLEEP, shell

pytestmark = pytest.mark.slow

COMMITS = {1: "b8349aa", 2: "871f299"}
OPTIONS = "--topology", GPU_NODE, "--nodes", 2
# So that rounds end amid submissions, and amid the copies of a jobspec.
SMALL_ROUNDS = override(format3, _JOBS_A_ROUND=3, _MEMBERS_A_ROW=2)


def bulk(daemon, query="", **body):
    reply = daemon.http.post(
        f"/v1/jobs/bulk?{query}", json=body, headers={"Idempotency-Key": query}
    )
    assert reply.is_success, reply.text
    return reply.json()["ids"]


def live_through_format_2(daemon):
    """Retries, dependencies, changes, nested instances, and the holes that retention leaves."""
    bulk(daemon, "tag=holed", jobspec=shell("[ $SKERRY_JOB_CC != 2 ] || sleep 1"), copies=5)
    eventually(lambda: not daemon.jobs(state="active"))
    daemon.restart(*OPTIONS, "--keep-jobs", 2)
    eventually(lambda: len(daemon.jobs()) == 2)
    daemon.restart(*OPTIONS)
    retried = daemon.wait(daemon.submit(shell("exit 4", retries=2, gpus=1)))
    daemon.wait(daemon.submit(shell("true", dependencies=[f"afterany:{retried['id']}"])))
    outer = daemon.submit(build(SLEEP, cores=4, nested=True, name="outer"))["id"]
    inner = daemon.submit(build(SLEEP, cores=2, nested=True), instance=outer)["id"]
    daemon.wait(daemon.submit(shell("true"), instance=inner))
    daemon.submit(shell("true", dependencies=[f"afterok:{outer}", f"afterany:{retried['id']}"]))
    changed, _ = bulk(daemon, "urgency=0", jobspec=shell("true", nodes=2), copies=2)
    for change in {"urgency": 3, "duration": 60}, {"urgency": 0}:
        assert daemon.http.patch(f"/v1/jobs/{changed}", json=change).is_success


def live_through_any_format(daemon):
    """Return a request that made jobs, and their ids."""
    for jobspec in (
        shell("true", gpus=2),
        shell("exit 3", name="bad"),
        shell("true", tasks=2, nodes=1),
    ):
        daemon.wait(daemon.submit(jobspec, tag=["a", "b"]))
    daemon.wait(daemon.submit(shell("true", tasks=50)))
    listed = [shell("true", name=f"n{n % 2}", cores=1 + n) for n in range(4)]
    for job in bulk(daemon, "tag=a", jobspecs=listed):
        daemon.wait(job)
    request = {"query": "tag=b", "jobspec": {"command": SLEEP, "gpus": 3}, "copies": 7}
    copies = bulk(daemon, **request)
    daemon.cancel(copies[4])
    for job in daemon.jobs(state="run") + daemon.jobs(state="run", name="outer"):
        eventually(lambda job=job: '"start"' in daemon.get(f"/v1/jobs/{job['id']}/eventlog").text)
    return request, copies


def events(daemon, since="start", **filters):
    text = daemon.get("/v1/events", since=since, follow=False, **filters).text
    messages = [
        dict(line.split(": ", 1) for line in m.splitlines() if line[0] != ":")
        for m in text.split("\n\n")
    ]
    return [(m["id"], json.loads(m["data"])) for m in messages if {"id", "data"} <= m.keys()]


def answers(daemon, version, until):
    """What the daemon says of its jobs, but for why they wait, which is worked out anew."""

    def ids(**filters):
        return [job["id"] for job in daemon.jobs(**filters)]

    jobs = daemon.jobs(tree=True) if version > 1 else daemon.jobs()
    said = {
        job["id"]: job | ({} if job["result"] else {"reason": None, "usage": None}) for job in jobs
    }
    for job in jobs:
        for part in "eventlog", "jobspec", "R", *["attempts"] * (version > 1):
            reply = daemon.http.get(path := f"/v1/jobs/{job['id']}/{part}")
            said[path] = reply.is_success and list(map(json.loads, reply.text.splitlines()))
    for state in "active", "pending", "running", "inactive", "sched":
        said[state] = ids(state=state), ids(state=state, tag="b"), ids(state=state, name="n1")
    said["pages"] = [ids(limit=3, cursor=job["id"], user=job["user"]) for job in jobs]
    if version > 1:
        said["events"] = [event for _, event in events(daemon, tree=True)]
        said["usage"] = daemon.get("/v1/usage", until=until).json()["usage"]
        for tag in "a", "b", "holed":
            said[tag] = daemon.http.post("/v1/jobs/status", json={"tag": tag}).json()
        for owner in (job["id"] for job in jobs if job["nested"]):
            said[f"in {owner}"] = ids(instance=owner), ids(instance=owner, tree=True)
    return said


def as_far_as(now, then):
    """Return `now` without the fields that have been added since."""
    if isinstance(now, dict) and isinstance(then, dict):
        return {key: as_far_as(now[key], then[key]) for key in then if key in now}
    if isinstance(now, list) and isinstance(then, list) and len(now) == len(then):
        return list(map(as_far_as, now, then))
    return pytest.approx(now, rel=1e-15) if isinstance(now, float) else now


@pytest.mark.parametrize("version", COMMITS)
def test_a_daemon_answers_as_the_one_that_wrote_its_store_did(version, tmp_path):
    daemon = Daemon(tmp_path, OPTIONS, prefix=released(COMMITS[version], tmp_path))
    with closing(daemon.start()):
        if version > 1:
            live_through_format_2(daemon)
        request, copies = live_through_any_format(daemon)
        until = daemon.job(copies[4])["t_inactive"]
        before = answers(daemon, version, until)
        stream = events(daemon, tree=True) if version > 1 else []

        daemon.prefix, daemon.command = [], skerry_with(SMALL_ROUNDS)
        daemon.restart(kill=True)

        assert "skerry.db to format 3: 0 of " in daemon.log
        assert as_far_as(answers(daemon, version, until), before) == before
        assert bulk(daemon, **request) == copies
        for position, (cursor, _) in enumerate(stream, 1):
            assert [id for id, _ in events(daemon, cursor, tree=True)] == [
                id for id, _ in stream[position:]
            ]
        daemon.cancel_all()
        placed = {job["id"]: job["placement"] for job in daemon.jobs()}
        assert placed[copies[0]] == before[copies[0]]["placement"] != []

        daemon.command = SKERRY
        daemon.restart("--topology", GPU_NODE.with_name("mig-node.json"))
        assert {job["id"]: job["placement"] for job in daemon.jobs()} == placed


def dump(path):
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        return database.execute("PRAGMA user_version").fetchone(), list(database.iterdump())


def migrated(path):
    open_database(path).close()
    return dump(path)


KILLED = """
import logging, os, pathlib, sys
from skerry.scheduler.store import database, migrations
from skerry.scheduler.store.migrations import format3

format3._JOBS_A_ROUND, migrations._REPORT_SECONDS, migrations._SETTINGS["cache_size"] = 2, 0, 1
migrations.log.addFilter(lambda record: ": 2 of" in record.msg and os.kill(os.getpid(), 9))
database.open_database(pathlib.Path(sys.argv[1]))
"""


@pytest.mark.parametrize("version", COMMITS)
def test_a_migration_that_is_killed_leaves_the_old_format_whole(version, tmp_path):
    original = HERE / f"format-{version}.db"
    path, other = (shutil.copy(original, tmp_path / name) for name in ("skerry.db", "other.db"))

    done = subprocess.run([SKERRY[0], "-c", KILLED, path])

    assert done.returncode == -signal.SIGKILL
    assert (tmp_path / "skerry.db-wal").stat().st_size > 20_000
    for suffix in "", "-wal":
        shutil.copy(f"{path}{suffix}", tmp_path / f"look.db{suffix}")
    assert dump(tmp_path / "look.db") == dump(other)
    assert migrated(path) == migrated(other)


def test_a_migration_on_a_full_disk_changes_nothing_until_there_is_room(tmp_path):
    other = shutil.copy(HERE / "format-2.db", tmp_path / "other.db")
    before, failures = dump(other), 0
    with disks.small_disk(tmp_path / "state") as disk:
        path = shutil.copy(other, disk / "skerry.db")
        disks.fill(ballast := disk / "ballast")

        while True:
            with ballast.open("r+b") as file:
                file.truncate(ballast.stat().st_size - 4096)
            try:
                open_database(path).close()
                break
            except StoreError as error:
                assert "from format 2 to 3: database or disk is full. It is as it was" in str(error)
                assert dump(path) == before
                failures += 1

        assert failures > 3
        ballast.unlink()
        assert migrated(path) == migrated(other)
