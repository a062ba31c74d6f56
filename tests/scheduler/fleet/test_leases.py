"""A job that the daemon may run again never runs on a node that is out of touch."""

import os
import signal
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from skerry.scheduler.fleet import protocol
from tests import needs
from tests.daemon import eventually
from tests.netns import Network
from tests.scheduler.fleet.impostor import impostor
from tests.scheduler.fleet.rig import (
    REHEARSE,
    SECRET,
    Fleet,
    fleet_in,
    is_alive,
    is_frozen,
    waiting_for,
)
from tests.shapes import shell

pytestmark = pytest.mark.slow

IMPATIENT = "--head", "--node-timeout", "2s", "--node-grace", "1s"
AT_ONCE = {"retries": 1, "retry_delay": 0}


def start(daemon, script, **fields):
    job = daemon.submit(shell(f"echo $$; {script}", **fields))
    return job, int(eventually(lambda: daemon.stdout(job)))


def beating(file):
    """From a process that has left its task's session, and that no SIGTERM ends."""
    beat = f"while :; do echo $SKERRY_JOB_ATTEMPT >> {file}; sleep 0.02; done"
    return f"trap '' TERM; setsid sh -c '{beat}' & wait"


def name_of(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/comm").read_text().strip()


@contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def assert_one_after_the_other(beats):
    eventually(lambda: beats.read_text().count("2") > 10)
    assert beats.read_text().split() == sorted(beats.read_text().split())


def test_a_stalled_daemon_costs_no_job_and_none_of_its_time_limit(tmp_path):
    with fleet_in(tmp_path, *IMPATIENT) as fleet:
        daemon, _ = fleet.daemon, fleet.join(["n1"], *REHEARSE)
        plain, runs_on = start(daemon, waiting_for(tmp_path / "go"))
        leased, frozen = start(daemon, waiting_for(tmp_path / "go"), retries=1, duration=7)
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            eventually(lambda: is_frozen(frozen))
            time.sleep(6)  # past its time limit
            assert not is_frozen(runs_on)
            (tmp_path / "go").touch()
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        ended = [daemon.wait(job) for job in (plain, leased)]
        assert [(job["result"], job["attempt"]) for job in ended] == [("COMPLETED", 1)] * 2
        assert ended[1]["warnings"] == [
            "it was frozen while its node was out of touch with the daemon"
        ]


def test_a_job_that_its_owner_has_stopped_stays_so_through_a_lapse_of_its_lease(tmp_path):
    with fleet_in(tmp_path, *IMPATIENT) as fleet:
        daemon, _ = fleet.daemon, fleet.join(["n1"], *REHEARSE)
        (job, pid), (_, other) = (start(daemon, "exec sleep 600", retries=1) for _ in range(2))
        assert daemon.cli("kill", "-s", "STOP", job["id"]).returncode == 0
        with stopped(daemon.process.pid):
            eventually(lambda: is_frozen(other))
        eventually(lambda: not is_frozen(other))

        assert is_frozen(pid)
        eventually(lambda: daemon.cli("kill", "-s", "CONT", job["id"]).returncode == 0)
        assert not is_frozen(pid)


def test_a_retry_never_overlaps_a_job_behind_a_firewall_that_refuses(tmp_path):
    needs.root()
    nft, beats = needs.program("nft"), tmp_path / "beats"
    with Network() as network:
        head, near, far = map(network.host, ("head", "near", "far"))
        where, env = f"{head.address}:8751", {"SKERRY_JOIN_TOKEN": SECRET}
        fleet = Fleet(head.serve(tmp_path, "--agents", where, *IMPATIENT, env=env))
        try:
            (behind,) = fleet.join(["far"], *REHEARSE, prefix=far.prefix)
            _, pid = start(fleet.daemon, beating(beats), **AT_ONCE)
            fleet.join(["near"], *REHEARSE, prefix=near.prefix)
            chain = "chain c { type filter hook input priority 0; %s; }"
            rule = f"ip saddr {far.address} meta l4proto tcp reject with tcp reset"
            head.run(nft, "-f", "-", input=f"table ip wall {{ {chain % rule}; }}")
            assert_one_after_the_other(beats)

            head.run(nft, "delete", "table", "ip", "wall")
            behind.until("up")
            assert not is_alive(pid)
            assert_one_after_the_other(beats)
        finally:
            fleet.close()


@pytest.mark.parametrize("haste", ["a shorter grace", "removal"])
def test_nothing_cuts_a_lease_short(tmp_path, haste):
    beats = tmp_path / "beats"
    with fleet_in(tmp_path, "--head", "--node-timeout", "2s", "--node-grace", "4s") as fleet:
        daemon, (away,) = fleet.daemon, fleet.join(["away"], *REHEARSE)
        _, pid = start(daemon, beating(beats), **AT_ONCE)
        fleet.join(["other"], *REHEARSE)
        away.stop(signal.SIGKILL)
        away.until("down")
        if haste == "removal":
            assert daemon.cli("remove", "away").returncode == 0
        else:
            daemon.restart(*daemon.options[:3], "--node-timeout", "1s", "--node-grace", "1s")
        assert_one_after_the_other(beats)
        away.start().until("up")
        assert not is_alive(pid)


def test_all_of_a_leased_job_dies_with_its_shepherd_although_no_agent_is_left(tmp_path):
    pids = tmp_path / "pids"
    stay = f"echo $$ >> {pids}; exec sleep 600"
    untagged = 'prlimit --locks=7: sh -c "$0" & wait'
    script = f"(setsid sh -c '{stay}' &); setsid sh -c '{untagged}' '{stay}' & {stay}"
    with fleet_in(tmp_path, "--head") as fleet:
        daemon, (agent,) = fleet.daemon, fleet.join(["n1"], *REHEARSE)
        _, plain = start(daemon, "exec sleep 600")
        start(daemon, script, retries=1)
        eventually(lambda: pids.exists() and len(pids.read_text().split()) == 3)
        shepherd = daemon.shepherd(f"../{agent.state.name}/shepherd")

        def wardens():
            children = Path(f"/proc/{shepherd}/task/{shepherd}/children").read_text().split()
            return [int(pid) for pid in children if name_of(pid) == "skerry-helper"]

        (first,) = wardens()
        os.kill(first, signal.SIGKILL)
        eventually(lambda: set(wardens()) - {first})
        agent.stop(signal.SIGKILL)
        os.kill(shepherd, signal.SIGKILL)

        eventually(lambda: not any(map(is_alive, pids.read_text().split())))
        assert is_alive(plain)
        agent.start().until("up")


def test_a_shepherd_that_hangs_lets_no_leased_job_run_on(tmp_path):
    beats = tmp_path / "beats"
    with fleet_in(tmp_path, *IMPATIENT) as fleet:
        daemon, (away,) = fleet.daemon, fleet.join(["away"], *REHEARSE)
        kept, waits = start(daemon, waiting_for(tmp_path / "go"), retries=1)
        _, plain = start(daemon, "exec sleep 600")
        shepherd = daemon.shepherd(f"../{away.state.name}/shepherd")
        with stopped(shepherd):
            eventually(lambda: is_frozen(waits))
            assert not is_frozen(plain)
        (tmp_path / "go").touch()
        assert [daemon.wait(kept)[key] for key in ("result", "attempt")] == ["COMPLETED", 1]

        _, pid = start(daemon, beating(beats), **AT_ONCE)
        fleet.join(["other"], *REHEARSE)
        with stopped(shepherd), stopped(away.process.pid):
            assert_one_after_the_other(beats)
        eventually(lambda: not is_alive(pid))
        assert_one_after_the_other(beats)


def test_another_machine_gets_a_nodes_name_only_once_its_lease_has_lapsed(tmp_path):
    with fleet_in(tmp_path, *IMPATIENT) as fleet:
        daemon = fleet.daemon
        with impostor(daemon) as first:
            first.join("n1")
            eventually(lambda: len(daemon.resources()["nodes"]) == 2)
            job = daemon.submit(shell("true", **AT_ONCE))
            first.next(protocol.Start)
        fleet.join(["n1"], *REHEARSE)
        assert daemon.wait(job)["result"] == "COMPLETED"
        attempt, _ = daemon.get(f"/v1/jobs/{job['id']}/attempts").json()["attempts"]
        assert attempt["reason"]["message"] == "lost its node n1, silent for 3s"
