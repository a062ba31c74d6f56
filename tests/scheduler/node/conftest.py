import tempfile

import pytest

from tests import needs
from tests.scheduler.node.rig import Rig, require


@pytest.fixture
def node(tmp_path, monkeypatch):
    """An open, unpinned runner. Its jobs must leave nothing in the temporary directory."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    rig = Rig(tmp_path)
    yield rig.open()
    rig.dispose()
    assert not any("Traceback" in log.read_text() for log in rig.state.glob("shepherd*/log"))
    assert not list(scratch.iterdir())


@pytest.fixture
def contained(node):
    """The same, pinned and contained. Not every v2 cgroup is given cpusets."""
    needs.root()
    node.open(pinned=True, containment="auto")
    require(node.runner.enforcement(), "memory", "gpus")
    return node


@pytest.fixture
def confined(contained):
    require(contained.runner.enforcement(), "cpus")
    return contained
