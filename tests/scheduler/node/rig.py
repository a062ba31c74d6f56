"""A real LocalRunner and shepherd, driven from ordinary test code."""

import asyncio
import itertools
import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import NamedTuple

import pytest
import uvloop

from skerry.jobspec.count import Count
from skerry.jobspec.model import Jobspec, Request, Resource, ShellOptions, Task
from skerry.scheduler.model.allocation import Allocation, Grant, Slot
from skerry.scheduler.model.events import PartEnded, PartFailed, PartKey, PartNoted, PartStarted
from skerry.scheduler.model.inventory import Core, Gpu, Inventory
from skerry.scheduler.model.parts import Host, Launch
from skerry.scheduler.node.launch.layout import split
from skerry.scheduler.node.launch.output import kept_path
from skerry.scheduler.node.launch.plan import plan_for
from skerry.scheduler.node.local import LocalRunner

CPUS = sorted(os.sched_getaffinity(0))
HERE = Inventory(tuple(Core(index, (cpu,), 0, 0) for index, cpu in enumerate(CPUS)))
_ids = itertools.count(1 << 24)


def nvidia(number, **fields):
    return Gpu(number, "nvidia", number, uuid=f"GPU-{number}a", **fields)


def machine(cores=4, gpus=()):
    """Two threads a core, numbered (n, n + cores), and two sockets."""
    halves = [index * 2 // cores for index in range(cores)]
    return Inventory(
        tuple(Core(n, (n, n + cores), half, half) for n, half in enumerate(halves)), tuple(gpus)
    )


def grant(*slots, rank=0, **fields):
    """Slots are masks of cores, (cores, GPUs) or Slots."""
    slots = [slot if isinstance(slot, tuple) else (slot,) for slot in slots]
    slots = tuple(slot if isinstance(slot, Slot) else Slot("task", *slot) for slot in slots)
    held = {name: sum(getattr(slot, name) for slot in slots) for name in Slot._fields[1:]}
    return Grant(rank, slots=slots, **held | fields)


def task(command, per="per_slot", count=1, slot="task", resource=None, environment=None):
    command = ("sh", "-c", command) if isinstance(command, str) else tuple(command)
    return Task(command, slot, per, count, resource, environment or {})


def vertex(kind, count=1, *children, label=None):
    return Resource(kind, Count(count, count), children, label)


def job(*tasks, grants=None, on=HERE, resources=None, copy=None, **fields):
    """Other keywords are fields of the jobspec or of its shell options."""
    grants = tuple(grants or [grant(1)])
    shell = {name: fields.pop(name) for name in ShellOptions._fields if name in fields}
    jobspec = Jobspec(
        json=b"{}",
        request=Request((resources or vertex("slot", 1, vertex("core"), label="task"),)),
        tasks=tuple(one if isinstance(one, Task) else task(one) for one in tasks),
        name="demo",
        duration=0,
        cwd="/",
        environment=None,
        files=(),
        shell=ShellOptions(**shell),
        dependencies=(),
        warnings=(),
        unsupported=(),
    )._replace(**fields)
    hosts = tuple(Host(f"node{one.rank}", on) for one in grants)
    allocation = Allocation(grants)
    return Launch(next(_ids), 1, jobspec, allocation, hosts, os.getuid(), copy, "unix:/s", "key")


def plans_for(launch, settings):
    return [plan_for(each, settings) for each in split(launch)]


def python(source):
    return [sys.executable, "-Sc", source]


def require(enforcement, *kinds):
    for kind in kinds:
        if not enforcement[kind]["enforced"]:
            pytest.skip(f"needs containment of {kind}: {enforcement[kind]['how']}")


def keys(launch):
    return [PartKey(launch.job, launch.attempt, one.rank) for one in launch.allocation.grants]


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


class Outcome(NamedTuple):
    started: PartStarted | None
    failure: PartFailed | None
    status: int | None
    notes: tuple
    stdout: str
    stderr: str
    losses: tuple


class JobRunner(LocalRunner):
    """Takes whole jobs, and splits them as the daemon does."""

    def launch(self, launch):
        for each in split(launch):
            super().launch(each)

    def adopt(self, parts, launch, started):
        launches = {each.key: each for each in split(launch)} if launch else {}
        for key in parts:
            super().adopt(key, launches.get(key), started)


class Rig:
    def __init__(self, directory):
        self.state = directory / "state"
        self.runtime = directory / "run"
        self.runtime.mkdir()
        self.loop = uvloop.new_event_loop()
        self.runner = None
        self.reports = []

    def open(self, adopt=(), successors=(), pinned=False, grace=0.3, shepherds=1, **settings):
        """`adopt` holds the arguments for each job to adopt."""
        self.close()
        self.reports = []
        self.runner = JobRunner(
            self.state, self.runtime, pinned=pinned, grace=grace, shepherds=shepherds, **settings
        )
        self.loop.run_until_complete(self.runner.open(self.reports.append))
        for arguments in adopt:
            self.runner.adopt(*arguments)
        for key in successors:
            self.runner.reclaim(key)
        self.runner.adopted()
        self.loop.run_until_complete(asyncio.sleep(0))
        return self

    def close(self):
        if self.runner:
            self.loop.run_until_complete(self.runner.close())
        self.runner = None

    def dispose(self):
        if any(map(is_alive, self.shepherds)):
            self.open()  # kills whatever a test left running
        self.close()
        self.until(lambda: not any(map(is_alive, self.shepherds)))
        self.loop.run_until_complete(self.loop.shutdown_default_executor())
        self.loop.close()

    @property
    def shepherds(self):
        directories = sorted(self.state.glob("shepherd*/"))
        addresses = [one / "address" for one in directories if (one / "address").exists()]
        return [json.loads(address.read_text())["pid"] for address in addresses]

    @property
    def shepherd(self):
        return self.shepherds[0]

    def kill_shepherd(self):
        pid = self.shepherd
        os.kill(pid, signal.SIGKILL)
        self.until(lambda: not is_alive(pid))

    def until(self, condition):
        async def poll():
            deadline = time.monotonic() + 60
            while not (value := condition()):
                assert time.monotonic() < deadline, f"still waiting, after {self.reports}"
                await asyncio.sleep(0.002)
            return value

        return self.loop.run_until_complete(poll())

    def heard(self, kind, key):
        return next((one for one in self.reports if type(one) is kind and one.part == key), None)

    def output(self, launch, stream="stdout"):
        path = kept_path(self.state, launch.job, stream)
        return path.read_text() if path.exists() else ""

    def start(self, launch, words=1):
        """Returns the first words that the job prints."""
        self.runner.launch(launch)
        self.until(lambda: self.heard(PartStarted, keys(launch)[0]))
        self.until(lambda: len(self.output(launch).split()) >= words)
        return self.output(launch).split()

    def wait(self, launch):
        """The outcome of the job's first part, once all have ended."""
        self.until(lambda: all(self.heard(PartEnded, key) for key in keys(launch)))
        key = keys(launch)[0]
        ended = self.heard(PartEnded, key)
        noted = [one for one in self.reports if type(one) is PartNoted and one.part == key]
        return Outcome(
            self.heard(PartStarted, key),
            self.heard(PartFailed, key),
            ended.status,
            ended.notes,
            self.output(launch),
            self.output(launch, "stderr"),
            tuple(one.note for one in noted if one.is_loss),
        )

    def usage_of(self, launch):
        self.wait(launch)
        return self.heard(PartEnded, keys(launch)[0]).usage

    def run(self, launch):
        self.runner.launch(launch)
        return self.wait(launch)
