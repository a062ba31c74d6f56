"""Fixtures for tests that run commands, with or without a daemon."""

import os
import subprocess
from typing import NamedTuple

import pytest

from skerry.api.cli import main
from skerry.api.text import job_text
from tests.daemon import SKERRY, Daemon


class Outcome(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


@pytest.fixture
def no_outside_daemon(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("SKERRY_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def skerry(capsys, monkeypatch, tmp_path, no_outside_daemon):
    """Runs a command in this process, which is quicker where no signal or pipe is involved."""
    monkeypatch.chdir(tmp_path)

    def call(*args):
        job_text.stderr_warnings._reported.clear()  # as in a new process
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as exit:
            code = exit.code
        return Outcome(code, *capsys.readouterr())

    return call


@pytest.fixture(scope="module")
def module_daemon(request, tmp_path_factory):
    """A daemon that is started with the test module's SERVE_OPTIONS."""
    with Daemon(tmp_path_factory.mktemp("daemon"), request.module.SERVE_OPTIONS) as daemon:
        yield daemon


@pytest.fixture
def daemon(module_daemon, monkeypatch, no_outside_daemon):
    """The module's daemon, idle, though earlier tests' jobs are in its history."""
    daemon = module_daemon
    monkeypatch.setenv("XDG_RUNTIME_DIR", daemon.env["XDG_RUNTIME_DIR"])
    yield daemon
    daemon.cancel_all()
    for node in daemon.resources()["nodes"]:
        daemon.http.post(f"/v1/nodes/{node['name']}/undrain")
    (daemon.directory / "go").unlink(missing_ok=True)


@pytest.fixture
def start():
    """Starts a command against a daemon, and leaves it running with its output piped."""
    processes = []

    def start(daemon, *args):
        processes.append(
            subprocess.Popen(
                [*SKERRY, *args],
                env=daemon.env,
                cwd=daemon.directory,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                bufsize=0,
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()
