import tempfile

import pytest

from tests.node.rig import Rig


@pytest.fixture
def node(tmp_path, monkeypatch):
    """An open, unpinned runner. Its jobs must leave nothing in the temporary directory."""
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    rig = Rig(tmp_path)
    yield rig.open()
    rig.dispose()
    assert "Traceback" not in (rig.state / "shepherd" / "log").read_text()
    assert not list(scratch.iterdir())
