"""A released daemon, taken whole from git, starts jobs, and today's takes them over."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from skerry.jobspec import jobid
from tests import needs
from tests.daemon import GPU_NODE, SKERRY, eventually
from tests.scheduler.node.rig import Rig, is_alive, job, keys
from tests.system.mpi.jobs import exchanges_until, jobspec, speaker

REHEARSE = "--topology", GPU_NODE


@pytest.fixture(scope="module", params=["9a50161", "871f299"], ids=["revision 0", "revision 1"])
def release(request, tmp_path_factory):
    """The directory to import that commit's Skerry from."""
    archive = [needs.program("git"), "-C", needs.ROOT, "archive", "--prefix=skerry/", request.param]
    done = subprocess.run([*archive, "api", "scheduler", "jobspec"], capture_output=True)
    if done.returncode:
        pytest.skip(f"needs commit {request.param} in git")
    directory = tmp_path_factory.mktemp("release")
    subprocess.run(["tar", "-x", "-C", directory], input=done.stdout, check=True)
    return directory


@pytest.fixture
def daemon(serve, release):
    """The released daemon. Its next start is an upgrade."""
    daemon = serve(*REHEARSE, command=["env", f"PYTHONPATH={release}", sys.executable, *SKERRY[1:]])
    assert bytes(release) in Path(f"/proc/{daemon.shepherd()}/cmdline").read_bytes()
    daemon.command = SKERRY
    return daemon


def start(daemon, line):
    """Returns a running job, and the pid of its task."""
    running = daemon.submit({"command": ["sh", "-c", f"echo $$; {line}"]})
    return running, int(eventually(lambda: daemon.stdout(running)))


def once(file, line):
    return f"until [ -e {file} ]; do sleep 0.02; done; {line}"


def test_a_released_shepherd_keeps_its_jobs_and_a_new_one_gets_the_next(daemon, tmp_path):
    early, early_pid = start(daemon, once(tmp_path / "early", "exit 3"))
    late, late_pid = start(daemon, once(tmp_path / "late", "echo on; exit 5"))
    canceled, canceled_pid = start(daemon, "exec sleep 600")
    released = daemon.shepherd()
    daemon.stop(kill=True)
    (tmp_path / "early").touch()
    eventually(lambda: not is_alive(early_pid))

    daemon.start()

    assert daemon.wait(early)["exit_code"] == 3
    assert f'"pid":{late_pid}' in daemon.get(f"/v1/jobs/{late['id']}/processes").text
    parents = daemon.run(jobspec(speaker("barrier(); say(os.getppid())"), tasks=2))
    assert parents.split() == [str(daemon.shepherd("shepherd-2"))] * 2
    daemon.cancel(canceled)
    assert daemon.wait(canceled)["result"] == "CANCELED" and not is_alive(canceled_pid)
    (tmp_path / "late").touch()
    assert (daemon.wait(late)["exit_code"], daemon.stdout(late)) == (5, f"{late_pid}\non\n")
    assert daemon.shepherd() == released
    assert "ERROR" not in daemon.log.upper(), daemon.log


def test_a_released_shepherds_job_refuses_a_signal_a_new_limit_and_a_command_aloud(daemon):
    running, pid = start(daemon, "exec sleep 600")
    daemon.restart(kill=True)

    for command in ["kill"], ["update", "-t", "1h"]:
        refused = daemon.cli(*command, running["id"])
        assert refused.returncode == 1 and "an earlier release" in refused.stderr
    assert "an earlier release" in daemon.cli("exec", running["id"], "true").stderr
    assert is_alive(pid) and daemon.job(running)["duration"] == 0


def test_a_dead_released_shepherds_journal_is_read(daemon, tmp_path):
    ended, _ = start(daemon, once(tmp_path / "go", "exit 3"))
    lost, lost_pid = start(daemon, "exec sleep 600")
    daemon.stop(kill=True)
    (tmp_path / "go").touch()
    eventually(lambda: '"ended"' in (daemon.state / "shepherd" / "journal").read_text())
    os.kill(released := daemon.shepherd(), signal.SIGKILL)
    eventually(lambda: not is_alive(released))

    daemon.start()

    assert daemon.wait(ended)["exit_code"] == 3
    assert "shepherd process that ran it was killed" in daemon.wait(lost)["reason"]["message"]
    assert not is_alive(lost_pid)


def test_a_job_whose_start_was_never_stored_is_not_started_again(daemon, tmp_path):
    running, pid = start(daemon, once(tmp_path / "go", "exit 5"))
    daemon.stop(kill=True)
    launch = replace(job("echo again"), job=jobid.decode(running["id"]))
    rig = Rig(daemon.directory)
    try:
        rig.open(adopt=[(keys(launch), launch, None)])
        (tmp_path / "go").touch()
        outcome = rig.wait(launch)
        assert (outcome.status, outcome.stdout) == (5 << 8, f"{pid}\n")
    finally:
        rig.dispose()


@pytest.mark.parametrize("release", ["871f299"], indirect=True)
def test_barriers_across_nodes_go_on(serve, release, tmp_path):
    command = ["env", f"PYTHONPATH={release}", sys.executable, *SKERRY[1:]]
    daemon = serve(*REHEARSE, "--nodes", 2, command=command)
    running = daemon.submit(jobspec(exchanges_until(tmp_path / "done"), tasks=2, nodes=2))
    eventually(lambda: "busy" in daemon.stdout(running))
    daemon.command = SKERRY
    daemon.restart(kill=True)
    (tmp_path / "done").touch()
    assert daemon.wait(running)["result"] == "COMPLETED"
