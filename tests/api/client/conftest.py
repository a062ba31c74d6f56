import pytest

from skerry.api import Client
from tests.daemon import GPU_NODE, Daemon


@pytest.fixture(scope="package")
def shared_daemon(tmp_path_factory):
    daemon = Daemon(tmp_path_factory.mktemp("daemon"), ["--topology", GPU_NODE])
    try:
        yield daemon.start()
    finally:
        daemon.close()


@pytest.fixture
def daemon(shared_daemon):
    """A rehearsal on 40 cores and 4 GPUs. It is idle, with earlier tests' jobs in its history."""
    yield shared_daemon
    while active := [job["id"] for job in shared_daemon.jobs(state="active", limit=1000)]:
        for route in "cancel", "wait":
            shared_daemon.http.post(f"/v1/jobs/{route}", json={"ids": active}).raise_for_status()


@pytest.fixture
def client(daemon):
    return Client(daemon.url, daemon.token, patience=60)


@pytest.fixture
def tag(request):
    return request.node.name
