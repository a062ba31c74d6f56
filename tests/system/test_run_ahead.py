"""Thousands of short jobs on a real daemon, which each append their id to one file."""

import os
import shutil
import signal
from collections import Counter
from contextlib import suppress
from itertools import pairwise
from random import Random

import pytest

from tests.daemon import eventually
from tests.scheduler.fleet.rig import is_alive
from tests.shapes import shell

pytestmark = pytest.mark.slow

JOBS = 2000


def submit(daemon, script, copies):
    body = {"jobspec": shell(script, cwd=str(daemon.directory)), "copies": copies}
    return daemon.http.post("/v1/jobs/bulk", json=body).raise_for_status().json()["ids"]


def all_jobs(daemon):
    page = daemon.get("/v1/jobs", limit=1000).json()
    jobs = page["jobs"]
    while page["next"]:
        page = daemon.get("/v1/jobs", limit=1000, cursor=page["next"]).json()
        jobs += page["jobs"]
    return jobs[::-1]


class Race:
    def __init__(self, daemon, random, count=JOBS):
        self.daemon, self.random, self.trace = daemon, random, daemon.directory / "ran"
        self.trace.touch()
        self.jobs = submit(daemon, "echo $SKERRY_JOB_ID >>ran", count)
        self.canceled, self.held, self.hits, self.kills = set(), set(), 0, 0

    def ran(self):
        return self.trace.read_text().split()

    def target(self):
        """Return a job that is about to run, and best one that has been sent ahead."""
        ran = self.ran()
        place = self.jobs.index(ran[-1]) if ran else 0
        job = self.jobs[min(place + self.random.randrange(2, 16), len(self.jobs) - 1)]
        self.hits += (self.daemon.job(job)["reason"] or {}).get("code") == "sent_ahead"
        return job

    def cancel(self):
        job = self.daemon.cancel(self.target())
        if job["result"] == "CANCELED" and job["t_run"] is None:
            self.canceled.add(job["id"])

    def hold(self):
        reply = self.daemon.http.patch(f"/v1/jobs/{(job := self.target())}", json={"urgency": 0})
        assert reply.status_code in (200, 409), reply.text
        if reply.is_success:
            self.held.add(job)

    def kill_daemon(self):
        self.daemon.restart(kill=True)

    def kill_shepherd(self):
        if pid := self.daemon.shepherd(self.random.choice(("shepherd", "shepherd-2"))):
            os.kill(pid, signal.SIGKILL)
            self.kills += 1


def test_cancels_holds_and_kills_race_with_short_jobs(serve):
    daemon = serve()
    race, cores = Race(daemon, Random(1)), daemon.resources()["totals"]["cores"]["total"]
    kills = [race.kill_daemon, race.kill_shepherd] * 2
    while (done := len(race.ran())) < JOBS * 0.9:
        if kills and done > JOBS * (5 - len(kills)) / 6:
            kills.pop()()
        race.random.choice((race.cancel, race.hold))()
        eventually(lambda done=done: len(race.ran()) > done + 40, 60)
    eventually(
        lambda: len(daemon.jobs(state="active", limit=200)) == len(race.held - race.canceled), 120
    )
    assert race.hits and not (race.canceled | race.held) & set(race.ran())
    for job in race.held - race.canceled:
        daemon.http.post(f"/v1/jobs/{job}/release").raise_for_status()
    eventually(lambda: not daemon.jobs(state="active"))

    jobs, ran = all_jobs(daemon), Counter(race.ran())
    assert set(ran.values()) == {1}
    assert all(ran[job["id"]] for job in jobs if job["result"] == "COMPLETED")
    assert all(job["t_run"] for job in jobs if ran[job["id"]])
    lost = [job for job in jobs if job["result"] == "FAILED"]
    assert all(job["reason"]["code"] == "lost" for job in lost)
    assert sum(not ran[job["id"]] for job in lost) <= race.kills * cores
    spans = sorted(
        (job["placement"][0]["cores"], job["t_run"], job["t_inactive"])
        for job in jobs
        if job["t_run"]
    )
    assert all(a[2] <= b[1] for a, b in pairwise(spans) if a[0] == b[0])


def test_successors_outlast_the_loss_of_the_daemon_the_shepherds_and_their_directories(serve):
    daemon = serve()
    race, cores = Race(daemon, Random(1), 600), daemon.resources()["totals"]["cores"]["total"]
    eventually(lambda: len(race.ran()) > 100 and race.target() and race.hits, 60)
    daemon.stop(kill=True)
    for directory in daemon.state.glob("shepherd*/"):
        if pid := daemon.shepherd(directory.name):
            with suppress(ProcessLookupError):  # It leaves when it has no job.
                os.kill(pid, signal.SIGKILL)
            eventually(lambda pid=pid: not is_alive(pid))
        shutil.rmtree(directory, ignore_errors=True)  # One that is just starting may write there.

    daemon.start()

    eventually(lambda: not daemon.jobs(state="active"), 60)
    assert len(race.jobs) - cores <= len(set(race.ran())) == len(race.ran())


def test_a_successor_that_calls_the_daemon_at_once_finds_itself_running(serve):
    daemon = serve()
    request = r"GET /v1/jobs/$SKERRY_JOB_ID HTTP/1.0\r\nAuthorization: Bearer $SKERRY_TOKEN\r\n\r\n"
    call = f'exec 3<>/dev/tcp/127.0.0.1/{daemon.port}; printf "{request}" >&3; cat <&3'
    bulk = [{"command": ["bash", "-c", call] if n % 40 == 39 else ["true"]} for n in range(400)]
    ids = daemon.http.post("/v1/jobs/bulk", json={"jobspecs": bulk}).json()["ids"]
    for job in ids[39::40]:
        daemon.wait(job)
        assert '"state":"RUN"' in daemon.stdout(job)
