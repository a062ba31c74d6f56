"""A host whose daemon or agent is started again whenever it ends, as by a service manager."""

import mmap
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

from skerry.api.cli import main
from skerry.jobspec import jobid
from skerry.scheduler.core.run_ahead import RunAhead
from skerry.scheduler.core.transitions import Transitions
from skerry.scheduler.host import state_lock
from skerry.scheduler.node import client
from skerry.scheduler.node.shepherd import hierarchies
from skerry.scheduler.node.shepherd.linux import libc, write
from tests import preloaded
from tests.clock import Clock
from tests.daemon import eventually
from tests.overrides import override

now = partial(time.clock_gettime, time.CLOCK_BOOTTIME)  # the clock of the trace; it never steps

# Imports take most of a start, and a kill among them proves nothing, so each start is a fork of
# a process that has done only those. A child imports the main program again: hence pytest.
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([*preloaded.MODULES, "pytest", __name__])
_HASTENED = (
    # Launches in half a second that call for several shepherds: here, each burst does.
    override(client, _RUSH=4),
    # After a power cut, the wait to see whether another host uses the state directory.
    override(state_lock, _STILL_SECONDS=0.5),
)
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_RESTART_SECONDS = 0.3


class Machine:
    def __init__(self, host, directory, arguments):
        self.host, self.name, self.directory = host, host.name, directory
        self.is_head = arguments[0] == "serve"
        self.runtime = Path(tempfile.mkdtemp(prefix="skerry-"))  # short, for sockets
        self.log = directory / "log"
        self.state, self.tmp = self.disk("state") / "skerry", self.disk("tmp") / "tmp"
        self.holds = 0  # blows that keep it from being started
        self.exits = []  # by itself: when, whether it had finished starting, and its last words
        self.process = None
        self._arguments = [*map(str, arguments), "--log-level", "info"]
        self._logged_before = self._next_start = 0
        self._shepherds_said = ""
        for disk in directory / "state", directory / "tmp":
            disk.mkdir(parents=True)
            host.keep_private(disk)
        self.tmp.mkdir()
        self.clock = Clock(directory)
        self.cgroups = _make_cgroups(self.runtime.name.replace("skerry", "chaos"))
        self.boot()
        host.run("mount", "--bind", directory / "boot_id", _BOOT_ID)

    def disk(self, name):
        """A file system of the host's own, as it is reached from outside."""
        return Path(f"/proc/{self.host.pid}/root{self.directory / name}")

    def boot(self):
        (self.directory / "boot_id").write_text(f"{uuid.uuid4()}\n")
        self.clean(*self.runtime.iterdir())
        for cgroup in self.cgroups_of_jobs():
            eventually(partial(hierarchies.remove_tree, str(cgroup)))

    def keep_running(self):
        if self.process and self.process.exitcode is not None:
            self.exits.append((now(), self.has_started(), self._said()[-300:]))
            self.note(f"exited by itself with {self.process.exitcode}")
            self.process, self._next_start = None, now() + _RESTART_SECONDS
        if not self.process and not self.holds and now() > self._next_start:
            self.note("starting")
            self._logged_before = self.log.stat().st_size
            where = self.host.pid, set(self.cgroups.values()), self.directory, self.runtime
            self.process = _FORKS.Process(target=_run_skerry, args=(self._arguments, *where))
            self.process.start()

    def has_started(self):
        return bool(self.process) and any(s in self._said() for s in ("Listening on", "Joined as"))

    def stop(self, number=signal.SIGKILL):
        if self.process and self.process.exitcode is None:
            os.kill(self.process.pid, number)
            self.process.join(30)
            self.process = None

    def shepherds(self):
        """Not their own forks, which begin with their name."""
        parents = {}
        for pid in self.host.pids():
            with suppress(OSError):
                name, _, rest = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
                if name.endswith("(skerry-shepherd"):
                    parents[pid] = int(rest.split()[1])
        return [pid for pid, parent in parents.items() if parent not in parents]

    def cut_power(self):
        self.host.signal_all(signal.SIGSTOP)  # so that none sees another die
        self.stop()
        eventually(lambda: not self.host.signal_all(signal.SIGKILL))

    def clean(self, *paths):
        for path in paths:
            with suppress(OSError):
                logs = path.glob("shepherd*/log" if path == self.state else "log")
                self._shepherds_said += "".join(log.read_text() for log in logs)
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()

    def moves(self):
        """What its daemons have done with jobs, in order: see `_trace_moves`."""
        return [line.split() for line in (self.directory / "moves").read_text().splitlines()]

    def sockets(self):
        return list(self.runtime.glob("*/*.sock"))

    def cgroups_of_jobs(self):
        return [path for cgroup in set(self.cgroups.values()) for path in cgroup.glob("skerry-*")]

    def litter(self):
        return [*self.tmp.iterdir(), *self.cgroups_of_jobs()]

    def note(self, text):
        with self.log.open("a") as log:
            print(f"--- {now():.2f} {text}", file=log)

    def logs(self):
        shepherds = "".join(log.read_text() for log in self.state.glob("shepherd*/log"))
        return self.log.read_text() + self._shepherds_said + shepherds

    def close(self):
        """Its disks go with the host, so what they hold is copied out."""
        self.cut_power()
        (self.directory / "shepherds.log").write_text(self._shepherds_said)
        with suppress(OSError):
            without = shutil.ignore_patterns("output")
            shutil.copytree(self.state, self.directory / "state" / "skerry", ignore=without)
        shutil.rmtree(self.runtime)
        for cgroup in self.cgroups.values():
            eventually(partial(hierarchies.remove_tree, str(cgroup)))

    def _said(self):
        with self.log.open(errors="replace") as log:
            log.seek(self._logged_before)
            return log.read()


def _make_cgroups(name):
    """One below our own for each controller, so that whatever is left in them is this host's."""
    own, made = hierarchies.own_cgroups(), {}
    for controller in "pids", "cpuset", "memory", "devices":
        parent = own.get(controller) or own[hierarchies.UNIFIED]
        made[controller] = parent / name
        made[controller].mkdir(exist_ok=True)
    for file in ("cpuset.cpus", "cpuset.mems") if "cpuset" in own else ():
        (made["cpuset"] / file).write_text((own["cpuset"] / file).read_text())
    return made


def _run_skerry(arguments, host, cgroups, directory, runtime):
    for cgroup in cgroups:
        write(cgroup / ("tasks" if (cgroup / "tasks").exists() else "cgroup.procs"), 0)
    for kind in "net", "uts", "mnt":
        with Path(f"/proc/{host}/ns/{kind}").open() as namespace:
            assert libc.setns(namespace.fileno(), 0) == 0, f"cannot enter the host's {kind}"
    for name in [name for name in os.environ if name.startswith(("SKERRY_", "XDG_"))]:
        del os.environ[name]
    os.environ.update(
        XDG_RUNTIME_DIR=str(runtime),
        SKERRY_SHARED_DIR=str(runtime / "shared"),
        SKERRY_JOIN_TOKEN="a secret for the tests",
        TMPDIR=str(directory / "tmp" / "tmp"),
    )
    tempfile.tempdir = None
    os.chdir(directory)
    with (directory / "log").open("ab") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    _follow_clock(directory)
    _trace_moves(directory / "moves")
    for each in _HASTENED:
        each.apply()
    sys.exit(main([*arguments, "--state", str(directory / "state" / "skerry")]))


def _trace_moves(path):
    """Note how each job leaves the queue, and what becomes of successors. The API does not tell."""
    trace = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(trace, b"restarted -\n")

    def noting(word, method, job_of):
        def call(self, *arguments):
            os.write(trace, f"{word} {jobid.encode(job_of(*arguments).id)}\n".encode())
            return method(self, *arguments)

        return call

    Transitions.allocate = noting("granted", Transitions.allocate, lambda job, *_: job)
    Transitions.succeed = noting("begun", Transitions.succeed, lambda job, *_: job)
    RunAhead._add = noting("sent", RunAhead._add, lambda _, job: job)
    RunAhead._return = noting("back", RunAhead._return, lambda successor: successor.job)


def _follow_clock(directory):
    """A fork is too late for the clock's library, but what it starts can be given that."""
    with (directory / "clock.offset").open("r+b") as file:
        offset = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
    true_time_ns, start = time.time_ns, subprocess.Popen.__init__

    def start_with_library(*arguments, env=None, **options):
        preload = {"LD_PRELOAD": str(directory / "clock.so")}
        start(*arguments, env={**(os.environ if env is None else env), **preload}, **options)

    time.time_ns = lambda: true_time_ns() + offset[0] * 10**9
    time.time = lambda: time.time_ns() / 1e9
    subprocess.Popen.__init__ = start_with_library
