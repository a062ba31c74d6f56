import os
import subprocess
from typing import NamedTuple

import pytest

from skerry.api.cli import main
from tests.daemon import SKERRY


class Outcome(NamedTuple):
    returncode: int
    stdout: str
    stderr: str


@pytest.fixture(autouse=True)
def no_outside_daemon(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("SKERRY_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def skerry(capsys, monkeypatch, tmp_path):
    """Runs a command in this process, which is quicker where no signal or pipe is involved."""
    monkeypatch.chdir(tmp_path)

    def call(*args):
        try:
            code = main([str(arg) for arg in args])
        except SystemExit as exit:
            code = exit.code
        return Outcome(code, *capsys.readouterr())

    return call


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
