"""Steps of the wall clock under a real daemon, while it runs and while it is stopped."""

import json
import sqlite3
from contextlib import closing

import pytest

from skerry.jobspec import jobid
from tests.clock import YEAR, Clock
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.shapes import SLEEP, shell

SOON = 120  # seconds; far more than any of this takes, and far less than the steps
DECADES = 50 * YEAR


@pytest.fixture
def clock(tmp_path):
    return Clock(tmp_path)


def served(tmp_path, clock, *options):
    return Daemon(tmp_path, ["--topology", GPU_NODE, *options], env=clock.environ)


def gated(daemon, gate, **fields):
    """A job that runs until that file exists."""
    script = f"echo on; until [ -e {gate} ]; do sleep 0.02; done; touch {gate}.passed"
    job = daemon.submit(shell(script, **fields))
    eventually(lambda: daemon.stdout(job))
    return job


def check_times(daemon, job, clock):
    log = daemon.get(f"/v1/jobs/{job['id']}/eventlog").text
    logged = [json.loads(line)["timestamp"] for line in log.splitlines()]
    times = [clock.now() - SOON, job["t_submit"], job["t_run"], job["t_inactive"], clock.now()]
    assert times == sorted(times)
    assert logged == sorted(logged) and (logged[0], logged[-1]) == (times[1], times[3])


def edit(daemon, sql):
    with closing(sqlite3.connect(daemon.state / "skerry.db")) as database, database:
        database.execute(sql)


def pretend_a_reboot(daemon):
    edit(daemon, "UPDATE settings SET value = CAST(replace(CAST(value AS TEXT), '\"boot\":\"',"
         " '\"boot\":\"x') AS BLOB) WHERE name = 'clock'")  # fmt: skip


@pytest.mark.parametrize("when", ["running", "stopped", "rebooted"])
def test_jobs_keep_their_order_limits_pauses_and_usage_back_to_1970_and_on_again(
    tmp_path, clock, when
):
    with served(tmp_path, clock) as daemon:
        paused = daemon.submit(shell("false", retries=1, retry_delay=3600))
        limited = daemon.submit({"command": SLEEP, "duration": 3600, "gpus": 4})
        waiting = daemon.submit({"command": SLEEP, "gpus": 1})
        ids = [waiting["id"]]
        for by in -DECADES, DECADES:
            job = gated(daemon, gate := tmp_path / f"gate{by}")
            if when == "running":
                clock.step(by)
                gate.touch()
            else:
                daemon.stop(kill=True)
                gate.touch()  # The shepherd reports its end by the clock as it was.
                eventually(gate.with_suffix(".passed").exists)
                clock.step(by)
                if when == "rebooted":
                    pretend_a_reboot(daemon)
                daemon.start()

            check_times(daemon, daemon.wait(job), clock)
            check_times(daemon, new := daemon.wait(daemon.submit(shell("true"))), clock)
            ids += job["id"], new["id"]
            ends = [
                daemon.job(paused)["reason"]["until"],
                daemon.job(limited)["expiration"],
                daemon.job(waiting)["reason"]["estimated_start"],
            ]
            assert ends == pytest.approx([clock.now() + 3600] * 3, abs=SOON)

        numbers = list(map(jobid.decode, ids))
        assert numbers == sorted(numbers) and numbers[-1] >> 24 < SOON * 1000
        (total,) = daemon.get("/v1/usage", since=0).json()["usage"]
        assert 0 < total["core_hours"] < 5 * SOON / 3600


def test_an_idle_daemon_notices_a_step_that_brings_a_begin_time(tmp_path, clock):
    with served(tmp_path, clock) as daemon:
        job = daemon.submit(shell("true", dependencies=[f"begin-time:{clock.now() + 3000}"]))

        clock.step(3600)

        assert daemon.wait(job)["result"] == "COMPLETED"
        assert "the clock has stepped forwards by 1h" in daemon.log


def test_a_directory_that_an_earlier_release_first_used_in_1970_takes_jobs(tmp_path, clock):
    with served(tmp_path, clock) as daemon:
        first = daemon.wait(daemon.submit(shell("true")))
        daemon.stop()
        edit(daemon, "UPDATE settings SET value = 12.5 WHERE name = 'epoch'")
        edit(daemon, "DELETE FROM settings WHERE name = 'clock'")

        second = daemon.start().wait(daemon.submit(shell("true")))

        assert second["result"] == "COMPLETED"
        assert 0 < jobid.decode(second["id"]) - jobid.decode(first["id"]) >> 24 < SOON * 1000
