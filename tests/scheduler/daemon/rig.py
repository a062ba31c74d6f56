"""A real Runtime and a real store in this process, with scripted nodes and virtual time.

    with Rig(tmp_path, nodes=2) as rig:     # or the fixture: rig = in_process(nodes=2)
        job = rig.submit(cores=40, duration=60)
        rig.nodes.end(job, exit_code=1)
        rig.time.advance(10)
        assert rig.stored(job)["result"] == "FAILED"

Every method returns once the daemon has done all that it can with no time passing. `rig.run` awaits
anything else, such as a call of `rig.runtime.services`.
"""

import os
from contextlib import AsyncExitStack
from typing import NamedTuple

from skerry.jobspec.parser import parse
from skerry.scheduler.model.events import JobCanceled, PartEnded, PartStarted
from skerry.scheduler.model.parts import USUAL_HALT
from skerry.scheduler.model.submission import Submission, User
from skerry.scheduler.node.runner import Runner
from skerry.scheduler.options import Options
from skerry.scheduler.runtime import open_home, open_runtime
from skerry.scheduler.store.rows import IS_THE_JOB
from tests.daemon import GPU_NODE, free_reserves
from tests.virtual_time import VirtualTime

USER = User("ann", os.geteuid())


class Call(NamedTuple):
    verb: str  # launch, adopt, stop or forget
    job: int
    stored_state: str | None  # the job's on disk at that moment; None amid a transaction


class ScriptedNodes(Runner):
    """A Runner that notes what it is asked, and reports only what the test tells it to.

    Like a shepherd, it outlives the daemon and repeats each end until it is told to forget it.
    """

    def __init__(self, rig):
        super().__init__()
        self.calls = []
        self.running = set()  # of PartKeys
        self.launches = {}  # each job's latest, for its first node
        self.limits = {}  # each job's latest `TimeLimit`
        self.unconfirmed_ends = {}
        self.lines = []  # that it was to append to users' files
        self._rig, self._report = rig, None

    def jobs(self, verb):
        return [call.job for call in self.calls if call.verb == verb]

    def parts_of(self, job):
        return sorted(part for part in self.running if part.job == job)

    def report(self, *reports):
        """They arrive together. With no daemon, nobody hears them."""
        self._rig.time.call(lambda: [self._report(each) for each in reports if self._report])

    def start(self, job):
        self.report(*(PartStarted(part, self._rig.now) for part in self.parts_of(job)))

    def end(self, *jobs, exit_code=0, signal=0):
        parts = [part for job in jobs for part in self.parts_of(job)]
        assert parts, "no such job runs"
        ends = {part: PartEnded(part, self._rig.now, signal or exit_code << 8) for part in parts}
        self.running -= ends.keys()
        self.unconfirmed_ends |= ends
        self.report(*ends.values())

    def _note(self, verb, job):
        is_settled = not self._rig.store.database.in_transaction
        self.calls.append(Call(verb, job, self._rig.stored(job)["state"] if is_settled else None))

    async def open(self, report, *, waits=False):
        self._report = report

    async def close(self):
        self._report = None

    def launch(self, launch):
        self.running.add(launch.key)
        if not launch.layout.node:
            self._note("launch", launch.key.job)
            self.launches[launch.key.job] = launch

    def adopt(self, part, launch, started):
        if self.calls[-1:] == [] or self.calls[-1][:2] != ("adopt", part.job):
            self._note("adopt", part.job)

    def adopted(self):
        for end in self.unconfirmed_ends.values():
            self._rig.time.loop.call_soon(self._report, end)

    def stop(self, part, how=USUAL_HALT):
        self._note("stop", part.job)

    def set_limit(self, part, limit):
        self.limits[part.job] = limit

    def forget(self, part):
        self._note("forget", part.job)
        self.unconfirmed_ends.pop(part, None)

    async def append(self, lines):
        self.lines += lines.files
        return []


class Rig:
    """Options are those of `Options`. Each node has 40 cores and 4 GPUs.

    `scripted=False` leaves the nodes to the Runtime, as for a test of the hub.
    """

    def __init__(self, directory, *, scripted=True, io_seconds=0, **options):
        self.state, runtime_dir = directory / "state", directory / "run"
        self.state.mkdir(0o700)
        runtime_dir.mkdir(0o700)
        self._places = self.state, runtime_dir / "skerry.sock", runtime_dir
        self.options = {"state": self.state, "topology": GPU_NODE, **options}
        self.time = VirtualTime(io_seconds)
        self.run = self.time.run
        self.nodes = ScriptedNodes(self) if scripted else None
        self.listen = None  # for agents, in place of a real port
        self._running = AsyncExitStack()

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        with self.time:
            self.stop()
        free_reserves(self.state)

    @property
    def now(self):
        return self.time.clock.wall()

    def start(self, **options):
        async def start():
            given = Options(**self.options)
            home = self._running.enter_context(open_home(given.find_cluster(), *self._places))
            opened = open_runtime(given, home, self.time.clock, self.nodes)
            runtime = self.runtime = self._running.enter_context(opened)
            self.daemon, self.store, self.core = runtime.daemon, runtime.store, runtime.core
            await self._running.enter_async_context(
                runtime.running(lambda each: each.close(), self.listen)
            )
            self._running.callback(lambda: runtime.daemon.crashed.done() and self._crash())

        self.options |= options
        self.run(start())

    def stop(self, *, kill=False):
        """A daemon that is killed writes nothing more."""
        if kill:
            self.break_disk()
        self.run(self._running.aclose())

    def restart(self, *, kill=False, **options):
        self.stop(kill=kill)
        self.start(**options)

    def _crash(self):
        self.daemon.crashed.result()

    def break_disk(self):
        """Every commit fails from now on, although the disk has room."""
        self.store.database.execute("PRAGMA query_only = ON")

    def mend_disk(self):
        self.store.database.execute("PRAGMA query_only = OFF")

    def submission(self, *jobspecs, **how):
        """Of jobspecs in the short form, in which the command may be left out."""
        parsed = [parse({"command": ["true"], **each}) for each in jobspecs]
        return Submission(parsed, **{"user": USER, **how})

    def submit(self, **jobspec):
        (job,) = self.run(self.daemon.submit(self.submission(jobspec)))
        return job

    def cancel(self, job):
        self.run(self.daemon.apply(JobCanceled(job, self.now, USER.uid, USER.name)))

    def stored(self, job):
        """The job's row, which copies may share, or None."""
        sql = f"SELECT * FROM jobs WHERE {IS_THE_JOB}"
        return self.store.database.execute(sql, {"job": job}).fetchone()

    def states(self, *jobs):
        """As stored: each job's result, or its state until it has one."""
        rows = map(self.stored, jobs)
        return [row["result" if row["state"] == "INACTIVE" else "state"] for row in rows]
