"""Skerry as a user gets it: installed from a wheel or a git URL, away from the checkout."""

import os
import sys

import pytest

from tests import needs
from tests.api.shapes import PRINT_GPUS
from tests.daemon import GPU_NODE
from tests.installs import (
    LOCK,
    SOURCES,
    Installs,
    copy_source,
    new_environment,
    run,
    site_packages,
)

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


def test_pip_installs_the_whole_from_a_git_url(tmp_path):
    source = copy_source(tmp_path / "source")
    git = needs.program("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@test"
    run(*git, "init", "-q")
    run(*git, "add", ".")
    run(*git, "commit", "-qm", "Copy")
    # pip finds the dependencies in place, which saves it most of its time.
    home = new_environment(tmp_path / "venv", "-c", LOCK, "-r", source / "pyproject.toml")

    pip = sys.executable, "-m", "pip", "--python", home / "bin/python"
    run(*pip, "install", "-q", "--no-compile", f"git+{source.as_uri()}")

    assert files_in(site_packages(home) / "skerry") == files_in(source)
    run(home / "bin/skerry", "validate", needs.ROOT / "examples/jobspecs/ddcmd.yaml", cwd=home)
