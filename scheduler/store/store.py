"""An open store: the database of one state directory, and all that reads and writes it."""

import secrets
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path

from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.backup import Backups
from skerry.scheduler.store.database import Database
from skerry.scheduler.store.health import StoreHealth
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.reader import Reader
from skerry.scheduler.store.search import JobQuery
from skerry.scheduler.store.timebase import Timebase
from skerry.scheduler.store.writer import Writer


class Mode(StrEnum):
    """How a store's jobs are run."""

    REAL = "real"
    REHEARSAL = "rehearsal"
    NONE = "none"


_IN_WORDS = {
    Mode.REAL: "a real run",
    Mode.REHEARSAL: "a rehearsal",
    Mode.NONE: "a run with --exec none",
}


class Store:
    """A daemon's use of a database, whose start and stop it records there."""

    def __init__(self, database: Database, runtime_dir: Path, mode: Mode, clock: Clock) -> None:
        self.database, self.mode = database, mode
        self.reader, self.writer = Reader(database), Writer(database)
        database.reserve.make_headroom()
        self._record_mode(clock)
        self.job_secret: bytes = self.reader.setting("job_secret")  # which a backup has too
        self.jobspecs = JobspecCache(self.reader, self.writer)
        self.health = StoreHealth(database, runtime_dir)
        self.timebase = Timebase(database, clock)
        self.backups = Backups(database)

    def commit(self, write: Callable[[], object], *, may_use_reserve: bool = True) -> None:
        """Call `write` in a transaction. Raise StoreError unless a restart would find it."""
        self.health.check_place()
        self.database.transact(write, may_use_reserve=may_use_reserve)

    def close(self) -> None:
        with suppress(StoreError):
            self.timebase.save()
        self.health.close()

    def _record_mode(self, clock: Clock) -> None:
        """Record the mode, and with it what a new store remembers of its beginning."""
        mode, earlier = self.mode, self.reader.setting("mode")
        if earlier == mode:
            return
        # Otherwise pretended jobs could really run, or real ones be reported as done.
        if earlier and self.reader.jobs(JobQuery(1, ["active"])):
            raise StoreError(
                f"the state directory holds unfinished jobs from {_IN_WORDS[earlier]}, and this is "
                f"{_IN_WORDS[mode]}; finish or cancel them under the earlier options, or choose "
                "another --state"
            )

        def write() -> None:
            self.writer.set_setting("mode", mode.value)
            if earlier is None:
                self.writer.set_setting("epoch", clock.wall())
                self.writer.set_setting("job_secret", secrets.token_bytes(32))

        self.database.transact(write, may_use_reserve=False)
