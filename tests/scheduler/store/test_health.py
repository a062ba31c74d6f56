"""A state directory that is deleted, moved or replaced under a real daemon."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from skerry.jobspec.errors import SkerryError
from skerry.scheduler.store.database import open_database
from tests.callers import BOB, bearer
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.shapes import shell

LOSSES = {
    "directory": shutil.rmtree,
    "database": lambda state: (state / "skerry.db").unlink(),
    "as on NFS": lambda state: (state / "skerry.db").rename(state / ".nfs000000000000000400000001"),
    "log": lambda state: (state / "skerry.db-wal").unlink(),
}


@pytest.mark.parametrize("lose", LOSSES.values(), ids=LOSSES)
def test_what_is_deleted_is_written_again_and_survives_a_kill(serve, lose):
    daemon = serve("--topology", GPU_NODE, "--exec", "none")
    bob, owner = bearer(daemon, BOB), daemon.token
    running, waiting = (daemon.submit(shell("true", cores=40, duration="1h")) for _ in range(2))

    lose(daemon.state)

    assert daemon.http.post("/v1/jobs", json=shell("true")).status_code == 507
    eventually(lambda: "has been written again" in daemon.log)
    later = daemon.submit(shell("true"), urgency=0)
    with pytest.raises(SkerryError, match="another daemon is using"):
        open_database(daemon.state / "skerry.db")
    daemon.restart(kill=True)
    assert (daemon.token, daemon.http.get("/v1/jobs", headers=bob).status_code) == (owner, 200)
    assert [job["id"] for job in daemon.jobs()] == [later["id"], waiting["id"], running["id"]]
    daemon.cancel(running)
    eventually(lambda: daemon.job(waiting)["state"] == "RUN")


def test_while_the_directory_is_moved_nothing_starts_and_a_cancel_still_stops_its_job(serve):
    daemon = serve("--topology", GPU_NODE)
    pid, started = daemon.directory / "pid", daemon.directory / "started"
    running = daemon.submit(shell(f"echo $$ > {pid}; exec sleep 600", cores=40, retries=1))
    waiting = daemon.submit(shell(f"echo once >> {started}"))
    process = Path("/proc", eventually(lambda: pid.exists() and pid.read_text().strip()))
    daemon.state.rename(moved := daemon.directory / "moved")

    refused = daemon.http.post(f"/v1/jobs/{running['id']}/cancel")

    assert (refused.status_code, "forgets it if it stops" in refused.text) == (507, True)
    eventually(lambda: not process.exists())
    assert "deleted or moved" in daemon.job(waiting)["reason"]["message"]
    assert not started.exists()
    moved.rename(daemon.state)
    assert daemon.wait(running)["result"] == "CANCELED"
    assert (daemon.wait(waiting)["result"], started.read_text()) == ("COMPLETED", "once\n")


def test_a_daemon_leaves_alone_the_directory_that_has_replaced_its_own(serve, tmp_path):
    options = "--topology", GPU_NODE, "--exec", "none"
    first, second = serve(*options), Daemon(tmp_path, options)
    running, waiting = (first.submit(shell("true", cores=40, duration="1h")) for _ in range(2))
    first.state.rename(first.directory / "old")
    second.state = first.state

    with closing(second.start()):
        shutil.rmtree(first.directory / "old")
        own = second.submit(shell("true"), urgency=0)
        first.http.post(f"/v1/jobs/{running['id']}/cancel")
        assert "replaced by another file" in first.job(waiting)["reason"]["message"]
        assert first.stop() == 0
        first.http = None

        assert [job["id"] for job in second.restart(kill=True).jobs()] == [own["id"]]
