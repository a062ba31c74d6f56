import socket
import subprocess
import threading
from pathlib import Path

import pytest

from skerry.api import Client
from skerry.api.server.http import acceptor
from skerry.api.server.http.listeners import bind_tcp, load_tls
from skerry.jobspec.errors import SkerryError
from skerry.scheduler.service import limits
from tests import needs
from tests.callers import connect, until_closed
from tests.daemon import GPU_NODE, eventually
from tests.overrides import override, skerry_with


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A private authority, a certificate that it signed for 127.0.0.1, and a locked key."""
    folder = tmp_path_factory.mktemp("pem")
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for arguments in (
        f"{new} -subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        f"{new} -subj /CN=head -keyout head.key -out head.pem -CA ca.pem -CAkey ca.key"
        " -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
        "pkey -in head.key -aes256 -passout pass:secret -out locked.key",
    ):
        command = [needs.program("openssl"), *arguments.split()]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return folder


def test_a_client_that_trusts_the_authority_runs_a_job_and_others_are_told_what_to_do(
    serve, pem, monkeypatch
):
    tls = "--tls-cert", pem / "head.pem", "--tls-key", pem / "head.key"
    daemon = serve("--exec", "none", "--topology", GPU_NODE, *tls)
    remote = daemon.env | {"SKERRY_URL": daemon.url, "SKERRY_TOKEN": daemon.token}
    plain = daemon.url.replace("https:", "http:")

    with socket.create_connection(("127.0.0.1", daemon.port)):  # a handshake that never comes
        trusting = remote | {"SKERRY_CA_FILE": str(pem / "ca.pem")}
        ran = daemon.cli("run", "true", env=trusting, input="which no task reads")

    assert ran.returncode == 0, ran.stderr
    assert "set SKERRY_CA_FILE" in daemon.cli("jobs", env=remote).stderr
    assert "https://?" in daemon.cli("jobs", "--url", plain, env=remote).stderr
    assert "COMPLETED" in daemon.cli("jobs").stdout, "the Unix socket needs no TLS"

    monkeypatch.setenv("SKERRY_CA_FILE", str(pem / "ca.pem"))
    events = Client(daemon.url, daemon.token).events(since="start", names="clean")
    assert next(events).result == "COMPLETED"
    threading.Timer(0.02, events.close).start()
    assert list(events) == [], "another thread can close a stream that is being read"


def test_a_channel_goes_through_tls(serve, pem):
    tls = "--tls-cert", pem / "head.pem", "--tls-key", pem / "head.key"
    daemon, data = serve("--topology", GPU_NODE, *tls), bytes(range(256)) * 20_000
    remote = {"SKERRY_URL": daemon.url, "SKERRY_TOKEN": daemon.token}
    how = {"env": daemon.env | remote | {"SKERRY_CA_FILE": str(pem / "ca.pem")}, "text": False}
    job = daemon.cli("submit", "sleep", "100", **how).stdout.decode().strip()
    assert daemon.cli("exec", job, "cat", input=data, **how).stdout == data
    daemon.restart("--topology", GPU_NODE)  # to be closed without TLS


def test_handshakes_that_fail_or_never_end_leave_nothing_open(serve, pem):
    tls = "--tls-cert", pem / "head.pem", "--tls-key", pem / "head.key"
    command = skerry_with(override(limits, CONNECTIONS=10), override(acceptor, TICK_SECONDS=0.05))
    daemon = serve("--exec", "none", "--topology", GPU_NODE, *tls, command=command)
    files = Path(f"/proc/{daemon.process.pid}/fd")
    assert daemon.cli("jobs").returncode == 0
    before = len(list(files.iterdir()))

    for peer in [connect(daemon, sent) for sent in (b"", b"\x16\x03", b"GET / HTTP/1.1\r\n") * 30]:
        assert b"HTTP" not in until_closed(peer)

    eventually(lambda: len(list(files.iterdir())) <= before)


@pytest.mark.parametrize(
    ("certificate", "key", "words"),
    [
        ("head.pem", "ca.key", "is not the key of"),
        ("head.pem", "locked.key", "passphrase"),
        ("head.pem", None, "--tls-key"),
        ("head.key", "head.pem", "expected a PEM certificate"),
        (None, "head.key", "needs --tls-cert"),
    ],
)
def test_unusable_files_are_refused_with_the_cause(pem, certificate, key, words):
    with pytest.raises(SkerryError, match=words):
        load_tls(certificate and pem / certificate, key and pem / key)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_no_spelling_of_every_address_is_taken_for_loopback(host):
    with pytest.raises(SkerryError, match=r"--tls-cert.*--allow-plain-http"):
        bind_tcp(host, 0, beyond_loopback=False)
