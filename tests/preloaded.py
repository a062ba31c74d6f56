"""`skerry serve` in a process of its own, forked from one that has done its imports.

Those are nine tenths of a daemon's start, and the tests start hundreds.
"""

import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from skerry.api.cli import main
from skerry.api.cli.commands import serve
from skerry.api.server.http import server
from skerry.scheduler.fleet import transport

MODULES = [module.__name__ for module in (serve, server, transport)]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([*MODULES, __name__])


class Preloaded:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments, env, cwd, log, errors=None):
        streams = log, errors or log
        self._process = _context.Process(target=_run, args=(arguments, env, cwd, streams))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("skerry", timeout)
        return self.returncode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def refused_start(*options, env=os.environ, cwd="/"):
    """Returns the exit code and stderr of a `skerry serve` that is to end by itself."""
    with tempfile.TemporaryDirectory() as directory:
        log, errors = Path(directory, "stdout"), Path(directory, "stderr")
        process = Preloaded(["serve", *map(str, options)], dict(env), cwd, log, errors)
        try:
            return process.wait(60), errors.read_text()
        finally:
            process.kill()


def _run(arguments, env, cwd, streams):
    os.environ.clear()
    os.environ.update(env)
    tempfile.tempdir = None
    os.chdir(cwd)
    for descriptor, path in enumerate(streams, 1):
        with path.open("ab") as output:
            os.dup2(output.fileno(), descriptor)
    sys.exit(main(arguments))
