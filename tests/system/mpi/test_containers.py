import os
import shutil
import tempfile
from pathlib import Path

import pytest
from msgspec.structs import replace

from skerry.jobspec.model import Container
from skerry.scheduler.node.launch.hooks.containers import Containers
from tests.scheduler.node import runtimes
from tests.scheduler.node.rig import job, task

pytestmark = pytest.mark.slow


@pytest.fixture
def podman(monkeypatch):
    directory = Path(tempfile.mkdtemp(prefix="podman-"))  # short, for sockets
    try:
        runtimes.private_podman(directory)
        monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")
        yield
    finally:
        shutil.rmtree(directory)


@pytest.mark.usefixtures("podman")
def test_tasks_in_podmans_containers_meet_at_a_barrier(node):
    node.open(hooks=[Containers(real=False).apply])
    script = 'echo cmd=barrier_in >&$PMI_FD; read reply <&$PMI_FD; echo "$PMI_RANK $reply"'
    launch = job(task(script, count=2), container=Container(runtimes.IMAGE, runtime="podman"))
    outcome = node.run(replace(launch, url="http://nowhere"))
    lines = sorted(outcome.stdout.splitlines())
    assert lines == [f"{rank} cmd=barrier_out rc=0" for rank in range(2)], outcome
