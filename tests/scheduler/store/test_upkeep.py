"""Backups and retention, through a real daemon."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tests.daemon import GPU_NODE, Daemon, eventually
from tests.scheduler.store.databases import rows_in
from tests.shapes import SLEEP, shell

WHOLE_NODE = {"command": SLEEP, "nodes": 1}


def test_a_backup_taken_under_load_restores_every_job_acknowledged_before_it(serve, tmp_path):
    daemon = serve("--topology", GPU_NODE)
    done, running = daemon.wait(daemon.submit(shell("exit 3"))), daemon.submit(WHOLE_NODE)
    bulky = [shell("true", environment={"PAD": f"{n}" * 9000}) for n in range(200)]
    held = daemon.http.post("/v1/jobs/bulk?urgency=0", json={"jobspecs": bulky}).json()["ids"]
    restored = Daemon(tmp_path, ["--topology", GPU_NODE])
    restored.state.mkdir()
    copy = restored.state / "skerry.db"

    with ThreadPoolExecutor() as pool:
        backup = pool.submit(daemon.cli, "backup", copy)
        for _ in range(300):
            if not backup.done():
                daemon.submit(shell("true"), urgency=0)

    assert backup.result().returncode == 0, backup.result().stderr
    assert copy.stat().st_mode & 0o777 == 0o600
    assert rows_in(copy)["jobs"] >= 202
    assert "exists" in daemon.cli("backup", copy).stderr
    with closing(restored.start()):
        assert restored.job(done)["exit_code"] == 3
        assert restored.wait(running)["reason"]["code"] == "lost"
        assert restored.get(f"/v1/jobs/{held[-1]}/jobspec").text.count("199") >= 9000
    assert daemon.job(running)["state"] == "RUN"


def test_only_an_admin_may_take_a_backup(serve):
    daemon = serve("--exec", "none")
    token = daemon.http.post("/v1/tokens", json={"user": "nobody", "role": "read-only"}).json()

    refused = daemon.http.get("/v1/backup", headers={"Authorization": f"Bearer {token['token']}"})

    assert refused.status_code == 403


@pytest.mark.parametrize(("option", "kept"), [("--keep-for=1s", 0), ("--keep-jobs=1", 1)])
def test_retention_deletes_old_jobs_and_their_output_but_not_active_ones(serve, option, kept):
    daemon = serve("--topology", GPU_NODE, option)
    first = daemon.http.post(
        "/v1/jobs?tag=old", json=shell("echo gone"), headers={"Idempotency-Key": "once"}
    ).json()
    daemon.wait(first)
    copies = {"jobspec": shell("echo $SKERRY_JOB_CC; [ $SKERRY_JOB_CC = 0 ] || sleep 600")}
    ended, active = daemon.http.post("/v1/jobs/bulk", json=copies | {"copies": 2}).json()["ids"]
    daemon.wait(ended)

    eventually(lambda: len(daemon.jobs()) == 1 + kept)

    assert [job["id"] for job in daemon.jobs()] == [active, ended][: 1 + kept]
    assert daemon.http.get(f"/v1/jobs/{first['id']}").status_code == 404
    files = [path for path in (daemon.state / "output").rglob("*") if path.is_file()]
    assert sorted("".join(path.read_text() for path in files).split()) == ["0", "1"][1 - kept :]
    daemon.stop()
    left = rows_in(daemon.state / "skerry.db")
    assert (left["jobspecs"], left["tags"], left["idempotency"]) == (1, 0, 0)
    assert daemon.start().job(active)["state"] == "RUN"
