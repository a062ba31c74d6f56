"""A node that is short of something starts fewer jobs, says why, and costs no job anything."""

import os
import resource
import signal
from collections import Counter
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest

from skerry.scheduler.node.shepherd import health, hierarchies
from tests import needs
from tests.daemon import GPU_NODE, Daemon, eventually
from tests.disks import fill, small_disk
from tests.scheduler.fleet.rig import REHEARSE, fleet_in, is_alive, waiting_for
from tests.scheduler.node.runtimes import docker_engine
from tests.shapes import SLEEP, on_one_node, shell

pytestmark = pytest.mark.slow


def node(daemon):
    return daemon.resources()["nodes"][0]


def why_down(daemon):
    return eventually(lambda: node(daemon)["reason"])


def copies(daemon, count, jobspec):
    body = {"jobspec": jobspec, "copies": count}
    return daemon.http.post("/v1/jobs/bulk", json=body).json()["ids"]


def outcomes(daemon, ids):
    return Counter((daemon.wait(job)["result"], daemon.stdout(job)) for job in ids)


def gated(gate):
    """It starts no process of its own, and holds all the descriptors that a job can."""
    return shell(f"echo out; echo err >&2; read _ < {gate}; true")


@contextmanager
def closed_gate(path):
    os.mkfifo(path)
    with path.open("r+b", buffering=0):
        yield path
        path.with_name("open").touch()
        path.with_name("open").replace(path)


@pytest.mark.parametrize("hard", [160, 4096], ids=["hard limit", "soft limit"])
def test_jobs_beyond_the_limit_on_open_files_wait_unless_it_can_be_raised(serve, tmp_path, hard):
    daemon = serve("--topology", GPU_NODE, "--nodes", 2)
    resource.prlimit(daemon.shepherd(), resource.RLIMIT_NOFILE, (160, hard))
    with closed_gate(tmp_path / "gate") as gate:
        ids = copies(daemon, 45, gated(gate))
        if hard == 160:
            assert why_down(daemon) == "it is short of open files: its limit is 160 (ulimit -Hn)"
            assert (
                "short of open files"
                in eventually(lambda: daemon.job(ids[-1])["reason"])["message"]
            )
            assert "WARNING no job starts on node[0-1]: it is short of open files" in daemon.log
        else:
            eventually(lambda: all(map(daemon.stdout, ids)))
    assert outcomes(daemon, ids) == {("COMPLETED", "out\n"): 45}
    eventually(lambda: node(daemon)["state"] == "up")


def test_a_limit_that_is_lowered_under_running_jobs_costs_none_of_them(serve, tmp_path):
    daemon = serve("--topology", GPU_NODE)
    with closed_gate(tmp_path / "gate") as gate:
        ids = copies(daemon, 30, gated(gate))
        eventually(lambda: all(map(daemon.stdout, ids)))
        resource.prlimit(daemon.shepherd(), resource.RLIMIT_NOFILE, (48, 48))
        ids += copies(daemon, 5, gated(gate))
        assert "short of open files" in why_down(daemon)
    assert outcomes(daemon, ids) == {("COMPLETED", "out\n"): 35}


def test_a_daemon_that_is_short_of_open_files_asks_its_client_to_try_again(serve):
    daemon = serve("--topology", GPU_NODE)
    job = daemon.wait(daemon.submit(shell("echo out")))
    usual = resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, usual[1]))
    # Reading so many takes a look at the daemon's memory, in /proc.
    reply = daemon.http.post("/v1/jobs/bulk", json={"jobspecs": [shell("true")] * 20_000})
    output = daemon.http.get(f"/v1/jobs/{job['id']}/stdout")
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, usual)
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
    assert "Too many open files" in reply.json()["detail"] and daemon.jobs() == [job]
    assert (output.status_code, output.headers["Retry-After"]) == (503, "1")
    assert daemon.stdout(job) == "out\n"


def test_a_job_that_needs_more_open_files_than_there_are_fails_alone(serve):
    daemon = serve("--topology", GPU_NODE)
    neighbour = daemon.submit({"command": SLEEP})
    resource.prlimit(daemon.shepherd(), resource.RLIMIT_NOFILE, (100, 100))
    ended = daemon.wait(daemon.submit({"command": ["true"], "tasks": 30}))
    assert (ended["result"], ended["attempt"]) == ("FAILED", 1)
    assert "and the limit is 100 (ulimit -Hn)" in ended["reason"]["message"]
    assert (daemon.job(neighbour)["state"], node(daemon)["state"]) == ("RUN", "up")


@pytest.fixture
def pids_cgroup():
    needs.root()
    own = hierarchies.own_cgroups()
    cgroup = (own.get("pids") or own[hierarchies.UNIFIED]) / f"skerry-test-{os.getpid()}"
    cgroup.mkdir()
    try:
        if not (cgroup / "pids.max").exists():
            pytest.skip("needs the pids controller")
        yield cgroup
    finally:
        eventually(lambda: hierarchies.remove_tree(str(cgroup)))


def test_jobs_beyond_the_limit_on_processes_wait(pids_cgroup, tmp_path):
    enter = "sh", "-c", f'echo $$ > {pids_cgroup}/cgroup.procs; exec "$@"', "sh"
    with Daemon(tmp_path, REHEARSE, prefix=enter) as daemon:
        (pids_cgroup / "pids.max").write_text("1")
        first = daemon.submit(shell("echo out"))
        assert "short of processes" in why_down(daemon)

        (pids_cgroup / "pids.max").write_text("60")
        with closed_gate(tmp_path / "gate") as gate:
            ids = [first["id"], *copies(daemon, 39, gated(gate))]
            eventually(lambda: "its cgroup allows 60" in (node(daemon)["reason"] or ""))
        assert outcomes(daemon, ids) == {("COMPLETED", "out\n"): 40}


def test_a_full_or_cleaned_temporary_directory_costs_no_job(tmp_path):
    with small_disk(tmp_path / "disk", "size=1m,nr_inodes=64") as disk:
        temporary = disk / "tmp"
        temporary.mkdir()
        with Daemon(tmp_path, REHEARSE, {"TMPDIR": str(temporary)}) as daemon:
            temporary.rmdir()
            assert daemon.run(shell("rmdir $SKERRY_JOB_TMPDIR; echo ran")) == "ran\n"

            with pytest.raises(OSError, match="No space left"):
                for number in range(64):
                    (disk / f"ballast-{number}").touch()
            job = daemon.submit(shell("echo ran"))
            assert why_down(daemon) == f"it cannot write to {temporary}: No space left on device"
            for ballast in disk.glob("ballast-*"):
                ballast.unlink()
            assert outcomes(daemon, [job]) == {("COMPLETED", "ran\n"): 1}


def with_file(name, size=1, **system):
    file = {"mode": 0o100600, "encoding": "utf-8", "data": "x" * size}
    return on_one_node(1, command=["true"], files={name: file}, **system)


def test_a_job_whose_own_files_do_not_fit_fails_alone_and_keeps_nothing(tmp_path, short_path):
    needs.program("docker")
    with small_disk(tmp_path / "disk", "size=256k,nr_inodes=64") as disk:
        env = {"TMPDIR": str(disk), "DOCKER_HOST": f"unix://{short_path}/s"}
        with docker_engine(short_path / "s"), Daemon(tmp_path, REHEARSE, env) as daemon:
            in_docker = {"options": {"container": {"image": "image", "runtime": "docker"}}}
            for jobspec, attempts in [
                (with_file("big", 500_000), 1),
                (with_file("big", 500_000, shell=in_docker), 1),
                (with_file("deep/" * 100 + "file"), 4),  # It looks as if it would fit.
            ]:
                ended = daemon.wait(daemon.submit(jobspec))
                assert (ended["reason"]["code"], ended["attempt"]) == ("exec", attempts)
                assert "No space left on device" in ended["reason"]["message"]
            assert daemon.run(shell("echo ran")) == "ran\n"


@pytest.mark.parametrize(
    ("blocks_for_users", "free_inodes", "is_full"),
    [(0, 500, True), (900, -1, False)],
    ids=["only root's reserve is left", "CephFS"],
)
def test_whether_a_disk_is_full(tmp_path, monkeypatch, blocks_for_users, free_inodes, is_full):
    disk = 4096, 4096, 1000, 900, blocks_for_users, 12345, free_inodes, free_inodes, 0, 255
    monkeypatch.setattr(os, "statvfs", lambda _: os.statvfs_result(disk))
    checked = health.NodeHealth(SimpleNamespace(directory=tmp_path, keep=lambda: None), (), None)
    checked.check()
    assert ("No space left" in (checked.trouble or "")) == is_full


def test_an_agent_with_a_full_disk_leaves_the_queue_to_others_until_it_has_room(tmp_path):
    with small_disk(tmp_path / "agent-sick") as disk, fleet_in(tmp_path, "--head") as fleet:
        daemon, (sick, _) = fleet.daemon, fleet.join(["sick", "well"], *REHEARSE)
        fill(disk / "ballast")
        ids = copies(daemon, 100, shell("true", retries=1))
        reason = sick.until("down")["reason"]
        assert reason == "it cannot write to its state directory: No space left on device"
        assert outcomes(daemon, ids) == {("COMPLETED", ""): 100}
        assert f"WARNING no job starts on sick: {reason}" in daemon.log and reason in sick.log

        os.kill(daemon.shepherd(f"../{disk.name}/shepherd"), signal.SIGKILL)
        sick.stop(signal.SIGKILL)
        sick.start()
        eventually(lambda: sick.node()["reason"] == reason)
        (disk / "ballast").unlink()
        sick.until("up")


def test_a_daemon_starts_beside_a_frozen_shepherd_and_catches_up_with_it(tmp_path):
    with closing(Daemon(tmp_path, REHEARSE).start()) as daemon:
        script = f"echo $$; {waiting_for(tmp_path / 'go')}"
        kept, canceled = (daemon.submit(shell(script)) for _ in range(2))
        eventually(lambda: daemon.stdout(kept) and daemon.stdout(canceled))
        os.kill(shepherd := daemon.shepherd(), signal.SIGSTOP)
        try:
            daemon.restart()
            assert f"its shepherd, process {shepherd}, does not answer" in why_down(daemon)
            late = daemon.submit(shell("true"))
            daemon.cancel(canceled)
            assert daemon.job(late)["state"] == "SCHED"
        finally:
            os.kill(shepherd, signal.SIGCONT)
        assert [daemon.wait(job)["result"] for job in (canceled, late)] == ["CANCELED", "COMPLETED"]
        (tmp_path / "go").touch()
        assert (daemon.wait(kept)["result"], len(daemon.stdout(kept).split())) == ("COMPLETED", 1)


def test_a_frozen_shepherd_shows_and_what_it_has_not_begun_goes_back_to_the_queue(tmp_path):
    with closing(Daemon(tmp_path, REHEARSE).start()) as daemon:
        running = daemon.submit(shell(f"echo $$; {waiting_for(tmp_path / 'go')}"))
        task, shepherd = int(eventually(lambda: daemon.stdout(running))), daemon.shepherd()
        os.kill(shepherd, signal.SIGSTOP)
        try:
            late = daemon.submit(shell(f"echo $SKERRY_JOB_ATTEMPT >> {tmp_path}/ran"))
            assert f"its shepherd, process {shepherd}, does not answer" in why_down(daemon)
            eventually(lambda: daemon.job(late)["state"] == "SCHED")
            assert "does not answer" in daemon.job(running)["warnings"][0] and is_alive(task)
        finally:
            os.kill(shepherd, signal.SIGCONT)
        (tmp_path / "go").touch()
        assert [daemon.wait(job)["result"] for job in (running, late)] == ["COMPLETED"] * 2
        assert (tmp_path / "ran").read_text() == "2\n"
