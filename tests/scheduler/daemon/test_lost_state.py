"""Jobs run on while the records of them are cleaned, moved, deleted or restored."""

import os
import shutil
import signal
from contextlib import closing

import pytest

from skerry.jobspec import jobid
from skerry.scheduler.node.launch.output import kept_path
from tests.daemon import Daemon, eventually
from tests.scheduler.fleet.rig import REHEARSE, fleet_in, is_alive, waiting_for
from tests.shapes import shell

pytestmark = pytest.mark.slow

HIDING = "(env -i setsid sleep 600 & echo $!); exec sleep 600"


def start(daemon, then, **fields):
    """The job, and the first pid that it prints."""
    job = daemon.submit(shell(then, **fields))
    return job, int(eventually(lambda: daemon.stdout(job)).split()[0])


def gated(tmp_path):
    return f"echo $$; {waiting_for(tmp_path / 'go')}; echo done; exit 0"


def node(daemon):
    return daemon.resources()["nodes"][0]


def delete(directory):
    shutil.rmtree(directory.rename(directory.with_name("deleted")))


@pytest.mark.parametrize("mishap", ["cleaned", "elsewhere", "cleaned while it runs"])
def test_an_agent_takes_its_jobs_back_without_its_state_directory(tmp_path, mishap):
    with fleet_in(tmp_path, "--head") as fleet:
        daemon, (agent,) = fleet.daemon, fleet.join(["n1"], *REHEARSE)
        started = [start(daemon, gated(tmp_path), retries=retries) for retries in (0, 1)]
        if mishap == "cleaned while it runs":
            delete(agent.state)
            eventually((agent.state / "shepherd" / "journal").exists)
        agent.stop(signal.SIGKILL)
        agent.until("down")
        if mishap == "cleaned":
            delete(agent.state)
        elif mishap == "elsewhere":
            agent.state = tmp_path / "elsewhere"
        agent.start().until("up")

        (tmp_path / "go").touch()
        for job, pid in started:
            ended = daemon.wait(job)
            assert (ended["result"], ended["attempt"]) == ("COMPLETED", 1)
            assert daemon.stdout(job) == f"{pid}\ndone\n"


@pytest.mark.parametrize("ending", ["by itself", "by an admin"])
def test_a_daemon_whose_directory_was_deleted_waits_for_the_jobs_of_the_last(tmp_path, ending):
    with closing(Daemon(tmp_path, []).start()) as daemon:
        _, stranger = start(daemon, gated(tmp_path))
        daemon.stop()
        delete(daemon.state)
        daemon.start()

        job = daemon.submit(shell(f"test ! -e /proc/{stranger}"))
        assert "a job that the daemon has no record of still runs" in job["reason"]["message"]
        assert node(daemon)["state"] == "down" and is_alive(stranger)
        if ending == "by itself":
            (tmp_path / "go").touch()
        else:
            assert daemon.cli("undrain", node(daemon)["name"]).returncode == 0
        assert daemon.wait(job)["result"] == "COMPLETED"


def test_a_new_daemon_leaves_an_agents_jobs_alone_unless_the_last_may_run_them_again(tmp_path):
    with fleet_in(tmp_path, "--head") as fleet:
        daemon, (agent,) = fleet.daemon, fleet.join(["n1"], *REHEARSE)
        (_, plain), (_, leased) = (start(daemon, gated(tmp_path), retries=n) for n in (0, 1))
        daemon.stop()
        delete(daemon.state)
        daemon.start()

        eventually(lambda: (agent.node().get("reason") or "").startswith("a job that the daemon"))
        assert (is_alive(plain), is_alive(leased)) == (True, False)
        (tmp_path / "go").touch()
        agent.until("up")


def test_tasks_with_neither_a_shepherd_nor_a_record_are_killed_before_anything_starts(tmp_path):
    with closing(Daemon(tmp_path, ["--containment", "off"]).start()) as daemon:
        _, orphan = start(daemon, f"rmdir $SKERRY_JOB_TMPDIR; {HIDING}")
        daemon.stop(kill=True)
        os.kill(daemon.shepherd(), signal.SIGKILL)
        delete(daemon.state)
        assert is_alive(orphan)
        daemon.start()
        assert daemon.run(shell("echo ran")) == "ran\n" and not is_alive(orphan)


def test_a_restored_daemon_takes_back_what_it_knows_and_holds_what_began_later(serve, tmp_path):
    daemon = serve(*REHEARSE)
    known, pid = start(daemon, f"({gated(tmp_path)}); echo late >&2", retries=1)
    silent, _ = start(daemon, gated(tmp_path))
    later = daemon.submit(shell(f"echo ran >> {tmp_path}/ran; {gated(tmp_path)}"), urgency=0)
    restored = Daemon(tmp_path, REHEARSE)
    restored.state.mkdir()
    assert daemon.cli("backup", restored.state / "skerry.db").returncode == 0
    daemon.cli("release", later["id"])
    eventually(lambda: daemon.stdout(later))
    daemon.stop()

    with closing(restored.start()):
        assert "no record of" in node(restored)["reason"]
        assert "node0" in restored.cli("release", later["id"]).stderr
        (tmp_path / "go").touch()
        ended = restored.wait(known)
        assert (ended["result"], ended["attempt"]) == ("COMPLETED", 1)
        links = [
            kept_path(restored.state, jobid.decode(j["id"]), "stderr") for j in (known, silent)
        ]
        eventually(lambda: not any(link.is_symlink() for link in links))
        shutil.rmtree(daemon.state / "output")
        assert restored.stdout(known) == f"{pid}\ndone\n"
        assert restored.get(f"/v1/jobs/{known['id']}/stderr").text == "late\n"
        eventually(lambda: node(restored)["state"] == "up")
        assert (restored.job(later)["state"], (tmp_path / "ran").read_text()) == ("SCHED", "ran\n")


def test_a_copy_beside_the_running_daemon_neither_kills_its_jobs_nor_uses_its_cores(
    serve, tmp_path
):
    daemon = serve()
    job, pid = start(daemon, gated(tmp_path))
    copy = Daemon(tmp_path, [])
    shutil.copytree(daemon.state / "shepherd", copy.state / "shepherd")
    assert daemon.cli("backup", copy.state / "skerry.db").returncode == 0

    with closing(copy.start()):
        assert copy.wait(job)["reason"]["code"] == "lost" and is_alive(pid)
        assert node(copy)["reason"].startswith(f"process {daemon.process.pid} runs jobs")
        (tmp_path / "go").touch()
        assert daemon.wait(job)["result"] == "COMPLETED"
        daemon.stop()
        eventually(lambda: node(copy)["state"] == "up")
