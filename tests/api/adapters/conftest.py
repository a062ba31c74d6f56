import os

import pytest

from tests.api.adapters.user import User
from tests.daemon import GPU_NODE, Daemon
from tests.installs import Installs


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(600))  # whichever test comes first installs the tools


@pytest.fixture(scope="session")
def installs(tmp_path_factory):
    return Installs(tmp_path_factory)


@pytest.fixture(scope="session")
def daemon(installs, tmp_path_factory):
    """Two nodes, each with 40 cores and 4 GPUs, served from the wheel."""
    directory = tmp_path_factory.mktemp("daemon")
    (directory / "queues.toml").write_text("[queues.usual]\ndefault = true\n[queues.special]\n")
    daemon = Daemon(
        directory,
        ["--topology", GPU_NODE, "--nodes", 2, "--config", "queues.toml"],
        command=[str(installs.alone() / "bin/skerry")],
        env={"PYTHONPATH": "", "PATH": os.defpath},
    )
    try:
        yield daemon.start()
    finally:
        daemon.close()


@pytest.fixture
def user(installs, daemon, tmp_path):
    user = User(installs.with_tools(), daemon, tmp_path)
    yield user
    user.leave()
