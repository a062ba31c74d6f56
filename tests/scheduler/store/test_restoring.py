"""A restored state is recognised, and its jobs and tokens wait for an admin to confirm them."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from tests.api.start.started import Started
from tests.callers import ADA, BOB, bearer
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.shapes import SLEEP, shell
from tests.system.nested.rig import nested

pytestmark = pytest.mark.slow

WHOLE = shell("true", cores=40, duration="1h")
PRETEND = "--topology", GPU_NODE, "--exec", "none"


def code(daemon, job):
    return daemon.job(job)["reason"]["code"]


def put_back(daemon, copy):
    shutil.rmtree(daemon.state)
    if copy.is_dir():
        shutil.copytree(copy, daemon.state)
    else:
        daemon.state.mkdir(0o700)
        shutil.copy(copy, daemon.state / "skerry.db")


def test_nothing_of_a_backup_runs_again_or_lets_anyone_in_until_an_admin_confirms_it(serve):
    daemon = serve("--topology", GPU_NODE)
    gate, trace, backup = (daemon.directory / name for name in ("gate", "trace", "backup"))
    ada, bob = bearer(daemon, ADA), bearer(daemon, BOB)
    owner = bearer(daemon, daemon.get("/v1/whoami").json()["user"])

    def noting(name, script="true", **fields):
        return shell(f"echo {name} >> {trace}; {script}", **fields)

    gated = f"until [ -e {gate} ]; do sleep 0.05; done"
    retried = daemon.submit(noting("retried", gated, cores=40, retries=1))
    waiting = daemon.submit(noting("waiting"), urgency=9)
    dependant = daemon.submit(noting("dependant", dependencies=[f"afterany:{waiting['id']}"]))
    held = daemon.submit(noting("held"), urgency=0)
    eventually(trace.exists)
    assert daemon.cli("backup", backup).returncode == 0
    gate.touch()
    daemon.wait(dependant)
    daemon.http.delete("/v1/tokens/2")
    daemon.stop()
    eventually(lambda: not daemon.shepherd())
    trace.write_text("")
    put_back(daemon, backup)

    for kill in True, False:
        daemon.restart(kill=kill)
        eventually(lambda: daemon.job(retried)["state"] == "SCHED")
        assert {code(daemon, job) for job in (retried, waiting, dependant, held)} == {"restored"}
        assert "restored from a backup" in daemon.log
        refused = daemon.http.get("/v1/jobs", headers=bob)
        assert (refused.status_code, "skerry token confirm" in refused.text) == (401, True)
    assert daemon.run(shell("echo new")) == "new\n"
    assert "user (off)" in daemon.cli("token", "list").stdout
    assert daemon.cli("token", "confirm", 1, 3).returncode == 0
    path = f"/v1/jobs/{waiting['id']}"
    assert daemon.http.post("/v1/tokens/2/confirm", headers=ada).status_code == 403
    assert daemon.http.post(f"{path}/release", headers=owner).status_code == 403
    assert daemon.http.patch(path, json={"urgency": 9}, headers=owner).status_code == 403
    assert trace.read_text() == ""

    assert daemon.cli("release", "--all").returncode == 0

    assert [daemon.wait(job)["result"] for job in (retried, dependant)] == ["COMPLETED"] * 2
    assert sorted(trace.read_text().split()) == ["dependant", "retried", "waiting"]
    assert (daemon.job(waiting)["urgency"], code(daemon, held)) == (9, "held")
    daemon.restart()
    statuses = [daemon.http.get("/v1/jobs", headers=each).status_code for each in (ada, bob)]
    assert statuses == [200, 401]


def test_a_job_is_held_if_it_depends_on_one_whose_result_the_restore_has_lost(serve):
    daemon = serve("--topology", GPU_NODE)
    gate, backup = daemon.directory / "gate", daemon.directory / "backup"

    def after(scheme, job):
        return daemon.submit(shell("true", dependencies=[f"{scheme}:{job['id']}"]), urgency=9)

    running = daemon.submit(shell(f"until [ -e {gate} ]; do sleep 0.05; done", cores=40))
    waiting = daemon.submit(shell("true"))
    on_success, on_failure = after("afterok", running), after("afternotok", running)
    anyhow, of_waiting, last = (
        after("afterany", running),
        after("afterok", waiting),
        after("afterok", on_success),
    )
    backup.write_bytes(daemon.get("/v1/backup").content)
    gate.touch()
    daemon.wait(last)
    daemon.stop()
    eventually(lambda: not daemon.shepherd())
    put_back(daemon, backup)

    assert "may have ended well" in daemon.start().wait(running)["reason"]["message"]
    daemon.cancel(waiting)
    newcomer = after("afterok", running)
    daemon.restart()
    released = daemon.cli("release", "--all")

    assert (released.returncode, released.stderr.count("result is not known")) == (1, 4)
    assert daemon.wait(anyhow)["result"] == "COMPLETED"
    reasons = [daemon.job(job)["reason"] for job in (on_success, on_failure, newcomer, of_waiting)]
    awaited = [("restored", job["id"]) for job in (running, running, running, waiting)]
    assert [(reason["code"], reason["job"]) for reason in reasons] == awaited
    assert daemon.cli("release", on_success["id"], newcomer["id"]).returncode == 0
    ended = [daemon.wait(job) for job in (on_success, last, newcomer)]
    assert [(job["result"], job["urgency"]) for job in ended] == [("COMPLETED", 9)] * 3


def test_the_jobs_in_a_restored_instance_are_held_and_released_with_all_others(serve):
    daemon = serve("--topology", GPU_NODE)
    script, step = daemon.submit(nested(cores=40)), {"command": SLEEP, "cores": 40}
    first, second = (daemon.submit(step, instance=script["id"]) for _ in range(2))
    backup = daemon.get("/v1/backup").content
    daemon.stop()
    (daemon.state / "skerry.db").write_bytes(backup)
    daemon.start()

    daemon.cancel(first)

    assert (daemon.wait(first)["result"], code(daemon, second)) == ("CANCELED", "restored")
    daemon.cli("release", "--all")
    assert daemon.job(second)["state"] == "RUN"
    assert daemon.jobs(state="unconfirmed", tree=True) == []


def a_live_copy_after_a_crash(daemon, copy):
    shutil.copytree(daemon.state, copy)
    daemon.stop(kill=True)
    put_back(daemon, copy)


def a_cold_copy(daemon, copy):
    daemon.stop()
    shutil.copytree(daemon.state, copy)
    daemon.start().stop()
    put_back(daemon, copy)


def a_cold_copy_of_the_database_alone_after_a_reboot(daemon, copy):
    daemon.stop()
    shutil.copy(daemon.state / "skerry.db", copy)
    daemon.start().stop()
    shutil.copy(copy, daemon.state / "skerry.db")
    shutil.rmtree(daemon.runtime / "skerry")


def a_rollback_in_place(daemon, copy):
    shutil.copytree(daemon.state, copy)
    daemon.stop()
    shutil.copytree(copy, daemon.state, dirs_exist_ok=True)


def a_crash_a_reboot_and_a_rename(daemon, copy):
    daemon.stop(kill=True)
    shutil.rmtree(daemon.runtime / "skerry")
    daemon.state = daemon.state.rename(copy)


def a_move_to_another_disk(daemon, copy):
    daemon.stop()
    shutil.copytree(daemon.state, copy)
    shutil.rmtree(daemon.state)
    daemon.state = copy


def a_backup_tried_out_elsewhere(daemon, copy):
    copy.mkdir(0o700)
    (copy / "skerry.db").write_bytes(daemon.get("/v1/backup").content)
    daemon.stop()
    own, daemon.state = daemon.state, copy
    daemon.start().stop()
    daemon.state = own


@pytest.mark.parametrize(
    ("happening", "expected"),
    [
        (a_live_copy_after_a_crash, "restored"),
        (a_cold_copy, "restored"),
        (a_cold_copy_of_the_database_alone_after_a_reboot, "restored"),
        (a_rollback_in_place, "restored"),
        (a_crash_a_reboot_and_a_rename, "resources_busy"),
        (a_move_to_another_disk, "resources_busy"),
        (a_backup_tried_out_elsewhere, "resources_busy"),
    ],
)
def test_a_copy_is_told_from_the_state_that_the_last_daemon_left(serve, happening, expected):
    daemon = serve(*PRETEND)
    _, waiting = daemon.submit(WHOLE), daemon.submit(WHOLE)

    happening(daemon, daemon.directory / "copy")

    assert code(daemon.start(), waiting) == expected


def test_the_next_allocation_neither_holds_a_job_nor_takes_anything_from_its_token(tmp_path):
    options = "--topology", GPU_NODE, "--state", tmp_path / "state"
    with Started(*options) as first:
        as_command = {"Authorization": f"Bearer {first.attach().told['SKERRY_TOKEN']}"}
        telling = shell("echo $SKERRY_TOKEN; exec sleep 600", cwd="/")
        job = first.http.post("/v1/jobs?urgency=0", json=telling, headers=as_command).json()
        assert first.finish(0) == 0

    with Started("--no-wait", *options) as second:
        assert code(second.attach(), job) == "held"
        second.http.post(f"/v1/jobs/{job['id']}/release")
        as_job = {"Authorization": f"Bearer {eventually(lambda: second.stdout(job)).strip()}"}
        assert second.http.post("/v1/jobs", json=telling, headers=as_job).status_code == 201
        second.cancel_all()
        assert second.finish(0) == 0


@pytest.mark.parametrize(("version", "is_in_use"), [(1, False), (2, False), (2, True)])
def test_a_backup_of_an_earlier_format_is_recognised_unless_it_is_in_use(
    tmp_path, version, is_in_use
):
    daemon = Daemon(tmp_path, [*PRETEND, "--nodes", 2])
    daemon.state.mkdir(0o700)
    original = shutil.copy(Path(__file__).with_name(f"format-{version}.db"), tmp_path)
    restored = daemon.state / "skerry.db"
    with closing(sqlite3.connect(original)) as source, closing(sqlite3.connect(restored)) as copy:
        source.execute("PRAGMA journal_mode = WAL").fetchall()  # both as those releases did
        source.backup(copy)
        if is_in_use:
            copy.executescript("INSERT INTO settings VALUES ('more', zeroblob(9000))")
    # A start that fails migrates the database all the same.
    failed = daemon.cli("serve", "--state", daemon.state, "--listen", "0.0.0.0:0")
    assert "not a loopback address" in failed.stderr

    with closing(daemon.start()):
        (waiting,) = daemon.jobs(name="waiting")
        assert (waiting["reason"]["code"] == "restored") != is_in_use


def test_a_job_that_started_after_the_backup_is_not_released_while_it_runs(serve):
    daemon = serve("--topology", GPU_NODE)
    gate, trace, backup = (daemon.directory / name for name in ("gate", "trace", "backup"))
    blocker = daemon.submit({"command": SLEEP, "nodes": 1})
    later = daemon.submit(shell(f"echo >> {trace}; until [ -e {gate} ]; do sleep 0.05; done"))
    backup.write_bytes(daemon.get("/v1/backup").content)
    daemon.cancel(blocker)
    eventually(trace.exists)
    daemon.stop()
    put_back(daemon, backup)
    daemon.start()
    release = f"/v1/jobs/{later['id']}/release"

    refused = daemon.http.post(release)

    gate.touch()
    assert "restored from a backup" in daemon.wait(blocker)["reason"]["message"]
    assert (refused.status_code, "is running on node0" in refused.text) == (409, True)
    eventually(lambda: "node" not in daemon.job(later)["reason"])
    assert trace.read_text() == "\n"
    assert daemon.http.post(release).status_code == 200
    assert daemon.wait(later)["result"] == "COMPLETED"
