"""Reaching into jobs on an agent's node, which has a network of its own, as two Unix users."""

import hashlib
import os
import random
import signal
import subprocess

import pytest

from skerry.api import Client
from tests.callers import ADA, BOB, bearer
from tests.daemon import SKERRY, eventually
from tests.netns import Network
from tests.scheduler.fleet.rig import REHEARSE, SECRET, Fleet
from tests.terminals import BASH, DETACH, Session

DATA = random.Random(3).randbytes(6 << 20)
THERE = "--requires=host:worker", "--cwd=/"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Network() as network:
        head, worker = network.host("head"), network.host("worker")
        options = *REHEARSE, "--agents", f"{head.address}:8751"
        directory = tmp_path_factory.mktemp("daemon")
        fleet = Fleet(head.serve(directory, *options, env={"SKERRY_JOIN_TOKEN": SECRET}))
        try:
            [agent] = fleet.join(["worker"], *REHEARSE, prefix=worker.prefix)
            yield fleet.daemon, agent, worker
        finally:
            fleet.daemon.cancel_all()
            fleet.agents[0].close()


def as_user(daemon, user):
    return {"SKERRY_TOKEN": bearer(daemon, user)["Authorization"].split()[1]}


def test_a_terminal_outlives_the_agent_the_daemon_and_the_network_and_is_its_owners_alone(site):
    daemon, agent, worker = site
    ada, bob = as_user(daemon, ADA), as_user(daemon, BOB)
    with Session(daemon, "run", "--pty", *THERE, *BASH, env=ada) as session:
        session.expect("ready> ")
        session.ask("n=1; echo $(id -un) $(hostname) $(stat -c %U $(tty))", f"{ADA} worker {ADA}")
        agent.stop(signal.SIGKILL)
        session.type("echo n=$((n += 1))\r")
        agent.start()
        session.expect("n=2")
        daemon.restart(kill=True)
        session.ask("echo n=$((n += 1))", "n=3")
        worker.cut()
        session.type("echo n=$((n += 1))\r")
        worker.mend()
        session.expect("n=4")
        session.type(DETACH)
        job = session.expect(r"skerry attach (\w+)")[1]

    for words in ["attach", job], ["exec", job, "true"]:
        refused = daemon.cli(*words, env=daemon.env | bob)
        assert (refused.returncode, f"belongs to {ADA}" in refused.stderr) == (1, True)
    assert daemon.cli("exec", job, "sh", "-c", "id -un > /dev/stdout").stdout == f"{ADA}\n"
    with Session(daemon, "attach", job, env=ada) as session:
        session.expect("n=4")
        session.ask("echo n=$((n += 1)); exit", "n=5")
        assert session.wait() == 0


def test_stdin_reaches_both_nodes_whole_though_the_agent_is_killed(site):
    daemon, agent, _ = site
    agent.until("up")
    command = [*SKERRY, "run", "-N2", "-n2", "--cwd=/", "sha256sum", "/dev/stdin"]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, env=daemon.env | as_user(daemon, BOB), **pipes) as run:
        run.stdin.write(DATA)
        agent.stop(signal.SIGKILL)
        agent.start()
        said = run.communicate(DATA)[0].decode()
    assert said == f"{hashlib.sha256(2 * DATA).hexdigest()}  /dev/stdin\n" * 2


def test_a_port_on_the_agents_loopback_is_reached_through_the_daemon_alone(site, tmp_path):
    daemon, agent, _ = site
    agent.until("up")
    (tmp_path / "file").write_bytes(DATA)
    server = f"exec {SKERRY[0]} -m http.server -b 127.0.0.1 -d {tmp_path} $SKERRY_PORT_WEB"
    job = daemon.cli("submit", *THERE, "--port=web", "sh", "-c", server).stdout.strip()
    eventually(lambda: "Serving" in daemon.stdout(job))
    with Client(f"unix:{daemon.socket}").forward(job) as port:
        curl = ["curl", "-qs", "--noproxy", "*", f"http://127.0.0.1:{port}/file"]
        assert subprocess.check_output(curl) == DATA


def test_a_terminal_whose_shepherd_is_killed_says_that_its_job_is_lost(site):
    daemon, agent, _ = site
    agent.until("up")
    with Session(daemon, "run", "--pty", *THERE, *BASH) as session:
        session.expect("ready> ")
        os.kill(
            int(session.ask('echo parent $(cut -d" " -f4 /proc/$$/stat)', r"parent (\d+)")[1]),
            signal.SIGKILL,
        )
        assert (session.wait() != 0, session.modes) == (True, session.modes_at_first)
    assert daemon.jobs()[0]["reason"]["code"] == "lost"
