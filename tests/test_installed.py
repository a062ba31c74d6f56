"""Skerry as a user gets it: installed from a wheel or a git URL, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from tests import needs
from tests.api.shapes import PRINT_GPUS
from tests.daemon import GPU_NODE

SOURCES = ["jobspec", "scheduler", "api"]


def run(*command):
    subprocess.run([str(word) for word in command], check=True)


@pytest.fixture
def source(tmp_path):
    copy = tmp_path / "source"
    for folder in SOURCES:
        shutil.copytree(
            needs.ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("*.pyc", ".*")
        )
    for file in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(needs.ROOT / file, copy)
    return copy


def as_wheel(source):
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", source / "dist", source)
    return next((source / "dist").glob("*.whl"))


def as_git_url(source):
    git = needs.program("git"), "-C", source, "-c", "user.name=test", "-c", "user.email=test@test"
    run(*git, "init", "-q")
    run(*git, "add", ".")
    run(*git, "commit", "-qm", "Copy")
    return f"git+{source.as_uri()}"


def files_in(root):
    found = (path for folder in SOURCES for path in (root / folder).rglob("*"))
    files = (path.relative_to(root) for path in found if path.is_file())
    return {path for path in files if path.suffix not in (".pyc", ".toml")}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_an_installed_skerry_is_whole_and_runs_the_main_job(serve, source, tmp_path, package):
    expected = files_in(source)
    home = tmp_path / "venv"
    run(sys.executable, "-m", "venv", home)
    lock = needs.ROOT / "requirements.lock"
    run(home / "bin/pip", "install", "-q", "--no-compile", "-c", lock, package(source))
    assert files_in(next(home.glob("lib/python*/site-packages/skerry"))) == expected

    clean = {"PYTHONPATH": "", "PATH": os.defpath}
    daemon = serve("--topology", GPU_NODE, command=[str(home / "bin/skerry")], env=clean)

    assert daemon.cli("run", "-c20", "-g4", "sh", "-c", PRINT_GPUS).stdout == "0,1,2,3\n"
