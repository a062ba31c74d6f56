"""Skerry as a user gets it: installed from the wheel that pip builds from a git URL."""

import os

import pytest

from tests.api.shapes import PRINT_GPUS
from tests.daemon import EXAMPLES, GPU_NODE
from tests.installs import SOURCES, Installs, site_packages

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def installs(tmp_path_factory):
    return Installs(tmp_path_factory)


def files_in(root):
    found = (path for folder in SOURCES for path in (root / folder).rglob("*"))
    files = (path.relative_to(root) for path in found if path.is_file())
    # The adapters' hooks are installed in other tools' places.
    return {p for p in files if p.suffix not in (".pyc", ".toml") and "hooks" not in p.parts}


def test_the_wheel_is_whole_and_runs_the_main_job(serve, installs):
    home = installs.alone()
    assert files_in(site_packages(home) / "skerry") == files_in(installs.source())

    clean = {"PYTHONPATH": "", "PATH": os.defpath}
    daemon = serve("--topology", GPU_NODE, command=[str(home / "bin/skerry")], env=clean)

    assert daemon.cli("run", "-c20", "-g4", "sh", "-c", PRINT_GPUS).stdout == "0,1,2,3\n"
    assert daemon.cli("validate", EXAMPLES / "jobspecs/ddcmd.yaml").returncode == 0
