import pytest

from tests.daemon import GPU_NODE, Daemon


@pytest.fixture(scope="package")
def package_daemon(tmp_path_factory):
    options = ["--topology", GPU_NODE, "--nodes", 3]
    with Daemon(tmp_path_factory.mktemp("daemon"), options) as daemon:
        yield daemon


@pytest.fixture
def daemon(package_daemon):
    """An idle rehearsal of three nodes, each with 40 cores and 4 GPUs."""
    daemon = package_daemon
    yield daemon
    daemon.cancel_all()
    assert daemon.jobs(state="active", tree=True) == []
    totals = daemon.resources()["totals"]
    assert (totals["cores"]["free"], totals["gpus"]["free"]) == (120, 12)
