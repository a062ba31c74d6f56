"""`exec` and `forward`, and the same through `Client`."""

import http.client
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from skerry.api import Client, SkerryError, build
from skerry.scheduler.node.shepherd import linux
from tests import needs
from tests.daemon import GPU_NODE, SKERRY, eventually
from tests.terminals import BASH, DETACH, Session

SERVE_OPTIONS = ["--topology", GPU_NODE, "--nodes", 2]
DATA = random.Random(2).randbytes(9 << 20)  # several windows
ECHO_SERVER = """
import os, socketserver
class Echo(socketserver.BaseRequestHandler):
    def handle(self):
        while data := self.request.recv(1 << 16):
            self.request.sendall(data)
        self.request.sendall(b"bye")
server = socketserver.ThreadingTCPServer(("127.0.0.1", int(os.environ["SKERRY_PORT_ECHO"])), Echo)
print("up", flush=True)
server.serve_forever()
"""

pytestmark = pytest.mark.slow


@pytest.fixture
def client(daemon):
    return Client(daemon.url, daemon.token)


@pytest.fixture
def job(client):
    return client.submit(build(["sleep", "100"])).id


def pids_in(daemon, job):
    listed = daemon.get(f"/v1/jobs/{job}/processes").json()["processes"]
    return {each["pid"] for each in listed}


def test_a_command_has_the_jobs_surroundings_and_all_of_its_gpus_on_any_node(daemon):
    options = "-N2", "-n4", "-g1", "-o", "gpu-affinity=per-task", "-o", "umask=027"
    options += "--env=MARK=x", "--rlimit=nofile=99", "--cwd=/usr"
    job = daemon.cli("submit", *options, "sleep", "100").stdout.strip()
    script = "echo $SKERRY_NODE $CUDA_VISIBLE_DEVICES $MARK $PWD $(umask) $(ulimit -n) ${PMI_FD-no}"

    first = daemon.cli("exec", job, "--", "sh", "-c", f"{script}; echo err >&2; exit 3")
    second = daemon.cli("exec", "--node", "node1", job, "sh", "-c", script)
    assert (first.returncode, first.stderr) == (3, "err\n")
    assert first.stdout == "node0 0,1 x /usr 0027 99 no\n"
    assert second.stdout == "node1 0,1 x /usr 0027 99 no\n"


def test_a_command_is_in_the_jobs_cgroups_and_on_its_cpus(serve):
    needs.root()
    daemon, script = serve(), "cat /proc/self/cgroup; grep Cpus_allowed_list /proc/self/status"
    job = daemon.submit({"command": ["sh", "-c", f"{script}; exec sleep 100"], "memory": "200MB"})
    own = eventually(lambda: "Cpus" in daemon.stdout(job) and daemon.stdout(job))
    assert daemon.cli("exec", job["id"], "sh", "-c", script).stdout == own
    assert own != subprocess.check_output(["sh", "-c", script], text=True)


def test_bytes_pass_both_ways_and_a_command_counts_in_the_jobs_usage(daemon, client, job):
    done = client.exec(job, ["sh", "-c", "tee /dev/stderr"], input=DATA)
    assert (done.returncode, done.stdout == DATA, done.stderr == DATA) == (0, True, True)

    client.exec(job, [sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"])
    client.cancel(job)
    assert daemon.wait(job)["usage"]["cpu_seconds"] >= 0.45


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["JOB", "no-such-program"], 127, "was not found"),
        (["JOB", "sh", "-c", "kill -9 $$"], 137, ""),
        (["--node", "node1", "JOB", "true"], 1, "has no task on 'node1'"),
        (["JOB", "--pty", "true"], 2, "give the options, the job's id"),
        (["JOB", "echo", "x" * 70_000], 1, "64 KiB"),
        (["JOB", "echo", "\udcff"], 1, "must be UTF-8"),
    ],
)
def test_what_cannot_run_says_why(daemon, job, words, code, said):
    done = daemon.cli("exec", *(job if word == "JOB" else word for word in words))
    assert (done.returncode, said in done.stderr) == (code, True), done.stderr


def test_a_job_that_does_not_run_is_refused_with_its_reason(client):
    held = client.submit(build(["true"]), urgency=0)
    with pytest.raises(SkerryError, match=r"not running.*held"):
        client.exec(held, ["true"])


def test_a_command_runs_once_and_loses_nothing_when_the_daemon_is_killed(daemon, job, start):
    script = "echo up; cd $0; until [ -e go ]; do sleep 0.02; done; seq 9; touch done; exit 4"
    command = start(daemon, "exec", job, "sh", "-c", script, str(daemon.directory))
    assert command.stdout.readline() == b"up\n"
    daemon.stop(kill=True)
    (daemon.directory / "go").touch()
    eventually((daemon.directory / "done").exists)
    daemon.start()
    assert (command.stdout.read().split(), command.wait()) == ([b"%d" % n for n in range(1, 10)], 4)


def test_a_command_gets_signals_and_ends_with_its_job(daemon, start):
    script = f"until [ -e {daemon.directory}/go ]; do sleep 0.02; done"
    job = daemon.submit({"command": ["sh", "-c", script]})["id"]
    trapping = "trap 'echo caught' INT; echo $$; while :; do sleep 0.05; done"
    command = start(daemon, "exec", job, "sh", "-c", trapping)
    pid = int(command.stdout.readline())
    assert pid in pids_in(daemon, job)
    command.send_signal(signal.SIGINT)
    assert command.stdout.readline() == b"caught\n"

    (daemon.directory / "go").touch()
    ended = daemon.wait(job)
    assert (ended["result"], ended["warnings"], Path(f"/proc/{pid}").exists()) == (
        "COMPLETED",
        [],
        False,
    )
    assert command.wait() == 128 + signal.SIGHUP


def test_a_command_that_nobody_reads_any_more_is_ended(daemon, job, start):
    before = eventually(lambda: pids_in(daemon, job))
    command = start(daemon, "exec", job, "sh", "-c", "trap '' PIPE; while :; do yes; done")
    command.stdout.readline()
    command.stdout.close()
    assert command.wait() == 128 + signal.SIGPIPE
    eventually(lambda: pids_in(daemon, job) == before)


def test_start_leaves_no_shepherd_to_wait_for_a_client_that_was_killed(daemon):
    script = """job=$("$@" submit sleep 100)
        "$@" exec $job sh -c 'echo $PPID; exec sleep 100' > shepherd &
        until [ -s shepherd ]; do sleep 0.02; done; kill -9 $!"""
    assert daemon.cli("start", "--no-wait", "--", "sh", "-c", script, "sh", *SKERRY).returncode == 0
    shepherd = int((daemon.directory / "shepherd").read_text())
    eventually(lambda: not (found := linux.look_up(shepherd)) or found.dead)


def test_a_command_may_have_a_terminal_and_ends_when_that_is_left(daemon, job):
    before = eventually(lambda: pids_in(daemon, job))
    with Session(daemon, "exec", "--pty", job, *BASH, env={"TERM": "vt100"}) as session:
        session.expect("ready> ")
        session.ask("echo $TERM $(stty size) > /dev/tty; sleep 100", "vt100 30 100")
        session.type(DETACH)
        assert (session.wait(), session.modes) == (129, session.modes_at_first)
    eventually(lambda: pids_in(daemon, job) == before)


def test_a_forwarded_connection_carries_its_ends_and_outlives_the_daemon(daemon, client):
    job = client.submit(build([sys.executable, "-c", ECHO_SERVER], ports=["echo"])).id
    eventually(lambda: daemon.stdout(job))
    with client.forward(job) as port, socket.create_connection(("127.0.0.1", port), 30) as peer:
        reader = peer.makefile("rb")
        for start in range(0, 3 << 20, size := 1 << 16):
            if start == 1 << 20:
                daemon.restart(kill=True)
            peer.sendall(piece := DATA[start : start + size])
            assert reader.read(size) == piece
        peer.shutdown(socket.SHUT_WR)
        assert reader.read() == b"bye"
        reader.close()


def test_forward_prints_an_address_serves_only_its_user_and_ends_with_the_job(daemon, start):
    server = f"until [ -e go ]; do sleep 0.02; done; {sys.executable} -m http.server -b localhost"
    job = daemon.cli(
        "submit", "--port=web", "sh", "-c", f"{server} $SKERRY_PORT_WEB"
    ).stdout.strip()
    forward = start(daemon, "forward", job)
    port = int(forward.stdout.readline().rpartition(b":")[2])
    assert b"leads to the port web" in forward.stderr.readline()

    def status():
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
        try:
            connection.request("HEAD", "/")
            return connection.getresponse().status
        except ConnectionError:
            return None
        finally:
            connection.close()

    assert (status(), b"nothing listens" in forward.stderr.readline()) == (None, True)
    (daemon.directory / "go").touch()
    assert eventually(status) == 200
    if not os.geteuid():
        curl = [needs.program("curl"), "-qsI", "--noproxy", "*", f"http://127.0.0.1:{port}"]
        assert subprocess.run(curl, user="nobody", capture_output=True, check=False).stdout == b""
    daemon.cancel(job)
    assert forward.wait() == 0


def test_a_connection_that_cannot_go_on_is_reset_and_not_ended(client):
    job = client.submit(build(["sleep", "100"], ports=["silent"])).id
    with client.forward(job) as port, pytest.raises(ConnectionResetError):  # noqa: SIM117
        with socket.create_connection(("127.0.0.1", port), 30) as peer:
            peer.recv(1)


def test_forward_names_the_ports_that_there_are(daemon, job):
    two = daemon.cli("submit", "--port=a", "--port=b", "sleep", "100").stdout.strip()
    assert "--port NAME" in daemon.cli("forward", job).stderr
    assert "name a port" in daemon.cli("forward", two).stderr
    assert "no port 'c'" in daemon.cli("forward", two, "c").stderr
