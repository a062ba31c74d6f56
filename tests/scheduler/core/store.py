"""The real store and its recovery, behind a bench."""

import sqlite3
from pathlib import Path

from skerry.jobspec.builder import build
from skerry.jobspec.parser import parse
from skerry.scheduler.daemon.command_writer import CommandWriter
from skerry.scheduler.daemon.recovery import recover
from skerry.scheduler.model.events import (
    NodeWentDown,
)
from skerry.scheduler.model.submission import Submission, User
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.migrations import migrate
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.writer import Writer

TRUE = parse(build(["true"]))


class Store:
    """Does for a bench what the daemon does for its core, in a database in memory."""

    def __init__(self):
        self.database = sqlite3.connect(":memory:", isolation_level=None)
        self.database.row_factory = sqlite3.Row
        migrate(self.database, Path())
        self.reader, self.writer = Reader(self.database), Writer(self.database)
        self.jobspecs = JobspecCache(self.reader, self.writer)

    def close(self):
        self.database.close()

    def add(self, jobs):
        """Before the core sees them, which takes their dependencies."""
        for job in jobs:
            job.jobspec_id = job.id
            job.attributes = job.attributes._replace(depends=bool(job.dependencies))
            jobspec = TRUE._replace(request=job.request)
            user, parent = User(job.attributes.user, 0), job.attributes.parent
            submission = Submission([jobspec], user, job.urgency, parent=parent)
            self.jobspecs.add([(job.id, jobspec)])
            self.writer.add_templates([(job, 1, job.id)], lambda job: job.id)
            self.writer.add_jobs([(submission, [job])])
            self.writer.add_dependencies({job.id: job.dependencies})

    def commit(self, commands):
        CommandWriter(self.writer, self.jobspecs).write(commands)

    def restart(self, bench, repeated=()):
        """Nodes tell a new daemon again that they are down, and what they have `repeated`."""
        down = [NodeWentDown(rank, why) for rank, why in bench.resources.down.items()]
        bench.replace_core()
        recover(bench.core, self.reader, self.jobspecs, bench.now, is_local=False)
        for event in *down, *repeated:
            bench.core.handle(event)
        self.commit(bench.core.outbox.commands())
        bench.core.outbox.clear()

    def contents(self):
        """Every job's row, event log, grants and attempts, and each user's recent use."""
        tables = "jobs", "grants", "attempts", "failures", "recent_use"
        rows = {t: [*map(dict, self.database.execute(f"SELECT * FROM {t}"))] for t in tables}
        return rows | {job["id"]: self.reader.eventlog(job["id"]) for job in rows["jobs"]}
