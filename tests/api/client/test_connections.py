"""TCP, TLS and broken connections, through a relay in front of a real daemon."""

import os
import select
import socket
import socketserver
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from skerry.api import Client, UnreachableError, build
from skerry.api.client import transport
from tests import needs

SERVE_OPTIONS = ["--exec", "none"]


def hang_up(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@pytest.fixture
def listen():
    """Serves each connection to a loopback port with the given function; returns the port."""
    with ExitStack() as stack:

        def listen(handle):
            def quietly(connection, *_):
                stack.callback(hang_up, connection)  # or a kept one would hold up the teardown
                with suppress(OSError):
                    handle(connection)

            server = stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), quietly))
            threading.Thread(target=server.serve_forever, args=(0.01,)).start()
            stack.callback(server.shutdown)
            return server.server_address[1]

        yield listen


@pytest.fixture
def daemon(module_daemon, monkeypatch, no_outside_daemon):
    monkeypatch.setenv("XDG_RUNTIME_DIR", module_daemon.env["XDG_RUNTIME_DIR"])
    monkeypatch.setenv("SKERRY_TOKEN", module_daemon.token)
    return module_daemon


def relay(client, daemon, drop_reply=False):
    with socket.create_connection(("127.0.0.1", daemon.port)) as server:
        while True:
            source = select.select([client, server], [], [])[0][0]
            data = source.recv(1 << 16)
            if not data or (drop_reply and source is server):
                return
            (server if source is client else client).sendall(data)


def test_tcp_needs_the_token_and_says_so(daemon, skerry, monkeypatch):
    assert skerry("jobs", "--url", daemon.url).returncode == 0
    monkeypatch.delenv("SKERRY_TOKEN")
    outcome = skerry("jobs", "--url", daemon.url)
    assert (outcome.returncode, "SKERRY_TOKEN" in outcome.stderr) == (1, True)


def test_tls_is_verified(daemon, skerry, listen, monkeypatch, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    options = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    command = [needs.program("openssl"), *options.split(), "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)

    def terminate_tls(connection):
        with context.wrap_socket(connection, server_side=True) as client:
            relay(client, daemon)

    url = f"https://127.0.0.1:{listen(terminate_tls)}"
    assert "cannot trust" in skerry("jobs", "--url", url).stderr
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    job = skerry("submit", "--url", url, "true").stdout.strip()
    assert daemon.job(job)["name"] == "true"


def test_a_submission_whose_reply_is_lost_makes_one_job(daemon, skerry, listen):
    drops = [False, True]
    port = listen(lambda client: relay(client, daemon, drop_reply=drops.pop()))
    outcome = skerry("submit", "--url", f"http://127.0.0.1:{port}", "--tag=once", "true")

    assert (outcome.returncode, drops) == (0, [])
    assert outcome.stdout.split() == [job["id"] for job in daemon.jobs(tag="once")]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        (b"SSH-2.0-x\r\n", "is not a Skerry daemon: its reply is not HTTP"),
        (b"HTTP/1.0 200 OK\r\n\r\n<html>", "is not a Skerry daemon: its reply is not JSON"),
        (b"HTTP/1.0 404 \x1b[2J\r\n\r\n", r"is not a Skerry daemon: it answered 404 \x1b[2J"),
        (b"HTTP/1.0 502 Bad Gateway\r\n\r\n", "is not serving: it answered 502 Bad Gateway"),
        (b"", "lost the daemon"),
    ],
)
def test_another_kind_of_server_is_reported_at_once(skerry, listen, reply, message):
    def answer(connection):
        connection.recv(1 << 16)
        connection.sendall(reply)

    outcome = skerry("wait", "f2", "--url", f"http://127.0.0.1:{listen(answer)}")
    assert outcome.returncode == 1
    assert message in outcome.stderr
    assert "trying again" not in outcome.stderr


@pytest.fixture
def relayed(daemon, listen, monkeypatch):
    """A client that reuses connections for as long as a test takes, and the relay's end of each."""
    monkeypatch.setattr(transport, "_REUSE_SECONDS", 1000)
    connections = []

    def handle(connection):
        connections.append(connection)
        relay(connection, daemon)

    yield Client(f"http://127.0.0.1:{listen(handle)}", patience=0), connections
    for connection in connections:
        with suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)


def test_calls_in_a_row_share_a_connection_unless_it_has_been_idle(relayed, monkeypatch):
    client, connections = relayed
    client.wait(client.submit(build(["true"])))
    assert len(connections) == 1

    monkeypatch.setattr(transport, "_REUSE_SECONDS", 0)
    client.resources()
    assert len(connections) == 2


def test_a_connection_that_the_server_has_closed_costs_no_patience(relayed):
    client, connections = relayed
    connections[0].shutdown(socket.SHUT_RDWR)

    assert client.submit(build(["true"])).name == "true"
    assert len(connections) == 2


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_a_fork_leaves_its_parents_connection_alone(relayed):
    client, connections = relayed
    if not (child := os.fork()):
        with suppress(BaseException):
            client.resources()
            os._exit(0)
        os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert len(connections) == 2

    client.resources()
    assert len(connections) == 2


def test_threads_each_get_their_own_reply(relayed):
    client, connections = relayed
    names = [f"job-{number}" for number in range(40)]
    with ThreadPoolExecutor(4) as pool:
        jobs = list(pool.map(lambda name: client.submit(build(["true"], name=name)), names))

    assert [job.name for job in jobs] == names
    assert len(connections) <= 4


def test_the_connections_of_a_past_burst_are_closed(relayed, monkeypatch):
    client, _ = relayed
    held = client.submit(build(["true"]), urgency=0)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: client._rest.job(held.id, wait=0.5), range(3)))
    idle = client._rest.transport._idle
    burst = [each.connection for each in idle]
    idle[:-1] = [each._replace(since=each.since - 2000) for each in idle[:-1]]

    client.resources()
    assert [each.sock for each in burst[:-1]] == [None, None]


def test_a_submission_that_is_never_answered_may_have_been_made(daemon, listen):
    def answer_only_whoami(connection):
        if b"whoami" in connection.recv(1 << 16):
            connection.sendall(b"HTTP/1.0 200 OK\r\n\r\n{}")

    client = Client(f"http://127.0.0.1:{listen(answer_only_whoami)}", patience=0.2)
    with pytest.raises(UnreachableError, match="the job may have been submitted"):
        client.submit(build(["true"]))
    with pytest.raises(UnreachableError) as caught:
        client.resources()
    assert "submitted" not in str(caught.value)
