import pytest

from tests.api.cli.conftest import no_outside_daemon, skerry  # noqa: F401
from tests.daemon import EXAMPLES, Daemon

CONFIG = f"""
topology = "{EXAMPLES / "topologies" / "mig-node.json"}"
nodes = 2
exec = "none"
log-format = "json"
log-level = "debug"

[queues.batch]
default = true
limits = {{ gpus = 2 }}

[queues.debug]
caps = {{ jobs = 1 }}

[caps.ada]
gpus = 1
"""


@pytest.fixture(scope="package")
def shared_daemon(tmp_path_factory):
    """Two nodes, each with 16 cores, a whole GPU and four MIG slices."""
    directory = tmp_path_factory.mktemp("daemon")
    (directory / "skerry.toml").write_text(CONFIG)
    with Daemon(directory, ["--config", "skerry.toml"]) as daemon:
        yield daemon


@pytest.fixture
def daemon(shared_daemon, monkeypatch, no_outside_daemon):  # noqa: F811
    """Idle, though earlier tests' jobs are in its history."""
    daemon = shared_daemon
    monkeypatch.setenv("XDG_RUNTIME_DIR", daemon.env["XDG_RUNTIME_DIR"])
    yield daemon
    daemon.cancel_all()
    for node in "node0", "node1":
        daemon.http.post(f"/v1/nodes/{node}/undrain")
