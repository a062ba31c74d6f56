"""`--port`, through real daemons and agents."""

import errno
import signal
import socket
from contextlib import ExitStack, closing

import pytest

from skerry.scheduler.node.shepherd import ports
from skerry.scheduler.node.shepherd.failure import LaunchError
from tests.callers import BOB, bearer
from tests.daemon import GPU_NODE, SKERRY, Daemon, eventually
from tests.scheduler.fleet.rig import REHEARSE, fleet_in, free_port, script, waiting_for

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("daemon"), ["--topology", GPU_NODE, "--nodes", 2])
    with closing(daemon.start()):
        yield daemon


def picked(*names):
    one = ports.Ports({"names": list(names), "picks": True, "parties": 1})
    one.pick()
    return one


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_a_port_is_given_once_and_never_if_it_is_bound(address, monkeypatch):
    monkeypatch.setattr(ports, "_PORTS", range(port := free_port(), port + 1))
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        server = socket.create_server((address, port), family=family)
    except OSError as error:
        assert error.errno in (errno.EAFNOSUPPORT, errno.EADDRNOTAVAIL)
        server = socket.create_server(("0.0.0.0", port))
    with server, pytest.raises(LaunchError, match="too few TCP ports"):
        picked("web")

    with closing(picked("web")) as first, pytest.raises(LaunchError):
        picked("other")

    with closing(picked("web")) as second:
        assert first.picked == second.picked == {"web": port}


def test_ports_of_outgoing_connections_come_last(monkeypatch, tmp_path):
    (tmp_path / "range").write_text("10250\t65535\n")
    monkeypatch.setattr(ports, "_EPHEMERAL", tmp_path / "range")

    candidates = list(ports._candidates())

    assert sorted(candidates[:10]) == list(range(10240, 10250))
    assert sorted(candidates) == list(ports._PORTS)


@slow
def test_a_job_has_its_ports_while_it_runs_and_across_a_restart(daemon):
    text = "echo $SKERRY_PORT_WEB $SKERRY_PORT_TENSOR_BOARD; exec sleep 600"
    options = "--port", "web", "--port", "tensor-board", "--env", "SKERRY_PORT_WEB=1"
    job = daemon.cli("submit", *options, "sh", "-c", text).stdout.strip()
    web, board = map(int, eventually(lambda: daemon.stdout(job).split()))
    where = eventually(lambda: daemon.job(job)["ports"])
    node = daemon.job(job)["placement"][0]["node"]

    daemon.restart(kill=True)

    assert web != board
    assert where == {
        "web": {"node": node, "port": web},
        "tensor-board": {"node": node, "port": board},
    }
    assert daemon.job(job)["ports"] == daemon.jobs(id=job)[0]["ports"] == where
    assert daemon.http.get(f"/v1/jobs/{job}", headers=bearer(daemon, BOB)).json()["ports"] == {}
    assert daemon.cli("exec", job, "--", "printenv", "SKERRY_PORT_WEB").stdout == f"{web}\n"
    assert f"web at {node}:{web}" in daemon.cli("show", job).stdout
    with socket.socket(socket.AF_UNIX) as claim:
        with pytest.raises(OSError, match="in use"):
            claim.bind(f"\0skerry-port-{web}")
        daemon.cancel(job)
        assert daemon.wait(job)["ports"] == {}
        claim.bind(f"\0skerry-port-{web}")


@slow
def test_a_job_that_waits_for_its_retry_has_no_port(daemon):
    job = daemon.submit({"command": ["false"], "ports": ["web"], "retries": 1, "retry_delay": 600})

    waiting = eventually(lambda: (now := daemon.job(job))["attempt"] and not now["t_run"] and now)

    assert waiting["ports"] == {}
    daemon.cancel(job)


@slow
def test_jobs_that_a_job_submits_do_not_inherit_its_port(daemon):
    inner = f"{' '.join(SKERRY)} run sh -c 'echo ${{SKERRY_PORT_WEB-none}}'"
    done = daemon.cli("run", "--port", "web", "sh", "-c", f"echo $SKERRY_PORT_WEB; {inner}")

    own, inherited = done.stdout.split()

    assert (int(own) in ports._PORTS, inherited) == (True, "none")


@slow
@pytest.mark.parametrize("names", [["8888"], ["a b"], ["web", "WEB"], [1], "web", ["a"] * 17])
def test_what_is_no_list_of_names_is_refused(daemon, names):
    reply = daemon.http.post("/v1/jobs", json={"command": ["true"], "ports": names})

    assert reply.status_code == 422
    assert "/ports" in reply.json()["errors"][0]["pointer"]


@slow
def test_every_node_of_a_job_knows_its_port_although_the_daemon_dies_meanwhile(tmp_path):
    with fleet_in(tmp_path, *REHEARSE) as fleet, ExitStack() as later:
        daemon, (_, second) = fleet.daemon, fleet.join(["a", "b"], *REHEARSE)
        text = f"echo $SKERRY_PORT_HEAD; {waiting_for(tmp_path / 'go')}"
        second.process.send_signal(signal.SIGSTOP)
        later.callback(second.process.send_signal, signal.SIGCONT)
        job = daemon.submit(script(["a", "b"], text, tasks=2, ports=["head"]))
        eventually(lambda: daemon.job(job)["state"] == "RUN")

        daemon.restart(kill=True)
        second.process.send_signal(signal.SIGCONT)

        head = eventually(lambda: daemon.job(job)["ports"])["head"]
        (tmp_path / "go").touch()
        assert daemon.wait(job)["result"] == "COMPLETED"
        assert head["node"] == daemon.job(job)["placement"][0]["node"]
        assert daemon.stdout(job) == f"{head['port']}\n" * 4


@slow
def test_a_job_is_canceled_while_its_nodes_wait_for_each_other(tmp_path):
    with fleet_in(tmp_path, *REHEARSE) as fleet:
        daemon, (_, second) = fleet.daemon, fleet.join(["a", "b"], *REHEARSE)
        second.process.send_signal(signal.SIGSTOP)
        job = daemon.submit(script(["a", "b"], "echo ran", ports=["head"]))
        eventually(lambda: daemon.job(job)["state"] == "RUN")

        daemon.cancel(job)
        second.process.send_signal(signal.SIGCONT)

        assert (daemon.wait(job)["reason"]["code"], daemon.stdout(job)) == ("cancel", "")
