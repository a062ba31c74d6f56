"""A real daemon whose state directory is on a small disk, which fills."""

from contextlib import closing
from pathlib import Path

import pytest

from tests import disks
from tests.callers import BOB, bearer
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.disks import fill
from tests.scheduler.store.databases import rows_in
from tests.shapes import shell


@pytest.fixture
def small_disk(tmp_path):
    with disks.small_disk(tmp_path / "state", "size=32m") as disk:
        yield disk


def test_a_full_disk_refuses_new_work_and_loses_none(small_disk, tmp_path):
    gate, starts, ballast = tmp_path / "gate", tmp_path / "starts", small_disk / "ballast"
    with closing(Daemon(tmp_path, ["--topology", GPU_NODE]).start()) as daemon:
        until_told = f"until [ -e {gate} ]; do sleep 0.05; done; exit 7"
        running = daemon.submit(shell(until_told, cores=39))
        waiting = daemon.submit(shell(f"echo waiting >> {starts}", cores=40, duration="1h"))
        fill(ballast)

        refused = daemon.http.post(
            "/v1/jobs", json=shell(f"echo no >> {starts}"), params={"urgency": 31}
        )
        assert refused.status_code == 507
        assert "full" in refused.json()["detail"]
        assert daemon.resources()["totals"]["cores"]["free"] == 1
        gate.touch()
        assert daemon.wait(running)["exit_code"] == 7
        assert "is full; no job is accepted or started" in daemon.log
        assert daemon.http.post("/v1/jobs", json=shell("true")).status_code == 507
        assert (len(daemon.jobs()), starts.exists()) == (2, False)

        ballast.unlink()
        assert daemon.wait(running)["exit_code"] == 7
        assert daemon.wait(waiting)["result"] == "COMPLETED"
        assert daemon.run(shell("echo again")) == "again\n"
        assert starts.read_text() == "waiting\n"
        daemon.stop()
        assert rows_in(small_disk / "skerry.db")["jobs"] == 3


def test_the_daemon_is_steered_and_restarted_while_a_job_takes_all_space_that_is_freed(
    small_disk, tmp_path
):
    gate = tmp_path / "gate"
    greedy = f"until [ -e {gate} ]; do sleep 0.05; done; exec timeout 300 yes"
    with closing(Daemon(tmp_path, ["--topology", GPU_NODE]).start()) as daemon:
        bob = bearer(daemon, BOB)
        flood = daemon.submit(shell(greedy, cores=40, retries=3))
        copies = {"jobspec": shell("true"), "copies": 60}
        held, waiting, *others = daemon.http.post("/v1/jobs/bulk", json=copies).json()["ids"]
        gate.touch()
        eventually(lambda: daemon.job(waiting)["reason"]["code"] == "store_failing")
        assert (
            f"the disk that holds {small_disk} is full" in daemon.job(waiting)["reason"]["message"]
        )

        assert "\nskerry_commit_failures_total 0.0" not in daemon.get("/metrics").text

        for job in others:
            assert daemon.cancel(job)["result"] == "CANCELED"
        assert daemon.http.post(f"/v1/jobs/{held}/hold").status_code == 200
        daemon.restart(kill=True)
        assert daemon.http.post("/v1/nodes/node0/drain").status_code == 200
        assert daemon.http.delete("/v1/tokens/1").status_code == 200
        daemon.restart()
        daemon.cancel(flood)
        daemon.restart(kill=True)

        ended = daemon.wait(flood)
        assert (ended["result"], ended["attempt"]) == ("CANCELED", 1)
        daemon.stop()
        eventually(lambda: not daemon.shepherd())
        fill(small_disk / "ballast")
        daemon.start()
        assert daemon.http.get("/v1/jobs", headers=bob).status_code == 401
        assert daemon.resources()["nodes"][0]["state"] == "drained"
        assert daemon.job(held)["reason"]["code"] == "held"
        assert "is full" in daemon.job(held)["reason"]["message"]

        daemon.restart("--topology", GPU_NODE, "--keep-for", "1s")  # This deletes the flood.
        daemon.http.post("/v1/nodes/node0/undrain")
        assert daemon.wait(waiting)["result"] == "COMPLETED"


def test_a_daemon_that_can_write_nothing_starts_says_why_and_stops_a_job(small_disk, tmp_path):
    pid = tmp_path / "pid"
    with Daemon(tmp_path, ["--topology", GPU_NODE, "--keep-for", "1h"]) as daemon:
        running = daemon.submit(shell(f"echo $$ > {pid}; exec sleep 600", cores=40))
        waiting = daemon.submit(shell("true"))
        task = Path("/proc", eventually(lambda: pid.exists() and pid.read_text().strip()))
        daemon.stop()
        for reserve in small_disk.glob("reserve*"):
            reserve.unlink()  # as someone who looks for space might
        fill(small_disk / "ballast")

        daemon.start()

        assert daemon.job(waiting)["reason"]["code"] == "store_failing"
        assert daemon.http.post(f"/v1/jobs/{running['id']}/cancel").status_code == 507
        eventually(lambda: not task.exists())
        (small_disk / "ballast").unlink()
        assert daemon.wait(running)["result"] == "CANCELED"
        assert daemon.wait(waiting)["result"] == "COMPLETED"
