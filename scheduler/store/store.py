"""An open store: the database of one state directory, and all that reads and writes it."""

import secrets
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from enum import StrEnum
from pathlib import Path

from skerry.scheduler.host import state_dir
from skerry.scheduler.host.clock import Clock
from skerry.scheduler.model.errors import StoreError
from skerry.scheduler.store.backup import Backups
from skerry.scheduler.store.database import commit_with_reserve, open_database, transaction
from skerry.scheduler.store.health import StoreHealth
from skerry.scheduler.store.jobspecs import JobspecCache
from skerry.scheduler.store.reader import JobQuery, Reader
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
    """Holds the state directory against other daemons until it is closed."""

    def __init__(self, state: Path, runtime_dir: Path, mode: Mode, clock: Clock) -> None:
        with ExitStack() as stack:
            self.database = stack.enter_context(closing(open_database(state / state_dir.DATABASE)))
            self.database.reserve.make_headroom()
            self.reader, self.writer = Reader(self.database), Writer(self.database)
            self._check_mode(mode, clock)
            self.job_secret: bytes = self.reader.setting("job_secret")  # which a backup has too
            self.jobspecs = JobspecCache(self.reader, self.writer)
            self.health = stack.enter_context(closing(StoreHealth(self.database, runtime_dir)))
            self.timebase = Timebase(self.database, clock)
            self.backups = Backups(self.database)
            self._opened = stack.pop_all()

    def commit(self, write: Callable[[], object], *, may_use_reserve: bool = True) -> None:
        """Call `write` in a transaction. Raise StoreError unless a restart would find it."""
        self.health.check_place()
        if may_use_reserve:
            commit_with_reserve(self.database, write)
        else:
            with transaction(self.database):
                write()

    def close(self) -> None:
        with self._opened, suppress(StoreError):
            self.timebase.save()

    def _check_mode(self, mode: Mode, clock: Clock) -> None:
        """Record the mode, and with it what a new store remembers of its beginning."""
        earlier = self.reader.setting("mode")
        if earlier == mode:
            return
        # Otherwise pretended jobs could really run, or real ones be reported as done.
        if earlier and self.reader.jobs(JobQuery(1, ["active"])):
            raise StoreError(
                f"the state directory holds unfinished jobs from {_IN_WORDS[earlier]}, and this is "
                f"{_IN_WORDS[mode]}; finish or cancel them under the earlier options, or choose "
                "another --state"
            )
        with transaction(self.database):
            self.writer.set_setting("mode", mode.value)
            if earlier is None:
                self.writer.set_setting("epoch", clock.wall())
                self.writer.set_setting("job_secret", secrets.token_bytes(32))
