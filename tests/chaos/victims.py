"""A daemon that can be killed before it is ready, and its shepherds."""

import json
import multiprocessing
import os
import signal
import sys
import time
from contextlib import suppress
from itertools import chain
from pathlib import Path
from unittest.mock import patch

from skerry.api.cli import main
from tests.daemon import Daemon, eventually

# Imports take most of a start, and a kill among them proves nothing, so each daemon is forked
# from a process that has done only those. A child imports the main program again: hence pytest.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    ["skerry.api.cli.serve", "skerry.api.server.service", "pytest", __name__]
)
# Launches in half a second that call for several shepherds. With so few, each burst is a rush,
# even on a small and busy machine.
_RUSH = 4


class Victims:
    def __init__(self, directory, options):
        (directory / "tmp").mkdir()
        self.daemon = Daemon(directory, options, env={"TMPDIR": str(directory / "tmp")})
        self.socket = self.daemon.runtime / "skerry" / "skerry.sock"
        self.shepherd_kills = []  # the times just before and after each
        self.further_shepherds_killed = 0
        self.process = None
        self.seconds_to_start = 0.3  # as last measured
        self._spawned = None
        self._log = directory / "serve.log"
        self._logged_before = 0

    def spawn(self):
        daemon = self.daemon
        self._log.touch()
        self._logged_before = self._log.stat().st_size
        args = ["serve", "--state", str(daemon.state), "--listen", "127.0.0.1:0", *daemon.options]
        self.process = _FORKS.Process(target=_run_skerry, args=(args, daemon.env, self._log))
        self.process.start()
        self._spawned = time.monotonic()

    def is_ready(self):
        with self._log.open("rb") as log:
            log.seek(self._logged_before)
            said = log.read().decode()
        assert self.process.is_alive(), f"the daemon ended by itself:\n{said}"
        return "Listening on" in said

    def await_ready(self):
        if not self.is_ready():
            eventually(self.is_ready, 60)
            self.seconds_to_start = time.monotonic() - self._spawned

    def kill_daemon(self):
        self.is_ready()
        self.process.kill()
        self.process.join()

    def shepherds(self):
        """The pids of those that live, by the names of their directories."""
        names = (path.name for path in self._in_shepherds("."))
        return {name: pid for name in names if (pid := self.daemon.shepherd(name))}

    def kill_shepherds(self, random):
        """One, some or all, of as many as there are."""
        living = list(self.shepherds().items())
        for name, pid in random.sample(living, len(living))[: random.choice((1, 2, None))]:
            before = time.time()
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
                self.shepherd_kills.append((before, time.time()))
                self.further_shepherds_killed += name != "shepherd"

    def directories_left(self):
        """Jobs' temporary directories, and cgroups."""
        records = (json.loads(path.read_text()) for path in self._in_shepherds("cgroups"))
        paths = *(self.daemon.directory / "tmp").iterdir(), *map(Path, chain(*records))
        return [str(path) for path in paths if path.exists()]

    def logs(self):
        return "".join(path.read_text() for path in (self._log, *self._in_shepherds("log")))

    def _in_shepherds(self, name):
        paths = (directory / name for directory in sorted(self.daemon.state.glob("shepherd*")))
        return [path for path in paths if path.exists()]


def _run_skerry(args, environment, log):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(log.parent)
    with log.open("ab") as output:
        for stream in 1, 2:
            os.dup2(output.fileno(), stream)
    with patch("skerry.scheduler.node.local._RUSH", _RUSH):
        sys.exit(main(args))


def processes_in(directory):
    """Those that work in the directory, as every process of a job does."""
    links = (entry / "cwd" for entry in Path("/proc").iterdir() if entry.name.isdigit())
    return [int(link.parent.name) for link in links if _target(link) == directory]


def _target(link):
    try:
        return link.readlink()
    except OSError:
        return None
