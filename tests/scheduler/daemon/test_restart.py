import sqlite3
from contextlib import closing

import httpx
import pytest

from tests.daemon import GPU_NODE, eventually
from tests.shapes import SLEEP, shell


def serve_again(daemon, *options):
    return daemon.cli("serve", "--state", daemon.state, "--listen", "127.0.0.1:0", *options)


@pytest.mark.parametrize("kill", [False, True], ids=["stopped", "killed"])
def test_jobs_outlive_the_daemon_with_their_order_output_and_exit_codes(serve, tmp_path, kill):
    daemon = serve("--topology", GPU_NODE)
    go, done, order = tmp_path / "go", tmp_path / "done", tmp_path / "order"
    script = f"echo once; until [ -e {go} ]; do sleep .02; done; touch {done}; exit 7"
    ends_meanwhile = daemon.submit(shell(script, gpus=3))
    keeps_running = daemon.submit(shell("echo up; sleep 600", gpus=1))
    waiting = [daemon.submit(shell(f"echo {n} >>{order}", gpus=3)) for n in range(3)]
    eventually(lambda: daemon.stdout(ends_meanwhile) and daemon.stdout(keeps_running))

    assert daemon.stop(kill) == (-9 if kill else 0)
    go.touch()
    eventually(done.exists)
    daemon.start()

    assert daemon.wait(ends_meanwhile)["exit_code"] == 7
    assert daemon.stdout(ends_meanwhile) == "once\n"
    assert [daemon.wait(job)["result"] for job in waiting] == ["COMPLETED"] * 3
    assert order.read_text() == "0\n1\n2\n"
    assert daemon.job(keeps_running)["placement"] == keeps_running["placement"]
    assert daemon.resources()["totals"]["gpus"]["free"] == 3


def test_jobs_that_different_daemons_accepted_each_keep_their_own_request(serve):
    daemon = serve("--topology", GPU_NODE, "--exec", "none")
    jobs = []
    for gpus in 1, 3:
        jobs.append(daemon.submit(shell("true", gpus=gpus, duration=600), urgency=0))
        daemon.restart()

    for job in jobs:
        daemon.http.post(f"/v1/jobs/{job['id']}/release").raise_for_status()

    assert daemon.resources()["totals"]["gpus"]["free"] == 0


def test_a_stop_breaks_off_followed_output_rather_than_ending_it(serve):
    daemon = serve()
    job = daemon.submit(shell("echo up; sleep 600"))

    with daemon.http.stream("GET", f"/v1/jobs/{job['id']}/stdout?follow=true") as response:
        chunks = response.iter_bytes()
        assert next(chunks) == b"up\n"
        daemon.process.terminate()
        with pytest.raises(httpx.TransportError):
            next(chunks)

    assert daemon.process.wait(30) == 0


def test_a_restart_on_fewer_nodes_keeps_the_queue_and_says_what_no_longer_fits(serve):
    rehearsal = "--topology", GPU_NODE, "--exec", "none", "--nodes"
    daemon = serve(*rehearsal, 2)
    daemon.submit({"command": SLEEP, "duration": "1h"})
    wide = daemon.submit({"command": SLEEP, "nodes": 2})

    daemon.restart(*rehearsal, 1)

    assert daemon.job(wide)["reason"]["code"] == "unsatisfiable"
    assert daemon.wait(daemon.submit({"command": SLEEP}))["result"] == "COMPLETED"
    assert daemon.resources()["totals"]["cores"]["free"] == 39


def test_a_drain_outlives_the_daemon(serve):
    daemon = serve("--topology", GPU_NODE, "--exec", "none")
    drained = daemon.http.post("/v1/nodes/node0/drain", json={"reason": "a bad fan"}).json()
    assert (drained["state"], drained["reason"]) == ("drained", "a bad fan")

    daemon.restart(kill=True)

    job = daemon.submit({"command": SLEEP})
    assert "a bad fan" in job["reason"]["message"]
    assert daemon.http.post("/v1/nodes/node0/undrain").json()["state"] == "up"
    assert daemon.wait(job)["result"] == "COMPLETED"


def test_a_second_daemon_on_the_same_state_is_refused_and_disturbs_nothing(serve):
    daemon = serve()

    second = serve_again(daemon)

    assert second.returncode == 1
    assert "another daemon is using" in second.stderr
    assert daemon.cli("run", "echo", "fine").stdout == "fine\n"


def test_jobs_that_were_only_pretended_are_never_really_run(serve):
    daemon = serve("--exec", "none")
    daemon.submit({"command": SLEEP, "duration": "1h"})
    daemon.stop()

    assert "unfinished jobs from a run with --exec none" in serve_again(daemon).stderr


def test_a_database_from_a_newer_version_is_refused(serve):
    daemon = serve("--exec", "none")
    daemon.stop()
    with closing(sqlite3.connect(daemon.state / "skerry.db")) as database:
        (version,) = database.execute("PRAGMA user_version").fetchone()
        database.execute("PRAGMA user_version = 999")

    assert "written by a newer Skerry" in serve_again(daemon).stderr

    with closing(sqlite3.connect(daemon.state / "skerry.db")) as database:
        database.execute(f"PRAGMA user_version = {version}")
